"""Pictures of fits. Each takes matplotlib axes as ``ax``, or makes them, and returns them."""

from jaxrobust.plots.bands import fit
from jaxrobust.plots.draws import marginals, traces
from jaxrobust.plots.errors import likelihood, outlier_weights, residuals
from jaxrobust.plots.laws import influence, priors
from jaxrobust.plots.location import contours, regions
from jaxrobust.plots.outliers import leverage
from jaxrobust.plots.studies import power, ranks

__all__ = [
    "contours",
    "fit",
    "influence",
    "leverage",
    "likelihood",
    "marginals",
    "outlier_weights",
    "power",
    "priors",
    "ranks",
    "regions",
    "residuals",
    "traces",
]
