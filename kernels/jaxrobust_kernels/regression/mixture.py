"""The classical Gibbs samplers: Student-t as a mixture of normals, and EP as one of uniforms."""

import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.regression import conditionals, gibbs, metropolis
from jaxrobust_kernels.regression.state import Info, State, init, noise_from, unround
from jaxrobust_kernels.regression.target import Target

__all__ = ["init", "step"]


@any_mode
def step(key: Array, state: State, target: Target) -> tuple[State, Info]:
    """One draw. It is exact, but df and the EP coefficients move ever slower as n grows.

    Censored responses, and priors on the coefficients, get the default sampler's step.
    """
    if not target.conjugate:
        return gibbs.step(key, state, target)
    noise, ep = noise_from(key, target), target.law == "ep"
    state, target = unround(noise, state, target)
    point, tuning = metropolis.walk(noise, state.point, target, state.tuning, coef=False, shape=ep)
    if ep:
        at = conditionals.uniform_regression(
            noise, target, conditionals.ep_scale(noise, target, point)
        )
    else:
        at = target.split(point.position)
        logs = conditionals.log_precisions(noise, target, at)
        if target.free:
            shape = conditionals.shape_given_precisions(noise, target, at.shape, logs)
            at = at._replace(shape=shape)
        at = conditionals.normal_regression(noise, target, at, logs)
    point, rate = target.evaluate(target.join(at)), jnp.zeros_like(tuning.jump_rate)
    state = state._replace(parameters=at, point=point, tuning=tuning.observe(point.position, rate))
    return state, Info(rate, jnp.array(False))
