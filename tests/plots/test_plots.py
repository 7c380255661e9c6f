"""The pictures, judged by the coordinates of what they draw."""

import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from fits import frame, made_up
from jaxrobust import ExponentialPower, Normal, Status, StudentT, plots
from linear import LEVELS, of_kind
from optional import polars as pl

KEY = jax.random.key(0)
AWKWARD = "_cost $\\oops$ \x1b"


def axes(count=1):
    return Figure().subplots(1, count)


def texts(ax):
    ax.figure.draw_without_rendering()
    shown = ax.figure.findobj(lambda artist: hasattr(artist, "get_text"))
    return "\n".join(text.get_text() for text in shown)


def ends(band, at):
    vertices = band.get_paths()[0].vertices
    return np.sort(vertices[vertices[:, 0] == at, 1])[[0, -1]]


def test_pictures_of_anyones_draws():
    rng = np.random.default_rng(0)
    draws = {"w": rng.normal(size=(400, 1, 2)) * [1, 5], "n": rng.poisson(2, 400)}
    posterior = jaxrobust.Posterior.from_draws(draws, num_chains=2)
    for each in posterior, posterior.map(lambda draw: {**draw, "many": draw["n"] > 2}):
        ax = plots.regions(each, var="w", ax=axes())
        region = jaxrobust.credible_region(each, var="w")
        assert_allclose(region.distance(ax.patches[0].get_xy()[:, None]), region.radius, rtol=1e-3)
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("w[0, 0]", "w[0, 1]")
    assert "many: R-hat" in texts(plots.traces(each, var="many", ax=axes())[0])
    assert "n\n95% HPD: 0 to" in texts(plots.marginals(each, var="n", ax=axes())[0])


def test_an_ellipse_is_the_boundary_of_the_region():
    x = jaxrobust.datasets.iris().iloc[:50, :2].set_axis([AWKWARD, "b"], axis=1)
    posterior, ax = jaxrobust.sample_median(KEY, x), axes()
    assert plots.regions({AWKWARD: posterior, "again": posterior}, x[["b", AWKWARD]], ax=ax) is ax
    region = jaxrobust.confidence_region(posterior)
    assert_allclose(region.distance(ax.patches[0].get_xy()), region.radius, rtol=1e-3)
    assert_allclose(ax.lines[0].get_xydata(), x)
    assert ax.get_xlabel() == ax.get_legend().texts[0].get_text() == "_cost $\\oops$ \\x1b"
    assert "95% confidence regions" in texts(ax)
    line = plots.regions(posterior, pl.from_pandas(x), columns="b", ax=axes()).lines[1]
    assert_allclose(line.get_xdata(), [region.lower[1], region.upper[1]])


@pytest.mark.parametrize("family", [StudentT(), ExponentialPower(), Normal()])
def test_bands_hold_their_share_of_the_predictions(family):
    data = frame()
    posterior = made_up("y ~ x + I(x**2)", data, "~ x", family)
    credible, new = plots.fit(posterior, data, level=0.9, ax=axes()).collections
    at, draws = data.x.max(), posterior.draws
    fitted = draws["coef"] @ [1, at, at**2]
    assert_allclose(ends(credible, at), np.quantile(fitted, [0.05, 0.95]))
    scales = draws["scale"] * np.exp(draws["scale_slope"][:, 0] * (at - data.x.mean()))
    z, power = (ends(new, at)[:, None] - fitted) / scales, draws.get("power", 2)
    below = (
        stats.t.cdf(z, draws["df"])
        if "df" in draws
        else stats.gennorm.cdf(z / power ** (1 / power), power)
    )
    assert_allclose(below.mean(axis=1), [0.05, 0.95], atol=3 * (0.05 * 0.95 / 4000) ** 0.5)


def test_other_variables_are_held_and_the_rows_adjusted_to_them():
    data = frame().rename(columns={"a b": AWKWARD})
    data["y"] = 1e-3 * data.y + 2 * data.x + 50 * data[AWKWARD] + (data.h == "on")
    posterior = made_up(f"y ~ x + Q({AWKWARD!r}) + h", data)
    ax = plots.fit(posterior, pl.from_pandas(data), ax=axes())
    for dots, curve in ax.lines[::2], ax.lines[1::2]:
        assert_allclose(np.interp(dots.get_xdata(), *curve.get_data()), dots.get_ydata(), atol=0.01)
    assert "Adjusted to _cost" in texts(ax)
    ax = plots.fit(posterior, data, along="h", ax=axes())
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["off", "on"]
    assert np.ptp(ax.lines[1].get_ydata()) == pytest.approx(1, abs=0.01)


def test_a_fit_of_arrays_is_drawn_like_that_of_its_formula():
    data = frame()
    posterior = made_up("y ~ x", data, "~ x")
    arrays = dataclasses.replace(posterior, formula=None)
    ours = plots.fit(arrays, data.x.to_numpy(), data.y, scale_x=data.x.to_numpy(), ax=axes())
    theirs = plots.fit(posterior, data, ax=axes())
    assert_allclose(*(ax.collections[1].get_paths()[0].vertices for ax in (ours, theirs)))


def test_remote_rows_and_failed_draws_are_owned_up_to():
    data = frame().rename(index={4: AWKWARD})
    posterior = made_up("y ~ x", data)
    status = np.where(np.arange(4000) < 7, Status.DIVERGED, 0)
    posterior, data.loc[AWKWARD, "y"] = dataclasses.replace(posterior, status=status), 1e12
    for picture in plots.fit, plots.residuals:
        ax = picture(posterior, data, ax=axes())
        assert "7 of 4000 draws failed: DIVERGED; 1 remote row is out of view" in texts(ax)
        assert np.abs(ax.axis()).max() < 20
    ax = plots.outlier_weights(posterior, data, ax=axes())
    assert ax.texts[0].xy == (4, pytest.approx(0))
    assert "_cost $" in texts(ax)


def test_marginals_shade_the_shortest_interval_and_traces_part_the_chains():
    posterior = made_up(f"y ~ Q({AWKWARD!r})", frame().rename(columns={"x": AWKWARD}))
    table = jaxrobust.summary(posterior, level=0.8, interval="hpd")
    panels = plots.marginals(posterior, level=0.8, ax=axes(4))
    for i, panel in enumerate(panels):
        heights, edges, _ = panel.patches[1].get_data()
        assert_allclose(edges[[0, -1]], [table.lower[i], table.upper[i]])
        assert heights @ np.diff(edges) == pytest.approx(0.8, abs=1e-3)
    assert "oops" in texts(panels[0])
    (panel,) = plots.traces(posterior, var="df", ax=axes())
    assert_allclose([line.get_ydata() for line in panel.lines], posterior.by_chain()["df"])
    with pytest.raises(ValueError, match="4 panels"):
        plots.traces(posterior, ax=axes())


def test_contours_of_scale_and_shape_hold_what_they_claim():
    data = frame()
    posterior = made_up("y ~ x", data)
    left, right = plots.likelihood(posterior, data, ax=axes(2))
    draws = np.c_[posterior.draws["scale"], posterior.draws["df"]]
    for filled, level in zip(right.collections, (0.95, 0.8, 0.5), strict=True):
        inside = Path.contains_points(filled.get_paths()[0], draws)
        assert inside.mean() == pytest.approx(level, abs=0.02)
    r = data.y.to_numpy() - np.c_[np.ones(60), data.x] @ posterior.draws["coef"].mean(axis=0)
    (peak,), edge = left.lines[0].get_xydata(), left.collections[0].get_paths()[0].vertices
    top, *rest = (stats.t.logpdf(r, df, 0, scale).sum() for scale, df in (peak, *edge))
    assert top - min(rest) == pytest.approx(stats.chi2.ppf(0.95, 2) / 2, abs=0.05)


def test_a_fit_follows_dates_and_its_offset_and_leaves_out_dropped_rows():
    data = frame().assign(day=pd.date_range("2020-01-01", periods=60, freq="7D", tz="Asia/Tokyo"))
    data["y"] = 1e-3 * data.y + np.arange(60) + data.k + data.x
    posterior = of_kind("mm", "y ~ day + ns(x, 3) + offset(k)", data)
    formula = dataclasses.replace(
        posterior.formula, required=("x",), num_dropped=1, num_complete=59
    )
    posterior, data.loc[5, "x"] = dataclasses.replace(posterior, formula=formula), np.nan
    dots, curve = plots.fit(posterior, data, ax=axes()).lines
    assert_allclose(dots.get_xdata(), 18262 + 7 * np.delete(np.arange(60), 5))
    held = data.drop(5)[["k", "x"]].median().sum()
    assert_allclose(curve.get_ydata(), (curve.get_xdata() - 18262) / 7 + held, atol=0.01)
    assert_allclose(np.interp(dots.get_xdata(), *curve.get_data()), dots.get_ydata(), atol=0.01)
    assert 5 not in jaxrobust.residuals(posterior, data).to_frame().index


@pytest.mark.parametrize("kind", ["normal", "mm", "quantile"])
def test_residual_pictures_show_the_bulk_beside_a_gross_outlier(kind):
    data = frame(240)
    posterior, data.loc[0, "y"] = of_kind(kind, "y ~ x", data), 1e12
    z = np.atleast_2d(jaxrobust.residuals(posterior, data).standardised)
    z, ax = z[len(z) // 2], plots.qq(posterior, data, level=0.9, ax=axes())
    assert_allclose(ax.lines[1].get_ydata(), np.sort(z), rtol=1e-3)
    least = stats.norm.ppf(1 - np.array([0.95, 0.05]) ** (1 / 240))
    shift = np.median(z) * (kind == "quantile")
    assert_allclose(ends(ax.collections[0], ax.lines[1].get_xdata()[0]), least + shift)
    trend = plots.residual_trend(posterior, data, along="g", ax=axes())
    median = trend.lines[6 if kind == "quantile" else 4].get_ydata()[::3]
    assert_allclose(median, pd.Series(z).groupby(data.g).quantile(0.5, "lower"), atol=1e-3)
    for each in ax, trend, plots.residuals(posterior, data, ax=axes()):
        assert each.texts[0].get_text() == "1 remote row is out of view"
        assert np.abs(each.axis()).max() < 10


def test_replicates_and_statistics_are_drawn_beside_the_data():
    data = frame(240)
    posterior, data.loc[0, "y"] = of_kind("normal", "y ~ x", data), 1e12
    band, observed, _ = (a.get_data() for a in plots.replicates(posterior, data, ax=axes()).patches)
    assert_allclose(observed.values, np.histogram(data.y, observed.edges)[0])
    due = 240 * np.diff(stats.norm.cdf(observed.edges, data.y[1:].mean(), data.y[1:].std()))
    assert np.all((band.baseline <= due) & (due <= band.values + 1))
    check = jaxrobust.predictive_check(KEY, posterior, data)
    ax = plots.predictive_check(check, ax=axes())
    inside = (check.lower <= check.observed) & (check.observed <= check.upper)
    assert [abs(dot.get_xdata()[0]) <= 1 for dot in ax.lines[1:]] == list(inside)
    assert ax.get_title("left") == "Predictive check: 1 of 5 misfit"


def test_a_fit_without_predictors_is_a_bar():
    data = frame()
    posterior = dataclasses.replace(of_kind("mm", "y ~ 1", data), formula=None)
    ax, table = plots.fit(posterior, None, data.y, ax=axes()), jaxrobust.summary(posterior)
    assert_allclose(ends(ax.collections[0], 0.35), [*table.lower, *table.upper], atol=0.01)


def test_coefficients_have_the_summarys_intervals():
    posterior = of_kind("quantile", "y ~ x", frame(20))
    table = jaxrobust.summary(posterior, level=0.9)
    (ax,) = plots.coefficients(posterior, var="x", level=0.9, ax=axes())
    assert_allclose(ax.lines[0].get_xydata(), np.c_[LEVELS, table.median[1::2]])
    assert_allclose(ends(ax.collections[0], 0.5), [table.lower[5], table.upper[5]])
    assert ax.texts[0].get_text() == "too few rows to bound 0.1, 0.9"


def test_curves_of_priors_and_influence():
    df, density = plots.priors(StudentT(prior=dist.Gamma(2, 0.1)), ax=axes()).lines[0].get_data()
    assert_allclose(density, stats.gamma.pdf(df, 2, scale=10), rtol=1e-4)
    z, pull = plots.influence(StudentT(4), ax=axes()).lines[1].get_data()
    assert_allclose(pull, 5 * z / (4 + z**2))


@pytest.mark.slow
def test_groups_contours_and_quantile_fits():
    iris = jaxrobust.datasets.iris()
    groups = jaxrobust.sample_group_medians(KEY, iris, "species")
    ax = plots.regions(groups, iris, "species", columns=[3, "sepal_length"], ax=axes())
    for patch, centre in zip(ax.patches, groups.model.estimate[:, [3, 0]], strict=True):
        assert Path(patch.get_xy()).contains_point(centre)
    beds, by = iris.assign(bed=np.arange(150) % 2), ["species", "bed"]
    ax = plots.regions(jaxrobust.sample_group_medians(KEY, beds, by), beds, by, ax=axes())
    assert [len(dots.get_xdata()) for dots in ax.lines[:6]] == [25] * 6
    x = iris.iloc[:50, :2]
    result = jaxrobust.sample_contours(KEY, x, 0.5, directions=8)
    curve = plots.contours(result, x, ax=axes()).lines[2].get_xydata()
    assert set(map(tuple, curve)) == set(map(tuple, result.estimate[0]))
    two = jaxrobust.sample_quantile(KEY, x, [[0.3, 0], [0, -0.3]])
    assert "u = (0, -0.3)" in texts(plots.regions(two, x, ax=axes()))
    fit = jaxrobust.sample_quantile_formula(KEY, "petal_width ~ petal_length", iris, [0.1, 0.9])
    _, low, high = plots.fit(fit, iris, ax=axes()).lines
    shares = [
        np.mean(iris.petal_width < np.interp(iris.petal_length, *a.get_data())) for a in (low, high)
    ]
    assert_allclose(shares, [0.1, 0.9], atol=0.04)
    assert len(plots.priors(ax=axes()).lines) == 2
