"""Metropolis moves that redraw the coefficients with priors, however odd their posterior is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.numerics.arrays import absolute, anywhere, each, iterate, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.metropolis import accepts
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.pilot import ScaledRows
from jaxrobust_kernels.regression.priors import CoefPrior, Histograms
from jaxrobust_kernels.regression.target import Point, Target

_SWAP, _WITH_OTHERS, _ALONE, _FROM_PRIOR, _SPARSE = range(5)
_PRIOR_SHARES = 0, 0, 0, 1, 0.5  # By kind: of the proposal, whose rest is the posterior.
_SHAPE_STEP = 2.0  # In its logit.
_MAX_REFITS, _LEAST_SHIFT = 40, 1e-6


class _Move(NamedTuple):
    """Which variable and which kind, and uniforms to place and to test a proposal."""

    variable: Array
    kind: Array
    u_cell: Array
    u_place: Array
    u_shape: Array
    u_accept: Array


def walk(noise: Noise, point: Point, target: Target) -> Point:
    """A swap between modes, and then independent proposals for each variable.

    Two come from its approximate posterior, with the scale and the coefficients without a prior
    following: one moves the others that have priors too, and one holds them, lest they leave a
    spike. The third comes from the prior. Heavy tails can set aside the rows that dispute a prior,
    so they get a fourth, which moves the fit of few rows, and df with it.
    """
    assert target.coef_prior is not None
    prior = jax.tree.map(jnp.asarray, target.coef_prior)

    def move(point: Point, job: _Move) -> tuple[Point, None]:
        proposals = (f(point.position, job, prior, target) for f in (_swapped, _redrawn))
        position, correction = select(job.kind == _SWAP, *proposals)
        proposal = target.evaluate(position)
        return select(accepts(job.u_accept, point, proposal, correction), proposal, point), None

    m, last = len(prior.reading), _SPARSE if target.law == "t" else _FROM_PRIOR
    numbers = jnp.arange(m - 1, m * (last + 1))
    jobs = _Move(numbers % m, numbers // m, *noise.uniform(Slot.PRIORS, 4, len(numbers)))
    return lax.scan(move, point, jobs)[0]


def _changed(position: Array, coef: Array, log_scale: Array, target: Target) -> Array:
    """With other coefficients, and an addition to the log of the scale if that is sampled."""
    position = position.at[: len(coef)].set(coef)
    return position if target.law == "ep" else position.at[len(coef) + len(target.z)].add(log_scale)


def _swapped(position: Array, job: _Move, prior: CoefPrior, target: Target) -> tuple[Array, Array]:
    swap = jax.tree.map(lambda a: a[(job.u_cell < 0.5).astype(jnp.int32)], prior.swaps)
    coef = swap.shift + matmul(swap.matrix, position[: len(target.w)])
    return _changed(position, coef, swap.log_scale, target), swap.log_jacobian


def _redrawn(position: Array, job: _Move, prior: CoefPrior, target: Target) -> tuple[Array, Array]:
    j, kind, coef = job.variable, job.kind, position[: len(target.w)]
    share, reading = jnp.asarray(_PRIOR_SHARES, position.dtype)[kind], prior.reading[j]
    cdf = share * prior.priors.cdf[j] + (1 - share) * prior.posteriors.cdf[j]
    law = Histograms(prior.priors.edges[j], cdf)
    edge, width, _, _ = law.cell((law.cdf <= job.u_cell).sum() - 1)
    old, new = matmul(reading, coef), edge + width * job.u_place
    direction = jnp.select(
        [kind == _WITH_OTHERS, kind == _SPARSE],
        [reading / (reading**2).sum(), prior.sparse[j]],
        prior.alone[j],
    )
    before, after = (jnp.hypot(a - prior.centre[j], prior.reach[j]) for a in (old, new))
    log_scale = jnp.log(after / before) * (share == 0)
    position = _changed(position, coef + (new - old) * direction, log_scale, target)
    if target.free:
        position = position.at[-1].add(_SHAPE_STEP * normal(job.u_shape) * (kind == _SPARSE))
    back = jnp.nan_to_num(law.log_density(old), nan=0, neginf=-1e15)
    return position, back - law.log_density(new)


@anywhere()
def sparse_changes(rows: ScaledRows, reading: Any, wanted: Any) -> Any:
    """For each row of ``reading``, the change that adds one to it and moves the fits least in sum.

    That is the change of a small category alone, however the categories are coded. It is found by
    reweighted least squares, and only if it is ``wanted``.
    """
    xp = namespace(rows, reading, wanted)

    def one(row: Any) -> Any:
        def step(state: tuple[Any, Any]) -> tuple[tuple[Any, Any], Any]:
            inverse = linalg(xp).inv(rows.factor(state[1] ** -0.5))
            change = matmul(inverse, matmul(row, inverse))
            change = change / matmul(row, change)
            shifts = absolute(matmul(rows.x, change))
            shifts = xp.maximum(shifts / shifts.max(), _LEAST_SHIFT)
            return (change, shifts), absolute(shifts - state[1]).max() < _LEAST_SHIFT

        first = row / (row**2).sum(), xp.ones_like(rows.y)
        return iterate(xp, step, first, _MAX_REFITS * wanted)[0]

    return each(one, reading) if xp is np else lax.map(one, reading)
