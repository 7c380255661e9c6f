"""Derivatives of solutions, from the optimality condition."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.location.curvature import hessian_product, hessian_solver, row_terms
from jaxrobust_kernels.location.problem import Problem, Source
from jaxrobust_kernels.location.solve import default_batch_size


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def attach(source: Source, values: Array, rows: Array, lengths: Array, p: float) -> Array:
    """Return ``values``, the solutions of a source's problems, with their derivatives in it."""
    return values


@attach.defjvp
def _attach_jvp(
    p: float, primals: tuple[Source, Array, Array, Array], tangents: tuple[Source, ...]
) -> tuple[Array, Array]:
    source, values, rows, lengths = primals
    values = attach(source, values, rows, lengths, p)  # So that higher derivatives see it move.

    @jax.checkpoint  # Reverse mode rebuilds each problem, and so stores none.
    def one(index: Array) -> Array:
        value, pair = values[index], rows[index]
        problem, change = jax.jvp(lambda s: s.problem(index), (source,), (tangents[0],))
        moved = _follow_rows(problem, change.x, pair)
        if len(value) > 1:
            free = _follow_gradient(problem, change, value, lengths, p)
            moved = jnp.where(pair[0] < 0, free, moved)
        return moved * jnp.where(jnp.isnan(value), jnp.nan, 1)

    return values, map_batches(jax.vmap(one), len(values), default_batch_size(source))


def _follow_rows(problem: Problem, dx: Array, pair: Array) -> Array:
    """A solution that sits on rows moves with them; copies of a row share by weight."""
    x, weights, _ = lax.stop_gradient(problem)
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
