"""Reductions that cannot round, in the forms that XLA compiles best.

On CPU, XLA splits a plain reduction into three kernels or more, for the sake of long sums of
floats, and every kernel adds to the compile time. It leaves a reduction of several operands
whole, and fuses it with whatever makes them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _reduce(a: Array, start: Any, combine: Callable[..., Array], axis: int | None) -> Array:
    axes = range(a.ndim) if axis is None else [axis % a.ndim]
    # Given only constants, XLA would work the result out as it compiles, at 10 us an entry.
    starts = (lax.optimization_barrier(np.array(start, a.dtype)),) * 2
    operands = a, jnp.full_like(a, start)
    return combine(*lax.reduce(operands, starts, lambda *p: tuple(map(combine, *p)), tuple(axes)))


def count(mask: Array, axis: int | None = None) -> Array:
    """How many entries are true."""
    return _reduce(mask.astype(jnp.int32), 0, lax.add, axis)


def every(mask: Array, axis: int | None = None) -> Array:
    """Whether all entries are true."""
    return _reduce(mask, True, lax.bitwise_and, axis)


def some(mask: Array, axis: int | None = None) -> Array:
    """Whether any entry is true."""
    return _reduce(mask, False, lax.bitwise_or, axis)


def greatest(a: Array, axis: int | None = None) -> Array:
    """The maximum of floats, which has no derivative."""
    return _reduce(lax.stop_gradient(a), -np.inf, lax.max, axis)


def together(words: Sequence[Array]) -> Sequence[Array]:
    """Unsigned integers of one shape, unchanged, but made by one kernel that shares their work.

    On CPU only a reduction can have several results, so each is reduced with a copy times zero.
    """
    factors = jnp.arange(2, dtype=words[0].dtype).reshape(2, *(1,) * words[0].ndim)
    starts = [np.zeros((), word.dtype) for word in words]
    copies = [factors * word[None] for word in words]
    return lax.reduce(copies, starts, lambda *p: list(map(lax.bitwise_or, *p)), (0,))


@jax.custom_batching.custom_vmap
def over_vmaps(a: Array) -> Array:
    """``a``, or its maximum over all enclosing ``vmap``s.

    A loop whose end differs within a ``vmap`` copies all of its state on every turn. If spare
    turns do no harm, this gives it one end.
    """
    return a


@over_vmaps.def_vmap
def _over_one_vmap(_size: int, _batched: list[bool], a: Array) -> tuple[Array, bool]:
    return over_vmaps(jnp.max(a, axis=0, initial=jnp.zeros((), a.dtype))), False
