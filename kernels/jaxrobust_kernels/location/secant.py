"""The fast path for posterior draws: a secant method that starts from shared curvature.

Draws lie close to the estimate under the mean weights, so its Hessian preconditions all of them.
A draw is certified when both its own secant step and a pessimistic bound on its error are small.
The method has no safeguards: what it cannot certify is left to the Newton solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import map_batches, select
from jaxrobust_kernels.linalg import invert, matmul
from jaxrobust_kernels.location import gradient
from jaxrobust_kernels.location.curvature import column_sum, hessian, row_terms
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.problem import Problem, shorten

MAX_COLUMNS = 2048  # The shared curvature is one k x k matrix.
MAX_STEPS = 16


class Guide(NamedTuple):
    """What all draws share. Lengths are in ``unit``, measured from ``origin``.

    Attributes:
        preconditioner: The inverse of the Hessian, averaged over where draws fall.
        sensitivity: The inverse of a lower estimate of the Hessian within ``radius``.
        allowed: The error allowed in each column, less what rounding may take.
    """

    origin: Array
    unit: Array
    preconditioner: Array
    sensitivity: Array
    radius: Array
    allowed: Array

    def local(self, x: Array) -> Array:
        """Points in these coordinates, none so remote that its powers overflow."""
        return shorten(x - self.origin[:, None], self.unit, 1 / float(jnp.finfo(x.dtype).eps))


class State(NamedTuple):
    """Draws in progress; ``value + direction`` is the best guess of each."""

    value: Array
    pull: Array
    direction: Array
    certified: Array
    num_steps: Array

    @property
    def done(self) -> Array:
        """Whether each draw is certified or given up."""
        return self.certified | (self.num_steps >= MAX_STEPS)


def make_guide(mean: Problem, origin: Array, lengths: Array, p: float) -> Guide:
    """Summarise the mean problem, whose weights are counts, around its solution ``origin``."""
    eps = jnp.finfo(origin.dtype).eps
    lengths = lengths + jnp.abs(origin)
    unit, size = jnp.max(lengths), mean.weights.sum()
    lengths, weights = lengths / unit, mean.weights / size
    wander = lengths / jnp.sqrt(size)
    radius = 3 * jnp.linalg.norm(wander)
    d = shorten(mean.x - origin[:, None], unit, 1 / float(eps))

    # Seen from anywhere within the radius, a row at distance r keeps (r / (r + radius))^3 of
    # its curvature; for p < 2 a draw also leaves the creases that the estimate sits in.
    distance = jnp.sqrt(column_sum(d * d))[0]
    faded = weights * (distance / (distance + radius)) ** 3
    clear = d if p >= 2 else jnp.where(d < 0, -1, 1) * jnp.maximum(jnp.abs(d), wander[:, None])

    def inverse_hessian(case: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        terms = row_terms(case[0], case[1], case[2][:, None], p)
        return invert(hessian(terms)), jnp.sum(weights[None] * jnp.abs(terms.score), axis=1)

    cases = jnp.stack([d, clear]), jnp.stack([weights, faded]), jnp.stack([wander, eps * wander])
    (preconditioner, sensitivity), (_, magnitude) = lax.map(inverse_hessian, cases)
    # For large p the estimate may sit on ridges, whose curvature a draw leaves behind too.
    sensitivity *= max(1, p / 4)
    rounding = eps * (magnitude + jnp.abs(mean.u)) + jnp.finfo(origin.dtype).tiny / eps
    rounding = jnp.linalg.norm(sensitivity * rounding[None], axis=1)
    tolerance = eps**0.65  # 3e-5 in float32. The step taken after the test gains more.
    return Guide(origin, unit, preconditioner, sensitivity, radius, tolerance * lengths - rounding)


def step(state: State, pull_at: Callable[[Array], Array], guide: Guide) -> State:
    """One pass over the data: take the step, then choose the next by a one-pair BFGS update."""

    def dot(a: Array, b: Array) -> Array:
        return column_sum((a * b).T).T

    taken, value = state.direction, state.value + state.direction
    pull = pull_at(value)
    change = state.pull - pull
    curvature = dot(taken, change)
    shaped_change, shaped_pull = (matmul(a, guide.preconditioner) for a in (change, pull))
    along = dot(taken, pull) / curvature
    across = (shaped_pull - along * shaped_change) * (curvature / dot(change, shaped_change))
    direction = across + taken * (along - dot(change, across) / curvature)
    direction = jnp.where(curvature > 0, direction, shaped_pull)

    outside = jnp.maximum(jnp.sqrt(dot(value, value)) / guide.radius, 1)
    bound = jnp.abs(matmul(pull, guide.sensitivity)) * outside**3
    certified = jnp.all(jnp.maximum(bound, jnp.abs(direction)) <= guide.allowed[None], axis=1)
    num_steps = jnp.where(jnp.isnan(direction[:, 0]), MAX_STEPS, state.num_steps + 1)
    return State(value, pull, direction, certified, num_steps)


def solve(
    draws: Draws, guide: Guide, num_draws: int, p: float, batch_size: int | None
) -> tuple[Array, Array]:
    """The first ``num_draws`` draws, and which are certified. The others are starting points."""
    tiles = gradient.tile(draws, guide.local, p)

    def iterate(batch: gradient.Batch, state: State, stragglers: int) -> State:
        def advance(state: State) -> State:
            moved = step(state, lambda t: gradient.pull(tiles, batch, draws.u, t, p), guide)
            return select(state.done, state, moved)

        return lax.while_loop(lambda s: jnp.sum(~s.done) > stragglers, advance, state)

    def run(indices: Array) -> tuple[Array, Array]:
        batch, pull = gradient.load(draws, tiles, guide.local, indices, p)
        num_steps = jnp.full(len(indices), jnp.where(jnp.all(guide.allowed > 0), 0, MAX_STEPS))
        direction, no = matmul(pull, guide.preconditioner), jnp.zeros(len(indices), bool)
        stragglers = len(indices) // 8
        state = iterate(
            batch, State(jnp.zeros_like(pull), pull, direction, no, num_steps), stragglers
        )
        if stragglers:
            _, slow = lax.top_k((~state.done).astype(jnp.float32), stragglers)
            rest = iterate(batch.take(slow), jax.tree.map(lambda a: a[slow], state), 0)
            state = jax.tree.map(lambda a, b: a.at[slow].set(b), state, rest)
        near = jnp.sum(state.value**2, axis=1) <= (3 * guide.radius) ** 2
        guess = jnp.where(near[:, None], state.value, 0)
        offset = select(state.certified, state.value + state.direction, guess)
        return guide.origin[None] + guide.unit * offset, state.certified

    return map_batches(run, num_draws, batch_size or gradient.default_batch_size(draws, p))
