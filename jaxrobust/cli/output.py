"""Print a fit, and write the files that were asked for."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from jaxrobust.cli.running import BAD_LEVERAGE, FAILED_FIT, note, reworded
from jaxrobust.core.files import replacing

if TYPE_CHECKING:
    from jaxrobust.analysis.summaries import Summary
    from jaxrobust.core.results import Posterior

FORMAT = 1
_STATISTICS = "median mode mean sd lower upper rhat nested_rhat ess_bulk ess_tail"


class Report(NamedTuple):
    """A posterior, and the data to show in its picture: a frame, and any groups."""

    posterior: "Posterior"
    data: tuple[Any, ...] = ()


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
        if not 0 < self.level < 1:
            raise ValueError(f"--level must lie between 0 and 1, not {self.level}; 0.95 is 95%.")
        self._check("--out", self.out, ".nc", ".csv", ".json")
        self._check("--plot", self.plot, ".png", ".pdf", ".svg")

    def _check(self, option: str, path: Path | None, *suffixes: str) -> None:
        if path is None:
            return
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise ValueError(f"{option} must be a file ending in {', '.join(suffixes)}: {path}")
        if not path.parent.is_dir():
            raise ValueError(f"{option} is in {path.parent}, and there is no such folder.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{option} is {path}, which you may not write to.")
        if path.exists() and path.samefile(self.source):
            raise ValueError(f"{option} would overwrite the input, {path}; choose another name.")

    def deliver(self, fit: Report) -> None:
        """Print the table. Then write the files, unless a draw failed. Bad leverage ends last."""
        from jaxrobust.analysis.summaries import summary
        from jaxrobust.core.results import describe_failures

        interval = "hpd" if self.hpd else "equal-tailed"
        table = summary(fit.posterior, level=self.level, interval=interval)
        if table.median.ndim > 1:
            raise ValueError(f"{self.source} holds a batch of posteriors; load it in Python.")
        record = _record(fit.posterior, table)
        text = json.dumps(record, indent=2, allow_nan=False) + "\n"
        lines = str(table).splitlines()[: len(table.labels) + 2]  # The advice comes below.
        shown = _heading(fit.posterior) + "\n".join(lines + table.notes()) + "\n"
        print(text if self.as_json else shown, end="", flush=True)
        if table.num_failed:
            unwritten = " No file was written." if self.out or self.plot else ""
            causes = reworded(" ".join(describe_failures(table.tally, "draws")))
            note(f"Error: The fit failed. {causes}{unwritten}")
            raise typer.Exit(FAILED_FIT)
        if self.out:
            _write(fit.posterior, table, text, self.out)
            note(f"Wrote {self.out}.")
        if self.plot:
            from jaxrobust.cli import pictures

            pictures.write(pictures.draw(*fit, self.level), self.plot)
            note(f"Wrote {self.plot}.")
        if table.carried:
            note(
                "Warning: Bad leverage points carry this fit. Check the outliers, or give regress "
                "--method mm."
            )
            raise typer.Exit(BAD_LEVERAGE)


def as_text(cell: str) -> str:
    """For a CSV file, since a spreadsheet would run a cell that starts like a formula."""
    from jaxrobust.core.results import plain

    return re.sub(r"^(\s*[-+=@])", r"'\1", plain(cell))


def _write(posterior: "Posterior", table: "Summary", text: str, path: Path) -> None:
    import pandas

    from jaxrobust.io.saving import save

    if path.suffix.lower() == ".nc":
        return save(posterior, path)
    if path.suffix.lower() == ".csv":
        frame = pandas.DataFrame({"name": table.labels, **_statistics(table)})
        if any(reasons := table.reasons()):
            frame["note"] = reasons
        frame["name"] = frame["name"].map(as_text)
        text = frame.to_csv(index=False, lineterminator="\n")
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def _heading(posterior: "Posterior") -> str:
    from jaxrobust.core.results import plain
    from jaxrobust.mm.posterior import MMRegressionModel
    from jaxrobust.regression.families import StudentT
    from jaxrobust.regression.model import RegressionModel

    parts = []
    if formula := posterior.formula:
        parts += [formula.text, *([f"scale {formula.scale_text}"] if formula.scale_text else [])]
    if isinstance(model := posterior.model, RegressionModel):
        parts.append(f"family {model.family.law}")
        if isinstance(model.family, StudentT) and model.family.rounding is not None:
            parts.append(f"rounded to {float(model.family.rounding):.6g}")
    if isinstance(model, MMRegressionModel):
        parts.append(f"method mm, scale {float(model.scale):.4g}")
    return plain(", ".join([*parts, f"{posterior.num_rows} rows"])) + "\n"


def _statistics(table: "Summary") -> dict[str, list[float]]:
    columns = {name: getattr(table, name) for name in _STATISTICS.split()}
    columns["resistant"] = table.resistant_estimates()
    return {name: a.tolist() for name, a in columns.items() if a is not None}


def _record(posterior: "Posterior", table: "Summary") -> dict[str, Any]:
    """The table as JSON has it, where a statistic that does not exist, or is infinite, is null."""
    from jaxrobust.core.status import Status

    columns, reasons = _statistics(table), table.reasons()
    flags = {"unbounded": table.unbounded, "widened": table.widened}
    parameters = [
        {"name": label}
        | {name: a[i] if math.isfinite(a[i]) else None for name, a in columns.items()}
        | {name: reasons[i] for name, flag in flags.items() if flag[i]}
        for i, label in enumerate(table.labels)
    ]
    finding = {}
    if (found := table.resistant) is not None and found.carried:
        finding["bad_leverage"] = {
            "message": found.describe(),
            "num_outliers": int(found.rejected.sum()),
            "outliers": found.names(),
        }
    return {
        "format": FORMAT,
        "ok": not (table.num_failed or finding),
        **finding,
        "num_rows": posterior.num_rows,
        "num_draws": len(posterior.status),
        "num_failed": int(table.num_failed),
        "failures": {s.name: int(table.tally[s]) for s in Status if s and table.tally[s]},
        "level": table.level,
        "interval": table.interval,
        "parameters": parameters,
    }
