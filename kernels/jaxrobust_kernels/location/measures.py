"""Families of problems: many directions under one measure, or many draws of a random measure."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.norms import reach, shorten
from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.measure import RandomMeasure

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


class AtomMap(NamedTuple):
    """The map that conditioned the data, for a prior's atoms to go through.

    Attributes:
        centre: ``(2, k)``: the data's centre, and what rounding it to this dtype left out.
        affine_map: What came after the centre and the scale, if anything.
    """

    centre: Array
    scale: Array
    affine_map: AffineMap | None = None

    def centred(self, atoms: Array) -> Array:
        """``(num_atoms, k)`` atoms less the centre, as ``(k, num_atoms)``."""
        high, low = self.centre[:, :, None]
        return ((atoms.T - high) - low).astype(self.centre.dtype)

    def apply(self, atoms: Array, weights: Array) -> Measure:
        """Atoms in the coordinates of the rows, and their weights."""
        x = shorten(self.centred(atoms), self.scale, reach(self.centre.dtype))
        return x if self.affine_map is None else self.affine_map.coordinates(x), weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantileJob:
    """Conditioned data and directions, for a sampler. ``resolution`` is as for ``line.solve``."""

    data: Directions
    resolution: Array
    atom_map: AtomMap | None
    p: float = dataclasses.field(metadata=STATIC)
    limits: Limits = DEFAULT_LIMITS


class Draws(NamedTuple):
    """The draws of a random measure on conditioned ``(k, n)`` data, at one direction ``u``."""

    x: Array
    u: Array
    measure: RandomMeasure
    atom_map: AtomMap | None = None

    def atoms(self, index: Array) -> Measure:
        """The prior's part of one draw."""
        assert self.atom_map is not None
        return self.atom_map.apply(*self.measure.atoms(index))

    def problem(self, index: Array) -> Problem:
        """The problem of one draw: the rows, then the atoms."""
        x, weights, masses = self.x, self.measure.weights(index), self.measure.masses
        if self.atom_map is not None:
            x, weights = _joined((x, weights), self.atoms(index))
        largest = 1 if masses is None else jax.lax.stop_gradient(masses).max()
        return Problem(x, weights / largest, self.u)

    def mean(self) -> Measure:
        """Points and their expected weights."""
        rows = self.x, self.measure.mean()
        if self.atom_map is None:
            return rows
        return _joined(rows, self.atom_map.apply(*self.measure.mean_atoms()))


def _joined(rows: Measure, atoms: Measure) -> Measure:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), rows, atoms)
