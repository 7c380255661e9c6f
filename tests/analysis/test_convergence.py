"""Diagnostics of chains against ArviZ, and modes and intervals against known laws."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxrobust
from jaxrobust import Posterior, summary


def chains(num_chains, num_draws):
    """Correlated, antithetic, heavy-tailed, tied, and two kinds of unmixed chains."""
    noise = np.random.default_rng(0).normal(size=(num_chains, num_draws))
    slow, quick = (signal.lfilter([1], [1, -a], noise) for a in (0.9, -0.4))
    spread = 1 + np.arange(num_chains)[:, None] % 2
    return np.stack(
        [slow, quick, np.exp(slow), slow.round(), noise + spread, noise * spread], axis=2
    )


@pytest.mark.parametrize(
    ("shape", "run"), [((4, 501), summary), ((32, 40), summary), ((32, 40), jax.jit(summary))]
)
def test_diagnostics_are_arvizs(shape, run):
    theirs = pytest.importorskip("arviz_stats.base").array_stats
    draws, axes = chains(*shape), {"chain_axis": 0, "draw_axis": 1}
    expected = {
        "rhat": theirs.rhat(draws, **axes),
        "ess_bulk": theirs.ess(draws, method="bulk", **axes),
        "ess_tail": theirs.ess(draws, method="tail", prob=(0.05, 0.95), **axes),
    }
    if shape[0] >= 32:
        expected["nested_rhat"] = theirs.rhat_nested(draws, np.arange(32) % 8, **axes)
    flat = {"a": draws.reshape(-1, 6)}
    table = run(
        Posterior(flat, np.zeros(draws[..., 0].size, int), None, shape[0], 1, None, markov=True)
    )
    for name, values in expected.items():
        assert_allclose(getattr(table, name), values, rtol=2e-3)
        assert_allclose(getattr(jaxrobust, name)(draws), values, rtol=2e-3)


@pytest.mark.parametrize(
    ("law", "mode"), [(stats.gamma(3), 2), (stats.expon(1), 1), (stats.cauchy(5), 5)]
)
def test_modes_and_shortest_intervals(law, mode):
    draws = {"df": law.ppf((np.random.default_rng(0).permutation(20000) + 0.5) / 20000)}
    posterior = Posterior(draws, np.zeros(20000, int), None, 4, 1, None, (), True, ("df",))
    table = summary(posterior, level=0.9, interval="hpd")
    below = np.linspace(0, 0.1, 1001)
    best = below[np.argmin(law.ppf(below + 0.9) - law.ppf(below))]
    assert_allclose(law.cdf([table.lower[0], table.upper[0]]), [best, best + 0.9], atol=1e-3)
    assert_allclose(table.mode, mode, atol=0.1)
    assert np.isnan([table.mean, table.sd]).all()
    assert str(table).splitlines()[1].split()[3:5] == ["-", "-"]


def test_a_tail_that_holds_every_draw_does_not_count_under_jit():
    flags = 1.0 * (np.random.default_rng(0).random((2, 100)) < 0.5)
    assert jax.jit(jaxrobust.ess_tail)(flags) == pytest.approx(jaxrobust.ess_tail(flags), rel=1e-3)
