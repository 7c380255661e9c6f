"""The fast path for a wide ``Table``: Weiszfeld's iteration on the shares of its rows.

A step is one pass, which measures the rows' distances from the point. With ``d_i = x_i - t`` and
``c_i = w_i / |d_i|``, the negative gradient is ``sum_i c_i d_i + u``, and the point's own shares
have ``sum_i a_i d_i + b u = 0``. So the gradient is ``sum(c)`` times the change that a step makes
in the shares, applied to the ``d_i`` and ``u``, and their lengths bound it. The certificate is that
of ``weiszfeld.py``.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.location import weiszfeld
from jaxrobust_kernels.location.blocks import Block, Table
from jaxrobust_kernels.location.limits import Limits
from jaxrobust_kernels.location.span import Combination, Survey, added, weiszfeld_step
from jaxrobust_kernels.numerics.arrays import Array, anywhere, each, iterate, namespace, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.pairs import Pair
from jaxrobust_kernels.numerics.reductions import over_vmaps

_LEAST_GRADIENT = 8  # In roundings. Below this, its bound may get no smaller.
_COSINE_ROUNDINGS = 16
_MOST_RELAXATION = 2
_STEADY, _PATIENCE = 0.95, 4  # A ratio that counts as no change, after so many steps.
_LEAST_SIZE = 0.25  # Of the median size. A smaller row must not draw the first point onto itself.


class Steps(NamedTuple):
    """Answers at ``m`` directions: the last iterates, which are NaN only for bad input.

    Attributes:
        residual: A bound on the norm of the mean gradient before the last step.
    """

    point: Combination
    certified: Array
    num_steps: Array
    residual: Array


class _State(NamedTuple):
    """Vectors of n + 1 entries hold the rows' shares and then that of ``u``.

    Attributes:
        trial: The next point to try.
        target: Where the last point led without acceleration.
        change: From that point to there.
        gaps: The squared distances within pairs of rows, which the first pass measures.
    """

    found: Steps
    trial: Array
    target: Array
    change: Array
    nearest: Array
    gaps: Array
    done: Array


class _Pairs(NamedTuple):
    """Each present row of the first half, with one of the second; ``real`` unless spare."""

    first: Array
    second: Array
    real: Array

    @staticmethod
    def of(weights: Array) -> "_Pairs":
        xp = namespace(weights)
        order, half = xp.argsort(~(weights > 0), stable=True), (weights > 0).sum() // 2
        index = xp.arange(max(len(weights) // 2, 1))
        return _Pairs(order[index], order[index + half], index < half)


@anywhere()
def attempt(table: Table, rows: Survey, limits: Limits) -> Steps:
    """Try each direction in turn."""
    xp, index = namespace(table), np.arange(table.num_directions)

    def one(direction: Array) -> Steps:
        return _solve(table, rows, direction, limits)

    return each(one, index) if xp is np else lax.map(one, index)


def _solve(table: Table, rows: Survey, direction: Array, limits: Limits) -> Steps:
    xp, pairs, info = namespace(table), _Pairs.of(rows.weights), jnp.finfo(table.dtype)
    usual = int(weiszfeld.MAX_STEPS * info.nmant)
    most = xp.minimum(limits.steps(usual), usual)

    def step(state: _State) -> tuple[_State, Array]:
        following = _step(
            state, *_measure(table, rows, pairs, state, direction), rows, pairs, limits
        )
        if xp is np:
            return following, following.done
        following = select(operand(state.done), state, following)
        return following, ~over_vmaps(~following.done)

    # Where the rows are mostly noise, as updates are, this is a step from the origin for nothing.
    least, zero = _LEAST_SIZE * rows.median, 0 * rows.unit
    shares = rows.weights * xp.where(rows.sizes > least, least / rows.sizes, 1)
    shares = weiszfeld.trimmed(shares, rows.sizes, rows.median)
    start, no = xp.append(shares, zero), zero > 0
    found = Steps(Combination(shares, zero), no, xp.zeros((), np.int32), zero + xp.inf)
    nearest = xp.where(rows.weights > 0, abs(rows.sizes - rows.median), xp.inf).argmin()
    gaps = xp.zeros(len(pairs.real), table.dtype)
    return iterate(xp, step, _State(found, start, start, 0 * start, nearest, gaps, no), most).found


def _measure(
    table: Table, rows: Survey, pairs: _Pairs, state: _State, direction: Array
) -> tuple[Array, Array]:
    """One pass: the squared lengths of each ``d_i`` and of ``u``, and the pairs' gaps."""
    xp, first = namespace(table), state.found.num_steps == 0
    first = first if xp is np else over_vmaps(first)

    def add(sums: tuple[Pair, Pair], block: Block) -> tuple[Pair, Pair]:
        d = block.x
        point, length = matmul(state.trial[:-1], d), 0 * rows.unit
        if block.u is not None:
            u = block.u[direction]
            point, length = point + state.trial[-1] * u, _squares(u)

        def add_gaps() -> Pair:
            return added(sums[1], _squares(d[pairs.first] - d[pairs.second]))

        if xp is np:
            gaps = add_gaps() if first else sums[1]
        else:
            gaps = lax.cond(first, add_gaps, lambda: sums[1])
        return added(sums[0], xp.append(_squares(d - point[None]), length)), gaps

    own, paired = xp.zeros_like(state.trial), xp.zeros_like(state.gaps)
    start = Pair(own, own), Pair(paired, paired)
    squares, gaps = table.fold(add, start, functools.partial(rows.about, state.nearest))
    return squares.high + squares.low, xp.where(first, gaps.high + gaps.low, state.gaps)


def _squares(a: Array) -> Array:
    return np.vecdot(a, a) if isinstance(a, np.ndarray) else (a * a).sum(axis=-1)


def _step(
    state: _State, squares: Array, gaps: Array, rows: Survey, pairs: _Pairs, limits: Limits
) -> _State:
    xp, info, weights = namespace(squares), jnp.finfo(squares.dtype), rows.weights
    present, lengths = weights > 0, xp.sqrt(squares)
    distances = xp.where(present, lengths[:-1], xp.inf)
    plain = weiszfeld_step(distances, weights)
    distance, change = plain.stretch, xp.append(*plain) - state.trial
    gradient = (abs(change) * lengths).sum() / distance

    # A point is rounded in proportion to its distance from the row that it is formed about.
    rounding = weiszfeld.ROUNDINGS * info.eps * xp.maximum(distances[state.nearest] / distance, 1)
    usable = (distances**2 > info.tiny / info.eps**2).all() & xp.isfinite(gradient)

    def holds(radius: Any) -> Array:
        """Whether the minimiser is within so many times the harmonic mean distance."""
        shares = radius * plain.shares / (1 + radius * distance / distances) ** 2
        return usable & (gradient + rounding <= _least_curvature(shares, distances, gaps, pairs))

    radius = weiszfeld.certified_radius(squares.dtype, limits)
    aim = radius if limits.tolerance is None else xp.minimum(radius, limits.tolerance / 2)
    stalled = (gradient <= _LEAST_GRADIENT * info.eps) & (2 * gradient >= state.found.residual)
    # On the way to an answer that is a row, the distance falls and the gradient does not.
    closing = (distance < _STEADY * state.found.point.stretch) & (
        state.found.num_steps >= _PATIENCE
    )
    closing &= (gradient > _STEADY * state.found.residual) & (
        _STEADY * gradient < state.found.residual
    )
    done = holds(aim) | ~usable | stalled | closing

    # Wide rows are nearly orthogonal, and along its own direction a row has no curvature.
    relaxed = change / xp.maximum(1 - xp.append(plain.shares, 0 * distance), 1 / _MOST_RELAXATION)
    relaxed -= relaxed[:-1].sum() * state.trial
    target = state.trial + relaxed
    # Anderson's mixing with the last step then removes the slowest direction that they share.
    now, turn = relaxed * lengths, (relaxed - state.change) * lengths
    mixing = (now * turn).sum() / (turn * turn).sum()
    credible = (state.found.residual < weiszfeld.FAR_GRADIENT) & (gradient < state.found.residual)
    credible &= abs(mixing) < weiszfeld.MAX_ACCELERATION
    trial = target - xp.where(credible, mixing, 0) * (target - state.target)
    trial /= trial[:-1].sum()

    # A direction outside the ball has no quantile.
    point = jax.tree.map(lambda a: xp.where(squares[-1] < 1, a, xp.nan), plain)
    residual = xp.where(usable, gradient, xp.inf)
    found = Steps(point, holds(radius) & (squares[-1] < 1), state.found.num_steps + 1, residual)
    return _State(found, trial, target, relaxed, distances.argmin(), gaps, done)


def _least_curvature(shares: Array, distances: Array, gaps: Array, pairs: _Pairs) -> Array:
    """Two rows with shares a and b, an angle apart, give ``a b sin(angle)^2 / (a + b)``."""
    xp, eps = namespace(shares), jnp.finfo(shares.dtype).eps
    near, far = distances[pairs.first], distances[pairs.second]
    sides = (near / far + far / near) / 2
    cosines = abs(sides - gaps / near / far / 2) + _COSINE_ROUNDINGS * eps * sides
    bounds = (1 - cosines**2) / (1 / shares[pairs.first] + 1 / shares[pairs.second])
    return xp.where(pairs.real & (cosines < 1), bounds, 0).sum()
