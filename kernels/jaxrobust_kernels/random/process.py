"""The part of a Dirichlet process's posterior that comes from its prior."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrobust_kernels.random.philox import key_from, philox
from jaxrobust_kernels.random.weights import Stream, stick_weights


def sample_atoms(base: Any, num_atoms: int, seed: Array, draw: Array) -> Array:
    """One draw's atoms as the base measure gives them, ``(num_atoms, k)``."""
    words = jnp.stack(philox((Stream.ATOMS, 0), (0, draw, *seed))[:2])
    return base.sample(key_from(words), (num_atoms,)).reshape(num_atoms, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Process:
    """A truncated Dirichlet process.

    Attributes:
        base: A pytree with NumPyro's ``sample(key, shape)``.
        x64: The setting to sample it under. A key gives other atoms in float64 than in float32.
    """

    base: Any
    concentration: float = dataclasses.field(metadata={"static": True})
    num_atoms: int = dataclasses.field(metadata={"static": True})
    x64: bool = dataclasses.field(metadata={"static": True})

    def atoms(self, seed: Array, draw: Array) -> Array:
        """One draw's atoms, ``(num_atoms, k)``."""
        with jax.enable_x64(self.x64):
            return sample_atoms(self.base, self.num_atoms, seed, draw)

    def weights(self, seed: Array, draw: Array, dtype: DTypeLike) -> Array:
        """Their weights, on the scale of the rows' weights."""
        return stick_weights(seed, draw, self.concentration, self.num_atoms, dtype)
