"""Predictions, likelihoods and cross-validation, from made-up posteriors and real ones."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, Normal, ReliabilityWarning, Status, StudentT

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
        "scale_coef": rng.normal(0, 0.1, (4000, 1)),
    }
    shape = np.full(4000, getattr(family, "df", 0) or 0.0)
    if family.shape_name and not shape[0]:
        shape = draws[family.shape_name] = 1 + rng.lognormal(
            0, 0.5 if family.law == "ep" else 4, 4000
        )
    scales = draws["scale"][:, None] * np.exp(draws["scale_coef"] @ stats.zscore(Z).T)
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
