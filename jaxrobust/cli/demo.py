"""Two first analyses: where each iris species centres, and what states spend on schools."""

import sys
import time

import jax

from jaxrobust.datasets import iris, school
from jaxrobust.diagnostics.table import summary
from jaxrobust.location.posteriors import sample_median
from jaxrobust.regression.posterior import sample_regression
from jaxrobust.regression.predictive import outlier_weights


def run(seed: int) -> None:
    """Print the tables. Timings go to standard error."""
    keys = jax.random.split(jax.random.key(seed), 4)
    _iris(keys[:3])
    _school(keys[3])


def _iris(keys: jax.Array) -> None:
    print("Spatial median of each iris species, in cm (data: Anderson 1935, Fisher 1936)")
    print("Posterior median and 95% interval under the Bayesian bootstrap", flush=True)
    seconds = []
    for key, (species, rows) in zip(keys, iris().groupby("species"), strict=True):
        start = time.perf_counter()
        posterior = sample_median(key, rows.drop(columns="species"))
        seconds.append(time.perf_counter() - start)
        print(f"\n{species} ({len(rows)} flowers)\n{summary(posterior)}", flush=True)
    print(
        f"\nOn {jax.devices()[0].device_kind}: {seconds[0]:.1f} s for the first species, with "
        f"compilation, then {1000 * max(seconds[1:]):.0f} ms for each other.",
        file=sys.stderr,
    )


def _school(key: jax.Array) -> None:
    print("\nSpending on public schools against income in $10,000s, per head, by US state in 1979")
    print("Student-t errors under Jeffreys' prior (data: US Department of Commerce)", flush=True)
    states = school().dropna()
    x, y = states.income / 1e4, states.expenditure
    posterior = sample_regression(key, x, y)
    print(f"\n{len(states)} rows, without Wisconsin's missing one\n{summary(posterior)}")
    print("\nThe rows that the fit trusts least; the average weight is 1")
    for weight, state in sorted(zip(outlier_weights(posterior, x, y), states.index, strict=True))[
        :3
    ]:
        print(f"{state:16}{weight:.2f}")
