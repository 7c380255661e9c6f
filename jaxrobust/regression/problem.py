"""Check a regression, and move it into coordinates where float32 can sample it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.results import STATIC, warn_of_failures
from jaxrobust.core.sizes import padded_rows
from jaxrobust.core.status import Status, flagged
from jaxrobust.core.threads import blas_for
from jaxrobust.regression import (
    censoring,
    coef_priors,
    conditioning,
    families,
    responses,
    under_priors,
)
from jaxrobust.regression.bounds import Bounds
from jaxrobust.regression.carried import Pilot
from jaxrobust.regression.coef_priors import Priors
from jaxrobust.regression.conditioning import Baseline, Units
from jaxrobust.regression.families import Family, StudentT, rounding_step
from jaxrobust.regression.fingerprint import fingerprint
from jaxrobust.regression.model import RegressionModel
from jaxrobust.regression.observations import Observations, observe
from jaxrobust.regression.responses import ChainState
from jaxrobust.regression.survey import Survey, survey
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import (
    CHAIN_CLASSES,
    SAMPLERS,
    Parameters,
    Target,
)

MAX_SCALE_COLUMNS = 200
INTERVAL_COST = 10
"""About how many plain rows a rounded or a censored one costs."""

_SHARED_CLASS = 128  # Up to so many rows, one program serves any share of censored ones.
_START_MARGIN = 0.2  # Between a chain's first shape and a bound, as a share of their range.
_NORMAL_EP = 0.7  # The normal law's coordinate among the EP shapes.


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
        if units.ranges is not None:
            draws["coef"] = xp.clip(
                draws["coef"], *(xp.broadcast_to(a, coef.shape) for a in units.ranges)
            )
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
        if self.model.censored is not None:
            raise ValueError("with_response cannot change censored responses; prepare them anew.")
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
    censored: Any = None,
    coef_prior: Mapping[Any, Any] | None = None,
    sampler: str | None = None,
) -> RegressionProblem:
    """Check and condition the arguments of ``sample_regression``, for the samplers' own use.

    Without a ``sampler`` the problem suits all three, so no rounding is inferred from ties.
    """
    return prepare_with_pilot(
        x, y, family, intercept, scale_x, where, censored, coef_prior, sampler
    )[0]


def prepare_with_pilot(
    x: Any,
    y: Any,
    family: Family,
    intercept: bool,
    scale_x: Any,
    where: Any,
    censored: Any,
    coef_prior: Any,
    sampler: str | None,
) -> tuple[RegressionProblem, Pilot]:
    """The problem, and what the search for bad leverage points can use again."""
    if sampler is not None:
        checks.require_choice("sampler", sampler, tuple(SAMPLERS))
    family, valid = families.checked(family)
    checks.require_choice("intercept", intercept, (True, False))
    intercept = bool(intercept)
    data = observe(x, y, scale_x, where, censored, intercept)
    with blas_for(data.x.values.size * data.x.values.shape[1]):
        valid &= _check_predictors(data, family, intercept)
        labels = design.labels(data.x.names, data.x.values.shape[1], intercept)
        priors = coef_priors.checked(coef_prior, labels)
        proper = np.zeros(len(labels), bool) if priors is None else priors.proper
        standardised = conditioning.standardise(data, family, intercept, priors)
        found = survey(data, standardised, family, intercept, proper, sampler not in (None, "nuts"))
        model = _model(data, found, priors, intercept, labels)
        return _problem(data, found._replace(valid=valid & found.valid), priors, model)


def _model(
    data: Observations,
    found: Survey,
    priors: Priors | None,
    intercept: bool,
    labels: tuple[str, ...],
) -> RegressionModel:
    bounds, standardised = found.bounds, found.standardised
    facts = bounds.least, bounds.most, standardised.scale_centre, standardised.scale_sd
    known = fingerprint([a.restored() for a in (data.x, data.y, data.z)], data.y.num_present)
    censored = censoring.remembered(data, found.family)
    if data.on_device:
        facts, known, censored = _on_device((facts, known, censored), data.dtype)
    names = labels, data.x.names, data.z.names
    model = RegressionModel(
        found.family, *facts, found.ties, intercept, *names, known, data.num_kept
    )
    return dataclasses.replace(model, **censored, coef_prior=priors.given if priors else None)


def _problem(
    data: Observations, found: Survey, priors: Priors | None, model: RegressionModel
) -> tuple[RegressionProblem, Pilot]:
    standardised, modes, valid = found.standardised, found.modes, found.valid
    coarse: Flag = np.False_
    if priors is None:
        factor = conditioning.whitening_factor(standardised.rows, modes)
        conditioned = conditioning.around(standardised, modes, factor)
    else:
        conditioned, coarse = under_priors.around(priors, found, data.dtype)
        valid &= priors.valid
    arrays, units, baseline, whitening, collapsed = conditioned
    if not is_traced(collapsed):
        _require_resolved(arrays, collapsed, bool(data.z.values.size))
    if data.on_device:
        units = _on_device(units, data.dtype)
    xp = namespace(valid, collapsed)
    valid &= xp.isfinite(arrays["y"]).all() & xp.isfinite(arrays["w"]).all()
    status = xp.where(valid, xp.where(collapsed, Status.COLLAPSED, Status.OK), Status.INVALID_INPUT)
    status = flagged(status.astype("int32"), coarse)
    target = _target(arrays, data, found.family, found.bounds)
    baseline = baseline._replace(w=in_dtype(baseline.w, data.dtype))
    if data.where is not None:
        baseline = baseline._replace(where=data.where, positions=data.positions)
    pilot = Pilot(data, standardised, found.spare, whitening)
    return RegressionProblem(target, units, baseline, model, status, data.num_given), pilot


def in_dtype(tree: Any, dtype: DTypeLike) -> Any:
    """``tree``'s numbers in one dtype. Concrete ones go to the host, where nothing compiles."""

    def cast(a: Any) -> Array:
        truth = getattr(a, "dtype", None) == np.bool_
        return a if truth else (jnp if is_traced(a) else np).asarray(a, dtype)

    with np.errstate(over="ignore"):
        return jax.tree.map(cast, tree)


def _on_device(tree: Any, dtype: DTypeLike) -> Any:
    """Leaf by leaf, since ``vmap`` cannot put leaves with different batch axes at once."""
    return jax.tree.map(jax.device_put, in_dtype(tree, dtype))


def in_size_class(target: Target, seconds_per_row: float) -> Target:
    """A concrete target, padded to one of the few numbers of rows that programs are kept for."""
    counts = len(target.y), target.length - len(target.y)
    if counts[1] and target.length <= _SHARED_CLASS:
        counts = target.length, target.length
    if (size := padded_rows(counts[0], seconds_per_row)) is None:
        return target
    others = counts[1] and padded_rows(counts[1], INTERVAL_COST * seconds_per_row)
    return target.padded(size, others or counts[1])


def _check_predictors(data: Observations, family: Family, intercept: bool) -> Array:
    """Raise unless the predictors suit the family and have full rank; or say so, if traced."""
    q = data.z.values.shape[1]
    checks.require_size("The number of columns of scale_x", q, MAX_SCALE_COLUMNS)
    if families.is_jeffreys_rule(family) and (q or rounding_step(family) is not None):
        raise ValueError(
            'prior="jeffreys-rule" is derived for one scale and exact responses; with scale_x or '
            "rounding, use the default prior."
        )
    if data.limits is not None:
        censoring.require_suitable(family)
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
    numbers, num_present = censoring.split(numbers, data, family)
    if num_present is not None:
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
