"""The test that a quantile regression has the same slopes at every level."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis.hypotheses import MOST_LISTED, LocationTest, inverted, listed
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Axis, Posterior
from jaxrobust.core.status import Status, flagged
from jaxrobust.quantile_regression.posterior import QuantileRegressionModel
from jaxrobust.regression.scored import is_quantile_regression
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace

_SAME_SLOPE = 1e-12  # Ties in decimal data give slopes that are equal but for their last digits.


@overload
def equal_slopes(
    posterior: Posterior, *, coef: Any = None, joint: Literal[True] = True, level: float = 0.95
) -> LocationTest: ...
@overload
def equal_slopes(
    posterior: Posterior, *, coef: Any = None, joint: Literal[False], level: float = 0.95
) -> dict[str, LocationTest]: ...
@any_mode
def equal_slopes(
    posterior: Posterior, *, coef: Any = None, joint: bool = True, level: float = 0.95
) -> LocationTest | dict[str, LocationTest]:
    """Test that a quantile regression's slopes are the same at all its levels.

    This is Wald's test of the sample's slopes, with the covariance of their draws. They are equal
    if the predictors shift the response's law and leave its spread and shape alone. The intercept
    is free. So is a constant that the columns add up to, as in ``y ~ 0 + group``, whose dummies are
    then tested by their differences from the first.

    Args:
        posterior: Of a quantile regression with at least two levels.
        coef: The name or number of a coefficient, or a list of them. The default is every slope.
        joint: If False, test each coefficient alone, and return a dict by name.
        level: That of the region in the result; static.

    Returns:
        What ``location_test`` does, for the slopes at each level less those at the most central.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()
        >>> x, y = iris.petal_length, iris.petal_width
        >>> posterior = jaxrobust.sample_quantile_regression(jax.random.key(0), x, y, [0.2, 0.8])
        >>> jaxrobust.equal_slopes(posterior).hypothesis
        'the slope of petal_length is equal at levels 0.2 and 0.8'
    """
    if not is_quantile_regression(posterior):
        raise TypeError(
            "posterior must come from sample_quantile_regression or sample_quantile_formula."
        )
    checks.require_choice("joint", joint, (True, False))
    levels, names = (axis.labels for axis in posterior.variables()["coef"].axes)
    num_levels = posterior.draws["coef"].shape[-2]
    if num_levels < 2 or (levels and len(set(levels)) < 2):
        raise ValueError("There is one level to compare; fit several, such as [0.25, 0.5, 0.75].")
    assert names is not None
    constant = _constant(posterior.model, len(names))
    if constant.ndim > 1:
        raise ValueError(f"This is a batch of {constant.shape[:-1]} posteriors; use jax.vmap.")
    chosen = _chosen(coef, names, constant)
    if joint:
        return _test(posterior, chosen, constant, level)
    return {names[j]: _test(posterior, [j], constant, level) for j in chosen}


def _constant(model: QuantileRegressionModel, width: int) -> Array:
    """The coefficients that shift all fitted values alike; zeros if none do."""
    if model.intercept:
        return np.eye(width)[0]
    if model.constant is None:
        raise ValueError("This file does not say whether the columns hide an intercept; fit again.")
    return model.constant if is_traced(model.constant) else np.asarray(model.constant)


def _chosen(coef: Any, names: Sequence[str], constant: Array) -> list[int]:
    """The numbers of the coefficients to test. The first in ``constant`` acts as the intercept."""
    free = [] if is_traced(constant) else np.flatnonzero(constant)[:1].tolist()
    slopes = [j for j in range(len(names)) if j not in free]
    if not slopes:
        raise ValueError("The fit has an intercept alone, and so no slope to test.")
    if coef is None:
        return slopes
    numbers = {key: j for j in slopes for key in (j, names[j])}
    wanted = np.array(coef, object).ravel().tolist()
    if not wanted or any(each not in numbers for each in wanted):
        raise ValueError(
            f"coef must name slopes among {[names[j] for j in slopes[:20]]}, not {coef!r}."
        )
    return list(dict.fromkeys(numbers[each] for each in wanted))


def _test(posterior: Posterior, chosen: list[int], constant: Array, level: float) -> LocationTest:
    levels, names = (axis.labels or () for axis in posterior.variables()["coef"].axes)
    num_levels, xp = posterior.draws["coef"].shape[-2], namespace(constant)
    # Levels with too few rows beyond them are left untested, so the others must not rest on one.
    middle = np.argmin([abs(float(a) - 0.5) for a in levels]) if levels else num_levels // 2
    others, first = np.delete(np.arange(num_levels), middle), xp.argmax(constant != 0)
    shares = constant / xp.where(constant[first] != 0, constant[first], 1)
    slopes = (np.eye(len(names)) - xp.outer(np.arange(len(names)) == first, shares))[:, chosen]
    less_middle = np.eye(num_levels)[others] - np.eye(num_levels)[middle]

    def gaps(draw: dict[str, Array]) -> dict[str, Array]:
        left, right = (jnp.asarray(a, draw["coef"].dtype) for a in (less_middle, slopes))
        gap, size = left @ draw["coef"] @ right, abs(left) @ jnp.abs(draw["coef"]) @ abs(right)
        rounding = max(_SAME_SLOPE, 2 * float(jnp.finfo(gap.dtype).eps)) * size
        return {"gap": jnp.where(abs(gap) < rounding, 0, gap)}

    tested = tuple(names[j] for j in chosen)
    pairs = tuple(f"{levels[i]} - {levels[middle]}" for i in others) if levels else None
    axes = (("gap", (Axis("levels", pairs), Axis("coefficient", tested))),)
    derived = dataclasses.replace(posterior.map(gaps), axes=axes)
    failed = posterior.model.estimate_failed(posterior.status.shape[:-1])
    status = flagged(derived.status, failed[..., None], Status.NOT_CONVERGED)
    derived, estimate = dataclasses.replace(derived, status=status), derived.model.estimate["gap"]
    return inverted(derived, None, _hypothesis(tested, levels, num_levels), None, level, estimate)


def _hypothesis(names: Sequence[str], levels: Sequence[str], num_levels: int) -> str:
    """In words. Traced ``levels`` have no labels."""
    which = listed(names, "terms")
    claim = f"the slope of {which} is" if len(names) == 1 else f"the slopes of {which} are"
    if 0 < len(levels) <= MOST_LISTED:
        return f"{claim} equal at levels {listed(levels, 'levels')}"
    return f"{claim} equal at all {num_levels} levels"
