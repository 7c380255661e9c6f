"""Data of any structure: checked, and put in a dtype that keeps its digits.

Nothing is known of a user's function, so its data cannot be centred. Host data keep their digits
by being worked on in float64, which is possible only outside JAX's transformations.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.bootstrap.functional import Functional
from jaxrobust.bootstrap.sample import Sample
from jaxrobust.core import checks, rows
from jaxrobust.core.backend import is_traced
from jaxrobust_kernels.numerics.arrays import Array


def function(name: str, value: Any) -> Callable[..., Any]:
    """A user's function as a pytree, so that another call with it compiles nothing."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
    if isinstance(value, jax.tree_util.Partial):
        return value
    try:
        hash(value)
    except TypeError:
        value = functools.partial(value)
    return jax.tree_util.Partial(value)


class OfPytree(Functional):
    """A functional that a user wrote, whose data are any pytree. They are never padded."""

    row = "the numbers in one row of data"

    def read(self, data: Any, where: Array | None) -> tuple[Any, tuple[str, ...] | None]:
        """``data`` with its frames as dicts, and a frame's names."""
        tree = jax.tree.map(_as_dict, data, is_leaf=is_table)
        paths, structure = jax.tree.flatten_with_path(tree, is_leaf=is_table)
        if not (named := {_name(path): leaf for path, leaf in paths}):
            raise ValueError("data holds no arrays; give at least one, with a row per observation.")
        checks.require_all_aligned(None, **named)
        leaves = [_leaf(name, leaf, where) for name, leaf in named.items()]
        for name, leaf in zip(named, leaves, strict=True):
            if len(leaf) != len(leaves[0]):
                raise ValueError(
                    f"{name} has {len(leaf)} rows but {next(iter(named))} has {len(leaves[0])}; "
                    "give every array one entry for each row, and close over anything else."
                )
        names = tuple(map(str, data.columns)) if hasattr(data, "columns") else None
        return jax.tree.unflatten(structure, leaves), names


def working_data(sample: Sample, present: Array | None) -> tuple[Any, Any, bool]:
    """The data in the dtype of the work, that dtype, and whether it is the host's float64.

    Rows that are not ``present`` become copies of one that is.
    """
    data, leaves = sample.data, jax.tree.leaves(sample.data)
    on_host = not sample.traced and any(isinstance(leaf, np.ndarray) for leaf in leaves)
    dtype = np.dtype(np.float64) if on_host else _working_dtype(leaves)
    if not on_host:
        data = jax.tree.map_with_path(
            lambda path, a: _narrow(_name(path), a, dtype, sample.where), data
        )
    if present is not None:
        data = jax.tree.map(lambda a: rows.replaced(a, ~present, present), data)
    return data, dtype, on_host


def _name(path: Any) -> str:
    return f"data{jax.tree_util.keystr(path)}"


def _as_dict(node: Any) -> Any:
    if not hasattr(node, "columns"):
        return node
    if len(set(node.columns)) < len(node.columns):
        raise ValueError("data has repeated column names; rename or drop the copies.")
    return collections.OrderedDict((name, node[name]) for name in node.columns)


def _working_dtype(leaves: list[Array]) -> Any:
    floats: list[Any] = [a.dtype for a in leaves if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(
        functools.reduce(jnp.promote_types, floats, np.dtype("float32")) if floats else float
    )


def is_table(node: Any) -> bool:
    """Whether a list or tuple holds bare numbers, and is thus an array and not a pytree."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
        return False
    first = node[0]
    return np.isscalar(first) or (isinstance(node, list) and is_table(first))


def _leaf(name: str, value: Any, where: Array | None) -> Array:
    """Rows, finite ``where`` kept. Host integers and booleans stay so, and the rest are float64."""
    array = checks.numbers(name, value)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"{name} must have a leading axis of one or more rows, not shape {array.shape}; "
            "close over constants."
        )
    bad = np.zeros(len(array), bool) if is_traced(array) else ~rows.finite_rows(array)
    if (row := checks.first_bad_row(bad, where, name)) is not None:
        raise ValueError(f"{name} is not finite in row {row}; drop or impute that row.")
    if isinstance(array, jax.Array) or (given := np.asarray(value)).dtype.kind not in "biu":
        return array
    # Small integers would wrap around in a user's arithmetic.
    return given if given.dtype in (bool, np.uint64) else given.astype(np.int64)


def _narrow(name: str, leaf: Array, dtype: Any, where: Array | None) -> Array:
    """``leaf`` in one of JAX's present dtypes, or an error if it is out of their range.

    A traced mask may leave such a float out. One that it keeps is inf, and fails its draws.
    """
    if isinstance(leaf, jax.Array) or leaf.dtype == bool:
        return leaf
    floating = leaf.dtype.kind == "f"
    with np.errstate(over="ignore"):
        narrowed = leaf.astype(dtype if floating else jax.dtypes.canonicalize_dtype(leaf.dtype))
    lost = (np.isinf(narrowed) if floating else narrowed != leaf).reshape(len(leaf), -1).any(axis=1)
    if lost.any() and not (floating and is_traced(where)):
        raise ValueError(
            f"{name} is too large in row {lost.argmax()} for {narrowed.dtype}, which a traced call "
            "uses; subtract an origin, call outside jit and vmap, or enable jax_enable_x64."
        )
    return narrowed
