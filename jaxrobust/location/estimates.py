"""Sample medians and quantiles."""

from typing import Any

import numpy as np

from jaxrobust.core import checks, rows
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.results import Solution, warn_of_failures
from jaxrobust.location.affine import frame_for, problems
from jaxrobust.location.conditioning import Conditioned
from jaxrobust.location.fast import fast_or_else
from jaxrobust.location.restore import restore
from jaxrobust_kernels.location import Result, estimate_quantiles
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.plan import choose

DRAWS_PER_ESTIMATE = 100  # The safeguarded solver costs as much as this many draws.


@explains_lacking
def median(
    x: Any, *, where: Any = None, weights: Any = None, p: float = 2.0, affine: Any = False
) -> Solution:
    """The lp-median: the point with the least weighted sum of p-norm distances to the rows.

    It is ``quantile`` at ``u = 0``, and has ``value`` of shape ``(k,)``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.median([[0, 0], [2, 0], [0, 2], [900, 900]]).value.round(4)
        array([1., 1.])
    """
    return _solve(x, None, where, weights, p, affine)


@explains_lacking
def quantile(
    x: Any, u: Any, *, where: Any = None, weights: Any = None, p: float = 2.0, affine: Any = False
) -> Solution:
    """Geometric quantiles: minimise ``sum_i w_i (|x_i - t|_p + <u, x_i - t>)`` over ``t``.

    Where a segment of points does so, the answer is its midpoint. It is differentiable in ``x``,
    ``weights`` and ``u``, in both modes; an answer that sits on a row moves with that row alone.

    Args:
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column.
        u: ``(k,)`` or ``(m, k)`` directions, each with a q-norm below 1, where 1/p + 1/q = 1.
            For one column, ``[2 * a - 1]`` gives the a-quantile.
        where: ``(n,)`` booleans. A row where it is False is absent, whatever it holds.
        weights: ``(n,)``, not negative, on any scale. Both may name a column of a frame.
        p: The order of the norm, from 1 to infinity; static.
        affine: True makes the answer follow any affine map of the rows. It is then solved along
            the edges between k + 1 well-chosen rows, which take no other part, and are reported
            as ``subset``. Their positions can be given instead, the base row first.

    Returns:
        A ``Solution`` whose ``value`` has the shape of ``u``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.quantile([1, 2, 3, 4, 5], [[-0.5], [0.5]]).value
        array([[2.],
               [4.]])
    """
    checks.require_aligned(x, u=u)
    return _solve(x, checks.numbers("u", u), where, weights, p, affine)


def _solve(x: Any, u: Any, where: Any, weights: Any, p: float, affine: Any) -> Solution:
    x, _, weights, where = rows.weighted_rows(x, weights, where)
    (n, k), p = x.shape, checks.norm_order(p, x.shape[1])
    u = np.zeros(k) if u is None else checks.directions(u, k, p)
    affine = checks.subset(affine, n, k, where)
    x, weights = rows.in_size_class(
        x, weights, DRAWS_PER_ESTIMATE * seconds_per_row(u, p), u, affine
    )
    if 1 < p <= 2 and k > 1 and affine is False:
        return report(fast_or_else(_safeguarded, x, weights, u.reshape(-1, k), p), u)
    return report(_safeguarded(x, weights, u, p, affine), u)


def _safeguarded(
    x: Array, weights: Array | None, u: Array, p: float, affine: Array | bool = False
) -> Solution:
    x, weights, u = rows.constant_if_bad(x, weights, (x, weights, u))
    frame, plan = frame_for(x, weights, p, affine), choose(x, u, weights)
    result, spreads = estimate_quantiles(problems(frame, u, p), frame.resolution, p, plan)
    return restored(frame, result, spreads)


def seconds_per_row(u: Array, p: float) -> float:
    """About what a row adds to one draw at these directions, on a CPU."""
    return u.size * (3e-7 if p == np.inf else 1e-8 if p == 1 or u.shape[-1] == 1 else 3e-9)


def restored(frame: Conditioned, result: Result, spreads: Array | None) -> Solution:
    """Solves at ``m`` directions, in the data's units."""
    value, status = restore(frame, result, spreads)
    return Solution(value, status, result.num_steps, result.residual, frame.subset)


def report(solution: Solution, u: Array) -> Solution:
    """``solution`` in the shape of ``u``, all on the host if its value is. Warns of failures."""
    value, status, num_steps, residual, subset = vars(solution).values()
    warn_of_failures(status, "solves")
    if isinstance(value, np.ndarray):
        status, num_steps, residual = (
            np.array(status),
            np.array(num_steps),
            np.array(residual, float),
        )
    status, num_steps, residual = (a.reshape(u.shape[:-1]) for a in (status, num_steps, residual))
    return Solution(value.reshape(u.shape), status, num_steps, residual, subset)
