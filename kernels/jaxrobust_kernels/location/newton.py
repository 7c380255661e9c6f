"""The safeguarded solver: Newton's method along a path of vanishing smoothing.

Every step evaluates the problem at one point, and uses it in one of three ways: to test whether
a row is the minimiser, to continue a line search, or to choose a new direction. Solves in a batch
therefore never wait for one another's line searches. Those searches read slopes only, because
differences of the objective drown in rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.location.curvature import column_max, hessian_solver, row_terms
from jaxrobust_kernels.location.problem import Problem, dual_norm, reach

MAX_STEPS = 1000
NO_ROW = -1


class Search(NamedTuple):
    """A line search for the zero of the slope, in multiples of the Newton step."""

    trial: Array
    slope: Array  # At the base point. Zero accepts the trial as it is.
    low: Array
    low_slope: Array
    high: Array
    high_slope: Array


class State(NamedTuple):
    """A solve in progress.

    Attributes:
        value: The base point; the answer once ``done``.
        remainder: Digits of the base point below those of ``value``. They let it come closer
            to a row than the dtype resolves.
        direction: The Newton step from the base point.
        search: The line search along it.
        smoothing: The current smoothing length.
        row: The row tested last. If ``at_row``, it is the minimiser.
        probing: Whether the next step tests ``row``.
        residual: The dual norm of the mean gradient at the base point.
    """

    value: Array
    remainder: Array
    direction: Array
    search: Search
    smoothing: Array
    row: Array
    probing: Array
    at_row: Array
    converged: Array
    done: Array
    num_steps: Array
    residual: Array


def tolerance(dtype: DTypeLike) -> float:
    """The error, in column spreads, at which a solve stops: 3e-6 in float32."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def init(start: Array, smoothing: Array) -> State:
    """Begin at ``start``; ``smoothing`` should be about a tenth of the distance to the answer."""
    zero, no = jnp.zeros((), start.dtype), jnp.array(False)
    return State(
        value=start,
        remainder=jnp.zeros_like(start),
        direction=jnp.zeros_like(start),
        search=_new_search(zero),
        smoothing=zero + smoothing,
        row=jnp.int32(NO_ROW),
        probing=no,
        at_row=no,
        converged=no,
        done=no,
        num_steps=jnp.int32(0),
        residual=zero + jnp.nan,
    )


def step(state: State, problem: Problem, lengths: Array, p: float) -> State:
    """Advance a solve that is not ``done``; ``lengths`` is the unit of error of each column."""
    x, weights, u = problem
    info = jnp.finfo(x.dtype)
    total = weights.sum()

    value, remainder = _add(state.value, state.remainder + state.search.trial * state.direction)
    value, remainder = select(
        state.probing, (x[:, state.row], jnp.zeros_like(value)), (value, remainder)
    )
    lengths = lengths + jnp.abs(value)
    unit, allowed = jnp.max(lengths), tolerance(x.dtype) * lengths
    least_smoothing = jnp.min(allowed) * info.eps
    smoothing = jnp.where(state.probing, least_smoothing, state.smoothing)

    d = (x - value[:, None]) - remainder[:, None]
    terms = row_terms(d, weights, u, smoothing, p, unit)

    def weighted_sum(a: Array) -> Array:
        return jnp.sum(weights[None] * a, axis=1)

    pull = (weighted_sum(terms.whole) + total * u) + weighted_sum(terms.fraction)
    noise = info.eps * max(p, 2) * weighted_sum(jnp.abs(terms.fraction))
    coincident = weighted_sum(column_max(jnp.abs(d)) == 0)[0]
    strength = dual_norm(pull, p)
    # A component that is all rounding would mislead the search about the narrower columns.
    pull = jnp.where(jnp.abs(pull) > noise, pull, 0)

    solve = hessian_solver(terms, jnp.abs(pull) * (unit / lengths))
    newton = unit * solve(pull)
    bias = unit * solve(weighted_sum(terms.drift))
    # Within this distance the Hessian holds, so a shorter Newton step measures the error.
    shares = terms.diagonal / (terms.diagonal.sum(1, keepdims=True) + info.tiny)
    trusted = 1 / jnp.sum(shares * terms.roughness, axis=1)
    centred = jnp.all(jnp.abs(newton) <= 0.5 * trusted)
    sharp = (smoothing <= jnp.min(allowed)) & jnp.all(jnp.abs(bias) <= allowed)
    sharp |= smoothing <= least_smoothing
    settled = jnp.all(jnp.abs(newton) <= allowed)
    settled &= jnp.max(jnp.abs(pull)) <= tolerance(x.dtype) * total
    converged = centred & sharp & settled

    sharpen = centred & ~sharp
    shrink = jnp.where(sharpen, jnp.clip((smoothing / jnp.min(trusted)) ** 2, 1e-4, 0.1), 1)
    direction = newton - (1 - shrink) * bias
    nearest = jnp.argmin(jnp.where(weights > 0, terms.distance[0], jnp.inf)).astype(jnp.int32)
    stride = jnp.max(jnp.abs(direction)) + smoothing
    probing = (nearest != state.row) & (terms.distance[0, nearest] <= 4 * stride)
    moved = state._replace(
        value=jnp.where(converged, value + (remainder + newton), value),
        remainder=remainder,
        direction=direction,
        search=_new_search(jnp.where(sharpen, 0, _slope(pull, direction))),
        smoothing=smoothing * shrink,
        row=jnp.where(probing, nearest, state.row),
        probing=probing,
        converged=converged,
        residual=strength / total,
    )

    longest = 4 * reach(x.dtype) / jnp.maximum(jnp.max(jnp.abs(state.direction)), 1)
    search, accepted = _advance(state.search, _slope(pull, state.direction), longest)
    searched = select(accepted, moved, state._replace(search=search))

    # A row that passes only within rounding may lie at the end of a flat valley: leave it.
    at_row = strength <= coincident - 4 * (info.eps * total + dual_norm(noise, p))
    found = state._replace(
        value=value, at_row=at_row, converged=at_row, residual=jnp.zeros_like(total)
    )
    probed = select(at_row, found, state)._replace(probing=jnp.array(False))

    state = select(state.probing, probed, searched)
    num_steps = state.num_steps + 1
    stopped = state.converged | (num_steps >= MAX_STEPS) | jnp.isnan(strength)
    return state._replace(num_steps=num_steps, done=stopped)


def _add(a: Array, b: Array) -> tuple[Array, Array]:
    """``a + b`` and its rounding error (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _slope(pull: Array, direction: Array) -> Array:
    """How steeply the objective falls along ``direction``."""
    size = jnp.maximum(jnp.max(jnp.abs(direction)), jnp.finfo(pull.dtype).tiny)
    return jnp.sum(pull * (direction / size))


def _new_search(slope: Array) -> Search:
    zero = jnp.zeros_like(slope)
    return Search(zero + 1, slope, zero, slope, zero + jnp.inf, zero)


def _advance(search: Search, slope: Array, longest: Array) -> tuple[Search, Array]:
    """Take in the slope at the trial point. Returns the next search, and whether to stop here."""
    short = slope > 0
    low, low_slope = select(short, (search.trial, slope), (search.low, search.low_slope))
    high, high_slope = select(short, (search.high, search.high_slope), (search.trial, slope))
    secant = low + (high - low) * jnp.clip(low_slope / (low_slope - high_slope), 0.2, 0.8)
    trial = jnp.select(
        [jnp.isinf(high), (low > 0) & (high > 4 * low)],
        [jnp.minimum(low * jnp.maximum(low, 2.5), longest), jnp.sqrt(low) * jnp.sqrt(high)],
        secant,
    )
    level = (slope <= 0.3 * search.slope) & (slope >= -0.1 * search.slope)
    exhausted = (high - low <= 1e-5 * low) | (high <= 1e-12) | (low >= longest)
    accepted = level | exhausted | (search.slope <= 0)
    return Search(trial, search.slope, low, low_slope, high, high_slope), accepted
