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

from jaxrobust_kernels.batching import drain, even_size, on_cpu, select
from jaxrobust_kernels.location import gradient
from jaxrobust_kernels.location.curvature import column_sum, hessian, matmul, row_terms
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.problem import Problem, shorten
from jaxrobust_kernels.weights import row_weights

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
    done: Array
    num_steps: Array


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
        # A direction of ones keeps narrow columns at their true scale, as the passes do.
        terms = row_terms(case[0], case[1], jnp.ones_like(origin), case[2][:, None], p)
        matrix = hessian(terms)
        scale = lax.rsqrt(jnp.diag(matrix))
        scale = scale[:, None] * scale[None]
        magnitude = jnp.sum(weights[None] * jnp.abs(terms.score), axis=1)
        return scale * jnp.linalg.inv(scale * matrix), magnitude

    cases = jnp.stack([d, clear]), jnp.stack([weights, faded]), jnp.stack([wander, eps * wander])
    (preconditioner, sensitivity), (_, magnitude) = lax.map(inverse_hessian, cases)
    rounding = eps * (magnitude + jnp.abs(mean.u))
    rounding = jnp.linalg.norm(sensitivity * rounding[None], axis=1)
    # 3e-5 in float32, and less where the posterior itself is narrow.
    tolerance = eps**0.65 * jnp.clip(100 / jnp.sqrt(size), 0.1, 1)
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
    num_steps = state.num_steps + 1
    done = certified | (num_steps >= MAX_STEPS) | jnp.isnan(direction[:, 0])
    return State(value, pull, direction, certified, done, num_steps)


def solve(draws: Draws, guide: Guide, num_draws: int, p: float, batch_size: int | None) -> State:
    """Run the fast path on the first ``num_draws`` of ``draws``."""
    (k, n), dtype = draws.x.shape, draws.x.dtype
    size, default_size = _tiling(draws, p)
    tiles = jnp.arange(-(-n // size))
    rows = tiles[:, None] * size + jnp.arange(size)[None]
    x = jnp.take(guide.local(draws.x), rows, axis=1, mode="clip").swapaxes(0, 1)
    counts = None if draws.counts is None else jnp.take(draws.counts, rows, mode="clip")
    scores = jax.vmap(gradient.scores_and_ones, (0, None))(x, p)

    def load(indices: Array, batch: State) -> tuple[State, Callable[[State], State]]:
        numbers = draws.first + indices

        def start(tile: tuple[Array, Array | None, Array]) -> tuple[Array, Array]:
            number, tile_counts, tile_scores = tile
            rows = number * size + jnp.arange(size)
            make = jax.vmap(lambda draw: row_weights(draws.seed, draw, rows, tile_counts, dtype))
            weights = make(numbers)
            if n % size:
                weights = jnp.where((rows < n)[None], weights, 0)
            return weights, matmul(weights, tile_scores.T)

        weights, sums = lax.map(start, (tiles, counts, scores))
        sums = sums.sum(0)
        if draws.prior is not None:
            atoms, sticks = jax.vmap(draws.prior.measure, (None, 0))(draws.seed, numbers)
            atoms = jax.vmap(guide.local)(atoms)

            def atom_sums(t: Array) -> Array:
                terms = jax.vmap(gradient.scores_and_ones, (0, None))(atoms - t[:, :, None], p)
                return jnp.sum(sticks[:, None] * terms, axis=2)

            sums += atom_sums(jnp.zeros_like(batch.value))

        def pull_at(t: Array) -> Array:
            pull = lax.map(lambda tile: gradient.pull(*tile, t, p), (x, weights)).sum(0)
            if draws.prior is not None:
                pull += atom_sums(t)[:, :k]
            return pull / sums[:, k:] + draws.u[None]

        pull = sums[:, :k] / sums[:, k:] + draws.u[None]
        fresh = batch._replace(pull=pull, direction=matmul(pull, guide.preconditioner))
        return select(batch.num_steps == 0, fresh, batch), lambda s: step(s, pull_at, guide)

    zeros, no = jnp.zeros((num_draws, k), dtype), jnp.zeros(num_draws, bool)
    hopeless = ~jnp.all(guide.allowed > 0)
    states = State(zeros, zeros, zeros, no, no | hopeless, jnp.zeros(num_draws, jnp.int32))
    return drain(load, states, batch_size or default_size)


def _tiling(draws: Draws, p: float) -> tuple[int, int]:
    """Rows in a tile and draws in a batch, so that one tile's work fits the device's cache."""
    k, n = draws.x.shape
    most_rows, work, memory = (4096, 2**18, 2**25) if on_cpu() else (2**15, 2**25, 2**28)
    size = even_size(n, most_rows)
    atoms = 0 if draws.prior is None else draws.prior.num_atoms * k
    width = size * (1 if p == 2 else max(1, k // 4)) + atoms + k
    return size, max(1, min(work // width, memory // n))
