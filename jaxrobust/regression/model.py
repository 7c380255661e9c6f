"""What a regression's posterior remembers of its fit."""

import dataclasses
from typing import Any

from jaxrobust.core import pytrees
from jaxrobust.core.model import Evidence, Model, by_sample
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import STATIC, Posterior
from jaxrobust.regression.bounds import Count
from jaxrobust.regression.families import Family
from jaxrobust.regression.fingerprint import Fingerprint
from jaxrobust.regression.limits import Limits
from jaxrobust_kernels.numerics.arrays import Array


@pytrees.result
@dataclasses.dataclass(frozen=True)
class RegressionModel(Model):
    """What a regression was fitted with.

    Attributes:
        family: As given, or with the ``rounding`` that explains the ties.
        shape_min: The least df or power that the prior allowed.
        shape_max: The greatest.
        num_ties: The most rows found to lie exactly on one fit; sought for Student-t only.
        scale_centre: The means of the columns of ``scale_x``, at which ``scale`` holds.
        scale_sd: Their standard deviations. ``scale_slope * scale_sd`` has a standard normal prior.
        coef_names: A label for each coefficient.
        names: The column names of ``x``, or None.
        scale_names: Those of ``scale_x``.
        fingerprint: Of the data; None in a posterior from a file of format 1.
        num_kept: The number of rows that ``where`` kept, or None for a fit without it.
        resistant: Whether bad leverage points carry the posterior, and if so the fit that resists
            them. None before sampling, and in files that do not hold it.
        censored: The limits of the kept rows, or None.
        num_censored: How many rows are censored below and above, or None.
        pairing: The fingerprint of the responses with their limits, if those differ between rows.
        grid_origin: For responses both rounded and censored, a point of their grid or NaN.
        coef_prior: The priors that were given, by the names of their coefficients; or None.
    """

    family: Family
    shape_min: Array | float
    shape_max: Array | float
    scale_centre: Array
    scale_sd: Array
    num_ties: Count
    intercept: bool = dataclasses.field(metadata=STATIC)
    coef_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    scale_names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    fingerprint: Fingerprint | None = None
    num_kept: Array | None = None
    resistant: ResistantFit | None = None
    censored: Limits | None = None
    num_censored: Array | None = None
    pairing: Fingerprint | None = None
    grid_origin: Array | None = None
    coef_prior: dict[str, Any] | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The likelihood, which needs no correction."""
        if self.num_kept is None:
            return dataclasses.replace(super().evidence(posterior, var), parametric=True)
        return Evidence(num_observations=by_sample(posterior, self.num_kept), parametric=True)

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """The law of the errors, for their scale."""
        return {"family, which defines the scale": self.family.law} if var == "scale" else {}

    def resistant_fit(self) -> ResistantFit | None:
        """``resistant``."""
        return self.resistant

    def censored_counts(self) -> Array | None:
        """``num_censored``."""
        return self.num_censored
