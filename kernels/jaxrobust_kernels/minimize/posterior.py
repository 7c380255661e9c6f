"""Posterior draws of the minimiser of a loss, whose parameters are any pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrobust_kernels.minimize.search import Given, Lbfgs
from jaxrobust_kernels.minimize.solver import Solver, estimate, solve
from jaxrobust_kernels.plan import Plan
from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.measure import RandomMeasure, RandomRows
from jaxrobust_kernels.status import Outcome


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossJob:
    """A scalar ``loss(params, row)``, where to start, the rows, and how to search."""

    loss: Callable[[Any, Any], Array]
    params: Any
    rows: Any
    optimizer: Any = dataclasses.field(metadata=STATIC)
    tolerance: float = dataclasses.field(metadata=STATIC)
    max_steps: int = dataclasses.field(metadata=STATIC)


class Minimum(NamedTuple):
    """The minimum for the mean weights, and the first row with no finite start, or -1."""

    params: Any
    status: Array
    leverage: Any
    bad_row: Array


@jax.default_matmul_precision("highest")  # type: ignore[untyped-decorator]
def draw_minimizers(
    job: LossJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[tuple[Any, Array], Minimum]:
    """Stacked parameters and their statuses, and the estimate that they all started from."""
    chex.assert_tree_shape_prefix(job.rows, (measure.num_rows,))
    source = RandomRows(job.rows, measure)
    start, unravel = ravel_pytree(jax.tree.map(lambda a: a.astype(measure.size.dtype), job.params))
    rule = Lbfgs() if job.optimizer is None else Given(job.optimizer, unravel)
    loss = jax.jit(lambda params, row: job.loss(unravel(params), row))
    solver = Solver(loss, rule, job.tolerance, job.max_steps)
    found, leverage = estimate(solver, source, start, plan)
    values, status = solve(solver, source, found, count, plan, batch_size)
    status = jnp.where(found.status == Outcome.OK, status, found.status)

    def deliver(value: Array, status: Array) -> tuple[Any, Array]:
        return unravel(jnp.where(status == Outcome.INVALID_INPUT, jnp.nan, value)), status

    rows, _ = source.mean()
    losses, slopes = jax.jvp(lambda a: solver.losses(a, rows), (start,), (jnp.ones_like(start),))
    finite = jnp.isfinite(losses) & jnp.isfinite(slopes)
    if measure.masses is not None:  # A row without weight is a copy of one that has some.
        finite = finite.at[: measure.num_rows].max(measure.masses == 0)
    bad_row = jnp.where(finite.all(), -1, finite.argmin())
    minimum = Minimum(*deliver(found.origin, found.status), unravel(leverage), bad_row)
    return jax.vmap(deliver)(values, status), minimum
