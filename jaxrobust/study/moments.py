"""Means with their Monte Carlo errors, in a form that blocks of replicates add up in."""

import dataclasses
import statistics
from typing import Any

import numpy as np

from jaxrobust.core import pytrees
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.numerics.arrays import Array, held, namespace

_Z = statistics.NormalDist().inv_cdf(0.975)


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Moments:
    """The number of some values, their sum, and their spread.

    Attributes:
        spread: The root of the sum of squared deviations from the mean. A sum of plain squares
            would lose it beside a large mean, and without the root it could overflow.
    """

    count: Array
    total: Array
    spread: Array

    @classmethod
    def of(cls, values: Array, present: Array) -> "Moments":
        """Along the first axis, of the ``values`` that are ``present``."""
        xp = namespace(values, present)
        count, values = present.sum(axis=0), xp.where(present, values, 0)
        total = values.sum(axis=0)
        mean = total / xp.maximum(count, 1).astype(total.dtype)
        deviations = xp.where(present, values - mean[None], 0)
        widest = held(xp.abs(deviations).max(axis=0))
        unit = xp.where(widest == 0, 1, widest)
        squares = ((deviations / unit[None]) ** 2).sum(axis=0)
        # The root of zero would make every gradient NaN.
        return cls(count, total, widest * xp.sqrt(xp.where(widest == 0, 1, squares)))

    def __add__(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque's update."""
        xp = namespace(self, other)
        n, m = (a.count.astype(a.total.dtype) for a in (self, other))
        with np.errstate(all="ignore"):
            step = self.total / xp.maximum(n, 1) - other.total / xp.maximum(m, 1)
            between = step * xp.sqrt(n * m / xp.maximum(n + m, 1))
            spread = xp.hypot(xp.hypot(self.spread, other.spread), between)
            return Moments(self.count + other.count, self.total + other.total, spread)

    @property
    def mean(self) -> Array:
        """NaN without any value."""
        return ratio(self.total, self.count)

    @property
    def standard_error(self) -> Array:
        """That of the mean; NaN with fewer than two values."""
        xp, n = namespace(self), self.count.astype(self.total.dtype)
        return self.spread / xp.sqrt(xp.where(n > 1, n * (n - 1), np.nan))


@standard_promotion
def ratio(top: Array, bottom: Array) -> Array:
    """``top / bottom``, where a division by zero is a value and not a warning."""
    dtype = namespace(top).result_type(top, 1.0)
    with np.errstate(all="ignore"):
        return top.astype(dtype) / bottom.astype(dtype)


def wilson(share: Array, count: Array, side: int) -> Array:
    """The lower (-1) or upper (1) end of Wilson's 95% interval for a share of ``count`` trials."""
    n: Any = count.astype(share.dtype)
    reach = _Z * (share * (1 - share) / n + (_Z / (2 * n)) ** 2) ** 0.5
    return ((share + _Z**2 / (2 * n) + side * reach) / (1 + _Z**2 / n)).clip(0, 1)
