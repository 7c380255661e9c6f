"""A few numbers by which a posterior recognises its data, which it does not keep."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.regression.conditioning import centre_and_scale
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, anywhere, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import padding

_NUM_WAVES = 4


@pytrees.exportable
class Fingerprint(NamedTuple):
    """Means over the rows of waves in all their columns. The order of the rows does not matter.

    Saved posteriors hold these, so the waves must never change.

    Attributes:
        centre: What is subtracted from each column first.
        size: What it is then divided by.
        error: How far rounding may have moved each of the ``means``.
    """

    centre: Array
    size: Array
    means: Array
    error: Array


def fingerprint(columns: Sequence[Array], num_present: Array | None) -> Fingerprint:
    """That of vectors and matrices side by side, in their first rows."""
    return _take(_table(columns), num_present)


def matches(known: Fingerprint, columns: Sequence[Array]) -> Flag:
    """Whether these are the ``known`` data, to within the rounding of either."""
    means, error = _waves(_table(columns), known.centre, known.size, None)
    return ~(absolute(means - known.means) > error + known.error).any()


def _table(columns: Sequence[Array]) -> Array:
    """In float64 on the host unless one is traced."""
    if traced := [a for a in columns if is_traced(a)]:
        dtype = jnp.result_type(jnp.float32, *traced)
        return jnp.column_stack([jnp.asarray(a, dtype) for a in columns])
    return np.vstack([np.asarray(a, np.float64).T for a in columns]).T


@anywhere()
def _take(table: Array, num_present: Array | None) -> Fingerprint:
    _, centre, size = centre_and_scale(table, True, num_present)
    return Fingerprint(centre, size, *_waves(table, centre, size, num_present))


@anywhere()
def _waves(
    table: Array, centre: Array, size: Array, num_present: Array | None
) -> tuple[Array, Array]:
    xp, width = namespace(table, centre), table.shape[1]
    standard = xp.clip((table - centre[None]) / size[None], -1e18, 1e18)
    numbers = np.outer(np.arange(1, width + 1), np.arange(1, _NUM_WAVES + 1))
    slopes = xp.asarray(np.cos(numbers**2.0) / width**0.5, standard.dtype)
    means = padding.mean(xp.sin(matmul(xp.arcsinh(standard), slopes) + 1), num_present)
    # A column whose values are all float32 numbers may have been rounded to them.
    single = (table == table.astype(np.float32)).all(axis=0)
    eps = xp.where(single, np.finfo(np.float32).eps, max(1e-13, float(jnp.finfo(centre.dtype).eps)))
    rounding_error = xp.fmin(absolute(table) / size[None] / xp.sqrt(1 + standard**2), 1e18)
    return means, matmul(eps * (padding.mean(rounding_error, num_present) + 32), abs(slopes))
