"""The unsmoothed gradient for a batch of draws, as cheaply as each norm allows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import even_size, on_cpu
from jaxrobust_kernels.linalg import matmul
from jaxrobust_kernels.location.curvature import column_max, column_sum
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.weights import deal

_MAX_UNROLLED = 16
_MAX_DIFFERENCED = 4
_MAX_UNSCALED_ORDER = 4
_MIN_DEALT = 400  # From this many rows on, ``weights.deal`` pays.


class Tiles(NamedTuple):
    """The rows in equal parts that fit a cache, along the first axis; padding repeats a row.

    Attributes:
        x: ``(tiles, k, size)``.
        counts: ``(tiles, 1, size)``, or None.
        scores: The scores at the origin over a row of ones, ``(tiles, k + 1, size)``.
    """

    x: Array
    counts: Array | None
    scores: Array


def _tile_size(n: int) -> int:
    size = even_size(n, (2**14 if n <= 2**14 else 2**13) if on_cpu() else 2**15)
    return size if n < _MIN_DEALT else size + -size % 4


def default_batch_size(draws: Draws, p: float) -> int:
    """As many draws as keep one tile's work in cache, and all their weights in a small memory."""
    k, n = draws.x.shape
    most, work, memory = (2**11, 2**19, 2**25) if on_cpu() else (2**20, 2**25, 2**28)
    atoms = 0 if draws.prior is None else draws.prior.num_atoms * k
    width = _tile_size(n) * (1 if p == 2 else max(1, k // 4)) + atoms + k
    return max(1, min(most, work // width, memory // n))


def tile(draws: Draws, local: Callable[[Array], Array], p: float) -> Tiles:
    """Split the rows, moved by ``local`` to where the draws lie around the origin."""
    n = draws.x.shape[1]
    size = _tile_size(n)

    def split(a: Array) -> Array:
        padded = jnp.pad(a, ((0, 0), (0, -n % size)), mode="edge")
        parts = padded.reshape(len(a), -1, size).swapaxes(0, 1)
        return parts if n < _MIN_DEALT else deal(parts)

    x, counts = local(draws.x), None if draws.counts is None else split(draws.counts[None])
    return Tiles(split(x), counts, split(_scores_and_ones(x, p)))


class Batch(NamedTuple):
    """The random measures of a batch of draws, with all weights negated.

    Attributes:
        weights: Those of the rows, ``(tiles, batch, size)``.
        atoms: The prior's, ``(batch, k, atoms)``, with ``sticks`` their weights; or None.
        total: The sum of all weights, ``(1, batch)``.
    """

    weights: Array
    atoms: Array | None
    sticks: Array | None
    total: Array

    def take(self, indices: Array) -> "Batch":
        """Some of the draws."""
        atoms, sticks = jax.tree.map(lambda a: a[indices], (self.atoms, self.sticks))
        return Batch(self.weights[:, indices], atoms, sticks, self.total[:, indices])


def load(
    draws: Draws, tiles: Tiles, local: Callable[[Array], Array], indices: Array, p: float
) -> tuple[Batch, Array]:
    """Make a batch's measures. Also returns their ``pull`` at the origin, which is cheaper."""
    (k, n), numbers = draws.x.shape, draws.first + indices
    rows = jnp.arange(tiles.x[:, 0].size).reshape(len(tiles.x), 1, -1)
    rows = rows if n < _MIN_DEALT else deal(rows)
    # Only ratios of weights matter. Cancelling the minus sign of -log spares XLA two passes.
    weights = -draws.weigh(numbers[None, :, None], rows, tiles.counts, n >= _MIN_DEALT)
    weights = weights if rows.size == n else jnp.where(rows < n, weights, 0)
    sums = lax.map(lambda part: _products(*part), (tiles.scores, weights)).sum(0)
    atoms, sticks = None, None
    if draws.prior is not None:
        atoms, sticks = jax.vmap(draws.prior.measure, (None, 0))(draws.seed, numbers)
        atoms, sticks = jax.vmap(local)(atoms), -sticks
        sums += _atom_sums(atoms, sticks, p)
    return Batch(weights, atoms, sticks, sums[k:]), sums[:k] / sums[k:] + draws.u[:, None]


def pull(tiles: Tiles, batch: Batch, u: Array, t: Array, p: float) -> Array:
    """The negative gradient of each draw's mean objective at ``t``, ``(k, batch)``."""
    # Each tile is fetched a turn ahead. XLA would otherwise fuse the slicing into the loops
    # that read it, and then not vectorise them.
    parts, count = (tiles.x, batch.weights), len(tiles.x)

    def turn(part: list[Array], following: Array) -> tuple[list[Array], Array]:
        x, weights = part
        return [a[following] for a in parts], _tile_sums(x, weights, t, p)

    sums = lax.scan(turn, [a[0] for a in parts], (jnp.arange(count) + 1) % count)[1].sum(0)
    if batch.atoms is not None and batch.sticks is not None:
        sums += _atom_sums(batch.atoms - t.T[:, :, None], batch.sticks, p)[:-1]
    return sums / batch.total + u[:, None]


def _atom_sums(d: Array, sticks: Array, p: float) -> Array:
    return jnp.sum(sticks[:, None] * jax.vmap(_scores_and_ones, (0, None))(d, p), axis=2).T


def _products(a: Array, b: Array) -> Array:
    """``a @ b.T``, whose result XLA lays out as written."""
    return jnp.inner(a, b, precision=lax.Precision.HIGHEST)


def _power(a: Array, exponent: float) -> Array:
    """``a ** exponent`` for ``a >= 0``, in operations that XLA vectorises."""
    if exponent == 0.5:
        return jnp.sqrt(a)
    if exponent == int(exponent) and exponent > 0:
        return a ** int(exponent)
    return jnp.exp(exponent * jnp.log(a))


def _scores(d: Array, p: float) -> Array:
    """The gradient of the norm of each column of ``d``; zero for a zero column."""
    ratio = jnp.abs(d) / jnp.maximum(column_max(jnp.abs(d)), jnp.finfo(d.dtype).tiny)
    slope = _power(ratio, p - 1)
    return jnp.sign(d) * slope * _power(jnp.maximum(column_sum(slope * ratio), 1), 1 / p - 1)


def _scores_and_ones(d: Array, p: float) -> Array:
    """The scores over a row of ones, so that one product also sums the weights."""
    return jnp.concatenate([_scores(d, p), jnp.ones_like(d[:1])])


def _tile_sums(x: Array, weights: Array, t: Array, p: float) -> Array:
    """``sum_i weights[b, i] * score(x[:, i] - t[:, b])``, or NaN if that is too near a row."""
    k = len(x)
    if p == 2:
        return _euclidean_sums(x, weights, t)
    if k > _MAX_UNROLLED:
        return jax.vmap(_wide_sums, (None, 0, 1, None), 1)(x, weights, t, p)
    d = [x[j][None] - t[j][:, None] for j in range(k)]
    if p > _MAX_UNSCALED_ORDER:  # High powers would leave the dtype's range.
        scale = 1 / functools.reduce(jnp.maximum, map(jnp.abs, d))
        d = [column * scale for column in d]
    slopes = [jnp.copysign(_power(jnp.abs(column), p - 1), column) for column in d]
    factor = weights * _power(functools.reduce(jnp.add, map(jnp.multiply, slopes, d)), 1 / p - 1)
    return jnp.stack([jnp.sum(factor * slope, axis=1) for slope in slopes])


def _wide_sums(x: Array, weights: Array, t: Array, p: float) -> Array:
    """The same for one draw, as matrix products: on CPU, sums down the columns are far slower."""
    d = x - t[:, None]
    if p > _MAX_UNSCALED_ORDER:
        d *= 1 / column_max(jnp.abs(d))
    slopes = jnp.copysign(_power(jnp.abs(d), p - 1), d)
    return matmul(slopes, weights * _power(matmul(jnp.ones_like(t), slopes * d), 1 / p - 1))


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
