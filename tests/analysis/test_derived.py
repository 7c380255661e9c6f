"""Anyone's draws, and functions of a posterior's draws."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrobust
from jaxrobust import Posterior, ReliabilityWarning, Status, summary
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.location.depth import DepthModel
from jaxrobust.location.posterior import LocationModel

State = collections.namedtuple("State", "position energy")
NUM_DRAWS = 2000


def bootstrap(x, seed=0):
    weights = np.random.default_rng(seed).dirichlet(np.ones(len(x)), NUM_DRAWS)
    return weights, np.zeros(NUM_DRAWS, np.int32)


def mean_of(x, seed=0):
    weights, status = bootstrap(x, seed)
    model = FunctionalModel(estimate=x.mean(axis=0), num_observations=np.float64(len(x)))
    return Posterior(weights @ x, status, model, 1, len(x), None)


def quantiles_of(x, levels):
    """Of 20 rows, the 0.02 quantile has no lower bound, and the 0.98 quantile no upper one."""
    x, (weights, status) = np.sort(x), bootstrap(x)
    draws = np.stack([x[(weights.cumsum(axis=1) < a).sum(axis=1)] for a in levels], axis=1)
    model = LocationModel(
        estimate=np.quantile(x, levels)[:, None],
        u=2 * np.array(levels)[:, None] - 1,
        p=2.0,
        num_observations=np.float64(len(x)),
    )
    return Posterior({"q": draws[..., None]}, status, model, 1, len(x), None)


def ends(posterior, **options):
    table = summary(posterior, **options)
    return np.array([table.lower, table.upper])


@pytest.fixture(scope="module")
def quantiles():
    return quantiles_of(np.random.default_rng(1).normal(10, 1, 20), [0.02, 0.5, 0.98])


def test_draws_of_any_structure_are_summarised_as_they_are():
    rng = np.random.default_rng(0)
    state = State({"b": rng.normal(1e9, 1, (4, 500, 2))}, rng.poisson(3, (4, 500)))
    posterior = Posterior.from_draws(state, num_chains=4)
    flat = jax.tree.map(lambda a: a.reshape(2000, *a.shape[2:]), state)
    table = summary(posterior)
    assert table.labels == ("position.b[0]", "position.b[1]", "energy")
    columns = np.column_stack([flat.position["b"], flat.energy])
    np.testing.assert_allclose(table.lower, np.quantile(columns, 0.025, axis=0), atol=1e-6, rtol=0)
    np.testing.assert_allclose(table.rhat[:2], jaxrobust.rhat(state.position["b"]))
    assert repr(summary(Posterior.from_draws(flat, num_chains=4))) == repr(table)
    assert summary(Posterior.from_draws(flat)).rhat is None
    region = jaxrobust.confidence_region(posterior, var="position.b")
    assert region.contains(flat.position["b"]).mean() == pytest.approx(0.95, abs=1e-3)
    assert jaxrobust.infer(posterior).ok
    frame = pd.DataFrame({"z": [1.0, 2.0, 4.0], "a": [True, False, True]})
    assert summary(Posterior.from_draws(frame)).labels == ("z", "a")


def test_chains_that_disagree_are_not_ok():
    draws = np.random.default_rng(0).normal(size=(4, 200, 3))
    assert Posterior.from_draws(draws, num_chains=4).ok.all()
    draws[0, :, 2] += 3
    assert (Posterior.from_draws(draws, num_chains=4).status == Status.NOT_MIXED).all()


@pytest.mark.parametrize(
    ("draws", "num_chains", "message"),
    [
        ({"a": np.ones(6), "b": np.ones(5)}, 1, "'b' has shape"),
        (np.ones(10), 4, "10 draws do not make 4 chains"),
        (np.ones((4, 1000)), 1, "num_chains=4"),
        ({"a": [1.0, np.nan]}, 1, "Draw 1 of 'a'"),
        (list(np.ones((200, 3))), 1, "list of 200 like items"),
        (list(np.ones((2, 50))), 2, "list of 2 like items"),
        ([{"a": 1.0}, {"a": 2.0}], 1, "stack the draws"),
        ({}, 1, "no arrays"),
    ],
)
def test_bad_draws_are_refused(draws, num_chains, message):
    with pytest.raises(ValueError, match=message):
        Posterior.from_draws(draws, num_chains=num_chains)


def test_a_function_sees_all_the_digits_and_its_present_closure():
    draws = np.random.default_rng(0).normal(1e9, 1, (100, 2))
    posterior, factor = Posterior.from_draws(draws), np.ones(1)

    def gap(draw):
        return {"gap": factor[0] * (draw[0] - draw[1])}

    for factor[0] in 1, 2:
        found = posterior.map(gap).draws["gap"]
        np.testing.assert_allclose(found, factor[0] * (draws[:, 0] - draws[:, 1]), rtol=1e-12)
    assert (jax.jit(lambda: posterior.map(gap).status)() == Status.LOW_PRECISION).all()


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_each_end_is_unbounded_just_where_an_unbounded_end_can_move_it(quantiles, level):
    def function(draw):
        low, middle, high = draw["q"][:, 0]
        picked = jnp.array([0.0, 2.0, 0.0]) @ draw["q"][:, 0]
        return jnp.array([low, -low, picked, high - low, jnp.minimum(low, 0.0), high > 0, middle])

    (low, middle, _), (low_top, middle_top, _) = ends(quantiles, level=level)
    lower, upper = ends(quantiles.map(function), level=level)
    assert low == -np.inf
    np.testing.assert_allclose(lower[:3], [low, -low_top, 2 * middle])
    np.testing.assert_allclose(upper[:3], [low_top, np.inf, 2 * middle_top])
    # No draw of the last three comes near its threshold, but the data do not rule that out.
    assert np.isinf(lower[3:]).tolist() == [False, True, False, False]
    assert np.isinf(upper[3:]).tolist() == [True, False, False, False]


def test_marks_last_through_maps_regions_differences_and_files(quantiles, tmp_path):
    derived = quantiles.map(lambda draw: draw["q"][:, 0]).map(lambda q: q[1:] / 10)
    jaxrobust.save(derived, tmp_path / "derived.nc")
    loaded = jaxrobust.load(tmp_path / "derived.nc")
    assert repr(summary(loaded)) == repr(summary(derived))
    assert summary(loaded).unbounded.tolist() == [False, True]
    assert jaxrobust.credible_region(loaded).unbounded.tolist() == [False, True]
    assert np.isinf(jaxrobust.confidence_region(loaded).upper).tolist() == [False, True]
    assert np.isinf(ends(jaxrobust.difference(derived, loaded))).tolist() == [[False, True]] * 2
    np.testing.assert_allclose(loaded.model.estimate, quantiles.model.estimate[1:, 0] / 10)
    replaced = dataclasses.replace(derived, draws=derived.draws[:, :1])
    assert summary(replaced).unbounded.all()


def test_a_function_too_large_to_try_depends_on_every_entry(quantiles):
    wide = quantiles.map(lambda draw: jnp.tile(draw["q"][1], 3))
    assert not summary(wide).unbounded.any()
    few = jax.tree.map(lambda a: a[:20], (quantiles.draws, quantiles.status))
    few = dataclasses.replace(quantiles, draws=few[0], status=few[1])
    assert jaxrobust.credible_region(
        few.map(lambda draw: jnp.tile(draw["q"][1], 40_000)), kind="box"
    ).unbounded.all()


@pytest.mark.parametrize("level", [0.8, 0.95, 0.99])
@pytest.mark.parametrize("n", [4, 12])
def test_a_monotone_function_maps_the_ends_of_a_widened_interval(n, level):
    source = mean_of(np.random.default_rng(n).normal(0, 1, n))
    lower, upper = ends(source, level=level)[:, 0]
    assert summary(source, level=level).widened.all()
    found = ends(source.map(lambda a: jnp.array([3 - 2 * a, jnp.exp(a)])), level=level)
    np.testing.assert_allclose(found[:, 0], [3 - 2 * upper, 3 - 2 * lower], rtol=2e-3)
    # The curve is interpolated between stretches that are a fifth apart.
    np.testing.assert_allclose(np.log(found[:, 1]), [lower, upper], atol=0.02 * (upper - lower))


@pytest.mark.parametrize("function", [jnp.exp, lambda a: jnp.maximum(a - 1.2, 0)])
def test_further_steps_never_narrow_a_derived_interval(function):
    source = mean_of(np.random.default_rng(1).normal(size=5))
    derived, zero = source.map(function), source.map(lambda a: 0 * a)
    lower, upper = ends(derived)[:, 0]
    assert upper > derived.draws.max()
    for later in derived.map(lambda a: a), jaxrobust.difference(derived, zero):
        assert ends(later)[0] <= lower
        assert ends(later)[1] >= upper * 0.999
    if function is jnp.exp:
        assert upper <= jaxrobust.confidence_region(derived).upper < np.inf
        assert not jaxrobust.confidence_region(later).unbounded


def test_a_function_of_a_wide_draw_is_still_widened_along_its_curve():
    source = mean_of(np.random.default_rng(1).normal(size=(5, 1700)))
    lower, upper = ends(source)[:, 0]
    found = ends(source.map(lambda a: jnp.exp(a[0])))[:, 0]
    np.testing.assert_allclose(np.log(found), [lower, upper], atol=0.02 * (upper - lower))


def test_an_interval_that_leaves_the_functions_domain_is_unbounded_on_that_side():
    source = mean_of(np.array([0.1, 0.2, 0.5, 3.0]))
    assert ends(source)[0] < 0 < source.draws.min()
    assert np.isinf(ends(source.map(jnp.log)))[:, 0].tolist() == [True, False]


def test_a_depth_keeps_the_allowance_for_its_bias():
    draws = np.random.default_rng(0).gamma(9, 0.01, (NUM_DRAWS, 1))
    model = DepthModel(estimate=np.array([0.11]), num_observations=np.float64(100), order=2.0)
    source = Posterior({"depth": draws}, np.zeros(NUM_DRAWS, np.int32), model, 1, 100, None)
    assert summary(source).widened.all()
    twice = source.map(lambda draw: 1 - draw["depth"]).map(lambda score: 2 * score)
    assert ends(twice)[0] <= 2 * (1 - ends(source)[1]) + 1e-3
    volumes = [jaxrobust.confidence_region(a).volume for a in (source, twice)]
    assert volumes[1] >= 2 * volumes[0] * 0.999


def test_a_ratio_of_means_of_few_rows_covers():
    rng, count = np.random.default_rng(0), 200
    sources = [mean_of(rng.normal([2, 4], 1, (5, 2)), seed) for seed in range(count)]
    batch = jax.tree.map(lambda *a: np.stack(a), *sources)
    ratios = batch.map(lambda a: a[0] / a[1])
    lower, upper = ends(ratios)[..., 0]
    assert np.mean((lower < 0.5) & (upper > 0.5)) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / count)
    lower, upper = np.quantile(ratios.draws, [0.025, 0.975], axis=1)
    assert np.mean((lower < 0.5) & (upper > 0.5)) < 0.9


def test_a_traced_map_gives_the_same_intervals_and_has_derivatives(quantiles):
    def spread(posterior, factor):
        derived = posterior.map(lambda draw: factor * (draw["q"][1:, 0] - draw["q"][1, 0] / 2))
        table = summary(derived)
        return derived.draws[:, 0].mean(), jnp.array([table.lower, table.upper])

    traced = jax.jit(jax.value_and_grad(spread, 1, has_aux=True))
    (mean, found), slope = traced(quantiles, 2.0)
    np.testing.assert_allclose(found, spread(quantiles, 2.0)[1], rtol=1e-5)
    np.testing.assert_allclose(slope, mean / 2, rtol=1e-5)


def test_chains_failures_and_missing_means_are_passed_on():
    rng = np.random.default_rng(0)
    source = Posterior.from_draws(
        {"df": rng.gamma(2, 3, 400), "b": rng.normal(size=400)}, num_chains=2
    )
    source = dataclasses.replace(source, without_mean=("df",))
    with pytest.warns(ReliabilityWarning, match="INVALID_INPUT"):
        derived = source.map(
            lambda draw: {
                "half": draw["df"] / 2,
                "heavy": draw["df"] < 4,
                "log": jnp.log(draw["b"]),
            }
        )
    np.testing.assert_array_equal(derived.ok, source.draws["b"] > 0)
    table = summary(derived)
    assert np.isnan(table.mean[0])
    assert table.mean[1] == pytest.approx((source.draws["df"] < 4).mean())
    assert table.rhat[0] == pytest.approx(summary(source).rhat[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.log(a),
        lambda a: np.random.default_rng(a[0]),
        lambda a: a if a > 0 else -a,
        lambda a: jnp.zeros((a[0].astype(int),)),
        lambda a: a[a > 0],
    ],
)
def test_functions_that_cannot_be_traced_are_told_what_to_use(function):
    key, x = jax.random.key(0), np.arange(1.0, 5)
    calls = {
        "map": lambda: Posterior.from_draws(x[:, None]).map(function),
        "statistic": lambda: jaxrobust.bayesian_bootstrap(key, lambda x, w: function(w[:1]), x),
        "loss": lambda: jaxrobust.sample_minimizer(key, lambda t, row: function(t), x[:1], x),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"{name} is compiled by JAX.*jax.numpy"):
            call()


@pytest.mark.slow
def test_a_numpyro_run_brings_its_chains_and_divergences(rank_promotion):
    import numpyro
    import numpyro.distributions as dist

    def funnel():
        numpyro.sample("x", dist.Normal(0, jnp.exp(numpyro.sample("v", dist.Normal(0, 5)))))

    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(funnel), num_warmup=20, num_samples=90, **options)
    mcmc.run(jax.random.key(0))
    posterior, diverging = Posterior.from_draws(mcmc), mcmc.get_extra_fields()["diverging"]
    assert diverging.any()
    np.testing.assert_array_equal(posterior.status == Status.DIVERGED, diverging)
    np.testing.assert_array_equal(posterior.by_chain()["v"], mcmc.get_samples(True)["v"])
