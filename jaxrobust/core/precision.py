"""Tell when a dtype has too few digits for data or for a posterior."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels.numerics.arrays import (
    Array,
    Flag,
    absolute,
    lower_median,
    namespace,
    spacing,
)

SPACINGS = 100
"""A posterior's spread must span this many steps of the dtype."""

SD_PER_DEVIATION = 1.25
"""A normal law's standard deviation over its mean absolute deviation."""

LEAST_SPREAD = 0.1
"""Where draws show no spread, this share of the data's, over the root of n, stands in for it."""

MIN_DRAWS = 10
"""Fewer do not show a posterior's spread."""


def is_coarse(values: Array, spread: Array) -> Array:
    """Where ``spread`` spans too few steps of the dtype at ``values``."""
    return ~(SPACINGS * spacing(namespace(values), values) < spread)


def centres_and_spreads(table: Array, present: Array | None = None) -> tuple[Array, Array]:
    """Each column's lower median, and the median distance from it of the entries that differ."""
    present = np.ones((len(table), 1), bool) if present is None else present[:, None]
    centres = lower_median(table, present)
    distances = absolute(table - centres[None])
    return centres, lower_median(distances, present & (distances > 0))


def too_coarse(
    table: Array,
    dtype: Any,
    size: Array | float,
    present: Array | None = None,
    origin: Array | float = 0.0,
) -> Flag:
    """Whether ``dtype`` would lose the centre of a column, as ``size`` observations locate it.

    ``origin`` is what has been subtracted from the table.
    """
    info = jnp.finfo(dtype)
    centres, spreads = centres_and_spreads(table, present)
    spacings = float(info.eps) * absolute(centres + origin) + float(info.tiny)
    return ((spreads > 0) & (SPACINGS * spacings * size**0.5 > spreads)).any()


def fits_device(table: Array) -> bool:
    """Whether JAX's float has the range and the digits for finite host floats."""
    dtype, table = jnp.result_type(float), table.reshape(len(table), -1)
    in_range = np.abs(table).max(initial=0) < np.finfo(dtype).max / 4
    return table.dtype.kind == "f" and in_range and not too_coarse(table, dtype, len(table))
