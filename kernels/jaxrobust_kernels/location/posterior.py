"""Posterior draws of quantiles: the fast path where it applies, then the safeguarded solver."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import even_size, map_batches, map_side_by_side
from jaxrobust_kernels.location import gradient, secant
from jaxrobust_kernels.location.curvature import MAX_ROUND_ORDER
from jaxrobust_kernels.location.derivative import attach
from jaxrobust_kernels.location.estimate import Estimate, estimate_quantiles, polyhedral, settle
from jaxrobust_kernels.location.limits import Limits
from jaxrobust_kernels.location.measures import Draws, Measure, QuantileJob
from jaxrobust_kernels.location.newton import NO_ROW, Packed
from jaxrobust_kernels.location.problem import Problem, column_spreads, is_valid, lengths
from jaxrobust_kernels.location.solve import (
    Result,
    begin,
    entries,
    finish,
    flag,
    on_line,
)
from jaxrobust_kernels.numerics.norms import is_polyhedral
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.measure import RandomMeasure

_ESTIMATES = 2  # For the rows alone, and for the mean measure. They use the draws' places.


def draw_quantiles(
    job: QuantileJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[Result, Estimate]:
    """Joint posterior draws, stacked as ``(count, m)``, and the sample estimate.

    The weights of the job's data are proportional to the measure's expected ones.
    """
    data, p, (m, k) = job.data, job.p, job.data.u.shape
    chex.assert_shape([data.x, data.weights[None]], [(k, measure.num_rows), (1, measure.num_rows)])
    draws, places = Draws(data.x, data.u[0], measure, job.atom_map), max(count, _ESTIMATES)
    mean, spreads = lax.stop_gradient(draws).mean(), column_spreads(*lax.stop_gradient(data)[:2])
    # Errors are measured against the rows for their own estimate, and with the atoms for draws.
    units = lengths(spreads), lengths(spreads if job.atom_map is None else column_spreads(*mean))
    # Directions that run side by side share their weights, launches and waits. Each holds a
    # Hessian, the rows' terms for it, and a state for every draw.
    width = even_size(m, plan.side_by_side(Kernel.NEWTON, entries(draws) + k * (k + places)))
    own = plan.split(width)
    sizes = batch_size, batch_size or gradient.default_batch_size(draws, p, plan, width)

    def at_direction(direction: tuple[Array, Array]) -> tuple[Result, Result | None]:
        source, valid = draws._replace(u=direction[0]), direction[1]
        fixed = lax.stop_gradient(source)
        if k == 1:
            result, fitted = _on_line(fixed, places, p, own, batch_size), None
        elif is_polyhedral(p):
            result, fitted = (
                polyhedral(fixed, places, units[1], p, own, job.limits, batch_size),
                None,
            )
        else:
            result, fitted = _in_space(
                fixed, mean, valid, units, places, p, plan, job.limits, *sizes
            )
        result = flag(result, valid, fixed.x, fixed.u, p)
        value = attach(source, result.value, result.rows, units[1], p, own)
        return result._replace(value=value), fitted

    valid = is_valid(Problem(*lax.stop_gradient(data)), p)
    result, fitted = map_side_by_side(at_direction, (data.u, valid), width)
    result = jax.tree.map(lambda a: a.swapaxes(0, 1)[:count], result)
    if k > 1 and is_polyhedral(p):
        return result, estimate_quantiles(data, job.resolution, p, plan, job.limits)
    return result, Estimate(settle(data, fitted, units[0], job.resolution, p, plan), spreads)


def _on_line(draws: Draws, num_draws: int, p: float, plan: Plan, batch_size: int | None) -> Result:
    solve = jax.vmap(lambda index: on_line(draws, index, 0 * draws.u, p)[0])
    size = batch_size or plan.batch_size(Kernel.BISECTION, entries(draws))
    return map_batches(solve, num_draws, size)


class _Stage(NamedTuple):
    """The draws or, if ``estimating``, two problems: the rows alone, and the mean measure."""

    draws: Draws
    mean: Measure
    estimating: Array

    def problem(self, index: Array) -> Problem:
        x, masses = self.mean
        masses = jnp.where(
            (index > 0) | (jnp.arange(len(masses)) < self.draws.x.shape[1]), masses, 0
        )
        drawn = self.draws.problem(index)
        return Problem(
            drawn.x if self.draws.atom_map is None else jnp.where(self.estimating, x, drawn.x),
            jnp.where(self.estimating, masses / masses.max(), drawn.weights),
            drawn.u,
        )


def _in_space(
    draws: Draws,
    mean: Measure,
    valid: Array,
    units: tuple[Array, Array],
    num_draws: int,
    p: float,
    plan: Plan,
    limits: Limits,
    newton_size: int | None,
    secant_size: int,
) -> tuple[Result, Result]:
    """Draws at one direction, and the Newton solver's answer for the rows alone.

    The estimates, which the fast path starts from, and the draws that it leaves over take
    turns in one loop. The Newton solver, which is most of the program, then compiles only once.
    """
    fast = len(draws.u) <= secant.MAX_COLUMNS and p <= MAX_ROUND_ORDER
    size = draws.measure.size + draws.measure.concentration
    last_estimate = 0 if draws.atom_map is None else 1
    none, no_rows = jnp.zeros(num_draws, bool), jnp.full(num_draws, NO_ROW, jnp.int32)
    centre = jnp.zeros((num_draws, len(draws.u)), draws.u.dtype)

    def start(origin: Array) -> tuple[Array, Array, Array]:
        if not fast:
            return origin[None] + centre, none, no_rows
        guide = secant.make_guide(Problem(*mean, draws.u), size, origin, units[1], p, limits)
        values, steps, rows = secant.solve(draws, guide, num_draws, p, secant_size, plan, limits)
        return values, (steps > 0) | (rows != NO_ROW), rows

    def stage(number: Array, carry: tuple[Packed, Packed]) -> tuple[Packed, Packed]:
        previous, estimating = carry[0], number == 0
        origin = jnp.nan_to_num(previous.unpack().value[last_estimate])
        values, certified, rows = lax.cond(
            estimating, lambda _: (centre, none, no_rows), start, origin
        )
        unit = jnp.where(estimating, jnp.minimum(*units), units[1])
        distance = jnp.max(unit) * jnp.where(estimating, 1, lax.rsqrt(size))
        pending = valid & ~certified & (~estimating | (jnp.arange(num_draws) <= last_estimate))
        states = begin(values, distance, pending, certified, rows)
        result = finish(
            _Stage(draws, mean, estimating), states, unit, p, plan, newton_size, fast, limits
        )
        return result, jax.tree.map(lambda a: a[0], previous)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(begin, centre, centre[0, 0], none))
    drawn, fitted = lax.fori_loop(0, 2, stage, (blank, jax.tree.map(lambda a: a[0], blank)))
    return Result.of(drawn), Result.of(fitted)
