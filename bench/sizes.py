"""Time masks, groups, new sizes and the command: python bench/sizes.py [PART ...]"""

import argparse
import collections
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxrobust
from measure import announce, data, seconds, verdict

KEY = jax.random.key(0)
MAX_MASK_COST, MAX_GROUP_COST, MAX_COMPILES = 1.2, 3, 3
SAMPLERS = {
    "median": lambda x, **options: jaxrobust.sample_median(KEY, x, **options),
    "quantile regression": lambda x, **options: jaxrobust.sample_quantile_regression(
        KEY, x[:, 1:], x[:, 0], 0.5, **options
    ),
    "regression": lambda x, **options: jaxrobust.sample_regression(
        KEY, x[:, 1:], x[:, 0], **options
    ),
}


def ratio(call, plain, repeats=5):
    """Of the least times of two calls, which take turns after a first run each."""
    times = np.array([[seconds(call), seconds(plain)] for _ in range(1 + repeats)])[1:].min(axis=0)
    return times[0] / times[1]


def masks():
    """Under jit, with nine rows in ten kept."""
    x, where = data(1000, 3), np.arange(1000) % 10 > 0
    for name, sample in SAMPLERS.items():
        fit = jax.jit(lambda x, where, sample=sample: sample(x, where=where).draws)
        cost = ratio(lambda fit=fit: fit(x, where), lambda fit=fit: fit(x, None))
        yield verdict(f"{name}, mask over none", cost, MAX_MASK_COST)


def groups():
    rng, u = np.random.default_rng(0), [[0.3, 0, 0], [0, -0.3, 0]]
    for sizes, num_draws, options in (
        ([20_001] + [20_000] * 4, 400, {}),
        ([20_001] + [20_000] * 4, 400, {"affine": True}),
        ([20_001] + [20_000] * 4, 400, {"u": u}),
        ([60_000, 30_000, 9000, 900, 100], 400, {}),
        (rng.poisson(1000, 50), 1000, {}),
        (rng.poisson(200, 100), 1000, {}),
        (rng.poisson(42, 500), 1000, {}),
    ):
        x, labels = data(sum(sizes), 3), rng.permutation(np.repeat(range(len(sizes)), sizes))
        name, options = (
            "quantile" if "u" in options else "median",
            options | {"num_draws": num_draws},
        )
        grouped = functools.partial(
            getattr(jaxrobust, f"sample_group_{name}s"), KEY, x, labels, **options
        )
        cost = ratio(
            grouped, functools.partial(getattr(jaxrobust, f"sample_{name}"), KEY, x, **options), 3
        )
        label = f"{len(sizes)} groups of {min(sizes)} to {max(sizes)} rows, {name}"
        yield verdict(label + ", affine" * ("affine" in options), cost, MAX_GROUP_COST)


def compiles():
    """Thirty data sets of 40 to 400 rows, and 100 to 4000 draws."""
    rng, names = np.random.default_rng(0), []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    for name, sample in SAMPLERS.items():
        names.clear()
        start = time.perf_counter()
        for n in np.linspace(40, 400, 30, dtype=int):
            sample(data(n, 3), num_draws=int(rng.integers(100, 4000)))
        label = f"{name}, {time.perf_counter() - start:.0f} s in all; most compiles of a program"
        yield verdict(label, max(collections.Counter(names).values()), MAX_COMPILES)


def command():
    """Seconds from a fresh process to a printed table: cold, then cached for a new file."""
    with tempfile.TemporaryDirectory() as folder:
        environment, file = (
            os.environ | {"JAX_COMPILATION_CACHE_DIR": folder},
            Path(folder, "a.csv"),
        )
        for name, *arguments in ["median"], ["quantreg", "y ~ a + b"], ["regress", "y ~ a + b"]:
            times = []
            for n in 150, 171:
                pd.DataFrame(data(n, 3), columns=[*"yab"]).to_csv(file, index=False)
                words, start = [sys.executable, "-m", "jaxrobust", name, file], time.perf_counter()
                subprocess.run(words + arguments, env=environment, check=True, capture_output=True)
                times.append(time.perf_counter() - start)
            print(f"  {name}: {times[0]:.1f} s cold, {times[1]:.1f} s for a new file")
    return []


PARTS = {part.__name__: part for part in (command, compiles, masks, groups)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    announce()
    met = [each for name in parser.parse_args().parts for each in PARTS[name]()]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
