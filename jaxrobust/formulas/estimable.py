"""Choose the columns of a formula's right side, so that they span what the rows can estimate."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import checks
from jaxrobust.core.design import MAX_COEFFICIENTS
from jaxrobust.core.results import warn
from jaxrobust.formulas import evaluation, expressions, syntax
from jaxrobust.formulas.columns import Columns
from jaxrobust.formulas.date_patterns import look_like_times
from jaxrobust.formulas.encoding import Factor, Predictors, Product

_ROUNDING = 1e-12
_MAX_DATES = 20  # More dates than this, in a column of text, are not taken for categories.

Numbered = list[tuple[int, ...]]
"""Terms, by the numbers of their factors."""


def learn_predictors(terms: syntax.Terms, table: Columns) -> Predictors:
    """The encoding of ``terms`` that the fitted rows define."""
    checks.require_size("The number of terms", len(terms), MAX_COEFFICIENTS)
    places = {source: i for i, source in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    factors = tuple(Factor.learn(source, table) for source in places)
    for factor in factors:
        _question_dates_in_text(factor, table)
        if factor.levels and len(factor.levels) in (1, len(table)):
            fault = "one category" if len(factor.levels) == 1 else "a category for every row"
            raise ValueError(f"{factor.name} has {fault}; leave it out of the formula.")
    numbered = [tuple(places[source] for source in term) for term in terms]
    return _split_booleans(_encode(factors, numbered, table), numbered, table)


def _question_dates_in_text(factor: Factor, table: Columns) -> None:
    """Text is categories, but if it spells dates and is not in ``C()``, a trend may be meant."""
    name = factor.levels and expressions.column_name(expressions.parse(factor.code))
    if not (name and factor.levels and look_like_times(factor.levels)):
        return
    if table.series(name).dtype == "category":
        return
    message = (
        f"Column {name!r} holds dates or durations as text, such as {factor.levels[0]!r}, which "
        f"makes {len(factor.levels)} categories. For a trend, convert it with pandas.to_datetime "
        "or to_timedelta; for categories, put it in C()."
    )
    if len(factor.levels) > _MAX_DATES:
        raise ValueError(message)
    warn(message)


def _encode(factors: tuple[Factor, ...], terms: Numbered, table: Columns) -> Predictors:
    products = syntax.full_rank(terms, [a.spans_intercept for a in factors]) if factors else ()
    return _without_empty_cells(Predictors(factors, products), () in terms, table)


def _split_booleans(predictors: Predictors, terms: Numbered, table: Columns) -> Predictors:
    """Turn a boolean from a column of zeros and ones into two categories, where that fits more.

    In ``f:x`` it gives the False rows a slope. In ``f * x``, or in a full set of dummies, other
    terms fit those rows already, and the boolean stays as it is.
    """
    booleans = {
        i: dataclasses.replace(factor, code=f"C({condition})", levels=("False", "True"))
        for i, factor in enumerate(predictors.factors)
        if (() not in terms or any(i in term and len(term) > 1 for term in terms))
        and (condition := evaluation.as_condition(factor.code, table))
        and not factor.levels
    }
    if not booleans:
        return predictors

    def merit(candidate: Predictors) -> tuple[int, bool]:
        """The rank of the design, and whether that is full."""
        needed = _independent(
            np.c_[np.ones((len(table), int(() in terms))), candidate.frame(table)]
        )
        return int(needed.sum()), bool(needed.all())

    best = merit(predictors)
    # An empty cell between two booleans shows only once both are categories.
    for chosen in [*({i: both} for i, both in booleans.items()), booleans]:
        factors = tuple(chosen.get(i, factor) for i, factor in enumerate(predictors.factors))
        candidate = _encode(factors, terms, table)
        if (found := merit(candidate)) > best:
            predictors, best = candidate, found
    return predictors


def _without_empty_cells(predictors: Predictors, intercept: bool, table: Columns) -> Predictors:
    """Leave out the last columns of an interaction that its empty cells make redundant, as R does.

    Columns that are redundant for any other reason stay, and the fit refuses them.
    """
    factors, products, labels = (
        predictors.factors,
        predictors.products,
        predictors.labels(len(table)),
    )

    def parts(product: Product) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The numbers of its categorical factors, and of its numeric ones."""
        numbers = sorted(i for i, _ in product)
        crossed = tuple(i for i in numbers if factors[i].levels)
        return crossed, tuple(i for i in numbers if i not in crossed)

    empty_cells: dict[tuple[int, ...], tuple[tuple[int, ...], ...]] = {}
    left_out: list[str] = []
    for crossed, numeric in dict.fromkeys(map(parts, products)):
        if len(crossed) < 2:
            continue
        sizes = {i: len(factors[i].labels(reduced=False)) for i in crossed + numeric}
        codes = np.column_stack([factors[i].columns(table).argmax(axis=1) for i in crossed])
        seen = set(map(tuple, np.unique(codes, axis=0).tolist()))
        grid = list(itertools.product(*map(range, sizes.values())))
        if not (empty := {point[: len(crossed)] for point in grid} - seen):
            continue
        empty_cells[crossed] = tuple(sorted(empty))
        # Indicators stand for the numbers too, so only the cells can make a column redundant.
        points = np.array([point for point in grid if point[: len(crossed)] in seen])
        values = {i: np.eye(sizes[i])[points[:, j]] for j, i in enumerate(sizes)}
        columns = {"1": np.ones(len(points))} if intercept and not numeric else {}
        for product, names in zip(products, labels, strict=True):
            if set(parts(product)[0]) <= set(crossed) and parts(product)[1] == numeric:
                columns.update(zip(names, predictors.block(product, values).T, strict=True))
        names = [name for name in columns if name not in left_out]
        needed = _independent(np.column_stack([columns[name] for name in names]))
        left_out += itertools.compress(names, ~needed)
    return dataclasses.replace(
        predictors, empty_cells=tuple(empty_cells.items()), left_out=tuple(left_out)
    )


def _independent(columns: NDArray[Any]) -> NDArray[Any]:
    """Whether each column lies outside the span of those before it, by Gram-Schmidt."""
    largest = np.abs(columns).max(axis=0)
    # The triangular factor has the columns' inner products, in fewer rows.
    triangle: NDArray[Any] = np.linalg.qr(columns / np.where(largest, largest, 1), mode="r")  # type: ignore[assignment]
    basis = np.zeros(triangle.T.shape)  # A row for each column; zero for a redundant one.
    for j, column in enumerate(triangle.T):
        rest = column
        for _ in range(2):  # The second pass removes the rounding of the first.
            rest = rest - (basis[:j] @ rest) @ basis[:j]
        if (length := np.linalg.norm(rest)) > _ROUNDING * np.linalg.norm(column):
            basis[j] = rest / length
    return np.asarray(basis.any(axis=1))
