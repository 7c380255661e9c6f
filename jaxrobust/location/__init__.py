"""Multivariate medians and geometric quantiles."""
