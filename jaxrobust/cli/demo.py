"""Two first analyses: where each iris species centres, and what states spend on schools."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrobust.analysis.summaries import summary
from jaxrobust.cli.running import note
from jaxrobust.core.results import Posterior
from jaxrobust.datasets import iris, school
from jaxrobust.location.contours import sample_contours
from jaxrobust.location.posterior import sample_median
from jaxrobust.regression.posterior import sample_regression
from jaxrobust.regression.predictive import outlier_weights


def run(seed: int, folder: Path | None) -> None:
    """Print the tables, and write pictures if there is a folder. Timings go to standard error."""
    keys = jax.random.split(jax.random.key(seed), 4)
    medians, regression = _iris(keys[:3]), _school(keys[3])
    if folder:
        from jaxrobust.cli import pictures

        for name, axes in _pictures(keys[0], medians, regression):
            pictures.write(axes, folder / f"{name}.png")
            note(f"Wrote {folder / name}.png.")


def _pictures(
    key: jax.Array, medians: dict[str, Posterior], regression: Posterior
) -> Iterator[tuple[str, Any]]:
    from jaxrobust import plots

    flowers, data = iris(), (regression, *_spending())
    sepals = flowers.loc[flowers.species == "virginica", ["sepal_length", "sepal_width"]]
    yield "iris-medians", plots.regions(medians, flowers, "species")
    yield "iris-virginica-contours", plots.contours(sample_contours(key, sepals, 0.6), sepals)
    fit = plots.fit(*data)
    fit.set(xlabel="income per head, in $10,000s", ylabel="school spending per head, in dollars")
    yield "school-fit", fit
    yield "school-weights", plots.outlier_weights(*data)
    yield "school-residuals", plots.residuals(*data)
    yield "school-likelihood", plots.likelihood(*data)
    yield "school-marginals", plots.marginals(regression)
    yield "school-traces", plots.traces(regression)


def _spending() -> tuple[Any, Any]:
    states = school().dropna()
    return states.income / 1e4, states.expenditure


def _iris(keys: jax.Array) -> dict[str, Posterior]:
    print("Spatial median of each iris species, in cm (data: Anderson 1935, Fisher 1936)")
    print("Posterior median and 95% interval under the Bayesian bootstrap", flush=True)
    seconds, posteriors = [], {}
    for key, (species, rows) in zip(keys, iris().groupby("species"), strict=True):
        start = time.perf_counter()
        posteriors[str(species)] = posterior = sample_median(key, rows.drop(columns="species"))
        seconds.append(time.perf_counter() - start)
        print(f"\n{species} ({len(rows)} flowers)\n{summary(posterior)}", flush=True)
    print(
        f"\nOn {jax.devices()[0].device_kind}: {seconds[0]:.1f} s for the first species, with "
        f"compilation, then {1000 * max(seconds[1:]):.0f} ms for each other.",
        file=sys.stderr,
    )
    return posteriors


def _school(key: jax.Array) -> Posterior:
    print("\nSpending on public schools against income in $10,000s, per head, by US state in 1979")
    print("Student-t errors under Jeffreys' prior (data: US Department of Commerce)", flush=True)
    x, y = _spending()
    posterior = sample_regression(key, x, y)
    print(f"\n{len(y)} rows, without Wisconsin's missing one\n{summary(posterior)}")
    print("\nThe rows that the fit trusts least; the average weight is 1")
    for weight, state in sorted(zip(outlier_weights(posterior, x, y), y.index, strict=True))[:3]:
        print(f"{state:16}{weight:.2f}")
    return posterior
