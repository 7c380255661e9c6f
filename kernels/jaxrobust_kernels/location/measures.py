"""Families of problems: many directions under one measure, or many draws of a random measure."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.norms import reach, shorten
from jaxrobust_kernels.random.process import sample_atoms
from jaxrobust_kernels.random.weights import Order, row_weights, stick_weights

_NEGLIGIBLE_MASS = 1e-7

Measure = tuple[Array, Array]
"""Points, ``(k, n)``, and their weights."""


class Directions(NamedTuple):
    """One weighted data set and ``(m, k)`` directions."""

    x: Array
    weights: Array
    u: Array

    def problem(self, index: Array) -> Problem:
        """The problem of direction ``index``."""
        return Problem(self.x, self.weights, self.u[index])


def num_atoms(concentration: float, num_observations: int) -> int:
    """Enough sticks that the expected posterior mass left for the last one is negligible."""
    share = concentration / (concentration + num_observations)
    needed = math.log(share / _NEGLIGIBLE_MASS) / math.log1p(1 / concentration)
    return 1 + max(1, math.ceil(needed))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
    """A truncated Dirichlet process, with the map that conditioned the data.

    Attributes:
        base: A pytree with NumPyro's ``sample(key, shape)``.
        centre: ``(2, k)``: the data's centre, and what rounding it to this dtype left out.
        scale: The data's scale.
        affine_map: The affine map that came after those, if any.
    """

    base: Any
    centre: Array
    scale: Array
    concentration: float = dataclasses.field(metadata={"static": True})
    num_atoms: int = dataclasses.field(metadata={"static": True})
    affine_map: AffineMap | None = None

    def sample(self, seed: Array, draw: Array) -> Array:
        """One draw's atoms as the base measure gives them, ``(k, num_atoms)``."""
        return sample_atoms(self.base, self.num_atoms, seed, draw).T

    def measure(self, seed: Array, draw: Array) -> Measure:
        """One draw's conditioned atoms, and their weights on the scale of the rows' weights."""
        dtype = self.centre.dtype
        atoms = self.sample(seed, draw) - self.centre[0, :, None]
        atoms = (atoms - self.centre[1, :, None]).astype(dtype)
        weights = stick_weights(seed, draw, self.concentration, self.num_atoms, dtype)
        atoms = shorten(atoms, self.scale, reach(dtype))
        return atoms if self.affine_map is None else self.affine_map.coordinates(atoms), weights


class Draws(NamedTuple):
    """The posterior of a Dirichlet process; the Bayesian bootstrap if ``prior`` is None.

    Attributes:
        x: Conditioned data, ``(k, n)``.
        counts: Row frequencies, a mask of the rows seen once, or None for one each.
        u: One direction, ``(k,)``.
        first: The number of the draw that has index 0.
    """

    x: Array
    counts: Array | None
    u: Array
    prior: Prior | None
    seed: Array
    first: Array

    def weigh(
        self, draw: Array, rows: Array, counts: Array | None, order: Order = Order.ANY
    ) -> Array:
        """``row_weights``, which a mask spares the gamma sampler."""
        if counts is not None and counts.dtype == bool:
            return counts * self.weigh(draw, rows, None, order)
        return row_weights(self.seed, draw, rows, counts, self.x.dtype, order)

    def problem(self, index: Array) -> Problem:
        """The problem of one draw: the rows, then the atoms."""
        x, draw = self.x, self.first + index
        weights = self.weigh(draw, jnp.arange(x.shape[1]), self.counts)
        if self.prior is not None:
            atoms, sticks = self.prior.measure(self.seed, draw)
            x, weights = jnp.concatenate([x, atoms], axis=1), jnp.concatenate([weights, sticks])
        return Problem(x, weights if self.counts is None else weights / self.counts.max(), self.u)

    def mean_measure(self) -> Measure:
        """Points and expected weights; one fixed set of atoms stands in for the base measure."""
        counts = (
            jnp.ones_like(self.x[0]) if self.counts is None else self.counts.astype(self.x.dtype)
        )
        if self.prior is None:
            return self.x, counts
        atoms, _ = self.prior.measure(self.seed, jnp.int32(-1))
        masses = jnp.full_like(atoms[0], self.prior.concentration / self.prior.num_atoms)
        return jnp.concatenate([self.x, atoms], axis=1), jnp.concatenate([counts, masses])
