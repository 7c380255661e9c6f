"""The part of a Dirichlet process's posterior that comes from its prior."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.philox import key_from, philox
from jaxrobust_kernels.random.weights import Stream, stick_weights

_NEGLIGIBLE_MASS = 1e-7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Process:
    """A truncated Dirichlet process.

    Attributes:
        base: A pytree with NumPyro's ``sample(key, shape)``.
        max_concentration: What the truncation is made for.
        x64: The setting to sample it under. A key gives other atoms in float64 than in float32.
    """

    base: Any
    seed: Array
    concentration: Any
    max_concentration: float = dataclasses.field(metadata=STATIC)
    x64: bool = dataclasses.field(metadata=STATIC)

    @property
    def num_atoms(self) -> int:
        """Enough sticks that the last one's expected mass is negligible, even beside one row."""
        most = self.max_concentration
        needed = math.log(most / (most + 1) / _NEGLIGIBLE_MASS) / math.log1p(1 / most)
        return 1 + max(1, math.ceil(needed))

    @property
    def valid(self) -> Any:
        """Whether the concentration is within its bounds."""
        return (self.concentration > 0) & (self.concentration <= self.max_concentration)

    def atoms(self, draw: Array) -> Array:
        """One draw's atoms as the base measure gives them, ``(num_atoms, k)``."""
        with jax.enable_x64(self.x64):
            words = jnp.stack(philox((Stream.ATOMS, 0), (0, draw, *self.seed))[:2])
            return self.base.sample(key_from(words), (self.num_atoms,)).reshape(self.num_atoms, -1)

    def weights(self, draw: Array, dtype: DTypeLike) -> Array:
        """Their weights, on the scale of the rows' weights."""
        mass = jnp.where(self.valid, self.concentration, self.max_concentration)
        return stick_weights(self.seed, draw, mass, self.num_atoms, dtype)

    @property
    def dtype(self) -> Any:
        """The float that the atoms are rounded to."""
        dtype = jax.eval_shape(Process.atoms, self, 0).dtype
        return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
