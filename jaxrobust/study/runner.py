"""Run replicates on the device, a block at a time."""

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
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.progress import steps
from jaxrobust.core.results import warn
from jaxrobust.study.experiments import Traced, trace
from jaxrobust.study.scoring import Scores
from jaxrobust.study.totals import Study, total
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_side_by_side, share_out
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.numerics.linalg import BATCHES_CAN_DEADLOCK
from jaxrobust_kernels.plan import Kernel, Plan, choose, copied_to, device_for
from jaxrobust_kernels.random.philox import key_from, seed_from

MAX_REPLICATES = 10**9
_MAX_THREADS = 8
# Replicates on a device between visits to the host.
_LEAST_BLOCK, _ACCELERATOR_BLOCK, _MOST_BLOCK = 64, 2**12, 2**14
_LEAST_NUM_BLOCKS = 16  # Blocks grow only while the threads and the progress bar have enough.
_REPLICATES_PER_EQUATION = 10  # With fewer, a batch takes longer to compile than it saves.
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
def _block(seed: jax.Array, first: jax.Array, replicate: Partial, layout: Layout) -> Scores:
    def run(inputs: tuple[Any, ...], offset: jax.Array, count: int) -> tuple[Scores, None]:
        seed, first, replicate = inputs

        def one(number: jax.Array) -> Scores:
            return replicate(jax.random.fold_in(key_from(seed), first + offset + number))

        plan, size = layout.plan, layout.batch_size
        size = size or plan.batch_size(Kernel.REPLICATES, plan.entries(one, offset))
        return map_side_by_side(one, jnp.arange(count), size), None

    # A fit sees only tracers, and so takes its plan from the default device.
    with jax.default_device(device_for(mesh=layout.mesh)):
        return share_out(run, (seed, first, replicate), layout.block_size, layout.mesh)[0]


def run_block(seed: Array, replicate: Partial, first: Any, end: int, layout: Layout) -> Study:
    """The block of replicates that starts at number ``first``, without any from ``end`` on.

    ``replicate`` takes a key and gives ``Scores``. Its arrays can change without recompiling.
    """
    inputs, turn = (seed, first, replicate), False
    if not is_traced(inputs):
        if layout.mesh is not None:  # Host values count as the same on every process.
            inputs = jax.device_get(inputs)
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: inputs))
        turn = BATCHES_CAN_DEADLOCK and _has_large_batches(structure, tuple(leaves), layout)
    with _TURN if turn else contextlib.nullcontext():
        scores = _block(*inputs, layout)
        scores = scores if is_traced(scores) else jax.device_get(scores)
    return total(scores, first + np.arange(layout.block_size) < end)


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


def _entries(traced: Traced, count: int) -> int | None:
    """What one of ``count`` replicates counts for in a batch, or None if batches would not pay."""
    if traced.iterative:
        return traced.data_size
    return traced.largest if count >= _REPLICATES_PER_EQUATION * traced.num_equations else None


def _share(count: int, batch_size: int | None, iterative: bool) -> int:
    """How many of its ``count`` replicates a device fits between visits to the host."""
    if batch_size is None:
        return _ACCELERATOR_BLOCK
    # A visit takes as long as a thousand cheap replicates, and a large batch shows that they are.
    most = _LEAST_BLOCK if iterative else min(4 * batch_size**2, _MOST_BLOCK)
    return max(batch_size, _LEAST_BLOCK, min(most, count // _LEAST_NUM_BLOCKS))


def coverage_study(
    key: jax.Array,
    simulate: Callable[[jax.Array], tuple[Any, Any]],
    fit: Callable[[jax.Array, Any], Any],
    *,
    num_replicates: int = 1000,
    level: float = 0.95,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Study:
    """Fit many simulated data sets, and measure coverage, size, bias and RMSE.

    Replicate ``i`` depends on ``key`` and ``i`` alone. Its draws are reduced where they are made,
    so memory does not grow with ``num_replicates``.

    Args:
        key: A JAX PRNG key.
        simulate: Takes a key, and returns data and the truth: an array, or a dict by variable.
        fit: Takes a key and those data, and returns a ``Posterior``, a ``RegressionFit``, or an
            ``Inference`` such as ``infer`` makes. Both functions must work under ``jit``.
        num_replicates: Static.
        level: Of the intervals and regions, unless ``fit`` makes its own.
        batch_size: Replicates in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the replicates.
    """
    key, level = checks.key(key), checks.level(level)
    count = checks.positive_integer("num_replicates", num_replicates)
    checks.require_size("num_replicates", count, MAX_REPLICATES)
    on_mesh(mesh, ())
    if not (callable(simulate) and callable(fit)):
        raise TypeError("simulate and fit must be functions, of a key, and of a key and data.")
    plan = choose(mesh=mesh)
    seed = seed_from(key)
    # With a mesh the replicate runs on each device alone, whatever mesh the caller has set.
    context = (
        jax.sharding.get_abstract_mesh() if mesh is None else jax.sharding.AbstractMesh((), ())
    )
    with (
        jax.default_device(device := device_for(mesh=mesh)),
        jax.sharding.use_abstract_mesh(context),
    ):
        traced = trace(jax.eval_shape(key_from, np.zeros(2, np.uint32)), simulate, fit, level)
    replicate = traced.replicate
    if mesh is None and not is_traced(seed, replicate):  # Once, and not for every block.
        seed, replicate = copied_to(device, (seed, replicate))
    if batch_size is None:
        batch_size = default_batch_size(plan, _entries(traced, count))
    else:
        batch_size = checks.positive_integer("batch_size", batch_size)
    devices = 1 if mesh is None else mesh.size
    size = even_size(count, devices * _share(count // devices, batch_size, traced.iterative))
    layout = Layout(size, batch_size, mesh, plan)

    def block(first: Any) -> Study:
        return run_block(seed, replicate, first, count, layout)

    study = block(np.int32(0))
    if is_traced(study):
        return lax.fori_loop(1, -(-count // size), lambda i, s: s + block(i * size), study)
    rest = concurrently(block, map(np.int32, range(size, count, size)), mesh)
    with contextlib.closing(rest):
        for _ in steps(range(size, count, size), "Replicates"):
            study += next(rest)
    if study.num_failed:
        warn(f"{study.num_failed} of {count} replicates failed; they stay in the statistics.")
    return study
