"""Speed and coverage of sample_quantile_regression: python bench/quantile_regression.py"""

import argparse
import functools
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from scipy import stats
from scipy.optimize import linprog

import jaxrobust
from measure import announce, seconds, verdict

N, K, LEVEL, NUM_DRAWS, NUM_CHECKED = 1000, 5, 0.5, 4000, 50
MIN_SPEEDUP, MAX_ERROR, MIN_COVERAGE = 10, 1e-4, 0.92
KEY = jax.random.key(0)

# Reads the design, the response and rows of weights. Prints its seconds, and then its fits.
R_PROGRAM = """
suppressMessages(library(quantreg))
given <- commandArgs(TRUE)
table <- as.matrix(read.table(given[1]))
k <- as.integer(given[2]); x <- table[, 1:k]; y <- table[, k + 1]; weights <- table[, -(1:(k + 1))]
level <- as.numeric(given[3])
fit <- function() {
    if (given[4] == "wxy") return(t(boot.rq.wxy(x, y, weights, level)))
    apply(weights, 2, function(w) rq.fit(x * w, y * w, level, method = given[4])$coefficients)
}
fits <- fit()
cat(system.time(for (i in 1:10) fit())[["elapsed"]] / 10, sprintf("%.17g", fits))
"""


def exact(columns, y, w):
    bounds = np.c_[(LEVEL - 1) * w, LEVEL * w]
    return -linprog(-y, A_eq=columns.T, b_eq=np.zeros(K), bounds=bounds).eqlin.marginals


def timed(call):
    fits = []
    return seconds(lambda: fits.append(call())), fits[0]


def with_statsmodels(columns, y, weights):
    from statsmodels.api import QuantReg

    with warnings.catch_warnings(action="ignore"):  # Some fits reach its limit of iterations.
        return [QuantReg(y * w, columns * w[:, None]).fit(LEVEL).params for w in weights]


def has_quantreg():
    command = ["Rscript", "-e", "library(quantreg)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def with_quantreg(columns, y, weights, method):
    with tempfile.TemporaryDirectory() as folder:
        program, table = Path(folder, "fit.R"), Path(folder, "table.txt")
        program.write_text(R_PROGRAM)
        np.savetxt(table, np.c_[columns, y, weights.T])
        command = ["Rscript", program, table, str(K), str(LEVEL), method]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    taken, *fits = map(float, output.split())
    return taken, np.reshape(fits, (-1, K))


def speed(repeats):
    rng = np.random.default_rng(0)
    columns = np.c_[np.ones(N), rng.normal(size=(N, K - 1))]
    y = columns.sum(axis=1) + rng.standard_t(3, N)
    weights = N * np.asarray(jaxrobust.draw_weights(KEY, N, range(NUM_CHECKED)), np.float64)

    def ours():
        posterior = jaxrobust.sample_quantile_regression(
            KEY, columns[:, 1:], y, LEVEL, num_draws=NUM_DRAWS
        )
        return posterior.draws["coef"][:, 0]

    # The peers are handed their weights, while ours are made in the timed call.
    methods = {"jaxrobust": lambda: timed(ours)}
    if importlib.util.find_spec("statsmodels"):
        methods["statsmodels"] = lambda: timed(lambda: with_statsmodels(columns, y, weights))
    else:
        print('statsmodels is not installed; it comes with pip install ".[bench]"')
    if has_quantreg():
        for method in ("br", "fn", "wxy"):
            peer = functools.partial(with_quantreg, columns, y, weights, method)
            methods[f"quantreg, {method}"] = peer
    else:
        print("R with quantreg is not installed")
    first, draws = timed(ours)
    # The methods take turns, so that a busy spell of the machine falls on all of them.
    turns = [[call() for call in methods.values()] for _ in range(repeats)]

    truth = np.array([exact(columns, y, w) for w in weights])
    print(f"\nn = {N}, {K} coefficients, level {LEVEL}; the first call took {first:.1f} s")
    print(f"  {'':16}{'fits/s':>10}{'worst error, in posterior sd':>31}")
    rates, errors = {}, {}
    for name, runs in zip(methods, zip(*turns, strict=True), strict=True):
        fits = np.asarray(runs[0][1])
        rates[name] = len(fits) / np.median([taken for taken, _ in runs])
        errors[name] = np.max(np.abs(fits[:NUM_CHECKED] - truth) / draws.std(axis=0))
        print(f"  {name:16}{rates[name]:10,.0f}{errors[name]:31.1e}")
    met = verdict("worst error", errors["jaxrobust"], MAX_ERROR)
    if "statsmodels" in rates:
        speedup = rates["jaxrobust"] / rates["statsmodels"]
        met &= verdict("speed over statsmodels", speedup, MIN_SPEEDUP, at_least=True)
    return met


def coverage(num_sets):
    """y = 1 + 2x + (0.5 + x) e, with x uniform on (0, 2) and e standard normal."""
    rng, levels = np.random.default_rng(0), np.array([0.5, 0.9])
    truth, covered = 2 + stats.norm.ppf(levels), []
    for key in jax.random.split(KEY, num_sets):
        x = rng.uniform(0, 2, 200)
        y = 1 + 2 * x + (0.5 + x) * rng.normal(size=200)
        posterior = jaxrobust.sample_quantile_regression(key, x, y, levels, num_draws=1000)
        assert posterior.ok.all()
        lower, upper = np.quantile(posterior.draws["coef"][..., 1], [0.025, 0.975], axis=0)
        covered.append((lower <= truth) & (truth <= upper))
    error = (0.95 * 0.05 / num_sets) ** 0.5
    print(f"\n95% slope intervals, n = 200, {num_sets} data sets (standard error {error:.3f})")
    met = [
        verdict(f"coverage at level {level}", share, MIN_COVERAGE, at_least=True)
        for level, share in zip(levels, np.mean(covered, axis=0), strict=True)
    ]
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="timed calls; the median counts")
    parser.add_argument("--data-sets", type=int, default=1000, help="for the coverage")
    arguments = parser.parse_args()
    announce()
    met = [speed(arguments.repeats), coverage(arguments.data_sets)]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
