"""What an interval must add to the draws, which never reach beyond the observed rows.

Every interval, band and region asks ``allowance_for`` which ends the data cannot bound, and how far
to widen the rest. ``docs/accuracy.md`` states the rules, and ``bench/intervals.py`` measures them.
"""

import functools
import math
import statistics
from dataclasses import replace

import jax
import numpy as np

from jaxrobust.analysis import propagation
from jaxrobust.analysis.allowance import Allowance, of_sum
from jaxrobust.analysis.tails import is_unbounded, tail_shares
from jaxrobust.core.model import MANY_ROWS, NOT_A_SHARE, Derivation, Evidence, model_of
from jaxrobust.core.results import Posterior, by_name
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array, namespace, operand
from jaxrobust_kernels.numerics.norms import dual_norm

_FEWEST_ROWS = 1.5  # Below this, one cluster holds nearly all of the weight.
# These were chosen by simulation.
_ENOUGH_BEYOND = 12  # A geometric quantile, or a point's rank, with fewer rows beyond is widened.
_GEOMETRIC_STRETCH = 1.5
_LEADING = 0.999  # A column leads a direction if it has this share of the largest entry.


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
    fitted, inherited = _num_fitted(evidence, size), None
    if (derivations := evidence.derivations) and evidence.contrast is None:
        inherited = [_inherited(derivations[0], size, level, shortest)]
    elif derivations:
        inherited = [_of_term(evidence, i, level, shortest) for i in range(len(derivations))]
    # The samples' draws are not needed, and would be copied to the device.
    bare = replace(evidence, sample_draws=None, derivations=())
    allowance = _allowance(bare, inherited, fitted, size, level, shortest)
    if derivations and evidence.contrast is None:
        return allowance._replace(curve=derivations[0].curve)
    if (depths := model.sample_depths(posterior)) is not None:
        depths = depths.reshape(*batch, -1)
        return allowance._replace(depth=depths if depths.shape[-1] == size else None)
    return allowance


def _inherited(derivation: Derivation, entries: int, level: float, shortest: bool) -> Allowance:
    """That of derived entries, from the allowances of all the entries of their source."""
    source, moves = derivation.source, derivation.moves
    variables = by_name(source.draws)
    allowances = [allowance_for(source, var, level, shortest) for var in variables]
    moves = moves if moves is not None and moves.shape[-2] == entries else None
    return propagation.inherited([*variables.values()], allowances, moves, level, shortest)


def _of_term(evidence: Evidence, sample: int, level: float, shortest: bool) -> Allowance:
    """That of one of the derived posteriors in a difference."""
    assert evidence.sample_draws is not None
    batch, derivation = evidence.num_observations.shape[:-1], evidence.derivations[sample]
    draws = evidence.sample_draws[(slice(None),) * (len(batch) + 1) + (sample,)]
    size = math.prod(draws.shape[len(batch) + 1 :])
    own = _inherited(derivation, size, level, shortest)
    own = own.map(lambda a: namespace(a).broadcast_to(a, (*batch, size)))
    return propagation.by_stretch(draws, own._replace(curve=derivation.curve), level, shortest)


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
    shape = (*evidence.u.shape[len(batch) : -1], evidence.num_columns)
    if contrast is None:
        return math.prod(shape)
    # The directions have an axis of posteriors and, if there is but one, then an axis of groups.
    return count * math.prod(shape[1 + (shape[0] == 1) :])


@arrays.anywhere("fitted", "size", "level", "shortest")
def _allowance(
    evidence: Evidence,
    inherited: list[Allowance] | None,
    fitted: int,
    size: int,
    level: float,
    shortest: bool,
) -> Allowance:
    xp, contrast = arrays.namespace(evidence, inherited), evidence.contrast
    evidence = evidence if xp is np else jax.lax.stop_gradient(evidence)
    *batch, num_samples = evidence.num_observations.shape
    entries = fitted // (num_samples if contrast is None else contrast.shape[-2])
    rule = _smooth
    if evidence.levels is not None:
        rule = _regression_quantiles
    elif evidence.u is not None and evidence.p is not None:
        rule = _location_quantiles if evidence.columns is None else _of_leaf
    if inherited is None:
        own = rule(evidence, entries, level, shortest)
    else:
        own = jax.tree.map(lambda *a: xp.stack(xp.broadcast_arrays(*a), axis=-2), *inherited)
    own = own.map(lambda a: xp.broadcast_to(a, (*batch, num_samples, entries)))
    if contrast is not None:
        terms = own.map(lambda a: a[..., None, :, :])
        own = of_sum(terms, contrast[..., None], axis=-2)
        if inherited is not None and terms.reach is not None:
            # Their reach only says whether they count rows.
            counting = xp.broadcast_to(terms.reach[0].max(axis=-2), own.rows.shape)
            own = own._replace(reach=(counting, counting))
    own = own.map(lambda a: a.reshape(*batch, fitted))
    if fitted == size:
        return own
    # Draws that were derived from the fitted ones may rest on any of them, with either sign.
    shares = xp.minimum(own.below, own.above)
    weakest = of_sum(own._replace(below=shares, above=shares), xp.ones_like(shares), axis=-1)
    return weakest.map(lambda a: xp.broadcast_to(a[..., None], (*batch, size)))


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
    place = xp.clip(2 * (xp.nan_to_num(rows) - sizes[0]), 0, len(sizes) - 1.001)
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


def _of_leaf(evidence: Evidence, entries: int, level: float, shortest: bool) -> Allowance:
    """One leaf of a pytree has what its columns would have among all of them."""
    assert evidence.u is not None
    assert evidence.columns is not None
    shape, columns = evidence.num_observations.shape, slice(*evidence.columns)
    m, k = entries // evidence.num_columns, evidence.u.shape[-1]

    def own(a: Array) -> Array:
        whole = namespace(a).broadcast_to(a, (*shape, m * k))
        return whole.reshape(*shape, m, k)[..., columns].reshape(*shape, entries)

    return _location_quantiles(evidence, m * k, level, shortest).map(own)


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
    total = of_sum(Allowance(below, above, xp.ones_like(rows), rows, levels), signs, axis=-1)
    total = _like_mean(total, clusters, level)
    return total.map(lambda a: a.reshape(*n.shape, entries))
