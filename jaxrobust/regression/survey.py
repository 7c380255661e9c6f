"""Survey a regression before sampling: its ties, the shapes that those allow, and its modes."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrobust.core import design
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import warn
from jaxrobust.regression import censoring, families
from jaxrobust.regression.bounds import Bounds, Count, shape_bounds, ties_raise_df_min
from jaxrobust.regression.conditioning import Standardised
from jaxrobust.regression.families import Family, StudentT, rounding_step
from jaxrobust.regression.observations import Observations
from jaxrobust.regression.ties import Ties, fits_all_cells
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace
from jaxrobust_kernels.regression import (
    Modes,
    ScaledRows,
    least_deviations,
    least_squares,
    robust_starts,
    search,
)


class Survey(NamedTuple):
    """What the pilot fits found.

    Attributes:
        family: With any rounding that explains the ties; ``standardised`` has it too.
        spare: ``(fits, k)`` exact fits through random rows, if any were made.
        num_exact: The number of rows that are not censored.
        valid: False if traced data leave no posterior.
    """

    family: Family
    standardised: Standardised
    ties: Count
    bounds: Bounds
    modes: Modes
    spare: Array | None
    num_exact: Count
    valid: Flag


def survey(
    data: Observations,
    standardised: Standardised,
    family: Family,
    intercept: bool,
    proper: Array,
    may_round: bool,
) -> Survey:
    """Ties are counted among the rows that are not censored, and modes are sought with all.

    ``proper`` marks the coefficients with a proper prior. Rounding is inferred if it ``may_round``.
    """
    labels, rows = design.labels(data.x.names, data.x.values.shape[1], intercept), standardised.rows
    data, exact, valid = censoring.uncensored(data, standardised, intercept, proper)
    fit, perfect = _least_squares(exact.rows, family, rows.sides is not None)
    starts, untied = [fit], np.int64(len(labels))
    ties: Count = untied
    found = spare = None
    if isinstance(family, StudentT):
        robust, spare, *tied = robust_starts(exact.rows)
        starts += robust if rows.sides is None else [least_deviations(rows), *robust]
        spare = namespace(spare).vstack([*robust, spare])
        if family.rounding is None:
            ties, found = _count_ties(exact, data, labels, *tied)
        if found and may_round:
            family, exact = _with_rounding(family, exact, ties, found)
            standardised = standardised._replace(rows=(rows := rows._replace(half=exact.rows.half)))
    n, binding = exact.rows.num_rows, ties if rounding_step(family) is None else untied
    bounds = shape_bounds(family, n, len(labels), binding, found)
    shapes: list[Array | float] = [0.0]
    if family.law == "t":
        xp, (lower, upper) = namespace(rows), bounds.coordinates("t")
        if xp is np and is_traced(bounds):  # The data stay on the host all the same.
            lower, upper = 0.0, (n - binding) / (2 * binding)
        shapes = [xp.clip(x, lower, upper) for x in (1.0, 0.1)[: 1 + families.is_free(family)]]
    df = n - len(labels) * (not families.is_jeffreys_rule(family))
    modes = search(rows, starts, shapes, standardised.rotation, df, family.law == "t")
    valid &= bounds.valid & ~perfect
    return Survey(family, standardised, ties, bounds, modes, spare, n, valid)


def _least_squares(rows: ScaledRows, family: Family, censored: bool) -> tuple[Array, Array]:
    """The least-squares fit, and whether traced data leave the errors no scale."""
    fit, exact = least_squares(rows)
    on_host = namespace(rows) is np
    if on_host and exact:
        where = " where it is not censored" * censored
        raise ValueError(
            f"The fit is exact: y is constant or a linear function of x{where}, to within "
            "rounding, so the errors have no scale to estimate. Check that x does not hold y."
        )
    if on_host and rounding_step(family) is not None and fits_all_cells(rows):
        raise ValueError(
            "The posterior does not exist: one fit passes within half of the rounding step of "
            "every response, so the scale may be zero. Check the step."
        )
    return fit, exact | (rows.sizes(fit).max() < rows.half)


def _count_ties(
    standardised: Standardised,
    data: Observations,
    labels: tuple[str, ...],
    coef: Array,
    on_fit: Array,
) -> tuple[Array, Ties | None]:
    """The most rows on one fit, and that fit if they are concrete and more than any fit meets."""
    xp = namespace(on_fit)
    ties = xp.maximum(xp.maximum(on_fit.sum(), standardised.num_equal), len(coef))
    if xp is not np or ties == len(coef):
        return ties, None
    with np.errstate(all="ignore"):
        return ties, Ties.of(data, standardised, coef, on_fit, labels)


def _with_rounding(
    family: StudentT, standardised: Standardised, ties: Count, found: Ties
) -> tuple[StudentT, Standardised]:
    """Take the responses as rounded, if that explains ties which would otherwise raise df_min."""
    n, k = standardised.rows.x.shape
    raised = ties_raise_df_min(family, n, k, ties)
    if is_traced(raised) or families.is_jeffreys_rule(family):
        return family, standardised
    if not raised or found.step is None:
        return family, standardised
    warn(
        f"y is fitted as rounded to a step of {found.step:.10g}: it lies on that grid, and {ties} "
        f"of the {n} rows are tied. StudentT(rounding=...) sets the step."
    )
    rows = standardised.rows._replace(half=found.step / 2 / standardised.size)
    return dataclasses.replace(family, rounding=found.step), standardised._replace(rows=rows)
