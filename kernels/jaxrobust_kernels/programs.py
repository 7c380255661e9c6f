"""``jax.jit`` that lets old programs go.

JAX keeps every program of a function for as long as the function lives. One of ours holds tens
of megabytes and up to a thousand memory mappings, of which Linux allows a process 65,530. So each
signature gets a function of its own here, and those least recently used are dropped.
"""

import collections
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax

from jaxrobust_kernels import footprint

MAX_EQUATIONS = 60_000  # In all that are kept: a dozen samplers, and under 20,000 mappings.
_OVERHEAD = 100  # What any program costs beside its equations.

STATIC = {"static": True}
"""Marks a dataclass field as part of a pytree's structure, not one of its leaves."""

Result = TypeVar("Result")

_kept: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
_lock = threading.Lock()


class Programs(Generic[Result]):
    """A function that is compiled for each signature that it is called with."""

    def __init__(self, function: Callable[..., Result], static: tuple[str, ...]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._static = function, static
        self._parameters = tuple(inspect.signature(function).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Run the program for these arguments."""
        jitted, leaves = self._find(args, kwargs)
        return jitted(*leaves)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for ``jax.jit``."""
        jitted, leaves = self._find(args, kwargs)
        return jitted.lower(*leaves)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        named = dict(zip(self._parameters, args, strict=False), **kwargs)
        static = {name: named.pop(name) for name in self._static if name in named}
        leaves, structure = jax.tree.flatten(named)
        signature = self, tuple(static.items()), structure, tuple(map(_kind, leaves))
        with _lock:
            if found := _kept.get(signature):
                _kept.move_to_end(signature)
                return found[0], leaves

        # JAX is given only leaves, since its caches would keep a user's function in the structure.
        def flat(*leaves: Any) -> Result:
            return self._function(**jax.tree.unflatten(structure, leaves), **static)

        flat.__name__ = getattr(self._function, "__name__", "program")
        jitted = jax.jit(flat)
        size = _OVERHEAD + footprint.equations(jitted.trace(*leaves).jaxpr)
        with _lock:
            jitted, _ = _kept.setdefault(signature, (jitted, size))
            total = sum(size for _, size in _kept.values())
            while total > MAX_EQUATIONS and len(_kept) > 1:
                total -= _kept.popitem(last=False)[1][1]
        return jitted, leaves


def _kind(leaf: Any) -> tuple[Any, Any]:
    """A shape and a type. Outside ``jit``, each size of a ``vmap`` compiles a program too."""
    whole = leaf
    while hasattr(whole, "batch_dim"):
        whole = whole.val
    leaf = leaf if isinstance(whole, jax.core.Tracer) else whole
    return getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))


def jit(*static: str) -> Callable[[Callable[..., Result]], Programs[Result]]:
    """Compile a function, whose ``static`` arguments are given by name."""
    return lambda function: Programs(function, static)
