"""Simulation-based calibration of a conjugate model, with right and wrong samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from jaxrobust import ReliabilityWarning, simulation_based_calibration

KEY, COUNT, CHAINS, LENGTH = jax.random.key(0), 2000, 2, 100
CORRELATION = 0.95  # These chains are worth about five draws.


def simulate(key):
    mean, noise = jax.random.normal(key, (2,))
    truth = dict.fromkeys(["right", "narrow", "shifted", "slow", "broken"], mean)
    return mean + noise, truth | {"sign": mean > 0}


def fit(key, y):
    """The posterior is normal, with mean y / 2 and variance 1 / 2."""
    z = jax.random.normal(key, (LENGTH, CHAINS))

    def step(state, noise):
        return CORRELATION * state + (1 - CORRELATION**2) ** 0.5 * noise, state

    slow = jax.lax.scan(step, z[0], jnp.roll(z, -1, axis=0))[1]
    broken = jnp.where(y > 2, jnp.nan, z)
    errors = {"right": z, "narrow": 0.7 * z, "shifted": z + 0.3, "slow": slow, "broken": broken}
    draws = {name: y / 2 + 0.5**0.5 * a.T.ravel() for name, a in errors.items()}
    draws["sign"] = draws["right"] > 0
    return jaxrobust.Posterior(draws, jnp.zeros(CHAINS * LENGTH, int), None, CHAINS, 1, None)


@pytest.fixture(scope="module")
def found():
    with (
        pytest.warns(ReliabilityWarning, match=f"of {COUNT} replicates failed"),
        pytest.warns(ReliabilityWarning, match="draws of slow for each rank"),
    ):
        return simulation_based_calibration(KEY, simulate, fit, num_replicates=COUNT, keep=True)


def test_only_wrong_posteriors_fail_despite_ties_and_autocorrelation(found):
    table = found.to_frame().set_index("quantity")
    assert (table.p_value[["right", "slow", "sign"]] > 1e-3).all()
    assert (table.p_value[["narrow", "shifted"]] < 1e-6).all()
    assert_allclose(found.p_value, stats.chisquare(found.counts, axis=1).pvalue, rtol=1e-8)


def test_failures_are_counted_and_ranks_are_kept(found):
    table, lines = found.to_frame().set_index("quantity"), found.replicates
    assert_allclose(found.num_failed / COUNT, stats.norm.sf(2**0.5), atol=1.2 / COUNT**0.5)
    assert table.num_undefined["broken"] == table.num_undefined.sum() == found.num_failed
    assert lines["rank"].isna().sum() == found.num_failed
    sign = lines[lines.quantity == "sign"]
    assert (abs(sign.fraction * (sign.num_draws + 1) - sign["rank"] - 0.5) < 0.5001).all()
    assert stats.kstest(sign.fraction, "uniform").pvalue > 1e-3


def test_the_band_holds_a_flat_histogram_and_shows_a_wrong_one(found):
    axes = jaxrobust.plots.ranks(found, var=["narrow", "right"], ax=Figure().subplots(1, 2))
    band, *bars = axes[0].patches
    lower, upper = band.get_y(), band.get_y() + band.get_height()
    assert [bar.get_height() for bar in bars] == list(
        found.counts[found.quantities.index("narrow")]
    )
    assert min(bars[0].get_height(), bars[-1].get_height()) > upper
    flat = np.random.default_rng(0).multinomial(COUNT, [0.05] * 20, 10_000)
    assert 0.945 < ((flat >= lower) & (flat <= upper)).all(axis=1).mean() < 0.975
    assert axes[1].texts[0].get_text() == f"{found.num_failed} failed"


@pytest.mark.slow
def test_under_jit(found):
    traced = jax.jit(
        lambda key: simulation_based_calibration(key, simulate, fit, num_replicates=COUNT)
    )(KEY)
    assert_allclose(traced.counts, found.counts, atol=1)
    assert_allclose(traced.mean_draws, found.mean_draws, rtol=1e-3)


def test_a_fit_must_give_draws():
    with pytest.raises(TypeError, match="from_draws"):
        simulation_based_calibration(KEY, simulate, lambda key, y: y)
