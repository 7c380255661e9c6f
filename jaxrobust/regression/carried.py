"""Look for bad leverage points that carry a likelihood fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.regression.conditioning import Standardised, Whitening
from jaxrobust.regression.observations import Observations
from jaxrobust_kernels import mm
from jaxrobust_kernels.numerics.arrays import Array, absolute, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

_ROUGHLY_SETTLED = 0.05  # In standard errors.


class Pilot(NamedTuple):
    """What preparing a regression leaves for the search.

    Attributes:
        starts: ``(fits, k)`` exact fits through random rows, if the pilot made any.
    """

    data: Observations
    standardised: Standardised
    starts: Array | None
    whitening: Whitening


class Moments(NamedTuple):
    """Of the draws of a target's coefficients, which are not ``usable`` if its data were bad."""

    mean: Array
    covariance: Array
    usable: Array


def resistant_fit(pilot: Pilot, moments: Moments) -> ResistantFit:
    """Judge a posterior by the MM estimate of its data, or by its second solution.

    A rough high-breakdown fit clears nearly all clean data. Where it does not, and nothing is
    traced, the full search of ``sample_mm_regression`` has the last word.
    """
    (data, standardised, starts, whitening), (mean, covariance, usable) = pilot, moments
    rows, traced = standardised.rows, is_traced(standardised.rows, mean)
    counted = rows.kept(namespace(rows).ones_like(rows.y))
    masses = mm.censored.starting_masses(rows, counted)
    with np.errstate(all="ignore"):
        centre = whitening.origin + matmul(whitening.inverse, mean)
    fit = mm.Gaussian(centre, whitening.factor, covariance)
    clear = ResistantFit(
        np.asarray(False), np.zeros(len(mean)), np.zeros(()), np.zeros(data.num_given, bool)
    )
    if not data.x.values.size or not (traced or usable):
        return clear
    start, scale, central = mm.rough_s_estimate(rows, masses, starts)
    doubted = traced or mm.may_have_second(rows, masses, central, scale, fit)
    if not (doubted or mm.may_be_carried(rows, start, scale, fit)):
        return clear
    found = mm.m_step(rows, masses, start, scale, _ROUGHLY_SETTLED)
    if not traced:
        if not (doubted or mm.may_be_carried(rows, found.coef, found.scale, fit)):
            return clear
        found = mm.estimate(rows, masses)
    found = _or_second(rows, data.x.values, masses, found)
    if rows.sides is not None:
        found = mm.censored.imputed(rows, counted, found)
    carried = mm.is_carried(rows, counted, found, fit) & usable
    with np.errstate(all="ignore"):
        rejected = rows.kept(
            absolute(rows.residuals(found.coef)) > mm.bisquare.M_TUNING * found.scale
        )
        values = standardised.coefficients(found.coef), standardised.size * found.scale
    if is_traced(rejected, data.positions):
        rejected = jnp.asarray(clear.rejected).at[data.positions].max(rejected)
    else:
        rejected = np.isin(np.arange(data.num_given), data.positions[rejected])
    xp, whole = namespace(carried), ResistantFit(carried, *values, rejected)
    return jax.tree.map(lambda a, b: xp.where(carried, a, xp.zeros_like(b)), whole, clear)


def _or_second(rows: ScaledRows, x: Array, masses: Array, found: mm.Estimate) -> mm.Estimate:
    """The estimate, or its second solution if leverage points carry even that estimate."""
    with np.errstate(all="ignore"):
        x = x if is_traced(x) else x - np.median(x, axis=0)  # The cast would lose digits.
        rows = rows._replace(z=x.astype(rows.y.dtype), sides=None)
        factor = rows.factor(mm.root_weights(found.residuals(rows), masses)) / found.scale
        spread = mm.Gaussian(found.coef, factor, np.eye(len(factor), dtype=factor.dtype))
        second = mm.second_solution(rows, masses, found, spread)
    xp = namespace(second)
    return found._replace(coef=xp.where(second.stands, second.estimate.coef, found.coef))
