"""Run a regression's chains: at once when traced, and otherwise in stages that show progress."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust.core import progress
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.sizes import doubled
from jaxrobust.core.threads import blas_for
from jaxrobust.regression.problem import INTERVAL_COST, in_size_class
from jaxrobust_kernels import regression as kernels
from jaxrobust_kernels.numerics.arrays import namespace
from jaxrobust_kernels.plan import choose, device_for
from jaxrobust_kernels.regression import Draws, Target

# About what one row adds to a step of one chain on a CPU.
_STEP_SECONDS = {"gibbs": 2e-8, "mixture": 5e-8, "nuts": 1e-7}
# Of all chains together. On fewer traced rows, blocks would never repay the time to compile them.
_LEAST_TRACED_ROWS = 2**11
_STAGE_SECONDS, _MOST_STAGES = 2.0, 100
# A stage has room for about so many entries of draws, and for so many draws from each chain.
_STAGE_ENTRIES, _LEAST_DRAWS, _MOST_DRAWS = 2**19, 2**7, 2**10


class Lengths(NamedTuple):
    """The counts that ``sample_regression`` was given."""

    num_chains: int
    num_warmup: int
    num_draws: int


def run_chains(
    key: jax.Array,
    target: Target,
    sampler: str,
    lengths: Lengths,
    traced: bool,
    on_device: bool,
    batch_size: int | None,
    mesh: Mesh | None,
) -> Draws:
    """``(chain, draw)`` arrays, which are fetched to the host unless wanted ``on_device``."""
    num_chains, num_warmup, num_draws = lengths
    total = num_warmup + num_draws
    if not traced:
        row_seconds = num_chains * _seconds_per_row(target, sampler)
        target = in_size_class(target, total * row_seconds)
    plan, device = choose(key, target, mesh=mesh), device_for(key, target, mesh=mesh)
    small = is_traced(target) and num_chains * len(target.y) < _LEAST_TRACED_ROWS
    schedule = None
    if sampler == "gibbs" and not small:
        with blas_for(len(target.w) ** 3):
            schedule = kernels.schedule(target, plan, device)
    given = on_mesh(mesh, (key, target, schedule))
    options: dict[str, Any] = {"sampler": sampler, "plan": plan, "batch_size": batch_size}
    chains = kernels.start(*given, num_chains=num_chains, num_warmup=num_warmup, **options)
    run = functools.partial(kernels.run, *given, num_warmup=np.int32(num_warmup), mesh=mesh)
    if traced:
        return run(chains, until=np.int32(total), capacity=num_draws, most=num_draws, **options)[1]

    entries = num_chains * (len(target.w) + len(target.z) + 2)
    least = min(doubled(num_draws), _LEAST_DRAWS)
    capacity = min(max(_STAGE_ENTRIES // entries, least), _MOST_DRAWS)
    # A block may run past a stage's end. Very many short chains cannot spare the room for that.
    short = num_draws <= capacity < _LEAST_DRAWS
    options |= {"capacity": capacity, "most": capacity if short else None}
    plain_rows = len(target.y) + INTERVAL_COST * (target.length - len(target.y))
    stride = max(int(_STAGE_SECONDS / row_seconds / plain_rows), total // _MOST_STAGES, 1)
    stops = [0]
    while stops[-1] < total:
        stops.append(min(stops[-1] + stride, max(stops[-1], num_warmup) + capacity, total))
    number, parts = 0, []
    for stop in progress.steps(stops[1:], "Sampling"):
        if number >= stop:  # A block has gone past it.
            continue
        chains, draws = run(chains, until=np.int32(stop), **options)
        first, number = max(number, num_warmup), int(chains.number)
        if (made := min(number, total) - first) > 0:
            parts.append(_first(draws if on_device else jax.device_get(draws), made))
    return jax.tree.map(lambda *a: namespace(a).concatenate(a, axis=1), *parts)


def _first(draws: Draws, count: int) -> Draws:
    """Copies, which let a stage's spare room go."""
    return jax.tree.map(lambda a: a[:, :count].copy(), draws)


def _seconds_per_row(target: Target, sampler: str) -> float:
    """In one step of one chain. Ten predictors cost about as much as the errors' density."""
    rounded = 1 if target.half is None else INTERVAL_COST
    return _STEP_SECONDS[sampler] * (rounded + (len(target.w) + len(target.z)) / 10)
