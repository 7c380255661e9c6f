"""Rows whose responses are only known to lie beyond a limit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import tails

_NORMAL = 1e-20  # The inverse of a df at which a t law is normal, in any dtype.
_MOST_SCALES = 1e15  # The square of more would overflow.


class CensoredRows(NamedTuple):
    """In the terms of a ``Target``. A row that is not real is zero throughout.

    Attributes:
        y: ``(m,)`` limits.
        sides: ``(m,)``: -1 where the response is below its limit, and 1 where it is above.
    """

    w: Array
    y: Array
    z: Array
    sides: Array

    def _margins(self, coef: Array, scale_coef: Array, log_scale: Array) -> tuple[Array, Array]:
        """By how many of its scales the fit passes each limit, and the log of their factors."""
        logs = matmul(scale_coef, self.z) if len(self.z) else jnp.zeros_like(log_scale)
        return self.sides * (matmul(coef, self.w) - self.y) * jnp.exp(-log_scale - logs), logs

    def misfit(self, coef: Array, scale_coef: Array, log_scale: Array, x: Array, law: str) -> Array:
        """Minus their log probability, at df ``1 / x``.

        The log scale factors of all rows sum to zero, so a target leaves them out. These rows have
        none in their likelihood, and therefore give theirs back.
        """
        margins, logs = self._margins(coef, scale_coef, log_scale)
        return -jnp.sum(jnp.where(self.sides == 0, 0, log_beyond(margins, x[None], law) + logs))

    def responses(
        self, coef: Array, scale_coef: Array, log_scale: Array, x: Array, u: Array
    ) -> Array:
        """An exact draw of the hidden responses, from the uniform variables ``u``."""
        margins, logs = self._margins(coef, scale_coef, log_scale)
        x = jnp.maximum(x, _NORMAL)[None]
        errors = tails.t_above(jnp.log(u) + log_beyond(margins, x, "t"), 1 / x)
        errors = jnp.minimum(jnp.maximum(errors, -margins), _MOST_SCALES)
        return matmul(coef, self.w) + self.sides * errors * jnp.exp(log_scale + logs)


@programs.jit("law")
def log_beyond(margins: Array, x: Array, law: str) -> Array:
    """The log probability of passing a limit, which the fit passes by ``margins`` scales."""
    margins = jnp.clip(margins, -_MOST_SCALES, _MOST_SCALES)
    if law == "normal":
        return log_ndtr(margins)
    return tails.log_below(margins, jnp.ones_like(x), 1 / x, law="t")


@programs.jit()
def precision_beyond(margins: Array, x: Array) -> Array:
    """The mean of a Student-t error's latent precision, given only that it passed its limit.

    Weighting the precision's gamma law by its value adds two to df.
    """
    weighted = log_beyond(margins * jnp.sqrt(1 + 2 * x), x / (1 + 2 * x), "t")
    return jnp.exp(weighted - log_beyond(margins, x, "t"))
