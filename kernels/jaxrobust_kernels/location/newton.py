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
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.numerics.norms import dual_norm, reach
from jaxrobust_kernels.numerics.reductions import column_max

MAX_STEPS = 1000
NO_ROW = -1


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


def step(state: State, problem: Problem, lengths: Array, p: float) -> State:
    """Advance a solve that is not ``done``; ``lengths`` is the unit of error of each column."""
    dtype = problem.x.dtype
    search, probing = Search(*state.search), state.mode == Mode.PROBING
    point = _add(state.value, state.remainder + search.trial * state.direction)
    value, remainder = select(
        probing, (problem.x[:, state.row], jnp.zeros_like(state.value)), point
    )
    widest, lengths = jnp.max(lengths), lengths + jnp.abs(value)
    least_smoothing = tolerance(dtype) * jnp.finfo(dtype).eps * jnp.min(lengths)
    smoothing = jnp.where(probing, least_smoothing, state.smoothing)
    # Two roundings explain the noise in most gradients. A solve that drags on is granted more.
    roundings = jnp.clip(2 * (state.num_steps.astype(dtype) / 40) ** 3, 2, max(128, 2 * p))
    softness = smoothing / widest if p > MAX_ROUND_ORDER else None
    local = _evaluate(problem, value, remainder, smoothing, softness, lengths, roundings, p)

    # Within the trusted distance the Hessian holds, so a shorter Newton step measures the error.
    allowed, level = tolerance(dtype) * lengths, tolerance(dtype) * max(1, p / 24)
    centred = jnp.abs(local.newton) <= 0.5 * local.trusted
    sharp = jnp.maximum(smoothing, jnp.abs(local.bias)) <= allowed
    sharp |= smoothing <= least_smoothing
    settled = (jnp.abs(local.newton) <= allowed) & (jnp.abs(local.neg_gradient) <= level)
    centred, sharp, settled = jnp.all(jnp.stack([centred, sharp, settled]), axis=1)
    converged = centred & sharp & settled

    # Once centred, sharpen the norm, and step to where that will move the minimum.
    sharpen = centred & ~sharp
    shrink = jnp.where(sharpen, jnp.clip((smoothing / jnp.min(local.trusted)) ** 2, 1e-4, 0.1), 1)
    direction = local.newton - (1 - shrink) * local.bias
    stride = jnp.max(jnp.abs(direction))
    within_step = (local.nearest != state.row) & (local.gap <= 4 * (stride + smoothing))
    moved = state._replace(
        value=jnp.where(converged, value + (remainder + local.polish), value),
        remainder=remainder,
        direction=direction,
        search=_new_search(jnp.where(sharpen, 0, jnp.sum(local.neg_gradient * direction)), stride),
        smoothing=smoothing * shrink,
        row=jnp.where(within_step, local.nearest, state.row),
        mode=jnp.where(converged, Mode.CONVERGED, jnp.where(within_step, Mode.PROBING, state.mode)),
        residual=local.residual,
    )
    narrowed, accepted = _advance(search, jnp.sum(local.neg_gradient * state.direction))
    searched = select(accepted, moved, state._replace(search=narrowed))

    found = state._replace(value=value, mode=jnp.int32(Mode.AT_ROW), residual=jnp.zeros((), dtype))
    probed = select(local.held, found, state._replace(mode=jnp.int32(Mode.SEARCHING)))

    state, num_steps = select(probing, probed, searched), state.num_steps + 1
    stopped = ~state.converged & ((num_steps >= MAX_STEPS) | jnp.isnan(local.residual))
    mode = jnp.where(stopped, Mode.STOPPED, state.mode).astype(jnp.int32)
    return state._replace(num_steps=num_steps, mode=mode)


class _Local(NamedTuple):
    """The problem as seen from one point.

    Attributes:
        neg_gradient: Its mean over the rows, with components that are all rounding zeroed:
            they would mislead a search about the narrower columns.
        residual: The dual norm of that mean before zeroing.
        held: Whether rows at the point outweigh the gradient of the others, by more than rounding.
        newton: The damped Newton step for ``neg_gradient``.
        polish: The same before zeroing, where the Hessian can be trusted that far.
        bias: How far the smoothing has moved the minimum, to first order.
        trusted: For each column, the distance over which the Hessian changes little.
        nearest: The nearest row with weight, and ``gap`` the distance to it.
    """

    neg_gradient: Array
    residual: Array
    held: Array
    newton: Array
    polish: Array
    bias: Array
    trusted: Array
    nearest: Array
    gap: Array


def _evaluate(
    problem: Problem,
    value: Array,
    remainder: Array,
    smoothing: Array,
    softness: Array | None,
    lengths: Array,
    roundings: Array,
    p: float,
) -> _Local:
    x, weights, u = problem
    info, total, unit = jnp.finfo(x.dtype), weights.sum(), jnp.max(lengths)
    d = (x - value[:, None]) - remainder[:, None]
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
    newton, polish, bias = unit * jax.vmap(solve)(jnp.stack([neg_gradient, raw, drift]))
    trusted = smoothing * ((diagonal + info.tiny) / roughness)
    strength, error_bound = dual_norm(jnp.stack([raw, info.eps * max(p, 2) * magnitude]), p)
    distances = jnp.where(weights > 0, terms.distance[0], jnp.inf)
    nearest = jnp.argmin(distances).astype(jnp.int32)
    return _Local(
        neg_gradient=neg_gradient / total,
        residual=strength / total,
        held=strength <= coincident[0] - 4 * (info.eps * total + error_bound),
        newton=newton,
        polish=jnp.where(jnp.all(jnp.abs(polish) <= jnp.minimum(trusted, lengths)), polish, newton),
        bias=bias,
        trusted=trusted,
        nearest=nearest,
        gap=distances[nearest],
    )


def _add(a: Array, b: Array) -> tuple[Array, Array]:
    """``a + b`` and its rounding error (Knuth's two-sum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _new_search(slope: Array, stride: Array) -> Array:
    zero, longest = jnp.zeros_like(slope), 4 * reach(slope.dtype) / jnp.maximum(stride, 1)
    return jnp.stack(Search(zero + 1, slope, zero, slope, zero + jnp.inf, zero, longest))


def _advance(search: Search, slope: Array) -> tuple[Array, Array]:
    """Take in the slope at the trial point. Returns the next search, and whether to stop here."""
    short = slope > 0
    low, low_slope = select(short, (search.trial, slope), (search.low, search.low_slope))
    high, high_slope = select(short, (search.high, search.high_slope), (search.trial, slope))
    secant = low + (high - low) * jnp.clip(low_slope / (low_slope - high_slope), 0.2, 0.8)
    inside = jnp.where((low > 0) & (high > 4 * low), jnp.sqrt(low) * jnp.sqrt(high), secant)
    beyond = jnp.minimum(low * jnp.maximum(low, 2.5), search.longest)
    trial = jnp.where(jnp.isinf(high), beyond, inside)
    level = (slope <= 0.3 * search.slope) & (slope >= -0.1 * search.slope)
    exhausted = (high - low <= 1e-5 * low) | (high <= 1e-12) | (low >= search.longest)
    accepted = level | exhausted | (search.slope <= 0)
    search = Search(trial, search.slope, low, low_slope, high, high_slope, search.longest)
    return jnp.stack(search), accepted
