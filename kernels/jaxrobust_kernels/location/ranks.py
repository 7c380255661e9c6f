"""Spatial ranks: weighted means of the norm's gradient, from each row towards a point."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_batches, map_side_by_side, share_out
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.numerics.reductions import column_max, column_sum
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import row_weights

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


class Atoms(NamedTuple):
    """A prior, and the ``(2, k)`` centre and the scale that take its atoms to the rows' frame."""

    process: Process
    centre: Array
    scale: Array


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


def _finish(ranks: Array, valid: Array, p: float, depth: bool) -> Array:
    ranks = jnp.where(valid, ranks, jnp.nan)
    return depth_of(ranks, p) if depth else ranks


@programs.jit("p", "depth", "plan")
def estimate(
    points: Points, rows: Points, weights: Array, *, p: float, depth: bool, plan: Plan
) -> Array:
    """``(m, k)`` ranks or ``(m,)`` depths of points among weighted rows; NaN for bad input."""
    valid = jnp.isfinite(rows.high).all() & (weights >= 0).all()
    sizes = _tiling(points, rows, plan)

    def tile(some: Points) -> Array:
        sums, total = _sums(some, rows, lambda indices: weights[indices][None], p, sizes.rows)
        finite = jnp.isfinite(some.high).all(axis=0)[None, :, None]
        return _finish(sums / total[:, None, None], valid & finite, p, depth)

    return _over_points(tile, points, sizes.points)[0]


@programs.jit("p", "depth", "num_draws", "plan", "batch_size", "mesh")
def sample(
    key: Array,
    points: Points,
    rows: Points,
    counts: Array | None,
    atoms: Atoms | None,
    *,
    p: float,
    depth: bool,
    num_draws: int,
    plan: Plan,
    batch_size: int | None,
    mesh: Mesh | None,
) -> Array:
    """Posterior draws of what ``estimate`` gives, stacked."""
    dtype, k = rows.high.dtype, len(rows.high)
    plan = plan.split(2)  # Between the signs and the draws.
    sizes = _tiling(points, rows, plan)
    num_atoms = 0 if atoms is None else atoms.process.num_atoms
    most = batch_size or plan.batch_size(Kernel.RANKS, sizes.rows + k * (sizes.points + num_atoms))
    Inputs = tuple[Array, Points, Points, Array | None, Atoms | None]

    def run(inputs: Inputs, first: Array, count: int) -> tuple[Array, None]:
        seed, points, rows, counts, atoms = inputs
        valid = jnp.isfinite(rows.high).all()

        def batch(numbers: Array) -> Array:
            draws = first + numbers

            def weigh(indices: Array) -> Array:
                chosen = None if counts is None else counts[indices][None]
                return row_weights(seed, draws[:, None], indices[None], chosen, dtype)

            def tile(some: Points) -> Array:
                sums, total = _sums(some, rows, weigh, p, sizes.rows)
                if atoms is not None:
                    one = functools.partial(_atom_sums, some, atoms, seed, p=p, block=sizes.rows)
                    terms = k * sizes.points * min(num_atoms, sizes.rows)
                    width = plan.side_by_side(Kernel.SIGNS, terms)
                    extra, mass = map_side_by_side(one, draws, width)
                    sums, total = sums + extra, total + mass
                finite = jnp.isfinite(some.high).all(axis=0)[None, :, None]
                return _finish(sums / total[:, None, None], valid & finite, p, depth)

            return _over_points(tile, points, sizes.points)

        return map_batches(batch, count, most), None

    inputs = seed_from(key), points, rows, lax.stop_gradient(counts), atoms
    return share_out(run, inputs, num_draws, mesh)[0]


def _atom_sums(
    points: Points, atoms: Atoms, seed: Array, draw: Array, p: float, block: int
) -> tuple[Array, Array]:
    """What one draw's atoms add to ``_sums``."""
    dtype = points.high.dtype
    drawn = atoms.process.atoms(seed, draw).T - atoms.centre[0, :, None]
    high = ((drawn - atoms.centre[1, :, None]) / atoms.scale).astype(dtype)
    rows = Points(high, jnp.zeros_like(high), jnp.zeros_like(high[:1]))
    weights = atoms.process.weights(seed, draw, dtype)
    sums, total = _sums(points, rows, lambda indices: weights[indices][None], p, block)
    return jnp.where(jnp.isfinite(high).all(), sums[0], jnp.nan), total[0]
