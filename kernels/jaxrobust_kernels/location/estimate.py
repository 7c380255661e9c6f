"""Sample quantiles at many directions, with derivatives."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import for_each, map_batches, select
from jaxrobust_kernels.location import interior
from jaxrobust_kernels.location.derivative import attach
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.measures import Directions
from jaxrobust_kernels.location.problem import Problem, Problems, column_spreads, is_valid, lengths
from jaxrobust_kernels.location.solve import (
    Result,
    begin,
    by_column,
    entries,
    finish,
    flag,
    on_line,
)
from jaxrobust_kernels.numerics.norms import is_polyhedral
from jaxrobust_kernels.plan import Kernel, Plan


class Estimate(NamedTuple):
    """Quantiles at ``m`` directions, and the ``(k,)`` spreads of the data behind them."""

    result: Result
    spreads: Array


@programs.jit("p", "plan")
def estimate_quantiles(
    source: Directions, resolution: Array, p: float, plan: Plan, limits: Limits = DEFAULT_LIMITS
) -> Estimate:
    """Quantiles of conditioned data. ``resolution`` is as for ``line.solve``."""
    chex.assert_shape([source.x, source.u], [(len(resolution), None), (None, len(resolution))])
    fixed = lax.stop_gradient(source)
    spreads = column_spreads(fixed.x, fixed.weights)
    units, general = lengths(spreads), None
    if len(source.x) > 1 and is_polyhedral(p):
        general = polyhedral(fixed, len(source.u), units, p, plan, limits)
    elif len(source.x) > 1:
        states = begin(jnp.zeros_like(fixed.u), jnp.max(units), is_valid(Problem(*fixed), p))
        general = Result.of(finish(fixed, states, units, p, plan, limits=limits))
    return Estimate(settle(source, general, units, resolution, p, plan), spreads)


def polyhedral(
    source: Problems,
    total: int,
    units: Array,
    p: float,
    plan: Plan,
    limits: Limits,
    batch_size: int | None = None,
) -> Result:
    """The first ``total`` problems of a source at p = 1 or infinity, in plain batches."""

    def one(index: Array) -> Result:
        problem = source.problem(index)
        return by_column(problem) if p == 1 else interior.solve(problem, units, limits)

    most = plan.batch_size(Kernel.BISECTION if p == 1 else Kernel.NEWTON, entries(source))
    return map_batches(jax.vmap(one), total, batch_size or most)


def settle(
    source: Directions,
    general: Result | None,
    units: Array,
    resolution: Array,
    p: float,
    plan: Plan,
) -> Result:
    """Complete the general solver's answers: prefer a line's, flag failures, add derivatives."""
    fixed, resolution = lax.stop_gradient((source, resolution))
    solve = functools.partial(for_each, lambda index: on_line(fixed, index, resolution, p))
    if general is not None and p == 1:
        result = general
    else:
        size = plan.batch_size(Kernel.NEWTON, entries(fixed))
        result, collinear = map_batches(solve, len(source.u), size)
        result = result if general is None else select(collinear, result, general)
    result = flag(result, is_valid(Problem(*fixed), p), fixed.x, fixed.u, p)
    return result._replace(value=attach(source, result.value, result.rows, units, p, plan))
