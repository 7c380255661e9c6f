"""Spatial ranks: weighted means of the norm's gradient, from each row towards a point."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_batches, map_side_by_side
from jaxrobust_kernels.location.measures import AtomMap
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.numerics.reductions import column_max, column_sum
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.measure import RandomMeasure

_BLOCK_ROWS = 2**11


class Points(NamedTuple):
    """Points ``(high + low) * 2**exponent``, with more digits and more range than one float.

    Attributes:
        high: ``(k, n)``.
        low: ``(k, n)``.
        exponent: ``(1, n)``, or None where every point that will be compared has zero.
    """

    high: Array
    low: Array
    exponent: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RankJob:
    """Points to rank among weighted rows; for their depths, if ``depth``."""

    points: Points
    rows: Points
    weights: Array
    p: float = dataclasses.field(metadata=STATIC)
    depth: bool = dataclasses.field(metadata=STATIC)
    atom_map: AtomMap | None = None


def _take(points: Points, indices: Array) -> Points:
    return jax.tree.map(lambda a: jnp.take(a, indices, axis=1, mode="clip"), points)


def signs(points: Points, rows: Points, p: float) -> Array:
    """The gradients of ``|point - row|_p`` as ``(k, points, rows)``; zero where they coincide."""
    a = jax.tree.map(lambda v: v[:, :, None], points)
    b = jax.tree.map(lambda v: v[:, None, :], rows)
    # Halving keeps the difference in range.
    ours = theirs = jnp.asarray(0.5, a.high.dtype)
    if a.exponent is not None and b.exponent is not None:
        gap = a.exponent - b.exponent
        ours, theirs = (jnp.where(g < 0, jnp.exp2(g - 1), 0.5) for g in (gap, -gap))
    d = (a.high * ours - b.high * theirs) + (a.low * ours - b.low * theirs)
    largest = lax.stop_gradient(column_max(jnp.abs(d)))
    apart = largest != 0
    ratio = jnp.where(apart, d / jnp.where(apart, largest, 1), 1)
    if p == 2:
        return jnp.where(apart, ratio * lax.rsqrt(column_sum(ratio**2)), 0)
    if p == 1:
        return jnp.sign(d)
    leads = jnp.abs(d) == largest
    if p == jnp.inf:
        return jnp.sign(d) * leads / column_sum(leads.astype(d.dtype))
    size = jnp.where(d == 0, 1, jnp.abs(ratio))
    size += lax.stop_gradient(jnp.where(leads, 1 - size, 0))
    slope = jnp.where(apart & (d == 0), 0, size ** (p - 1))
    return jnp.sign(d) * slope * column_sum(slope * size) ** (1 / p - 1)


def depth_of(ranks: Array, p: float) -> Array:
    """One less the dual norm of ranks along their last axis."""
    zero = (ranks == 0).all(axis=-1)
    ranks = jnp.where(zero[..., None], 1, ranks)
    if p in (1, 2, jnp.inf):
        length = jnp.linalg.norm(ranks, {1: jnp.inf, 2: 2, jnp.inf: 1}[p], axis=-1)
    else:
        length = norm(ranks, p / (p - 1))
    depth = jnp.maximum(1 - jnp.where(zero, 0, length), 0)
    return jnp.where(jnp.isnan(ranks).any(axis=-1), jnp.nan, depth)


def _sums(
    points: Points, rows: Points, weigh: Callable[[Array], Array], p: float, block: int
) -> tuple[Array, Array]:
    """Weighted sums of signs as ``(b, points, k)``, and the ``(b,)`` sums of the weights.

    ``weigh`` gives the ``(b, len(indices))`` weights of rows, which are taken a block at a time.
    """
    (k, m), n = points.high.shape, rows.high.shape[1]
    size = even_size(n, block)

    def add(totals: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        indices = start + jnp.arange(size)
        weights = jnp.where(indices[None] < n, weigh(jnp.minimum(indices, n - 1)), 0)
        terms = signs(points, _take(rows, indices), p).reshape(k * m, size)
        return (totals[0] + matmul(weights, terms.T), totals[1] + weights.sum(axis=1)), None

    b, dtype = len(jax.eval_shape(weigh, jnp.arange(size))), rows.high.dtype
    zeros = jnp.zeros((b, k * m), dtype), jnp.zeros(b, dtype)
    (sums, total), _ = lax.scan(jax.checkpoint(add), zeros, jnp.arange(0, n, size))
    return sums.reshape(b, k, m).swapaxes(1, 2), total


class _Tiling(NamedTuple):
    """How many points and rows have their signs in memory at once."""

    points: int
    rows: int


def _tiling(points: Points, rows: Points, plan: Plan) -> _Tiling:
    """Tiles of few rows, as a product wants them, and of as many points as then fit."""
    (k, m), n = points.high.shape, rows.high.shape[1]
    some = min(m, plan.batch_size(Kernel.SIGNS, k * min(n, _BLOCK_ROWS)))
    return _Tiling(some, min(n, plan.batch_size(Kernel.SIGNS, k * some), plan.tile_size(n)))


def _over_points(function: Callable[[Points], Array], points: Points, size: int) -> Array:
    """Apply ``function`` to tiles of points, and join its ``(b, points, ...)`` results."""
    m = points.high.shape[1]
    return map_batches(lambda i: function(_take(points, i)).swapaxes(0, 1), m, size).swapaxes(0, 1)


def _finish(job: RankJob, some: Points, sums: Array, total: Array) -> Array:
    valid = jnp.isfinite(job.rows.high).all() & (job.weights >= 0).all()
    valid &= jnp.isfinite(some.high).all(axis=0)[None, :, None]
    ranks = jnp.where(valid, sums / total[:, None, None], jnp.nan)
    return depth_of(ranks, job.p) if job.depth else ranks


@programs.jit("plan")
def estimate_ranks(job: RankJob, plan: Plan) -> Array:
    """``(m, k)`` ranks or ``(m,)`` depths; NaN for bad input."""
    chex.assert_shape(job.rows.high, (len(job.points.high), len(job.weights)))
    sizes = _tiling(job.points, job.rows, plan)

    def tile(some: Points) -> Array:
        sums = _sums(some, job.rows, lambda i: job.weights[i][None], job.p, sizes.rows)
        return _finish(job, some, *sums)

    return _over_points(tile, job.points, sizes.points)[0]


def draw_ranks(
    job: RankJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[Array, Array]:
    """Posterior draws of what ``estimate_ranks`` gives, stacked, and that itself."""
    chex.assert_shape(job.weights, (measure.num_rows,))
    k, half = len(job.rows.high), plan.split(2)  # Between the signs and the draws.
    sizes = _tiling(job.points, job.rows, half)
    num_atoms = 0 if measure.prior is None else measure.prior.num_atoms
    held = max(sizes.rows, k * num_atoms)  # A draw's atoms are summed after its rows.
    most = batch_size or half.batch_size(Kernel.RANKS, held + k * sizes.points)

    def batch(draws: Array) -> Array:
        def weigh(rows: Array) -> Array:
            return measure.map_rows(lambda a: a[rows][None]).weights(draws[:, None], rows[None])

        def tile(some: Points) -> Array:
            sums, total = _sums(some, job.rows, weigh, job.p, sizes.rows)
            if num_atoms:
                one = functools.partial(_atom_sums, job, measure, some, sizes.rows)
                terms = k * sizes.points * min(num_atoms, sizes.rows)
                extra, mass = map_side_by_side(one, draws, half.side_by_side(Kernel.SIGNS, terms))
                sums, total = sums + extra, total + mass
            return _finish(job, some, sums, total)

        return _over_points(tile, job.points, sizes.points)

    return map_batches(batch, count, most), estimate_ranks(job, plan)


def _atom_sums(
    job: RankJob, measure: RandomMeasure, points: Points, block: int, draw: Array
) -> tuple[Array, Array]:
    """What one draw's atoms add to ``_sums``."""
    assert job.atom_map is not None
    atoms, weights = measure.atoms(draw)
    high = job.atom_map.centred(atoms) / job.atom_map.scale
    rows = Points(high, jnp.zeros_like(high), jnp.zeros_like(high[:1]))
    sums, total = _sums(points, rows, lambda indices: weights[indices][None], job.p, block)
    return jnp.where(jnp.isfinite(high).all(), sums[0], jnp.nan), total[0]
