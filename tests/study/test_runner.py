"""Studies in Python, against methods whose frequentist properties are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from jaxrobust import Inference, ReliabilityWarning, coverage_study

KEY = jax.random.key(0)


def observe(key):
    return 2 + jax.random.normal(key, (2,)), [2.0, 2.0]


def shifted(key, x):
    """Intervals of half-width one around an estimate with bias 0.5."""
    return Inference(x + 0.5, x - 0.5, x + 1.5, extras={"large": x[0] > 2, "square": x[0] ** 2})


def test_statistics_match_their_exact_values():
    n = 20_001
    study = coverage_study(KEY, observe, shifted, num_replicates=n)
    error = 4 / n**0.5
    assert study.rows == (("value[0]", "interval"), ("value[1]", "interval"))
    assert (study.num_replicates, study.num_failed) == (n, 0)
    assert_allclose(study.coverage, stats.norm.cdf(0.5) - stats.norm.cdf(-1.5), atol=error / 2)
    assert_allclose([study.bias, study.rmse**2], [[0.5] * 2, [1.25] * 2], atol=2 * error)
    assert_allclose([study.size, study.rmse / study.relative_rmse], 2, rtol=1e-6)
    assert_allclose(
        [study.extras["num_large"] / n, study.extras["square"] / 10], 0.5, atol=error / 2
    )
    # The variance of the square of a normal error of mean m is 2 + 4 m^2.
    assert_allclose([study.bias_se, study.rmse_se / 0.6**0.5], n**-0.5, rtol=2 * error)
    wilson = stats.binomtest(round(n * study.coverage[0]), n).proportion_ci(method="wilson")
    assert_allclose([study.coverage_lower[0], study.coverage_upper[0]], wilson)


def test_a_simulation_that_ignores_its_key_is_not_silent():
    with pytest.warns(ReliabilityWarning, match="every replicate has the same data.*jax.random"):
        coverage_study(KEY, lambda key: (np.ones(2), 1.0), lambda key, x: x, num_replicates=8)


def test_results_depend_on_the_key_alone():
    def table(key=KEY, transform=lambda f: f, **options):
        run = transform(
            lambda key: coverage_study(key, observe, shifted, num_replicates=301, **options)
        )
        return run(key).to_frame()

    mesh = jax.make_mesh((jax.device_count(),), ("a",))
    for other in table(batch_size=7), table(mesh=mesh), table(transform=jax.jit):
        pd.testing.assert_frame_equal(table(), other, check_dtype=False, rtol=1e-5)
    assert not table().equals(table(jax.random.key(1)))


def test_equal_functions_and_new_arrays_compile_nothing(caplog):
    def fit(key, x, width):
        upper = jax.lax.fori_loop(0, 2, lambda i, a: a + width, x) - width
        return Inference(x, x, upper + 0 * jax.nn.relu(jax.random.t(key, 3)))

    def size(width):
        bound = jax.tree_util.Partial(fit, width=width)
        return coverage_study(KEY, lambda key: observe(key), bound, num_replicates=8).size

    assert_allclose(size(width := np.ones(2)), 1, rtol=1e-5)
    with jax.log_compiles():
        assert_allclose(size(np.ones(2)), 1, rtol=1e-5)
        width += 2
        assert_allclose(size(width), 3, rtol=1e-5)
    assert not [text for text in caplog.messages if text.startswith("Compiling")]


def by_custom_rule(width):
    shift = jax.custom_jvp(lambda a: a + width)
    shift.defjvps(lambda tangent, *_: tangent)
    return shift(jnp.zeros(()))


def by_callback(width):
    shape = jax.ShapeDtypeStruct((), jnp.float32)
    return jax.pure_callback(lambda: np.float32(width), shape)


@pytest.mark.parametrize(
    "make",
    [
        float,
        lambda width: jax.jit(lambda: jnp.sum(np.array([width, 0.0])))(),
        lambda width: jax.lax.fori_loop(0, width, lambda i, total: total + 1.0, 0.0),
        by_custom_rule,
        lambda width: jnp.arange(4.0)[width],
        by_callback,
    ],
)
def test_a_changed_closure_is_seen(make):
    def fit(key, x):
        return Inference(x, x, x + make(width))

    for width in 1, 3:
        assert_allclose(coverage_study(KEY, observe, fit, num_replicates=8).size, width, rtol=1e-5)


def test_every_block_runs_in_the_callers_precision(x64):
    def fit(key, x):
        return Inference(x, x, x, extras={"wide": jnp.array(x.dtype == jnp.float64)})

    assert coverage_study(KEY, observe, fit, num_replicates=300).extras == {"num_wide": 300}


def test_blocks_with_large_batches_of_factorisations_do_not_deadlock():
    def fit(key, x):
        matrices = jax.random.normal(key, (64, 200, 8))
        value = x + 0 * jnp.linalg.qr(matrices, mode="r").sum()
        return Inference(value, value - 1, value + 1)

    assert coverage_study(KEY, observe, fit, num_replicates=256, batch_size=1).num_failed == 0


def test_failed_replicates_are_counted_and_not_dropped():
    def fit(key, x):
        value = jnp.where(x[0] > 3, jnp.nan, x)
        return Inference(value, x - 100, x + 100, ok=x[0] > 1)

    with pytest.warns(ReliabilityWarning, match="of 2000 replicates failed"):
        study = coverage_study(KEY, observe, fit, num_replicates=2000)
    assert_allclose(study.num_failed / 2000, 2 * stats.norm.cdf(-1), atol=0.04)
    assert_allclose(study.num_undefined / 2000, stats.norm.cdf(-1), atol=0.035)
    assert_allclose(study.coverage, 1 - study.num_undefined / 2000)
    assert np.isfinite(study.rmse).all()


def test_infinite_intervals_count_in_bias_and_coverage():
    def fit(key, x):
        return Inference(x, x - 1, jnp.where(x > 2, jnp.inf, x + 1))

    study = coverage_study(KEY, observe, fit, num_replicates=2000)
    error = 4 / 2000**0.5
    assert (study.num_failed, study.num_undefined.sum()) == (0, 0)
    assert_allclose([study.bias, study.rmse - 1], 0, atol=error)
    assert_allclose(study.coverage, 2 * stats.norm.cdf(1) - 1, atol=error / 2)
    assert_allclose(study.to_frame().share_infinite, 0.5, atol=error / 2)
    assert_allclose(study.size, 2, rtol=1e-5)


def test_an_exact_posterior_covers_at_its_level():
    def fit(key, x):
        draws = {"mean": x[None] + jax.random.normal(key, (1000, 2)), "other": jnp.ones(1000)}
        return jaxrobust.Posterior(draws, jnp.zeros(1000, int), None, 1, 1, None)

    def simulate(key):
        return observe(key)[0], {"mean": 2.0}

    table = coverage_study(KEY, simulate, fit, num_replicates=2000, level=0.8).to_frame()
    assert list(table.quantity) == ["mean[0]", "mean[1]", "mean"]
    assert_allclose(table.coverage, 0.8, atol=4 * (0.16 / 2000) ** 0.5)
    sizes = [2 * stats.norm.ppf(0.9)] * 2 + [np.pi * stats.chi2.ppf(0.8, 2)]
    assert_allclose(table["size"], sizes, rtol=0.01)
    assert_allclose(table.rmse[2] ** 2, table.rmse[0] ** 2 + table.rmse[1] ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("message", "simulate", "fit"),
    [
        ("pair of the data and the truth", lambda key: jnp.ones(2), shifted),
        ("fit must return", observe, lambda key, x: (x, x, x)),
        ("simulate is compiled.*jax.numpy", lambda key: (np.sort(observe(key)[0]), 0.0), shifted),
        (r"fit\['b'\] is compiled", observe, {"a": shifted, "b": lambda key, x: np.sort(x)}),
        (r"fit\['b'\]: The truth of", observe, {"a": shifted, "b": lambda key, x: x[:1]}),
        ("keys must be strings", observe, {}),
        ("lower must be a dict of some", observe, lambda key, x: Inference({"a": x}, {"b": x})),
        ("extra 'a' must be real", observe, lambda key, x: Inference(x, extras={"a": "text"})),
        ("would hide", observe, lambda key, x: Inference(x, extras={"a": True, "num_a": 1})),
        (r"must have shape \(2,\)", lambda key: (jnp.ones(2), jnp.ones(3)), shifted),
        ("some of the variables", lambda key: (jnp.ones(2), {"mean": 1.0}), shifted),
    ],
)
def test_refusals(message, simulate, fit):
    with pytest.raises((TypeError, ValueError), match=message):
        coverage_study(KEY, simulate, fit)


@pytest.mark.slow
def test_chains_share_out_over_devices():
    y = np.random.default_rng(0).standard_t(4, 30)
    mesh = jax.make_mesh((jax.device_count(),), ("a",))
    # Metropolis chains drift apart once rounding flips a decision, so these are of exact draws.
    options = {"family": jaxrobust.Normal(), "num_chains": 5}
    alone = jaxrobust.sample_regression(KEY, None, y, **options).draws
    for given in y, jnp.asarray(y):
        shared = jaxrobust.sample_regression(KEY, None, given, mesh=mesh, **options).draws
        assert_allclose(shared["coef"], alone["coef"], atol=1e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_callers_mesh_changes_nothing(kind):
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(kind,))
    expected = coverage_study(KEY, observe, shifted, num_replicates=12).bias
    with jax.set_mesh(mesh):
        for given in None, mesh:
            study = coverage_study(KEY, observe, shifted, num_replicates=12, mesh=given)
            assert_allclose(study.bias, expected, rtol=1e-5)
