"""Spatial quantiles of a wide ``Table``, as combinations of its rows and of ``u``.

At p = 2 the optimality condition says ``t = sum_i a_i x_i + b u``, with ``a_i`` in proportion to
``w_i / |x_i - t|`` and summing to one. So a point is n + 1 numbers until the last pass writes it
out, and the problem keeps its answer in any isometric copy of the rows, which needs n + m columns.
Points are formed about a nearby row, so a common offset costs no digits.

All of it runs in NumPy too. ``span_steps.py`` has the fast path.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust_kernels.location.blocks import Block, Table
from jaxrobust_kernels.numerics.arrays import (
    Array,
    anywhere,
    each,
    iterate,
    linalg,
    namespace,
    power_of_two,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm

_HEADROOM = 17  # Bits, so that the squares of 2^30 shortened entries have a finite sum.
_HORIZON = 1e-5  # The share of the way to a shortened row within which its direction is kept.
_CENTRAL = 4  # A row is central if its median distance is within this factor of the least.
_MAX_ROUNDS = 24  # Each brings the centre nearer by the dtype's digits.
_NOISE_ROUNDINGS = 2  # In an embedded row, for each root of the number of terms behind it.
_NOISE_SPACINGS = 4
_BATCH_ENTRIES = 2**18


class Survey(NamedTuple):
    """The rows' sizes, and the scaling that keeps their squares in range.

    Attributes:
        weights: They sum to one, and are NaN if they or a row with weight are bad.
        finite: Whether each row is.
        factors: Powers of two: one over ``unit``, less for a very remote row, and 0 without weight.
        sizes: Each row's largest entry, times its factor.
        median: The weighted median of those.
    """

    weights: Array
    finite: Array
    factors: Array
    sizes: Array
    median: Array
    unit: Array

    def differences(self, block: Block, row: Array) -> Array:
        """A block's scaled rows less that ``row``, or zero where they are absent or spare."""
        xp, origin = namespace(self, block), block.x[row] * self.factors[row]
        d = block.x * self.factors[:, None] - origin[None]
        return xp.where((self.factors[:, None] > 0) & block.fresh[None], d, 0)


class Combination(NamedTuple):
    """Points, as ``(..., n)`` shares of the scaled rows and a multiple of their own direction."""

    shares: Array
    stretch: Array


class Written(NamedTuple):
    """Points as leaves, and whether each lies too far out for the rows that were shortened."""

    leaves: list[Array]
    remote: Array


class Rounding(NamedTuple):
    """Spacings of the dtype at a point, in columns for which they are coarse.

    Attributes:
        step: The greatest of them, or 0.
        varied_step: The same among columns that vary by more than their rounding.
        spread: That of the widest of all columns.
    """

    step: Array
    varied_step: Array
    spread: Array


def weighted_median(values: Array, weights: Array) -> Array:
    """The lower one of a vector, for weights that sum to one."""
    xp = namespace(values, weights)
    order = xp.argsort(values)
    return values[order[xp.argmax(xp.cumsum(weights[order]) >= 0.5)]]


@anywhere()
def survey(table: Table, weights: Array) -> Survey:
    """Measure the rows in one pass."""
    xp, info = namespace(table), jnp.finfo(table.dtype)

    def add(sizes: Array, block: Block) -> Array:
        entries = abs(block.x)
        if xp is jnp:  # A compiled maximum can skip NaN.
            entries = jnp.where(entries == entries, entries, jnp.inf)
        return xp.maximum(sizes, entries.max(axis=1))

    sizes = _without_directions(table).fold(add, xp.zeros(table.num_rows, table.dtype))
    weights, finite = (weights / weights.max()).astype(table.dtype), xp.isfinite(sizes)
    valid = ((weights == 0) | (finite & (weights > 0))).all()
    weights = xp.where(valid, weights / weights.sum(), xp.nan)
    sizes = xp.where(weights > 0, sizes, 0)
    median, others = weighted_median(sizes, weights), weights * (sizes > 0)
    typical = xp.where(median > 0, median, weighted_median(sizes, others / others.sum()))
    most = info.maxexp - 2
    exponent = xp.clip(xp.frexp(typical)[1], -most, most)
    exponents = xp.maximum(exponent, xp.frexp(sizes)[1] - _reach(table.dtype))
    exponents = xp.where(sizes > 0, exponents, exponent)
    factors = xp.where(weights > 0, power_of_two(xp, -exponents, table.dtype), 0)
    unit = power_of_two(xp, exponent, table.dtype)
    return Survey(weights, finite, factors, sizes * factors, median / unit, unit)


def _reach(dtype: Any) -> int:
    """The exponent of the size, in units, past which rows are moved in along their direction."""
    return jnp.finfo(dtype).maxexp // 2 - _HEADROOM


def _without_directions(table: Table) -> Table:
    return Table(table.x, None, table.dtype, table.width)


@anywhere()
def embed(table: Table, rows: Survey) -> tuple[Array, Array]:
    """The scaled rows, less a central one, and the directions, in n + m coordinates.

    They are the triangle of a QR factorisation, which errs by the rounding of each row's own
    length, where a Gram matrix would lose half of the digits. Rows that are equal, or on one line,
    to within that rounding are made exactly so. Bad input gives NaN.
    """
    xp, n = namespace(table), table.num_rows
    size, present = n + table.num_directions, rows.weights > 0

    def about(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        def add(triangle: Array, block: Block) -> Array:
            u = xp.zeros((1, table.width), table.dtype) if block.u is None else block.u
            parts = [rows.differences(block, state[0]), xp.where(block.fresh[None], u, 0)]
            stacked = xp.concatenate([triangle.T, xp.concatenate(parts)], axis=1)
            return linalg(xp).qr(stacked.T, mode="r")

        points = table.fold(add, xp.zeros((size, size), table.dtype)).T
        gaps = _distances(points[:n], points[:n])
        radii = xp.where(present, each(lambda a: weighted_median(a, rows.weights), gaps), xp.inf)
        return (radii.argmin(), points, gaps), ~(radii[state[0]] > _CENTRAL * radii.min())

    first = xp.where(present, abs(rows.sizes - rows.median), xp.inf).argmin()
    blank = (xp.zeros((a, a), table.dtype) for a in (size, n))
    _, points, gaps = iterate(xp, about, (first, *blank), _MAX_ROUNDS)

    lengths, noise = norm(points, 2), _embedding_noise(table)
    units = xp.nan_to_num(points / lengths[:, None], posinf=0, neginf=0)
    axes = linalg(xp).svd(units)[2].T
    points = matmul(points, axes * (abs(matmul(units, axes)).max(axis=0) > noise)[None])
    copies = ((gaps <= noise * lengths[:n, None]) & present[None]).argmax(axis=1)
    return xp.where(present.any(), points[copies], xp.nan), points[n:]


def _embedding_noise(table: Table) -> float:
    """The most that rounding moves an embedded row, over its distance from the central one."""
    terms = table.num_columns / table.width + table.num_rows
    return float(_NOISE_ROUNDINGS * jnp.finfo(table.dtype).eps * terms**0.5)


def _distances(points: Array, x: Array) -> Array:
    """From each of ``points`` to each row of ``x``, in bounded memory."""
    size = max(_BATCH_ENTRIES // x.size, 1)
    if namespace(points, x) is jnp:
        return lax.map(lambda point: norm(x - point[None], 2), points, batch_size=size)
    parts = (points[i : i + size, None] for i in range(0, len(points), size))
    return np.concatenate([norm(x[None] - part, 2) for part in parts])


def weiszfeld_step(distances: Array, weights: Array) -> Combination:
    """Where a step leads from points at ``(..., n)`` distances. One that is on a row stays."""
    xp = namespace(distances, weights)
    distances = xp.where(weights > 0, distances, xp.inf)
    least = distances.min(axis=-1, keepdims=True)
    first = (distances == 0) & (xp.cumsum(distances == 0, axis=-1) == 1)
    pulls = xp.where(least == 0, first, weights * (least / distances))
    total = pulls.sum(axis=-1, keepdims=True)
    return Combination(pulls / total, (least / total)[..., 0])


@anywhere()
def combination_of(points: Array, x: Array, weights: Array) -> Combination:
    """``(..., m, d)`` minimisers for embedded rows ``x``, under ``(..., n)`` weights."""
    distances = _distances(points.reshape(-1, x.shape[1]), x).reshape(*points.shape[:-1], -1)
    weights = namespace(distances).broadcast_to(weights[..., None, :], distances.shape)
    return weiszfeld_step(distances, weights.astype(distances.dtype))


@anywhere("shape")
def write(table: Table, rows: Survey, points: Combination, shape: tuple[int, ...]) -> Written:
    """Form ``(..., m)`` points in one pass, as leaves with leading axes of this ``shape``.

    A point that is a row has all of its digits.
    """
    xp, n = namespace(table), table.num_rows
    shares, stretch = points.shares.reshape(-1, n), points.stretch.reshape(-1, table.num_directions)
    nearest = shares.argmax(axis=1)
    offsets = shares - (nearest[:, None] == xp.arange(n)[None])
    centre = xp.where(rows.weights > 0, xp.nan_to_num(shares).sum(axis=0), -1).argmax()

    def make(block: Block) -> Array:
        moves = matmul(offsets, rows.differences(block, centre))
        if block.u is not None:
            moves += (stretch[..., None] * block.u[None]).reshape(moves.shape)
        return block.x[nearest] + rows.unit * moves

    horizon = _HORIZON * 2.0 ** _reach(table.dtype)
    shortened = ((rows.factors > 0) & (rows.factors * rows.unit < 1)).any()
    sizes = matmul(abs(points.shares), rows.sizes) + (table.u is not None) * points.stretch
    return Written(table.map(make, shape), shortened & (sizes > horizon))


@anywhere()
def rounding_of(table: Table, rows: Survey, point: Combination, share: Array | float) -> Rounding:
    """Compare each entry of one ``point`` with a ``share`` of its column's spread, in one pass."""
    xp, eps = namespace(table), jnp.finfo(table.dtype).eps
    # A row's share falls with its distance, so remote ones are left with little.
    pulls = point.shares / xp.where(rows.weights > 0, rows.weights, 1)
    usual = weighted_median(pulls, rows.weights)
    weights = rows.weights * xp.where(pulls < usual, pulls / usual, 1)
    weights, nearest = weights / weights.sum(), point.shares.argmax()

    def add(found: jax.Array, block: Block) -> Array:
        d = rows.differences(block, nearest)
        move = matmul(point.shares, d)
        spreads = rows.unit * matmul(weights, abs(d - move[None]))
        steps = eps / 2 * abs(block.x[nearest] + rows.unit * move)
        coarse = xp.where((spreads > 0) & (steps > share * spreads), steps, 0)
        varied = xp.where(spreads > _NOISE_SPACINGS * steps, coarse, 0)
        return xp.maximum(found, xp.stack([coarse, varied, spreads]).max(axis=1))

    return Rounding(*_without_directions(table).fold(add, xp.zeros(3, table.dtype)))
