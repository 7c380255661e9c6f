"""``jaxrobust regress`` and ``jaxrobust quantreg``."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas

from jaxrobust.cli.censoring import Limits
from jaxrobust.cli.laws import Law
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.lists import listing
from jaxrobust.cli.reader.tables import Table
from jaxrobust.cli.rows import numbered_as_in_file
from jaxrobust.cli.running import note, working
from jaxrobust.cli.variables import Variables
from jaxrobust.core.results import Posterior
from jaxrobust.formulas import sample_formula, sample_quantile_formula, syntax
from jaxrobust.formulas.fits import learn
from jaxrobust.regression.families import ExponentialPower, Normal, StudentT
from jaxrobust.regression.predictive import outlier_weights

_FAMILIES: dict[str, Callable[..., Any]] = {"t": StudentT, "ep": ExponentialPower, "normal": Normal}
_LOW_WEIGHT = 0.3
_MAX_WEIGHED = 20_000  # Above this many rows, the weights would take longer than the fit.


def regress(
    data: Variables,
    family: str,
    shape: dict[str, float],
    priors: dict[str, Law],
    seed: int,
    draws: int,
    chains: int,
    warmup: int,
) -> Report:
    """The posterior of a regression. Under Student-t or bad leverage, its outliers are noted."""
    table, frame = data.table, data.frame
    options: dict[str, Any] = {"num_draws": draws, "num_chains": chains, "num_warmup": warmup}
    if priors:
        options["coef_prior"] = {name: law.distribution() for name, law in priors.items()}
    if data.limits != Limits():
        options["censored"] = tuple(data.limits)
    with working(f"Running {chains} chains on {len(frame)} rows"), numbered_as_in_file(frame):
        key, law = jax.random.key(seed), _FAMILIES[family](**shape)
        posterior = sample_formula(
            key, data.formula, frame, scale=data.scale, family=law, **options
        )
    if (found := posterior.model.resistant).carried:
        _note_rejected(table, frame.index[np.asarray(found.rejected)])
    elif isinstance(law, StudentT) and posterior.ok.all() and len(frame) <= _MAX_WEIGHED:
        weights = pandas.Series(outlier_weights(posterior, frame), frame.index, float)
        if len(low := weights[weights < _LOW_WEIGHT].sort_values(kind="stable")):
            listed = map("{} {:.2f}".format, table.describe(low.index[:100]), low)
            note(f"Outliers, with weights where the average is 1: {listing(listed, len(low))}.")
    return Report(posterior, (_named(table, frame), None), _contrast(posterior, data))


def mm(data: Variables, seed: int, draws: int) -> Report:
    """The posterior of an MM regression. The rows that it rejects are noted."""
    sampler = functools.partial(sample_formula, method="mm")
    posterior, frame = _bootstrap(sampler, data, seed, draws)
    if posterior.ok.all():
        rejected = np.flatnonzero(outlier_weights(posterior, frame) == 0)
        _note_rejected(data.table, frame.index[rejected])
    return Report(posterior, (_named(data.table, frame), _masses(data)), _contrast(posterior, data))


def quantreg(data: Variables, levels: list[float], seed: int, draws: int) -> Report:
    """The joint posterior of regression quantiles."""
    sampler = functools.partial(sample_quantile_formula, levels=np.array(levels))
    posterior, frame = _bootstrap(sampler, data, seed, draws)
    return Report(posterior, (frame, _masses(data)), _contrast(posterior, data))


def _bootstrap(
    sampler: Callable[..., Posterior], data: Variables, seed: int, draws: int
) -> tuple[Posterior, pandas.DataFrame]:
    """The posterior from a Bayesian bootstrap of a formula, and the columns that it used."""
    formula, rows, frame = data.formula, data.rows, data.frame
    unused = [name for name in rows.columns if name not in syntax.variables(formula, [])]
    used = frame.drop(columns=unused, errors="ignore")
    with working(f"Drawing {draws} fits to {len(frame)} rows"), numbered_as_in_file(frame):
        columns = [] if rows.prior is None else _row_of(formula, used)
        options = rows.for_sampler(frame, columns) | {"num_draws": draws}
        return sampler(jax.random.key(seed), formula, used, **options), used


def _contrast(posterior: Posterior, data: Variables) -> Posterior | None:
    """The average effect over the rows, which count as much as they did in the fit."""
    (variable, by), frame = data.contrast, data.frame
    if variable is None:
        return None
    from jaxrobust.effects.contrast import contrast

    with numbered_as_in_file(frame):
        return contrast(posterior, frame, variable, by=list(by) or None, weights=_masses(data))


def _masses(data: Variables) -> Any:
    """The rows' weights times their counts; None without either."""
    names = [name for name in (data.rows.weights, data.rows.counts) if name is not None]
    return np.prod([data.frame[name] for name in names], axis=0) if names else None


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
