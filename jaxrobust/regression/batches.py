"""Apply a function to batches of rows, holding little more than its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.core.backend import is_tracing
from jaxrobust.core.progress import steps
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import even_size
from jaxrobust_kernels.numerics.arrays import namespace

_HOST_ENTRIES = 2**18  # NumPy makes many passes over a batch, which should stay in the cache.
_DEVICE_ENTRIES = 2**21
_FEW_ROWS, _SIZE_RATIO = 8, 16


def map_rows(
    function: Callable[..., Any], rows: Any, shape: tuple[int, int], law: str, *arguments: Any
) -> Any:
    """Join ``function(rows, law, index, *arguments)`` over batches of row numbers.

    Args:
        function: Gives a pytree of arrays, each with a leading axis like ``index``. That axis comes
            last in the result. It is static, so it must not be made anew for each call.
        rows: A pytree. NumPy does the work if it holds no JAX array.
        shape: The numbers of rows and of draws.
        law: Static.
    """
    if namespace(rows) is jnp:
        return _on_device(function, rows, shape, law, arguments)
    total, num_draws = shape
    traced = is_tracing(arguments)
    size = max(1, (_DEVICE_ENTRIES if traced else _HOST_ENTRIES) // num_draws)
    # Few sizes of batch serve any number of rows, so that new rows seldom compile.
    while not traced and size > _FEW_ROWS and size > total:
        size = max(size // _SIZE_RATIO, _FEW_ROWS)
    size = even_size(total, size) if traced else size

    def batch(start: int) -> Any:
        with np.errstate(all="ignore"):
            return function(rows, law, np.minimum(start + np.arange(size), total - 1), *arguments)

    starts = range(0, total, size)
    if traced:
        return jax.tree.map(lambda *a: namespace(a).concatenate(a)[:total].T, *map(batch, starts))
    wholes: list[Any] = []
    for start in steps(starts, "Scoring rows"):
        parts, structure = jax.tree.flatten(jax.device_get(batch(start)))
        wholes = wholes or [np.empty((total, *part.shape[1:])) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + size] = part[: total - start]
    return jax.tree.unflatten(structure, [whole.T for whole in wholes])


@programs.jit("function", "shape", "law")
def _on_device(
    function: Callable[..., Any], rows: Any, shape: tuple[int, int], law: str, arguments: Any
) -> Any:
    total, num_draws = shape
    size = even_size(total, _DEVICE_ENTRIES // num_draws)

    @jax.jit  # So that it is traced once.
    def batch(start: jax.Array) -> Any:
        return jax.tree.map(
            jnp.transpose, function(rows, law, start + jnp.arange(size), *arguments)
        )

    def fill(wholes: Any, start: jax.Array) -> tuple[Any, None]:
        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, -1)

        return jax.tree.map(put, wholes, batch(start)), None

    starts = jnp.minimum(jnp.arange(0, total, size), total - size)  # The last batch overlaps.
    parts = jax.eval_shape(batch, starts[0])
    wholes = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], total), a.dtype), parts)
    return lax.scan(fill, wholes, starts)[0]
