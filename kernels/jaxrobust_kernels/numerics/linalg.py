"""Linear algebra for Hessians that may be singular to within rounding, and safe batches of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Above this many columns, systems are solved without forming a k x k matrix.
MAX_DENSE = 32
_MAX_ITERATIONS = 100

# On a CPU, two large batches of LAPACK calls can each wait for ever for the other's thread.
BATCHES_CAN_DEADLOCK = jax.__version_info__ < (0, 12)


def matmul(a: Any, b: Any) -> Any:
    """``a @ b``. Accelerators round the factors to 10 bits or fewer unless told otherwise."""
    if isinstance(a, Array) or isinstance(b, Array):
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    return a @ b


class _Serial:
    """``jax.numpy.linalg``, for matrices only; it takes a batch one by one if that is safer."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*matrices: Array, **options: Any) -> Any:
            def plain(*matrices: Array) -> Any:
                return getattr(jnp.linalg, name)(*matrices, **options)

            if not BATCHES_CAN_DEADLOCK:
                return plain(*matrices)
            function: Any = jax.custom_jvp(jax.custom_batching.sequential_vmap(plain))
            function.defjvp(functools.partial(jax.jvp, plain))
            for _ in range(matrices[0].ndim - 2):
                function = jax.vmap(function)
            return lax.platform_dependent(*matrices, cpu=function, default=plain)

        return call


serial = _Serial()


class _Iterate(NamedTuple):
    steps_left: Array
    solution: Array
    residual: Array
    direction: Array


def conjugate_gradients(product: Callable[[Array], Array], b: Array) -> Array:
    """Solve a system with unit diagonal. Curvature below rounding ends the iteration."""
    info = jnp.finfo(b.dtype)
    size = jnp.maximum(jnp.max(jnp.abs(b)), info.tiny)

    def advance(state: _Iterate) -> _Iterate:
        steps_left, solution, residual, direction = state
        image, error = product(direction), jnp.sum(residual**2)
        curvature, least = jnp.sum(direction * image), 4 * info.eps * jnp.sum(direction**2)
        length = error / jnp.maximum(curvature, least)
        residual -= length * image
        following = residual + (jnp.sum(residual**2) / error) * direction
        steps_left = jnp.where(curvature > least, steps_left - 1, 0)
        return _Iterate(steps_left, solution + length * direction, residual, following)

    def unfinished(state: _Iterate) -> Array:
        return (state.steps_left > 0) & (jnp.max(jnp.abs(state.residual)) > info.eps**0.7)

    start = _Iterate(jnp.int32(_MAX_ITERATIONS), jnp.zeros_like(b), b / size, b / size)
    return size * lax.while_loop(unfinished, advance, start).solution


def invert(matrix: Array) -> Array:
    """Invert a positive semidefinite matrix, treating what is below rounding as rounding."""
    k, info = len(matrix), jnp.finfo(matrix.dtype)
    index, ridge = jnp.arange(k), 4 * info.eps
    on_diagonal = index[:, None] == index[None]
    scale = lax.rsqrt(jnp.max(jnp.where(on_diagonal, matrix, 0), axis=1) + info.tiny / info.eps)
    matrix = jnp.where(on_diagonal, 1 + ridge, scale[:, None] * matrix * scale[None])

    def sweep(j: Array, a: Array) -> Array:
        row, here = a[j], index == j
        pivot = jnp.maximum(row[j], ridge)
        row = jnp.where(here, -1, row)
        return jnp.where(here[:, None] | here[None], 0, a) - row[:, None] * (row / pivot)[None]

    inverse = -lax.fori_loop(0, k, sweep, matrix) if k <= MAX_DENSE else jnp.linalg.inv(matrix)
    return scale[:, None] * inverse * scale[None]
