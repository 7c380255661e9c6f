import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust
from jaxrobust import ReliabilityWarning, Status
from samples import student


def test_the_spherical_normal_has_its_known_variance():
    """In three dimensions the spatial median's variance is 3 pi / 8 times the mean's."""
    n = 40000
    limit = jaxrobust.normal_limit(1e9 + 5 * np.random.default_rng(0).normal(size=(n, 3)))
    assert_allclose(n * limit.covariance / 25, 3 * np.pi / 8 * np.eye(3), atol=8 / np.sqrt(n))


def test_one_column_has_the_variance_of_a_sample_quantile():
    n, levels = 200000, np.array([0.25, 0.5])
    x = np.random.default_rng(1).uniform(size=n)
    limit = jaxrobust.normal_limit(x, 2 * levels[:, None] - 1)
    expected = np.minimum.outer(levels, levels) - np.outer(levels, levels)
    # The density estimate rests on about n ** (2 / 3) / 2 rows, and enters squared.
    assert_allclose(n * limit.covariance, expected, rtol=4 * 2 * np.sqrt(2) * n ** (-1 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("p", [2, 3])
def test_the_joint_posterior_approaches_the_limit(p):
    n, size = 10000, 4000
    x = student(np.random.default_rng(2), n, 3) @ np.array([[1, 0.5, 0], [0, 1, 0.3], [0, 0, 2]])
    u = np.array([[0, 0, 0], [0.4, 0.1, 0], [-0.2, 0.3, 0.3]])
    limit = jaxrobust.normal_limit(x, u, p=p)
    posterior = jaxrobust.sample_quantile(jax.random.key(0), x, u, p=p, num_draws=size)
    z = ((posterior.draws["quantile"] - limit.mean) / limit.sd).reshape(size, -1)
    assert np.abs(limit.correlation[:3, 3:]).max() > 0.5
    assert_allclose(z.mean(axis=0), 0, atol=4 / np.sqrt(size) + 2 / np.sqrt(n))
    assert_allclose(np.cov(z.T), limit.correlation, atol=4 * np.sqrt(2 / size) + 2 / np.sqrt(n))


@pytest.mark.slow
def test_counts_constant_columns_and_batches():
    rng = np.random.default_rng(3)
    x, counts = student(rng, 200, 3) * [1, 1, 0], rng.integers(0, 3, 200)
    limit = jaxrobust.normal_limit(x, counts=counts)
    assert limit.sd[2] == 0
    repeated = x.repeat(counts, axis=0)
    batch = jax.jit(jax.vmap(jaxrobust.normal_limit))(np.stack([repeated, 2 * repeated]))
    assert_allclose(batch.covariance, [limit.covariance, 4 * limit.covariance], atol=1e-6)


def test_a_limit_that_ties_a_line_or_a_gap_decide_is_flagged():
    rng = np.random.default_rng(4)
    tied, line = rng.integers(1, 6, (200, 3)), student(rng, 200, 1) * [1, 2, 3]
    split = rng.normal(size=200) + 40 * (np.arange(200) % 2)
    for x, p in (tied, 1.2), (line, 2), (split, 2), (tied[:, 0], 2):
        with pytest.warns(ReliabilityWarning, match="UNSTABLE"):
            assert jaxrobust.normal_limit(x, p=p).status == Status.UNSTABLE


def test_a_quantile_with_too_few_rows_beyond_it_has_no_limit():
    for seed in range(30):
        x = np.random.default_rng(seed).lognormal(size=30)
        with pytest.warns(jaxrobust.ReliabilityWarning, match="UNSTABLE"):
            assert not jaxrobust.normal_limit(x, [0.98]).ok
