"""The random measure behind every Bayesian bootstrap: weights on the rows, and a prior's atoms."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import Order, row_weights

Weighted = tuple[Any, Array]
"""A pytree of rows, and weights for them."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomMeasure:
    """The posterior of a Dirichlet process; the Bayesian bootstrap if ``prior`` is None.

    A row's weight is its factor times a Gamma(count) variable of its own. In a cluster it is its
    factor and its count, times the cluster's one Exp(1) variable.

    Attributes:
        factors: ``(n,)`` sampling weights, zero for absent rows; or None for one each.
        counts: ``(n,)`` observations for each row, or None for one each.
        clusters: ``(n,)`` cluster numbers, or None.
        size: The effective number of independent observations, in the dtype of the weights.
        first: The number of the draw that has index 0.
    """

    seed: Array
    num_rows: int = dataclasses.field(metadata=STATIC)
    factors: Any = None
    counts: Any = None
    clusters: Any = None
    prior: Process | None = None
    size: Any = None
    first: Any = 0

    @property
    def masses(self) -> Any:
        """Each row's expected weight, or None for one each."""
        if self.factors is None or self.counts is None:
            return self.counts if self.factors is None else self.factors
        return self.factors * self.counts

    @property
    def concentration(self) -> Any:
        """The prior's expected mass."""
        return 0.0 if self.prior is None else self.prior.concentration

    def map_rows(self, function: Callable[[Any], Any]) -> "RandomMeasure":
        """Apply ``function`` to each array that has an entry for each row."""
        parts = {"factors": self.factors, "counts": self.counts, "clusters": self.clusters}
        return dataclasses.replace(self, **jax.tree.map(function, parts))

    def weights(self, draws: Array, rows: Array | None = None, order: Order = Order.ANY) -> Array:
        """Those of the draws with these indices, at all rows or at any tile of them.

        ``draws`` broadcasts with ``rows``. For a tile, ``map_rows`` must have cut out the same.
        """
        numbers, dtype = self.first + draws, self.size.dtype
        if self.clusters is not None:
            weights = row_weights(self.seed, numbers, self.clusters, None, dtype)
            return weights if self.masses is None else self.masses * weights
        rows = jnp.arange(self.num_rows) if rows is None else rows
        weights = row_weights(self.seed, numbers, rows, self.counts, dtype, order)
        return weights if self.factors is None else self.factors * weights

    def atoms(self, draw: Array) -> tuple[Array, Array]:
        """The prior's ``(num_atoms, k)`` atoms in the draw with this index, and their weights."""
        assert self.prior is not None
        number = self.first + draw
        return self.prior.atoms(number), self.prior.weights(number, self.size.dtype)

    def mean(self) -> Array:
        """The rows' expected weights."""
        return jnp.ones(self.num_rows, self.size.dtype) if self.masses is None else self.masses

    def mean_atoms(self) -> tuple[Array, Array]:
        """One fixed set of atoms that stands in for the base measure, and their weights."""
        assert self.prior is not None
        count = self.prior.num_atoms
        masses = jnp.full(count, self.concentration / count, self.size.dtype)
        return self.prior.atoms(jnp.int32(-1)), masses


class RandomRows(NamedTuple):
    """A random measure on the rows of any pytree, with weights that sum to one."""

    rows: Any
    measure: RandomMeasure

    @property
    def total(self) -> Array:
        """The mass of the rows and the prior together."""
        return self.measure.mean().sum() + self.measure.concentration

    def draw(self, index: Array) -> Weighted:
        """One draw: the rows, then its atoms."""
        atoms = self.measure.atoms(index) if self.measure.prior else None
        return self._joined(self.measure.weights(index), atoms)

    def mean(self) -> Weighted:
        """The expected draw."""
        return self._joined(
            self.measure.mean(), self.measure.mean_atoms() if self.measure.prior else None
        )

    def _joined(self, weights: Array, atoms: tuple[Array, Array] | None) -> Weighted:
        if atoms is None:
            return self.rows, weights / weights.sum()
        leaves, structure = jax.tree.flatten(self.rows)
        ends = np.cumsum([leaf.size // len(leaf) for leaf in leaves])

        def extend(leaf: Array, part: Array) -> Array:
            # Integers that gain fractional atoms must keep as many digits as floats do.
            dtype = jnp.promote_types(leaf.dtype, part.dtype)
            dtype = weights.dtype if jnp.issubdtype(dtype, jnp.floating) else dtype
            part = part.reshape(len(part), *leaf.shape[1:])
            return jnp.concatenate([leaf.astype(dtype), part.astype(dtype)])

        rows = map(extend, leaves, jnp.split(atoms[0], ends[:-1], axis=1))
        weights = jnp.concatenate([weights, atoms[1]])
        return jax.tree.unflatten(structure, rows), weights / weights.sum()
