"""Tell dates and durations from labels, and a date's day from its month. pandas parses them."""

from typing import Literal

import pandas

from jaxrobust.cli.reader import cells
from jaxrobust.cli.reader.cells import Column
from jaxrobust.formulas.date_patterns import (
    CLOCK,
    DATE,
    DURATION,
    EITHER_ORDER,
    SHORT_YEAR,
    WHOLE_MONTH,
)

_ZONED = ".*:[0-9.]+(?i: ?[ap]m)? ?(?:Z|UTC|GMT|[-+][0-9:]+)"
_NAMED_OFFSET = ".*:.*[A-Za-z][-+].*"  # pandas takes GMT+1 to be west of Greenwich, as POSIX does.
_HEAD = 200
_MONTHS = 12
_MAX_SHORT_YEARS = 50  # A longer span may come from a wrong guess at a century.


def kind(column: Column, months: bool) -> Literal["dates", "durations"] | None:
    """What most of the distinct values are. Whole ``months``, such as 2020-01, may be dates."""
    if cells.is_numberlike(column.head(_HEAD)).all():  # Spares a pass over most columns.
        return None
    values = column[~cells.is_missing(column)].drop_duplicates()
    if cells.matches(values, f"{DATE}|{WHOLE_MONTH}" if months else DATE).mean() > 0.5:
        return "dates"
    return "durations" if cells.matches(values, DURATION).mean() > 0.5 else None


def parse(column: Column, day_first: bool | None) -> Column:
    """Times, with NaT for missing cells. Those with a zone are put in UTC. A month is its start.

    Args:
        column: Text.
        day_first: Whether 03/01/2020 is in January. If None, other cells must show it.
    """
    given = column[~cells.is_missing(column)]
    shaped = cells.matches(given, f"{DATE}|{WHOLE_MONTH}") & ~cells.matches(given, _NAMED_OFFSET)
    either = shaped & cells.matches(given, EITHER_ORDER)
    day_first = _is_day_first(given[either], day_first)
    parts = [
        pandas.to_datetime(part, format="mixed", dayfirst=flag, utc=True, errors="coerce")
        for part, flag in ((given[either], day_first), (given[shaped & ~either], False))
    ]
    times = pandas.concat([part.dt.as_unit("us") for part in parts]).reindex(given.index)
    _require_read(given, times, "a date. Write it as in 2020-01-31")
    if not (zoned := cells.matches(given, _ZONED)).any():
        times = times.dt.tz_localize(None)
    elif not zoned.all():
        raise ValueError(
            f"{_case(given[zoned])} has a time zone, but {_case(given[~zoned])} has none. Give "
            "one to all, or to none."
        )
    _refuse_half_converted(given, times, either)
    _refuse_unclear_century(given, times)
    return times.reindex(column.index)


def _refuse_half_converted(given: Column, times: Column, either: Column) -> None:
    """A spreadsheet set to the other order swaps the dates it can, and leaves the rest as text."""
    swappable = times.dt.day <= _MONTHS
    suspect = swappable & (times.dt.day != times.dt.month)
    if either.any() and suspect.any() and (swappable != either).all():
        raise ValueError(
            f"{_case(given[suspect])} is written otherwise than {_case(given[either])}, as if a "
            "spreadsheet had swapped the day and the month wherever it could. Check the dates, "
            "and write them all one way."
        )


def _refuse_unclear_century(given: Column, times: Column) -> None:
    years = times[cells.matches(given, SHORT_YEAR)].dt.year
    if len(years) and years.max() - years.min() > _MAX_SHORT_YEARS:
        latest = given.loc[years.index[years == years.max()]]
        raise ValueError(f"The century of {_case(latest)} is unclear; write years in four digits.")


def parse_durations(column: Column) -> Column:
    """Lengths of time, with NaT for missing cells."""
    given = column[~cells.is_missing(column)]
    shaped = given[cells.matches(given, f"{DURATION}|-?[0-9]+ days?|{CLOCK}")]
    lengths = pandas.to_timedelta(shaped, errors="coerce").reindex(given.index)
    _require_read(given, lengths, "a duration. Write it as in 3 days 12:00:00")
    return lengths.reindex(column.index)


def _require_read(given: Column, values: Column, expected: str) -> None:
    if (bad := values.isna()).any():
        raise ValueError(f"{_case(given[bad])} is not {expected}, or empty the cell.")


def _is_day_first(values: Column, stated: bool | None) -> bool:
    """pandas would swap the day and the month of any one cell in which they do not fit."""
    first, second = (
        values.str.replace(f"^{before}([0-9]+).*", r"\1", regex=True).astype(int)
        for before in ("", "[0-9]+.")
    )
    days, months = values[first > _MONTHS], values[second > _MONTHS]
    if stated is not None:
        if len(against := months if stated else days):
            option = "--day-first" if stated else "--month-first"
            raise ValueError(f"{_case(against)} is not a date under {option}.")
        return stated
    days, months = days[second <= _MONTHS], months[first <= _MONTHS]  # Others are no dates.
    if len(days) and len(months):
        raise ValueError(
            f"{_case(days)} has the day first, but {_case(months)} has the month first. Write "
            "all the dates one way, as in 2020-01-31."
        )
    if not len(days) + len(months) and len(unclear := values[first != second]):
        raise ValueError(
            f"{_case(unclear)} is ambiguous: the day or the month could come first. Give "
            "--day-first or --month-first, or write dates as in 2020-01-31."
        )
    return bool(len(days))


def _case(values: Column) -> str:
    return f"{values.iloc[0][:60]!r} in row {values.index[0]} of column {values.name!r}"
