"""The samplers of regressions, called with a formula."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.options import ROW_OPTIONS
from jaxrobust.core.results import Posterior, warn
from jaxrobust.formulas import censoring, expressions, offsets, syntax
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.encoding import Factor, Formula, Predictors
from jaxrobust.formulas.estimable import learn_predictors
from jaxrobust.formulas.rows import Rows
from jaxrobust.formulas.times import Clock
from jaxrobust.mm.posterior import sample_mm_regression
from jaxrobust.quantile_regression.posterior import sample_quantile_regression
from jaxrobust.regression import limits
from jaxrobust.regression.posterior import sample_regression
from jaxrobust_kernels.jax_modes import any_mode

_LISTED = 5
_OWN_OPTIONS = {
    "likelihood": (
        "family",
        "scale",
        "sampler",
        "num_chains",
        "num_warmup",
        "censored",
        "coef_prior",
    ),
    "mm": ("weights", "counts", "clusters", "prior"),
}
_REPLACED = {"intercept": 'write "y ~ 0 + x" to drop it', "scale_x": 'pass scale="~ x"'}


@any_mode
def sample_formula(
    key: jax.Array,
    formula: str,
    data: Any,
    *,
    method: str = "likelihood",
    scale: str | None = None,
    missing: str = "raise",
    **options: Any,
) -> Posterior:
    """``sample_regression`` for a formula.

    Args:
        key: A JAX PRNG key.
        formula: Such as ``"y ~ x + I(x**2) + group"``.
        data: A pandas or polars frame, or a dict of columns.
        method: "likelihood", or "mm" for ``sample_mm_regression``.
        scale: Predictors of the log scale, such as ``"~ x"``.
        missing: "raise" refuses a missing value in any column that is used. "drop" leaves out such
            rows, with a warning that counts them, as ``formula.num_dropped`` does.
        **options: Those of the sampler, such as ``family``. ``where`` and its like may name a
            column, which ``.`` then leaves out. The formula learns from the kept rows alone.
            The limits of ``censored`` are on the scale of the formula's left side.

    Returns:
        A ``Posterior`` with a ``formula``. ``predict``, ``log_likelihood``, ``outlier_weights``
        and ``loo`` then take one frame in place of ``x``, ``y`` and ``scale_x``.

    Example:
        >>> import jax, jaxrobust
        >>> school = jaxrobust.datasets.school().dropna()
        >>> posterior = jaxrobust.sample_formula(jax.random.key(0), "expenditure ~ income", school)
        >>> posterior.model.coef_names
        ('intercept', 'income')
    """
    checks.require_choice("method", method, tuple(_OWN_OPTIONS))
    _refuse_other_method(method, options.keys() | ({"scale"} if scale is not None else set()))
    fitted, rows, (x, y, z), options = _arguments(formula, scale, data, missing, options)
    with rows.named_in_errors(), _offset_explained(fitted):
        # Bad leverage points go by their labels.
        x, z = rows.labelled(x), rows.labelled(z)
        options |= {name: rows.labelled(options[name]) for name in options.keys() & ROW_OPTIONS}
        if method == "mm":
            posterior = sample_mm_regression(key, x, y, **options)
        else:
            posterior = sample_regression(key, x, y, scale_x=z, **options)
    if fitted.offset_terms:
        spread = posterior.model.scale if method == "mm" else posterior.draws["scale"]
        table = Columns(rows.table, rows.kept())
        offsets.require_resolved(spread, fitted.responses(table), fitted.offsets(table))
    return dataclasses.replace(posterior, formula=fitted)


@any_mode
def sample_quantile_formula(
    key: jax.Array,
    formula: str,
    data: Any,
    levels: Any,
    *,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    missing: str = "raise",
    **options: Any,
) -> Posterior:
    """``sample_quantile_regression`` for a formula, as ``sample_formula`` describes it."""
    options |= {"where": where, "weights": weights, "counts": counts, "clusters": clusters}
    fitted, rows, (x, y, _), options = _arguments(formula, None, data, missing, options)
    with rows.named_in_errors():
        posterior = sample_quantile_regression(key, x, y, levels, **options)
    return dataclasses.replace(posterior, formula=fitted)


def _refuse_other_method(method: str, given: set[str]) -> None:
    (other,) = _OWN_OPTIONS.keys() - {method}
    for option in (a for a in _OWN_OPTIONS[other] if a in given):
        raise TypeError(
            f'sample_formula has no option {option}= with method="{method}"; method="{other}" '
            "has it."
        )


@contextlib.contextmanager
def _offset_explained(formula: Formula) -> Iterator[None]:
    """A sampler's errors speak of ``y``, from which the offset has been taken."""
    try:
        yield
    except ValueError as error:
        if formula.offset_terms and re.search(r"\by\b", str(error)):
            error.args = (f"{error} Here y stands for the response less its offset.",)
        raise


def _arguments(
    text: str, scale: str | None, data: Any, missing: str, options: dict[str, Any]
) -> tuple[Formula, Rows, list[Any], dict[str, Any]]:
    """The learnt formula; the fitted rows; ``x``, ``y`` and ``scale_x``; the sampler's options."""
    checks.require_choice("missing", missing, ("raise", "drop"))
    for name, remedy in _REPLACED.items():
        if name in options:
            raise TypeError(f"A formula takes the place of {name}; {remedy}.")
    given = {name: options[name] for name in ROW_OPTIONS if name in options}
    needed = [a for a in given.values() if isinstance(a, str)]
    ends = limits.pair(options.get("censored"))
    given |= {name: a for name, a in zip(limits.NAMES, ends, strict=True) if a is not None}
    rows, aside = Rows.of(data, given), [a for a in given.values() if isinstance(a, str)]
    if missing == "drop":
        response, terms, scale_terms = syntax.parse_regression(text, scale, rows.table.names, aside)
        used = syntax.columns_of(itertools.chain([response], *terms, *scale_terms))
        rows = rows.complete(tuple(dict.fromkeys([*used, *needed])))
    kept = rows.kept()
    table = Columns(rows.table, kept)
    fitted, intercept = learn(text, scale, table, aside)
    if rows.required:
        fitted = dataclasses.replace(
            fitted, required=rows.required, num_dropped=rows.num_dropped, num_complete=len(table)
        )
    if fitted.offset_terms and options.get("prior") is not None:
        raise ValueError(
            "prior= does not go with offset(), since the rows that its base draws have no offset. "
            "Subtract it on the left, as in I(y - z) ~ x, and let the base draw that difference."
        )
    arguments, by_row = list(fitted.arguments(table)), dict(rows.options)
    if kept is not None:  # Rows go back to their places, where they keep their random weights.
        index = np.maximum(np.cumsum(kept) - 1, 0)
        arguments = [a if a is None else a.take(index, axis=0) for a in arguments]
    if any(a is not None for a in ends):
        own = by_row.pop(limits.NAMES[0], None), by_row.pop(limits.NAMES[1], None)
        with rows.named_in_errors():
            by_row["censored"] = censoring.for_sampler(fitted, table, own, kept)
        censoring.refuse_offsets_off_grid(fitted, table, options.get("family"))
        fitted = dataclasses.replace(fitted, limits=censoring.remembered(ends))
    arguments, by_row = jax.tree.map(_by_position, (arguments, by_row))
    return fitted, rows, arguments, options | by_row | {"intercept": intercept}


def _by_position(column: Any) -> Any:
    return column.reset_index(drop=True) if hasattr(column, "reset_index") else column


def learn(
    text: str, scale: str | None, data: Any, aside: Sequence[str] = ()
) -> tuple[Formula, bool]:
    """The formula as the rows of ``data`` define it, and whether it has an intercept.

    A dot does not stand for the columns ``aside``.
    """
    table = Columns(data)
    source, terms, scale_terms = syntax.parse_regression(text, scale, table.names, aside)
    response = Factor.learn(source, table)
    if response.levels or response.width:
        found = f"categories such as {response.levels[0]!r}" if response.levels else "several"
        raise ValueError(
            f"The response {response.name} must be one column of numbers, not {found}."
        )
    if Clock(*response.clock).is_date(expressions.parse(response.code)):
        raise ValueError(
            f"The response {response.name} is a date; fit the days since another, as in "
            "I(end - start) or I(end - '2024-01-31')."
        )
    fixed = tuple(Factor.learn(a, table) for a in itertools.chain(*terms) if a.is_offset)
    terms = [term for term in terms if not any(a.is_offset for a in term)]
    predictors = [learn_predictors(each, table) for each in (terms, scale_terms)]
    for each in predictors:
        _warn_of_empty_cells(each)
    return Formula(text, scale, response, predictors[0], predictors[1], fixed), () in terms


def _warn_of_empty_cells(predictors: Predictors) -> None:
    def some(items: Sequence[str], separator: str) -> str:
        more = f" ({len(items)} in all)" if len(items) > _LISTED else ""
        return separator.join(items[:_LISTED]) + more

    cells = [(crossed, cell) for crossed, empty in predictors.empty_cells for cell in empty]
    if not cells:
        return
    message = (
        f"There is no row where {some([predictors.describe(*a) for a in cells], ', or where ')}. "
        f"The fit cannot predict there, and leaves out {some(predictors.left_out, ', ')}."
    )
    if any(predictors.factors[i].sums_to_zero for crossed, _ in cells for i in crossed):
        message += (
            " Sum contrasts average over all cells, so the coefficients hold only if what was left "
            "out is 0; compare predictions."
        )
    elif any(0 in cell for _, cell in cells):
        message += (
            " A baseline is among those categories, so coefficients that compare with the empty "
            "cell hold only if what was left out is 0; compare predictions, or choose another "
            "baseline."
        )
    warn(message)
