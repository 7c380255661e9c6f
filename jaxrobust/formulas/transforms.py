"""Transforms that learn a few numbers from the fitted rows, and apply them to any rows.

formulaic's own are not used: its ``poly`` loses eight digits at an offset of 1e9, its ``poly`` and
``scale`` overflow on large values, and its ``bs`` would replace only one call to SciPy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import checks
from jaxrobust.core.design import MAX_COEFFICIENTS

MAX_DEGREE = 30


class Transform(NamedTuple):
    """``learn(x, *options)`` gives the numbers that ``apply(x, numbers)`` takes."""

    learn: Callable[..., NDArray[Any]]
    apply: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]


def _count(name: str, value: object, least: int, most: int) -> int:
    if (count := checks.positive_integer(name, value, least)) > most:
        raise ValueError(f"{name} must be at most {most}, not {count}.")
    return count


def _mean(x: NDArray[Any]) -> float:
    return x[0] + ((x - x[0]) / len(x)).sum()


def _learn_center(x: NDArray[Any]) -> NDArray[Any]:
    return np.array([_mean(x), 1.0])


def _learn_scale(x: NDArray[Any]) -> NDArray[Any]:
    deviations = x - _mean(x)
    if not (widest := np.abs(deviations).max()):
        raise ValueError("its values are all the same.")
    return np.array([_mean(x), widest * (deviations / widest).std(ddof=1)])


def _standardise(x: NDArray[Any], state: NDArray[Any] | list[float]) -> NDArray[Any]:
    return (x - state[0]) / state[1]


def _learn_poly(x: NDArray[Any], degree: int = 1) -> NDArray[Any]:
    """A centre and a unit, the constant polynomial, and then the recurrence of Stieltjes."""
    if len(np.unique(x)) <= _count("degree", degree, 1, MAX_DEGREE):
        raise ValueError(f"degree {degree} needs more than {degree} different values.")
    state = [*_learn_scale(x), len(x) ** -0.5]
    t, before, now, length = _standardise(x, state), 0 * x, np.full(len(x), state[2]), 0.0
    for _ in range(degree):
        shift = t @ now**2
        after = (t - shift) * now - length * before
        length = float(np.linalg.norm(after))
        before, now = now, after / length
        state += [shift, length]
    return np.array(state)


def _poly(x: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
    _count("degree", len(state[3::2]), 1, MAX_DEGREE)
    t, columns, last = _standardise(x, state), [0 * x, np.full(len(x), state[2])], 0.0
    for shift, length in state[3:].reshape(-1, 2):
        columns.append(((t - shift) * columns[-1] - last * columns[-2]) / length)
        last = length
    return np.stack(columns[2:], axis=1)


def _learn_bs(x: NDArray[Any], df: int | None = None, *, degree: int = 3) -> NDArray[Any]:
    """The degree, and then knots at evenly spaced quantiles."""
    degree = _count("degree", degree, 1, MAX_DEGREE)
    df = _count("df", degree if df is None else df, degree, MAX_COEFFICIENTS)
    knots = np.quantile(x, np.linspace(0, 1, df - degree + 2))
    if not (np.diff(knots) > 0).all():
        raise ValueError(f"ties make two knots coincide at df={df}; lower it.")
    return np.r_[degree, knots]


def _bs(x: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
    from scipy.interpolate import BSpline

    degree, knots = _count("degree", int(state[0]), 1, MAX_DEGREE), state[1:]
    checks.require_size("The number of rows times knots", len(x) * len(knots))
    if (outside := (x < knots[0]) | (x > knots[-1])).any():
        raise ValueError(
            f"{x[outside.argmax()]} in row {outside.argmax()} lies outside the fitted range, "
            f"{knots[0]} to {knots[-1]}, and a spline does not extrapolate."
        )
    return BSpline.design_matrix(x, np.pad(knots, degree, "edge"), degree).toarray()[:, 1:]


TRANSFORMS = {
    "center": Transform(_learn_center, _standardise),
    "scale": Transform(_learn_scale, _standardise),
    "poly": Transform(_learn_poly, _poly),
    "bs": Transform(_learn_bs, _bs),
}
