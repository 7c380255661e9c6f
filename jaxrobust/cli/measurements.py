"""What ``median`` and ``quantile`` are asked to fit, read and checked without JAX."""

from typing import Any, NamedTuple

import numpy as np
import pandas
from numpy.typing import NDArray

from jaxrobust.cli import inputs
from jaxrobust.cli.reader.cells import fold
from jaxrobust.cli.reader.lists import listing
from jaxrobust.cli.reader.tables import Kind, Table
from jaxrobust.cli.rows import RowOptions
from jaxrobust.cli.running import note
from jaxrobust.core import ranges


class Measurements(NamedTuple):
    """Complete rows, in which the columns ``names`` are fitted and those ``by`` make groups."""

    frame: pandas.DataFrame
    names: list[str]
    by: list[str]
    rows: RowOptions
    p: float


class Directions(NamedTuple):
    """A row of ``u`` for each quantile, and what the table calls it."""

    u: NDArray[Any]
    labels: tuple[str, ...]


def _names(table: Table, text: str) -> list[str]:
    """The columns that an option lists. One name may hold commas of its own."""
    return [text] if fold(text) in map(fold, table.names()) else inputs.words(text)


def _measurements(table: Table, names: list[str]) -> list[str]:
    """The columns that do not identify rows. One that does would pull the others' medians."""
    ids = [name for name in names if table.holds_identifiers(name)]
    if len(ids) in (0, len(names)):
        return names
    note(f"Not used, as identifiers: {listing(map(repr, ids))}. --columns can include them.")
    return [name for name in names if name not in ids]


def read(
    table: Table, rows: RowOptions, columns: str | None, by: str | None, p: float
) -> Measurements:
    """The columns that the options name, or else all that hold measurements."""
    table = rows.kept(table)
    aside = [] if by is None else _names(table, by)
    if columns is None:
        numeric = {name: table.holds_numbers(name) for name in table.names(aside + rows.columns)}
        names = _measurements(table, [name for name in numeric if numeric[name]])
        others = listing(repr(name) for name in numeric if not numeric[name])
        if not names:
            raise ValueError(
                f"There is no column of numbers to fit among {listing(map(repr, table.names()))}. "
                "If those are not the names, give --separator or --header-row."
            )
        if others:
            note(f"Not used, for want of numbers: {others}.")
    else:
        names = _names(table, columns)
    if not names or (by is not None and not aside) or len({*names, *aside}) < len(names + aside):
        raise ValueError("--columns and --by must name different columns, each of them once.")
    kinds: dict[str, Kind] = {
        name: "labels" if name in aside else "numbers" for name in names + aside
    }
    frame = rows.select(table, kinds)
    rows.moments(names)
    ranges.require_norm_order(p, len(names))
    return Measurements(frame, names, aside, rows, p)


def directions(data: Measurements, vectors: list[str] | None, levels: str | None) -> Directions:
    """Those of ``--u`` or ``--levels``."""
    u, labels = _directions(vectors, levels, data.names)
    ranges.require_directions(u, data.p)
    return Directions(u, labels)


def _directions(
    vectors: list[str] | None, levels: str | None, names: list[str]
) -> tuple[NDArray[Any], tuple[str, ...]]:
    k = len(names)
    if levels is not None and (vectors or k > 1):
        raise ValueError(
            "--levels is for one column, in place of --u. Choose one with --columns, or give "
            f"directions in {listing(map(repr, names))} with --u."
        )
    if k == 1 and not vectors:
        shares = inputs.levels(levels or "0.25,0.5,0.75")
        return 2 * np.array(shares)[:, None] - 1, tuple(f"{share:.10g}" for share in shares)
    if not vectors:
        ranges.require_size("Without --u, the number of columns", k, 50)
        u = np.kron(np.eye(k), [[-0.5], [0.5]]) + 0.0  # No negative zeros.
        return u, tuple(f"u={side} {name}" for name in names for side in ("-0.5", "+0.5"))
    rows = [inputs.numbers("--u", text) for text in vectors]
    if any(len(row) != k for row in rows):
        raise ValueError(f"--u needs one number for each of {listing(map(repr, names))}.")
    labels = tuple(f"u=({' '.join(f'{entry:.10g}' for entry in row)})" for row in rows)
    if len(set(labels)) < len(labels):
        raise ValueError("--u repeats a direction.")
    return np.array(rows), labels
