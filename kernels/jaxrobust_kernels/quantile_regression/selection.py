"""Pick the rows with the least keys, without a sort."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.order import lower_quantile

_MANTISSA_BITS = 3  # Of a threshold, which is thus at most an eighth too low.
_WORD = 32


class Selection(NamedTuple):
    """Some of n rows, in a fixed number of slots.

    Attributes:
        chosen: ``(n,)``: whether a row is among them.
        indices: The row in each slot.
        filled: Whether a slot is in use. The others hold row 0.
    """

    chosen: Array
    indices: Array
    filled: Array


def threshold(keys: Array, size: Array | int) -> Array:
    """A round number with at most ``size`` of the keys below it. There must be more keys."""
    num_bits, excess = 1 + jnp.finfo(keys.dtype).nexp + _MANTISSA_BITS, len(keys) - 2 * (size + 1)
    return lower_quantile(keys, jnp.ones((), keys.dtype), excess, num_bits=num_bits)


def least(keys: Array, size: int) -> Selection:
    """The rows below ``threshold``, in their order.

    The mask is packed into words, which makes this several times faster than ``jnp.nonzero``.
    """
    chosen = keys < threshold(keys, size)
    bits = jnp.pad(chosen, (0, -len(keys) % _WORD)).reshape(-1, _WORD).astype(jnp.uint32)
    words = jnp.sum(bits << jnp.arange(_WORD, dtype=jnp.uint32)[None], axis=1, dtype=jnp.uint32)
    counts = lax.population_count(words).astype(jnp.int32)
    ends, slots = jnp.cumsum(counts), jnp.arange(size, dtype=jnp.int32)
    places = jnp.minimum(jnp.searchsorted(ends, slots, side="right"), len(ends) - 1)
    indices = _WORD * places + _set_bit(words[places], slots - (ends - counts)[places])
    filled = slots < ends[-1]
    return Selection(chosen, jnp.where(filled, indices, 0).astype(jnp.int32), filled)


def _set_bit(words: Array, ranks: Array) -> Array:
    """The position of the set bit that has so many others below it, by bisection."""
    position = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = lax.population_count(words & ((1 << (position + width)) - 1)).astype(jnp.int32)
        position = jnp.where(below <= ranks, position + width, position)
    return position.astype(jnp.int32)
