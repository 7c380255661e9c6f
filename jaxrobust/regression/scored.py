"""Rows that a regression's posterior is to predict or to score, checked against its fit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import BootstrapModel
from jaxrobust.core.results import Posterior, warn
from jaxrobust.mm.posterior import MMRegressionModel
from jaxrobust.regression import fitted_limits
from jaxrobust.regression.batches import map_rows
from jaxrobust.regression.families import fixed_shape, rounding_step
from jaxrobust.regression.fingerprint import matches
from jaxrobust.regression.fitted_limits import Censored, on_grid
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels.numerics.arrays import Array, Flag, Tree, namespace
from jaxrobust_kernels.numerics.linalg import matmul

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
        return self.xp.asarray(warned(values), self.shape.dtype)


def _products(x: Array, coef: Array) -> Array:
    """``x @ coef.T``. Row by row, BLAS wakes no threads, which would spin beside XLA's."""
    if namespace(x, coef) is np and x.shape[1] <= _FEW_COLUMNS:
        return (x[:, None] @ np.ascontiguousarray(coef.T))[:, 0]
    return matmul(x, coef.T)


def warned(values: Array) -> Array:
    """``values``, with a warning if any is NaN."""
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
    return formula.arguments(without_dropped(posterior, x) if responses else x, responses)


def without_dropped(posterior: Posterior, x: Any) -> Any:
    """``x``, without the rows that a fit with ``missing="drop"`` leaves out."""
    return x if posterior.formula is None else posterior.formula.without_dropped(x)


def row_labels(posterior: Posterior, x: Any, y: Any) -> Any:
    """The pandas index of the rows that are read, their positions if some are dropped, or None."""
    index = next((a.index for a in (y, x) if hasattr(a, "iloc")), None)
    if posterior.formula is None or not posterior.formula.required:
        return index
    kept = posterior.formula.complete(x)
    return np.flatnonzero(kept) if index is None else index[kept]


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
    responses = from_frame(posterior, x := without_dropped(posterior, x), y, scale_x)[1]
    y = design.response(responses)
    _, sides, ends = fitted_limits.censor(posterior, x, y, design.precision(responses))
    offsets: Array | float = 0.0
    if posterior.formula is not None:
        y, offsets = posterior.formula.responses(x), posterior.formula.offsets(x)
    if ends is None or sides is None:
        return Observed(y, np.full(len(y), -np.inf), np.full(len(y), np.inf))
    xp = namespace(y, sides, ends, posterior.model.grid_origin)
    lower, upper = (
        xp.broadcast_to(xp.asarray(on_grid(posterior.model, a, side) + offsets, float), y.shape)
        for a, side in zip(ends, (-1, 1), strict=True)
    )
    return Observed(xp.where(sides < 0, lower, xp.where(sides > 0, upper, y)), lower, upper)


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
    y, sides, _ = (
        fitted_limits.censor(posterior, frame, y, eps, censored) if responses else Censored(y)
    )
    if fitted:
        y = _fitted_responses(posterior, x[:, model.intercept :], y, z)
    y = on_grid(model, y, sides)
    family, draws = model.family, posterior.draws
    shape = draws.get(family.shape_name, fixed_shape(family))
    xp = namespace(x, y, z, draws, family if is_traced(shape) else None)
    z = z - model.scale_centre[None]
    shape = xp.broadcast_to(math.inf if shape is None else shape, draws["scale"].shape)
    rows = ScoredRows(x, y, z, draws, shape, rounding_step(family), sides)
    dtype = np.float64 if xp is np else jnp.result_type(draws["scale"])
    return jax.tree.map(lambda a: xp.asarray(a, dtype), rows)


def _fitted_responses(posterior: Posterior, x: Array, y: Array, z: Array) -> Array:
    """``y``, if these are the fitted data."""
    known, n = posterior.model.fingerprint, fitted_limits.num_fitted(posterior)
    same: Flag | bool = len(y) == n
    if known is not None and (is_traced(same) or same):
        same &= matches(known, [x, y, z])
    if is_traced(same):
        return jnp.where(same, y, jnp.nan)
    if same:
        return y
    if len(y) != n:
        raise ValueError(
            f"loo needs the {n} rows that were fitted, not {len(y)}; "
            "log_likelihood scores new ones."
        )
    raise ValueError(
        "These are not the data that were fitted, which loo needs; log_likelihood scores new ones."
    )


def is_quantile_regression(posterior: Posterior) -> bool:
    """Whether it comes from ``sample_quantile_regression``."""
    if not (isinstance(posterior, Posterior) and isinstance(posterior.model, BootstrapModel)):
        return False
    return (
        "coef" in posterior.variables()
        and posterior.model.evidence(posterior, "coef").levels is not None
    )


def is_mm(posterior: Posterior) -> bool:
    """Whether it comes from ``sample_mm_regression``."""
    fitted = isinstance(posterior, Posterior) and isinstance(posterior.model, MMRegressionModel)
    return fitted and "coef" in posterior.variables()


def is_linear(posterior: Posterior) -> bool:
    """Whether it is of any of the three kinds of regression."""
    likelihood = isinstance(posterior, Posterior) and isinstance(posterior.model, RegressionModel)
    return likelihood or is_mm(posterior) or is_quantile_regression(posterior)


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
