"""The rows that ``predict`` is given, read as the fit read its own, and checked without JAX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas

from jaxrobust.cli import variables
from jaxrobust.cli.reader import cells, grids
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.reader.lists import listing
from jaxrobust.cli.reader.tables import Kind, Table
from jaxrobust.cli.running import note
from jaxrobust.formulas import expressions, syntax
from jaxrobust.formulas.times import Clock
from jaxrobust.io import stored

_BOOLEANS = "False", "True"


class Factor(NamedTuple):
    """What a saved factor says of its columns."""

    code: str
    levels: tuple[str, ...] | None
    clock: Clock


class NewRows(NamedTuple):
    """Both frames are indexed by the rows' numbers in the file.

    Attributes:
        complete: The rows that have every predictor.
        shown: For every row, the columns that identify it, as text, and then its predictors.
        gaps: For each of the other rows, the predictors that it lacks.
    """

    complete: pandas.DataFrame
    shown: pandas.DataFrame
    gaps: Column


def needed(path: Path) -> list[Factor]:
    """The factors that a saved regression makes from new rows."""
    if (factors := stored.read(path, _factors)) is None:
        raise ValueError(
            f"{path} has no formula. predict needs a fit from regress or quantreg, or one by "
            "formula that Python saved."
        )
    return factors


def _factors(file: Any) -> list[Factor] | None:
    if (formula := stored.structure(file)["fields"].get("formula")) is None:
        return None
    parts = {name: part for name, part in formula["fields"].items() if name != "response"}
    return list(_factors_in(parts))


def _factors_in(node: Any) -> Iterator[Factor]:
    """``codec.decode`` would load JAX."""
    match node:
        case {"class": "factor", "fields": fields}:
            levels, clock = (_tuples(fields.get(name)) for name in ("levels", "clock"))
            yield Factor(str(fields["code"]), levels, Clock(*clock or ()))
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                yield from _factors_in(child)


def _tuples(node: Any) -> Any:
    return tuple(map(_tuples, node["tuple"])) if isinstance(node, dict) else node


def read(table: Table, factors: list[Factor]) -> NewRows:
    """The columns that the ``factors`` use."""
    kinds = _kinds(factors)
    flags = [a for a, kind in kinds.items() if kind == "numbers" and _holds_booleans(table, a)]
    every, notes = table.convert(kinds | dict.fromkeys(flags, _BOOLEANS))
    complete = table.complete(every, notes, "Cannot predict")
    for text in notes:
        note(text)
    for factor in factors:
        name = expressions.category_column(factor.code) or ""
        if factor.levels and isinstance(kinds.get(name), tuple):
            _require_known(complete[name], factor.levels)
        for name in factor.clock.dates:
            _require_zone(complete[name], pandas.Timestamp(factor.clock.origin or 0).tz is not None)
    absent = every.drop(index=complete.index).isna()
    gaps = pandas.Series([listing(absent.columns[row]) for row in absent.to_numpy()], absent.index)
    complete = complete.assign(**{name: complete[name] == "True" for name in flags})
    return NewRows(complete, pandas.concat([*_identifiers(table, kinds), every], axis=1), gaps)


def _kinds(factors: list[Factor]) -> dict[str, Kind]:
    codes = [factor.code for factor in factors]
    own = {a: expressions.category_column(a.code) for a in factors if a.levels}
    values = variables.as_values([a.code for a in factors if not own.get(a)])
    known: dict[str, list[str]] = {name: [] for name in syntax.columns_of(factors)}
    for name, text in variables.as_labels(codes):
        known[name] += [] if text is None else [text]
    for factor, column in own.items():
        if column is not None:
            known[column] += factor.levels or ()

    def kind(name: str) -> Kind:
        if any(name in factor.clock.dates for factor in factors):
            return "dates"
        if any(name in factor.clock.durations for factor in factors):
            return "durations"
        return "numbers" if name in values else tuple(dict.fromkeys(known[name]))

    return {name: kind(name) for name in known}


def _holds_booleans(table: Table, name: str) -> bool:
    """A frame's column of booleans is fitted as numbers."""
    if (column := table.find(name)).dtype != grids.TEXT:
        return False
    words = cells.matches(column, "(?i:true|false)")
    return bool(words.any() and (words | cells.is_missing(column)).all())


def _require_known(column: Column, levels: tuple[str, ...]) -> None:
    for row, label in column[~column.isin(levels)].items():
        raise ValueError(
            f"Row {row} of column {column.name!r} holds {label[:60]!r}, which the fit never saw. "
            f"Its categories are {listing(map(repr, levels))}."
        )


def _require_zone(column: Column, zoned: bool) -> None:
    if zoned != (column.dt.tz is not None):
        remedy = "add one, as in 2020-01-31T12:00+01:00" if zoned else "remove it"
        raise ValueError(
            f"Column {column.name!r} has {'no' if zoned else 'a'} time zone, unlike the dates that "
            f"were fitted; {remedy}."
        )


def _identifiers(table: Table, predictors: dict[str, Kind]) -> list[Column]:
    """The columns that name or number the rows."""
    names = table.names(predictors)
    chosen = {a for a in names if names.count(a) == 1 and table.holds_identifiers(a)}
    columns = [column for column in table.columns if column.name in chosen]
    if (labels := table.row_names) is not None and labels.name in {"", *names} - chosen:
        columns.insert(0, labels.rename(labels.name or "name"))
    return [column.astype(grids.TEXT) for column in columns]
