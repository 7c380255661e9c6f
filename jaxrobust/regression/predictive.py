"""What a regression's posterior says about rows: predictions, likelihoods and outlier weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, placed_like
from jaxrobust.core.results import Posterior
from jaxrobust.regression.scored import (
    ScoredRows,
    checked_rows,
    is_mm,
    is_quantile_regression,
    linear_rows,
    warned,
)
from jaxrobust_kernels import programs
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression import (
    Noise,
    densities,
    log_beyond,
    mean_precision,
    precision_beyond,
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
    if is_mm(posterior) or is_quantile_regression(posterior):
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
    return warned(xp.where(spoilt[None], xp.nan, fitted))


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

    For an MM fit it is the bisquare weight, from one down to zero for a rejected row. Any fit that
    bad leverage points carry has those of ``model.resistant``, as its own blame the wrong rows.
    """
    if is_mm(posterior):
        (x, y), model = linear_rows(posterior, x, y, scale_x), posterior.model
        weights = bisquare.weight(robust_residuals(x, y, model.resistant_coef, model.scale))
        if is_traced(weights) or namespace(posterior.draws) is np:
            return warned(weights)
        return placed_like(warned(weights).astype(model.scale.dtype), model.scale)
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
