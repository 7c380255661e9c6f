"""Spatial quantiles of a wide pytree, without joining its leaves."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.core.backend import is_traced, is_tracing
from jaxrobust.core.precision import SPACINGS
from jaxrobust.core.results import Solution
from jaxrobust.core.status import Status, flagged
from jaxrobust.core.threads import blas_for
from jaxrobust.location.conditioning import rescale
from jaxrobust.location.fast import Solver, go_on, is_spent
from jaxrobust.location.restore import ACCURACY
from jaxrobust.location.trees import Tree, common_dtype, on_host
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import select
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.location import Limits, Table, span, span_steps, usual_tolerance
from jaxrobust_kernels.numerics.arrays import Array, Flag, anywhere, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import over_vmaps
from jaxrobust_kernels.plan import choose

Result = TypeVar("Result")

_LEAST_ENTRIES = 2**16  # A smaller copy costs less than compiling another program.
_LEAST_ASPECT = 4  # The columns for each row and direction, from which their span is the smaller.


def applies(tree: Tree, p: float, affine: Any, *others: Any) -> bool:
    """Whether a call is of the kind that is solved leaf by leaf."""
    (n, k), dtype = tree.shape, common_dtype(tree.leaves)
    wide = n * k >= _LEAST_ENTRIES and k >= _LEAST_ASPECT * (n + math.prod(tree.directions))
    if not wide or p != 2 or not (isinstance(affine, bool | np.bool_) and not affine):
        return False
    # Only a matrix keeps the digits of long integers, or of host data that a trace closes over.
    if on_host(tree.leaves):
        return not is_tracing(tree, others) or all(a.itemsize <= 4 for a in tree.leaves)
    return bool(jnp.issubdtype(dtype, jnp.floating)) or dtype.itemsize < 4


def table_of(tree: Tree, *others: Any) -> Table:
    """The leaves, all on the host or all for the device."""
    host, dtype = on_host(tree.leaves) and not is_tracing(tree, others), common_dtype(tree.leaves)
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
    x, u = jax.tree.map(np.asarray if host else jnp.asarray, (tree.leaves, tree.u))
    return Table.of(x, u, np.float64 if host else dtype, choose(tree))


def with_derivatives_of(
    flat: Callable[..., Result], leafwise: Callable[..., Result], *arguments: Any
) -> Result:
    """``leafwise(*arguments)``, or ``flat`` of them where derivatives are asked for."""
    leaves, structure = jax.tree.flatten(arguments)
    traced = {i: a for i, a in enumerate(leaves) if is_traced(a)}

    def call(function: Callable[..., Result], traced: dict[int, Array]) -> Result:
        return function(*jax.tree.unflatten(structure, (traced.get(*a) for a in enumerate(leaves))))

    if not traced:
        return leafwise(*arguments)
    solve = jax.custom_jvp(functools.partial(call, leafwise))
    solve.defjvp(standard_promotion(functools.partial(jax.jvp, functools.partial(call, flat))))
    return solve(traced)


class _Answers(NamedTuple):
    point: span.Combination
    status: Array
    num_steps: Array
    residual: Array


def estimate(
    tree: Tree,
    table: Table,
    weights: Array | None,
    where: Array | None,
    limits: Limits,
    too_tight: bool,
    safeguarded: Solver,
) -> Solution:
    """The solution for a tree's ``table``. ``too_tight`` marks a tolerance beyond its dtype."""
    if is_tracing(table, weights):
        tree.require_finite(where)
        found = _in_one_program(
            table, _scaled(weights, table), limits, tree.directions, safeguarded
        )
    else:
        with one_thread(table):
            rows = surveyed(tree, table, weights, where)
            found = _solve(table, rows, limits, tree.directions, safeguarded)
    leaves, (status, num_steps, residual) = found
    status = flagged(status, np.True_) if too_tight else status
    return Solution(jax.tree.unflatten(tree.structure, leaves), status, num_steps, residual)


def one_thread(table: Table) -> AbstractContextManager[None]:
    """For NumPy's many products of small blocks."""
    return blas_for(table.num_rows**2 * table.width) if namespace(table) is np else nullcontext()


def surveyed(tree: Tree, table: Table, weights: Array | None, where: Array | None) -> span.Survey:
    """The survey of a tree's rows, which also shows any that must be refused."""
    rows = span.survey(table, _scaled(weights, table))
    tree.require_finite(where, None if is_traced(rows) else rows.finite)
    return rows


def _scaled(weights: Array | None, table: Table) -> Array:
    if weights is None:
        return np.ones(table.num_rows)
    return rescale(weights) if isinstance(weights, np.ndarray) else weights


@programs.jit("directions", "safeguarded")
def _in_one_program(
    table: Table, weights: Array, limits: Limits, directions: tuple[int, ...], safeguarded: Solver
) -> tuple[list[Array], list[Array]]:
    return _solve(table, span.survey(table, weights), limits, directions, safeguarded)


def _solve(
    table: Table,
    rows: span.Survey,
    limits: Limits,
    directions: tuple[int, ...],
    safeguarded: Solver,
) -> tuple[list[Array], list[Array]]:
    """The answer's leaves, and its ``_facts``."""
    aims = limits
    if limits.tolerance is None and namespace(table) is np:  # As accurate as a matrix would be.
        aims = limits._replace(tolerance=usual_tolerance(jnp.result_type(float)))
    steps = span_steps.attempt(table, rows, aims)
    first, final = _first_answers(steps, rows, limits)

    def in_span() -> _Answers:
        x, u = span.embed(table, rows)
        start = Solution(_embedded(first.point, x, u), *first[1:])
        found = go_on(safeguarded, x, rows.weights, u, 2.0, limits, start)
        found = jax.device_get(found) if namespace(table) is np else found
        point = span.combination_of(found.value, x, rows.weights)
        return _Answers(point, found.status, found.num_steps, found.residual)

    answers = _unless(final, first, in_span)
    written = span.write(table, rows, answers.point, directions, 1 / SPACINGS)
    return written.leaves, _facts(answers, written.remote, written.rounding, directions)


@anywhere("directions")
def _facts(
    answers: _Answers, remote: Array, rounding: span.Rounding, directions: tuple[int, ...]
) -> list[Array]:
    """A solution's status, steps and residual. Its rounding is judged as that of a matrix is."""
    _, status, num_steps, residual = answers
    status = verdict(status, remote, rounding.step > ACCURACY * rounding.spread)
    residual = residual.astype(float) if isinstance(residual, np.ndarray) else residual
    return [a.reshape(directions) for a in (status, num_steps, residual)]


@anywhere()
def _first_answers(
    steps: span_steps.Steps, rows: span.Survey, limits: Limits
) -> tuple[_Answers, Flag]:
    """The fast path's answers, and whether there is nothing more to try."""
    xp = namespace(steps)
    invalid = xp.isnan(steps.point.stretch) | xp.isnan(rows.weights).any()
    status = xp.where(steps.certified, np.int32(Status.OK), np.int32(Status.NOT_CONVERGED))
    status = xp.where(invalid, np.int32(Status.INVALID_INPUT), status)
    point = span.Combination(
        xp.where(invalid[:, None], xp.nan, steps.point.shares), steps.point.stretch
    )
    answers = _Answers(point, status, steps.num_steps, xp.where(invalid, xp.nan, steps.residual))
    spent = is_spent(steps.num_steps, xp.zeros(()), limits)
    return answers, (steps.certified | invalid).all() | spent


@anywhere()
def _embedded(point: span.Combination, x: Array, u: Array) -> Array:
    return matmul(point.shares, x) + point.stretch[:, None] * u


def _unless(final: Flag, result: Result, redo: Callable[[], Result]) -> Result:
    """``result`` if it is ``final``, and else ``redo()``, which is compiled only if it may run."""
    if not is_traced(final):
        return result if final else redo()
    final = jnp.asarray(final)
    return lax.cond(over_vmaps(~final), lambda: select(final, result, redo()), lambda: result)


def verdict(status: Array, remote: Array, coarse: Array) -> Array:
    """``status``, with what writing the answers out has shown."""
    remote = remote & (status != Status.INVALID_INPUT)
    return namespace(status, remote).where(
        remote, np.int32(Status.OUT_OF_RANGE), flagged(status, coarse)
    )
