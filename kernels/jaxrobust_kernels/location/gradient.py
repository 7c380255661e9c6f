"""The unsmoothed gradient for a batch of draws, as cheaply as each norm allows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import for_each
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.vectors import Vectors
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import power
from jaxrobust_kernels.numerics.reductions import column_max, column_sum, sums_in_one_kernel
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.weights import Order, interleave

STRAGGLER_SHARE = 8  # One draw in this many, the slowest of a batch, finishes apart.
_MAX_UNROLLED = 16
_MAX_DIFFERENCED = _MAX_APART = 4
_MAX_UNSCALED_ORDER = 4
_MIN_INTERLEAVED = 400  # From this many rows on, ``weights.interleave`` pays.
_STATE_COPIES = 4  # Beside its rows, a draw counts for this many vectors.


class Tiles(NamedTuple):
    """The rows in equal parts, along the first axis; padding repeats a row.

    Attributes:
        x: ``(tiles, k, size)``.
        measure: With its rows as ``(tiles, 1, size)``.
        scores: ``_summands`` at the origin, ``(tiles, k + 2, size)``.
        order: That of the rows in a tile.
        fused: Whether a pass takes all tiles in one kernel, and not one by one through a cache.
    """

    x: Array
    measure: RandomMeasure
    scores: Array
    order: Order
    fused: bool


def default_batch_size(draws: Draws, p: float, plan: Plan, num_directions: int) -> int:
    """How many draws to hold, if so many directions share their weights."""
    k, n = draws.x.shape
    atoms = 0 if draws.measure.prior is None else draws.measure.prior.num_atoms * k
    if not plan.accelerator:
        entries = plan.tile_size(n) * (1 if p == 2 else max(1, k // 4)) + atoms + k
    else:
        # Each direction has its stragglers' weights, and the terms of a pass that is not fused.
        terms = 0 if k <= _MAX_UNROLLED else n if p == 2 else n * k
        own = n // (2 * STRAGGLER_SHARE) + terms + 2 * atoms + _STATE_COPIES * k
        entries = n + num_directions * own
    return min(plan.batch_size(Kernel.SECANT, entries), plan.stored_draws(n))


def tile(draws: Draws, local: Callable[[Array], Array], p: float, plan: Plan) -> Tiles:
    """Split the rows, moved by ``local`` to where the draws lie around the origin."""
    n = draws.x.shape[1]
    on_cpu = Order.ANY if n < _MIN_INTERLEAVED else Order.INTERLEAVED
    order = Order.BLOCKS if plan.accelerator else on_cpu
    size = plan.tile_size(n)
    size += 0 if order is Order.ANY else -size % 4

    def split(a: Array) -> Array:
        padded = jnp.pad(a, ((0, 0), (0, -n % size)), mode="edge")
        parts = padded.reshape(len(a), -1, size).swapaxes(0, 1)
        return interleave(parts) if order is Order.INTERLEAVED else parts

    x, measure = local(draws.x), draws.measure.map_rows(lambda a: split(a[None]))
    return Tiles(split(x), measure, split(_summands(x, p)), order, plan.accelerator)


class Batch(NamedTuple):
    """The random measures of a batch of draws, with all weights negated.

    Attributes:
        weights: Those of the rows, ``(tiles, batch, size)``.
        atoms: The prior's, ``(batch, k, atoms)``, with ``sticks`` their weights; or None.
        total: The sum of all weights, ``(1, batch)``.
        tied: The share of that sum which lies exactly at the origin.
    """

    weights: Array
    atoms: Array | None
    sticks: Array | None
    total: Array
    tied: Array


def _weights(draws: Draws, tiles: Tiles, indices: Array) -> Array:
    n, rows = draws.x.shape[1], jnp.arange(tiles.x[:, 0].size).reshape(len(tiles.x), 1, -1)
    rows = interleave(rows) if tiles.order is Order.INTERLEAVED else rows
    # Only ratios of weights matter. Cancelling the minus sign of -log spares XLA two passes.
    weights = -tiles.measure.weights(indices[None, :, None], rows, tiles.order)
    weights = weights if rows.size == n else jnp.where(rows < n, weights, 0)
    # XLA would store Philox's words as well, so as to take their logarithms in each reader.
    return lax.optimization_barrier(weights) if tiles.fused else weights


def take(draws: Draws, tiles: Tiles, batch: Batch, indices: Array, chosen: Array) -> Batch:
    """Some of the draws of the batch that was loaded from ``indices``."""
    atoms, sticks = jax.tree.map(lambda a: a[chosen], (batch.atoms, batch.sticks))
    again = tiles.fused and draws.measure.counts is None  # They cost less to make than to read.
    weights = _weights(draws, tiles, indices[chosen]) if again else batch.weights[:, chosen]
    return Batch(weights, atoms, sticks, batch.total[:, chosen], batch.tied[:, chosen])


def load(
    draws: Draws, tiles: Tiles, local: Callable[[Array], Array], indices: Array, p: float
) -> tuple[Batch, Vectors]:
    """Make a batch's measures. Also returns the other rows' negative gradient at the origin."""
    k, weights = len(draws.x), _weights(draws, tiles, indices)
    if tiles.fused:
        sums = for_each(_products, tiles.scores, weights).sum(0)
    else:
        sums = lax.map(lambda part: _products(*part), (tiles.scores, weights)).sum(0)
    atoms, sticks = None, None
    if draws.atom_map is not None:
        atoms, sticks = jax.vmap(draws.atoms)(indices)
        atoms, sticks = jax.vmap(local)(atoms), -sticks
        sums += _atom_sums(atoms, sticks, p)
    scores, total, tied = jnp.split(sums, [k, k + 1])
    batch, apart = (
        Batch(weights, atoms, sticks, total, tied / total),
        tiles.fused and k <= _MAX_APART,
    )
    return batch, _mean_gradient(Vectors.of(scores, apart), batch, draws.u)


def negative_gradient(tiles: Tiles, batch: Batch, u: Array, t: Vectors, p: float) -> Vectors:
    """The negative gradient of each draw's mean objective at ``t``."""
    tile_sums = functools.partial(_tile_sums, t=t, p=p, fused=tiles.fused)
    sums = (for_each if tiles.fused else _in_turn)(tile_sums, tiles.x, batch.weights)
    sums = sums.map(lambda part: part.sum(0))
    if batch.atoms is not None and batch.sticks is not None:
        sums += t.like(_atom_sums(batch.atoms - t.array().T[:, :, None], batch.sticks, p)[:-2])
    return _mean_gradient(sums, batch, u)


def _mean_gradient(sums: Vectors, batch: Batch, u: Array) -> Vectors:
    return sums.map(lambda part: part / batch.total) + sums.like(u[:, None])


def _in_turn(function: Callable[..., Vectors], *parts: Array) -> Vectors:
    """``lax.map``, with each slice fetched a turn ahead.

    XLA would otherwise fuse the slicing into the loops that read it, and then not vectorise them.
    """

    def turn(slices: list[Array], following: Array) -> tuple[list[Array], Vectors]:
        return [a[following] for a in parts], function(*slices)

    count = len(parts[0])
    return lax.scan(turn, [a[0] for a in parts], (jnp.arange(count) + 1) % count)[1]


def _atom_sums(d: Array, sticks: Array, p: float) -> Array:
    return jnp.sum(sticks[:, None] * jax.vmap(_summands, (0, None))(d, p), axis=2).T


def _products(a: Array, b: Array) -> Array:
    """``a @ b.T``, whose result XLA lays out as written."""
    return jnp.inner(a, b, precision=lax.Precision.HIGHEST)


def _scores(d: Array, p: float) -> Array:
    """The gradient of the norm of each column of ``d``; zero for a zero column."""
    ratio = jnp.abs(d) / jnp.maximum(column_max(jnp.abs(d)), jnp.finfo(d.dtype).tiny)
    slope = power(ratio, p - 1)
    return jnp.sign(d) * slope * power(jnp.maximum(column_sum(slope * ratio), 1), 1 / p - 1)


def _summands(d: Array, p: float) -> Array:
    """The scores, ones, and ones where ``d`` is zero, so that one product also sums weights."""
    return jnp.concatenate([_scores(d, p), jnp.ones_like(d[:1]), column_max(jnp.abs(d)) == 0])


def _tile_sums(x: Array, weights: Array, t: Vectors, p: float, fused: bool) -> Vectors:
    """``sum_i weights[b, i] * score(x[:, i] - t[:, b])``, or NaN if that is too near a row."""
    k = len(x)
    if p == 2 and not (fused and k <= _MAX_UNROLLED):
        return t.like(_euclidean_sums(x, weights, t.array()))
    if k > _MAX_UNROLLED:
        return t.like(jax.vmap(_wide_sums, (None, 0, 1, None), 1)(x, weights, t.array(), p))

    def terms(d: Sequence[Array]) -> list[Array]:
        if p > _MAX_UNSCALED_ORDER:  # High powers would leave the dtype's range.
            scale = 1 / functools.reduce(jnp.maximum, map(jnp.abs, d))
            d = [column * scale for column in d]
        slopes = d if p == 2 else [jnp.copysign(power(jnp.abs(a), p - 1), a) for a in d]
        factor = weights * power(functools.reduce(jnp.add, map(jnp.multiply, slopes, d)), 1 / p - 1)
        return [factor * slope for slope in slopes]

    coordinates = [row for part in t.parts for row in part]
    d = [x[j][None] - coordinates[j][:, None] for j in range(k)]
    sums = sums_in_one_kernel(terms, d) if fused else [term.sum(axis=1) for term in terms(d)]
    return Vectors(tuple(a[None] for a in sums) if len(t.parts) > 1 else (jnp.stack(sums),))


def _wide_sums(x: Array, weights: Array, t: Array, p: float) -> Array:
    """The same for one draw, as matrix products: on CPU, sums down the columns are far slower."""
    d = x - t[:, None]
    if p > _MAX_UNSCALED_ORDER:
        d *= 1 / column_max(jnp.abs(d))
    slopes = jnp.copysign(power(jnp.abs(d), p - 1), d)
    return matmul(slopes, weights * power(matmul(jnp.ones_like(t), slopes * d), 1 / p - 1))


def _euclidean_sums(x: Array, weights: Array, t: Array) -> Array:
    k = len(x)
    t_squared = column_sum(t * t).T
    if k <= _MAX_DIFFERENCED:
        squared = functools.reduce(jnp.add, ((x[j][None] - t[j][:, None]) ** 2 for j in range(k)))
        too_near = 1e-8
    else:
        squared = jnp.sum(x * x, axis=0)[None] + matmul(-2 * t.T, x) + t_squared
        too_near = 1e-3
    # Close to a row these expansions cancel, so such a draw is given up.
    factor = jnp.where(squared > too_near * t_squared, weights * lax.rsqrt(squared), jnp.nan)
    sums = _products(jnp.concatenate([x, jnp.ones_like(x[:1])]), factor)
    return sums[:k] - t * sums[k:]
