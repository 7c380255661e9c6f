"""Posteriors of users' statistics and losses, against closed forms and exact laws."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxrobust
import regressions
from jaxrobust import ReliabilityWarning, Status

KEY = jax.random.key(0)
N, NUM_DRAWS = 100, 400
X, Y = regressions.plain(np.random.default_rng(0), N, 2)
START = {"intercept": 0, "slopes": np.zeros(2)}


@pytest.fixture(scope="module")
def weights():
    with jax.enable_x64():
        return np.asarray(jaxrobust.draw_weights(KEY, N, range(NUM_DRAWS)))


def bootstrap(statistic, data, key=KEY, num_draws=NUM_DRAWS, **options):
    return jaxrobust.bayesian_bootstrap(key, statistic, data, num_draws=num_draws, **options)


def mean(x, weights):
    return weights @ x


def measure(rows, weights):
    return rows, weights


def test_a_statistic_gets_the_documented_weights_and_returns_any_pytree(weights):
    @chex.assert_max_traces(n=1)
    def statistic(data, w):
        return {"weights": w, "means": (w @ data["x"], w @ data["y"] > 1)}

    bootstrap(statistic, {"x": X + 1, "y": Y})
    posterior = bootstrap(statistic, {"x": X, "y": Y.tolist()})
    assert_allclose(posterior.draws["weights"], weights, rtol=1e-12)
    assert_allclose(posterior.draws["means"][0], weights @ X, atol=1e-12)
    assert_array_equal(posterior.draws["means"][1], weights @ Y > 1)
    assert_allclose(posterior.model.estimate["means"][0], X.mean(axis=0))
    assert jaxrobust.summary(posterior).labels[:3] == ("means.0[0]", "means.0[1]", "means.1")


def test_host_data_keep_their_digits(weights):
    frame = pd.DataFrame({"time": 1_700_000_000_000 + np.arange(N), "north": 1e9 + Y})
    draws = bootstrap(lambda d, w: (w @ d["time"], w @ d["north"]), frame).draws
    assert_allclose(draws[0] - 1.7e12, weights @ np.arange(N), atol=1e-2)
    assert_allclose(draws[1] - 1e9, weights @ Y, atol=1e-5)
    assert not jax.config.jax_enable_x64


def test_a_traced_call_flags_or_refuses_data_that_float32_would_spoil(weights):
    def traced(data):
        return jax.jit(lambda: bootstrap(mean, data))()

    plain = traced(Y)
    assert plain.ok.all()
    assert_allclose(plain.draws, weights @ Y, atol=1e-5)
    assert (traced(Y + 1e9).status == Status.LOW_PRECISION).all()
    with pytest.raises(ValueError, match="too large in row 0 for int32"):
        traced(1_700_000_000_000 + np.arange(N))


def test_clusters_share_a_weight_by_sorted_label():
    numbers, counts = np.arange(N) ** 2 % 7, 1 + np.arange(N) % 3
    labels = np.array(list("gfedcba"))[numbers]
    _, ranks = np.unique(labels, return_inverse=True)
    expected = counts * np.asarray(jaxrobust.draw_weights(KEY, 4, range(NUM_DRAWS)))[:, ranks]
    posterior = bootstrap(measure, Y, clusters=labels, counts=counts)
    assert_allclose(posterior.draws[1], expected / expected.sum(1, keepdims=True), rtol=1e-5)
    assert posterior.model.num_observations == 4


def test_a_statistic_that_is_not_finite_is_flagged(weights):
    with pytest.warns(ReliabilityWarning, match="INVALID_INPUT"):
        posterior = bootstrap(lambda y, w: jnp.log(w @ y), Y - Y.mean())
    assert_array_equal(posterior.ok, weights @ Y > Y.mean())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": {"a": Y, "b": Y[1:]}}, ValueError, r"data\['b'\] has 99 rows"),
        ({"data": (Y, 2.0)}, ValueError, "leading axis"),
        ({"data": {}}, ValueError, "no arrays"),
        ({"data": [[1, 2], [3]]}, ValueError, "ragged"),
        ({"data": np.r_[Y, np.nan]}, ValueError, "not finite in row 100"),
        ({"data": pd.DataFrame({"a": ["x", "y"]})}, TypeError, "text"),
        ({"data": (pd.Series(Y), pd.Series(Y)[::-1])}, ValueError, "another order"),
        ({"clusters": [1] * N}, ValueError, "one label only"),
        ({"clusters": ["a", None] * 50}, ValueError, "missing in row 1"),
        ({"clusters": [1, 2]}, ValueError, "one label per row"),
        ({"statistic": "mean"}, TypeError, "must be a function"),
        ({"statistic": lambda x, w: None}, ValueError, "no arrays"),
        ({"statistic": measure, "num_draws": 10**8}, ValueError, "limit"),
        (
            {"prior": jaxrobust.DirichletProcess(1, dist.Normal().expand([2]))},
            ValueError,
            "one row",
        ),
    ],
)
def test_bad_input_to_the_bootstrap_is_named(change, error, message):
    with pytest.raises(error, match=message):
        bootstrap(**{"statistic": mean, "data": Y, **change})


def predict(params, x):
    return params["intercept"] + x @ params["slopes"]


def squared(params, row):
    return (row[1] - predict(params, row[0])) ** 2


def logistic(params, row):
    return jnp.logaddexp(0, predict(params, row[0])) - row[1] * predict(params, row[0])


def minimize(loss, x, y, key=KEY, params=START, **options):
    return jaxrobust.sample_minimizer(key, loss, params, (x, y), num_draws=NUM_DRAWS, **options)


def stacked(posterior):
    return np.c_[posterior.draws["intercept"], posterior.draws["slopes"]]


def least_squares(x, y, weights):
    columns = np.c_[np.ones(len(y)), x]
    return np.array([np.linalg.lstsq(columns * w[:, None], y * w)[0] for w in weights**0.5])


def assert_near(draws, exact):
    """Within ten times the default tolerance, which is in posterior standard deviations."""
    assert np.all(np.abs(draws - exact) <= 1e-3 * exact.std(axis=0))


@pytest.mark.parametrize("seed", range(10))
def test_least_squares_in_any_units(seed, weights):
    rng = np.random.default_rng(seed)
    units, offsets = 10.0 ** rng.integers(-12, 13, 3), rng.choice([0, 2000, 1e7], 3)
    moved = (np.c_[X, Y] + offsets) * units
    draws = stacked(minimize(squared, moved[:, :2], moved[:, 2])) / units[2]
    slopes = draws[:, 1:] * units[:2]
    at_origin = draws[:, 0] - offsets[2] + slopes @ offsets[:2]
    assert_near(np.c_[at_origin, slopes], least_squares(X, Y, weights))


def test_a_parameter_that_one_row_decides_and_a_perfect_fit(weights):
    x = np.c_[X[:, 0], np.arange(N) == 0]
    draws, exact = stacked(minimize(squared, x, Y)), least_squares(x, Y, weights)
    assert_near(draws[:, :2], exact[:, :2])
    assert_allclose(draws[:, 2], exact[:, 2], atol=0.01)
    assert_allclose(stacked(minimize(squared, X, 2 + X.sum(axis=1))) / [2, 1, 1], 1)


def test_redundant_parameters_are_flagged_and_unused_ones_stay():
    with pytest.warns(ReliabilityWarning, match="UNDETERMINED"):
        assert not minimize(squared, X[:, [0, 0]], Y).ok.any()
    assert not minimize(squared, X * [1, 0], Y).draws["slopes"][:, 1].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"params": {**START, "intercept": np.nan}}, ValueError, r"params\['intercept'\]"),
        ({"params": {}}, ValueError, "no numbers"),
        ({"params": np.zeros(5000)}, ValueError, "limit"),
        ({"loss": lambda params, row: params["slopes"]}, ValueError, "one number"),
        ({"optimizer": optax.adam}, TypeError, "Optax optimizer"),
        ({"tolerance": 0}, ValueError, "tolerance"),
        ({"y": np.r_[Y[:7], 1e200, Y[8:]]}, ValueError, "not finite in row 7"),
    ],
)
def test_bad_input_to_the_minimizer_is_named(change, error, message):
    with pytest.raises(error, match=message):
        minimize(**{"loss": squared, "x": X, "y": Y, **change})


@pytest.mark.slow
def test_a_prior_gives_the_exact_law_of_a_probability(rank_promotion):
    base = dist.Normal(jnp.array([0.0, 5.0]), 1.0)
    frame, counts = pd.DataFrame({"z": Y[:10], "a": X[:10, 0]}), np.arange(10) % 3
    options = {"prior": jaxrobust.DirichletProcess(6, base), "counts": counts, "num_draws": 20_000}

    def statistic(rows, weights):
        return weights @ (rows["z"] < 1)

    draws = bootstrap(statistic, frame, **options).draws
    below = 6 * stats.norm.cdf(1) + counts @ (frame.z < 1)
    assert stats.kstest(draws, stats.beta(below, 6 + counts.sum() - below).cdf).pvalue > 1e-3
    traced = jax.jit(lambda key: bootstrap(statistic, frame, key, **options))(KEY)
    assert_allclose(traced.draws, draws, atol=1e-5)


@pytest.mark.slow
def test_the_bootstrap_under_vmap_and_grad_and_on_a_mesh(weights):
    ys, labels = np.stack([Y, np.r_[np.nan, Y[1:]]]), np.stack([np.arange(N) * 2] * 2)
    batch = jax.jit(jax.vmap(lambda y, labels: bootstrap(mean, y, clusters=labels)))(ys, labels)
    assert_allclose(batch.draws[0], weights @ Y, atol=1e-5)
    assert batch.status[:, 0].tolist() == [Status.OK, Status.INVALID_INPUT]
    gradient = jax.grad(lambda y: bootstrap(mean, y).draws[3])(jnp.asarray(Y))
    assert_allclose(gradient, weights[3], rtol=1e-5)
    closed = jax.vmap(lambda a: bootstrap(lambda y, w: a * (w @ y), Y).draws)(jnp.arange(2.0))
    assert_allclose(closed[1], weights @ Y, atol=1e-5)
    shared = bootstrap(
        mean, Y + 1e9, batch_size=7, mesh=jax.make_mesh((jax.device_count(),), ("draws",))
    )
    assert_allclose(shared.draws - 1e9, weights @ Y, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_logistic_regression_and_separated_classes(convert, weights):
    y, columns = 1.0 * (Y > 1), np.c_[np.ones(N), X]
    exact = np.zeros((NUM_DRAWS, 3))
    for _ in range(20):
        p = special.expit(exact @ columns.T)
        hessians = np.einsum("dn,ni,nj->dij", weights * p * (1 - p), columns, columns)
        exact += np.linalg.solve(hessians, ((weights * (y - p)) @ columns)[..., None])[..., 0]
    assert_near(stacked(minimize(logistic, convert(X), convert(y))), exact)
    group = 1.0 * (np.arange(N) < 20)
    for x, separated in [
        (X, 1.0 * (X[:, 0] > 0.2)),
        (X, np.ones(N)),
        (np.c_[X[:, 0], group], np.maximum(y, group)),
        (np.c_[X[:, 0], group], y * (1 - group)),
        (np.c_[X[:, 0], 1 - group], y * (1 - group)),
    ]:
        with pytest.warns(ReliabilityWarning):
            assert not minimize(logistic, convert(x), convert(separated)).ok.any()


@pytest.mark.slow
def test_another_optimizer_is_judged_draw_by_draw(weights):
    with pytest.warns(ReliabilityWarning, match="NOT_CONVERGED"):
        posterior = minimize(squared, X, Y, optimizer=optax.sgd(0.2), max_steps=22)
    assert 0.05 < posterior.ok.mean() < 0.95
    assert_near(stacked(posterior)[posterior.ok], least_squares(X, Y, weights)[posterior.ok])


@pytest.mark.slow
def test_the_minimizer_under_vmap_isolates_a_bad_data_set(weights):
    ys = np.stack([Y, 1e12 * Y, np.r_[np.inf, Y[1:]], Y + 1e6])
    batch = jax.jit(jax.vmap(lambda y: minimize(squared, X, y)))(ys)
    assert batch.ok[:2].all()
    for i, unit in enumerate([1, 1e12]):
        draws = stacked(jax.tree.map(lambda a, i=i: a[i], batch))
        assert_near(draws / unit, least_squares(X, Y, weights))
    assert (batch.status[2] == Status.INVALID_INPUT).all()
    assert not batch.ok[3].any()


@pytest.mark.slow
def test_the_minimizer_sees_the_bootstraps_measures():
    prior = jaxrobust.DirichletProcess(4, dist.Normal(2.0, 1.0).expand([3]).to_event(1))
    options = {"prior": prior, "counts": np.arange(N) % 3}
    (xs, ys), weights = bootstrap(measure, (X, Y), **options).draws
    exact = np.concatenate([least_squares(*a) for a in zip(xs, ys, weights[:, None], strict=True)])
    mesh = jax.make_mesh((jax.device_count(),), ("draws",))
    assert_near(stacked(minimize(squared, X, Y, batch_size=7, mesh=mesh, **options)), exact)
