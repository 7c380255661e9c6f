"""The option ``censored`` of a formula, whose limits are on the scale of its left side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core.backend import is_traced
from jaxrobust.core.rows import take
from jaxrobust.formulas import expressions, syntax
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.encoding import Formula
from jaxrobust.regression import limits


def remembered(given: tuple[Any, Any]) -> tuple[float | str | None, ...] | None:
    """The option as ``Formula.limits`` keeps it, if it says what the limits of new rows are."""
    if is_traced(given) or any(np.ndim(a) for a in given):
        return None
    return tuple(a if isinstance(a, str | None) else float(a) for a in given)


def for_sampler(
    formula: Formula, table: Columns, given: tuple[Any, Any], kept: NDArray[Any] | None
) -> tuple[Any, ...]:
    """The limits of all rows, of which ``table`` holds those that are ``kept``."""
    n = len(table) if kept is None else len(kept)
    found = limits.checked(given, n, kept)
    assert found is not None
    ends = [a if kept is None or not a.ndim else take(a, np.flatnonzero(kept)) for a in found]
    _refuse_other_scale(formula, table, ends)
    index = np.arange(n) if kept is None else np.maximum(np.cumsum(kept) - 1, 0)
    ends = formula.sampled_limits(
        table, [None if a is None else b for a, b in zip(given, ends, strict=True)]
    )
    return tuple(take(a, index) if np.ndim(a) else a for a in ends)


def _refuse_other_scale(formula: Formula, table: Columns, ends: list[Any]) -> None:
    """A limit that the column's own extreme values meet was not transformed as they are."""
    names = syntax.columns_of([formula.response])
    bare = expressions.column_name(expressions.parse(formula.response.code))
    if bare or len(names) != 1 or is_traced(ends) or table.series(names[0]).dtype.kind not in "iuf":
        return
    column, responses = np.asarray(table.series(names[0]), float), formula.responses(table)
    for name, end, sign in zip(limits.NAMES, ends, (1, -1), strict=True):
        if (met := (column == end) & (responses != end)).any() and (
            sign * (column - end) >= 0
        ).all():
            meant = float(responses[met][0])
            raise ValueError(
                f"{name} is {column[met][0]:.10g} where {names[0]} is too, but limits are on the "
                f"scale of {formula.response.name}; transform it alike, to {meant}."
            )
