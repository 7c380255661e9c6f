"""Regressions from a formula and a data frame."""

from jaxrobust.formulas.fits import sample_formula, sample_quantile_formula
from jaxrobust.formulas.syntax import variables

__all__ = ["sample_formula", "sample_quantile_formula", "variables"]
