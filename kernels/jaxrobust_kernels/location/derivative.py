"""Derivatives of solutions, from the optimality condition."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.location import face
from jaxrobust_kernels.location.curvature import hessian_product, hessian_solver, row_terms
from jaxrobust_kernels.location.problem import Problem, Problems
from jaxrobust_kernels.location.solve import entries
from jaxrobust_kernels.plan import Kernel, Plan

Rule = Callable[[Problem, Problem, Array, Array, Any], Array]
"""How a solution moves: given its problem, the change in that, its value, rows and ``shared``."""


def attach(
    source: Problems, values: Array, rows: Array, lengths: Array, p: float, plan: Plan
) -> Array:
    """Return ``values``, the quantiles of a source's problems, with their derivatives in it."""
    return attach_rule(source, values, rows, lengths, functools.partial(_follow, p=p), plan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def attach_rule(
    source: Problems, values: Array, rows: Array, shared: Any, rule: Rule, plan: Plan
) -> Array:
    """The same for any solutions that move as ``rule`` says."""
    return values


@attach_rule.defjvp
@standard_promotion
def _attach_jvp(
    rule: Rule,
    plan: Plan,
    primals: tuple[Problems, Array, Array, Any],
    tangents: tuple[Problems, ...],
) -> tuple[Array, Array]:
    source, _, rows, shared = primals
    values = attach_rule(*primals, rule, plan)  # So that higher derivatives see it move.

    @jax.checkpoint  # Reverse mode rebuilds each problem, and so stores none.
    def one(index: Array) -> Array:
        problem, change = jax.jvp(lambda s: s.problem(index), (source,), (tangents[0],))
        # In reverse mode, this keeps a failed solve's NaN from the inputs that it shares.
        failed = jnp.isnan(values[index]).all()
        change = jax.tree.map(lambda a: jnp.where(failed, jnp.zeros_like(a), a), change)
        moved = rule(problem, change, values[index], rows[index], shared)
        return moved * jnp.where(jnp.isnan(values[index]), jnp.nan, 1)

    size = plan.batch_size(Kernel.NEWTON, entries(source))
    return values, map_batches(jax.vmap(one), len(values), size)


def _follow(
    problem: Problem, change: Problem, value: Array, pair: Array, lengths: Array, *, p: float
) -> Array:
    if p == 1:
        columns = problem.x[:, None], problem.weights, change.x[:, None], pair.reshape(2, -1)
        return jax.vmap(_follow_rows, (0, None, 0, 1))(*columns)[:, 0]
    moved = _follow_rows(problem.x, problem.weights, change.x, pair)
    if len(value) == 1:
        return moved
    if p == math.inf:
        free = face.follow(problem, change.x, value, lax.stop_gradient(lengths))
    else:
        free = _follow_gradient(problem, change, value, lengths, p)
    return jnp.where(pair[0] < 0, free, moved)


def _follow_rows(x: Array, weights: Array, dx: Array, pair: Array) -> Array:
    """A solution that sits on rows moves with them; copies of a row share by weight."""
    x, weights = lax.stop_gradient((x, weights))
    shares = jnp.all(x[None] == x.T[pair][:, :, None], axis=1) * weights[None]
    shares /= jnp.maximum(shares.sum(1, keepdims=True), jnp.finfo(x.dtype).tiny)
    return jnp.sum(dx * shares.mean(0)[None], axis=1)


def _follow_gradient(
    problem: Problem, change: Problem, value: Array, lengths: Array, p: float
) -> Array:
    """Any other solution moves so as to keep the gradient at zero."""
    x, weights, u = problem
    lengths = lax.stop_gradient(lengths + jnp.abs(value))
    unit, smoothing = jnp.max(lengths), jnp.min(lengths) * jnp.finfo(x.dtype).eps ** 1.25
    terms = row_terms(x - value[:, None], weights, smoothing, p, unit, u)
    push = jnp.sum(change.weights[None] * (terms.score + u[:, None]), axis=1)
    push = unit * (push + weights.sum() * change.u) + hessian_product(terms, change.x)
    return hessian_solver(terms, terms.diagonal.sum(1))(push)
