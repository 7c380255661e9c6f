"""The collapsed Gibbs sampler: the shape moves with the latent variables integrated out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.regression import conditionals, metropolis, prior_moves, ridges
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Noise
from jaxrobust_kernels.regression.state import (
    Info,
    State,
    hold_places,
    init,
    noise_from,
    offsets_at,
    unround,
)
from jaxrobust_kernels.regression.target import Point, Target

__all__ = ["init", "step"]

_GOOD_RATE = 0.4
_PERIOD = 8
_NUM_ROUNDED_SWEEPS, _NUM_CENSORED_SWEEPS = 4, 2
# Few rows in two cells leave a funnel towards scale zero, in whose neck a chain lingers.
_FUNNEL_RATE, _FUNNEL_ROWS, _NUM_FUNNEL_SWEEPS = 0.27, 300, 12


class _Pending(NamedTuple):
    """The state of a loop that sweeps once if that is ``due``, and otherwise not at all."""

    due: Array
    seed: Array
    point: Point
    tuning: Tuning


def sweep(noise: Noise, point: Point, target: Target, tuning: Tuning) -> tuple[Point, Tuning]:
    """Update every parameter in turn. An EP scale stays integrated out."""
    ep = target.law == "ep"
    walks = ep or not target.conjugate
    point, tuning = metropolis.walk(
        noise, point, target, tuning, coef=walks, shape=True, scale=walks and not ep
    )
    if target.coef_prior is not None:
        point = prior_moves.walk(noise, point, target)
    if walks:
        return point, tuning
    at = target.split(point.position)
    logs = conditionals.log_precisions(noise, target, at)
    position = target.join(conditionals.normal_regression(noise, target, at, logs))
    return target.evaluate(position), tuning


def _sweep_if(due: Array, noise: Noise, point: Point, target: Target, tuning: Tuning) -> _Pending:
    """Unlike a cond, a loop is still skipped under vmap when no chain needs it."""

    def once(now: _Pending) -> _Pending:
        swept = sweep(noise._replace(seed=now.seed), now.point, target, now.tuning)
        # The seed changes, or XLA would hoist the random variables out and always make them.
        return _Pending(jnp.zeros_like(now.due), ~now.seed, *swept)

    return lax.while_loop(lambda now: now.due, once, _Pending(due, noise.seed, point, tuning))


@any_mode
def step(key: Array, state: State, target: Target) -> tuple[State, Info]:
    """One draw: a sweep, and then jumps, which propose all parameters at once.

    A jump costs one pass over the data and a sweep costs ten or more. Where warm-up found that
    jumps are mostly accepted, as they are with many rows, only every eighth step has a sweep.
    """
    noise = noise_from(key, target)
    if state.ridges is not None:
        return _interval_step(noise, state, target)
    point, tuning = state.point, state.tuning
    if target.law == "normal" and not len(target.z) and target.conjugate:
        point, tuning = sweep(noise, point, target, tuning)  # An exact draw.
        rate = jnp.zeros_like(tuning.jump_rate)
    else:
        due = (tuning.jump_rate < _GOOD_RATE) | (tuning.age % _PERIOD == 0)
        _, _, point, tuning = _sweep_if(due, noise, point, target, tuning)
        point, rate = metropolis.jump(noise, point, target, tuning)
    if target.law == "ep":
        parameters = conditionals.ep_scale(noise, target, point)
    else:
        parameters = target.split(point.position)
    state = State(parameters, point, tuning.observe(point.position, rate), None, None)
    return state, Info(rate, jnp.array(False))


def _interval_step(noise: Noise, state: State, target: Target) -> tuple[State, Info]:
    """For rounded or censored responses: a sweep; or several, if poor jumps call for them."""

    def again(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        return _interval_sweep(noise.shifted(number), carry[0], target)

    several = _NUM_CENSORED_SWEEPS if state.offsets is None else _NUM_ROUNDED_SWEEPS
    count = jnp.where(state.tuning.jump_rate < _GOOD_RATE, several, 1)
    if state.offsets is not None:
        funnel = (state.tuning.jump_rate < _FUNNEL_RATE) & (target.num_rows <= _FUNNEL_ROWS)
        count = jnp.where(funnel, _NUM_FUNNEL_SWEEPS, count)
    first = state, state.tuning.jump_rate
    state, rate = lax.fori_loop(jnp.uint32(0), count.astype(jnp.uint32), again, first)
    assert state.ridges is not None
    position, tuning = state.point.position, state.tuning
    learnt = state.ridges.observe(position, target, tuning.weight)
    state = state._replace(tuning=tuning.observe(position, rate), ridges=learnt)
    return state, Info(rate, jnp.array(False))


def _interval_sweep(noise: Noise, state: State, target: Target) -> tuple[State, Array]:
    """Gibbs draws given the hidden responses, and then Metropolis moves given any places."""
    state, exact = unround(noise, state, target)
    assert state.ridges is not None
    at = state.parameters
    if target.coef_prior is None:
        exact = conditionals.completed(noise, exact, at)
        logs = conditionals.log_precisions(noise, exact, at)
        at = conditionals.normal_regression(noise, exact, at, logs)
    held = target if state.offsets is None else hold_places(target, at, state.offsets)
    point = held.evaluate(held.join(at))
    point, tuning = metropolis.walk(
        noise, point, held, state.tuning, coef=not target.conjugate, shape=False
    )
    if target.coef_prior is not None:
        point = prior_moves.walk(noise, point, held)
    point, tuning = ridges.walk(noise, point, held, tuning, state.ridges)
    point, rate = metropolis.jump(noise, point, held, tuning)
    at = target.split(point.position)
    return State(at, point, tuning, offsets_at(held, at), state.ridges), rate
