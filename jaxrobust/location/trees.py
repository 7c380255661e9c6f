"""Rows that are spread over the leaves of a pytree, and answers in its structure."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks, rows
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC
from jaxrobust.core.tables import is_table
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace, operand
from jaxrobust_kernels.numerics.norms import dual_order, norm

_STACKING = "stack one pytree for each row with jax.tree.map(lambda *a: jnp.stack(a), *rows)"


def is_tree(x: Any) -> bool:
    """Whether ``x`` is a pytree of arrays, and not something that is an array or a list of rows."""
    if hasattr(x, "__array__") or hasattr(x, "columns") or jax.tree_util.all_leaves([x]):
        return False
    if hasattr(x, "_fields"):
        return not all(map(_is_number, x))
    if isinstance(x, list | tuple):
        return not (is_table(x) or all(map(_is_number, x)) or all(map(_is_row, x)))
    return x is not None


def _is_number(item: Any) -> bool:
    if item is None or np.isscalar(item):
        return True
    return jax.tree_util.all_leaves([item]) and not getattr(item, "ndim", 0)


def _is_row(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return all(map(_is_number, item))
    return item is not None and jax.tree_util.all_leaves([item]) and getattr(item, "ndim", 0) <= 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    """The checked leaves of ``x`` and, for quantiles, those of the directions.

    Attributes:
        u: Each with a leading axis of directions, which has length one unless ``directions``.
        directions: The shape of the axes that an answer has in front of a row's.
    """

    leaves: list[Array]
    structure: Any = dataclasses.field(metadata=STATIC)
    u: list[Array] | None = None
    directions: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of one row's leaves."""
        return [a.shape[1:] for a in self.leaves]

    @property
    def shape(self) -> tuple[int, int]:
        """That of ``matrix``."""
        return len(self.leaves[0]), sum(map(math.prod, self.shapes))

    def matrix(self) -> Array:
        """A copy of the rows, each flattened in the order of the leaves."""
        checks.require_size("The number of entries of x", math.prod(self.shape))
        return _joined(self.leaves)

    def flat_u(self) -> Array | None:
        """The directions as ``matrix`` would take them."""
        return None if self.u is None else _joined(self.u).reshape(*self.directions, -1)

    def like_row(self, flat: Array) -> Any:
        """``(..., k)`` values as a pytree, whose leaves keep the leading axes."""
        return jax.tree.unflatten(self.structure, _split(flat, tuple(self.shapes)))

    def require_finite(self, where: Array | None, finite: Array | None = None) -> None:
        """Refuse a concrete row that is kept and not finite, given which are if that is known."""
        concrete = {i: a for i, a in enumerate(self.leaves) if a.size and not is_traced(a)}
        if finite is None and concrete:
            finite = np.all([rows.finite_rows(a) for a in concrete.values()], axis=0)
        if finite is None or (row := checks.first_bad_row(~np.asarray(finite), where, "x")) is None:
            return
        for i, leaf in concrete.items():
            for entry in np.argwhere(~np.isfinite(np.asarray(leaf)[row]))[:1].tolist():
                raise ValueError(
                    f"{self._names()[i]} is not finite in row {row}"
                    f"{f', entry {entry}' * bool(entry)}; leave that row out with where=."
                )

    def _names(self) -> list[str]:
        numbered = jax.tree.unflatten(self.structure, range(len(self.leaves)))
        return [_name("x", path) for path, _ in jax.tree.leaves_with_path(numbered)]


def read(x: Any, u: Any, p: float, where: Array | None) -> Tree:
    """Check a pytree of rows, which are neither copied nor looked into, and any directions."""
    paths, structure = jax.tree.flatten_with_path(x, is_leaf=is_table)
    checks.require_all_aligned(None, **{_name("x", path): leaf for path, leaf in paths})
    leaves = [_numbers(_name("x", path), leaf) for path, leaf in paths]
    for (path, _), leaf in zip(paths, leaves, strict=True):
        if leaf.ndim == 0 or len(leaf) == 0:
            raise ValueError(
                f"{_name('x', path)} must have a leading axis of one or more rows, not shape "
                f"{leaf.shape}; replace it with None, or {_STACKING}."
            )
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{_name('x', path)} has {len(leaf)} rows but {_name('x', paths[0][0])} has "
                f"{len(leaves[0])}; every leaf needs the same leading axis, so {_STACKING}."
            )
    if not any(leaf.size for leaf in leaves):
        raise ValueError("x holds no numbers; give at least one array with an entry for each row.")
    tree = Tree(leaves, structure)
    checks.require_size("The number of entries in a row of x", tree.shape[1])
    if where is not None:
        checks.by_row("where", where, len(leaves[0]))
    return tree if u is None else _with_directions(tree, u, p)


def _with_directions(tree: Tree, u: Any, p: float) -> Tree:
    """``tree`` with ``u``: flat, or like one row. Either may have a leading axis of directions."""
    shapes, k = tree.shapes, tree.shape[1]
    paths, structure = jax.tree.flatten_with_path(u, is_leaf=lambda a: a is not u and is_table(a))
    if is_tree(u) and structure != tree.structure:
        raise ValueError(
            f"u must be flat or have the structure of x, {tree.structure}, not {structure}."
        )
    # A list of numbers, or of vectors, is flat unless it is just like one row of a list x.
    if not is_tree(u) and (
        structure != tree.structure or [np.shape(a) for _, a in paths] != shapes
    ):
        flat = checks.directions(u, k, p)
        leaves = _split(flat.reshape(-1, k), tuple(shapes))
        return dataclasses.replace(tree, u=leaves, directions=flat.shape[:-1])
    leaves = [_numbers(_name("u", path), leaf) for path, leaf in paths]
    directions = leaves[0].shape[: leaves[0].ndim > len(shapes[0])]
    for (path, _), leaf, shape in zip(paths, leaves, shapes, strict=True):
        if leaf.shape != directions + shape or 0 in directions:
            raise ValueError(
                f"{_name('u', path)} must have the shape of one row's, {shape}, after any axis of "
                f"one or more directions that all leaves share, not {leaf.shape}."
            )
        if not is_traced(leaf) and not np.isfinite(np.asarray(leaf)).all():
            raise ValueError(f"{_name('u', path)} is not finite; replace NaN and inf.")
    count = math.prod(directions)
    leaves = [a.reshape(count, *shape) for a, shape in zip(leaves, shapes, strict=True)]
    if not is_traced(leaves):  # The norm of the leaves' norms is that of the whole.
        parts = [np.asarray(a, np.float64).reshape(count, -1) for a in leaves if a.size]
        norms = np.stack([norm(operand(a), dual_order(p)) for a in parts], axis=1)
        checks.directions(norms, len(parts), p)
    return dataclasses.replace(tree, u=leaves, directions=directions)


def _name(argument: str, path: Any) -> str:
    return f"{argument}{jax.tree_util.keystr(path)}"


def _numbers(name: str, leaf: Any) -> Array:
    """As ``checks.numbers``, which would copy NumPy arrays into float64."""
    if type(leaf) in (np.ndarray, np.memmap) and leaf.ndim and leaf.dtype != object:
        checks.numbers(name, leaf[:0])
        return np.asarray(leaf)
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} must hold real numbers, not {leaf.dtype}; replace it with None.")
    return checks.numbers(name, leaf)


def common_dtype(leaves: Sequence[Array]) -> Any:
    """One that holds all JAX leaves: an integer type only if all are, or float32 at least."""
    dtypes = {jax.dtypes.canonicalize_dtype(a.dtype) for a in leaves}
    if floats := [a for a in dtypes if jnp.issubdtype(a, jnp.floating)]:
        return max(np.dtype(np.float32), *floats, key=lambda a: a.itemsize)
    return dtypes.pop() if len(dtypes) == 1 else jnp.result_type(float)


def on_host(leaves: Sequence[Array]) -> bool:
    """Whether leaves are worked on in NumPy float64, so that those which are there keep it."""
    return not is_traced(leaves) and any(isinstance(a, np.ndarray) for a in leaves)


def _joined(leaves: list[Array]) -> Array:
    if on_host(leaves):
        flat = [np.asarray(a).reshape(len(a), -1) for a in leaves]
        return np.concatenate(flat, axis=1, dtype=np.float64, casting="unsafe")
    with jax.core.eval_context() if not is_traced(leaves) else contextlib.nullcontext():
        return _joined_on_device(leaves)


@programs.jit()
def _joined_on_device(leaves: list[jax.Array]) -> jax.Array:
    dtype = common_dtype(leaves)
    return jnp.concatenate([a.reshape(len(a), -1).astype(dtype) for a in leaves if a.size], axis=1)


@anywhere("shapes")
def _split(flat: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    stops = list(itertools.accumulate(map(math.prod, shapes)))
    parts = namespace(flat).split(flat, stops[:-1], axis=-1)
    return [a.reshape(flat.shape[:-1] + shape) for a, shape in zip(parts, shapes, strict=True)]
