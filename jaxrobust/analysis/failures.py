"""Failed draws that are too few to move a region."""

import math

import numpy as np

from jaxrobust.core.status import Status
from jaxrobust_kernels.numerics.arrays import Array, namespace

_MOST_EXCUSED = 0.005


def excused(statuses: Array, level: float) -> Array:
    """Which draws failed, if those are too few to matter; along the last axis.

    Wherever they belong, so few change the share of draws in a region by less than its Monte Carlo
    error. A divergence is never excused, as it hints at a part of the posterior that was missed.
    """
    num_draws, failed = statuses.shape[-1], statuses != Status.OK
    limit = int(min(math.sqrt(num_draws * level * (1 - level)), _MOST_EXCUSED * num_draws))
    diverged = (statuses == Status.DIVERGED).any(axis=-1, keepdims=True)
    return failed & (failed.sum(axis=-1, keepdims=True) <= limit) & ~diverged


def verdict(statuses: Array, level: float) -> Array:
    """The worst status among the draws that are not ``excused``."""
    xp = namespace(statuses)
    return xp.where(excused(statuses, level), np.int32(Status.OK), statuses).max(axis=-1)


def without(draws: Array, left_out: Array) -> Array:
    """``(..., num_draws, d)`` draws, with a copy of another in place of each one ``left_out``."""
    xp = namespace(draws, left_out)
    spare = xp.take_along_axis(draws, left_out.argmin(axis=-1)[..., None, None], axis=-2)
    # Neighbours come first, so that no one draw gains much weight.
    both = xp.roll(left_out, 1, axis=-1)[..., None]
    return xp.where(left_out[..., None], xp.where(both, spare, xp.roll(draws, 1, axis=-2)), draws)
