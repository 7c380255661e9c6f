"""Medians by group, differences and tests."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status, difference, location_test, sample_group_medians
from jaxrobust.bootstrap import driver
from jaxrobust.bootstrap.groups import _layouts
from jaxrobust_kernels import programs
from posteriors import bootstrap_means, posterior_of, spatial_medians
from samples import student

KEY = jax.random.key(0)
SIZES, OFFSETS = (14, 30, 23), np.array([0, 1e9, 0.5])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(range(3), SIZES))
    frame = pandas.DataFrame(student(rng, len(codes), 2) + OFFSETS[codes, None], columns=["v", "w"])
    return frame.assign(site=np.array(["a", "b", "c"])[codes])


@pytest.fixture(scope="module")
def grouped(table):
    before = set(programs._kept)
    posterior = sample_group_medians(KEY, table, "site", num_draws=200)
    made = [
        signature for signature in set(programs._kept) - before if signature[0] is driver._solve
    ]
    assert len(made) <= 1, "the groups must share one program"
    return posterior


def assert_solves_each_group(posterior, rows, codes, atol=1e-3):
    for g in range(codes.max() + 1):
        x = rows[codes == g]
        weights = jaxrobust.draw_weights(jax.random.fold_in(KEY, g), len(x), range(5))
        expected = oracle.solve(x - x[0], np.asarray(weights, float)) + x[0]
        assert_allclose(posterior.draws["median"][:5, g], expected, rtol=0, atol=atol)


def test_each_group_is_solved_under_its_own_weights_with_all_its_digits(table, grouped):
    codes = np.unique(table.site, return_inverse=True)[1]
    assert_solves_each_group(grouped, table[["v", "w"]].to_numpy(), codes)
    assert_array_equal(grouped.model.num_observations, SIZES)
    assert jaxrobust.summary(grouped).labels[3] == "median[b, w]"
    assert grouped.ok.all()


def test_a_difference_of_groups(grouped):
    gap, draws = difference(grouped, between=("c", "a")), grouped.draws["median"]
    assert_array_equal(gap.draws["difference"], draws[:, 2] - draws[:, 0])
    assert_array_equal(gap.model.estimate, grouped.model.estimate[2] - grouped.model.estimate[0])
    assert_array_equal(gap.model.num_observations, [23, 14])
    assert jaxrobust.summary(gap).labels == ("difference[v]", "difference[w]")
    test = location_test(grouped)
    assert test.df == 4
    assert test.p_value < 1e-20
    assert jaxrobust.confidence_region(grouped).contains(OFFSETS[:, None] * np.ones(2))


def test_padding_is_bounded_and_sizes_are_few():
    sizes = np.concatenate([[10**6, 3 * 10**5], np.arange(1, 2000)])
    buckets = [members for members, *_ in _layouts(sizes, 4000 * 6e-9, traced=False)]
    assert sorted(np.concatenate(buckets)) == list(range(len(sizes)))
    assert sum(len(b) * sizes[b].max() for b in buckets) < 2 * sizes.sum()
    assert len(buckets) <= 8


def test_posteriors_from_one_key_are_subtracted_as_independent():
    draws = np.random.default_rng(1).normal(size=(4000, 2))
    gap = difference(posterior_of(draws + 3), posterior_of(draws)).draws["difference"]
    assert_allclose(gap.mean(axis=0), 3)
    assert_allclose(gap.var(axis=0), 2, rtol=0.1)


def test_one_column_gives_welchs_test():
    rng, size = np.random.default_rng(2), 400_000
    for n, m, ratio in (8, 40, 10.0), (30, 30, 1.0):
        a = posterior_of(ratio * rng.uniform(-1, 1, size) * math.sqrt(3), n)
        b = posterior_of(rng.uniform(-1, 1, size) * math.sqrt(3), m)
        null = 3 * math.hypot(ratio, 1)
        # The Bayesian bootstrap's variance of a mean is s^2 (n - 1) / (n (n + 1)).
        first, second = (math.sqrt(i * (i + 1) / (i - 1)) for i in (n, m))
        welch = stats.ttest_ind_from_stats(null, ratio * first, n, 0, second, m, equal_var=False)
        test = location_test(a, b, null=null)
        assert_allclose(test.statistic, 9, rtol=0.01)
        assert_allclose(test.p_value, welch.pvalue, rtol=0.04)


@pytest.mark.parametrize("n", [12, 200])
def test_the_p_value_is_the_level_at_which_the_region_reaches_the_null(n):
    posterior = spatial_medians(student(np.random.default_rng(3), 2000, 2), n)
    for null in [1, 0], [2, 2], [0, -5]:
        p = float(location_test(posterior, null=null).p_value)
        assert jaxrobust.confidence_region(posterior, level=1 - 0.97 * p).contains(null)
        assert not jaxrobust.confidence_region(posterior, level=1 - 1.03 * p).contains(null)


def test_several_unequal_samples_of_means_keep_the_size_in_any_order():
    rng, size = np.random.default_rng(4), 1000
    samples = [
        posterior_of(scale * bootstrap_means(rng, size, n, 3, 100), n, batch=1)
        for n, scale in [(10, 3), (20, 1), (40, 1)]
    ]
    test = location_test(*samples)
    assert (test.df == 6).all()
    assert 0.015 < (test.p_value < 0.05).mean() < 0.05 + 3 * math.sqrt(0.05 * 0.95 / size)
    assert np.corrcoef(test.p_value, location_test(*samples[::-1]).p_value)[0, 1] > 0.95


def test_a_constant_column_is_left_out_unless_it_differs():
    a, b = np.random.default_rng(5).normal(size=(2, 1000, 3)) * [1, 1, 0]
    first, second = a + 2, b + np.arange(3)
    flat = location_test(spatial_medians(first, 20), spatial_medians(second, 30))
    plain = location_test(spatial_medians(first[:, :2], 20), spatial_medians(second[:, :2], 30))
    assert flat.df == 2
    assert_allclose(flat.p_value, plain.p_value, rtol=1e-3)
    assert location_test(spatial_medians(a, 20), spatial_medians(b + 1e-6, 30)).p_value < 1e-20


def test_a_failed_sample_gives_no_p_value():
    a, b = np.random.default_rng(6).normal(size=(2, 100, 2))
    b[3] = np.nan
    with pytest.warns(ReliabilityWarning, match="INVALID_INPUT"):
        test = location_test(posterior_of(a), posterior_of(b))
    assert np.isnan(test.p_value)
    assert not test.ok


def test_bad_groups_are_refused(table):
    x, site = table[["v", "w"]], table.site
    for groups, options, message in (
        ("place", {}, "no column 'place'"),
        (site[1:], {}, "one label per row"),
        (site.mask(site.index == 4), {}, "missing in row 4"),
        (site[::-1], {}, "another order"),
        ([1, "1"] * 33 + [2], {}, "print alike"),
        (site, {"num_groups": 2}, "holds 3 labels"),
        (site, {"counts": site != "b"}, "all zero in group 'b'"),
    ):
        with pytest.raises(ValueError, match=message):
            sample_group_medians(KEY, x, groups, **options)
    with pytest.raises(TypeError, match="num_groups"):
        jax.jit(lambda g: sample_group_medians(KEY, x, g))(np.zeros(len(x), int))


def test_bad_comparisons_are_refused(grouped):
    draws = np.random.default_rng(7).normal(size=(200, 2))
    one, gap = posterior_of(draws), difference(grouped, between=("a", "c"))
    for call, message in (
        (lambda: difference(grouped), "between must name two"),
        (lambda: difference(grouped, between=("a", "a")), "between must name two"),
        (lambda: difference(grouped, between="ab"), "between must name two"),
        (lambda: difference(one), "no groups"),
        (lambda: difference(one, grouped), "one sample"),
        (lambda: difference(one, posterior_of(draws[:, :1])), "shape of draws"),
        (lambda: difference(one, spatial_medians(draws, 9)), "kind of model"),
        (lambda: location_test(grouped, null=[0, 0]), "one or two samples"),
        (lambda: location_test(one, null=[0, 0, 0]), "shape of a draw"),
        (lambda: location_test(gap, null=pandas.Series({"w": 0, "v": 1})), "reindex"),
        (lambda: location_test(one, null=[0, np.inf]), "not finite"),
        (lambda: location_test(one, posterior_of(draws, 3)), "number 1 has 3 observations"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="null="):
        location_test(one, [0, 0])


@pytest.mark.slow
def test_the_whole_analysis_composes_with_jit_and_vmap():
    rng = np.random.default_rng(8)
    codes = rng.permutation(np.repeat(range(3), SIZES))
    tables = np.stack([student(rng, len(codes), 2) for _ in range(3)])
    tables[2, 5] = np.nan

    def analyse(x):
        posterior = sample_group_medians(KEY, x, codes, num_draws=200)
        return posterior, location_test(posterior)

    posteriors, tests = jax.jit(jax.vmap(analyse))(jnp.asarray(tables))
    assert tests.status.tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT]
    assert_solves_each_group(jax.tree.map(lambda a: a[1], posteriors), tables[1], codes)
    assert_allclose(tests.p_value[:2], [analyse(x)[1].p_value for x in tables[:2]], rtol=1e-2)
    assert difference(posteriors, between=(0, 2)).draws["difference"].shape == (3, 200, 2)


@pytest.mark.slow
def test_traced_labels_and_counts():
    rng = np.random.default_rng(9)
    x, counts = student(rng, 40, 1), rng.integers(1, 4, 40)
    labels = np.stack([np.arange(40) % 2, np.arange(40) % 3, np.zeros(40, int)])
    run = jax.vmap(lambda g: sample_group_medians(KEY, x, g, counts=counts, num_groups=2))
    posteriors = run(labels)
    assert posteriors.ok.all(axis=1).tolist() == [True, False, False]
    expected = [np.median(x[g::2].repeat(counts[g::2])) for g in (0, 1)]
    assert_allclose(posteriors.model.estimate[0, :, 0], expected, atol=1e-6)


@pytest.mark.slow
def test_a_traced_key_does_not_hide_that_host_data_lose_their_digits():
    x, codes = 1e9 + student(np.random.default_rng(10), 40, 1), np.arange(40) % 2
    posterior = jax.jit(lambda key: sample_group_medians(key, x, codes, num_draws=50))(KEY)
    assert (posterior.status == Status.LOW_PRECISION).all()


@pytest.mark.slow
def test_size_and_power_with_unequal_sizes_and_spreads():
    rng, size = np.random.default_rng(11), 300
    codes, p_values = np.repeat(range(3), SIZES), []
    for key in jax.random.split(KEY, size):
        x = student(rng, len(codes), 2) * np.array([2, 1, 1])[codes, None]
        posterior = sample_group_medians(key, x, codes, num_draws=200)
        gap = difference(posterior, between=(1, 2))
        p_values.append([location_test(posterior).p_value, location_test(gap, null=[2, 0]).p_value])
    null, shifted = np.transpose(p_values)
    assert 0.01 < (null < 0.05).mean() < 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / size)
    assert (shifted < 0.05).mean() > 0.9


def test_a_host_posterior_can_be_closed_over():
    posterior = posterior_of(np.random.default_rng(0).normal(size=(1000, 2)))

    def judge(point):
        distance = jaxrobust.confidence_region(posterior).distance(point)
        return distance, location_test(posterior, null=point).p_value

    assert_allclose(jax.jit(judge)(jnp.ones(2)), judge(np.ones(2)), rtol=1e-4)


def test_a_difference_of_booleans_can_be_negative():
    never, always = (posterior_of(np.full(100, value)) for value in (False, True))
    assert_array_equal(difference(never, always).draws["difference"], -1)
