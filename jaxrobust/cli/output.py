"""Print a fit, and write the files that were asked for."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from jaxrobust.cli.running import BAD_LEVERAGE, FAILED_FIT, note, reworded
from jaxrobust.core.files import replacing
from jaxrobust.core.text import plain

if TYPE_CHECKING:
    import pandas

    from jaxrobust.analysis.summaries import Summary
    from jaxrobust.core.resistant import ResistantFit
    from jaxrobust.core.results import Posterior

FORMAT = 1
_STATISTICS = "median mode mean sd lower upper rhat nested_rhat ess_bulk ess_tail estimate"


class Report(NamedTuple):
    """A posterior, the data for its picture (a frame, and groups or weights), and any contrast."""

    posterior: "Posterior"
    data: tuple[Any, ...] = ()
    contrast: "Posterior | None" = None


class Outcome(NamedTuple):
    """Whether a fit can be trusted: how many draws have each status, and any bad leverage."""

    tally: Any
    resistant: "ResistantFit | None"

    @property
    def num_failed(self) -> int:
        """How many draws are not ``ok``."""
        return int(self.tally[1:].sum())

    @property
    def finding(self) -> "ResistantFit | None":
        """The high-breakdown fit, if bad leverage points carry this one."""
        return self.resistant if self.resistant is not None and self.resistant.carried else None

    def record(self, num_rows: int) -> dict[str, Any]:
        """The first fields of the JSON."""
        from jaxrobust.core.status import Status

        finding = {}
        if (found := self.finding) is not None:
            finding["bad_leverage"] = {
                "message": found.describe(),
                "num_outliers": int(found.rejected.sum()),
                "outliers": found.names(),
            }
        return {
            "format": FORMAT,
            "ok": not (self.num_failed or finding),
            **finding,
            "num_rows": num_rows,
            "num_draws": int(self.tally.sum()),
            "num_failed": self.num_failed,
            "failures": {s.name: int(self.tally[s]) for s in Status if s and self.tally[s]},
        }

    def require_success(self, has_files: bool) -> None:
        """End the command if a draw failed, before it writes any file."""
        from jaxrobust.core.results import describe_failures

        if self.num_failed:
            causes = reworded(" ".join(describe_failures(self.tally, "draws")))
            note(f"Error: The fit failed. {causes}{' No file was written.' * has_files}")
            raise typer.Exit(FAILED_FIT)

    def finish(self) -> None:
        """End the command with a warning if bad leverage points carry the fit."""
        if self.finding is not None:
            remedy = ", or give regress --method mm" * (self.finding.chance is None)
            note(f"Warning: Bad leverage points carry this fit. Check the outliers{remedy}.")
            raise typer.Exit(BAD_LEVERAGE)


@dataclasses.dataclass(frozen=True)
class Output:
    """Where the results of reading ``source`` go. Checked at once, so that no fit is wasted."""

    source: Path
    as_json: bool
    out: Path | None
    plot: Path | None
    level: float
    hpd: bool

    def __post_init__(self) -> None:
        require_level(self.level)
        require_writable("--out", self.out, (".nc", ".csv", ".json"), self.source)
        require_writable("--plot", self.plot, (".png", ".pdf", ".svg"), self.source)

    def deliver(self, fit: Report) -> None:
        """Print the table. Then write the files, unless a draw failed. Bad leverage ends last."""
        from jaxrobust.analysis.summaries import summary

        interval = "hpd" if self.hpd else "equal-tailed"
        posteriors = [fit.posterior] + ([] if fit.contrast is None else [fit.contrast])
        tables = [summary(a, level=self.level, interval=interval) for a in posteriors]
        if tables[0].median.ndim > 1:
            raise ValueError(f"{self.source} holds a batch of posteriors; load it in Python.")
        outcome = Outcome(tables[-1].tally, tables[0].resistant)  # A contrast inherits failures.
        entries = dict(zip(("parameters", "contrasts"), map(_entries, tables), strict=False))
        settings = {"level": self.level, "interval": interval}
        text = as_json(outcome.record(fit.posterior.num_rows) | settings | entries)
        shown = heading(fit.posterior) + "\n".join(map(_printed, tables))
        print(text if self.as_json else shown, end="", flush=True)
        outcome.require_success(bool(self.out or self.plot))
        if self.out:
            _write(fit.posterior, tables, text, self.out)
            note(f"Wrote {self.out}.")
        if self.plot:
            from jaxrobust.cli import pictures

            pictures.write(pictures.draw(fit.posterior, fit.data, self.level), self.plot)
            note(f"Wrote {self.plot}.")
        outcome.finish()


def require_level(level: float) -> None:
    """Refuse a bad ``--level``."""
    if not 0 < level < 1:
        raise ValueError(f"--level must lie between 0 and 1, not {level}; 0.95 is 95%.")


def require_writable(
    option: str, path: Path | None, suffixes: tuple[str, ...], *sources: Path
) -> None:
    """Refuse an output that could not be written, or is one of the files that are read."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ValueError(f"{option} must be a file ending in {', '.join(suffixes)}: {path}")
    if not path.parent.is_dir():
        raise ValueError(f"{option} is in {path.parent}, and there is no such folder.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{option} is {path}, which you may not write to.")
    if path.exists() and any(map(path.samefile, sources)):
        raise ValueError(f"{option} would overwrite the input, {path}; choose another name.")


def as_text(cell: str) -> str:
    """For a CSV file, since a spreadsheet would run a cell that starts like a formula."""
    return re.sub(r"^(\s*[-+=@])", r"'\1", plain(cell))


def with_text(table: "pandas.DataFrame", spell: Callable[[str], str]) -> "pandas.DataFrame":
    """The table with all its text, much of which is the user's own, spelt safely."""
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(lambda a: spell(a) if isinstance(a, str) else a)
    return table


def as_json(record: dict[str, Any]) -> str:
    """The text that ``--json`` prints."""
    return json.dumps(record, indent=2, allow_nan=False) + "\n"


def write_text(path: Path, text: str) -> None:
    """Replace a file, once the new one is complete."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def _write(posterior: "Posterior", tables: list["Summary"], text: str, path: Path) -> None:
    import pandas

    from jaxrobust.io.saving import save

    if path.suffix.lower() == ".nc":
        return save(posterior, path)
    if path.suffix.lower() == ".csv":
        frame = pandas.concat(
            pandas.DataFrame({"name": a.labels, **_statistics(a)}) for a in tables
        )
        if any(reasons := [reason for table in tables for reason in table.reasons()]):
            frame["note"] = reasons
        frame["name"] = frame["name"].map(as_text)
        text = frame.to_csv(index=False, lineterminator="\n")
    write_text(path, text)


def _printed(table: "Summary") -> str:
    lines = str(table).splitlines()[: len(table.labels) + 2]  # Advice on failures comes later.
    return "\n".join(lines + table.notes()) + "\n"


def heading(posterior: "Posterior") -> str:
    """A line that says what was fitted."""
    from jaxrobust.mm.posterior import MMRegressionModel
    from jaxrobust.regression.families import StudentT
    from jaxrobust.regression.model import RegressionModel

    parts = []
    if formula := posterior.formula:
        parts += [formula.text, *([f"scale {formula.scale_text}"] if formula.scale_text else [])]
        parts += _origins(formula)
    if isinstance(model := posterior.model, RegressionModel):
        parts.append(f"family {model.family.law}")
        if isinstance(model.family, StudentT) and model.family.rounding is not None:
            parts.append(f"rounded to {float(model.family.rounding):.6g}")
    if isinstance(model, MMRegressionModel):
        parts.append(f"method mm, scale {float(model.scale):.4g}")
    return plain(", ".join([*parts, f"{posterior.num_rows} rows"])) + "\n"


def _origins(formula: Any) -> list[str]:
    days = dict.fromkeys(formula.origins.values())
    if len(days) == 1:
        return [f"days since {day}" for day in days]
    return [f"{term} in days since {day}" for term, day in formula.origins.items()]


def _statistics(table: "Summary") -> dict[str, list[float]]:
    columns = {name: getattr(table, name) for name in _STATISTICS.split()}
    columns["resistant"] = table.resistant_estimates()
    return {name: a.tolist() for name, a in columns.items() if a is not None}


def _entries(table: "Summary") -> list[dict[str, Any]]:
    """The table as JSON has it, where a statistic that does not exist, or is infinite, is null."""
    columns, reasons = _statistics(table), table.reasons()
    flags = {"unbounded": table.unbounded, "widened": table.widened}
    return [
        {"name": label}
        | {name: a[i] if math.isfinite(a[i]) else None for name, a in columns.items()}
        | {name: reasons[i] for name, flag in flags.items() if flag[i]}
        for i, label in enumerate(table.labels)
    ]
