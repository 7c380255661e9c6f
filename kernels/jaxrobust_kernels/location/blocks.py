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
Part = TypeVar("Part")

_CACHED_ENTRIES, _HOST_ENTRIES = 2**20, 2**17  # Of a block. NumPy makes more copies of one.
_FIXED_SHARE = 0.05  # Of the time that the widest block takes.
_LEAST_BLOCKS = 32  # A pass holds a few blocks, which must be a small part of the table.
_MOST_FUSED = 24  # Groups. With more, compiling work into each copy costs more than it saves.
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
        entries = _HOST_ENTRIES if namespace(x, u) is np else entries
        widest = min(max(entries // n, n), max(k // _LEAST_BLOCKS, 1))
        # Narrower blocks have fewer spare columns, and each has a fixed cost.
        tables = (Table(x, u, np.dtype(dtype), max(widest >> i, 1)) for i in range(3))
        return min(tables, key=lambda a: len(a._places()) * (a.width + _FIXED_SHARE * widest))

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

    def fold(
        self,
        add: Callable[[Carry, Any], Carry],
        carry: Carry,
        prepare: Callable[[Block], Any] | None = None,
    ) -> Carry:
        """Pass ``carry`` through ``add`` with each block, as ``prepare`` leaves it, if given.

        That may be compiled for each leaf, as part of the copy, and so should be elementwise.
        """
        return self._scan(prepare or _as_it_is, lambda carry, part, _: add(carry, part), carry)

    def map(
        self,
        make: Callable[[Carry, Any], tuple[Carry, Array]],
        carry: Carry,
        prepare: Callable[[Block], Any],
        shape: tuple[int, ...],
    ) -> tuple[Carry, list[Array]]:
        """A fold that also makes new rows by blocks, and gives them as leaves.

        Their leading axes have this ``shape``.
        """
        xp = namespace(self)

        def write(state: tuple[Carry, Any], part: Any, place: _Place) -> tuple[Carry, Array]:
            (carry, values), rows, fresh = make(state[0], part), state[1], self._fresh(place)[None]
            if xp is np:
                np.copyto(rows[:, place.column :][:, : self.width], values, where=fresh)
                return carry, rows
            old = lax.dynamic_slice_in_dim(rows, place.column, self.width, 1)
            values = jnp.where(fresh, values, old)
            return carry, lax.dynamic_update_slice_in_dim(rows, values, place.column, 1)

        blank = xp.zeros((math.prod(shape), self.num_columns + self.width), self.dtype)
        carry, rows = self._scan(prepare, write, (carry, blank))
        order = list(itertools.chain(*self._groups()))
        stops = itertools.accumulate(_columns(self.x[i]) for i in order)
        parts = dict(zip(order, xp.split(rows, list(stops), axis=1), strict=False))
        leaves = (parts[i] if i in parts else rows[:, :0] for i in range(len(self.x)))
        return carry, list(map(xp.reshape, leaves, (shape + a.shape[1:] for a in self.x)))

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

    def _fresh(self, place: _Place) -> Array:
        index = namespace(self).arange(self.width, dtype=np.int32)
        return (index >= place.first) & (index < place.stop)

    def _scan(
        self,
        prepare: Callable[[Block], Part],
        add: Callable[[Carry, Part, _Place], Carry],
        carry: Carry,
    ) -> Carry:
        xp, groups, places = namespace(self), self._groups(), self._places()
        sources: list[Any] = [
            [None if leaves is None else [leaves[i] for i in group] for leaves in (self.x, self.u)]
            for group in groups
        ]
        if xp is np:
            sources = jax.tree.map(lambda a: a.reshape(len(a), -1), sources)

        fused = len(groups) <= _MOST_FUSED

        def visit(carry: Carry, place: _Place) -> Carry:
            fresh = self._fresh(place)

            def read(number: int) -> Any:
                x, u = (leaves and self._read(leaves, place.start) for leaves in sources[number])
                return (prepare if fused else _as_it_is)(Block(x, u, fresh))

            part = read(place.group) if xp is np else _switch(place.group, read, range(len(groups)))
            return add(carry, part if fused else prepare(part), place)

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
                parts[0], start, self.width, 1, allow_negative_indices=False
            )
            return block.astype(self.dtype)
        parts = [a.astype(self.dtype) for a in parts]
        return xp.concatenate([*parts, xp.zeros((len(parts[0]), spare), self.dtype)], axis=1)


def _as_it_is(block: Block) -> Block:
    return block


def _columns(leaf: Array) -> int:
    return math.prod(leaf.shape[1:])


def _switch(index: jax.Array, branch: Callable[[int], Part], numbers: range) -> Part:
    """By halves, for ``lax.switch`` gives every branch all leaves, and grows as their square."""
    if len(numbers) == 1:
        return branch(numbers[0])
    half = len(numbers) // 2
    return lax.cond(
        index < numbers[half],
        lambda: _switch(index, branch, numbers[:half]),
        lambda: _switch(index, branch, numbers[half:]),
    )
