"""The likelihood equations: Newton steps on them, and the derivatives of their solution.

They are in the vector of the coefficients, the log scale and the shape. A shape that is fixed, or
at an end of its range, has no equation, and moves only with that end.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.numerics.linalg import invert, matmul
from jaxrobust_kernels.regression import densities
from jaxrobust_kernels.regression.target import Parameters, Target

_NUM_NEWTON_STEPS = 4


def least_smoothing(dtype: DTypeLike) -> float:
    """The width to which the kinks of EP are rounded off, in mean absolute residuals."""
    return float(jnp.finfo(dtype).eps ** 0.6)


def _vector(at: Parameters) -> Array:
    return jnp.concatenate([at.coef, at.log_scale[None], at.shape[None]])


def _parameters(vector: Array, like: Parameters) -> Parameters:
    return like._replace(coef=vector[:-2], log_scale=vector[-2], shape=vector[-1])


def _log_likelihood(vector: Array, target: Target) -> Array:
    r, log_scale, shape, n = target.residuals(vector), vector[-2], vector[-1], target.num_rows
    if target.law == "ep":
        width = lax.stop_gradient(least_smoothing(r.dtype) * jnp.abs(r).sum() / n)
        # This is hypot(r, width), in a form whose second derivative does not cancel.
        size = jnp.where(r < 0, -r, r)
        size += width**2 / (jnp.sqrt(r**2 + width**2) + size)
        terms = -(target.kept(size * jnp.exp(-log_scale), 1) ** (shape**-2))
        constant = -lax.lgamma(1 + shape**2) - math.log(2)
        return target.kept(terms).sum() + n * (constant - log_scale)
    log_z, z, _ = densities.standardised(r * jnp.exp(-log_scale), 1.0)
    terms = densities.t_log_density(log_z, shape, z) if target.law == "t" else _normal(z)
    remote = (1 + 1 / shape) * target.excess if target.law == "t" else 0
    return target.kept(terms).sum() - n * log_scale - remote


def _normal(z: Array) -> Array:
    return -(z**2 + math.log(2 * math.pi)) / 2


def _is_interior(shape: Array, target: Target) -> Array:
    return target.free & (target.lower < shape) & (shape < target.upper)


def _expansion(vector: Array, target: Target) -> tuple[Array, Array, Array]:
    """The log likelihood, the score and the observed information, from one trace."""

    def score(vector: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(_log_likelihood)(vector, target)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(score, has_aux=True)(vector)
    return value, gradient, -hessian


def _newton_step(vector: Array, target: Target, score: Array, information: Array) -> Array:
    """The change in the vector that offsets a ``score``."""
    moves = (jnp.arange(len(vector)) < len(vector) - 1) | _is_interior(vector[-1], target)
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    inverse = invert(jnp.where(moves[:, None] & moves[None], information, identity))
    return matmul(inverse, jnp.where(moves, score, 0))


def polish(target: Target, at: Parameters, value: Array) -> tuple[Parameters, Array]:
    """A fit and its log likelihood, to the dtype's precision. Steps that do harm are refused."""
    rounding = 16 * jnp.finfo(value.dtype).eps * (jnp.abs(value) + target.num_rows)

    def advance(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, highest, trial = carry
        value, score, information = _expansion(trial, target)
        allowed = _is_interior(trial[-1], target) | (trial[-1] == best[-1])
        kept = select(allowed & (value > highest - rounding), (trial, value), (best, highest))
        return *kept, trial + _newton_step(trial, target, score, information)

    first = _vector(at), jnp.full_like(value, -jnp.inf), _vector(at)
    best, highest, _ = lax.fori_loop(0, _NUM_NEWTON_STEPS + 1, advance, first)
    return _parameters(best, at), highest


@jax.custom_jvp
def attach(target: Target, at: Parameters, value: Array) -> tuple[Parameters, Array]:
    """A maximum and its log likelihood, with their derivatives in the target."""
    return at, value


@attach.defjvp
@standard_promotion
def _attach_jvp(inputs: Any, changes: Any) -> tuple[Any, Any]:
    target, change = inputs[0], changes[0]
    at, value = attach(*inputs)  # So that higher derivatives see the maximum move.
    vector = _vector(at)
    end = jnp.where(at.shape >= target.upper, change.upper, change.lower)
    last = jnp.arange(len(vector)) == len(vector) - 1
    forced = jnp.where(last & ~_is_interior(at.shape, target), end, 0)

    def equations(vector: Array, w: Array, y: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(_log_likelihood)(vector, dataclasses.replace(target, w=w, y=y))

    gain, score = jax.jvp(equations, (vector, target.w, target.y), (forced, change.w, change.y))[1]
    moved = forced + _newton_step(vector, target, score, _expansion(vector, target)[2])
    return (at, value), (_parameters(moved, changes[1]), gain)
