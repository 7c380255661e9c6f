from .fits import sample_formula as sample_formula
from .fits import sample_quantile_formula as sample_quantile_formula
from .syntax import variables as variables
