"""The check of the posterior that an effect is computed from."""

import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.resistant import CARRIED
from jaxrobust.core.results import Posterior, warn
from jaxrobust.regression.scored import is_linear


def require_regression(posterior: Posterior) -> None:
    """Refuse any other posterior, and warn of a fit whose own summary would."""
    if not is_linear(posterior):
        raise TypeError("posterior must be that of a regression, by likelihood, MM or quantiles.")
    found = model_of(posterior).resistant_fit()
    if found is not None and not is_traced(found) and np.any(found.carried):
        remedy = (
            "an MM regression resists them" if found.chance is None else "see the fit's summary"
        )
        warn(f"{CARRIED}, and so is this result; {remedy}.")
