"""Maximum-likelihood fits with Wald intervals, to set beside the posterior."""

import dataclasses
import statistics
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced, is_tracing
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.precision import is_coarse
from jaxrobust.core.results import STATIC, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.regression import families, theory
from jaxrobust.regression.bounds import likelihood_bounds, shape_bounds
from jaxrobust.regression.derivative import following
from jaxrobust.regression.families import Family, StudentT
from jaxrobust.regression.problem import in_dtype, in_size_class, prepare_regression
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, held, namespace
from jaxrobust_kernels.numerics.linalg import invert, matmul
from jaxrobust_kernels.regression import Profile, Target, maximise

_SECONDS_PER_ENTRY = 2e-5  # About what an entry of the predictors adds to a fit on a CPU.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class RegressionFit:
    """A maximum-likelihood fit.

    Attributes:
        estimate: "coef", "scale", and "df" or "power" unless that is fixed.
        standard_error: The same entries, from the expected information at the estimate.
        at_floor: Whether df or power is at its least value.
        at_cap: Whether it is at ``shape_max``. At either end, its Wald interval means little.
        coef_names: A label for each coefficient.
    """

    estimate: dict[str, Array]
    standard_error: dict[str, Array]
    log_likelihood: Array
    at_floor: Array
    at_cap: Array
    status: Array
    coef_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether the maximum was found."""
        return self.status == Status.OK

    @any_mode
    def interval(self, level: float = 0.95) -> dict[str, tuple[Array, Array]]:
        """The lower and upper Wald limits of each entry of ``estimate``."""
        z = statistics.NormalDist().inv_cdf((1 + checks.level(level)) / 2)
        reach = {name: z * error for name, error in self.standard_error.items()}
        return {name: (a - reach[name], a + reach[name]) for name, a in self.estimate.items()}


@any_mode
@explains_lacking
def fit_regression(
    x: Any,
    y: Any,
    *,
    family: Family = StudentT(),
    intercept: bool = True,
    where: Any = None,
    shape_max: float = 100.0,
    scale_form: str = "moment",
) -> RegressionFit:
    """Maximise the likelihood of the model that ``sample_regression`` describes.

    Every number of the result is differentiable in ``x``, ``y`` and a fixed df or power.

    Args:
        x: ``(n, k)`` predictors, or None.
        y: ``(n,)`` responses.
        family: The law of the errors. Its bounds apply, and its prior does not.
        intercept: Whether to add a column of ones in front of ``x``.
        where: A boolean for each row, or the name of such a column of ``x``. Rows where it is
            False are absent, whatever they hold.
        shape_max: The cap on df or power, whose estimates can be infinite; static.
        scale_form: Which EP scale to report, as in ``convert_scale``.
    """
    family, _ = families.checked(family)
    if families.rounding_step(family) is not None:
        raise ValueError("Only sample_regression fits rounded responses; drop rounding.")
    if not 1 < (shape_max := checks.real("shape_max", shape_max)) <= 1e4:
        raise ValueError(f"shape_max must be above 1 and at most 10000, not {shape_max}.")
    checks.require_choice("scale_form", scale_form, theory.SCALE_FORMS)
    family = families.changed(family, prior=type(family).prior)
    fixed_x, fixed_y, fixed_family = (held(a) if is_traced(a) else a for a in (x, y, family))
    problem = prepare_regression(
        fixed_x, fixed_y, family=fixed_family, intercept=intercept, where=where
    )
    target, n, dtype = problem.target, problem.target.num_rows, problem.target.y.dtype
    eager = not is_tracing(problem, x, y, family)
    to_device = eager and problem.on_device
    if eager:
        problem = jax.device_get(problem)
        target = in_size_class(target, _SECONDS_PER_ENTRY * len(target.w))
    model, good = problem.model, problem.status == Status.OK
    least, most = model.shape_min, model.shape_max
    if is_traced(family):  # The same numbers, with their derivatives.
        moving = constant_unless(good, family)
        least, most, _ = shape_bounds(moving, n, len(target.w), model.num_ties, None)
    bounds = likelihood_bounds(family, n, model.num_ties, least, most, shape_max)
    bounds = constant_unless(bounds.valid, bounds)
    lower, upper = in_dtype(bounds.coordinates(family.law), dtype)
    target = following(target, problem, x, y, good & bounds.valid)
    target = dataclasses.replace(target, lower=lower, upper=upper)
    found = _fit(target, scale_form if family.law == "ep" else "moment")
    fit, root, errors = jax.device_get(found) if eager else found

    xp = namespace(fit, problem.units)
    estimate, shape = problem.draws(fit.parameters), fit.parameters.shape
    at_floor, at_cap = target.free & (shape >= upper), target.free & (shape <= lower)
    if target.free:
        value = xp.where(at_floor, bounds.least, estimate[family.shape_name])
        estimate[family.shape_name] = xp.where(at_cap, bounds.most, value)
    coef_errors = matmul(problem.units.mixing / problem.units.scale, root)
    largest = xp.abs(coef_errors).max(axis=1)
    coef_errors = largest * xp.sqrt(((coef_errors / largest[:, None]) ** 2).sum(axis=1))
    estimate["scale"] = estimate["scale"] * errors["ratio"]
    standard_error = {
        "coef": estimate["scale"] * coef_errors,
        "scale": estimate["scale"] * errors["scale"],
    }
    if target.free:
        standard_error[family.shape_name] = errors["shape"].astype(largest.dtype)
    numbers = estimate, standard_error, fit.log_likelihood - n * xp.log(problem.units.scale)
    estimate, standard_error, _ = numbers = in_dtype(numbers, dtype) if to_device else numbers
    status = xp.where(fit.converged, Status.OK, Status.NOT_CONVERGED)
    status = xp.where(
        is_coarse(estimate["coef"], standard_error["coef"]).any(), Status.LOW_PRECISION, status
    )
    status = xp.where(problem.status == Status.OK, status, problem.status)
    status = xp.where(bounds.valid, status, Status.INVALID_INPUT).astype("int32")
    warn_of_failures(status, "fits")
    estimate, standard_error, log_likelihood = jax.tree.map(
        lambda a: xp.where(status == Status.INVALID_INPUT, xp.nan, a), numbers
    )
    result = RegressionFit(
        estimate, standard_error, log_likelihood, at_floor, at_cap, status, model.coef_names
    )
    return jax.device_put(result) if to_device else result


@programs.jit("scale_form")
def _fit(target: Target, scale_form: str) -> tuple[Profile, jax.Array, dict[str, Array]]:
    """The fit, a root of the coefficients' covariance at scale one, and the other errors.

    The scale's error is relative, and "ratio" is the reported scale over the moment one.
    """
    fit, n = maximise(target), target.num_rows
    coordinate = fit.parameters.shape
    shape = {"t": 1 / coordinate, "ep": coordinate**-2, "normal": 2 + coordinate}[target.law]
    at = theory.information(target.law, shape, scale_form)
    root = jnp.linalg.cholesky(invert(matmul(target.w, target.w.T)) / at.location)
    variance = 1 / at.shape if target.free else 0
    errors = {
        "scale": jnp.sqrt((1 / at.scale + at.slope**2 * variance) / n),
        "shape": jnp.sqrt(variance / n),
        "ratio": theory.convert_scale(1.0, shape, scale_form),
    }
    return fit, root, errors
