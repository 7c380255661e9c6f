"""Rows beside one central fit, in the same terms for all three kinds of regression."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.analysis.placement import fetched
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import SD_PER_DEVIATION
from jaxrobust.core.results import Posterior, warn
from jaxrobust.core.status import Status, worst
from jaxrobust.regression import scored
from jaxrobust.regression.model import RegressionModel
from jaxrobust.regression.scored import without_dropped
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array, absolute, namespace
from jaxrobust_kernels.numerics.linalg import matmul

_COARSEST = 0.05  # The rounding of a fitted value, in scales.
_TIE = 8  # Rounding errors, within which residuals are equal.
_SD_PER_MAD = 1.4826


class FittedRows(NamedTuple):
    """Checked rows and the draws to judge them by; NumPy float64 unless something is traced.

    Attributes:
        x: With the intercept's ones.
        z: The predictors of the scale, less the fitted rows' means.
        y: As recorded, like its detection limits ``lower`` and ``upper``.
        offset: That of a formula, or zeros.
        rounding: The step of ``y``, or None.
        draws: "coef", and for a likelihood or an MM fit "scale" and any "scale_slope". A
            likelihood also has "shape", which is df or power.
        centre: One central value of those, and for a quantile regression a "scale" for each level.
    """

    x: Array
    z: Array
    y: Array
    lower: Array
    upper: Array
    offset: Array
    rounding: Array | float | None
    draws: dict[str, Array]
    centre: dict[str, Array]

    def fitted(self, draws: dict[str, Array]) -> Array:
        """For one draw or several, with the rows last."""
        xp, coef = namespace(self, draws), draws["coef"]
        values = matmul(coef.reshape(-1, coef.shape[-1]), self.x.T) + self.offset[None]
        return xp.reshape(values, (*coef.shape[:-1], len(self.y)))

    def scales(self, draws: dict[str, Array]) -> Array:
        """The same for the scale. Where that does not vary, there is one row."""
        scales = draws["scale"][..., None]
        if not self.z.size:
            return scales
        return scales * namespace(self, draws).exp(matmul(draws["scale_slope"], self.z.T))

    def raw(self) -> Array:
        """The residuals of the central fit."""
        fitted = self.fitted(self.centre)
        return self.y.reshape((1,) * (fitted.ndim - 1) + (-1,)) - fitted

    def standardised(self) -> Array:
        """Those, in scales."""
        return self.raw() / self.scales(self.centre)

    def kept(self) -> Array:
        """Whether an MM fit gives each row any weight."""
        return bisquare.weight(self.standardised()) > 0

    def rounding_errors(self) -> Array:
        """Those of the central fit's values."""
        coef = self.centre["coef"]
        return namespace(self).finfo(coef.dtype).eps * matmul(abs(coef), absolute(self.x).T)

    def status(self, posterior: Posterior) -> Array:
        """The draws' worst status, unless these rows are invalid or too coarse for their dtype."""
        xp, error = namespace(self), self.rounding_errors()
        # A remote row is coarse in any dtype, and has a residual to match.
        coarse = (
            error > _COARSEST * (self.scales(self.centre) + absolute(self.raw()))
        ).mean() > 0.5
        own = xp.where(coarse, Status.LOW_PRECISION, Status.OK)
        own = xp.where(xp.isfinite(self.standardised()).all(), own, Status.INVALID_INPUT)
        return worst(xp.append(posterior.status, own), 0).astype("int32")


def censored(y: Array, lower: Array, upper: Array) -> Array:
    """-1 for a response at its lower limit, 1 for one at its upper limit, and otherwise 0."""
    return (y >= upper).astype("int32") - (y <= lower).astype("int32")


def has_law(posterior: Posterior) -> bool:
    """Whether it is of a regression by likelihood."""
    return isinstance(posterior.model, RegressionModel)


def has_levels(posterior: Posterior) -> bool:
    """Whether a regression is one of quantiles."""
    return not (has_law(posterior) or scored.is_mm(posterior))


def middle_level(levels: Array) -> Array:
    """Which level is nearest the median. Its fit is the one that outliers move least."""
    return namespace(levels).argmin(abs(levels - 0.5))


def read(posterior: Posterior, x: Any, y: Any, scale_x: Any) -> FittedRows:
    """Rows that suit a regression of any kind."""
    if not scored.is_linear(posterior):
        raise TypeError("posterior must be of a regression: by likelihood, MM or of quantiles.")
    if is_traced(posterior, x, y, scale_x):
        x = without_dropped(posterior, x)
    else:
        posterior, (x, y, scale_x) = jax.device_get(posterior), on_host(posterior, x, y, scale_x)
    model, rounding = posterior.model, None
    if has_law(posterior):
        checked = scored.checked_rows(posterior, x, y, scale_x)
        table, z, rounding = checked.x, checked.z, checked.rounding
        draws = {**checked.draws, "shape": checked.shape}
        centre = central(draws)
    else:
        table, _ = scored.linear_rows(posterior, x, y, scale_x)
        z, draws, centre = table[:, :0], dict(posterior.draws), {"coef": model.estimate}
        if scored.is_mm(posterior):
            centre["scale"] = model.scale
            draws["scale"] = namespace(model.scale).full(len(draws["coef"]), model.scale)
    recorded = scored.observed(posterior, x, y, scale_x)
    offset = np.zeros(len(table)) if posterior.formula is None else posterior.formula.offsets(x)
    rows = FittedRows(table, z, *recorded, offset, rounding, draws, centre)
    xp = namespace(rows)
    dtype = np.float64 if xp is np else xp.result_type(draws["coef"])
    rows = jax.tree.map(lambda a: xp.asarray(a, dtype), rows)
    if has_levels(posterior):
        return rows._replace(centre={**rows.centre, "scale": _spread(rows)})
    return rows


def warn_unless_ok(status: Array, subject: str) -> None:
    """Warn if one concrete ``status`` is a failure."""
    if not is_traced(status) and (found := Status(int(status))) != Status.OK:
        warn(f"{subject} cannot be trusted, with status {found.name}: {found.advice}.")


def on_host(posterior: Posterior, x: Any, *others: Any) -> list[Any]:
    """Concrete data for a regression, in NumPy or as frames, and without dropped rows."""
    return [fetched(a) for a in (without_dropped(posterior, x), *others)]


def central(draws: dict[str, Array]) -> dict[str, Array]:
    """One central draw. Coefficients get their mean, which respects how they covary."""
    xp = namespace(draws)
    return {
        name: a[0] + (a - a[:1]).mean(axis=0) if a.ndim > 1 else xp.sort(a)[len(a) // 2]
        for name, a in draws.items()
    }


def _spread(rows: FittedRows) -> Array:
    """Each level's median absolute deviation, as an sd; or the mean one, if most rows tie."""
    xp, raw = namespace(rows), rows.raw()
    deviations = abs(raw - xp.median(raw, axis=1, keepdims=True))
    median, mean = xp.median(deviations, axis=1), deviations.mean(axis=1)
    ties = median <= _TIE * xp.median(rows.rounding_errors(), axis=1)
    spread = xp.where(ties, SD_PER_DEVIATION * mean, _SD_PER_MAD * median)
    return xp.where(spread == 0, 1, spread)
