"""Run replicates on the device, a block at a time."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxrobust import checks
from jaxrobust.bootstrap import on_mesh
from jaxrobust.results import Posterior, warn
from jaxrobust.study.scoring import Inference, Scores, infer, score
from jaxrobust.study.totals import Study, total
from jaxrobust_kernels.batching import even_size, map_batches, on_cpu, share_out
from jaxrobust_kernels.linalg import batches_can_deadlock

MAX_REPLICATES = 10**9
_MAX_THREADS = 8
_TURN = threading.Lock()  # Held by a block that must not run beside another like it.

Job = TypeVar("Job")
Result = TypeVar("Result")


class Experiment(NamedTuple):
    """A simulator and a method. Arrays bound by ``Partial`` can change without recompiling."""

    simulate: jax.tree_util.Partial
    fit: jax.tree_util.Partial


class Layout(NamedTuple):
    """The level to score at, and how the replicates of a block are laid out on devices."""

    level: float
    block_size: int
    batch_size: int
    mesh: Mesh | None


def default_batch_size(data_size: int, num_draws: int, markov: bool) -> int:
    """How many replicates to fit at once on a device.

    Independent draws already fill a processor's cache, whereas a few chains do not.
    """
    if on_cpu():
        return max(1, min(64, 2**14 // data_size)) if markov else 1
    return max(1, 2**28 // (num_draws * (data_size if not markov else 64) + 64 * data_size))


@functools.partial(jax.jit, static_argnames=("layout", "implementation"))
def _block(
    words: jax.Array, first: jax.Array, experiment: Experiment, layout: Layout, implementation: Any
) -> Scores:
    def run(inputs: tuple[Any, ...], offset: jax.Array, count: int) -> tuple[Scores, None]:
        words, first, (simulate, fit) = inputs

        def replicate(number: jax.Array) -> Scores:
            key = jax.random.wrap_key_data(words, impl=implementation)
            data_key, fit_key = jax.random.split(jax.random.fold_in(key, first + offset + number))
            data, truth = _pair(simulate(data_key))
            result = fit(fit_key, data)
            if not isinstance(result, Inference):
                result = infer(result, level=layout.level)
            return score(result, truth)

        if layout.batch_size == 1:  # A batch of one would still turn branches into selections.
            return lax.map(replicate, jnp.arange(count)), None
        return map_batches(jax.vmap(replicate), count, layout.batch_size), None

    return share_out(run, (words, first, experiment), layout.block_size, layout.mesh)[0]


def _pair(simulated: Any) -> tuple[Any, Any]:
    if not (isinstance(simulated, tuple) and len(simulated) == 2):
        raise TypeError("simulate must return a pair of the data and the truth.")
    return simulated


def run_block(
    key: jax.Array, experiment: Experiment, first: Any, end: int, layout: Layout
) -> Study:
    """The block of replicates that starts at number ``first``, without any from ``end`` on."""
    inputs = jax.random.key_data(key), first, experiment
    options, turn = (layout, jax.random.key_impl(key)), False
    if not checks.is_traced(inputs):
        inputs = jax.device_get(inputs)  # Host values count as the same on every process.
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: inputs))
        turn = batches_can_deadlock() and _has_large_batches(structure, tuple(leaves), options)
    with _TURN if turn else contextlib.nullcontext():
        scores = _block(*inputs, *options)
        scores = scores if checks.is_traced(scores) else jax.device_get(scores)
    return total(scores, first + np.arange(layout.block_size) < end)


@functools.lru_cache(64)
def _has_large_batches(structure: Any, leaves: tuple[Any, ...], options: tuple[Any, ...]) -> bool:
    """Whether a block has a batch of LAPACK calls that JAX would spread over its threads."""
    text = _block.lower(*jax.tree.unflatten(structure, leaves), *options).as_text()
    for shape in re.findall(r"@lapack_.* : \(tensor<([\dx]+)x[fc]", text):
        *batch, rows, columns = map(int, shape.split("x"))
        if math.prod(batch) > 1 and math.prod(batch) * rows * columns**2 > 20_000:
            return True
    return False


def concurrently(
    function: Callable[[Job], Result], jobs: Iterable[Job], mesh: Mesh | None
) -> Iterator[Result]:
    """Map in order. On one CPU device, which a small fit cannot fill, jobs share the cores."""
    if mesh is not None or not on_cpu():
        yield from map(function, jobs)
        return
    x64, device = (jax.config.values[name] for name in ("jax_enable_x64", "jax_default_device"))

    def work(job: Job) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):  # These settings are a thread's own.
            return function(job)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    running: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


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
    experiment, suited = _inspect(key, simulate, fit)
    batch_size = suited if batch_size is None else checks.positive_integer("batch_size", batch_size)
    size = even_size(count, max(batch_size, 64) * (1 if mesh is None else mesh.size))
    layout = Layout(level, size, batch_size, mesh)

    def block(first: Any) -> Study:
        return run_block(key, experiment, first, count, layout)

    study = block(np.int32(0))
    if checks.is_traced(study):
        return lax.fori_loop(1, -(-count // size), lambda i, s: s + block(i * size), study)
    study = sum(concurrently(block, map(np.int32, range(size, count, size)), mesh), study)
    if study.num_failed:
        warn(f"{study.num_failed} of {count} replicates failed; they stay in the statistics.")
    return study


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Version:
    """A function, and a digest of what it computes now, since globals that it reads can change."""

    function: Callable[..., Any] = dataclasses.field(hash=False)
    digest: object

    def call(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _inspect(key: jax.Array, simulate: Any, fit: Any) -> tuple[Experiment, int]:
    """An experiment that is compiled again if it has changed, and a batch size that suits it."""

    def replicate(key: jax.Array) -> tuple[Any, Any, Any]:
        data, truth = _pair(simulate(key))
        return data, truth, fit(key, data)

    program, shapes = jax.make_jaxpr(replicate, return_shape=True)(key)
    digest = object()
    if not checks.is_traced(key, program.consts):
        lowered = jax.jit(jax.extend.core.jaxpr_as_fun(program)).lower(key)
        digest = hashlib.sha256(lowered.as_text().encode()).digest(), jax.tree.structure(shapes)
    versions = (jax.tree_util.Partial(_Version.call, _Version(f, digest)) for f in (simulate, fit))
    size, result = max(1, sum(a.size for a in jax.tree.leaves(shapes[0]))), shapes[2]
    if isinstance(result, Posterior):
        return Experiment(*versions), default_batch_size(size, result.status.size, result.markov)
    return Experiment(*versions), default_batch_size(size, 4000, not isinstance(result, Inference))
