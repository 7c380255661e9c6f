"""Robust distances, by the reweighted minimum covariance determinant (MCD). NumPy only.

The search is Rousseeuw and Van Driessen's (1999), from starts that depend on no key.
"""

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, special

_LEVEL = 0.975
_NUM_STARTS, _NUM_FINALISTS, _MAX_STEPS = 300, 10, 50
_POOL_ROWS, _POOL_ROWS_PER_COLUMN, _MAX_WORK = 600, 10, 3 * 10**8
_LEAST_VARIANCE = 1e-12  # Of columns whose typical size is one.
_SHARES = 0.5, 0.75, 1.0  # The later ones serve where so many rows lie on one plane.
_REACH = 1e100


def _squares(x: Array, chosen: Array) -> tuple[Array, Array]:
    """Squared distances from each of ``(fits, rows, p)`` subsets, and their variances by axis."""
    centres = chosen.mean(axis=1, keepdims=True)
    # The triangular factor keeps its digits where a subset holds a remote row.
    _, sizes, axes = np.linalg.svd(np.linalg.qr(chosen - centres, mode="r"))
    variances = np.maximum(sizes**2 / chosen.shape[1], _LEAST_VARIANCE)
    whitening = axes.transpose(0, 2, 1) / np.sqrt(variances)[:, None]
    return (((x[None] - centres) @ whitening) ** 2).sum(axis=2), variances


def _concentrated(x: Array, chosen: Array, share: float, steps: int) -> Array:
    """Replace each subset by the rows nearest to it, again and again. The tightest comes first."""
    n, p = x.shape
    size, volumes = min(n, max(int(share * n), (n + p + 1) // 2)), np.zeros(len(chosen))
    squares = _squares(x, chosen)[0]
    for _ in range(steps):
        chosen = x[np.argpartition(squares, size - 1, axis=1)[:, :size]]
        squares, variances = _squares(x, chosen)
        before, volumes = volumes, np.log(variances).sum(axis=1)
        if np.abs(volumes - before).max() < 1e-4:
            break
    return chosen[volumes.argsort()]


def robust_distances(x: Array) -> tuple[Array, float]:
    """Those of rows that are centred and scaled by columns, and the bound on regular ones."""
    (n, p), generator, chi = x.shape, np.random.default_rng(0), special(np)
    if not p:
        return np.zeros(n), np.inf
    x, cutoff = np.clip(x, -_REACH, _REACH), chi.chdtri(p, 1 - _LEVEL)
    size = max(_POOL_ROWS, _POOL_ROWS_PER_COLUMN * p)
    pool = x if n <= size else x[generator.choice(n, size, replace=False)]
    count = max(2, min(_NUM_STARTS, _MAX_WORK // (pool.size * p)))
    starts = generator.random((count, len(pool))).argsort(axis=1)[:, : p + 1]
    starts[0] = (pool**2).sum(axis=1).argsort()[: p + 1]
    for share in _SHARES:
        best = _concentrated(pool, pool[starts], share, 2)[:_NUM_FINALISTS]
        best = _concentrated(x, _concentrated(pool, best, share, _MAX_STEPS)[:1], share, _MAX_STEPS)
        squares, variances = _squares(x, best)
        if variances.min() > _LEAST_VARIANCE:
            break
    # Both factors make the covariance right for normal rows.
    regular = squares[0] <= cutoff * np.median(squares) / chi.chdtri(p, 0.5)
    reweighted, variances = _squares(x, x[regular][None])
    if variances.min() > _LEAST_VARIANCE:
        squares = reweighted * chi.chdtr(p + 2, cutoff) / _LEVEL
    return np.sqrt(squares[0]), float(cutoff**0.5)
