"""Measure 95% intervals and regions in simulated surveys and panels: python bench/surveys.py

In the population, two responses are standard normal and independent of two predictors. Each cell
gives the least and the greatest coverage among a method's entries, and that of its ellipsoid.
"""

import argparse
import functools
import sys

import jax
import numpy as np
from scipy import special, stats

import jaxrobust

MAX_ROWS = 500  # Every design is padded to this, and so shares each method's program.
LEAST, MOST = 0.92, 0.98


def panel(rng, num_clusters, sizes, correlation):
    """The first predictor belongs to the cluster, and the second to the row."""
    clusters = np.repeat(range(num_clusters), rng.permutation(np.resize(sizes, num_clusters)))
    shared, own = rng.normal(size=(num_clusters, 4))[clusters], rng.normal(size=(len(clusters), 4))
    shares = np.array([correlation, correlation, 1, 0])
    return np.sqrt(shares) * shared + np.sqrt(1 - shares) * own, {"clusters": clusters}


def lognormal_weights(rng, n):
    return rng.normal(size=(n, 4)), {"weights": rng.lognormal(size=n)}


def informative(rng, n):
    """A row's chance of being sampled rises tenfold with its first response."""
    rows = rng.normal(size=(4 * n, 4))
    chance = 0.1 + 0.9 * special.expit(2 * rows[:, 0])
    kept = np.flatnonzero(rng.uniform(size=4 * n) < chance)[:n]
    return rows[kept], {"weights": 1 / chance[kept]}


def weighted_panel(rng):
    rows, options = panel(rng, 40, 12, 0.3)
    return rows, options | {"weights": rng.uniform(1, 5, len(rows))}


def design(function, **settings):
    return functools.partial(function, **settings)


DESIGNS = {
    "Lognormal weights, n = 200": design(lognormal_weights, n=200),
    "Informative weights, n = 100": design(informative, n=100),
    "Informative weights, n = 500": design(informative, n=500),
    "30 clusters of 16, ICC 0.05": design(panel, num_clusters=30, sizes=16, correlation=0.05),
    "30 clusters of 10, ICC 0.5": design(panel, num_clusters=30, sizes=10, correlation=0.5),
    "30 clusters of 2 to 31, ICC 0.5": design(
        panel, num_clusters=30, sizes=range(2, 32), correlation=0.5
    ),
    "100 clusters of 5, ICC 0.8": design(panel, num_clusters=100, sizes=5, correlation=0.8),
    "40 weighted clusters of 12, ICC 0.3": weighted_panel,
}


def median(key, rows, **options):
    return jaxrobust.sample_median(key, rows[:, :2], **options), np.zeros(2)


def quartiles(key, rows, **options):
    levels = np.array([[0.25], [0.5], [0.75]])
    posterior = jaxrobust.sample_quantile(key, rows[:, 0], 2 * levels - 1, **options)
    return posterior, stats.norm.ppf(levels)


def regression(key, rows, **options):
    posterior = jaxrobust.sample_quantile_regression(key, rows[:, 2:], rows[:, 0], 0.5, **options)
    return posterior, np.zeros((1, 3))


def mean(key, rows, **options):
    return jaxrobust.bayesian_bootstrap(key, lambda x, w: w @ x, rows[:, :2], **options), np.zeros(
        2
    )


def difference(key, rows, **options):
    """Of two groups that share every cluster."""
    groups = jaxrobust.sample_group_medians(key, rows[:, :2], np.arange(MAX_ROWS) % 2, **options)
    return jaxrobust.difference(groups), np.zeros(2)


METHODS = median, quartiles, regression, mean, difference


@functools.partial(jax.jit, static_argnums=(0, 1))
def covers(method, num_draws, key, rows, options):
    posterior, truth = method(key, rows, num_draws=num_draws, **options)
    table, region = jaxrobust.summary(posterior), jaxrobust.confidence_region(posterior)
    return (table.lower <= truth.ravel()) & (truth.ravel() <= table.upper), region.contains(truth)


def padded(rows, options):
    options = {"weights": np.ones(len(rows)), "where": np.ones(len(rows), bool)} | options
    spare = (0, MAX_ROWS - len(rows))
    return np.pad(rows, (spare, (0, 0))), {name: np.pad(a, spare) for name, a in options.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000, help="data sets of each design")
    parser.add_argument("--draws", type=int, default=400)
    arguments = parser.parse_args()
    keys, stated = jax.random.split(jax.random.key(0), arguments.replicates), []
    print(f"| Design | {' | '.join(method.__name__.title() for method in METHODS)} |")
    for name, simulate in DESIGNS.items():
        rng = np.random.default_rng(list(name.encode()))
        sets, cells = [padded(*simulate(rng)) for _ in keys], []
        for method in METHODS:
            found = [
                covers(method, arguments.draws, key, *a) for key, a in zip(keys, sets, strict=True)
            ]
            entries, region = (np.mean(part, axis=0) for part in zip(*found, strict=True))
            cells.append(
                f"{100 * entries.min():.1f} to {100 * entries.max():.1f}; {100 * region:.1f}"
            )
            stated += list(entries)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    missed = sum(not LEAST <= share <= MOST for share in stated)
    return f"{missed} of {len(stated)} intervals missed {LEAST} to {MOST}." if missed else 0


if __name__ == "__main__":
    sys.exit(main())
