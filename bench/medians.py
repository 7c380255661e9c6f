"""Time sample_median beside its peers on JAX's default device: python bench/medians.py"""

import argparse
import importlib.util
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import ceilings
import jaxrobust
import peers
from measure import SHAPES, announce, data, in_fresh_process, peak_gigabytes, seconds, verdict

# For each of SHAPES: the draws to time, and the target over the peer.
# On two cores the peer is geomad, and on a GPU the plain vmap.
ON_CPU = (4000, 6), (4000, 12), (2000, 12)
ON_GPU = (400_000, 10), (100_000, 5), (20_000, 2)
ORDERS = (1.5, 3.0)
MAX_ERROR, MAX_ORDER_COST, MAX_COMPILE_SECONDS, MAX_GIGABYTES, MAX_GROWTH = 1e-4, 6, 5, 2, 13
NUM_CHECKED = 4000


def ours(x, num_draws, p=2.0):
    return jaxrobust.sample_median(jax.random.key(0), x, p=p, num_draws=num_draws).draws["median"]


def worst_error(x, weights, draws, p):
    """The largest distance from a float64 solve of the same weights, over the data's spread."""
    spread = np.median(np.abs(x - np.median(x, axis=0)).max(axis=1))
    weights = np.asarray(weights[:NUM_CHECKED], np.float64)
    with jax.enable_x64():
        exact = jax.lax.map(
            lambda w: jaxrobust.median(x, weights=w, p=p),
            weights,
            batch_size=2**14 // x.size or None,
        )
        assert exact.ok.all()
        return np.abs(np.asarray(draws[:NUM_CHECKED]) - np.asarray(exact.value)).max() / spread


def compare(n, k, repeats):
    on_cpu = jax.default_backend() == "cpu"
    place, x = SHAPES.index((n, k)), data(n, k)
    cpu_draws, (size, target) = ON_CPU[place][0], (ON_CPU if on_cpu else ON_GPU)[place]
    on_device = jnp.asarray(x)
    given = x if on_cpu else on_device  # So that no method is timed on transfers from a GPU.

    def our_weights():
        return jaxrobust.draw_weights(jax.random.key(0), n, range(min(size, NUM_CHECKED)))

    # name: (call, its weights, p)
    methods = {
        f"jaxrobust, p = {p:g}": (lambda p=p: ours(given, size, p), our_weights, p)
        for p in (2.0, *ORDERS)
    }
    methods["plain vmap"] = (
        lambda: peers.plain_vmap(0, on_device, size),
        lambda: peers.plain_weights(0, size, n),
        2.0,
    )
    if importlib.util.find_spec("geomad"):
        methods["geomad"] = (
            lambda: peers.geomad_loop(0, x, cpu_draws),
            lambda: peers.geomad_weights(0, cpu_draws, n),
            2.0,
        )
    results = {name: call() for name, (call, _, _) in methods.items()}
    # The methods take turns, so that a busy spell of the machine falls on all of them.
    times = [[seconds(call) for call, _, _ in methods.values()] for _ in range(repeats)]

    print(f"\nn = {n}, k = {k}, {size} draws\n  {'':20}{'draws/s':>12}{'worst error':>13}")
    rates, errors = {}, {}
    for (name, (_, weights, p)), taken in zip(methods.items(), np.median(times, 0), strict=True):
        rates[name] = len(results[name]) / taken
        errors[name] = worst_error(x, weights(), results[name], p)
        print(f"  {name:20}{rates[name]:12,.0f}{errors[name]:13.1e}")

    rate = rates["jaxrobust, p = 2"]
    worst = max(error for name, error in errors.items() if name.startswith("jaxrobust"))
    met = [verdict("worst error", worst, MAX_ERROR)]
    for p in ORDERS:
        cost = rate / rates[f"jaxrobust, p = {p:g}"]
        met.append(verdict(f"cost of p = {p:g} over p = 2", cost, MAX_ORDER_COST))
    limit = ceilings.limit(x)
    print(f"  p = 2 runs at {rate / limit:.1%} of the device's limit, {limit:,.0f} draws/s")
    peer = "geomad" if on_cpu else "plain vmap"
    if peer in rates:
        met.append(verdict(f"speed over {peer}", rate / rates[peer], target, at_least=True))
    else:
        print('  geomad is not installed; it comes with pip install ".[bench]"')
    return all(met)


def cold_run(n, k, num_draws, on_device):
    """Print the compile time, run time and peak memory of a process that makes one kind of call."""
    convert = jnp.asarray if on_device else np.asarray
    x, other = convert(data(n, k)), convert(data(n, k) + 1)
    first, second = (seconds(lambda x=x: ours(x, num_draws)) for x in (x, other))
    print(json.dumps([first - second, second, peak_gigabytes()]))


def fresh_processes():
    print(f"\nFresh processes, 4000 draws\n  {'':34}{'compile s':>10}{'run s':>9}{'peak GB':>9}")
    jobs = [(n, k, on_device) for n, k in SHAPES for on_device in (0, 1)]
    figures = {}
    for n, k, on_device in [*jobs, (10**5, 10, 0), (10**6, 10, 0), (500, 1000, 0)]:
        figures[n, k, on_device] = in_fresh_process(__file__, "--child", n, k, 4000, on_device)
        compiling, running, peak = figures[n, k, on_device]
        label = f"n = {n}, k = {k}, {'JAX' if on_device else 'NumPy'} data"
        print(f"  {label:34}{compiling:10.1f}{running:9.3f}{peak:9.2f}", flush=True)
    small, large = figures[10**4, 10, 0], figures[10**6, 10, 0]
    return all(
        [
            verdict("compile seconds", max(figures[job][0] for job in jobs), MAX_COMPILE_SECONDS),
            verdict("GB at a million rows", large[2], MAX_GIGABYTES),
            verdict("cost of ten times the rows", (large[1] / small[1]) ** 0.5, MAX_GROWTH),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="timed calls; the median counts")
    parser.add_argument("--child", type=int, nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--part", choices=("cold", "speed"), help="run only that half")
    arguments = parser.parse_args()
    if arguments.child:
        return cold_run(*arguments.child)
    announce()
    met = [] if arguments.part == "speed" else [fresh_processes()]
    if arguments.part != "cold":
        met += [compare(n, k, arguments.repeats) for n, k in SHAPES]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
