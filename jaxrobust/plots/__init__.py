"""Pictures of fits. Each takes matplotlib axes as ``ax``, or makes them, and returns them."""

from jaxrobust.plots.bands import fit
from jaxrobust.plots.draws import marginals, traces
from jaxrobust.plots.errors import likelihood, outlier_weights
from jaxrobust.plots.laws import influence, priors
from jaxrobust.plots.levels import coefficients
from jaxrobust.plots.location import contours, regions
from jaxrobust.plots.misfit import qq, residual_trend, residuals
from jaxrobust.plots.outliers import leverage
from jaxrobust.plots.predictive import predictive_check, replicates
from jaxrobust.plots.studies import power, ranks

__all__ = [
    "coefficients",
    "contours",
    "fit",
    "influence",
    "leverage",
    "likelihood",
    "marginals",
    "outlier_weights",
    "power",
    "predictive_check",
    "priors",
    "qq",
    "ranks",
    "regions",
    "replicates",
    "residual_trend",
    "residuals",
    "traces",
]
