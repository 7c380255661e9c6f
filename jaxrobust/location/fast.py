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
from jaxrobust.core.status import Status
from jaxrobust.location.conditioning import rescale
from jaxrobust.location.restore import ACCURACY
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import redo_unless
from jaxrobust_kernels.location import attempt_quantiles
from jaxrobust_kernels.numerics.arrays import Array, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.reductions import over_vmaps
from jaxrobust_kernels.plan import Kernel, Plan, choose

_MARGIN = 4  # Between a median distance from the answer and the spread that ``restore`` would use.
_MAX_OFFSET = 16  # In spreads, from the origin about which data were rounded.

Solver = Callable[[Array, Array | None, Array, float], Solution]
"""From rows, their weights, ``(m, k)`` directions and p."""


def fast_or_else(
    safeguarded: Solver, x: Array, weights: Array | None, u: Array, p: float
) -> Solution:
    """The fast path's solution if it is certified at all directions, or else ``safeguarded``'s."""
    plan, scaled = choose(x, u, weights), weights
    if isinstance(weights, np.ndarray):
        scaled = rescale(weights)
    if is_tracing(x, weights, u):
        if isinstance(x, np.ndarray):  # Conditioning is what keeps their digits.
            return safeguarded(x, weights, u, p)
        return _in_one_program(x, scaled, u, safeguarded, p, plan)
    if isinstance(x, np.ndarray):
        solution = _on_host(x, scaled, u, p, plan)
        return safeguarded(x, weights, u, p) if solution is None else solution
    solution, certified, precise = _attempt(x, scaled, u, None, p, plan)
    return solution if all(jax.device_get((certified, precise))) else safeguarded(x, weights, u, p)


def _on_host(
    x: NDArray[Any], weights: Array | None, u: Array, p: float, plan: Plan
) -> Solution | None:
    """Round the rows about the median of three or, if outliers have moved that, a first answer."""
    rounded = np.empty(x.shape, jnp.result_type(float))
    a, b, c = x[np.array([1, 3, 5]) * len(x) // 6]
    origin = np.clip(a, np.minimum(b, c), np.maximum(b, c))
    with np.errstate(all="ignore"):
        for _ in range(2):
            np.subtract(x, origin, out=rounded, casting="unsafe")
            spacing = np.spacing(abs(origin)).astype(rounded.dtype)
            found, certified, precise = jax.device_get(
                _attempt(rounded, weights, u, spacing, p, plan)
            )
            if not certified:
                break
            value = origin + found.value
            if precise:
                return dataclasses.replace(found, value=value)
            origin = value[0]
    return None


@programs.jit("p", "plan")
def _attempt(
    x: Array, weights: Array | None, u: Array, spacing: Array | None, p: float, plan: Plan
) -> tuple[Solution, jax.Array, jax.Array]:
    """A solution, whether it is certified, and whether the dtypes are clearly fine enough for it.

    Host data come less an origin, and with the ``spacing`` of float64 there.
    """
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    dtype = jnp.promote_types(x.dtype, jnp.float32) if floating else jnp.result_type(float)
    rows = operand(x.astype(dtype))
    masses = jnp.ones(len(x), dtype) if weights is None else rescale(operand(weights.astype(dtype)))
    found = attempt_quantiles(rows, masses, operand(u.astype(dtype)), p, plan)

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
    status = jnp.full(len(u), Status.OK.value, jnp.int32)
    solution = Solution(found.value, status, found.num_steps, found.residual)
    return solution, found.certified.all(), precise


@programs.jit("safeguarded", "p", "plan")
def _in_one_program(
    x: Array, weights: Array | None, u: Array, safeguarded: Solver, p: float, plan: Plan
) -> Solution:
    """Both solvers. Under ``vmap``, only the members that fail pay for the second."""

    def slowly(x: Array, weights: Array | None, u: Array) -> Solution:
        return safeguarded(x, weights, u, p)

    def widths(members: int) -> tuple[int]:
        return (plan.widths(Kernel.NEWTON, x.size * len(u), members, None, sparse=True)[0],)

    @jax.custom_jvp
    def solve(*problem: Any) -> Solution:
        solution, certified, precise = _attempt(*problem, None, p, plan)
        return redo_unless(certified & precise, solution, slowly, problem, widths)

    # Derivatives are taken in the conditioned frame.
    solve.defjvp(functools.partial(jax.jvp, slowly))
    return solve(x, weights, u)
