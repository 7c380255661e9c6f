"""The variables along which residuals are judged."""

from collections.abc import Mapping
from typing import Any

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics.rows import FittedRows, fetched
from jaxrobust.formulas import columns, expressions
from jaxrobust.formulas.columns import Categories, Columns
from jaxrobust_kernels.numerics.arrays import Array

FITTED = "fitted"


def predictor_names(posterior: Posterior) -> list[str]:
    """The variables of a formula, or else the columns of ``x``."""
    if posterior.formula is not None:
        return list(posterior.formula.variables)
    width = posterior.draws["coef"].shape[-1] - posterior.model.intercept
    return list(posterior.names or (f"x{j}" for j in range(width)))


def of_frame(posterior: Posterior, table: Columns, name: str) -> Array | Categories:
    """A column as numbers, or as categories if it or the formula says so."""
    if (formula := posterior.formula) is not None:
        factors = formula.predictors.factors + formula.scale.factors
        if name in {expressions.category_column(a.code) for a in factors if a.levels}:
            return columns.categories(table.series(name))
    return table.values(name)


def variable(
    posterior: Posterior, rows: FittedRows, x: Any, along: Any
) -> tuple[str, Array | Categories]:
    """The name and the values of ``along``: a column's name, "fitted", or a value for each row."""
    if not isinstance(along, str):
        name = str(getattr(along, "name", None) or "along")
        checks.require_aligned(x, along=along)
        checks.by_row("along", along, len(rows.y))
        if is_traced(along):
            return name, along
        return name, Columns({name: fetched(along)}).values(name)
    table = Columns(x) if hasattr(x, "columns") or isinstance(x, Mapping) else None
    names = predictor_names(posterior)
    if along == FITTED and along not in names:
        return along, fitted_values(rows)
    if table is not None and (along in table.names or posterior.formula is not None):
        return along, of_frame(posterior, table, along)
    checks.require_choice("along", along, (FITTED, *names))
    return along, rows.x[:, posterior.model.intercept + names.index(along)]


def fitted_values(rows: FittedRows) -> Array:
    """Those of the central fit, averaged over any levels. Equal rows get equal values."""
    coef = rows.centre["coef"].reshape(-1, rows.x.shape[1]).mean(axis=0, keepdims=True)
    return (rows.x * coef).sum(axis=1) + rows.offset
