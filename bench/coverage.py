"""Measure the coverage of regions and the size of tests: python bench/coverage.py TABLE"""

import argparse
import sys
import warnings

import jax
import numpy as np

import jaxrobust

BLOCK = 100
BANDS = {"normal": (0.935, 0.97), "t3": (0.935, 0.97), "elongated": (0.925, 1)}
GRID = [(m * k, k) for m in (5, 10, 50) for k in (2, 5, 10, 20)]


def student(rng, n, k, df):
    return rng.normal(size=(n, k)) / np.sqrt(rng.chisquare(df, (n, 1)) / df)


def long_axes(rng, n, k, count, ratio):
    return rng.normal(size=(n, k)) * np.where(np.arange(k) < count, 1, ratio)


FAMILIES = {
    "normal": lambda rng, n, k: rng.normal(size=(n, k)),
    "t3": lambda rng, n, k: student(rng, n, k, 3),
    "elongated": lambda rng, n, k: long_axes(rng, n, k, 1, 0.1),
    "two factors": lambda rng, n, k: long_axes(rng, n, k, 2, 0.03),
    "Cauchy": lambda rng, n, k: student(rng, n, k, 1),
    "exponential": lambda rng, n, k: rng.exponential(size=(n, k)),
    "five-point": lambda rng, n, k: rng.choice(5, (n, k), p=[0.1, 0.35, 0.25, 0.2, 0.1]) * 1.0,
}
QUARTILES = [[-0.5, 0], [0, 0], [0.5, 0]]
# family, n, k, directions, options
OTHERS = [
    ("normal", 20, 1, None, {}),
    ("Cauchy", 30, 3, None, {}),
    ("exponential", 30, 3, None, {}),
    ("five-point", 30, 3, None, {}),
    ("exponential", 50, 10, None, {}),
    ("two factors", 50, 10, None, {}),
    ("normal", 30, 3, None, {"p": 1.5}),
    ("normal", 30, 3, None, {"p": 4}),
    ("t3", 50, 2, [0.8, 0], {}),
    ("t3", 50, 2, QUARTILES, {}),
]
# family, k, the groups' sizes, their scales
DESIGNS = [
    ("normal", 2, (10, 10), (1, 1)),
    ("normal", 2, (15, 60), (3, 1)),
    ("t3", 2, (15, 60), (1, 3)),
    ("t3", 2, (20, 30, 40, 50, 60), (1, 2, 1, 2, 1)),
    ("normal", 10, (40, 60), (2, 1)),
    ("normal", 10, (30, 50, 60), (3, 1, 1)),
    ("elongated", 10, (40, 50, 60), (1, 1, 1)),
]


def shares(sample, judge, replicates, seed):
    """The mean of ``judge`` over the posteriors of ``sample(key, rng)``, a block at a time."""
    rng = np.random.default_rng(list(repr(seed).encode()))
    verdicts = []
    for _ in range(-(-replicates // BLOCK)):
        block = [sample(jax.random.key(rng.integers(2**31)), rng) for _ in range(BLOCK)]
        verdicts.append(judge(jax.tree.map(lambda *a: np.stack(a), *block)))
    return np.concatenate(verdicts, axis=1).mean(axis=1)


def coverage(family, n, k, u, options, arguments):
    """Of the credible ellipsoid, the confidence box, and confidence ellipsoids at three levels."""
    make = FAMILIES[family]
    truth, u = np.zeros(k), np.zeros(k) if u is None else u
    if family in ("exponential", "five-point") or np.any(u):
        truth = jaxrobust.quantile(make(np.random.default_rng(0), 10**6, k), u, **options).value

    def sample(key, rng):
        x, options_ = make(rng, n, k), {"num_draws": arguments.draws, **options}
        if np.any(u):
            return jaxrobust.sample_quantile(key, x, u, **options_)
        return jaxrobust.sample_median(key, x, **options_)

    def judge(posteriors):
        regions = [
            jaxrobust.credible_region(posteriors),
            jaxrobust.confidence_region(posteriors, kind="box"),
            *(jaxrobust.confidence_region(posteriors, level=a) for a in (0.8, 0.95, 0.99)),
        ]
        return [region.contains(truth) for region in regions]

    return shares(sample, judge, arguments.replicates, (family, n, k))


def size(family, k, sizes, scales, arguments):
    """How often a test at 1%, 5% and 20% rejects that the groups share a median."""
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def sample(key, rng):
        x = FAMILIES[family](rng, len(groups), k) * np.array(scales)[groups, None]
        return jaxrobust.sample_group_medians(key, x, groups, num_draws=arguments.draws)

    def judge(posteriors):
        return jaxrobust.location_test(posteriors).p_value < np.array([[0.01], [0.05], [0.2]])

    return shares(sample, judge, arguments.replicates, (family, k, sizes))


def report(label, values):
    print(f"{label:56}", *(f"{100 * value:6.1f}" for value in values), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["grid", "others", "size"])
    parser.add_argument("--replicates", type=int, default=1000, help="data sets in each row")
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--columns", type=int, nargs="+", help="only the rows with these k")
    arguments = parser.parse_args()
    warnings.simplefilter("error", jaxrobust.ReliabilityWarning)

    def wanted(k):
        return arguments.columns is None or k in arguments.columns

    if arguments.table == "size":
        print(f"{'':56}     1%     5%    20%")
        for family, k, sizes, scales in DESIGNS:
            if wanted(k):
                report(f"{family} {k=} {sizes} {scales}", size(family, k, sizes, scales, arguments))
        return
    print(f"{'':54} credible    box    80%    95%    99%")
    grid = [(family, n, k, None, {}) for n, k in GRID for family in BANDS]
    missed = 0
    for family, n, k, u, options in grid if arguments.table == "grid" else OTHERS:
        if wanted(k):
            values = coverage(family, n, k, u, options, arguments)
            report(f"{family} {n=} {k=} {u or ''} {options or ''}", values)
            if arguments.table == "grid":
                missed += not BANDS[family][0] <= values[3] <= BANDS[family][1]
    if missed:
        sys.exit(f"{missed} rows MISSED their band at 95%.")


if __name__ == "__main__":
    main()
