"""The samplers of regressions, called with a formula."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.options import ROW_OPTIONS, from_columns
from jaxrobust.core.results import Posterior, warn
from jaxrobust.formulas import syntax
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.encoding import Factor, Formula, Predictors
from jaxrobust.formulas.estimable import learn_predictors
from jaxrobust.mm.posterior import sample_mm_regression
from jaxrobust.quantile_regression.posterior import sample_quantile_regression
from jaxrobust.regression.posterior import sample_regression
from jaxrobust_kernels.jax_modes import any_mode

_LISTED = 5
_OWN_OPTIONS = {
    "likelihood": ("family", "scale", "sampler", "num_chains", "num_warmup"),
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
    **options: Any,
) -> Posterior:
    """``sample_regression`` for a formula. Missing values are errors, not dropped rows.

    Args:
        key: A JAX PRNG key.
        formula: Such as ``"y ~ x + I(x**2) + group"``.
        data: A pandas or polars frame, or a dict of columns.
        method: "likelihood", or "mm" for ``sample_mm_regression``.
        scale: Predictors of the log scale, such as ``"~ x"``.
        **options: Those of the sampler, such as ``family``. ``where`` and its like may name a
            column, which ``.`` then leaves out. The formula learns from the kept rows alone.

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
    fitted, (x, y, z), options = _arguments(formula, scale, data, options)
    if method == "mm":
        return dataclasses.replace(sample_mm_regression(key, x, y, **options), formula=fitted)
    if hasattr(frame := Columns(data).data, "iloc"):  # Bad leverage points go by their labels.
        x, z = (a if a is None else a.set_axis(frame.index) for a in (x, z))
        if hasattr(options.get("where"), "iloc"):
            options["where"] = options["where"].set_axis(frame.index)
    try:
        posterior = sample_regression(key, x, y, scale_x=z, **options)
    except ValueError as error:
        # The sampler knows the rows off an exact fit only by position.
        row = Columns(data).row
        error.args = (re.sub(r"row (\d+)(?= has y)", lambda m: row(int(m[1])), str(error)),)
        raise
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
    **options: Any,
) -> Posterior:
    """``sample_quantile_regression`` for a formula, as ``sample_formula`` describes it."""
    options |= {"where": where, "weights": weights, "counts": counts, "clusters": clusters}
    fitted, (x, y, _), options = _arguments(formula, None, data, options)
    posterior = sample_quantile_regression(key, x, y, levels, **options)
    return dataclasses.replace(posterior, formula=fitted)


def _refuse_other_method(method: str, given: set[str]) -> None:
    (other,) = _OWN_OPTIONS.keys() - {method}
    for option in (a for a in _OWN_OPTIONS[other] if a in given):
        raise TypeError(
            f'sample_formula has no option {option}= with method="{method}"; method="{other}" '
            "has it."
        )


def _arguments(
    text: str, scale: str | None, data: Any, options: dict[str, Any]
) -> tuple[Formula, list[Any], dict[str, Any]]:
    """The learnt formula; ``x``, ``y`` and ``scale_x``; and the sampler's options."""
    for name, remedy in _REPLACED.items():
        if name in options:
            raise TypeError(f"A formula takes the place of {name}; {remedy}.")
    data, given = (
        Columns(data).data,
        {name: options[name] for name in ROW_OPTIONS if name in options},
    )
    _, by_row = from_columns(data, **given)
    checks.require_aligned(data, **by_row)
    where = checks.mask(by_row.get("where"))
    kept = None if where is None or is_traced(where) else np.asarray(where)
    fitted, intercept = learn(
        text, scale, data, kept, [a for a in given.values() if isinstance(a, str)]
    )
    arguments = list(fitted.arguments(data, where=kept))
    if kept is not None:  # Rows go back to their places, where they keep their random weights.
        index = np.maximum(np.cumsum(kept) - 1, 0)
        arguments = [a if a is None else a.take(index, axis=0) for a in arguments]
    arguments, by_row = jax.tree.map(_by_position, (arguments, by_row))
    return fitted, arguments, options | by_row | {"intercept": intercept}


def _by_position(column: Any) -> Any:
    return column.reset_index(drop=True) if hasattr(column, "reset_index") else column


def learn(
    text: str,
    scale: str | None,
    data: Any,
    where: NDArray[Any] | None = None,
    aside: Sequence[str] = (),
) -> tuple[Formula, bool]:
    """The formula as the rows ``where`` define it, and whether it has an intercept.

    A dot does not stand for the columns ``aside``.
    """
    table = Columns(data, where)
    source, terms = syntax.parse(text, table.names, aside)
    if source is None:
        raise ValueError(f'The formula {text!r} has no response; write it as "y ~ x".')
    response = Factor.learn(source, table)
    if response.levels or response.width:
        found = f"categories such as {response.levels[0]!r}" if response.levels else "several"
        raise ValueError(
            f"The response {response.name} must be one column of numbers, not {found}."
        )
    scale_terms: syntax.Terms = []
    if scale is not None:
        others = [name for name in table.names if name not in syntax.columns_of([source])]
        left, scale_terms = syntax.parse(scale, others, aside)
        if left is not None or () not in scale_terms:
            raise ValueError(
                f'scale must have an intercept and no response, as "~ x" has, not {scale!r}.'
            )
    predictors = [learn_predictors(each, table) for each in (terms, scale_terms)]
    for each in predictors:
        _warn_of_empty_cells(each)
    return Formula(text, scale, response, *predictors), () in terms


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
    if any(0 in cell for _, cell in cells):
        message += (
            " A baseline is among those categories, so coefficients that compare with the empty "
            "cell hold only if what was left out is 0; compare predictions, or choose another "
            "baseline."
        )
    warn(message)
