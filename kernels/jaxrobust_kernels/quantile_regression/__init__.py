"""Weighted quantile regression by the simplex method."""
