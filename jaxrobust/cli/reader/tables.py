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

from jaxrobust.cli.reader import cells, grids, missing, workbooks
from jaxrobust.cli.reader.cells import Column

Kind: TypeAlias = Literal["numbers", "labels", "either"]
"""How to read a column. ``either`` goes by what it holds."""

_HEAD = 200
_LISTED = 20
_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_UNIT = "(subj(ect)?|patient|participant|respondent|person|user|customer|case|sample|record|row)"
_IDENTIFIER = re.compile(
    rf"(.*[ -])?id( no| number)?|id[ -]{_UNIT}|{_UNIT} ?(id|no|nr|number|names?|#)"
    "|subject|patient|participant|respondent|row|index|#"
)
_COUNTED = 20  # Fewer rows may count up by chance, or as the levels of a design.
_TOTAL = r"((grand|sub)[- ]?)?(totals?|sum|mean|average):?"
_UNREADABLE = {".xls", ".xlsb", ".ods", ".numbers", ".json", ".nc", ".gz", ".zip"}


class Selection(NamedTuple):
    """Complete rows of some columns, indexed by row number, and what to tell the user."""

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
    """

    columns: Sequence[Column]
    decimal: str | None = None
    separator: str | None = None
    notes: Sequence[str] = ()
    literal: Mapping[Hashable, "pandas.Index[int]"] = dataclasses.field(default_factory=dict)
    na: Sequence[str] | None = None

    def names(self, without: Iterable[str] = ()) -> list[str]:
        """The names of the columns of data, except some."""
        aside = {"", *(self._find(name).name for name in without)}
        return [str(column.name) for column in self.columns if column.name not in aside]

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is meant as numbers, even if some of its cells are not."""
        return _holds_numbers(self._blanked(self._find(name)))

    def holds_identifiers(self, name: str) -> bool:
        """Whether a column has whole numbers under a name such as "id", or just counts the rows."""
        column = self._find(name)
        named = _IDENTIFIER.fullmatch(cells.fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
        for part in column.head(_HEAD), column:  # The first rows rule out nearly every column.
            values = pandas.to_numeric(part, errors="coerce").dropna().astype(float).to_numpy()
            commas = part.dtype == grids.TEXT and part.str.contains(",").any()
            counts = np.isin(values[:1], (0, 1)).all() and (np.diff(values) == 1).all()
            if commas or (values != values.round()).any() or not (named or counts):
                return False
        return len(values) >= (1 if named else _COUNTED)

    def select(self, kinds: Mapping[str, Kind]) -> Selection:
        """The columns under the names given, which may differ from the file's in case."""
        notes: list[str] = []
        found = {name: self._find(name) for name in kinds}
        if len({column.name for column in found.values()}) < len(found):
            raise ValueError(f"Two of {listing(map(repr, kinds))} name the same column.")
        frame = pandas.DataFrame(
            {name: self._convert(found[name], kind, notes) for name, kind in kinds.items()}
        )
        gaps = frame.isna()
        if gaps.all().any():
            raise ValueError(f"Column {gaps.all().idxmax()!r} has no values.")
        if len(rows := frame.index[gaps.any(axis=1)]) == len(frame):
            raise ValueError(f"Every row lacks a value in one of {listing(map(repr, kinds))}.")
        if len(rows):
            notes.append(
                f"Left out {len(rows)} of {len(frame)} rows for missing values in "
                f"{listing(map(repr, frame.columns[gaps.any()]))}: "
                f"{listing(self.describe(rows[:_LISTED]), len(rows))}."
            )
        frame = frame.drop(index=rows)
        for name in frame.select_dtypes("category"):
            frame[name] = frame[name].cat.remove_unused_categories()
        if _ends_in_sum(frame.select_dtypes("number").to_numpy()):
            notes.append(f"Row {frame.index[-1]} is the sum of the others; remove it if a total.")
        return Selection(frame, notes)

    @functools.cached_property
    def row_names(self) -> "Column | None":
        """The first column of text that tells all the rows apart, if there is one."""
        texts = (c for c in self.columns if c.dtype == grids.TEXT and c.is_unique)
        return next((c for c in texts if not cells.holds_numbers(c)), None)

    def describe(self, rows: Iterable[int]) -> list[str]:
        """Each row's number and name."""
        names = self.row_names
        return [f"row {i}" + ("" if names is None else f" ({names[i][:40]})") for i in rows]

    def _find(self, name: str) -> Column:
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

    def _convert(self, column: Column, kind: Kind, notes: list[str]) -> Column:
        if (formulas := column.isin([workbooks.UNCOMPUTED])).any():
            raise ValueError(
                f"Row {formulas.idxmax()} of column {column.name!r} holds a formula whose value "
                "is not stored in the file. Open the workbook in a spreadsheet program, "
                "recalculate it and save it."
            )
        column = self._blanked(column)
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


def listing(items: Iterable[str], total: int | None = None) -> str:
    """The first few of ``total`` items, and how many more there are."""
    items = list(items)
    more = (total or len(items)) - _LISTED
    return ", ".join(items[:_LISTED]) + (f" and {more} more" if more > 0 else "")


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
) -> Table:
    """Read a file by its suffix. Options that are None are worked out from the contents.

    ``na`` lists the words for a missing value. Among numbers, the usual ones count as well.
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
        _refuse_totals([column for column in columns if column.dtype == grids.TEXT])
        literal = {column.name: column.index for column in columns}
        return Table(columns, decimal, literal=literal, na=na)
    grids.require_size("bytes", path.stat().st_size, grids.MAX_BYTES)
    if suffix in (".xlsx", ".xlsm"):
        grid = workbooks.from_workbook(path, sheet, decimal or ".")
    else:
        grid = grids.from_text(path, encoding, separator)
    if grid.cells.empty:
        raise ValueError(f"{path.name} is empty.")
    if header_row is None:
        header_row = _find_header(grid.cells.head(_HEAD))
    elif header_row not in grid.cells.index:
        raise ValueError(f"--header-row is {header_row}, but that row is empty.")
    header, body = grid.cells.loc[header_row:].iloc[0], grid.cells.loc[header_row + 1 :]
    if body.empty:
        raise ValueError(f"{path.name} has no rows below its header, row {header_row}.")
    notes = list(grid.notes)
    if header_row != grid.cells.index[0]:
        notes.append(f"Took the column names from row {header_row}, and skipped the rows above.")
    columns = _name_columns(header, body, grid.separator, notes)
    _refuse_totals(columns)
    quoted = grid.quoted[grid.quoted.index > header_row]
    if len(columns) == 1:  # A row of it that lacks a value is blank, or just "".
        rows = range(body.index[0], body.index[-1] + 1)
        columns = [columns[0].reindex(quoted.index.union(list(rows)), fill_value="")]
    literal = {
        _name(text): quoted.index[quoted[j]] for j, text in header.dropna().items() if j in quoted
    }
    return Table(columns, decimal, grid.separator, notes, literal, na)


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
        columns.append(column.rename(_name(str(name))))
    return columns


def _name(text: str) -> str:
    """A column's name, which is empty for an index."""
    return "" if _INDEX.fullmatch(text.strip()) else " ".join(text.split())


def _find_header(head: pandas.DataFrame) -> int:
    """The row of names: it spans the table, holds no number, and comes before any data."""
    filled = head.fillna("") != ""
    numeric = head.apply(cells.is_numberlike)
    lower = slice(len(head) // 2, None)  # Below any title.
    wide = head.columns[filled.iloc[lower].mean() >= 0.5]
    wide = wide[1:] if len(wide) > 1 else wide  # An index has no name.
    needed = wide[numeric[wide].iloc[lower].mean() >= 0.5]
    spans = filled[needed].all(axis=1) & (2 * filled[wide].sum(axis=1) > len(wide))
    header, first = None, head.index[0]
    for row in head.index[spans] if spans.any() else [first]:
        if numeric.loc[row].any():
            break
        named = len(needed) and not cells.is_missing(head[needed].T[row]).any()
        if header is None or (row - 1 not in head.index and named):
            header = row
    if header is not None:
        return int(header)
    shown = listing(map(repr, head.loc[first].dropna().str[:40]))
    if row == first:
        raise ValueError(
            f"The file seems to have no header: row {row} holds numbers ({shown}). Add a row of "
            f"column names or, if those are the names, give --header-row {row}."
        )
    raise ValueError(
        f"No row above the numbers in row {row} has a name for each column; row {first} has "
        f"{shown}. Name every column, or give --header-row. If the file is one column with decimal "
        "commas, give --separator ';'."
    )


def _name_columns(
    header: Column, body: pandas.DataFrame, separator: str | None, notes: list[str]
) -> list[Column]:
    """The columns under a header. Raises if a row's values may have slid sideways."""
    names = [_name(text) for text in header.fillna("")]
    width = max((j + 1 for j, name in enumerate(names) if name), default=1)
    filled = body.fillna("") != ""
    if separator:
        extra = filled.iloc[:, width:].any(axis=1)
        if (ragged := extra | body[width - 1].isna()).any():
            row = int(body.index[ragged][0])
            cause = (
                f"more fields than the header has names; name every column, and quote any value "
                f"that holds {separator!r}"
                if extra[row]
                else f"only {body.loc[row].count()} of the header's {width} fields; complete or "
                "remove it"
            )
            raise ValueError(f"Row {row} has {cause}.")
    if unnamed := [j + 1 for j, name in enumerate(names) if not name and filled[j].any()]:
        notes.append(f"Not data, for want of a name: column {listing(map(str, unnamed))}.")
    return [body[j].fillna("").rename(n) for j, n in enumerate(names) if n or j + 1 in unnamed]


def _refuse_totals(columns: list[Column]) -> None:
    """Raise if one of the last rows is labelled as a total, and that is not one of many labels."""
    for column in columns:
        last = column.tail(3)
        for row, label in last[last.str.fullmatch(f"(?i:{_TOTAL})")].items():
            if (column == label).sum() == 1:
                raise ValueError(
                    f"Row {row} is labelled {label!r}, so it seems to sum up the others. Remove "
                    "it or, if it is an observation, change its label."
                )
