"""Move a regression into coordinates that float32 can solve in.

Columns are only shifted by one of their own entries and divided by a power of two, and are kept
as pairs of floats. Ties in the data therefore stay ties.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import centres_and_spreads
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace, operand, power_of_two
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.quantile_regression import RegressionJob


class Scaling(NamedTuple):
    """The map from the kernels' coefficients to the user's.

    Attributes:
        factors: ``(k,)``: the scale of y over that of each column.
        centres: ``(k,)``: what was subtracted from each column; zero for the intercept's.
        origin: ``(k,)``: what was subtracted from y, in the intercept's place.
        units: ``(k,)``: how far each of the user's coefficients moves with a fit of one spread.
    """

    factors: Array
    centres: Array
    origin: Array
    units: Array


def _pair(a: Array, dtype: Any) -> Pair:
    high = a.astype(dtype)
    low = a - high.astype(a.dtype)
    return Pair(operand(high), operand(low.astype(dtype)))


def _join(parts: list[Array]) -> Array:
    return namespace(parts).concatenate(parts)


@anywhere("shift", "robust", "dtype")
def _standardise(
    values: Array, present: Array | None, shift: bool, robust: bool, dtype: Any
) -> tuple[Pair, Array, Array]:
    """``(values - centres).T / scales``, the centres, and the scales.

    A scale is near the column's spread if ``robust``, and else near its largest entry.
    """
    xp = namespace(values)
    rounded = values if xp is np else values.astype(dtype)
    medians, spreads = centres_and_spreads(rounded, present)
    centres = medians * shift
    if robust:
        sizes = xp.where(spreads > 0, spreads, xp.abs(medians))
    else:
        sizes = xp.abs(rounded - centres[None]).max(axis=0)
    scales = power_of_two(xp, xp.frexp(sizes)[1] - 1, sizes.dtype)
    if xp is np:
        return _pair(((values - centres) / scales).T, dtype), centres, scales
    high, low = two_sum(operand(rounded), operand(-centres[None]))
    if jnp.issubdtype(values.dtype, jnp.integer):  # They can have more digits than the float.
        lost = (values - rounded.astype(values.dtype)).view(f"int{8 * values.dtype.itemsize}")
        high, low = two_sum(high, low + lost.astype(dtype))
    return Pair((high / scales[None]).T, (low / scales[None]).T), centres, scales


def condition(
    x: Array,
    y: Array,
    present: Array | None,
    whitened: design.Design,
    intercept: bool,
    costs: Array,
    origins: Sequence[Array],
) -> tuple[RegressionJob, Scaling]:
    """Condition ``x`` and the one column ``y``, each in float64 unless it is traced.

    Their ``origins`` have been subtracted already.
    """
    dtype = costs.dtype

    def standardise(values: Array, shift: bool, robust: bool) -> tuple[Pair, Array, Array]:
        if is_traced(values):
            return _standardise(values, present, shift, robust, dtype)
        known = None if is_traced(present) else present
        return _standardise(np.asarray(values, np.float64), known, shift, robust, dtype)

    with np.errstate(over="ignore", invalid="ignore"):
        ones = standardise(np.ones((len(y), int(intercept))), False, False)
        parts = [ones, standardise(x, intercept, False), standardise(y, intercept, True)]
        centres, scales = _join([a[1] for a in parts[:2]]), _join([a[2] for a in parts[:2]])
        xp = namespace(centres, whitened.mixing)
        first = np.arange(len(scales)) == 0
        mixing = scales[:, None] * whitened.mixing
        mixing += first[:, None] * matmul(centres - whitened.centre, whitened.mixing)[None]
        parts[1:] = [(a[0], a[1] + b, a[2]) for a, b in zip(parts[1:], origins, strict=True)]
        centres = _join([a[1] for a in parts[:2]])
        reported = mixing - first[:, None] * matmul(centres / scales, mixing)[None]
        table = jax.tree.map(lambda *a: _join(list(a)), *(part[0] for part in parts))
        data = RegressionJob(
            table,
            jax.tree.map(lambda *a: _join(list(a)), *(_pair(part[1], dtype) for part in parts)),
            operand(_join([part[2].astype(dtype) for part in parts])),
            _pair(mixing, dtype),
            reported.astype(dtype),
            operand(costs),
            operand(whitened.valid),
        )
        factors = parts[2][2] / scales
        units = factors * xp.abs(reported).max(axis=1)
        return data, Scaling(factors, centres, first * parts[2][1], units)
