"""Blocks of independence Metropolis steps, which come between the sweeps of the default sampler.

The proposals do not depend on the chain, so a block's are drawn and scored all at once. Only the
choice among them is serial, and it touches one number a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.regression import conditionals
from jaxrobust_kernels.regression.assessment import PROPOSALS_FOR_A_DRAW
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Slot, normal
from jaxrobust_kernels.regression.proposal import Proposal
from jaxrobust_kernels.regression.scoring import score
from jaxrobust_kernels.regression.state import State, hold_places, noise_from, offsets_at
from jaxrobust_kernels.regression.target import Parameters, Target

_LENGTH = 256
_ROUNDED_LENGTH = 64  # Shorter, because only a sweep moves the places of rounded responses.
_UNROLLED = 8


class Schedule(NamedTuple):
    """What all chains share.

    Attributes:
        count: The draws to keep from each block, or 0 where sweeps must do all the work.
        mean: Of the position. The sweeps between blocks are too few to tune themselves.
        variance: Of the position.
    """

    proposal: Proposal
    count: Array
    mean: Array
    variance: Array

    def tuning(self, target: Target) -> Tuning:
        """For the sweeps between blocks."""
        return Tuning.fixed(self.mean, self.variance, target)


def length(target: Target) -> int:
    """The points in a block. The first is the chain's own."""
    return _LENGTH if target.half is None else _ROUNDED_LENGTH


def capacity(target: Target) -> int:
    """The most draws that are kept from a block."""
    return int(length(target) / PROPOSALS_FOR_A_DRAW[0])


def _visits(log_weights: Array, u: Array) -> Array:
    """Which point the chain is at after each proposal."""

    def test(now: tuple[Array, Array], job: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (_, current), (index, proposed, bar) = now, job
        now = jnp.where(current < bar, index, now[0]), jnp.where(current < bar, proposed, current)
        return now, now[0]

    jobs = jnp.arange(len(u), dtype=jnp.int32), log_weights, log_weights - jnp.log(u)
    return lax.scan(test, (jnp.int32(0), log_weights[0]), jobs, unroll=_UNROLLED)[1]


def advance(
    key: Array, state: State, target: Target, schedule: Schedule, tile: int
) -> tuple[State, Parameters]:
    """One block of one chain, and ``capacity`` draws. The first ``count`` are evenly spaced."""
    noise, proposal, size = noise_from(key, target), schedule.proposal, length(target)
    held = target if state.offsets is None else hold_places(target, state.parameters, state.offsets)
    uniforms = noise.uniform(Slot.PROPOSALS, len(proposal.centre) + 3, size)
    own, first = state.point.position[:, None], np.arange(size)[None] == 0
    z = proposal.mixture.draw(normal(uniforms[3:]), uniforms[1:3])
    z = jnp.where(first, proposal.standardised(own, target)[0], z)
    positions, log_jacobian = proposal.positions(z, target)
    points = score(jnp.where(first, own, positions), held, tile)
    log_weights = points.log_density + log_jacobian - proposal.mixture.log_density(z)
    visits = _visits(log_weights, uniforms[0])
    ends = jnp.arange(1, capacity(target) + 1) * size // jnp.maximum(schedule.count, 1)
    kept = jax.tree.map(lambda a: a[visits[jnp.minimum(ends, size) - 1]], points)
    if target.law == "ep":
        draws = conditionals.ep_scale(noise, target, kept)
    else:
        draws = jax.vmap(target.split)(kept.position)
    at, point = jax.tree.map(lambda a: a[-1], (draws, kept))
    return State(at, point, schedule.tuning(target), offsets_at(held, at), state.ridges), draws
