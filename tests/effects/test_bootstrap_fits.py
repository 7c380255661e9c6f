"""What follows a quantile or MM regression, whose few rows can widen or unbound an interval."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxrobust as jr
from jaxrobust.core import design
from jaxrobust.mm.loadings import leverage_of, leverages
from jaxrobust.quantile_regression.loadings import least_rows, loading_moments
from jaxrobust_kernels.random.measure import RandomMeasure

KEY = jax.random.key(0)
LEVELS = [0.25, 0.5, 0.9]


def sample(seed=0, spread=0.0, n=150):
    rng = np.random.default_rng(seed)
    x, g = rng.uniform(0, 2, n), np.where(np.arange(n) < n // 8, "rare", "main")
    y = x + (1 + spread * x) * rng.normal(size=n)
    return pd.DataFrame({"x": x, "g": g, "z": rng.normal(size=n), "y": y})


def fit(formula, data, levels=LEVELS, key=KEY, **options):
    return jr.sample_quantile_formula(key, formula, data, levels, num_draws=200, **options)


@pytest.fixture(scope="module")
def quantiles():
    return fit("y ~ x + g + z", sample())


def test_fitted_quantiles_have_the_intervals_of_summary(quantiles):
    new = pd.DataFrame({"x": [0.5, -1], "g": ["main", "rare"], "z": 0}, index=["a", "b"])
    rows = np.array([[1, 0.5, 0, 0], [1, -1, 1, 0]])
    table = jr.predictions(KEY, quantiles, new)
    expected = jr.summary(quantiles.map(lambda draw: rows @ draw["coef"].T))
    found = table[["fitted", "lower", "upper"]].T
    np.testing.assert_allclose(found, [expected.median, expected.lower, expected.upper], 1e-9)
    assert list(table.note) == [reason or "" for reason in expected.reasons()]
    assert list(zip(table.index, table.level, strict=True))[2:4] == [("a", 0.9), ("b", 0.25)]
    assert list(np.isinf(table.upper)) == [False] * 5 + [True]


@pytest.mark.slow
def test_an_mm_result_is_widened_for_the_rows_that_decide_it_alone(tmp_path):
    data = sample().assign(x=lambda d: np.exp(1.5 * d.z))
    posterior = jr.sample_formula(KEY, "y ~ ns(x, 3)", data, method="mm", num_draws=200)
    jr.save(posterior, tmp_path / "fit.nc")
    posterior, new = jr.load(tmp_path / "fit.nc"), pd.DataFrame({"x": [1, data.x.max()]})
    table = jr.predictions(KEY, posterior, new)
    drawn = np.quantile(jr.predict(KEY, posterior, new), [0.025, 0.975], axis=0)
    np.testing.assert_allclose(table.loc[0, ["lower", "upper"]].astype(float), drawn[:, 0])
    assert table.lower[1] < drawn[0, 1] < drawn[1, 1] < table.upper[1]
    near, far = (jr.contrast(posterior, data, "x", between=(a, 0.3)) for a in new.x)
    jr.save(near, tmp_path / "near.nc")
    rows = [jr.summary(a).effective_rows[0] for a in (jr.load(tmp_path / "near.nc"), far)]
    assert rows[0] > 4 * rows[1]
    assert jr.location_test(near).ok
    with pytest.raises(TypeError, match="must be that of a regression"):
        jr.predictions(KEY, near, new)


@pytest.mark.slow
def test_an_mm_contrast_that_is_a_coefficient_has_its_interval():
    data = sample(n=32)
    posterior = jr.sample_formula(KEY, "y ~ x + g + z", data, method="mm", num_draws=200)
    own = jr.summary(posterior).to_frame()[2:3]
    for call in jr.contrast, lambda p, *a: jax.jit(lambda p: jr.contrast(p, *a))(p):
        table = jr.summary(call(posterior, data, "g")).to_frame()
        columns = ["estimate", "2.5%", "97.5%"]
        np.testing.assert_allclose(table[columns], own[columns], 1e-3)
        assert table.note.iloc[0] == own.note.iloc[0]


@pytest.mark.parametrize("clustered", [False, True])
def test_the_leverage_of_an_mm_combination_is_that_of_its_shares(clustered):
    rng = np.random.default_rng(0)
    x, mixing, new = (rng.normal(size=(n, 3)) for n in (40, 3, 5))
    u, counts = rng.uniform(-5, 5, 40), rng.integers(0, 4, 40)
    clusters = np.arange(40) // 4 if clustered else None
    own, moments = leverages(x, u, RandomMeasure(None, 40, None, counts, clusters), mixing)
    rows, new = np.arange(40).repeat(counts), np.vstack([np.eye(3), new])
    parts = ((x @ mixing @ new.T) * (1 - (u[:, None] / 4.685061) ** 2).clip(0))[rows] ** 2
    parts = pd.DataFrame(parts).groupby(clusters[rows]).sum() if clustered else parts
    expected = (parts**2).sum(axis=0) / parts.sum(axis=0) ** 2
    np.testing.assert_allclose(leverage_of(moments, 1e100 * new), expected)
    np.testing.assert_allclose(own, expected[:3])


def band_at_the_right(posterior, data):
    vertices = jr.plots.fit(posterior, data, ax=Figure().subplots()).collections[0].get_paths()[0]
    return np.unique(vertices.vertices[vertices.vertices[:, 0] == data.x.max(), 1])


def test_a_picture_counts_the_rows_behind_each_fitted_quantile():
    """At x = 0 the fitted value is the intercept of a fit whose first category is the main one."""
    data = sample().assign(
        x=lambda d: d.x - d.x.max(), g=lambda d: d.g.where(d.index % 9 == 0, "main")
    )
    table = jr.summary(fit("y ~ x + g", data, 0.9))
    assert np.isinf(table.upper[2])
    for each in data, data.replace("rare", "a rare one"):
        band = band_at_the_right(fit("y ~ x + g", each, 0.9), each)
        np.testing.assert_allclose(band, [table.lower[0], table.upper[0]], rtol=1e-4)


def test_the_band_of_an_mm_fit_is_the_same_from_its_rows_as_from_its_moments():
    data = sample(n=20)[["x", "y"]]
    posterior = jr.sample_formula(KEY, "y ~ x", data, method="mm", num_draws=200)
    bare = dataclasses.replace(posterior, model=dataclasses.replace(posterior.model, moments=None))
    (expected,) = jr.predictions(KEY, posterior, data.nlargest(1, "x"))[
        ["lower", "upper"]
    ].to_numpy()
    for each in posterior, bare:
        np.testing.assert_allclose(band_at_the_right(each, data), expected, rtol=1e-4)


def test_a_picture_shows_a_fit_that_is_too_coarse_for_a_table():
    x, y = (jax.numpy.asarray(sample()[a].to_numpy(), "float32") for a in "xy")
    posterior = jr.sample_mm_regression(KEY, x + 5e4, y, num_draws=200)
    with pytest.warns(jr.ReliabilityWarning, match="too coarse"):
        jr.predictions(KEY, posterior, x + 5e4)
    at, curve = jr.plots.fit(posterior, x + 5e4, y, ax=Figure().subplots()).lines[-1].get_data()
    np.testing.assert_allclose(curve, at - 5e4, atol=0.5)


def test_a_contrast_keeps_its_levels_estimate_and_bounds_in_a_file(quantiles, tmp_path):
    jr.save(jr.contrast(quantiles, sample(), "g"), tmp_path / "contrast.nc")
    table = jr.summary(jr.load(tmp_path / "contrast.nc")).to_frame()
    own = jr.summary(quantiles).to_frame()[2::4]
    assert table.index[2] == "difference[0.9, g: rare - main]"
    np.testing.assert_allclose(table.estimate, quantiles.model.estimate[:, 2])
    np.testing.assert_allclose(table[["2.5%", "97.5%"]], own[["2.5%", "97.5%"]])
    assert set(quantiles.to_arviz(sample())["observed_data"]) == {"y"}


def test_a_coefficient_that_rests_on_remote_rows_leaves_the_rest_of_a_curve_bounded(tmp_path):
    data = sample().assign(x=lambda d: np.exp(d.z))
    posterior = fit("y ~ ns(x, 3)", data)
    assert jr.summary(posterior).unbounded[-1]
    new = pd.DataFrame({"x": [0.5, 1.5, data.x.max()]})
    table = jr.predictions(KEY, posterior, new).query("level == 0.9")
    assert list(np.isinf(table.upper - table.lower)) == [False, False, True]
    drawn = np.quantile(jr.predict(KEY, posterior, new)[:, 2, :2], [0.03, 0.97], axis=0)
    assert ((table.lower[:2] <= drawn[0]) & (drawn[1] <= table.upper[:2])).all()
    jr.save(jr.contrast(posterior, data, "x", between=(1.5, 0.5)), tmp_path / "near.nc")
    assert not jr.summary(near := jr.load(tmp_path / "near.nc")).unbounded.any()
    assert jr.location_test(near).ok
    far = jr.contrast(posterior, data, "x", between=(data.x.max(), 0.5))
    assert jr.summary(far).unbounded[2]
    # Other rows say nothing of those behind the fit.
    other = jr.contrast(posterior, pd.concat([data] * 20), "x", between=(data.x.max(), 0.5))
    assert jr.summary(other).unbounded[2]


@pytest.mark.parametrize("clustered", [False, True])
def test_the_least_rows_behind_a_fitted_value_are_those_of_its_loadings(clustered):
    rng, new = np.random.default_rng(0), np.array([[1, 1e6 + 0.3], [1, 1e6 - 4]])
    x, weights, counts = rng.normal(size=40), rng.uniform(1, 3, 40), rng.integers(0, 4, 40)
    clusters = np.arange(40) // 4 if clustered else None
    measure = RandomMeasure(None, 40, weights, counts, clusters)
    moments = loading_moments(design.whiten("x", 1e6 + x[:, None], None, True), measure)
    rows = np.arange(40).repeat(counts)
    table, w = np.c_[np.ones(40), x][rows], weights[rows, None]
    a = w * table @ np.linalg.solve(table.T @ (w * table), (new - [0, 1e6]).T)
    a = pd.DataFrame(a).groupby(clusters[rows]).sum() if clustered else a
    np.testing.assert_allclose(least_rows(moments, new), 1 / (a**2).sum(axis=0), 1e-6)


def test_a_failed_estimate_is_not_shown_or_tested(quantiles):
    model = dataclasses.replace(quantiles.model, estimate_status=np.int32([0, 1, 0]))
    failed = dataclasses.replace(quantiles, model=model)
    assert np.isnan(jr.summary(jr.contrast(failed, sample(), "x")).estimate).all()
    with pytest.warns(jr.ReliabilityWarning):
        assert not jr.equal_slopes(failed).ok


def test_equal_slopes_is_walds_test(quantiles):
    gaps, estimate = (
        np.diff(a[..., 1]) for a in (quantiles.draws["coef"], quantiles.model.estimate)
    )
    wald = estimate @ np.linalg.solve(np.cov(gaps.T), estimate)
    test = jr.equal_slopes(quantiles, joint=False)["x"]
    assert test.statistic == pytest.approx(wald)
    centred = gaps - gaps.mean(axis=0)
    drawn = (centred * np.linalg.solve(np.cov(gaps.T), centred.T).T).sum(axis=1) >= wald
    hotelling = stats.f.sf(wald / 2 * 198 / 199, 2, 198)
    assert test.p_value == pytest.approx(max(hotelling, drawn.mean()), rel=1e-3)
    assert "the slope of x is equal at levels 0.25, 0.5 and 0.9" in str(test)
    assert jr.equal_slopes(quantiles).df == 5  # The rare category has no bound at 0.9.
    assert jr.equal_slopes(fit("y ~ x + g + z", sample(spread=3)), coef="x").p_value < 1e-3
    for options, message in ({"coef": "intercept"}, "must name slopes"), ({"level": 2}, "level"):
        with pytest.raises(ValueError, match=message):
            jr.equal_slopes(quantiles, **options)


def test_slopes_that_differ_by_the_rounding_of_decimals_are_equal():
    x = np.eye(4)[np.arange(150) % 4, 1:]
    y = (x @ [1, 2, 7] + np.arange(150) % 3 * 3 + 1) / 10
    posterior = jr.sample_quantile_regression(KEY, x, y, [0.11, 0.12, 0.89], num_draws=200)
    assert 0 < np.ptp(posterior.model.estimate[:, 1:], axis=0).max() < 1e-13
    assert jr.equal_slopes(posterior).p_value == 1


@pytest.mark.slow
def test_an_intercept_hidden_in_dummies_is_left_free():
    data, levels = sample(), [0.31, 0.52, 0.69]  # At these the sample has one best fit.
    plain, hidden = (jr.equal_slopes(fit(f"y ~ {a} + g + x + z", data, levels)) for a in (1, 0))
    assert (hidden.df, hidden.statistic) == (6, pytest.approx(plain.statistic, rel=1e-4))
    traced = jax.jit(jr.equal_slopes)(fit("y ~ 0 + g + x + z", data, levels))
    assert (traced.df, traced.p_value) == (6, pytest.approx(plain.p_value, abs=1e-3))
    powers = jr.equal_slopes(fit("y ~ 0 + x + I(x**2) + I(x**3) + z", data, levels))
    assert powers.df == 8


@pytest.mark.slow
def test_equal_slopes_holds_its_size_when_whole_numbers_tie():
    def p_value(seed):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        x = rng.integers(0, 2, (150, 1))
        y = x[:, 0] + rng.normal(size=150).round()
        posterior = jr.sample_quantile_regression(key, x, y, [0.28, 0.5, 0.72], num_draws=200)
        return jr.equal_slopes(posterior).p_value

    rejected = np.mean([p_value(seed) < 0.2 for seed in range(100)])
    assert rejected < 0.2 + 2 * np.sqrt(0.16 / 100)
