"""One weighted problem, and the lengths that its tolerances are measured in."""

import math
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.order import typical_size
from jaxrobust_kernels.reductions import every, some


class Problem(NamedTuple):
    """Minimise ``sum_i weights[i] * (|x[:, i] - t|_p + <u, x[:, i] - t>)`` over ``t``.

    Attributes:
        x: Conditioned data, ``(k, n)``.
        weights: ``(n,)``, not negative, the largest of order one. They need not sum to one.
        u: The direction, ``(k,)``.
    """

    x: Array
    weights: Array
    u: Array


class Source(Protocol):
    """A pytree that builds problems by number, so that they need not all be in memory."""

    def problem(self, index: Array) -> Problem:
        """Problem number ``index``."""


def norm(a: Array, p: float) -> Array:
    """The p-norm along the last axis, free of overflow and underflow."""
    largest = jnp.max(jnp.abs(a), axis=-1, keepdims=True)
    if p == math.inf:
        return largest[..., 0]
    ratios = jnp.where(jnp.abs(a) == largest, 1, jnp.abs(a) / largest)
    return largest[..., 0] * jnp.sum(ratios**p, axis=-1) ** (1 / p)


def dual_order(p: float) -> float:
    """The q for which 1/p + 1/q = 1."""
    return math.inf if p == 1 else 1.0 if p == math.inf else p / (p - 1)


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


def column_spreads(x: Array, weights: Array) -> Array:
    """The typical distance from the centre in each of ``k`` columns; 0 for a constant one."""
    sizes = jnp.abs(x)
    spreads = typical_size(jnp.concatenate([sizes, jnp.max(sizes, 0, keepdims=True)]), weights)
    return jnp.minimum(spreads[:-1], spreads[-1])


def lengths(spreads: Array) -> Array:
    """Positive units for the error in each column: a constant column borrows the widest."""
    widest = jnp.where(jnp.max(spreads) > 0, jnp.max(spreads), 1)
    return jnp.where(
        spreads > 0, jnp.maximum(spreads, widest * reach(spreads.dtype) ** -0.6), widest
    )


def is_valid(problem: Problem, p: float) -> Array:
    """Whether the problem has a minimiser; one answer for each of ``(m, k)`` directions."""
    x, weights, u = problem
    weighted = every(jnp.isfinite(weights) & (weights >= 0)) & some(weights > 0)
    return every(jnp.isfinite(x)) & weighted & (dual_norm(u, p) < 1)
