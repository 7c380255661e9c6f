"""Minimise a weighted loss for every draw, each started from the minimum for the mean weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import drain, map_batches, select
from jaxrobust_kernels.minimize import leverage
from jaxrobust_kernels.minimize import preconditioner as preconditioning
from jaxrobust_kernels.minimize.preconditioner import Preconditioner
from jaxrobust_kernels.minimize.search import Given, Lbfgs
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.measure import RandomRows, Weighted
from jaxrobust_kernels.status import PENDING, Outcome

_MAX_STAGES = 20
_AT_MINIMUM = 2  # The gradient, in allowances, at which the estimate is taken.
_STEPS_WITHOUT_HOPE = 50
_STATE_COPIES = 4


class State(NamedTuple):
    """One minimisation; ``search`` is the state of its rule."""

    search: Any
    num_steps: Array
    status: Array

    @property
    def done(self) -> Array:
        """Whether the minimisation needs no more steps."""
        return self.status != PENDING


@dataclasses.dataclass(frozen=True)
class Solver:
    """A loss, and how to minimise it.

    Attributes:
        loss: Takes a vector of parameters and one row.
    """

    loss: Callable[[Array, Any], Array]
    rule: Lbfgs | Given
    tolerance: float
    max_steps: int

    def losses(self, params: Array, rows: Any) -> Array:
        """The loss of each row."""
        return jax.vmap(self.loss, (None, 0))(params, rows).astype(params.dtype)

    def init(self, preconditioner: Preconditioner) -> State:
        """A state at the preconditioner's origin."""
        return State(self.rule.init(preconditioner), jnp.int32(0), jnp.int32(PENDING))

    def step(
        self, state: State, measure: Weighted, preconditioner: Preconditioner, most: Array | int
    ) -> State:
        """Judge the present parameters and, unless that ends the search, move on."""
        rows, weights = measure

        def mean_loss(params: Array) -> Array:
            return jnp.sum(weights * self.losses(params, rows))

        params = self.rule.params(state.search, preconditioner)
        value, gradient = jax.value_and_grad(mean_loss)(params)
        error = jnp.where(jnp.isfinite(value), preconditioner.judge(gradient), jnp.nan)
        stuck = self.rule.stuck(state.search)
        spent = (state.num_steps >= most) | stuck
        status = jnp.where(spent | ~jnp.isfinite(params).all(), Outcome.NOT_CONVERGED, PENDING)
        status = jnp.where(jnp.isnan(error) & (state.num_steps == 0), Outcome.INVALID_INPUT, status)
        # A search that rounding brings to a halt may show that the allowance was a little short.
        status = jnp.where(error <= jnp.where(stuck, 4, 1), Outcome.OK, status).astype(jnp.int32)
        search = self.rule.update(state.search, value, gradient, mean_loss, preconditioner)
        return State(select(status == PENDING, search, state.search), state.num_steps + 1, status)


class _Stage(NamedTuple):
    number: Array
    origin: Array
    preconditioner: Preconditioner


def estimate(
    solver: Solver, source: RandomRows, start: Array, plan: Plan
) -> tuple[Preconditioner, Array]:
    """The preconditioner at the minimum for the mean weights, and each parameter's leverage there.

    Its status covers the search too. Each stage ends by the units taken at its start, so only a
    stage with nothing left to do proves a minimum. A loss that falls for ever has none.
    """
    rows, weights = measure = source.mean()
    losses = functools.partial(solver.losses, rows=rows)
    batch_size = plan.batch_size(Kernel.STATISTIC, _entries(solver, source, start, plan))

    def take(origin: Array, unused: Array) -> Preconditioner:
        return preconditioning.measure(
            losses, weights, source.total, origin, start, unused, solver.tolerance, batch_size
        )

    def advance(stage: _Stage) -> _Stage:
        units = take(stage.origin, stage.preconditioner.flat)
        state = lax.while_loop(
            lambda state: ~state.done & (units.error > _AT_MINIMUM),
            lambda state: solver.step(state, measure, units, solver.max_steps),
            solver.init(units),
        )
        return _Stage(stage.number + 1, solver.rule.params(state.search, units), units)

    def unfinished(stage: _Stage) -> Array:
        return (stage.number < _MAX_STAGES) & (stage.preconditioner.error > _AT_MINIMUM)

    shapes = jax.eval_shape(take, start, start > 0)
    blank = jax.tree.map(lambda a: jnp.full(a.shape, _AT_MINIMUM + 1, a.dtype), shapes)
    number, _, last = lax.while_loop(unfinished, advance, _Stage(jnp.int32(0), start, blank))
    status = jnp.where(last.error <= _AT_MINIMUM, last.status, Outcome.NOT_CONVERGED)
    status = jnp.where(jnp.isnan(last.error) & (number == 1), Outcome.INVALID_INPUT, status)
    last = last._replace(status=status.astype(jnp.int32))
    return last, leverage.leverages(solver.losses, source, last, batch_size)


def solve(
    solver: Solver,
    source: RandomRows,
    preconditioner: Preconditioner,
    count: int,
    plan: Plan,
    batch_size: int | None,
) -> tuple[Array, Array]:
    """Parameters and statuses for ``count`` draws."""
    start = solver.init(preconditioner)
    entries = _entries(solver, source, preconditioner.origin, plan)
    hopeless = preconditioner.status == Outcome.NOT_CONVERGED
    most = jnp.where(hopeless, min(_STEPS_WITHOUT_HOPE, solver.max_steps), solver.max_steps)
    axes = (
        None if source.measure.prior is None else 0,
        0,
    )  # Without a prior, draws share their rows.

    def group(draws: Array) -> tuple[Array, Array]:
        def load(indices: Array) -> Callable[[State], State]:
            measures = jax.vmap(source.draw, out_axes=axes)(draws[indices])
            step = jax.vmap(solver.step, (0, axes, None, None))
            return lambda states: step(states, measures, preconditioner, most)

        states = jax.tree.map(lambda a: jnp.broadcast_to(a, draws.shape + jnp.shape(a)), start)
        states = drain(load, states, plan.widths(Kernel.MINIMIZER, entries, len(draws), batch_size))
        params = jax.vmap(solver.rule.params, (0, None))(states.search, preconditioner)
        return params, states.status

    # The optimizer's memory can be many times the size of a draw.
    held = _STATE_COPIES * sum(map(jnp.size, jax.tree.leaves(start)))
    return map_batches(group, count, plan.stored_draws(held))


def _entries(solver: Solver, source: RandomRows, params: Array, plan: Plan) -> int:
    """What the gradient of one draw's loss counts for in a batch."""

    def total(params: Array) -> Array:
        rows, weights = source.draw(jnp.int32(0))
        return jnp.sum(weights * solver.losses(params, rows))

    return plan.entries(jax.grad(total), params)
