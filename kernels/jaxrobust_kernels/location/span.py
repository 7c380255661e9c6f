"""Spatial quantiles of a wide ``Table``, as combinations of its rows and of ``u``.

At p = 2 the optimality condition says ``t = sum_i a_i x_i + b u``, with ``a_i`` in proportion to
``w_i / |x_i - t|`` and summing to one. So a point is n + 1 numbers until the last pass writes it
out, and the problem keeps its answer in any isometric copy of the rows, which needs n + m columns.
Points are formed about a nearby row, so a common offset costs no digits.

All of it runs in NumPy too. ``span_steps.py`` has the fast path.
"""

from typing import Any, NamedTuple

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
    operand,
    power_of_two,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.numerics.pairs import Pair, two_sum

_HEADROOM = 4  # Bits, so that squared distances between shortened rows are finite.
_HORIZON = 1e-5  # The share of the way to a shortened row within which its direction is kept.
_CENTRAL = 4  # A row is central if its median distance is within this factor of the least.
_MAX_ROUNDS = 24  # Each brings the centre nearer by the dtype's digits.
_NOISE_ROUNDINGS = 8  # In an embedded row, for each root of the number of rows.
_NOISE_SPACINGS = 4
_BATCH_ENTRIES = 2**18


class Survey(NamedTuple):
    """The rows' sizes, and the scaling that keeps their squares in range.

    Attributes:
        weights: They sum to one, and are NaN if they or a row with weight are bad.
        finite: Whether each row is.
        factors: Powers of two: one over ``unit``, less for a very remote row, and 0 without weight.
        sizes: Each row's 1-norm, times its factor.
        median: The weighted median of those.
    """

    weights: Array
    finite: Array
    factors: Array
    sizes: Array
    median: Array
    unit: Array

    def about(self, row: Array, block: Block) -> Block:
        """A block with its rows scaled, less that ``row``. What is absent or spare is zero."""
        xp, origin = namespace(self, block), block.x[row] * self.factors[row]
        u = None if block.u is None else xp.where(block.fresh[None], block.u, 0)
        if xp is jnp:
            d: Any = block.x * self.factors[:, None] - origin[None]
            d = jnp.where((self.factors[:, None] > 0) & block.fresh[None], d, 0)
        else:
            d = block.x * self.factors[:, None]
            d -= origin[None]
            d[self.factors == 0], d[:, ~block.fresh] = 0, 0
        return Block(d, u, block.fresh)


class Combination(NamedTuple):
    """Points, as ``(..., n)`` shares of the scaled rows and a multiple of their own direction."""

    shares: Array
    stretch: Array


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


class Written(NamedTuple):
    """Points as leaves, the rounding of the first, and whether each is near to shortened rows."""

    leaves: list[Array]
    rounding: Rounding
    remote: Array


def weighted_median(values: Array, weights: Array) -> Array:
    """The lower one of a vector, for weights that sum to one."""
    xp = namespace(values, weights)
    order = xp.argsort(values)
    return values[order[xp.argmax(xp.cumsum(weights[order]) >= 0.5)]]


@anywhere()
def survey(table: Table, weights: Array) -> Survey:
    """Measure the rows in one pass."""
    xp, info = namespace(table), jnp.finfo(table.dtype)

    bits = table.num_columns.bit_length() + 1  # Sizes are first held in this power of two.

    def magnitudes(block: Block) -> Array:
        return abs(block.x) * xp.where(block.fresh, 2.0**-bits, 0).astype(table.dtype)[None]

    zeros = xp.zeros(table.num_rows, table.dtype)
    sizes = _without_directions(table).fold(lambda a, b: a + b.sum(axis=1), zeros, magnitudes)
    weights, finite = weights.astype(table.dtype), xp.isfinite(sizes)
    weights = weights / xp.abs(weights).max()
    valid = ((weights == 0) | (finite & (weights > 0))).all()
    weights = xp.where(valid, weights / weights.sum(), xp.nan)
    sizes = xp.where(weights > 0, sizes, 0)
    median, others = weighted_median(sizes, weights), weights * (sizes > 0)
    typical = xp.where(median > 0, median, weighted_median(sizes, others / others.sum()))
    exponent = xp.where(typical > 0, xp.minimum(xp.frexp(typical)[1] + bits, info.maxexp - 2), 0)
    exponents = xp.maximum(exponent, xp.frexp(sizes)[1] + bits - _reach(table.dtype))
    exponents = xp.where(sizes > 0, exponents, exponent)
    factors = xp.where(weights > 0, power_of_two(xp, -exponents, table.dtype), 0)
    unit = power_of_two(xp, exponent, table.dtype)
    sizes, median = sizes * factors * 2.0**bits, median / unit * 2.0**bits
    return Survey(weights, finite, factors, sizes, median, unit)


def _reach(dtype: Any) -> int:
    """The exponent of the size, in units, past which rows are moved in along their direction."""
    return jnp.finfo(dtype).maxexp // 2 - _HEADROOM


def _without_directions(table: Table) -> Table:
    return Table(table.x, None, table.dtype, table.width)


@anywhere()
def embed(table: Table, rows: Survey) -> tuple[Array, Array]:
    """The scaled rows, less a central one, and the directions, in n + m coordinates.

    Each errs by about the rounding of its own length. Rows that are equal, or on one line, to
    within that rounding are made exactly so. Bad input gives NaN.
    """
    xp, n = namespace(table), table.num_rows
    size, present = n + table.num_directions, rows.weights > 0

    def about(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        points = _embedded_about(table, rows, state[0])
        gaps = _distances(points[:n], points[:n])
        radii = xp.where(present, each(lambda a: weighted_median(a, rows.weights), gaps), xp.inf)
        return (radii.argmin(), points, gaps), ~(radii[state[0]] > _CENTRAL * radii.min())

    first = xp.where(present, abs(rows.sizes - rows.median), xp.inf).argmin()
    blank = (xp.zeros((a, a), table.dtype) for a in (size, n))
    _, points, gaps = iterate(xp, about, (first, *blank), _MAX_ROUNDS)

    lengths, noise = norm(points, 2), _NOISE_ROUNDINGS * jnp.finfo(table.dtype).eps * size**0.5
    units = xp.nan_to_num(points / lengths[:, None], posinf=0, neginf=0)
    axes = linalg(xp).svd(units)[2].T
    points = matmul(points, axes * (abs(matmul(units, axes)).max(axis=0) > noise)[None])
    near = (gaps <= noise * lengths[:n, None]) & present[None]
    copies = (near | xp.eye(n, dtype=bool)).argmax(axis=1)
    return xp.where(present.any(), points[copies], xp.nan), points[n:]


class _Axes(NamedTuple):
    """A map of the vectors onto combinations that are about orthogonal, and its inverse."""

    forward: Array
    backward: Array
    variances: Array
    num_turns: Array


def _embedded_about(table: Table, rows: Survey, centre: Array) -> Array:
    """Points that have the inner products of the rows less the ``centre``, and of the directions.

    The root of a Gram matrix has only half of the digits in its thin directions. So a second one is
    taken, along the principal axes of the first, where each direction has a scale of its own.
    """
    xp, size = namespace(table), table.num_rows + table.num_directions
    zeros = xp.zeros((size, size), table.dtype)

    def vectors(block: Block) -> Array:
        u = xp.zeros((1, table.width), table.dtype) if block.u is None else block.u
        return xp.concatenate([rows.about(centre, block).x, xp.where(block.fresh[None], u, 0)])

    def turn(axes: _Axes) -> tuple[_Axes, Array]:
        def add(sums: tuple[Pair, Array], block: Block) -> tuple[Pair, Array]:
            turned = matmul(axes.forward, vectors(block))
            largest = xp.maximum(sums[1], abs(turned).max(axis=1))
            return added(sums[0], matmul(turned, turned.T)), largest

        parts, largest = table.fold(add, (Pair(zeros, zeros), zeros[0]))
        # Where squares underflow, a turn only finds the scales.
        small = (largest > 0) & (largest < info.tiny**0.5 / info.eps)
        scaling, gram = small.any() & (axes.num_turns == 0), sum(parts)
        lengths = xp.where(scaling, largest, xp.sqrt(xp.diagonal(gram)))
        inverse = xp.where(lengths > 0, 1 / lengths, 0)
        cosines = xp.where(scaling, identity, gram * inverse[:, None] * inverse[None])
        values, rotation = linalg(xp).eigh(cosines)
        forward = matmul(rotation.T, inverse[:, None] * axes.forward)
        backward = matmul(axes.backward * lengths[None], rotation)
        num_turns = axes.num_turns + ~scaling
        return _Axes(forward, backward, values, num_turns), num_turns == 2

    identity, info = xp.eye(size, dtype=table.dtype), jnp.finfo(table.dtype)
    axes = iterate(xp, turn, _Axes(identity, identity, zeros[0], xp.zeros((), np.int32)), 3)
    return axes.backward * xp.sqrt(xp.maximum(axes.variances, 0))[None]


def added(total: Pair, term: Any) -> Pair:
    """A sum over blocks, thousands of which would otherwise cost it two of its digits."""
    high, lost = two_sum(total.high, term)
    return Pair(high, total.low + lost)


def _distances(points: Array, x: Array) -> Array:
    """From each of ``points`` to each row of ``x``, in bounded memory."""
    size = max(_BATCH_ENTRIES // x.size, 1)
    if namespace(points, x) is jnp:
        return lax.map(lambda point: norm(x - point[None], 2), points, batch_size=size)
    parts = (points[i : i + size, None] for i in range(0, len(points), size))
    return np.concatenate([norm(operand(x[None] - part), 2) for part in parts])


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
def write(
    table: Table, rows: Survey, points: Combination, shape: tuple[int, ...], share: Array | float
) -> Written:
    """Form ``(..., m)`` points in one pass, as leaves with leading axes of this ``shape``.

    A point that is a row has all of its digits. A spacing is coarse if it is above this ``share``
    of the rows' spread about the point in its column, unless that is zero.
    """
    xp, n, eps = namespace(table), table.num_rows, jnp.finfo(table.dtype).eps
    shares, stretch = points.shares.reshape(-1, n), points.stretch.reshape(-1, table.num_directions)
    nearest = shares.argmax(axis=1)
    offsets = shares - (nearest[:, None] == xp.arange(n)[None])
    centre = xp.where(rows.weights > 0, xp.nan_to_num(shares).sum(axis=0), -1).argmax()
    # A row's share falls with its distance, so remote ones are left with little say in a spread.
    pulls = shares[0] / xp.where(rows.weights > 0, rows.weights, 1)
    usual = weighted_median(pulls, rows.weights)
    weights = xp.where(usual > 0, rows.weights * xp.minimum(pulls / usual, 1), shares[0])
    weights /= weights.sum()

    def prepare(block: Block) -> tuple[Block, Array]:
        return rows.about(centre, block), block.x[nearest]

    def make(found: Array, part: tuple[Block, Array]) -> tuple[Array, Array]:
        (d, u, _), origins = part
        moves = matmul(offsets, d)
        if u is not None:
            moves += (stretch[..., None] * u[None]).reshape(moves.shape)
        values = origins + rows.unit * moves
        spreads = rows.unit * matmul(weights, abs(d - (d[nearest[0]] + moves[0])[None]))
        steps = eps / 2 * abs(values[0])
        coarse = xp.where((spreads > 0) & (steps > share * spreads), steps, 0)
        varied = xp.where(spreads > _NOISE_SPACINGS * steps, coarse, 0)
        return xp.maximum(found, xp.stack([coarse, varied, spreads]).max(axis=1)), values

    rounding, leaves = table.map(make, xp.zeros(3, table.dtype), prepare, shape)
    shortened = ((rows.factors > 0) & (rows.factors * rows.unit < 1)).any()
    sizes = matmul(abs(points.shares), rows.sizes) + (table.u is not None) * points.stretch
    remote = shortened & (sizes > _HORIZON * 2.0 ** _reach(table.dtype))
    return Written(leaves, Rounding(*rounding), remote)
