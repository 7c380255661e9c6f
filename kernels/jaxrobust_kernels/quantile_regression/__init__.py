"""Weighted quantile regression by the simplex method."""

from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.job import RegressionJob
from jaxrobust_kernels.quantile_regression.posterior import draw_fits

__all__ = ["Fit", "RegressionJob", "draw_fits"]
