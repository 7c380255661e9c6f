"""A slow float64 solver in NumPy that shares no code with the package."""

import numpy as np


def spread(x):
    """The median distance of the rows from their coordinatewise median, in the maximum norm."""
    sizes = np.abs(x - np.median(x, axis=-2, keepdims=True)).max(axis=-1)
    return np.median(sizes[sizes > 0]) if sizes.any() else 1.0


def norm(d, p, axis=-1):
    largest = np.maximum(np.abs(d).max(axis, keepdims=True), 1e-300)
    return largest.squeeze(axis) * np.sum(np.abs(d / largest) ** p, axis) ** (1 / p)


def objective(x, weights, u, t, p):
    return weights @ (norm(x - t, p) + (x - t) @ u) / weights.sum()


def solve(x, weights, u=None, p=2.0):
    """Minimisers for (draws, n) weights; x is (n, k) or (draws, n, k).

    Newton's method on a smoothed norm, with bisection for the step length.
    """
    weights = np.asarray(weights, np.float64)
    weights = weights / weights.sum(axis=1, keepdims=True)
    x = np.asarray(x, np.float64)
    k = x.shape[-1]
    u = np.zeros(k) if u is None else np.asarray(u, np.float64)
    centre, scale = np.median(x.reshape(-1, k), axis=0), spread(x)
    # NumPy is several times faster with the rows on the last axis.
    x = np.broadcast_to((x - centre) / scale, (*weights.shape, k)).swapaxes(1, 2).copy()
    t = np.zeros((len(weights), k))
    for smoothing in 10.0 ** -np.arange(13):
        active = np.arange(len(t))
        for _ in range(100):
            step = _step(x[active], weights[active], u, t[active], p, smoothing)
            t[active] += step
            moving = np.abs(step) > 0.02 * smoothing + 1e-13 * np.abs(t[active])
            if not len(active := active[moving.any(axis=1)]):
                break
    return centre + scale * t


def _step(x, weights, u, t, p, smoothing):
    def parts(t, rows=slice(None)):
        d = x[rows] - t[..., None]
        size = np.sqrt(d**2 + smoothing**2)
        r, cosine = norm(size, p, axis=1)[:, None], d / size
        slope = (size / r) ** (p - 1)
        return np.einsum("bn,bkn->bk", weights[rows], slope * cosine) + u, cosine, size, r, slope

    pull, cosine, size, r, slope = parts(t)
    score = slope * cosine
    diagonal = np.einsum("bn,bkn->bk", weights, slope / size * (1 + (p - 2) * cosine**2))
    hessian = -(p - 1) * (weights[:, None] * score / r) @ score.swapaxes(1, 2)
    hessian += np.eye(len(u)) * (diagonal * (1 + 1e-13) + 1e-300)[:, None]
    step = np.linalg.solve(hessian, pull[..., None])[..., 0]
    step /= np.maximum(np.abs(step).max(axis=1) / (1 + np.abs(t).max(axis=1)), 1)[:, None]

    overshot = np.flatnonzero(np.sum(parts(t + step)[0] * step, 1) < -1e-3 * np.sum(pull * step, 1))
    low, width = np.zeros((len(overshot), 1)), 1.0
    for _ in range(25 if len(overshot) else 0):
        width /= 2
        ahead = parts(t[overshot] + (low + width) * step[overshot], overshot)[0]
        low += width * (np.sum(ahead * step[overshot], axis=1, keepdims=True) > 0)
    step[overshot] *= low + width
    return step


def linear_program(x, weights, u):
    """A minimiser for the maximum norm, by HiGHS: over t and r, with -r <= x - t <= r."""
    from scipy import optimize, sparse

    (n, k), centre, scale = x.shape, np.median(x, axis=0), spread(x)
    d, weights = ((x - centre) / scale).ravel(), weights / weights.mean()
    t, r = sparse.kron(np.ones((n, 1)), sparse.eye(k)), sparse.kron(sparse.eye(n), np.ones((k, 1)))
    result = optimize.linprog(
        np.concatenate([-n * np.asarray(u, np.float64), weights]),
        sparse.bmat([[t, -r], [-t, -r]]),
        np.concatenate([d, -d]),
        bounds=(None, None),
    )
    assert result.success
    return centre + scale * result.x[:k]


def hettmansperger_randles(x, weights=None, steps=500):
    """The median and its shape, by alternating Weiszfeld's and Tyler's steps. No row may be hit."""
    weights = np.ones(len(x)) if weights is None else weights
    centre, shape = np.average(x, 0, weights), np.cov(x.T, aweights=weights)
    for _ in range(steps):
        d = x - centre
        r = np.sqrt(np.sum(d * np.linalg.solve(shape, d.T).T, axis=1)) + 1e-300
        centre, shape = np.average(x, 0, weights / r), (d.T / r * weights) @ (d / r[:, None])
        shape /= np.linalg.det(shape) ** (1 / len(shape))
    return centre, shape


def criterion(x, subset, shape):
    """The arithmetic over the geometric mean of the eigenvalues of T' inv(shape) T."""
    edges = x[subset[1:]] - x[subset[0]]
    values = np.linalg.eigvalsh(edges @ np.linalg.solve(shape, edges.T))
    return values.mean() / np.exp(np.log(values).mean())
