"""Reductions in the forms that XLA compiles best.

On CPU, XLA splits a plain reduction into three kernels or more, for the sake of long sums of
floats, and every kernel adds to the compile time. It leaves a reduction of several operands
whole, and fuses it with whatever makes them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.jax_modes import standard_promotion

_MAX_UNROLLED = 16

MAX_IN_SEQUENCE = 512
"""Longer sums must go by a tree, or sorted terms would lose digits."""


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


def vector_sum(a: Array) -> Array:
    """The sum of a vector, in one kernel if it is short."""
    return _reduce(a, 0, lax.add, 0) if len(a) <= MAX_IN_SEQUENCE else a.sum()


def sums_in_one_kernel(
    make: Callable[[Sequence[Array]], list[Array]], inputs: Sequence[Array]
) -> Sequence[Array]:
    """Sums along the last axis of the terms from an elementwise ``make``. None is stored."""
    terms = lax.platform_dependent(inputs, cuda=lambda a: unshared(make, a), default=make)
    starts = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), starts, lambda *p: list(map(lax.add, *p)), (terms[0].ndim - 1,))


def unshared(
    make: Callable[[Sequence[Array]], list[Array]], inputs: Sequence[Array]
) -> list[Array]:
    """``make(inputs)``, in a form where the results seem to XLA to share no work.

    Its GPU compiler prices shared work once for each sum, and then prefers to store it. So each
    result gets inputs with some bits flipped twice. LLVM sees through that, and does the work once.
    """

    def copy(a: Array, mask: int) -> Array:
        bits = lax.bitcast_convert_type(a, f"int{8 * a.dtype.itemsize}")
        return lax.bitcast_convert_type(bits ^ mask ^ mask, a.dtype)

    first, *rest = make(inputs)
    return [first, *(make([copy(a, j) for a in inputs])[j] for j in range(1, len(rest) + 1))]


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


@jax.custom_batching.custom_vmap
def mean_over_vmaps(a: Array) -> Array:
    """``a``, or its mean over all enclosing ``vmap``s."""
    return a


@mean_over_vmaps.def_vmap
@standard_promotion
def _mean_over_one_vmap(size: int, _batched: list[bool], a: Array) -> tuple[Array, bool]:
    return mean_over_vmaps(jnp.sum(a, axis=0) / max(size, 1)), False


def column_sum(a: Array) -> Array:
    """Sum ``(k, n)`` to ``(1, n)``. Written out for small k, where it then fuses."""
    return _fold(lax.add, a) if len(a) <= _MAX_UNROLLED else a.sum(0)[None]


def column_max(a: Array) -> Array:
    """The maximum of ``(k, n)`` as ``(1, n)``."""
    return _fold(lax.max, a) if len(a) <= _MAX_UNROLLED else a.max(0)[None]


def _fold(combine: Callable[[Array, Array], Array], a: Array) -> Array:
    return functools.reduce(combine, lax.split(a, [1] * len(a)))
