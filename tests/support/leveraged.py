"""Data with bad leverage points, and the MM estimate by plain float64 methods."""

import numpy as np
import scipy.optimize


def cluster(seed=0, n=60):
    """Rows 0 to 9 are bad leverage points, and rows 10 to 12 good ones. The slope is zero.

    A t fit follows the ten, and blames the three.
    """
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 3, n), rng.uniform(-1, 1, n)
    x[:13] += 25
    y[:10] += 20
    return x, y


def loss(u, tuning):
    return 1 - np.maximum(1 - (u / tuning) ** 2, 0) ** 3


def minimum(function, start):
    options = {"xatol": 1e-9, "fatol": 1e-14, "maxiter": 10**4}
    return scipy.optimize.minimize(function, start, method="Nelder-Mead", options=options)


def m_scale(residuals, k):
    def excess(scale):
        return loss(residuals / scale, 1.54764).sum() - (len(residuals) - k) / 2

    return scipy.optimize.brentq(excess, 1e-6, 1e6)


def m_fit(x, y, scale, start, weights=1.0):
    """``x`` holds the intercept's ones."""
    return minimum(lambda b: (weights * loss((y - x @ b) / scale, 4.685061)).sum(), start).x


def mm_fit(x, y, starts):
    """The MM estimate, the S-estimate and its scale."""
    found = (minimum(lambda b: m_scale(y - x @ b, x.shape[1]), start) for start in starts)
    best = min(found, key=lambda a: a.fun)
    return m_fit(x, y, best.fun, best.x), best.x, best.fun
