"""The safeguarded solver: Newton's method along a path of vanishing smoothing.

Every step evaluates the problem at one point, and uses it in one of three ways: to test whether
a row is the minimiser, to continue a line search, or to choose a new direction. Solves in a batch
therefore never wait for one another's line searches. Those searches read slopes only, because
differences of the objective drown in rounding.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.location.curvature import MAX_ROUND_ORDER, hessian_solver, row_terms
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.norms import dual_norm, reach
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.numerics.reductions import column_max

MAX_STEPS = 1000
NO_ROW = -1
_PATIENCE, _MAX_ROUNDINGS = 40, 128  # After these steps, more roundings count as noise, up to this.
_SHRINK_LIMITS = 1e-4, 0.1  # Of the factor on the smoothing, from one centring to the next.
_TOLERANCE_SHARES = 0.25, 1  # Of a caller's: the smoothing, its bias and the step each take one.
_PROBE_RADIUS = 4  # A row within this many steps is tested as the minimiser.
# The line search accepts a slope between these shares of the first, as in Wolfe's condition.
_LEAST_SLOPE, _MOST_SLOPE = -0.1, 0.3
_GROWTH, _WIDE_BRACKET, _SECANT_LIMITS = 2.5, 4, (0.2, 0.8)
_NARROWEST_BRACKET, _SHORTEST_TRIAL = 1e-5, 1e-12


class Mode(enum.IntEnum):
    """What the next step does, or why there is none."""

    SEARCHING = 0
    PROBING = 1
    STOPPED = 2
    CONVERGED = 3
    AT_ROW = 4


class Search(NamedTuple):
    """A line search for the zero of the slope, in multiples of the Newton step."""

    trial: Array
    slope: Array  # At the base point. Zero accepts the trial as it is.
    low: Array
    low_slope: Array
    high: Array
    high_slope: Array
    longest: Array


class State(NamedTuple):
    """A solve in progress.

    Attributes:
        value: The base point; the answer once ``done``.
        remainder: Digits of the base point below those of ``value``. They let it come closer
            to a row than the dtype resolves.
        direction: The Newton step from the base point.
        search: The ``Search`` along it, stacked.
        smoothing: The current smoothing length.
        row: The row tested last, or to be tested next.
        mode: A ``Mode``.
        residual: The dual norm of the mean gradient at the base point.
    """

    value: Array
    remainder: Array
    direction: Array
    search: Array
    smoothing: Array
    row: Array
    mode: Array
    num_steps: Array
    residual: Array

    @property
    def done(self) -> Array:
        """Whether the solve has ended, well or badly."""
        return self.mode >= Mode.STOPPED

    @property
    def converged(self) -> Array:
        """Whether ``value`` is the answer."""
        return self.mode >= Mode.CONVERGED

    def pack(self) -> "Packed":
        """The same in two arrays."""
        vectors = self.value, self.remainder, self.direction, self.search
        reals = jnp.concatenate([*vectors, self.smoothing[..., None], self.residual[..., None]], -1)
        return Packed(reals, jnp.stack([self.row, self.mode, self.num_steps], axis=-1))


class Packed(NamedTuple):
    """A ``State`` as loops carry it, since each array in a loop adds to compile time."""

    reals: Array
    integers: Array

    @property
    def done(self) -> Array:
        """As for the state."""
        return self.unpack().done

    def unpack(self) -> State:
        """The state that was packed."""
        k = (self.reals.shape[-1] - len(Search._fields) - 2) // 3
        value, remainder, direction, search = jnp.split(self.reals[..., :-2], [k, 2 * k, 3 * k], -1)
        smoothing, residual = self.reals[..., -2], self.reals[..., -1]
        row, mode, num_steps = jnp.unstack(self.integers, axis=-1)
        return State(value, remainder, direction, search, smoothing, row, mode, num_steps, residual)


def tolerance(dtype: DTypeLike) -> float:
    """The error, in column spreads, at which a solve stops: 3e-6 in float32."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def init(start: Array, smoothing: Array) -> State:
    """Begin at ``start``; ``smoothing`` should be about a tenth of the distance to the answer."""
    zero = jnp.zeros((), start.dtype)
    return State(
        value=start,
        remainder=jnp.zeros_like(start),
        direction=jnp.zeros_like(start),
        search=_new_search(zero, zero),
        smoothing=zero + smoothing,
        row=jnp.int32(NO_ROW),
        mode=jnp.int32(Mode.SEARCHING),
        num_steps=jnp.int32(0),
        residual=zero + jnp.nan,
    )


def step(
    state: State, problem: Problem, lengths: Array, p: float, limits: Limits = DEFAULT_LIMITS
) -> State:
    """Advance a solve that is not ``done``; ``lengths`` is the unit of error of each column."""
    dtype = problem.x.dtype
    search, probing = Search(*state.search), state.mode == Mode.PROBING
    trial = two_sum(state.value, state.remainder + search.trial * state.direction)
    point = select(probing, Pair(problem.x[:, state.row], jnp.zeros_like(state.value)), trial)
    widest, lengths = jnp.max(lengths), lengths + jnp.abs(point.high)
    least_smoothing = tolerance(dtype) * jnp.finfo(dtype).eps * jnp.min(lengths)
    smoothing = jnp.where(probing, least_smoothing, state.smoothing)
    # Two roundings explain the noise in most gradients. A solve that drags on is granted more.
    roundings = 2 * (state.num_steps.astype(dtype) / _PATIENCE) ** 3
    roundings = jnp.clip(roundings, 2, max(_MAX_ROUNDINGS, 2 * p))
    softness = smoothing / widest if p > MAX_ROUND_ORDER else None
    local = _evaluate(problem, point, smoothing, softness, lengths, roundings, p)

    converged, sharpen = _test_convergence(local, smoothing, least_smoothing, lengths, p, limits)
    moved = _next_direction(state, point, local, smoothing, converged, sharpen)
    narrowed, accepted = _advance(search, jnp.sum(local.neg_gradient * state.direction))
    searched = select(accepted, moved, state._replace(search=narrowed))
    probed = _test_row(state, point.high, local)

    state, num_steps = select(probing, probed, searched), state.num_steps + 1
    spent = num_steps >= limits.steps(MAX_STEPS)
    stopped = ~state.converged & (spent | jnp.isnan(local.residual))
    mode = jnp.where(stopped, Mode.STOPPED, state.mode).astype(jnp.int32)
    return state._replace(num_steps=num_steps, mode=mode)


class _Local(NamedTuple):
    """The problem as seen from one point."""

    # Components that are all rounding are zeroed, or they would mask the narrower columns.
    neg_gradient: Array
    residual: Array  # The dual norm of the mean gradient before that zeroing.
    optimal: Array  # Rows at the point put zero in the subdifferential, by more than rounding.
    newton: Array  # The damped Newton step for ``neg_gradient``.
    last_step: Array  # The same before zeroing, if that stays within the trust radius.
    bias: Array  # How far the smoothing has moved the minimum, to first order.
    trust_radius: Array  # For each column, the distance over which the Hessian changes little.
    nearest: Array  # The nearest row with weight.
    gap: Array  # The distance to it.


def _test_convergence(
    local: _Local,
    smoothing: Array,
    least_smoothing: Array,
    lengths: Array,
    p: float,
    limits: Limits,
) -> tuple[Array, Array]:
    """Whether the point is the answer, and whether it is time to reduce the smoothing instead."""
    tol = limits.threshold(tolerance(lengths.dtype), *_TOLERANCE_SHARES)
    step_tol, gradient_tol = tol * lengths, tol * max(1, p / 24)
    # Within the trust radius the Hessian holds, so a shorter Newton step measures the error.
    centred = jnp.abs(local.newton) <= 0.5 * local.trust_radius
    sharp = jnp.maximum(smoothing, jnp.abs(local.bias)) <= step_tol
    sharp |= smoothing <= least_smoothing
    stationary = (jnp.abs(local.newton) <= step_tol) & (jnp.abs(local.neg_gradient) <= gradient_tol)
    centred, sharp, stationary = jnp.all(jnp.stack([centred, sharp, stationary]), axis=1)
    return centred & sharp & stationary, centred & ~sharp


def _next_direction(
    state: State, point: Pair, local: _Local, smoothing: Array, converged: Array, sharpen: Array
) -> State:
    """Make ``point`` the base of a new line search, after a test of any new row that is near."""
    shrink = jnp.clip((smoothing / jnp.min(local.trust_radius)) ** 2, *_SHRINK_LIMITS)
    shrink = jnp.where(sharpen, shrink, 1)
    # A predictor step goes to where less smoothing will move the minimum, and needs no search.
    direction = local.newton - (1 - shrink) * local.bias
    slope = jnp.where(sharpen, 0, jnp.sum(local.neg_gradient * direction))
    length = jnp.max(jnp.abs(direction))
    near_row = (local.nearest != state.row) & (local.gap <= _PROBE_RADIUS * (length + smoothing))
    return state._replace(
        value=jnp.where(converged, point.high + (point.low + local.last_step), point.high),
        remainder=point.low,
        direction=direction,
        search=_new_search(slope, length),
        smoothing=smoothing * shrink,
        row=jnp.where(near_row, local.nearest, state.row),
        mode=jnp.where(converged, Mode.CONVERGED, jnp.where(near_row, Mode.PROBING, state.mode)),
        residual=local.residual,
    )


def _test_row(state: State, row: Array, local: _Local) -> State:
    """End at ``row`` if it is the minimiser, and otherwise go back to the line search."""
    zero = jnp.zeros((), row.dtype)
    found = state._replace(value=row, mode=jnp.int32(Mode.AT_ROW), residual=zero)
    return select(local.optimal, found, state._replace(mode=jnp.int32(Mode.SEARCHING)))


def _evaluate(
    problem: Problem,
    point: Pair,
    smoothing: Array,
    softness: Array | None,
    lengths: Array,
    roundings: Array,
    p: float,
) -> _Local:
    x, weights, u = problem
    info, total, unit = jnp.finfo(x.dtype), weights.sum(), jnp.max(lengths)
    d = (x - point.high[:, None]) - point.low[:, None]
    terms = row_terms(d, weights, smoothing, p, unit, u, softness)

    # In a flat valley the whole parts of the scores cancel, and the fractions locate the minimum.
    whole = jnp.where(jnp.abs(terms.score) > 0.5, jnp.sign(d), 0)
    fraction = jnp.where(whole == 0, terms.score, -whole * terms.shortfall)
    # The whole part of u joins them row by row, or near the sphere two large sums would cancel.
    whole += jnp.round(u)[:, None]
    on_point = jnp.broadcast_to(column_max(jnp.abs(d)) == 0, d.shape)
    parts = [weights[None] * a for a in (whole, fraction, jnp.abs(fraction), terms.drift, on_point)]
    sums = jnp.stack([*parts, terms.diagonal, terms.diagonal * terms.roughness]).sum(axis=-1)
    whole, fraction, magnitude, drift, coincident, diagonal, roughness = sums

    raw = (whole + total * (u - jnp.round(u))) + fraction
    noise = roundings * info.eps * magnitude
    neg_gradient = jnp.where(jnp.abs(raw) > noise, raw, 0)
    # This damping keeps each column's step near its length, and vanishes with the gradient.
    solve = hessian_solver(terms, diagonal + jnp.abs(neg_gradient) * (unit / lengths))
    newton, raw_step, bias = unit * jax.vmap(solve)(jnp.stack([neg_gradient, raw, drift]))
    trust_radius = smoothing * ((diagonal + info.tiny) / roughness)
    size, error_bound = dual_norm(jnp.stack([raw, info.eps * max(p, 2) * magnitude]), p)
    distances = jnp.where(weights > 0, terms.distance[0], jnp.inf)
    nearest = jnp.argmin(distances).astype(jnp.int32)
    trusted = jnp.all(jnp.abs(raw_step) <= jnp.minimum(trust_radius, lengths))
    optimal = size <= coincident[0] - 4 * (info.eps * total + error_bound)
    last_step, gap = jnp.where(trusted, raw_step, newton), distances[nearest]
    mean, residual = neg_gradient / total, size / total
    return _Local(mean, residual, optimal, newton, last_step, bias, trust_radius, nearest, gap)


def _new_search(slope: Array, length: Array) -> Array:
    zero, longest = jnp.zeros_like(slope), 4 * reach(slope.dtype) / jnp.maximum(length, 1)
    return jnp.stack(Search(zero + 1, slope, zero, slope, zero + jnp.inf, zero, longest))


def _advance(search: Search, slope: Array) -> tuple[Array, Array]:
    """Take in the slope at the trial point. Returns the next search, and whether to stop here."""
    short = slope > 0
    low, low_slope = select(short, (search.trial, slope), (search.low, search.low_slope))
    high, high_slope = select(short, (search.high, search.high_slope), (search.trial, slope))
    secant = low + (high - low) * jnp.clip(low_slope / (low_slope - high_slope), *_SECANT_LIMITS)
    wide = (low > 0) & (high > _WIDE_BRACKET * low)
    inside = jnp.where(wide, jnp.sqrt(low) * jnp.sqrt(high), secant)
    beyond = jnp.minimum(low * jnp.maximum(low, _GROWTH), search.longest)
    trial = jnp.where(jnp.isinf(high), beyond, inside)
    wolfe = (slope <= _MOST_SLOPE * search.slope) & (slope >= _LEAST_SLOPE * search.slope)
    collapsed = (high - low <= _NARROWEST_BRACKET * low) | (high <= _SHORTEST_TRIAL)
    accepted = wolfe | (collapsed | (low >= search.longest)) | (search.slope <= 0)
    search = Search(trial, search.slope, low, low_slope, high, high_slope, search.longest)
    return jnp.stack(search), accepted
