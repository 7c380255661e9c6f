"""Fitted values and their intervals, as a data frame."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrobust.analysis import probes, propagation
from jaxrobust.analysis.allowance import Allowance
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.marginals import own_interval, quantile_of
from jaxrobust.analysis.placement import fetched
from jaxrobust.analysis.summaries import reason
from jaxrobust.analysis.tails import tail_shares
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.progress import steps
from jaxrobust.core.results import Posterior, warn, warn_of_failures
from jaxrobust.core.threads import blas_for
from jaxrobust.effects.deciding import ModelOf, fitted_models
from jaxrobust.effects.sources import require_regression
from jaxrobust.quantile_regression.loadings import least_rows
from jaxrobust.regression.model import RegressionModel
from jaxrobust.regression.scored import ScoredRows, checked_rows, linear_rows
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, special
from jaxrobust_kernels.regression import tails

if TYPE_CHECKING:
    import pandas

Table = dict[str, Any]
"""Columns of one length, by name."""

_Source = Callable[[Array, list[Array]], Sequence[Allowance | None]]
"""The allowance of fitted values at each level, from their rows and its ``(draws, coefficients)``.

It is None where the draws' own intervals will do.
"""

_BATCH_ENTRIES = 2**18  # Rows times draws, which should stay in the cache.
_COARSEST = 0.025  # The rounding of a fitted value, over the width of its interval.


@any_mode
def predictions(
    key: jax.Array,
    posterior: Posterior,
    new: Any = None,
    *,
    scale_x: Any = None,
    level: float = 0.95,
) -> "pandas.DataFrame":
    """Fitted values with intervals at the rows of ``new``, for any kind of regression.

    They are on the scale of a formula's left side, such as ``log(y)``, and include its offset.
    New responses are neither rounded nor censored. Failed draws are not dropped: they give a
    warning, and NaN if they are NaN.

    Args:
        key: A JAX PRNG key, for the errors of new responses.
        posterior: Of a regression by likelihood, an MM regression or a quantile regression.
        new: Rows, as ``predict`` takes them.
        scale_x: Their predictors of the scale, if the fit had any and no formula.
        level: The share that each interval holds.

    Returns:
        A frame with the index of ``new``. "fitted" is the posterior median, and "lower" and "upper"
        are its interval, calibrated as in ``summary``. A likelihood adds "predictive_lower" and
        "predictive_upper", for a new response. A quantile regression repeats each row for each
        "level". If an interval is widened or unbounded, a last column, "note", says why.

    Example:
        >>> import jax, jaxrobust
        >>> key, school = jax.random.key(0), jaxrobust.datasets.school().dropna()
        >>> posterior = jaxrobust.sample_formula(key, "expenditure ~ income", school)
        >>> list(jaxrobust.predictions(key, posterior, school[:3]))
        ['fitted', 'lower', 'upper', 'predictive_lower', 'predictive_upper']
    """
    import pandas

    key, level = checks.key(key), checks.level(level)
    require_regression(posterior)
    if is_traced(key, posterior, new, scale_x):
        raise TypeError("predictions makes a frame, so it cannot be traced; use predict under jit.")
    posterior, new, scale_x = jax.tree.map(fetched, (posterior, new, scale_x))
    columns = fitted_columns(key, posterior, new, scale_x, level)
    warn_of_failures(posterior.status, "draws")
    levels, coef = getattr(posterior.model, "levels", None), posterior.draws["coef"]
    (n, count), table = columns["fitted"].shape, {name: a.ravel() for name, a in columns.items()}
    coarse, notes = table.pop("coarse"), table.pop("note")
    table = {name: np.where(coarse, np.nan, a) for name, a in table.items()}
    if np.isnan(table["fitted"]).any() and np.isfinite(coef).all():
        warn(
            "Some fitted values are NaN, as the dtype of the draws is too coarse for them. Centre "
            "the predictors, or fit them as NumPy arrays outside jit."
        )
    if notes.any():
        table["note"] = notes
    if levels is not None:
        table = {"level": np.tile(np.asarray(levels), n), **table}
    labelled = (a.index for a in (new, scale_x) if hasattr(a, "iloc"))
    index = next(labelled, pandas.RangeIndex(n))
    frame = pandas.DataFrame(table, index if levels is None else index.repeat(count))
    if posterior.formula is not None:
        frame.columns.name = posterior.formula.response.name
    return frame


def fitted_columns(
    key: jax.Array, posterior: Posterior, new: Any, scale_x: Any, level: float, seen: Any = None
) -> Table:
    """The columns of ``predictions``, each ``(rows, levels)``, from arguments on the host.

    One more marks the values that are "coarse". ``seen`` may hold the predictors and responses of
    the fitted rows, as ``linear_rows`` gives them, from which a bootstrap counts more closely.
    """
    source: _Source | None
    if isinstance(posterior.model, RegressionModel):
        rows = checked_rows(posterior, new, None, scale_x, responses=False)
        (x, zero), source = (rows.x, rows.y), None
        noise = _noise(key, rows, posterior.model.family.law)
    else:
        x, zero = linear_rows(posterior, new, None, scale_x, responses=False)
        source, noise = _source(posterior, level, seen), None
    coef = posterior.draws["coef"]
    coef = coef.reshape(len(coef), -1, coef.shape[-1])
    checks.require_size("The number of rows times levels", len(x) * coef.shape[1])
    return _table(x, -zero, coef, source, noise, level)


def _source(posterior: Posterior, level: float, seen: Any) -> _Source:
    """That of a Bayesian bootstrap."""
    if (model_of := fitted_models(posterior, seen)) is not None:
        return functools.partial(_counted, posterior, model_of, level)
    parts = _by_level(allowance_for(posterior, "coef", level), posterior.draws["coef"].shape[-1])
    return lambda x, coefs: [
        None
        if (np.array([a.below, a.above, a.stretch]) == 1).all()
        else _inherited(posterior.model, place, a, level, x, coefs[place])
        for place, a in enumerate(parts)
    ]


def _by_level(whole: Allowance, size: int) -> list[Allowance]:
    """Its parts, of ``size`` entries each."""
    whole = whole.map(lambda a: a.reshape(-1, size))
    return [whole.map(operator.itemgetter(i)) for i in range(len(whole.rows))]


def _counted(
    posterior: Posterior, model_of: ModelOf, level: float, x: Array, coefs: list[Array]
) -> list[Allowance]:
    """Each fitted value has the allowance that a coefficient with as many rows behind it would."""
    model, draws = model_of(x), {"fitted": posterior.draws["coef"][:1] @ x.T}
    one = dataclasses.replace(
        posterior, draws=draws, status=posterior.status[:1], model=model, axes=()
    )
    return _by_level(allowance_for(one, "fitted", level), len(x))


def _inherited(
    model: Any, place: int, of_coef: Allowance, level: float, x: Array, coef: Array
) -> Allowance:
    """That of the weakest coefficient, at the level in that ``place``; but see ``_bounded``."""
    moves, curve = probes.of_linear(x, coef)
    allowance = propagation.inherited([coef], [of_coef], moves, level, False)._replace(curve=curve)
    if model.moments is None:
        return allowance
    worth = 1 if model.cluster_worth is None else model.cluster_worth[place]
    return _bounded(allowance, np.nan_to_num(least_rows(model.moments, x)) * worth, level)


def _noise(key: jax.Array, rows: ScoredRows, law: str) -> Callable[[slice], Array]:
    """The errors of new responses at some rows, as ``(rows, draws)`` or with one row for all.

    Each interval is of one row, so the rows can share their errors. Those are stratified, which
    leaves an interval's ends far less Monte Carlo error than independent ones would.
    """
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    shares = (generator.permutation(len(rows.shape)) + 0.5) / len(rows.shape)
    if law == "ep":
        arguments = np.array([shares, np.ones_like(shares), rows.shape], np.float32)
        errors = np.asarray(tails.quantile(*arguments, law=law))
    else:
        errors = special(np).stdtrit(rows.shape, shares)
    errors = (errors * rows.draws["scale"])[None]
    if not rows.z.size:
        return lambda part: errors
    return lambda part: errors * np.exp(rows.z[part] @ rows.draws["scale_slope"].T)


def _table(
    x: Array,
    offset: Array,
    coef: Array,
    source: _Source | None,
    noise: Callable[[slice], Array] | None,
    level: float,
) -> Table:
    """The ``(rows, levels)`` columns for ``(draws, levels, coefficients)``."""
    coefs: list[Array] = [np.asfortranarray(a, np.float64) for a in coef.swapaxes(0, 1)]
    x, size = np.asarray(x, np.float64), max(1, _BATCH_ENTRIES // len(coef))

    def one_level(part: slice, coef: Array, allowance: Allowance | None) -> Table:
        fitted = x[part] @ coef.T
        responses = None if noise is None else fitted + noise(part)
        _order_ends(fitted, level, median=True)
        table = _stated(fitted, allowance, level)
        if responses is not None:
            _order_ends(responses, level, median=False)
            ends = own_interval(responses, level, shortest=False)
            table["predictive_lower"], table["predictive_upper"] = ends
        return table

    def batch(part: slice) -> Table:
        allowances = source(x[part], coefs) if source else [None]
        tables = [one_level(part, *pair) for pair in zip(coefs, allowances, strict=True)]
        return {name: np.column_stack([a[name] for a in tables]) for name in tables[0]}

    with np.errstate(all="ignore"), blas_for(size * coefs[0].size):
        parts = [batch(slice(i, i + size)) for i in steps(range(0, len(x), size), "Predicting")]
        table = {name: np.concatenate([a[name] for a in parts]) for name in parts[0]}
        # Terms that cancel can leave less than their rounding.
        width, notes = table["upper"] - table["lower"], table.pop("note")
        tolerated = np.maximum(_COARSEST * width, 1e-6 * abs(table["fitted"]))
        coarse = np.finfo(coef.dtype).eps * abs(x) @ abs(coef[0]).T > tolerated
    offset = np.where(np.isfinite(coef).all(axis=(0, 2)), offset[:, None], np.nan)
    return {name: a + offset for name, a in table.items()} | {"note": notes, "coarse": coarse}


def _order_ends(values: NDArray[Any], level: float, median: bool) -> None:
    """Sort, in place, as much of each row as its interval and median need; in half of the time."""
    size = values.shape[1]
    tail, middle = math.ceil((1 - level) / 2 * size) + 2, size // 2
    if 2 * tail >= middle:
        values.sort()
        return
    low, high = values, values[:, tail:]
    if median:
        values.partition(middle)
        low, high = values[:, :middle], values[:, middle + 1 :]
    low.partition(tail)
    high.partition(-tail)
    low[:, :tail].sort()
    high[:, -tail:].sort()
    if median:
        low[:, -1] = low.max(axis=1)


def _stated(ordered: Array, allowance: Allowance | None, level: float) -> Table:
    """What ``summary`` says of each row of ``ordered`` draws."""
    lower, upper = own = own_interval(ordered, level, shortest=False)
    notes = np.full(len(ordered), "", object)
    if allowance is not None:
        lower, upper = allowance.widen(ordered, *own)
        widened = (lower < own[0]) | (upper > own[1])
        # Only whether an end is infinite matters, so few of the reasons differ.
        ends = (np.where(np.isinf(a), a, 0) for a in (lower, upper))
        facts = (a.tolist() for a in (*ends, widened, allowance.rows, allowance.quantile))
        notes[:] = [*map(_note, *facts)]
    return {"fitted": quantile_of(ordered, 0.5), "lower": lower, "upper": upper, "note": notes}


def _bounded(inherited: Allowance, rows: Array, level: float) -> Allowance:
    """A fitted quantile that enough ``rows`` decide takes no infinite end from a coefficient.

    A spline's coefficient may rest on a few extreme rows, which hardly move the curve elsewhere.
    """
    endless = np.flatnonzero(((inherited.below == 0) | (inherited.above == 0)) & (rows > 1))
    if not len(endless):
        return inherited
    own = tail_shares(rows[endless], inherited.quantile[endless], True, level, False)
    below, above, deciding = map(np.array, (inherited.below, inherited.above, inherited.rows))
    enough = (own[0] > 0) & (own[1] > 0)
    for whole, part in zip((below, above, deciding), (*own, rows[endless]), strict=True):
        whole[endless[enough]] = part[enough]
    return inherited._replace(below=below, above=above, rows=deciding)


@functools.lru_cache(64)
def _note(lower: float, upper: float, widened: bool, rows: float, quantile: float) -> str:
    return reason(False, lower, upper, widened, rows, quantile) or ""
