"""Posterior draws of regression quantiles, each started from the sample estimate."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import drain, even_size, map_side_by_side
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.quantile_regression import fit, preprocessing, simplex
from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.job import RegressionJob, UnitRows
from jaxrobust_kernels.random.measure import RandomMeasure


def draw_fits(
    job: RegressionJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[Fit, Fit]:
    """Joint draws, stacked as ``(count, m)``, and the sample estimates."""
    k, n = len(job.reported), measure.num_rows
    chex.assert_shape([job.table.high, job.costs], [(k + 1, n), (None, 2)])
    job = lax.optimization_barrier(job)  # XLA would add up the two parts of constant data.
    rows, sizes = job.rows(), preprocessing.sizes(measure, k, count * len(job.costs))
    entries = (n if measure.prior is None else (n + measure.prior.num_atoms) * k) + k * k
    levels = even_size(len(job.costs), plan.side_by_side(Kernel.SIMPLEX, entries * count))
    widths = plan.split(levels).widths(Kernel.SIMPLEX, entries, count, batch_size, bool(sizes))
    valid = job.valid & jnp.all(job.costs > 0, axis=1)

    def starts(previous: Fit, wanted: Array) -> Fit:
        each = jax.vmap(fit.init, (None, None, 0))
        return jax.vmap(each)(previous.coef, previous.rows, valid[:, None] & wanted)

    def stage(number: Array, carry: tuple[Fit, Fit]) -> tuple[Fit, Fit]:
        """The estimates and the draws take turns in one loop, so that the solver compiles once."""
        previous, estimating = jax.tree.map(lambda a: a[:, 0], carry[0]), number == 0
        # Traced counts can leave too few rows for a vertex, which the estimate then shows.
        placed = jnp.all(previous.rows != simplex.FREE, axis=1, keepdims=True)
        fits = starts(previous, jnp.where(estimating, jnp.arange(count)[None] == 0, placed))
        if sizes:
            shortcut = functools.partial(
                preprocessing.solve, job, rows, measure, sizes, plan, batch_size
            )
            fits = lax.cond(estimating, lambda fits: fits, shortcut, fits)

        def at_level(level: tuple[Array, Fit]) -> Fit:
            load = functools.partial(_on_all_rows, job, rows, measure, estimating, level[0])
            return drain(load, level[1], widths)

        return map_side_by_side(at_level, (job.costs, fits), levels), previous

    zero = jax.tree.map(lambda a: lax.broadcast(a, valid.shape), fit.at_zero(k, job.costs.dtype))
    draws, estimates = lax.fori_loop(0, 2, stage, (starts(zero, jnp.ones((1, count), bool)), zero))
    return jax.tree.map(lambda a: a.swapaxes(0, 1), draws), estimates


def _on_all_rows(
    job: RegressionJob,
    rows: UnitRows,
    measure: RandomMeasure,
    estimating: Array,
    costs: Array,
    indices: Array,
) -> Callable[[Fit], Fit]:
    weights = jnp.where(estimating, measure.mean()[None], jax.vmap(measure.weights)(indices))
    atoms = None
    if measure.prior is not None:
        drawn = (jnp.where(estimating, 0, a) for a in jax.vmap(measure.atoms)(indices))
        atoms = jax.vmap(job.atoms)(*drawn)
    return fit.rounds(job, rows, weights, atoms, costs)
