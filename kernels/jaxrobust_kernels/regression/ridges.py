"""Metropolis moves along the ridges that coarse rounding, or censoring, leaves in a posterior.

Responses in two or three cells fix the fit's distance from a cell's edge in scales, and the share
of errors beyond that edge. So the coefficients follow the scale, and both follow df.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.regression import metropolis
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.target import Point, Target, log_slope

_NUM_MOVES = 4  # Along each ridge.


class Ridges(NamedTuple):
    """Running moments, from which warm-up learns two regressions.

    One is of the log scale on the shape. The other is of ``coef / scale`` on ``1 / scale`` and the
    shape, a form that gives most weight to small scales, where the ridge is narrowest.

    Attributes:
        mean: Of ``1 / scale``, the shape, the log scale and ``coef / scale``.
        covariance: Of the first two of those with all.
    """

    mean: Array
    covariance: Array

    @classmethod
    def initial(cls, position: Array, target: Target) -> "Ridges":
        """No ridges."""
        mean = _features(position, target)
        return cls(mean, 1e-3 * jnp.eye(2, len(mean), dtype=mean.dtype))

    def observe(self, position: Array, target: Target, weight: Array) -> "Ridges":
        """Give a new position its ``weight``."""
        deviation = _features(position, target) - self.mean
        covariance = self.covariance + weight * jnp.outer(deviation[:2], deviation)
        return Ridges(self.mean + weight * deviation, (1 - weight) * covariance)

    def slopes(self) -> tuple[Array, Array, Array]:
        """The fit at scale zero; and the slopes in the shape of ``coef / scale`` and log scale."""
        by_inverse, by_shape = self.covariance
        variance = by_shape[1] + 1e-20  # The shape may be fixed.
        # Take out what the shape explains, and regress on what is left of the inverse scale.
        left = by_inverse - by_shape * (by_inverse[1] / variance)
        apex = left[3:] / jnp.maximum(left[0], 1e-4 * by_inverse[0] + 1e-20)
        return apex, (by_shape[3:] - apex * by_shape[0]) / variance, by_shape[2] / variance


def _features(position: Array, target: Target) -> Array:
    at, log_scale = target.split(position), position[len(target.w) + len(target.z)]
    inverse = jnp.exp(-log_scale)
    return jnp.concatenate([jnp.stack([inverse, at.shape, log_scale]), inverse * at.coef])


def walk(
    noise: Noise, point: Point, target: Target, tuning: Tuning, ridges: Ridges
) -> tuple[Point, Tuning]:
    """Move the scale and a free shape in turn, with the rest following, and tune their steps."""
    k, end = len(target.w), len(target.w) + len(target.z)
    apex, coef_slope, scale_slope = ridges.slopes()

    def move(point: Point, job: tuple[Array, Array]) -> tuple[Point, Array]:
        (of_shape, (u_step, u_accept)), position = job, point.position
        growth = tuning.steps[end] * normal(u_step)
        change = correction = jnp.zeros_like(growth)
        if target.free:
            new = metropolis.reflected(position[-1], tuning.steps[-1], u_step)
            position = position.at[-1].set(jnp.where(of_shape, new, position[-1]))
            change = target.split(position).shape - target.split(point.position).shape
            growth = jnp.where(of_shape, scale_slope * change, growth)
            correction = log_slope(point.position[-1]) - log_slope(position[-1])
        position = position.at[end].add(growth)
        stretch = jnp.expm1(growth) * (position[:k] - apex)  # Its Jacobian is exp(k * growth).
        position = position.at[:k].add(stretch + jnp.exp(position[end]) * coef_slope * change)
        proposal = target.evaluate(position)
        accepted = metropolis.accepts(u_accept, point, proposal, correction + k * growth)
        return select(accepted, proposal, point), accepted

    of_shape = jnp.tile(jnp.arange(1 + target.free) == 1, _NUM_MOVES)
    jobs = of_shape, noise.uniform(Slot.SHAPE, len(of_shape), 2)
    point, accepted = lax.scan(move, point, jobs)
    rates = accepted.reshape(_NUM_MOVES, -1).mean(axis=0, dtype=tuning.steps.dtype)
    return point, tuning.rescale(
        jnp.full_like(tuning.steps, metropolis.BEST_RATE).at[end:].set(rates)
    )
