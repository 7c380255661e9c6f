"""The fast path for posterior draws: a secant method that starts from shared curvature.

Draws lie close to the estimate under the mean weights, so its Hessian preconditions all of them.
A draw is certified when both its own secant step and a pessimistic bound on its error are small.
On tied data many draws sit on one row. The draws then start there, and the first gradient tests it.
The method has no safeguards: what it cannot certify is left to the Newton solver.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.batching import map_batches, select, step_until
from jaxrobust_kernels.location import gradient
from jaxrobust_kernels.location.curvature import hessian, row_terms
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.newton import NO_ROW
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.location.vectors import Vectors
from jaxrobust_kernels.numerics.linalg import invert
from jaxrobust_kernels.numerics.norms import shorten
from jaxrobust_kernels.numerics.reductions import column_max, column_sum, vector_sum
from jaxrobust_kernels.plan import Plan

MAX_COLUMNS = 2048  # The shared curvature is one k x k matrix.
MAX_STEPS = 16
_MAX_RADII = 1000
_TOLERANCE_SHARES = 0.5, 1
_HEAVY_TIE = 0.25  # The weight of equal rows, over the standard deviation of a draw's gradient.
_TIE_RADII = 0.5  # How far the origin moves to such rows.
_ROW_ROUNDINGS = 16  # For each unit of p: by how much a row's weight must exceed the gradient.

Vector = TypeVar("Vector", Array, Vectors)


class Guide(NamedTuple):
    """What all draws share. Lengths are in ``unit``, measured from ``origin``.

    Attributes:
        row: A row that lies at ``origin``, or ``NO_ROW``.
        preconditioner: The inverse of the Hessian, averaged over where draws fall.
        mean_inverse: The mean of its eigenvalues.
        sensitivity: The inverse of a lower estimate of the Hessian within ``radius``.
        allowed: The error allowed in each column, less what rounding may take.
    """

    origin: Array
    row: Array
    unit: Array
    preconditioner: Array
    mean_inverse: Array
    sensitivity: Array
    radius: Array
    allowed: Array

    def local(self, x: Array) -> Array:
        """Points in these coordinates, none so remote that its powers overflow."""
        return shorten(x - self.origin[:, None], self.unit, 1 / float(jnp.finfo(x.dtype).eps))


class State(NamedTuple):
    """A batch of draws in progress.

    Attributes:
        value: The next point to try, or the answer.
        direction: The step to ``value`` from the last point tried, the place of ``neg_gradient``.
        shaped: The preconditioner times ``neg_gradient``.
        progress: ``(1, batch)``: the steps taken or forgone, and ``MAX_STEPS`` more if certified.
    """

    value: Vectors
    direction: Vectors
    neg_gradient: Vectors
    shaped: Vectors
    progress: Array

    @property
    def done(self) -> Array:
        """Whether each draw is certified or given up."""
        return self.progress[0] >= MAX_STEPS

    @property
    def outcome(self) -> Array:
        """``value``, and below it the steps that certified it."""
        return jnp.concatenate([*self.value.parts, self.progress - MAX_STEPS])


def tolerance(dtype: DTypeLike) -> float:
    """The error, in spreads, that a certificate allows: 3e-5 in float32. A last step gains more."""
    return float(jnp.finfo(dtype).eps) ** 0.65


def make_guide(
    mean: Problem,
    size: Array,
    origin: Array,
    lengths: Array,
    p: float,
    limits: Limits = DEFAULT_LIMITS,
) -> Guide:
    """Summarise the mean problem, of ``size`` observations, around its solution ``origin``."""
    eps = jnp.finfo(origin.dtype).eps
    lengths = lengths + jnp.abs(origin)
    unit = jnp.max(lengths)
    lengths, weights = lengths / unit, mean.weights / mean.weights.sum()
    wander = lengths / jnp.sqrt(size)
    radius = 3 * jnp.linalg.norm(wander)
    # For p > 2, a row has no curvature in the coordinates that it shares with the origin.
    farthest = _TIE_RADII * radius * unit * (p <= 2)
    origin, row = _to_tied_row(mean.x, weights, origin, farthest, size)

    def inverse_hessian(lower: Array) -> tuple[Array, Array]:
        # Seen from anywhere within the radius, a row at distance r keeps (r / (r + radius))^3 of
        # its curvature; for p < 2 a draw also leaves the creases that the estimate sits in.
        d = shorten(mean.x - origin[:, None], unit, 1 / float(eps))
        distance = jnp.sqrt(column_sum(d * d))[0]
        faded = jnp.where(lower, weights * (distance / (distance + radius)) ** 3, weights)
        faded *= distance > 0  # ``step`` allows for the rows at the origin.
        if p < 2:
            d = jnp.where(d < 0, -1, 1) * jnp.maximum(jnp.abs(d), lower * wander[:, None])
        terms = row_terms(d, faded, jnp.where(lower, eps * wander, wander)[:, None], p)
        parts = jnp.stack([terms.diagonal, weights[None] * jnp.abs(terms.score)])
        diagonal, magnitude = parts.sum(axis=2)
        return invert(hessian(terms, diagonal)), magnitude

    (preconditioner, sensitivity), (_, magnitude) = lax.map(inverse_hessian, jnp.arange(2) == 1)
    # For large p the estimate may sit on ridges, whose curvature a draw leaves behind too.
    sensitivity *= max(1, p / 4)
    rounding = eps * (magnitude + jnp.abs(mean.u)) + jnp.finfo(origin.dtype).tiny / eps
    rounding = jnp.linalg.norm(sensitivity * rounding[None], axis=1)
    allowed = limits.threshold(tolerance(origin.dtype), *_TOLERANCE_SHARES) * lengths - rounding
    mean_inverse = vector_sum(jnp.diagonal(preconditioner)) / len(origin)
    return Guide(origin, row, unit, preconditioner, mean_inverse, sensitivity, radius, allowed)


def _to_tied_row(
    x: Array, weights: Array, origin: Array, farthest: Array, size: Array
) -> tuple[Array, Array]:
    """The nearest row and its number, if draws will pile up on it; else ``origin`` and no row."""
    distances = column_max(jnp.abs(x - origin[:, None]))[0]
    row = jnp.argmin(jnp.where(weights > 0, distances, jnp.inf)).astype(jnp.int32)
    tied = jnp.sum(jnp.where(column_max(jnp.abs(x - x[:, row, None]))[0] == 0, weights, 0))
    near = distances[row] <= jnp.where(tied * jnp.sqrt(size) >= _HEAVY_TIE, farthest, 0)
    return jnp.where(near, x[:, row], origin), jnp.where(near, row, NO_ROW)


def bfgs_direction(
    taken: Vector,
    neg_gradient: Vector,
    shaped: Vector,
    change: Vector,
    shaped_change: Vector,
    dot: Callable[[Vector, Vector], Array],
) -> tuple[Vector, Array]:
    """The step of a one-pair BFGS update, and whether the pair has the curvature that it needs.

    ``change`` is that of the gradient along the step ``taken``. ``shaped`` and ``shaped_change``
    are ``neg_gradient`` and ``change`` times a preconditioner, whose scale does not matter.
    """
    curvature = dot(taken, change)
    along, scale = dot(taken, neg_gradient) / curvature, 1 / dot(change, shaped_change)
    across = (shaped - shaped_change * along) * scale
    return across * curvature + taken * (along - dot(change, across)), curvature > 0


def step(
    state: State, gradient_at: Callable[[Vectors], Vectors], tied: Array, guide: Guide
) -> State:
    """One pass over the data: try the point, then step on by a one-pair BFGS update."""
    taken, value = state.direction, state.value
    neg_gradient = gradient_at(value)
    shaped, bound = (
        neg_gradient.transformed(guide.preconditioner),
        neg_gradient.transformed(guide.sensitivity),
    )
    change, shaped_change = state.neg_gradient - neg_gradient, state.shaped - shaped
    # Rows at the origin add a curvature of weight over distance, but none along the radius.
    squared = value.dot(value)
    inverse = lax.rsqrt(squared)
    radial, kept = value * inverse, 1 / (1 + guide.mean_inverse * tied * inverse)

    def damped(a: Vectors) -> Vectors:
        return a * kept + radial * ((1 - kept) * radial.dot(a))

    plain = damped(shaped)
    direction, curved = bfgs_direction(
        taken, neg_gradient, plain, change, damped(shaped_change), Vectors.dot
    )
    direction = select(curved, direction, plain)

    outside = jnp.maximum(squared * guide.radius**-2, 1)
    bound *= outside * jnp.sqrt(outside)
    certified = bound.within(guide.allowed) & direction.within(guide.allowed)
    progress = state.progress + jnp.where(certified, 1 + MAX_STEPS, 1)
    # Far out, the powers of the distances overflow and leave a gradient of zero.
    lost = jnp.isnan(direction.parts[0][:1]) | ~(outside <= _MAX_RADII**2)
    progress = jnp.where(state.done[None], state.progress, jnp.where(lost, MAX_STEPS, progress))
    # Nothing else of a finished draw is read again.
    value = select(state.done[None] | lost, value, value + direction)
    return State(value, direction, neg_gradient, shaped, progress)


def solve(
    draws: Draws,
    guide: Guide,
    num_draws: int,
    p: float,
    batch_size: int,
    plan: Plan,
    limits: Limits = DEFAULT_LIMITS,
) -> tuple[Array, Array, Array]:
    """The first ``num_draws`` draws, the steps that certified each, and the row that each is on.

    A draw with neither such steps nor a row is only a starting point.
    """
    tiles = gradient.tile(draws, guide.local, p, plan)
    forgone = 0 if limits.max_steps is None else jnp.maximum(MAX_STEPS - limits.max_steps, 0)

    def iterate(batch: gradient.Batch, state: State, stragglers: int) -> State:
        gradient_at = functools.partial(gradient.negative_gradient, tiles, batch, draws.u, p=p)
        return step_until(lambda s: step(s, gradient_at, batch.tied, guide), state, stragglers)

    def run(indices: Array) -> tuple[Array, Array, Array]:
        batch, neg_gradient = gradient.load(draws, tiles, guide.local, indices, p)
        # The weight at the origin cancels as much of the gradient's dual norm as it can.
        size, tied = neg_gradient.dual_norm(p), batch.tied
        margin = _ROW_ROUNDINGS * p * jnp.finfo(tied.dtype).eps
        on_row = (size + margin <= tied) & (guide.row < draws.x.shape[1])
        neg_gradient *= jnp.where(size > tied, 1 - tied / size, 0)
        shaped = neg_gradient.transformed(guide.preconditioner)
        progress = jnp.where(on_row | ~jnp.all(guide.allowed > 0), MAX_STEPS, forgone).astype(
            tied.dtype
        )
        stragglers = len(indices) // gradient.STRAGGLER_SHARE
        with jax.named_scope("secant_passes"):
            state = iterate(
                batch, State(shaped, shaped, neg_gradient, shaped, progress), stragglers
            )
        outcome = state.outcome
        if stragglers:
            _, slow = lax.top_k(-state.progress[0], stragglers)
            few = gradient.take(draws, tiles, batch, indices, slow)
            rest = iterate(few, jax.tree.map(lambda a: a[:, slow], state), 0)
            outcome = outcome.at[:, slow].set(rest.outcome)
        offset, steps = outcome[:-1], outcome[-1]
        usable = (steps[None] > 0) | (column_sum(offset**2) <= (3 * guide.radius) ** 2)
        values = guide.origin[None] + guide.unit * jnp.where(usable, offset, 0).T
        return values, steps, jnp.where(on_row[0], guide.row, NO_ROW)

    return map_batches(run, num_draws, batch_size)
