"""Certified solutions of many problems, by the safeguarded solver."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import drain_pooled
from jaxrobust_kernels.location import line, newton
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.location.problem import Problem, Problems, is_valid
from jaxrobust_kernels.numerics.norms import dual_norm, reach
from jaxrobust_kernels.numerics.reductions import some
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.status import Outcome


class Result(NamedTuple):
    """Solutions in conditioned coordinates, stacked along leading axes.

    Attributes:
        rows: Two rows whose midpoint is exactly the solution, or ``newton.NO_ROW`` twice. At
            p = 1 each column has its own: the k lower rows, then the k upper ones.
    """

    value: Array
    rows: Array
    status: Array
    num_steps: Array
    residual: Array

    @staticmethod
    def of(packed: newton.Packed) -> "Result":
        """The outcome of finished Newton solves."""
        states = packed.unpack()
        row = jnp.where(states.mode == newton.Mode.AT_ROW, states.row, newton.NO_ROW)
        failure = jnp.where(
            jnp.isnan(states.residual), Outcome.INVALID_INPUT, Outcome.NOT_CONVERGED
        )
        status = jnp.where(states.converged, Outcome.OK, failure).astype(jnp.int32)
        rows = jnp.stack([row, row], axis=-1)
        return Result(states.value, rows, status, states.num_steps, states.residual)


def entries(source: Problems) -> int:
    """What one of a source's problems counts for in a batch."""
    return jax.eval_shape(source.problem, jnp.int32(0)).x.size


def begin(
    values: Array,
    distance: Array,
    pending: Array,
    certified: Array | bool = False,
    rows: Array | int = newton.NO_ROW,
) -> newton.Packed:
    """Stacked states at ``values``, about ``distance`` from their answers.

    Those not ``pending`` are done from the start: converged if ``certified``, which may be
    on ``rows``, and else invalid.
    """
    mode = jnp.where(rows == newton.NO_ROW, newton.Mode.CONVERGED, newton.Mode.AT_ROW)
    mode = jnp.where(certified, mode, newton.Mode.STOPPED)
    mode = jnp.where(pending, newton.Mode.SEARCHING, mode).astype(jnp.int32)
    states = jax.vmap(newton.init, (0, None))(values, 0.1 * distance)
    return states._replace(mode=mode, row=jnp.full_like(mode, rows)).pack()


def finish(
    source: Problems,
    states: newton.Packed,
    lengths: Array,
    p: float,
    plan: Plan,
    batch_size: int | None = None,
    sparse: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> newton.Packed:
    """Run the safeguarded solver on every problem whose state is not ``done``."""
    size, kernel = entries(source), Kernel.NEWTON if sparse else Kernel.NEWTON_FOR_ALL
    return drain_pooled(
        lambda inputs, index: (inputs[0].problem(index), *inputs[1:]),
        lambda state, job: _step(state, *job, p),
        (source, lengths, limits),
        states,
        lambda total: plan.widths(kernel, size, total, batch_size, sparse),
    )


@programs.jit("p")  # So that it is traced once for all widths.
def _step(
    state: newton.Packed, problem: Problem, lengths: Array, limits: Limits, p: float
) -> newton.Packed:
    return newton.step(state.unpack(), problem, lengths, p, limits).pack()


def on_line(source: Problems, index: Array, resolution: Array, p: float) -> tuple[Result, Array]:
    """A problem's answer if it is the problem of a line, and whether it is."""
    problem = source.problem(index)
    rows, applies = line.solve(problem, resolution, p)
    return _exact(problem, problem.x[:, rows].mean(axis=1), rows, p), applies


def by_column(problem: Problem) -> Result:
    """The answer at p = 1, where each column is the problem of a line."""
    rows = jax.vmap(line.segment, (0, None, 0))(*problem)
    value = jnp.take_along_axis(problem.x, rows, axis=1).mean(axis=1)
    return _exact(problem, value, rows.T.ravel(), 1)


def _exact(problem: Problem, value: Array, rows: Array, p: float) -> Result:
    status = jnp.where(is_valid(problem, p), Outcome.OK, Outcome.INVALID_INPUT).astype(jnp.int32)
    return Result(value, rows, status, jnp.int32(0), jnp.zeros((), value.dtype))


def flag(result: Result, valid: Array, x: Array, u: Array, p: float) -> Result:
    """Mark answers to invalid problems with NaN, and those that the dtype cannot vouch for."""
    dtype = result.value.dtype
    invalid = ~valid | (result.status == Outcome.INVALID_INPUT)
    # Shortening a row turns it, as seen from the answer, by their ratio of distances.
    horizon = reach(dtype) * jnp.where(some(jnp.abs(x) > reach(dtype) / 2), 1e-5, 0.1)
    remote = jnp.max(jnp.abs(result.value), axis=-1) > horizon
    # The answer runs off to infinity as u nears the sphere, and takes u's rounding with it.
    grazing = (1 - dual_norm(u, p) < 1000 * jnp.finfo(dtype).eps) & (result.rows[..., 0] < 0)
    status = jnp.where(grazing, Outcome.LOW_PRECISION, result.status)
    status = jnp.where(remote, Outcome.OUT_OF_RANGE, status)
    status = jnp.where(invalid, Outcome.INVALID_INPUT, status)
    return result._replace(
        value=jnp.where(invalid[..., None], jnp.nan, result.value),
        rows=jnp.where(invalid[..., None], newton.NO_ROW, result.rows),
        status=status.astype(jnp.int32),
        residual=jnp.where(invalid, jnp.nan, result.residual),
    )
