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
from jaxrobust.regression.families import rounding_step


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
    """A limit that suits the column's own pile of extreme values was not transformed as they are.

    Those may be recorded at the limit, or at one fraction of it.
    """
    names = syntax.columns_of([formula.response])
    bare = expressions.column_name(expressions.parse(formula.response.code))
    if bare or len(names) != 1 or is_traced(ends) or table.series(names[0]).dtype.kind not in "iuf":
        return
    column, responses = np.asarray(table.series(names[0]), float), formula.responses(table)
    for name, end, sign in zip(limits.NAMES, ends, (1, -1), strict=True):
        raw, transformed = (sign * (a - end) <= 0 for a in (column, responses))
        values, own = column[raw], np.broadcast_to(end, raw.shape)[raw]
        if (raw == transformed).all() or not raw.any():
            continue
        proportional = np.allclose(values * own[0], values[0] * own, rtol=1e-6, atol=0)
        if (values == own).all() or (proportional and len(values) >= limits.LEAST_PILE):
            meant = f", to {responses[raw][0]}" if values[0] == own[0] else ""
            raise ValueError(
                f"{name}, {own[0]:.10g}, suits the {len(values)} most extreme values of {names[0]}"
                f", but limits are on the scale of {formula.response.name}; transform it alike"
                f"{meant}. If it is on that scale already, fit a transformed column."
            )


def refuse_offsets_off_grid(formula: Formula, table: Columns, family: Any) -> None:
    """A limit's cell is found on the grid of the responses, which other offsets would break."""
    step = rounding_step(family)
    if step is None or is_traced(step) or not formula.offset_terms:
        return
    cells = formula.offsets(table) / step
    if not np.allclose(cells - cells[0], np.round(cells - cells[0]), rtol=0, atol=limits.ON_GRID):
        raise ValueError(
            f"With censored and rounding, offsets must differ by whole steps of {step:.10g}."
        )
