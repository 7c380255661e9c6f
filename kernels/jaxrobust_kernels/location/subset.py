"""Choose the k + 1 rows of whitened data whose edges are most nearly orthonormal.

The criterion is the logarithm of the arithmetic over the geometric mean of the eigenvalues of the
edges' Gram matrix. Many starting edges are completed greedily, and the best simplices are then
improved by exchanging vertices. Nothing but lengths, angles and the order of the rows is used.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import column_max, column_sum

_NUM_GROUPS = 16
_TIE = 2e-4  # Criteria this close are equal, and the first wins. Rounding then breaks no ties.
_FARTHEST = 1e12


def spaced(present: Array, size: int) -> tuple[Array, Array]:
    """Up to ``size`` of the rows that are ``present``, spread evenly; and the filled slots."""
    size, ranks = min(size, len(present)), jnp.cumsum(present, dtype=jnp.int32)
    slots, count = jnp.arange(size, dtype=jnp.int32), jnp.maximum(ranks[-1], size)
    stride = count // size
    # The offsets keep a stride from falling in step with a period in the rows.
    wanted = slots * stride + slots * (count % size) // size + _scramble(size) % stride
    return jnp.minimum(jnp.searchsorted(ranks, wanted + 1), len(present) - 1), wanted < ranks[-1]


def _scramble(size: int) -> Array:
    return jnp.asarray(np.arange(size, dtype=np.int64) ** 2 * 2654435761 % 1000003, jnp.int32)


def _first_best(criteria: Array) -> Array:
    return jnp.argmax(criteria <= jnp.min(criteria) + _TIE).astype(jnp.int32)


def choose(y: Array, present: Array) -> Array:
    """The subset, base row first, for ``(k, n)`` rows whose typical length is about one."""
    k, n = y.shape
    if k == 1:  # Any two distinct rows will do, and leaving out the extremes keeps the median.
        ends = (
            jnp.where(present, y[0], jnp.inf).argmin(),
            jnp.where(present, y[0], -jnp.inf).argmax(),
        )
        return jnp.sort(jnp.stack(ends)).astype(jnp.int32)
    present &= column_max(jnp.abs(y))[0] < _FARTHEST
    y, most = jnp.where(present[None], y, 0), max(128, 4 * k)
    pool, filled = spaced(present, most)
    count = filled.sum(dtype=jnp.int32)
    if n > most:  # Rare rows may be all that spans some direction.
        pool = jnp.concatenate([pool, _spanning(y, present, pool[0])])
        filled = jnp.concatenate([filled, jnp.full(k, present.sum() > most)])
    points = y[:, pool]
    per_group = int(np.clip(2**10 // k**2, 1, 2 * k**2))

    def best_of(group: Array) -> tuple[Array, Array]:
        starts = group + _NUM_GROUPS * jnp.arange(per_group, dtype=jnp.int32)
        base = starts % count
        other = (base + 1 + (starts // count + _scramble(most)[base]) % (count - 1)) % count
        subsets, criteria = jax.vmap(_complete, (None, None, 0, 0))(points, filled, base, other)
        best = _first_best(criteria)
        return subsets[best], criteria[best]

    winners = lax.map(best_of, jnp.arange(_NUM_GROUPS, dtype=jnp.int32))
    subsets, criteria = jax.vmap(_exchange, (None, None, 0, 0))(points, filled, *winners)
    rows = pool[subsets[_first_best(criteria)]].astype(jnp.int32)
    return rows.at[1:].set(jnp.sort(rows[1:]))


def _project_out(residuals: Array, index: Array) -> Array:
    edge = residuals[:, index, None]
    edge *= lax.rsqrt(jnp.sum(edge**2))
    return residuals - edge * column_sum(edge * residuals)


def _spanning(y: Array, present: Array, base: Array) -> Array:
    """k rows, each the farthest from the flat through ``base`` and those before it."""

    def add(residuals: Array, _: None) -> tuple[Array, Array]:
        index = _first_best(jnp.where(present, -jnp.log(column_sum(residuals**2)[0]), jnp.inf))
        return _project_out(residuals, index), index

    return lax.scan(add, y - y[:, base, None], length=len(y))[1]


def _noise(points: Array, base: Array) -> Array:
    """For each candidate, a squared height so small that it may be all rounding."""
    return 1e-8 * (1 + jnp.sum(points[:, base] ** 2) + column_sum(points**2)[0])


def _complete(points: Array, filled: Array, base: Array, other: Array) -> tuple[Array, Array]:
    """Add to one edge, again and again, the edge that is best so far."""
    edges, noise = points - points[:, base, None], _noise(points, base)
    squares = column_sum(edges**2)[0]
    Carry = tuple[Array, Array, Array]

    def add(carry: Carry, number: Array) -> tuple[Carry, tuple[Array, Array]]:
        residuals, trace, log_det = carry
        heights = column_sum(residuals**2)[0] - noise
        log_dets = log_det + jnp.log(heights)
        criteria = jnp.log((trace + squares) / number) - log_dets / number
        criteria = jnp.where(filled & (heights > 0) & ~jnp.isnan(criteria), criteria, jnp.inf)
        index = _first_best(criteria)
        carry = _project_out(residuals, index), trace + squares[index], log_dets[index]
        return carry, (index, criteria[index])

    start = _project_out(edges, other), squares[other], jnp.log(squares[other] - noise[other])
    rest, criteria = lax.scan(add, start, jnp.arange(2, len(points) + 1, dtype=points.dtype))[1]
    return jnp.concatenate([jnp.stack([base, other]), rest]), criteria[-1]


class _Search(NamedTuple):
    steps_left: Array
    subset: Array
    criterion: Array


def _exchange(points: Array, filled: Array, subset: Array, criterion: Array) -> tuple[Array, Array]:
    """Make the best replacement of one edge, for as long as that helps."""
    k, size = points.shape
    edges = points - points[:, subset[0], None]
    squares = column_sum(edges**2)[0]

    def advance(search: _Search) -> _Search:
        left, subset, criterion = search
        # An edge's coordinate along another is the factor in the determinant on exchanging them.
        factors = jnp.abs(matmul(jnp.linalg.inv(edges[:, subset[1:]]), edges))
        own = squares[subset[1:], None]
        changes = jnp.log1p((squares[None] - own) / own.sum()) - (2 / k) * jnp.log(factors)
        changes = jnp.where(filled[None] & ~jnp.isnan(changes), changes, jnp.inf).ravel()
        best = _first_best(changes)
        helps = (changes[best] < -2 * _TIE) & jnp.isfinite(criterion)
        following = jnp.where(helps, subset.at[1 + best // size].set(best % size), subset)
        criterion += jnp.where(helps, changes[best], 0)
        return _Search(jnp.where(helps, left - 1, 0), following, criterion)

    start = _Search(jnp.int32(2 * k), subset, criterion)
    end = lax.while_loop(lambda search: search.steps_left > 0, advance, start)
    return end.subset, end.criterion
