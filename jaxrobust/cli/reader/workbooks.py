"""Read a sheet of an xlsx workbook as a grid of the text that it shows."""

import collections
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import pandas

from jaxrobust.cli.reader import grids

UNCOMPUTED = "=(no stored value)"
"""Stands in the grid for a formula whose result the file lacks."""

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


class _Layout(NamedTuple):
    """What openpyxl does not report while it streams values. Both go by row, then by column.

    Attributes:
        merged: For the first cell of each merged range, the range's last row.
        uncomputed: The formulas without a result.
    """

    merged: dict[int, dict[int, int]]
    uncomputed: dict[int, list[int]]


def from_workbook(path: Path, sheet: str | None, decimal: str) -> grids.Grid:
    """The cells of the named sheet, or of the first visible one that holds a column of numbers."""
    import openpyxl

    def read(page: Any) -> pandas.DataFrame:
        page.reset_dimensions()  # Some programs state them wrongly.
        with page._get_source() as source:
            layout = _layout(source, stale)
        return grids.from_rows(_rows(page, layout, decimal)).fillna("")

    def has_numbers(cells: pandas.DataFrame) -> bool:
        number = rf"(?:-?\d[-+.,e\d]*|{re.escape(UNCOMPUTED)})"
        return any(cells[j].str.fullmatch(number).sum() > 2 for j in cells)

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            archive = zipfile.ZipFile(file)
            unpacked = sum(member.file_size for member in archive.infolist())
            grids.require_size("bytes once unpacked", unpacked, grids.MAX_BYTES)
            parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            stale = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            pages = {page.title: page for page in book.worksheets}
            names = ", ".join(map(repr, pages))
            if sheet is not None:
                if sheet not in pages:
                    raise ValueError(f"{path.name} has no sheet {sheet!r}, only {names}.")
                return grids.Grid(read(pages[sheet]))
            shown = (name for name, page in pages.items() if page.sheet_state == "visible")
            found = ((name, c) for name in shown if has_numbers(c := read(pages[name])))
            sheet, cells = next(found, None) or (book.worksheets[0].title, read(book.worksheets[0]))
        except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError) as error:
            raise ValueError(
                f"{path.name} is not an xlsx workbook, or is damaged or locked ({error}); save it "
                "again."
            ) from error
    note = f"Read the sheet {sheet!r} of {names}; --sheet chooses another."
    return grids.Grid(cells, notes=(note,) * (len(pages) > 1))


def _layout(source: IO[bytes], stale: bool) -> _Layout:
    """Scan a sheet's XML. A ``stale`` workbook asks to be calculated when it is opened."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged: dict[int, dict[int, int]] = collections.defaultdict(dict)
    empty: dict[int, list[int]] = collections.defaultdict(list)
    zero: dict[int, list[int]] = collections.defaultdict(list)
    row = 0
    for _, element in ElementTree.iterparse(source):
        if element.tag == f"{_XML}mergeCell":
            left, top, _, bottom = range_boundaries(element.attrib["ref"])
            merged[top][left] = bottom
        elif element.tag == f"{_XML}row":
            row, column = int(float(element.get("r", row + 1))), 0
            for cell in element:
                place = cell.get("r")
                column = coordinate_to_tuple(place)[1] if place else column + 1
                if cell.find(f"{_XML}f") is None:
                    continue
                value = cell.findtext(f"{_XML}v")
                if value == "0":
                    zero[row].append(column)
                elif value or (value == "" and cell.get("t") == "str"):
                    stale = False
                else:
                    empty[row].append(column)
            element.clear()
    if stale:  # XlsxWriter stores 0 as the result of every formula.
        for row, columns in zero.items():
            empty[row] += columns
    return _Layout(merged, empty)


def _rows(page: Any, layout: _Layout, decimal: str) -> Iterator[list[str]]:
    """Each row's text. A merged cell is repeated downwards, but not across, as a title is not."""
    spans: dict[int, tuple[int, str]] = {}
    for row, values in enumerate(page.iter_rows(values_only=True), 1):
        texts = {column: _text(value, decimal) for column, value in enumerate(values, 1)}
        texts |= dict.fromkeys(layout.uncomputed.get(row, ()), UNCOMPUTED)
        spans = {column: span for column, span in spans.items() if span[0] >= row}
        if any(texts.values()):
            texts |= {column: text for column, (_, text) in spans.items()}
        for column, last in layout.merged.get(row, {}).items():
            spans[column] = last, texts.get(column, "")
        yield [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]


def _text(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        # A stored number must not look like the text 1.234, which has two readings.
        return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", repr(value)).replace(".", decimal)
    return "" if value is None else str(value)
