"""``jaxrobust regress`` and ``jaxrobust quantreg``."""

import dataclasses
import itertools
import re
import warnings

import jax
import numpy as np
import pandas

from jaxrobust.cli import inputs
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import holds_times
from jaxrobust.cli.reader.tables import Kind, Table, listing
from jaxrobust.cli.rows import RowOptions, numbered_as_in_file
from jaxrobust.cli.running import note, working
from jaxrobust.formulas import expressions, sample_formula, sample_quantile_formula, syntax
from jaxrobust.formulas.fits import learn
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
    rows: RowOptions,
    formula: str,
    scale: str | None,
    law: Family,
    seed: int,
    draws: int,
    chains: int,
    warmup: int,
) -> Report:
    """The posterior of a regression. Under Student-t, its outliers are noted."""
    frame = _data(table, formula, scale, rows)
    with working(f"Running {chains} chains on {len(frame)} rows"), numbered_as_in_file(frame):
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
            listed = map("{} {:.2f}".format, table.describe(low.index[:100]), low)
            note(f"Outliers, with weights where the average is 1: {listing(listed, len(low))}.")
    names = table.row_names
    return Report(posterior, (frame if names is None else frame.set_axis(names.loc[frame.index]),))


def quantreg(
    table: Table, rows: RowOptions, formula: str, levels: str, seed: int, draws: int
) -> Report:
    """The joint posterior of regression quantiles."""
    shares, frame = np.array(inputs.levels(levels)), _data(table, formula, None, rows)
    unused = [name for name in rows.kinds() if name not in syntax.variables(formula, [])]
    data = frame.drop(columns=unused)
    with working(f"Drawing {draws} fits to {len(frame)} rows"), numbered_as_in_file(frame):
        columns = [] if rows.prior is None else _row_of(formula, data)
        options = rows.for_sampler(frame, columns) | {"num_draws": draws}
        posterior = sample_quantile_formula(jax.random.key(seed), formula, data, shares, **options)
    return Report(posterior, (data,))


def _row_of(formula: str, data: pandas.DataFrame) -> list[str]:
    """The numbers that a prior's base draws: the columns of the design, and then the response."""
    with warnings.catch_warnings(action="ignore"):  # The fit itself will warn.
        fitted, _ = learn(formula, None, data)
    x = fitted.arguments(data)[0]
    return [*(() if x is None else x.columns), fitted.response.name]


def refuse(**options: str | None) -> None:
    """Refuse the options of the Bayesian bootstrap, which a likelihood does not take."""
    for option in (name for name, value in options.items() if value is not None):
        raise ValueError(
            f"regress has no option --{option}; quantreg, median and quantile have it."
        )


def _data(table: Table, formula: str, scale: str | None, rows: RowOptions) -> pandas.DataFrame:
    """The columns that the formulas use, under the names that they use."""
    table = rows.kept(table)
    texts = [formula] if scale is None else [formula, scale]
    typed = list(dict.fromkeys(name for text in texts for name in syntax.variables(text, [])))
    parsed = [syntax.parse(text, typed + table.names(typed + rows.columns)) for text in texts]
    responses = [response for response, _ in parsed if response]
    factors = [factor for _, terms in parsed for factor in itertools.chain(*terms)]
    kinds: dict[str, Kind] = dict.fromkeys(syntax.columns_of(responses), "numbers")
    for name in syntax.columns_of(factors):
        uses = [factor.code for factor in factors if name in syntax.columns_of([factor])]
        wrapped = re.compile(rf"C\(({re.escape(name)}|Q\({re.escape(repr(name))}\))[,)]")
        kinds.setdefault(name, "labels" if all(map(wrapped.match, uses)) else "either")
    frame = inputs.select(table, rows.kinds() | kinds)
    bare = {expressions.column_name(expressions.parse(factor.code)) for factor in factors}
    for name in (name for name in kinds if frame[name].dtype == "category"):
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
