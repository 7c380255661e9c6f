"""A first analysis: where the flowers of each iris species centre."""

import sys
import time

import jax

from jaxrobust.datasets import iris
from jaxrobust.diagnostics.table import summary
from jaxrobust.location.posteriors import sample_median


def run(seed: int) -> None:
    """Print a table for each species. Timings go to standard error."""
    print("Spatial median of each iris species, in cm (data: Anderson 1935, Fisher 1936)")
    print("Posterior median and 95% interval under the Bayesian bootstrap", flush=True)
    groups = iris().groupby("species")
    seconds = []
    for key, (species, rows) in zip(jax.random.split(jax.random.key(seed), 3), groups, strict=True):
        start = time.perf_counter()
        posterior = sample_median(key, rows.drop(columns="species"))
        seconds.append(time.perf_counter() - start)
        print(f"\n{species} ({len(rows)} flowers)\n{summary(posterior)}", flush=True)
    print(
        f"\nOn {jax.devices()[0].device_kind}: {seconds[0]:.1f} s for the first species, with "
        f"compilation, then {1000 * max(seconds[1:]):.0f} ms for each other.",
        file=sys.stderr,
    )
