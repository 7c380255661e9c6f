"""Rows that are alike in every column, which a linear program may take as one with their weights.

Discrete data have thousands of such rows on a fit, more than a band can hold.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.numerics.arrays import power_of_two
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.pairs import Pair
from jaxrobust_kernels.numerics.reductions import count, every, over_vmaps, some

_SPARE_BITS = 3  # The hash table has over 2**3 slots for each row.
_MAX_BITS = 26
_COARSEST_GRID = 0.25  # In mean weights. Beyond it, the sums of ``merge`` would lose digits.


def representatives(table: Pair) -> Array:
    """For each row of a ``(columns, n)`` table, the first one like it.

    A row stands for itself if its hash collides, and all do if most are distinct or too many.
    """
    width, n = table.high.shape
    if n * jnp.finfo(table.high.dtype).eps > _COARSEST_GRID:
        return jnp.arange(n, dtype=jnp.int32)
    bits = lax.bitcast_convert_type(table.high.astype(jnp.float32), jnp.uint32)
    multipliers = np.random.default_rng(0).integers(2**32, size=(width, 1), dtype=np.uint32) | 1
    hashes = jnp.sum((bits ^ bits >> 16) * multipliers, axis=0, dtype=jnp.uint32)
    num_bits = min(n.bit_length() + _SPARE_BITS, _MAX_BITS)
    slots, numbers = hashes >> (32 - num_bits), jnp.arange(n, dtype=jnp.int32)
    first = jnp.full(2**num_bits, n, jnp.int32).at[slots].min(numbers)[slots]
    alike = every((table.high[:, first] == table.high) & (table.low[:, first] == table.low), 0)
    return jnp.where(alike & (count(alike & (first < numbers)) > n // 2), first, numbers)


def merge(weights: Array, representatives: Array) -> Array:
    """Move each row's ``(n, draws)`` weights to its representative."""

    def merged(_: Array, weights: Array) -> Array:
        # A long running sum would lose digits. Sums of multiples of the grid are exact.
        totals = matmul(jnp.ones(len(weights), weights.dtype), weights)
        exponents = jnp.frexp(totals)[1] - jnp.finfo(weights.dtype).nmant
        grid = power_of_two(jnp, exponents, weights.dtype)[None]
        coarse = jnp.round(weights / grid) * grid
        parts = jnp.stack([coarse, weights - coarse], axis=1)
        sums = jnp.zeros_like(parts).at[representatives].add(parts)
        return sums[:, 0] + sums[:, 1]

    needed = some(representatives != jnp.arange(len(representatives)))
    # Unlike a branch, a loop that does not turn copies nothing.
    return lax.fori_loop(0, over_vmaps(needed).astype(jnp.int32), merged, weights)
