"""The variables along which residuals are judged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrobust.analysis.placement import fetched
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics.rows import FittedRows, middle_level
from jaxrobust.formulas import columns, expressions, times
from jaxrobust.formulas.columns import Categories, Columns
from jaxrobust_kernels.numerics.arrays import Array

FITTED = "fitted"


class Variable(NamedTuple):
    """A number for each row.

    Attributes:
        values: For categories, places among ``levels``. For ``time``, days; since 1970 for dates.
        time: ``times.DATES``, ``times.DURATIONS`` or None.
        entries: What a formula takes for each row.
    """

    name: str
    values: Array
    levels: tuple[str, ...] | None = None
    time: str | None = None
    entries: Any = None


def predictor_names(posterior: Posterior) -> list[str]:
    """The variables of a formula, or else the columns of ``x``."""
    if posterior.formula is not None:
        return list(posterior.formula.variables)
    width = posterior.draws["coef"].shape[-1] - posterior.model.intercept
    return list(posterior.names or (f"x{j}" for j in range(width)))


def of_frame(table: Columns, name: str, formula: Any = None) -> Variable:
    """A column, as any ``formula`` reads it."""
    series, factors = table.series(name), () if formula is None else formula.factors
    dated = any(name in times.Clock(*a.clock).dates for a in factors)
    if name in {expressions.category_column(a.code) for a in factors if a.levels}:
        values: Array | Categories = columns.categories(series)
    elif time := times.DATES if dated else times.kind(series):
        index = times.as_index(name, series, time)
        local = index.tz_localize(None) if time == times.DATES else index
        return Variable(name, times.days(local), None, time, index)
    else:
        values = table.values(name)
    if isinstance(values, Categories):
        return Variable(name, *values, entries=series.array)
    return Variable(name, values, entries=values)


def find(posterior: Posterior, rows: FittedRows, x: Any, along: Any) -> Variable:
    """What ``along`` stands for: "fitted", a column's name, or a value for each row of ``x``."""
    framed, formula = hasattr(x, "columns") or isinstance(x, Mapping), posterior.formula
    kept = formula.complete(x) if formula is not None and formula.required else None
    if not isinstance(along, str):
        name = str(getattr(along, "name", None) or "along")
        checks.require_aligned(x, along=along)
        along = checks.by_row("along", along, len(rows.y if kept is None else kept))
        if is_traced(along):
            return Variable(name, along if kept is None else along[kept])
        return of_frame(Columns({name: fetched(along)}, kept), name)
    names = predictor_names(posterior)
    if along == FITTED and along not in names:
        return Variable(along, fitted_values(posterior, rows))
    if posterior.formula is not None or (framed and along in Columns(x).names):
        return of_frame(Columns(x, kept), along, posterior.formula)
    checks.require_choice("along", along, (FITTED, *names))
    return Variable(along, rows.x[:, posterior.model.intercept + names.index(along)])


def fitted_values(posterior: Posterior, rows: FittedRows) -> Array:
    """Those of the central fit, at any middle level. Equal rows get equal values."""
    coef = rows.centre["coef"]
    coef = coef[middle_level(posterior.model.levels)] if coef.ndim > 1 else coef
    return (rows.x * coef[None]).sum(axis=1) + rows.offset
