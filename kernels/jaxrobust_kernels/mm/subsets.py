"""Starts for the S-estimate, and the rows that they are tried on. Nothing depends on a key."""

from typing import NamedTuple

import numpy as np
from jax import lax

from jaxrobust_kernels.numerics.arrays import Array, absolute, iterate, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul

_L1_STEPS = 4
_TAPER = 4  # The power at which a row's weight falls with its squared length, beyond the median.
_LEAST_RESIDUAL = 1e-3  # In typical responses.


class Pool(NamedTuple):
    """Rows that stand for all the data. The methods take ``(fits, k)`` coefficients."""

    x: Array
    y: Array
    masses: Array

    def residuals(self, coef: Array) -> Array:
        """``(fits, rows)``."""
        return self.y[None] - matmul(coef, self.x.T)

    def refit(self, coef: Array, residuals: Array, weights: Array) -> Array:
        """Weighted least squares. A direction that has no weight stays as it is."""
        xp, k = namespace(self, coef), self.x.shape[1]
        info, weights = xp.finfo(self.x.dtype), weights * self.masses[None]
        gram = matmul(self.x.T[None] * weights[:, None], self.x[None])
        score = matmul(weights * residuals, self.x)
        ridge = 8 * k * info.eps * xp.diagonal(gram, axis1=1, axis2=2) + info.tiny / info.eps
        gram += ridge[:, None] * xp.eye(k, dtype=gram.dtype)[None]
        change = linalg(xp).solve(gram, score[..., None])[..., 0]
        return coef + xp.where(xp.isfinite(change), change, 0)

    def medians(self, values: Array) -> Array:
        """Weighted, along the last axis of ``(fits, rows)`` values."""
        xp, order = namespace(self, values), values.argsort(axis=1)
        # In JAX 0.12, a long cumulative sum can fail to compile for a GPU if it is fused.
        apart = (lambda a: a) if xp is np else lax.optimization_barrier
        below = apart(apart(self.masses[order]).cumsum(axis=1))
        middle, fits = (2 * below >= below[:, -1:]).argmax(axis=1), xp.arange(len(values))
        return values[fits, order[fits, middle]]


def pool(x: Array, y: Array, masses: Array, chances: Array, size: int) -> Pool:
    """All rows if they are few, or else a stratified sample, in proportion to their ``chances``."""
    if len(y) <= size:
        return Pool(x, y, masses)
    xp, total = namespace(x, masses, chances), chances.cumsum()
    places = ((np.arange(size) + np.random.default_rng(0).random(size)) / size).astype(total.dtype)
    index = xp.searchsorted(total, places * total[-1]).clip(0, len(y) - 1)
    shares = xp.where(masses[index] > 0, masses[index] / chances[index], 0)
    return Pool(x[index], y[index], shares * (masses.sum() / shares.sum()))


def exact_fits(rows: Pool, count: int) -> Array:
    """Fits through random subsets of k rows, none singular (Koller and Stahel 2017).

    Each step draws one of the rows that are independent of those before it, by Gaussian
    elimination. So every subset has a row of each category, however small.
    """
    xp, (n, k), dtype = namespace(rows), rows.x.shape, rows.x.dtype
    lengths = xp.abs(rows.x).max(axis=1)
    lengths = xp.where(lengths > 0, lengths, 1)
    x, y = rows.x / lengths[:, None], rows.y / lengths
    # An exponential race picks rows in proportion to their masses.
    times = np.random.default_rng(1).standard_exponential((n, count)).T.astype(dtype)
    speeds, fits = rows.masses[None] / times, xp.arange(count)

    def step(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], bool]:
        # Moving along any of the ``free`` directions keeps the fit on the rows drawn so far.
        coef, free, j = state
        direction = free[:, j] / xp.abs(free[:, j]).max(axis=1, keepdims=True)
        slopes = matmul(direction, x.T)
        eligible = xp.where(xp.abs(slopes) > xp.finfo(dtype).eps ** 0.45, speeds, 0)
        chosen = eligible.argmax(axis=1)
        direction /= xp.where(eligible[fits, chosen] > 0, slopes[fits, chosen], np.inf)[:, None]
        coef += direction * (y[chosen] - (x[chosen] * coef).sum(axis=1))[:, None]
        free = free - matmul(free, x[chosen][..., None]) * direction[:, None]
        return (coef, free, j + 1), False

    free = xp.broadcast_to(xp.eye(k, dtype=dtype), (count, k, k))
    return iterate(xp, step, (xp.zeros((count, k), dtype), free, xp.asarray(0)), k)[0]


def central_fits(rows: Pool, predictors: Array | None = None) -> Array:
    """Rough least-absolute-deviation fits, to all rows and to those with central ``predictors``.

    With many coefficients hardly any subset is free of outliers, and these starts take over.
    """
    xp = namespace(rows)
    squares = ((rows.x if predictors is None else predictors) ** 2).sum(axis=1)[None]
    middle = rows.medians(squares)[:, None] + xp.finfo(squares.dtype).eps
    trust = xp.concatenate(
        [xp.ones_like(squares), (middle / xp.maximum(squares, middle)) ** _TAPER]
    )

    def step(coef: Array) -> tuple[Array, bool]:
        residuals = rows.residuals(coef)
        return rows.refit(coef, residuals, trust / (absolute(residuals) + _LEAST_RESIDUAL)), False

    return iterate(xp, step, xp.zeros((2, rows.x.shape[1]), rows.x.dtype), _L1_STEPS)
