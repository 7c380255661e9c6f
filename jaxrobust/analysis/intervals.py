"""What an interval must add to the draws, which never reach beyond the observed rows.

Every interval, band and region asks ``allowance_for`` which ends the data cannot bound, and how far
to widen the rest. ``docs/accuracy.md`` states the rules, and ``bench/intervals.py`` measures them.
"""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.analysis.tails import is_unbounded, tail_shares
from jaxrobust.core.model import MANY_ROWS, NOT_A_SHARE, Evidence, model_of
from jaxrobust.core.results import Posterior
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, namespace, operand
from jaxrobust_kernels.numerics.norms import dual_norm

_FEWEST_ROWS = 1.5  # Below this, one cluster holds nearly all of the weight.
# These were chosen by simulation.
_ENOUGH_BEYOND = 12  # A geometric quantile, or a point's rank, with fewer rows beyond is widened.
_GEOMETRIC_STRETCH = 1.5
_LEADING = 0.999  # A column leads a direction if it has this share of the largest entry.
_FEWEST_BEYOND = 4  # With fewer rows beyond a point, the draws do not show its rank's error.
_LOW_DEPTH, _NOISY_DEPTH = 0.3, 0.15  # The second is its interval's half-width over its value.
_DEPTH_BIAS = 0.05  # The shift of a depth's draws, over their interval's width, that matters.


class Allowance(NamedTuple):
    """How to state the interval of each entry of a variable.

    Attributes:
        below: The most of the draws that may lie below it; 0 for an infinite end.
        above: The same, above it.
        stretch: The factor on each end's distance from the median.
        rows: How many rows or clusters the entry effectively rests on.
        quantile: Its level among those rows; 0.5 unless it is a quantile.
        depth: The sample's own values if the entries are depths, and otherwise None.
        reach: For entries that count rows, how far below and above the median the ends must lie.
            It is negative for those that are smooth.
    """

    below: Array
    above: Array
    stretch: Array
    rows: Array
    quantile: Array
    depth: Array | None = None
    reach: tuple[Array, Array] | None = None

    @property
    def unbounded(self) -> Array:
        """Whether a region must leave the entry free."""
        infinite = (self.below == 0) | (self.above == 0)
        beyond = self.rows * (0.5 - absolute(self.quantile - 0.5))
        return infinite | (self._counts_rows & (beyond < _FEWEST_BEYOND - 0.01))

    @property
    def _counts_rows(self) -> Flag:
        return np.False_ if self.reach is None else self.reach[0] >= 0

    def widen(self, ordered: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The stated ends, from the draws' own. ``ordered`` is sorted along its last axis."""
        xp, size = namespace(ordered), ordered.shape[-1]
        centre, extra = ordered[..., size // 2], xp.asarray(self.stretch - 1, ordered.dtype)
        half = (upper - lower) / 2

        def end(own: Array, share: Array, side: int) -> Array:
            place = xp.clip(share * size, 0, size - 1).astype(np.int32)[..., None]
            drawn = xp.take_along_axis(ordered, place if side < 0 else size - 1 - place, -1)[..., 0]
            own = xp.where((share < 1) & (side * drawn > side * own), drawn, own)
            # With so few rows, the draws' shorter side may be short by chance.
            reach = xp.maximum(side * (own - centre), half)
            own = xp.where(extra > 0, own + side * extra * reach, own)
            return xp.where((share == 0) & ~xp.isnan(own), side * xp.inf, own)

        lower, upper = end(lower, self.below, -1), end(upper, self.above, 1)
        if self.reach is not None:
            down, up = (xp.asarray(a, ordered.dtype) for a in self.reach)
            lower = xp.where(down > 0, xp.minimum(lower, centre - down), lower)
            upper = xp.where(up > 0, xp.maximum(upper, centre + up), upper)
        if self.depth is not None:
            upper = xp.where(self._counts_rows, upper, _of_outlier(centre, lower, upper))
        return (lower, upper) if self.depth is None else _of_depth(self.depth, centre, lower, upper)

    def map(self, function: Callable[[Array], Array]) -> "Allowance":
        """Apply ``function`` to each array."""
        return jax.tree.map(function, self)


def _of_outlier(centre: Array, lower: Array, upper: Array) -> Array:
    """Raise the upper end of a low depth. Like a variance, it is least noisy when it is too low."""
    xp, half = namespace(centre), (upper - lower) / 2
    ratio = half / xp.maximum(centre, half + xp.finfo(half.dtype).tiny)
    skewed = (centre < _LOW_DEPTH) & (ratio > _NOISY_DEPTH)
    return xp.where(skewed, upper + 2 * half * ratio, upper)


def _of_depth(estimate: Array, centre: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Raise the upper end of a depth near the median, where noise can only lengthen the rank.

    The draws' squared length exceeds the sample's as the sample's exceeds the truth's.
    """
    xp, width = namespace(estimate, lower), upper - lower
    near = (1 - upper < width / 2) | (estimate - centre > _DEPTH_BIAS * width)
    square = 2 * (1 - estimate) ** 2 - (1 - lower) ** 2
    mirrored = 1 - xp.sqrt(xp.maximum(square, xp.finfo(square.dtype).tiny))
    upper = xp.where(near & (mirrored > upper), mirrored, upper)
    return tuple(xp.where(xp.isinf(a), a, xp.clip(a, 0, 1)) for a in (lower, upper))


def allowance_for(
    posterior: Posterior, var: str, level: float, shortest: bool = False
) -> Allowance:
    """The allowance for the flattened entries of a variable, after any batch axes."""
    draws, batch = posterior.variables()[var].draws, posterior.status.shape[:-1]
    size = math.prod(draws.shape[len(batch) + 1 :])
    model = model_of(posterior)
    evidence = model.evidence(posterior, var)
    if evidence.parametric or not model.from_rows or not size:
        one = np.ones((*batch, size), np.float32)
        return Allowance(one, one, one, posterior.num_rows * one, one / 2)
    # The samples' draws are not needed, and would be copied to the device.
    fitted = _num_fitted(evidence, size)
    allowance = _allowance(replace(evidence, sample_draws=None), fitted, size, level, shortest)
    if (depths := model.sample_depths(posterior)) is not None:
        depths = depths.reshape(*batch, -1)
        return allowance._replace(depth=depths if depths.shape[-1] == size else None)
    return allowance


def _num_fitted(evidence: Evidence, size: int) -> int:
    """How many entries the model describes: ``size``, unless a user has replaced the draws."""
    *batch, num_samples = evidence.num_observations.shape
    contrast, rows = evidence.contrast, evidence.deciding_rows
    count = num_samples if contrast is None else contrast.shape[-2]
    if evidence.levels is not None:
        count *= evidence.levels.size // evidence.num_observations.size
        return count * (-(-size // count) if rows is None else rows.shape[-2])
    if evidence.u is None:
        return count * -(-size // count)
    shape = evidence.u.shape[len(batch) :]
    if contrast is None:
        return math.prod(shape)
    # The directions have an axis of posteriors and, if there is but one, then an axis of groups.
    return count * math.prod(shape[1 + (shape[0] == 1) :])


@arrays.anywhere("fitted", "size", "level", "shortest")
def _allowance(
    evidence: Evidence, fitted: int, size: int, level: float, shortest: bool
) -> Allowance:
    xp, contrast = arrays.namespace(evidence), evidence.contrast
    evidence = evidence if xp is np else jax.lax.stop_gradient(evidence)
    *batch, num_samples = evidence.num_observations.shape
    entries = fitted // (num_samples if contrast is None else contrast.shape[-2])
    rule = _smooth
    if evidence.levels is not None:
        rule = _regression_quantiles
    elif evidence.u is not None and evidence.p is not None:
        rule = _location_quantiles
    own = rule(evidence, entries, level, shortest)
    own = own.map(lambda a: xp.broadcast_to(a, (*batch, num_samples, entries)))
    if contrast is not None:
        own = _of_sum(own.map(lambda a: a[..., None, :, :]), contrast[..., None], axis=-2)
    own = own.map(lambda a: a.reshape(*batch, fitted))
    if fitted == size:
        return own
    # Draws that were derived from the fitted ones may rest on any of them, with either sign.
    shares = xp.minimum(own.below, own.above)
    weakest = _of_sum(own._replace(below=shares, above=shares), xp.ones_like(shares), axis=-1)
    return weakest.map(lambda a: xp.broadcast_to(a[..., None], (*batch, size)))


def _of_sum(terms: Allowance, signs: Array, axis: int) -> Allowance:
    """For the terms along ``axis``, added, subtracted or left out as their ``signs`` say."""
    xp = namespace(terms.rows, signs)
    below, above = (
        xp.where(signs > 0, same, xp.where(signs < 0, opposite, 1)).min(axis=axis)
        for same, opposite in ((terms.below, terms.above), (terms.above, terms.below))
    )
    rows, quantile = xp.broadcast_arrays(xp.where(signs != 0, terms.rows, xp.inf), terms.quantile)
    weakest = (rows * xp.minimum(quantile, 1 - quantile)).argmin(axis=axis, keepdims=True)
    rows, quantile = (xp.take_along_axis(a, weakest, axis).squeeze(axis) for a in (rows, quantile))
    stretch = xp.where(signs != 0, terms.stretch, 1).max(axis=axis)
    if terms.reach is None:
        return Allowance(below, above, stretch, rows, quantile)
    down, up = (  # As in Newcombe's interval for a difference of shares.
        xp.sqrt((xp.where(signs > 0, same, opposite).clip(0) ** 2 * (signs != 0)).sum(axis=axis))
        for same, opposite in (terms.reach, terms.reach[::-1])
    )
    return Allowance(below, above, stretch, rows, quantile, reach=(down, up))


def _smooth(evidence: Evidence, entries: int, level: float, shortest: bool) -> Allowance:
    """Means and their like, which get Student's interval."""
    rows = (evidence.effective + evidence.prior_mass)[..., None]
    xp = namespace(rows)
    if (own := evidence.entry_rows) is not None:
        rows = xp.minimum(rows, own if own.shape[-1] == entries else own.min(-1, keepdims=True))
    share = xp.where(rows < _FEWEST_ROWS, 0, xp.ones_like(rows))
    found = Allowance(share, share, _student_stretch(rows, level), rows, xp.full_like(rows, 0.5))
    if (piles := evidence.entry_piles) is not None:
        fitted = piles.shape[-2] == entries
        return _of_steps(found, piles if fitted else piles.max(-2, keepdims=True), level)
    if evidence.share is None:
        return found
    if evidence.share.shape[-1] != entries:  # A user has derived these draws.
        return found._replace(reach=(0 * share, 0 * share))
    return _wilson(found, evidence.share, level)


def _of_steps(allowance: Allowance, piles: Array, level: float) -> Allowance:
    """An end that sits on the last row bounds nothing, as for a quantile of the same ``piles``."""
    xp, ends = namespace(piles, allowance.rows), piles > (1 - level) / 2
    below, above = (xp.where(ends[..., i], 0, allowance.below) for i in (0, 1))
    quantile = xp.maximum(piles.max(axis=-1), 1e-30) ** (1 / allowance.rows)
    quantile = xp.where(ends.any(axis=-1) & (allowance.below > 0), quantile, 0.5)
    return allowance._replace(below=below, above=above, quantile=quantile)


def _wilson(allowance: Allowance, share: Array, level: float) -> Allowance:
    """Reach the inner end of Wilson's interval for a ``share`` of few rows, or of none at all."""
    xp, n = namespace(share, allowance.rows), allowance.rows
    smooth = share == NOT_A_SHARE
    share = xp.where(smooth, 0.5, xp.clip(share, 0, 1))
    beyond = xp.minimum(share, 1 - share)
    pseudo = statistics.NormalDist().inv_cdf((1 + level) / 2) ** 2 / n
    most = beyond + pseudo / 2 + xp.sqrt(pseudo * (beyond * (1 - beyond) + pseudo / 4))
    reach, few = 2 * (most / (1 + pseudo) - beyond), n * beyond < _ENOUGH_BEYOND
    down, up = (xp.where(few & side, reach, 0) - smooth for side in (share > 0.5, share < 0.5))
    return allowance._replace(quantile=xp.where(few, share, 0.5), reach=(down, up))


def _student_stretch(rows: Array, level: float) -> Array:
    """The width of Student's interval over that of the draws' own."""
    xp = namespace(rows)
    sizes, logs = (xp.asarray(a, rows.dtype) for a in _student_table(level))
    place = xp.clip(2 * (rows - sizes[0]), 0, len(sizes) - 1.001)
    low = place.astype(np.int32)
    stretch = xp.exp(logs[low] + place % 1 * (logs[low + 1] - logs[low]))
    return xp.where(rows < MANY_ROWS, stretch, 1)


@functools.lru_cache(64)
def _student_table(level: float) -> tuple[Array, Array]:
    """Numbers of rows in steps of a half, and the logarithm of the stretch for each."""
    n, share = np.arange(2, MANY_ROWS + 0.5, 0.5), (1 + level) / 2
    ratio = arrays.special(np).stdtrit(n - 1, share) / statistics.NormalDist().inv_cdf(share)
    return n, np.log(ratio * np.sqrt((n + 1) / (n - 1)))


def _location_quantiles(
    evidence: Evidence, entries: int, level: float, shortest: bool
) -> Allowance:
    """Medians and quantiles of one column or several."""
    assert evidence.u is not None
    assert evidence.p is not None
    n = (evidence.effective + evidence.prior_mass)[..., None]
    xp, k = namespace(n, evidence.u), evidence.u.shape[-1]
    # A difference keeps the directions of all the groups, which are the same.
    u = evidence.u.reshape(*n.shape[:-2], -1, entries // k, k)[..., : n.shape[-2], :, :]
    shape = (*n.shape[:-1], entries)
    worth = xp.ones(shape, n.dtype) if evidence.cluster_worth is None else evidence.cluster_worth
    units = evidence.entry_rows
    if evidence.num_effective is not None:
        units = n if units is None else xp.minimum(n, units)
    if k == 1 or (evidence.p == 1 and not evidence.equivariant):
        rows, quantile = n * worth, xp.broadcast_to((1 + u.reshape(*u.shape[:-2], -1)) / 2, shape)
        below, above = tail_shares(rows, quantile, True, level, shortest)
        found = Allowance(below, above, xp.ones_like(rows), rows, quantile)
        return _like_mean(found, units, level)

    def flat(a: Array) -> Array:
        return xp.broadcast_to(a, (*shape[:-1], entries // k, k)).reshape(shape)

    # Unseen rows can draw the quantile outward, and that may move any other column either way.
    quantile = flat((1 + dual_norm(operand(u), evidence.p)[..., None]) / 2)
    leads = xp.abs(u) >= _LEADING * xp.abs(u).max(axis=-1, keepdims=True)
    rows = n * flat((worth.reshape(*shape[:-1], -1, k) * leads).max(axis=-1, keepdims=True))
    inner, outer = (
        xp.where(is_unbounded(rows, a, level), 0, xp.ones_like(rows))
        for a in (1 - quantile, quantile)
    )
    below, above = (xp.where(flat(xp.sign(u) * leads) == side, inner, outer) for side in (1, -1))
    beyond = rows * (1 - quantile)
    extra = _GEOMETRIC_STRETCH * (2 * quantile - 1) / xp.maximum(beyond, 3)
    found = Allowance(below, above, 1 + extra * (beyond < _ENOUGH_BEYOND), rows, quantile)
    return _like_mean(found, units, level)


def _like_mean(allowance: Allowance, units: Array | None, level: float) -> Allowance:
    """A quantile of clusters, or of a few heavy rows, errs like a mean of so many ``units``."""
    if units is None:
        return allowance
    xp = namespace(allowance, units)
    stretch = xp.maximum(allowance.stretch, _student_stretch(units, level))
    rows = xp.where(allowance.quantile == 0.5, xp.minimum(units, allowance.rows), allowance.rows)
    return allowance._replace(stretch=stretch, rows=rows)


def _regression_quantiles(
    evidence: Evidence, entries: int, level: float, shortest: bool
) -> Allowance:
    """Coefficients: a quantile of the rows that raise each, less one of those that lower it."""
    assert evidence.levels is not None
    n = evidence.effective
    xp = namespace(n, evidence.levels)
    levels = evidence.levels.reshape(*n.shape, -1, 1, 1)
    shape = (*levels.shape[:-2], entries // levels.shape[-3], 2)
    exact: Array
    if evidence.deciding_rows is None or evidence.like_quantile is None:
        # Files of format 1 do not hold the design. All that is sure is the number of rows.
        rows, exact = n[..., None, None, None], np.full((1,) * len(shape), shape[-2] == 1)
        if shape[-2] == 1:
            rows = xp.concatenate([rows, xp.inf * rows], axis=-1)
    else:
        rows = evidence.deciding_rows.reshape(*n.shape, 1, -1, 2)
        exact = evidence.like_quantile.reshape(rows.shape)
    rows = rows * (1 + evidence.prior_mass / n)[..., None, None, None]
    clusters = None
    if evidence.num_effective is not None:  # Welch's number, for the two sides together.
        clusters = xp.minimum((1 / rows).sum(-1) ** 2 / (1 / rows**3).sum(-1), n[..., None, None])
    if evidence.cluster_worth is not None:
        rows = rows * evidence.cluster_worth[..., None, None]
    rows, levels = xp.broadcast_to(rows, shape), xp.broadcast_to(levels, shape)
    below, above = tail_shares(rows, levels, exact, level, shortest)
    signs = np.array([1, -1], np.int8).reshape((1,) * (len(shape) - 1) + (2,))
    total = _of_sum(Allowance(below, above, xp.ones_like(rows), rows, levels), signs, axis=-1)
    total = _like_mean(total, clusters, level)
    return total.map(lambda a: a.reshape(*n.shape, entries))
