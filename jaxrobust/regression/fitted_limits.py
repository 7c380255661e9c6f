"""Apply a fit's detection limits to the rows that it is to score."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.core.rows import take
from jaxrobust.regression import limits
from jaxrobust.regression.families import rounding_step
from jaxrobust.regression.fingerprint import matches
from jaxrobust.regression.limits import Limits
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels.numerics.arrays import Array, Flag


class Censored(NamedTuple):
    """Responses that are moved in to their limits, with ``sides`` as ``limits.censor`` gives them.

    ``sides`` and ``limits`` are None if the fit has no limits.
    """

    y: Array
    sides: Array | None = None
    limits: Limits | None = None


def censor(
    posterior: Posterior, frame: Any, y: Array, eps: Array, censored: Any = None
) -> Censored:
    """By the limits ``censored``, or else the fit's. A formula's may name columns of ``frame``.

    The fit's limits by row suit only its own responses. Other traced ones become NaN.
    """
    model, formula = posterior.model, posterior.formula
    if not isinstance(model, RegressionModel) or model.censored is None:
        if censored is not None:
            raise ValueError("censored is for fits that had it; this one takes every y as exact.")
        return Censored(y)
    if censored is None and formula is not None:
        censored = formula.limits
    if censored is not None:
        given = limits.pair(censored)
        if formula is not None:
            given = limits.pair(formula.sampled_limits(formula.without_dropped(frame), given))
        ends = limits.checked(given, len(y))
        return Censored(y) if ends is None else Censored(*limits.censor(y, ends, eps), ends)
    rows = np.arange(len(y))
    ends = Limits(*(take(a, rows.clip(max=len(a) - 1)) if a.ndim else a for a in model.censored))
    y, sides = limits.censor(y, ends, eps)
    if model.pairing is not None:
        same: Flag = (len(y) == num_fitted(posterior)) & matches(model.pairing, [y, *ends.by_row])
        if is_traced(same):
            y = jnp.where(same, y, jnp.nan)
        elif not same:
            raise ValueError(
                f"The fit has limits for each of its {num_fitted(posterior)} rows, and these are "
                "not those rows in their order. log_likelihood and outlier_weights take other "
                "rows' own as censored=, and a formula reads a named column from any frame."
            )
    return Censored(y, sides, ends)


def num_fitted(posterior: Posterior) -> Array | int:
    """The number of rows that a likelihood fit kept."""
    return posterior.num_rows if posterior.model.num_kept is None else posterior.model.num_kept


def on_grid(model: RegressionModel, limit: Array, sides: Array | int | None) -> Array:
    """For rounded responses, the nearest that a ``limit`` on that side censors."""
    step = rounding_step(model.family)
    if model.grid_origin is None or step is None or sides is None:
        return limit
    return limit + limits.to_grid(limit, sides, model.grid_origin, step)
