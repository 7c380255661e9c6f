"""Leave-one-out cross-validation, and the comparison of fits by it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC, Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.regression.predictive import ScoredRows, checked_rows, pointwise
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.regression import leave_out

if TYPE_CHECKING:
    import pandas

MIN_DRAWS = 100


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Loo:
    """How well a fit predicts rows that it has not seen.

    Attributes:
        pointwise: The log predictive density of each row, given the others; for a rounded fit,
            the log probability of its cell.
        p_loo: The effective number of parameters.
        pareto_k: The tail index of each row's importance weights.
        status: For each row: ``INFLUENTIAL`` if that index is too high, or the draws' worst status.
        rows: The data and the draws, from which ``compare`` can score cells in place of points.
        law: That of the errors.
    """

    pointwise: Array
    p_loo: Array
    pareto_k: Array
    status: Array
    rows: ScoredRows
    law: str = dataclasses.field(metadata=STATIC)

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
        if is_traced(self) or np.ndim(self.pointwise) != 1:
            return f"Loo(pointwise={np.shape(self.pointwise)})"
        return (
            f"Loo(elpd={self.elpd:.1f}, se={self.se:.1f}, p_loo={self.p_loo:.1f}, "
            f"num_failed={(~self.ok).sum()})"
        )


def _error_of_sum(terms: Array) -> Array:
    return terms.std(axis=-1) * math.sqrt(terms.shape[-1])


@any_mode
def loo(posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None) -> Loo:
    """Leave each row of the fitted data out in turn, by Pareto-smoothed importance sampling."""
    rows = checked_rows(posterior, x, y, scale_x, fitted=True)
    if (num_draws := len(rows.shape)) < MIN_DRAWS:
        raise ValueError(f"loo needs at least {MIN_DRAWS} draws, not {num_draws}.")
    law = posterior.model.family.law
    without, p_loo, k = _scores(rows, law)
    xp = namespace(without)
    status = xp.where(k <= min(0.7, 1 - 1 / math.log10(num_draws)), Status.OK, Status.INFLUENTIAL)
    status = xp.where(posterior.ok.all(), status, posterior.status.max())
    status = xp.where(xp.isnan(rows.y), Status.INVALID_INPUT, status).astype("int32")
    warn_of_failures(status, "rows")
    return Loo(without, p_loo, xp.asarray(k, without.dtype), status, rows, law)


def _scores(rows: ScoredRows, law: str, step: float | None = None) -> tuple[Array, Array, Array]:
    """``pointwise``, ``p_loo`` and ``pareto_k``; with a ``step``, for cells of that width."""
    without, within, k = rows.map(_leave_out, law, step)
    without = rows.settle(without)
    return without, (within - without).sum(), k


def _leave_out(
    rows: ScoredRows, law: str, index: Array, step: float | None
) -> tuple[Array, Array, Array]:
    own = pointwise(rows, law, index)
    # The weights undo the likelihood that was fitted, whatever is scored.
    score = own if step is None else pointwise(rows._replace(rounding=step), law, index)
    return leave_out(own, score)


def _on_same_cells(fits: dict[str, Loo]) -> dict[str, Loo]:
    """If any fit is rounded, all of them scored on the cells of the coarsest."""
    steps = {name: float(fit.rows.rounding or 0) for name, fit in fits.items()}
    widest, scored = max(steps.values()), dict(fits)
    for name, fit in fits.items():
        if not math.isclose(steps[name], widest, rel_tol=1e-6):
            without, p_loo, _ = _scores(fit.rows, fit.law, widest)
            scored[name] = dataclasses.replace(fit, pointwise=without, p_loo=p_loo)
    return scored


@any_mode
def compare(fits: Mapping[str, Loo]) -> "pandas.DataFrame":
    """Rank fits of the same responses by ``loo``, best first.

    ``elpd_diff`` is each fit's shortfall from the best, and ``se_diff`` its standard error. A
    shortfall under about two of those is no evidence. If any fit is rounded, every fit is scored
    by the probability that it gives to each response's cell, at the widest step.
    """
    import pandas

    if not (isinstance(fits, Mapping) and fits and all(isinstance(a, Loo) for a in fits.values())):
        raise TypeError('fits must map names to results of loo, as in {"t": loo(posterior, x, y)}.')
    if is_traced(dict(fits)) or any(a.pointwise.ndim > 1 for a in fits.values()):
        raise ValueError(
            "compare makes a table of single, untraced fits; subtract their pointwise."
        )
    fits = {name: jax.device_get(fit) for name, fit in fits.items()}
    first, y = next((name, fit.rows.y) for name, fit in fits.items())
    for name, fit in fits.items():
        if fit.rows.y.shape != y.shape or not np.allclose(fit.rows.y, y, rtol=2e-7, atol=0):
            raise ValueError(
                f"{name!r} and {first!r} differ in their responses, so their likelihoods are not "
                "comparable."
            )
    ranked = sorted(
        _on_same_cells(fits).items(), key=lambda item: -np.nan_to_num(item[1].elpd, nan=-np.inf)
    )
    best = ranked[0][1]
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
