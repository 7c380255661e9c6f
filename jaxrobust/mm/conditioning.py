"""Move an MM regression into coordinates where float32 can draw from it.

Offsets and units go first, and the estimate is found there, in float64 unless something is traced.
The rows are then centred on it and whitened under its weights, so outliers use up no digits.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.core import rows as absent
from jaxrobust.core.backend import is_traced
from jaxrobust.core.design import Design
from jaxrobust.core.precision import centres_and_spreads
from jaxrobust_kernels.mm import (
    Estimate,
    Gaussian,
    Job,
    bisquare,
    descend,
    local_scales,
    root_weights,
)
from jaxrobust_kernels.numerics.arrays import Array, absolute, anywhere, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

_HEADROOM = 1e8


class Scaling(NamedTuple):
    """What was taken out of the data.

    Attributes:
        columns: The map from coefficients of the scaled rows to those of the predictors as given.
        centre: What was subtracted from the responses.
        size: What they were then divided by.
    """

    columns: Design
    centre: Array
    size: Array

    def coefficients(self, coef: Array) -> Array:
        """A fit in the data's units."""
        return self.columns.fit(coef, self.centre, self.size)


def standardise(
    table: Array, eps: Array, present: Array, intercept: bool, dtype: Any
) -> tuple[ScaledRows, Scaling]:
    """From the columns of x and then y, which were given with the relative rounding ``eps``."""
    origin: Array = np.zeros(table.shape[1], table.dtype)
    if is_traced(present) and not is_traced(table):
        table, origin = absent.without_offset(table, present, dtype, intercept)
    return _standardise(table, origin, eps.astype(table.dtype), present, intercept)


@anywhere("intercept")
def _standardise(
    table: Array, origin: Array, eps: Array, present: Array, intercept: bool
) -> tuple[ScaledRows, Scaling]:
    xp, info = namespace(table), jnp.finfo(table.dtype)
    table = absent.replaced(table, ~present, present)
    centres, sizes = centres_and_spreads(table, present)
    if not intercept:
        centres, sizes = 0 * centres, xp.maximum(sizes, absolute(centres))
    sizes = xp.where(sizes > 0, sizes, 1)
    limit = float(info.max) ** 0.5 / _HEADROOM  # Such numbers often stand in for missing ones.
    scaled = ((table - centres[None]) / sizes[None]).clip(-limit, limit)
    errors = eps[None] * absolute(
        scaled + ((centres + origin) / sizes)[None]
    ) + info.eps * absolute(scaled)
    ones = xp.ones((len(table), int(intercept)), table.dtype)
    x = xp.concatenate([ones, scaled[:, :-1]], axis=1)
    x_error = xp.concatenate([info.eps * ones, errors[:, :-1]], axis=1)
    # A rotation parts nearly collinear columns. Remote rows are shortened, or they would decide it.
    capped = x * (present / xp.maximum(1, absolute(x).max(axis=1)))[:, None]
    inverse = linalg(xp).inv(linalg(xp).qr(capped, mode="r")) * present.sum(dtype=x.dtype) ** 0.5
    rows = ScaledRows(
        matmul(x, inverse),
        scaled[:, -1],
        scaled[:, :-1],  # As they were before the rotation, for the local scales.
        errors[:, -1] + info.eps,
        matmul(x_error, absolute(inverse)),
        0.0,
    )
    centres = centres + origin
    columns = Design(
        None,
        xp.concatenate([0 * ones[0], centres[:-1]]),
        inverse / xp.concatenate([ones[0], sizes[:-1]])[:, None],
        np.array(True),
    )
    return rows, Scaling(columns, centres[-1], sizes[-1])


@anywhere("intercept")
def around(
    rows: ScaledRows,
    masses: Array,
    observed: Array,
    found: Estimate,
    scaling: Scaling,
    intercept: bool,
) -> tuple[Job, Array, Gaussian]:
    """The draws' job, the ``(k, k)`` map from its coefficients to the data's, and their spread.

    The rows that are ``observed``, unlike a prior's atoms, are divided by their local scales.
    """
    xp, columns, u = namespace(rows, masses), scaling.columns, found.residuals(rows)
    s_residuals = (rows.y - matmul(rows.x, found.s_coef)) / found.scale
    level, slope = (matmul(masses, a) / masses.sum() for a in bisquare.scale_terms(s_residuals))
    scales = local_scales(rows.z, u, masses * observed)
    rows = rows._replace(x=rows.x / scales[:, None], y=rows.y / scales)
    local = descend(rows, masses, found)
    u = local.residuals(rows)
    factor = rows.factor(root_weights(u, masses))
    inverse, offset = linalg(xp).inv(factor), matmul(factor, local.coef - found.coef) / found.scale
    kept = (absolute(u) < bisquare.M_TUNING) & (masses > 0)
    x = xp.where(kept[:, None], matmul(rows.x, inverse), 0)
    residuals = xp.stack([u, s_residuals], axis=1).clip(-bisquare.M_TUNING, bisquare.M_TUNING)

    fits = xp.stack([local.coef, found.s_coef], axis=1)
    of_x = matmul(columns.mixing, xp.concatenate([inverse, -fits / found.scale], axis=1))
    of_y = (np.arange(len(inverse) + 2) >= len(inverse)) / (scaling.size * found.scale)
    mixing = xp.concatenate([0 * of_x[: 1 - intercept], of_x, of_y[None]])
    centre = xp.concatenate([columns.centre[int(intercept) :], scaling.centre[None]])
    table = xp.concatenate([x, residuals], axis=1)
    job = Job(table, centre, mixing, level, slope, offset, xp.asarray(~found.exact))
    covariance = xp.eye(len(offset), dtype=offset.dtype) + xp.outer(offset, offset)
    spread = Gaussian(found.coef, factor / found.scale, covariance)
    return job, scaling.size * found.scale * columns.coefficients(inverse.T), spread
