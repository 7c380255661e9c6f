"""The options ``tolerance`` and ``max_steps``."""

from typing import Any

import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.status import flagged
from jaxrobust_kernels.location import Limits, least_tolerance
from jaxrobust_kernels.numerics.arrays import Array

_LOOSEST = 0.1  # Beyond this, the solvers' local models would vouch for nothing.
_MOST_STEPS = 10**6


def checked_limits(tolerance: Any, max_steps: Any) -> Limits:
    """Both are static."""
    if tolerance is not None:
        tolerance = checks.real("tolerance", tolerance)
        if not 0 < tolerance < 1:
            raise ValueError(
                f"tolerance must lie strictly between 0 and 1, not {tolerance}; it is the error "
                "allowed over the spread of the rows, such as 1e-3."
            )
        tolerance = min(tolerance, _LOOSEST)
    if max_steps is not None:
        max_steps = min(checks.positive_integer("max_steps", max_steps), _MOST_STEPS)
    return Limits(tolerance, max_steps)


def attainable(limits: Limits, dtype: Any) -> Limits:
    """``limits``, with a tolerance that a solve in ``dtype`` can meet."""
    if limits.tolerance is None:
        return limits
    return limits._replace(tolerance=max(limits.tolerance, least_tolerance(dtype)))


def flag_unattainable(status: Array, limits: Limits, dtype: Any, exact: bool = False) -> Array:
    """Mark solves whose tolerance was beyond ``dtype``, unless their method is ``exact``."""
    return status if exact or attainable(limits, dtype) == limits else flagged(status, np.True_)
