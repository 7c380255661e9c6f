"""Analyse concrete JAX draws in NumPy, which needs no compiling and sorts faster on a CPU."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxrobust.core.backend import is_traced, placed_like
from jaxrobust.core.results import Posterior
from jaxrobust_kernels.plan import choose

_MOST_FETCHED = 2**22  # Entries. On more, an accelerator makes up for its compiling.

RESULT_DTYPE: contextvars.ContextVar[Any] = contextvars.ContextVar("dtype", default=np.float64)
"""What the floats that NumPy is working out will be rounded to."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def by_way_of_host(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let NumPy do the work of a function whose first argument is a posterior, or draws.

    If those are JAX arrays, so is the result, in their dtype and on their device.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        first: Any = args[0] if args else None
        draws = jax.tree.leaves(first.draws) if isinstance(first, Posterior) else [first]
        if not _suit_host(draws) or is_traced(inputs := (args, kwargs)):
            return function(*args, **kwargs)
        given, named = jax.tree.map(fetched, inputs)
        context = contextvars.copy_context()
        context.run(RESULT_DTYPE.set, draws[0].dtype)
        result = context.run(function, *given, **named)
        return jax.tree.map(functools.partial(_returned, draws[0]), result)

    return call


def _suit_host(draws: list[Any]) -> bool:
    if not draws or is_traced(draws) or not all(isinstance(a, jax.Array) for a in draws):
        return False
    if {a.dtype.name for a in draws} not in ({"float32"}, {"float64"}):
        return False
    if any(len(a.devices()) > 1 for a in draws):
        return False
    return not choose(draws).accelerator or sum(a.size for a in draws) <= _MOST_FETCHED


def fetched(leaf: Any) -> Any:
    """A JAX array as a NumPy one. Unlike ``jax.device_get``, this leaves a frame as it is."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def _returned(like: jax.Array, leaf: Any) -> Any:
    with np.errstate(over="ignore"):
        array = np.asarray(leaf)
        return placed_like(array.astype(like.dtype) if array.dtype.kind == "f" else array, like)
