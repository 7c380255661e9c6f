"""Time a coverage study beside the engine that it drives: python bench/studies.py"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust
from measure import announce, seconds, verdict

NUM_DRAWS, LEAST_SHARE, MAX_CPU_SECONDS, MAX_GPU_SECONDS = 1000, 0.7, 20, 0.5
MAX_COST_OVER_VMAP, MAX_COST_OVER_SINGLE = 2, 1.5
# (n, k): replicates
SIZES = {(100, 2): 2000, (1000, 3): 500}


def fit(key, x):
    return jaxrobust.sample_median(key, x, num_draws=NUM_DRAWS)


def simulate(key, n, k):
    return jax.random.t(key, 3, (n, k)), jnp.zeros(k)


def study_of(n, k):
    arguments = jax.random.key(0), functools.partial(simulate, n=n, k=k), fit
    return lambda: jaxrobust.coverage_study(*arguments, num_replicates=SIZES[n, k])


def compare(n, k):
    on_cpu, count, key = jax.default_backend() == "cpu", SIZES[n, k], jax.random.key(0)

    # The engine alone, at its default size on a CPU, on data sets that are ready.
    num_draws = 4000 if on_cpu else 100_000
    convert = np.asarray if on_cpu else jnp.asarray
    data = [convert(simulate(key, n, k)[0]) for key in jax.random.split(key, 100 if on_cpu else 10)]

    def engine():
        return [jaxrobust.sample_median(key, x, num_draws=num_draws) for x in data]

    study = study_of(n, k)
    first, *times = [(seconds(engine), seconds(study)) for _ in range(4)]
    alone, taken = np.median(times, axis=0)
    rates = len(data) * num_draws / alone, count * NUM_DRAWS / taken
    print(f"\nn = {n}, k = {k}, {count} data sets x {NUM_DRAWS} draws")
    print(
        f"  engine {rates[0]:,.0f} draws/s; study {rates[1]:,.0f}; compile {first[1] - taken:.0f} s"
    )
    met = verdict("share of the engine's speed", rates[1] / rates[0], LEAST_SHARE, at_least=True)
    if count == 2000:
        met &= verdict("seconds", taken, MAX_CPU_SECONDS if on_cpu else MAX_GPU_SECONDS)
    return met


def mean(key, x):
    reach = 1.96 * x.std() / len(x) ** 0.5
    return jaxrobust.Inference(x.mean(), x.mean() - reach, x.mean() + reach)


def cheap(n, count=200_000):
    """A mean, beside a plain vmap that keeps the same statistics."""
    key = jax.random.key(0)

    def observe(key):
        return jax.random.normal(key, (n,)), 0.0

    @jax.jit
    def plain(key):
        found = jax.vmap(lambda key: mean(key, observe(key)[0])[:3])(jax.random.split(key, count))
        estimate, lower, upper = found
        return [
            a.mean() for a in ((lower <= 0) & (upper >= 0), upper - lower, estimate, estimate**2)
        ]

    def study():
        return jaxrobust.coverage_study(key, observe, mean, num_replicates=count)

    times = [(seconds(lambda: plain(key)), seconds(study)) for _ in range(6)]
    theirs, ours = np.median(times[1:], axis=0)
    print(f"\nThe mean of {n} rows, {count} data sets\n  vmap {theirs:.3f} s; study {ours:.3f} s")
    return verdict("time over a plain vmap's", ours / theirs, MAX_COST_OVER_VMAP)


def beside_single_studies(n=100, count=50_000, num_settings=8):
    """Three methods at once, and a power curve, over the separate studies that they replace."""
    key, effects = jax.random.key(0), np.linspace(0, 0.5, num_settings)
    fits = {f"first {m}": lambda key, x, m=m: mean(key, x[:m]) for m in (n // 4, n // 2, n)}

    def observe(key, effect=0.0):
        return effect + jax.random.normal(key, (n,)), effect

    def study(fit, **options):
        return jaxrobust.coverage_study(key, observe, fit, num_replicates=count, **options)

    jobs = {
        "three methods": (lambda: study(fits), lambda: [*map(study, fits.values())]),
        "kept replicates": (lambda: study(mean, keep=True), lambda: study(mean)),
        "a power curve": (
            lambda: jaxrobust.power_curve(key, observe, mean, effects, num_replicates=count),
            lambda: [study(mean) for _ in effects],
        ),
    }
    print(f"\nMeans of {n} rows, {count} data sets, over the time of single studies")
    met = []
    for name, pair in jobs.items():
        ours, single = np.median([[*map(seconds, pair)] for _ in range(4)][1:], axis=0)
        met.append(verdict(f"{name}, in {ours:.2f} s", ours / single, MAX_COST_OVER_SINGLE))
    return all(met)


def main():
    announce()
    met = [compare(n, k) for n, k in SIZES] + [cheap(n) for n in (30, 100)]
    met.append(beside_single_studies())
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
