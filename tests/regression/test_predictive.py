"""Predictions, likelihoods and cross-validation, from made-up posteriors and real ones."""

import dataclasses
import tracemalloc
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, Normal, ReliabilityWarning, Status, StudentT
from jaxrobust.regression import batches, validation
from jaxrobust.regression.scored import checked_rows

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = pd.DataFrame({"time": 1.7e9 + 100 * RNG.normal(size=50), "dose": RNG.normal(size=50)})
Z = RNG.normal(size=(50, 1))
Y = (X.time - 1.7e9) / 100 + RNG.normal(size=50)
FAMILIES = [StudentT(), ExponentialPower(), Normal(), StudentT(rounding=0.5), StudentT(df=2.5)]


def made_up(family):
    """A posterior, and its fitted values, scales and shapes as ``(draws, rows)``."""
    rng = np.random.default_rng(1)
    model = jaxrobust.prepare_regression(X, Y, family=family, scale_x=Z).model
    slopes = [0.01, 0] + rng.normal(size=(4000, 2)) * [1e-3, 0.1]
    draws = {
        "coef": np.c_[-1.7e9 * slopes[:, 0], slopes],
        "scale": rng.lognormal(0, 0.1, 4000),
        "scale_slope": rng.normal(0, 0.1, (4000, 1)),
    }
    shape = np.full(4000, getattr(family, family.shape_name, 0) or 0.0)
    if family.shape_name and not shape[0]:
        shape = draws[family.shape_name] = 1 + rng.lognormal(
            0, 0.5 if family.law == "ep" else 4, 4000
        )
    scales = draws["scale"][:, None] * np.exp(draws["scale_slope"] @ (Z - Z.mean()).T)
    posterior = jaxrobust.Posterior(draws, np.zeros(4000, np.int32), model, 4, 50, model.names)
    return posterior, slopes @ (X - [1.7e9, 0]).to_numpy().T, scales, shape[:, None]


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_log_likelihood_is_scipys(family):
    posterior, fitted, scales, shape = made_up(family)
    expected = quadrature.log_likelihood(family, Y.to_numpy() - fitted, scales, shape)
    assert_allclose(jaxrobust.log_likelihood(posterior, X, Y, scale_x=Z), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("family", FAMILIES[:3], ids=repr)
def test_predictions_follow_the_error_law(family):
    posterior, fitted, scales, shape = made_up(family)
    shuffled = X[["dose", "time"]].assign(unused="text")
    assert_allclose(
        jaxrobust.predict(KEY, posterior, shuffled, scale_x=Z, noise=False), fitted, atol=1e-7
    )
    z = (jaxrobust.predict(KEY, posterior, X, scale_x=Z) - fitted) / scales
    if family.law == "ep":
        u = stats.gennorm.cdf(z, shape, scale=shape ** (1 / shape))
    else:
        u = special.stdtr(shape if family.law == "t" else np.inf, z)
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(u.T) - np.eye(50)).max() < 5 / 4000**0.5


def test_rows_that_do_not_suit_the_fit_are_refused():
    posterior = made_up(StudentT())[0]
    for message, x, z in [
        ("lacks the column 'dose'", X[["time"]], Z),
        (r"shape \(rows, 2\)", np.ones((50, 3)), Z),
        ("scale_x must be given", X, None),
        ("rows but y has 50", X[1:], Z[1:]),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxrobust.log_likelihood(posterior, x, Y, scale_x=z)
    with pytest.raises(ValueError, match="the 50 rows that were fitted"):
        jaxrobust.loo(posterior, X[1:], Y[1:], scale_x=Z[1:])


def test_coarse_draws_give_no_predictions():
    posterior = jax.tree.map(jax.numpy.asarray, made_up(Normal())[0])
    with pytest.warns(ReliabilityWarning, match="too coarse"):
        assert np.isnan(jaxrobust.predict(KEY, posterior, X, scale_x=Z, noise=False)).all()


def test_a_large_fitted_value_does_not_excuse_coarse_draws():
    posterior = made_up(Normal())[0]
    posterior.draws["coef"][:, 0] += 1e5
    assert np.isnan(jax.jit(lambda p: jaxrobust.predict(KEY, p, X, scale_x=Z))(posterior)).all()


def test_a_host_posterior_can_be_closed_over():
    posterior = made_up(StudentT())[0]

    def both(key):
        new = jaxrobust.predict(key, posterior, X, scale_x=Z)
        return new, jaxrobust.log_likelihood(posterior, X, Y, scale_x=Z)

    for traced, plain in zip(jax.jit(both)(KEY), both(KEY), strict=True):
        assert_allclose(traced, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_rows_come_out_alike_in_any_batches_and_on_either_side(monkeypatch):
    posterior = made_up(StudentT())[0]
    x = (X - [1.7e9, 0]).to_numpy()
    posterior.draws["coef"][:, 0] = 0

    def scores(posterior):
        rows = checked_rows(posterior, x, Y, Z)
        new = jaxrobust.predict(KEY, posterior, x, scale_x=Z)
        return new, rows.map(validation._leave_out, "t", None)

    expected = scores(posterior)
    monkeypatch.setattr(batches, "_HOST_ENTRIES", 8 * 4000)
    monkeypatch.setattr(batches, "_DEVICE_ENTRIES", 8 * 4000)
    for each in posterior, jax.device_put(posterior):
        for found, wanted in zip(*map(jax.tree.leaves, (scores(each), expected)), strict=True):
            assert_allclose(found, wanted, rtol=1e-4, atol=2e-4)


def test_predict_holds_little_more_than_its_result():
    posterior, x, z = made_up(StudentT())[0], np.tile(X, (20, 1)), np.tile(Z, (20, 1))
    tracemalloc.start()
    try:
        size = jaxrobust.predict(KEY, posterior, x, scale_x=z, noise=False).nbytes
        assert tracemalloc.get_traced_memory()[1] < 1.6 * size
    finally:
        tracemalloc.stop()


def test_loo_is_arvizs():
    array_stats = pytest.importorskip("arviz_stats.base").array_stats
    posterior = made_up(StudentT())[0]
    logs = jaxrobust.log_likelihood(posterior, X, Y, scale_x=Z).T
    weights, k = array_stats.psislw(logs, axis=-1)
    with pytest.warns(ReliabilityWarning, match=f"{(k > 0.7).sum()} of 50 rows are INFLUENTIAL"):
        found = jaxrobust.loo(posterior, X, Y, scale_x=Z)
    assert_allclose(found.pointwise, special.logsumexp(weights + logs, axis=1), atol=1e-4)
    assert_allclose(found.pareto_k, k, atol=0.01)
    failed = dataclasses.replace(posterior, status=posterior.status + Status.NOT_MIXED)
    with pytest.warns(ReliabilityWarning, match="NOT_MIXED"):
        assert not jaxrobust.loo(failed, X, Y, scale_x=Z).ok.any()


def test_loo_matches_the_exact_normal_answer_and_prefers_t_given_outliers():
    x, y = X.dose.to_numpy(), np.random.default_rng(2).normal(size=50)
    design = np.c_[np.ones(50), x]
    hat = design @ np.linalg.pinv(design)
    r, free = y - hat @ y, 1 - np.diag(hat)
    variance = (r @ r - r**2 / free) / 47 / free
    found = jaxrobust.loo(jaxrobust.sample_regression(KEY, x, y, family=Normal()), x, y)
    assert_allclose(found.pointwise, stats.t.logpdf(r / free, 47, scale=variance**0.5), atol=0.05)

    wild, fits = np.r_[30, -25, 20, y[3:]], {}
    with pytest.warns(ReliabilityWarning, match="of 50 rows are INFLUENTIAL"):
        fits["normal"] = jaxrobust.loo(
            jaxrobust.sample_regression(KEY, x, wild, family=Normal()), x, wild
        )
    fits["t"] = jaxrobust.loo(jaxrobust.sample_regression(KEY, x, wild), x, wild)
    table = jaxrobust.compare(fits)
    assert list(table.index) == ["t", "normal"]
    assert table.num_failed.t == 0 < table.num_failed.normal
    assert table.elpd_diff.normal == fits["normal"].elpd - fits["t"].elpd
    with pytest.raises(ValueError, match="differ in their responses"):
        jaxrobust.compare({**fits, "other": found})


def loo_of(posterior, x=X, y=Y, z=Z):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*INFLUENTIAL")
        return jaxrobust.loo(posterior, x, y, scale_x=z)


def test_loo_knows_the_fitted_data_in_any_order_and_refuses_others():
    posterior, order = made_up(StudentT())[0], np.random.default_rng(3).permutation(50)
    shuffled = X.iloc[order], Y.iloc[order].astype("float32"), Z[order]
    assert_allclose(loo_of(posterior, *shuffled).elpd, loo_of(posterior).elpd, rtol=1e-5)
    for other in [
        {"y": 0.8 * Y},
        {"y": Y + 0.01},
        {"y": Y.to_numpy()[order]},
        {"y": Y + 0.1 * (np.arange(50) == 7)},
        {"x": X + np.array([1, 0])},
        {"x": X * [1, -1]},
        {"z": 2 * Z},
    ]:
        with pytest.raises(ValueError, match="not the data that were fitted"):
            loo_of(posterior, **other)


@pytest.mark.slow
def test_loo_flags_traced_data_that_were_not_fitted():
    x, y = X.dose.to_numpy(), 100 + Y.to_numpy()

    def fit(key):
        return jaxrobust.sample_regression(key, x, y, family=Normal())

    host, device = fit(KEY), jax.jit(fit)(KEY)
    for posterior in host, device:
        batch = jax.jit(jax.vmap(jaxrobust.loo, (None, None, 0)))(
            posterior, x, np.stack([y, y + 0.1])
        )
        assert (np.array([[Status.OK, Status.INVALID_INPUT]]) == batch.status.T).all()
        assert_allclose(batch.elpd, [jaxrobust.loo(host, x, y).elpd, np.nan], rtol=1e-4)
    assert jaxrobust.loo(jax.device_get(device), x, y).ok.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [Normal(), StudentT(), ExponentialPower(1.3), StudentT(rounding=0.1)], ids=repr
)
def test_compare_scores_every_fit_on_the_cells_of_the_rounded_one(family):
    array_stats = pytest.importorskip("arviz_stats.base").array_stats
    posterior, fitted, scales, shape = made_up(family)
    fits = {"rounded": loo_of(made_up(StudentT(rounding=0.5))[0]), "other": loo_of(posterior)}
    r, power = Y.to_numpy() - fitted, shape if family.law == "ep" else 2
    law = stats.t(shape) if family.law == "t" else stats.gennorm(power, 0, power ** (1 / power))
    masses = law.sf((abs(r) - 0.25) / scales) - law.sf((abs(r) + 0.25) / scales)
    weights, _ = array_stats.psislw(quadrature.log_likelihood(family, r, scales, shape).T, axis=-1)
    table = jaxrobust.compare(fits)
    assert_allclose(table.elpd.other, special.logsumexp(weights, 1, masses.T).sum(), atol=0.01)
    assert table.elpd.rounded == fits["rounded"].elpd


@pytest.mark.slow
def test_a_rounded_rows_weight_is_its_mean_precision_over_its_cell():
    posterior, fitted, scales, df = made_up(StudentT(rounding=3))
    family, r = posterior.model.family, Y.to_numpy() - fitted
    # Weighting the mixture by the precision gives a t law with two more degrees of freedom.
    weighted = quadrature.log_likelihood(family, r, scales * (df / (df + 2)) ** 0.5, df + 2)
    expected = np.exp(weighted - quadrature.log_likelihood(family, r, scales, df)).mean(axis=0)
    assert_allclose(jaxrobust.outlier_weights(posterior, X, Y, scale_x=Z), expected, rtol=2e-3)
