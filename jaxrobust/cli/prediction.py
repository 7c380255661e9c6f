"""``jaxrobust predict``: the table of predictions, as text, JSON and CSV."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas

from jaxrobust.analysis.summaries import rounded
from jaxrobust.cli import output
from jaxrobust.cli.new_rows import NewRows
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.rows import numbered_as_in_file
from jaxrobust.cli.running import note, working
from jaxrobust.core.model import model_of
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import Status
from jaxrobust.core.text import plain
from jaxrobust.effects.predictions import predictions
from jaxrobust.io.saving import load

_PRINTED = 200  # The lines of a table that is written to a file too.


def deliver(
    saved: Path, rows: NewRows, seed: int, level: float, as_json: bool, out: Path | None
) -> None:
    """Print the table, and write it unless a draw of the fit failed."""
    posterior = load(saved)
    if posterior.status.ndim > 1:
        raise ValueError(f"{saved} holds a batch of posteriors; load it in Python.")
    tally = np.bincount(posterior.status, minlength=len(Status))
    outcome = output.Outcome(tally, model_of(posterior).resistant_fit())
    with working(f"Predicting {len(rows.complete)} rows"), numbered_as_in_file(rows.complete):
        found = predictions(jax.random.key(seed), posterior, rows.complete, level=level)
    table = _with_gaps(found, rows)
    given = rows.shown.loc[table.index]
    suffix, text = out and out.suffix.lower(), ""
    if as_json or suffix == ".json":
        text = output.as_json(_record(posterior, outcome, level, given, table, rows))
    limit = _PRINTED if out else len(table)
    print(text if as_json else _text(posterior, level, given, table, limit), end="", flush=True)
    outcome.require_success(bool(out))
    if out:
        output.write_text(out, text if suffix == ".json" else _csv(given, table))
        note(f"Wrote {out}.")
    outcome.finish()


def _with_gaps(found: pandas.DataFrame, rows: NewRows) -> pandas.DataFrame:
    """The predictions, with empty lines in the places of the rows that lack a predictor."""
    if rows.gaps.empty:
        return found
    lines = len(found) // len(rows.complete)
    empty = ("missing " + rows.gaps).repeat(lines).to_frame("note")
    if "level" in found:
        empty["level"] = np.tile(found.level[:lines], len(rows.gaps))
    table = pandas.concat([found, empty]).sort_index(kind="stable")
    return table.assign(note=table.note.fillna(""))


def _times_as_text(column: Column) -> Column:
    return column.astype(str).where(column.notna()) if column.dtype.kind in "mM" else column


def _joined(given: pandas.DataFrame, table: pandas.DataFrame) -> pandas.DataFrame:
    """The row's number, its own columns and the results, which keep their names in a clash."""
    columns: dict[str, Any] = {"row": table.index}
    for name, column in given.items():
        while name in columns or name in table or name == "note":
            name = f"{name}_"
        columns[str(name)] = _times_as_text(column).array
    return pandas.DataFrame(columns | {str(name): a.array for name, a in table.items()})


def _csv(given: pandas.DataFrame, table: pandas.DataFrame) -> str:
    frame = output.with_text(_joined(given, table), output.as_text)
    return frame.rename(columns=output.as_text).to_csv(index=False, lineterminator="\n")


def _text(
    posterior: Posterior, level: float, given: pandas.DataFrame, table: pandas.DataFrame, limit: int
) -> str:
    shown = table[:limit].copy()
    widths = shown.upper - shown.lower
    widths = widths.where(widths < math.inf, shown.fitted.abs() / 10)
    for name in shown.columns.difference(["level", "note"]):
        pairs = zip(shown[name].tolist(), widths.tolist(), strict=True)
        shown[name] = ["-" if math.isnan(a) else rounded(a, width) for a, width in pairs]
    columns = []
    for title, column in _joined(given[:limit], shown).items():
        cells = [plain(str(title)), *map(_cell, column.tolist())]
        is_text = column.dtype.kind not in "if" and (title not in shown or title == "note")
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if len(table) > limit:
        lines.append(f"and {len(table) - limit} more lines, which the file has")
    response = plain(posterior.formula.response.name)
    footer = f"{response} with {100 * level:.10g}% intervals, from {len(posterior.status)} draws"
    return output.heading(posterior) + "\n".join([*lines, footer]) + "\n"


def _cell(value: Any) -> str:
    if pandas.isna(value):
        return "-"
    return f"{value:.12g}" if isinstance(value, float) else plain(str(value))


def _record(
    posterior: Posterior,
    outcome: output.Outcome,
    level: float,
    given: pandas.DataFrame,
    table: pandas.DataFrame,
    rows: NewRows,
) -> dict[str, Any]:
    """As JSON has it, where a value that is missing or infinite is null."""
    lines = _nulled(table.drop(columns="note", errors="ignore").replace([np.inf, -np.inf], np.nan))
    if "note" in table:
        unbounded = np.isinf(table[["lower", "upper"]]).any(axis=1)
        fields = np.where(unbounded, "unbounded", "widened")
        fields = np.where(table.index.isin(rows.gaps.index), "incomplete", fields)
        for line, field, reason in zip(lines, fields.tolist(), table.note, strict=True):
            line |= {field: reason} if reason else {}
    parts = table.index.tolist(), _nulled(given), lines
    return outcome.record(posterior.num_rows) | {
        "level": level,
        "interval": "equal-tailed",
        "response": posterior.formula.response.name,
        "predictions": [
            {"row": row, "values": values, **line} for row, values, line in zip(*parts, strict=True)
        ],
    }


def _nulled(frame: pandas.DataFrame) -> list[dict[Any, Any]]:
    columns = {
        name: _times_as_text(column).astype(object).where(column.notna(), None).tolist()
        for name, column in frame.items()
    }
    return [{name: a[i] for name, a in columns.items()} for i in range(len(frame))]
