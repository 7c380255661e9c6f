"""Random distributions over the rows of any pytree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import row_weights

Measure = tuple[Any, Array]
"""A pytree of rows, and weights for them that sum to one."""


class Source(NamedTuple):
    """The posterior of a Dirichlet process; the Bayesian bootstrap if ``prior`` is None.

    Attributes:
        rows: A pytree of arrays with one leading axis of rows.
        masses: ``(n,)``: each row's expected weight, in the dtype of the weights.
        counts: The shapes of the rows' gamma weights, or None for one each.
        clusters: The number of each row's cluster, or None. A cluster has one random weight.
    """

    rows: Any
    masses: Array
    counts: Array | None
    clusters: Array | None
    prior: Process | None
    seed: Array

    @property
    def total(self) -> Array:
        """The mass of the rows and the prior together."""
        return self.masses.sum() + (0 if self.prior is None else self.prior.concentration)

    def draw(self, number: Array) -> Measure:
        """One draw: the rows, then its atoms."""
        dtype = self.masses.dtype
        if self.clusters is None:
            index = jnp.arange(len(self.masses))
            weights = row_weights(self.seed, number, index, self.counts, dtype)
        else:
            weights = self.masses * row_weights(self.seed, number, self.clusters, None, dtype)
        sticks = None if self.prior is None else self.prior.weights(self.seed, number, dtype)
        return self._with_atoms(number, weights, sticks)

    def mean(self) -> Measure:
        """The expected draw. One fixed set of atoms stands in for the base measure."""
        masses = None
        if (prior := self.prior) is not None:
            mass = prior.concentration / prior.num_atoms
            masses = jnp.full(prior.num_atoms, mass, self.masses.dtype)
        return self._with_atoms(jnp.int32(-1), self.masses, masses)

    def _with_atoms(self, number: Array, weights: Array, masses: Array | None) -> Measure:
        if self.prior is None or masses is None:
            return self.rows, weights / weights.sum()
        leaves, structure = jax.tree.flatten(self.rows)
        ends = np.cumsum([leaf.size // len(leaf) for leaf in leaves])
        parts = jnp.split(self.prior.atoms(self.seed, number), ends[:-1], axis=1)

        def extend(leaf: Array, part: Array) -> Array:
            # Integers that gain fractional atoms must keep as many digits as floats do.
            dtype = jnp.promote_types(leaf.dtype, part.dtype)
            dtype = weights.dtype if jnp.issubdtype(dtype, jnp.floating) else dtype
            part = part.reshape(len(part), *leaf.shape[1:])
            return jnp.concatenate([leaf.astype(dtype), part.astype(dtype)])

        weights = jnp.concatenate([weights, masses])
        return jax.tree.unflatten(structure, map(extend, leaves, parts)), weights / weights.sum()
