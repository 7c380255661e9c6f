"""Estimates at 1 < p <= 2 by the fast path, and by the safeguarded solver only where that fails.

Conditioning alone would cost more than the whole fast path, so it too waits for a failure.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxrobust.core.backend import is_tracing
from jaxrobust.core.precision import SPACINGS
from jaxrobust.core.results import Solution
from jaxrobust.core.status import Status, flagged
from jaxrobust.location.conditioning import rescale, working_dtype
from jaxrobust.location.restore import ACCURACY
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import redo_unless
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.location import Limits, attempt_quantiles
from jaxrobust_kernels.numerics.arrays import Array, Flag, anywhere, each, namespace, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.numerics.reductions import over_vmaps
from jaxrobust_kernels.plan import Kernel, Plan, choose

_MARGIN = 4  # Between a median distance from the answer and the spread that ``restore`` would use.
_MAX_OFFSET = 16  # In spreads, from the origin about which data were rounded.
_ORIGIN_ROWS = 1024

Solver = Callable[[Array, Array | None, Array, float, Limits], Solution]
"""From rows, their weights, ``(m, k)`` directions, p and limits."""


def fast_or_else(
    safeguarded: Solver, x: Array, weights: Array | None, u: Array, p: float, limits: Limits
) -> Solution:
    """The fast path's solution if it is certified at all directions, or else ``safeguarded``'s.

    The two share ``max_steps``, and the second is not started once those are spent.
    """
    plan, scaled = choose(x, u, weights), weights
    if isinstance(weights, np.ndarray):
        scaled = rescale(weights)
    if is_tracing(x, weights, u):
        if isinstance(x, np.ndarray):  # Conditioning is what keeps their digits.
            return safeguarded(x, weights, u, p, limits)
        return _in_one_program(x, scaled, u, limits, safeguarded, p, plan)
    if isinstance(x, np.ndarray):
        first, accepted = _on_host(x, scaled, u, p, plan, limits)
    else:
        first, *tests = _attempt(x, scaled, u, None, limits, p, plan)
        accepted = all(jax.device_get(tests))
    if accepted or is_spent(first.num_steps, first.value, limits):
        return first
    return go_on(safeguarded, x, weights, u, p, limits, first)


def go_on(
    safeguarded: Solver,
    x: Array,
    weights: Array | None,
    u: Array,
    p: float,
    limits: Limits,
    first: Solution,
) -> Solution:
    """Solve with the steps that the ``first`` try has left. If they run out, it may be better."""
    second = safeguarded(x, weights, u, p, limits.after(first.num_steps))
    if limits.max_steps is None:
        return second
    if isinstance(x, np.ndarray):
        weights, u, first, second = jax.device_get((weights, u, first, second))
    return _better(x, weights, u, first, second, limits.max_steps, p)


@anywhere("p")
def _better(
    x: Array,
    weights: Array | None,
    u: Array,
    first: Solution,
    second: Solution,
    max_steps: Any,
    p: float,
) -> Solution:
    """``second``, with the value of ``first`` where it is unfinished and has a higher objective."""
    xp = namespace(x, first, second)
    shares = xp.ones(len(x), second.value.dtype) if weights is None else weights / weights.max()
    nearness = xp.finfo(second.value.dtype).eps ** 0.5

    def is_higher(job: tuple[Any, Any, Any]) -> Array:
        start, end, direction = job
        length = norm(end - start, p)
        move, d = (end - start) / length, x - start[None]
        # Remote rows are moved in, or the change in their distance would be lost in its rounding.
        d = d / xp.maximum(length, nearness * norm(d, p))[:, None]
        changes = norm(d - move[None], p) - norm(d, p) - (direction * move).sum()
        return (shares * changes).sum() > 0

    jobs = first.value, second.value, u
    higher = each(is_higher, jobs) if xp is np else lax.map(is_higher, jobs)
    kept = higher & (second.status == Status.NOT_CONVERGED)
    return Solution(
        xp.where(kept[:, None], first.value, second.value),
        second.status,
        xp.minimum(first.num_steps + second.num_steps, max_steps),
        xp.where(kept, first.residual, second.residual),
    )


def is_spent(num_steps: Array, values: Array, limits: Limits) -> Flag:
    """Whether a first try has taken all of ``max_steps``, and so its finite ``values`` stand."""
    if limits.max_steps is None:
        return np.False_
    return (num_steps.max() >= limits.max_steps) & namespace(values).isfinite(values).all()


def _on_host(
    x: NDArray[Any], weights: Array | None, u: Array, p: float, plan: Plan, limits: Limits
) -> tuple[Solution, bool]:
    """A solution and whether it is accepted.

    The rows are rounded about an origin or, if that was far from them, about a first answer.
    """
    rounded, taken = np.empty(x.shape, jnp.result_type(float)), np.zeros(len(u), np.int32)
    origin = _origin(x, weights, limits)
    with np.errstate(all="ignore"):
        for _ in range(2):
            np.subtract(x, origin, out=rounded, casting="unsafe")
            spacing = np.spacing(abs(origin)).astype(rounded.dtype)
            found, certified, precise = jax.device_get(
                _attempt(rounded, weights, u, spacing, limits.after(taken), p, plan)
            )
            if limits.max_steps is not None:
                taken = taken + found.num_steps
                found = dataclasses.replace(found, num_steps=taken)
            found = dataclasses.replace(found, value=origin + found.value)
            if precise or not certified or is_spent(taken, found.value, limits):
                break
            origin = found.value[0]
    return found, bool(certified and precise)


def _origin(x: NDArray[Any], weights: Array | None, limits: Limits) -> NDArray[Any]:
    """The median of three rows or, if there may be no second try, a row of median size."""
    if limits.max_steps is None:
        a, b, c = x[np.array([1, 3, 5]) * len(x) // 6]
        return np.clip(a, np.minimum(b, c), np.maximum(b, c))
    present = np.arange(len(x)) if weights is None else np.flatnonzero(weights)
    some = x[present[:: -(-len(present) // _ORIGIN_ROWS)]]
    return some[np.argsort(abs(some).max(axis=1))[(len(some) - 1) // 2]]


@programs.jit("p", "plan")
def _attempt(
    x: Array,
    weights: Array | None,
    u: Array,
    spacing: Array | None,
    limits: Limits,
    p: float,
    plan: Plan,
) -> tuple[Solution, jax.Array, jax.Array]:
    """A solution, whether it is certified, and whether the dtypes are clearly fine enough for it.

    Host data come less an origin, and with the ``spacing`` of float64 there.
    """
    floating, dtype = jnp.issubdtype(x.dtype, jnp.floating), working_dtype(x)
    rows = operand(x.astype(dtype))
    masses = jnp.ones(len(x), dtype) if weights is None else rescale(operand(weights.astype(dtype)))
    found = attempt_quantiles(rows, masses, operand(u.astype(dtype)), p, plan, limits)

    # Each column must be wide beside the answer's rounding, unless that is immaterial.
    steps = jnp.finfo(dtype).eps * abs(found.value) if spacing is None else spacing[None]
    immaterial = _MARGIN * x.shape[1] ** 0.5 * steps < ACCURACY * found.distance[:, None]
    widths = jnp.where(immaterial, 0, _MARGIN * SPACINGS * steps)
    if spacing is not None or not floating:
        widths = jnp.maximum(widths, abs(found.value) / _MAX_OFFSET)

    def is_wide(job: tuple[jax.Array, jax.Array]) -> jax.Array:
        beyond = abs(rows - job[0][None]) >= job[1][None]
        return jnp.all(matmul(masses, beyond.astype(dtype)) > masses.sum() / 2)

    precise = lax.cond(
        over_vmaps(jnp.any(widths > 0)),
        lambda: lax.map(is_wide, (found.value, widths)).all(),
        lambda: jnp.array(True),
    )
    status: Array = jnp.full(len(u), Status.OK.value, jnp.int32)
    if limits.max_steps is not None:
        status = flagged(status, ~(found.certified & precise), Status.NOT_CONVERGED)
    solution = Solution(found.value, status, found.num_steps, found.residual)
    return solution, found.certified.all(), precise


@programs.jit("safeguarded", "p", "plan")
def _in_one_program(
    x: Array,
    weights: Array | None,
    u: Array,
    limits: Limits,
    safeguarded: Solver,
    p: float,
    plan: Plan,
) -> Solution:
    """Both solvers. Under ``vmap``, only the members that fail pay for the second."""

    def slowly(x: Array, weights: Array | None, u: Array, limits: Limits) -> Solution:
        return safeguarded(x, weights, u, p, limits)

    def second(
        x: Array, weights: Array | None, u: Array, limits: Limits, first: Solution
    ) -> Solution:
        return go_on(safeguarded, x, weights, u, p, limits, first)

    def widths(members: int) -> tuple[int]:
        return (plan.widths(Kernel.NEWTON, x.size * len(u), members, None, sparse=True)[0],)

    @jax.custom_jvp
    def solve(x: Array, weights: Array | None, u: Array, limits: Limits) -> Solution:
        first, certified, precise = _attempt(x, weights, u, None, limits, p, plan)
        final = (certified & precise) | is_spent(first.num_steps, first.value, limits)
        if limits.max_steps is None:
            return redo_unless(final, first, slowly, (x, weights, u, limits), widths)
        return redo_unless(final, first, second, (x, weights, u, limits, first), widths)

    # Derivatives are taken in the conditioned frame.
    solve.defjvp(standard_promotion(functools.partial(jax.jvp, slowly)))
    return solve(x, weights, u, limits)
