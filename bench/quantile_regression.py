"""Speed and coverage of sample_quantile_regression: python bench/quantile_regression.py

The comparisons with R need Rscript on the path, with the package quantreg.
"""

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
# Rows and coefficients: our draws, R's, and the least speed over boot.rq.pwxy.
MANY_ROWS = {(50_000, 10): (4000, 200, 6), (100_000, 50): (500, 6, 4)}
FEWER_ROWS = {(1000, 5): (4000, 4000, 2), (5000, 10): (4000, 1000, 3), (20_000, 10): (4000, 400, 4)}
MANY_LEVELS, MAX_COST_OF_LEVELS = np.arange(1, 20) / 20, 10
MAX_VIOLATION = 1e-2  # Of the optimality condition, in mean weights.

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

# Reads the design and the response. Prints the seconds of the bootstrap, without the sample's fit.
R_PREPROCESSING = """
suppressMessages(library(quantreg))
given <- commandArgs(TRUE)
k <- as.integer(given[2]); level <- as.numeric(given[3]); draws <- as.integer(given[4])
table <- matrix(readBin(given[1], "double", file.size(given[1]) / 8), ncol = k + 1, byrow = TRUE)
x <- table[, 1:k]; y <- table[, k + 1]
coef <- suppressWarnings(rq.fit(x, y, level, method = "pfn"))$coefficients
cat(system.time(boot.rq.pwxy(x, y, level, coef, R = draws))[["elapsed"]])
"""


def regression(n, k):
    rng = np.random.default_rng(0)
    columns = np.c_[np.ones(n), rng.normal(size=(n, k - 1))]
    return columns, columns.sum(axis=1) + rng.standard_t(3, n)


def sample(columns, y, levels, num_draws):
    x = columns[:, 1:]
    posterior = jaxrobust.sample_quantile_regression(KEY, x, y, levels, num_draws=num_draws)
    assert posterior.ok.all()
    return posterior.draws["coef"]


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


def run_r(source, write, *arguments):
    """The numbers that a program prints, given a file of data and ``arguments``."""
    with tempfile.TemporaryDirectory() as folder:
        program, table = Path(folder, "fit.R"), Path(folder, "table")
        program.write_text(source)
        write(table)
        command = ["Rscript", program, table, *map(str, arguments)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [float(word) for word in output.split()]


def with_quantreg(columns, y, weights, method):
    write = functools.partial(np.savetxt, X=np.c_[columns, y, weights.T])
    taken, *fits = run_r(R_PROGRAM, write, K, LEVEL, method)
    return taken, np.reshape(fits, (-1, K))


def speed(repeats):
    columns, y = regression(N, K)
    weights = N * np.asarray(jaxrobust.draw_weights(KEY, N, range(NUM_CHECKED)), np.float64)

    def ours():
        return sample(columns, y, LEVEL, NUM_DRAWS)[:, 0]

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


def violation(columns, y, w, level, coef):
    """How far the multipliers of the rows on a fit lie outside their bounds."""
    residuals = y - columns @ coef
    basis = np.argsort(np.abs(residuals))[: len(coef)]
    scores = w * (level - (residuals < 0))
    scores[basis] = 0
    duals = np.linalg.solve(columns[basis].T, -scores @ columns)
    return max(0, *(duals - level * w[basis]), *((level - 1) * w[basis] - duals)) / w.mean()


def checked_seconds(columns, y, levels, num_draws):
    """Those of a second call, and whether its first draws are optimal."""
    call = functools.partial(sample, columns, y, levels, num_draws)
    first, (taken, draws) = seconds(call), timed(call)
    weights = np.asarray(jaxrobust.draw_weights(KEY, len(y), range(NUM_CHECKED)), np.float64)
    worst = max(
        violation(columns, y, w, level, coef)
        for w, fits in zip(weights, draws, strict=False)
        for level, coef in zip(levels, fits, strict=True)
    )
    print(f"\nn = {len(y):,}, {columns.shape[1]} coefficients, {len(levels)} level(s)")
    print(f"  {num_draws} draws take {taken:.2f} s; the first call took {first:.1f} s")
    return taken, verdict("worst violation of optimality", worst, MAX_VIOLATION)


def against_preprocessing(cases, with_levels):
    """By the clock. Our time includes the sample's fit and the conditioning; R's does not."""
    met = []
    for number, ((n, k), (num_draws, peer_draws, target)) in enumerate(cases.items()):
        columns, y = regression(n, k)
        taken, optimal = checked_seconds(columns, y, [LEVEL], num_draws)
        met.append(optimal)
        if has_quantreg():
            (theirs,) = run_r(R_PREPROCESSING, np.c_[columns, y].tofile, k, LEVEL, peer_draws)
            rate, peer_rate = num_draws / taken, peer_draws / theirs
            print(f"  fits a second: {rate:,.0f}, and {peer_rate:,.1f} for boot.rq.pwxy")
            met.append(verdict("speed over boot.rq.pwxy", rate / peer_rate, target, at_least=True))
        else:
            print("  R with quantreg is not installed")
        if with_levels and number == 0:
            together, optimal = checked_seconds(columns, y, MANY_LEVELS, num_draws)
            met += optimal, verdict("time over one level's", together / taken, MAX_COST_OF_LEVELS)
    return all(met)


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
    parts = {
        "many-rows": lambda: against_preprocessing(MANY_ROWS, with_levels=True),
        "fewer-rows": lambda: against_preprocessing(FEWER_ROWS, with_levels=False),
        "other-peers": lambda: speed(arguments.repeats),
        "coverage": lambda: coverage(arguments.data_sets),
    }
    parser.add_argument("--part", choices=[*parts, "all"], default="many-rows")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls, beside other peers")
    parser.add_argument("--data-sets", type=int, default=1000, help="for the coverage")
    arguments = parser.parse_args()
    announce()
    met = [run() for name, run in parts.items() if arguments.part in (name, "all")]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
