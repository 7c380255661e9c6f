"""jit, vmap, dtypes, batches and devices."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status
from samples import student

KEY = jax.random.key(0)
X = student(np.random.default_rng(0), 40, 2)


def draws(x, key=KEY, num_draws=200, **options):
    return jaxrobust.sample_median(key, x, num_draws=num_draws, **options).draws["median"]


def test_results_live_where_the_data_do():
    for host in (X, X.tolist(), X.astype(np.float32)):
        for value in (draws(host), jaxrobust.median(host).value):
            assert isinstance(value, np.ndarray)
            assert value.dtype == np.float64
    on_device = draws(jnp.asarray(X))
    assert isinstance(on_device, jax.Array)
    assert on_device.dtype == np.float32
    assert_allclose(on_device, draws(X), atol=1e-5)


@pytest.mark.slow
def test_float64_throughout_with_the_same_weights():
    single = draws(X)
    with jax.enable_x64():
        double = draws(jnp.asarray(X))
        weights = jaxrobust.draw_weights(KEY, 40, range(200))
        assert jaxrobust.median(jnp.asarray(X, jnp.float32)).value.dtype == np.float32
    assert double.dtype == np.float64
    assert_allclose(np.asarray(double), oracle.solve(X, weights), rtol=0, atol=1e-9)
    assert_allclose(np.asarray(double), single, atol=1e-5)


def test_vmap_over_keys_and_data_sets_isolates_a_bad_one():
    keys, xs = jax.random.split(KEY, 3), np.stack([X, 3 * X + 1, X])
    xs[2, 5, 1] = np.nan

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def run(key, x):
        return jaxrobust.sample_median(key, x, num_draws=200)

    batch = run(keys, xs)
    assert batch.by_chain()["median"].shape == (3, 1, 200, 2)
    for i in (0, 1):
        assert batch.ok[i].all()
        assert_allclose(batch.draws["median"][i], draws(xs[i], keys[i]), atol=5e-5)
    assert (batch.status[2] == Status.INVALID_INPUT).all()
    assert np.isnan(batch.draws["median"][2]).all()

    coarse = run(keys, np.stack([X + 1e2, X + 1e6, np.full_like(X, 1e6)]))
    assert coarse.status[:, 0].tolist() == [Status.OK, Status.LOW_PRECISION, Status.OK]


def test_bad_traced_input_gives_nan_and_a_status():
    run = jax.jit(lambda x, weights, u: jaxrobust.quantile(x, u, weights=weights))
    ones, u = np.ones(40), np.zeros(2)
    assert run(X, ones, u).ok
    for bad in [
        (np.where(X > 1, np.inf, X), ones, u),
        (np.where(X > 1, np.nan, X), ones, u),
        (X, np.r_[-1e-3, ones[1:]], u),
        (X, -ones, u),
        (X, 0 * ones, u),
        (X, np.r_[np.inf, ones[1:]], u),
        (X, np.r_[np.nan, ones[1:]], u),
        (X, ones, np.array([0.8, 0.8])),
        (X, ones, np.array([np.nan, 0])),
    ]:
        solution = run(*bad)
        assert solution.status == Status.INVALID_INPUT
        assert np.isnan(solution.value).all()


def test_bad_traced_counts_give_nan_and_a_status():
    run = jax.jit(lambda counts: jaxrobust.sample_median(KEY, X[:, 0], counts=counts, num_draws=8))
    assert run(np.full(40, 2.0)).ok.all()
    for count in (0.5, -1.0, 0.0, np.nan, np.inf):
        assert (run(np.full(40, count)).status == Status.INVALID_INPUT).all()


@pytest.mark.slow
def test_host_data_are_conditioned_in_float64_under_a_traced_key():
    tiny, offset = 2.0**-100 * X, X + 1e9
    # Both are traced, for an untraced call is padded, and so sums in another order.
    small, plain = (jax.vmap(lambda key, x=x: draws(x, key))(KEY[None]) for x in (tiny, X))
    assert_allclose(small, 2.0**-100 * plain, atol=1e-36)
    posterior = jax.jit(lambda key: jaxrobust.sample_median(key, offset, num_draws=200))(KEY)
    assert (posterior.status == Status.LOW_PRECISION).all()


def test_integer_timestamps_on_the_device_are_not_silently_rounded():
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        assert not jaxrobust.median(jnp.asarray((10 * X).astype(int) + 1_700_000_000)).ok


def test_new_data_of_the_same_shape_do_not_compile(caplog):
    for convert in (np.asarray, jnp.asarray):
        draws(convert(X))
        other, key = convert(np.round(5 * X) + 100), jax.random.key(1)
        with jax.log_compiles():
            draws(other, key)
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        jax.jit(lambda a: a + 1)(1)
    assert "Compiling" in caplog.text


def test_a_draw_depends_on_its_key_and_number_alone():
    mesh = jax.make_mesh((1, jax.device_count()), ("hosts", "devices"))
    expected = draws(X)[:50]
    assert_allclose(draws(X, num_draws=50, batch_size=7), expected, atol=1e-5)
    with jax.set_mesh(mesh):
        assert_allclose(draws(X, num_draws=50, mesh=mesh), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_device_data_are_copied_to_the_mesh(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(kind,))
    x = jax.device_put(X, jax.devices()[0])
    assert_allclose(draws(x, mesh=mesh), draws(X), atol=1e-5)


@pytest.mark.slow
def test_a_caller_shards_keys():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    keys, split = jax.random.split(KEY, mesh.size), jax.P("devices")
    run, expected = jax.vmap(lambda key: draws(X, key)), [draws(X, key) for key in keys]
    manual = jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    for function in (run, manual):
        found = jax.jit(function)(jax.device_put(keys, jax.NamedSharding(mesh, split)))
        assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "k", "limit"), [(10**6, 10, 1.2e9), (200, 1000, 4e8)])
def test_memory_is_bounded(n, k, limit):
    x = jax.ShapeDtypeStruct((n, k), jnp.float32)
    program = jax.jit(lambda x: draws(x, num_draws=4000)).lower(x).compile()
    if jax.default_backend() != "cpu":
        limit *= 5
    assert program.memory_analysis().temp_size_in_bytes < limit


def fitted(x, **options):
    posterior = jaxrobust.sample_regression(KEY, x[:, 1:], x[:, 0], **options)
    return posterior, jaxrobust.loo(posterior, x[:, 1:], x[:, 0])


PROGRAMS = {
    "median": lambda x: (jax.grad(lambda x: draws(x).sum())(x), jaxrobust.normal_limit(x)),
    "wide": lambda x: draws(jnp.tile(x, (1, 6)), p=1.5),
    "maximum norm": lambda x: draws(x, p=np.inf),
    "affine": lambda x: (draws(x, affine=True), jaxrobust.sample_hr_median(KEY, x)),
    "region": lambda x: jaxrobust.confidence_region(jaxrobust.sample_median(KEY, x)),
    "t": fitted,
    "exponential power": lambda x: fitted(x, family=jaxrobust.ExponentialPower()),
    "nuts": lambda x: fitted(x, sampler="nuts"),
    "quantile regression": lambda x: jaxrobust.sample_quantile_regression(
        KEY, x[:, 1:], x[:, 0], 0.5
    ),
    "minimizer": lambda x: jaxrobust.sample_minimizer(
        KEY, lambda t, row: jnp.sum((row - t) ** 4), x[0], x
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(a, marks=() if a == "median" else pytest.mark.slow) for a in PROGRAMS]
)
def test_every_matrix_product_asks_for_full_precision(name, rank_promotion):
    text = jax.jit(PROGRAMS[name]).lower(jnp.ones((40, 6))).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert [product for product in products if "HIGHEST" not in product] == []
