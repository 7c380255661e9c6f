"""A wide table that is held as many arrays, and read one block of columns at a time.

The table is never joined. All blocks have one shape, so a pass compiles its arithmetic once, and
each array adds only the copy of a block. Host tables are read in NumPy float64.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.plan import Plan
from jaxrobust_kernels.programs import STATIC

Carry = TypeVar("Carry")

_CACHED_ENTRIES = 2**17
_LEAST_BLOCKS = 32  # A pass holds a few blocks, which must be a small part of the table.
_COPIES = 8  # Of a block, that an accelerator must have room for.


class Block(NamedTuple):
    """Some columns of the rows and of the directions. Those that are not ``fresh`` are spare."""

    x: Array
    u: Array | None
    fresh: Array


class _Place(NamedTuple):
    """Where a block lies.

    Attributes:
        group: The number of its run of leaves: one that is wide, or several that fit in a block.
        start: Its first column in that group. The last block of a wide leaf overlaps the others.
        first: Its first column that no earlier block held.
        stop: The end of its columns, before any padding.
        column: Its first column among all groups.
    """

    group: Any
    start: Any
    first: Any
    stop: Any
    column: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """``n`` rows and ``m`` directions, each spread over leaves of the same trailing shapes.

    Attributes:
        u: The directions' leaves, or None for one direction of zero.
        width: The columns of a block.
    """

    x: Sequence[Array]
    u: Sequence[Array] | None
    dtype: Any = dataclasses.field(metadata=STATIC)
    width: int = dataclasses.field(metadata=STATIC)

    @staticmethod
    def of(x: Sequence[Array], u: Sequence[Array] | None, dtype: Any, plan: Plan) -> "Table":
        """The table of these leaves, to be worked on in ``dtype``."""
        n, k = len(x[0]), sum(map(_columns, x))
        entries = plan.capacity // _COPIES if plan.accelerator else _CACHED_ENTRIES
        width = min(max(entries // n, n), max(k // _LEAST_BLOCKS, 1))
        return Table(x, u, np.dtype(dtype), 1 << width.bit_length() - 1)

    @property
    def num_rows(self) -> int:
        """n."""
        return len(self.x[0])

    @property
    def num_directions(self) -> int:
        """m."""
        return 1 if self.u is None else len(self.u[0])

    @property
    def num_columns(self) -> int:
        """Of all leaves."""
        return sum(map(_columns, self.x))

    def fold(self, add: Callable[[Carry, Block], Carry], carry: Carry) -> Carry:
        """Pass ``carry`` through ``add`` with each block."""
        return self._scan(lambda carry, block, _: add(carry, block), carry)

    def map(self, make: Callable[[Block], Array], shape: tuple[int, ...]) -> list[Array]:
        """New rows, which ``make`` gives by blocks, as leaves that lead with this ``shape``."""
        xp = namespace(self)

        def write(rows: Any, block: Block, column: Any) -> Array:
            if xp is np:
                place = rows[:, column : column + self.width]
                np.copyto(place, make(block), where=block.fresh[None])
                return rows
            old = lax.dynamic_slice_in_dim(rows, column, self.width, 1)
            values = jnp.where(block.fresh[None], make(block), old)
            return lax.dynamic_update_slice_in_dim(rows, values, column, 1)

        blank = xp.zeros((math.prod(shape), self.num_columns + self.width), self.dtype)
        rows, order = self._scan(write, blank), list(itertools.chain(*self._groups()))
        stops = itertools.accumulate(_columns(self.x[i]) for i in order)
        parts = dict(zip(order, xp.split(rows, list(stops), axis=1), strict=False))
        return [
            parts.get(i, rows[:, :0]).reshape(shape + a.shape[1:]) for i, a in enumerate(self.x)
        ]

    def _groups(self) -> list[list[int]]:
        """The leaves by number, widest first, with narrow ones packed together."""
        sizes, groups, room = list(map(_columns, self.x)), list[list[int]](), 0
        for i in sorted(filter(sizes.__getitem__, range(len(sizes))), key=lambda i: -sizes[i]):
            if sizes[i] > room:
                groups.append([])
                room = self.width
            groups[-1].append(i)
            room -= sizes[i]
        return groups

    def _places(self) -> list[_Place]:
        places, column = [], 0
        for number, group in enumerate(self._groups()):
            size = sum(_columns(self.x[i]) for i in group)
            for wanted in range(0, size, self.width):
                start, stop = max(min(wanted, size - self.width), 0), min(size, self.width)
                places.append(_Place(number, start, wanted - start, stop, column + start))
            column += size
        return places

    def _scan(self, add: Callable[[Carry, Block, Any], Carry], carry: Carry) -> Carry:
        xp, groups, places = namespace(self), self._groups(), self._places()
        sources = [
            [None if leaves is None else [leaves[i] for i in group] for leaves in (self.x, self.u)]
            for group in groups
        ]
        if xp is np:
            sources = jax.tree.map(lambda a: a.reshape(len(a), -1), sources)

        def read(source: list[Any], start: Any) -> list[Any]:
            return [None if leaves is None else self._read(leaves, start) for leaves in source]

        def visit(carry: Carry, place: _Place) -> Carry:
            readers = [functools.partial(read, source, place.start) for source in sources]
            x, u = readers[place.group]() if xp is np else _switch(place.group, readers)
            index = xp.arange(self.width, dtype=np.int32)
            return add(
                carry, Block(x, u, (index >= place.first) & (index < place.stop)), place.column
            )

        if xp is np:
            return functools.reduce(visit, places, carry)
        stacked = _Place(*np.array(places, np.int32).T)
        return lax.scan(lambda carry, place: (visit(carry, place), None), carry, stacked)[0]

    def _read(self, leaves: list[Any], start: Any) -> Array:
        xp, parts = namespace(self), [a.reshape(len(a), -1) for a in leaves]
        spare = self.width - sum(map(_columns, parts))
        if spare < 0 and xp is np:
            return np.asarray(parts[0][:, start : start + self.width], self.dtype)
        if spare < 0:
            block = lax.dynamic_slice_in_dim(
                *parts, start, self.width, 1, allow_negative_indices=False
            )
            return block.astype(self.dtype)
        parts = [a.astype(self.dtype) for a in parts]
        return xp.concatenate([*parts, xp.zeros((len(parts[0]), spare), self.dtype)], axis=1)


def _columns(leaf: Array) -> int:
    return math.prod(leaf.shape[1:])


def _switch(index: jax.Array, branches: Sequence[Callable[[], Carry]], first: int = 0) -> Carry:
    """By halves, for ``lax.switch`` gives every branch all leaves, and grows as their square."""
    if len(branches) == 1:
        return branches[0]()
    half = len(branches) // 2
    return lax.cond(
        index < first + half,
        lambda: _switch(index, branches[:half], first),
        lambda: _switch(index, branches[half:], first + half),
    )
