"""Dates and durations, which a formula reads as numbers of days. Nothing here imports JAX."""

import ast
import datetime
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrobust.formulas import expressions
from jaxrobust.formulas.expressions import called, column_name

if TYPE_CHECKING:
    from jaxrobust.formulas.columns import Columns

DATES, DURATIONS = "dates", "durations"
_SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_WITH_OFFSET = re.compile(r".*:[0-9.]+ ?(Z|[-+][0-9:]+)")

Instant = tuple[Any, Any]
"""Whole seconds since 1970 and the nanoseconds left, which hold any date of any resolution."""


def kind(column: Any) -> str | None:
    """Whether a pandas column holds ``DATES``, ``DURATIONS`` or neither."""
    import pandas

    first = column.iloc[0] if column.dtype == object else None
    if column.dtype.kind == "m" or isinstance(first, datetime.timedelta | np.timedelta64):
        return DURATIONS
    dated = column.dtype.kind == "M" or isinstance(column.dtype, pandas.PeriodDtype)
    return (
        DATES if dated or isinstance(first, datetime.date | np.datetime64 | pandas.Period) else None
    )


def as_index(name: str, column: Any, expected: str) -> Any:
    """A column as a pandas index of the ``expected`` kind. A period stands for its start.

    Text will do for dates, if it follows ISO 8601.
    """
    import pandas

    if isinstance(column.dtype, pandas.CategoricalDtype):
        column = column.astype(object)
    text = expected == DATES and isinstance(column.iloc[0], str)
    if not text and kind(column) != expected:
        raise ValueError(
            f"Column {name!r} must hold {expected}, as it did in the fit, not {column.dtype}."
        )
    try:
        if column.dtype == object and len(set(map(_family, set(map(type, column))))) > 1:
            raise ValueError("it mixes them with other values")
        if expected == DURATIONS:
            return pandas.TimedeltaIndex(column.to_numpy())
        if isinstance(column.iloc[0], pandas.Period):
            return pandas.PeriodIndex(column).to_timestamp()
        return pandas.DatetimeIndex(column) if column.dtype.kind == "M" else _parsed(column, text)
    except (TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(f"Column {name!r} cannot be read as {expected}: {reason}.") from None


def _family(of: type) -> type:
    """One type for all those that may share a column."""
    if issubclass(of, datetime.date | np.datetime64):
        return datetime.date
    return datetime.timedelta if issubclass(of, datetime.timedelta | np.timedelta64) else of


def _parsed(entries: Any, text: bool) -> Any:
    """Dates from Python's objects or from text, in the time zone of the first."""
    import pandas

    entries = list(entries)
    if (
        text
        and (odd := next((a for a in entries if not expressions.spells_date(a)), None)) is not None
    ):
        raise ValueError(f"{odd!r} is not written like '2024-01-31'")
    zones = (_WITH_OFFSET.fullmatch(a) if text else getattr(a, "tzinfo", None) for a in entries)
    if len(zoned := {zone is not None for zone in zones}) > 1:
        raise ValueError("only some of them have a time zone")
    index = pandas.to_datetime(entries, utc=True in zoned, format="ISO8601" if text else None)
    return index.tz_convert(pandas.Timestamp(entries[0]).tz) if True in zoned else index


def _instants(index: Any) -> Instant:
    ticks = _TICKS_PER_SECOND[index.unit]
    seconds, rest = np.divmod(index.asi8, ticks)
    return seconds, rest * (10**9 // ticks)


def days(index: Any, origin: str | None = None) -> NDArray[Any]:
    """Durations in days, or dates in days since ``origin``."""
    return _days(_instants(index), origin)


def _days(instant: Instant, origin: str | None) -> NDArray[Any]:
    import pandas

    start = (0, 0) if origin is None else _instants(pandas.DatetimeIndex([origin]))
    return np.asarray((instant[0] - start[0] + (instant[1] - start[1]) / 1e9) / _SECONDS_PER_DAY)


class Clock(NamedTuple):
    """How one term reads time.

    Attributes:
        dates: Its columns of dates.
        durations: Its columns of durations.
        origin: The earliest of its fitted dates, in ISO 8601; in UTC if they have a time zone.
    """

    dates: tuple[str, ...] = ()
    durations: tuple[str, ...] = ()
    origin: str | None = None

    @classmethod
    def learn(cls, tree: ast.expr, table: "Columns") -> "Clock":
        """That of an expression, on the fitted rows."""
        if isinstance(tree, ast.Call) and called(tree) == "C" and column_name(tree.args[0]):
            return cls()
        kinds = {name: kind(table.series(name)) for name in expressions.columns_in(tree)}
        dates, durations = (tuple(a for a in kinds if kinds[a] == b) for b in (DATES, DURATIONS))
        if not (firsts := [as_index(name, table.series(name), DATES).min() for name in dates]):
            return cls(dates, durations)
        if len({first.tz is None for first in firsts}) > 1:
            raise ValueError(
                f"Only some of the columns {list(dates)} have a time zone; give the others one, "
                "with tz_localize."
            )
        origin = min(first if first.tz is None else first.tz_convert("UTC") for first in firsts)
        return cls(dates, durations, origin.isoformat(" ").removesuffix(" 00:00:00"))

    def read(self, name: str, table: "Columns") -> NDArray[Any] | None:
        """A column in days, or None if it is not one of time."""
        column = table.series(name)
        if name in self.durations:
            return days(as_index(name, column, DURATIONS))
        if name not in self.dates:
            if found := kind(column):
                raise ValueError(f"Column {name!r} holds {found}, but it did not in the fit.")
            return None
        index = as_index(name, column, DATES)
        if (zoned := index.tz is not None) != bool(_WITH_OFFSET.fullmatch(self.origin or "")):
            raise ValueError(
                f"Column {name!r} has {'a' if zoned else 'no'} time zone, unlike the fitted dates; "
                f"use tz_localize({'None' if zoned else 'zone'})."
            )
        return days(index, self.origin)

    def quoted(self, text: str, table: "Columns") -> Instant:
        """A date in a formula. Unless it gives its own offset, it is in the data's time zone."""
        zone = as_index(self.dates[0], table.series(self.dates[0]), DATES).tz
        try:
            index = _parsed([text], True)
            index = index.tz_localize(zone) if index.tz is None else index
        except ValueError:
            changed = f", or the clocks of {zone} skip or repeat it" * (zone is not None)
            raise ValueError(f"{text!r} is not a date like '2024-01-31'{changed}.") from None
        if zone is None and index.tz is not None:
            raise ValueError(f"{text!r} has a time zone, but column {self.dates[0]!r} has none.")
        seconds, nanoseconds = _instants(index)
        return float(seconds[0]), float(nanoseconds[0])

    def since_origin(self, instant: Sequence[float]) -> float:
        """The days from the origin to what ``quoted`` gave."""
        return float(_days((instant[0], instant[1]), self.origin)[0])

    def date(self, number: float) -> str:
        """The date so many days after the origin, for a message."""
        import pandas

        seconds = np.timedelta64(round(number * _SECONDS_PER_DAY), "s")
        return str(pandas.Timestamp(self.origin or 0).as_unit("s") + seconds)

    def is_date(self, node: ast.AST) -> bool:
        """Whether an expression is a point in time, as a date plus a number of days is."""
        match node:
            case ast.Constant(value=str()):
                return True
            case ast.BinOp(op=ast.Add()):
                return self.is_date(node.left) != self.is_date(node.right)
            case ast.BinOp(op=ast.Sub()):
                return self.is_date(node.left) > self.is_date(node.right)
            case ast.Call() if called(node) in ("I", "minimum", "maximum"):
                return all(map(self.is_date, node.args))
        return column_name(node) in self.dates

    def needs_origin(self, node: ast.AST) -> bool:
        """Whether an expression changes with the origin, as a difference of dates does not."""
        match node:
            case _ if self.is_date(node):
                return bool(self.dates)
            case ast.Compare(left=left) | ast.BinOp(left, ast.Sub()) if self.is_date(left):
                return False
            case ast.Compare(left=left, comparators=[ast.Constant()]):
                parts = [left]
            case ast.Call():
                parts = [] if column_name(node) is not None else node.args
            case _:
                parts = [a for a in ast.iter_child_nodes(node) if isinstance(a, ast.expr)]
        return any(map(self.needs_origin, parts))
