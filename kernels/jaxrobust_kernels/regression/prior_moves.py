"""Metropolis moves that redraw one coefficient with a prior, however odd its posterior is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.metropolis import accepts
from jaxrobust_kernels.regression.noise import Noise, Slot
from jaxrobust_kernels.regression.target import Point, Target


class _Move(NamedTuple):
    """Which variable and which of the three kinds, and uniforms to place and to test a proposal."""

    variable: Array
    kind: Array
    u_cell: Array
    u_place: Array
    u_accept: Array


_WITH_OTHERS, _ALONE, _FROM_PRIOR = _KINDS = range(3)


def walk(noise: Noise, point: Point, target: Target) -> Point:
    """Three independent proposals for each. The coefficients without a prior follow.

    Two come from its approximate posterior, with the scale following: one moves the others that
    have priors too, and one holds them, lest they leave a spike. The last comes from the prior, for
    heavy tails can set aside the rows that dispute it.
    """
    assert target.coef_prior is not None
    prior = jax.tree.map(jnp.asarray, target.coef_prior)
    (m, k), end = prior.reading.shape, len(target.w) + len(target.z)

    def move(point: Point, job: _Move) -> tuple[Point, None]:
        j, position = job.variable, point.position
        laws = jax.tree.map(lambda a: a[j], (prior.priors, prior.posteriors))
        law, reading = select(job.kind == _FROM_PRIOR, *laws), prior.reading[j]
        edge, width, _, _ = law.cell((law.cdf <= job.u_cell).sum() - 1)
        old, new = matmul(reading, position[:k]), edge + width * job.u_place
        direction = jnp.where(
            job.kind == _WITH_OTHERS, reading / (reading**2).sum(), prior.alone[j]
        )
        position = position.at[:k].add((new - old) * direction)
        if target.law != "ep":
            before, after = (jnp.hypot(a - prior.centre[j], prior.reach[j]) for a in (old, new))
            position = position.at[end].add(jnp.log(after / before) * (job.kind != _FROM_PRIOR))
        proposal = target.evaluate(position)
        correction = jnp.nan_to_num(law.log_density(old), nan=0, neginf=-1e15) - law.log_density(
            new
        )
        return select(accepts(job.u_accept, point, proposal, correction), proposal, point), None

    numbers = jnp.arange(m * len(_KINDS))
    jobs = _Move(numbers % m, numbers // m, *noise.uniform(Slot.PRIORS, 3, len(numbers)))
    return lax.scan(move, point, jobs)[0]
