"""From the command line to a table, its columns, other files and lists of numbers."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrobust.cli.running import note

if TYPE_CHECKING:
    import pandas

    from jaxrobust.cli.reader.tables import Kind, Table


def read(
    file: Path,
    separator: str | None,
    decimal: str | None,
    encoding: str,
    sheet: str | None,
    header_row: int | None,
    na: list[str] | None,
    day_first: bool | None = None,
    fitting: bool = True,
) -> "Table":
    """The file's table. What was passed over is noted."""
    from jaxrobust.cli.reader.tables import read_table

    table = read_table(
        file,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        header_row=header_row,
        na=None if na is None else words(",".join(na)),
        day_first=day_first,
        fitting=fitting,
    )
    for text in table.notes:
        note(text)
    return table


def select(table: "Table", kinds: Mapping[str, "Kind"]) -> "pandas.DataFrame":
    """The complete rows of some columns. What was left out is noted."""
    frame, notes = table.select(kinds)
    for text in notes:
        note(text)
    return frame


def require_saved(path: Path) -> None:
    """Refuse a file that is not a saved posterior."""
    from jaxrobust.io import stored

    stored.read(path, stored.structure)


def require_toml(path: Path) -> None:
    """Refuse a file that is not TOML."""
    import tomllib

    try:
        tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def require_process(coordinator: str | None, count: int | None, number: int | None) -> None:
    """Refuse options that cannot name one process of a study."""
    if coordinator is None and count is None and number is None:
        return
    if coordinator is None or count is None or number is None:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
    if not 0 <= number < count:
        raise ValueError(f"--process-id must be from 0 to {count - 1}, not {number}.")


def words(text: str) -> list[str]:
    """The value of an option such as ``a,b``. A word that holds a comma is quoted."""
    fields = csv.reader([" ".join(text.split())], skipinitialspace=True)
    return [word.strip() for word in next(fields)]


def numbers(option: str, text: str) -> list[float]:
    """The value of an option such as ``0.1,0.9``."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(
            f"{option} takes numbers with commas between them, as in 0.1,0.9, not {text!r}."
        ) from None


def levels(text: str) -> list[float]:
    """The value of ``--levels``."""
    values = numbers("--levels", text)
    if not all(0 < value < 1 for value in values) or len(set(values)) < len(values):
        raise ValueError(
            f"--levels takes different numbers between 0 and 1, as in 0.1,0.9, not {text!r}."
        )
    return values
