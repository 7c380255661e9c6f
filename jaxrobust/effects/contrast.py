"""Average differences and slopes of a regression's fitted values."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrobust.analysis.hypotheses import listed
from jaxrobust.core import checks, design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Axis, Posterior, warn, warn_of_failures
from jaxrobust.core.status import flagged
from jaxrobust.effects.averages import Averages, Groups, reads
from jaxrobust.effects.sources import require_regression
from jaxrobust.formulas.columns import Columns, categories, label
from jaxrobust.formulas.encoding import Formula
from jaxrobust.formulas.expressions import category_column
from jaxrobust.mm.loadings import leverage_of
from jaxrobust.mm.posterior import MMRegressionModel
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust.regression.scored import is_mm, is_quantile_regression, linear_rows, matched_columns
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, anywhere, held, namespace
from jaxrobust_kernels.numerics.linalg import matmul

MAX_CONTRASTS = 20_000
_MAX_LOADINGS = 2**24  # Rows times contrasts.
_PAIRS = "pairs"
_BOOLEANS = {"False": False, "True": True}
_COARSEST = 0.1  # The rounding of a contrast, in posterior standard deviations.
_ENOUGH_DIGITS = 1e-6  # A smaller share of its value is tolerated anyway.


class _Combinations(NamedTuple):
    """``(groups, comparisons, columns)``, with the columns of ``Averages``, and their names."""

    kind: str
    labels: list[str]
    weights: NDArray[Any]


@any_mode
def contrast(
    posterior: Posterior,
    data: Any,
    variable: str | int,
    *,
    by: Any = None,
    between: Any = None,
    where: Any = None,
    weights: Any = None,
) -> Posterior:
    """The posterior of the average effect of a variable on a regression's fitted values.

    For categories and booleans, that is the difference when all rows are set to one value rather
    than to the baseline. For numbers it is the slope, and for dates the slope per day. It is on the
    scale of the formula's left side, and the rows that it is averaged over are taken as fixed.

    Args:
        posterior: Of a regression by likelihood, an MM regression or a quantile regression.
        data: The rows, as ``predict`` takes them.
        variable: A column of ``data``, which a formula may use in any number of terms. Without a
            formula it is a name or a number among the columns of ``x``, and changes alone.
        by: Average within groups: a column's name, a list of names, or a label for each row.
        between: Two values ``(a, b)`` of any variable, for the difference a minus b; or "pairs",
            for all pairs of categories.
        where: The rows to average over, as booleans or a column's name.
        weights: Those of the rows in the average, in the same forms. The fit's own are not used.

    Returns:
        A ``Posterior`` of "difference" or "slope", with one labelled entry for each comparison in
        each group, after a quantile regression's axis of levels. Entries that need a combination
        of categories that the fit never saw are left out, with a warning.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()
        >>> fit = jaxrobust.sample_formula(jax.random.key(0), "sepal_width ~ species", iris)
        >>> jaxrobust.summary(jaxrobust.contrast(fit, iris, "species")).labels[0]
        'difference[species: versicolor - setosa]'
    """
    require_regression(posterior)
    if is_traced(by, between, where, weights):
        raise TypeError("by, between, where and weights must be concrete; only the fit is traced.")
    formula = posterior.formula
    table, groups = _rows(formula, data, by, where, weights)
    if formula is None:
        found = _of_column(posterior, data, variable, between, len(groups.labels))
    else:
        assert table is not None
        found = _of_formula(formula, table, variable, between, groups)
    labels = [", ".join((name, *group)) for group in groups.labels for name in found.labels]
    matrix = found.weights.reshape(len(labels), -1)
    known = ~np.isnan(matrix).any(axis=1)
    if unknown := [repr(name) for name in itertools.compress(labels, ~known)]:
        cause = "a combination of categories that the fit never saw"
        remedy = "Choose rows with where= or by=, or fit without that interaction."
        if not known.any():
            raise ValueError(f"Every contrast needs {cause}. {remedy}")
        warn(f"These are left out, as they need {cause}: {listed(unknown, 'of them')}. {remedy}")
    on_coef = np.pad(matrix[known, :-1], [(0, 0), (int(posterior.model.intercept), 0)])
    names = tuple(itertools.compress(labels, known))
    result = _applied(posterior, found.kind, names, on_coef, matrix[known, -1])
    if is_mm(posterior):
        return _with_own_leverage(result, posterior.model, on_coef)
    if formula is None or not is_quantile_regression(posterior) or is_traced(posterior, result):
        return result
    return _with_own_rows(result, posterior, Columns(data, formula.complete(data)).data, on_coef)


def _rows(
    formula: Formula | None, data: Any, by: Any, where: Any, weights: Any
) -> tuple[Columns | None, Groups]:
    """The rows that count, if they are in a frame, and their groups."""
    from scipy.sparse import csr_array

    framed = formula is not None or hasattr(data, "columns") or isinstance(data, Mapping)
    whole = Columns(data) if framed else None
    n = len(whole or checks.data(data, "data")[0])
    checks.require_aligned(data, by=by, where=where, weights=weights)
    kept = np.ones(n, bool) if formula is None else formula.usable(whole)

    def column(option: str, given: Any) -> Any:
        """An option's values in the rows that are kept so far."""
        if not isinstance(given, str):
            return Columns({option: checks.by_row(option, given, n)}, kept).series(option)
        if whole is None:
            raise TypeError(f"{option} can name a column only if data is a frame.")
        return Columns(whole, kept).series(given)

    if where is not None:
        kept[kept] = checks.mask(column("where", where))
    mass = np.ones(kept.sum())
    if weights is not None:
        mass = np.asarray(checks.weights("weights", column("weights", weights), len(mass)))
        kept[kept], mass = mass > 0, mass[mass > 0] / mass.max()
    codes, parts = np.zeros(len(mass), np.int64), []
    for name, given in _grouping(by, whole, n):
        found = categories(column("by", given))
        codes = np.unique(codes * len(found.levels) + found.codes, return_inverse=True)[1]
        parts.append((f"{name}=" * bool(name), found))
    first = np.unique(codes, return_index=True)[1]
    checks.require_size("The number of groups that by makes", len(first), MAX_CONTRASTS)
    labels = [tuple(name + a.levels[a.codes[row]] for name, a in parts) for row in first]
    shares = csr_array((mass / np.bincount(codes, mass)[codes], (codes, np.arange(len(codes)))))
    table = whole if whole is None or kept.all() else Columns(whole, kept)
    return table, Groups(labels, codes, first, shares)


def _grouping(by: Any, table: Columns | None, n: int) -> list[tuple[str, Any]]:
    """Each name that ``by`` gives, with itself; or the name of its labels, with those."""
    if by is None or isinstance(by, str):
        return [] if by is None else [(by, by)]
    named = isinstance(by, list | tuple) and all(isinstance(name, str) for name in by)
    if named and table is not None and (len(by) != n or table.has(by[0])):
        return [(name, name) for name in dict.fromkeys(by)]
    return [(str(getattr(by, "name", None) or ""), by)]


def _of_column(
    posterior: Posterior, data: Any, variable: str | int, between: Any, num_groups: int
) -> _Combinations:
    """Without a formula, the effect of a column is its coefficient in every row."""
    width = posterior.draws["coef"].shape[-1] - posterior.model.intercept
    names = design.labels(posterior.names, width, intercept=False)
    places = {key: j for j, name in enumerate(names) for key in (j, name)}
    if not np.isscalar(variable) or variable not in places:
        raise ValueError(f"variable must be a column of x, {list(names[:20])}, not {variable!r}.")
    matched_columns("data", data, posterior.names, width)
    name, unit = names[places[variable]], np.eye(1, width + 1, places[variable])
    unit = np.broadcast_to(unit, (num_groups, *unit.shape))
    framed = hasattr(data, "columns") and Columns(data).has(name)
    if framed and _is_boolean(Columns(data).series(name)):
        between = (True, False) if between is None or _is_pairs(between) else between
    if between is None:
        return _Combinations("slope", [name], unit)
    a, b = pair = _pair(between)
    if not np.isfinite(gap := np.subtract(*np.asarray(checks.numbers("between", pair)))):
        raise ValueError(f"between must be two finite numbers, not {between!r}.")
    return _Combinations("difference", [f"{name}: {label(a)} - {label(b)}"], gap * unit)


def _of_formula(
    formula: Formula, table: Columns, variable: Any, between: Any, groups: Groups
) -> _Combinations:
    terms = formula.predictors.factors + formula.offset_terms
    if not (isinstance(variable, str) and any(reads(factor, variable) for factor in terms)):
        names = [a for a in formula.variables if any(reads(factor, a) for factor in terms)]
        raise ValueError(
            f"variable must name a column that the fitted values depend on, one of {names[:20]}, "
            f"not {variable!r}."
        )
    averages, values = Averages(formula, table, variable, groups), _levels(formula, table, variable)
    if values is None and between is None:
        return _Combinations("slope", [variable], averages.slopes()[:, None])
    if values is None:
        values = {label(value): value for value in _pair(between)}
    pairs = _pairs(list(values), between, variable, len(groups.labels))
    at = {name: averages.at(values[name]) for name in dict.fromkeys(itertools.chain(*pairs))}
    gaps = np.stack([at[a] - at[b] for a, b in pairs], axis=1)
    return _Combinations("difference", [f"{variable}: {a} - {b}" for a, b in pairs], gaps)


def _levels(formula: Formula, table: Columns, variable: str) -> dict[str, Any] | None:
    """A variable's values by their labels, with the baseline first; None for numbers and times."""
    import pandas

    factors = [a for a in formula.predictors.factors + formula.offset_terms if reads(a, variable)]
    own = [a.levels for a in factors if a.levels and category_column(a.code) == variable]
    column = table.series(variable)
    numeric = _is_boolean(column) or pandas.api.types.is_numeric_dtype(column)
    if own and numeric and len(own) < len(factors):  # Another term takes them as numbers.
        return {a: _BOOLEANS[a] if a in _BOOLEANS else pandas.to_numeric(a) for a in own[0]}
    if own:
        return {level: level for level in own[0]}
    if _is_boolean(column):
        return _BOOLEANS
    timed = any(variable in names for a in factors for names in a.clock[:2])
    if timed or isinstance(found := table.values(variable), np.ndarray):
        return None
    return {level: level for level in found.levels}


def _is_boolean(column: Any) -> bool:
    import pandas

    return pandas.api.types.infer_dtype(column) == "boolean"


def _is_pairs(between: Any) -> bool:
    return isinstance(between, str) and between == _PAIRS


def _pair(between: Any) -> list[Any]:
    pair = list(between) if np.asarray(between, object).ndim == 1 else []
    if len(pair) != 2 or label(pair[0]) == label(pair[1]):
        raise ValueError(
            f'between must be two different values, or "{_PAIRS}" for categories, not {between!r}.'
        )
    return pair


def _pairs(
    levels: list[str], between: Any, variable: str, num_groups: int
) -> list[tuple[str, str]]:
    """The labels ``(a, b)`` of each difference, a minus b."""
    if len(levels) < 2:
        raise ValueError(f"{variable} is always {levels[0]!r}; give rows with other values too.")
    if between is None or _is_pairs(between):
        count = (len(levels) - 1) * (2 if between is None else len(levels)) // 2
        checks.require_size("The number of contrasts", count * num_groups, MAX_CONTRASTS)
        return [(a, b) for b, a in itertools.islice(itertools.combinations(levels, 2), count)]
    a, b = map(label, _pair(between))
    if not {a, b} <= set(levels):
        raise ValueError(f"between must name two of {levels[:20]}, not {between!r}.")
    return [(a, b)]


def _applied(
    posterior: Posterior,
    kind: str,
    labels: tuple[str, ...],
    matrix: NDArray[Any],
    constants: NDArray[Any],
) -> Posterior:
    """The posterior of the combinations of coefficients in ``matrix``, plus ``constants``."""

    def combine(draw: dict[str, Array]) -> dict[str, Array]:
        values = draw["coef"] @ jnp.asarray(matrix.T, draw["coef"].dtype)
        return {kind: values + np.broadcast_to(constants, values.shape).astype(values.dtype)}

    result, (coef, axes) = posterior.map(combine), posterior.variables()["coef"]
    coarse = _is_coarse(*held((coef, result.draws[kind])), matrix, posterior.status.ndim - 1)
    status = flagged(result.status, coarse[..., None])
    warn_of_failures(namespace(status).where(result.ok, status, 0), "draws")
    axes = (*axes[:-1], Axis("contrast", labels))
    return dataclasses.replace(result, status=status, axes=((kind, axes),))


def _with_own_leverage(
    result: Posterior, model: MMRegressionModel, matrix: NDArray[Any]
) -> Posterior:
    """Count the rows that decide each contrast of an MM fit, if its model can tell."""
    if model.moments is None:
        return result
    ((kind, estimate),) = result.model.estimate.items()
    facts = {"estimate": estimate, "leverage": {kind: leverage_of(model.moments, matrix)}}
    own = dataclasses.replace(model, resistant=None, moments=None, **facts)
    return dataclasses.replace(result, model=own)


def _with_own_rows(result: Posterior, fit: Posterior, data: Any, matrix: NDArray[Any]) -> Posterior:
    """Count the rows that decide each contrast of quantiles, if ``data`` are the fitted ones.

    Otherwise it is as weak as any coefficient that it uses, and a spline's are often unbounded.
    """
    model, width = fit.model, matrix.shape[1]
    if model.deciding_rows is None or fit.status.ndim > 1 or not matrix.any(axis=1).all():
        return result
    try:
        x, _ = linear_rows(fit, data, None, responses=False)
        whitened = design.whiten("x", x[:, model.intercept :], None, model.intercept)
    except ValueError:  # A contrast needs neither every column nor full rank; the fit did.
        return result
    if len(x) * len(matrix) > _MAX_LOADINGS:
        return result
    rows, like_quantile = deciding_rows(whitened, None, np.vstack([np.eye(width), matrix]))
    if model.num_effective is not None or not np.allclose(rows[:width], model.deciding_rows):
        return result
    (estimate,) = result.model.estimate.values()
    facts = {"deciding_rows": rows[width:], "like_quantile": like_quantile[width:]}
    own = dataclasses.replace(model, estimate=estimate, constant=None, moments=None, **facts)
    return dataclasses.replace(result, model=own)


@anywhere("axis")
def _is_coarse(coef: Array, values: Array, matrix: Array, axis: int) -> Array:
    """Whether terms that cancel leave less than their rounding. The draws lie along ``axis``."""
    xp, spread = namespace(coef, values), values.std(axis=axis)
    error = xp.finfo(values.dtype).eps * matmul(xp.abs(coef).max(axis), xp.abs(matrix).T)
    tolerated = xp.maximum(_COARSEST * spread, _ENOUGH_DIGITS * xp.abs(values).max(axis))
    coarse = (spread > 0) & (error > tolerated)
    return xp.asarray(coarse.reshape(*coef.shape[:axis], -1).any(axis=-1))
