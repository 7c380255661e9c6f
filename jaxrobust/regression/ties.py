"""Rows that lie exactly on one fit: whether rounding explains them, and how to describe them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.regression.conditioning import Standardised
from jaxrobust.regression.observations import Observations
from jaxrobust_kernels.numerics.arrays import Array, absolute
from jaxrobust_kernels.regression import ScaledRows, least_squares

_NUM_LISTED = 5
_REMOTE = 10  # Steps from the tied fit, beyond which it does not matter if a row is off the grid.


class Ties(NamedTuple):
    """The fit through the most rows of concrete data, in the data's units.

    Attributes:
        on_fit: Whether each row lies on it.
        positions: Each row's number in the data as given.
        labels: A name for each coefficient.
        step: The step of a rounding that explains the ties, or None.
        num_remote: How many rows miss a sloping fit by more than its whole range.
    """

    y: Array
    on_fit: Array
    positions: Array
    coef: Array
    labels: tuple[str, ...]
    step: float | None
    num_remote: int

    @classmethod
    def of(
        cls,
        data: Observations,
        standardised: Standardised,
        coef: Array,
        on_fit: Array,
        labels: tuple[str, ...],
    ) -> "Ties":
        """From the pilot's exact fit, unless more rows share one response."""
        y, rows = data.y.values + 0.0, standardised.rows  # Adding zero turns -0 into 0.
        misses = standardised.size * rows.sizes(coef)
        if standardised.num_equal >= on_fit.sum():
            values, counts = np.unique(y, return_counts=True)
            # Without an intercept, only zeros were counted.
            pile = 0 if (y == 0).sum() == standardised.num_equal else values[counts.argmax()]
            on_fit, misses = y == pile, absolute(y - pile)
        step = _rounding_step(np.asarray(y), data.y.eps.item(), np.where(on_fit, 0, misses))
        if step is not None and fits_all_cells(rows._replace(half=step / 2 / standardised.size)):
            step = None
        given = standardised.size * standardised.columns.coefficients(coef[None])[0]
        given[0] += standardised.centre
        extent = np.ptp(y[on_fit])
        num_remote = int((misses > extent).sum()) if extent else 0
        return cls(y, on_fit, data.positions, given, labels, step, num_remote)

    def describe(self) -> str:
        """The fit, the rows off it, and what suits such data."""
        tied, off = self.y[self.on_fit], np.flatnonzero(~self.on_fit)
        remedy = "Quantile regression suits such data."
        if np.ptp(tied) == 0:
            fit = f"pile up at y = {tied[0]:.10g}"
            if tied[0] in (self.y.min(), self.y.max()):
                limit = repr(float(tied[0])).removesuffix(".0")
                limits = f"{limit}, None" if tied[0] == self.y.min() else f"None, {limit}"
                remedy += f" If y was cut off there, fit it with censored=({limits})."
        else:
            # Rounding leaves traces in coefficients that are zero.
            coef = np.where(abs(self.coef) < 1e-12 * np.abs(self.coef).max(), 0, self.coef)
            terms = map("{} = {:.6g}".format, self.labels, coef)
            fit = f"lie exactly on the fit with {', '.join(terms)}"
        if self.step is not None:
            remedy = (
                f"y lies on a grid, which sample_regression fits with StudentT(rounding="
                f"{self.step:.10g}) and the default sampler."
            )
        listed = [f"row {self.positions[i]} has y = {self.y[i]:.10g}" for i in off[:_NUM_LISTED]]
        listed += [f"and there are {len(off) - _NUM_LISTED} more"] * (len(off) > _NUM_LISTED)
        return f"They {fit}. Of the others, {', '.join(listed)}. {remedy}"


def _rounding_step(y: NDArray[Any], eps: float, misses: NDArray[Any]) -> float | None:
    """The step of a grid that holds ``y``, and on which most nonzero ``misses`` are of one cell."""
    tied, off = y[misses == 0], misses[misses > 0]
    error, gaps = 8 * eps * abs(tied).max(), np.diff(np.unique(y))
    if not (len(off) and (gaps > error).any()):
        return None
    # A steep fit leaves cells between the responses empty, and then only the misses show the step.
    gap = gaps[gaps > error].min()
    for rough in gap, min(gap, np.quantile(off, 0.5, method="lower")):
        step = _shortest_decimal(rough, max(error, 1e-6 * rough))
        if step <= error or np.mean(off < 1.5 * step) <= 0.5:
            continue
        cells = (y[misses < _REMOTE * step] - tied[0]) / step
        on_grid = (abs(cells - cells.round()) < 1e-3 + (1 + abs(cells)) * error / step).all()
        # Any two values lie on a grid, as do a constant and one typing error. 0 and 1 are evidence.
        last_digit = step <= 1 and math.log10(step).is_integer()
        if on_grid and (last_digit or np.ptp(cells.round()) > 1):
            return step
    return None


def _shortest_decimal(value: float, error: float) -> float:
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next((each for each in decimals if abs(each - value) <= error), value)


def fits_all_cells(rows: ScaledRows) -> bool:
    """Whether some fit passes strictly inside the cell of every rounded response."""
    r = (rows.y - rows.x @ least_squares(rows)[0]) / rows.half
    if not (abs(r).max() < len(r) and np.mean(r**2) < 1):
        return False
    from scipy.optimize import linprog

    # The dual of the least largest residual, which has only k + 1 constraints.
    basis = np.linalg.qr(rows.x)[0].T * len(r) ** 0.5
    equalities = np.vstack([np.hstack([basis, -basis]), np.ones(2 * len(r))])
    result = linprog(np.r_[-r, r], A_eq=equalities, b_eq=np.eye(len(equalities))[-1])
    return bool(-result.fun < 1 - 1e-6)
