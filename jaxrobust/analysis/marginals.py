"""Centres and intervals of the draws of one quantity at a time."""

import math

import jax
import numpy as np

from jaxrobust.analysis.allowance import Allowance
from jaxrobust_kernels.numerics.arrays import Array, each, namespace

INTERVALS = ("equal-tailed", "hpd")
_NUM_CENTRES = 512
_NUM_TRIALS = 65


def describe(draws: Array, level: float, interval: str, allowance: Allowance) -> dict[str, Array]:
    """Median, mean, sd, mode and the stated interval, over the last axis of ``draws``."""
    xp, size = namespace(draws), draws.shape[-1]
    draws = np.ascontiguousarray(draws) if xp is np else draws  # For pairwise sums.
    ordered = xp.sort(draws, axis=-1)
    ordered = xp.where(xp.isnan(ordered[..., -1:]), xp.nan, ordered)
    median, own = quantile_of(ordered, 0.5), own_interval(ordered, level, interval == "hpd")
    lower, upper = allowance.widen(ordered, *own)
    # Moments are taken in units of the widest deviation, so that squares stay in range.
    deviations = draws - median[..., None]
    widest = xp.abs(deviations if xp is np else jax.lax.stop_gradient(deviations)).max(axis=-1)
    unit = xp.where(widest == 0, 1, widest)
    deviations = deviations / unit[..., None]
    variance = xp.where(widest == 0, 1, deviations.var(axis=-1, ddof=min(1, size - 1)))
    return {
        "median": median,
        "mean": median + unit * deviations.mean(axis=-1),
        "sd": widest * xp.sqrt(variance),
        "mode": each(_mode, ordered.reshape(-1, size)).reshape(median.shape),
        "lower": lower,
        "upper": upper,
        "widened": (xp.isfinite(lower) & (lower < own[0]))
        | (xp.isfinite(upper) & (upper > own[1])),
    }


def intervals_of(
    draws: Array, allowance: Allowance, level: float, shortest: bool = False
) -> tuple[Array, tuple[Array, Array], tuple[Array, Array]]:
    """The medians of ``(..., num_draws, d)`` draws, their own intervals, and the stated ones."""
    ordered = namespace(draws).sort(draws.swapaxes(-1, -2) * 1.0, axis=-1)
    own = own_interval(ordered, level, shortest)
    return quantile_of(ordered, 0.5), own, allowance.widen(ordered, *own)


def own_interval(ordered: Array, level: float, shortest: bool) -> tuple[Array, Array]:
    """The ends that hold ``level`` of the draws, which are sorted along their last axis."""
    if shortest:
        return _shortest(ordered, level)
    return quantile_of(ordered, (1 - level) / 2), quantile_of(ordered, (1 + level) / 2)


def quantile_of(ordered: Array, share: float) -> Array:
    """Of draws that are sorted along their last axis."""
    place = share * (ordered.shape[-1] - 1)
    low, high = ordered[..., math.floor(place)], ordered[..., math.ceil(place)]
    return low + place % 1 * (high - low)


def _shortest(ordered: Array, level: float) -> tuple[Array, Array]:
    xp, size = namespace(ordered), ordered.shape[-1]
    span = min(math.floor(level * size), size - 1)
    first = xp.argmin(ordered[..., span:] - ordered[..., : size - span], axis=-1, keepdims=True)
    lower, upper = (xp.take_along_axis(ordered, first + i, axis=-1)[..., 0] for i in (0, span))
    return lower, upper


def _mode(ordered: Array) -> Array:
    """The peak of a kernel density in the shortest half, reflected to allow one on a bound."""
    xp, size = namespace(ordered), len(ordered)
    low, high = _shortest(ordered, 0.5)
    width = xp.where(high > low, high - low, 1)
    centres = ordered[np.linspace(0, size - 1, min(size, _NUM_CENTRES)).round().astype(int)]
    centres = xp.clip(centres - low, -4 * width, 5 * width) / width
    centres = xp.concatenate([centres, 2 * centres[0] - centres, 2 * centres[-1] - centres])
    trials = xp.linspace(0, 1, _NUM_TRIALS, dtype=centres.dtype)
    # Single precision is enough to pick the best trial, and several times faster.
    at, around = ((a * (size**0.2 / 2**0.5)).astype(np.float32) for a in (trials, centres))
    heights = xp.exp(-xp.minimum((at[:, None] - around[None]) ** 2, 50)).sum(axis=1)
    return low + (high - low) * trials[heights.argmax()]
