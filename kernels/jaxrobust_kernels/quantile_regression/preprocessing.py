"""Draws from many rows, of which most are folded into one gradient (Portnoy and Koenker, 1997).

A draw's weights are made once for all levels. One matrix product then folds the rows outside a
level's band, and ``reduced.py`` does the rest.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import even_size, map_batches, map_side_by_side
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.quantile_regression import band, duplicates, fit, reduced, simplex
from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.job import RegressionJob, UnitRows
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.weights import Order, interleave

# Work is fits times rows times coefficients. A smaller job would gain less than compiling costs.
MIN_WORK = 15 * 10**7
MIN_WORK_FOR_WHOLE_BAND = 75 * 10**7

_WORKING_ROWS_PER_COEFFICIENT, _SPARE_WORKING_ROWS = 16, 32
_LEAST_REDUCTION = 4  # Of all rows to a working set.
_BAND_ROWS = 2.0  # Times k sqrt(n).
_CLUSTER_WIDENING = 3  # Draws move further if a cluster's rows are alike.
_MOST_CACHED_ENTRIES = 2**9  # A CPU's batch stays wide enough for its matrix products.
_WEIGHT_COPIES = 4  # Arrays of a batch's weights that are held at once.


class Sizes(NamedTuple):
    """How many rows a draw is solved on.

    Attributes:
        band: Those that a level's draws share.
        working_set: Each draw's own part of them.
        whole_band: Whether a draw that fails on its working set tries the band before all rows.
    """

    band: int
    working_set: int
    whole_band: bool


def sizes(measure: RandomMeasure, k: int, num_fits: int) -> Sizes | None:
    """For so many fits of ``k`` coefficients; or None if they should be made on all rows."""
    n, working_set = measure.num_rows, _WORKING_ROWS_PER_COEFFICIENT * k + _SPARE_WORKING_ROWS
    work = num_fits * n * k
    if n < _LEAST_REDUCTION * (working_set + _num_atoms(measure)) or work < MIN_WORK:
        return None
    widening = 1 if measure.clusters is None else _CLUSTER_WIDENING
    band_size = min(max(math.ceil(widening * _BAND_ROWS * k * n**0.5), 2 * working_set), n - 1)
    return Sizes(band_size, working_set, work >= MIN_WORK_FOR_WHOLE_BAND)


def _num_atoms(measure: RandomMeasure) -> int:
    return 0 if measure.prior is None else measure.prior.num_atoms


def solve(
    job: RegressionJob,
    rows: UnitRows,
    measure: RandomMeasure,
    sizes: Sizes,
    plan: Plan,
    batch_size: int | None,
    starts: Fit,
) -> Fit:
    """Finish what can be finished of ``(levels, draws)`` fits that start at their estimates."""
    k, n = rows.directions.shape

    def some_levels(indices: Array) -> Fit:
        part = job._replace(costs=job.costs[indices])
        fits = jax.tree.map(lambda a: a[indices], starts)
        return _solve(part, rows, measure, sizes, plan, batch_size, fits)

    # Each level's band stays in memory for as long as the levels share their weights.
    stored = len(band.Sides._fields) * n + k * sizes.band
    return map_batches(some_levels, len(job.costs), plan.split(2).stored_draws(stored))


def _solve(
    job: RegressionJob,
    rows: UnitRows,
    measure: RandomMeasure,
    sizes: Sizes,
    plan: Plan,
    batch_size: int | None,
    starts: Fit,
) -> Fit:
    (k, n), (num_levels, count) = rows.directions.shape, starts.status.shape
    width, side_by_side, widths = _batches(measure, k, sizes, plan, batch_size, num_levels, count)
    order = Order.BLOCKS if plan.accelerator else Order.INTERLEAVED

    def arranged(a: Array) -> Array:
        """In the order in which weights are cheapest to make. Rows of padding have no length."""
        a = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -n % 4)])
        return interleave(a) if order is Order.INTERLEAVED else a

    numbers = jnp.arange(n + -n % 4)
    numbers = interleave(numbers) if order is Order.INTERLEAVED else numbers
    rows, masses = jax.tree.map(arranged, (rows, measure.mean()))
    representatives = duplicates.representatives(jax.tree.map(arranged, job.table))
    measure, x = measure.map_rows(arranged), rows.directions * rows.lengths[None]
    variances = masses if measure.factors is None else masses * measure.factors
    meat = matmul(x * (variances / n)[None], x.T)
    masses = duplicates.merge(masses[:, None], representatives)[:, 0]
    mean_atoms = None if measure.prior is None else job.atoms(*measure.mean_atoms())

    def prepare(given: tuple[Array, Fit]) -> reduced.Level:
        costs, start = given
        start = start._replace(rows=jnp.full_like(start.rows, simplex.FREE))
        pull = None if mean_atoms is None else mean_atoms.pull(start.coef, costs)
        return reduced.Level(
            costs, start, band.around(start.coef, costs, pull, rows, masses, meat, sizes.band)
        )

    firsts = jax.tree.map(lambda a: a[:, 0], starts)
    levels = map_side_by_side(prepare, (job.costs, firsts), side_by_side)

    tiled = measure.map_rows(lambda a: a[None])

    def draw(indices: Array) -> Fit:
        by_draw = tiled.weights(indices[:, None], numbers[None], order)
        weights = duplicates.merge(by_draw.T, representatives)
        atoms = None
        if measure.prior is not None:
            atoms = jax.vmap(job.atoms)(*jax.vmap(measure.atoms)(indices))

        def at_level(level: reduced.Level) -> Fit:
            scores = simplex.scores(level.band.outside.signs, level.costs)
            inside = jnp.where(level.band.filled[:, None], weights[level.band.indices], 0)
            # XLA would fuse these into their readers, which it then does not vectorise.
            inside, folded = lax.optimization_barrier((inside, matmul(x * scores[None], weights)))
            batch = reduced.Batch(lax.optimization_barrier(inside.T), folded.T, atoms)
            return reduced.solve(job, rows, level, batch, sizes.working_set, widths)

        fits = map_side_by_side(at_level, levels, side_by_side)
        return jax.tree.map(lambda a: a.swapaxes(0, 1), fits)

    fits = jax.tree.map(lambda a: a.swapaxes(0, 1), map_batches(draw, count, width))
    return fit.renumbered(fits, numbers, n)


def _batches(
    measure: RandomMeasure,
    k: int,
    sizes: Sizes,
    plan: Plan,
    batch_size: int | None,
    num_levels: int,
    count: int,
) -> tuple[int, int, tuple[int, ...]]:
    """The draws and the levels to hold at once, and the widths for draws on the whole band."""
    n, atoms = measure.num_rows, _num_atoms(measure)
    entries = sizes.band + (sizes.working_set + atoms) * k
    entries = entries if plan.accelerator else min(sizes.band, _MOST_CACHED_ENTRIES)
    plan = plan.split(2)  # Between the weights and the rest.
    width = min(plan.batch_size(Kernel.SIMPLEX, entries), plan.stored_draws(_WEIGHT_COPIES * n))
    width = even_size(count, min(width, batch_size or count))
    levels = even_size(num_levels, plan.side_by_side(Kernel.SIMPLEX, entries * width + n * k))
    on_band = (sizes.band + atoms) * k if atoms else sizes.band
    widths = plan.split(levels).widths(Kernel.SIMPLEX, on_band, width, None, sparse=True)
    return width, levels, widths if sizes.whole_band else ()
