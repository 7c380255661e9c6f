"""Where a Student-t error lies within the cell of a rounded response.

An unrounded response says far more about the parameters than its cell does, so a chain that holds
it fixed crawls. Its *place*, the share of the cell's probability that lies below it, says almost
nothing. The t distribution function is costly to invert, so places are measured by a close
stand-in, which has the same tail index and the same density at zero, and is exact at df = 2:

    G(t) = 1/2 + sign(t) sqrt(1 - q) / 2,    q = (1 + c x t^2) ** (-1 / (2 x)),    x = 1 / df.

The Jacobian of the change corrects for the difference, so nothing is approximate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust_kernels import programs
from jaxrobust_kernels.regression.densities import t_constant

_NUM_NODES = 12


class Cells(NamedTuple):
    """Intervals of standard t errors, each mirrored so that its middle is not negative.

    Attributes:
        middle: Before mirroring.
        half: Half the width.
        beyond: The stand-in's probability above the mirrored cell.
        mass: Its probability of the cell.
        flat: Where rounding would spoil ``mass``. There a place is a share of the cell's width.
    """

    middle: Array
    half: Array
    x: Array
    c: Array
    beyond: Array
    mass: Array
    flat: Array

    @classmethod
    def around(cls, middle: Array, half: Array, x: Array) -> "Cells":
        """The cells within ``half`` of ``middle``, at df ``1 / x``."""
        c = 8 * jnp.exp(2 * t_constant(x))
        near, far = (_above(jnp.abs(middle) + side * half, x, c) for side in (-1, 1))
        return cls(middle, half, x, c, far, near - far, ~(near - far > 0.01 * near + 1e-25))

    def _mirror(self, places: Array) -> Array:
        """Shares from below as shares from the cell's outer end, and the other way round."""
        return jnp.where(self.middle < 0, places, 1 - places)

    def places(self, offsets: Array) -> Array:
        """The places of the errors ``middle + offsets``."""
        t = jnp.where(self.middle < 0, -1, 1) * (self.middle + offsets)
        shares = self._mirror((_above(t, self.x, self.c) - self.beyond) / self.mass)
        return jnp.clip(
            jnp.where(self.flat, 0.5 + jnp.nan_to_num(offsets / self.half) / 2, shares), 0, 1
        )

    def offsets(self, places: Array) -> tuple[Array, Array]:
        """The inverse of ``places``, and the log of its derivative over the cell's width."""
        info = jnp.finfo(places.dtype)
        p = jnp.clip(self.beyond + self._mirror(places) * self.mass, 1e-30, 1 - info.eps)
        root = jnp.maximum(jnp.abs(1 - 2 * p), info.eps)
        log_q = jnp.where(root < 0.5, jnp.log1p(-(root**2)), jnp.log(4 * p * (1 - p)))
        size = jnp.sqrt(jnp.expm1(-2 * self.x * log_q) / (self.c * self.x))
        t = jnp.where((p < 0.5) == (self.middle < 0), -size, size)
        log_stretch = jnp.log(2 * self.mass * root / (self.c * size * self.half))
        offsets = jnp.where(self.flat, (2 * places - 1) * self.half, t - self.middle)
        return (
            jnp.clip(offsets, -self.half, self.half),
            jnp.where(self.flat, 0, log_stretch - (1 + 2 * self.x) * log_q),
        )


def _above(t: Array, x: Array, c: Array) -> Array:
    """``1 - G(t)``, with all its digits in the upper tail."""
    log_q = -jnp.log1p(c * x * t**2) / (2 * x)
    tail = jnp.exp(log_q) / (2 + 2 * jnp.sqrt(-jnp.expm1(log_q)))
    return jnp.where(t > 0, tail, 1 - tail)


@programs.jit()
def mean_precision(middle: Array, half: Array, x: Array) -> Array:
    """The mean of an error's latent precision, given only its cell, by quadrature over places."""
    cells = Cells.around(middle, half, x)

    def add(sums: tuple[Array, Array], rule: Array) -> tuple[tuple[Array, Array], None]:
        offsets, log_stretch = cells.offsets((1 + rule[0]) / 2)
        logs = jnp.log1p(x * (cells.middle + offsets) ** 2)
        term = jnp.log(rule[1]) + log_stretch - (1 + 1 / x) / 2 * logs
        # A running mean, whose weights may all be too small to leave their logarithms.
        total = jnp.logaddexp(sums[0], term)
        return (total, sums[1] + jnp.exp(term - total) * ((1 + x) * jnp.exp(-logs) - sums[1])), None

    rules = jnp.asarray(np.transpose(np.polynomial.legendre.leggauss(_NUM_NODES)), middle.dtype)
    return jax.lax.scan(add, (jnp.full_like(middle, -jnp.inf), 0 * middle), rules)[0][1]
