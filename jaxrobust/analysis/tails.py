"""The share of the draws that an interval for an ordinary quantile may leave out at each end.

Of n rows, the number beyond the true quantile is Binomial(n, t), where t is the lesser of the level
and one less it. The number beyond a Bayesian-bootstrap draw is Binomial(n - 1, t). The first law
says which rows bound the truth, and the second where those rows lie among the sorted draws.
"""

import math

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, namespace

_ENOUGH_BEYOND = 32  # With this many rows beyond a quantile, the draws' own interval will do.
_NUM_TERMS = 56  # Of a binomial law whose mean is below _ENOUGH_BEYOND.
_TOLERATED_MISSES = 1.6  # Times the nominal share: a 95% interval is kept if it covers 92%.
_DRAW_NOISE = 1.25  # Finitely many draws can cut off this many times the share asked for.


def is_unbounded(rows: Array, quantile: Array, level: float) -> Array:
    """Whether all ``rows`` fall below their true ``quantile`` too often for an upper end."""
    return rows * namespace(rows, quantile).log(quantile) > math.log((1 - level) / 2) + 1e-6


def tail_shares(
    rows: Array, quantile: Array, exact: Array | bool, level: float, shortest: bool
) -> tuple[Array, Array]:
    """The shares below and above: 0 for an infinite end, and 1 to keep the draws' own.

    Args:
        rows: How many rows decide each entry.
        quantile: Its level among them.
        exact: Whether it is an ordinary quantile of those rows. If so, and the draws' own interval
            misses too often, the shares give the binomial order-statistic interval.
        level: That of the interval.
        shortest: Whether the draws' own interval is the shortest one. That seeks out chance
            gaps between the rows, and so always misses too often.
    """
    xp, nominal = namespace(rows, quantile), (1 - level) / 2
    chance = xp.minimum(quantile, 1 - quantile)
    few = exact & (rows * chance < _ENOUGH_BEYOND)
    n = xp.where(few, xp.round(rows), 1)
    truth, drawn = _binomial_cdf(n, chance), _binomial_cdf(n - 1, chance)

    def at(values: Array, place: Array) -> Array:
        return xp.take_along_axis(values, xp.clip(place, 0, _NUM_TERMS - 1)[..., None], -1)[..., 0]

    def count(holds: Array) -> Array:
        return holds.sum(axis=-1)

    # Rows are numbered from the sparse side. The truth lies beyond row j with chance truth[j].
    cut = _DRAW_NOISE * nominal
    misses = at(truth, count(drawn < cut)) + 1 - at(truth, count(drawn < 1 - cut))
    poor = (misses > _TOLERATED_MISSES * (1 - level)) | shortest

    def middle(row: Array) -> Array:
        return (xp.where(row > 0, at(drawn, row - 1), 0) + at(drawn, row)) / 2

    least = xp.finfo(chance.dtype).tiny
    sparse = xp.maximum(middle(count(truth <= nominal) - 1), least)
    dense = xp.maximum(1 - middle(count(truth < 1 - nominal)), least)
    high = quantile > 0.5
    below = xp.where(few & poor, xp.where(high, dense, sparse), 1)
    above = xp.where(few & poor, xp.where(high, sparse, dense), 1)
    return (
        xp.where(is_unbounded(rows, 1 - quantile, level), 0, below),
        xp.where(is_unbounded(rows, quantile, level), 0, above),
    )


def _binomial_cdf(n: Array, chance: Array) -> Array:
    """The distribution function at 0, 1, 2 and so on, along a new last axis."""
    xp = namespace(n, chance)
    j = np.arange(_NUM_TERMS, dtype=chance.dtype).reshape((1,) * n.ndim + (-1,))
    n, chance = n[..., None], chance[..., None]
    ratios = xp.maximum(n - j + 1, 0) / np.maximum(j, 1) * chance / (1 - chance)
    terms = xp.where(j > 0, ratios, xp.exp(n * xp.log1p(-chance)))
    return xp.cumsum(xp.cumprod(terms, axis=-1), axis=-1)
