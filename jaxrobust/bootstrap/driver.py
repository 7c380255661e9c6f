"""The driver of every Bayesian bootstrap: checks, size classes, meshes, statuses and the result."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap import measure as measures
from jaxrobust.bootstrap.functional import Functional, Prepared
from jaxrobust.bootstrap.prior import checked_process
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks, progress, rows, sizes
from jaxrobust.core.backend import host_float64, is_traced, on_mesh, placed_like, refuse_derivatives
from jaxrobust.core.options import ROW_OPTIONS, from_columns
from jaxrobust.core.results import Posterior, warn_of_failures
from jaxrobust.core.status import Status, worst
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import constant_unless, share_out
from jaxrobust_kernels.numerics.arrays import Array, Flag, held, stack
from jaxrobust_kernels.plan import Plan, choose
from jaxrobust_kernels.random.measure import RandomMeasure

_ROWS_PER_ATOM = 4  # Every draw makes its own atoms, so each costs as much as several rows.
_LEAST_SECONDS = 1e-8  # That a row adds to a draw on a CPU, for a functional of unknown cost.
_DRAWS_OVER_SETUP = 10  # In a block of a long job, which repeats the setup.
_ACCELERATOR_SPEED = 100  # Over a CPU. It is a guess, and only sets how many blocks a long job has.


def sample_functional(key: Any, functional: Functional, data: Any, options: Options) -> Posterior:
    """The posterior of ``functional`` under the random measure that ``options`` describe."""
    return sample_observed(*observe(key, functional, data, options))


def observe(
    key: Any, functional: Functional, data: Any, options: Options
) -> tuple[Functional, Sample]:
    """Check all of a call's arguments. Bad traced ones get no gradient, and are marked."""
    data, by_row = from_columns(data, **dict(zip(ROW_OPTIONS, options, strict=False)))
    checks.require_all_aligned(data, **by_row)
    key, where = checks.key(key), checks.mask(by_row.pop("where"))
    data, names = functional.read(data, where)
    arrays, structure = jax.tree.flatten(data)
    n, width = len(arrays[0]), sum(math.prod(a.shape[1:]) for a in arrays)
    measure = measures.checked_measure(key, n, where, **by_row)
    prior = checked_process(options.prior, measure.seed, width, functional.row)
    measure, options = dataclasses.replace(measure, prior=prior), _checked_options(options, n)

    arrays, where = rows.without_absent(arrays, where, measure.masses)
    valid = measures.is_valid(measure) & (np.True_ if where is None else where.any())
    for array in filter(is_traced, arrays):
        valid &= jnp.isfinite(array).all()

    def guarded(tree: Any) -> Any:
        if functional.without_derivative:
            tree = refuse_derivatives(functional.without_derivative, tree)
        return on_mesh(options.mesh, constant_unless(valid, tree) if is_traced(valid) else tree)

    data, measure = guarded((jax.tree.unflatten(structure, arrays), measure))
    traced = is_traced(data, measure, vars(functional))  # Under jit the seed is always a tracer.
    return functional.map(guarded), Sample(data, names, measure, where, n, valid, traced, options)


def _checked_options(options: Options, n: int) -> Options:
    num_draws, size = checks.positive_integer("num_draws", options.num_draws), options.batch_size
    checks.require_size("num_draws", num_draws)
    if size is not None:
        size = checks.positive_integer("batch_size", size)
        checks.require_size("batch_size times the number of rows", min(size, num_draws) * n)
    return options._replace(num_draws=num_draws, batch_size=size)


def sample_observed(functional: Functional, sample: Sample) -> Posterior:
    """The posterior of a checked sample, which is padded to its size class if it can be."""
    (entries, seconds, _), n = functional.cost(sample), sample.num_rows
    checks.require_size("num_draws times the size of one draw", sample.options.num_draws * entries)
    if sample.traced or not seconds:
        seconds = None
    elif size := sizes.padded_rows(n, seconds * sample.options.num_draws):
        sample = sample.take(*rows.padding(sample.present, n, size), n)
    posterior = run(functional, sample, seconds)
    warn_of_failures(posterior.status, "draws")
    return posterior


class Task(NamedTuple):
    """A prepared sample, its measure as the kernels take it, and the facts of its model."""

    sample: Sample
    prepared: Prepared
    measure: RandomMeasure
    facts: dict[str, Any]


def run(functional: Functional, sample: Sample, seconds: float | None = None) -> Posterior:
    """Prepare, solve and restore."""
    task = prepare(functional, sample)
    return restore(functional, task, solve(functional, [task], seconds, alone=True))


def prepare(functional: Functional, sample: Sample) -> Task:
    """Condition a sample, and count what it is worth."""
    sample = sample._replace(measure=measures.normalised(sample.measure))
    prepared = functional.prepare(sample)
    if prepared.measure.factors is not sample.measure.factors:  # Rows have been set aside.
        prepared = prepared._replace(measure=measures.normalised(prepared.measure))
    count, effective = measures.count_observations(prepared.measure)
    weighted = sample.options.weights is not None and effective is None
    facts = {
        "num_observations": count,
        "num_effective": effective,
        "num_decisive": measures.count_decisive(prepared.measure) if weighted else None,
        "concentration": np.float64(0) + held(prepared.measure.concentration),
    }
    size = count if effective is None else effective
    return Task(sample, prepared, measures.in_dtype(prepared.measure, prepared.dtype, size), facts)


def solve(
    functional: Functional, tasks: list[Task], seconds: float | None, *, alone: bool = False
) -> list[tuple[Any, Any]]:
    """Set the device to work on one task, or on several side by side, whose results are stacked.

    Given a row's ``seconds``, a small job runs in whole blocks, each with an estimate. A long job
    that is ``alone`` runs in equal blocks too, so that it can show progress and be interrupted.
    """
    (sample, prepared, measure, _), stacked = tasks[0], len(tasks) > 1
    *_, num_draws, batch_size, mesh = sample.options
    n, atoms = measure.num_rows, measure.prior.num_atoms * _ROWS_PER_ATOM if measure.prior else 0
    inputs = prepared.job, measure
    if stacked:
        inputs = stack([(task.prepared.job, task.measure) for task in tasks])
    with _in_dtype(prepared):
        inputs = on_mesh(mesh, inputs)
        plan, count = choose(inputs, mesh=mesh).split(len(tasks)), num_draws
        per_draw, followed = (seconds or _LEAST_SECONDS) * (n + atoms), alone and not sample.traced
        small = seconds and sizes.draws_in_blocks(count, plan.block_size, n, per_draw)
        if small:
            count = plan.block_size
        elif followed:
            devices = 1 if mesh is None else mesh.size
            least = max(plan.block_size, _DRAWS_OVER_SETUP * functional.cost(sample).setup)
            speed = devices * (_ACCELERATOR_SPEED if plan.accelerator else 1)
            count = sizes.long_job_block(num_draws, devices * least, num_draws * per_draw / speed)
        static = functional.solve, stacked, count, plan, batch_size, mesh
        firsts = np.arange(0, num_draws, count, dtype=np.int32)
        if len(firsts) == 1 or not followed or (small and not progress.is_wanted()):
            return [_solve(inputs, first, *static) for first in firsts]
        blocks = [
            jax.block_until_ready(_solve(inputs, first, *static))
            for first in progress.steps(list(firsts), "Draws")
        ]
        if small or (prepared.on_host and not is_traced(blocks)):
            return blocks
        return [(_joined([draws for draws, _ in blocks], num_draws), blocks[0][1])]


@programs.jit("count")
def _joined(parts: list[Any], count: int) -> Any:
    return jax.tree.map(lambda *a: jnp.concatenate(a)[:count], *parts)


def _in_dtype(prepared: Prepared) -> contextlib.AbstractContextManager[Any]:
    return host_float64() if prepared.dtype == np.float64 else contextlib.nullcontext()


@programs.jit("kernel", "stacked", "count", "plan", "batch_size", "mesh")
def _solve(
    inputs: tuple[Any, RandomMeasure],
    first: Any,
    kernel: Callable[..., tuple[Any, Any]],
    stacked: bool,
    count: int,
    plan: Plan,
    batch_size: int | None,
    mesh: Mesh | None,
) -> tuple[Any, Any]:
    def part(
        inputs: tuple[Any, RandomMeasure, Any], offset: jax.Array, share: int
    ) -> tuple[Any, Any]:
        job, measure, first = inputs
        measure = dataclasses.replace(measure, first=first + offset)
        return kernel(job, measure, share, plan, batch_size)

    def one(job: Any, measure: RandomMeasure) -> tuple[Any, Any]:
        return share_out(part, (job, measure, first), count, mesh)

    return (jax.vmap(one) if stacked else one)(*inputs)


def restore(functional: Functional, task: Task, blocks: list[tuple[Any, Any]]) -> Posterior:
    """Wait for a task's draws, and make its posterior."""
    (sample, prepared, measure, facts), (draws, estimate) = task, blocks[0]
    num_draws, first = sample.options.num_draws, jax.tree.leaves(draws)[0]
    prepared = prepared._replace(on_host=prepared.on_host and not is_traced(blocks))
    if prepared.on_host or len(first) != num_draws or isinstance(first, np.ndarray):
        # Joining and cutting on the device would compile a program for each number of draws.
        parts = (block[0] for block in blocks)
        draws = jax.tree.map(lambda *a: np.concatenate([*map(np.asarray, a)])[:num_draws], *parts)
        estimate, context = jax.device_get((estimate, prepared.context))
        prepared = prepared._replace(context=context)
    # A user's function that closes over a tracer has made traced float64 draws of host data.
    with _in_dtype(prepared) if is_traced(blocks) else contextlib.nullcontext():
        draws, status, model, axes = functional.restore(sample, prepared, draws, estimate)
    status, model = worst(status.reshape(num_draws, -1), 1), dataclasses.replace(model, **facts)
    posterior = Posterior(draws, status, model, 1, sample.num_rows, sample.names, axes)
    like = first if isinstance(first, jax.Array) else measure.seed
    deliver = _on_host if prepared.on_host else functools.partial(_on_device, prepared.dtype, like)
    posterior = jax.tree.map(deliver, posterior)
    return _voided_unless(sample.valid, posterior) if is_traced(sample.valid) else posterior


def _on_host(array: Array) -> Array:
    return np.array(array, np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else None)


def _on_device(dtype: Any, like: jax.Array, array: Array) -> Array:
    """Floats from the host take the dtype of the solve."""
    if not isinstance(array, jax.Array):
        array = np.asarray(array, dtype if array.dtype.kind == "f" else None)
        array = jnp.asarray(array) if is_traced(like) else placed_like(array, like)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _voided_unless(valid: Flag, posterior: Posterior) -> Posterior:
    def void(a: Array) -> Array:
        return jnp.where(valid, a, jnp.nan) if jnp.issubdtype(a.dtype, jnp.inexact) else a

    model = posterior.model
    draws, estimate = jax.tree.map(void, (posterior.draws, model.estimate))
    status, its_status = jax.tree.map(
        lambda a: jnp.where(valid, a, np.int32(Status.INVALID_INPUT)),
        (posterior.status, model.estimate_status),
    )
    model = dataclasses.replace(model, estimate=estimate, estimate_status=its_status)
    return dataclasses.replace(posterior, draws=draws, status=status, model=model)
