"""Posterior draws of quantiles: the fast path where it applies, then the safeguarded solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_batches, map_side_by_side, share_out
from jaxrobust_kernels.location import gradient, secant
from jaxrobust_kernels.location.curvature import MAX_ROUND_ORDER
from jaxrobust_kernels.location.derivative import attach
from jaxrobust_kernels.location.estimate import Estimate, estimate, polyhedral, settle
from jaxrobust_kernels.location.measures import Directions, Draws, Measure, Prior
from jaxrobust_kernels.location.newton import Packed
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
from jaxrobust_kernels.random.philox import seed_from


@programs.jit("p", "num_draws", "plan", "batch_size", "mesh")
def sample(
    key: Array,
    data: Directions,
    counts: Array | None,
    prior: Prior | None,
    resolution: Array,
    *,
    p: float,
    num_draws: int,
    plan: Plan,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> tuple[Result, Estimate]:
    """Joint posterior draws, stacked as ``(num_draws, m)``, and the sample estimate.

    The weights of ``data`` are proportional to ``counts``. All devices of ``mesh`` share the draws.
    """
    draws = Draws(data.x, lax.stop_gradient(counts), data.u[0], prior, seed_from(key), jnp.int32(0))
    mean = lax.stop_gradient(draws).mean_measure()
    spreads = column_spreads(*lax.stop_gradient(data)[:2])
    # Errors are measured against the rows for their own estimate, and with the atoms for draws.
    units = lengths(spreads), lengths(spreads if prior is None else column_spreads(*mean))
    valid = is_valid(Problem(*lax.stop_gradient(data)), p)

    def run(
        draws: Draws, share: int, mean: Measure, u: Array, valid: Array, units: tuple[Array, Array]
    ) -> tuple[Result, Result | None]:
        # Directions that run side by side share their weights, launches and waits. Each holds a
        # Hessian, the rows' terms for it, and a state for every draw.
        k = len(draws.u)
        width = even_size(
            len(u), plan.side_by_side(Kernel.NEWTON, entries(draws) + k * (k + share))
        )
        own = plan.split(width)
        sizes = batch_size, batch_size or gradient.default_batch_size(draws, p, plan, width)

        def one(direction: tuple[Array, Array]) -> tuple[Result, Result | None]:
            source, valid = draws._replace(u=direction[0]), direction[1]
            fixed = lax.stop_gradient(source)
            if k == 1:
                result, pilot = _on_line(fixed, share, p, own, batch_size), None
            elif is_polyhedral(p):
                result, pilot = polyhedral(fixed, share, units[1], p, own, batch_size), None
            else:
                result, pilot = _in_space(fixed, mean, valid, units, share, p, plan, *sizes)
            result = flag(result, valid, fixed.x, fixed.u, p)
            value = attach(source, result.value, result.rows, units[1], p, own)
            return result._replace(value=value), pilot

        result, pilot = map_side_by_side(one, (u, valid), width)
        return jax.tree.map(lambda a: a.swapaxes(0, 1), result), pilot

    result, pilot = share_draws(run, draws, num_draws, mesh, mean, data.u, valid, units)
    if len(data.x) > 1 and is_polyhedral(p):
        return result, estimate(data, resolution, p, plan)
    return result, Estimate(settle(data, pilot, units[0], resolution, p, plan), spreads)


def share_draws(
    run: Callable[..., tuple[Result, Any]],
    draws: Draws,
    num_draws: int,
    mesh: Mesh | None,
    *arguments: Any,
) -> tuple[Result, Any]:
    """``share_out`` for ``run(draws, share, *arguments)``, where ``draws`` start at that share."""

    def part(inputs: tuple[Any, ...], first: Array, share: int) -> tuple[Result, Any]:
        # The pilot solves need two places.
        result, common = run(inputs[0]._replace(first=first), max(2, share), *inputs[1:])
        return jax.tree.map(lambda a: a[:share], result), common

    return share_out(part, (draws, *arguments), num_draws, mesh)


def _on_line(draws: Draws, num_draws: int, p: float, plan: Plan, batch_size: int | None) -> Result:
    solve = jax.vmap(lambda index: on_line(draws, index, 0 * draws.u, p)[0])
    size = batch_size or plan.batch_size(Kernel.BISECTION, entries(draws))
    return map_batches(solve, num_draws, size)


class _Stage(NamedTuple):
    """The draws or, if ``pilot``, two problems: the rows alone, and the mean measure."""

    draws: Draws
    mean: Measure
    pilot: Array

    def problem(self, index: Array) -> Problem:
        x, masses = self.mean
        masses = jnp.where(
            (index > 0) | (jnp.arange(len(masses)) < self.draws.x.shape[1]), masses, 0
        )
        drawn = self.draws.problem(index)
        return Problem(
            drawn.x if self.draws.prior is None else jnp.where(self.pilot, x, drawn.x),
            jnp.where(self.pilot, masses / masses.max(), drawn.weights),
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
    newton_size: int | None,
    secant_size: int,
) -> tuple[Result, Result]:
    """Draws at one direction, and the Newton solver's answer for the rows alone.

    The pilot solves, which the fast path starts from, and the draws that it leaves over take
    turns in one loop. The Newton solver, which is most of the program, then compiles only once.
    """
    fast = len(draws.u) <= secant.MAX_COLUMNS and p <= MAX_ROUND_ORDER
    last_pilot = 0 if draws.prior is None else 1
    none = jnp.zeros(num_draws, bool)
    centre = jnp.zeros((num_draws, len(draws.u)), draws.u.dtype)

    def start(origin: Array) -> tuple[Array, Array]:
        if not fast:
            return origin[None] + centre, none
        guide = secant.make_guide(Problem(*mean, draws.u), origin, units[1], p)
        values, steps = secant.solve(draws, guide, num_draws, p, secant_size, plan)
        return values, steps > 0

    def stage(number: Array, carry: tuple[Packed, Packed]) -> tuple[Packed, Packed]:
        previous, pilot = carry[0], number == 0
        origin = jnp.nan_to_num(previous.unpack().value[last_pilot])
        values, certified = lax.cond(pilot, lambda _: (centre, none), start, origin)
        unit = jnp.where(pilot, jnp.minimum(*units), units[1])
        distance = jnp.max(unit) * jnp.where(pilot, 1, lax.rsqrt(mean[1].sum()))
        pending = valid & ~certified & (~pilot | (jnp.arange(num_draws) <= last_pilot))
        states = begin(values, distance, pending, certified)
        result = finish(_Stage(draws, mean, pilot), states, unit, p, plan, newton_size, sparse=fast)
        return result, jax.tree.map(lambda a: a[0], previous)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(begin, centre, centre[0, 0], none))
    drawn, pilot = lax.fori_loop(0, 2, stage, (blank, jax.tree.map(lambda a: a[0], blank)))
    return Result.of(drawn), Result.of(pilot)
