"""Check a regression, and move it into coordinates where float32 can sample it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import Evidence, Model, by_sample
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import STATIC, Posterior, warn, warn_of_failures
from jaxrobust.core.sizes import padded_rows
from jaxrobust.core.status import Status
from jaxrobust.core.threads import blas_for
from jaxrobust.regression import conditioning, families, responses
from jaxrobust.regression.bounds import Bounds, Count, shape_bounds, ties_raise_df_min
from jaxrobust.regression.carried import Pilot
from jaxrobust.regression.conditioning import Baseline, Standardised, Units
from jaxrobust.regression.families import Family, StudentT, rounding_step
from jaxrobust.regression.fingerprint import Fingerprint, fingerprint
from jaxrobust.regression.observations import Observations, observe
from jaxrobust.regression.responses import ChainState
from jaxrobust.regression.ties import Ties, fits_all_cells
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import (
    CHAIN_CLASSES,
    SAMPLERS,
    Modes,
    Parameters,
    ScaledRows,
    Target,
    least_squares,
    robust_starts,
    search,
)

MAX_SCALE_COLUMNS = 200
_START_MARGIN = 0.2  # Between a chain's first shape and a bound, as a share of their range.
_NORMAL_EP = 0.7  # The normal law's coordinate among the EP shapes.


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


for _class in CHAIN_CLASSES:
    pytrees.exportable(_class)


@pytrees.result
@dataclasses.dataclass(frozen=True)
class RegressionProblem:
    """A regression that is ready for the samplers.

    Attributes:
        target: What ``init`` and ``step`` take.
        status: ``OK``, or why traced input cannot be fitted.
        num_rows: Rows of the data as given.
    """

    target: Target
    units: Units
    baseline: Baseline
    model: RegressionModel
    status: Array
    num_rows: int = dataclasses.field(metadata=STATIC)

    @property
    def on_device(self) -> bool:
        """Whether results are JAX arrays even if nothing is traced, as the data were."""
        return isinstance(self.units.coef, jax.Array)

    @any_mode
    def draws(self, parameters: Parameters) -> dict[str, Array]:
        """A state's ``parameters`` in the data's units. They may have leading axes.

        The result is NumPy float64 if the data were on the host and nothing is traced.
        """
        units, family = self.units, self.model.family
        if not (self.on_device or is_traced(parameters)):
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

    @any_mode
    def with_response(self, y: Any, state: ChainState) -> tuple["RegressionProblem", ChainState]:
        """This problem with other responses, and one chain's state made ready for its target.

        The chain keeps its parameters and its tuning. The predictors, the mask, the units and the
        prior, with its range of df, stay as they were prepared.

        Args:
            y: ``(num_rows,)`` responses, in the data's units.
            state: From any sampler's ``init`` or ``step``. ``vmap`` serves many chains.

        Returns:
            The problem and the state. Traced responses that are not finite give
            ``INVALID_INPUT``, and a chain that is NaN from then on.
        """
        y = responses.checked(y, state, self.target, self.baseline, self.num_rows)
        target, state, status = responses.replace(y, state, self.target, self.baseline, self.status)
        warn_of_failures(status, "chains")
        return dataclasses.replace(self, target=target, status=status), state


@any_mode
@explains_lacking
def prepare_regression(
    x: Any,
    y: Any,
    *,
    family: Family = StudentT(),
    intercept: bool = True,
    scale_x: Any = None,
    where: Any = None,
    sampler: str | None = None,
) -> RegressionProblem:
    """Check and condition the arguments of ``sample_regression``, for the samplers' own use.

    Without a ``sampler`` the problem suits all three, so no rounding is inferred from ties.
    """
    return prepare_with_pilot(x, y, family, intercept, scale_x, where, sampler)[0]


def prepare_with_pilot(
    x: Any, y: Any, family: Family, intercept: bool, scale_x: Any, where: Any, sampler: str | None
) -> tuple[RegressionProblem, Pilot]:
    """The problem, and what the search for bad leverage points can use again."""
    if sampler is not None:
        checks.require_choice("sampler", sampler, tuple(SAMPLERS))
    family, valid = families.checked(family)
    checks.require_choice("intercept", intercept, (True, False))
    intercept = bool(intercept)
    data = observe(x, y, scale_x, where, intercept)
    with blas_for(data.x.values.size * data.x.values.shape[1]):
        return _prepare(data, family, valid, intercept, sampler)


def _prepare(
    data: Observations, family: Family, valid: Any, intercept: bool, sampler: str | None
) -> tuple[RegressionProblem, Pilot]:
    valid &= _check_predictors(data, family, intercept)
    standardised = conditioning.standardise(data, family, intercept)
    labels = design.labels(data.x.names, data.x.values.shape[1], intercept)
    fit, exact = _least_squares(standardised.rows, family)
    starts, untied = [fit], np.int64(len(labels))
    ties: Count = untied
    found = spare = None
    if isinstance(family, StudentT):
        robust, spare, *tied = robust_starts(standardised.rows)
        starts += robust
        spare = namespace(spare).vstack([*robust, spare])
        if family.rounding is None:
            ties, found = _count_ties(standardised, data, labels, *tied)
        if found and sampler not in (None, "nuts"):
            family, standardised = _with_rounding(family, standardised, ties, found)
    binding = ties if rounding_step(family) is None else untied
    bounds, modes = _survey(standardised, family, starts, binding, found)
    arrays, units, baseline, whitening, collapsed = conditioning.around(standardised, modes)
    if not is_traced(collapsed):
        _require_resolved(arrays, collapsed, bool(data.z.values.size))

    facts = bounds.least, bounds.most, standardised.scale_centre, standardised.scale_sd
    known = fingerprint(data.x.restored(), data.y.restored(), data.z.restored(), data.y.num_present)
    if data.on_device:
        units, facts, known = jax.device_put(in_dtype((units, facts, known), data.dtype))
    names = labels, data.x.names, data.z.names
    model = RegressionModel(family, *facts, ties, intercept, *names, known, data.num_kept)
    valid &= bounds.valid & ~exact
    xp = namespace(valid, collapsed)
    valid &= xp.isfinite(arrays["y"]).all() & xp.isfinite(arrays["w"]).all()
    status = xp.where(valid, xp.where(collapsed, Status.COLLAPSED, Status.OK), Status.INVALID_INPUT)
    target = _target(arrays, data, family, bounds)
    baseline = baseline._replace(w=in_dtype(baseline.w, data.dtype))
    if data.where is not None:
        baseline = baseline._replace(where=data.where, positions=data.positions)
    status, pilot = status.astype("int32"), Pilot(data, standardised, spare, whitening)
    return RegressionProblem(target, units, baseline, model, status, data.num_given), pilot


def in_dtype(tree: Any, dtype: DTypeLike) -> Any:
    """``tree`` in one dtype. Concrete leaves go to the host, where nothing compiles."""
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda a: (jnp if is_traced(a) else np).asarray(a, dtype), tree)


def in_size_class(target: Target, seconds_per_row: float) -> Target:
    """A concrete target, padded to one of the few numbers of rows that programs are kept for."""
    size = padded_rows(len(target.y), seconds_per_row)
    return target if size is None else target.padded(size)


def _check_predictors(data: Observations, family: Family, intercept: bool) -> Array:
    """Raise unless the predictors suit the family and have full rank; or say so, if traced."""
    q = data.z.values.shape[1]
    checks.require_size("The number of columns of scale_x", q, MAX_SCALE_COLUMNS)
    if families.is_jeffreys_rule(family) and (q or rounding_step(family) is not None):
        raise ValueError(
            'prior="jeffreys-rule" is derived for one scale and exact responses; with scale_x or '
            "rounding, use the default prior."
        )
    valid = data.x.has_full_rank("x", intercept)
    if data.y.num_present is not None:
        valid &= data.y.num_present > data.x.values.shape[1] + intercept
    return valid & data.z.has_full_rank("scale_x", True) if q else valid


def _target(arrays: dict[str, Any], data: Observations, family: Family, bounds: Bounds) -> Target:
    """The samplers' posterior, from the ``arrays`` of ``conditioning.around``."""
    (lower, upper), step = bounds.coordinates(family.law), rounding_step(family)
    numbers: dict[str, Any] = arrays | {
        "half": None if step is None else step * arrays["half"],
        "lower": lower,
        "upper": upper,
        "starts": _start_shapes(arrays["starts"], lower, upper, family.law),
    }
    if (num_present := data.y.num_present) is not None:
        # With too few rows the result is flagged, but its chains still run, and need a positive df.
        num_present = operand(num_present.clip(len(arrays["w"]) + 1))
    return Target(
        **in_dtype(numbers, data.dtype),
        prior=None if isinstance(family.prior, str) else family.prior,
        law=family.law,
        prior_name=family.prior if isinstance(family.prior, str) else "",
        free=families.is_free(family),
        num_present=num_present,
    )


def _least_squares(rows: ScaledRows, family: Family) -> tuple[Array, Array]:
    """The least-squares fit, and whether traced data leave the errors no scale."""
    fit, exact = least_squares(rows)
    on_host = namespace(rows) is np
    if on_host and exact:
        raise ValueError(
            "The fit is exact: y is constant or a linear function of x, to within rounding, so "
            "the errors have no scale to estimate. Check that x does not hold y."
        )
    if on_host and rounding_step(family) is not None and fits_all_cells(rows):
        raise ValueError(
            "The posterior does not exist: one fit passes within half of the rounding step of "
            "every response, so the scale may be zero. Check the step."
        )
    return fit, exact | (rows.sizes(fit).max() < rows.half)


def _count_ties(
    standardised: Standardised,
    data: Observations,
    labels: tuple[str, ...],
    coef: Array,
    on_fit: Array,
) -> tuple[Array, Ties | None]:
    """The most rows on one fit, and that fit if they are concrete and more than any fit meets."""
    xp = namespace(on_fit)
    ties = xp.maximum(xp.maximum(on_fit.sum(), standardised.num_equal), len(coef))
    if xp is not np or ties == len(coef):
        return ties, None
    with np.errstate(all="ignore"):
        return ties, Ties.of(data, standardised, coef, on_fit, labels)


def _with_rounding(
    family: StudentT, standardised: Standardised, ties: Count, found: Ties
) -> tuple[StudentT, Standardised]:
    """Take the responses as rounded, if that explains ties which would otherwise raise df_min."""
    n, k = standardised.rows.x.shape
    raised = ties_raise_df_min(family, n, k, ties)
    if is_traced(raised) or families.is_jeffreys_rule(family):
        return family, standardised
    if not raised or found.step is None:
        return family, standardised
    warn(
        f"y is fitted as rounded to a step of {found.step:.10g}: it lies on that grid, and {ties} "
        f"of the {n} rows are tied. StudentT(rounding=...) sets the step."
    )
    rows = standardised.rows._replace(half=found.step / 2 / standardised.size)
    return dataclasses.replace(family, rounding=found.step), standardised._replace(rows=rows)


def _survey(
    standardised: Standardised, family: Family, starts: list[Array], ties: Count, found: Ties | None
) -> tuple[Bounds, Modes]:
    """The shapes at which the posterior exists, and its modes."""
    rows = standardised.rows
    shapes: list[Array | float] = [0.0]
    xp, n, k = namespace(rows), rows.num_rows, rows.x.shape[1]
    bounds = shape_bounds(family, n, k, ties, found)
    if family.law == "t":
        lower, upper = bounds.coordinates("t")
        if xp is np and is_traced(bounds):  # The data stay on the host all the same.
            lower, upper = 0.0, (n - ties) / (2 * ties)
        shapes = [xp.clip(x, lower, upper) for x in (1.0, 0.1)[: 1 + families.is_free(family)]]
    df = n - k * (not families.is_jeffreys_rule(family))
    return bounds, search(rows, starts, shapes, standardised.rotation, df, family.law == "t")


def _require_resolved(arrays: dict[str, Any], collapsed: Array, heteroscedastic: bool) -> None:
    if not (np.isfinite(arrays["y"]).all() and np.isfinite(arrays["w"]).all()):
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


def _start_shapes(
    starts: Parameters, lower: Array | float, upper: Array | float, law: str
) -> Parameters:
    """Put the starts well inside the shape's bounds. An EP chain starts at the normal law."""
    xp = namespace(starts, lower, upper)
    margin = _START_MARGIN * xp.minimum(upper - lower, 1)
    shape = starts.shape + _NORMAL_EP * (law == "ep")
    return starts._replace(shape=xp.clip(shape, lower + margin, upper - margin))
