"""Take an offset off the responses, and keep the rounding of that from passing for their spread."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core.backend import is_traced

_SPARE_DIGITS = 4  # A difference is a decimal if it has so many zeros ahead of its rounding.
_MOST_DECIMALS = 22  # Higher powers of ten are not float64 numbers.
_LEAST_SCALE = 4  # In roundings of a difference.


def _rounding(y: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.finfo(np.float64).eps * (abs(y) + abs(offsets)))


def subtract(y: NDArray[Any], offsets: NDArray[Any]) -> NDArray[Any]:
    """``y - offsets``, where a result within rounding of a short decimal is that decimal.

    The samplers must see that 100.3 - 100.1 and 700.5 - 700.3 are tied.
    """
    with np.errstate(all="ignore"):
        difference, error = y - offsets, _rounding(y, offsets)
        unit = 10 ** np.floor(-np.log10(error) - _SPARE_DIGITS).clip(0, _MOST_DECIMALS)
        decimal = (difference * unit).round() / unit
        return np.where(abs(decimal - difference) <= error, decimal, difference)


def require_resolved(scale: Any, y: NDArray[Any], offsets: NDArray[Any]) -> None:
    """Refuse a fitted scale that is only the rounding of ``subtract``, which hid an exact fit."""
    if not is_traced(scale) and np.median(scale) < _LEAST_SCALE * np.median(_rounding(y, offsets)):
        raise ValueError(
            "The errors have no scale to estimate: less the offset, many rows lie on one fit, to "
            "within rounding. Check that the offset does not hold the response; quantile "
            "regression suits data that pile up."
        )
