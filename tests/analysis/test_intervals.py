"""Intervals from few rows, against the binomial and Student laws."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
from jaxrobust import confidence_region, credible_region, plots, summary
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.cli.output import Output, Report
from jaxrobust.core import design
from jaxrobust.location.depth import DepthModel
from jaxrobust.location.posterior import LocationModel
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust.quantile_regression.posterior import QuantileRegressionModel
from jaxrobust_kernels.random.measure import RandomMeasure
from posteriors import posterior_of

KEY = jax.random.key(0)
SHARES = (np.arange(4000) + 0.5) / 4000


def ranks(n, level):
    """The exact posterior of a quantile of the rows 1 to n."""
    return 1 + stats.binom.ppf(SHARES, n - 1, level)


def located(draws, n, u, p=2.0):
    model = LocationModel(
        estimate=draws[0],
        estimate_status=np.int32(0),
        u=np.array(u, float),
        num_observations=np.float64(n),
        p=p,
        concentration=0.0,
    )
    return posterior_of(draws, n, model=model)


def column(n, *levels):
    draws = np.stack([ranks(n, level) for level in levels], axis=1)[..., None]
    return located(draws, n, 2 * np.array(levels)[:, None] - 1)


def regression(x, levels, counts=None):
    """Made-up draws, with the rows that stand behind the coefficients of ``x``."""
    x = np.reshape(x, (len(x), -1)) * 1.0
    k, n = x.shape[1] + 1, np.float64(len(x) if counts is None else counts.sum())
    measure = RandomMeasure(None, len(x), counts=counts)
    rows = deciding_rows(design.whiten("x", x, None, True), measure, np.eye(k))
    draws = np.random.default_rng(0).normal(size=(1000, len(levels), k))
    model = QuantileRegressionModel(
        estimate=draws[0],
        estimate_status=np.int32(0),
        levels=np.array(levels),
        num_observations=n,
        intercept=True,
        concentration=0.0,
        deciding_rows=rows[0],
        like_quantile=rows[1],
    )
    return dataclasses.replace(posterior_of(draws, len(x), model=model), draws={"coef": draws})


def assert_untouched(posterior, entries=slice(None)):
    table, (draws,) = summary(posterior), posterior.draws.values()
    own = np.quantile(draws.reshape(len(draws), -1), [0.025, 0.975], axis=0)
    assert_allclose([table.lower[entries], table.upper[entries]], own[:, entries], rtol=1e-12)
    assert not (table.widened | table.unbounded)[entries].any()


@pytest.mark.parametrize("interval", ["equal-tailed", "hpd"])
def test_one_column_is_covered_by_the_binomial_law(interval):
    levels = np.array([0.01, 0.05, 0.1, 0.25, 0.5, 0.8, 0.9, 0.98, 0.99])
    for n in 1, 3, 5, 6, 7, 13, 30, 36, 40, 45, 75, 200, 400, 1000:
        table = summary(column(n, *levels), interval=interval)
        assert_array_equal(table.upper == np.inf, levels**n > 0.025)
        assert_array_equal(table.lower == -np.inf, (1 - levels) ** n > 0.025)
        # The truth lies between rows a and b when from a to b - 1 rows are below it.
        low, high = (stats.binom.cdf(a - 1, n, levels) for a in (table.lower, table.upper))
        assert (high - low > 0.92).all()


def test_just_past_the_limit_it_is_the_order_statistic_interval():
    for n, level in (7, 0.5), (40, 0.9), (400, 0.99), (400, 0.01):
        table, law = summary(column(n, level)), stats.binom(n, level)
        assert (table.lower, table.upper) == (law.ppf(0.025), law.ppf(0.975) + 1)
        assert table.widened


def test_engel_like_data_and_fifty_rows_keep_their_intervals():
    assert_untouched(column(50, 0.1, 0.25, 0.5, 0.75, 0.9))
    income = stats.lognorm(0.45, scale=900).ppf((np.arange(235) + 0.5) / 235)
    assert_untouched(regression(income, [0.1, 0.25, 0.5, 0.75, 0.9]))
    assert_untouched(regression(jaxrobust.datasets.iris().petal_length, [0.1, 0.5, 0.9]))
    draws = np.random.default_rng(0).normal(size=(1000, 2, 2))
    assert_untouched(located(draws, 50, [[0, 0], [0.5, 0]]))


@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize(
    ("m", "level", "ends"), [(1, 0.5, (1, 1)), (3, 0.5, (1, 1)), (8, 0.9, (0, 1)), (8, 0.1, (1, 0))]
)
def test_a_small_category_is_unbounded_and_the_rest_are_not(m, level, ends, others):
    x = np.c_[np.arange(400) < m, np.random.default_rng(1).normal(size=(400, others))]
    table = summary(regression(x, [level]))
    assert_array_equal(np.isinf([table.lower[1], table.upper[1]]), ends)
    assert table.unbounded.sum() == 1
    assert_allclose(table.effective_rows[1], m)


def test_counts_stand_for_repeated_rows():
    x, counts = np.array([0, 0, 1, 1, 3]), np.array([40.0, 3, 2, 9, 1])
    counted, repeated = (
        regression(x, [0.5], counts),
        regression(x.repeat(counts.astype(int)), [0.5]),
    )
    assert_allclose(counted.model.deciding_rows, repeated.model.deciding_rows)


def test_a_model_without_its_design_is_judged_by_its_rows():
    posterior = regression(np.arange(120), [0.5, 0.99])
    model = dataclasses.replace(posterior.model, deciding_rows=None, like_quantile=None)
    assert summary(dataclasses.replace(posterior, model=model)).unbounded.tolist() == [0, 0, 1, 1]


def test_derived_draws_are_judged_by_the_weakest_entry():
    for n, unbounded in (30, True), (1000, False):
        posterior = column(n, 0.5, 0.99)
        spread = {"spread": np.diff(posterior.draws["value"][..., 0])}
        derived = dataclasses.replace(posterior, draws=spread, axes=())
        assert summary(derived).unbounded == unbounded
        assert summary(jaxrobust.difference(derived, derived)).unbounded == unbounded


def test_few_means_get_students_interval():
    rng, n, size = np.random.default_rng(2), 5, 1000
    x = rng.normal(size=(size, n, 2))
    model = FunctionalModel(
        estimate=None,
        estimate_status=None,
        num_observations=np.full(size, float(n)),
        concentration=0.0,
    )
    batch = posterior_of(rng.dirichlet(np.ones(n), (size, 300)) @ x, n, 1, model)
    lower, upper = stats.ttest_1samp(x, 0, axis=1).confidence_interval()
    table = summary(batch)
    assert_allclose(((table.upper - table.lower) / (upper - lower)).mean(), 1, atol=0.02)
    covered = [((a < 0) & (b > 0)).mean() for a, b in [(lower, upper), (table.lower, table.upper)]]
    assert_allclose(*covered, atol=0.015)
    box = confidence_region(batch, kind="box")
    assert_allclose(box.contains([0, 0]).mean(), 0.95, atol=4 * (0.95 * 0.05 / size) ** 0.5)


def test_a_depth_at_the_median_is_covered():
    rng, size, n = np.random.default_rng(3), 400, 50
    signs = rng.normal(size=(size, n, 2))
    signs /= np.linalg.norm(signs, axis=-1, keepdims=True)
    draws = 1 - np.linalg.norm(rng.dirichlet(np.ones(n), (size, 200)) @ signs, axis=-1)
    model = DepthModel(
        estimate=1 - np.linalg.norm(signs.mean(axis=1), axis=-1),
        num_observations=np.full(size, n),
        order=2.0,
        concentration=0.0,
    )
    batch = dataclasses.replace(posterior_of(draws, n, 1, model), draws={"depth": draws})
    assert (summary(batch).upper == 1).mean() > 0.9
    assert confidence_region(batch).contains(1.0).mean() > 0.9


def test_the_depth_of_an_outlier_is_covered():
    rng, size, n = np.random.default_rng(3), 1000, 30
    signs = [3, 1] - rng.normal(size=(size, n, 2))
    signs /= np.linalg.norm(signs, axis=-1, keepdims=True)
    truth = 1 - np.linalg.norm(signs.mean(axis=(0, 1)))
    draws = 1 - np.linalg.norm(rng.dirichlet(np.ones(n), (size, 200)) @ signs, axis=-1)
    model = DepthModel(
        estimate=1 - np.linalg.norm(signs.mean(axis=1), axis=-1),
        num_observations=np.full(size, n),
        order=2.0,
        concentration=0.0,
    )
    table = summary(dataclasses.replace(posterior_of(draws, n, 1, model), draws={"depth": draws}))
    assert 0.92 < ((table.lower < truth) & (truth < table.upper)).mean() < 0.98


@pytest.mark.parametrize("sampler", [jaxrobust.sample_rank, jaxrobust.sample_depth])
def test_a_point_with_few_rows_beyond_it_is_covered(sampler):
    """The draws depend only on how many rows lie below the point, which is binomial."""
    n, truths = 50, np.array([0.001, 0.01, 0.04, 0.08, 0.12, 0.2, 0.92, 0.99])
    posterior = sampler(KEY, np.arange(n), np.arange(n + 1) - 0.5)
    table, chances = summary(posterior), stats.binom.pmf(np.arange(n + 1)[:, None], n, truths)
    truths = 2 * truths - 1 if "rank" in posterior.draws else 1 - abs(2 * truths - 1)
    covered = (table.lower[:, None] <= truths) & (truths <= table.upper[:, None])
    assert (chances * covered).sum(axis=0).min() > 0.92
    wilson = stats.binomtest(0, n).proportion_ci(method="wilson").high
    assert_allclose((table.upper - table.lower)[[0, n]], 2 * wilson, rtol=1e-3)
    assert "only 0 of 50" in table.reasons()[0]
    assert_allclose(jax.jit(summary)(posterior).upper, table.upper, atol=1e-5)
    region = confidence_region(sampler(KEY, np.arange(n), [-1, 12.5]))
    assert region.unbounded.ravel().tolist() == [True, False]
    outside = [sampler(KEY, np.arange(size), [-1, -2]) for size in (n, 10 * n)]
    gap, least = summary(jaxrobust.difference(*outside)), stats.binomtest(0, 10 * n)
    assert_allclose(gap.upper, 2 * wilson, rtol=1e-3)
    assert_allclose(gap.lower, -2 * least.proportion_ci(method="wilson").high, rtol=1e-3)
    ((name, draws),) = posterior.draws.items()
    derived = dataclasses.replace(posterior, draws={name: draws, "some": draws[:, :2]}, axes=())
    assert_allclose(summary(derived).upper[:3], table.upper[:3])
    assert len(summary(dataclasses.replace(derived, draws={name: draws[:, :2]})).upper) == 2


def test_a_difference_is_unbounded_where_either_sample_is():
    small, large = column(30, 0.5, 0.99), column(1000, 0.5, 0.99)
    for pair, infinite in ((small, large), [[0, 0], [0, 1]]), ((large, small), [[0, 1], [0, 0]]):
        table = summary(jaxrobust.difference(*pair))
        assert_array_equal(np.isinf([table.lower, table.upper]), infinite)
    fits = [regression(np.arange(200) < m, [0.5]) for m in (2, 100)]
    assert summary(jaxrobust.difference(*fits)).unbounded.tolist() == [False, True]


@pytest.mark.parametrize("kind", ["ellipsoid", "box"])
def test_a_confidence_region_leaves_unbounded_entries_free(kind):
    draws, u = np.random.default_rng(4).normal(size=(1000, 2, 2)), [[0.98, 0], [0.2, 0]]
    both, rest = located(draws, 60, u), located(draws[:, 1], 60, u[1])
    region, expected = confidence_region(both, kind=kind), confidence_region(rest, kind=kind)
    assert (region.ok, region.volume) == (True, np.inf)
    assert_allclose(region.upper, [[np.inf] * 2, expected.upper])
    assert_allclose(region.semi_axes, [np.inf, np.inf, *expected.semi_axes])
    assert region.contains([[[1e9, -1e9], [0, 0]], [[0, 0], [9, 0]]]).tolist() == [True, False]
    credible = credible_region(both, kind=kind)
    assert credible.contains(draws).sum() == 950
    assert credible.unbounded.tolist() == region.unbounded.tolist() == [[1, 1], [0, 0]]


def test_jit_and_vmap_agree_with_the_host():
    each = [column(n, 0.5, 0.99) for n in (7, 30, 400)]
    each = [dataclasses.replace(posterior, num_rows=0) for posterior in each]
    infer = jax.jit(jax.vmap(lambda posterior: jaxrobust.infer(posterior, regions=())))
    found = infer(jax.tree.map(lambda *a: np.stack(a), *each))
    assert_array_equal(found.upper["value"][..., 0], [summary(a).upper for a in each])
    assert_array_equal(found.lower["value"][..., 0], [summary(a).lower for a in each])
    for posterior in each[0], regression(np.arange(50), [0.9]):
        program = str(jax.make_jaxpr(summary)(posterior))
        assert not any(word in program for word in ("f64", "while", "scan"))


def test_the_table_and_the_command_say_which_and_why(tmp_path, capsys):
    posterior, out = column(30, 0.5, 0.99), tmp_path / "table.csv"
    reason = "no upper bound, as only 0.3 of 30 effective rows lie beyond the quantile"
    assert str(summary(posterior)).endswith(f"0 failed\nvalue[1, 0]: {reason}.")
    Output(tmp_path, False, out, None, 0.95, False).deliver(Report(posterior))
    assert reason in capsys.readouterr().out
    assert pd.read_csv(out).loc[1, ["upper", "note"]].tolist() == [np.inf, reason]
    Output(tmp_path, True, None, None, 0.95, False).deliver(Report(posterior))
    record = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert record["ok"]
    assert [(a["upper"], a.get("unbounded")) for a in record["parameters"]] == [
        (summary(posterior).upper[0], None),
        (None, reason),
    ]


def test_pictures_show_what_is_unbounded():
    x = np.linspace(0, 1, 120)
    ax = plots.fit(regression(x, [0.5, 0.99]), x, x, ax=Figure().subplots())
    assert ax.texts[0].get_text() == "too few rows to bound the 0.99 quantile"
    assert ax.collections[-1].get_paths()[0].vertices[:, 1].max() > ax.get_ylim()[1]
    (ax,) = plots.marginals(column(30, 0.99), ax=Figure().subplots())
    assert ax.get_title("left").endswith("to inf")
    few = located(np.random.default_rng(5).normal(size=(1000, 2)), 3, [0, 0])
    ax = plots.regions(few, np.eye(3, 2), ax=Figure().subplots())
    assert "too few rows" in ax.texts[0].get_text()
    assert not ax.patches


@pytest.mark.parametrize(
    "statistic",
    [lambda x, w: jnp.median(x), lambda x, w: {"mean": w @ x, "most": x.max()}, lambda x, w: 1.0],
)
def test_a_statistic_that_ignores_its_weights_is_refused(statistic):
    def sample(x):
        return jaxrobust.bayesian_bootstrap(KEY, statistic, x)

    for run in sample, jax.jit(sample):
        with pytest.raises(ValueError, match="ignores its weights"):
            run(np.arange(9.0))


@pytest.mark.slow
def test_through_the_samplers():
    rng = np.random.default_rng(6)
    data = pd.DataFrame({"y": rng.normal(size=200), "g": ["b"] * 2 + ["a"] * 198})
    for formula in "y ~ g", "y ~ 0 + g":
        fit = jaxrobust.sample_quantile_formula(KEY, formula, data, 0.5, num_draws=400)
        assert summary(fit).unbounded.tolist() == [False, True]
        assert "too few rows" in plots.fit(fit, data, ax=Figure().subplots()).texts[0].get_text()

    @jax.jit
    @jax.vmap
    def traced(x):
        fit = jaxrobust.sample_quantile_regression(KEY, x, data.y, 0.5, num_draws=400)
        return summary(fit).unbounded, confidence_region(fit).volume

    unbounded, volume = traced(1.0 * (np.arange(200) < np.array([[2], [30]])))
    assert (unbounded.tolist(), np.isinf(volume).tolist()) == ([[0, 1], [0, 0]], [1, 0])

    x = rng.normal(size=(200, 2))
    groups = jaxrobust.sample_group_medians(KEY, x, data.g, num_draws=400)
    assert summary(groups).unbounded.tolist() == [0, 0, 1, 1]
    assert np.isinf(confidence_region(groups).upper).tolist() == [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match="too few rows"):
        jaxrobust.location_test(groups)
    contours = jaxrobust.sample_contours(KEY, x[:30], [0.5, 0.9], directions=4, num_draws=400)
    assert (
        contours.unbounded.tolist() == np.isinf(contours.outer).any(axis=(1, 2)).tolist() == [0, 1]
    )
    assert "radius 0.9" in plots.contours(contours, ax=Figure().subplots()).texts[0].get_text()


@pytest.mark.slow
def test_unequal_clusters_are_worth_fewer():
    def rows(clusters):
        fit = jaxrobust.bayesian_bootstrap(KEY, jnp.dot, np.arange(12.0), clusters=clusters)
        return summary(fit).effective_rows

    for run in rows, jax.jit(rows):
        assert_allclose(run(np.repeat([0, 1, 2, 3], [1, 2, 3, 6])), 12**2 / 50, rtol=1e-6)
