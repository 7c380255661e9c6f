"""The frame of fitted values, and the groups that ArviZ needs."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import jaxrobust as jr
from fits import frame, made_up
from jaxrobust.core.resistant import ResistantFit

KEY = jax.random.key(0)
DATA = frame().rename(index="r{}".format)


@pytest.mark.parametrize("family", [jr.StudentT(), jr.ExponentialPower(), jr.Normal()])
def test_a_new_response_falls_in_its_interval_as_often_as_stated(family):
    posterior, new = made_up("y ~ x + g + offset(k)", DATA, "~ x", family), DATA[:5]
    table = jr.predictions(KEY, posterior, new.drop(columns="y"), level=0.8)
    assert table.index.equals(new.index)
    assert table.columns.name == "y"
    fitted, draws = jr.predict(KEY, posterior, new, noise=False), posterior.draws
    np.testing.assert_allclose(table.iloc[:, :3].T, np.quantile(fitted, [0.5, 0.1, 0.9], axis=0))
    scales = draws["scale"] * np.exp(np.outer(new.x - DATA.x.mean(), draws["scale_slope"]))
    law = stats.t(draws.get("df", np.inf))
    if (power := draws.get("power")) is not None:
        law = stats.gennorm(power, scale=power ** (1 / power))
    for end, share in (table.predictive_lower, 0.1), (table.predictive_upper, 0.9):
        below = law.cdf((end.to_numpy() - fitted).T / scales).mean(axis=1)
        np.testing.assert_allclose(below, share, atol=3 * np.sqrt(0.09 / 4000))


def test_failed_draws_stay_in():
    posterior = made_up("y ~ x", DATA)
    posterior.draws["coef"][7], posterior.status[7] = np.nan, jr.Status.INVALID_INPUT
    with pytest.warns(jr.ReliabilityWarning, match="1 of 4000 draws"):
        assert jr.predictions(KEY, posterior, DATA).isna().all(axis=None)


def test_a_carried_fit_is_not_passed_on_in_silence():
    posterior = made_up("y ~ x", DATA)
    found = ResistantFit(np.True_, np.zeros(2), np.ones(()), np.arange(60) < 3)
    model = dataclasses.replace(posterior.model, resistant=found)
    with pytest.warns(jr.ReliabilityWarning, match="bad leverage"):
        jr.predictions(KEY, dataclasses.replace(posterior, model=model), DATA)


def test_replicates_for_arviz_are_like_the_recorded_responses():
    data = DATA.assign(y=(2 * DATA.y + DATA.k).round() + 0.25)
    posterior = made_up("I(y / 2) ~ x + offset(k)", data, family=jr.StudentT(rounding=0.5))
    groups = posterior.to_arviz(data)
    observed, replicas = (
        groups[name]["I(y _ 2)"] for name in ("observed_data", "posterior_predictive")
    )
    assert replicas.dims == ("chain", "draw", "row")
    assert list(replicas.row) == list(data.index)
    np.testing.assert_array_equal(observed, data.y / 2)
    np.testing.assert_array_equal(replicas % 0.5, 0.125)
    fitted = jr.predict(KEY, posterior, data, noise=False)
    assert abs(np.median(replicas.values.reshape(fitted.shape) - fitted)) < 0.02
    with pytest.raises(ValueError, match="60 rows that were fitted"):
        posterior.to_arviz(data[1:])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_finds_our_loo_for_a_fit_without_predictors():
    import arviz

    posterior = dataclasses.replace(made_up("y ~ 1", DATA), formula=None)
    groups = posterior.to_arviz(None, DATA.y.to_numpy(), key=KEY)
    theirs = arviz.loo(groups, reff=1, pointwise=True)
    pointwise = theirs.elpd_i if hasattr(theirs, "elpd_i") else theirs.loo_i
    np.testing.assert_allclose(pointwise, jr.loo(posterior, None, DATA.y).pointwise, atol=1e-3)
    replicas = groups["posterior_predictive"]["y"].values.reshape(4000, 60)
    assert abs(stats.spearmanr(replicas[:, 0], replicas[:, 1]).statistic) < 0.1
