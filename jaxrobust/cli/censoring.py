"""The detection limits of a response, read and checked without JAX."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas
from numpy.typing import NDArray

from jaxrobust.cli.reader import cells, grids
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.reader.tables import Table
from jaxrobust.cli.running import note

_OPTIONS = "--censored-below", "--censored-above"
_SIGNS = "[<\u2264]=? *", "[>\u2265]=? *"
_ABSENT = -math.inf, math.inf
_ROUNDING, _TYPED = 1e-15, 1e-2  # The relative errors of a limit that was computed, or typed short.


class Limits(NamedTuple):
    """Each is None, a number or a column's name, on the scale of the formula's left side."""

    lower: float | str | None = None
    upper: float | str | None = None

    @classmethod
    def parse(cls, below: str | None, above: str | None) -> Self:
        """The values of the two options."""
        return cls(*map(_limit, _OPTIONS, (below, above)))

    @property
    def columns(self) -> list[str]:
        """The columns that are named."""
        return [limit for limit in self if isinstance(limit, str)]

    def unmarked(self, table: Table, responses: Iterable[str]) -> tuple[Table, Column]:
        """The table with 0.5 for a response such as <0.5, and those cells as they were typed."""
        marks = [pandas.Series(dtype=grids.TEXT)]
        for name in responses:
            for option, sign, limit in zip(_OPTIONS, _SIGNS, self, strict=True):
                column = table.find(name)
                if column.dtype != grids.TEXT:
                    break
                marked = column[cells.matches(column, f"{sign}.*")]
                if not len(marked := marked[~marked.isin(table.na or ())]):
                    continue
                bare = marked.str.replace(f"^{sign}", "", regex=True)
                if limit is None or not cells.is_numberlike(bare).all():
                    row = marked.index[int(cells.is_numberlike(bare).argmin())]
                    raise ValueError(
                        f"Row {row} of column {column.name!r} holds {marked[row][:60]!r}, which "
                        "is not a number. If it lies past a detection limit, the cell must give "
                        f"that limit, and regress (by likelihood) needs {option} with the limit, "
                        "or with a column of limits."
                    )
                table = table.replaced(column.mask(column.index.isin(bare.index), bare))
                marks.append(marked)
        return table, pandas.concat(marks)

    def joined(self, table: Table, frame: pandas.DataFrame) -> pandas.DataFrame:
        """The frame with the columns of limits. A row that lacks one has no such limit."""
        for option, name, absent in zip(_OPTIONS, self, _ABSENT, strict=True):
            if not isinstance(name, str):
                continue
            blanks = dataclasses.replace(table, na=[*(table.na or ()), str(absent)])
            limits, notes = blanks.convert({name: "numbers"})
            column = limits.loc[frame.index, name]
            if (count := int(column.isna().sum())) == len(column):
                raise ValueError(f"{option} names column {name!r}, which has no values.")
            if count:
                notes.append(f"Column {name!r} gives no limit in {count} of {len(column)} rows.")
            for text in notes:
                note(text)
            frame = frame.assign(**{name: column.fillna(absent)})
        lower, upper = self.by_row(frame)
        if (crossed := lower >= upper).any():
            place = f" in row {frame.index[crossed][0]}" if self.columns else ""
            raise ValueError(f"{_OPTIONS[0]} must be less than {_OPTIONS[1]}, but is not{place}.")
        return frame

    def by_row(self, frame: pandas.DataFrame) -> list[NDArray[Any]]:
        """The lower and the upper limit of each row, which are infinite where there is none."""
        return [
            frame[a].to_numpy()
            if isinstance(a, str)
            else np.full(len(frame), b if a is None else a)
            for a, b in zip(self, _ABSENT, strict=True)
        ]

    def confirm(self, frame: pandas.DataFrame, y: Column, marks: Column) -> None:
        """Note how many responses ``y`` are censored. Raises if a marked one is off its limit."""
        for option, sign, side, limits in zip(
            _OPTIONS, _SIGNS, (-1, 1), self.by_row(frame), strict=True
        ):
            censored = (side * (y - limits) >= 0) | np.isclose(y, limits, _ROUNDING, 0)
            past = censored & ~np.isclose(y, limits, _TYPED, 0)
            marked = marks[cells.matches(marks, f"{sign}.*")]
            for row in marked.index.intersection(y.index[~censored | past]):
                raise ValueError(
                    f"Row {row} holds {marked[row]!r}, where {y.name} is {y[row]}, but {option} "
                    f"gives {limits[frame.index.get_loc(row)]}. Give that value of {y.name} or, if "
                    "the limits differ, a column of them."
                )
            if np.isfinite(limits).any():
                moved = f" In {past.sum()} of them {y.name} is past the limit." * int(past.any())
                note(f"{option} censors {censored.sum()} of {len(y)} rows.{moved}")


def _limit(option: str, text: str | None) -> float | str | None:
    try:
        limit = None if text is None else float(text)
    except ValueError:
        return text
    if limit is not None and not math.isfinite(limit):
        raise ValueError(f"{option} takes a finite number or a column's name, not {text!r}.")
    return limit
