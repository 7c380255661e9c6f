"""The upper tail of the F law and its inverse, at degrees of freedom that may be traced."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

_MAX_LOG_VALUE = 48.0
_HALVINGS = 28
_NUM_PAIRS, _UNROLLED = 64, 8  # Of terms in the continued fraction.


@jax.jit
def tail(value: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> Array:
    """The chance that F with ``top`` and ``bottom`` degrees of freedom exceeds ``value``."""
    # More degrees of freedom would move a quantile by under 0.2%, and cost float32 its digits.
    bottom = jnp.minimum(bottom, 2000 + 100 * top)
    a, b, odds = jnp.broadcast_arrays(bottom / 2, top / 2, top * value / bottom)
    far = odds > (b + 1) / (a + 1)
    nearer = _beta_cdf(jnp.where(far, a, b), jnp.where(far, b, a), jnp.where(far, odds, 1 / odds))
    return jnp.where(far, nearer, 1 - nearer)


def _beta_cdf(a: Array, b: Array, odds: Array) -> Array:
    """At ``x = 1 / (1 + odds)`` below the bulk, by a continued fraction of fixed length.

    JAX's ``betainc`` would make a GPU's host wait for every term, and is NaN if x rounds above 1.
    """
    x = 1 / (1 + odds)

    def prepend(number: Array, rest: Array) -> Array:
        m = _NUM_PAIRS - number
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + even * rest / (rest + odd)

    rest = lax.fori_loop(0, _NUM_PAIRS, prepend, jnp.ones_like(x), unroll=_UNROLLED)
    log_beta = gammaln(a) + (gammaln(b) - gammaln(a + b))
    front = jnp.exp(-a * jnp.log1p(odds) - b * jnp.log1p(1 / odds) - log_beta) / a
    return front / (1 - (a + b) * x / (a + 1) / rest)


@jax.jit
def critical_value(chance: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> Array:
    """The value whose ``tail`` is ``chance``, by bisection on its logarithm."""

    def halve(number: Array, middle: Array) -> Array:
        step = jnp.ldexp(jnp.full_like(middle, _MAX_LOG_VALUE / 2), -number)
        return middle + jnp.where(tail(jnp.exp(middle), top, bottom) > chance, step, -step)

    start = jnp.zeros_like(jnp.asarray(top * bottom, float))
    return jnp.exp(lax.fori_loop(0, _HALVINGS, halve, start))
