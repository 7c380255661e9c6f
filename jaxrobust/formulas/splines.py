"""Spline bases: R's ``bs`` and ``ns``, and the ``cr`` of mgcv and patsy.

Each ``learn`` gives the numbers that its basis needs, and takes the options that a formula may.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import ranges
from jaxrobust.core.ranges import MAX_COEFFICIENTS

MAX_DEGREE = 30
_CUBIC = 3

Numbers = float | tuple[float, ...] | None


def count(name: str, value: object, least: int, most: int = MAX_COEFFICIENTS) -> int:
    """An option that is a whole number."""
    if (number := ranges.positive_integer(name, value, least)) > most:
        raise ValueError(f"{name} must be at most {most}, not {number}.")
    return number


def _boundary(
    x: NDArray[Any],
    Boundary_knots: Numbers = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    **others: Any,
) -> NDArray[Any]:
    """The boundary knots, under R's name or formulaic's. They default to the range of ``x``."""
    for name in others:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    ends: Any = [
        x.min() if lower_bound is None else lower_bound,
        x.max() if upper_bound is None else upper_bound,
    ]
    if Boundary_knots is not None:
        if (lower_bound, upper_bound) != (None, None):
            raise ValueError("give Boundary.knots, or lower_bound and upper_bound, but not both.")
        ends = np.sort(Boundary_knots, axis=None)
    if len(ends) != 2 or any(map(np.ndim, ends)) or not ends[0] < ends[1]:
        raise ValueError("it needs two different boundary knots, the lower one first.")
    return np.array(ends, np.float64)


def _knots(
    x: NDArray[Any], df: int | None, inner: Numbers, least_df: int, boundary: NDArray[Any]
) -> NDArray[Any]:
    """All knots, in order. Each inner one adds to ``least_df``; unless given, it is a quantile."""
    df = df if df is None else count("df", df, least_df)
    if inner is None:
        if not len(inside := x[(boundary[0] <= x) & (x <= boundary[1])]):
            raise ValueError("no row lies between the boundary knots.")
        shares = np.linspace(0, 1, (df or least_df) - least_df + 2)[1:-1]
        knots = np.r_[boundary[0], np.quantile(inside, shares), boundary[1]]
        fault = f"ties make two knots coincide at df={df}; lower it, or choose knots=."
    else:
        knots = np.r_[boundary[0], np.sort(inner, axis=None), boundary[1]]
        if df not in (None, implied := least_df + len(knots) - 2):
            raise ValueError(f"these knots make df={implied}, not {df}; leave df out.")
        fault = (
            "knots must differ, and lie strictly between the boundary knots, which are the ends of "
            "the fitted range unless Boundary.knots= gives them."
        )
    if not (np.diff(knots) > 0).all():
        raise ValueError(fault)
    return knots


def learn_bs(
    x: NDArray[Any], df: int | None = None, knots: Numbers = None, degree: int = _CUBIC, **ends: Any
) -> NDArray[Any]:
    """The degree, and then the knots."""
    degree = count("degree", degree, 1, MAX_DEGREE)
    return np.r_[degree, _knots(x, df, knots, degree, _boundary(x, **ends))]


def bs_domain(state: NDArray[Any]) -> NDArray[Any]:
    """The boundary knots."""
    return state[[1, -1]]


def bs(x: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
    """B-splines but the first, between the boundary knots."""
    from scipy.interpolate import BSpline

    degree, knots = count("degree", int(state[0]), 1, MAX_DEGREE), state[1:]
    ranges.require_size("The number of rows times knots", len(x) * len(knots))
    return BSpline.design_matrix(x, np.pad(knots, degree, "edge"), degree).toarray()[:, 1:]


def learn_ns(
    x: NDArray[Any], df: int | None = None, knots: Numbers = None, **ends: Any
) -> NDArray[Any]:
    """The knots."""
    return _knots(x, df, knots, 1, _boundary(x, **ends))


def ns(x: NDArray[Any], knots: NDArray[Any]) -> NDArray[Any]:
    """The combinations of cubic B-splines but the first that are straight at the boundary."""
    from scipy.interpolate import BSpline

    t, knots = _on_unit_interval(x, knots)
    padded = np.pad(knots, _CUBIC, "edge")
    # The second derivatives of all B-splines at each end, but for a factor.
    curvatures = np.zeros((2, len(knots) + 2))
    for row, gaps in (curvatures[0], padded[4:6]), (curvatures[1, ::-1], 1 - padded[-5:-7:-1]):
        ratio = gaps[0] / gaps[1]
        row[:3] = 1, -1 - ratio, ratio
    weights = np.pad(_null_space(curvatures[:, 1:]), [(1, 0), (0, 0)])
    return _continued(BSpline(padded, weights, _CUBIC), t)


def learn_cr(
    x: NDArray[Any],
    df: int | None = None,
    knots: Numbers = None,
    *,
    constraints: str | None = None,
    **ends: Any,
) -> NDArray[Any]:
    """The number of knots, the knots, and for a centred basis the means of the plain one."""
    if constraints not in (None, "center"):
        raise ValueError(f"constraints can only be 'center', not {constraints!r}.")
    if df is None and knots is None:
        raise ValueError("give df or knots.")
    found = _knots(np.unique(x), df, knots, 1 if constraints else 2, _boundary(x, **ends))
    state = np.r_[len(found), found]
    return np.r_[state, cr(x, state).mean(axis=0)] if constraints else state


def cr(x: NDArray[Any], state: NDArray[Any]) -> NDArray[Any]:
    """For each knot, the natural spline that is one there and zero at the others; or centred."""
    from scipy.interpolate import CubicSpline

    knots, means = np.split(state[1:], [int(state[0])])
    t, knots = _on_unit_interval(x, knots)
    heights = _null_space(means[None]) if len(means) else np.eye(len(knots))
    return _continued(CubicSpline(knots, heights, bc_type="natural"), t)


def _on_unit_interval(x: NDArray[Any], knots: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """``x`` and the knots, with the boundary at 0 and 1, where no derivative overflows."""
    count("The number of knots", len(knots), 2)
    ranges.require_size("The number of rows times knots", len(x) * len(knots))
    width = knots[-1] - knots[0]
    return (x - knots[0]) / width, (knots - knots[0]) / width


def _continued(spline: Any, t: NDArray[Any]) -> NDArray[Any]:
    """A spline between 0 and 1, and its tangents beyond them."""
    inside = t.clip(0, 1)
    values, beyond = spline(inside), t != inside
    values[beyond] += (t - inside)[beyond, None] * spline(inside[beyond], 1)
    return np.asarray(values)


def _null_space(constraints: NDArray[Any]) -> NDArray[Any]:
    """Orthonormal columns that the rows of ``constraints`` send to zero.

    A saved fit needs the same columns on every machine. So Householder's reflections are written
    out, with the signs that R gives them: LAPACK's follow the sign of a zero.
    """
    basis = np.eye(constraints.shape[1])
    for row in constraints:
        normal = row @ basis
        normal[0] += np.linalg.norm(normal) * (1 if normal[0] >= 0 else -1)
        basis = (basis - np.outer(basis @ normal, 2 * normal / (normal @ normal)))[:, 1:]
    return basis
