"""The columns of a pandas or polars frame, as float64 numbers or as categories.

What the command passes needs no JAX, so that it can try a formula's terms before it loads that.
"""

import difflib
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Categories(NamedTuple):
    """Each row's place among ``levels``, all of which occur."""

    codes: NDArray[Any]
    levels: tuple[str, ...]


def label(value: Any) -> str:
    """A category's name, which is the same for 1 and 1.0."""
    whole = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value) if whole else value)


def categories(values: Any) -> Categories:
    """Categories in sorted order, or in their declared order if they have one."""
    import pandas

    codes, found = pandas.factorize(pandas.Series(values), sort=True)
    merged, levels = pandas.factorize(np.array([label(value) for value in found], object))
    return Categories(merged[codes], tuple(levels))


def _as_frame(data: Mapping[Any, Any]) -> Any:
    """Series are matched by label, and other columns by position. One value serves every row."""
    import pandas

    from jaxrobust.core.backend import is_traced

    if is_traced(dict(data)):
        raise TypeError("A formula needs concrete data; fit traced arrays without one.")
    labelled = {name: a for name, a in data.items() if hasattr(a, "axes")}
    plain = {name: pandas.Series(a) for name, a in data.items() if name not in labelled}
    by_position = {
        name: a for name, a in plain.items() if not pandas.api.types.is_scalar(data[name])
    }
    if labelled:
        frame = pandas.DataFrame(labelled)
    else:
        frame = pandas.DataFrame(index=range(max(map(len, by_position.values()), default=1)))
    for name, column in by_position.items():
        if len(column) != len(frame):
            raise ValueError(
                f"Column {name!r} has {len(column)} rows, but others have {len(frame)}; they must "
                "match."
            )
        if not all(a.index.equals(frame.index) for a in labelled.values()):
            raise ValueError(
                f"Column {name!r} has no labels, and the others have theirs in different orders; "
                "put them in one data frame."
            )
    filled = {
        name: (a if name in by_position else a.repeat(len(frame))).set_axis(frame.index)
        for name, a in plain.items()
    }
    return pandas.DataFrame(
        {name: filled[name] if name in filled else frame[name] for name in data}
    )


class Columns:
    """A frame, or its rows ``where``, whose columns are checked as they are asked for.

    Rows keep the positions that they had in the user's frame, also if ``data`` is a ``Columns``.
    """

    data: Any

    def __init__(self, data: Any, where: NDArray[Any] | None = None) -> None:
        source = data if isinstance(data, Columns) else None
        data = data if source is None else source.data
        data = _as_frame(data) if isinstance(data, Mapping) else data
        if not (hasattr(data, "columns") and hasattr(data, "shape")):
            raise TypeError(
                "A formula needs a pandas or polars data frame, or a dict of columns, not "
                f"{type(data).__name__}."
            )
        if not len(data):
            raise ValueError("The data frame has no rows.")
        self.positions: Any = range(len(data)) if source is None else source.positions
        self._read: dict[str, Any] = {} if source is None or where is not None else source._read
        if where is not None:
            from jaxrobust.core import checks

            kept = np.flatnonzero(checks.by_row("where", where, len(data)))
            self.positions = kept if isinstance(self.positions, range) else self.positions[kept]
            data = data.iloc[kept] if hasattr(data, "iloc") else data[kept]
        self.data, self.names = data, [str(column) for column in data.columns]

    def __len__(self) -> int:
        return len(self.data)

    def row(self, position: int | np.intp) -> str:
        """A row as messages name it: by position, and by its label if that differs."""
        given = str(self.positions[position])
        name = str(self.data.index[position]) if hasattr(self.data, "index") else given
        return f"row {given}" + ("" if name == given else f" (labelled {name!r})")

    def _spellings(self, name: str) -> list[str]:
        # Python's parser folds look-alike characters, such as the micro sign and mu.
        if name in self.names:
            return self.names
        return [unicodedata.normalize("NFKC", each) for each in self.names]

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return name in self._spellings(name)

    def missing(self, name: str) -> NDArray[Any]:
        """Which rows of a column have no value. An infinity is a value."""
        return np.asarray(self._column(name).isna())

    def series(self, name: str) -> Any:
        """A pandas column without missing values."""
        if name not in self._read:
            column = self._column(name)
            if (missing := column.isna().to_numpy()).any():
                raise ValueError(
                    f"Column {name!r} is missing in {self.row(missing.argmax())}, and in "
                    f"{missing.sum()} of {len(self)} rows in all; drop or impute them. A fit "
                    'leaves such rows out if it is given missing="drop".'
                )
            self._read[name] = column
        return self._read[name]

    def _column(self, name: str) -> Any:
        names = self._spellings(name)
        if name not in names:
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {self.names[:20]}."
            raise ValueError(f"The data frame has no column {name!r}; {hint}")
        if names.count(name) > 1:
            raise ValueError(f"The data frame has several columns named {name!r}; keep one.")
        column = self.data[self.data.columns[names.index(name)]]
        if hasattr(column, "to_pandas"):
            # In polars only an Enum declares an order.
            unordered = str(column.dtype).startswith("Categorical")
            column = (column.cast(str) if unordered else column).to_pandas()
        return column

    def values(self, name: str) -> NDArray[Any] | Categories:
        """Categories for text and for a categorical dtype, and otherwise numbers."""
        import pandas

        column = self.series(name)
        if isinstance(column.dtype, pandas.CategoricalDtype):
            return categories(column)
        if column.dtype == np.float64:
            return np.asarray(column)
        if column.dtype.kind not in "OU" or not any(isinstance(entry, str) for entry in column):
            from jaxrobust.core import checks

            return np.asarray(checks.numbers(f"Column {name!r}", column))
        found = categories(column)
        numeric = pandas.notna(pandas.to_numeric(np.array(found.levels, object), errors="coerce"))
        if (numeric := numeric[found.codes]).mean() >= 0.5:
            first = int(numeric.argmin())
            raise ValueError(
                f"Column {name!r} looks numeric, but holds the text {column.iloc[first]!r} in "
                f"{self.row(first)}; convert it to numbers, or put it in C() for categories."
            )
        return found
