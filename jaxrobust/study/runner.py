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

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.results import Posterior, warn
from jaxrobust.study.scoring import Inference, Scores, infer, score
from jaxrobust.study.totals import Study, total
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size, map_side_by_side, share_out
from jaxrobust_kernels.numerics.linalg import BATCHES_CAN_DEADLOCK
from jaxrobust_kernels.plan import Kernel, Plan, choose, device_for
from jaxrobust_kernels.random.philox import key_from, seed_from

MAX_REPLICATES = 10**9
_MAX_THREADS = 8
_LEAST_BLOCK, _ACCELERATOR_BLOCK = 64, 4096  # Replicates on a device between visits to the host.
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
    batch_size: int | None
    mesh: Mesh | None
    plan: Plan


def default_batch_size(plan: Plan, data_size: int, markov: bool) -> int | None:
    """How many replicates to fit at once on a device, or None for as many as its memory holds.

    Independent draws already fill a processor's cache, whereas a few chains do not.
    """
    if plan.accelerator:
        return None
    return plan.batch_size(Kernel.REPLICATES, data_size) if markov else 1


@programs.jit("layout")
def _block(seed: jax.Array, first: jax.Array, experiment: Experiment, layout: Layout) -> Scores:
    def run(inputs: tuple[Any, ...], offset: jax.Array, count: int) -> tuple[Scores, None]:
        seed, first, (simulate, fit) = inputs

        def replicate(number: jax.Array) -> Scores:
            key = jax.random.fold_in(key_from(seed), first + offset + number)
            data_key, fit_key = jax.random.split(key)
            data, truth = _pair(simulate(data_key))
            result = fit(fit_key, data)
            if not isinstance(result, Inference):
                result = infer(result, level=layout.level)
            return score(result, truth)

        plan, size = layout.plan, layout.batch_size
        size = size or plan.batch_size(Kernel.REPLICATES, plan.entries(replicate, offset))
        return map_side_by_side(replicate, jnp.arange(count), size), None

    # A fit sees only tracers, and so takes its plan from the default device.
    with jax.default_device(device_for(mesh=layout.mesh)):
        return share_out(run, (seed, first, experiment), layout.block_size, layout.mesh)[0]


def _pair(simulated: Any) -> tuple[Any, Any]:
    if not (isinstance(simulated, tuple) and len(simulated) == 2):
        raise TypeError("simulate must return a pair of the data and the truth.")
    return simulated


def run_block(
    key: jax.Array, experiment: Experiment, first: Any, end: int, layout: Layout
) -> Study:
    """The block of replicates that starts at number ``first``, without any from ``end`` on."""
    inputs, turn = (seed_from(key), first, experiment), False
    if not is_traced(inputs):
        inputs = jax.device_get(inputs)  # Host values count as the same on every process.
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
) -> Iterator[Result]:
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
    plan = choose(mesh=mesh)
    with jax.default_device(device_for(mesh=mesh)):
        experiment, suited = _inspect(key_from(seed_from(key)), simulate, fit, plan)
    batch_size = suited if batch_size is None else checks.positive_integer("batch_size", batch_size)
    share = _ACCELERATOR_BLOCK if batch_size is None else max(batch_size, _LEAST_BLOCK)
    size = even_size(count, share * (1 if mesh is None else mesh.size))
    layout = Layout(level, size, batch_size, mesh, plan)

    def block(first: Any) -> Study:
        return run_block(key, experiment, first, count, layout)

    study = block(np.int32(0))
    if is_traced(study):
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


def _inspect(key: jax.Array, simulate: Any, fit: Any, plan: Plan) -> tuple[Experiment, int | None]:
    """An experiment that is compiled again if it has changed, and a batch size that suits it."""

    def replicate(key: jax.Array) -> tuple[Any, Any, Any]:
        data, truth = _pair(simulate(key))
        return data, truth, fit(key, data)

    program, shapes = jax.make_jaxpr(replicate, return_shape=True)(key)
    digest = object()
    if not is_traced(key, program.consts):
        lowered = jax.jit(jax.extend.core.jaxpr_as_fun(program)).lower(key)
        digest = hashlib.sha256(lowered.as_text().encode()).digest(), jax.tree.structure(shapes)
    versions = (jax.tree_util.Partial(_Version.call, _Version(f, digest)) for f in (simulate, fit))
    size, result = max(1, sum(a.size for a in jax.tree.leaves(shapes[0]))), shapes[2]
    markov = result.markov if isinstance(result, Posterior) else not isinstance(result, Inference)
    return Experiment(*versions), default_batch_size(plan, size, markov)
