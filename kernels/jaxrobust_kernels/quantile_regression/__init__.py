"""Weighted quantile regression by the simplex method."""

from jaxrobust_kernels.quantile_regression.fit import Fit
from jaxrobust_kernels.quantile_regression.job import RegressionJob
from jaxrobust_kernels.quantile_regression.posterior import draw_fits
from jaxrobust_kernels.quantile_regression.preprocessing import sizes as band_sizes

__all__ = ["Fit", "RegressionJob", "band_sizes", "draw_fits"]
