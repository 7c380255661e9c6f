"""Fit one proposal for all chains: a climb to the mode, and then adaptive importance sampling.

It runs in NumPy for a concrete target, where only the log density is compiled, and in JAX for a
traced one. Its random numbers are fixed, so a target's schedule does not depend on the user's key.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import (
    Array,
    iterate,
    linalg,
    namespace,
    operand,
    running_max,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.plan import Plan
from jaxrobust_kernels.regression import assessment, blocks
from jaxrobust_kernels.regression.blocks import Schedule
from jaxrobust_kernels.regression.climb import climb
from jaxrobust_kernels.regression.proposal import KNOTS, Chart, Mixture, Proposal
from jaxrobust_kernels.regression.scoring import Density
from jaxrobust_kernels.regression.target import Target

_SHAPE_WIDTH = 5  # A first guess at that of the shape's logit, over a coefficient's.
_NUM_POINTS, _MAX_ROUNDS = 1024, 4  # Of importance sampling.
_NUM_STRETCHED = (
    3  # Rows of highest leverage that the proposal allows for; as many more are probed.
)
_PROBES, _SHAPE_PROBES = 0.3, 0.25  # The shares of a sample that go out along those, and the shape.
_MAX_RESCALING = 3  # Of a width, in one round.
_SIGNIFICANT = 2  # A squared change in a moment, over its variance, below which it is dropped.
_KNOT_SHARES = np.array([math.erfc(-knot / 2**0.5) / 2 for knot in KNOTS])
_INNER_PIECES = 2  # Of a chart, on each side of the median. The others are its tails.
_NUM_PLACINGS = 16  # Draws of the places of rounded responses, to measure what they say.


def _suspects(target: Target, d: int) -> tuple[Array, Array]:
    """Gradients of what may have a long tail: those that the proposal allows for, and the next.

    They are the last coordinate, and the fit and the log scale at the rows of highest leverage.
    """
    xp = namespace(target.y)
    allowed, probed = [xp.eye(d, 1, 1 - d, dtype=target.y.dtype)], []
    for first, rows, weights in (0, target.w, 1 / (1 + target.y**2)), (len(target.w), target.z, 1):
        if len(rows):
            chosen = xp.argsort(-(rows**2).sum(axis=0) * weights)[: 2 * _NUM_STRETCHED]
            gradients = xp.pad(rows[:, chosen], ((first, d - first - len(rows)), (0, 0)))
            allowed.append(gradients[:, :_NUM_STRETCHED])
            probed.append(gradients[:, -_NUM_STRETCHED:])
    return xp.concatenate(allowed, axis=1), xp.concatenate(probed, axis=1)


def _directions(factor: Array, gradients: Array) -> Array:
    xp, along = namespace(factor), matmul(factor.T, gradients)
    return xp.nan_to_num(along / xp.linalg.norm(along, axis=0, keepdims=True))


def _first_proposal(target: Target, centre: Array, widths: Array, allowed: Array) -> Proposal:
    """With uncorrelated coordinates, of which the shape's is standard."""
    xp, shape = namespace(centre), (np.arange(len(centre)) == len(centre) - 1) & target.free
    chart = Chart(centre[-1] + widths[-1] * KNOTS.astype(centre.dtype))
    centre, widths = xp.where(shape, 0, centre), xp.where(shape, 1, widths)
    mixture = Mixture.along(_directions(xp.diag(widths), allowed))
    return Proposal(mixture, centre, xp.diag(widths), xp.diag(1 / widths), chart)


@functools.lru_cache(8)
def _variables(d: int) -> tuple[Array, Array]:
    """The normal and uniform variables of each round. Those that choose components are even."""
    generator = np.random.default_rng(0)
    normals = generator.standard_normal((_MAX_ROUNDS, d, _NUM_POINTS), np.float32)
    uniforms = generator.uniform(1e-6, 1 - 1e-6, (_MAX_ROUNDS, 2, _NUM_POINTS))
    uniforms[:, 0] = (np.arange(_NUM_POINTS) + 0.5) / _NUM_POINTS
    return normals, uniforms


def _with_probes(proposal: Proposal, probed: Array) -> Mixture:
    """A wider law than the proposal's, whose sample reaches the tails that it may miss."""
    xp, (shares, directions) = namespace(proposal), proposal.mixture
    directions = xp.concatenate([directions, _directions(proposal.factor, probed)], axis=1)
    others = directions.shape[1] - 1
    added = np.r_[_SHAPE_PROBES, np.full(others, _PROBES / others)].astype(shares.dtype)
    shares = xp.pad(shares, (0, probed.shape[1])) * (1 - added.sum())
    return Mixture(shares + np.pad(added, (len(shares) - len(added), 0)), directions)


def _normalised(log_weights: Array) -> Array:
    weights = namespace(log_weights).exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _matching_chart(logits: Array, weights: Array) -> Chart:
    """The one under which the shape's weighted sample is standard normal."""
    xp = namespace(logits)
    order = xp.argsort(logits)
    shares = xp.cumsum(weights[order]) - weights[order] / 2
    quantiles = xp.interp(_KNOT_SHARES.astype(logits.dtype), shares, logits[order])
    middle, least = len(KNOTS) // 2, (quantiles[-1] - quantiles[0] + 1e-3) / 500

    def outward(steps: Array) -> Array:
        """No piece is flat, and a tail, which the sample may not reach, never grows thinner."""
        tail = running_max(xp, steps[_INNER_PIECES:])
        return xp.cumsum(xp.concatenate([steps[:_INNER_PIECES], tail]) + least)

    steps = xp.diff(quantiles)
    below, above = outward(steps[:middle][::-1]), outward(steps[middle:])
    return Chart(quantiles[middle] + xp.concatenate([-below[::-1], 0 * below[:1], above]))


def _refined(
    old: Proposal, target: Target, positions: Array, log_sampled: Array, weights: Array
) -> Proposal:
    """The proposal that fits a weighted sample, which was drawn with the density ``log_sampled``.

    The same sample, weighted to the standard normal law, is a control variate for the moments. So
    their noise vanishes as the posterior becomes normal, and what remains is shrunk by a garrote.
    """
    xp = namespace(positions)
    if target.free:
        old = old._replace(chart=_matching_chart(positions[-1], weights))
    z, log_jacobian = old.standardised(positions, target)
    control = _normalised(log_jacobian - (z**2).sum(axis=0) / 2 - log_sampled)
    terms = xp.concatenate([z, xp.ones_like(z[:1])])
    weighted = terms * (weights - control)[None]
    change, variance = matmul(weighted, terms.T), matmul(weighted**2, terms.T**2)
    change = change * xp.maximum(0, 1 - _SIGNIFICANT * variance / change**2)
    change = xp.where(xp.isfinite(change**2), change, 0)
    shift = change[-1, :-1]
    values, vectors = linalg(xp).eigh(change[:-1, :-1] - xp.outer(shift, shift))
    widths = xp.clip(1 + values, _MAX_RESCALING**-2, _MAX_RESCALING**2)[None] ** 0.5
    root, inverse = (matmul(a, vectors.T) for a in (vectors * widths, vectors / widths))
    mixture = old.mixture._replace(directions=_directions(root, old.mixture.directions))
    return old._replace(
        mixture=mixture.reweighted(matmul(inverse, z - shift[:, None]), weights),
        centre=old.centre + matmul(old.factor, shift),
        factor=matmul(old.factor, root),
        inverse=matmul(inverse, old.inverse),
    )


def _judge(
    density: Density, proposal: Proposal, probed: Array, number: Any
) -> tuple[Schedule, Proposal, Array]:
    """By round ``number`` of sampling: a proposal's schedule, a better one, and if it will do."""
    xp, target, centre = namespace(proposal), density.target, proposal.centre
    wider = _with_probes(proposal, probed)
    z = wider.draw(*(xp.asarray(a, centre.dtype)[number] for a in _variables(len(centre))))
    (positions, log_jacobian), log_wider = proposal.positions(z, target), wider.log_density(z)
    log_sampled = log_wider - log_jacobian
    weights = _normalised(density(positions) - log_sampled)
    proposed = _normalised(proposal.mixture.log_density(z) - log_wider)
    count, good = assessment.draws_in_block(
        weights, proposed, blocks.length(target), target.num_rows
    )
    positions = xp.where(weights[None] > 0, positions, positions[:, weights.argmax(), None])
    log_sampled = xp.where(weights > 0, log_sampled, np.inf)
    mean = matmul(positions, weights)
    found = Schedule(
        proposal, operand(count), mean, matmul((positions - mean[:, None]) ** 2, weights)
    )
    if xp is np and good:
        return found, proposal, good
    return found, _refined(proposal, target, positions, log_sampled, weights), good


def _missing_information(density: Density, proposal: Proposal) -> Array:
    """The largest share of the variance along an axis that the places of rounded responses fix."""
    xp, centre, chart = namespace(proposal), proposal.centre, proposal.chart

    def add(state: tuple[Any, Array, Array]) -> tuple[tuple[Any, Array, Array], Array]:
        here = density._replace(given=state[0]).moved_to(centre, chart)
        slopes = here.differences(centre, proposal.factor, chart)[0]
        return (here.given, state[1] + slopes, state[2] + slopes**2), xp.asarray(False)

    _, total, squares = iterate(xp, add, (density.given, 0 * centre, 0 * centre), _NUM_PLACINGS)
    return (squares - total**2 / _NUM_PLACINGS).max() / (_NUM_PLACINGS - 1)


def _fit(target: Target, plan: Plan, device: Any = None) -> Schedule:
    xp = namespace(target.y)
    start: Any = target.join(jax.tree.map(lambda a: a[0], target.starts))
    start = np.asarray(start, float) if xp is np else start
    centre, d = Chart(KNOTS).coordinates(start[:, None], target)[0][:, 0], len(start)
    widths = xp.asarray(np.r_[np.ones(d - 1), _SHAPE_WIDTH**target.free], start.dtype)
    widths = widths * target.num_rows**-0.5
    allowed, probed = _suspects(target, d)
    unjudged = Schedule(
        _first_proposal(target, centre, widths, allowed), xp.int32(0), start, widths
    )
    if xp is np and target.multimodal:
        return unjudged
    density = Density.of(target, plan, device)
    top = climb(density, centre, widths)
    density = density._replace(given=top.given)

    def improve(state: tuple[Any, Schedule, Proposal]) -> tuple[tuple[Any, ...], Array]:
        found, following, good = _judge(density, state[2], probed, state[0])
        return (state[0] + 1, found, following), good

    first = 0, unjudged, _first_proposal(target, top.centre, top.widths, allowed)
    found: Schedule = iterate(xp, improve, first, _MAX_ROUNDS)[1]
    count = xp.where(target.multimodal, 0, found.num_draws)
    if density.given is not None:
        missing = _missing_information(density, found.proposal)
        count = assessment.draws_given_places(count, blocks.length(target), missing)
    return found._replace(num_draws=count)


_traced_fit = programs.jit("plan")(_fit)


def schedule(target: Target, plan: Plan, device: Any = None) -> Schedule:
    """A proposal, and how far to trust it. With several modes, every draw gets a sweep.

    A concrete target is scored on ``device``, even within a caller's ``jit``.
    """
    if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(target)):
        return _traced_fit(target, plan)
    with jax.core.eval_context(), np.errstate(all="ignore"):
        found = _fit(jax.device_get(target), plan, device)
        found = jax.tree.map(lambda a: np.asarray(a, target.y.dtype), found)
    return found._replace(num_draws=found.num_draws.astype(np.int32))
