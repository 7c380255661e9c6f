"""Users' pytrees, in which frames and lists of numbers are tables and not nodes."""

import collections
import functools
from typing import Any

import jax
import numpy as np


def flatten(name: str, tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """As ``jax.tree.flatten_with_path``. A frame becomes a dict of its columns."""
    tree = jax.tree.map(functools.partial(_as_dict, name), tree, is_leaf=is_table)
    return jax.tree.flatten_with_path(tree, is_leaf=is_table)


def _as_dict(name: str, node: Any) -> Any:
    if not hasattr(node, "columns"):
        return node
    if len(set(node.columns)) < len(node.columns):
        raise ValueError(f"{name} has repeated column names; rename or drop the copies.")
    return collections.OrderedDict((column, node[column]) for column in node.columns)


def is_table(node: Any) -> bool:
    """Whether a list or tuple holds bare numbers, and is thus an array and not a pytree."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
        return False
    first = node[0]
    return np.isscalar(first) or (isinstance(node, list) and is_table(first))
