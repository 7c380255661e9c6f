"""Hold the accelerator's programs to their budgets, without a card: python bench/budgets.py

All figures are counts, not times. It needs Python 3.12 and pip install ".[cuda]".
"""

import argparse
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp

import h100
import programs
import work
from jaxrobust_kernels.plan import MAX_BYTES, VARIABLE
from measure import data

# JAX takes three quarters of a card, of which a plan counts on half.
MAX_TEMPORARY_GB = 1.5 * MAX_BYTES / 1e9

# Kernels, waits and GB of traffic, if each loop whose end depends on the data turns once.
BUDGETS = {
    "median": (760, 24, 0.89),
    "median, a million rows": (3600, 99, 160),
    "median, 1000 columns": (950, 29, 14),
    "median, one column": (1300, 0, 73),
    "median, p = inf": (1600, 18, 94),
    "median, affine": (1900, 27, 0.95),
    "median, prior": (1200, 39, 36),
    "one direction": (700, 24, 0.69),
    "eight directions": (800, 24, 4.9),
    "contours": (4400, 44, 110),
    "groups": (2600, 94, 3.9),
    "HR median": (580, 10, 8.3),
    "ranks": (190, 2, 4.3),
    "depths": (320, 0, 27),
    "statistic": (1100, 0, 81),
    "minimizer": (600, 10, 0.74),
    "quantile regression": (9400, 190, 220),
    "quantile formula": (870, 20, 3.1),
    "MM regression": (950, 15, 5.4),
    "t regression": (1150, 18, 0.097),
    "t regression, censored": (1950, 20, 1.2),
    "t regression, priors": (1700, 17, 0.11),
    "t regression, NUTS": (170000, 7300, 0.51),
    "t regression, mixture": (170000, 4900, 0.48),
    "EP regression": (340000, 4900, 0.6),
    "formula": (390, 8, 0.0068),
    "summary of draws": (12, 0, 0.00083),
    "summary of chains": (77, 0, 0.0098),
    "regions": (1800, 0, 0.0034),
    "study": (2400, 80, 42),
    "study, prior": (68000, 2600, 2800),
}

# (n, k, p): bytes for each weight.
WEIGHT_BUDGETS = {
    (100, 2, 2): 26,
    (100, 4, 2): 26,
    (1000, 3, 2): 26,
    (10000, 4, 2): 26,
    (1000, 10, 2): 46,
    (1000, 3, 1.5): 35,
    (1000, 3, 3): 35,
}
NUM_DRAWS, LATER_PASSES = 2**15, 2.8

# Programs that are run, on data of a shape, and their waits.
RUNS = {
    "median": (programs.median, 100, 2, 100),
    "eight directions": (programs.PROGRAMS["eight directions"][0], 100, 2, 100),
    "quantile regression": (programs.PROGRAMS["quantile regression"][0], 100, 3, 100),
    "study": (programs.study(programs.short_median, 64), 100, 2, 130),
    "t regression": (programs.regression, 2000, 10, 330),
}
MAX_WORK_RATIO = 2
SAME_WORK = {"t regression"}  # The plans only tile these differently.


def abstract(n, k):
    return jax.random.key(0), jax.ShapeDtypeStruct((n, k), jnp.float32)


def whole_program(name):
    function, n, k = programs.PROGRAMS[name]
    program = h100.compiled(function, *abstract(n, k))
    blocks, (kernels, waits, traffic) = list(h100.structure(program).blocks()), BUDGETS[name]
    for_tpu = jax.export.export(jax.jit(function), platforms=["tpu"])(*abstract(n, k))
    return {
        "kernels": (sum(len(block.kernels) * runs for block, runs in blocks), kernels),
        "waits": (sum(runs for block, runs in blocks if block.turns is None), waits),
        "GB moved": (sum(block.traffic() * runs for block, runs in blocks) / 1e9, traffic),
        "GB held": (program.memory_analysis().temp_size_in_bytes / 1e9, MAX_TEMPORARY_GB),
        "TPU float64": (len(re.findall(r"[<x]f64>", for_tpu.mlir_module())), 0),
    }


def bytes_for_a_weight(case):
    """Of the arrays that hold at least a bit for each weight."""
    n, k, p = case
    function = programs.call("sample_median", p=p, num_draws=NUM_DRAWS, batch_size=NUM_DRAWS)
    ((batch, later),) = (
        (block, inner)
        for block, _ in h100.structure(h100.compiled(function, *abstract(n, k))).blocks()
        for inner in block.inner
        if inner.name.endswith("secant_passes/while")
    )
    first, each = (block.traffic(NUM_DRAWS * n // 8) / (NUM_DRAWS * n) for block in (batch, later))
    return {
        "at first": (first, None),
        "a later pass": (each, None),
        "in all": (first + LATER_PASSES * each, WEIGHT_BUDGETS[case]),
    }


def executed(name):
    function, n, k, waits = RUNS[name]
    counts = {}
    for plan in ("gpu",) if name in SAME_WORK else ("cpu", "gpu"):
        os.environ[VARIABLE] = plan
        arguments = jax.random.key(0), jnp.asarray(data(n, k))
        # A new function, since JAX would reuse the other plan's trace.
        counts[plan] = work.operations_and_waits(lambda *a: function(*a), *arguments)
    figures = {"waits": (counts["gpu"][1], waits)}
    if "cpu" in counts:
        ratio = counts["gpu"][0] / counts["cpu"][0]
        figures["operations over the CPU plan's"] = ratio, MAX_WORK_RATIO
    return figures


PARTS = {
    "weights": (
        "Bytes for each weight on an H100, by (n, k, p)",
        bytes_for_a_weight,
        WEIGHT_BUDGETS,
    ),
    "programs": ("Compiled for an H100, and lowered for a TPU", whole_program, programs.PROGRAMS),
    "runs": ("Executed on the CPU", executed, RUNS),
}


def show(case, figures):
    """Print figures with their budgets in brackets, and return whether all are met."""
    met, cells = True, []
    for name, (value, budget) in figures.items():
        over = budget is not None and value > budget
        beside = "" if budget is None else f" ({'OVER ' * over}{budget:g})"
        cells.append(f"{name} {value if isinstance(value, int) else f'{value:.3g}'}{beside}")
        met &= not over
    print(f"  {case!s:24}{', '.join(cells)}", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="run only this part")
    parser.add_argument("--only", default="", help="run only the cases whose names hold this")
    options, met = parser.parse_args(), []
    os.environ.update({"JAX_PLATFORMS": "cpu", VARIABLE: "gpu", "TF_CPP_MIN_LOG_LEVEL": "3"})
    print(f"JAX {jax.__version__}. Budgets are in brackets.")
    workers = min(os.cpu_count(), 4)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        parts = []
        for title, measure, cases in [PARTS[options.part]] if options.part else PARTS.values():
            cases = [case for case in cases if options.only in str(case)]
            parts.append((title, cases, pool.map(measure, cases)))
        for title, cases, figures in parts:
            print(f"\n{title}")
            met += map(show, cases, figures)
    return 0 if met and all(met) else "\nSome budgets were passed." if met else "No case was run."


if __name__ == "__main__":
    sys.exit(main())
