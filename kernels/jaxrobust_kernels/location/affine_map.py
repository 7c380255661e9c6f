"""An affine change of coordinates that takes rows of any size and columns of any unit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import dual_norm, reach, shorten


class AffineMap(NamedTuple):
    """The point with coordinates ``z`` is ``origin + units * (axes @ z)``.

    Attributes:
        units: A power of two for each column, about its spread.
        inverse: The inverse of ``axes``.
    """

    origin: Array
    units: Array
    axes: Array
    inverse: Array

    def coordinates(self, x: Array) -> Array:
        """``z`` for ``(k, n)`` points."""
        z = matmul(self.inverse, in_units(x - self.origin[:, None], self.units))
        return shorten(z, 1.0, reach(z.dtype))

    def directions(self, u: Array, p: float) -> Array:
        """``(m, k)`` directions, mapped like differences of rows and given their old q-norms."""
        largest = lax.stop_gradient(jnp.max(jnp.abs(u), axis=1, keepdims=True))
        unit = jnp.where(largest == 0, 1, u / jnp.where(largest == 0, 1, largest))

        def turn(a: Array) -> Array:
            return matmul(a * (jnp.min(self.units) / self.units)[None], self.inverse.T)

        return turn(u) * (dual_norm(unit, p) / dual_norm(turn(unit), p))[:, None]


def in_units(d: Array, units: Array) -> Array:
    """``d / units`` for ``(k, n)`` differences, shortening any that could overflow later."""
    limits = (reach(d.dtype) / 2**10) * units[:, None]
    factor = jnp.minimum(jnp.min(limits / jnp.abs(lax.stop_gradient(d)), axis=0), 1)
    return d * factor[None] / units[:, None]
