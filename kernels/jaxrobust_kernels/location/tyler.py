"""The Hettmansperger-Randles median: the spatial median and Tyler's shape, solved together.

The unknowns are a point ``t`` and a matrix ``root``. The unit vectors along ``root @ (x - t)`` must
have mean zero and a second moment proportional to the identity. Rows at ``t`` take the vector, of
length at most one, that balances the others, so that both equations are continuous.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import drain_pooled
from jaxrobust_kernels.location.derivative import attach_rule
from jaxrobust_kernels.location.estimate import Estimate
from jaxrobust_kernels.location.measures import Directions, Draws, QuantileJob
from jaxrobust_kernels.location.newton import NO_ROW
from jaxrobust_kernels.location.posterior import draw_quantiles
from jaxrobust_kernels.location.problem import Problem, Problems, is_valid
from jaxrobust_kernels.location.solve import Result, entries, flag
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import column_max, column_sum
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.status import PENDING, Outcome

MAX_STEPS = 2000
_MAX_ROUNDING = 0.02  # Of the rows' directions, by rounding. A shape that needs more has collapsed.
# In spreads. Whitening magnifies rounding, and a matrix product may round equal rows differently.
_SAME_ROW = 5e-7


class State(NamedTuple):
    """A solve in progress. ``root`` has a Frobenius norm of one."""

    value: Array
    root: Array
    row: Array
    status: Array
    num_steps: Array
    residual: Array

    @property
    def done(self) -> Array:
        """Whether the solve has ended, well or badly."""
        return self.status != PENDING


def init(value: Array, root: Array) -> State:
    """Begin at a point, and at a matrix that roughly whitens the rows."""
    facts = jnp.int32(NO_ROW), jnp.int32(PENDING), jnp.int32(0), jnp.zeros((), value.dtype)
    return State(value, root / jnp.linalg.norm(root), *facts)


class _Update(NamedTuple):
    """The next iterate, and what was learnt on the way.

    Attributes:
        value: The next point.
        excess: The second moment of the unit vectors, relative to the identity, less the identity.
        row: The row that ``value`` is, or ``NO_ROW``.
        neg_gradient: The length of the mean unit vector.
        gain: The mean factor by which ``root`` magnifies errors in the rows' directions.
        stiffness: The mean reciprocal distance of the rows, but for the nearest.
    """

    value: Array
    excess: Array
    row: Array
    neg_gradient: Array
    gain: Array
    stiffness: Array


def _update(problem: Problem, value: Array, root: Array) -> _Update:
    """Weiszfeld's step, lengthened, in which the nearest row's distance is kept exact."""
    x, k, info = problem.x, len(value), jnp.finfo(value.dtype)
    weights, d = (problem.weights / problem.weights.sum())[None], x - value[:, None]
    size = lax.stop_gradient(column_max(jnp.abs(d)))
    bounded = jnp.where(size > 0, d / jnp.where(size > 0, size, 1), 1)
    turned = matmul(root, bounded)
    inverse = lax.rsqrt(column_sum(turned**2))
    nearest = jnp.argmin(jnp.where(weights > 0, size / inverse, jnp.inf)).astype(jnp.int32)
    row = lax.stop_gradient(x[:, nearest, None])
    copies = column_max(jnp.abs(x - row)) <= 4 * info.eps * jnp.max(jnp.abs(row)) + _SAME_ROW
    others = jnp.where(copies, 0, weights)
    held = jnp.sum(weights * copies)
    anchor = row[:, 0] + jnp.sum(lax.stop_gradient(weights * copies / held) * (x - row), axis=1)

    stiffness = jnp.sum(others * inverse / jnp.where(copies | (size == 0), 1, size))
    stiffness = jnp.where(stiffness > 0, stiffness, 1) * k / (k + 1)
    neg_gradient = jnp.sum((others * inverse) * bounded, axis=1)
    force = neg_gradient + stiffness * (value - anchor)
    strength = jnp.sum(matmul(root, force) ** 2)
    on_row = strength <= held**2
    sign = force * lax.rsqrt(jnp.where(on_row, held**2, strength))
    neg_gradient -= held * sign

    own = matmul(root, sign)
    moment = matmul((others * inverse**2) * turned, turned.T) + held * jnp.outer(own, own)
    mass = jnp.trace(moment)
    return _Update(
        value=jnp.where(on_row, anchor, value + neg_gradient / stiffness),
        excess=k * moment / jnp.where(mass > 0, mass, 1) - jnp.eye(k, dtype=x.dtype),
        row=jnp.where(on_row, nearest, NO_ROW),
        neg_gradient=jnp.linalg.norm(matmul(root, neg_gradient)),
        gain=jnp.sum(others * inverse) / k**0.5,
        stiffness=stiffness,
    )


def _rate(k: int) -> float:
    """About half the inverse slope of the excess in log(root) on elliptical data; below 1."""
    return min(1 + 2 / k, 1.5) / 2


def step(
    state: State, problem: Problem, rounding_error: Array, max_steps: int = MAX_STEPS
) -> State:
    """Advance a solve; ``rounding_error`` is what the rows already carry, in spreads."""
    eps, k = jnp.finfo(state.value.dtype).eps, len(state.value)
    update = _update(problem, state.value, state.root)
    excess = jnp.linalg.norm(update.excess)
    root = state.root - _rate(k) / jnp.maximum(excess, 1) * matmul(update.excess, state.root)

    residual = jnp.maximum(update.neg_gradient, excess / k**0.5)
    noise = eps * (update.gain + update.stiffness * jnp.max(jnp.abs(state.value)))
    num_steps = state.num_steps + 1
    status = jnp.where(num_steps < max_steps, PENDING, Outcome.NO_SHAPE)
    status = jnp.where(residual <= jnp.minimum(eps**0.8 + 4 * noise, 1e-3), Outcome.OK, status)
    collapsed = ~(update.gain * jnp.maximum(rounding_error, eps) <= _MAX_ROUNDING) | jnp.isnan(
        residual
    )
    status = jnp.where(collapsed, Outcome.NO_SHAPE, status).astype(jnp.int32)
    return State(
        update.value, root / jnp.linalg.norm(root), update.row, status, num_steps, residual
    )


def _solve(
    source: Problems, total: int, rounding_error: Array, plan: Plan, batch_size: int | None
) -> tuple[Result, Array]:
    """The first ``total`` problems of whitened data, and their roots, with derivatives."""
    fixed, rounding_error = lax.stop_gradient((source, rounding_error))
    u, size = jax.eval_shape(fixed.problem, jnp.int32(0)).u, entries(fixed)

    def load(inputs: tuple[Problems, Array], index: Array) -> tuple[Problem, Array, Array]:
        problem = inputs[0].problem(index)
        return problem, inputs[1], is_valid(problem, 2)

    def advance(state: State, job: tuple[Problem, Array, Array]) -> State:
        problem, rounding_error, valid = job
        state = step(state, problem, rounding_error)
        return state._replace(status=jnp.where(valid, state.status, Outcome.INVALID_INPUT))

    k = u.size
    start = init(jnp.zeros(k, u.dtype), jnp.eye(k, dtype=u.dtype))
    states = jax.tree.map(lambda a: jnp.broadcast_to(a, (total, *a.shape)), start)
    widths = functools.partial(plan.widths, Kernel.TYLER, size, batch_size=batch_size)
    states = drain_pooled(load, advance, (fixed, rounding_error), states, widths)
    rows = jnp.stack([states.row, states.row], axis=1)
    result = Result(states.value, rows, states.status, states.num_steps, states.residual)
    result = flag(result, jnp.array(True), fixed.problem(jnp.int32(0)).x, start.value, 2)
    joined = jnp.concatenate([result.value, states.root.reshape(total, -1)], axis=1)
    joined = attach_rule(source, joined, rows, (), _follow, plan)
    return result._replace(value=joined[:, :k]), joined[:, k:].reshape(total, k, k)


@programs.jit("plan")
def estimate_hr_median(data: Directions, resolution: Array, plan: Plan) -> tuple[Result, Array]:
    """The median of whitened data as a stack of one, and the matrix that whitens them fully."""
    result, roots = _solve(data, 1, jnp.max(resolution), plan, None)
    return result, roots[0]


def draw_hr_medians(
    job: QuantileJob, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[Result, Estimate]:
    """Posterior draws of the median, stacked as ``(count, 1)``, and the sample estimate."""
    if len(job.resolution) == 1:  # One column has no shape.
        return draw_quantiles(job, measure, count, plan, batch_size)
    chex.assert_shape(job.data.x, (len(job.resolution), measure.num_rows))
    draws = Draws(job.data.x, job.data.u[0], measure, job.atom_map)
    result, _ = _solve(draws, count, jnp.max(job.resolution), plan, batch_size)
    fitted, _ = estimate_hr_median(job.data, job.resolution, plan)
    return jax.tree.map(lambda a: a[:, None], result), Estimate(fitted, jnp.ones_like(draws.u))


def _follow(problem: Problem, change: Problem, joined: Array, _rows: Array, _: tuple[()]) -> Array:
    """The solution moves so as to stay a fixed point, with ``root`` stretched but never turned."""
    k = len(problem.u)
    value, root = joined[:k], joined[k:].reshape(k, k)

    def misfit(problem: Problem, shift: Array) -> Array:
        stretch = shift[k:].reshape(k, k)
        update = _update(problem, value + shift[:k], root + matmul(stretch, root))
        # The equations leave the scale of the root and its rotation free, so hold both at zero.
        idle = (stretch - stretch.T) / 2 + jnp.trace(stretch) / k * jnp.eye(k, dtype=root.dtype)
        shape = _rate(k) * update.excess + idle
        return jnp.concatenate([value + shift[:k] - update.value, shape.ravel()])

    still = jnp.zeros_like(joined)
    push = jax.jvp(lambda problem: misfit(problem, still), (problem,), (change,))[1]
    product = jax.linearize(functools.partial(misfit, problem), still)[1]
    shift = lax.custom_linear_solve(product, -push, _relax, _relax)
    return jnp.concatenate([shift[:k], matmul(shift[k:].reshape(k, k), root).ravel()])


def _relax(product: Callable[[Array], Array], b: Array) -> Array:
    """Solve by Richardson's iteration, which converges as the fixed-point iteration did."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        error = b - product(carry[1])
        return carry[0] + 1, carry[1] + error, jnp.max(jnp.abs(error))

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        allowed = jnp.finfo(b.dtype).eps ** 0.8 * jnp.max(jnp.abs(carry[1]))
        return (carry[0] < MAX_STEPS) & (carry[2] > allowed)

    return lax.while_loop(unfinished, advance, (jnp.int32(0), b, jnp.max(jnp.abs(b))))[1]
