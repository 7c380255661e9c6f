"""Move a regression into coordinates where float32 can sample it.

A first step removes offsets and units. The second centres on the pilot fit, and whitens the
predictors under the pilot's weights, so that outliers use up no digits.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.design import Design
from jaxrobust.regression.families import Family, rounding_step
from jaxrobust.regression.observations import Observations
from jaxrobust_kernels.numerics.arrays import (
    Array,
    absolute,
    anywhere,
    linalg,
    lower_median,
    namespace,
    operand,
    running_max,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import (
    ROOT_BEYOND,
    LocalMode,
    Modes,
    Parameters,
    ScaledRows,
    padding,
    root_weights,
)

REACH = 1e12
"""Rows further than this many scales from the pilot fit are shortened along their direction."""

MOST_LOG_SCALE = math.log(REACH / 1e4)
"""Beyond this conditioned log scale, shortened rows are no longer remote."""

LEAST_LOG_SCALE = math.log(1e-5)
"""Below this one, a chain has collapsed."""


class Standardised(NamedTuple):
    """Data without offsets and units, and the way back.

    Attributes:
        columns: The map from coefficients of ``rows.x`` to those of the predictors as given.
        centre: What was subtracted from the responses.
        size: What they were then divided by.
        rotation: The principal axes of the standardised scale predictors.
        num_equal: How many equal responses a constant fit can pass through.
    """

    rows: ScaledRows
    columns: Design
    centre: Array
    size: Array
    rotation: Array
    scale_centre: Array
    scale_sd: Array
    num_equal: Array

    def coefficients(self, coef: Array) -> Array:
        """A fit to ``rows``, in the data's units."""
        return self.columns.fit(coef, self.centre, self.size)


class Whitening(NamedTuple):
    """A target's coefficients are ``factor @ (coef - origin)``, of those of standardised rows."""

    origin: Array
    factor: Array
    inverse: Array


@pytrees.exportable
class Units(NamedTuple):
    """The affine maps from conditioned parameters back to the data's units.

    Attributes:
        ranges: ``(2, k)``: the ends of the coefficients' priors, which rounding must not pass.
    """

    coef: Array
    mixing: Array
    scale: Array
    scale_coef: Array
    rotation: Array
    ranges: Array | None = None


@pytrees.exportable
class Baseline(NamedTuple):
    """The pilot fit of each row, from which other responses can be conditioned as these were.

    Attributes:
        fitted: ``(n,)``, in the data's units.
        scales: ``(n,)``, in the data's units.
        offset: The median size of ``fitted``, in scales.
        w: The target's predictors with no row shortened, or None if none was.
        where: The mask, if there is one.
        positions: Then each row's number among those given.
    """

    fitted: Array
    scales: Array
    offset: Array
    w: Array | None
    where: Array | None = None
    positions: Array | None = None


class Conditioned(NamedTuple):
    """Rows in a target's coordinates.

    Attributes:
        arrays: Those of a ``Target``. ``half`` is for a rounding step of one.
        collapsed: Whether the scale of some rows has fallen to their rounding.
    """

    arrays: dict[str, Any]
    units: Units
    baseline: Baseline
    whitening: Whitening
    collapsed: Array


def standardise(data: Observations, family: Family, intercept: bool, *others: Any) -> Standardised:
    """Standardise x, y and z, in float64 unless they, or ``others`` that they meet, are traced."""
    dtype, step, num_present = data.dtype, rounding_step(family), data.y.num_present
    x, y, z = (
        a.astype(dtype) if is_traced(a) else a
        for a in (data.x.values, data.y.values, data.z.values)
    )
    x_eps, y_eps = (
        np.maximum(e, jnp.finfo(a.dtype).eps).astype(a.dtype)
        for e, a in ((data.x.eps, x), (data.y.eps, y))
    )
    traced = is_traced(x, y, z, step, others)
    rotate, robust = traced and not is_traced(x), family.law == "t"
    columns, x_error = _predictors(x, x_eps, data.x.num_present, intercept, rotate)
    standard, centre, size, y_error, num_equal = _responses(
        y, y_eps, num_present, intercept, robust
    )
    z, rotation, mean, sd = _scale_predictors(z, data.z.num_present)
    if data.x.num_present is not None:  # Origins bring the rounding of the data as given.
        origin, error = (
            jnp.pad(a.astype(dtype), (int(intercept), 0))
            for a in (data.x.origin, absolute(data.x.origin) * data.x.eps)
        )
        columns = columns._replace(centre=columns.centre + origin)
        x_error += matmul(error[None], abs(columns.mixing))
    if num_present is not None:
        y_error += absolute(data.y.origin) * data.y.eps / size
        centre, mean = centre + data.y.origin, mean + data.z.origin
    half = 0.0 if step is None else step / 2 / size
    assert columns.basis is not None
    # The pilot multiplies rows by weights, which NumPy does fastest down a contiguous column.
    basis = columns.basis if traced else np.asfortranarray(columns.basis)
    rows = ScaledRows(basis, standard, z, y_error, x_error, half)
    if traced:
        rows, ulp = jax.tree.map(lambda a: jnp.asarray(a, dtype), rows), jnp.finfo(dtype).eps
        rows = rows._replace(y_error=rows.y_error + ulp, x_error=rows.x_error + ulp * abs(rows.x))
    rows, columns = (
        rows._replace(num_present=num_present, sides=data.sides),
        columns._replace(basis=None),
    )
    return Standardised(rows, columns, centre, size, rotation, mean, sd, num_equal)


def centre_and_scale(
    a: Array, centred: bool, num_present: Array | None
) -> tuple[Array, Array, Array]:
    """``a`` less its median if ``centred``, over its typical size; with that centre and size."""
    a = np.asfortranarray(a) if isinstance(a, np.ndarray) else a  # Columns then sort far faster.
    centre = lower_median(a, padding.present(a, num_present)) * centred
    distances = padding.kept(absolute(a - centre[None]), num_present)
    size = lower_median(distances, distances > 0, 1)
    return (a - centre[None]) / size[None], centre, size


@anywhere("intercept", "rotate")
def _predictors(
    x: Array, eps: Array, num_present: Array | None, intercept: bool, rotate: bool
) -> tuple[Design, Array]:
    """Centred and scaled columns, and their rounding.

    A rotation protects nearly collinear columns that are about to be rounded to JAX's dtype.
    """
    xp = namespace(x)
    columns, centre, size = centre_and_scale(x, intercept, num_present)
    ones = xp.ones((len(x), int(intercept)), x.dtype)
    columns = xp.concatenate([ones, columns], axis=1)
    error = xp.concatenate([ones * xp.finfo(x.dtype).eps, absolute(x) * (eps / size)[None]], axis=1)
    mixing = xp.diag(1 / xp.concatenate([ones[0], size]))
    if rotate:
        capped = columns / xp.maximum(1, abs(columns).max(axis=1, keepdims=True))
        inverse = linalg(xp).inv(linalg(xp).qr(capped, mode="r")) * len(x) ** 0.5
        columns, error, mixing = (
            matmul(columns, inverse),
            matmul(error, abs(inverse)),
            matmul(mixing, inverse),
        )
    return Design(columns, xp.concatenate([0 * ones[0], centre]), mixing, np.array(True)), error


@anywhere("intercept", "robust")
def _responses(
    y: Array, eps: Array, num_present: Array | None, intercept: bool, robust: bool
) -> tuple[Array, ...]:
    """Standardised responses, their centre, size and rounding, and how many of them are equal."""
    xp = namespace(y)
    standard, centre, size = centre_and_scale(y, intercept, num_present)
    if robust:  # The dtype's largest number is a common stand-in for a missing value.
        limit = xp.finfo(y.dtype).max / 1e8
        standard = xp.where(xp.isfinite(y), xp.clip(standard, -limit, limit), xp.nan)
    error = eps * (absolute(standard + centre / size) + 0.5)
    return standard, centre, size, error, count_equal(y, num_present, intercept)


def count_equal(y: Array, num_present: Array | None, intercept: bool) -> Array:
    """How many equal responses a constant fit can pass through."""
    xp = namespace(y, num_present)
    ordered, place = xp.sort(padding.kept(y, num_present, np.inf)), xp.arange(len(y))
    first = running_max(xp, xp.where(ordered != xp.roll(ordered, 1), place, 0))
    equal = padding.kept(place - first + 1 if intercept else y == 0, num_present)
    return equal.max() if intercept else equal.sum()


@anywhere()
def _scale_predictors(z: Array, num_present: Array | None) -> tuple[Array, Array, Array, Array]:
    """The principal components of the standardised columns, their axes, the means and the sds."""
    xp = namespace(z)
    rough, centre, size = centre_and_scale(z, True, num_present)
    mean, largest = padding.mean(rough, num_present), xp.abs(rough).max(axis=0)
    deviations = padding.kept(rough - mean[None], num_present)
    sd = largest * xp.sqrt(padding.mean((deviations / largest[None]) ** 2, num_present))
    standard = deviations / sd[None]
    axes = linalg(xp).eigh(matmul(standard.T, standard))[1]
    return matmul(standard, axes), axes, centre + size * mean, size * sd


@anywhere()
def whitening_factor(rows: ScaledRows, found: Modes) -> Array:
    """That of the predictors, under the weights of the best mode.

    Censored rows hardly count, since they bound the fit on one side only.
    """
    xp, (roots, _, logs) = namespace(rows), root_weights(rows, found.best)
    if rows.sides is not None:
        roots = xp.where(rows.sides == 0, roots, xp.minimum(roots, ROOT_BEYOND))
    return rows.factor(roots * xp.exp(-logs)) / xp.sqrt((roots**2).sum())


def units_at(standardised: Standardised, mode: LocalMode, inverse: Array) -> Units:
    """The way back from coordinates about a mode, given the inverse of their whitening factor."""
    scale = standardised.size * namespace(mode).exp(mode.log_scale)
    mixing = scale * standardised.columns.coefficients(inverse.T).T
    coef = standardised.coefficients(mode.coef)
    return Units(coef, mixing, scale, mode.scale_coef, standardised.rotation)


@anywhere()
def around(standardised: Standardised, found: Modes, factor: Array) -> Conditioned:
    """The rows around the best mode, and whitened by ``factor``."""
    rows, size, modes, best = standardised.rows, standardised.size, found.pair, found.best
    xp = namespace(rows)
    roots, _, logs = root_weights(rows, best)
    inverse, scale = linalg(xp).inv(factor), xp.exp(best.log_scale)
    fitted, scales = matmul(rows.x, best.coef), scale * xp.exp(logs)
    residuals = rows.y - fitted
    excess = xp.maximum(0, xp.log(abs(residuals) / REACH) - xp.log(scales))
    divisors = scales * xp.exp(excess)
    if rows.sides is not None:  # Far beyond its limit, a row has probability one at any distance.
        excess = xp.where(rows.beyond(best.coef), 0, excess)
    starts = Parameters(
        matmul(modes.coef - best.coef[None], factor.T) / scale,
        operand(modes.scale_coef - best.scale_coef[None]),
        operand(modes.log_scale - best.log_scale),
        operand(modes.shape),
    )

    def whitened(divisors: Array) -> Array:
        return matmul(inverse.T, rows.x.T * rows.kept(scale / divisors)[None])

    data = {
        "w": whitened(divisors),
        "y": rows.kept(residuals / divisors),
        "z": rows.z.T,
        "scale_coef_mean": -best.scale_coef,
        "half": rows.kept(0.5 / divisors / size),
        "excess": rows.kept(excess).sum(),
        "starts": starts,
        "leaps": matmul(found.leaps, factor.T) / scale,
    }
    units = units_at(standardised, best, inverse)
    fitted = standardised.centre + size * fitted
    baseline = Baseline(
        fitted,
        size * scales,
        lower_median(absolute(fitted), padding.present(fitted, rows.num_present)) / units.scale,
        None if xp is np and not excess.any() else whitened(scales),
    )
    collapsed = ((scales < rows.tolerance(best.coef) / 4) & (roots > 0.5)).any()
    whitening = Whitening(best.coef, factor / scale, inverse * scale)
    return Conditioned(data, units, baseline, whitening, collapsed)
