"""Rough fits that resist outliers, and the rows that one fit can pass through exactly.

They run in NumPy float64 on concrete data, and in JAX on traced data.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, anywhere, iterate, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul

_NUM_SUBSETS = 3000
_NUM_TRACED_SUBSETS = 64
_NUM_SCORED_ROWS = 300


class Rows(NamedTuple):
    """A regression with its offsets removed, and typical entries of order one.

    Attributes:
        x: ``(n, k)``.
        z: ``(n, q)`` orthogonal predictors of the log scale.
        y_error: ``(n,)``: the rounding in each response.
        x_error: ``(n, k)``: the rounding in each predictor.
        half: Half the step of rounded responses, or zero.
    """

    x: Array
    y: Array
    z: Array
    y_error: Array
    x_error: Array
    half: Array

    def sizes(self, coef: Array) -> Array:
        """The absolute residuals."""
        return abs(self.y - matmul(self.x, coef))

    def tolerance(self, coef: Array) -> Array:
        """How far from zero rounding alone can put each residual."""
        return 4 * (self.y_error + matmul(self.x_error, abs(coef)))

    def typical(self, coef: Array) -> Array:
        """The median of the residuals that are clearly not zero."""
        sizes, tolerance = self.sizes(coef), self.tolerance(coef)
        return nonzero_median(sizes, 8 * tolerance, tolerance.max())

    def factor(self, roots: Array) -> Array:
        """The triangular factor of the predictors, with each row multiplied by its root weight."""
        xp = namespace(self)
        r = linalg(xp).qr(self.x * roots[:, None], mode="r")
        return r + xp.diag(xp.diagonal(r) == 0) * xp.finfo(r.dtype).eps

    def leverages(self, roots: Array) -> Array:
        """The share of each row's weighted residual that the fit absorbs."""
        xp = namespace(self)
        return (matmul(self.x * roots[:, None], linalg(xp).inv(self.factor(roots))) ** 2).sum(
            axis=1
        )

    def refit(self, coef: Array, roots: Array) -> Array:
        """A weighted least-squares fit. A remote response enters only times its weight."""
        xp = namespace(self)
        roots = roots / roots.max()
        inverse = linalg(xp).inv(self.factor(roots))
        score = matmul((self.y - matmul(self.x, coef)) * roots * roots, self.x)
        change = matmul(inverse, matmul(score, inverse))
        return coef + xp.where(xp.isfinite(change).all(), change, 0)


def nonzero_median(sizes: Array, zero: Array, default: Array) -> Array:
    """The lower median, along the first axis, of the ``sizes`` above ``zero``."""
    xp, count = namespace(sizes), (sizes > zero).sum(axis=0, keepdims=True)
    ordered = xp.sort(xp.where(sizes > zero, sizes, math.inf), axis=0)
    middle = xp.take_along_axis(ordered, xp.maximum(count - 1, 0) // 2, axis=0)
    return xp.where(count > 0, middle, default)[0]


@anywhere()
def least_squares(rows: Rows) -> tuple[Array, Array]:
    """The least-squares fit, and whether it is exact."""
    xp = namespace(rows)
    ones, zeros = xp.ones_like(rows.y), xp.zeros_like(rows.x[0])
    coef = iterate(xp, lambda coef: (rows.refit(coef, ones), xp.asarray(False)), zeros, 3)
    tolerance = rows.tolerance(coef)
    # A remote response spreads its rounding over all rows, but the median row does not have it.
    return coef, (rows.sizes(coef) <= tolerance + xp.median(tolerance)).all()


@anywhere()
def robust_starts(rows: Rows) -> tuple[list[Array], Array, Array]:
    """Fits that resist outliers; the fit found to meet the most rows exactly; and those rows."""
    xp = namespace(rows)
    least = _reweigh(rows, xp.zeros_like(rows.x[0]), 0.5, 1e-3)
    snapped = _reweigh(rows, least, 1.0, 0.0)
    tolerance = rows.tolerance(snapped) + 1e-9 * rows.typical(snapped)
    closest, other, tied = _subset_fits(rows, tolerance, rows.sizes(least))
    first, second = ((rows.sizes(coef) <= tolerance).sum() for coef in (snapped, tied))
    exact = xp.where(first >= second, snapped, tied)
    return [least, other, closest], exact, rows.sizes(exact) <= tolerance


def _reweigh(rows: Rows, coef: Array, order: float, smoothing: float) -> Array:
    """Refit with root weights ``|r| ** -order``.

    Order 1/2 leads to the least absolute deviations, and order 1 to a nearby exact fit.
    """
    xp = namespace(rows)

    def step(coef: Array) -> tuple[Array, Array]:
        sizes, tolerance = rows.sizes(coef), rows.tolerance(coef)
        typical = xp.exp(xp.log(sizes + tolerance).mean())
        floor = tolerance + max(smoothing, xp.finfo(sizes.dtype).eps ** 0.25) * typical
        following = rows.refit(coef, (sizes + floor) ** -order)
        moved = xp.log((rows.sizes(following) + floor) / (sizes + floor)).mean()
        return following, abs(moved) < 0.003

    return iterate(xp, step, coef, 25)


def _subset_fits(rows: Rows, tolerance: Array, sizes: Array) -> tuple[Array, ...]:
    """The best of many exact fits through random rows, which resist even outlying predictors.

    One is closest to all rows, one to the half that the first fits worse, and one meets the most.
    Every other subset comes from the third of the rows with the smallest ``sizes``.
    """
    xp, (n, k) = namespace(rows), rows.x.shape
    count = max(2, min(_NUM_SUBSETS if xp is np else _NUM_TRACED_SUBSETS, 10**8 // k**3))
    generator = np.random.default_rng(0)  # The bound on df must not depend on the user's key.
    pools = np.resize([n, max(n // 3, k)], (count, 1))
    # Sorted draws from a pool that is k - 1 short, spread apart, are distinct.
    ranks = np.sort(generator.integers(pools - k + 1, size=(count, k))) + np.arange(k)
    subsets = xp.argsort(sizes)[ranks]
    systems = rows.x[subsets]
    singular = ~xp.isfinite(linalg(xp).slogdet(systems)[1])[:, None, None]
    systems = xp.where(singular, xp.eye(k, dtype=systems.dtype)[None], systems)
    fits = xp.nan_to_num(linalg(xp).solve(systems, rows.y[subsets][..., None])[..., 0])
    scored = np.sort(generator.permutation(n)[: _NUM_SCORED_ROWS + 2 * k])
    misses = xp.abs(rows.y[scored][None] - matmul(fits, rows.x[scored].T)) / tolerance[scored][None]
    logs = xp.fmin(xp.log1p(misses), 1e3)
    first = logs.sum(axis=1).argmin()
    second = (logs * (logs[first] > xp.median(logs[first]))[None]).sum(axis=1).argmin()
    return fits[first], fits[second], fits[(misses <= 1).sum(axis=1).argmax()]
