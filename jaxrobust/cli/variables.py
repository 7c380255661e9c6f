"""The columns of a formula, read and checked without JAX."""

import ast
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas
from numpy.typing import NDArray

from jaxrobust.cli import inputs
from jaxrobust.cli.censoring import Limits
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.reader.lists import listing
from jaxrobust.cli.reader.tables import Kind, Table
from jaxrobust.cli.rows import RowOptions, numbered_as_in_file
from jaxrobust.cli.running import note
from jaxrobust.formulas import expressions, syntax
from jaxrobust.formulas.columns import Categories, Columns
from jaxrobust.formulas.evaluation import Evaluator, require_finite
from jaxrobust.formulas.times import Clock

_FEW_LABELS = 10


class Contrast(NamedTuple):
    """The columns of ``--contrast`` and ``--by``."""

    variable: str | None = None
    by: tuple[str, ...] = ()

    @classmethod
    def parse(cls, variable: str | None, by: str | None) -> Self:
        """The values of the two options."""
        return cls(variable, tuple(inputs.words(by or "")))


class Variables(NamedTuple):
    """Formulas and their data.

    Attributes:
        frame: Complete rows, with the columns under the names that the formulas and options use.
        factors: The names of those in the formula's terms.
    """

    formula: str
    scale: str | None
    table: Table
    rows: RowOptions
    limits: Limits
    frame: pandas.DataFrame
    factors: list[str]
    contrast: Contrast


def read(
    table: Table,
    rows: RowOptions,
    formula: str,
    scale: str | None,
    limits: Limits,
    contrast: Contrast,
) -> Variables:
    """The columns that the formulas use."""
    rows.moments(None)
    table = rows.kept(table)
    texts = [formula] if scale is None else [formula, scale]
    typed = list(dict.fromkeys(name for text in texts for name in syntax.variables(text, [])))
    names = typed + table.names(typed + rows.columns + limits.columns)
    response, terms, scale_terms = syntax.parse_regression(formula, scale, names)
    responses = syntax.columns_of([response])
    table, marks = limits.unmarked(table, responses)
    factors = list(itertools.chain(*terms, *scale_terms))
    kinds = {name: _response_kind(table, response, name) for name in responses}
    kinds |= {a: kind for a, kind in _kinds(table, factors).items() if a not in responses}
    contrast = _resolved(contrast, table, kinds, syntax.columns_of(itertools.chain(*terms)))
    groups: dict[str, Kind] = {name: "labels" for name in contrast.by if name not in kinds}
    frame = rows.select(table, kinds | groups)
    for name, kind in kinds.items():
        _note_reading(frame[name], kind)
    unused = {name for text in texts for name in syntax.removed(text)} - set(frame)
    frame = frame.assign(**dict.fromkeys(unused, 0))  # The fit parses the formula again.
    frame = limits.joined(table, frame)
    with numbered_as_in_file(frame):
        columns = Columns(frame)
        y = _tried(response, columns)
        for factor in dict.fromkeys(factors):
            _tried(factor, columns)
    if limits != Limits() and isinstance(y, np.ndarray) and y.ndim == 1:
        limits.confirm(frame, pandas.Series(y, frame.index, name=response.name), marks)
    own = [factor.name for factor in itertools.chain(*terms)]
    return Variables(formula, scale, table, rows, limits, frame, own, contrast)


def _resolved(
    contrast: Contrast, table: Table, used: Iterable[str], predictors: Sequence[str]
) -> Contrast:
    """With its columns spelt as the formulas spell those that they have ``used``."""
    if contrast.variable is None:
        if contrast.by:
            raise ValueError("In a regression, --by makes the groups of --contrast; give that too.")
        return contrast
    spellings = {table.find(name).name: name for name in used}
    variable, *by = (
        spellings.get(table.find(a).name, a) for a in (contrast.variable, *contrast.by)
    )
    if variable not in predictors:
        raise ValueError(
            f"--contrast takes a column of the formula's right side, one of "
            f"{listing(map(repr, predictors))}, not {variable!r}."
        )
    return Contrast(variable, tuple(by))


def _tried(factor: syntax.Source, columns: Columns) -> NDArray[Any] | Categories:
    """A factor's values. Raises as the fit would, such as for the log of a negative number."""
    tree = expressions.parse(factor.code)
    values = Evaluator(columns, Clock.learn(tree, columns)).value(tree)
    if isinstance(values, np.ndarray):
        require_finite(factor.name, values, columns)
    return values


def as_labels(codes: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each use of a column as labels, as in C(g) and g == 'a', with the text of a comparison."""
    for node in itertools.chain(*(ast.walk(expressions.parse(code)) for code in codes)):
        match node:
            case ast.Compare(
                ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=str(text))]
            ) if name := expressions.column_name(node.left):
                yield name, text
            case ast.Call(args=[first, *_]) if expressions.called(node) == "C" and (
                name := expressions.column_name(first)
            ):
                yield name, None


def as_values(codes: Sequence[str]) -> set[str]:
    """The columns that have some use other than ``as_labels``."""
    uses = (name for code in codes for name in expressions.columns_in(expressions.parse(code)))
    return set(collections.Counter(uses) - collections.Counter(a for a, _ in as_labels(codes)))


def _response_kind(table: Table, response: syntax.Source, name: str) -> Kind:
    """Numbers or durations. Dates will do only in an expression, such as I(end - start)."""
    kind = table.kind_of_time(name, months=False) or "numbers"
    bare = expressions.column_name(expressions.parse(response.code))
    return "numbers" if bare and kind == "dates" else kind


def _kinds(table: Table, factors: Sequence[syntax.Source]) -> dict[str, Kind]:
    codes = list(dict.fromkeys(factor.code for factor in factors))
    values, compared = as_values(codes), [(a, b) for a, b in as_labels(codes) if b is not None]
    timed = values | {name for name, text in compared if expressions.spells_date(text)}
    bare = {expressions.column_name(expressions.parse(code)) for code in codes}

    def kind(name: str) -> Kind:
        # Months are often meant as categories, unless they stand in a function.
        if name in timed and (found := table.kind_of_time(name, name in values - bare)):
            return found
        return "either" if name in values or name in dict(compared) else "labels"

    return {name: kind(name) for name in syntax.columns_of(factors)}


def _note_reading(column: Column, kind: Kind) -> None:
    """Say how a column of text was read. Raises if it can hardly be meant as categories."""
    name = str(column.name)
    spelt = name if name.isidentifier() else f"`{name}`"
    if kind == "dates":
        first, last = (a.date() for a in (column.min(), column.max()))
        span = f"from {first} to {last}" + " in UTC" * (column.dt.tz is not None)
        note(f"Column {name!r} is read as dates, {span}.")
    if kind == "durations":
        note(f"Column {name!r} is read as durations, in days.")
    if column.dtype != "category":
        return
    labels = column.cat.categories
    if kind == "either" and len(labels) > max(len(column) / 2, _FEW_LABELS):
        raise ValueError(
            f"Column {name!r} holds text such as {labels[0]!r}, with {len(labels)} different "
            f"values in {len(column)} rows. Convert it to numbers or to dates such as 2020-01-31 "
            f"or, if those really are categories, write C({spelt})."
        )
    note(f"Column {name!r} is read as categories: {listing(map(repr, labels))}.")
