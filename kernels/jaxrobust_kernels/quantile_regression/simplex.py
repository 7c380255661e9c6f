"""Descent from vertex to vertex of a weighted check loss (Barrodale and Roberts, 1973).

A vertex is a fit through k rows. A step frees one of them and follows that edge, past any rows
that leave the loss still falling, to a row that takes its place. Residuals are carried along, and
each step adds noise to them of the size of its own rounding. Ties therefore never last, and
degenerate vertices need no rule of their own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul

FREE = -1
"""Stands for a row, in a place of the vertex that holds a coordinate fixed instead."""

ROUNDINGS = 32
"""A row that moves by fewer roundings than this along an edge is taken to stay where it is."""


class Folded(NamedTuple):
    """Rows that are taken to stay on their sides of the fit, so that their loss is linear.

    Attributes:
        neg_gradient: ``(k,)``: the sum of their predictors times their weighted ``scores``.
        scatter: About the sum of the squares of those terms, which sets the rounding.
    """

    neg_gradient: Array
    scatter: Array


class Problem(NamedTuple):
    """The loss ``sum_i weights[i] * max(costs[0] * r[i], -costs[1] * r[i])`` of residuals ``r``.

    Attributes:
        x: ``(k, n)``: whitened predictors, each row of the data scaled to length one.
        costs: The level, and one minus the level.
        dither: ``(n,)`` arbitrary distinct numbers between -1 and 1.
        folded: Further rows, if there are any.
    """

    x: Array
    weights: Array
    costs: Array
    dither: Array
    folded: Folded | None = None


class State(NamedTuple):
    """A vertex.

    Attributes:
        rows: ``(k,)``: the rows that it passes through, or ``FREE``.
        matrix: Their predictors, one row each.
        inverse: Its inverse, whose columns are the edges.
        residuals: ``(n,)``; zero at ``rows`` and nowhere else.
        shift: The change in the coefficients since ``init``.
        path: The length of the way there, to which the residuals' rounding is proportional.
        slack: ``(k,)``: the slope along each edge that was put down to rounding.
        optimal: Whether no edge leads down.
        unbounded: Whether one leads down for ever, which only folded rows can make it do.
    """

    rows: Array
    matrix: Array
    inverse: Array
    residuals: Array
    shift: Array
    path: Array
    slack: Array
    num_steps: Array
    optimal: Array
    unbounded: Array


def length(a: Array) -> Array:
    """The 2-norm along the first axis, free of overflow."""
    largest = jnp.maximum(jnp.abs(a).max(axis=0), jnp.finfo(a.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((a / largest[None]) ** 2, axis=0))


def scores(residuals: Array, costs: Array) -> Array:
    """The slope of the check loss at each residual, and zero at its kink."""
    return jnp.where(residuals > 0, costs[0], jnp.where(residuals < 0, -costs[1], 0))


def init(problem: Problem, residuals: Array, rows: Array, num_steps: Array) -> State:
    """The vertex through ``rows``, from the ``residuals`` of a nearby fit, none of them zero."""
    identity = jnp.eye(len(rows), dtype=residuals.dtype)
    matrix = jnp.where((rows == FREE)[:, None], identity, problem.x.T[rows])
    inverse = jnp.linalg.inv(matrix)
    usable = jnp.abs(inverse).max() * jnp.finfo(inverse.dtype).eps < 0.1
    matrix, inverse = (jnp.where(usable, a, identity) for a in (matrix, inverse))
    rows = jnp.where(usable, rows, FREE)
    shift = matmul(inverse, jnp.where(rows == FREE, 0, residuals[rows]))
    residuals = _move(residuals, matmul(shift, problem.x), problem.dither)
    residuals = residuals.at[rows].set(0, mode="drop", wrap_negative_indices=False)
    slack, no = jnp.zeros_like(shift), jnp.array(False)
    return State(rows, matrix, inverse, residuals, shift, length(shift), slack, num_steps, no, no)


def _move(residuals: Array, change: Array, dither: Array) -> Array:
    return (residuals - change) + jnp.finfo(change.dtype).eps * dither * change


def usual_steps(k: int) -> int:
    """More steps than most solves with ``k`` coefficients take."""
    return 40 + 20 * k


def step(state: State, problem: Problem) -> State:
    """Follow the steepest edge down. If there is none, stay and set ``optimal``."""
    x, weights, costs, dither, folded = problem
    rows, matrix, inverse, residuals = state[:4]
    eps, places = jnp.finfo(x.dtype).eps, jnp.arange(len(rows))

    terms = weights * scores(residuals, costs)
    neg_gradient, scatter = matmul(x, terms), jnp.sum(terms**2)
    if folded is not None:
        neg_gradient, scatter = neg_gradient + folded.neg_gradient, scatter + folded.scatter
    gains = matmul(neg_gradient, inverse)
    gains += matmul(neg_gradient - matmul(gains, matrix), inverse)
    held = jnp.where(rows == FREE, 0, weights[rows])
    descents = jnp.abs(gains) - held * jnp.where(gains > 0, costs[1], costs[0])
    lengths = jnp.sqrt(jnp.sum(inverse**2, axis=0))
    # The allowance starts at the rounding of the weights. It grows, to end a walk to and fro
    # along a level edge.
    noise = eps * jnp.sqrt((scatter + jnp.sum(neg_gradient**2)) / len(rows))
    slack = noise * lengths * (0.5 + state.num_steps / usual_steps(len(rows)))
    merits = jnp.where(descents > slack, descents / lengths, -1)
    merits = jnp.where(
        jnp.any(rows == FREE), jnp.where(rows == FREE, descents / lengths, -1), merits
    )
    place, optimal = jnp.argmax(merits), jnp.max(merits) < 0

    here = places == place
    edge = inverse[:, place]
    edge += matmul(inverse, here - matmul(matrix, edge))
    direction = edge * jnp.where(gains[place] > 0, 1, -1) / lengths[place]
    speeds = matmul(direction, x)
    speeds = jnp.where((jnp.abs(speeds) > ROUNDINGS * eps) & (residuals != 0), speeds, 0)
    row, distance = _search(residuals, speeds, weights, merits[place])

    moves = ~optimal & jnp.isfinite(distance)
    distance, here = jnp.where(moves, distance, 0), here & moves
    index = jnp.arange(len(residuals))
    freed = jnp.where(gains[place] > 0, -distance, distance) / lengths[place]
    residuals = _move(residuals, distance * speeds, dither)
    residuals = jnp.where(index == rows[place], freed, residuals)
    image = matmul(x[:, row], inverse)
    edge /= jnp.sum(x[:, row] * edge)
    updated = jnp.where(here[None], edge[:, None], inverse - edge[:, None] * image[None])
    return State(
        jnp.where(here, row, rows),
        jnp.where(here[:, None], x[:, row][None], matrix),
        jnp.where(moves, updated, inverse),
        jnp.where(moves & (index == row), 0, residuals),
        state.shift + distance * direction,
        state.path + distance,
        slack,
        state.num_steps + ~optimal,
        optimal,
        ~optimal & ~moves & (folded is not None),
    )


def _search(residuals: Array, speeds: Array, weights: Array, descent: Array) -> tuple[Array, Array]:
    """A row near the lowest point of an edge, with the loss falling all the way, and its distance.

    Bisection finds the leading bits of the distance. The rest would save few steps.
    """
    distances, kinks = residuals / speeds, weights * jnp.abs(speeds)
    distances = jnp.where((distances > 0) & (kinks > 0), distances, jnp.inf)
    info = jnp.finfo(distances.dtype)
    keys = lax.bitcast_convert_type(distances, f"int{info.bits}")
    last = jnp.max(jnp.where(distances < jnp.inf, keys, 0))

    def refine(halvings: Array, low: Array) -> Array:
        middle = low + (last >> halvings)
        return jnp.where(jnp.sum(jnp.where(keys < middle, kinks, 0)) < descent, middle, low)

    low = lax.fori_loop(1, info.nexp + 3, refine, jnp.zeros_like(last))
    ahead = jnp.where(keys >= low, distances, jnp.inf)
    distance = jnp.min(ahead)
    return jnp.max(jnp.where(ahead == distance, jnp.arange(len(keys), dtype="int32"), 0)), distance
