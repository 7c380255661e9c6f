"""The rows that a formula is fitted to, with the options that have an entry for each."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.options import from_columns
from jaxrobust.core.results import warn
from jaxrobust.core.rows import take
from jaxrobust.formulas.columns import Columns

_LISTED = 10


class Rows(NamedTuple):
    """A frame and its options. Dropped rows are gone, while ``where`` only masks.

    Attributes:
        options: By name: an entry for each row, one number for all, or None.
        required: The columns in which ``complete`` looked for missing values.
        num_dropped: The rows that it dropped, but for those that ``where`` left out anyway.
    """

    table: Columns
    options: dict[str, Any]
    required: tuple[str, ...] = ()
    num_dropped: int = 0

    @classmethod
    def of(cls, data: Any, options: dict[str, Any]) -> "Rows":
        """All rows, with a column in place of each option that names one."""
        table = Columns(data)
        _, options = from_columns(table.data, **options)
        checks.require_aligned(table.data, **options)
        return cls(table, options)

    def kept(self) -> NDArray[Any] | None:
        """The mask ``where``, unless it is absent or traced."""
        with self.named_in_errors():
            where = checks.mask(self.options.get("where"))
        return None if where is None or is_traced(where) else np.asarray(where)

    def complete(self, columns: tuple[str, ...]) -> "Rows":
        """The rows that have a value in all of ``columns``. A warning counts the others."""
        gaps = {name: self.table.missing(name) for name in columns}
        gaps = {name: gap for name, gap in gaps.items() if gap.any()}
        if not gaps:
            return self._replace(required=columns)
        incomplete, wanted = np.any(list(gaps.values()), axis=0), self._wanted()
        counts = {name: int((gap & wanted).sum()) for name, gap in gaps.items()}
        listed = [f"{name!r} in {count}" for name, count in counts.items() if count]
        listing = ", ".join(listed[:_LISTED] + ["..."] * (len(listed) > _LISTED))
        dropped = incomplete & wanted
        if dropped.any() and not (wanted & ~incomplete).any():
            raise ValueError(f'missing="drop" leaves no row; values are missing for {listing}.')
        positions, n = np.flatnonzero(~incomplete), len(self.table)
        options = {name: taken(name, a, positions, n) for name, a in self.options.items()}
        if dropped.any():
            warn(
                f"Dropped {dropped.sum()} of {wanted.sum()} rows for missing values: {listing}. "
                f"The first is {self.table.row(dropped.argmax())}."
            )
        return Rows(Columns(self.table, ~incomplete), options, columns, int(dropped.sum()))

    def _wanted(self) -> NDArray[Any]:
        """The rows that ``where`` is not known to leave out."""
        if (where := self.options.get("where")) is None or is_traced(where):
            return np.ones(len(self.table), bool)
        where = checks.by_row("where", checks.numbers("where", where), len(self.table))
        return np.asarray(np.asarray(where) != 0)

    def labelled(self, column: Any) -> Any:
        """A pandas argument with the labels of the user's rows, or else with their positions."""
        if not hasattr(column, "iloc"):
            return column
        data = self.table.data
        return column.set_axis(data.index if hasattr(data, "iloc") else self.table.positions)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Make a sampler's errors name the user's rows, which it knows only by their place."""

        def named(found: re.Match[str]) -> str:
            if (row := int(found[1])) >= len(self.table):
                return found[0]
            off_exact_fit = found.string.startswith(" has y", found.end())
            return self.table.row(row) if off_exact_fit else f"row {self.table.positions[row]}"

        try:
            yield
        except ValueError as error:
            error.args = (re.sub(r"\brow (\d+)", named, str(error)),)
            raise


def taken(name: str, value: Any, positions: NDArray[Any], n: int) -> Any:
    """An option's entries for some of ``n`` rows."""
    if value is None or (not is_traced(value) and np.ndim(value) == 0):
        return value
    value = checks.by_row(name, value, n)
    if hasattr(value, "iloc"):
        return value.iloc[positions]
    if isinstance(value, Sequence):
        return [value[i] for i in positions]
    return take(value, positions)
