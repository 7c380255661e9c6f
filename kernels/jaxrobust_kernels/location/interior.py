"""The maximum norm: its linear program, by Mehrotra's predictor-corrector method.

Each row splits its weight among the ``2k`` pieces of its norm, in ``shares``, and each piece lies
below the norm by a ``slack``. At a minimiser only pieces without slack have a share, and the
shares balance ``u``. Every row's own variables are eliminated, which leaves a k x k system.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxrobust_kernels.location import face
from jaxrobust_kernels.location.face import both_signs, difference
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.problem import Problem, is_valid
from jaxrobust_kernels.location.solve import Result
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.order import lower_quantile
from jaxrobust_kernels.numerics.reductions import column_max, column_sum
from jaxrobust_kernels.status import Outcome

MAX_STEPS = 1000
_BOLD_STEPS = 20  # Mehrotra's rules can cycle, so later steps follow the central path.
_TOLERANCE_SHARE = 0.25
_HORIZON = 1e9  # In lengths. No step is so long that a larger slack could matter.


class State(NamedTuple):
    """A solve in progress; ``slack`` and ``shares`` are ``(2k, n)``."""

    value: Array
    slack: Array
    shares: Array
    residual: Array
    converged: Array
    num_steps: Array


def solve(problem: Problem, lengths: Array, limits: Limits = DEFAULT_LIMITS) -> Result:
    """A minimiser for the maximum norm; where there are many, the centre of their set."""
    problem = problem._replace(weights=problem.weights / problem.weights.sum())
    valid, widest = is_valid(problem, jnp.inf), jnp.max(lengths)
    origin = jnp.zeros_like(problem.u)
    # A barrier as wide as the way to the answer lets the first steps pass many ridges at once.
    extent = jnp.sum(jnp.abs(problem.u))
    far = lower_quantile(column_max(jnp.abs(problem.x))[0], problem.weights, -extent, num_bits=12)
    length = jnp.maximum(widest, far)
    slack = _capped_gaps(problem.x, origin, length) + length * _lightness(problem.weights)
    shares = (length / slack) / column_sum(length / slack)
    most = limits.steps(MAX_STEPS)
    state = lax.while_loop(
        lambda s: valid & ~s.converged & ~jnp.isnan(s.residual) & (s.num_steps < most),
        lambda s: _step(s, problem, widest, limits),
        State(origin, slack, shares, widest * 0, jnp.array(False), jnp.int32(0)),
    )
    value, row = face.centre(problem, face.descend(problem, state.value, lengths), lengths)
    status = jnp.where(state.converged, Outcome.OK, Outcome.NOT_CONVERGED)
    status = jnp.where(valid, status, Outcome.INVALID_INPUT).astype(jnp.int32)
    return Result(value, jnp.stack([row, row]), status, state.num_steps, state.residual)


def _capped_gaps(x: Array, value: Array, length: Array) -> Array:
    return jnp.minimum(face.gaps(x, value), _HORIZON * length)


def _lightness(weights: Array) -> Array:
    """Each row's multiple of the barrier. Light rows get more room, so that they block no step."""
    return 1 / jnp.clip(weights * jnp.sum(weights > 0), 1e-4, 1)[None]


def _step(state: State, problem: Problem, widest: Array, limits: Limits) -> State:
    x, weights, u = problem
    eps, width = jnp.finfo(x.dtype).eps, jnp.min(state.slack)
    length = widest + jnp.max(jnp.abs(state.value)) + width
    slack, shares, counted = state.slack / length, state.shares, weights[None] > 0
    lightness, stiffness = _lightness(weights), shares / slack
    # Rounding hides the slope along an edge where a row's share is below the root of eps.
    balanced = 8 * eps * len(u) ** 0.5 + 3 * eps**0.5 * jnp.sum(weights**2)
    balanced *= jnp.clip(state.num_steps.astype(x.dtype) / 30, 1, 4) ** 2  # As does a long sum's.
    leads = stiffness == column_max(stiffness)
    portion = stiffness / column_sum(stiffness)
    # An explicit inverse would leave errors in the stiff directions, and so in the shares.
    factors = lu_factor(_hessian(stiffness, portion, weights))

    def imbalance(shares: Array) -> Array:
        return jnp.sum(weights[None] * (difference(shares) + u[:, None]), axis=1)

    def direction(target: Array) -> tuple[Array, Array, Array]:
        """The Newton step towards ``shares * slack == target``."""
        surplus = column_sum(target / slack) - 1
        wanted = target / slack - portion * surplus
        move = lu_solve(factors, imbalance(wanted))
        # Measured from the row's leading piece, whose own stiffness then multiplies no rounding.
        shift = both_signs(move[:, None])
        shift = shift - column_max(jnp.where(leads, shift, -jnp.inf))
        shift -= column_sum(portion * shift)
        changes = shift + surplus / column_sum(stiffness), wanted - stiffness * shift - shares
        return move, jnp.where(counted, changes[0], 0), jnp.where(counted, changes[1], 0)

    def stride(positive: Array, change: Array) -> Array:
        return 1 / jnp.maximum(jnp.max(-change / positive) / 0.99, 1)

    def barrier(slack: Array, shares: Array) -> Array:
        return matmul(column_sum(slack * shares)[0], weights) / matmul(lightness[0], weights)

    _, slack_change, share_change = direction(jnp.zeros_like(slack))
    present = barrier(slack, shares)
    hoped = barrier(
        slack + stride(slack, slack_change) * slack_change,
        shares + stride(shares, share_change) * share_change,
    )
    # A barrier far below the imbalance would stiffen the ridges until rounding hid the slope.
    least = jnp.where(state.residual > balanced, jnp.minimum(state.residual / 10, 2 * present), 0)
    least = jnp.maximum(least, eps / 16)
    bold = state.num_steps < _BOLD_STEPS
    target = present * jnp.where(bold, jnp.minimum(hoped / present, 1) ** 3, 0.2)
    target = jnp.maximum(target, least) / len(slack) * lightness
    move, slack_change, share_change = direction(target - bold * slack_change * share_change)
    forward = stride(slack, slack_change)
    value = state.value + (forward * length) * move
    slack += forward * slack_change
    shares += stride(shares, share_change) * share_change

    reached = barrier(slack, shares)
    residual = jnp.sum(jnp.abs(imbalance(shares)))
    converged = (reached <= eps / 4) & (width < length / 2) & (residual <= balanced)
    if limits.tolerance is not None:  # The duality gap and the imbalance bound the objective.
        gap = reached * matmul(lightness[0], weights)
        converged |= (gap + residual <= _TOLERANCE_SHARE * limits.tolerance) & (width < length / 2)
    # While rounding allows, slacks are measured afresh, so that a long journey leaves no drift.
    measured = _capped_gaps(x, value, length) - length * column_max(-slack)
    slack = jnp.where(reached > 1000 * eps, measured, length * slack)
    return State(value, slack, shares, residual, converged, state.num_steps + 1)


def _hessian(stiffness: Array, portion: Array, weights: Array) -> Array:
    """The curvature left once the rows' variables are eliminated, without cancellation."""
    k = len(stiffness) // 2
    own = portion[:k] + portion[k:]
    major, minor = jnp.where(own > 0.6, own, 0), jnp.where(own > 0.6, 0, own)
    others = (column_sum(major) - major) + (column_sum(minor) - minor)
    diagonal = (stiffness[:k] + stiffness[k:]) * others + 4 * stiffness[:k] * portion[k:]
    cross = matmul(difference(stiffness) * weights[None], difference(portion).T)
    cross = jnp.where(jnp.eye(k, dtype=bool), 0, cross)
    # The matrix is diagonally dominant, and is made strictly so in spite of rounding.
    diagonal = jnp.maximum(matmul(diagonal, weights), jnp.abs(cross).sum(axis=1))
    info = jnp.finfo(cross.dtype)
    return jnp.diag(diagonal * (1 + 4 * info.eps) + info.tiny / info.eps) - cross
