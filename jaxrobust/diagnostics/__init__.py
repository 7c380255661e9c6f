"""Whether a regression suits its data: residuals and predictive checks."""
