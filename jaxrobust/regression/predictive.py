"""What a regression's posterior says about rows: predictions, likelihoods and outlier weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced, placed_like
from jaxrobust.core.model import BootstrapModel
from jaxrobust.core.results import Posterior, warn
from jaxrobust.core.rows import take
from jaxrobust.mm.posterior import MMRegressionModel
from jaxrobust.regression import limits
from jaxrobust.regression.batches import map_rows
from jaxrobust.regression.families import fixed_shape, rounding_step
from jaxrobust.regression.fingerprint import matches
from jaxrobust.regression.limits import Limits
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels import programs
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array, Flag, Tree, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression import (
    Noise,
    densities,
    log_beyond,
    mean_precision,
    precision_beyond,
)

_FEW_COLUMNS = 32


@pytrees.exportable
class ScoredRows(NamedTuple):
    """Checked rows and the draws to judge them by; NumPy float64 if both allow it.

    Attributes:
        x: With the intercept's ones.
        z: Less the fitted rows' means.
        shape: df or power, for each draw.
        sides: -1 for a row that is censored below, 1 above, and else 0; its ``y`` is its limit.
            None if the fit has no limits.
    """

    x: Array
    y: Array
    z: Array
    draws: dict[str, Array]
    shape: Array
    rounding: Array | float
    sides: Array | None = None

    @property
    def xp(self) -> Any:
        """NumPy or ``jax.numpy``."""
        return namespace(self)

    def errors(self, index: Array, observed: bool = True) -> tuple[Array, Array]:
        """Residuals and scales of some rows, as ``(rows, draws)``. NaN if rounding spoils them.

        Scales that do not vary have one row. The residual of a remote response needs fewer digits,
        if the response was ``observed``.
        """
        xp, coef = namespace(self), self.draws["coef"]
        residuals = self.y[index, None] - _products(self.x[index], coef)
        scales = self.draws["scale"][None]
        if self.z.size:
            scales = scales * xp.exp(_products(self.z[index], self.draws["scale_slope"]))
        rounding_error = xp.finfo(coef.dtype).eps * matmul(abs(self.x[index]), abs(coef[0]))
        size = scales.mean(axis=1) + (xp.abs(residuals).mean(axis=1) if observed else 0)
        spoilt = rounding_error > 0.05 * size
        return xp.where(spoilt[:, None], xp.nan, residuals), scales

    def margins(self, index: Array, z: Array, scales: Array) -> Array:
        """By how many scales the fit passes the limits of some rows, whose errors are ``z``."""
        assert self.sides is not None
        half = 0 if self.rounding is None else self.rounding / 2
        return self.xp.clip(half / scales - self.sides[index, None] * z, -1e30, 1e30)

    def or_censored(self, index: Array, values: Array, others: Callable[[], Array]) -> Array:
        """``values``, but ``others()`` in those of some rows that are censored."""
        if self.sides is None:
            return values
        censored = self.sides[index, None] != 0
        if self.xp is np and not censored.any():
            return values
        found = others()
        return (jnp if is_traced(values, found) else self.xp).where(censored, found, values)

    def map(self, function: Callable[..., Tree], law: str, *arguments: Any) -> Tree:
        """Join ``function(self, law, index, *arguments)`` over batches, with the rows last."""
        return map_rows(function, self, (len(self.y), len(self.shape)), law, *arguments)

    def settle(self, values: Array) -> Array:
        """``values`` in the dtype and place of the draws, with a warning if any is NaN."""
        if is_traced(values):
            return values
        return self.xp.asarray(_warned(values), self.shape.dtype)


def _products(x: Array, coef: Array) -> Array:
    """``x @ coef.T``. Row by row, BLAS wakes no threads, which would spin beside XLA's."""
    if namespace(x, coef) is np and x.shape[1] <= _FEW_COLUMNS:
        return (x[:, None] @ np.ascontiguousarray(coef.T))[:, 0]
    return matmul(x, coef.T)


def _warned(values: Array) -> Array:
    if not is_traced(values) and np.isnan(values).any():
        warn(
            "Some results are NaN: either draws failed, or their dtype is too coarse for the "
            "fitted values. Centre x and y, or fit them as NumPy arrays outside jit."
        )
    return values


def matched_columns(
    name: str, given: Any, names: tuple[str, ...] | None, width: int
) -> Array | None:
    """New predictors, with a frame's columns put in the order of the fit."""
    if (given is None) != (width == 0):
        raise ValueError(f"{name} must be {'given' if width else 'None'}, as it was in the fit.")
    if given is None:
        return None
    if names and hasattr(given, "columns"):
        columns = {str(column): column for column in given.columns}
        if missing := [column for column in names if column not in columns]:
            raise ValueError(f"{name} lacks the column {missing[0]!r}, which the fit used.")
        given = given[[columns[column] for column in names]]
    array, _ = checks.data(given, name)
    if array.shape[1] != width:
        raise ValueError(
            f"{name} must have shape (rows, {width}), as in the fit, not {array.shape}; leave out "
            "the intercept's column."
        )
    return array


def from_frame(
    posterior: Posterior, x: Any, y: Any, scale_x: Any, responses: bool = True
) -> tuple[Any, Any, Any]:
    """``x``, ``y`` and ``scale_x`` as the fit took them. A formula makes all three from ``x``."""
    if posterior.status.ndim > 1:
        raise ValueError(
            f"This is a batch of {posterior.status.shape[:-1]} posteriors; use jax.vmap."
        )
    if (formula := posterior.formula) is None:
        if responses and y is None:
            raise TypeError("y must be given; only a fit by formula finds it in a frame.")
        return x, y, scale_x
    if y is not None or scale_x is not None:
        raise TypeError("A fit by formula takes one frame; leave out y and scale_x.")
    if x is None and not (responses or formula.variables):
        return None, None, None
    return formula.arguments(x, responses)


class Observed(NamedTuple):
    """Responses as they were recorded, and their detection limits; each ``(rows,)``.

    They are on the scale of ``predict``: a formula's transform is applied, and its offset is not
    taken off. A response is censored where it equals a limit. An absent limit is infinite.
    """

    y: Array
    lower: Array
    upper: Array


def observed(posterior: Posterior, x: Any, y: Any = None, scale_x: Any = None) -> Observed:
    """The responses of some rows, for any of the three kinds of regression."""
    given = x, y, scale_x
    y = design.response(from_frame(posterior, *given)[1])
    offsets: Array | float = 0.0
    if posterior.formula is not None:
        y, offsets = posterior.formula.responses(x), posterior.formula.offsets(x)
    if not isinstance(posterior.model, RegressionModel) or posterior.model.censored is None:
        return Observed(y, np.full(len(y), -np.inf), np.full(len(y), np.inf))
    rows = checked_rows(posterior, *given)
    ends, xp = _limits(posterior, x, len(y), None)[0], rows.xp
    assert ends is not None
    assert rows.sides is not None
    lower, upper = (xp.broadcast_to(xp.asarray(a + offsets, rows.y.dtype), y.shape) for a in ends)
    return Observed(
        xp.where(rows.sides < 0, lower, xp.where(rows.sides > 0, upper, y)), lower, upper
    )


def _limits(posterior: Posterior, frame: Any, n: int, censored: Any) -> tuple[Limits | None, bool]:
    """The limits of ``n`` rows, and whether they hold only if those are the fitted rows."""
    own, formula = posterior.model.censored, posterior.formula
    if own is None and censored is not None:
        raise ValueError("censored is for fits that had it; this one takes every y as exact.")
    if censored is None and formula is not None:
        censored = formula.limits
    if censored is not None:
        given = limits.pair(censored)
        given = given if formula is None else limits.pair(formula.sampled_limits(frame, given))
        return limits.checked(given, n), False
    if own is None or not own.by_row:
        return own, False
    return Limits(*(take(a, np.arange(n).clip(max=len(a) - 1)) if a.ndim else a for a in own)), True


def _with_intercept(x: Array, y: Any, intercept: bool) -> Array:
    x, _ = design.predictors("x", x, len(y))
    return namespace(x).concatenate([np.ones((len(y), int(intercept)), x.dtype), x], axis=1)


def _response(y: Any, *predictors: Any) -> Array:
    """``y``, or if it is None a zero for each row."""
    if y is not None:
        return design.response(y)
    return np.zeros(max(len(a) for a in (*predictors, [0]) if a is not None))


def checked_rows(
    posterior: Posterior,
    x: Any,
    y: Any,
    scale_x: Any,
    *,
    responses: bool = True,
    fitted: bool = False,
    censored: Any = None,
) -> ScoredRows:
    """Rows that suit ``posterior``. Without ``responses``, ``y`` is None and becomes zero.

    If they must be the ``fitted`` ones, and traced ones are not, ``y`` becomes NaN.
    """
    if is_mm(posterior):
        raise TypeError(
            "An MM fit assumes no law of the errors, so it has no likelihood. It has predict, "
            "outlier_weights and leverage; for the rest, use sample_regression."
        )
    if not (isinstance(posterior, Posterior) and isinstance(posterior.model, RegressionModel)):
        raise TypeError("posterior must come from sample_regression or sample_formula.")
    model = posterior.model
    frame, (x, y, scale_x) = x, from_frame(posterior, x, y, scale_x, responses)
    checks.require_aligned(y, x=x, scale_x=scale_x)
    eps = design.precision(y)
    x = matched_columns("x", x, model.names, len(model.coef_names) - model.intercept)
    z = matched_columns("scale_x", scale_x, model.scale_names, len(model.scale_sd))
    if x is not None and z is not None and len(x) != len(z):
        raise ValueError(f"x has {len(x)} rows but scale_x has {len(z)}; they must match.")
    y = _response(y, x, z)
    x, (z, _) = _with_intercept(x, y, model.intercept), design.predictors("scale_x", z, len(y))
    ends, by_row = _limits(posterior, frame, len(y), censored) if responses else (None, False)
    y, sides = (y, None) if ends is None else limits.censor(y, ends, eps)
    if fitted or by_row:
        y = _fitted_responses(posterior, x[:, model.intercept :], y, z, ends, by_row)
    family, draws = model.family, posterior.draws
    shape = draws.get(family.shape_name, fixed_shape(family))
    xp = namespace(x, y, z, draws, family if is_traced(shape) else None)
    z = z - model.scale_centre[None]
    shape = xp.broadcast_to(math.inf if shape is None else shape, draws["scale"].shape)
    rows = ScoredRows(x, y, z, draws, shape, rounding_step(family), sides)
    dtype = np.float64 if xp is np else jnp.result_type(draws["scale"])
    return jax.tree.map(lambda a: xp.asarray(a, dtype), rows)


def _fitted_responses(
    posterior: Posterior, x: Array, y: Array, z: Array, ends: Limits | None, by_row: bool
) -> Array:
    """``y``, if these are the fitted data. The fit's own limits ``by_row`` fix their order too."""
    model = posterior.model
    n = posterior.num_rows if model.num_kept is None else model.num_kept
    same: Flag | bool = len(y) == n
    if model.fingerprint is not None and (is_traced(same) or same):
        same &= matches(model.fingerprint, x, y, z, ends)
    if is_traced(same):
        return jnp.where(same, y, jnp.nan)
    if same:
        return y
    if by_row:
        raise ValueError(
            f"The fit has limits for each of its {n} rows, and these are not those rows in their "
            "order. log_likelihood, outlier_weights and loo take the rows' own as censored=."
        )
    if len(y) != n:
        raise ValueError(
            f"loo needs the {n} rows that were fitted, not {len(y)}; "
            "log_likelihood scores new ones."
        )
    raise ValueError(
        "These are not the data that were fitted, which loo needs; log_likelihood scores new ones."
    )


@any_mode
def predict(
    key: jax.Array, posterior: Posterior, x: Any = None, *, scale_x: Any = None, noise: bool = True
) -> Array:
    """New responses at each row of ``x``, one for each draw, as ``(draws, rows)``.

    They are neither rounded nor censored. With ``noise=False`` they are the fitted values, without
    errors. A fit that has no predictors gives one column. For a fit by formula, ``x`` is a frame
    like the data, which need not have the response. A quantile regression has no law of errors, and
    gives its fitted quantiles as ``(draws, levels, rows)``. Nor has an MM fit, which gives fitted
    values.
    """
    key = checks.key(key)
    if is_mm(posterior) or _is_quantile_regression(posterior):
        return _fitted_values(posterior, x, scale_x)
    rows = checked_rows(posterior, x, None, scale_x, responses=False)
    checks.require_size("The number of draws times rows", len(rows.shape) * len(rows.y))
    return rows.settle(rows.map(deviations, posterior.model.family.law, key if noise else None))


def deviations(rows: ScoredRows, law: str, index: Array, key: jax.Array | None) -> Array:
    """New responses, or fitted values without a ``key``, less ``rows.y``; ``(rows, draws)``."""
    residuals, scales = rows.errors(index, observed=False)
    if key is None:
        return -residuals
    errors = _errors(key, index, rows.shape, law)
    return scales * (errors if is_traced(errors) else np.asarray(errors)) - residuals


def _is_quantile_regression(posterior: Posterior) -> bool:
    if not (isinstance(posterior, Posterior) and isinstance(posterior.model, BootstrapModel)):
        return False
    return (
        "coef" in posterior.variables()
        and posterior.model.evidence(posterior, "coef").levels is not None
    )


def is_mm(posterior: Posterior) -> bool:
    """Whether it comes from ``sample_mm_regression``."""
    return isinstance(posterior, Posterior) and isinstance(posterior.model, MMRegressionModel)


def is_linear(posterior: Posterior) -> bool:
    """Whether it is of any of the three kinds of regression."""
    likelihood = isinstance(posterior, Posterior) and isinstance(posterior.model, RegressionModel)
    return likelihood or is_mm(posterior) or _is_quantile_regression(posterior)


def linear_rows(
    posterior: Posterior, x: Any, y: Any, scale_x: Any = None, responses: bool = True
) -> tuple[Array, Array]:
    """Checked predictors, with the intercept's ones, and responses. There is no ``scale_x``."""
    x, y, _ = from_frame(posterior, x, y, scale_x, responses)
    checks.require_aligned(y, x=x)
    width, intercept = posterior.draws["coef"].shape[-1], posterior.model.intercept
    matched_columns("scale_x", scale_x, None, 0)
    x = matched_columns("x", x, posterior.names, width - intercept)
    y = _response(y, x)
    return _with_intercept(x, y, intercept), y


def robust_residuals(
    x: Array, y: Array, coef: Array, scale: Array, sides: Array | None = None
) -> Array:
    """In scales; in float64 on the host unless something is traced.

    With ``sides``, a censored row has the least residual that its limit allows.
    """
    xp = jnp if is_traced(x, y, coef) else np
    x, y, coef, scale = (
        xp.asarray(a, np.float64 if xp is np else coef.dtype) for a in (x, y, coef, scale)
    )
    with np.errstate(all="ignore"):
        residuals = (y - matmul(x, coef)) / scale
        return residuals if sides is None else xp.where(sides * residuals < 0, 0, residuals)


def _fitted_values(posterior: Posterior, x: Any, scale_x: Any) -> Array:
    (x, zero), coef = linear_rows(posterior, x, None, scale_x, False), posterior.draws["coef"]
    checks.require_size("The number of fitted values", coef[..., 0].size * len(x))
    xp = namespace(x, coef)
    columns = xp.asarray(x, coef.dtype).T
    fitted = matmul(coef.reshape(-1, len(columns)), columns).reshape(*coef.shape[:-1], len(x))
    if zero.any():  # A response of zero, less a formula's offset.
        fitted = fitted - xp.broadcast_to(xp.asarray(zero, coef.dtype), fitted.shape)
    if xp is np:
        return fitted
    # Terms that cancel can leave less than their rounding.
    rounding_error = xp.finfo(coef.dtype).eps * matmul(abs(coef[0]), abs(columns))
    spoilt = rounding_error > xp.maximum(0.1 * fitted.std(axis=0), 1e-6 * abs(fitted[0]))
    return _warned(xp.where(spoilt[None], xp.nan, fitted))


@programs.jit("law")
def _errors(key: jax.Array, index: jax.Array, shape: jax.Array, law: str) -> jax.Array:
    def row(i: jax.Array) -> jax.Array:
        noise = Noise(seed_from(jax.random.fold_in(key, i)), shape.dtype)
        return noise.errors(law, shape, len(shape))

    return jax.vmap(row)(index)


def pointwise(rows: ScoredRows, law: str, index: Array) -> Array:
    """The log likelihood of some rows, as ``(rows, draws)``."""
    (residuals, scales), xp = rows.errors(index), rows.xp
    z = residuals / scales
    log_z = xp.log(xp.maximum(abs(z), xp.finfo(z.dtype).tiny ** 0.9))
    if rows.rounding is not None:
        half = xp.broadcast_to(rows.rounding / 2 / scales, z.shape)
        logs = _log_mass(xp.clip(z, -1e30, 1e30), log_z, half, rows.shape, law)
    else:
        density = _log_density(log_z, rows.shape, law)
        logs = (density if is_traced(density) else np.asarray(density)) - xp.log(scales)
    x = 1 / rows.shape[None]
    return rows.or_censored(index, logs, lambda: log_beyond(rows.margins(index, z, scales), x, law))


@programs.jit("law")
def _log_density(log_z: jax.Array, shape: jax.Array, law: str) -> jax.Array:
    if law == "t":
        return densities.t_log_density(log_z, 1 / shape[None])
    return densities.ep_log_density(log_z, shape[None] if law == "ep" else jnp.full_like(log_z, 2))


@programs.jit("law")
def _log_mass(
    z: jax.Array, log_z: jax.Array, half: jax.Array, shape: jax.Array, law: str
) -> jax.Array:
    if law == "t":
        return densities.t_log_mass(z, log_z, half, 1 / shape[None])
    return densities.ep_log_mass(z, half, shape[None] if law == "ep" else jnp.full_like(z, 2))


@any_mode
def log_likelihood(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, censored: Any = None
) -> Array:
    """The log density of each response under each draw, as ``(draws, rows)``.

    For a fit with ``rounding`` it is the log probability of the response's cell, and for a
    censored response that of passing its limit. The limits are the fit's, unless ``censored`` gives
    others.
    """
    rows = checked_rows(posterior, x, y, scale_x, censored=censored)
    checks.require_size("The number of draws times rows", len(rows.shape) * len(rows.y))
    return rows.settle(rows.map(pointwise, posterior.model.family.law))


@any_mode
def outlier_weights(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, censored: Any = None
) -> Array:
    """A weight for each row, which is small for an outlier.

    Under Student-t it is the posterior mean of the row's latent precision,
    ``(df + 1) / (df + z ** 2)``, where a rounded response may lie anywhere in its cell, and a
    censored one anywhere beyond its limit. Under EP it is one over that of its latent width,
    ``1 + |z| ** power / power``. Under normal errors it is one.

    For an MM fit it is the bisquare weight, from one down to zero for a rejected row. So it is for
    a likelihood fit that bad leverage points carry, whose own weights would blame the wrong rows.
    """
    if is_mm(posterior):
        (x, y), model = linear_rows(posterior, x, y, scale_x), posterior.model
        weights = bisquare.weight(robust_residuals(x, y, model.estimate, model.scale))
        if is_traced(weights) or namespace(posterior.draws) is np:
            return _warned(weights)
        return placed_like(_warned(weights).astype(model.scale.dtype), model.scale)
    rows = checked_rows(posterior, x, y, scale_x, censored=censored)
    found = posterior.model.resistant
    if found is None or not (is_traced(found) or found.carried):
        return rows.settle(rows.map(_weights, posterior.model.family.law))
    weights = bisquare.weight(robust_residuals(rows.x, rows.y, found.coef, found.scale, rows.sides))
    if is_traced(found):
        weights = jnp.where(found.carried, weights, rows.map(_weights, posterior.model.family.law))
    return rows.settle(weights)


def _weights(rows: ScoredRows, law: str, index: Array) -> Array:
    (residuals, scales), shape = rows.errors(index), rows.shape[None]
    signed = residuals / scales
    z = rows.xp.abs(signed)
    if law == "ep":
        return 1 / (1 + z**shape / shape).mean(axis=1)
    precisions: Array
    if rows.rounding is not None:
        half = rows.xp.broadcast_to(rows.rounding / 2 / scales, z.shape)
        precisions = mean_precision(rows.xp.minimum(z, 1e18), half, 1 / shape)
    else:
        precisions = (1 + 1 / shape) / (1 + z / shape * z)
    if law == "t":
        precisions = rows.or_censored(
            index,
            precisions,
            lambda: precision_beyond(rows.margins(index, signed, scales), 1 / shape),
        )
    return precisions.mean(axis=1)
