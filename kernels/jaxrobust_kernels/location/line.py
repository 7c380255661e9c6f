"""Problems whose rows lie on one line, where the answer is an ordinary weighted quantile."""

import math

import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.numerics.order import excess_above, lower_quantile
from jaxrobust_kernels.numerics.reductions import every, greatest, some


def segment(positions: Array, weights: Array, u: Array) -> Array:
    """The two rows that bound the quantile at level ``(1 + u) / 2``; equal if it is unique."""
    total, counted = weights.sum(), weights > 0
    lightest = -greatest(jnp.where(counted, -weights, -jnp.inf))
    slack = jnp.minimum(4 * jnp.finfo(weights.dtype).eps * total, lightest / 2)
    low = lower_quantile(positions, weights, slack - u * total)
    tied = excess_above(positions, weights, low) >= -slack - u * total
    first = jnp.argmin(jnp.where(counted & ~(positions < low), positions, jnp.inf))
    above = counted & (positions > low)
    second = jnp.argmin(jnp.where(above, positions, jnp.inf))
    return jnp.stack([first, jnp.where(tied & some(above), second, first)]).astype(jnp.int32)


def solve(problem: Problem, resolution: Array, p: float) -> tuple[Array, Array]:
    """The rows whose midpoint solves the problem, and whether the problem is one of a line.

    It is if the rows are collinear and ``u`` does not point off their line, both to within
    rounding. ``resolution`` is how far rounding had moved each column before it was centred.
    """
    x, weights, u = problem
    if len(x) == 1:
        return segment(x[0], weights, u[0]), jnp.array(True)
    eps = 4 * jnp.finfo(x.dtype).eps
    counted = weights > 0
    sizes = jnp.max(jnp.abs(x), axis=0)
    origin = x[:, jnp.argmin(jnp.where(counted, sizes, jnp.inf)), None]
    d = jnp.where(counted[None], x - origin, 0)
    span = d[:, jnp.argmax(jnp.max(jnp.abs(d), axis=0))]
    axis = jnp.argmax(jnp.abs(span))
    slope = span / jnp.where(span[axis] == 0, 1, span[axis])

    rounding = eps * (jnp.abs(x) + jnp.abs(origin)) + resolution[:, None]
    rounding += jnp.abs(slope)[:, None] * rounding[axis][None]
    collinear = every(jnp.abs(d - slope[:, None] * d[axis][None]) <= rounding)

    tangent = slope / jnp.maximum(norm(slope, p), 1)
    along = jnp.sum(u * tangent)
    if p == math.inf:  # The gradient of the norm along the line has one entry.
        across, p = u - along * (jnp.arange(len(u)) == axis), 1
    else:
        across = u - along * jnp.sign(tangent) * jnp.abs(tangent) ** (p - 1)
    parallel = jnp.all(jnp.abs(across) <= eps * p * jnp.abs(along)) | jnp.all(span == 0)
    return segment(x[axis], weights, along), collinear & parallel
