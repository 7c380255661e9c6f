"""Statistics and minimizers that rest on a small subgroup get that subgroup's interval."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
from jaxrobust import bayesian_bootstrap, confidence_region, sample_minimizer, summary

KEY = jax.random.key(0)
N = 60
Y = np.random.default_rng(0).normal(size=N)


def means(rows, weights):
    y, chosen = rows
    inside, outside = ((weights @ (y * a)) / (weights @ a) for a in (chosen, ~chosen))
    return {"all": weights @ y, "contrast": inside - outside, "inside": inside}


def squares(params, row):
    y, chosen = row
    return (y - params["base"] - params["contrast"] * chosen) ** 2


def fit(m, y=Y, **options):
    return bayesian_bootstrap(KEY, means, (y, np.arange(len(y)) < m), **options)


@pytest.mark.parametrize("m", [2, 4, 10])
def test_a_subgroups_mean_is_widened_as_if_it_were_alone(m):
    table = summary(fit(m))
    assert_allclose(table.effective_rows[[0, 2]], [N, m], rtol=1e-6)
    assert_allclose(table.effective_rows[1], m, rtol=0.15)
    assert_array_equal(table.widened, [False, True, True])
    student = 2 * stats.t.ppf(0.975, m - 1) * stats.sem(Y[:m])
    assert 0.8 < (table.upper[2] - table.lower[2]) / student < 1.2


def test_one_row_bounds_nothing_but_the_rest_is_untouched():
    posterior = fit(1)
    table = summary(posterior)
    assert_array_equal(table.unbounded, [False, True, True])
    own = np.quantile(posterior.draws["all"], [0.025, 0.975])
    assert_allclose([table.lower[0], table.upper[0]], own)
    assert confidence_region(posterior, var="contrast").contains(1e6)
    derived = dataclasses.replace(posterior, draws={"twice": 2 * posterior.draws["inside"]})
    assert summary(derived).unbounded.all()


@pytest.mark.parametrize("m", [1, 3, 8])
def test_a_dummy_in_a_loss_has_satterthwaites_degrees_of_freedom(m):
    start = {"base": 0.0, "contrast": 0.0}
    table = summary(sample_minimizer(KEY, squares, start, (Y, np.arange(N) < m), num_draws=200))
    loadings = np.where(np.arange(N) < m, 1 / m, -1 / (N - m))
    expected = (loadings**2).sum() ** 2 / (loadings**4).sum()
    assert_allclose(table.effective_rows, [N, expected], rtol=0.01)  # The Hessian is damped.
    assert_array_equal(table.unbounded, [False, m == 1])


def test_a_subgroup_that_recurs_in_many_rows_is_counted_under_jit():
    y = np.random.default_rng(1).normal(size=64 * 8)
    chosen = np.arange(len(y)) % 64 == 0
    table = jax.jit(lambda y: summary(bayesian_bootstrap(KEY, means, (y, chosen))))(y)
    assert table.effective_rows[0] == len(y)
    assert 4 < table.effective_rows[2] < 9


def test_counts_and_clusters_are_the_units():
    counts = np.r_[2, 3, 0, np.full(N - 3, 50)]
    assert_allclose(summary(fit(3, counts=counts)).effective_rows[[0, 2]], [counts.sum(), 5], 0.02)
    assert_allclose(summary(fit(8, clusters=np.arange(N) // 2)).effective_rows[[0, 2]], [30, 4])


def test_quantiles_and_constants_are_not_taken_for_subgroups():
    def statistic(y, weights):
        def median(y):
            order = jnp.argsort(y)
            return y[order][jnp.sum(jnp.cumsum(weights[order]) < 0.5)]

        return median(y), median(y > 0), weights.sum(), weights @ jnp.log(weights)

    y = np.abs(Y) * np.resize([-1, 1], N)  # The tied median turns on one row.
    assert_array_equal(summary(bayesian_bootstrap(KEY, statistic, y)).effective_rows, N)


@pytest.mark.parametrize("kind", ["ellipsoid", "box"])
def test_regions_tests_and_differences_follow(kind, tmp_path):
    posterior = fit(3)
    half = stats.t.ppf(0.975, 2) * stats.sem(Y[:3])
    region = confidence_region(posterior, var="inside", kind=kind)
    assert_allclose((region.upper - region.lower) / 2, half, rtol=0.05)
    test = jaxrobust.location_test(posterior, null=Y[:3].mean() + half, var="inside")
    assert_allclose(test.p_value, 0.05, rtol=0.1)
    difference = jaxrobust.difference(fit(30), posterior, var="inside")
    jaxrobust.save(difference, tmp_path / "fit.nc")
    assert_allclose(summary(jaxrobust.load(tmp_path / "fit.nc")).effective_rows, 3)


@pytest.mark.parametrize(
    ("n", "m", "unbounded"), [(20, 2, True), (200, 8, True), (200, 150, False)]
)
def test_a_small_subgroup_whose_values_agree_is_not_taken_for_certain(n, m, unbounded):
    table = summary(fit(m, np.where(np.arange(n) < m, 1.0, np.resize(Y, n))))
    assert_array_equal(table.unbounded[[0, 2]], [False, unbounded])


@pytest.mark.parametrize("n", [6, 13, 66])
def test_a_correlations_diagonal_stays_one(n):
    def correlation(x, weights):
        d = x - (weights @ x)[None]
        covariance = (d.T * weights[None]) @ d
        sd = jnp.sqrt(jnp.diag(covariance))
        return jnp.diag(covariance / jnp.outer(sd, sd))

    table = summary(bayesian_bootstrap(KEY, correlation, np.resize(Y[:59], (n, 2)), num_draws=50))
    assert_allclose([table.lower, table.upper], 1)


def test_the_last_digit_of_a_cell_of_one_row_fails_no_draw():
    def huber(means, row):
        return optax.huber_loss(row[0] - row[1] @ means, delta=1.345)

    cells = np.eye(5)[np.repeat(np.arange(5), [1, 2, 3, 10, 184])]
    for seed in range(12):
        y = np.random.default_rng(seed).normal(size=200) / 4
        posterior = sample_minimizer(KEY, huber, np.zeros(5), (y, cells), num_draws=50)
        assert posterior.ok.all()
        assert_array_equal(summary(posterior).unbounded, np.arange(5) == 0)


def stepped_quantiles(rows, weights):
    y, chosen = rows
    order = jnp.argsort(y)

    def quantile(weights, level):
        return y[order][jnp.sum(jnp.cumsum(weights[order]) < level * weights.sum())]

    return [
        *(quantile(weights, a) for a in (0.01, 0.5, 0.9, 0.99)),
        quantile(weights * chosen, 0.5),
    ]


@pytest.mark.parametrize("m", [1, 3, 20])
def test_a_quantile_written_as_a_statistic_has_no_end_on_the_last_row(m):
    posterior = bayesian_bootstrap(KEY, stepped_quantiles, (Y, np.arange(N) < m))
    levels, rows = np.array([0.01, 0.5, 0.9, 0.99, 0.5]), np.array([N, N, N, N, m])
    expected = np.array([1 - levels, levels]) ** rows[None] > 0.025
    table = summary(posterior)
    assert_array_equal(np.isinf([table.lower, table.upper]), expected)
    gap = summary(jaxrobust.difference(posterior, posterior, var=table.labels[3]))
    assert_array_equal([gap.lower, gap.upper], [[-np.inf], [np.inf]])


def test_quantiles_of_tied_scores_keep_their_ends():
    scores = np.random.default_rng(2).integers(1, 6, N) * 1.0
    table = summary(bayesian_bootstrap(KEY, stepped_quantiles, (scores, np.arange(N) < 50)))
    assert not table.unbounded.any()
