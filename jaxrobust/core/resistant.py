"""The finding that a fit is carried by rows that a high-breakdown fit rejects."""

import dataclasses
from typing import Any

import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC, plain
from jaxrobust_kernels.numerics.arrays import Array

CARRIED = "The fit is carried by bad leverage points"
_MAX_NAMED, _MAX_SHOWN = 50, 10  # Rows and coefficients in a message.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class ResistantFit:
    """A high-breakdown fit beside another. Unless that one is ``carried``, all of it is zero.

    It is the MM estimate, or a second solution where leverage points carry that estimate too.

    Attributes:
        carried: Whether bad leverage points have drawn the other fit away from the other rows.
        coef: The high-breakdown estimate.
        scale: Its scale.
        rejected: For each row as given, whether it gives the row no weight.
        labels: Those of the first rejected rows, if the data had a pandas index.
        chance: That a Bayesian bootstrap would prefer it to the MM estimate; None beside a
            likelihood fit.
    """

    carried: Array
    coef: Array
    scale: Array
    rejected: Array
    labels: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)
    chance: Array | None = None

    def labelled(self, *given: Any) -> "ResistantFit":
        """With its rows named by the index of the first pandas object among those ``given``."""
        index = next((a.index for a in given if hasattr(a, "iloc")), None)
        if index is None or is_traced(self) or not self.carried:
            return self
        return dataclasses.replace(self, labels=tuple(map(str, index[self.named()])))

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
        fit = "a high-breakdown fit" if self.chance is None else "a second fit"
        text = f"{CARRIED}: by {fit}, {rows} {plain(', '.join(names))}{more}."
        return text if self.chance is None else f"{text} It has a third of the draws."

    def explain(self, names: tuple[str, ...], own: Array) -> str:
        """The same for a warning, with its coefficients beside the carried fit's ``own``."""
        entries = zip(names, np.asarray(self.coef), np.asarray(own), strict=True)
        pairs = [f"{plain(name)} = {a:.4g} (here {b:.4g})" for name, a, b in entries]
        shown = ", ".join(pairs[:_MAX_SHOWN]) + ", ..." * (len(pairs) > _MAX_SHOWN)
        remedy = ', or use sample_mm_regression, which is method="mm" for a formula'
        remedy *= self.chance is None
        return f"{self.describe()} That fit has {shown}. Check those rows{remedy}."
