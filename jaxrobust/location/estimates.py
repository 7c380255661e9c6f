"""Sample medians and quantiles."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from jaxrobust.core import checks, rows
from jaxrobust.core.backend import host_float64, is_tracing
from jaxrobust.core.options import explains_lacking, from_columns
from jaxrobust.core.results import Solution, warn_of_failures
from jaxrobust.location import leafwise, trees
from jaxrobust.location.affine import frame_for, problems
from jaxrobust.location.conditioning import Conditioned, working_dtype
from jaxrobust.location.fast import fast_or_else
from jaxrobust.location.restore import ACCURACY, restore
from jaxrobust.location.tolerances import attainable, checked_limits, flag_unattainable
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.location import Limits, Result, estimate_quantiles
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.plan import choose

DRAWS_PER_ESTIMATE = 100  # The safeguarded solver costs as much as this many draws.


@any_mode
@explains_lacking
def median(
    x: Any,
    *,
    where: Any = None,
    weights: Any = None,
    p: float = 2.0,
    affine: Any = False,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """The lp-median: the point with the least weighted sum of p-norm distances to the rows.

    It is ``quantile`` at ``u = 0``, and has ``value`` of shape ``(k,)``, or like a pytree's row.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.median([[0, 0], [2, 0], [0, 2], [900, 900]]).value.round(4)
        array([1., 1.])
        >>> jaxrobust.median({"a": [0, 2, 0, 900], "b": [0, 0, 2, 900]}).value["b"].round(4)
        np.float64(1.0)
    """
    return _solve(x, None, where, weights, p, affine, checked_limits(tolerance, max_steps))


@any_mode
@explains_lacking
def quantile(
    x: Any,
    u: Any,
    *,
    where: Any = None,
    weights: Any = None,
    p: float = 2.0,
    affine: Any = False,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Geometric quantiles: minimise ``sum_i w_i (|x_i - t|_p + <u, x_i - t>)`` over ``t``.

    Where a segment of points does so, the answer is its midpoint. It is differentiable in ``x``,
    ``weights`` and ``u``, in both modes; an answer that sits on a row moves with that row alone.

    Args:
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column. Or any other
            pytree whose leaves share a leading axis of n rows, with k entries in each row.
        u: ``(k,)`` or ``(m, k)`` directions, each with a q-norm below 1, where 1/p + 1/q = 1.
            For one column, ``[2 * a - 1]`` gives the a-quantile. For a pytree it may also be like
            one row, or like m of them.
        where: ``(n,)`` booleans. A row where it is False is absent, whatever it holds.
        weights: ``(n,)``, not negative, on any scale. Both may name a column of a frame.
        p: The order of the norm, from 1 to infinity; static.
        affine: True makes the answer follow any affine map of the rows. It is then solved along
            the edges between k + 1 well-chosen rows, which take no other part, and are reported
            as ``subset``. Their positions can be given instead, the base row first.
        tolerance: The error allowed, over the rows' median distance from the answer; static. The
            default is nearly all that the dtype can give. Less than that is ``LOW_PRECISION``.
        max_steps: The most evaluations of the problem; static. An answer that has not met the
            tolerance by then is the best iterate, and is ``NOT_CONVERGED``.

    Returns:
        A ``Solution`` whose ``value`` has the shape of ``u``, or the structure of a pytree ``x``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.quantile([1, 2, 3, 4, 5], [[-0.5], [0.5]]).value
        array([[2.],
               [4.]])
    """
    checks.require_aligned(x, u=u)
    u = u if trees.is_tree(x) and u is not None else checks.numbers("u", u)
    return _solve(x, u, where, weights, p, affine, checked_limits(tolerance, max_steps))


def _solve(
    x: Any, u: Any, where: Any, weights: Any, p: float, affine: Any, limits: Limits
) -> Solution:
    solve = _of_tree if trees.is_tree(x) else _of_matrix
    solution = solve(x, u, where, weights, p, affine, limits)
    warn_of_failures(solution.status, "solves")
    return solution


def _of_matrix(
    x: Any, u: Any, where: Any, weights: Any, p: float, affine: Any, limits: Limits
) -> Solution:
    x, _, weights, where = rows.weighted_rows(x, weights, where)
    (n, k), p = x.shape, checks.norm_order(p, x.shape[1])
    u = np.zeros(k) if u is None else checks.directions(u, k, p)
    affine = checks.subset(affine, n, k, where)
    x, weights = rows.in_size_class(
        x, weights, DRAWS_PER_ESTIMATE * seconds_per_row(u, p), u, affine
    )
    with _fine_enough(limits, isinstance(x, np.ndarray), weights, u, affine):
        dtype = working_dtype(x)
        aims = attainable(limits, dtype)
        if 1 < p <= 2 and k > 1 and affine is False:
            solution = fast_or_else(_safeguarded, x, weights, u.reshape(-1, k), p, aims)
        else:
            solution = _safeguarded(x, weights, u, p, aims, affine)
        status = flag_unattainable(solution.status, limits, dtype, exact=p == 1 or k == 1)
        return shaped_like(dataclasses.replace(solution, status=status), u)


def _of_tree(
    x: Any, u: Any, where: Any, weights: Any, p: float, affine: Any, limits: Limits
) -> Solution:
    x, options = from_columns(x, where=where, weights=weights)
    checks.require_all_aligned(x, **options)
    where, weights, p = checks.mask(options["where"]), options["weights"], checks.norm_order(p)
    tree = trees.read(x, u, p, where)
    if weights is not None:
        weights = checks.weights("weights", weights, tree.shape[0], where)

    def joined(tree: trees.Tree, where: Array | None, weights: Array | None) -> Solution:
        tree.require_finite(where)
        solution = _of_matrix(tree.matrix(), tree.flat_u(), where, weights, p, affine, limits)
        return dataclasses.replace(solution, value=tree.like_row(solution.value))

    def by_leaf(tree: trees.Tree, where: Array | None, weights: Array | None) -> Solution:
        weights = where * 1.0 if weights is None and where is not None else weights
        table = leafwise.table_of(tree, weights)
        with _fine_enough(limits, namespace(table) is np):
            dtype = working_dtype(table.x[0]) if namespace(table) is np else table.dtype
            aims = attainable(limits, dtype)
            return leafwise.estimate(
                tree, table, weights, where, aims, aims != limits, _safeguarded
            )

    if leafwise.applies(tree, p, affine, where, weights):
        return leafwise.with_derivatives_of(joined, by_leaf, tree, where, weights)
    return joined(tree, where, weights)


def _fine_enough(limits: Limits, on_host: bool, *others: Any) -> AbstractContextManager[Any]:
    """Float64 for an untraced call on host data, if float32 may not meet its tolerance."""
    tight = limits.tolerance is not None and limits.tolerance < ACCURACY
    return host_float64() if tight and on_host and not is_tracing(others) else nullcontext()


def _safeguarded(
    x: Array,
    weights: Array | None,
    u: Array,
    p: float,
    limits: Limits,
    affine: Array | bool = False,
) -> Solution:
    x, weights, u = rows.constant_if_bad(x, weights, (x, weights, u))
    frame, plan = frame_for(x, weights, p, affine), choose(x, u, weights)
    result, spreads = estimate_quantiles(problems(frame, u, p), frame.resolution, p, plan, limits)
    return restored(frame, result, spreads)


def seconds_per_row(u: Array, p: float) -> float:
    """About what a row adds to one draw at these directions, on a CPU."""
    return u.size * (3e-7 if p == np.inf else 1e-8 if p == 1 or u.shape[-1] == 1 else 3e-9)


def restored(frame: Conditioned, result: Result, spreads: Array | None) -> Solution:
    """Solves at ``m`` directions, in the data's units."""
    value, status = restore(frame, result, spreads)
    return Solution(value, status, result.num_steps, result.residual, frame.subset)


def shaped_like(solution: Solution, u: Array) -> Solution:
    """``solution`` in the shape of ``u``, all on the host if its value is."""
    value, status, num_steps, residual, subset = vars(solution).values()
    if isinstance(value, np.ndarray):
        status, num_steps, residual = (
            np.array(status),
            np.array(num_steps),
            np.array(residual, float),
        )
    status, num_steps, residual = (a.reshape(u.shape[:-1]) for a in (status, num_steps, residual))
    return Solution(value.reshape(u.shape), status, num_steps, residual, subset)
