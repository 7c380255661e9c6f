"""Data, clocks, memory gauges and verdicts that the benchmarks share."""

import json
import os
import resource
import subprocess
import sys
import time

import jax
import numpy as np

SHAPES = (100, 2), (1000, 3), (10000, 10)


def data(n, k):
    """Rows from a spherical t distribution with three degrees of freedom."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, k)) / np.sqrt(rng.chisquare(3, (n, 1)) / 3)


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def verdict(name, value, target, *, at_least=False):
    met = value >= target if at_least else value <= target
    bound = "at least" if at_least else "at most"
    print(f"  {name}: {value:.3g} (target {bound} {target:g}: {'met' if met else 'MISSED'})")
    return met


def peak_gigabytes():
    """Of this process, on the accelerator if there is one."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", peak) / 1e9


def in_fresh_process(*arguments, checkout=None):
    """Run Python and read its JSON. Children inherit the parent's peak memory, so call it early."""
    command = [sys.executable, *map(str, arguments)]
    cold = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    if checkout:  # Another version of the package.
        cold["PYTHONPATH"] = os.pathsep.join([checkout, os.path.join(checkout, "kernels")])
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=cold, check=True).stdout)


def announce():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share a GPU.
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
