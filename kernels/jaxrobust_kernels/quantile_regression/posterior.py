"""Posterior draws of regression quantiles, each started from the sample estimate."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import drain, even_size, map_side_by_side
from jaxrobust_kernels.numerics.norms import reach
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.quantile_regression import fit, simplex
from jaxrobust_kernels.quantile_regression.fit import Fit, UnitRows
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.philox import philox, uniform
from jaxrobust_kernels.status import PENDING, Outcome


class RegressionJob(NamedTuple):
    """A regression as the kernels take it.

    Attributes:
        table: ``(k + 1, n)``: the columns of the design and then the response, each less its
            ``centre`` and over its ``scale``.
        mixing: ``(k, k)``: whitens the columns of the design.
        reported: ``mixing``, for the coefficients of columns that are scaled but not shifted.
        costs: ``(m, 2)``: each level, and one minus it.
        valid: False if traced input was bad.
    """

    table: Pair
    centre: Pair
    scale: Array
    mixing: Pair
    reported: Array
    costs: Array
    valid: Array


def _rows(table: Pair, mixing: Pair) -> UnitRows:
    """Responses beyond the dtype's reach are pulled in, which keeps their residuals' signs."""
    limit = reach(table.high.dtype)
    high, low = table.high[-1], table.low[-1]
    y = Pair(jnp.clip(high, -limit, limit), jnp.where(jnp.abs(high) < limit, low, 0))
    return UnitRows.of(jax.tree.map(lambda a: a[:-1], table), y, mixing)


def _with_atoms(rows: UnitRows, data: RegressionJob, atoms: Array) -> UnitRows:
    """``rows`` and then ``atoms``, which lack the intercept's column if there is one."""
    ones = jnp.ones((len(data.scale) - atoms.shape[1], len(atoms)), data.scale.dtype)
    atoms = jnp.concatenate([ones, atoms.T.astype(ones.dtype)])
    high, low = two_sum(lax.optimization_barrier(atoms), -data.centre.high[:, None])
    table = two_sum(high, low - data.centre.low[:, None])
    extra = _rows(jax.tree.map(lambda a: a / data.scale[:, None], table), data.mixing)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), rows, extra)


def draw_fits(
    job: RegressionJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[Fit, Fit]:
    """Joint draws, stacked as ``(count, m)``, and the sample estimates."""
    k, n = len(job.reported), measure.num_rows
    chex.assert_shape([job.table.high, job.costs], [(k + 1, n), (None, 2)])
    data = lax.optimization_barrier(job)  # XLA would add up the two parts of constant data.
    rows = _rows(data.table, data.mixing)
    entries = (n if measure.prior is None else (n + measure.prior.num_atoms) * k) + k * k
    levels = even_size(len(data.costs), plan.side_by_side(Kernel.SIMPLEX, entries * count))
    widths = plan.split(levels).widths(Kernel.SIMPLEX, entries, count, batch_size)
    at_level = functools.partial(_at_level, data, rows, measure, count, widths)
    draws, estimates = map_side_by_side(at_level, data.costs, levels)
    return jax.tree.map(lambda a: a.swapaxes(0, 1), draws), estimates


def _at_level(
    data: RegressionJob,
    rows: UnitRows,
    measure: RandomMeasure,
    count: int,
    widths: tuple[int, ...],
    costs: Array,
) -> tuple[Fit, Fit]:
    """The estimate and the draws take turns in one loop, so that the solver compiles once."""
    (k, n), dtype, prior = rows.directions.shape, costs.dtype, measure.prior
    width = n + (0 if prior is None else prior.num_atoms)
    # Atoms count down from the end, so that padding the rows changes no one's dither.
    numbers = jnp.concatenate([jnp.arange(n), -1 - jnp.arange(width - n)])
    dither = 2 * uniform(philox((0, 0), (numbers, 0, 0, 0))[0], dtype) - 1
    own = None if prior is None else 0  # Whether draws differ in their rows.
    axes = simplex.Problem(own, 0, None, None)  # type: ignore[arg-type]

    def load(estimating: Array, indices: Array) -> Callable[[Fit], Fit]:
        seen, drawn = rows, jax.vmap(measure.weights)(indices)
        weights = jnp.where(estimating, measure.mean()[None], drawn)
        if prior is not None:
            atoms, sticks = (jnp.where(estimating, 0, a) for a in jax.vmap(measure.atoms)(indices))
            seen = jax.vmap(_with_atoms, (None, None, 0))(rows, data, atoms)
            weights = jnp.concatenate([weights, sticks], axis=1)
        weights *= jnp.atleast_2d(seen.lengths)
        problems = simplex.Problem(seen.directions, weights, costs, dither)
        valid = jnp.isfinite(weights + jnp.atleast_2d(seen.y.high)).all(axis=1)

        def one_round(fits: Fit) -> Fit:
            states, noise = jax.vmap(fit.begin, (0, own, axes))(fits, seen, problems)
            states = fit.descend(states, problems, axes, fits.done | ~valid)
            end = jax.vmap(fit.end, (0, 0, 0, own, 0, None, None))
            fits = end(fits, states, noise, seen, weights, data.mixing, data.reported)
            return fits._replace(status=jnp.where(valid, fits.status, Outcome.INVALID_INPUT.value))

        return one_round

    def stack(start: Fit) -> Fit:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), start)

    def stage(number: Array, carry: tuple[Fit, Fit]) -> tuple[Fit, Fit]:
        previous, estimating = jax.tree.map(lambda a: a[0], carry[0]), number == 0
        # Traced counts can leave too few rows for a vertex, which the estimate then shows.
        wanted = jnp.where(
            estimating, jnp.arange(count) == 0, jnp.all(previous.rows != simplex.FREE)
        )
        wanted &= data.valid & jnp.all(costs > 0)
        status = jnp.where(wanted, PENDING, Outcome.INVALID_INPUT).astype(jnp.int32)
        fits = stack(blank._replace(coef=previous.coef, rows=previous.rows))._replace(status=status)
        return drain(functools.partial(load, estimating), fits, widths), previous

    blank = fit.init(k, dtype)
    return lax.fori_loop(0, 2, stage, (stack(blank), blank))
