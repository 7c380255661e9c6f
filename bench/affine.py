"""Cost and quality of the equivariant and polyhedral medians: python bench/affine.py [n k]"""

import sys
import time

import jax
import numpy as np

import jaxrobust
from measure import data

NUM_DRAWS, NUM_SETS = 1000, 20
SAMPLERS = {
    "p = 2": jaxrobust.sample_median,
    "affine=True": lambda *a, **options: jaxrobust.sample_median(*a, affine=True, **options),
    "sample_hr_median": jaxrobust.sample_hr_median,
    "p = 1": lambda *a, **options: jaxrobust.sample_median(*a, p=1, **options),
    "p = inf": lambda *a, **options: jaxrobust.sample_median(*a, p=np.inf, **options),
}


def milliseconds(sampler, x):
    """The least CPU time of a few calls, after compiling."""
    times = []
    for _ in range(4):
        start = time.process_time()
        sampler(jax.random.key(0), x, num_draws=NUM_DRAWS)
        times.append(time.process_time() - start)
    return 1000 * min(times[1:])


def criterion(x):
    subset, shape = jaxrobust.median(x, affine=True).subset, jaxrobust.hr_median(x).shape
    edges = x[subset[1:]] - x[subset[0]]
    values = np.linalg.eigvalsh(edges @ np.linalg.solve(shape, edges.T))
    return values.mean() / np.exp(np.log(values).mean())


def main(n=100, k=3):
    sets = data(NUM_SETS * n, k).reshape(NUM_SETS, n, k)
    print(f"n = {n}, k = {k}: median criterion {np.median([criterion(x) for x in sets]):.3f}")
    for name, sampler in SAMPLERS.items():
        print(f"  {name:18}{milliseconds(sampler, sets[0]):8.1f} ms of CPU", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
