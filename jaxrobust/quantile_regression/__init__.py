"""Linear quantile regression."""

from jaxrobust.quantile_regression.posteriors import sample_quantile_regression

__all__ = ["sample_quantile_regression"]
