"""Move coefficients back into the data's units, and flag those that rounding has spoilt."""

import jax
import numpy as np

from jaxrobust.core.precision import LEAST_SPREAD, MIN_DRAWS, SPACINGS
from jaxrobust.core.status import Status, flagged
from jaxrobust.quantile_regression.conditioning import Scaling
from jaxrobust_kernels.numerics.arrays import Array, absolute, anywhere, namespace, power_of_two
from jaxrobust_kernels.quantile_regression import Fit

_FIT_ROUNDING = 2.0**-39  # The most that tidying may move a fit, relative to its size.
_ROUNDER_BITS = 12  # How much rounder than its error a number must be, for a value to snap to it.
_NOISE_BOUNDS = 4  # Draws within this many error bounds of the estimate do not differ from it.


@anywhere()
def restore(
    scaling: Scaling, draws: Fit, estimates: Fit, size: Array | float
) -> tuple[Array, Array]:
    """Coefficients in the data's units and their statuses: the estimates', then the draws'."""
    xp = namespace(scaling, draws)
    high, low, error, status = jax.tree.map(
        lambda a, b: xp.concatenate([a[None], b]),
        *((*fit.coef, fit.error_bound, fit.status) for fit in (estimates, draws)),
    )
    high, low, error = (a.astype(scaling.factors.dtype) for a in (high, low, error))
    scaling = Scaling(*(a[None, None] for a in scaling))
    values, spacing = _coefficients(scaling, high, low, error)
    shifts = ((high - high[:1]) + (low - low[:1])) * scaling.factors
    deviations, error = abs(_unshifted(shifts, scaling.centres)), error * scaling.factors

    # Where draws do not differ beyond their rounding, the data's spread stands in for theirs.
    differs = (deviations > _NOISE_BOUNDS * (error + error[:1])) & (status == Status.OK)[..., None]
    number = differs.sum(axis=0, keepdims=True)
    logs = xp.log(xp.where(differs, deviations, 1)).sum(axis=0, keepdims=True)
    least = LEAST_SPREAD * scaling.units / size**0.5
    spread = xp.where(number >= MIN_DRAWS, 2 * xp.exp(logs / number), least)
    coarse = ~(SPACINGS * (error + spacing) < xp.maximum(spread, xp.where(differs, deviations, 0)))
    values = xp.where((status == Status.INVALID_INPUT)[..., None], xp.nan, values)
    return values, flagged(status, coarse.any(axis=-1))


def _unshifted(coef: Array, centres: Array) -> Array:
    """Coefficients of the columns as given, from those of the columns less their ``centres``."""
    first = np.arange(coef.shape[-1])[None, None] == 0
    return coef - namespace(coef).where(first, (coef * centres).sum(axis=-1, keepdims=True), 0)


def _coefficients(scaling: Scaling, high: Array, low: Array, error: Array) -> tuple[Array, Array]:
    """The coefficients ``high + low`` in the data's units, and the dtype's spacing there.

    Ties put much of a posterior on round numbers, zero above all, and noise must not part those.
    Tidying may not move the fit, so the intercept is worked out from the tidied slopes.
    """
    xp, (factors, centres, origin, _) = namespace(high), scaling
    first = np.arange(high.shape[-1])[None, None] == 0
    spacing = xp.finfo(high.dtype).eps * (
        _unshifted(absolute(high) * factors, -absolute(centres)) + absolute(origin)
    )
    most = _FIT_ROUNDING * (1 + absolute(high).max(axis=-1, keepdims=True))
    tolerance = factors * xp.minimum(error, most) + spacing
    values = _tidy((high + low) * factors, xp.where(first, 0, tolerance))
    return _tidy(origin + _unshifted(values, centres), xp.where(first, tolerance, 0)), spacing


def _tidy(values: Array, tolerance: Array) -> Array:
    """``values``, but one within ``tolerance`` of a far rounder number becomes that number."""
    xp = namespace(values)
    grid = power_of_two(xp, xp.frexp(tolerance)[1] + _ROUNDER_BITS, tolerance.dtype)
    nearest = xp.round(values / grid) * grid
    return xp.where(abs(values - nearest) <= tolerance, xp.where(nearest == 0, 0, nearest), values)
