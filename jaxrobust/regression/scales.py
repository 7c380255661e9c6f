"""Bring fits of differently transformed responses to one scale, where densities can be compared."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from jaxrobust.formulas.jacobian import LeftSide

Cells = tuple[NDArray[Any], NDArray[Any]]
"""How far below and above each response its cell ends; the first is negative."""

_SAME = 2e-7  # Responses this close differ by their rounding to float32 alone.
_LOG_REACH, _NUM_BISECTIONS = 64.0, 60  # The search for a cell's end, in the log of its distance.


class Scale(NamedTuple):
    """How the response of a fit follows ``y``, which all the fits share.

    Attributes:
        slope: Its derivative.
        transform: The function from ``y`` to the response; None if they are the same.
    """

    y: NDArray[Any]
    slope: NDArray[Any]
    transform: Callable[[NDArray[Any]], NDArray[Any]] | None = None

    def change(self, shift: NDArray[Any]) -> NDArray[Any]:
        """That of the response as ``y`` shifts; infinite past the end of its domain, or a pole."""
        if self.transform is None:
            return shift
        direction = np.sign(shift) * np.sign(self.slope[np.flatnonzero(self.slope)[0]])
        with np.errstate(all="ignore"):
            change = self.transform(self.y + shift) - self.transform(self.y)
            return np.where(change * direction >= 0, change, direction * np.inf)

    def of_cells(self, cells: Cells) -> Cells:
        """The images of cells of ``y``."""
        first, second = map(self.change, cells)
        return np.minimum(first, second), np.maximum(first, second)

    def cells(self, step: float) -> Cells:
        """The cells of ``y`` that rounding the response to ``step`` makes."""
        half = np.full(len(self.y), step / 2)
        if self.transform is None:
            return -half, half
        return self._shift(-1, half), self._shift(1, half)

    def _shift(self, side: int, change: NDArray[Any]) -> NDArray[Any]:
        """The least shift to one side that changes the response by so much; inf if none does."""
        unit = side * np.where(self.y != 0, abs(self.y), np.ptp(self.y))
        near, far = np.full((2, len(unit)), _LOG_REACH) * [[-1], [1]]
        for _ in range(_NUM_BISECTIONS):
            middle = (near + far) / 2
            passed = abs(self.change(unit * np.exp(middle))) >= change
            near, far = np.where(passed, near, middle), np.where(passed, middle, far)
        return unit * np.where(far < _LOG_REACH, np.exp(far), np.inf)

    def width(self, step: float) -> float:
        """That of a typical one of those cells."""
        typical = np.median(abs(self.slope))
        return float(step / typical) if typical else math.inf


def same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether they are the same responses."""
    return first.shape == second.shape and np.allclose(first, second, rtol=_SAME, atol=0)


def common(fits: Mapping[str, tuple[NDArray[Any], "LeftSide | None"]]) -> dict[str, Scale]:
    """The scale of each fit, from its responses and any formula's left side.

    Equal responses stay as they are. Otherwise ``y`` is the column that all of them are made from.
    """
    (first, (y, _)), *others = fits.items()
    if not (unlike := [name for name, (values, _) in others if not same(values, y)]):
        return dict.fromkeys(fits, Scale(y, np.ones(len(y))))
    ways = []
    for column in _outcomes(*fits[first]).values():
        found = {name: _scale(column, *fit) for name, fit in fits.items()}
        if len(scales := {name: a for name, a in found.items() if a is not None}) == len(fits):
            ways.append(scales)
    if not ways or not all(_agree(ways[0], other) for other in ways[1:]):
        raise ValueError(
            f"{unlike[0]!r} and {first!r} differ in their responses, so their likelihoods are not "
            "comparable. Fit the same rows in the same order, and put any transform of their one "
            "response in a formula, as in log(y) ~ x."
        )
    return ways[0]


def _outcomes(values: NDArray[Any], left: "LeftSide | None") -> dict[str, NDArray[Any]]:
    return {"y": values} if left is None else {name: left.column(name) for name in left.outcomes}


def _scale(y: NDArray[Any], values: NDArray[Any], left: "LeftSide | None") -> Scale | None:
    """That of a fit, if its response is made from ``y``."""
    if same(values, y):
        return Scale(y, np.ones(len(y)))
    for name, column in _outcomes(values, left).items():
        if left is not None and same(column, y):
            return Scale(y, left.slope(name), functools.partial(left.at, name))
    return None


def _agree(first: dict[str, Scale], second: dict[str, Scale]) -> bool:
    """Whether it is no matter which column is ``y``, as for ``y / z`` against ``log(y / z)``."""
    with np.errstate(all="ignore"):
        ratios = np.array([abs(first[name].slope / second[name].slope) for name in first])
    return all(same(ratios[0], other) for other in ratios[1:])
