"""Crowded pictures, judged by the boxes of their labels and by their pixels."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from fits import made_up
from jaxrobust import Posterior, plots
from jaxrobust.cli import pictures
from jaxrobust.plots import marks, text
from linear import of_kind

Y, X = (
    "Household expenditure, in $ per year (US $)",
    "Gross household income before $\\tax$ is paid",
)
G = "Administrative region of the household's residence"
SIDES = "Northern", "Southern", "Eastern", "Western", "Central"
REGIONS = np.array([f"{side} metropolitan statistical area and its suburbs" for side in SIDES])
FORMULA = f"Q({Y!r}) ~ Q({X!r}) + Q({G!r})"


@pytest.fixture(scope="module")
def crowded():
    rng, n = np.random.default_rng(0), 600
    x, g = rng.gamma(4, 12, n), np.arange(n) % 5
    index = [f"Household number {i} of the second wave of the survey" for i in range(n)]
    data = pd.DataFrame({Y: x + 4 * g + 5 * rng.normal(size=n), X: x, G: REGIONS[g]}, index)
    fits = {kind: of_kind(kind, FORMULA, data) for kind in ("mm", "quantile")}
    fits["t"] = made_up(FORMULA, data)
    data.iloc[:6, :2] = [1e7, 300] + np.arange(6)[:, None]
    yield fits, data
    pyplot.close("all")


def labels(figure):
    """The texts that are drawn, and their boxes. An annotation's line is left out."""
    figure.draw_without_rendering()
    unused = set()
    for axis in (axis for ax in figure.findobj(pyplot.Axes) for axis in (ax.xaxis, ax.yaxis)):
        low, high = sorted(axis.get_view_interval())
        ticks = axis.majorTicks + axis.minorTicks
        unused |= {a.label1 for a in ticks if a.get_loc() is None or not low <= a.get_loc() <= high}
    shown = (
        a for a in figure.findobj(Text) if a.get_visible() and a.get_text() and a not in unused
    )
    return [(a.get_text(), Text.get_window_extent(a).padded(-1)) for a in shown]


def regions(fits, data):
    rng = np.random.default_rng(0)
    draws = {
        a: Posterior.from_draws(rng.normal([48, 50 + 4 * i], 1, (200, 2)))
        for i, a in enumerate(REGIONS)
    }
    return plots.regions(draws, data[[X, Y]], data[G])


PICTURES = {
    "fit": lambda fits, data: plots.fit(fits["t"], data),
    "categories": lambda fits, data: plots.fit(fits["quantile"], data, along=G),
    "leverage": lambda fits, data: plots.leverage(fits["mm"], data),
    "weights": lambda fits, data: plots.outlier_weights(fits["mm"], data),
    "marginals": lambda fits, data: plots.marginals(fits["mm"]),
    "coefficients": lambda fits, data: plots.coefficients(fits["quantile"]),
    "check": lambda fits, data: plots.predictive_check(fits["mm"], data, num_replicates=100),
    "regions": regions,
    "no layout": lambda fits, data: plots.fit(fits["mm"], data, ax=Figure((7, 6)).subplots()),
    "command": lambda fits, data: pictures.draw(fits["mm"], (data, None), 0.95),
    "command, quantiles": lambda fits, data: pictures.draw(fits["quantile"], (data, None), 0.95),
}


@pytest.mark.parametrize(
    "name",
    [a if i < 3 else pytest.param(a, marks=pytest.mark.slow) for i, a in enumerate(PICTURES)],
)
def test_long_labels_stay_in_the_figure_and_off_each_other(crowded, name):
    figure = np.ravel(PICTURES[name](*crowded))[0].figure.figure
    found = labels(figure)
    for label, box in found:
        assert figure.bbox.contains(*box.p0), label
        assert figure.bbox.contains(*box.p1), label
    for (first, one), (second, other) in itertools.combinations(found, 2):
        assert not one.overlaps(other), (first, second)
    assert all(min(ax.bbox.size) > figure.dpi for ax in figure.axes)


def test_shortened_labels_still_differ():
    names = [f"coef[{G}[T.{region}]]" for region in REGIONS]
    short = {text.wrapped(name, 150, max_lines=2) for name in names}
    assert len(short) == 5
    assert max(map(text.width, short)) <= 150
    assert text.width(text.wrapped("W" * 10**6, 100)) <= 100


@pytest.mark.parametrize("n", [3000, 100_000])
def test_a_lone_row_is_visible_among_many(n):
    x, y = np.random.default_rng(0).normal(size=(2, n))
    x[:2], y[:2] = [6, 7], [6, 7]
    ax = (canvas := FigureCanvasAgg(Figure())).figure.subplots()
    marks.dots(ax, x, y)
    canvas.draw()
    across, up = ax.transData.transform((6, 6)).astype(int)
    patch = np.asarray(canvas.buffer_rgba())[::-1][up - 3 : up + 4, across - 3 : across + 4, 0]
    assert (patch < 0.75 * 255).sum() >= 4
    assert sum(len(line.get_xdata()) for line in ax.lines) <= min(n, 30_000)


def test_five_groups_get_no_overlapping_fills_and_no_legend_on_the_rows(crowded):
    fits, data = crowded
    ax = plots.fit(fits["t"], data)
    ax.figure.draw_without_rendering()
    assert sum(band.get_alpha() for band in ax.collections) <= 0.36
    assert sum(line.get_linestyle() == "--" for line in ax.lines) == 10
    assert not ax.get_legend().get_window_extent().overlaps(ax.bbox)


@pytest.mark.parametrize("picture", [plots.fit, plots.residual_trend])
def test_a_rare_category_stays_in_view(picture):
    data = pd.DataFrame({"g": [*"a" * 86, *"bbcc"], "y": np.random.default_rng(0).normal(size=90)})
    ax = picture(made_up("y ~ g", data), data, along="g", ax=Figure().subplots())
    assert ax.get_xlim()[1] > 2.35
