"""The options that say which rows count and how much, and the prior on their distribution."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxrobust.cli import inputs
from jaxrobust.cli.running import note

if TYPE_CHECKING:
    import pandas

    from jaxrobust.cli.reader.tables import Kind, Table

_TRUE, _FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")


class RowOptions(NamedTuple):
    """As they were typed. The first four name columns."""

    where: str | None = None
    weights: str | None = None
    counts: str | None = None
    clusters: str | None = None
    prior: float | None = None
    prior_mean: str | None = None
    prior_sd: str | None = None

    @property
    def columns(self) -> list[str]:
        """The columns that are named, which are not data unless the user says so too."""
        return [a for a in (self.where, self.weights, self.counts, self.clusters) if a is not None]

    def kept(self, table: "Table") -> "Table":
        """The rows that ``--where`` keeps."""
        if self.where is None:
            return table
        words = inputs.select(table, {self.where: "labels"})[self.where].astype(str)
        folded = words.str.casefold()
        if (unclear := ~folded.isin(_TRUE + _FALSE)).any():
            raise ValueError(
                f"--where needs a column of true and false, yes and no, or 1 and 0, but row "
                f"{unclear.idxmax()} of {self.where!r} holds {words[unclear].iloc[0][:60]!r}."
            )
        if not len(rows := words.index[folded.isin(_TRUE)]):
            raise ValueError(f"Column {self.where!r} keeps no row.")
        note(f"Column {self.where!r} keeps {len(rows)} of {len(words)} rows.")
        return dataclasses.replace(table, columns=[column.loc[rows] for column in table.columns])

    def kinds(self) -> "dict[str, Kind]":
        """What to read beside the data."""
        kinds: dict[str, Kind] = {
            a: "numbers" for a in (self.weights, self.counts) if a is not None
        }
        return kinds if self.clusters is None else {self.clusters: "labels", **kinds}

    def for_sampler(self, frame: "pandas.DataFrame", columns: list[str]) -> dict[str, Any]:
        """The library's options, for a sampler whose rows are made of ``columns``."""
        named = {"weights": self.weights, "counts": self.counts, "clusters": self.clusters}
        options = {option: frame[name] for option, name in named.items() if name is not None}
        return options | {"prior": self._process(columns)}

    def _process(self, columns: list[str]) -> Any:
        if (self.prior, self.prior_mean, self.prior_sd) == (None, None, None):
            return None
        parts = {"--prior-mean": self.prior_mean, "--prior-sd": self.prior_sd}
        mean, sd = (inputs.numbers(option, text) if text else [] for option, text in parts.items())
        if self.prior is None or not len(mean) == len(sd) == len(columns):
            raise ValueError(
                "A prior needs --prior, and both --prior-mean and --prior-sd with a number for "
                f"each of {', '.join(map(repr, columns))}."
            )
        import numpy as np
        from numpyro.distributions import Normal

        from jaxrobust.bootstrap.prior import DirichletProcess

        if not (np.isfinite(mean + sd).all() and min(sd) > 0):
            raise ValueError("--prior-mean must be finite, and --prior-sd finite and above 0.")
        return DirichletProcess(self.prior, Normal(np.array(mean), np.array(sd)).to_event(1))


@contextlib.contextmanager
def numbered_as_in_file(frame: "pandas.DataFrame") -> Iterator[None]:
    """Make errors name a row by its number in the file, which is its label in the frame."""
    try:
        yield
    except ValueError as error:
        text = re.sub(r"row \d+ \(labelled '(\d+)'\)", r"row \1", str(error))
        by_position = r"^((?:weights|counts) is [a-z ]+ in row )(\d+)"
        raise ValueError(
            re.sub(by_position, lambda m: f"{m[1]}{frame.index[int(m[2])]}", text)
        ) from error
