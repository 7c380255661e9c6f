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

_MAX_UNROLLED = 16
_MAX_DIFFERENCED = 4
_MAX_UNSCALED_ORDER = 4


class Tiles(NamedTuple):
    """The rows in equal parts that fit a cache, along the first axis; padding repeats a row.

    Attributes:
        x: ``(tiles, k, size)``.
        counts: ``(tiles, 1, size)``, or None.
        scores: The scores at the origin over a row of ones, ``(tiles, k + 1, size)``. Both
            are zero for padding.
    """

    x: Array
    counts: Array | None
    scores: Array


def _tile_size(n: int) -> int:
    return even_size(n, (2**14 if n <= 2**14 else 2**13) if on_cpu() else 2**15)


def default_batch_size(draws: Draws, p: float) -> int:
    """As many draws as keep one tile's work in cache, and all their weights in a small memory."""
    k, n = draws.x.shape
    work, memory = (2**18, 2**25) if on_cpu() else (2**25, 2**28)
    atoms = 0 if draws.prior is None else draws.prior.num_atoms * k
    width = _tile_size(n) * (1 if p == 2 else max(1, k // 4)) + atoms + k
    return max(1, min(work // width, memory // n))


def tile(draws: Draws, local: Callable[[Array], Array], p: float) -> Tiles:
    """Split the rows, moved by ``local`` to where the draws lie around the origin."""
    n = draws.x.shape[1]
    size = _tile_size(n)
    rows = jnp.arange(-(-n // size) * size).reshape(-1, size)
    x = jnp.take(local(draws.x), rows, axis=1, mode="clip").swapaxes(0, 1)
    counts = None if draws.counts is None else jnp.take(draws.counts, rows[:, None], mode="clip")
    scores = jax.vmap(_scores_and_ones, (0, None))(x, p)
    return Tiles(x, counts, jnp.where(rows[:, None] < n, scores, 0))


class Batch(NamedTuple):
    """The random measures of a batch of draws, with all weights negated.

    Attributes:
        weights: Those of the rows, ``(tiles, batch, size)``.
        atoms: The prior's, ``(batch, k, atoms)``, with ``sticks`` their weights; or None.
        total: The sum of all weights, ``(batch, 1)``.
    """

    weights: Array
    atoms: Array | None
    sticks: Array | None
    total: Array

    def take(self, indices: Array) -> "Batch":
        """Some of the draws."""
        return Batch(self.weights[:, indices], *jax.tree.map(lambda a: a[indices], self[1:]))


def load(
    draws: Draws, tiles: Tiles, local: Callable[[Array], Array], indices: Array, p: float
) -> tuple[Batch, Array]:
    """Make a batch's measures. Also returns their ``pull`` at the origin, which is cheaper."""
    k, numbers = len(draws.x), draws.first + indices

    rows = jnp.arange(tiles.x[:, 0].size).reshape(len(tiles.x), 1, -1)
    # Only ratios of weights matter. Cancelling the minus sign of -log spares XLA two passes.
    weights = -draws.weigh(numbers[None, :, None], rows, tiles.counts)
    sums = lax.map(lambda part: matmul(part[0], part[1].T), (weights, tiles.scores)).sum(0)
    atoms, sticks = None, None
    if draws.prior is not None:
        atoms, sticks = jax.vmap(draws.prior.measure, (None, 0))(draws.seed, numbers)
        atoms, sticks = jax.vmap(local)(atoms), -sticks
        sums += _atom_sums(atoms, sticks, p)
    return Batch(weights, atoms, sticks, sums[:, k:]), sums[:, :k] / sums[:, k:] + draws.u[None]


def pull(tiles: Tiles, batch: Batch, u: Array, t: Array, p: float) -> Array:
    """The negative gradient of each draw's mean objective at ``t``, ``(batch, k)``."""

    # Each tile is fetched a turn ahead. XLA would otherwise fuse the slicing into the loops
    # that read it, and then not vectorise them.
    parts, count = (tiles.x, tiles.scores[:, -1:], batch.weights), len(tiles.x)

    def turn(part: list[Array], following: Array) -> tuple[list[Array], Array]:
        x, present, weights = part
        return [a[following] for a in parts], _tile_sums(x, weights * present, t, p)

    sums = lax.scan(turn, [a[0] for a in parts], (jnp.arange(count) + 1) % count)[1].sum(0)
    if batch.atoms is not None and batch.sticks is not None:
        sums += _atom_sums(batch.atoms - t[:, :, None], batch.sticks, p)[:, :-1]
    return sums / batch.total + u[None]


def _atom_sums(d: Array, sticks: Array, p: float) -> Array:
    return jnp.sum(sticks[:, None] * jax.vmap(_scores_and_ones, (0, None))(d, p), axis=2)


def _power(a: Array, exponent: float) -> Array:
    """``a ** exponent`` for ``a >= 0``, in operations that XLA vectorises."""
    if exponent == 0.5:
        return jnp.sqrt(a)
    if exponent == int(exponent) and 0 < exponent < _MAX_UNSCALED_ORDER:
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
    """``sum_i weights[b, i] * score(x[:, i] - t[b])``, or NaN where ``t[b]`` is too near a row."""
    k = len(x)
    if p == 2:
        return _euclidean_sums(x, weights, t)
    if k > _MAX_UNROLLED or p > _MAX_UNSCALED_ORDER:
        scores = jax.vmap(_scores, (0, None))(x[None] - t[:, :, None], p)
        return jnp.sum(weights[:, None] * scores, axis=2)
    d = [x[j][None] - t[:, j, None] for j in range(k)]
    slopes = [jnp.copysign(_power(jnp.abs(column), p - 1), column) for column in d]
    factor = weights * _power(functools.reduce(jnp.add, map(jnp.multiply, slopes, d)), 1 / p - 1)
    return jnp.stack([jnp.sum(factor * slope, axis=1) for slope in slopes], axis=1)


def _euclidean_sums(x: Array, weights: Array, t: Array) -> Array:
    k = len(x)
    t_squared = jnp.sum(t * t, axis=1, keepdims=True)
    if k <= _MAX_DIFFERENCED:
        squared = functools.reduce(jnp.add, ((x[j][None] - t[:, j, None]) ** 2 for j in range(k)))
        too_near = 1e-8
    else:
        squared = jnp.sum(x * x, axis=0)[None] + matmul(-2 * t, x) + t_squared
        too_near = 1e-3
    # Close to a row these expansions cancel, so such a draw is given up.
    factor = jnp.where(squared > too_near * t_squared, weights * lax.rsqrt(squared), jnp.nan)
    sums = matmul(factor, jnp.concatenate([x, jnp.ones_like(x[:1])]).T)
    return sums[:, :k] - t * sums[:, k:]
