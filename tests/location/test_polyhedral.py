"""The norms with flat faces: p = 1 and p = inf."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from scipy import stats

import oracle
import samples
from jaxrobust import (
    DirichletProcess,
    Status,
    draw_weights,
    median,
    quantile,
    sample_median,
    sample_quantile,
)

KEY = jax.random.key(0)
X = samples.student(np.random.default_rng(0), 50, 2)
slow = pytest.mark.slow


def by_column(x, weights, u):
    pairs = zip(x.T, (1 + np.asarray(u)) / 2, strict=True)
    return [np.quantile(c, level, weights=weights, method="inverted_cdf") for c, level in pairs]


def assert_minimises(x, weights, u, value):
    """Compares objectives, since the minimiser need not be unique."""
    best = oracle.linear_program(x, weights, u)
    gain = np.abs(x - value).max(1) - np.abs(x - best).max(1) + (best - value) @ u
    assert weights @ gain / weights.sum() <= 1e-6 * oracle.spread(x) + np.spacing(best).max()


@pytest.mark.parametrize("kind", samples.KINDS)
def test_columns_are_exact_whatever_their_units(kind):
    rng = np.random.default_rng(1)
    for units in [1, 1], [1e-150, 1e150]:
        x, weights = samples.KINDS[kind](rng, 50, 2) * units, rng.exponential(size=50)
        x[7, 0], u = 1e300, rng.uniform(-0.7, 0.7, 2)
        assert quantile(x, u, weights=weights, p=1).value.tolist() == by_column(x, weights, u)
        assert median(x, p=1).value.tolist() == np.median(x, axis=0).tolist()


@pytest.mark.parametrize("kind", samples.KINDS)
@pytest.mark.parametrize(("n", "k"), [(50, 2), pytest.param(120, 7, marks=slow)])
def test_the_maximum_norm_against_a_linear_program(kind, n, k):
    rng = np.random.default_rng(2)
    for length, weights in zip([0, 0, 0.5, 0.95], [1, 0, 1, 0], strict=True):
        x = samples.KINDS[kind](rng, n, k) * 10 ** rng.uniform(-12, 12)
        weights, u = np.ones(n) if weights else rng.exponential(size=n), rng.normal(size=k)
        u *= length / np.abs(u).sum()
        assert_minimises(x, weights, u, quantile(x, u, weights=weights, p=np.inf).value)


def test_the_maximum_norm_in_the_plane_is_a_turned_sum():
    """max(|a|, |b|) is (|a + b| + |a - b|) / 2, which also holds for remote rows."""
    x = np.where(np.arange(50)[:, None] % 5, X, [1e6, 1e6] + X.round(1) * [1, 0])
    turn, weights = np.array([[1, 1], [1, -1]]), np.random.default_rng(3).exponential(size=50)
    expected = turn @ by_column(x @ turn, weights, [0, 0]) / 2
    np.testing.assert_allclose(median(x, weights=weights, p=np.inf).value, expected, atol=1e-5)


def test_the_centre_of_many_minimisers_is_symmetric():
    value = median(X, p=np.inf).value
    np.testing.assert_allclose(median(-X[::-1, ::-1], p=np.inf).value, -value[::-1], atol=1e-5)
    line = X[:, :1] * [1, 2]
    np.testing.assert_allclose(median(line, p=np.inf).value, np.median(line, axis=0))


@slow
@pytest.mark.parametrize("kind", ["student", "likert", "binary", "constant column", "timestamps"])
def test_draws(kind):
    x = samples.KINDS[kind](np.random.default_rng(4), 400, 3)
    u, weights = np.array([[0, 0, 0], [0.2, -0.5, 0.1]]), draw_weights(KEY, 400, range(6))
    low, high = (sample_quantile(KEY, x, u, p=p, num_draws=100) for p in (1, np.inf))
    for i, w in enumerate(np.asarray(weights, float)):
        for j in range(2):
            assert low.draws["quantile"][i, j].tolist() == by_column(x, w, u[j])
            assert_minimises(x, w, u[j], high.draws["quantile"][i, j])
    assert low.model.estimate[0].tolist() == np.median(x, axis=0).tolist()
    assert_minimises(x, np.ones(400), u[1], high.model.estimate[1])


@slow
def test_each_column_has_its_exact_law_under_a_prior(rank_promotion):
    units, num_draws = np.array([1e-6, 1e6]), 4000
    x, prior = X[:10] * units, DirichletProcess(8, dist.Normal(units, units).to_event(1))
    draws = sample_median(KEY, x, p=1, prior=prior, num_draws=num_draws).draws["median"]
    for t in 0, 0.4, 0.8:
        mass = 8 * stats.norm.cdf(t - 1) + (X[:10] <= t).sum(0)
        share, expected = (draws <= t * units).mean(0), stats.beta.sf(0.5, mass, 18 - mass)
        assert np.all(np.abs(share - expected) < 4 * np.sqrt(expected * (1 - expected) / num_draws))


@slow
@pytest.mark.parametrize("p", [1, np.inf])
def test_traced_data_sets(p):
    solution = jax.jit(jax.vmap(lambda x: median(x, p=p)))(np.stack([X, X * np.nan]))
    np.testing.assert_allclose(solution.value[0], median(X, p=p).value, atol=1e-5)
    assert solution.status.tolist() == [Status.OK, Status.INVALID_INPUT]
    assert np.isnan(solution.value[1]).all()


@slow
@pytest.mark.parametrize("p", [1, np.inf])
def test_derivatives(p, x64):
    rng = np.random.default_rng(5)
    solve = jax.jit(lambda x, weights, u: quantile(x, u, weights=weights, p=p).value)
    for _ in range(4):
        x, u = jnp.asarray(samples.student(rng, 12, 3)), jnp.array([0.3, 0.1, -0.2])
        check_grads(solve, (x, jnp.asarray(rng.uniform(1, 2, 12)), u), 1, eps=1e-6)
        # With equal weights there are many minimisers, and their centre moves smoothly too.
        check_grads(lambda x, u=u: solve(x, jnp.ones(12), 0 * u), (x,), 1, eps=1e-6)
