"""Tell the table in a grid from the title above it and the totals below it."""

import re

import pandas

from jaxrobust.cli.reader import cells
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.reader.lists import listing

_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_TOTAL = r"((grand|sub)[- ]?)?(totals?|sum|mean|average):?"


def column_name(text: str) -> str:
    """A column's name, which is empty for an index."""
    return "" if _INDEX.fullmatch(text.strip()) else " ".join(text.split())


def find(head: pandas.DataFrame) -> int:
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


def name_columns(
    header: Column, body: pandas.DataFrame, separator: str | None, notes: list[str]
) -> list[Column]:
    """The columns under a header. Raises if a row's values may have slid sideways."""
    names = [column_name(text) for text in header.fillna("")]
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


def refuse_totals(columns: list[Column]) -> None:
    """Raise if one of the last rows is labelled as a total, and that is not one of many labels."""
    for column in columns:
        last = column.tail(3)
        for row, label in last[last.str.fullmatch(f"(?i:{_TOTAL})")].items():
            if (column == label).sum() == 1:
                raise ValueError(
                    f"Row {row} is labelled {label!r}, so it seems to sum up the others. Remove "
                    "it or, if it is an observation, change its label."
                )
