"""``jaxrobust median`` and ``jaxrobust quantile``."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas

from jaxrobust.bootstrap.groups import combined_labels
from jaxrobust.cli import inputs
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import Column, fold
from jaxrobust.cli.reader.tables import Kind, Table, listing
from jaxrobust.cli.rows import RowOptions, numbered_as_in_file
from jaxrobust.cli.running import note, working
from jaxrobust.core import checks
from jaxrobust.core.results import Axis
from jaxrobust.location.groups import sample_group_medians, sample_group_quantiles, suggest_affine
from jaxrobust.location.posterior import sample_median, sample_quantile
from jaxrobust_kernels.numerics.arrays import Array


def median(
    table: Table,
    rows: RowOptions,
    columns: str | None,
    by: str | None,
    seed: int,
    p: float,
    affine: bool,
    draws: int,
) -> Report:
    """The posterior of the median, or of each group's."""
    x, groups, options = _data(table, rows, columns, by)
    key, options = jax.random.key(seed), options | {"p": p, "affine": affine, "num_draws": draws}
    with working(f"Drawing {draws} medians of {len(x)} rows"), numbered_as_in_file(x):
        if groups is None:
            _suggest_affine(x, p, affine)
            posterior = sample_median(key, x, **options)
        else:
            posterior = sample_group_medians(key, x, groups, **options)
    return Report(posterior, (x, groups))


def quantile(
    table: Table,
    rows: RowOptions,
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
    x, groups, options = _data(table, rows, columns, by)
    u, labels = _directions(vectors, levels, list(x.columns))
    checks.directions(u, x.shape[1], checks.norm_order(p))
    key, options = jax.random.key(seed), options | {"p": p, "affine": affine, "num_draws": draws}
    with working(f"Drawing {draws} quantiles of {len(x)} rows"), numbered_as_in_file(x):
        if groups is None:
            _suggest_affine(x, p, affine)
            posterior = sample_quantile(key, x, u, **options)
        else:
            posterior = sample_group_quantiles(key, x, groups, u, **options)
    *by_group, _, by_column = posterior.variables()["quantile"].axes
    axes = *by_group, Axis("direction", labels), by_column
    posterior = dataclasses.replace(posterior, axes=(("quantile", axes),))
    return Report(posterior, (x,) if x.shape[1] > 1 and groups is None else ())


def _suggest_affine(x: pandas.DataFrame, p: float, affine: bool) -> None:
    if not affine:
        suggest_affine(x.to_numpy(), tuple(x.columns), np.zeros(len(x), int), p)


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
    table: Table, rows: RowOptions, columns: str | None, by: str | None
) -> tuple[pandas.DataFrame, "Column | None", dict[str, Any]]:
    table = rows.kept(table)
    aside = [] if by is None else _names(table, by)
    if columns is None:
        numeric = {name: table.holds_numbers(name) for name in table.names(aside + rows.columns)}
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
    frame = inputs.select(table, rows.kinds() | kinds)
    groups = None if by is None else pandas.Series(combined_labels(frame[aside]), frame.index)
    return frame[names], groups, rows.for_sampler(frame, names)


def _directions(
    vectors: list[str] | None, levels: str | None, names: list[str]
) -> tuple[Array, tuple[str, ...]]:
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
