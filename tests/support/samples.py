"""Seeded data sets, from easy to awkward."""

import numpy as np

import oracle


def student(rng, n, k):
    return rng.normal(size=(n, k)) / np.sqrt(rng.chisquare(3, (n, 1)) / 3)


KINDS = {
    "student": student,
    "likert": lambda rng, n, k: rng.integers(1, 6, (n, k)).astype(float),
    "binary": lambda rng, n, k: rng.integers(0, 2, (n, k)).astype(float),
    "rounded": lambda rng, n, k: student(rng, n, k).round(1),
    "mixed units": lambda rng, n, k: student(rng, n, k) * np.logspace(0, -3, k),
    "correlated": lambda rng, n, k: student(rng, n, 1) + 0.05 * student(rng, n, k),
    "two clusters": lambda rng, n, k: student(rng, n, k) + 10 * (np.arange(n) % 2)[:, None],
    "constant column": lambda rng, n, k: student(rng, n, k) * (np.arange(k) > 0),
    "collinear": lambda rng, n, k: student(rng, n, 1) * np.arange(1, k + 1),
    "timestamps": lambda rng, n, k: student(rng, n, k) + 1.7e9,
}


def direction(rng, k, p, length):
    u = rng.normal(size=k)
    return length * u / oracle.norm(u, p / (p - 1))


SPANNING = {
    **{name: KINDS[name] for name in ("student", "likert", "binary", "rounded", "two clusters")},
    "outliers": lambda rng, n, k: (
        student(rng, n, k) * np.where(np.arange(n) % 9, 1, 1e100)[:, None]
    ),
    "sparse counts": lambda rng, n, k: rng.poisson(0.3, (n, k)).astype(float),
    "rare level": lambda rng, n, k: np.c_[student(rng, n, k - 1), np.arange(n) == n // 2 + 1],
}


def affine_map(rng, k, condition):
    """A map of rows and its inverse. The columns' units add up to 1e24 to the condition number."""
    first, second = (np.linalg.qr(rng.normal(size=(k, k)))[0] for _ in range(2))
    matrix = first * np.geomspace(1, 1 / condition, k) @ second
    units, shift = 10 ** rng.uniform(-12, 12, k), 3 * rng.normal(size=k)
    return (
        lambda x: (x @ matrix.T + shift) * units,
        lambda y: np.linalg.solve(matrix, (np.asarray(y, float) / units - shift).T).T,
    )
