"""The residuals of a regression of any kind."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import Status
from jaxrobust.diagnostics import noise
from jaxrobust.diagnostics.laws import normal_scores
from jaxrobust.diagnostics.rows import (
    FittedRows,
    censored,
    has_law,
    has_levels,
    read,
    warn_unless_ok,
)
from jaxrobust.regression.scored import row_labels
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace

if TYPE_CHECKING:
    import pandas


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Residuals:
    """Each row's distance from a fit: ``(rows,)``, or ``(levels, rows)`` for regression quantiles.

    Attributes:
        fitted: On the scale of ``predict``.
        raw: The response less ``fitted``. For a censored row, it is only a bound.
        standardised: ``raw`` over the row's scale. For regression quantiles, that is the median
            absolute deviation of the level's residuals, as an sd, with every row counted once.
        quantile: Standard normal if the fitted law is right. None for a fit without a law.
        censored: ``(rows,)``: -1 where the true residual is ``raw`` or less, 1 where it is ``raw``
            or more, and otherwise 0.
        levels: Those of regression quantiles, or None.
        status: The draws' worst ``Status``, unless these rows have a fault of their own.
    """

    fitted: Array
    raw: Array
    standardised: Array
    quantile: Array | None
    censored: Array
    levels: Array | None
    status: Array

    @property
    def ok(self) -> Array:
        """Whether the residuals can be trusted."""
        return self.status == Status.OK

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each of the data's, under their index. Any levels make an outer index."""
        import pandas

        if is_traced(self) or np.ndim(self.status):
            raise ValueError("A frame needs the residuals of one fit, not a batch or a tracer.")
        index = vars(self).get("_index")
        names = ["fitted", "raw", "standardised"] + ["quantile"] * (self.quantile is not None)
        columns = {name: np.asarray(getattr(self, name)) for name in names}
        if self.levels is None:
            marks = {"censored": np.asarray(self.censored)} if self.censored.any() else {}
            return pandas.DataFrame(columns | marks, index)
        frames = (
            pandas.DataFrame({name: a[j] for name, a in columns.items()}, index)
            for j in range(len(self.levels))
        )
        levels = [float(f"{level:.7g}") for level in self.levels]
        return pandas.concat(frames, keys=levels, names=["level"])

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.raw, np.ndarray | jax.Array) or self.status.ndim:
            return f"Residuals(raw={getattr(self.raw, 'shape', self.raw)})"
        return str(self.to_frame())


@any_mode
def residuals(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    key: jax.Array | None = None,
) -> Residuals:
    """The residuals of fitted rows, or of new ones.

    They are taken at the mean coefficients, and the median scale and shape, of a likelihood fit,
    and at the sample's estimate of the others. Quantile residuals are Dunn and Smyth's (1996).

    Args:
        posterior: A regression of any kind.
        x: The predictors, or the frame of a fit by formula.
        y: The responses, unless the fit is by formula.
        scale_x: As in the fit.
        key: A censored or rounded response is an interval. With a key, its quantile residual is
            drawn from that interval, and so is normal like the rest. Without, it is the median.

    Example:
        >>> import jax, jaxrobust
        >>> school = jaxrobust.datasets.school().dropna()
        >>> fit = jaxrobust.sample_formula(jax.random.key(0), "expenditure ~ income", school)
        >>> jaxrobust.residuals(fit, school).to_frame()["quantile"].idxmax()
        'Alaska'
    """
    key = None if key is None else checks.key(key)
    result = of_rows(posterior, read(posterior, x, y, scale_x), key)
    warn_unless_ok(result.status, "The residuals")
    # An index can be neither a leaf nor static, so JAX's transformations leave it behind.
    vars(result)["_index"] = row_labels(posterior, x, y)
    return result


def of_rows(posterior: Posterior, rows: FittedRows, key: jax.Array | None) -> Residuals:
    """The same, of rows that have been read."""
    xp, quantile = namespace(rows), None
    with np.errstate(all="ignore"):
        z, status = rows.standardised(), rows.status(posterior)
        sides = censored(rows.y, rows.lower, rows.upper)
        if has_law(posterior):
            half = 0 if rows.rounding is None else rows.rounding / 2 / rows.scales(rows.centre)
            lower = xp.where(sides < 0, -np.inf, z - half)
            upper = xp.where(sides > 0, np.inf, z + half)
            share = xp.full_like(z, 0.5)
            if key is not None and (is_traced(rows) or (lower < upper).any()):
                share = noise.draw(key, np.zeros(1, int), "uniform", share[:1], len(z))[0]
            law, shape = posterior.model.family.law, rows.centre["shape"]
            quantile = normal_scores(law, shape, lower, upper, share)
        levels = posterior.model.levels if has_levels(posterior) else None
        fitted, raw = rows.fitted(rows.centre), rows.raw()
    return Residuals(fitted, raw, z, quantile, sides, levels, status)
