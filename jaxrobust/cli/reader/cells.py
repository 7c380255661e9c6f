"""Tell what a column of text holds, and turn it into numbers or labels."""

import collections
import decimal
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas

Column: TypeAlias = "pandas.Series[Any]"

_EMPTY = ("", "#n/a")
_MISSING = (*_EMPTY, "na", "n/a", "nan", "null", "<na>")
_SPACES = " \u00a0\u202f'\u2019"
_SIGN = "[-+\u2212]?"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
# What a person would call a number, in any style, with a currency sign, brackets or a unit.
_NUMBERLIKE = (
    f"[-+\u2212\u2013(<>~$€£¥ ]*(?:[0-9]+(?:[.,{_SPACES}][0-9]{{3}})*(?:[.,][0-9]*)?|[.,][0-9]+)"
    f"{_EXPONENT}(?:[-)%*$€£]|[ \u00a0][^0-9 ]{{1,3}})?"
)
_EITHER_WAY = f"{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}"


def fold(name: str) -> str:
    """What is left of a name without its letter case and its ways of parting words."""
    return re.sub(r"[\s_.]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def is_missing(cells: Column) -> Column:
    """Which cells are empty, or say that they are."""
    return cells.fillna("").str.lower().isin(_MISSING)


def is_empty(cells: Column) -> Column:
    """Which cells are missing beyond doubt: no label is spelt as they are."""
    return cells.fillna("").str.lower().isin(_EMPTY)


def is_numberlike(cells: Column) -> Column:
    """Which cells are meant as numbers, whether or not they can be read as such."""
    return matches(cells, _NUMBERLIKE)


def holds_numbers(cells: Column) -> bool:
    """Whether a third of the distinct values are numbers. A word counts once, however common."""
    values = cells[~is_missing(cells)].drop_duplicates()
    return 3 * int(is_numberlike(values).sum()) >= len(values) > 0


def matches(cells: Column, pattern: str) -> Column:
    """Which cells have a pattern as their whole text."""
    return cells.str.fullmatch(f"(?:{pattern})").fillna(False).astype(bool)


def _number(mark: str, between: str = _SPACES) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{between}][0-9]{{3}})+)"
    return f"{_SIGN}(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"


def decimal_marks(cells: Column) -> list[str]:
    """The marks that some cell can only have as its decimal one, the commoner first."""
    clear = cells[~matches(cells, f"{_EITHER_WAY}|[^.,]*")]
    tally = {mark: int(matches(clear, _number(mark)).sum()) for mark in ".,"}
    return sorted(filter(tally.get, tally), key=lambda mark: -tally[mark])


def two_readings(cells: Column) -> Column:
    """The cells like 1.234, whose mark could also be one between thousands."""
    return cells[matches(cells, _EITHER_WAY)]


def numbers(cells: Column, mark: str, grouped: bool, advise: Callable[[int], str]) -> Column:
    """Floats, with NaN for missing cells. Anything else raises, with ``advise(row)``.

    If ``grouped``, the mark that is not the decimal one may part thousands.
    """
    between = _SPACES + ("," if mark == "." else ".") * grouped
    good = matches(cells, _number(mark, between))
    if (stray := ~good & ~is_missing(cells)).any():
        row, others = int(cells.index[stray][0]), int(stray.sum()) - 1
        raise ValueError(
            f"Row {row} of column {cells.name!r} holds {cells[row][:60]!r}, which is not a number"
            f"{f' (nor are {others} more)' if others else ''}. {advise(row)}"
        )
    plain = cells[good].str.replace(f"[{between}]", "", regex=True)
    plain = plain.str.replace(",", ".").str.replace("\u2212", "-")
    return plain.astype(np.float64).reindex(cells.index)


def labels(cells: Column) -> Column:
    """Categories in sorted order, by value if all are numbers. Raises if two are near twins."""
    cells = cells.str.normalize("NFC")
    firsts = cells.dropna().drop_duplicates()
    numeric = matches(firsts, r"-?[0-9]+(\.[0-9]+)?").all()

    meaning: Callable[[str], Any] = decimal.Decimal if numeric else _folded
    seen: dict[Any, Any] = {}
    for row, label in firsts.items():
        if (other := seen.setdefault(meaning(label), row)) != row:
            raise ValueError(
                f"Column {cells.name!r} has {firsts[other]!r} in row {other} and {label!r} in row "
                f"{row}. Spell them alike if they are one category, or rename one if they are two."
            )
    order = sorted(firsts, key=meaning if numeric else None)
    return cells.astype(object).astype(pandas.CategoricalDtype(order))


def spelt_as(cells: Column, known: Sequence[str]) -> Column:
    """Labels, with the ``known`` spelling for each that means just one of those, as 1 means 01."""
    spellings = collections.defaultdict(list)
    for label in known:
        spellings[_meaning(label)].append(label)

    def spelling(label: str) -> str:
        alike = spellings[_meaning(label)]
        return alike[0] if len(alike) == 1 else label

    cells = cells.mask(is_missing(cells) & ~cells.isin([*filter(None, known)])).astype(object)
    return cells.map({label: spelling(label) for label in cells.dropna().unique()})


def _meaning(label: str) -> Any:
    """What is left of a label when programs and people write it in their own ways."""
    if re.fullmatch(
        r"-?[0-9]+(\.[0-9]+|,[0-9]{1,2})?([eE][-+][0-9]{2,3})?", label := label.strip()
    ):
        return decimal.Decimal(label.replace(",", "."))
    return _folded(re.sub("[ T]00:00:00$", "", unicodedata.normalize("NFC", label)))


def _folded(label: str) -> str:
    """Short codes may differ by case alone, as the genotypes AA and Aa do."""
    return fold(label) if len(label) > 2 else label
