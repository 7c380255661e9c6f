"""The headline ratios in a few minutes, on JAX's default device: python bench/headlines.py"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import medians
import peers
import regression
import studies
from measure import SHAPES, announce, data, seconds, verdict

NUM_CHAINS = {True: 16, False: 256}  # By whether the device is a CPU.


def median_times(*calls, repeats=5):
    """Of calls that take turns, after one turn to compile."""
    return np.median([list(map(seconds, calls)) for _ in range(repeats + 1)][1:], axis=0)


def over_plain_vmap(place, on_cpu):
    (n, k), (size, target) = SHAPES[place], medians.ON_GPU[place]
    x, size = jnp.asarray(data(n, k)), medians.ON_CPU[place][0] if on_cpu else size
    ours, theirs = median_times(lambda: medians.ours(x, size), lambda: peers.plain_vmap(0, x, size))
    print(f"n = {n}, k = {k}: {size / ours:,.0f} draws/s; plain vmap {size / theirs:,.0f}")
    return verdict("speed over the plain vmap", theirs / ours, target, at_least=True)


def study_time():
    (taken,) = median_times(studies.study_of(100, 2), repeats=3)
    print(f"A study of {studies.SIZES[100, 2]} x {studies.NUM_DRAWS} draws at n = 100")
    return verdict("seconds", taken, studies.MAX_GPU_SECONDS)


def over_numpyro(name, on_cpu):
    arguments = *map(jnp.asarray, regression.data(50, 3, name)), name, NUM_CHAINS[on_cpu]
    ours, theirs = (
        [regression.effective_rate(method, seed, *arguments) for seed in range(2)][-1]
        for method in (regression.ours, regression.theirs)
    )
    print(f"{name}, n = 50, {arguments[-1]} chains: {ours:,.0f} ESS/s; NumPyro {theirs:,.0f}")
    return verdict("speed over NumPyro", ours / theirs, regression.GPU_TARGET, at_least=True)


def main():
    announce()
    on_cpu = jax.default_backend() == "cpu"
    met = [over_plain_vmap(place, on_cpu) for place in range(len(SHAPES))]
    met += [study_time(), over_numpyro("EP", on_cpu), over_numpyro("t", on_cpu)]
    if on_cpu:
        print("The targets are a GPU's, so on a CPU this is only a rehearsal.")
    return 0 if on_cpu or all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
