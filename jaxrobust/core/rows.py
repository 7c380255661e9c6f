"""Rows that are absent: left out by ``where``, or added as padding.

An absent row becomes a copy of one that is kept, and gets no weight. Whatever it held then reaches
no arithmetic, and so no gradient.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, is_tracing, rearranged
from jaxrobust.core.options import from_columns
from jaxrobust.core.sizes import padded_rows
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.numerics.arrays import Array, lower_median, namespace

_MAX_PADDING = 2**17  # Entries. More would slow every call of an estimate, to save one compile.


def take(array: Array, index: Array) -> Array:
    """Rows by number."""
    return rearranged(operator.getitem, array, index)


def finite_rows(array: Array) -> Array:
    """Whether each row holds neither NaN nor inf."""
    xp = jnp if is_traced(array) else np
    return xp.isfinite(xp.asarray(array)).reshape(len(array), -1).all(axis=1)


def replaced(array: Array, absent: Array, present: Array) -> Array:
    """``array``, with the first row that is ``present`` in place of each that is ``absent``."""
    return take(array, namespace(absent).where(absent, present.argmax(), np.arange(len(array))))


def without_absent(
    arrays: Sequence[Array], where: Array | None, weights: Array | None = None
) -> tuple[list[Array], Array | None]:
    """``arrays`` with their absent rows replaced, and ``where``.

    A traced row of weight zero is absent only if it is not finite, for it has a derivative in its
    weight. Under a traced ``where``, host data keep their digits by staying on the host, where only
    rows that are not finite can be replaced. If one of those is kept, ``where`` keeps no row.
    """
    arrays = list(arrays)
    if where is not None and is_traced(where):
        for i, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                finite = finite_rows(array)
                arrays[i] = replaced(array, ~finite, finite)
                where = where & ~(where & ~finite).any()
    present = where if weights is None else weights > 0
    for i, array in enumerate(arrays):
        if present is None or (is_traced(where) and isinstance(array, np.ndarray)):
            continue
        if where is not None:
            array = replaced(array, ~where, where if is_traced(present) else present)
        if weights is not None and is_traced(array):
            array = replaced(array, (weights == 0) & ~finite_rows(array), present)
        arrays[i] = array
    return arrays, where


def without_offset(
    table: Array, present: Array, dtype: Any, centred: bool = True
) -> tuple[Array, Array]:
    """Host data in ``dtype`` less the median of the rows that are ``present``, and that median.

    They go to the device as sums of two floats, and lose their offset there. Under a traced mask
    it cannot be taken out sooner, because the rows that are absent may hold anything.
    """
    with np.errstate(all="ignore"):
        rounded = table.astype(dtype)
        parts = rounded, (table - rounded).astype(dtype)
    high, low = (replaced(part, ~present, present) for part in parts)
    origin = lower_median(high, present.reshape(-1, *[1] * (table.ndim - 1))) * centred
    return (high - origin[None]) + low, origin


def padding(present: Array | None, num_rows: int, size: int) -> tuple[Array, Array]:
    """The row numbers that extend concrete data to ``size`` rows, and which of them are real."""
    real = np.arange(size) < num_rows
    return np.where(real, np.arange(size), 0 if present is None else present.argmax()), real


def valid_weights(weights: Array) -> jax.Array:
    """Whether traced weights are finite, not negative, and not all zero."""
    return jnp.isfinite(weights).all() & (weights >= 0).all() & (weights > 0).any()


def constant_if_bad(x: Array, weights: Array | None, inputs: Any) -> Any:
    """``inputs``, which get a gradient of zero, and not NaN, if traced data are bad.

    One bad data set in a ``vmap`` then leaves the gradient of what they all share finite.
    """
    if not is_traced(x, weights):
        return inputs
    good = jnp.isfinite(x).all() if is_traced(x) else True
    if weights is not None and is_traced(weights):
        good &= valid_weights(weights)
    return constant_unless(good, inputs)


def weighted_rows(
    x: Any, weights: Any, where: Any, name: str = "weights"
) -> tuple[Array, tuple[str, ...] | None, Array | None, Array | None]:
    """For an estimate: checked rows, their columns' names, their weights, and the mask.

    The weights, or the counts if that is their ``name``, are zero where the mask is False.
    """
    x, options = from_columns(x, **{"where": where, name: weights})
    checks.require_aligned(x, **options)
    where, weights = checks.mask(options["where"]), options[name]
    x, names = checks.data(x, where=where)
    if weights is None:
        weights = None if where is None else where * 1.0
    elif name == "counts":
        weights = checks.counts(weights, len(x), where)
    else:
        weights = checks.weights(name, weights, len(x), where)
    (x,), kept = without_absent([x], where, weights)
    return x, names, weights if kept is where else weights * kept, kept


def in_size_class(
    x: Array, weights: Array | None, seconds_per_row: float, *others: Any
) -> tuple[Array, Array | None]:
    """An estimate's rows and weights, padded unless they or its ``others`` arguments are traced."""
    size, n = padded_rows(len(x), seconds_per_row), len(x)
    if size is None or (size - n) * x.shape[1] > _MAX_PADDING or is_tracing(x, weights, others):
        return x, weights
    index, real = padding(None if weights is None else weights > 0, n, size)
    return x if size == n else take(x, index), real * (1.0 if weights is None else weights[index])
