"""The p-norms, and lengths that a dtype can hold."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.numerics.arrays import namespace
from jaxrobust_kernels.numerics.orders import dual_order as dual_order


def power(a: Array, exponent: float) -> Array:
    """``a ** exponent`` for ``a >= 0``, in operations that XLA vectorises."""
    if exponent == 0.5:
        return jnp.sqrt(a)
    if exponent == -0.5:
        return lax.rsqrt(a)
    if exponent == int(exponent) and exponent > 0:
        return a ** int(exponent)
    return jnp.exp(exponent * jnp.log(a))


def norm(a: Array, p: float) -> Array:
    """The p-norm along the last axis, free of overflow and underflow."""
    xp = namespace(a)
    largest = xp.max(xp.abs(a), axis=-1, keepdims=True)
    if p == math.inf:
        return largest[..., 0]
    ratios = xp.where(xp.abs(a) == largest, 1, xp.abs(a) / xp.where(largest > 0, largest, 1))
    return largest[..., 0] * xp.sum(ratios**p, axis=-1) ** (1 / p)


def is_polyhedral(p: float) -> bool:
    """Whether the norm has flat faces, so that the objective has no curvature."""
    return p in (1, math.inf)


def dual_norm(a: Array, p: float) -> Array:
    """The q-norm along the last axis, where 1/p + 1/q = 1."""
    return norm(a, dual_order(p))


def reach(dtype: DTypeLike) -> float:
    """The distance, in spreads, past which rows are pulled in along their direction."""
    return float(np.finfo(dtype).max) / 2**20


def shorten(x: Array, scale: Array | float, limit: float) -> Array:
    """``x / scale``, with no entry above ``limit`` and the direction of each column kept.

    A ``(k,)`` scale stands for k separate problems, and each is shortened alone.
    """
    sizes = jnp.abs(x) if jnp.ndim(scale) else jnp.max(jnp.abs(x), axis=0, keepdims=True)
    return x / lax.stop_gradient(jnp.maximum(jnp.reshape(scale, (-1, 1)), sizes / limit))
