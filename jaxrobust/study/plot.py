"""The picture of a study's table."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrobust.core.results import plain
from jaxrobust.study.scores import KINDS

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

_MAX_CELLS = 150
_LONGEST_WORD = 30  # A longer value needs the name of its setting.


def headline(table: "pandas.DataFrame") -> "pandas.DataFrame":
    """The rows that matter most: a cell's joint regions if it has any, and else its intervals."""
    joint = ~table.region.isin(KINDS)
    return table[joint | ~joint.groupby(table.cell).transform("any")]


def cell_labels(table: "pandas.DataFrame") -> "pandas.Series[Any]":
    """For each row, the settings in which its cell differs from others."""
    settings = table.iloc[:, 1 : list(table).index("quantity")]
    varying = [name for name in settings if settings[name].nunique() > 1]
    varying = varying or [name for name in ("distribution", "n", "fit") if name in settings]

    def label(row: "pandas.Series[Any]") -> str:
        words = []
        for name, value in row.dropna().items():
            word = isinstance(value, str) and len(value) < _LONGEST_WORD
            number = isinstance(value, int | float) and not isinstance(value, bool)
            named = f"{name}={value:g}" if number else f"{name}={value}"[:44]
            words.append(plain(value if word else named))
        return ", ".join(words)

    return settings[varying].astype(object).apply(label, axis=1)


def coverage_figure(table: "pandas.DataFrame") -> "Figure":
    """Coverage with its binomial interval, a line for each cell. Large grids show their worst."""
    from matplotlib.figure import Figure

    table = headline(table).assign(label=cell_labels)
    misses = (table.coverage - table.level).abs().groupby(table.cell).max().fillna(0)
    table = table[table.cell.isin(misses.nlargest(_MAX_CELLS).index)]
    cells = table.drop_duplicates("cell")
    place = table.cell.map({cell: i for i, cell in enumerate(cells.cell)})
    series = table.region.where(~table.region.isin(KINDS), table.quantity.str.split("[").str[0])
    series = series.map(plain).where(table.coverage.notna())
    # The rows of a cell share its line, side by side.
    rank, count = table.groupby("cell").cumcount(), table.groupby("cell").cell.transform("size")
    height = place + 0.6 * ((rank + 0.5) / count - 0.5)
    line_height = min(0.16 + 0.05 * count.max(), 0.5)
    figure = Figure((9, 1.8 + len(cells) * line_height), layout="constrained")
    axes = figure.subplots()
    for (name, rows), marker in zip(
        table.groupby(series, sort=False), itertools.cycle("osD^v<>px*")
    ):
        reach = np.abs([rows.coverage_lower - rows.coverage, rows.coverage_upper - rows.coverage])
        axes.errorbar(
            rows.coverage, height[rows.index], xerr=reach, fmt=marker, ms=4, lw=1, label=name
        )
    for level in table.level.unique():
        axes.axvline(level, color="0.3", linestyle="--", linewidth=1, zorder=0)
    for i in range(0, len(cells), 2):
        axes.axhspan(i - 0.5, i + 0.5, color="0.95", linewidth=0, zorder=-1)
    failed = [f" ({count} failed)" if count else "" for count in cells.num_failed]
    shares = table.share_infinite.groupby(table.cell, sort=False).max()
    infinite = [f" (up to {share:.0%} infinite)" if share > 0 else "" for share in shares]
    covers = table.coverage.notna().groupby(table.cell, sort=False).any()
    absent = ["" if each else " (no intervals)" for each in covers]
    names = cells.label + failed + infinite + absent
    axes.set_yticks(range(len(cells)), names, fontsize=8, parse_math=False)
    axes.set(ylim=(len(cells) - 0.5, -0.5), xlabel="Coverage and its 95% interval; dashed: nominal")
    if len(cells) < len(misses):
        axes.set_title(f"The {len(cells)} of {len(misses)} cells furthest from nominal")
    if axes.containers:
        legend = figure.legend(
            handles=axes.containers, loc="outside upper center", ncols=5, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure
