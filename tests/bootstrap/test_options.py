"""``where``, ``weights``, ``counts`` and ``clusters``, on every sampler."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxrobust
import oracle
from jaxrobust import Status, summary
from samples import student

KEY, N, DRAWS = jax.random.key(0), 30, 40
RNG = np.random.default_rng(0)
X, POINT = student(RNG, N, 2), np.array([0.3, -0.2])
WHERE, WEIGHTS = np.arange(N) % 5 != 0, RNG.uniform(1, 4, N)
CLUSTERS, COUNTS = RNG.permutation(N) // 2, RNG.integers(1, 4, N)
SPOILT = np.where(WHERE[:, None], X, np.resize([np.nan, np.inf, 1e30], (N, 1)))
ALL = {"where": WHERE, "weights": WEIGHTS, "counts": COUNTS, "clusters": CLUSTERS}
slow = pytest.mark.slow


def mean(x, weights):
    return weights @ x


def squares(centre, row):
    return ((row - centre) ** 2).sum()


def check_loss_minimiser(x, weights):
    design, n = np.c_[np.ones(len(x)), x[:, 0]], len(x)
    costs, equalities = np.r_[0, 0, weights, weights], np.c_[design, np.eye(n), -np.eye(n)]
    bounds = [(None, None)] * 2 + [(0, None)] * 2 * n
    return optimize.linprog(costs, A_eq=equalities, b_eq=x[:, 1], bounds=bounds).x[None, :2]


def rank(x, weights):
    return weights @ ((POINT - x) / np.linalg.norm(POINT - x, axis=1, keepdims=True))


def sampler(name, *before, after=(), **fixed):
    function = getattr(jaxrobust, name)
    return lambda x, **options: function(
        KEY, *before, x, *after, num_draws=DRAWS, **fixed, **options
    )


def regression(x, **options):
    return sampler("sample_quantile_regression", after=(x[:, 1], 0.5))(x[:, :1], **options)


# Each sampler, and its draw for given weights by an independent method.
SAMPLERS = {
    "median": (sampler("sample_median"), lambda x, w: oracle.solve(x, w[None])[0]),
    "regression": (regression, check_loss_minimiser),
    "rank": (sampler("sample_rank", after=(POINT,)), rank),
    "statistic": (sampler("bayesian_bootstrap", mean), mean),
    "minimizer": (sampler("sample_minimizer", squares, np.zeros(2)), mean),
}
# The minimizer, which is slow to compile, meets a mask alone in the test of unequal lengths.
CASES = [
    *((name, given) for name in list(SAMPLERS)[:-1] for given in ("where weights", " ".join(ALL))),
    pytest.param("minimizer", " ".join(ALL), marks=slow),
]


def draws_of(posterior):
    return jax.tree.leaves(posterior.draws)[0]


def expected_weights(where=True, weights=1, counts=1, clusters=None):
    """The documented law, from the plain weights of the rows or of the clusters."""
    plain = jaxrobust.draw_weights(KEY, N if clusters is None else clusters.max() + 1, range(5))
    drawn = np.asarray(plain, float)[:, slice(None) if clusters is None else clusters]
    drawn = drawn * where * weights * counts
    return drawn / drawn.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("name", "given"), CASES)
def test_each_draw_solves_the_documented_weights(name, given):
    (sample, solve), options = SAMPLERS[name], {option: ALL[option] for option in given.split()}
    weights, posterior = expected_weights(**options), sample(SPOILT, **options)
    assert_allclose(jaxrobust.draw_weights(KEY, N, range(5), **options), weights, rtol=1e-5)
    assert posterior.ok.all()
    assert_allclose(draws_of(posterior)[:5], [solve(X, w) for w in weights], atol=2e-4)
    masses = WHERE * WEIGHTS * options.get("counts", 1)
    assert_allclose(posterior.model.estimate, solve(X, masses / masses.sum()), atol=2e-4)


def test_what_the_rows_are_worth():
    def worth(**options):
        model = SAMPLERS["statistic"][0](X, **options).model
        return model.num_observations, model.num_effective

    totals = np.bincount(CLUSTERS, WHERE * WEIGHTS * COUNTS)
    assert worth(where=WHERE) == (24, None)
    kish = (COUNTS @ WEIGHTS) ** 2 / (COUNTS @ WEIGHTS**2)
    assert_allclose(worth(weights=1e200 * WEIGHTS, counts=COUNTS)[0], kish)
    assert_allclose(worth(**ALL), [(totals > 0).sum(), totals.sum() ** 2 / (totals**2).sum()])


def test_a_prior_is_set_against_the_effective_number(rank_promotion):
    from numpyro.distributions import Delta

    prior, size = jaxrobust.DirichletProcess(10, Delta(1.0)), 20000
    options = {"weights": 1e-3 * WEIGHTS**3, "prior": prior, "num_draws": size}
    share = jaxrobust.bayesian_bootstrap(KEY, mean, np.zeros(N), **options).draws
    rng, kish = np.random.default_rng(1), (WEIGHTS**3).sum() ** 2 / (WEIGHTS**6).sum()
    rows = rng.exponential(size=(size, N)) @ WEIGHTS**3 * kish / (WEIGHTS**3).sum()
    assert stats.ks_2samp(share, 1 / (1 + rows / rng.gamma(10, size=size))).pvalue > 1e-4


@slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_unequal_lengths_go_under_one_vmap(name):
    (sample, solve), lengths = SAMPLERS[name], np.array([[N], [17], [0], [N]])
    masks = np.arange(N) < lengths
    tables = np.where(masks[..., None], X, np.nan)
    tables[3, 4] = np.nan  # In a row that is kept.
    batch = jax.jit(jax.vmap(lambda x, where: sample(x, where=where)))(tables, masks)
    assert (batch.status[2:] == Status.INVALID_INPUT).all()
    assert np.isnan(draws_of(batch)[2:]).all()
    for i, n in enumerate((N, 17)):
        assert batch.ok[i].all()
        assert batch.model.num_observations[i] == n
        weights = np.asarray(jaxrobust.draw_weights(KEY, n, range(DRAWS)), float)
        assert_allclose(draws_of(batch)[i], [solve(X[:n], w) for w in weights], atol=5e-4)


def test_a_traced_mask_of_host_data_keeps_their_digits():
    x = np.where(np.isfinite(SPOILT[:, :1]), X[:, :1] + 1e9, np.nan)
    ranks = jax.jit(lambda where: jaxrobust.spatial_rank(x, [1e9 + 0.3], where=where))
    assert_allclose(ranks(WHERE), np.sign(0.3 - X[WHERE, 0]).mean(), atol=1e-6)
    assert np.isnan(ranks(np.ones(N, bool))).all()


@pytest.mark.parametrize("name", ["statistic", pytest.param("median", marks=slow)])
def test_absent_rows_have_no_gradient(name):
    def total(x, weights):
        return draws_of(SAMPLERS[name][0](x, where=WHERE, weights=weights)).sum()

    gradient = jax.jit(jax.grad(total, (0, 1)))
    spoilt, clean = gradient(SPOILT, np.where(WHERE, WEIGHTS, np.nan)), gradient(X, WEIGHTS)
    for found, expected in zip(spoilt, clean, strict=True):
        assert_array_equal(found, expected)
        assert not found[~WHERE].any()
        assert found[WHERE].all()


def test_a_users_function_sees_copies_of_a_kept_row_and_no_padding():
    def seen(x, weights):
        return {"rows": x, "weights": weights}

    draws = jaxrobust.bayesian_bootstrap(KEY, seen, SPOILT, where=WHERE, num_draws=2).draws
    assert_array_equal(draws["rows"][0], np.where(WHERE[:, None], X, X[1]))
    assert not draws["weights"][:, ~WHERE].any()


def test_estimates_leave_rows_out():
    for estimate in (
        lambda x, **options: jaxrobust.median(x, **options).value,
        lambda x, **options: jaxrobust.spatial_depth(x, POINT, **options),
    ):
        assert_allclose(estimate(SPOILT, where=WHERE), estimate(X[WHERE]), atol=1e-5)
    own = jaxrobust.spatial_depth(SPOILT, where=WHERE)
    assert_allclose(own[WHERE], jaxrobust.spatial_depth(X[WHERE]), atol=1e-5)
    assert np.isnan(own[~WHERE]).all()


@slow
def test_the_other_methods_equal_fits_of_the_kept_rows():
    x, where = np.r_[X[:24], SPOILT[~WHERE]], np.arange(N) < 24
    options = {"weights": WEIGHTS, "clusters": np.arange(N) // 2}
    for fit in (
        lambda x, **options: sampler("sample_hr_median")(x, **options).draws["median"],
        lambda x, **options: sampler("sample_median", affine=True)(x, **options).draws["median"],
        lambda x, **options: (
            sampler("sample_contours", after=(0.3,), directions=3)(x, **options).inner
        ),
    ):
        kept = {name: a[:24] for name, a in options.items()}
        assert_allclose(fit(x, where=where, **options), fit(X[:24], **kept), atol=1e-4)
    assert_allclose(
        jaxrobust.hr_median(x, where=where).shape, jaxrobust.hr_median(X[:24]).shape, 1e-4
    )


FRAME = pd.DataFrame(SPOILT, columns=["v", "w"], index=RNG.permutation(N)).assign(
    keep=WHERE,
    size=np.where(WHERE, WEIGHTS, np.nan),
    times=COUNTS,
    firm=[f"f{a:02}" if kept else None for a, kept in zip(CLUSTERS, WHERE, strict=True)],
)
NAMED = {"where": "keep", "weights": "size", "counts": "times", "clusters": "firm"}


def test_columns_by_name():
    given = ALL | {"clusters": FRAME.firm.to_numpy()}
    posterior = sampler("sample_median")(FRAME, **NAMED)
    assert posterior.names == ("v", "w")
    assert_array_equal(draws_of(posterior), draws_of(sampler("sample_median")(X, **given)))
    formula = jaxrobust.sample_quantile_formula(KEY, "w ~ .", FRAME, 0.5, num_draws=DRAWS, **NAMED)
    assert_array_equal(draws_of(formula), draws_of(regression(X, **given)))
    centred = jaxrobust.sample_quantile_formula(KEY, "w ~ center(v)", FRAME, 0.5, where="keep")
    assert_allclose(centred.formula.predictors.factors[0].state[0][0], X[WHERE, 0].mean())


def test_groups_share_their_clusters_weights_and_lose_absent_ones():
    labels = np.where(WHERE, np.resize(["b", "c"], N), "a").astype(object)
    labels[0] = None
    posterior = sampler("sample_group_medians", after=(labels,))(SPOILT, **ALL)
    assert posterior.variables()["median"].axes[0].labels == ("b", "c")
    for g, label in enumerate("bc"):
        weights = expected_weights(**ALL) * (labels == label)
        assert_allclose(draws_of(posterior)[:5, g], oracle.solve(X, weights), atol=2e-4)


def test_clusters_widen_a_quantile_and_bound_it_as_far_as_their_rows_differ():
    rng, clusters = np.random.default_rng(2), np.arange(120) // 6
    for x, unbounded in (rng.normal(size=120), False), (rng.normal(size=20)[clusters], True):
        posterior = jaxrobust.sample_quantile(KEY, x, [[0.0], [0.8]], clusters=clusters)
        table, draws = summary(posterior), posterior.draws["quantile"][:, 0, 0]
        assert table.unbounded.tolist() == [False, unbounded]  # As 0.9 ** 20 is above 0.025.
        student = stats.t(19).ppf(0.975) / stats.norm.ppf(0.975) * np.sqrt(21 / 19)
        assert table.upper[0] - table.lower[0] > 0.99 * student * np.ptp(
            np.quantile(draws, [0.025, 0.975])
        )


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"where": WHERE[1:]}, ValueError, "where has 29 entries but x has 30 rows"),
        (X, {"where": np.arange(N)}, ValueError, "True or False .* row 2 it is 2"),
        (X, {"where": 0 * WHERE}, ValueError, "False in every row"),
        (SPOILT, {"where": np.arange(N) > 0}, ValueError, "x is not finite in row 10"),
        (X, {"where": WHERE, "weights": ~WHERE}, ValueError, "weights is all zero"),
        (X, {"weights": WHERE, "counts": ~WHERE}, ValueError, "No row has both"),
        (X, {"where": WHERE, "clusters": WHERE}, ValueError, "one label only"),
        (X, {"where": WHERE, "affine": [0, 1, 2]}, ValueError, "row 0, which where leaves out"),
        (X, {"weights": "size"}, TypeError, "no data frame"),
        (FRAME, {"weights": "Size"}, ValueError, "weights names 'Size'"),
        (FRAME[["v"]], {"where": FRAME.keep.sort_index()}, ValueError, "another order"),
    ],
)
def test_bad_options_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        sampler("sample_median")(x, **options)


def test_every_sampler_has_every_option_and_other_functions_say_who_does():
    bootstraps = [name for name in jaxrobust.__all__ if name.startswith(("sample_", "bayesian_"))]
    for name in set(bootstraps) - {"sample_regression", "sample_formula"}:
        assert ALL.keys() <= inspect.signature(getattr(jaxrobust, name)).parameters.keys()
    with pytest.raises(TypeError, match=r"median has no option clusters=; .*sample_median"):
        jaxrobust.median(X, clusters=CLUSTERS)
    with pytest.raises(TypeError, match=r'no option weights= .* method="mm" has it'):
        jaxrobust.sample_formula(KEY, "w ~ v", FRAME, weights="size")
    with pytest.raises(TypeError, match=r"no option clusters=; .*sample_quantile_regression"):
        jaxrobust.sample_regression(KEY, None, jnp.ones(N), clusters=CLUSTERS)


def test_a_few_heavy_rows_widen_an_interval_and_equal_weights_do_not():
    def width(weights):
        posterior = jaxrobust.sample_median(KEY, X[:, 0], weights=weights)
        table = summary(posterior)
        return (table.upper - table.lower) / np.ptp(
            np.quantile(posterior.draws["median"], [0.025, 0.975])
        )

    weights = WEIGHTS**2
    rows = (weights**2).sum() ** 3 / (weights**3).sum() ** 2
    student = (
        stats.t(rows - 1).ppf(0.975) / stats.norm.ppf(0.975) * np.sqrt((rows + 1) / (rows - 1))
    )
    assert 0.99 * student < width(weights) < 1.1 * student
    assert_allclose(width(np.full(N, 7.0)), width(None))


def test_directions_in_another_order_are_refused_beside_a_column_of_weights():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "w": WEIGHTS})
    with pytest.raises(ValueError, match="another order"):
        jaxrobust.sample_quantile(KEY, frame, pd.Series({"b": 0.5, "a": 0.0}), weights="w")


def test_a_nullable_column_may_be_missing_in_absent_rows():
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.array(X[:, 1] > 0, "boolean")})
    expected = draws_of(sampler("sample_median")(frame, where=WHERE))
    frame.loc[~WHERE, "b"] = pd.NA
    assert_array_equal(draws_of(sampler("sample_median")(frame, where=WHERE)), expected)


def test_a_group_within_one_cluster_is_refused():
    with pytest.raises(ValueError, match="'True' lies within one cluster"):
        sampler("sample_group_medians", after=(CLUSTERS == 3,))(X, clusters=CLUSTERS)


@slow
@pytest.mark.parametrize("filler", [0.0, 1e300])
def test_a_traced_mask_keeps_the_digits_of_timestamps(filler):
    kept = np.arange(N) < 12
    x = np.where(kept[:, None], X * [20, 1] + [1.7e9, 0], filler)
    found, expected = jax.jit(lambda a: regression(x, where=a))(kept), regression(x, where=kept)
    assert_allclose(draws_of(found), draws_of(expected), rtol=1e-4)
    assert_allclose(found.model.deciding_rows, expected.model.deciding_rows, rtol=1e-3)
    means = jax.jit(lambda a: SAMPLERS["statistic"][0](x, where=a))(kept)
    assert (means.status == Status.LOW_PRECISION).all()


@slow
@pytest.mark.parametrize("size", [15, 200])
def test_a_traced_mask_gives_the_intervals_of_a_concrete_one(size):
    x, kept = student(np.random.default_rng(0), 200, 2), np.arange(200) < size

    def ends(where):
        table = summary(sampler("sample_depth", after=(np.array([9.0, 0]),))(x, where=where))
        return table.lower, table.upper

    assert_allclose(jax.jit(ends)(kept), ends(kept), atol=1e-5)
