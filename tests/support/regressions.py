"""Seeded regressions, from easy to awkward, and the linear program that solves them."""

import numpy as np
from scipy.optimize import linprog


def plain(rng, n, d):
    x = rng.normal(size=(n, d))
    return x, 1 + x.sum(axis=1) + rng.standard_t(3, n)


def _changed(change):
    return lambda rng, n, d: change(rng, *plain(rng, n, d))


def _some(rng, a, share, value):
    return np.where(rng.random(a.shape) < share, value, a)


def _groups(rng, n, d):
    return np.eye(d + 1)[rng.permutation(n) % (d + 1), 1:]


def _grouped_outliers(rng, n, d):
    x = _groups(rng, n, d)
    return x, rng.normal(size=n) + _some(rng, np.zeros(n), 0.1, 1e7) * x[:, 0]


def _unequal_groups(rng, n, d):
    x = _groups(rng, n, d)
    return x, rng.normal(size=n) * (1 + 1e5 * x[:, 0])


def _rare_categories(rng, x, y):
    rare = np.stack([rng.permutation(len(y)) < size for size in (1, 12)], axis=1)
    return np.c_[x[:, 2:], rare], y


def _powers(rng, n, d):
    t = rng.uniform(0, 30, n)
    return (100 + t[:, None]) ** np.arange(1, d + 1), np.sin(t / 5) + rng.normal(size=n)


KINDS = {
    "plain": plain,
    "cauchy": lambda rng, n, d: (rng.standard_cauchy((n, d)), rng.standard_cauchy(n)),
    "likert": lambda rng, n, d: (1.0 * rng.integers(1, 6, (n, d)), 1.0 * rng.integers(1, 6, n)),
    "binary": lambda rng, n, d: (1.0 * rng.integers(0, 2, (n, d)), 1.0 * rng.integers(0, 2, n)),
    "groups": lambda rng, n, d: (_groups(rng, n, d), 1.0 * rng.poisson(3, n)),
    "rounded": _changed(lambda rng, x, y: (x.round(1), y.round(1))),
    "censored": _changed(lambda rng, x, y: (x, np.maximum(y, 2))),
    "copies": _changed(lambda rng, x, y: (x[np.arange(len(y)) % 12], y[np.arange(len(y)) % 12])),
    "mostly exact": _changed(lambda rng, x, y: (x, _some(rng, y, 0.7, x.sum(axis=1) / 3))),
    "near ties": _changed(lambda rng, x, y: (x.round(), y.round() + 1e-7 * y)),
    "strong signal": _changed(lambda rng, x, y: (x, y + 1e6 * x[:, 0])),
    "remote responses": _changed(lambda rng, x, y: (x, _some(rng, y, 0.05, 1e7))),
    "remote predictors": _changed(lambda rng, x, y: (_some(rng, x, 0.02, 999999), y)),
    "correlated": _changed(lambda rng, x, y: (x[:, :1] + 1e-5 * x, y)),
    "grouped outliers": _grouped_outliers,
    "unequal groups": _unequal_groups,
    "powers": _powers,
    "unequal variances": _changed(lambda rng, x, y: (x, np.exp(x[:, 0]) * y)),
    "rare categories": _changed(_rare_categories),
}


def solve(columns, y, weights, level, origin):
    """The weighted regression quantile, from the multipliers of HiGHS's dual program.

    It is the same for any ``origin``. One near the answer spares HiGHS a loss of digits.
    """
    basis, triangle = np.linalg.qr(columns)
    weights = np.asarray(weights, np.float64) / np.mean(weights)
    result = linprog(
        columns @ origin - y,
        A_eq=basis.T,
        b_eq=np.zeros(len(triangle)),
        bounds=np.c_[(level - 1) * weights, level * weights],
        method="highs-ds",
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    assert result.success, result.message
    return origin + np.linalg.solve(triangle, -result.eqlin.marginals)


def loss(columns, y, weights, level, coef):
    residuals = y - columns @ coef
    return np.asarray(weights, np.float64) @ np.maximum(level * residuals, (level - 1) * residuals)


def with_ones(x):
    return np.c_[np.ones(len(x)), x]


def assert_solves(columns, y, weights, levels, draws, tolerance=1e-9):
    """Fitted values must match HiGHS's, to a tolerance relative to the size of their terms."""
    for w, fits in zip(weights, np.asarray(draws, np.float64), strict=False):
        for level, fit in zip(levels, fits, strict=True):
            exact = solve(columns, y, w, level, fit)
            terms = 1 + np.abs(columns) @ np.abs(exact)
            assert np.abs(columns @ (fit - exact)).max() <= tolerance * terms.max()
