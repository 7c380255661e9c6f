"""``jaxrobust regress`` and ``jaxrobust quantreg``."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator

import jax
import numpy as np
import pandas

from jaxrobust.cli import inputs
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import holds_times
from jaxrobust.cli.reader.tables import Kind, Table, listing
from jaxrobust.cli.running import note, working
from jaxrobust.formulas import expressions, sample_formula, sample_quantile_formula, syntax
from jaxrobust.regression.families import ExponentialPower, Family, Normal, StudentT
from jaxrobust.regression.predictive import outlier_weights

_LOW_WEIGHT = 0.3
_MAX_WEIGHED = 20_000  # Above this many rows, the weights would take longer than the fit.


def family(name: str, **options: float | None) -> Family:
    """The family that ``--family`` and its options describe."""
    law = {"t": StudentT(), "ep": ExponentialPower(), "normal": Normal()}[name]
    given = {option: value for option, value in options.items() if value is not None}
    for option in given.keys() - vars(law).keys():
        raise ValueError(f"--{option.replace('_', '-')} does not go with --family {name}.")
    return dataclasses.replace(law, **given)  # type: ignore[type-var, return-value]


def regress(
    table: Table,
    formula: str,
    scale: str | None,
    law: Family,
    seed: int,
    draws: int,
    chains: int,
    warmup: int,
) -> Report:
    """The posterior of a regression. Under Student-t, its outliers are noted."""
    frame = _data(table, formula, scale)
    with working(f"Running {chains} chains on {len(frame)} rows"), _rows_of_the_file():
        posterior = sample_formula(
            jax.random.key(seed),
            formula,
            frame,
            scale=scale,
            family=law,
            num_draws=draws,
            num_chains=chains,
            num_warmup=warmup,
        )
    if isinstance(law, StudentT) and posterior.ok.all() and len(frame) <= _MAX_WEIGHED:
        weights = pandas.Series(outlier_weights(posterior, frame), frame.index, float)
        if len(low := weights[weights < _LOW_WEIGHT].sort_values(kind="stable")):
            rows = map("{} {:.2f}".format, table.describe(low.index[:100]), low)
            note(f"Outliers, with weights where the average is 1: {listing(rows, len(low))}.")
    names = table.row_names
    return Report(posterior, (frame if names is None else frame.set_axis(names.loc[frame.index]),))


def quantreg(table: Table, formula: str, levels: str, seed: int, draws: int) -> Report:
    """The joint posterior of regression quantiles."""
    shares, frame = np.array(inputs.levels(levels)), _data(table, formula, None)
    with working(f"Drawing {draws} fits to {len(frame)} rows"), _rows_of_the_file():
        key = jax.random.key(seed)
        posterior = sample_quantile_formula(key, formula, frame, shares, num_draws=draws)
    return Report(posterior, (frame,))


def _data(table: Table, formula: str, scale: str | None) -> pandas.DataFrame:
    """The columns that the formulas use, under the names that they use."""
    texts = [formula] if scale is None else [formula, scale]
    typed = list(dict.fromkeys(name for text in texts for name in syntax.variables(text, [])))
    parsed = [syntax.parse(text, typed + table.names(typed)) for text in texts]
    responses = [response for response, _ in parsed if response]
    factors = [factor for _, terms in parsed for factor in itertools.chain(*terms)]
    kinds: dict[str, Kind] = dict.fromkeys(syntax.columns_of(responses), "numbers")
    for name in syntax.columns_of(factors):
        uses = [factor.code for factor in factors if name in syntax.columns_of([factor])]
        wrapped = re.compile(rf"C\(({re.escape(name)}|Q\({re.escape(repr(name))}\))[,)]")
        kinds.setdefault(name, "labels" if all(map(wrapped.match, uses)) else "either")
    frame = inputs.select(table, kinds)
    bare = {expressions.column_name(expressions.parse(factor.code)) for factor in factors}
    for name in frame.select_dtypes("category").columns:
        labels = frame[name].cat.categories
        spelt = name if name.isidentifier() else f"`{name}`"
        if name in bare and holds_times(labels.to_series()):
            raise ValueError(
                f"Column {name!r} holds dates or times, such as {labels[0]!r}. For a trend, add a "
                f"column of numbers, such as days since the first. For a category for each, write "
                f"C({spelt})."
            )
        if kinds[name] == "either" and 2 * len(labels) > max(len(frame), 20):
            raise ValueError(
                f"Column {name!r} holds text such as {labels[0]!r}, with {len(labels)} different "
                f"values in {len(frame)} rows. Convert it to numbers or, if those really are "
                f"categories, write C({spelt})."
            )
        note(f"Column {name!r} is read as categories: {listing(map(repr, labels))}.")
    unused = {name for text in texts for name in syntax.removed(text)} - set(frame)
    return frame.assign(**dict.fromkeys(unused, 0))  # The fit parses the formula again.


@contextlib.contextmanager
def _rows_of_the_file() -> Iterator[None]:
    """Make errors name a row by its number in the file, which is its label in the frame."""
    try:
        yield
    except ValueError as error:
        raise ValueError(re.sub(r"row \d+ \(labelled '(\d+)'\)", r"row \1", str(error))) from error
