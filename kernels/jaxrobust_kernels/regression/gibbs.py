"""The collapsed Gibbs sampler: the shape moves with the latent variables integrated out."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.regression import conditionals, metropolis
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Noise
from jaxrobust_kernels.regression.state import Info, State, init, noise_from, unround
from jaxrobust_kernels.regression.target import Point, Target

__all__ = ["init", "step"]

_GOOD_RATE = 0.4
_PERIOD = 8


def sweep(noise: Noise, point: Point, target: Target, tuning: Tuning) -> tuple[Point, Tuning]:
    """Update every parameter in turn. An EP scale stays integrated out."""
    ep = target.law == "ep"
    point, tuning = metropolis.walk(noise, point, target, tuning, coef=ep, shape=True)
    if ep:
        return point, tuning
    at = target.split(point.position)
    logs = conditionals.log_precisions(noise, target, at)
    position = target.join(conditionals.normal_regression(noise, target, at, logs))
    return target.evaluate(position), tuning


def step(key: Array, state: State, target: Target) -> tuple[State, Info]:
    """One draw: a sweep, and then jumps, which propose all parameters at once.

    A jump costs one pass over the data and a sweep costs ten or more. Where warm-up found that
    jumps are mostly accepted, as they are with many rows, only every eighth step has a sweep.
    """
    noise = noise_from(key, target)
    state, target = unround(noise, state, target)
    point, tuning = state.point, state.tuning
    if target.law == "normal" and not len(target.z):  # The sweep is then an exact draw.
        point, tuning = sweep(noise, point, target, tuning)
        rate = jnp.zeros_like(tuning.jump_rate)
    else:
        due = (tuning.jump_rate < _GOOD_RATE) | (tuning.age % _PERIOD == 0)
        due |= state.offsets is not None
        # Unlike a cond, a loop is still skipped under vmap when no chain needs it.
        # Its seed changes, or XLA would hoist the random variables out and always make them.
        _, _, point, tuning = lax.while_loop(
            lambda c: c[0],
            lambda c: (c[0] & False, ~c[1], *sweep(noise._replace(seed=c[1]), c[2], target, c[3])),
            (due, noise.seed, point, tuning),
        )
        point, rate = metropolis.jump(noise, point, target, tuning)
    if target.law == "ep":
        parameters = conditionals.ep_scale(noise, target, point)
    else:
        parameters = target.split(point.position)
    state = State(parameters, point, tuning.observe(point.position, rate), state.offsets)
    return state, Info(rate, jnp.array(False))
