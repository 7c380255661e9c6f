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
from jaxrobust.regression import scales
from jaxrobust.regression.predictive import pointwise
from jaxrobust.regression.scales import Cells, Scale
from jaxrobust.regression.scored import ScoredRows, checked_rows
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.regression import leave_out, tails

if TYPE_CHECKING:
    import pandas

    from jaxrobust.formulas.jacobian import LeftSide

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
        left_side: For a fit by formula: its response, from which ``compare`` finds a Jacobian.
    """

    pointwise: Array
    p_loo: Array
    pareto_k: Array
    status: Array
    rows: ScoredRows
    law: str = dataclasses.field(metadata=STATIC)
    left_side: "LeftSide | None" = None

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
    left_side = None if posterior.formula is None else posterior.formula.left_side(x)
    return Loo(without, p_loo, xp.asarray(k, without.dtype), status, rows, law, left_side)


def _scores(rows: ScoredRows, law: str, cells: Cells | None = None) -> tuple[Array, Array, Array]:
    """``pointwise``, ``p_loo`` and ``pareto_k``, of the responses or else of their ``cells``."""
    without, within, k = rows.map(_leave_out, law, cells)
    without = rows.settle(without)
    return without, (within - without).sum(), k


def _leave_out(
    rows: ScoredRows, law: str, index: Array, cells: Cells | None
) -> tuple[Array, Array, Array]:
    own = pointwise(rows, law, index)
    # The weights undo the likelihood that was fitted, whatever is scored.
    return leave_out(own, own if cells is None else _log_masses(rows, law, index, cells))


def _log_masses(rows: ScoredRows, law: str, index: Array, cells: Cells) -> Array:
    """Of the cells of some concrete rows, as ``(rows, draws)``. A cell may be open at an end."""
    lower, upper = (np.asarray(end[index]) for end in cells)
    closed, places = np.isfinite(upper - lower), np.arange(len(index))
    if rows.sides is not None:  # A censored response has its cell, and all beyond.
        lower = np.where(rows.sides[index] < 0, -np.inf, lower)
        upper = np.where(rows.sides[index] > 0, np.inf, upper)
        closed &= rows.sides[index] == 0
    rows = rows._replace(x=rows.x[index], y=rows.y[index], z=rows.z[index], sides=None)
    middle, width = np.where(closed, (lower + upper) / 2, 0), np.where(closed, upper - lower, 1)
    logs = pointwise(rows._replace(y=rows.y + middle, rounding=width[:, None]), law, places)
    if closed.all():
        return logs
    residuals, spreads = rows.errors(places)
    end = np.where(
        np.isinf(lower)[:, None], residuals + upper[:, None], -residuals - lower[:, None]
    )
    shape = np.full_like(rows.shape, 2) if law == "normal" else rows.shape
    arguments = np.array(np.broadcast_arrays(end / spreads, 1, shape), np.float32)
    beyond = tails.log_below(*arguments, law="t" if law == "t" else "ep")
    return np.where(closed[:, None], logs, beyond)


def _on_one_scale(fits: dict[str, Loo]) -> dict[str, Loo]:
    """Densities of one response; or if any fit is rounded, probabilities of the coarsest cells."""
    _require_same_censoring(fits)
    responses = {
        name: (np.asarray(a.left_side.values if a.left_side else a.rows.y, float), a.left_side)
        for name, a in fits.items()
    }
    found = scales.common(responses)
    steps = {name: float(a.rows.rounding) for name, a in fits.items() if a.rows.rounding}
    if not steps:
        return {name: _with_jacobian(name, fit, found[name]) for name, fit in fits.items()}
    widest = max(steps, key=lambda name: found[name].width(steps[name]))
    cells, scored = found[widest].cells(steps[widest]), dict(fits)
    for name, fit in fits.items():
        alike = math.isclose(steps.get(name, 0), steps[widest], rel_tol=1e-6)
        if not (alike and scales.same(responses[name][0], responses[widest][0])):
            without, p_loo, _ = _scores(fit.rows, fit.law, found[name].of_cells(cells))
            scored[name] = dataclasses.replace(fit, pointwise=without, p_loo=p_loo)
    return scored


def _require_same_censoring(fits: dict[str, Loo]) -> None:
    """The probability of a censored row and the density of an exact one have different units."""
    (first, rows), *others = (
        (name, np.flatnonzero([] if a.rows.sides is None else a.rows.sides))
        for name, a in fits.items()
    )
    for name, own in others:
        if not np.array_equal(own, rows):
            raise ValueError(
                f"{name!r} and {first!r} censor different rows ({len(own)} and {len(rows)}), so "
                "their likelihoods are not comparable. Give all fits the same limits."
            )


def _with_jacobian(name: str, fit: Loo, scale: Scale) -> Loo:
    """A density changes with the scale, and the probability of a censored row does not."""
    slope = scale.slope if fit.rows.sides is None else np.where(fit.rows.sides, 1, scale.slope)
    if (bad := (slope == 0) | np.isinf(slope)).any():
        raise ValueError(
            f"The response of {name!r} has a slope of {slope[bad.argmax()]} in row {bad.argmax()}, "
            "so it gives no density there. If the data are rounded, say so in one fit, as with "
            "StudentT(rounding=1); all are then scored on cells."
        )
    return dataclasses.replace(fit, pointwise=fit.pointwise + np.log(abs(slope)))


@any_mode
def compare(fits: Mapping[str, Loo]) -> "pandas.DataFrame":
    """Rank fits of the same responses by ``loo``, best first.

    ``elpd_diff`` is each fit's shortfall from the best, and ``se_diff`` its standard error. A
    shortfall under about two of those is no evidence. If any fit is rounded, every fit is scored
    by the probability that it gives to each response's cell, at the widest step.

    Formulas may transform one response differently, as ``log(y) ~ x`` and ``y ~ x`` do. Every
    ``elpd`` is then on the scale of the column ``y``, by the Jacobian of the transform.
    """
    import pandas

    if not (isinstance(fits, Mapping) and fits and all(isinstance(a, Loo) for a in fits.values())):
        raise TypeError('fits must map names to results of loo, as in {"t": loo(posterior, x, y)}.')
    if is_traced(dict(fits)) or any(a.pointwise.ndim > 1 for a in fits.values()):
        raise ValueError(
            "compare makes a table of single, untraced fits; subtract their pointwise."
        )
    fits = {name: jax.device_get(fit) for name, fit in fits.items()}
    ranked = sorted(
        _on_one_scale(fits).items(), key=lambda item: -np.nan_to_num(item[1].elpd, nan=-np.inf)
    )
    best = ranked[0][1]
    table = [
        (
            a.elpd,
            a.se,
            float(a.p_loo),
            a.elpd - best.elpd,
            _error_of_sum(a.pointwise - best.pointwise),
            (~a.ok).sum(),
        )
        for _, a in ranked
    ]
    columns = ["elpd", "se", "p_loo", "elpd_diff", "se_diff", "num_failed"]
    return pandas.DataFrame(table, index=[name for name, _ in ranked], columns=columns)
