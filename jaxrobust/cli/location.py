"""``jaxrobust median`` and ``jaxrobust quantile``."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pandas

from jaxrobust.cli import inputs
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import Column, fold
from jaxrobust.cli.reader.tables import Kind, Table, listing
from jaxrobust.cli.running import note, working
from jaxrobust.core import checks
from jaxrobust.core.results import Axis, Posterior
from jaxrobust.core.status import worst
from jaxrobust.location.groups import combined_labels, sample_group_medians, suggest_affine
from jaxrobust.location.posterior import sample_median, sample_quantile

_MAX_SEPARATE_FITS = 200  # Each size of group compiles a program of its own.


def median(
    table: Table, columns: str | None, by: str | None, seed: int, p: float, affine: bool, draws: int
) -> Report:
    """The posterior of the median, or of each group's."""
    x, groups = _data(table, columns, by)
    key = jax.random.key(seed)
    with working(f"Drawing {draws} medians of {len(x)} rows"):
        if groups is None:
            _suggest_affine(x, groups, p, affine)
            posterior = sample_median(key, x, p=p, affine=affine, num_draws=draws)
        else:
            posterior = sample_group_medians(key, x, groups, p=p, affine=affine, num_draws=draws)
    return Report(posterior, (x, groups))


def quantile(
    table: Table,
    columns: str | None,
    by: str | None,
    vectors: list[str] | None,
    levels: str | None,
    seed: int,
    p: float,
    affine: bool,
    draws: int,
) -> Report:
    """The joint posterior of quantiles, labelled by their directions or levels."""
    x, groups = _data(table, columns, by)
    u, labels = _directions(vectors, levels, list(x.columns))
    checks.directions(u, x.shape[1], checks.norm_order(p))
    _suggest_affine(x, groups, p, affine)

    def sample(key: jax.Array, x: pandas.DataFrame) -> Posterior:
        posterior = sample_quantile(key, x, u, p=p, affine=affine, num_draws=draws)
        axes = Axis("direction", labels), Axis("column", posterior.names)
        return dataclasses.replace(posterior, axes=(("quantile", axes),))

    with working(f"Drawing {draws} quantiles of {len(x)} rows"):
        posterior = _by_group(sample, jax.random.key(seed), x, groups)
    return Report(posterior, (x,) if x.shape[1] > 1 and groups is None else ())


def _suggest_affine(x: pandas.DataFrame, groups: "Column | None", p: float, affine: bool) -> None:
    if not affine:
        codes = np.zeros(len(x), int) if groups is None else groups.cat.codes.to_numpy()
        suggest_affine(x.to_numpy(), tuple(x.columns), codes, p)


def _names(table: Table, text: str) -> list[str]:
    """The columns that an option lists. One name may hold commas of its own."""
    return [text] if fold(text) in map(fold, table.names()) else inputs.words(text)


def _measurements(table: Table, names: list[str]) -> list[str]:
    """The columns that do not identify rows. One that does would pull the others' medians."""
    ids = [name for name in names if table.holds_identifiers(name)]
    if len(ids) in (0, len(names)):
        return names
    note(f"Not used, as identifiers: {listing(map(repr, ids))}. --columns can include them.")
    return [name for name in names if name not in ids]


def _data(
    table: Table, columns: str | None, by: str | None
) -> tuple[pandas.DataFrame, "Column | None"]:
    aside = [] if by is None else _names(table, by)
    if columns is None:
        numeric = {name: table.holds_numbers(name) for name in table.names(aside)}
        names = _measurements(table, [name for name in numeric if numeric[name]])
        others = listing(repr(name) for name in numeric if not numeric[name])
        if not names:
            raise ValueError(
                f"There is no column of numbers to fit among {listing(map(repr, table.names()))}. "
                "If those are not the names, give --separator or --header-row."
            )
        if others:
            note(f"Not used, for want of numbers: {others}.")
    else:
        names = _names(table, columns)
    if not names or (by is not None and not aside) or len({*names, *aside}) < len(names + aside):
        raise ValueError("--columns and --by must name different columns, each of them once.")
    kinds: dict[str, Kind] = {
        name: "labels" if name in aside else "numbers" for name in names + aside
    }
    frame = inputs.select(table, kinds)
    groups = None if by is None else pandas.Series(combined_labels(frame[aside]), frame.index)
    return frame[names], groups


def _directions(
    vectors: list[str] | None, levels: str | None, names: list[str]
) -> tuple[checks.Values, tuple[str, ...]]:
    k = len(names)
    if levels is not None and (vectors or k > 1):
        raise ValueError(
            "--levels is for one column, in place of --u. Choose one with --columns, or give "
            f"directions in {listing(map(repr, names))} with --u."
        )
    if k == 1 and not vectors:
        shares = inputs.levels(levels or "0.25,0.5,0.75")
        return 2 * np.array(shares)[:, None] - 1, tuple(f"{share:.10g}" for share in shares)
    if not vectors:
        checks.require_size("Without --u, the number of columns", k, 50)
        u = np.kron(np.eye(k), [[-0.5], [0.5]]) + 0.0  # No negative zeros.
        return u, tuple(f"u={side} {name}" for name in names for side in ("-0.5", "+0.5"))
    rows = [inputs.numbers("--u", text) for text in vectors]
    if any(len(row) != k for row in rows):
        raise ValueError(f"--u needs one number for each of {listing(map(repr, names))}.")
    labels = tuple(f"u=({' '.join(f'{entry:.10g}' for entry in row)})" for row in rows)
    if len(set(labels)) < len(labels):
        raise ValueError("--u repeats a direction.")
    return np.array(rows), labels


def _by_group(
    sample: Callable[[jax.Array, pandas.DataFrame], Posterior],
    key: jax.Array,
    x: pandas.DataFrame,
    groups: "Column | None",
) -> Posterior:
    """One posterior for all the rows, or each group's in the layout of ``sample_group_medians``."""
    if groups is None:
        return sample(key, x)
    labels = tuple(groups.cat.categories)
    checks.require_size("The number of groups", len(labels), _MAX_SEPARATE_FITS)
    parts = []
    for number, label in enumerate(labels):
        try:
            parts.append(sample(jax.random.fold_in(key, number), x[groups == label]))
        except ValueError as error:
            raise ValueError(f"In group {label!r}: {error}") from error
    ((name, axes),) = parts[0].axes
    return dataclasses.replace(
        parts[0],
        draws={name: np.stack([part.draws[name] for part in parts], axis=1)},
        status=worst(np.stack([part.status for part in parts]), 0),
        model=jax.tree.map(lambda *a: np.stack(a), *(part.model for part in parts)),
        num_rows=len(x),
        axes=((name, (Axis("group", labels), *axes)),),
    )
