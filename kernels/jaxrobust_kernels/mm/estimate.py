"""The MM estimate of weighted rows: in NumPy float64 if they are concrete, and otherwise in JAX.

The S-estimate minimises the scale s at which the rows' losses rho(r / s) sum to (n - k) / 2.
It is sought as by Salibian-Barrera and Yohai (2006): many starts take a few steps, and the best
few go on. The M-step then descends a wider loss from there, with s fixed.
"""

from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.mm import bisquare, subsets
from jaxrobust_kernels.mm.subsets import Pool
from jaxrobust_kernels.numerics.arrays import (
    Array,
    Flag,
    absolute,
    anywhere,
    iterate,
    lower_median,
    namespace,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

_NUM_SUBSETS, _NUM_ROUGH_SUBSETS, _NUM_FINALISTS = 500, 24, 10
_POOL_ROWS, _ROUGH_POOL_ROWS, _POOL_ROWS_PER_COEFFICIENT = 500, 160, 16
_MAX_WORK = 5 * 10**8  # Subsets times rows times the square of the number of coefficients.
_MAX_STEPS = 500
_MAX_DESCENT = 5000  # The loss can be nearly flat along the coefficient of a noisy category.
_MAX_LOG_STEP = 0.5
_MAD_PER_SD = 0.6745
_SETTLED_SCALE = 1e-7  # The relative change at which the S-estimate stops, if the dtype allows.
_SETTLED = 1e-4  # A descent's last move, in standard errors.
_LEAST_WEIGHT = 1e-7


class Estimate(NamedTuple):
    """An MM estimate.

    Attributes:
        s_coef: The S-estimate, whose residuals give the ``scale``.
        exact: Whether so many rows lie on one fit that the scale is zero.
    """

    coef: Array
    s_coef: Array
    scale: Array
    converged: Flag
    exact: Flag

    def residuals(self, rows: ScaledRows) -> Array:
        """In scales."""
        return (rows.y - matmul(rows.x, self.coef)) / self.scale


class _Fits(NamedTuple):
    coef: Array
    scales: Array


def _rescaled(rows: Pool, residuals: Array, scales: Array) -> Array:
    """A bounded Newton step in the log of each fit's scale."""
    xp, total = namespace(rows, scales), rows.masses.sum()
    eps = xp.finfo(scales.dtype).eps
    # The margin sends the scale to zero when just as many rows are off a fit as it may set aside.
    level = xp.maximum(total - rows.x.shape[1], 1) / 2 * (1 + 8 * eps)
    losses, slopes = (
        matmul(a, rows.masses) for a in bisquare.scale_terms(residuals / scales[:, None])
    )
    change = ((losses - level) / (slopes + eps)).clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)
    return xp.maximum(scales * xp.exp(change), eps**2)


def _started(rows: Pool, coef: Array) -> _Fits:
    xp, sizes = namespace(rows, coef), absolute(rows.residuals(coef))
    return _Fits(coef, xp.maximum(rows.medians(sizes) / _MAD_PER_SD, xp.finfo(sizes.dtype).eps))


def _solved(rows: Pool, fits: _Fits, tolerance: float) -> _Fits:
    """The fits, each with the scale of its own residuals."""
    residuals = rows.residuals(fits.coef)

    def step(scales: Array) -> tuple[Array, Flag]:
        following = _rescaled(rows, residuals, scales)
        return following, ~(absolute(following / scales - 1) >= tolerance).any()

    return _Fits(fits.coef, iterate(namespace(rows, fits), step, fits.scales, _MAX_STEPS))


def _improved(rows: Pool, fits: _Fits, limit: int, tolerance: float = 0.0) -> _Fits:
    """Reweighted least squares, each step of which lowers the scale."""
    xp = namespace(rows, fits)

    def step(fits: _Fits) -> tuple[_Fits, Flag]:
        residuals = rows.residuals(fits.coef)
        weights = bisquare.weight(residuals / fits.scales[:, None], bisquare.S_TUNING)
        coef = rows.refit(fits.coef, residuals, weights)
        scales = _rescaled(rows, rows.residuals(coef), fits.scales)
        settled = ~(absolute(scales / fits.scales - 1) >= tolerance).any()
        return _Fits(coef, scales), settled if tolerance else np.False_

    return iterate(xp, step, fits, limit)


def _best(fits: _Fits, count: int) -> _Fits:
    order = fits.scales.argsort()[:count]  # NaN comes last.
    return _Fits(fits.coef[order], fits.scales[order])


def _num_subsets(most: int, rows: Pool) -> int:
    return max(2, min(most, _MAX_WORK // (rows.x.size * rows.x.shape[1])))


def root_weights(u: Array, masses: Array, tuning: float = bisquare.M_TUNING) -> Array:
    """For ``ScaledRows``. A trace of weight holds a category whose rows are all rejected."""
    least = _LEAST_WEIGHT / (1 + absolute(u).clip(0, 1e15)) ** 2 * (absolute(u) < 1e15)
    return (masses * (bisquare.weight(u, tuning) + least)) ** 0.5


@anywhere()
def estimate(rows: ScaledRows, masses: Array) -> Estimate:
    """The MM estimate, where ``masses`` count observations."""
    xp, (n, k) = namespace(rows, masses), rows.x.shape
    size, chances = max(_POOL_ROWS, _POOL_ROWS_PER_COEFFICIENT * k), masses
    if n > size:  # Half of the pool is drawn by leverage, so that it holds the small categories.
        chances = masses / masses.sum() + rows.leverages(masses**0.5) / k
    pool = subsets.pool(rows.x, rows.y, masses, chances, size)
    starts = subsets.central_fits(pool), subsets.exact_fits(pool, _num_subsets(_NUM_SUBSETS, pool))
    fits = _improved(pool, _started(pool, xp.concatenate(starts)), 3)
    tolerance = max(_SETTLED_SCALE, 8 * float(xp.finfo(rows.x.dtype).eps))
    # The central fits go on in any case, so that the finalists are seldom all alike.
    finalists = zip(fits, _best(fits, _NUM_FINALISTS), strict=True)
    fits = _Fits(*(xp.concatenate([a[: len(starts[0])], b]) for a, b in finalists))
    fits, whole = _improved(pool, fits, _MAX_STEPS, tolerance**0.75), Pool(rows.x, rows.y, masses)
    fits = _best(_solved(whole, fits, _SETTLED) if n > size else fits, 1)

    def step(fit: _Fits) -> tuple[_Fits, Flag]:
        u = whole.residuals(fit.coef)[0] / fit.scales[0]
        coef = rows.refit(fit.coef[0], root_weights(u, masses, bisquare.S_TUNING))[None]
        scales = _rescaled(whole, whole.residuals(coef), fit.scales)
        return _Fits(coef, scales), ~(absolute(scales[0] / fit.scales[0] - 1) >= tolerance)

    fits = iterate(xp, step, fits, _MAX_STEPS)
    return m_step(rows, masses, fits.coef[0], fits.scales[0], _SETTLED)


@anywhere()
def rough_s_estimate(
    rows: ScaledRows, masses: Array, starts: Array | None
) -> tuple[Array, Array, Array]:
    """Coefficients and a scale, at a small part of the cost, from any ``starts`` at hand.

    Last comes a rough fit of the rows with central predictors.
    """
    xp, size = namespace(rows), max(_ROUGH_POOL_ROWS, _POOL_ROWS_PER_COEFFICIENT * rows.x.shape[1])
    pool = subsets.pool(rows.x, rows.y, masses, masses, size)
    count = _num_subsets(_NUM_ROUGH_SUBSETS, pool)
    starts = subsets.exact_fits(pool, count) if starts is None else starts[:count]
    central = subsets.central_fits(pool)
    fits = _started(pool, xp.concatenate([central, starts]))
    if xp is np:  # Traced, a second loop would cost more to compile than it saves.
        fits = _improved(pool, _best(_improved(pool, fits, 1), 4), 2)
    else:
        fits = _improved(pool, fits, 3)
    fits = _best(fits, 1)
    return fits.coef[0], fits.scales[0], central[1]


@anywhere("tolerance")
def m_step(
    rows: ScaledRows, masses: Array, start: Array, scale: Array, tolerance: float
) -> Estimate:
    """Descend from an S-estimate, until a step is below ``tolerance`` standard errors."""
    whole = Pool(rows.x, rows.y, masses)
    scale = _solved(whole, _Fits(start[None], scale[None]), tolerance).scales[0]
    exact = scale <= lower_median(rows.tolerance(start), masses > 0)
    return descend(rows, masses, Estimate(start, start, scale, np.False_, exact), tolerance)


def descend(
    rows: ScaledRows,
    masses: Array,
    start: Estimate,
    tolerance: float = _SETTLED,
    tuning: float = bisquare.M_TUNING,
) -> Estimate:
    """Reweighted least squares at a fixed scale."""
    xp, scale = namespace(rows, masses), start.scale
    eps = xp.finfo(rows.x.dtype).eps

    def step(state: tuple[Array, Flag]) -> tuple[tuple[Array, Flag], Flag]:
        u = (rows.y - matmul(rows.x, state[0])) / scale
        roots = root_weights(u, masses, tuning)
        coef = rows.refit(state[0], roots)
        moved = roots * matmul(rows.x, coef - state[0]) / scale
        rounding = 4 * eps * roots * (matmul(absolute(rows.x), absolute(coef)) / scale + 1)
        settled = (moved**2).sum() <= tolerance**2 + (rounding**2).sum()
        return (coef, settled), settled | start.exact | ~xp.isfinite(scale)

    coef, converged = iterate(xp, step, (start.coef, xp.asarray(False)), _MAX_DESCENT)
    return start._replace(coef=coef, converged=converged)
