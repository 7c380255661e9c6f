"""Linear regression with Student-t, exponential-power or normal errors."""
