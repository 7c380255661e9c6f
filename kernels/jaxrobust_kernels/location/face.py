"""The set of minimisers for the maximum norm: its centre, and how that moves with the data.

A row's norm is the largest of ``2k`` pieces, its differences with both signs. Where two pieces tie
for the lead, the row is a *ridge* that links their columns. The ridges at a minimiser usually pin
every column. Any linked group that they leave free can slide, and is put at its analytic centre:
the point with the largest weighted sum of the logarithms of the other pieces' gaps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.location.newton import NO_ROW, tolerance
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.linalg import invert, matmul
from jaxrobust_kernels.numerics.reductions import column_max, column_sum

_MAX_STEPS = 30


def both_signs(a: Array) -> Array:
    """``(k, n)`` differences as their ``(2k, n)`` pieces."""
    return jnp.concatenate([a, -a])


def difference(a: Array) -> Array:
    """The transpose of ``both_signs``."""
    return a[: len(a) // 2] - a[len(a) // 2 :]


def gaps(x: Array, value: Array) -> Array:
    """How far each piece lies below its row's norm. Remote rows keep the digits of ``value``."""
    pieces = (both_signs(x) - column_max(jnp.abs(x))) - both_signs(value[:, None])
    return column_max(pieces) - pieces


class _Face(NamedTuple):
    """The pieces that lead at a minimiser, in rows that have weight.

    Attributes:
        leads: ``(2k, n)``, one for those pieces and zero for the rest.
        score: ``(k, n)``, the mean gradient of each row's leading pieces.
        free: ``(k, k)``, the projection onto the moves that keep every ridge.
        length: The unit of the gaps.
    """

    leads: Array
    score: Array
    free: Array
    length: Array

    @staticmethod
    def at(problem: Problem, value: Array, lengths: Array) -> "_Face":
        k, length = len(value), jnp.max(lengths) + jnp.max(jnp.abs(value))
        near = gaps(problem.x, value) <= tolerance(value.dtype) * length
        leads = (near & (problem.weights[None] > 0)).astype(value.dtype)
        # Pieces that tie move together, and so do their negatives.
        linked = matmul(leads, leads.T) + jnp.eye(2 * k, dtype=value.dtype)
        linked = jnp.sign(linked + jnp.roll(linked, k, axis=(0, 1)))
        linked = lax.fori_loop(0, (2 * k).bit_length(), lambda _, a: jnp.sign(matmul(a, a)), linked)
        free = difference(linked)[:, :k] / linked[:k].sum(axis=1, keepdims=True)
        return _Face(leads, difference(leads) / jnp.maximum(column_sum(leads), 1), free, length)

    def nearness(self, problem: Problem, value: Array) -> Array:
        """The reciprocal gaps of the pieces that do not lead."""
        apart = (self.leads == 0) & (problem.weights[None] > 0)
        return jnp.where(apart, self.length / gaps(problem.x, value), 0)

    def slope(self, problem: Problem) -> Array:
        """The way down among the free moves, or zero where they are level to within rounding."""
        slope = matmul(self.free, matmul(self.score, problem.weights) + problem.u)
        return jnp.where(jnp.abs(slope) <= 2 * jnp.finfo(slope.dtype).eps, 0, slope)

    def closing(self, change: Array) -> Array:
        """How far each gap closes when the rows' differences change by ``change``."""
        return both_signs(change) - column_sum(self.score * change)

    def push(self, forces: Array) -> Array:
        """The transpose of ``closing``, summed over the rows."""
        return jnp.sum(difference(forces) - self.score * column_sum(forces), axis=1)

    def curvature(self, springs: Array) -> Array:
        """The ``(k, k)`` stiffness of ``springs`` on the gaps."""
        k = len(self.free)
        cross = matmul(difference(springs) - self.score * column_sum(springs) / 2, self.score.T)
        return jnp.diag(jnp.sum(springs[:k] + springs[k:], axis=1)) - cross - cross.T

    def slide(self, springs: Array, space: Array, force: Array) -> Array:
        """The move within ``space``, all or part of ``free``, at which springs balance a force."""
        k, matrix = len(force), matmul(matmul(space, self.curvature(springs)), space)
        # Linked columns share one diagonal entry, which fills in the moves outside the space.
        filling = matmul(jnp.abs(space), jnp.diag(matrix))
        rest = (jnp.eye(k, dtype=space.dtype) - space) * jnp.where(filling > 0, filling, 1)[None]
        return matmul(space, matmul(invert(matrix + rest), matmul(space, force)))


class _Walk(NamedTuple):
    steps_left: Array
    value: Array


def descend(problem: Problem, value: Array, lengths: Array) -> Array:
    """Follow edges, too gentle for the interior-point method, down to the ridges that end them."""

    def advance(walk: _Walk) -> _Walk:
        left, value = walk
        face = _Face.at(problem, value, lengths)
        slope = face.slope(problem)
        strain = jnp.max(face.closing(-slope[:, None]) * face.nearness(problem, value))
        move = jnp.where(strain > 0, face.length * (slope / strain), 0)
        return _Walk(jnp.where(strain > 0, left - 1, 0), value + move)

    start = _Walk(jnp.int32(len(value)), value)
    return lax.while_loop(lambda walk: walk.steps_left > 0, advance, start).value


def centre(problem: Problem, value: Array, lengths: Array) -> tuple[Array, Array]:
    """Move a minimiser to the centre of the set of them. Also returns the row it is, if any."""
    x, weights, u = problem
    face, k = _Face.at(problem, value, lengths), len(value)
    level = face.slope(problem) == 0
    space = jnp.where(level[:, None] & level[None], face.free, 0)

    def advance(walk: _Walk) -> _Walk:
        left, value = walk
        nearness = face.nearness(problem, value)
        forces = weights[None] * nearness
        # The difference of a column's two forces, written so that a narrow column keeps its digits.
        product = forces[:k] * nearness[k:]
        net = product * (2 * (x - value[:, None]) / face.length)
        net = jnp.where(product > 0, net, difference(forces))
        force = jnp.sum(net - face.score * column_sum(forces), axis=1)
        move = face.slide(forces * nearness, space, force)
        strain = jnp.max(face.closing(-move[:, None]) * nearness)
        move *= face.length / jnp.maximum(strain / 0.7, 1)
        settled = jnp.all(jnp.abs(move) <= tolerance(x.dtype) * (lengths + jnp.abs(value)))
        left = jnp.where(settled | jnp.isnan(strain), 0, left - 1)
        return _Walk(left, value + jnp.nan_to_num(move))

    start = _Walk(jnp.where(jnp.any(space != 0), _MAX_STEPS, 0), value)
    value = lax.while_loop(lambda walk: walk.steps_left > 0, advance, start).value

    # Moving into a column's range shortens every difference, and leaves a constant column alone.
    counted = weights[None] > 0
    low, high = jnp.where(counted, x, jnp.inf).min(1), jnp.where(counted, x, -jnp.inf).max(1)
    value = jnp.where(u == 0, jnp.clip(value, low, high), value)
    distances = jnp.where(counted, column_max(jnp.abs(x - value[:, None])), jnp.inf)[0]
    row = jnp.argmin(distances).astype(jnp.int32)
    on_row = distances[row] <= tolerance(x.dtype) * face.length / 2
    return jnp.where(on_row, x[:, row], value), jnp.where(on_row, row, NO_ROW)


def follow(problem: Problem, change: Array, value: Array, lengths: Array) -> Array:
    """How the centre moves when the rows do: it keeps its ridges, and stays central."""
    face = _Face.at(problem, value, lengths)
    ridges = face.leads * (column_sum(face.leads) > 1)
    force = face.push(ridges * face.closing(change))
    pinned = matmul(invert(face.curvature(ridges) + face.free), force)
    springs = problem.weights[None] * face.nearness(problem, value) ** 2
    force = face.push(springs * face.closing(change - pinned[:, None]))
    return pinned + face.slide(springs, face.free, force)
