"""NumPyro's No-U-Turn sampler on the collapsed posterior."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.regression import prior_moves
from jaxrobust_kernels.regression.conditionals import ep_scale
from jaxrobust_kernels.regression.state import Info, noise_from, start
from jaxrobust_kernels.regression.target import Parameters, Target

_FIRST_STEP = 0.3
_ACCEPTANCE = 0.9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A chain: its current draw, and NumPyro's ``HMCState`` without the key."""

    parameters: Parameters
    inner: Any
    num_warmup: int = dataclasses.field(metadata={"static": True})


def _units(target: Target, position: Array) -> Array:
    """Rough posterior widths. NumPyro shrinks its mass matrix toward one fixed scale."""
    n = target.num_rows
    units = jnp.full_like(position, n**-0.5)
    return units.at[-1].set(jnp.minimum(1, 3 * n**-0.25)) if target.free else units


def _position(target: Target, scaled: Array) -> Array:
    """The position at NumPyro's coordinates, which must be in JAX's default float."""
    return (scaled * _units(target, scaled)).astype(target.y.dtype)


def _potential(target: Target, scaled: Array) -> Array:
    return -target.evaluate(_position(target, scaled)).log_density.astype(float)


def _build(
    key: Array, target: Target, scaled: Array, num_warmup: int
) -> tuple[Any, Callable[[Any], Any]]:
    """NumPyro's first state and its kernel, which works only once that state has been made."""
    from numpyro.infer.hmc import hmc

    if target.half is not None:
        raise ValueError('NUTS cannot fit rounded responses; use sampler="gibbs".')
    begin, advance = hmc(lambda z: _potential(target, z))
    with jax.default_matmul_precision("highest"):
        inner = begin(
            scaled, num_warmup, step_size=_FIRST_STEP, target_accept_prob=_ACCEPTANCE, rng_key=key
        )
    return inner, advance


def _keyless(inner: Any) -> Any:
    return inner._replace(rng_key=None, adapt_state=inner.adapt_state._replace(rng_key=None))


@any_mode
def init(key: Array, target: Target, num_warmup: int = 1000, mode: Array | int = 0) -> State:
    """A chain that will tune itself during its first ``num_warmup`` steps."""
    position = start(key, target, mode)
    scaled = (position / _units(target, position)).astype(float)
    inner, _ = _build(key, target, scaled, num_warmup)
    return State(target.split(position), _keyless(inner), num_warmup)


def refresh(state: State, target: Target) -> State:
    """The chain in the same place, with the energy and the gradient of another target."""
    energy, gradient = jax.value_and_grad(_potential, 1)(target, state.inner.z)
    inner = state.inner._replace(potential_energy=energy, z_grad=gradient)
    return dataclasses.replace(state, inner=inner)


@any_mode
def step(key: Array, state: State, target: Target) -> tuple[State, Info]:
    """Moves that cross between the modes of any priors, one trajectory, and an exact EP scale."""
    if target.coef_prior is not None:
        point = target.evaluate(_position(target, state.inner.z))
        position = prior_moves.walk(noise_from(key, target), point, target).position
        scaled = (position / _units(target, position)).astype(state.inner.z.dtype)
        state = refresh(dataclasses.replace(state, inner=state.inner._replace(z=scaled)), target)
    _, advance = _build(key, target, state.inner.z, state.num_warmup)
    adaptation = state.inner.adapt_state._replace(rng_key=key)  # It draws nothing from this key.
    with jax.default_matmul_precision("highest"):
        inner = advance(state.inner._replace(rng_key=key, adapt_state=adaptation))
    position = _position(target, inner.z)
    if target.law == "ep":
        parameters = ep_scale(noise_from(key, target), target, target.evaluate(position))
    else:
        parameters = target.split(position)
    info = Info(inner.accept_prob, inner.diverging)
    return State(parameters, _keyless(inner), state.num_warmup), info
