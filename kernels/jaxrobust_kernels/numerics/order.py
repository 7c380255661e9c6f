"""Weighted order statistics by bisection on the bits of a float, which needs no sort."""

import jax.numpy as jnp
from jax import Array, lax


def _integers(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(f"int{jnp.finfo(dtype).bits}")


def _monotone(bits: Array) -> Array:
    """Map sign-and-magnitude bits to integers in the floats' order; its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def excess_above(values: Array, weights: Array, threshold: Array) -> Array:
    """The weight above ``threshold`` less the weight at or below it, along the last axis."""
    return jnp.sum(jnp.where(values > threshold[..., None], weights, -weights), axis=-1)


def lower_quantile(
    values: Array, weights: Array, excess: Array | float = 0.0, *, num_bits: int | None = None
) -> Array:
    """The least of ``values`` whose ``excess_above`` is at most ``excess``.

    The default is the lower weighted median along the last axis. With ``num_bits`` only that
    many leading bits are found, and the rest are zero.
    """
    integers = _integers(values.dtype)
    width = jnp.iinfo(integers).bits
    keys = _monotone(lax.bitcast_convert_type(values, integers))
    weights = jnp.broadcast_to(weights, values.shape)

    def refine(position: Array, found: Array) -> Array:
        # The first bit wraps around, from the least integer to zero.
        trial = found + (jnp.ones((), integers) << (width - 1 - position).astype(integers))
        return jnp.where(excess_above(keys, weights, trial - 1) > excess, trial, found)

    least = jnp.full(values.shape[:-1], jnp.iinfo(integers).min, integers)
    found = lax.fori_loop(0, num_bits or width, refine, least)
    return lax.bitcast_convert_type(_monotone(found), values.dtype)


def typical_size(sizes: Array, weights: Array) -> Array:
    """The weighted median of ``sizes``, rounded down to a power of two.

    Where that is zero, it is the median of the other sizes, if there are any.
    """
    weights = jnp.broadcast_to(weights, sizes.shape)
    mostly_zero = excess_above(sizes, weights, jnp.zeros_like(sizes[..., 0])) <= 0
    weights = jnp.where(mostly_zero[..., None] & (sizes == 0), 0, weights)
    median = lower_quantile(sizes, weights, num_bits=1 + jnp.finfo(sizes.dtype).nexp)
    return jnp.where(median > 0, median, 0)
