"""Transforms that learn a few numbers from the fitted rows, and apply them to any rows.

formulaic's own are not used: its ``poly`` loses eight digits at an offset of 1e9, its ``poly`` and
``scale`` overflow on large values, and its ``bs`` would replace only one call to SciPy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas import splines
from jaxrobust.formulas.splines import MAX_DEGREE, count


class Transform(NamedTuple):
    """``learn(x, *options)`` gives the numbers that ``apply(x, numbers)`` takes.

    ``domain(numbers)`` gives the least and the greatest ``x``, if there are limits.
    """

    learn: Callable[..., NDArray[Any]]
    apply: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
    domain: Callable[[NDArray[Any]], NDArray[Any]] | None = None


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
    if len(np.unique(x)) <= count("degree", degree, 1, MAX_DEGREE):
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
    count("degree", len(state[3::2]), 1, MAX_DEGREE)
    t, columns, last = _standardise(x, state), [0 * x, np.full(len(x), state[2])], 0.0
    for shift, length in state[3:].reshape(-1, 2):
        columns.append(((t - shift) * columns[-1] - last * columns[-2]) / length)
        last = length
    return np.stack(columns[2:], axis=1)


TRANSFORMS = {
    "center": Transform(_learn_center, _standardise),
    "scale": Transform(_learn_scale, _standardise),
    "poly": Transform(_learn_poly, _poly),
    "bs": Transform(splines.learn_bs, splines.bs, splines.bs_domain),
    "ns": Transform(splines.learn_ns, splines.ns),
    "cr": Transform(splines.learn_cr, splines.cr),
}
