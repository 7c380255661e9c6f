"""Checked data with the random measure on their rows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.measure import total_mass
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.core import rows
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import too_coarse
from jaxrobust_kernels.numerics.arrays import Array, Flag, held
from jaxrobust_kernels.random.measure import RandomMeasure


class Options(NamedTuple):
    """What every Bayesian-bootstrap sampler takes; ``sample_quantile`` describes them."""

    where: Any = None
    weights: Any = None
    counts: Any = None
    clusters: Any = None
    prior: DirichletProcess | None = None
    num_draws: int = 4000
    batch_size: int | None = None
    mesh: Mesh | None = None


class Sample(NamedTuple):
    """What a functional is taken of.

    Attributes:
        data: A pytree of arrays with one leading axis of rows. Absent rows are copies of others.
        names: The names of the columns, or None.
        where: Which rows are not absent, or None for all.
        num_rows: The rows before any padding.
        valid: False if traced input was bad.
        traced: Whether the call is under one of JAX's transformations.
    """

    data: Any
    names: tuple[str, ...] | None
    measure: RandomMeasure
    where: Array | None
    num_rows: int
    valid: Flag
    traced: bool
    options: Options

    @property
    def present(self) -> Array | None:
        """Which rows have weight, or None for all."""
        return None if (masses := self.measure.masses) is None else masses > 0

    def take(self, index: Array, real: Array | None, num_rows: int) -> "Sample":
        """Some rows by number. Those that are not ``real`` are padding, after the others."""
        data, where = jax.tree.map(lambda a: rows.take(a, index), (self.data, self.where))
        measure = self.measure.map_rows(lambda a: rows.take(a, index))
        measure = dataclasses.replace(measure, num_rows=len(index))
        taken = self._replace(data=data, measure=measure, where=where, num_rows=num_rows)
        return taken if real is None else taken.masked(real)

    def masked(self, kept: Array) -> "Sample":
        """The sample with no weight on the rows that are not ``kept``."""
        factors = kept * (1.0 if self.measure.factors is None else self.measure.factors)
        where = kept if self.where is None else kept & self.where
        return self._replace(
            measure=dataclasses.replace(self.measure, factors=factors), where=where
        )

    def too_coarse(self, dtype: Any) -> Flag:
        """Whether ``dtype``, or that of the prior's atoms, has too few digits for a column."""
        if (prior := self.measure.prior) is not None:
            dtype = min(dtype, prior.dtype, key=lambda a: np.dtype(a).itemsize)
        coarse: Flag = np.False_
        size = total_mass(self.measure)
        for leaf in held(jax.tree.leaves(self.data)):
            if np.dtype(dtype).itemsize < 8 and leaf.dtype != bool:
                table, present = leaf.reshape(len(leaf), -1), self.present
                table = table.astype(dtype) if is_traced(leaf) else np.asarray(table, np.float64)
                origin: Array | float = 0.0
                if present is not None and is_traced(present) and not is_traced(leaf):
                    table, origin = rows.without_offset(table, present, dtype)
                coarse |= too_coarse(table, dtype, size, present, origin)
        return coarse
