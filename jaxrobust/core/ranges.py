"""The values that concrete numbers may take.

This imports no JAX, so the command can refuse its options at once. ``checks`` is the way in for
arguments of any type.
"""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust_kernels.numerics.orders import dual_order

MAX_ENTRIES = 2**30
MAX_OBSERVATIONS = 1e12
MAX_LINKED_COLUMNS = 256  # For methods that cost k^3 in every step.
MAX_COEFFICIENTS = 2000
MAX_CONCENTRATION = 1e5
# The numbers of a family of errors: the least value, whether it is allowed, and a remedy.
FAMILY_OPTIONS = {
    "df": (1e-3, True, "use None to estimate it, or Normal() for its limit"),
    "df_min": (0.0, True, "None chooses a safe one"),
    "rounding": (0.0, False, "use None if the responses are not rounded"),
    "power": (1.0, True, "for heavier tails use StudentT"),
    "power_max": (1.0, False, "the prior starts at 1; None leaves it uncut"),
}


def require_size(what: str, entries: int, limit: int = MAX_ENTRIES) -> None:
    """Refuse a job before it allocates more than ``limit`` entries."""
    if entries > limit:
        raise ValueError(f"{what} is {entries:,}, above the limit of {limit:,}; split the job.")


def positive_integer(name: str, value: Any, least: int = 1) -> int:
    """A count of at least ``least``."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def describe(value: Any) -> str:
    """A number as messages show it."""
    return "NaN" if np.isnan(value) else str(value)


def require_weights(name: str, host: NDArray[Any]) -> None:
    """Refuse weights that are negative, not finite or all zero."""
    for bad, fault in (~np.isfinite(host), "not finite"), (host < 0, "negative"):
        if bad.any():
            row = bad.argmax()
            raise ValueError(
                f"{name} is {fault} in row {row} ({describe(host[row])}); use 0 to leave a row out."
            )
    if not host.any():
        raise ValueError(f"{name} is all zero; at least one row needs a positive value.")


def require_counts(host: NDArray[Any]) -> None:
    """Refuse weights that cannot be numbers of observations."""
    if (fractional := host % 1 != 0).any():
        row = fractional.argmax()
        raise ValueError(
            f"counts is not a whole number in row {row} ({host[row]}); "
            "give the number of observations that each row stands for."
        )
    if host.sum() > MAX_OBSERVATIONS:
        raise ValueError(f"counts sums to {host.sum():g}, above the limit of {MAX_OBSERVATIONS:g}.")


def require_norm_order(p: float, k: int) -> None:
    """Refuse an order of the norm for data with ``k`` columns."""
    if not p >= 1:
        raise ValueError(f"p must be at least 1, not {p}; 2 is the spatial median.")
    if p == math.inf:
        require_size("The number of columns at p = inf", k, MAX_LINKED_COLUMNS)


def require_directions(u: NDArray[Any], p: float) -> None:
    """Refuse rows that are not inside the unit ball of the dual norm."""
    sizes, q = np.abs(u), dual_order(p)
    if not (finite := np.isfinite(sizes).all(axis=1)).all():
        raise ValueError(f"u is not finite in row {finite.argmin()}; replace NaN and inf.")
    largest = np.maximum(sizes.max(axis=1), np.finfo(np.float64).tiny)
    norms = largest * np.linalg.norm(sizes / largest[:, None], q, axis=1)
    if norms.max() >= 1:
        raise ValueError(
            f"u must have a q-norm below 1, where 1/p + 1/q = 1 gives q = {q:g}, but row "
            f"{norms.argmax()} has norm {norms.max():g}; scale it down."
        )


def require_concentration(name: str, mass: float, limit: float = MAX_CONCENTRATION) -> None:
    """Refuse the number of observations that a prior is worth."""
    if not 0 < mass <= limit:
        raise ValueError(
            f"{name} must be above 0 and at most {limit:g}, not {mass}"
            + "; prior=None is its limit at 0" * (mass <= 0)
            + "."
        )


def in_family_range(name: str, value: Any) -> Any:
    """Whether a traced value suits one of ``FAMILY_OPTIONS``. A float that does not raises."""
    least, closed, remedy = FAMILY_OPTIONS[name]
    good = ((value >= least) if closed else (value > least)) & (value < math.inf)
    if good is False:
        raise ValueError(
            f"{name} must be finite and {'at least' if closed else 'above'} {least:g}, "
            f"not {value}; {remedy}."
        )
    return good
