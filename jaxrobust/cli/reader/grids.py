"""Read a file as a grid of text, with rows numbered as a spreadsheet would show them."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

MAX_BYTES = 2**30
MAX_CELLS = 10**8
TEXT = pandas.StringDtype("pyarrow")

_SEPARATORS = "\t;|,"  # A tie goes to the one that is least likely to be part of a value.
_SAMPLE = 200
_CHUNK = 2**14


class Grid(NamedTuple):
    """The rows of a file that are not blank. Cells past the end of a short row are NA.

    Attributes:
        quoted: Whether each cell is between quotation marks, for the rows that have any. Those
            include rows of empty quotations, which ``cells`` lacks.
    """

    cells: pandas.DataFrame
    separator: str | None = None
    notes: tuple[str, ...] = ()
    quoted: pandas.DataFrame = pandas.DataFrame()


def require_size(what: str, size: int, limit: int) -> None:
    """Refuse a file before it fills the memory."""
    if size > limit:
        raise ValueError(
            f"The file has more than {limit:,} {what}, which is the limit; keep only the rows and "
            "columns that you need."
        )


def from_text(path: Path, encoding: str, separator: str | None) -> Grid:
    """The cells of a delimited file."""
    try:
        with path.open(encoding=encoding) as file:
            head = list(itertools.islice(file, _SAMPLE))
            head[:1] = [line.removeprefix("\ufeff") for line in head[:1]]
            if head and head[0].lower().startswith("sep=") and head[0][4:5] in set(_SEPARATORS):
                separator, head[0] = separator or head[0][4], "\n"
            separator = separator or _separator(head)
            quotes: dict[int, bytes] = {}
            cells = from_rows(_records(itertools.chain(head, file), separator, quotes))
            require_size("cells", len(quotes) * cells.shape[1], MAX_CELLS)
            flags = np.array(list(quotes.values()), f"S{cells.shape[1] or 1}")
            quoted = pandas.DataFrame(flags[:, None].view(bool), list(quotes))
            return Grid(cells, separator, quoted=quoted)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path.name} cannot be read as {encoding} text ({error}). Save it as CSV in UTF-8, or "
            "give its --encoding, such as cp1252 or utf-16."
        ) from error


def _separator(lines: list[str]) -> str:
    """The one that splits the most lines into equally many fields."""
    lines = [line[:100_000] for line in lines if line.strip()]
    if (
        lines[1:]
        and re.fullmatch(r"[^,;]+(, [^,;]+;*|,[^,;]+;+)\s*", lines[0])
        and all(re.fullmatch(r"-?\d+(,\d+)?;*\s*", line) for line in lines[1:])
    ):
        raise ValueError(
            f"{lines[1].strip()!r} could be two numbers, or one with a decimal comma. Give "
            "--separator , or --separator ';', and remove semicolons that end the lines."
        )

    def agreement(separator: str) -> int:
        rows = (next(csv.reader([s], delimiter=separator, skipinitialspace=True)) for s in lines)
        return max(collections.Counter(len(r) for r in rows if len(r) > 1).values(), default=0)

    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _records(lines: Iterable[str], separator: str, quotes: dict[int, bytes]) -> Iterator[list[str]]:
    """Each row's fields. If any is quoted, ``quotes`` gets a flag for each, by row number."""
    # pandas.read_csv pads short rows and forgives stray quotes, and either can shift values.
    lines, copies = itertools.tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    end = re.escape(separator)
    field = re.compile(f' *(?:(")[^"]*(?:""[^"]*)*"|[^{end}]*)(?:{end}|$)')
    start = 1
    try:
        for row, record in enumerate(reader, 1):
            if '"' in (text := "".join(itertools.islice(copies, reader.line_num + 1 - start))):
                quotes[row] = bytes(map(bool, field.findall(text)))
            yield record
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"The row that starts on line {start} is not valid CSV ({error}); look for a stray "
            "quotation mark."
        ) from error


def from_rows(records: Iterable[Sequence[str]]) -> pandas.DataFrame:
    """The rows that are not blank, numbered from 1."""
    # The garbage collector stops visiting a tuple of strings, but not a list.
    rows = ((i, tuple(row)) for i, row in enumerate(records, 1) if "".join(row).strip())
    parts, height, width = [], 0, 0
    while chunk := dict(itertools.islice(rows, max(1, min(_CHUNK, 2**20 // (width or 2**13))))):
        height, width = height + len(chunk), max(width, *map(len, chunk.values()))
        require_size("cells", height * width, MAX_CELLS)
        columns = enumerate(itertools.zip_longest(*chunk.values()))
        parts.append(pandas.DataFrame({j: pandas.array(c, TEXT) for j, c in columns}, list(chunk)))
    if not parts:
        return pandas.DataFrame()
    return pandas.concat(parts).astype(TEXT).apply(tidy)


def tidy(cells: "pandas.Series[Any]") -> "pandas.Series[Any]":
    """Text without the spaces around it, or the NULs that pad fixed-width exports."""
    return cells.str.strip().str.strip("\0\u200b\ufeff")
