"""The upper tail of the F law and its inverse, at degrees of freedom that may be traced."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc
from jax.typing import ArrayLike

_MAX_LOG_VALUE = 48.0
_HALVINGS = 28


@jax.jit
def tail(value: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> Array:
    """The chance that F with ``top`` and ``bottom`` degrees of freedom exceeds ``value``."""
    # More degrees of freedom would move a quantile by under 0.2%, and cost float32 its digits.
    bottom = jnp.minimum(bottom, 2000 + 100 * top)
    return betainc(bottom / 2, top / 2, bottom / (bottom + top * value))


@jax.jit
def critical_value(chance: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> Array:
    """The value whose ``tail`` is ``chance``, by bisection on its logarithm."""

    def halve(number: Array, middle: Array) -> Array:
        step = jnp.ldexp(jnp.full_like(middle, _MAX_LOG_VALUE / 2), -number)
        return middle + jnp.where(tail(jnp.exp(middle), top, bottom) > chance, step, -step)

    start = jnp.zeros_like(jnp.asarray(top * bottom, float))
    return jnp.exp(lax.fori_loop(0, _HALVINGS, halve, start))
