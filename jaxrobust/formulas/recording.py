"""New responses, as they would have been recorded."""

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, namespace

_FINER_DIGITS = 3  # Those that a decimal may have after the first of its step.
_ULPS = 4


def as_recorded(
    new: Array, y: Array, lower: Array, upper: Array, step: Array | float | None
) -> Array:
    """``(replicates, rows)`` responses, on the grid of each row's ``y`` and within its limits.

    A value within rounding of a short decimal is that decimal, so that it ties with the data.
    """
    xp = namespace(new, y)
    if step is not None:
        new = y[None] + step * xp.round((new - y[None]) / step)
        unit = 10 ** xp.maximum(_FINER_DIGITS - xp.floor(xp.log10(step)), 0)
        decimal, size = xp.round(new * unit) / unit, abs(new) + abs(y[None])
        new = xp.where(abs(decimal - new) <= _ULPS * np.finfo(new.dtype).eps * size, decimal, new)
    return xp.clip(new, lower[None], upper[None])
