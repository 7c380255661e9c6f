"""Posteriors of medians and quantiles under a Dirichlet process."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Functional, Prepared, Restored
from jaxrobust.bootstrap.measure import cluster_worth, total_mass
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks, pytrees
from jaxrobust.core.model import BootstrapModel, Evidence
from jaxrobust.core.results import STATIC, Axis, Posterior, by_name
from jaxrobust.location.affine import frame_for, problems
from jaxrobust.location.conditioning import Conditioned, atom_map_of
from jaxrobust.location.estimates import seconds_per_row
from jaxrobust.location.restore import restore
from jaxrobust.location.tolerances import attainable, checked_limits, flag_unattainable
from jaxrobust.location.tree_draws import sample_tree
from jaxrobust.location.trees import is_tree
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.location import (
    DEFAULT_LIMITS,
    Estimate,
    Limits,
    QuantileJob,
    Result,
    draw_quantiles,
)
from jaxrobust_kernels.numerics.arrays import Array, operand
from jaxrobust_kernels.random.measure import RandomMeasure


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class LocationModel(BootstrapModel):
    """What a posterior of medians or quantiles was fitted to.

    Attributes:
        u: The directions; zero for a median. ``estimate`` has their shape. For a pytree they are
            flat, in the order of its leaves, and ``estimate`` has its structure.
        subset: The k + 1 rows behind an ``affine`` posterior, the base row first; or None. They do
            not count among the observations.
        equivariant: Whether the draws follow affine maps of the rows, so that their law does not
            depend on how elongated the data are.
        cluster_worth: With clusters, the independent rows that one is worth beyond each entry.
    """

    u: Array
    p: float = dataclasses.field(metadata=STATIC)
    subset: Array | None = None
    equivariant: bool = dataclasses.field(default=False, metadata=STATIC)
    cluster_worth: Array | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, and where the quantiles lie."""
        sizes, worth = super().evidence(posterior, var), self.cluster_worth
        return dataclasses.replace(
            sizes,
            u=self.u,
            p=self.p,
            equivariant=self.equivariant,
            columns=self._columns(var),
            cluster_worth=None if worth is None else worth.reshape(*sizes.effective.shape, -1),
        )

    def _columns(self, var: str) -> tuple[int, int] | None:
        """Where a variable starts and stops in ``u``, if it is one leaf among others."""
        start, leading = 0, self.u.ndim - 1
        if len(jax.tree.leaves(self.estimate)) == 1:
            return None
        for name, leaf in by_name(self.estimate).items():
            stop = start + math.prod(leaf.shape[leading:])
            if var.partition(".")[2] == name:
                return start, stop
            start = stop
        return None

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """The norm, and the axes that it is taken along."""
        size = self.u.shape[-1]
        return {"p": self.p, "affine equivariance": self.equivariant, "entries in a row": size}


@any_mode
def sample_median(
    key: jax.Array,
    x: Any,
    *,
    p: float = 2.0,
    affine: Any = False,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Posterior:
    """Draw from the posterior of the lp-median; ``draws["median"]`` is ``(num_draws, k)``.

    It is ``sample_quantile`` at ``u = 0``, which describes the arguments.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_median(jax.random.key(0), x)
        Posterior(draws={'median': (4000, 2)}, num_chains=1, num_rows=50)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    limits = checked_limits(tolerance, max_steps)
    return _sample(key, Quantiles(None, checks.norm_order(p), affine, limits), x, options)


@any_mode
def sample_quantile(
    key: jax.Array,
    x: Any,
    u: Any,
    *,
    p: float = 2.0,
    affine: Any = False,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Posterior:
    """Draw from the joint posterior of geometric quantiles (Bhattacharya and Ghosal).

    Each draw is ``quantile`` under one draw of the rows' distribution, which all directions
    share. Draws are independent, and draw ``i`` depends on ``key`` and ``i`` alone.

    Args:
        key: A JAX PRNG key.
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column. Or a pytree,
            as for ``quantile``.
        u: ``(k,)`` or ``(m, k)`` directions, as for ``quantile``.
        p: The order of the norm, from 1 to infinity; static.
        affine: As for ``quantile``. All draws share the subset, and weight the other rows.
        where: ``(n,)`` booleans. A row where it is False is absent, whatever it holds, and the
            other rows keep their weights. Like the next three, it may name a column of a frame.
        weights: ``(n,)`` sampling weights, on any scale. They add no observations.
        counts: ``(n,)`` whole numbers: how many observations each row stands for.
        clusters: ``(n,)`` labels. Rows with the same label share one random weight.
        prior: A ``DirichletProcess``, or None for the Bayesian bootstrap.
        num_draws: Static.
        batch_size: Draws in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the draws.
        tolerance: As for ``quantile``, for each draw. Keep it well below ``n ** -0.5``.
        max_steps: The most steps that each of a draw's two solvers may take.

    Returns:
        A ``Posterior`` whose ``draws["quantile"]`` is ``(num_draws, *u.shape)``, or has the
        structure of a pytree ``x``.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_quantile(jax.random.key(0), x, [0.5, 0.0])
        Posterior(draws={'quantile': (4000, 2)}, num_chains=1, num_rows=50)
    """
    checks.require_aligned(x, u=u)
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    u = u if is_tree(x) and u is not None else checks.numbers("u", u)
    limits = checked_limits(tolerance, max_steps)
    return _sample(key, Quantiles(u, checks.norm_order(p), affine, limits), x, options)


def _sample(key: jax.Array, quantiles: "Quantiles", x: Any, options: Options) -> Posterior:
    def of_matrix(key: jax.Array, x: Any, u: Array | None, options: Options) -> Posterior:
        return sample_functional(key, dataclasses.replace(quantiles, u=u), x, options)

    if is_tree(x):
        return sample_tree(of_matrix, key, x, quantiles.u, quantiles.p, quantiles.affine, options)
    return of_matrix(key, x, quantiles.u, options)


@dataclasses.dataclass(frozen=True)
class Quantiles(Functional):
    """Geometric quantiles at directions ``u``, or the median if that is None."""

    u: Array | None
    p: float
    affine: Any
    limits: Limits = DEFAULT_LIMITS

    solve = staticmethod(draw_quantiles)

    def directions(self, x: Array) -> Array:
        """``u``, which is zero for the median."""
        return np.zeros(x.shape[1]) if self.u is None else self.u

    def read(self, data: Any, where: Array | None) -> tuple[Any, tuple[str, ...] | None]:
        """Check ``p`` and ``u`` too."""
        x, names = super().read(data, where)
        checks.directions(self.directions(x), x.shape[1], checks.norm_order(self.p, x.shape[1]))
        return x, names

    def cost(self, sample: Sample) -> Cost:
        """In proportion to the size of ``u``."""
        return Cost((u := self.directions(sample.data)).size, seconds_per_row(u, self.p))

    def prepare(self, sample: Sample) -> Prepared:
        """With ``affine``, each row of the subset gives up one observation."""
        x, measure = sample.data, sample.measure
        affine = checks.subset(self.affine, sample.num_rows, x.shape[1], sample.where)
        factors = 1.0 if measure.factors is None else measure.factors
        frame = frame_for(
            x, measure.masses, self.p, affine, None if measure.counts is None else factors
        )
        if frame.subset is not None:
            xp = np if isinstance(frame.subset, np.ndarray) else jnp
            aside = xp.isin(xp.arange(len(x)), frame.subset)
            if measure.counts is None:
                measure = dataclasses.replace(measure, factors=factors * ~aside)
            else:
                measure = dataclasses.replace(measure, counts=xp.maximum(measure.counts - aside, 0))
        return self.in_frame(frame, measure)

    def in_frame(self, frame: Conditioned, measure: RandomMeasure) -> Prepared:
        """The job of conditioned data."""
        data, dtype = problems(frame, self.directions(frame.rows), self.p), frame.x.dtype
        atom_map = None
        if measure.prior:
            atom_map = atom_map_of(frame.centre, frame.scale, frame.affine_map, dtype)
        job = QuantileJob(
            data, operand(frame.resolution), atom_map, self.p, attainable(self.limits, dtype)
        )
        return Prepared(job, measure, dtype, isinstance(frame.rows, np.ndarray), frame)

    def restore(
        self, sample: Sample, prepared: Prepared, draws: Result, estimate: Estimate
    ) -> Restored:
        """The variable is named "median" or "quantile"."""
        frame, measure, u = prepared.context, prepared.measure, self.directions(sample.data)
        equivariant, k = frame.affine_map is not None, u.shape[-1]
        spacing = 0.0 if measure.prior is None else float(jnp.finfo(measure.prior.dtype).eps)
        vertices = k > 1 and (self.p == np.inf or (self.p == 1 and equivariant))
        size = total_mass(measure)
        values, status = restore(frame, draws, estimate.spreads, size, spacing, vertices=vertices)
        value, its_status = restore(frame, *estimate)
        status, its_status = (
            flag_unattainable(a, self.limits, prepared.dtype, exact=self.p == 1 or k == 1)
            for a in (status, its_status)
        )

        def beyond(quantile: Array, direction: Array) -> Array:
            return (frame.rows - quantile[None]) * (1 - 2 * (direction[None] < 0)) > 0

        worth = cluster_worth(measure, beyond, value, u.reshape(-1, k))
        model = LocationModel(
            estimate=value.reshape(u.shape),
            estimate_status=its_status.reshape(u.shape[:-1]),
            u=u * 1.0,
            p=self.p,
            subset=frame.subset,
            equivariant=equivariant,
            cluster_worth=None if worth is None else worth.reshape(u.shape),
        )
        name = "median" if self.u is None else "quantile"
        axes = (Axis("direction"), Axis("column", sample.names))[-u.ndim :]
        return Restored({name: values.reshape(-1, *u.shape)}, status, model, ((name, axes),))
