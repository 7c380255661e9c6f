"""``jaxrobust regress`` and ``jaxrobust quantreg``."""

import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Callable

import jax
import numpy as np
import pandas

from jaxrobust.cli import inputs
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import holds_times
from jaxrobust.cli.reader.tables import Kind, Table, listing
from jaxrobust.cli.rows import RowOptions, numbered_as_in_file
from jaxrobust.cli.running import note, working
from jaxrobust.core.results import Posterior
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
    """The posterior of a regression. Under Student-t or bad leverage, its outliers are noted."""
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
    if (found := posterior.model.resistant).carried:
        _note_rejected(table, frame.index[np.asarray(found.rejected)])
    elif isinstance(law, StudentT) and posterior.ok.all() and len(frame) <= _MAX_WEIGHED:
        weights = pandas.Series(outlier_weights(posterior, frame), frame.index, float)
        if len(low := weights[weights < _LOW_WEIGHT].sort_values(kind="stable")):
            listed = map("{} {:.2f}".format, table.describe(low.index[:100]), low)
            note(f"Outliers, with weights where the average is 1: {listing(listed, len(low))}.")
    return Report(posterior, (_named(table, frame),))


def mm(table: Table, rows: RowOptions, formula: str, seed: int, draws: int) -> Report:
    """The posterior of an MM regression. The rows that it rejects are noted."""
    sampler = functools.partial(sample_formula, method="mm")
    posterior, data = _bootstrap(sampler, table, rows, formula, seed, draws)
    if posterior.ok.all():
        _note_rejected(table, data.index[np.flatnonzero(outlier_weights(posterior, data) == 0)])
    return Report(posterior, (_named(table, data),))


def quantreg(
    table: Table, rows: RowOptions, formula: str, levels: str, seed: int, draws: int
) -> Report:
    """The joint posterior of regression quantiles."""
    sampler = functools.partial(sample_quantile_formula, levels=np.array(inputs.levels(levels)))
    posterior, data = _bootstrap(sampler, table, rows, formula, seed, draws)
    return Report(posterior, (data,))


def _bootstrap(
    sampler: Callable[..., Posterior],
    table: Table,
    rows: RowOptions,
    formula: str,
    seed: int,
    draws: int,
) -> tuple[Posterior, pandas.DataFrame]:
    """The posterior from a Bayesian bootstrap of a formula, and its data."""
    frame = _data(table, formula, None, rows)
    unused = [name for name in rows.kinds() if name not in syntax.variables(formula, [])]
    data = frame.drop(columns=unused)
    with working(f"Drawing {draws} fits to {len(frame)} rows"), numbered_as_in_file(frame):
        columns = [] if rows.prior is None else _row_of(formula, data)
        options = rows.for_sampler(frame, columns) | {"num_draws": draws}
        return sampler(jax.random.key(seed), formula, data, **options), data


def _note_rejected(table: Table, rejected: "pandas.Index[int]") -> None:
    if len(rejected):
        listed = listing(table.describe(rejected[:100]), len(rejected))
        note(f"Outliers, which the high-breakdown fit rejects: {listed}.")


def _named(table: Table, frame: pandas.DataFrame) -> pandas.DataFrame:
    return frame if (names := table.row_names) is None else frame.set_axis(names.loc[frame.index])


def _row_of(formula: str, data: pandas.DataFrame) -> list[str]:
    """The numbers that a prior's base draws: the columns of the design, and then the response."""
    with warnings.catch_warnings(action="ignore"):  # The fit itself will warn.
        fitted, _ = learn(formula, None, data)
    x = fitted.arguments(data)[0]
    return [*(() if x is None else x.columns), fitted.response.name]


def refuse(method: str, /, **options: object) -> None:
    """Refuse any of these options that was given, as they belong to another ``method``."""
    for option in (name for name, value in options.items() if value is not None):
        raise ValueError(f"regress has --{option.replace('_', '-')} only with --method {method}.")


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
