"""MM regression, which resists outlying predictors as well as outlying responses."""
