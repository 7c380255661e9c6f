"""Check a regression, and move it into coordinates where float32 can sample it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks, design
from jaxrobust.core.backend import is_traced, refuse_derivatives
from jaxrobust.core.model import Evidence, Model
from jaxrobust.core.results import STATIC, Posterior, warn
from jaxrobust.core.status import Status
from jaxrobust.regression import conditioning, families
from jaxrobust.regression.bounds import Bounds, shape_bounds, ties_raise_df_min
from jaxrobust.regression.conditioning import Standardised, Units
from jaxrobust.regression.families import Family, StudentT
from jaxrobust.regression.fingerprint import Fingerprint, fingerprint
from jaxrobust.regression.ties import Ties, fits_all_cells
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import pilot
from jaxrobust_kernels.regression.chains import SAMPLERS
from jaxrobust_kernels.regression.modes import Modes, search
from jaxrobust_kernels.regression.target import Parameters, Target

MAX_SCALE_COLUMNS = 200


@jax.tree_util.register_dataclass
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
    """

    family: Family
    shape_min: Array
    shape_max: Array
    scale_centre: Array
    scale_sd: Array
    num_ties: Array
    intercept: bool = dataclasses.field(metadata=STATIC)
    coef_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    scale_names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    fingerprint: Fingerprint | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The likelihood, which needs no correction."""
        return dataclasses.replace(super().evidence(posterior, var), parametric=True)

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """The law of the errors, for their scale."""
        return {"family, which defines the scale": self.family.law} if var == "scale" else {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegressionProblem:
    """A regression that is ready for the samplers.

    Attributes:
        target: What ``init`` and ``step`` take.
        status: ``OK``, or why traced input cannot be fitted.
    """

    target: Target
    units: Units
    model: RegressionModel
    status: Array

    def draws(self, parameters: Parameters) -> dict[str, Array]:
        """A state's ``parameters`` in the data's units. They may have leading axes.

        The result is NumPy float64 if the data were on the host and nothing is traced.
        """
        units, family = self.units, self.model.family
        if isinstance(units.coef, np.ndarray) and not is_traced(parameters):
            parameters = jax.tree.map(lambda a: np.asarray(a, np.float64), parameters)
        coef, scale_coef, log_scale, shape = parameters
        xp = namespace(parameters, units)
        draws = {"coef": xp.broadcast_to(units.coef, coef.shape) + matmul(coef, units.mixing.T)}
        if family.law == "ep":
            log_scale = log_scale + 2 * shape**2 * xp.log(shape)
        draws["scale"] = units.scale * xp.exp(log_scale)
        if self.target.free:
            shape = shape ** (-1 if family.law == "t" else -2)
            draws[family.shape_name] = xp.clip(shape, self.model.shape_min, self.model.shape_max)
        if scale_coef.shape[-1]:
            scale_coef = xp.broadcast_to(units.scale_coef, scale_coef.shape) + scale_coef
            draws["scale_slope"] = matmul(scale_coef, units.rotation.T / self.model.scale_sd[None])
        invalid = self.status == Status.INVALID_INPUT
        return {name: xp.where(invalid, xp.nan, a) for name, a in draws.items()}


def prepare_regression(
    x: Any,
    y: Any,
    *,
    family: Family = StudentT(),
    intercept: bool = True,
    scale_x: Any = None,
    sampler: str | None = None,
) -> RegressionProblem:
    """Check and condition the arguments of ``sample_regression``, for the samplers' own use.

    Without a ``sampler`` the problem suits all three, so no rounding is inferred from ties.
    """
    if sampler is not None:
        checks.require_choice("sampler", sampler, tuple(SAMPLERS))
    family, valid = families.checked(family)
    checks.require_choice("intercept", intercept, (True, False))
    intercept = bool(intercept)
    checks.require_aligned(y, x=x, scale_x=scale_x)
    x_eps, y_eps, z_eps = map(design.precision, (x, y, scale_x))
    y = design.response(y)
    x, names = design.predictors("x", x, len(y))
    z, scale_names = design.predictors("scale_x", scale_x, len(y))
    checks.require_size("The number of columns of scale_x", z.shape[1], MAX_SCALE_COLUMNS)
    if families.is_jeffreys_rule(family) and (z.size or _rounding(family) is not None):
        raise ValueError(
            'prior="jeffreys-rule" is derived for one scale and exact responses; with scale_x or '
            "rounding, use the default prior."
        )
    x, y, z = refuse_derivatives("A regression fit", (x, y, z))
    dtype = jnp.result_type(float)
    given = [a.dtype for a in (x, y, z) if isinstance(a, jax.Array) and a.dtype.kind not in "biu"]
    dtype = jnp.result_type(jnp.float32, *given) if given else dtype
    whitened = design.whiten("x", x, names, intercept, x_eps)
    valid &= whitened.valid & (
        design.whiten("scale_x", z, scale_names, True, z_eps).valid if z.size else True
    )
    frame = conditioning.frame((x, y, z), (x_eps, y_eps), family, intercept, dtype)
    labels, k = design.labels(names, x.shape[1], intercept), x.shape[1] + intercept
    fit, exact = _least_squares(frame.rows, family)
    starts, ties, found = [fit], np.int64(k), None
    if isinstance(family, StudentT):
        robust, *tied = pilot.robust_starts(frame.rows)
        starts += robust
        if family.rounding is None:
            ties, found = _count_ties(frame, y, y_eps, labels, *tied)
        if found and sampler not in (None, "nuts"):
            family, frame = _with_rounding(family, frame, ties, found)
    rounding = _rounding(family)
    bounds, modes = _survey(frame, family, starts, ties if rounding is None else np.int64(k), found)
    data, units, collapsed = conditioning.around(frame, modes)
    if not is_traced(collapsed):
        _require_resolved(data, collapsed, bool(z.size))

    lower, upper = bounds.coordinates(family.law)
    numbers = {**data, "half": None if rounding is None else rounding * data["half"]}
    numbers |= {"lower": lower, "upper": upper}
    numbers["starts"] = _start_shapes(data["starts"], lower, upper, family.law)
    target = Target(
        **jax.tree.map(
            lambda a: a.astype(dtype) if is_traced(a) else np.asarray(a, dtype), numbers
        ),
        prior=None if isinstance(family.prior, str) else family.prior,
        law=family.law,
        prior_name=family.prior if isinstance(family.prior, str) else "",
        free=families.is_free(family),
    )
    facts = bounds.least, bounds.most, frame.scale_centre, frame.scale_sd
    known = fingerprint(x, y, z)
    if any(isinstance(a, jax.Array) for a in (x, y, z)):
        units, facts, known = jax.tree.map(lambda a: jnp.asarray(a, dtype), (units, facts, known))
    model = RegressionModel(family, *facts, ties, intercept, labels, names, scale_names, known)
    valid &= bounds.valid & ~exact
    xp = namespace(valid, collapsed)
    valid &= xp.isfinite(data["y"]).all() & xp.isfinite(data["w"]).all()
    status = xp.where(valid, xp.where(collapsed, Status.COLLAPSED, Status.OK), Status.INVALID_INPUT)
    return RegressionProblem(target, units, model, status.astype("int32"))


def _rounding(family: Family) -> Array | None:
    return getattr(family, "rounding", None)


def _least_squares(rows: pilot.Rows, family: Family) -> tuple[Array, Array]:
    """The least-squares fit, and whether traced data leave the errors no scale."""
    fit, exact = pilot.least_squares(rows)
    on_host = namespace(rows) is np
    if on_host and exact:
        raise ValueError(
            "The fit is exact: y is constant or a linear function of x, to within rounding, so "
            "the errors have no scale to estimate. Check that x does not hold y."
        )
    if on_host and _rounding(family) is not None and fits_all_cells(rows):
        raise ValueError(
            "The posterior does not exist: one fit passes within half of the rounding step of "
            "every response, so the scale may be zero. Check the step."
        )
    return fit, exact | (rows.sizes(fit).max() < rows.half)


def _count_ties(
    frame: Standardised, y: Array, eps: Array, labels: tuple[str, ...], coef: Array, on_fit: Array
) -> tuple[Array, Ties | None]:
    """The most rows on one fit, and that fit if they are concrete and more than any fit meets."""
    xp = namespace(on_fit)
    ties = xp.maximum(xp.maximum(on_fit.sum(), frame.num_equal), len(coef))
    if xp is not np or ties == len(coef):
        return ties, None
    with np.errstate(all="ignore"):
        return ties, Ties.of(y, eps.item(), frame, coef, on_fit, labels)


def _with_rounding(
    family: StudentT, frame: Standardised, ties: Array, found: Ties
) -> tuple[StudentT, Standardised]:
    """Take the responses as rounded, if that explains ties which would otherwise raise df_min."""
    n, k = frame.rows.x.shape
    raised = ties_raise_df_min(family, n, k, ties)
    if is_traced(raised) or families.is_jeffreys_rule(family):
        return family, frame
    if not raised or found.step is None:
        return family, frame
    warn(
        f"y is fitted as rounded to a step of {found.step:.10g}: it lies on that grid, and {ties} "
        f"of the {n} rows are tied. StudentT(rounding=...) sets the step."
    )
    rows = frame.rows._replace(half=found.step / 2 / frame.size)
    return dataclasses.replace(family, rounding=found.step), frame._replace(rows=rows)


def _survey(
    frame: Standardised, family: Family, starts: list[Array], ties: Array, found: Ties | None
) -> tuple[Bounds, Modes]:
    """The shapes at which the posterior exists, and its modes."""
    rows, (n, k) = frame.rows, frame.rows.x.shape
    xp, shapes = namespace(rows), [0.0]
    bounds = shape_bounds(family, n, k, ties, found)
    if family.law == "t":
        lower, upper = bounds.coordinates("t")
        if xp is np and is_traced(bounds):  # The data stay on the host all the same.
            lower, upper = 0.0, (n - ties) / (2 * ties)
        shapes = [xp.clip(x, lower, upper) for x in (1.0, 0.1)[: 1 + families.is_free(family)]]
    df = n - k * (not families.is_jeffreys_rule(family))
    return bounds, search(rows, starts, shapes, frame.rotation, df, family.law == "t")


def _require_resolved(data: dict[str, Any], collapsed: Array, heteroscedastic: bool) -> None:
    if not (np.isfinite(data["y"]).all() and np.isfinite(data["w"]).all()):
        raise ValueError("x or y spans more than float64 can hold; drop its most remote rows.")
    if collapsed:
        remedy = (
            "Drop the columns of scale_x that single out tied rows, or c"
            if heteroscedastic
            else "C"
        )
        raise ValueError(
            f"The fit is exact for some rows, whose scale falls to the rounding of y. {remedy}heck "
            "that y has more digits than its errors need."
        )


def _start_shapes(starts: Parameters, lower: Array, upper: Array, law: str) -> Parameters:
    """Put the starts well inside the shape's bounds. An EP chain starts at the normal law."""
    xp = namespace(starts, lower, upper)
    margin = 0.2 * xp.minimum(upper - lower, 1)
    shape = starts.shape + 0.7 * (law == "ep")
    return starts._replace(shape=xp.clip(shape, lower + margin, upper - margin))
