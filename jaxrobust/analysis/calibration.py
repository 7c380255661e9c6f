"""How far from the draws' mean the truth lies over repeated samples.

The squared distance, in the metric of the draws' covariance, is close to Hotelling's statistic.
This module finds its degrees of freedom and its scale. ``docs/regions.md`` gives the reasons
for each correction, and ``bench/coverage.py`` measures the outcome.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.analysis.allowance import Allowance
from jaxrobust.analysis.moments import Moments, holding, length, moments_of
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import MANY_ROWS, Evidence, notably_few
from jaxrobust_kernels.numerics import arrays, fisher
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul

# These, and the constants of ``_shrinkage``, were chosen by simulation.
_PEAK_POWER = 3.25
_LEAST_SHRINKAGE = 0.25
_SMALL_SAMPLE = 30
_TAIL_COST = 8
_DEPTH_SHIFTS = 3

_MANY_UNITS = 1e6
_TIED, _PILE = 1e-4, 0.01  # Draws within so many sds are equal, and this share of them is a pile.
_LOG_TIMES = np.arange(-8, 16, 0.75)


class Shortfalls(NamedTuple):
    """Why calibration can fail. All but ``crowded`` have a last axis of samples."""

    num_observations: Array
    rank: Array
    fewest: Array
    few: Array
    informed: Array
    crowded: Array

    @property
    def none(self) -> Array:
        """Whether the calibration holds."""
        return ~((self.few | self.informed).any(axis=-1) | self.crowded)

    def refuse(self) -> None:
        """Raise for the first shortfall, if any, of one concrete posterior."""
        n, rank, fewest, *faults, crowded = map(np.asarray, self)
        causes = (
            "calibration needs at least {least} for draws that span {rank} dimensions; collect "
            "more rows or use fewer columns",
            "a prior whose concentration is above the square root of that can hold the region "
            "away from the truth; sample with prior=None",
        )
        for bad, cause in zip(faults, causes, strict=True):
            if bad[i := bad.argmax()]:
                cause = cause.format(least=math.ceil(fewest[i]), rank=int(rank[i]))
                raise ValueError(
                    f"{f'Group number {i}' if len(n) > 1 else 'The sample'} has {n[i]:.0f} "
                    f"observations, but {cause}. credible_region has no such limit."
                )
        if crowded:
            raise ValueError(
                "The draws span too many dimensions to calibrate from so few observations and "
                'draws; raise num_draws, compare fewer groups or columns, or use kind="box".'
            )


def _fewest(rank: Array, of_quantiles: bool) -> Array:
    """Hotelling's law is exact for normal means, which therefore need fewer rows."""
    return namespace(rank).maximum(1.5 * rank, rank + (4 if of_quantiles else 2))


def _at_once(kernel: Callable[..., Array], *arguments: Any) -> Array:
    """Concrete arguments give a concrete result, even inside a caller's ``jit``."""
    if is_traced(arguments):
        return kernel(*arguments)
    with jax.core.eval_context():
        return kernel(*arguments)


class Calibration(NamedTuple):
    """The law of the truth's distance from the centre, as the larger of two bounds.

    Attributes:
        top: Degrees of freedom of an F law; the distance is ``sqrt(scale * F)``.
        bottom: Its other degrees of freedom.
        distances: The draws' own distances, stretched; the second bound.
        leniency: That bound may leave out this many times the share of draws that a level does.
        bias: The most that a prior, or the bias of a depth, adds to either.
        num_sides: Among how many sides of a box the F bound shares out its misses.
    """

    top: Array
    bottom: Array
    scale: Array
    distances: Array
    leniency: Array
    bias: Array
    shortfalls: Shortfalls
    num_sides: Array | int = 1

    def radius(self, level: float) -> Array:
        """The distance within which the truth lies in ``level`` of samples."""
        xp = namespace(self.distances)
        critical = _at_once(
            fisher.critical_value, (1 - level) / self.num_sides, self.top, self.bottom
        )
        smooth = xp.sqrt(self.scale * xp.asarray(critical, self.scale.dtype))
        drawn = holding(self.distances, 1 - (1 - level) * self.leniency)
        return xp.maximum(smooth, drawn) + self.bias

    def tail(self, distance: Array) -> Array:
        """One less the level at which ``radius`` reaches ``distance``."""
        xp = namespace(self.distances, distance)
        distance = xp.maximum(distance - self.bias, 0)
        value = xp.minimum(distance, 1e15) ** 2 / self.scale
        smooth = xp.asarray(_at_once(fisher.tail, value, self.top, self.bottom), distance.dtype)
        beyond = (self.distances >= distance[..., None]).mean(axis=-1, dtype=distance.dtype)
        return xp.maximum(smooth, beyond / self.leniency)


def as_drawn(moments: Moments) -> Calibration:
    """No correction: the draws' own distances decide."""
    xp = namespace(moments.distances)
    one = xp.ones(moments.rank.shape, moments.unit.dtype)
    fine = xp.zeros((*one.shape, 1), bool)
    shortfalls = Shortfalls(
        one[..., None], one[..., None], one[..., None], fine, fine, fine[..., 0]
    )
    return Calibration(one, 100 * one, 1e-8 * one, moments.distances, one, 0 * one, shortfalls)


def calibrate(
    evidence: Evidence, allowance: Allowance, draws: Array, moments: Moments
) -> Calibration:
    """Calibrate the ``moments`` of ``(..., num_draws, d)`` draws, whose unbounded entries are 0."""
    xp, batch = namespace(draws), moments.rank.shape
    evidence = _of_derived(evidence, allowance) if evidence.derivations else evidence
    dtype, num_draws, box = moments.unit.dtype, draws.shape[-2], moments.whitening is None
    n, mass = evidence.effective.astype(dtype), evidence.prior_mass.astype(dtype)
    if n.shape[-1] == 1:
        samples = Moments._make(a if a is None else xp.expand_dims(a, len(batch)) for a in moments)
    else:
        parts = draws if evidence.sample_draws is None else evidence.sample_draws
        samples = moments_of(
            parts.reshape(*batch, num_draws, n.shape[-1], -1).swapaxes(-2, -3), box
        )

    # Few rows lie beyond an extreme quantile, and they skew its estimate.
    extremity = xp.where(allowance.unbounded, 0, xp.abs(2 * allowance.quantile - 1)).astype(dtype)
    widened = (allowance.below < 1) | (allowance.above < 1)
    rows = allowance.rows.astype(dtype)
    if evidence.levels is not None:  # A contrast is not as skewed as its few rows suggest.
        rows = xp.where(widened, rows, n.min(axis=-1, keepdims=True))
    skew = (1 + _TAIL_COST * extremity**2 / xp.maximum(rows * (1 - extremity), 1e-3)).max(axis=-1)
    spans = xp.minimum(samples.rank, 1) if box else samples.rank
    fewest = _fewest(spans, evidence.rests_on_quantiles)
    # A sample that bounds none of its entries takes no part.
    idle = allowance.unbounded.all(axis=-1, keepdims=True)
    if evidence.contrast is None:
        idle = allowance.unbounded.reshape(*n.shape, -1).all(axis=-1)
    given, n = evidence.num_observations.astype(dtype), xp.where(idle, 1e6, xp.maximum(n, 2))
    few, informed = ~(idle | (given >= fewest)), mass**2 > xp.where(idle, xp.inf, given)
    shortfalls = Shortfalls(given, spans, fewest, few, informed, xp.zeros(batch, bool))
    n = xp.where(shortfalls.none[..., None], n, 1e6)
    # By Cauchy and Schwarz, a prior moves a linear statistic by at most this many posterior sds.
    bias = xp.sqrt((mass * (1 + mass / n)).sum(axis=-1))
    if (
        depths := allowance.depth if evidence.of_depths is None else evidence.of_depths
    ) is not None:
        # Near the median, the draws' shift from the sample's depths shows part of their bias.
        shift = ((depths - moments.centre) / moments.unit * moments.varies).astype(dtype)
        bias = bias + _DEPTH_SHIFTS * length(shift[..., None, :], moments.whitening)[..., 0]

    like_means = not evidence.of_quantiles or evidence.num_effective is not None
    one, rank = xp.ones(batch, dtype), xp.maximum(moments.rank, 1).astype(dtype)
    thinnest = _thinnest(evidence, allowance, one)
    if box:
        # Only the draws know the sides' joint tail. The F bound is one side's t interval.
        stretch = 1 + xp.log(2 * rank) * (1 / n.min(axis=-1) + 2 / num_draws)
        distances = moments.distances * xp.sqrt(skew * stretch)[..., None]
        # Each of a few means has a t tail of its own, which the draws do not show.
        least = xp.minimum(n.min(axis=-1), thinnest)
        student = (least < MANY_ROWS) & like_means
        scale = xp.where(student, (least + 1) / (least - 1), skew)
        sides = xp.where(student, rank, 1)
        return Calibration(one, least - 1, scale, distances, one, bias, shortfalls, sides)

    shares, freedom = _welch(evidence, moments, samples, n)
    kurtosis = _sign_kurtosis(evidence, samples, n)
    scale = skew * (1 + (rank - 1) / (freedom + 1) * (shares * (kurtosis - 1)).sum(axis=-1))
    spatial = evidence.p == 2 and not (evidence.equivariant or evidence.columns or like_means)
    sharp = spatial & (extremity == 0).all(axis=-1) & (samples.rank > 1).all(axis=-1)
    if like_means:
        # The Bayesian bootstrap understates a mean's variance, and a quantile's only in clusters.
        ratio = xp.maximum((shares * (n + 1) / (n - 1)).sum(axis=-1), 1 + 2 / (thinnest - 1))
    else:
        ratio = xp.where(sharp, (shares * _shrinkage(samples, n, kurtosis)).sum(axis=-1), 1)

    # The draws' covariance is a Wishart estimate of a Wishart estimate; match its inverse's mean.
    freedom = 1 / (1 / freedom + xp.maximum(1 - rank / freedom, 0) / (num_draws - 1))
    bottom = xp.maximum(freedom - rank + 1, 1)
    scale = scale * freedom / bottom
    return Calibration(
        top=rank,
        bottom=xp.minimum(bottom, thinnest - 1),
        scale=scale * ratio * rank * (1 + 1 / num_draws),
        distances=moments.distances * xp.sqrt(xp.where(sharp, 1, scale))[..., None],
        leniency=xp.where(sharp, xp.maximum(_SMALL_SAMPLE / n.min(axis=-1), 1), 1),
        bias=bias,
        shortfalls=shortfalls._replace(crowded=(bottom < 1.9) & (rank > 1)),
    )


def around_estimate(
    evidence: Evidence, draws: Array, moments: Moments, estimate: Array
) -> Calibration:
    """Wald's law, for the distance of the sample's ``estimate`` of gaps between quantiles.

    The draws' covariance overstates that of such gaps, by more than its noise costs. So only few
    draws, clusters or heavy rows take degrees of freedom.
    """
    xp, dtype, source = namespace(draws), moments.unit.dtype, evidence.derivations[0].evidence
    units = xp.full_like(source.effective, _MANY_UNITS)
    if source.entry_rows is not None:
        units = xp.minimum(units, source.entry_rows.min(axis=-1))
    units = (units if source.num_effective is None else source.num_effective).astype(dtype)
    given, mass = source.num_observations.astype(dtype), source.prior_mass.astype(dtype)
    rank, n = xp.maximum(moments.rank, 1).astype(dtype), xp.maximum(units[..., 0], 2)
    freedom = 1 / (1 / (n - 1) + xp.maximum(1 - rank / (n - 1), 0) / (draws.shape[-2] - 1))
    bottom, fewest = xp.maximum(freedom - rank + 1, 1), _fewest(rank[..., None], True)
    few = (given < fewest) & (source.num_effective is not None)
    crowded = (bottom < 1.9) & (rank > 1)
    # Tied responses pile the draws on zero, which may be far from the estimate in their spread.
    unit = moments.unit[..., None, :]
    tied = ((xp.abs(draws) < _TIED * unit).mean(axis=-2) > _PILE) & moments.varies
    from_estimate = length((draws - estimate[..., None, :]) / unit, moments.whitening) * (1 + _TIED)
    return Calibration(
        top=rank,
        bottom=bottom,
        scale=rank * freedom / bottom * (n + 1) / (n - 1),
        distances=xp.where(tied.any(axis=-1, keepdims=True), from_estimate, moments.distances),
        leniency=xp.ones_like(rank),
        bias=xp.sqrt((mass * (1 + mass / given)).sum(axis=-1)),
        shortfalls=Shortfalls(given, rank[..., None], fewest, few, mass**2 > given, crowded),
    )


def _of_derived(evidence: Evidence, allowance: Allowance) -> Evidence:
    """Derived entries are calibrated as means, of as many rows as the weakest rests on."""
    xp, rows = namespace(allowance), allowance.rows
    if evidence.contrast is not None:
        few = notably_few(rows, evidence.effective.min(axis=-1, keepdims=True), MANY_ROWS)
        return dataclasses.replace(evidence, entry_rows=few[..., None, :])
    rows = xp.where(allowance.unbounded, rows.max(axis=-1, keepdims=True), rows)
    sizes = rows.min(axis=-1, keepdims=True) - evidence.prior_mass
    return dataclasses.replace(evidence, num_observations=sizes)


def _thinnest(evidence: Evidence, allowance: Allowance, one: Array) -> Array:
    """The fewest rows behind a bounded entry that rests on a subgroup; inf if none does."""
    xp, rows = namespace(one), evidence.entry_rows
    if rows is None:
        return xp.inf * one
    rows = rows.min(axis=-2)
    if rows.shape == allowance.unbounded.shape:
        rows = xp.where(allowance.unbounded, xp.inf, rows)
    return xp.maximum(rows.min(axis=-1), 2).astype(one.dtype)


def _welch(evidence: Evidence, moments: Moments, samples: Moments, n: Array) -> tuple[Array, Array]:
    """Each sample's share of the variance, and the degrees of freedom of their sum.

    These give Hotelling's statistic its mean. That is exact where one sample dominates and where
    all are alike, and for one column it agrees with Welch's formula to first order.
    """
    xp, (*batch, count, k) = namespace(n), samples.unit.shape
    if count == 1:
        return xp.ones_like(n), n[..., 0] - 1
    assert moments.whitening is not None
    d = moments.unit.shape[-1]
    rows = (moments.whitening / moments.unit[..., None]).reshape(*batch, -1, k * d)
    rows = xp.where(xp.repeat(moments.varies, d, axis=-1).reshape(rows.shape), rows, 0)
    if evidence.contrast is not None:
        rows = matmul(evidence.contrast.swapaxes(-1, -2), rows)
    rows = matmul(samples.root, samples.unit[..., None] * rows.reshape(*batch, count, k, d))
    own = matmul(rows, rows.swapaxes(-1, -2))
    traces = xp.maximum(xp.trace(own, axis1=-2, axis2=-1), 1e-12)
    total = traces.sum(axis=-1, keepdims=True)
    shares, spent = traces / total, traces + (own**2).sum(axis=(-2, -1)) / traces
    if evidence.num_effective is not None:
        # Samples that share clusters can each vary far more than their difference.
        spent = spent * xp.maximum(moments.rank, 1)[..., None] / total
    excess = (shares * spent / xp.maximum(n - 1 - spent, 1)).sum(axis=-1)
    freedom = (moments.rank.astype(n.dtype) + 1) * (1 + 1 / excess)
    return shares, xp.minimum(freedom, 1e12)


def _sign_kurtosis(evidence: Evidence, samples: Moments, n: Array) -> Array:
    """Mardia's kurtosis of the rows' spatial signs, over its value for spherical data.

    In elongated data, the few rows near the centre of the long axes decide the short ones. The
    signs of elliptical data have a law that depends on the shape alone, which the draws show.
    With ``1 / r**2 = int exp(-t r**2) dt`` its moments are integrals over one variable.
    """
    xp = namespace(n)
    if evidence.u is None or evidence.p in (None, 1) or evidence.equivariant:
        return xp.ones_like(n)
    k = evidence.num_columns
    variances = (
        arrays.linalg(xp).svd(samples.spread.reshape(*n.shape, -1, k), compute_uv=False) ** 2
    )
    variances = variances / xp.maximum(variances.sum(axis=-1, keepdims=True), 1e-30)
    # Flat dimensions hold no signs.
    index = xp.broadcast_to(xp.arange(k), variances.shape)
    spanned = (index < xp.maximum(samples.rank, 1)[..., None])[..., None, :]
    t = xp.broadcast_to(xp.asarray(np.exp(_LOG_TIMES), n.dtype), (*n.shape, len(_LOG_TIMES)))
    damping = 1 / (1 + 2 * t[..., None] * variances[..., None, :])
    # The centre is itself uncertain, which keeps every row from being very near it.
    density = xp.exp(xp.log(damping).sum(axis=-1) / 2 - 2 * t / n[..., None])
    density *= t * float(_LOG_TIMES[1] - _LOG_TIMES[0])
    terms = spanned * damping / (density[..., None] * damping).sum(axis=-2, keepdims=True)
    fourth = (t * density * (terms.sum(axis=-1) ** 2 + 2 * (terms**2).sum(axis=-1))).sum(axis=-1)
    return xp.maximum(fourth / spanned.sum(axis=(-2, -1)) ** 2, 1)


def _shrinkage(samples: Moments, n: Array, kurtosis: Array) -> Array:
    """The spatial median's sampling variance over its posterior variance.

    In a small sample the weights change the curvature. That inflates the draws' variance and
    makes their law peaked, so their mean distance, against a normal law's, measures it.
    """
    xp = namespace(n)
    k = xp.maximum(samples.rank, 1).astype(n.dtype)
    normal = k - 0.5 + 1 / (8 * k) + 1 / (16 * k**2)  # The squared mean of a chi variable.
    peak = xp.minimum(samples.distances.mean(axis=-1) ** 2 / normal, 1)
    # With few columns the curvature is noisy, which lengthens the tail. With many, the signs'
    # fixed length shortens it a little.
    noise = 1 + xp.maximum(1.2 / xp.sqrt(k) - 1 / 3, -0.07) / xp.sqrt(n)
    return noise * xp.maximum(peak ** (_PEAK_POWER / kurtosis), _LEAST_SHRINKAGE)
