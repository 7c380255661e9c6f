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
