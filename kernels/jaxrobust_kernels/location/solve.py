"""Certified solutions of many problems, by the safeguarded solver."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import drain, on_cpu, select
from jaxrobust_kernels.location import line, newton
from jaxrobust_kernels.location.measures import Directions
from jaxrobust_kernels.location.problem import Source, dual_norm, is_valid, reach
from jaxrobust_kernels.status import Status


class Result(NamedTuple):
    """Solutions in conditioned coordinates, stacked along leading axes.

    Attributes:
        rows: Two rows whose midpoint is exactly the solution, or ``newton.NO_ROW`` twice.
    """

    value: Array
    rows: Array
    status: Array
    num_steps: Array
    residual: Array


def default_batch_size(source: Source) -> int:
    """How many of a source's problems the safeguarded solver should hold at once."""
    x = jax.eval_shape(source.problem, jnp.int32(0)).x
    return max(1, min(128, 2**16 // x.size) if on_cpu() else 2**23 // x.size)


def finish(
    source: Source, states: newton.State, lengths: Array, p: float, batch_size: int
) -> Result:
    """Run the safeguarded solver on every problem whose state is not ``done``."""

    def load(indices: Array, batch: newton.State):  # type: ignore[no-untyped-def]
        problems = jax.vmap(source.problem)(indices)
        step = jax.vmap(lambda state, problem: newton.step(state, problem, lengths, p))
        return batch, lambda batch: step(batch, problems)

    states = drain(load, states, batch_size)
    row = jnp.where(states.at_row, states.row, newton.NO_ROW)
    status = jnp.select(
        [states.converged, jnp.isnan(states.residual)],
        [Status.OK, Status.INVALID_INPUT],
        Status.NOT_CONVERGED,
    )
    rows = jnp.stack([row, row], axis=-1)
    return Result(states.value, rows, status.astype(jnp.int32), states.num_steps, states.residual)


def on_line(source: Source, index: Array, resolution: Array, p: float) -> tuple[Result, Array]:
    """A problem's answer if it is the problem of a line, and whether it is."""
    problem = source.problem(index)
    rows, applies = line.solve(problem, resolution, p)
    value = problem.x[:, rows].mean(axis=1)
    status = jnp.where(is_valid(problem, p), Status.OK, Status.INVALID_INPUT).astype(jnp.int32)
    return Result(value, rows, status, jnp.int32(0), jnp.zeros((), value.dtype)), applies


def flag(result: Result, valid: Array, x: Array, u: Array, p: float) -> Result:
    """Mark answers to invalid problems with NaN, and those that the dtype cannot vouch for."""
    dtype = result.value.dtype
    invalid = ~valid | (result.status == Status.INVALID_INPUT)
    # Shortening a row turns it, as seen from the answer, by their ratio of distances.
    horizon = reach(dtype) * jnp.where(jnp.max(jnp.abs(x)) > reach(dtype) / 2, 1e-5, 0.1)
    remote = jnp.max(jnp.abs(result.value), axis=-1) > horizon
    # The answer runs off to infinity as u nears the sphere, and takes u's rounding with it.
    grazing = (1 - dual_norm(u, p) < 1000 * jnp.finfo(dtype).eps) & (result.rows[..., 0] < 0)
    status = jnp.select(
        [invalid, remote, grazing],
        [Status.INVALID_INPUT, Status.OUT_OF_RANGE, Status.LOW_PRECISION],
        result.status,
    )
    return result._replace(
        value=jnp.where(invalid[..., None], jnp.nan, result.value),
        rows=jnp.where(invalid[..., None], newton.NO_ROW, result.rows),
        status=status.astype(jnp.int32),
        residual=jnp.where(invalid, jnp.nan, result.residual),
    )


def solve_directions(source: Directions, lengths: Array, resolution: Array, p: float) -> Result:
    """The quantile at each of a source's directions."""
    indices, batch_size = jnp.arange(len(source.u)), default_batch_size(source)
    result, collinear = lax.map(lambda i: on_line(source, i, resolution, p), indices, batch_size=batch_size)
    valid = result.status == Status.OK
    if len(source.x) > 1:
        start = jnp.zeros_like(source.u)
        states = jax.vmap(newton.init, (0, None))(start, 0.1 * jnp.max(lengths))
        states = states._replace(done=collinear | ~valid)
        result = select(collinear, result, finish(source, states, lengths, p, batch_size))
    return flag(result, valid, source.x, source.u, p)
