"""One weighted problem, and the lengths that its tolerances are measured in."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.numerics.norms import dual_norm, reach
from jaxrobust_kernels.numerics.order import typical_size
from jaxrobust_kernels.numerics.reductions import every, some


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


class Problems(Protocol):
    """A pytree that builds problems by number, so that they need not all be in memory."""

    def problem(self, index: Array) -> Problem:
        """Problem number ``index``."""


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
