"""MM regression and the warning of bad leverage: python bench/leverage.py [PART ...]

"speed" sets the draws beside refits by R's robustbase, if Rscript is found, and times the search
for bad leverage. "coverage" is that of 95% intervals, "clusters" the same where the MM estimate
follows bad rows, and "spreads" where some rows are far noisier than the rest. "alarms" counts the
warnings.
"""

import argparse
import functools
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxrobust
from jaxrobust.regression import posterior as likelihood
from jaxrobust_kernels.mm import bisquare
from measure import announce, verdict

KEY = jax.random.key(0)
OVER_LMROB, MAX_SEARCH_SHARE, COVERAGE, MAX_ALARMS, MIN_FOUND = 20, 0.05, (0.92, 0.98), 0.01, 0.9
FAMILIES = {
    "t": jaxrobust.StudentT(),
    "EP": jaxrobust.ExponentialPower(),
    "normal": jaxrobust.Normal(),
}
LMROB = """
suppressMessages(library(robustbase))
d <- read.csv(commandArgs(TRUE)[1]); x <- cbind(1, as.matrix(d[-1])); count <- 0
control <- lmrob.control(cov = "none", compute.outlier.stats = NULL)
start <- proc.time()[[1]]
while (proc.time()[[1]] - start < 3) {
  i <- sample(nrow(x), replace = TRUE); count <- count + 1
  suppressWarnings(lmrob.fit(x[i, ], d[i, 1], control, bare.only = TRUE))
}
cat(count / (proc.time()[[1]] - start))
"""
ERRORS = {
    "normal": lambda rng, x: rng.normal(size=len(x)),
    "t3": lambda rng, x: rng.standard_t(3, len(x)),
    "Cauchy": lambda rng, x: rng.standard_cauchy(len(x)),
    "unequal": lambda rng, x: rng.normal(size=len(x)) * (0.5 + abs(x[:, 0])),
    "skewed": lambda rng, x: rng.exponential(size=len(x)),
    "growing": lambda rng, x: rng.normal(size=len(x)) * np.exp(x[:, 0]),
    "proportional": lambda rng, x: rng.normal(size=len(x)) * x[:, 0],
}


def simulate(rng, n=100, p=2, shares=(1,), errors="normal", skewed=False, bad=0.0, noise=1):
    """``p`` numbers and a category with these ``shares``. Every coefficient is one.

    The ``bad`` rows lie 8 out in the first predictor, and their responses have not followed.
    The errors of the last category are ``noise`` times the others.
    """
    x = rng.lognormal(size=(n, p)) if skewed else rng.normal(size=(n, p))
    groups = rng.permutation(np.searchsorted(np.cumsum(shares), (np.arange(n) + 0.5) / n))
    x = np.column_stack([x, groups[:, None] == np.arange(1, len(shares))])
    y = 1 + x.sum(axis=1) + ERRORS[errors](rng, x) * np.where(groups == groups.max(), noise, 1)
    x[: round(bad * n), 0] += 8
    y[: round(bad * n)] -= 8
    return x, y


def cpu_seconds(call, repeats):
    """The least, after a call that compiles."""
    taken = []
    for _ in range(repeats + 1):
        start = time.process_time()
        call()
        taken.append(time.process_time() - start)
    return min(taken[1:])


def lmrob_rate(x, y):
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(
            file := Path(folder, "rows.csv"),
            np.c_[y, x],
            delimiter=",",
            header=",".join("y" * (x.shape[1] + 1)),
            comments="",
        )
        done = subprocess.run(["Rscript", "-e", LMROB, file], capture_output=True, check=True)
    return float(done.stdout)


def search_share(x, y, family):
    """The search's CPU time, over that of the rest of a default fit."""
    searches, real = [], likelihood.resistant_fit

    def timed(*arguments):
        start = time.process_time()
        found = real(*arguments)
        searches.append(time.process_time() - start)
        return found

    with mock.patch.object(likelihood, "resistant_fit", timed):
        whole = cpu_seconds(lambda: jaxrobust.sample_regression(KEY, x, y, family=family), 15)
    return min(searches) / (whole - min(searches))


def speed(_):
    met = []
    for n, p in (100, 3), (2000, 9), (20000, 4):
        x, y = simulate(np.random.default_rng(0), n, p, bad=0.1)
        rate = 4000 / cpu_seconds(functools.partial(jaxrobust.sample_mm_regression, KEY, x, y), 2)
        print(f"n = {n}, {p + 1} coefficients: {rate:,.0f} draws a CPU second")
        if shutil.which("Rscript"):
            met.append(verdict("over lmrob", rate / lmrob_rate(x, y), OVER_LMROB, at_least=True))
    print("The search for bad leverage, over the rest of a default fit")
    for n, p in (50, 2), (2000, 9):
        x, y = simulate(np.random.default_rng(0), n, p, errors="t3")
        for name in "t", "EP":
            share = search_share(x, y, FAMILIES[name])
            met.append(verdict(f"{name}, n = {n}", share, MAX_SEARCH_SHARE))
    return all(met)


def linear_draws(rng, x, y, model):
    """The other form of a draw: one step, with Salibian-Barrera and Zamar's linear correction."""
    x = np.c_[np.ones(len(x)), x]
    u = (y - x @ model.estimate) / model.scale
    influence = np.linalg.solve(x.T * bisquare.curvature(u) @ x, x.T * u * bisquare.weight(u))
    return model.estimate + model.scale * rng.exponential(size=(1000, len(x))) @ influence.T


def covers(count, name, **design):
    """Print the least and greatest coverage among the coefficients; then for linear draws."""
    rng, covered, ok = np.random.default_rng(1), [], True
    for seed in range(count):
        x, y = simulate(rng, **design)
        fit = jaxrobust.sample_mm_regression(jax.random.key(seed), x, y, num_draws=1000)
        tables = fit, replace(fit, draws={"coef": linear_draws(rng, x, y, fit.model)})
        covered.append([(a.lower < 1) & (a.upper > 1) for a in map(jaxrobust.summary, tables)])
        ok &= fit.ok.all()
    (ours, linear), margin = np.mean(covered, axis=0), 2 * (0.95 * 0.05 / count) ** 0.5
    cells = (f"{a.min():.3f} to {a.max():.3f}" for a in (ours, linear))
    print(f"  {name:30}{design.get('bad', 0):4.0%} bad ", *cells, sep="   ", flush=True)
    return ok and COVERAGE[0] - margin <= ours.min() <= ours.max() <= COVERAGE[1] + margin


def coverage(count):
    designs = {
        "one predictor": {"p": 1},
        "three, t3 errors": {"p": 3, "errors": "t3"},
        "two, and three categories": {"shares": (0.4, 0.3, 0.3)},
        "one, and a category of 15": {"p": 1, "shares": (0.85, 0.15)},
        "one, and a category of 5": {"p": 1, "shares": (0.6, 0.25, 0.1, 0.05)},
        "two, unequal scales": {"errors": "unequal"},
        "nine predictors": {"p": 9},
    }
    print("Least and greatest coverage among the coefficients at n = 100; then for linear draws")
    met = [covers(count, name, bad=bad, **designs[name]) for name in designs for bad in (0, 0.2)]
    return all(met)


def clusters(count):
    """Bad rows in a tight cluster, which the MM estimate mostly follows."""
    print("Coverage of the slope; the shares of fits that follow the cluster, and warn if so")
    met = []
    designs = (60, 15, -8, 0.1), (60, 20, -8, 1), (200, 30, -3, 0.1), (30, 6, 1, 0.3)
    for n, bad, height, spread in designs:
        rng, found = np.random.default_rng(3), []
        for seed in range(count):
            x, y = simulate(rng, n, p=1)
            x[:bad], y[:bad] = rng.normal(10, spread, (bad, 1)), rng.normal(height, spread, bad)
            key, few = jax.random.key(seed), {"num_warmup": 100, "num_draws": 100}
            fit = jaxrobust.sample_mm_regression(key, x, y, num_draws=1000)
            table, t = jaxrobust.summary(fit), jaxrobust.sample_regression(key, x, y, **few)
            warned = fit.model.resistant.carried, t.model.resistant.carried
            found.append(
                [table.lower[1] < 1 < table.upper[1], fit.model.estimate[1] < 0.4, *warned]
            )
        covered, follows, *warned = np.array(found).T
        shares = covered.mean(), follows.mean(), *(a[follows].mean() for a in warned)
        print(f"  {bad} of {n} rows: " + "{:.1%}; {:.1%}; MM {:.1%}, t {:.1%}".format(*shares))
        met.append(shares[0] >= COVERAGE[0] - 2 * (0.95 * 0.05 / count) ** 0.5)
    return all(met)


def spreads(count):
    def category(n, m, noise, bad=0):
        design = {"n": n, "p": 1, "shares": (1 - m / n, m / n), "noise": noise, "bad": bad}
        return covers(count, f"{m} of {n} rows, {noise} times", **design)

    print("Coverage with one predictor, and errors that are wider in a category or grow along it")
    others = (100, 8, 5), (100, 50, 8), (40, 8, 3), (40, 8, 8), (300, 30, 5), (1000, 200, 8)
    met = [category(100, 20, noise) for noise in (3, 5, 8, 30)] + [category(*a) for a in others]
    met += [covers(count, f"exp(x), n = {n}", n=n, p=1, errors="growing") for n in (40, 100)]
    met += [covers(count, "lognormal x", p=1, skewed=True, errors="proportional")]
    met += [category(100, 20, 5, bad=0.2)]
    return all(met)


def alarms(count):
    clean = {
        "n = 12": {"n": 12},
        "n = 20, t3": {"n": 20, "errors": "t3"},
        "n = 30, skewed x": {"n": 30, "skewed": True},
        "n = 30, skewed x, t3": {"n": 30, "skewed": True, "errors": "t3"},
        "n = 30, categories, t3": {"n": 30, "p": 1, "shares": (0.85, 0.15), "errors": "t3"},
        "n = 20, five predictors": {"n": 20, "p": 5},
        "n = 30, five skewed, t3": {"n": 30, "p": 5, "skewed": True, "errors": "t3"},
        "normal": {},
        "t3": {"errors": "t3"},
        "Cauchy": {"errors": "Cauchy"},
        "skewed x, t3": {"skewed": True, "errors": "t3"},
        "skewed x, Cauchy": {"skewed": True, "errors": "Cauchy"},
        "skewed x, unequal scales": {"skewed": True, "errors": "unequal"},
        "skewed x and errors": {"skewed": True, "errors": "skewed"},
    }
    spoilt = {"20% bad": {"bad": 0.2}, "n = 30, 20% bad": {"n": 30, "bad": 0.2}}
    print(f"{'Share of fits that warn':28}", *(f"{name:>8}" for name in (*FAMILIES, "MM")))
    met = []
    for name, design in (clean | spoilt).items():
        rng, found = np.random.default_rng(2), []
        for _ in range(count):
            data, few = simulate(rng, **design), {"num_warmup": 100, "num_draws": 100}
            fits = (
                jaxrobust.sample_regression(KEY, *data, family=a, **few) for a in FAMILIES.values()
            )
            mm = jaxrobust.sample_mm_regression(KEY, *data, num_draws=100)
            found.append([fit.model.resistant.carried for fit in (*fits, mm)])
        *shares, of_mm = np.mean(found, axis=0)
        # Such errors do carry least squares.
        judged = shares[:-1] if design.get("errors") in ("Cauchy", "unequal") else shares
        met.append(max(*judged, of_mm) < MAX_ALARMS if name in clean else min(judged) >= MIN_FOUND)
        print(f"  {name:26}", *(f"{a:8.1%}" for a in (*shares, of_mm)), flush=True)
    return all(met)


def main():
    parts = {part.__name__: part for part in (speed, coverage, clusters, spreads, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is all")
    parser.add_argument("--replicates", type=int, default=1000)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    announce()
    warnings.simplefilter("ignore", jaxrobust.ReliabilityWarning)
    met = [parts[name](options.replicates) for name in options.parts or parts]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
