"""The random variables of one step of a chain. Each use has a slot of its own."""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxrobust_kernels.numerics.reductions import together
from jaxrobust_kernels.random.philox import philox, uniform
from jaxrobust_kernels.random.weights import Stream, differentiable_gamma, gamma


class Slot(enum.IntEnum):
    """Independent uses of one step's seed."""

    START = 0
    JUMPS = 1
    SHAPE = 2
    COORDINATES = 3
    LATENT = 4
    COEFFICIENTS = 5
    SCALE = 6
    CELLS = 7
    PROPOSALS = 8
    PRIORS = 9
    CENSORED = 10


class Noise(NamedTuple):
    """Philox under two seed words, which costs less than splitting and using JAX's keys."""

    seed: Array
    dtype: DTypeLike

    def shifted(self, number: Array) -> "Noise":
        """Other variables. Both words change, as successive steps differ in the second alone."""
        return self._replace(seed=self.seed + number)

    def uniform(self, slot: Slot, *shape: int) -> Array:
        """Uniform variables strictly inside (0, 1)."""
        index = jnp.arange(math.prod(shape)).reshape(shape)
        # Made once. XLA would otherwise copy the generator into every kernel that reads them.
        (word,) = together(philox((Stream.CHAIN_UNIFORMS, 0), (index, slot, *self.seed))[:1])
        return uniform(word, self.dtype)

    def log_gamma(self, slot: Slot, concentration: ArrayLike, *shape: int) -> Array:
        """Logs of gamma variables of mean one. They stay finite at tiny concentrations."""
        a, index = jnp.asarray(concentration, self.dtype), jnp.arange(math.prod(shape))
        boosted = gamma(
            self.seed, jnp.int32(slot), index.reshape(shape), a + 1, Stream.CHAIN_GAMMAS
        )
        return (
            jnp.log(differentiable_gamma(boosted, a + 1) / a)
            + jnp.log(self.uniform(slot, *shape)) / a
        )

    def errors(self, law: str, shape_parameter: ArrayLike, *shape: int) -> Array:
        """Errors of scale one, at a df or power that broadcasts to ``shape``."""
        u, a = self.uniform(Slot.COEFFICIENTS, *shape), jnp.broadcast_to(shape_parameter, shape)
        if law == "normal":
            return normal(u)
        if law == "t":
            logs = self.log_gamma(Slot.LATENT, jnp.minimum(a, 1e12) / 2, *shape)
            return normal(u) * jnp.exp(-logs / 2)
        logs = self.log_gamma(Slot.LATENT, 1 + 1 / a, *shape)
        return (2 * u - 1) * jnp.exp((logs + jnp.log1p(a)) / a)


def normal(u: Array) -> Array:
    """Standard normal variables from uniform ones."""
    return math.sqrt(2) * lax.erf_inv(2 * u - 1)
