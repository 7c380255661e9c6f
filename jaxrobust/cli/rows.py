"""The options that say which rows count and how much, and the prior on their distribution."""

import contextlib
import dataclasses
import math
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

    def select(self, table: "Table", kinds: "dict[str, Kind]") -> "pandas.DataFrame":
        """The complete rows of some columns, and of those that weigh and cluster them."""
        from jaxrobust.core import ranges

        named = {"weights": self.weights, "counts": self.counts}
        numbers = {option: name for option, name in named.items() if name is not None}
        own: dict[str, Kind] = {} if self.clusters is None else {self.clusters: "labels"}
        own |= dict.fromkeys(numbers.values(), "numbers")
        frame = inputs.select(table, own | kinds)
        with numbered_as_in_file(frame):
            for option, name in numbers.items():
                if frame[name].dtype != float:
                    raise ValueError(f"--{option} needs numbers, but {name!r} is used otherwise.")
                ranges.require_weights(option, frame[name].to_numpy())
            if self.counts is not None:
                ranges.require_counts(frame[self.counts].to_numpy())
        return frame

    def moments(self, columns: list[str] | None) -> tuple[list[float], list[float]] | None:
        """The checked means and sds of any prior, for ``columns`` if those are known yet."""
        from jaxrobust.core import ranges

        if (self.prior, self.prior_mean, self.prior_sd) == (None, None, None):
            return None
        parts = {"--prior-mean": self.prior_mean, "--prior-sd": self.prior_sd}
        mean, sd = (inputs.numbers(option, text) if text else [] for option, text in parts.items())
        if self.prior is None or not 0 < len(mean) == len(sd) == len(columns or mean):
            each = ", ".join(map(repr, columns)) if columns else "the predictors and the response"
            raise ValueError(
                "A prior needs --prior, and both --prior-mean and --prior-sd with a number for "
                f"each of {each}."
            )
        if not (all(map(math.isfinite, mean + sd)) and min(sd) > 0):
            raise ValueError("--prior-mean must be finite, and --prior-sd finite and above 0.")
        ranges.require_concentration("--prior", self.prior)
        return mean, sd

    def for_sampler(self, frame: "pandas.DataFrame", columns: list[str]) -> dict[str, Any]:
        """The library's options, for a sampler whose rows are made of ``columns``."""
        named = {"weights": self.weights, "counts": self.counts, "clusters": self.clusters}
        options = {option: frame[name] for option, name in named.items() if name is not None}
        return options | {"prior": self._process(columns)}

    def _process(self, columns: list[str]) -> Any:
        if (moments := self.moments(columns)) is None:
            return None
        import numpy as np
        from numpyro.distributions import Normal

        from jaxrobust.bootstrap.prior import DirichletProcess

        return DirichletProcess(self.prior, Normal(*map(np.array, moments)).to_event(1))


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
