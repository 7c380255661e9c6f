"""Tell when a dtype has too few digits for data or for a posterior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels.numerics.arrays import Array

SPACINGS = 100
"""A posterior's spread must span this many steps of the dtype."""


def centres_and_spreads(table: Array) -> tuple[Array, Array]:
    """Each column's lower median, and the median distance from it of the entries that differ."""
    xp: Any = jnp if isinstance(table, jax.Array) else np
    centres = xp.sort(table, axis=0)[(len(table) - 1) // 2]
    distances = xp.sort(xp.abs(table - centres[None]), axis=0)
    middle = (len(table) - 1 + (distances == 0).sum(axis=0)) // 2
    return centres, xp.take_along_axis(distances, middle[None], axis=0)[0]


def too_coarse(table: Array, dtype: Any, size: Array) -> Array:
    """Whether ``dtype`` would blur the centre of a column, as ``size`` observations locate it."""
    info = jnp.finfo(dtype)
    centres, spreads = centres_and_spreads(table)
    spacings = float(info.eps) * abs(centres) + float(info.tiny)
    return ((spreads > 0) & (SPACINGS * spacings * size**0.5 > spreads)).any()


def atom_dtype(prior: Any) -> Any:
    """The float that a ``Process`` rounds its atoms to."""
    dtype = jax.eval_shape(prior.atoms, np.zeros(2, np.uint32), 0).dtype
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)


def fits_device(table: Array) -> bool:
    """Whether JAX's float has the range and the digits for finite host floats."""
    dtype, table = jnp.result_type(float), table.reshape(len(table), -1)
    in_range = np.abs(table).max(initial=0) < np.finfo(dtype).max / 4
    return table.dtype.kind == "f" and in_range and not too_coarse(table, dtype, len(table))
