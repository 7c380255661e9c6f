"""Sample medians and quantiles."""

from typing import Any

import numpy as np

from jaxrobust import checks
from jaxrobust.location.frame import condition
from jaxrobust.location.restore import restore
from jaxrobust.results import Solution, warn_of_failures
from jaxrobust_kernels.location.estimate import estimate


def median(x: Any, *, weights: Any = None, p: float = 2.0) -> Solution:
    """The lp-median: the point with the least weighted sum of p-norm distances to the rows.

    It is ``quantile`` at ``u = 0``, and has ``value`` of shape ``(k,)``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.median([[0, 0], [2, 0], [0, 2], [900, 900]]).value.round(4)
        array([1., 1.])
    """
    checks.require_aligned(x, weights=weights)
    x, _ = checks.data(x)
    return _solve(x, np.zeros(x.shape[1]), weights, checks.norm_order(p))


def quantile(x: Any, u: Any, *, weights: Any = None, p: float = 2.0) -> Solution:
    """Geometric quantiles: minimise ``sum_i w_i (|x_i - t|_p + <u, x_i - t>)`` over ``t``.

    Where a segment of points does so, the answer is its midpoint. It is differentiable in ``x``,
    ``weights`` and ``u``, in both modes; an answer that sits on a row moves with that row alone.

    Args:
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column.
        u: ``(k,)`` or ``(m, k)`` directions, each with a q-norm below 1, where 1/p + 1/q = 1.
            For one column, ``[2 * a - 1]`` gives the a-quantile.
        weights: ``(n,)``, not negative, on any scale.
        p: The order of the norm, above 1 and finite; static.

    Returns:
        A ``Solution`` whose ``value`` has the shape of ``u``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.quantile([1, 2, 3, 4, 5], [[-0.5], [0.5]]).value
        array([[2.],
               [4.]])
    """
    checks.require_aligned(x, u=u, weights=weights)
    (x, _), p = checks.data(x), checks.norm_order(p)
    return _solve(x, checks.directions(u, x.shape[1], p), weights, p)


def _solve(x: checks.Values, u: checks.Values, weights: Any, p: float) -> Solution:
    frame = condition(x, None if weights is None else checks.weights("weights", weights, len(x)))
    result, spreads = estimate(frame.directions(u), frame.resolution, p)
    value, status = restore(frame, result, spreads)
    warn_of_failures(status, "solves")
    num_steps, residual = result.num_steps, result.residual
    if isinstance(value, np.ndarray):
        num_steps, residual = np.array(num_steps), np.array(residual, np.float64)
    facts = (a.reshape(u.shape[:-1]) for a in (status, num_steps, residual))
    return Solution(value.reshape(u.shape), *facts)
