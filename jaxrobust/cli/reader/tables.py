"""Find the table in a CSV, TSV, xlsx or Parquet file, and take checked columns from it.

Whatever has two readings raises a ``ValueError`` that names the row, the value and the remedy.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas

from jaxrobust.cli.reader import cells, dates, grids, headers, missing, workbooks
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.reader.lists import LISTED, listing

Kind: TypeAlias = Literal["numbers", "labels", "either", "dates", "durations"] | tuple[str, ...]
"""How to read a column.

``either`` is numbers or labels, by what it holds. A tuple is labels, spelt as its own are.
"""

_HEAD = 200
_UNIT = "(subj(ect)?|patient|participant|respondent|person|user|customer|case|sample|record|row)"
_IDENTIFIER = re.compile(
    rf"(.*[ -])?id( no| number)?|id[ -]{_UNIT}|{_UNIT} ?(id|no|nr|number|names?|#)"
    "|subject|patient|participant|respondent|row|index|#"
)
_COUNTED = 20  # Fewer rows may count up by chance, or as the levels of a design.
_UNREADABLE = {".xls", ".xlsb", ".ods", ".numbers", ".json", ".nc", ".gz", ".zip"}


class Selection(NamedTuple):
    """Some columns, indexed by row number, and what to tell the user."""

    frame: pandas.DataFrame
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns as they were stored: text, or Parquet's numbers.

    A column without a name, such as an index, can label rows but is not data.

    Attributes:
        decimal: The decimal mark, if the user gave it.
        separator: That of a text file.
        notes: What reading passed over.
        literal: By column, the rows that the file marks as text, by quotation marks or by type.
        na: The words for a missing value, if the user gave them.
        day_first: Whether 03/01/2020 is in January, if the user said.
    """

    columns: Sequence[Column]
    decimal: str | None = None
    separator: str | None = None
    notes: Sequence[str] = ()
    literal: Mapping[Hashable, "pandas.Index[int]"] = dataclasses.field(default_factory=dict)
    na: Sequence[str] | None = None
    day_first: bool | None = None

    def names(self, without: Iterable[str] = ()) -> list[str]:
        """The names of the columns of data, except some."""
        aside = {"", *(self.find(name).name for name in without)}
        return [str(column.name) for column in self.columns if column.name not in aside]

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is meant as numbers, even if some of its cells are not."""
        return _holds_numbers(self._blanked(self.find(name)))

    def kind_of_time(self, name: str, months: bool) -> Kind | None:
        """Whether a column is meant as dates, which may be whole ``months``, or as durations."""
        if (column := self.find(name)).dtype != grids.TEXT:
            return None
        return dates.kind(self._blanked(column), months)

    def holds_identifiers(self, name: str) -> bool:
        """Whether a column has whole numbers under a name such as "id", or just counts the rows."""
        column = self.find(name)
        named = _IDENTIFIER.fullmatch(cells.fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
        for part in column.head(_HEAD), column:  # The first rows rule out nearly every column.
            values = pandas.to_numeric(part, errors="coerce").dropna().astype(float).to_numpy()
            commas = part.dtype == grids.TEXT and part.str.contains(",").any()
            counts = np.isin(values[:1], (0, 1)).all() and (np.diff(values) == 1).all()
            if commas or (values != values.round()).any() or not (named or counts):
                return False
        return len(values) >= (1 if named else _COUNTED)

    def convert(self, kinds: Mapping[str, Kind]) -> Selection:
        """Every row of the columns, whose names may differ from the file's in case."""
        notes: list[str] = []
        found = {name: self.find(name) for name in kinds}
        if len({column.name for column in found.values()}) < len(found):
            raise ValueError(f"Two of {listing(map(repr, kinds))} name the same column.")
        columns = {name: self._convert(found[name], kind, notes) for name, kind in kinds.items()}
        return Selection(pandas.DataFrame(columns, self.columns[0].index), notes)

    def select(self, kinds: Mapping[str, Kind]) -> Selection:
        """The complete rows of the columns."""
        frame, notes = self.convert(kinds)
        frame = self.complete(frame, notes, "Left out")
        for name in frame.select_dtypes("category"):
            frame[name] = frame[name].cat.remove_unused_categories()
        if _ends_in_sum(frame.select_dtypes("float64").to_numpy()):
            notes.append(f"Row {frame.index[-1]} is the sum of the others; remove it if a total.")
        return Selection(frame, notes)

    def complete(self, frame: pandas.DataFrame, notes: list[str], fate: str) -> pandas.DataFrame:
        """The rows that have every value. A note gives the ``fate`` of the others."""
        gaps = frame.isna()
        if gaps.all().any():
            raise ValueError(f"Column {gaps.all().idxmax()!r} has no values.")
        if len(rows := frame.index[gaps.any(axis=1)]) == len(frame):
            raise ValueError(f"Every row lacks a value in one of {listing(map(repr, frame))}.")
        if len(rows):
            notes.append(
                f"{fate} {len(rows)} of {len(frame)} rows "
                "for missing values in "
                f"{listing(map(repr, frame.columns[gaps.any()]))}: "
                f"{listing(self.describe(rows[:LISTED]), len(rows))}."
            )
        return frame.drop(index=rows)

    @functools.cached_property
    def row_names(self) -> "Column | None":
        """The first column of text that tells all the rows apart, if there is one."""
        texts = (c for c in self.columns if c.dtype == grids.TEXT and c.is_unique)
        return next((c for c in texts if not cells.holds_numbers(c)), None)

    def describe(self, rows: Iterable[int]) -> list[str]:
        """Each row's number and name."""
        names = self.row_names
        return [f"row {i}" + ("" if names is None else f" ({names[i][:40]})") for i in rows]

    def find(self, name: str) -> Column:
        """A column as it was stored."""
        named = [column for column in self.columns if column.name]
        found = [column for column in named if column.name == name] or [
            column for column in named if cells.fold(str(column.name)) == cells.fold(name)
        ]
        if not found:
            raise ValueError(
                f"There is no column {name!r}. The header has "
                f"{listing(repr(column.name) for column in named)}; if those are not the names, "
                "give --header-row or --separator."
            )
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {name!r}; rename all but one.")
        return found[0]

    def replaced(self, column: Column) -> "Table":
        """The table with other cells in one of its columns."""
        columns = [column if old.name == column.name else old for old in self.columns]
        return dataclasses.replace(self, columns=columns)

    def _convert(self, column: Column, kind: Kind, notes: list[str]) -> Column:
        if (formulas := column.isin([workbooks.UNCOMPUTED])).any():
            raise ValueError(
                f"Row {formulas.idxmax()} of column {column.name!r} holds a formula whose value "
                "is not stored in the file. Open the workbook in a spreadsheet program, "
                "recalculate it and save it."
            )
        column = self._blanked(column)
        if isinstance(kind, tuple):
            return cells.spelt_as(column.astype(grids.TEXT), kind)
        if kind == "dates":
            return dates.parse(column.astype(grids.TEXT), self.day_first)
        if kind == "durations":
            return dates.parse_durations(column.astype(grids.TEXT))
        if kind == "labels" or (kind != "numbers" and not _holds_numbers(column)):
            return self._labels(column.astype(grids.TEXT), notes)
        if pandas.api.types.is_numeric_dtype(column):
            values = column.astype(np.float64)
        else:
            column = column.astype(grids.TEXT)
            mark = self.decimal or self._decimal_mark(column, notes)
            values = cells.numbers(
                column, mark, bool(self.decimal), lambda row: _advice(column, row, kind)
            )
        if (infinite := values.abs() == np.inf).any():
            raise ValueError(
                f"Row {infinite.idxmax()} of column {column.name!r} is infinite; correct it, or "
                "empty the cell to leave the row out."
            )
        return values

    def _blanked(self, column: Column) -> Column:
        """The column, with empty cells in place of the user's words for a missing value."""
        if not self.na:
            return column
        # The code -999 may be stored as -999.0, or written -999,0.
        codes = pandas.to_numeric(pandas.Series(self.na), errors="coerce").dropna()
        if column.dtype != grids.TEXT:
            return column.mask(column.isin(codes))
        values = pandas.to_numeric(column.str.replace(",", "."), errors="coerce")
        return column.mask(column.isin(self.na) | values.isin(codes), "")

    def _labels(self, column: Column, notes: list[str]) -> Column:
        if self.na is not None and not cells.holds_numbers(column):
            return cells.labels(column.mask(cells.is_empty(column)))
        literal = column.index.to_series().isin(self.literal.get(column.name, ()))
        return cells.labels(column.mask(missing.among_labels(column, literal, notes)))

    def _decimal_mark(self, column: Column, notes: list[str]) -> str:
        """The column's own, or else the one that the other columns agree on."""
        if self.separator == ",":
            return "."
        if own := cells.decimal_marks(column):
            return own[0]
        if (unclear := cells.two_readings(column)).empty:
            return "."
        # Stored numbers say nothing of how text beside them was typed.
        if len(marks := self._marks if self.separator else []) == 1:
            return marks[0]
        case = f"{unclear.iloc[0]!r} in row {unclear.index[0]} of column {column.name!r}"
        if self.separator in (";", None) or marks or unclear.str.contains(",").any():
            raise ValueError(
                f"{case} could have a decimal mark or one between thousands. Say which is the "
                "decimal mark: --decimal . or --decimal ,"
            )
        notes.append(f"Read {case} with a decimal point; if that parts thousands, give --decimal ,")
        return "."

    @functools.cached_property
    def _marks(self) -> list[str]:
        return list({mark for column in self.columns for mark in cells.decimal_marks(column)})


def _holds_numbers(column: Column) -> bool:
    if column.dtype == grids.TEXT:
        return cells.holds_numbers(column.replace(workbooks.UNCOMPUTED, "0"))
    return pandas.api.types.is_numeric_dtype(column) and bool(column.notna().any())


def _advice(column: Column, row: int, kind: Kind) -> str:
    if re.fullmatch(r"[-+]?[\d.,\s]*\d[.,][\d.,]+", column[row]):
        return "If its marks are right, say which is the decimal one: --decimal . or --decimal ,"
    if not cells.holds_numbers(column):
        return "The column holds text; choose another."
    advice = "Write a plain number, or empty the cell to leave the row out."
    if row == column.index[0]:
        advice += " If that row holds units, remove it; if the column names, give --header-row."
    if kind == "either" and 2 * column.nunique() <= len(column):
        advice += f" If the column holds categories, write C({column.name}) in the formula."
    return advice


def _ends_in_sum(values: Any) -> bool:
    """Whether the last row looks like a total without a label."""
    above, last = values[:-1], values[-1]
    with np.errstate(all="ignore"):
        sums = np.isclose(above.sum(axis=0), last, rtol=1e-6, atol=0)
    return bool((sums & (above >= 0).all(axis=0) & ((above > 0).sum(axis=0) > 3)).any())


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    header_row: int | None = None,
    na: Sequence[str] | None = None,
    day_first: bool | None = None,
    fitting: bool = True,
) -> Table:
    """Read a file by its suffix. Options that are None are worked out from the contents.

    ``na`` lists the words for a missing value. Among numbers, the usual ones count as well.
    A row of totals is refused if the table is for ``fitting``.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    separator = "\t" if separator in ("tab", r"\t") else separator
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"--separator must be one character, or 'tab', not {separator!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be a point or a comma, not {decimal!r}.")
    if suffix in _UNREADABLE:
        raise ValueError(f"{suffix} files cannot be read; use CSV, TSV, xlsx or Parquet.")
    if suffix in (".parquet", ".pq"):
        columns = _from_parquet(path)
        if fitting:
            headers.refuse_totals([column for column in columns if column.dtype == grids.TEXT])
        literal = {column.name: column.index for column in columns}
        return Table(columns, decimal, literal=literal, na=na, day_first=day_first)
    grids.require_size("bytes", path.stat().st_size, grids.MAX_BYTES)
    if suffix in (".xlsx", ".xlsm"):
        grid = workbooks.from_workbook(path, sheet, decimal or ".")
    else:
        grid = grids.from_text(path, encoding, separator)
    if grid.cells.empty:
        raise ValueError(f"{path.name} is empty.")
    if header_row is None:
        header_row = headers.find(grid.cells.head(_HEAD))
    elif header_row not in grid.cells.index:
        raise ValueError(f"--header-row is {header_row}, but that row is empty.")
    header, body = grid.cells.loc[header_row:].iloc[0], grid.cells.loc[header_row + 1 :]
    if body.empty:
        raise ValueError(f"{path.name} has no rows below its header, row {header_row}.")
    notes = list(grid.notes)
    if header_row != grid.cells.index[0]:
        notes.append(f"Took the column names from row {header_row}, and skipped the rows above.")
    columns = headers.name_columns(header, body, grid.separator, notes)
    if fitting:
        headers.refuse_totals(columns)
    quoted = grid.quoted[grid.quoted.index > header_row]
    if len(columns) == 1:  # A row of it that lacks a value is blank, or just "".
        rows = range(body.index[0], body.index[-1] + 1)
        columns = [columns[0].reindex(quoted.index.union(list(rows)), fill_value="")]
    literal = {
        headers.column_name(text): quoted.index[quoted[j]]
        for j, text in header.dropna().items()
        if j in quoted
    }
    return Table(columns, decimal, grid.separator, notes, literal, na, day_first)


def _from_parquet(path: Path) -> list[Column]:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            shape = pyarrow.parquet.read_metadata(file)
            grids.require_size("cells", shape.num_rows * shape.num_columns, grids.MAX_CELLS)
            frame = pandas.read_parquet(file)
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path.name} cannot be read as Parquet ({error}).") from error
    if frame.empty:
        raise ValueError(f"{path.name} is empty.")
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    frame.index += 1
    columns = []
    for name, column in frame.items():
        if pandas.api.types.infer_dtype(column) == "decimal":
            column = column.astype(np.float64)
        if column.dtype == object or column.dtype.kind == "m":  # Dates, durations, lists, bytes.
            column = column.map(str, na_action="ignore")
        if column.dtype.kind not in "iuf":
            column = grids.tidy(column.astype(grids.TEXT).fillna(""))
        columns.append(column.rename(headers.column_name(str(name))))
    return columns
