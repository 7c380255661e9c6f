"""Blocks of independence Metropolis steps, which come between the sweeps of the default sampler.

The proposals do not depend on the chain, so a block's are drawn and scored all at once. Only the
choice among them is serial, and it touches one number a step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.plan import Plan
from jaxrobust_kernels.regression import conditionals
from jaxrobust_kernels.regression.assessment import PROPOSALS_FOR_A_DRAW
from jaxrobust_kernels.regression.metropolis import Tuning
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.proposal import Proposal
from jaxrobust_kernels.regression.scoring import score
from jaxrobust_kernels.regression.state import State, hold_places, offsets_at
from jaxrobust_kernels.regression.target import Parameters, Point, Target

_LENGTH = 256
_ROUNDED_LENGTH = 64  # Shorter, because only a sweep moves the places of rounded responses.
_UNROLLED = 8


class Schedule(NamedTuple):
    """What all chains share.

    Attributes:
        num_draws: The draws to keep from each block, or 0 where sweeps must do all the work.
        mean: Of the position. The sweeps between blocks are too few to tune themselves.
        variance: Of the position.
    """

    proposal: Proposal
    num_draws: Array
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
    """Which point each chain is at after each proposal. Arrays are ``(point, chain)``."""

    def test(now: tuple[Array, Array], job: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        index, proposed, bar = job
        now = select(now[1] < bar, (jnp.full_like(now[0], index), proposed), now)
        return now, now[0]

    jobs = jnp.arange(len(u)), log_weights, log_weights - jnp.log(u)
    first = jnp.zeros(u.shape[1], jnp.int32), log_weights[0]
    return lax.scan(test, first, jobs, unroll=_UNROLLED)[1]


def advance(
    seeds: Array, states: State, target: Target, schedule: Schedule, plan: Plan
) -> tuple[State, Parameters]:
    """One block of stacked chains, and ``(capacity, chain)`` draws; the schedule's come first.

    Points stay on the last axis, where a CPU's loops are vectorised.
    """
    proposal, size = schedule.proposal, length(target)
    (num_chains, d), own = states.point.position.shape, states.point.position.T

    def with_own(own: Any, drawn: Any) -> Array:
        first = np.arange(size)[None, None] == 0
        return jnp.where(first, own[..., None], drawn.reshape(d, num_chains, size))

    noise = Noise(seeds.T[..., None], target.y.dtype)
    uniforms = noise.uniform(Slot.PROPOSALS, d + 3, 1, size).reshape(d + 3, -1)
    z = proposal.mixture.draw(normal(uniforms[3:]), uniforms[1:3])
    z = with_own(proposal.standardised(own, target)[0], z).reshape(d, -1)
    positions, log_jacobian = proposal.positions(z, target)
    places = None
    if states.offsets is not None:
        hold = jax.vmap(lambda at, offsets: hold_places(target, at, offsets).places)
        places = hold(states.parameters, states.offsets)
    points = score(with_own(own, positions), places, target, plan)
    log_weights = points.log_density.ravel() + log_jacobian - proposal.mixture.log_density(z)
    visits = _visits(*(a.reshape(num_chains, size).T for a in (log_weights, uniforms[0])))
    ends = jnp.arange(1, capacity(target) + 1) * size // jnp.maximum(schedule.num_draws, 1)

    def finish(seed: Array, old: State, places: Array | None, points: Point, kept: Array) -> Any:
        points = jax.tree.map(lambda a: a[kept], points)
        if target.law == "ep":
            draws = conditionals.ep_scale(Noise(seed, target.y.dtype), target, points)
        else:
            draws = jax.vmap(target.split)(points.position)
        at, point = jax.tree.map(lambda a: a[-1], (draws, points))
        offsets = offsets_at(target.given(places), at)
        return State(at, point, schedule.tuning(target), offsets, old.ridges), draws

    kept = visits[jnp.minimum(ends, size) - 1].T
    return jax.vmap(finish, out_axes=(0, 1))(seeds, states, places, points, kept)
