"""How rows were sampled: their weights, counts and clusters, and a wild bootstrap that keeps those.

A statistic of a check is near a sum of one term for each row, with mean zero if the fit is right.
Giving each independent part of the sum a random sign repeats its law (Liu 1988; Cameron, Gelbach
and Miller 2008), whatever a row's weight says of its response and however a cluster's rows agree.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.bootstrap.measure import checked_measure, is_valid
from jaxrobust.core import checks
from jaxrobust.core.options import from_columns
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import noise
from jaxrobust.diagnostics.replicates import Block
from jaxrobust.diagnostics.rows import FittedRows, has_law
from jaxrobust.formulas.rows import taken
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace, special


class Sampling(NamedTuple):
    """Each is ``(rows,)``.

    Attributes:
        masses: Weights times counts, with mean one. NaN if traced options are bad.
        units: The number of the row's cluster, or else its own.
        counts: The independent observations that it stands for.
    """

    masses: Array
    units: Array
    counts: Array

    def signs(self, key: jax.Array, block: Block) -> Array:
        """``(replicates, rows)``: a random sign, or the mean of one for each observation."""
        ones = namespace(self, block).ones(len(block.numbers), block.draws["coef"].dtype)
        u = noise.draw(key, block.numbers, "uniform", ones, len(self.units))[:, self.units]
        xp, counts = namespace(u, self), self.counts[None]
        return xp.where(counts == 1, xp.sign(u - 0.5), special(xp).ndtri(u) / xp.sqrt(counts))


def options_of_fit(posterior: Posterior) -> dict[str, Flag]:
    """Whether a fit is known to have had each option. Clusters hide the others, as weights do."""
    if has_law(posterior):
        return {}
    model = posterior.model
    if model.num_effective is not None:
        return {"clusters": np.True_}
    if model.num_decisive is not None:
        return {"weights": np.True_}
    return {"counts": model.num_observations > posterior.num_rows}


def option_of_fit(posterior: Posterior) -> str | None:
    """The name of that option, for a concrete fit."""
    return next((name for name, had in options_of_fit(posterior).items() if had), None)


def read(posterior: Posterior, rows: FittedRows, x: Any, **options: Any) -> Sampling | None:
    """From weights, counts and clusters as a sampler takes them; None if none is given."""
    options = {name: a for name, a in options.items() if a is not None}
    if not options:
        return None
    if has_law(posterior):
        raise TypeError(f"A fit by likelihood has no {next(iter(options))}; leave them out.")
    _, options = from_columns(x, **options)
    checks.require_aligned(x, **options)
    if posterior.formula is not None and posterior.formula.required:
        kept = posterior.formula.complete(x)
        options = {a: taken(a, b, np.flatnonzero(kept), len(kept)) for a, b in options.items()}
    n, given = len(rows.y), map(options.get, ("weights", "counts", "clusters"))
    measure = checked_measure(jax.random.key(0), n, None, *given)
    xp = namespace(rows, measure.masses, measure.clusters)
    masses, counts = (np.ones(n) if a is None else a for a in (measure.masses, measure.counts))
    dtype = xp.result_type(rows.y)
    masses = xp.where(is_valid(measure), masses / masses.mean(), np.nan).astype(dtype)
    if measure.clusters is not None:
        return Sampling(masses, measure.clusters, xp.ones_like(masses))
    return Sampling(masses, np.arange(n), xp.where(counts > 0, counts, 1).astype(dtype))
