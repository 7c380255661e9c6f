"""Time every public function and command: python bench/everything.py [--only NAME ...]

Each runs at a small size, a usual one and ten times that, on shapes that nothing was tuned to.
A cell gives the seconds of the first call, which compiles, and of a repeat. An entry is flagged
if it grows faster than its job, if a repeat compiles, or if one kind of input is far slower.
"""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxrobust as jr
from growth import Timer, report
from jaxrobust.cli import app
from measure import announce, data, verdict

KEY = jax.random.key(0)
NUM_DRAWS = 777
ROWS, DRAWS, ENTRIES = ("rows", 37, 1237), ("draws", 201, 4001), ("entries", 3, 53)
MANY_ROWS = "rows", 37, 12_347
MAX_PREDICT_MEMORY = 2
FOLDER = tempfile.TemporaryDirectory()

ARRAYS, TABLES = ("numpy", "jax"), ("numpy", "jax", "frame")


class Entry(NamedTuple):
    """``build(size, put)`` gives the call to time, where ``put`` converts its NumPy inputs.

    The job grows as the size to the ``power``. ``names`` are the exports that the call exercises.
    """

    names: list[str]
    build: Callable
    axis: tuple[str, int, int]
    routes: tuple[str, ...]
    power: float


TIMED: list[Entry] = []


def entry(names, axis, routes=ARRAYS, power=1):
    def register(build):
        TIMED.append(Entry(names.split(), build, axis, routes, power))

    return register


def of(names, inputs, call, axis, routes=ARRAYS, power=1):
    """An entry for ``call(*inputs(size))``."""
    entry(names, axis, routes, power)(lambda n, put: functools.partial(call, *map(put, inputs(n))))


def path(name):
    return Path(FOLDER.name, name)


# Data, and posteriors of any size.


def points(n):
    return (data(n, 3),)


def line(n):
    x = data(n, 4)
    return x[:, 1:], x[:, 1:].sum(axis=1) + x[:, 0]


def table(n):
    frame = pd.DataFrame(np.column_stack(line(n)), columns=[*"abcy"])
    return frame.assign(g=np.array([*"pqrst"])[np.arange(n) % 5])


def resampled(posterior, count):
    """``posterior`` with another number of draws, so that no sampler need compile for it."""
    rng = np.random.default_rng(count)
    index = rng.integers(len(posterior.status), size=count * posterior.num_chains)
    draws = {
        name: a[index] + 0.01 * a.std(axis=0) * rng.normal(size=a[index].shape) * (name != "df")
        for name, a in posterior.draws.items()
    }
    return dataclasses.replace(posterior, draws=draws, status=posterior.status[index])


@functools.cache
def medians(count):
    return (resampled(jr.sample_median(KEY, data(1237, 3), num_draws=NUM_DRAWS), count),)


@functools.cache
def chains(count):
    return (resampled(regression(1237)[0], count // 4),)


@functools.cache
def regression(n):
    return jr.sample_regression(KEY, *line(n)), *line(n)


def weighted_mean(x, weights):
    return weights @ x


@functools.cache
def means(k):
    return (jr.bayesian_bootstrap(KEY, weighted_mean, data(1237, k), num_draws=4001),)


@functools.cache
def grouped(count):
    labels = np.arange(41 * count) % count
    return (jr.sample_group_medians(KEY, data(len(labels), 3), labels, num_draws=NUM_DRAWS),)


def sampler(function, *arguments, **options):
    return lambda *inputs: function(KEY, *inputs, *arguments, num_draws=NUM_DRAWS, **options)


# Locations and the bootstrap.

U = np.array([[0.3, 0.0, -0.2], [0.0, 0.5, 0.1]])
POINTS, GROUPS = data(11, 3), ("groups", 3, 47)

of("median Solution Status", points, jr.median, MANY_ROWS, TABLES)
of("median", lambda k: (data(23, k),), jr.median, ("columns", 7, 523))
of("quantile", points, lambda x: jr.quantile(x, U), MANY_ROWS)
of("hr_median ShapeSolution", points, jr.hr_median, MANY_ROWS)
of("normal_limit NormalLimit", points, jr.normal_limit, MANY_ROWS)
of("spatial_depth", points, jr.spatial_depth, ROWS, power=2)
of("spatial_rank", points, lambda x: jr.spatial_rank(x, POINTS), MANY_ROWS)
of("sample_median ReliabilityWarning", points, sampler(jr.sample_median), ROWS, TABLES)
of("sample_quantile", points, sampler(jr.sample_quantile, U), ROWS)
of("sample_hr_median", points, sampler(jr.sample_hr_median), ROWS)
of("sample_depth", points, sampler(jr.sample_depth, POINTS), ROWS)
of("sample_rank", points, sampler(jr.sample_rank, POINTS), ROWS)
entry("draw_weights", ROWS, ("jax",))(lambda n, _: lambda: jr.draw_weights(KEY, n, range(333)))


def contours(x):
    return jr.sample_contours(KEY, x, directions=7, num_draws=101)


of("sample_contours Contours", lambda n: (data(n, 2),), contours, ROWS, ("numpy",))


@entry("DirichletProcess", ROWS, ("numpy",))
def _(n, put):
    base = jr.distributions.SafeStudentT(4, np.zeros(3)).to_event(1)
    prior, x = jr.DirichletProcess(2.5, base), data(n, 3)
    return lambda: jr.sample_depth(KEY, x, POINTS, prior=prior, num_draws=NUM_DRAWS)


@entry("sample_group_medians", GROUPS, TABLES)
def _(count, put):
    x, labels = put(data(41 * count, 3)), np.arange(41 * count) % count
    return lambda: jr.sample_group_medians(KEY, x, labels, num_draws=NUM_DRAWS)


@entry("sample_group_quantiles", ("rows in each of 3 groups", 37, 1237), ("numpy",))
def _(n, put):
    x, labels = put(data(3 * n, 3)), np.arange(3 * n) % 3
    return lambda: jr.sample_group_quantiles(KEY, x, labels, U, num_draws=NUM_DRAWS)


def pseudo_huber(centre, row):
    return jnp.sqrt(1 + (row - centre) ** 2).sum()


of(
    "bayesian_bootstrap",
    points,
    functools.partial(sampler(jr.bayesian_bootstrap), weighted_mean),
    ROWS,
)
of(
    "sample_minimizer",
    points,
    lambda x: jr.sample_minimizer(KEY, pseudo_huber, np.zeros(3), x, num_draws=NUM_DRAWS),
    ROWS,
    ("numpy",),
)

# Regressions.

FORMULA = "y ~ a + b + c"
EP = jr.ExponentialPower()

of("sample_regression StudentT", line, functools.partial(jr.sample_regression, KEY), ROWS, TABLES)
of(
    "fit_regression RegressionFit ExponentialPower",
    line,
    functools.partial(jr.fit_regression, family=EP),
    ROWS,
)
of("prepare_regression RegressionProblem", line, jr.prepare_regression, ROWS)
of("sample_quantile_regression", line, sampler(jr.sample_quantile_regression, [0.5]), ROWS, TABLES)
of("sample_mm_regression", line, sampler(jr.sample_mm_regression), ROWS, TABLES)


@entry("sample_formula", ROWS, ("frame",))
def _(n, put):
    return functools.partial(jr.sample_formula, KEY, FORMULA, table(n))


@entry("sample_quantile_formula", ROWS, ("frame",))
def _(n, put):
    return functools.partial(sampler(jr.sample_quantile_formula), FORMULA, table(n), [0.5])


@entry("sample_formula Normal", ("levels", 3, 13), ("frame",), power=2)
def _(count, put):
    frame = table(2003).assign(g=[f"g{i % count}" for i in range(2003)])
    return functools.partial(jr.sample_formula, KEY, "y ~ a + g", frame, family=jr.Normal())


def own_loop(module):
    @jax.jit
    def chain(target):
        def advance(state, key):
            return module.step(key, state, target)[0], None

        return jax.lax.scan(advance, module.init(KEY, target, 50), jax.random.split(KEY, 101))[0]

    return chain


for name in jr.samplers.__all__:

    @entry(f"samplers.{name}", ROWS, ("jax",))
    def _(n, put, name=name):
        target = jr.prepare_regression(*line(n), sampler=name).target
        return functools.partial(own_loop(getattr(jr.samplers, name)), target)


def new_rows(n):
    return regression(1237)[0], *line(n)


of("predict", new_rows, lambda posterior, x, _: jr.predict(KEY, posterior, x), ROWS)
of("predictions", new_rows, lambda posterior, x, _: jr.predictions(KEY, posterior, x), ROWS)
of("contrast", new_rows, lambda posterior, x, _: jr.contrast(posterior, x, 0), ROWS)
of(
    "equal_slopes",
    lambda n: [jr.sample_quantile_regression(KEY, *line(211), [0.25, 0.75], num_draws=n)],
    jr.equal_slopes,
    DRAWS,
)
of("log_likelihood", new_rows, jr.log_likelihood, ROWS)
of("outlier_weights", new_rows, jr.outlier_weights, ROWS)
of("leverage", regression, jr.leverage, ROWS)
of("residuals Residuals", regression, jr.residuals, ROWS)
of(
    "predictive_check PredictiveCheck",
    regression,
    functools.partial(jr.predictive_check, KEY),
    ROWS,
)
of("loo Loo", regression, jr.loo, ROWS)
of("compare", lambda n: [jr.loo(*regression(n))], lambda a: jr.compare({"a": a, "b": a}), ROWS)


def shapes(n):
    return (np.linspace(4.5, 30, n),)


VALUES = "values", 37, 100_003
of("influence", shapes, functools.partial(jr.influence, jr.StudentT(df=4)), VALUES)
of("mixture_influence", shapes, lambda z: jr.mixture_influence(z, 0.9, 5), VALUES)
of("convert_scale", shapes, lambda power: jr.convert_scale(1.0, power, "sd"), VALUES)
for name in "kurtosis", "fisher_information":
    mapped = jax.vmap(lambda df, name=name: getattr(jr, name)(jr.StudentT(df=df)))
    of(name, shapes, mapped, VALUES, ("jax",))
for name in jr.distributions.__all__:

    @entry(f"distributions.{name}", VALUES, ("jax",))
    def _(n, put, name=name):
        law = getattr(jr.distributions, name)(*[3.0] * name.startswith("Safe"))
        return functools.partial(jax.jit(lambda key: law.log_prob(law.sample(key, (n,)))), KEY)


# What is done with a posterior.

of("summary Summary", medians, lambda a: str(jr.summary(a)), DRAWS)
of("summary", chains, lambda a: jr.summary(a, interval="hpd").to_frame(), DRAWS)
of("summary", means, lambda a: str(jr.summary(a)), ("entries", 3, 153))
of("summary", grouped, lambda a: str(jr.summary(a)), GROUPS)
of("Posterior", chains, lambda a: (a.ok, a.by_chain(), a.datasets()), DRAWS)
of("credible_region Region", medians, lambda a: jr.credible_region(a).contains(U), DRAWS)
of("credible_region", means, jr.credible_region, ENTRIES, power=2)
of("confidence_region", medians, jr.confidence_region, DRAWS)
of("confidence_region", grouped, lambda a: jr.confidence_region(a, kind="box"), GROUPS)
of("difference", lambda n: (*medians(n), resampled(*medians(n + 1), n)), jr.difference, DRAWS)
of("difference", grouped, lambda a: jr.difference(a, between=("0", "1")), GROUPS)
of("location_test LocationTest", medians, lambda a: jr.location_test(a, null=np.zeros(3)), DRAWS)
of("location_test", grouped, jr.location_test, ("groups", 3, 7), power=2)
of("infer Inference", medians, jr.infer, DRAWS)
for name in "rhat", "ess_bulk", "ess_tail", "nested_rhat":
    diagnostic = getattr(jr, name)
    of(name, lambda k: (data(32 * 125, k).reshape(32, 125, k),), diagnostic, ("entries", 3, 153))
of("rhat", lambda n: (data(4 * n, 3).reshape(4, n, 3),), jr.rhat, DRAWS)
of("save", means, lambda a: jr.save(a, path("saved.nc")), ENTRIES)


@entry("load", GROUPS, ("numpy",))
def _(count, put):
    jr.save(*grouped(count), path("loaded.nc"))
    return lambda: jr.load(path("loaded.nc"))


for name in "iris", "school", "darwin":
    of(f"datasets.{name}", lambda _: (), getattr(jr.datasets, name), ("copies", 1, 1), ("frame",))


def picture(name, inputs, axis, panels=1):
    def draw(*arguments):
        figure = Figure()
        getattr(jr.plots, name)(*arguments, ax=figure.subplots(1, panels))
        figure.savefig(io.BytesIO())

    of(f"plots.{name}", inputs, draw, axis, ("numpy",))


for name in "fit", "residuals", "outlier_weights", "leverage":
    picture(name, regression, ROWS)
for name in "qq", "residual_trend", "replicates", "predictive_check":
    picture(name, regression, ROWS)
picture(
    "coefficients", lambda n: (jr.sample_quantile_regression(KEY, *line(n), [0.25, 0.75]),), ROWS, 4
)
picture("likelihood", regression, ROWS, 2)
picture("regions", lambda n: (*medians(4001), data(n, 3)), MANY_ROWS)
picture("contours", lambda n: (contours(data(1237, 2)), data(n, 2)), MANY_ROWS)
picture("marginals", medians, DRAWS, 3)
picture("traces", chains, DRAWS, 6)
picture("priors", lambda _: (), ("copies", 1, 1))
picture("influence", lambda _: (), ("copies", 1, 1))

# Studies and the command.


def simulate_normal(key):
    return jax.random.normal(key, (43,)), 0.0


def fit_mean(key, x):
    reach = 2 * x.std() / len(x) ** 0.5
    return jr.Inference(x.mean(), x.mean() - reach, x.mean() + reach)


@entry("coverage_study Study", ("replicates", 101, 20_011), ("jax",))
def _(count, put):
    return lambda: str(jr.coverage_study(KEY, simulate_normal, fit_mean, num_replicates=count))


@entry("PairedStudy replicate_keys", ("replicates", 101, 20_011), ("jax",))
def _(count, put):
    def run():
        fits = {"mean": fit_mean, "first": lambda key, x: x[0]}
        study = jr.coverage_study(KEY, simulate_normal, fits, num_replicates=count, keep=True)
        return study.contrast("mean", "first"), study.replicates, jr.replicate_keys(KEY, 7)

    return run


def curve(count):
    def simulate(key, effect):
        return simulate_normal(key)[0] + effect, effect

    return jr.power_curve(KEY, simulate, fit_mean, np.linspace(0, 1, count))


def calibration(count):
    def simulate(key):
        mean, noise = jax.random.normal(key, (2,))
        return mean + noise, mean

    def fit(key, y):
        draws = y / 2 + jax.random.normal(key, (200,)) / 2**0.5
        return jr.Posterior.from_draws(draws)

    return jr.simulation_based_calibration(KEY, simulate, fit, num_replicates=count)


SETTINGS, REPLICATES = ("settings", 3, 11), ("replicates", 101, 1009)
entry("power_curve PowerCurve", SETTINGS, ("jax",))(lambda count, _: lambda: str(curve(count)))
entry("simulation_based_calibration Calibration", REPLICATES, ("jax",))(
    lambda count, _: lambda: str(calibration(count))
)
picture("power", lambda count: (curve(count),), SETTINGS)
picture("ranks", lambda count: (calibration(count),), REPLICATES)


def command(*words):
    """Run the command in this process, which has paid for its imports already."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        if app([*map(str, words)], standalone_mode=False):
            raise RuntimeError(log.getvalue())


def on_file(name, suffix, axis, *words):
    @entry(f"command.{name}", (f"{axis[0]} of .{suffix}", *axis[1:]), ("command",))
    def _(n, put):
        writer = {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}")
        getattr(table(n), writer)(file := path(f"table.{suffix}"), index=False)
        return functools.partial(command, name, file, *words)


COLUMNS = "--columns", "a,b,c"
on_file("median", "csv", MANY_ROWS, *COLUMNS, "--draws", 101)
on_file("median", "parquet", MANY_ROWS, *COLUMNS, "--draws", 101)
on_file("median", "xlsx", ROWS, *COLUMNS, "--draws", NUM_DRAWS)
on_file("quantile", "csv", ROWS, *COLUMNS, "--u=0.3,0,-0.2", "--u=0,0.5,0.1", "--draws", NUM_DRAWS)
on_file("regress", "csv", ROWS, FORMULA)
on_file("regress", "parquet", ROWS, FORMULA, "--method", "mm", "--draws", NUM_DRAWS)
on_file("quantreg", "csv", ROWS, FORMULA, "--draws", NUM_DRAWS)
entry("command.demo", ("copies", 1, 1), ("command",))(lambda *_: lambda: command("demo"))


@entry("command.summary", DRAWS, ("command",))
def _(count, put):
    """In a fresh process, so that imports count."""
    jr.save(*chains(count), path("chains.nc"))
    words = sys.executable, "-m", "jaxrobust", "summary", path("chains.nc")
    return lambda: subprocess.run(words, check=True, capture_output=True)


@entry("command.predict", ROWS, ("command",))
def _(n, put):
    table(n).to_csv(file := path("new.csv"), index=False)
    command("regress", file, FORMULA, "--out", path("fit.nc"))
    return functools.partial(command, "predict", path("fit.nc"), file, "--out", path("out.csv"))


def run_study(blocks):
    text = f'method = "mean"\nn = 43\nblock_size = 100\nnum_replicates = {100 * blocks}'
    path("study.toml").write_text(text)
    command("study", path("study.toml"), "--out", folder := tempfile.mkdtemp(dir=FOLDER.name))
    return folder


BLOCKS = "blocks", 1, 53
entry("command.study", BLOCKS, ("command",))(lambda n, _: functools.partial(run_study, n))
entry("load_study", BLOCKS, ("frame",))(lambda n, _: functools.partial(jr.load_study, run_study(n)))


def exports():
    """Every public name, those of public modules, and the commands."""
    names = {f"command.{a.callback.__name__}" for a in app.registered_commands}
    for name in jr.__all__:
        if not inspect.ismodule(value := getattr(jr, name)):
            names.add(name)
            continue
        functions = (own for own, _ in inspect.getmembers(value, inspect.isfunction))
        names |= {f"{name}.{own}" for own in getattr(value, "__all__", functions) if own[0] != "_"}
    return names


def untimed():
    return sorted(exports() - {name for each in TIMED for name in each.names})


def predict_memory():
    posterior, x, _ = new_rows(10_000)
    jr.predict(KEY, posterior, x[:1000])
    tracemalloc.start()
    size, (_, peak) = jr.predict(KEY, posterior, x).nbytes, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return verdict("predict, host memory over its result", peak / size, MAX_PREDICT_MEMORY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="exports, or plots, command, ...")
    parser.add_argument("--cpu", action="store_true", help="this process's CPU seconds")
    options = parser.parse_args()
    if missing := untimed():
        return f"These have no entry: {', '.join(missing)}."
    known = exports() | {name.split(".")[0] for name in exports()}
    if unknown := set(options.only or ()) - known:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    wanted = {a for a in exports() if not options.only or {a, a.split(".")[0]} & {*options.only}}
    announce()
    warnings.simplefilter("ignore", jr.ReliabilityWarning)
    timer = Timer(time.process_time if options.cpu else time.perf_counter)
    flags = [flag for each in TIMED if wanted & {*each.names} for flag in report(each, timer)]
    print(*flags, sep="\n")
    met = verdict("flags", len(flags), 0) & ("predict" not in wanted or predict_memory())
    return 0 if met else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
