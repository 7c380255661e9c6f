"""Scores and curvature of the smoothed norm, row by row, without cancellation.

Each ``|d_j|`` in the norm becomes ``hypot(d_j, smoothing)``. That keeps the objective convex,
and rounds off both its cusps at the rows and, for p < 2, its creases at tied coordinates.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import MAX_DENSE, conjugate_gradients, invert, matmul
from jaxrobust_kernels.numerics.reductions import column_max, column_sum

# Above this order, a norm is close enough to the maximum norm to have ridges.
MAX_ROUND_ORDER = 16
_LEAST_LOG_SCORE = -30.0


class Terms(NamedTuple):
    """What each row adds to the gradient and Hessian; ``(k, n)`` or ``(1, n)``.

    Attributes:
        score: The gradient of the row's norm.
        shortfall: ``1 - abs(score)``, to full relative precision.
        diagonal: The diagonal of the row's weighted Hessian.
        coupling: Off the diagonal, that Hessian is ``-coupling * score * score'``.
        drift: The derivative of ``score`` in the logarithm of the smoothing.
        roughness: The relative change in ``diagonal`` over one smoothing length, at most.
        distance: The smoothed norm.
    """

    score: Array
    shortfall: Array
    diagonal: Array
    coupling: Array
    drift: Array
    roughness: Array
    distance: Array


def row_terms(
    d: Array,
    weights: Array,
    smoothing: Array,
    p: float,
    unit: Array | float = 1.0,
    u: Array | None = None,
    softness: Array | None = None,
) -> Terms:
    """The terms at differences ``d = x - t``; curvatures are multiplied by the length ``unit``.

    For large p, all scores of a narrow column can underflow. Where the direction ``u`` is given
    and is zero, only their ratios matter, and they are lifted into range together.

    ``softness``, which must be proportional to ``smoothing``, is added to ``1 / p``. That rounds
    off the ridges where two coordinates of a row are equally far.
    """
    weights = weights[None]
    if p == 2:
        return _euclidean_terms(d, weights, smoothing, unit)
    order: Array | float = p if softness is None else 1 / (1 / p + softness)
    longer = jnp.maximum(jnp.abs(d), smoothing)
    size = longer * jnp.sqrt(1 + (jnp.minimum(jnp.abs(d), smoothing) / longer) ** 2)
    cosine, smoothed = d / size, (smoothing / size) ** 2

    largest = column_max(size)
    leads = size == largest
    log_ratio = jnp.log(jnp.maximum(size / largest, jnp.finfo(d.dtype).tiny))
    log_ratio -= lax.stop_gradient(jnp.where(leads, log_ratio, 0))
    power = jnp.exp(order * log_ratio)
    rest = column_sum(power - leads) + (column_sum(leads.astype(d.dtype)) - 1)
    log_norm = jnp.log1p(rest) / order
    distance = largest * jnp.exp(log_norm)
    complement = (rest + (1 - power)) / (1 + rest)

    log_slope = (order - 1) * (log_ratio - log_norm)
    if p > 2 and u is not None:
        top = jnp.max(jnp.where(weights > 0, log_slope, -jnp.inf), axis=1)
        lift = jnp.where(u == 0, jnp.maximum(_LEAST_LOG_SCORE - top, 0), 0)
        log_slope = jnp.minimum(log_slope + lax.stop_gradient(lift)[:, None], 0)
    slope = jnp.exp(log_slope)
    score = slope * cosine
    drift = (order - 2) * smoothed - (order - 1) * column_sum(power * smoothed) / (1 + rest)
    if softness is not None:
        log_size = log_ratio - log_norm
        mean_log = column_sum(power * log_size) / (1 + rest)
        drift -= softness * order * (order * log_size - (order - 1) * mean_log)
    return Terms(
        score=score,
        shortfall=slope * smoothed / (1 + jnp.abs(cosine)) - jnp.expm1(log_slope),
        diagonal=weights
        * (unit / size)
        * slope
        * ((order - 1) * cosine**2 * complement + smoothed),
        coupling=(order - 1) * weights * (unit / distance),
        drift=score * drift,
        roughness=(jnp.abs(order - 2) + smoothed) * (smoothing / size)
        + order * (smoothing / distance),
        distance=distance,
    )


def _euclidean_terms(d: Array, weights: Array, smoothing: Array, unit: Array | float) -> Terms:
    """The same at p = 2, without logarithms."""
    smoothing = jnp.broadcast_to(smoothing, d.shape)
    largest = lax.stop_gradient(column_max(jnp.maximum(jnp.abs(d), smoothing)))
    ratio, smoothed = d * (1 / largest), (smoothing * (1 / largest)) ** 2
    squares, leads = ratio**2, jnp.abs(ratio) > 0.9
    major, minor = jnp.where(leads, squares, 0), jnp.where(leads, 0, squares)
    others = column_sum(smoothed) + (column_sum(minor) - minor) + (column_sum(major) - major)
    inverse = lax.rsqrt(column_sum(squares + smoothed))
    score, complement = ratio * inverse, others * inverse**2
    coupling = weights * (unit * (1 / largest)) * inverse
    return Terms(
        score=score,
        shortfall=complement / (1 + jnp.abs(score)),
        diagonal=coupling * complement,
        coupling=coupling,
        drift=-score * column_sum(smoothed) * inverse**2,
        roughness=2 * smoothing * (1 / largest) * inverse,
        distance=largest / inverse,
    )


def hessian_product(terms: Terms, v: Array) -> Array:
    """``sum_i H_i v_i`` for ``v`` of shape ``(k, n)``, or ``(k, 1)`` for one vector."""
    along = terms.score * v
    # Keep the near-unit scores apart, so that a row's own term can be left out exactly.
    major = jnp.where(jnp.abs(terms.score) > 0.9, along, 0)
    minor = jnp.where(jnp.abs(terms.score) > 0.9, 0, along)
    others = (column_sum(major) - major) + (column_sum(minor) - minor)
    return jnp.sum(terms.diagonal * v - terms.coupling * terms.score * others, axis=1)


def hessian(terms: Terms, diagonal: Array | None = None) -> Array:
    """The ``(k, k)`` Hessian, with ``diagonal`` in place of its own if that is given."""
    diagonal = terms.diagonal.sum(1) if diagonal is None else diagonal
    return jnp.where(jnp.eye(len(diagonal), dtype=bool), diagonal[None], _cross(terms))


def _cross(terms: Terms) -> Array:
    """The Hessian off its diagonal."""
    weighted = -terms.coupling * terms.score
    if len(weighted) == 2:
        return jnp.full((2, 2), jnp.sum(weighted[0] * terms.score[1]))
    return matmul(weighted, terms.score.T)


def hessian_solver(terms: Terms, diagonal: Array) -> Callable[[Array], Array]:
    """A solver for the Hessian with ``diagonal`` in place of its own, which it must not be below.

    The solver is linear and differentiable in the right-hand side.
    """
    k, info = len(diagonal), jnp.finfo(diagonal.dtype)
    if k <= MAX_DENSE:
        inverse = invert(hessian(terms, diagonal))
        return lambda b: jnp.sum(inverse * b[None], axis=1)
    scale = lax.rsqrt(diagonal + info.tiny / info.eps)
    hollow = terms._replace(diagonal=jnp.zeros_like(terms.coupling))

    def product(v: Array) -> Array:
        return (1 + 4 * info.eps) * v + scale * hessian_product(hollow, (scale * v)[:, None])

    return lambda b: (
        scale * lax.custom_linear_solve(product, scale * b, conjugate_gradients, symmetric=True)
    )
