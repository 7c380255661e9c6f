"""Detection limits, and which responses they censor."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import warn
from jaxrobust_kernels.numerics.arrays import Array, absolute, lower_median, namespace
from jaxrobust_kernels.regression import padding

NAMES = "The lower limit", "The upper limit"
LEAST_PILE = 3
_ROUNDING = 1e-15  # Of a limit that was computed, as a logarithm is.
ON_GRID = 1e-3  # In steps.


@pytrees.exportable
class Limits(NamedTuple):
    """Each is one number, or one for each row. It is infinite where there is no limit."""

    lower: Array
    upper: Array

    @property
    def by_row(self) -> list[Array]:
        """Those that differ between rows, with zero where they are infinite."""
        return [namespace(a).where(absolute(a) < np.inf, a, 0) for a in self if a.ndim]


def pair(censored: Any) -> tuple[Any, Any]:
    """The lower and the upper limit of the option ``censored``, as they were given."""
    if censored is None:
        return None, None
    if not (isinstance(censored, tuple | list) and len(censored) == len(NAMES)):
        raise TypeError(
            "censored must be a pair of limits, (lower, upper), such as (0, None). Each is None, a "
            "number, or one for each row. For a flag on each row, give np.where(flag, y, -np.inf) "
            "as the lower limit, or np.where(flag, y, np.inf) as the upper."
        )
    return censored[0], censored[1]


def checked(given: tuple[Any, Any], n: int, where: Array | None = None) -> Limits | None:
    """The limits of ``n`` rows, if any is ``given``. They keep the dtype that they came in."""
    if all(limit is None for limit in given):
        return None

    def one(name: str, limit: Any, absent: float) -> Array:
        checks.refuse_name(name, limit)
        array = checks.numbers(name, absent if limit is None else limit)
        if (array if is_traced(array) else np.asarray(limit)).dtype == bool:
            raise TypeError(f"{name} holds truth values; give the value at which y is censored.")
        array = checks.by_row(name, array, n) if array.ndim else array
        if is_traced(array):
            return array * 1.0
        single = design.precision(limit)[0] > np.finfo(float).eps
        return np.asarray(array, np.float32 if single else float)

    limits = Limits(*map(one, NAMES, given, (-np.inf, np.inf)))
    if not is_traced(limits):
        lower, upper = (np.broadcast_to(a, n) for a in limits)
        if (row := checks.first_bad_row(~(lower < upper), where, "censored")) is not None:
            raise ValueError(
                f"The lower limit must be below the upper, but they are {lower[row]:.10g} and "
                f"{upper[row]:.10g}{f' in row {row}' if limits.by_row else ''}. A row without a "
                "limit has -inf or inf."
            )
    return limits


def censor(y: Array, limits: Limits, eps: Array | float) -> tuple[Array, Array]:
    """``y`` moved in to its limits, and each row's side: -1 at the lower, 1 at the upper, or 0.

    A response that only its rounding ``eps``, or the limit's, keeps off a limit is at that limit.
    One whose traced limits are bad becomes NaN.
    """
    xp = namespace(y, limits) if is_traced(y, limits) else np
    y, (lower, upper) = xp.asarray(y), jax.tree.map(xp.asarray, limits)
    share = (
        float(np.max([*np.ravel(eps), *(design.precision(a)[0] for a in limits)])) / 2 + _ROUNDING
    )
    with np.errstate(invalid="ignore"):
        below = (y - lower <= share * abs(lower)) & (lower > -np.inf)
        above = (upper - y <= share * abs(upper)) & (upper < np.inf) & ~below
    moved = xp.where(below, lower, xp.where(above, upper, y))
    moved = xp.where((lower < upper) & xp.isfinite(y), moved, np.nan)
    return moved.astype(y.dtype) if y.dtype.kind == "f" else moved, above.astype("int32") - below


def grid_origin(y: Array, sides: Array, num_present: Array | None, step: Array | float) -> Array:
    """A point of the grid of rounded responses, or NaN if most that are not censored lie off it."""
    xp, exact = namespace(y, sides, step), padding.kept(sides == 0, num_present, False)
    origin = lower_median(y, exact)
    cells, slack = _cells(y, origin, step)
    count = (exact & (absolute(cells - cells.round()) <= slack)).sum()
    return xp.where(2 * count > exact.sum(), origin, np.nan)


def to_grid(limit: Array, sides: Array | int, origin: Array, step: Array | float) -> Array:
    """The change to the nearest rounded response that a ``limit`` on that side censors."""
    xp = namespace(limit, sides, origin, step)
    with np.errstate(invalid="ignore"):
        cells, slack = _cells(limit, origin, step)
        change = xp.ceil(sides * cells) - sides * cells
        return xp.where(absolute(change - 0.5) < 0.5 - slack, sides * change * step, 0)


def _cells(y: Array, origin: Array, step: Array | float) -> tuple[Array, Array]:
    """Steps from the ``origin``, and how far rounding to float32 may have moved each."""
    error = np.finfo(np.float32).eps * (y == y.astype(np.float32)) * (y != y.round())
    return (y - origin) / step, ON_GRID + error * (absolute(y) + absolute(origin)) / step


def warn_of_missed_piles(y: Array, sides: Array, limits: Limits) -> None:
    """A limit that censors nothing, beside responses that pile up, was probably mistyped."""
    if is_traced(y, sides, limits):
        return
    for name, side, limit, end in zip(NAMES, (-1, 1), limits, (y.min(), y.max()), strict=True):
        count = (y == end).sum()
        idle = limit.ndim == 0 and np.isfinite(limit) and not (sides == side).any()
        if idle and count >= LEAST_PILE:
            warn(
                f"{name}, {limit:.10g}, censors no row, but {count} responses pile up at "
                f"{end:.17g}. If those are censored, give that as the limit."
            )
