"""The unsmoothed gradient for a batch of draws, as cheaply as each norm allows."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.location.curvature import column_max, column_sum, matmul

_MAX_UNROLLED = 16
_MAX_DIFFERENCED = 4
_MAX_UNSCALED_ORDER = 4


def _power(a: Array, exponent: float) -> Array:
    """``a ** exponent`` for ``a >= 0``, in operations that XLA vectorises."""
    if exponent == 0.5:
        return jnp.sqrt(a)
    if exponent == int(exponent) and 0 < exponent < _MAX_UNSCALED_ORDER:
        return a ** int(exponent)
    return jnp.exp(exponent * jnp.log(a))


def scores(d: Array, p: float) -> Array:
    """The gradient of the norm of each column of ``d``; zero for a zero column."""
    ratio = jnp.abs(d) / jnp.maximum(column_max(jnp.abs(d)), jnp.finfo(d.dtype).tiny)
    slope = _power(ratio, p - 1)
    return jnp.sign(d) * slope * _power(jnp.maximum(column_sum(slope * ratio), 1), 1 / p - 1)


def scores_and_ones(d: Array, p: float) -> Array:
    """``scores`` over a row of ones, so that one product also sums the weights."""
    return jnp.concatenate([scores(d, p), jnp.ones_like(d[:1])])


def pull(x: Array, weights: Array, t: Array, p: float) -> Array:
    """``sum_i weights[b, i] * score(x[:, i] - t[b])``, or NaN where ``t[b]`` is too near a row."""
    k = len(x)
    if p == 2:
        return _euclidean_pull(x, weights, t)
    if k > _MAX_UNROLLED or p > _MAX_UNSCALED_ORDER:
        d = (x[:, None] - t.T[:, :, None]).reshape(k, -1)
        return jnp.sum(weights[None] * scores(d, p).reshape(k, *weights.shape), axis=2).T
    d = [x[j][None] - t[:, j, None] for j in range(k)]
    slopes = [jnp.copysign(_power(jnp.abs(column), p - 1), column) for column in d]
    total = functools.reduce(jnp.add, map(jnp.multiply, slopes, d))
    factor = weights * _power(total, 1 / p - 1)
    return jnp.stack([jnp.sum(factor * slope, axis=1) for slope in slopes], axis=1)


def _euclidean_pull(x: Array, weights: Array, t: Array) -> Array:
    k = len(x)
    t_squared = jnp.sum(t * t, axis=1, keepdims=True)
    if k <= _MAX_DIFFERENCED:
        squared = functools.reduce(jnp.add, ((x[j][None] - t[:, j, None]) ** 2 for j in range(k)))
        too_near = 1e-8
    else:
        squared = jnp.sum(x * x, axis=0)[None] + matmul(-2 * t, x) + t_squared
        too_near = 1e-3
    # Close to a row these expansions cancel, so such a draw is given up.
    factor = jnp.where(squared > too_near * t_squared, weights * lax.rsqrt(squared), jnp.nan)
    sums = matmul(factor, jnp.concatenate([x, jnp.ones_like(x[:1])]).T)
    return sums[:, :k] - t * sums[:, k:]
