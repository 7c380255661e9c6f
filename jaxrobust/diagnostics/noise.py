"""Random numbers for replicates. Those of replicate ``i`` depend on the key and ``i`` alone."""

import jax
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression import Noise, Slot

_FEWEST_ROWS = 256


def padded(num_rows: int) -> int:
    """One of a few sizes, so that a new number of rows seldom compiles."""
    return max(_FEWEST_ROWS, 1 << (num_rows - 1).bit_length())


def draw(key: jax.Array, numbers: Array, law: str, shapes: Array, num_rows: int) -> Array:
    """``(replicates, rows)`` errors of scale one, at each one's df or power; or "uniform" ones."""
    size = num_rows if is_traced(key, numbers, shapes) else padded(num_rows)
    values = _draw(key, numbers, shapes, law, size)
    return (values if is_traced(values) else np.asarray(values))[:, :num_rows]


@programs.jit("law", "size")
def _draw(key: jax.Array, numbers: jax.Array, shapes: jax.Array, law: str, size: int) -> jax.Array:
    def replicate(i: jax.Array, shape: jax.Array) -> jax.Array:
        noise = Noise(seed_from(jax.random.fold_in(key, i)), shape.dtype)
        if law == "uniform":
            return noise.uniform(Slot.CELLS, size)
        return noise.errors(law, shape, size)

    return jax.vmap(replicate)(numbers, shapes)
