"""Rough fits that resist outliers, and the rows that one fit can pass through exactly.

They run in NumPy float64 on concrete data, and in JAX on traced data.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.numerics.arrays import (
    Array,
    Flag,
    anywhere,
    iterate,
    linalg,
    lower_median,
    namespace,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import padding

_NUM_SUBSETS = 3000
_NUM_TRACED_SUBSETS = 64
_NUM_SPARE = 32
_NUM_SCORED_ROWS = 300
_MAX_SUBSET_WORK = 10**8  # Subsets times the cube of the number of coefficients.
_MAX_REFITS = 25
_CACHED_ENTRIES, _CACHED_FITS = 2**16, 96
_LEAST_PIVOT = 1e-5  # The share of a column's sum of squares that those before it must leave.
_SETTLED = 0.003  # The mean change in the log residuals at which refitting stops.


class ScaledRows(NamedTuple):
    """A regression with its offsets removed, and typical entries of order one.

    Attributes:
        x: ``(n, k)``.
        z: ``(n, q)`` orthogonal predictors of the log scale.
        y_error: ``(n,)``: the rounding in each response.
        x_error: ``(n, k)``: the rounding in each predictor.
        half: Half the step of rounded responses, or zero.
        num_present: How many rows are real, or None for all. The others come last, and are copies
            of a real one, but zero in ``z``. So they change no maximum, and sums must skip them.
        sides: ``(n,)`` as in ``CensoredRows``, and zero for the other rows; or None for all. The
            fits of this module take every row as exact.
    """

    x: Array
    y: Array
    z: Array
    y_error: Array
    x_error: Array
    half: Array | float
    num_present: Array | None = None
    sides: Array | None = None

    @property
    def num_rows(self) -> Array | int:
        """The number of real rows."""
        return padding.count(self.y, self.num_present)

    def kept(self, a: Array, fill: float = 0) -> Array:
        """``a``, with ``fill`` in the rows that are not real."""
        return padding.kept(a, self.num_present, fill)

    def mean(self, a: Array) -> Array:
        """The mean over the real rows."""
        return padding.mean(a, self.num_present)

    def sizes(self, coef: Array) -> Array:
        """The absolute residuals."""
        return abs(self.y - matmul(self.x, coef))

    def beyond(self, coef: Array) -> Array:
        """Whether each row is censored, and the fit passes its limit too."""
        assert self.sides is not None
        return self.sides * (matmul(self.x, coef) - self.y) > 0

    def residuals(self, coef: Array) -> Array:
        """A censored row has the least that its limit allows."""
        residuals = self.y - matmul(self.x, coef)
        return residuals if self.sides is None else residuals * ~self.beyond(coef)

    def tolerance(self, coef: Array) -> Array:
        """How far from zero rounding alone can put each residual."""
        return 4 * (self.y_error + matmul(self.x_error, abs(coef)))

    def typical(self, coef: Array) -> Array:
        """The median of the residuals that are clearly not zero."""
        sizes, tolerance = self.kept(self.sizes(coef)), self.tolerance(coef)
        return lower_median(sizes, sizes > 8 * tolerance, tolerance.max())

    def factor(self, roots: Array) -> Array:
        """The triangular factor of the predictors, with each row multiplied by its root weight."""
        xp, roots = namespace(self.x, roots), self.kept(roots)
        if xp is np and (r := _cholesky_factor(self.x, roots)) is not None:
            return r
        r = linalg(xp).qr(self.x * roots[:, None], mode="r")
        return r + xp.diag(xp.diagonal(r) == 0) * xp.finfo(r.dtype).eps

    def leverages(self, roots: Array) -> Array:
        """The share of each row's weighted residual that the fit absorbs."""
        inverse = linalg(namespace(self)).inv(self.factor(roots))
        return (matmul(self.x * self.kept(roots)[:, None], inverse) ** 2).sum(axis=1)

    def refit(self, coef: Array, roots: Array) -> Array:
        """A weighted least-squares fit. A remote response enters only times its weight."""
        xp = namespace(self.x, roots)
        roots = self.kept(roots)
        roots = roots / roots.max()
        inverse = linalg(xp).inv(self.factor(roots))
        score = matmul((self.y - matmul(self.x, coef)) * roots * roots, self.x)
        change = matmul(inverse, matmul(score, inverse))
        return coef + xp.where(xp.isfinite(change).all(), change, 0)


def _cholesky_factor(x: Array, roots: Array) -> Array | None:
    """The factor by way of the Gram matrix, which is far faster, unless that loses many digits."""
    size = max(_CACHED_ENTRIES // x.shape[1], 4 * x.shape[1])
    parts = (x[i : i + size] * roots[i : i + size, None] for i in range(0, len(x), size))
    gram = sum(part.T @ part for part in parts)
    try:
        r = np.linalg.cholesky(gram).T
    except np.linalg.LinAlgError:
        return None
    return r if (r.diagonal() ** 2 > _LEAST_PIVOT * np.diagonal(gram) + 1e-200).all() else None


@anywhere()
def least_squares(rows: ScaledRows) -> tuple[Array, Flag]:
    """The least-squares fit, and whether it is exact."""
    xp = namespace(rows)
    ones, zeros = xp.ones_like(rows.y), xp.zeros_like(rows.x[0])
    coef = iterate(xp, lambda coef: (rows.refit(coef, ones), xp.asarray(False)), zeros, 3)
    tolerance = rows.tolerance(coef)
    # A remote response spreads its rounding over all rows, but the median row does not have it.
    tolerance = tolerance + lower_median(tolerance, padding.present(tolerance, rows.num_present))
    return coef, (rows.sizes(coef) <= tolerance).all()


@anywhere()
def least_deviations(rows: ScaledRows) -> Array:
    """Roughly the fit of least absolute deviations."""
    return _reweigh(rows, namespace(rows).zeros_like(rows.x[0]), 0.5, 1e-3)


@anywhere()
def robust_starts(rows: ScaledRows) -> tuple[list[Array], Array, Array, Array]:
    """Fits that resist outliers, and more through random rows; then the ties.

    Those are the fit found to meet the most rows exactly, and which rows it meets.
    """
    xp = namespace(rows)
    least = least_deviations(rows)
    snapped = _reweigh(rows, least, 1.0, 0.0)
    tolerance = rows.tolerance(snapped) + 1e-9 * rows.typical(snapped)
    closest, other, tied, spare = _subset_fits(rows, tolerance, rows.sizes(least))
    first, second = (rows.kept(rows.sizes(coef) <= tolerance).sum() for coef in (snapped, tied))
    exact = xp.where(first >= second, snapped, tied)
    return [least, other, closest], spare, exact, rows.kept(rows.sizes(exact) <= tolerance)


def _reweigh(rows: ScaledRows, coef: Array, order: float, smoothing: float) -> Array:
    """Refit with root weights ``|r| ** -order``.

    Order 1/2 leads to the least absolute deviations, and order 1 to a nearby exact fit.
    """
    xp = namespace(rows)

    def step(coef: Array) -> tuple[Array, Array]:
        sizes, tolerance = rows.sizes(coef), rows.tolerance(coef)
        typical = xp.exp(rows.mean(xp.log(sizes + tolerance)))
        floor = tolerance + max(smoothing, xp.finfo(sizes.dtype).eps ** 0.25) * typical
        following = rows.refit(coef, (sizes + floor) ** -order)
        moved = rows.mean(xp.log((rows.sizes(following) + floor) / (sizes + floor)))
        return following, xp.abs(moved) < _SETTLED

    return iterate(xp, step, coef, _MAX_REFITS)


def _solve_each(systems: Array, sides: Array) -> Array:
    """A singular system gets an arbitrary answer."""
    xp = namespace(systems)
    if xp is np:
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.solve(systems, sides)
    singular = ~xp.isfinite(linalg(xp).slogdet(systems)[1])[:, None, None]
    identity = xp.eye(systems.shape[1], dtype=systems.dtype)[None]
    return linalg(xp).solve(xp.where(singular, identity, systems), sides)


def _totals(table: Array, fitted: Array, counted: Array) -> tuple[Array, Array]:
    """For each fit, the sum of its log misses of the ``counted`` rows, and how many it meets."""
    xp, weights, parts = namespace(table, counted), counted.astype(np.float32), []
    for first in range(0, len(fitted), _CACHED_FITS):
        misses = matmul(fitted[first : first + _CACHED_FITS], table.T)
        misses = xp.abs(misses.astype(np.float32))  # A ranking needs few digits.
        terms = xp.log(1 + xp.fmin(misses, 1e38)), (misses <= 1).astype(np.float32)
        parts.append(xp.stack([matmul(a, weights) for a in terms]))
    return tuple(xp.concatenate(parts, axis=1))


def _subset_fits(rows: ScaledRows, tolerance: Array, sizes: Array) -> tuple[Array, ...]:
    """The best of many exact fits through random rows, which resist even outlying predictors.

    One is closest to all rows, one to the half that the first fits worse, and one meets the most.
    Every other subset comes from the third of the rows with the smallest ``sizes``. Last come
    the first few fits of the rest, as they are.
    """
    xp, n, k = namespace(rows), rows.num_rows, rows.x.shape[1]
    count = max(2, min(_NUM_SUBSETS if xp is np else _NUM_TRACED_SUBSETS, _MAX_SUBSET_WORK // k**3))
    generator = np.random.default_rng(0)  # The bound on df must not depend on the user's key.
    pools = xp.where(np.arange(count)[:, None] % 2, xp.maximum(n // 3, k), n)
    # Sorted draws from a pool that is k - 1 short, spread apart, are distinct.
    ranks = (np.sort(generator.random((count, k))) * (pools - k + 1)).astype(int)
    subsets = xp.argsort(rows.kept(sizes, math.inf))[ranks + np.arange(k)[None]]
    systems = rows.x[subsets]
    fits = xp.nan_to_num(_solve_each(systems, rows.y[subsets][..., None])[..., 0])
    # One row at random from each of so many runs of the real rows, or else all the rows.
    size = min(len(sizes), _NUM_SCORED_ROWS + 2 * k)
    edges = (np.arange(size + 1) * xp.maximum(n / size, 1)).astype(int)
    scored = edges[:-1] + (generator.random(size) * xp.diff(edges)).astype(int)
    num_scored = None if rows.num_present is None else xp.minimum(n, size)
    table = xp.column_stack([rows.y[scored], rows.x[scored]]) / tolerance[scored][:, None]
    fitted = xp.column_stack([xp.ones_like(fits[:, 0]), -fits])

    present = padding.present(scored, num_scored)
    scores, num_met = _totals(table, fitted, present)
    first = scores.argmin()
    own = xp.where(present, xp.abs(matmul(table, fitted[first])), -1)
    half = xp.argsort(own)[size // 2 :]
    second = _totals(table[half], fitted, own[half] > lower_median(own, present))[0].argmin()
    return fits[first], fits[second], fits[num_met.argmax()], fits[: 2 * _NUM_SPARE : 2]
