"""The state of a Gibbs chain, and where chains start."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression.censoring import CensoredRows
from jaxrobust_kernels.regression.conditionals import cell_offsets
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.priors import CoefPrior, Histograms, Laws, Swaps
from jaxrobust_kernels.regression.ridges import Ridges
from jaxrobust_kernels.regression.target import Parameters, Point, Target


class State(NamedTuple):
    """A chain.

    Attributes:
        parameters: The current draw.
        offsets: Where each rounded response lies in its cell, or None.
        ridges: What the default sampler has learnt of a rounded or censored fit, or None.
    """

    parameters: Parameters
    point: Point
    tuning: Tuning
    offsets: Array | None
    ridges: Ridges | None


class Info(NamedTuple):
    """What happened in a step.

    Attributes:
        acceptance: The share of jumps accepted, or NUTS's mean acceptance probability.
        diverging: Whether a NUTS trajectory diverged.
    """

    acceptance: Array
    diverging: Array


CHAIN_CLASSES = (
    *(Target, CensoredRows, CoefPrior, Laws, Histograms, Swaps),
    *(Parameters, Point, Tuning, Ridges, State, Info),
)
"""The pytrees that a user's own loop holds."""


def noise_from(key: Array, target: Target) -> Noise:
    """The random variables of one step."""
    return Noise(seed_from(key), target.y.dtype)


def start(key: Array, target: Target, mode: Array | int) -> Array:
    """A position about two posterior widths from the first of ``target.starts``, or the second."""
    position = target.join(jax.tree.map(lambda a: jnp.asarray(a)[mode], target.starts))
    widths = jnp.full_like(position, jnp.minimum(2 / target.num_rows**0.5, 1))
    widths = widths.at[-1].set(1) if target.free else widths
    return position + widths * normal(noise_from(key, target).uniform(Slot.START, len(position)))


@any_mode
def init(key: Array, target: Target, num_warmup: int = 1000, mode: Array | int = 0) -> State:
    """A chain that will tune itself during its first ``num_warmup`` steps."""
    position = start(key, target, mode)
    return State(
        target.split(position),
        # The first proposal will be accepted, which spares compiling one more evaluation.
        Point(position, jnp.full_like(position[0], -jnp.inf), jnp.zeros_like(position[0])),
        Tuning.initial(position, target, num_warmup),
        None if target.half is None else jnp.zeros_like(target.y),
        None
        if target.half is None and target.censored is None
        else Ridges.initial(position, target),
    )


def refresh(state: State, target: Target, residuals: Array) -> State:
    """The chain in the same place, where another target has these ``residuals``."""
    return state._replace(point=target.evaluate(state.point.position, residuals))


def redraw_offsets(noise: Noise, target: Target, at: Parameters, offsets: Array) -> Array:
    """Move each unrounded response within its cell."""
    return cell_offsets(noise, dataclasses.replace(target, y=target.y + offsets), at, offsets)


def unround(noise: Noise, state: State, target: Target) -> tuple[State, Target]:
    """Draw the unrounded responses, if they are unknown, and return the target that has them."""
    if state.offsets is None:
        return state, target
    offsets = redraw_offsets(noise, target, state.parameters, state.offsets)
    target = dataclasses.replace(target, y=target.y + offsets)
    return state._replace(point=target.evaluate(state.point.position), offsets=offsets), target


def hold_places(target: Target, at: Parameters, offsets: Array) -> Target:
    """The target given the places that these unrounded responses have ``at`` some parameters."""
    cells, factors = target.cells(at)
    return target.given(cells.places(offsets * factors))


def offsets_at(held: Target, at: Parameters) -> Array | None:
    """The unrounded responses that keep the places of ``held``, if it has any."""
    if held.places is None:
        return None
    cells, factors = held.cells(at)
    return cells.offsets(held.places)[0] / factors
