"""Leave-one-out cross-validation, and the comparison of fits by it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust import checks
from jaxrobust.arrays import namespace
from jaxrobust.regression.predictive import checked_rows, pointwise
from jaxrobust.results import STATIC, Array, Posterior, Status, warn_of_failures
from jaxrobust_kernels.regression.smoothing import leave_out

if TYPE_CHECKING:
    import pandas

MIN_DRAWS = 100


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loo:
    """How well a fit predicts rows that it has not seen.

    Attributes:
        pointwise: The log predictive density of each row, given the others.
        p_loo: The effective number of parameters.
        pareto_k: The tail index of each row's importance weights.
        status: For each row: ``INFLUENTIAL`` if that index is too high, or the draws' worst status.
        y: The responses, so that only fits of the same ones are compared.
        rounded: Whether ``pointwise`` holds probabilities of cells, not densities.
    """

    pointwise: Array
    p_loo: Array
    pareto_k: Array
    status: Array
    y: Array
    rounded: bool = dataclasses.field(metadata=STATIC)

    @property
    def elpd(self) -> Array:
        """The expected log predictive density, summed over the rows. Higher is better."""
        return self.pointwise.sum(axis=-1)

    @property
    def se(self) -> Array:
        """The standard error of ``elpd``."""
        return _error_of_sum(self.pointwise)

    @property
    def ok(self) -> Array:
        """Whether each row's estimate can be trusted."""
        return self.status == Status.OK

    def __repr__(self) -> str:
        if checks.is_traced(self) or np.ndim(self.pointwise) != 1:
            return f"Loo(pointwise={np.shape(self.pointwise)})"
        return (
            f"Loo(elpd={self.elpd:.1f}, se={self.se:.1f}, p_loo={self.p_loo:.1f}, "
            f"num_failed={(~self.ok).sum()})"
        )


def _error_of_sum(terms: Array) -> Array:
    return terms.std(axis=-1) * math.sqrt(terms.shape[-1])


def loo(posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None) -> Loo:
    """Leave each row of the fitted data out in turn, by Pareto-smoothed importance sampling."""
    rows = checked_rows(posterior, x, y, scale_x)
    if len(rows.y) != posterior.num_rows:
        raise ValueError(
            f"loo needs the {posterior.num_rows} rows that were fitted, not {len(rows.y)}; "
            "log_likelihood scores new ones."
        )
    if (num_draws := len(rows.shape)) < MIN_DRAWS:
        raise ValueError(f"loo needs at least {MIN_DRAWS} draws, not {num_draws}.")
    law = posterior.model.family.law
    without, within, k = rows.map(lambda index: leave_out(pointwise(rows, law, index)))
    without = rows.settle(without)
    xp = namespace(without)[0]
    status = xp.where(k <= min(0.7, 1 - 1 / math.log10(num_draws)), Status.OK, Status.INFLUENTIAL)
    status = xp.where(posterior.ok.all(), status, posterior.status.max()).astype("int32")
    warn_of_failures(status, "rows")
    k = xp.asarray(k, without.dtype)
    return Loo(without, (within - without).sum(), k, status, rows.y, rows.rounding is not None)


def compare(fits: Mapping[str, Loo]) -> "pandas.DataFrame":
    """Rank fits of the same responses by ``loo``, best first.

    ``elpd_diff`` is each fit's shortfall from the best, and ``se_diff`` its standard error. A
    shortfall under about two of those is no evidence.
    """
    import pandas

    if not (isinstance(fits, Mapping) and fits and all(isinstance(a, Loo) for a in fits.values())):
        raise TypeError('fits must map names to results of loo, as in {"t": loo(posterior, x, y)}.')
    if checks.is_traced(dict(fits)) or any(a.pointwise.ndim > 1 for a in fits.values()):
        raise ValueError(
            "compare makes a table of single, untraced fits; subtract their pointwise."
        )
    ranked = sorted(
        jax.device_get(list(fits.items())),
        key=lambda item: -np.nan_to_num(item[1].elpd, nan=-np.inf),
    )
    first, best = ranked[0]
    for name, fit in ranked:
        same = fit.y.shape == best.y.shape and np.allclose(fit.y, best.y, rtol=2e-7, atol=0)
        if not same or fit.rounded != best.rounded:
            raise ValueError(
                f"{name!r} and {first!r} differ in their responses, or only one has rounding, so "
                "their likelihoods are not comparable."
            )
    table = [
        (
            a.elpd,
            a.se,
            a.p_loo,
            a.elpd - best.elpd,
            _error_of_sum(a.pointwise - best.pointwise),
            (~a.ok).sum(),
        )
        for _, a in ranked
    ]
    columns = ["elpd", "se", "p_loo", "elpd_diff", "se_diff", "num_failed"]
    return pandas.DataFrame(table, index=[name for name, _ in ranked], columns=columns)
