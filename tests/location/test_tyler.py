"""The Hettmansperger-Randles median."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.sharding import Mesh
from jax.test_util import check_grads

import oracle
import samples
from jaxrobust import (
    DirichletProcess,
    ReliabilityWarning,
    Status,
    draw_weights,
    hr_median,
    sample_hr_median,
)

KEY = jax.random.key(0)
X = samples.student(np.random.default_rng(0), 50, 2) @ np.array([[2, 1], [0, 0.1]])
slow = pytest.mark.slow


def assert_solves_the_equations(x, weights, solution):
    """Rows at the median take the vector that balances the others."""
    z = (x - solution.value) @ np.linalg.cholesky(np.linalg.inv(solution.shape))
    weights, lengths = weights / weights.sum(), np.linalg.norm(z, axis=1)
    signs, held = z / np.where(lengths > 0, lengths, 1)[:, None], weights[lengths == 0].sum()
    pull = weights @ signs
    assert np.linalg.norm(pull) <= held + 1e-4
    moment = (signs.T * weights) @ signs + (np.outer(pull, pull) / held if held else 0)
    np.testing.assert_allclose(moment / np.trace(moment), np.eye(len(z.T)) / len(z.T), atol=1e-4)
    assert np.linalg.det(solution.shape) == pytest.approx(1)


def test_against_the_plain_iteration():
    solution, (centre, shape) = hr_median(X + 1.7e9), oracle.hettmansperger_randles(X)
    np.testing.assert_allclose(solution.value - 1.7e9, centre, atol=1e-5)
    np.testing.assert_allclose(solution.shape, shape, rtol=1e-4)


@pytest.mark.parametrize("kind", ["student", "likert", "rounded", "two clusters", "outliers"])
@pytest.mark.parametrize(("n", "k"), [(50, 2), pytest.param(9000, 6, marks=slow)])
def test_equations_and_equivariance(kind, n, k):
    rng = np.random.default_rng(1)
    for condition in (1, 1e4, 1e8) * 3:
        x, weights = samples.SPANNING[kind](rng, n, k), rng.uniform(1, 3, n)
        solution = hr_median(x, weights=weights)
        assert_solves_the_equations(x, weights, solution)
        forward, back = samples.affine_map(rng, k, condition)
        moved = hr_median(forward(x), weights=weights).value
        np.testing.assert_allclose(back(moved), solution.value, atol=1e-4)


def test_data_without_a_shape():
    with pytest.warns(ReliabilityWarning, match="NO_SHAPE"):
        assert hr_median(X * np.c_[np.ones(50), np.arange(50) % 5 == 0]).status == Status.NO_SHAPE
    with pytest.raises(ValueError, match="lie in one hyperplane"):
        hr_median(X[:, [0, 0]] * [1, 3])
    with pytest.raises(ValueError, match="needs more rows"):
        sample_hr_median(KEY, X[:2])


def test_draws_are_the_estimates_under_their_weights():
    posterior = sample_hr_median(KEY, X)
    weights = np.asarray(draw_weights(KEY, 50, range(20)), float)
    expected = [oracle.hettmansperger_randles(X, w)[0] for w in weights]
    np.testing.assert_allclose(posterior.draws["median"][:20], expected, atol=1e-4)
    np.testing.assert_allclose(posterior.model.estimate, hr_median(X).value, atol=1e-5)
    forward, back = samples.affine_map(np.random.default_rng(2), 2, 1e8)
    moved = sample_hr_median(KEY, forward(X)).draws["median"]
    np.testing.assert_allclose(back(moved), posterior.draws["median"], atol=1e-4)


@slow
def test_counts_batches_and_devices():
    counts, mesh = np.arange(50) % 3 * 2, Mesh(np.array(jax.devices()), "draws")
    posterior = sample_hr_median(KEY, X, counts=counts, num_draws=20, batch_size=3, mesh=mesh)
    weights = np.asarray(draw_weights(KEY, 50, range(20), counts=counts), float)
    expected = [hr_median(X, weights=w).value for w in weights]
    np.testing.assert_allclose(posterior.draws["median"], expected, atol=1e-4)


@slow
def test_a_strong_prior_takes_the_draws_to_its_centre(rank_promotion):
    base = dist.MultivariateNormal(np.array([1.0, 0.6]), np.cov(X.T))
    posterior = sample_hr_median(KEY, X, prior=DirichletProcess(2000, base), num_draws=20)
    assert np.all(np.abs(posterior.draws["median"].mean(0) - base.mean) < 0.05 * X.std(0))


@slow
def test_traced_data_sets():
    units = np.array([1e8, 1e-8])
    solution = jax.jit(jax.vmap(hr_median))(np.stack([X, X * units, X * [1, 0], X * np.inf]))
    assert solution.status.tolist() == 2 * [Status.OK] + 2 * [Status.INVALID_INPUT]
    assert np.isnan(solution.value[2:]).all()
    assert np.isnan(solution.shape[2:]).all()
    expected = hr_median(X)
    np.testing.assert_allclose(solution.value[0], expected.value, atol=1e-4)
    np.testing.assert_allclose(solution.value[1] / units, expected.value, atol=1e-4)
    np.testing.assert_allclose(
        solution.shape[1] / np.outer(units, units), expected.shape, rtol=1e-3
    )


@slow
def test_one_column():
    solution = hr_median(X[:, 0])
    assert (solution.value, solution.shape.tolist()) == (np.median(X[:, 0]), [[1]])


@slow
def test_derivatives(x64):
    @jax.jit
    def solve(x, weights):
        solution = hr_median(x, weights=weights)
        return solution.value, solution.shape

    weights = jnp.linspace(1, 2, 50)
    for w in weights, weights.at[np.abs(X).sum(1).argmin()].set(25):  # The second is on a row.
        check_grads(solve, (jnp.asarray(X), w), 1, eps=1e-6)
