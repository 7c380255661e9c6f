"""Numbers held as the sum of two floats, which doubles their digits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Pair(NamedTuple):
    """``high + low``, where ``low`` is about the rounding of ``high``."""

    high: Array
    low: Array


def two_sum(a: Array, b: Array) -> Pair:
    """``a + b`` without rounding (Knuth). Neither may be a rounded product or a constant."""
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def _halves(a: Array) -> Pair:
    """The leading and trailing digits. Their products are exact, whether or not XLA fuses them."""
    info = jnp.finfo(a.dtype)
    bits = lax.bitcast_convert_type(a, f"int{info.bits}") & -(1 << (info.nmant + 2) // 2)
    leading = lax.bitcast_convert_type(bits, a.dtype)
    return Pair(leading, a - leading)


def add_products(start: Pair, a: Pair, b: Pair) -> Pair:
    """``start + sum_j a[j] * b[j]``, where ``a[j]`` and ``b[j]`` broadcast to ``start``."""

    def add(total: Pair, factors: tuple[Pair, Pair]) -> tuple[Pair, None]:
        (x, x_low), (y, y_low) = factors
        u, v = _halves(x), _halves(y)
        high, low = total.high, total.low + (u.low * v.low + x * y_low + x_low * y)
        for product in (u.high * v.high, u.high * v.low, u.low * v.high):
            high, lost = two_sum(high, product)
            low += lost
        return Pair(high, low), None

    return two_sum(*lax.scan(add, start, (a, b))[0])
