"""Move a regression into coordinates that float32 can solve in, and its answers back.

Columns are only shifted by one of their own entries and divided by a power of two, and are kept
as pairs of floats. Ties in the data therefore stay ties.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import SPACINGS, centres_and_spreads
from jaxrobust.core.status import Status
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, namespace, power_of_two
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.posterior import Data

_MIN_DRAWS = 10  # Fewer do not show a posterior's spread.
_FIT_ROUNDING = 2.0**-39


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
    return Pair(high, low.astype(dtype))


def _join(parts: list[Array]) -> Array:
    return namespace(parts).concatenate(parts)


def _standardise(values: Array, shift: bool, robust: bool, dtype: Any) -> tuple[Pair, Array, Array]:
    """``(values - centres).T / scales``, the centres, and the scales.

    A scale is near the column's spread if ``robust``, and else near its largest entry.
    """
    xp = namespace(values)
    rounded = values if xp is np else values.astype(dtype)
    medians, spreads = centres_and_spreads(rounded)
    centres = medians * shift
    if robust:
        sizes = xp.where(spreads > 0, spreads, xp.abs(medians))
    else:
        sizes = xp.abs(rounded - centres[None]).max(axis=0)
    scales = power_of_two(xp, xp.frexp(sizes)[1] - 1, sizes.dtype)
    if xp is np:
        return _pair(((values - centres) / scales).T, dtype), centres, scales
    high, low = two_sum(rounded, -centres[None])
    if jnp.issubdtype(values.dtype, jnp.integer):  # They can have more digits than the float.
        high, low = two_sum(
            high,
            low
            + (values - rounded.astype(values.dtype))
            .view(f"int{8 * values.dtype.itemsize}")
            .astype(dtype),
        )
    return Pair((high / scales[None]).T, (low / scales[None]).T), centres, scales


_standardise_on_device = programs.jit("shift", "robust", "dtype")(_standardise)


def leave_out(values: Array, counts: Array | None) -> Array:
    """``values``, with a copy of a counted row in place of each one whose count is zero."""
    if counts is None or (is_traced(counts) and not is_traced(values)):
        return values
    xp = jnp if is_traced(values) else np
    values = xp.asarray(values)
    return xp.where((counts > 0)[:, None], values, values[counts.argmax()][None])


def condition(
    x: Array, y: Array, whitened: design.Design, intercept: bool, counts: Array, dtype: Any
) -> tuple[Data, Scaling]:
    """Condition ``x`` and the one column ``y``, each in float64 unless it is traced."""

    def standardise(values: Array, shift: bool, robust: bool) -> tuple[Pair, Array, Array]:
        if is_traced(values):
            return _standardise_on_device(values, shift, robust, dtype)
        return _standardise(np.asarray(values, np.float64), shift, robust, dtype)

    with np.errstate(over="ignore", invalid="ignore"):
        ones = standardise(np.ones((len(y), int(intercept))), False, False)
        parts = [ones, standardise(x, intercept, False), standardise(y, intercept, True)]
        centres, scales = (_join([part[i] for part in parts[:2]]) for i in (1, 2))
        xp = namespace(centres, whitened.mixing)
        first = np.arange(len(scales)) == 0
        mixing = scales[:, None] * whitened.mixing
        mixing += first[:, None] * matmul(centres - whitened.centre, whitened.mixing)[None]
        reported = mixing - first[:, None] * matmul(centres / scales, mixing)[None]
        table = jax.tree.map(lambda *a: _join(list(a)), *(part[0] for part in parts))
        data = Data(
            table,
            jax.tree.map(lambda *a: _join(list(a)), *(_pair(part[1], dtype) for part in parts)),
            _join([part[2].astype(dtype) for part in parts]),
            _pair(mixing, dtype),
            reported.astype(dtype),
            None if counts is None else counts.astype(dtype),
            whitened.valid & namespace(y).isfinite(y).all(),
        )
        factors = parts[2][2] / scales
        units = factors * xp.abs(reported).max(axis=1)
        return data, Scaling(factors, centres, first * parts[2][1], units)


def restore(
    frame: Scaling, draws: Fit, estimates: Fit, size: Array, on_host: bool
) -> tuple[Array, Array]:
    """Coefficients in the data's units and their statuses: the estimates', then the draws'."""
    with np.errstate(all="ignore"):
        if on_host:
            return _restore(np, frame, *jax.device_get((draws, estimates, size)))
        frame = jax.tree.map(lambda a: a.astype(draws.error_bound.dtype), frame)
        return _restore_on_device(frame, draws, estimates, size)


def _restore(
    xp: Any, frame: Scaling, draws: Fit, estimates: Fit, size: Array
) -> tuple[Array, Array]:
    high, low, error_bound, status = jax.tree.map(
        lambda a, b: xp.concatenate([a[None], b]),
        *((*fit.coef, fit.error_bound, fit.status) for fit in (estimates, draws)),
    )
    high, low, error_bound = (a.astype(frame.factors.dtype) for a in (high, low, error_bound))
    first = (xp.arange(high.shape[-1]) == 0)[None, None]
    factors, centres, origin, units = (a[None, None] for a in frame)

    def unshifted(a: Array, centres: Array) -> Array:
        return a - xp.where(first, (a * centres).sum(axis=-1, keepdims=True), 0)

    # Ties put much of a posterior on round numbers, zero above all, and noise must not part those.
    # Tidying may not move the fit, so the intercept is worked out from the tidied slopes.
    eps, sizes = xp.finfo(high.dtype).eps, xp.abs(high) * factors
    tolerance = factors * xp.minimum(
        error_bound, _FIT_ROUNDING * (1 + xp.abs(high).max(-1, keepdims=True))
    )
    spacing, error_bound = (
        eps * (unshifted(sizes, -xp.abs(centres)) + xp.abs(origin)),
        error_bound * factors,
    )
    values = _tidy(xp, (high + low) * factors, xp.where(first, 0, tolerance + spacing))
    values = _tidy(xp, origin + unshifted(values, centres), xp.where(first, tolerance + spacing, 0))

    # Where draws do not differ beyond their rounding, the data's spread stands in for theirs.
    deviations = xp.abs(unshifted(((high - high[:1]) + (low - low[:1])) * factors, centres))
    differs = (deviations > 4 * (error_bound + error_bound[:1])) & (status == Status.OK)[..., None]
    number = differs.sum(axis=0, keepdims=True)
    logs = xp.log(xp.where(differs, deviations, 1)).sum(axis=0, keepdims=True)
    spread = xp.where(number >= _MIN_DRAWS, 2 * xp.exp(logs / number), 0.1 * units / size**0.5)
    coarse = ~(
        SPACINGS * (error_bound + spacing) < xp.maximum(spread, xp.where(differs, deviations, 0))
    )
    status = xp.where(coarse.any(axis=-1) & (status == Status.OK), Status.LOW_PRECISION, status)
    values = xp.where((status == Status.INVALID_INPUT)[..., None], xp.nan, values)
    return values, status.astype(np.int32)


def _tidy(xp: Any, values: Array, tolerance: Array) -> Array:
    """``values``, but one within ``tolerance`` of a far rounder number becomes that number."""
    grid = power_of_two(xp, xp.frexp(tolerance)[1] + 12, tolerance.dtype)
    nearest = xp.round(values / grid) * grid
    return xp.where(
        xp.abs(values - nearest) <= tolerance, xp.where(nearest == 0, 0, nearest), values
    )


_restore_on_device = programs.jit()(functools.partial(_restore, jnp))
