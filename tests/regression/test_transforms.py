"""Regressions under jit and vmap, in both dtypes, and the kernels in a loop of one's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, Status, StudentT, sample_regression, samplers

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=25)
Y = 1 + 2 * X + RNG.standard_t(4, 25)
slow = pytest.mark.slow


@pytest.mark.slow
def test_vmap_over_data_sets_isolates_bad_ones():
    tied, exact = np.where(np.arange(25) < 15, 0, Y), 3 + X
    ys = np.stack([Y, np.r_[np.nan, Y[1:]], exact, tied, np.r_[1e30, Y[1:]]])

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def fit(y):
        return sample_regression(KEY, X, y)

    fit(ys + 1)
    batch = fit(ys)
    assert_array_equal(
        batch.status.max(axis=1), [0, Status.INVALID_INPUT, Status.INVALID_INPUT, 0, 0]
    )
    assert np.isnan(batch.draws["coef"][1:3]).all()
    assert_allclose(batch.model.shape_min[::3], [1, 2 * 13 / 10], rtol=1e-6)
    quadrature.assert_right(jax.tree.map(lambda a: np.asarray(a)[0], batch), StudentT(), X, Y)
    with pytest.raises(ValueError, match="batch"):
        jaxrobust.predict(KEY, batch, X)


@slow
@pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])
def test_everything_traced(family):
    z = np.random.default_rng(1).normal(size=(25, 1))

    @jax.jit
    def analyse(key, x, y, z, family):
        posterior = sample_regression(key, x, y, family=family, scale_x=z, num_draws=4000)
        judged = (f(posterior, x, y, scale_x=z) for f in (jaxrobust.loo, jaxrobust.outlier_weights))
        new = jaxrobust.predict(key, posterior, x, scale_x=z)
        return posterior, jaxrobust.summary(posterior), *judged, new

    posterior, table, loo, weights, new = analyse(KEY, X, Y, z, family)
    assert posterior.ok.all()
    quadrature.assert_right(posterior, family, X, Y, z)
    host = jax.tree.map(np.asarray, posterior)
    assert_allclose(table.ess_bulk, jaxrobust.summary(host).ess_bulk, rtol=0.01)
    assert_allclose(weights, jaxrobust.outlier_weights(host, X, Y, scale_x=z), rtol=1e-3)
    assert (
        loo.elpd
        < jax.nn.logsumexp(jaxrobust.log_likelihood(host, X, Y, scale_x=z), 0, 1 / 16000).sum()
    )
    assert new.shape == (16000, 25)


@slow
def test_a_traced_family_is_checked_and_host_data_keep_their_digits():
    def fit(df):
        return sample_regression(KEY, X, Y + 1e9 * X, family=StudentT(df), num_draws=4000)

    batch = jax.vmap(fit)(jnp.array([3.0, -1.0]))
    # A float32 slope of 1e9 cannot show its spread, but the scale is that of the clean data.
    assert_array_equal(batch.status[:, 0], [Status.LOW_PRECISION, Status.INVALID_INPUT])
    clean = sample_regression(KEY, X, Y, family=StudentT(3), num_draws=4000)
    assert_allclose(np.median(batch.draws["scale"][0]), np.median(clean.draws["scale"]), rtol=0.02)


@slow
def test_a_traced_rounding_step_is_checked():
    def status(step):
        return jaxrobust.prepare_regression(X, X.round(), family=StudentT(rounding=step)).status

    assert_array_equal(jax.vmap(status)(jnp.array([0.1, 2])), [0, Status.INVALID_INPUT])


@slow
def test_results_live_where_the_data_do(x64):
    assert sample_regression(KEY, X, Y).draws["coef"].dtype == np.float64
    for dtype in jnp.float32, jnp.float64:
        posterior = sample_regression(KEY, jnp.asarray(X, dtype), jnp.asarray(Y, dtype))
        assert all(isinstance(a, jax.Array) and a.dtype == dtype for a in posterior.draws.values())
        quadrature.assert_right(posterior, StudentT(), X, Y)


@slow
def test_nuts_takes_float32_data_when_float64_is_enabled(x64):
    found = jax.eval_shape(
        lambda x, y: sample_regression(KEY, x, y, sampler="nuts"), np.float32(X), np.float32(Y)
    )
    assert found.draws["coef"].dtype == jnp.float32


@slow
def test_results_of_a_mesh_are_on_all_its_devices():
    mesh = jax.make_mesh((jax.device_count(),), ("chains",))
    posterior = sample_regression(KEY, X, jnp.asarray(Y), family=jaxrobust.Normal(), mesh=mesh)
    assert posterior.status.devices() == set(jax.devices())


@slow
def test_rounded_offsets_are_flagged():
    posterior = jax.jit(sample_regression)(KEY, X, Y + 3e5)
    assert not posterior.ok.any()


def test_derivatives_are_refused():
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(lambda y: sample_regression(KEY, X, y).draws["scale"].mean())(jnp.asarray(Y))


@slow
@pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])
def test_many_short_chains(family):
    posterior = sample_regression(
        KEY, X, Y, family=family, num_chains=2048, num_warmup=100, num_draws=4
    )
    assert posterior.ok.all()
    assert (jaxrobust.summary(posterior).nested_rhat < 1.01).all()
    quadrature.assert_right(posterior, family, X, Y)


@pytest.mark.parametrize("name", [pytest.param("gibbs", marks=slow), "mixture", "nuts"])
def test_kernels_in_a_loop_of_ones_own(name, rank_promotion):
    kernel, family = getattr(samplers, name), ExponentialPower()
    problem = jaxrobust.prepare_regression(X, Y, family=family)

    def chain(key, target):
        first, *_ = keys = jax.random.split(key, 2)
        state = kernel.init(first, target, 300)
        advance = lambda state, key: (kernel.step(key, state, target)[0], None)  # noqa: E731
        return jax.lax.scan(advance, state, jax.random.split(keys[1], 400))[0].parameters

    last = jax.jit(jax.vmap(chain, (0, None)))(jax.random.split(KEY, 400), problem.target)
    draws = problem.draws(last)
    posterior = jaxrobust.Posterior(draws, np.zeros(400, np.int32), None, 1, 25, None)
    quadrature.assert_right(posterior, family, X, Y)


@slow
def test_ranks_of_the_truth_are_uniform_over_many_data_sets():
    """With a fixed df, the posterior of the coefficients is exactly calibrated."""

    def rank(key):
        data_key, draw_key = jax.random.split(key)
        x, y = jax.random.t(data_key, 3, (2, 20))
        options = {"num_chains": 2, "num_warmup": 100, "num_draws": 200}
        draws = sample_regression(draw_key, x, y, family=StudentT(3), **options).draws
        return (draws["coef"][:, 1] < 0).mean(), (draws["scale"] < 1).mean()

    for ranks in jax.jit(jax.vmap(rank))(jax.random.split(KEY, 1000)):
        assert stats.kstest(ranks, "uniform").pvalue > 1e-3
