"""Metropolis moves on the collapsed posterior, and their tuning during warm-up."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.target import Point, Target, log_slope, logit

NUM_MOVES = 3
# The acceptance rate of the best random walk in one dimension, and its step in standard deviations.
BEST_RATE, BEST_STEP = 0.44, 2.4
_MAX_STEP = 1e3
_GAIN, _GAIN_DECAY = 2, 0.6  # Of the Robbins-Monro updates of the log steps.
_SHAPE_STEP = {"t": 1.25, "ep": 0.7}  # A shape's first step, as a multiple of a coefficient's.
_SHAPE_VARIANCE = 25  # The same for the variance of its logit.


class Tuning(NamedTuple):
    """What a chain has learnt. It is frozen for the last fifth of warm-up and ever after.

    Attributes:
        age: Steps taken.
        limit: The age at which learning stops.
        steps: A random-walk step for each coordinate; the shape's is a fraction of its range.
        mean: The running mean of the position.
        variance: Its running variance.
        jump_rate: The running share of jumps accepted.
    """

    age: Array
    limit: Array
    steps: Array
    mean: Array
    variance: Array
    jump_rate: Array

    @classmethod
    def initial(cls, position: Array, target: Target, num_warmup: int) -> "Tuning":
        """Guesses from the normal theory."""
        variance = jnp.full_like(position, 1 / target.num_rows)
        steps = BEST_STEP * jnp.sqrt(variance)
        if target.free:
            width = jnp.minimum(target.upper - target.lower, 1) / (target.upper - target.lower)
            steps = steps.at[-1].multiply(width * _SHAPE_STEP[target.law])
            variance = variance.at[-1].multiply(_SHAPE_VARIANCE)
        limit = jnp.int32(num_warmup * 4 // 5)
        return cls(jnp.int32(0), limit, steps, position, variance, jnp.zeros_like(position[0]))

    @classmethod
    def fixed(cls, mean: Array, variance: Array, target: Target) -> "Tuning":
        """For a posterior with these moments. Nothing is learnt, and the next step sweeps once."""
        steps = BEST_STEP * jnp.sqrt(variance)
        if target.free:
            steps = steps.at[-1].multiply(jnp.exp(log_slope(mean[-1])))
        return cls(jnp.int32(0), jnp.int32(0), steps, mean, variance, jnp.ones_like(mean[0]))

    def rescale(self, rates: Array) -> "Tuning":
        """Adjust the steps to their acceptance ``rates``."""
        gain = jnp.where(self.age < self.limit, _GAIN * (self.age + 1.0) ** -_GAIN_DECAY, 0)
        change = gain.astype(rates.dtype) * (rates - BEST_RATE)
        steps = self.steps * jnp.exp(change)
        return self._replace(steps=jnp.minimum(steps, _MAX_STEP))

    @property
    def weight(self) -> Array:
        """This step's share in running means. Later steps count more, so the start is forgotten."""
        return jnp.where(self.age < self.limit, 3 / (self.age + 12), 0).astype(self.mean.dtype)

    def observe(self, position: Array, jump_rate: Array) -> "Tuning":
        """Count a step."""
        weight, deviation = self.weight, position - self.mean
        return self._replace(
            age=self.age + 1,
            mean=self.mean + weight * deviation,
            variance=(1 - weight) * (self.variance + weight * deviation**2),
            jump_rate=self.jump_rate + weight * (jump_rate - self.jump_rate),
        )


def accepts(u: Array, point: Point, proposal: Point, correction: Array | float = 0.0) -> Array:
    """The Metropolis-Hastings test, for a uniform ``u``."""
    return jnp.log(u) < proposal.log_density - point.log_density + correction


def reflected(old: Array, step: Array, u: Array) -> Array:
    """The shape's logit after a random step, reflected at its bounds, for a uniform ``u``."""
    fraction = jnp.abs(jax.nn.sigmoid(old) + jnp.minimum(step, 1) * normal(u)) % 2
    return logit(jnp.minimum(fraction, 2 - fraction))


class _JumpNoise(NamedTuple):
    """The random inputs of one step's jumps.

    Attributes:
        offsets: ``(NUM_MOVES, d)`` standard multivariate t variables.
        u_accept: A uniform for the test of each.
        u_gap: A uniform that picks a gap between modes, to be used only in place of offset 0.
        sign: Whether that gap is added or subtracted.
    """

    offsets: Array
    u_accept: Array
    u_gap: Array
    sign: Array

    @classmethod
    def draw(cls, noise: Noise, d: int, df: int) -> "_JumpNoise":
        """For an even ``df``. One call of the generator makes them all, to keep a step short."""
        uniforms = noise.uniform(Slot.JUMPS, NUM_MOVES, d + df // 2 + 1)
        u_normal, u_chi_square, u_accept = uniforms[:, :d], uniforms[:, d:-1], uniforms[:, -1]
        chi_square = -2 * jnp.sum(jnp.log(u_chi_square), axis=1, keepdims=True)
        offsets = normal(u_normal) * jnp.sqrt(df / chi_square)
        return cls(offsets, u_accept, u_chi_square[0, 0], jnp.sign(offsets[0, 0]))


def jump(noise: Noise, point: Point, target: Target, tuning: Tuning) -> tuple[Point, Array]:
    """Independent proposals of the whole position from a multivariate t law, and the share taken.

    The law has the running mean and variance, and tails that thin as the dimension grows. If the
    target has several modes, the first proposal instead adds or subtracts one of their gaps.
    """
    d = len(point.position)
    df, sd = 2 * (d + 2), jnp.sqrt(tuning.variance)
    offsets, u_accept, u_gap, sign = _JumpNoise.draw(noise, d, df)
    positions, gaps = tuning.mean[None] + sd[None] * offsets, target.gaps()
    ranks = jnp.cumsum(jnp.any(gaps != 0, axis=1)).astype(u_gap.dtype)
    swaps = (jnp.arange(NUM_MOVES) == 0) & (ranks[-1] > 0)
    swapped = point.position + sign * gaps[jnp.sum(ranks < u_gap * ranks[-1])]
    proposals = jax.vmap(target.evaluate)(jnp.where(swaps[:, None], swapped[None], positions))

    def neg_log_proposal(point: Point) -> Array:
        return (df + d) / 2 * jnp.log1p(jnp.sum(((point.position - tuning.mean) / sd) ** 2) / df)

    proposed, current = jax.vmap(neg_log_proposal)(proposals), neg_log_proposal(point)
    rate = 0 * tuning.jump_rate
    for i in range(NUM_MOVES):
        proposal = Point(*(a[i] for a in proposals))
        accepted = accepts(u_accept[i], point, proposal, ~swaps[i] * (proposed[i] - current))
        point, current = select(accepted, (proposal, proposed[i]), (point, current))
        rate += accepted.astype(rate.dtype) / NUM_MOVES
    return point, rate


def move_shape(noise: Noise, point: Point, target: Target, step: Array) -> tuple[Point, Array]:
    """Random-walk moves of the shape, reflected at its bounds, and the share accepted."""
    residuals = target.residuals(point.position)
    last = jnp.arange(len(point.position)) == len(point.position) - 1

    def move(point: Point, u: Array) -> tuple[Point, Array]:
        old, (u_step, u_accept) = point.position[-1], u
        new = reflected(old, step, u_step)
        proposal = target.evaluate(jnp.where(last, new, point.position), residuals)
        accepted = accepts(u_accept, point, proposal, log_slope(old) - log_slope(new))
        return select(accepted, proposal, point), accepted

    point, accepted = lax.scan(move, point, noise.uniform(Slot.SHAPE, NUM_MOVES, 2))
    return point, accepted.mean(dtype=step.dtype)


def move_coordinates(
    noise: Noise, point: Point, target: Target, steps: Array, first: int, end: int, passes: int
) -> tuple[Point, Array]:
    """Random-walk passes over the coordinates from ``first`` up to ``end``, and their rates."""
    k = len(target.w)

    def move(
        carry: tuple[Point, Array], job: tuple[Array, Array]
    ) -> tuple[tuple[Point, Array], Array]:
        (point, residuals), (j, (u_step, u_accept)) = carry, job
        change = steps[j] * normal(u_step)
        position = point.position + jnp.where(jnp.arange(len(steps)) == j, change, 0)
        if first < k:
            residuals -= jnp.where(j < k, change, 0) * jnp.asarray(target.w)[jnp.minimum(j, k - 1)]
        proposal = target.evaluate(position, residuals)
        accepted = accepts(u_accept, point, proposal)
        return select(accepted, (proposal, residuals), carry), accepted

    order = jnp.tile(jnp.arange(first, end), passes)
    jobs = order, noise.uniform(Slot.COORDINATES, len(order), 2)
    (point, _), accepted = lax.scan(move, (point, target.residuals(point.position)), jobs)
    return point, accepted.reshape(passes, -1).mean(axis=0, dtype=steps.dtype)


def walk(
    noise: Noise,
    point: Point,
    target: Target,
    tuning: Tuning,
    *,
    coef: bool,
    shape: bool,
    scale: bool = False,
) -> tuple[Point, Tuning]:
    """Move ``scale_coef`` and what else is asked for, and tune their steps."""
    first, end = 0 if coef else len(target.w), len(target.w) + len(target.z) + scale
    rates = jnp.full_like(tuning.steps, BEST_RATE)
    if first < end:
        passes = NUM_MOVES if target.censored is None else 1  # Censored rows are costly.
        point, rate = move_coordinates(noise, point, target, tuning.steps, first, end, passes)
        rates = rates.at[first:end].set(rate)
    if shape and target.free:
        point, rate = move_shape(noise, point, target, tuning.steps[-1])
        rates = rates.at[-1].set(rate)
    return point, tuning.rescale(rates)
