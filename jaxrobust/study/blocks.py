"""Run one block of replicates on the devices, and several blocks side by side."""

import collections
import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core.backend import is_traced
from jaxrobust.study.experiments import keys_of
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import map_side_by_side, share_out
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.numerics.linalg import BATCHES_CAN_DEADLOCK
from jaxrobust_kernels.plan import Kernel, Plan, choose, device_for

_MAX_THREADS = 8
_TURN = threading.Lock()  # Held by a block that must not run beside another like it.

Job = TypeVar("Job")
Result = TypeVar("Result")


class Layout(NamedTuple):
    """How the replicates of a block are laid out on devices."""

    block_size: int
    batch_size: int | None
    mesh: Mesh | None
    plan: Plan


def default_batch_size(plan: Plan, entries: int | None) -> int | None:
    """How many replicates to fit at once on a device, or None for as many as its memory holds.

    Without ``entries`` a CPU takes one at a time, as suits independent draws, which fill its cache.
    """
    if plan.accelerator:
        return None
    return plan.batch_size(Kernel.REPLICATES, entries) if entries else 1


@programs.jit("layout")
def _block(seed: jax.Array, first: jax.Array, replicate: Partial, layout: Layout) -> Any:
    def run(inputs: tuple[Any, ...], offset: jax.Array, count: int) -> tuple[Any, None]:
        seed, first, replicate = inputs

        def one(number: jax.Array) -> Any:
            return replicate(keys_of(seed, first + offset + number))

        plan, size = layout.plan, layout.batch_size
        size = size or plan.batch_size(Kernel.REPLICATES, plan.entries(one, offset))
        return map_side_by_side(one, jnp.arange(count), size), None

    # A fit sees only tracers, and so takes its plan from the default device.
    with jax.default_device(device_for(mesh=layout.mesh)):
        return share_out(run, (seed, first, replicate), layout.block_size, layout.mesh)[0]


def run_block(
    seed: Array, replicate: Partial, first: Any, end: int, layout: Layout
) -> tuple[Any, Array]:
    """The stacked results of the block from number ``first`` on, and which come before ``end``.

    ``replicate`` takes ``Keys``. Its arrays can change without recompiling. Results that are not
    traced come back in NumPy.
    """
    inputs, turn = (seed, first, replicate), False
    if not is_traced(inputs):
        if layout.mesh is not None:  # Host values count as the same on every process.
            inputs = jax.device_get(inputs)
        if BATCHES_CAN_DEADLOCK:
            leaves, structure = jax.tree.flatten(inputs)
            turn = _has_large_batches(structure, tuple(map(_abstract, leaves)), layout)
    with _TURN if turn else contextlib.nullcontext():
        scores = _block(*inputs, layout)
        scores = scores if is_traced(scores) else jax.device_get(scores)
    return scores, first + np.arange(layout.block_size) < end


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """With its place too, so that the call that follows finds the program already lowered."""
    kind, sharding = jax.typeof(leaf), leaf.sharding if getattr(leaf, "committed", False) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


@functools.lru_cache(64)
def _has_large_batches(structure: Any, leaves: tuple[Any, ...], layout: Layout) -> bool:
    """Whether a block has a batch of LAPACK calls that JAX would spread over its threads."""
    text = _block.lower(*jax.tree.unflatten(structure, leaves), layout).as_text()
    for shape in re.findall(r"@lapack_.* : \(tensor<([\dx]+)x[fc]", text):
        *batch, rows, columns = map(int, shape.split("x"))
        if math.prod(batch) > 1 and math.prod(batch) * rows * columns**2 > 20_000:
            return True
    return False


def concurrently(
    function: Callable[[Job], Result], jobs: Iterable[Job], mesh: Mesh | None
) -> Generator[Result, None, None]:
    """Map in order. On one CPU device, which a small fit cannot fill, jobs share the cores."""
    if mesh is not None or choose().accelerator:
        yield from map(function, jobs)
        return
    x64, device = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_device"))

    def work(job: Job) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):  # These settings are a thread's own.
            return function(job)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    running: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for running jobs.
