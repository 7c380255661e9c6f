"""Which rows are outlying in their predictors, in their response, or in both."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.precision import centres_and_spreads
from jaxrobust.core.results import Posterior
from jaxrobust.core.threads import blas_for
from jaxrobust.mm.posterior import fit, joined
from jaxrobust.regression import fitted_limits, predictive, scored
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.mm import bisquare, robust_distances
from jaxrobust_kernels.numerics.arrays import Array, absolute

if TYPE_CHECKING:
    import pandas

KINDS = "regular", "good leverage", "vertical outlier", "bad leverage"


class Diagnosis(NamedTuple):
    """The frame of ``leverage``, and the distance beyond which a row is a leverage point."""

    frame: "pandas.DataFrame"
    cutoff: float


@any_mode
def leverage(posterior: Posterior, x: Any, y: Any = None) -> "pandas.DataFrame":
    """Sort the rows of a regression into four kinds (Rousseeuw and van Zomeren 1990).

    The residuals are those of the MM estimate, whatever the posterior's own fit. Censoring biases
    that estimate, so a censored fit has its own residuals unless bad leverage points carry it.

    Args:
        posterior: Of any regression.
        x: The fitted predictors, or the frame of a fit by formula. They must be concrete.
        y: The responses, unless the fit is by formula.

    Returns:
        A frame with the index of the data. "distance" is each row's robust distance among the
        continuous predictors, and "residual" is in scales. "kind" is "good leverage" if the
        distance passes the 97.5% point of normal rows, "vertical outlier" if the residual passes
        2.5, "bad leverage" if both do, and otherwise "regular".

    Example:
        >>> import jax, jaxrobust
        >>> school = jaxrobust.datasets.school().dropna()
        >>> x, y = school.income, school.expenditure
        >>> posterior = jaxrobust.sample_mm_regression(jax.random.key(0), x, y)
        >>> jaxrobust.leverage(posterior, x, y).kind["Alaska"]
        'bad leverage'
    """
    return diagnose(posterior, x, y).frame


def diagnose(posterior: Posterior, x: Any, y: Any) -> Diagnosis:
    """What ``leverage`` and its picture show."""
    import pandas

    if not scored.is_linear(posterior):
        raise TypeError("posterior must be of a regression.")
    if is_traced(posterior, x, y):
        raise TypeError("leverage makes a data frame, so call it outside jit and vmap.")
    index, x = scored.row_labels(posterior, x, y), scored.without_dropped(posterior, x)
    table, responses = jax.device_get(scored.linear_rows(posterior, x, y))
    responses, sides, _ = fitted_limits.censor(posterior, x, responses, design.precision(y))
    columns = table[:, int(posterior.model.intercept) :]
    with blas_for(table.size * table.shape[1]):
        residuals = _residuals(posterior, table, responses, sides)
        columns = columns if posterior.formula is None else posterior.formula.numbers(x)
        distances, cutoff = robust_distances(_continuous(np.asarray(columns, np.float64)))
    if np.isnan(residuals).any():
        raise ValueError("The fit failed, so its rows have no residuals; see the summary.")
    kinds = np.array(KINDS, object)[
        (distances > cutoff) + 2 * (absolute(residuals) > bisquare.OUTLYING)
    ]
    frame = pandas.DataFrame({"distance": distances, "residual": residuals, "kind": kinds}, index)
    return Diagnosis(frame, cutoff)


def _residuals(posterior: Posterior, x: Array, y: Array, sides: Array | None) -> Array:
    model, found = posterior.model, model_of(posterior).resistant_fit()
    if scored.is_mm(posterior):
        return predictive.robust_residuals(x, y, model.resistant_coef, model.scale)
    if found is not None and found.carried:
        return predictive.robust_residuals(x, y, found.coef, found.scale, sides)
    if sides is not None:
        coef, scale = (np.mean(np.asarray(posterior.draws[a]), axis=0) for a in ("coef", "scale"))
        return predictive.robust_residuals(x, y, coef, scale, sides)
    x = x[:, int(model.intercept) :]
    design.whiten("x", x, posterior.names, model.intercept)
    table, eps = joined(x, y[:, None], float)
    rows, _, _, estimate = fit(table, eps, np.ones(len(y)), model.intercept, float, posterior.names)
    return estimate.residuals(rows)


def _continuous(columns: Array) -> Array:
    """Those in which under half of the rows share a value, without their offsets and units."""
    commonest = np.array([np.unique(a, return_counts=True)[1].max() for a in columns.T], int)
    columns = columns[:, 2 * commonest < len(columns)]
    centres, spreads = centres_and_spreads(columns)
    with np.errstate(over="ignore"):
        return (columns - centres) / spreads
