"""Coordinates that the data choose for themselves, in which an estimate is affine equivariant.

Each function takes conditioned data, and ``resolution``: how far rounding had moved each column
before it was centred. Coordinates above ``limit`` are shortened to it, for a narrower dtype's sake.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.location import subset, tyler
from jaxrobust_kernels.location.affine_map import AffineMap, in_units
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import shorten
from jaxrobust_kernels.numerics.order import lower_quantile, typical_size
from jaxrobust_kernels.numerics.reductions import column_max
from jaxrobust_kernels.status import Outcome

_MAX_ROUNDING = (
    0.25  # With more rounding than this, relative to a spread, a direction is not there.
)
_SHAPE_ROWS, _SHAPE_STEPS = 2**13, 300
_REMOTE = 1e4


class Mapped(NamedTuple):
    """Rows in an affine map of their own.

    Attributes:
        z: Their ``(k, n)`` coordinates, conditioned; NaN unless ``regular``.
        resolution: How far rounding has moved each of those.
        regular: Whether the affine map's axes are independent, by more than rounding.
    """

    affine_map: AffineMap
    z: Array
    resolution: Array
    regular: Array


def _units(x: Array, weights: Array, resolution: Array) -> tuple[Array, Array]:
    """Each column's spread, and its rounding relative to that."""
    units = typical_size(jnp.abs(x), weights)
    units = jnp.where(units > 0, units, 1)
    return units, resolution / units + jnp.finfo(x.dtype).eps


def _from_central_row(x: Array, units: Array, present: Array) -> tuple[Array, Array]:
    """A row near the centre, and the differences from it.

    The centre itself can lie far outside a thin band of rows.
    """
    sizes = jnp.where(present, column_max(jnp.abs(in_units(x, units)))[0], jnp.inf)
    origin = lax.stop_gradient(x[:, jnp.argmin(sizes)])
    return origin, in_units(x - origin[:, None], units)


def _whitener(rows: Array, present: Array) -> Array:
    """The matrix that gives the rows that are ``present`` an identity second moment."""
    k, n = rows.shape
    rows = jnp.pad(jnp.where(present[None], rows, 0), ((0, 0), (0, max(k - n, 0))))
    r = jnp.linalg.qr(rows.T, mode="r") * lax.rsqrt(present.sum().astype(rows.dtype))
    return jax.scipy.linalg.solve_triangular(r, jnp.eye(k, dtype=r.dtype)).T


def _standardise(x: Array, weights: Array, resolution: Array) -> Mapped:
    """Centre on the Hettmansperger-Randles median and whiten by Tyler's shape.

    Where ties leave no such shape, the mean and covariance serve.
    """
    present, (units, rounding) = weights > 0, _units(x, weights, resolution)
    origin, d = _from_central_row(x, units, present)
    # With the far rows pulled in, the rows keep their rank and none swamps the others' digits.
    rough = _whitener(d / jnp.maximum(column_max(jnp.abs(d)), 1), present)
    rounding_error = jnp.max(matmul(jnp.abs(rough), rounding))
    y = matmul(rough, d)

    # From an equivariant start every step is equivariant, whether or not the solution is unique.
    near = y / jnp.maximum(column_max(jnp.abs(y)) / _REMOTE, 1)
    mean = jnp.mean(near, axis=1, where=present[None])
    start = tyler.init(mean, _whitener(near - mean[:, None], present))
    if len(x) > 1:
        rows, filled = subset.spaced(present, max(_SHAPE_ROWS, 32 * len(x)))
        problem = Problem(y[:, rows], jnp.where(filled, weights[rows], 0), mean)
        end = lax.while_loop(
            lambda s: ~s.done, lambda s: tyler.step(s, problem, rounding_error, _SHAPE_STEPS), start
        )
        start = jax.tree.map(lambda a, b: jnp.where(end.status == Outcome.OK, a, b), end, start)

    z = matmul(start.root, y - start.value[:, None])
    size = typical_size(column_max(jnp.abs(z))[0], weights)
    inverse = matmul(start.root / size, rough)
    unrough = jax.scipy.linalg.solve_triangular(rough, jnp.eye(len(x), dtype=x.dtype), lower=True)
    axes = matmul(unrough, jnp.linalg.inv(start.root / size))
    affine_map = AffineMap(origin + units * matmul(unrough, start.value), units, axes, inverse)
    return Mapped(
        affine_map, z / size, matmul(jnp.abs(inverse), rounding), rounding_error <= _MAX_ROUNDING
    )


@programs.jit()
def map_to_shape(x: Array, weights: Array, resolution: Array, limit: float) -> Mapped:
    """The affine map for the Hettmansperger-Randles median. Derivatives need not see it move."""
    mapped = _standardise(*lax.stop_gradient((x, weights, resolution)))
    z = shorten(mapped.affine_map.coordinates(constant_unless(mapped.regular, x)), 1.0, limit)
    return mapped._replace(z=jnp.where(mapped.regular, z, jnp.nan))


@programs.jit()
def choose_subset(
    x: Array, weights: Array, resolution: Array, counted: Array
) -> tuple[Array, Array]:
    """A good subset among the rows with weight, and whether those rows have full rank.

    Unless the weights are ``counted``, the subset loses all of its own, so heavy rows are spared.
    """
    x, weights, resolution = lax.stop_gradient((x, weights, resolution))
    mapped = _standardise(x, weights, resolution)
    present = weights > 0
    light = present & (counted | (weights * present.sum() <= 2 * weights.sum()))
    candidates = jnp.where(light.sum() > len(x), light, present)
    return subset.choose(x if len(x) == 1 else mapped.z, candidates), mapped.regular


@programs.jit()
def map_to_subset(x: Array, weights: Array, resolution: Array, rows: Array, limit: float) -> Mapped:
    """The affine map whose axes are the edges from ``rows[0]`` to the other ``rows``.

    ``weights`` are those of the problems to be solved in it.
    """
    hold, eps = lax.stop_gradient, jnp.finfo(x.dtype).eps
    weights = hold(weights)
    present = (weights > 0).at[rows].set(True)
    units, rounding = hold(_units(x, present.astype(x.dtype), resolution))

    def axes(x: Array) -> tuple[Array, Array]:
        edges = in_units(x[:, rows[1:]] - x[:, rows[:1]], units)
        # This way round, the product with the edges is the identity even if ill conditioned.
        return edges, jnp.linalg.inv(edges.T).T

    edges, inverse = axes(hold(x))
    errors = rounding[:, None] + eps * (jnp.abs(edges) + jnp.abs(in_units(x[:, rows[:1]], units)))
    regular = jnp.max(jnp.sum(jnp.abs(inverse) * errors.T, axis=1)) <= _MAX_ROUNDING

    x = constant_unless(regular, x)
    edges, inverse = axes(x)
    origin, d = _from_central_row(x, units, present)
    z = matmul(inverse, d)
    centre = lower_quantile(hold(z), weights)
    z -= centre[:, None]
    # Ties at the centre come through the product broken, and would pass for a tiny spread.
    error_bound = 4 * eps * (matmul(jnp.abs(inverse), jnp.abs(d) + 1) + jnp.abs(centre)[:, None])
    z -= hold(jnp.where(jnp.abs(z) <= error_bound, z, 0))
    size = typical_size(hold(column_max(jnp.abs(z))[0]), weights)
    size = jnp.where(size > 0, size, 1)
    affine_map = AffineMap(
        origin + units * matmul(edges, centre), units, edges * size, inverse / size
    )
    resolution = hold(matmul(jnp.abs(affine_map.inverse), 4 * rounding))
    return Mapped(
        affine_map, jnp.where(regular, shorten(z, size, limit), jnp.nan), resolution, regular
    )
