"""The finding that a likelihood fit is carried by rows that a high-breakdown fit rejects."""

import dataclasses

import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.results import STATIC, plain
from jaxrobust_kernels.numerics.arrays import Array

CARRIED = "The fit is carried by bad leverage points"
_MAX_NAMED = 50


@pytrees.result
@dataclasses.dataclass(frozen=True)
class ResistantFit:
    """The MM estimate beside a likelihood fit. Unless that is ``carried``, all of it is zero.

    Attributes:
        carried: Whether bad leverage points have drawn the likelihood fit away from the other rows.
        coef: The MM estimate.
        scale: Its scale.
        rejected: For each row as given, whether the MM estimate gives it no weight.
        labels: Those of the first rejected rows, if the data had a pandas index.
    """

    carried: Array
    coef: Array
    scale: Array
    rejected: Array
    labels: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)

    def named(self) -> Array:
        """The positions of the rejected rows that messages name."""
        return np.flatnonzero(self.rejected)[:_MAX_NAMED]

    def names(self) -> list[str]:
        """Their labels, or else those positions."""
        return list(self.labels or map(str, self.named()))

    def describe(self) -> str:
        """The finding of one concrete fit, in a sentence."""
        names, count = self.names(), int(np.sum(self.rejected))
        more = f" and {count - _MAX_NAMED} more" * (count > _MAX_NAMED)
        rows = "the outlier is row" if count == 1 else "the outliers are rows"
        return f"{CARRIED}: by a high-breakdown fit, {rows} {plain(', '.join(names))}{more}."
