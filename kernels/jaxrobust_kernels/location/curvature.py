"""Scores and curvature of the smoothed norm, row by row, without cancellation.

Each ``|d_j|`` in the norm becomes ``hypot(d_j, smoothing)``. That keeps the objective convex,
and rounds off both its cusps at the rows and, for p < 2, its creases at tied coordinates.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Above this many columns, systems are solved without forming a k x k matrix.
MAX_DENSE = 32
_MAX_UNROLLED = 4
_LEAST_LOG_SCORE = -30.0

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def column_sum(a: Array) -> Array:
    """Sum ``(k, n)`` to ``(1, n)``. Written out for small k, where it then fuses."""
    return functools.reduce(jnp.add, a)[None] if len(a) <= _MAX_UNROLLED else a.sum(0)[None]


def column_max(a: Array) -> Array:
    """The maximum of ``(k, n)`` as ``(1, n)``."""
    return functools.reduce(jnp.maximum, a)[None] if len(a) <= _MAX_UNROLLED else a.max(0)[None]


class Terms(NamedTuple):
    """What each row adds to the gradient and Hessian; ``(k, n)`` unless stated.

    Attributes:
        score: The gradient of the row's norm.
        whole: ``score`` rounded to -1, 0 or 1.
        fraction: ``score - whole`` to full relative precision. In a flat valley the whole
            parts cancel, and these alone locate the minimum.
        diagonal: The diagonal of the row's weighted Hessian.
        coupling: ``(1, n)``. Off the diagonal, that Hessian is ``-coupling * score * score'``.
        drift: The derivative of ``score`` in the logarithm of the smoothing.
        roughness: How fast ``diagonal`` changes, relative to itself, per unit of distance.
        distance: ``(1, n)``, the smoothed norm.
    """

    score: Array
    whole: Array
    fraction: Array
    diagonal: Array
    coupling: Array
    drift: Array
    roughness: Array
    distance: Array


def row_terms(
    d: Array, weights: Array, u: Array, smoothing: Array, p: float, unit: Array | float = 1.0
) -> Terms:
    """The terms at differences ``d = x - t``; curvatures are multiplied by the length ``unit``."""
    weights = weights[None]
    longer = jnp.maximum(jnp.abs(d), smoothing)
    size = longer * jnp.sqrt(1 + (jnp.minimum(jnp.abs(d), smoothing) / longer) ** 2)
    size = lax.optimization_barrier(size)  # One rounding, so that it equals its own maximum.
    cosine, blur = d / size, (smoothing / size) ** 2

    largest = column_max(size)
    leads = size == largest
    log_ratio = jnp.log(jnp.maximum(size / largest, jnp.finfo(d.dtype).tiny))
    log_ratio -= lax.stop_gradient(jnp.where(leads, log_ratio, 0))
    power = jnp.exp(p * log_ratio)
    rest = column_sum(power - leads) + (column_sum(leads.astype(d.dtype)) - 1)
    log_norm = jnp.log1p(rest) / p
    distance = largest * jnp.exp(log_norm)
    share = power / (1 + rest)
    complement = (rest + (1 - power)) / (1 + rest)

    log_slope = (p - 1) * (log_ratio - log_norm)
    if p > 2:
        # A narrow column's scores can all underflow. With u_j = 0 only their ratios matter.
        top = jnp.max(jnp.where(weights > 0, log_slope, -jnp.inf), axis=1)
        lift = jnp.where(u == 0, jnp.maximum(_LEAST_LOG_SCORE - top, 0), 0)
        log_slope = jnp.minimum(log_slope + lax.stop_gradient(lift)[:, None], 0)
    slope = jnp.exp(log_slope)
    score = slope * cosine
    whole = jnp.where(jnp.abs(score) > 0.5, jnp.sign(d), 0)
    shortfall = slope * blur / (1 + jnp.abs(cosine)) - jnp.expm1(log_slope)
    return Terms(
        score=score,
        whole=whole,
        fraction=jnp.where(whole == 0, score, -whole * shortfall),
        diagonal=weights * (unit / size) * slope * ((p - 1) * cosine**2 * complement + blur),
        coupling=(p - 1) * weights * (unit / distance),
        drift=score * ((p - 2) * blur - (p - 1) * column_sum(share * blur)),
        roughness=(abs(p - 2) + blur) / size + p / distance,
        distance=distance,
    )


def hessian_product(terms: Terms, v: Array) -> Array:
    """``sum_i H_i v_i`` for ``v`` of shape ``(k, n)``, or ``(k, 1)`` for one vector."""
    along = terms.score * v
    # Keep the near-unit scores apart, so that a row's own term can be left out exactly.
    major = jnp.where(jnp.abs(terms.score) > 0.9, along, 0)
    minor = jnp.where(jnp.abs(terms.score) > 0.9, 0, along)
    others = (column_sum(major) - major) + (column_sum(minor) - minor)
    return jnp.sum(terms.diagonal * v - terms.coupling * terms.score * others, axis=1)


def hessian(terms: Terms) -> Array:
    """The ``(k, k)`` Hessian."""
    outer = matmul(terms.coupling * terms.score, terms.score.T)
    return jnp.where(jnp.eye(len(outer), dtype=bool), terms.diagonal.sum(1)[None], -outer)


def hessian_solver(terms: Terms, damping: Array | float = 0.0) -> Callable[[Array], Array]:
    """A function that solves ``(H + diag(damping)) v = b``, linear and differentiable in ``b``."""
    k = len(terms.score)
    info = jnp.finfo(terms.score.dtype)
    ridge = 4 * info.eps
    scale = lax.rsqrt(terms.diagonal.sum(1) + damping + info.tiny / info.eps)
    if k <= MAX_DENSE:
        scaled = scale[:, None] * hessian(terms) * scale[None]
        inverse = _invert(jnp.where(jnp.eye(k, dtype=bool), 1 + ridge, scaled), ridge)
        return lambda b: scale * jnp.sum(inverse * (scale * b)[None], axis=1)

    def product(v: Array) -> Array:
        return scale * (hessian_product(terms, (scale * v)[:, None]) + damping * scale * v) + ridge * v

    def solve(b: Array) -> Array:
        v, _ = jax.scipy.sparse.linalg.cg(product, scale * b, tol=info.eps**0.7, maxiter=100)
        return scale * v

    return solve


def _invert(matrix: Array, least_pivot: float) -> Array:
    """Invert by symmetric sweeps. Floored pivots keep the result positive definite."""
    index = jnp.arange(len(matrix))

    def sweep(j: Array, a: Array) -> Array:
        row, here = a[j], index == j
        pivot = jnp.maximum(row[j], least_pivot)
        row = jnp.where(here, -1, row)
        return jnp.where(here[:, None] | here[None], 0, a) - row[:, None] * (row / pivot)[None]

    return -lax.fori_loop(0, len(matrix), sweep, matrix)
