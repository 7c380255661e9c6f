"""Groups from several columns, and affine-equivariant medians by group."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, difference, location_test, sample_group_medians
from optional import polars as pl

KEY = jax.random.key(0)
BY, SIZES = ["site", "year"], ["v", "w"]
LABELS = "a, 9", "a, 10", "b, 10"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(range(3), (14, 30, 23)))
    frame = pd.DataFrame(rng.normal(size=(len(codes), 2)) + codes[:, None], columns=SIZES)
    return frame.assign(site=np.array([*"aab"])[codes], year=np.array([9, 10, 10])[codes])


def test_each_combination_that_occurs_is_a_group(table):
    expected = [
        oracle.solve(rows, np.ones((1, len(rows))))[0] for _, rows in table.groupby(BY)[SIZES]
    ]
    for x, groups in (table, BY), (pl.from_pandas(table), BY), (table[SIZES], table[BY]):
        posterior = sample_group_medians(KEY, x, groups, num_draws=200)
        assert posterior.variables()["median"].axes[0].labels == LABELS
        assert_allclose(posterior.model.estimate, expected, atol=1e-4)
    for between in (("b", 10), ("a", 9)), ("b, 10", "a, 9"):
        gap = difference(posterior, between=between).model.estimate
        assert_allclose(gap, expected[2] - expected[0], atol=1e-4)


def test_unlike_spreads_suggest_affine(table):
    with pytest.warns(ReliabilityWarning, match="'w' is .* 'v' only .* affine=True"):
        sample_group_medians(KEY, table.assign(w=200 * table.w), BY, num_draws=200)
    # Neither a gap between the groups nor an outlier is a spread.
    far = table.w + 1e3 * table.year + 1e5 * (table.index == 0)
    sample_group_medians(KEY, table.assign(w=far), BY, num_draws=200)


def test_bad_groups_are_refused_by_cause(table):
    gap = table.assign(year=table.year.mask(table.index == 4))
    alike = table.assign(site=["a, b", "a"] * 33 + ["a"], year=["c", "b, c"] * 33 + ["c"])
    for x, groups, affine, message in (
        (table, ["site", "month"], False, "no column 'month'"),
        (gap, BY, False, "missing in row 4"),
        (alike, BY, False, "print alike"),
        (table.sort_values("year")[11:], BY, True, "at least 4 rows .* 'a, 9' has 3"),
        (table, BY, [0, 1, 2], "True or False"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            sample_group_medians(KEY, x, groups, affine=affine)


@pytest.mark.slow
def test_affine_medians_are_those_of_each_group_in_its_own_axes(table):
    grams = table.assign(w=1e3 * table.w)
    posterior = sample_group_medians(KEY, grams, BY, affine=True, num_draws=200)
    for g, (_, rows) in enumerate(grams.groupby(BY)[SIZES]):
        subset = posterior.model.subset[g]
        base, *ends = rows.loc[subset].to_numpy()
        edges = np.array(ends) - base
        weights = jaxrobust.draw_weights(jax.random.fold_in(KEY, g), len(rows), range(5))
        weights = np.asarray(weights, float) * ~rows.index.isin(subset)[None]
        expected = oracle.solve((rows.to_numpy() - base) @ np.linalg.inv(edges), weights)
        found = (posterior.draws["median"][:5, g] - base) @ np.linalg.inv(edges)
        assert_allclose(found, expected, atol=1e-3)
    flat = table.assign(v=table.v.where(table.year == 10, 1))
    with pytest.raises(ValueError, match=r"In group 'a, 9'.* column 0 is constant"):
        sample_group_medians(KEY, flat, BY, affine=True, num_draws=200)


@pytest.mark.slow
def test_affine_groups_match_separate_fits_and_compose_with_jit(table):
    x, codes = table[SIZES].to_numpy(), table.groupby(BY).ngroup().to_numpy()

    def fit(x, codes):
        return sample_group_medians(KEY, x, codes, affine=True, num_draws=200, num_groups=3)

    eager = fit(x, codes)
    for g in range(3):
        alone = jaxrobust.sample_median(
            jax.random.fold_in(KEY, g), x[codes == g], affine=True, num_draws=200
        )
        assert_allclose(eager.draws["median"][:, g], alone.draws["median"], atol=1e-3)
    for traced in jax.jit(lambda x: fit(x, codes))(x), jax.jit(fit)(x, codes):
        assert_array_equal(codes[traced.model.subset].T, [range(3)] * 3)
        assert_allclose(traced.model.estimate, eager.model.estimate, atol=1e-3)
    rescaled = location_test(fit(x * [1, 1e4], codes))
    assert_allclose(rescaled.statistic, location_test(eager).statistic, rtol=1e-2)


@pytest.mark.slow
def test_many_small_groups_of_quantiles_solve_their_own_weights():
    rng, u = np.random.default_rng(1), np.array([0.3, 0])
    codes = rng.permutation(np.repeat(range(37), rng.integers(8, 20, 37)))
    x = rng.normal(size=(len(codes), 2)) + 1e9 * codes[:, None]
    posterior = jaxrobust.sample_group_quantiles(KEY, x, codes, u, num_draws=20)
    assert posterior.ok.all()
    for g in 0, 15, 16, 36:
        rows = x[codes == g] - 1e9 * g
        weights = jaxrobust.draw_weights(jax.random.fold_in(KEY, g), len(rows), range(5))
        expected = oracle.solve(rows, np.asarray(weights, float), u)
        assert_allclose(posterior.draws["quantile"][:5, g] - 1e9 * g, expected, atol=1e-3)
