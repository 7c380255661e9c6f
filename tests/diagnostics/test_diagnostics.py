"""Residuals against SciPy's laws, and predictive checks on data whose faults are known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxrobust
from fits import frame, made_up
from jaxrobust import ExponentialPower, Normal, Status, StudentT, predictive_check, residuals
from jaxrobust.diagnostics.laws import normal_scores
from jaxrobust.regression.limits import Limits
from linear import LEVELS, of_kind

KEY = jax.random.key(0)
FEW = {"num_replicates": 200}


def simulated(fault=None, seed=0, n=250):
    rng = np.random.default_rng(seed)
    a, b, errors = *rng.uniform(-2, 2, (2, n)), rng.normal(size=n)
    errors = {
        "skewness": rng.exponential(size=n),
        "spread[b]": errors * np.exp(0.5 * b),
        "curvature[b]": errors + 0.6 * b**2,
        "largest": np.where(np.arange(n) == 0, 8, errors),
    }.get(fault, errors)
    return pd.DataFrame({"a": a, "b": b, "y": 1 + 2 * a + errors})


def with_model(posterior, **fields):
    return dataclasses.replace(posterior, model=dataclasses.replace(posterior.model, **fields))


@pytest.mark.parametrize("family", [StudentT(), ExponentialPower(), Normal()])
def test_residuals_honour_the_law_the_scale_and_the_offset(family):
    data = frame().set_axis(np.arange(60) + 100)
    posterior = made_up("y ~ x + offset(k)", data, "~ x", family)
    draws, found = posterior.draws, residuals(posterior, data).to_frame()
    fitted = draws["coef"].mean(axis=0) @ [np.ones(60), data.x] + data.k
    scales = np.median(draws["scale"]) * np.exp(
        draws["scale_slope"].mean() * (data.x - data.x.mean())
    )
    z, shape = (data.y - fitted) / scales, np.median(draws.get(family.shape_name, 2))
    law = stats.t(shape) if "df" in draws else stats.gennorm(shape, scale=shape ** (1 / shape))
    scores = np.sign(z) * stats.norm.isf(law.sf(abs(z)))
    assert_allclose(found, np.c_[fitted, data.y - fitted, z, scores], rtol=2e-3)
    assert found.index.equals(data.index)


def test_remote_scores_stay_finite_and_in_order():
    z = np.array([-1e6, -40, -13, 0, 12, 1e3])
    assert_allclose(normal_scores("normal", np.inf, z, z, np.full(6, 0.5)), z, rtol=1e-4, atol=1e-9)
    assert_allclose(normal_scores("ep", np.float64(2), z, z, np.full(6, 0.5)), z, 4e-3, 1e-9)
    expected = special.ndtri_exp(stats.t.logcdf(-1e30, 3))
    far, half = np.array([1e30]), np.array([0.5])
    assert_allclose(normal_scores("t", np.float64(3), far, far, half), -expected, rtol=1e-4)


@pytest.mark.parametrize("coarsening", ["rounded", "censored"])
def test_intervals_are_treated_as_intervals(coarsening):
    data = simulated()
    posterior = of_kind("normal", "y ~ a", data)
    lower, upper = data.y.copy(), data.y.copy()
    if coarsening == "rounded":
        data["y"] = 0.5 + 3 * np.round((data.y - 0.5) / 3)
        lower, upper = data.y - 1.5, data.y + 1.5
        posterior = with_model(posterior, family=StudentT(1e9, rounding=3.0))
    else:
        data["y"] = data.y.clip(0, 3)
        lower, upper = data.y.where(data.y > 0, -np.inf), data.y.where(data.y < 3, np.inf)
        posterior = with_model(posterior, censored=Limits(np.float64(0), np.float64(3)))
    found = residuals(posterior, data)
    ends = (np.array([lower, upper]) - found.fitted) / np.median(posterior.draws["scale"])
    assert_allclose(stats.norm.cdf(found.quantile), stats.norm.cdf(ends).mean(axis=0), atol=1e-3)
    assert_array_equal(found.censored, np.isinf(upper) * 1 - np.isinf(lower))
    drawn = residuals(posterior, data, key=KEY).quantile
    assert stats.kstest(drawn, "norm").pvalue > 0.01
    assert drawn.std() > 1.1 * found.quantile.std()
    check = predictive_check(KEY, posterior, data, statistic=lambda y: np.isin(y, data.y).mean())
    assert (check.expected > 0.99) if coarsening == "rounded" else (0.5 < check.expected < 0.8)
    assert not predictive_check(KEY, posterior, data).misfit.any()


def test_residuals_without_a_law():
    data = simulated()
    mm, quantiles = (residuals(of_kind(a, "y ~ a", data), data) for a in ("mm", "quantile"))
    plain = data.y - np.polyval(np.polyfit(data.a, data.y, 1), data.a)
    assert mm.quantile is None
    assert_allclose(mm.standardised, plain / plain.std(), atol=0.04)
    assert_allclose((quantiles.raw < 0).mean(axis=1), LEVELS, atol=0.05)
    assert_allclose(stats.median_abs_deviation(quantiles.standardised, 1, scale="normal"), 1, 1e-3)
    assert_allclose(quantiles.to_frame().loc[0.9].raw, quantiles.raw[-1])


FAULTS = {
    "normal": ["skewness", "spread[b]", "curvature[b]", "largest"],
    "mm": ["skewness", "spread[b]", "curvature[b]"],
    "quantile": ["curvature[b]"],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_checks_name_each_fault_and_are_quiet_without_one(kind):
    def check(fault, seed=0):
        data = simulated(fault, seed)
        return predictive_check(jax.random.key(seed), of_kind(kind, "y ~ a + b", data), data, **FEW)

    for fault in FAULTS[kind]:
        found = check(fault)
        assert found.to_frame().misfit[fault]
        assert f"\n{fault.partition('[')[0]}: " in str(found)
    p_values = np.array([check(None, seed).p_value for seed in range(30)])
    assert ((p_values < 0.1).sum(axis=0) <= stats.binom.ppf(0.999, 30, 0.1)).all()


def test_a_users_statistic_has_its_known_law():
    data = simulated()
    posterior = of_kind("normal", "y ~ a", data)
    check = predictive_check(KEY, posterior, data, statistic=lambda y: {"mean": y.mean()})
    # The posterior and the new errors each add the variance of a mean.
    sd = posterior.draws["scale"].mean() * (2 / 250) ** 0.5
    expected = data.y.mean() + sd * np.array([0, -1.96, 1.96])
    assert_allclose([*check.observed, *check.lower, *check.upper], expected, atol=0.3 * sd)
    ends = predictive_check(KEY, posterior, data, statistic=lambda z: z[:2], of="residuals")
    assert ends.labels == ("value[0]", "value[1]")
    z = residuals(posterior, data).standardised[:2]
    assert_allclose(ends.p_value, 2 * stats.norm.sf(abs(z)), atol=0.1)


def test_rejected_rows_are_kept_out_of_an_mm_fits_replicates():
    data = simulated()
    posterior = of_kind("mm", "y ~ a", data)
    data.loc[:39, ["a", "y"]] = 30.0, -1e9
    check = predictive_check(KEY, posterior, data)
    assert not check.misfit.any()
    assert "40 rows that the fit rejects" in str(check)
    count = predictive_check(KEY, posterior, data, statistic=lambda y: (y < -20).sum(), **FEW)
    assert (count.lower, count.upper, count.p_value) == (40, 40, 1)


@pytest.mark.parametrize("kind", ["mm", "quantile"])
def test_a_check_with_counts_is_that_of_the_repeated_rows(kind):
    data = simulated()
    data["n"] = np.random.default_rng(1).poisson(np.exp(1 + 0.4 * data.b + 0.2 * data.a))
    repeated = data.loc[data.index.repeat(data.n)]
    posterior = of_kind(kind, "y ~ a + b", data)
    ours = predictive_check(KEY, posterior, data, counts="n")
    theirs = predictive_check(KEY, posterior, repeated)
    assert_allclose(ours.observed[1:], theirs.observed[1:])
    if kind == "mm":  # Equal rows have another rule for quantiles.
        raw = repeated.y.to_numpy() - jaxrobust.predict(KEY, posterior, repeated)
        low, median, high = np.quantile(raw, [0.1, 0.5, 0.9], axis=1, method="inverted_cdf")
        assert_allclose(ours.observed[0], np.sort((high + low - 2 * median) / (high - low))[500])
    assert_allclose(np.mean((ours.upper - ours.lower) / (theirs.upper - theirs.lower)), 1, 0.1)
    weighted = predictive_check(KEY, posterior, data, weights="n")
    assert_allclose(weighted.observed, ours.observed)
    assert np.mean((weighted.upper - weighted.lower) / (ours.upper - ours.lower)) > 1.8


@pytest.mark.parametrize("kind", ["mm", "quantile"])
def test_copies_of_a_row_in_one_cluster_tell_a_check_nothing_new(kind):
    data = simulated("curvature[b]")
    posterior = of_kind(kind, "y ~ a + b", data)
    copies = data.loc[data.index.repeat(3)]
    once = predictive_check(KEY, posterior, data, clusters=data.index, **FEW)
    thrice = predictive_check(KEY, posterior, copies, clusters=copies.index, **FEW)
    assert_allclose([once.lower, once.upper], [thrice.lower, thrice.upper], atol=1e-9)
    assert thrice.to_frame().misfit["curvature[b]"]


def test_the_trend_of_residuals_follows_the_weights():
    data = simulated()
    data["n"] = 1 + 4 * (data.y > 1 + 2 * data.a)
    data["part"] = np.digitize(data.b, [-1, 1])
    posterior = with_model(of_kind("quantile", "y ~ a", data), num_observations=750.0)
    ax = jaxrobust.plots.residual_trend(
        posterior, data, along="part", weights="n", ax=Figure().subplots()
    )
    data["z"] = residuals(posterior, data).standardised[2]
    repeated = data.loc[data.index.repeat(data.n)].groupby("part").z
    expected = repeated.apply(np.quantile, 0.5, method="inverted_cdf")
    solid = [line for line in ax.lines if line.get_linestyle() == "-"]
    assert_allclose(solid[2].get_ydata(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mm", "quantile"])
def test_traced_weights_and_clusters_match_the_hosts(kind):
    data = simulated()
    posterior, weights = of_kind(kind, "y ~ a", data), np.exp(data.b.to_numpy())

    def check(weights, clusters):
        return predictive_check(KEY, posterior, data, weights=weights, clusters=clusters, **FEW)

    clusters = np.arange(250) // 5
    batch = jax.jit(jax.vmap(check, (0, None)))(np.array([weights, weights - 1]), clusters)
    assert_allclose(batch.upper[0], check(weights, clusters).upper, atol=1e-3)
    assert_array_equal(batch.status, [Status.OK, Status.INVALID_INPUT])


def test_a_check_says_what_it_cannot_do():
    data = simulated().assign(g=lambda d: np.where(d.a > 0, "up", "down"))
    normal, mm, quantiles = (of_kind(a, "y ~ a", data) for a in ("normal", "mm", "quantile"))
    for posterior, options, message in (
        (normal, {"along": "g"}, "holds categories"),
        (normal, {"along": "c"}, "no column 'c'"),
        (normal, {"along": [1, 2]}, "one per row"),
        (normal, {"num_replicates": 5}, "at least 100"),
        (normal, {"of": "residuals"}, "give a statistic"),
        (quantiles, {"statistic": np.mean}, "no law of errors"),
        (normal, {"weights": data.a**2}, "likelihood has no weights"),
        (with_model(mm, num_effective=np.float64(9)), {"weights": data.a**2}, "Pass clusters="),
        (with_model(mm, num_decisive=np.float64(9)), {}, "Pass weights="),
        (with_model(mm, num_observations=1000.0), {}, "Pass counts="),
        (with_model(mm, num_observations=1000.0), {"statistic": np.mean}, "no replicated"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            predictive_check(KEY, posterior, data, **options)
    with pytest.warns(jaxrobust.ReliabilityWarning, match="INVALID_INPUT"):
        assert "no verdict" in str(predictive_check(KEY, normal, data, statistic=lambda y: np.nan))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t", "mm", "quantile"])
def test_traced_results_match_the_hosts_and_flag_bad_rows(kind):
    data = simulated("curvature[b]")
    formula = "y ~ a + b"
    posterior = made_up(formula, data) if kind == "t" else of_kind(kind, formula, data)
    posterior, x = dataclasses.replace(posterior, formula=None), data[["a", "b"]].to_numpy()

    def both(y):
        own = kind == "t" and predictive_check(KEY, posterior, x, y, statistic=jnp.max, **FEW)
        return residuals(posterior, x, y), predictive_check(KEY, posterior, x, y, **FEW), own

    batch = jax.jit(jax.vmap(both))(np.array([data.y, data.y.where(data.index != 3)]))
    first = jax.tree.map(lambda a: a[0], batch)
    for ours, theirs in zip(*map(jax.tree.leaves, (first, both(data.y))), strict=True):
        assert_allclose(ours, theirs, rtol=1e-3, atol=0.011)  # One replicate in a p-value.
    for result in batch[:2]:
        assert_array_equal(result.status, [Status.OK, Status.INVALID_INPUT])
    assert np.isnan(batch[1].p_value[1]).all()


def test_rounded_replicates_tie_with_the_decimals_of_the_data():
    data = frame().round(1)
    posterior = made_up("y ~ x + offset(k)", data, family=StudentT(rounding=0.1))
    found = predictive_check(
        KEY, posterior, data, statistic=lambda y: np.sum(y != y.round(1)), **FEW
    )
    assert found.upper == 0
    replicates = posterior.to_arviz(data).posterior_predictive.y.values
    assert_array_equal(replicates, replicates.round(1))
