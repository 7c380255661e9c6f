"""Independent priors on some coefficients. They work in NumPy and in JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, absolute, namespace
from jaxrobust_kernels.numerics.linalg import matmul

_MOST_ARGUMENT = 1e15
# Outside the support, the log density falls so steeply that a chain which starts there walks in.
_OUTSIDE = -1e20


class Laws(NamedTuple):
    """The priors of ``m`` variables. Each is a law of ``at + unit * variable``, cut to a range.

    Attributes:
        stacks: NumPyro distributions, with the parameters of all those of one kind stacked.
        members: For each stack, an array as long as it. The variables are in that order.
    """

    stacks: tuple[Any, ...]
    members: tuple[Array, ...]
    at: Array
    unit: Array
    low: Array
    high: Array

    def of(self, origin: Array, unit: Array) -> "Laws":
        """The same priors, for the variables ``(old - origin) / unit``."""
        ends = (self.low - origin) / unit, (self.high - origin) / unit
        return Laws(
            self.stacks, self.members, self.at + self.unit * origin, self.unit * unit, *ends
        )

    def log_densities(self, values: Array) -> Array:
        """Up to constants, at ``(m, count)`` values within the ranges."""
        xp = namespace(self, values)
        arguments = self.at[:, None] + self.unit[:, None] * values
        arguments = xp.clip(arguments, -_MOST_ARGUMENT, _MOST_ARGUMENT)
        logs = xp.asarray(_log_probs(self.stacks, self.members, arguments), values.dtype)
        # Rounding may reach an end of the support at which the density is infinite.
        return xp.where(xp.isfinite(logs), logs, -np.inf)


@programs.jit()
def _log_probs(stacks: tuple[Any, ...], members: tuple[Any, ...], arguments: Any) -> jax.Array:
    def one(law: Any, values: jax.Array) -> jax.Array:
        return jax.vmap(lambda a: law.log_prob(a.reshape(law.shape())).reshape(()))(values)

    parts = jnp.split(arguments, np.cumsum([len(a) for a in members[:-1]], dtype=int))
    return jnp.concatenate([jax.vmap(one)(*each) for each in zip(stacks, parts, strict=True)])


class Histograms(NamedTuple):
    """Laws that are uniform between their sorted ``edges``, at which ``cdf`` is known."""

    edges: Array
    cdf: Array

    def cell(self, index: Array) -> tuple[Array, Array, Array, Array]:
        """Of one cell of each: its lower edge and width, the probability below it and in it."""
        xp = namespace(self, index)
        pair = xp.clip(index, 0, self.edges.shape[-1] - 2)[..., None] + xp.broadcast_to(
            np.arange(2), (*index.shape, 2)
        )
        edges, cdf = (xp.take_along_axis(a, pair, -1) for a in self)
        return edges[..., 0], xp.diff(edges)[..., 0], cdf[..., 0], xp.diff(cdf)[..., 0]

    def quantile(self, share: Array | float) -> Array:
        """Of each law."""
        edge, width, below, mass = self.cell((self.cdf <= share).sum(axis=-1) - 1)
        return edge + width * (share - below) / mass

    def log_density(self, value: Array) -> Array:
        """Of one law. Beyond the edges it is that of the last cell."""
        _, width, _, mass = self.cell((self.edges <= value).sum() - 1)
        return jnp.log(mass) - jnp.log(width)


class Swaps(NamedTuple):
    """The affine map of the coefficients from one mode to another, stacked on its inverse.

    Attributes:
        log_scale: What each adds to the log of the scale.
    """

    matrix: Array
    shift: Array
    log_scale: Array
    log_jacobian: Array


class CoefPrior(NamedTuple):
    """A ``Target``'s priors, on variables whose posteriors are roughly standard.

    Attributes:
        reading: ``(m, k)``: gives those variables from the target's coefficients.
        posteriors: An approximation to the posterior of each.
        priors: The same of its prior.
        centre: Where the likelihood alone would put each.
        reach: How far from there it doubles the variance of the errors.
        alone: ``(m, k)``: changes of the coefficients that add one to one variable only.
        sparse: ``(m, k)``: changes that add one to a variable, and move the fit of few rows.
        swaps: Between the modes, or the identity.
        irregular: Whether any posterior is far from normal, or may have another mode.
    """

    laws: Laws
    reading: Array
    posteriors: Histograms
    priors: Histograms
    centre: Array
    reach: Array
    alone: Array
    sparse: Array
    swaps: Swaps
    irregular: Array

    def log_density(self, coef: jax.Array) -> jax.Array:
        """Up to a constant."""
        values = matmul(self.reading, coef)
        inside = jnp.clip(values, self.laws.low, self.laws.high)
        outside = absolute(values - inside).sum()
        total = self.laws.log_densities(inside[:, None]).sum()
        return jnp.where(outside > 0, _OUTSIDE * (1 + jnp.minimum(outside, 1e15)), total)
