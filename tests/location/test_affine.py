"""Transformation and retransformation. Quick tests share the shape (50, 3), to compile little."""

import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads

import oracle
import samples
from jaxrobust import (
    DirichletProcess,
    ReliabilityWarning,
    Status,
    draw_weights,
    median,
    quantile,
    sample_median,
    sample_quantile,
)

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "affine.json").read_text())
X = np.array(REFERENCE["X"])
KEY = jax.random.key(0)
slow = pytest.mark.slow


def by_definition(x, subset, weights, u=None, p=2.0):
    """Answers for (draws, n) weights that are already zero where they should be."""
    edges, q = (x[subset[1:]] - x[subset[0]]).T, p / (p - 1)
    if u is not None:
        turned = np.linalg.solve(edges, u)
        u = turned * oracle.norm(np.array(u), q) / oracle.norm(turned, q)
    z = np.linalg.solve(edges, (x - x[subset[0]]).T).T
    return x[subset[0]] + oracle.solve(z, weights, u, p) @ edges.T


def without(subset, weights):
    return np.atleast_2d(weights) * ~np.isin(np.arange(np.shape(weights)[-1]), subset)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case["p"] == 2 else slow) for case in REFERENCE["cases"]],
)
def test_given_subsets(case):
    solution = median(X, p=case["p"], affine=case["alpha"])
    assert solution.subset.tolist() == case["alpha"]
    np.testing.assert_allclose(solution.value, case["expected"], atol=1e-5, rtol=0)


def test_the_search_finds_the_best_of_all_subsets():
    shape = oracle.hettmansperger_randles(X)[1]
    y, best = X @ np.linalg.cholesky(np.linalg.inv(shape)), np.inf
    triples = np.array(list(itertools.combinations(range(50), 3)))
    for base in range(50):
        edges = y[triples[(triples != base).all(axis=1)]] - y[base]
        ratios = (edges**2).sum((1, 2)) / 3 / np.abs(np.linalg.det(edges)) ** (2 / 3)
        best = min(best, ratios.min())
    assert best == pytest.approx(1.0054, abs=1e-4)
    assert oracle.criterion(X, median(X, affine=True).subset, shape) < best + 1e-3


@pytest.mark.parametrize("kind", samples.SPANNING)
@pytest.mark.parametrize(
    ("n", "k"), [(50, 3), pytest.param(600, 2, marks=slow), pytest.param(150, 8, marks=slow)]
)
def test_equivariance_under_bad_maps(kind, n, k):
    rng = np.random.default_rng(1)
    for condition in (1, 1e4, 1e8) * 3:
        x, weights = samples.SPANNING[kind](rng, n, k), rng.uniform(1, 2, n)
        forward, back = samples.affine_map(rng, k, condition)
        for options in {}, {"weights": weights}:
            before, after = (median(a, affine=True, **options) for a in (x, forward(x)))
            assert before.subset.tolist() == after.subset.tolist()
            np.testing.assert_allclose(back(after.value), before.value, atol=1e-4)


def test_weighted_quantiles_follow_the_definition_in_any_order():
    rng, u = np.random.default_rng(2), np.array([0.5, -0.3, 0.1])
    weights = rng.exponential(size=50) * (np.arange(50) % 4 > 0)
    solution = quantile(X, u, weights=1e-200 * weights, affine=True)
    subset = solution.subset
    assert weights[subset].all()
    expected = by_definition(X, subset, without(subset, weights), u)[0]
    np.testing.assert_allclose(solution.value, expected, atol=1e-4)
    shuffled = quantile(X, u, weights=weights, affine=subset[[0, 3, 1, 2]])
    np.testing.assert_allclose(shuffled.value, expected, atol=1e-4)


def test_the_subset_spares_heavy_rows():
    for row in median(X, affine=True).subset:
        heavy = median(X, weights=np.where(np.arange(len(X)) == row, 100, 1), affine=True)
        np.testing.assert_allclose(heavy.value, X[row], atol=1e-6)


def test_directions_map_like_the_rows():
    matrix, u = np.array([[1, 1, 0], [1, 1 + 1e-7, 0], [5, 0, 1e-3]]), np.array([0.5, -0.3, 0.1])
    turned = matrix @ u * np.linalg.norm(u) / np.linalg.norm(matrix @ u)
    after = quantile(X @ matrix.T, turned, affine=True).value
    before = quantile(X, u, affine=True).value
    np.testing.assert_allclose(np.linalg.solve(matrix, after), before, atol=1e-4)


def test_host_data_keep_their_digits():
    shifted = median(X + 1.7e9, affine=True).value
    np.testing.assert_allclose(shifted - 1.7e9, median(X, affine=True).value, atol=1e-5)
    tied = np.where(np.arange(50)[:, None] % 3, X[0], X)
    assert median(tied, affine=True).value.tolist() == X[0].tolist()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X * [1, 0, 1], {"affine": True}, "column 1 is constant"),
        (np.c_[X[:, :2], X[:, 0] - X[:, 1]] + 1e9, {"affine": True}, "lie in one hyperplane"),
        (X, {"affine": True, "weights": np.arange(50) < 3}, "its 3 rows lie in one hyperplane"),
        (X, {"affine": True, "weights": np.arange(50) < 4}, "no other row has weight"),
        (np.r_[X[:49], X[:1]], {"affine": [0, 1, 2, 49]}, r"rows \[0, 1, 2, 49\], which lie"),
        (np.r_[X[:49], X[:3].mean(0)[None]], {"affine": [0, 1, 2, 49]}, "choose others"),
    ],
)
def test_singular_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        median(x, **options)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda u: quantile(x, u, **options))(jnp.zeros(3))


def test_draws_weight_the_other_rows_and_are_equivariant():
    posterior = sample_median(KEY, X, affine=True, num_draws=200)
    subset, draws = posterior.model.subset, posterior.draws["median"]
    weights = without(subset, draw_weights(KEY, 50, range(20)))
    np.testing.assert_allclose(draws[:20], by_definition(X, subset, weights), atol=2e-4)
    np.testing.assert_allclose(posterior.model.estimate, median(X, affine=True).value, atol=1e-5)
    assert posterior.model.num_observations == 46

    rng = np.random.default_rng(3)
    for make in samples.SPANNING.values():
        x, (forward, back) = make(rng, 50, 3), samples.affine_map(rng, 3, 1e6)
        before, after = (
            sample_median(KEY, a, affine=True, num_draws=200).draws["median"]
            for a in (x, forward(x))
        )
        np.testing.assert_allclose(back(after), before, atol=5e-4)


@slow
def test_counts_lose_one_observation_each():
    counts, u = np.arange(50) % 4, [0.3, 0.0, -0.2]
    posterior = sample_quantile(KEY, X, u, counts=counts, affine=True, num_draws=20)
    subset = posterior.model.subset
    left = counts - np.isin(np.arange(50), subset)
    assert left.min() == 0
    assert posterior.model.num_observations == counts.sum() - 4
    expected = by_definition(X, subset, draw_weights(KEY, 50, range(20), counts=left), u)
    np.testing.assert_allclose(posterior.draws["quantile"], expected, atol=2e-4)


@slow
def test_the_base_measure_goes_through_the_same_map(rank_promotion):
    """A concentrated base with most of the mass takes the draws to its centre."""
    x, centre = X * [1e3, 1, 1e-3], np.array([7e3, 1, 2e-3])
    base = dist.Normal(centre, np.array([100, 0.1, 1e-4])).to_event(1)
    posterior = sample_median(KEY, x, prior=DirichletProcess(200, base), affine=True, num_draws=50)
    assert np.all(np.abs(posterior.draws["median"] - centre) < [100, 0.2, 2e-4])


@slow
@pytest.mark.parametrize("p", [1, np.inf])
def test_polyhedral_norms(p):
    subset, weights = np.array([44, 46, 16, 27]), np.random.default_rng(4).exponential(size=50)
    edges, left = (X[subset[1:]] - X[subset[0]]).T, without(subset, weights)[0]
    z = np.linalg.solve(edges, X.T).T
    expected = (
        np.quantile(z, 0.5, axis=0, weights=left, method="inverted_cdf")
        if p == 1
        else oracle.linear_program(z, left, np.zeros(3))
    )
    value = median(X, weights=weights, p=p, affine=subset).value
    np.testing.assert_allclose(value, edges @ expected, atol=1e-4)


@slow
def test_one_column_keeps_its_median():
    assert median(np.sort(X[:, 0]), affine=True).value == np.median(X[:, 0])


@slow
def test_traced_data_sets():
    sets = np.stack(
        [X, X * [1e12, 1, 1e-12], X * [1, 0, 1], X * np.nan, X @ (1 + 1e-5 * np.eye(3))]
    )
    run = jax.jit(jax.vmap(lambda x: sample_median(KEY, x, affine=True, num_draws=20)))
    posterior, expected = run(sets), sample_median(KEY, X, affine=True, num_draws=200)
    assert np.all(np.asarray(posterior.model.subset[:2]) == expected.model.subset)
    draws = np.asarray(posterior.draws["median"])
    for actual in draws[0], draws[1] / [1e12, 1, 1e-12]:
        np.testing.assert_allclose(actual, expected.draws["median"][:20], atol=2e-4)
    assert posterior.ok[:2].all()
    assert np.isnan(draws[2:4]).all()
    assert (posterior.status[2:4] == Status.INVALID_INPUT).all()
    assert not posterior.ok[4].any()


@slow
def test_traced_subsets_and_weights():
    subsets = jnp.array([[0, 1, 2, 3], [0, 1, 2, 2], [0, 1, 2, 50], [0, 1, 2, -1]])
    solution = jax.vmap(lambda rows: median(X, affine=rows))(subsets)
    np.testing.assert_allclose(solution.value[0], median(X, affine=[0, 1, 2, 3]).value, atol=1e-5)
    assert solution.status.tolist() == [Status.OK] + 3 * [Status.INVALID_INPUT]
    weights = jnp.array([[1.0] * 50, [-1.0] + [1.0] * 49, [np.nan] + [1.0] * 49, [0.0] * 50])
    solution = jax.vmap(lambda w: median(X, weights=w, affine=[0, 1, 2, 3]))(weights)
    assert solution.status.tolist() == [Status.OK] + 3 * [Status.INVALID_INPUT]


@slow
def test_a_thin_direction_lost_in_the_dtype_is_flagged():
    x = X @ np.array([[1, 1, 0], [0, 1e-5, 0], [0, 0, 1]])
    assert median(x, affine=[44, 46, 16, 27]).ok
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        median(jnp.asarray(x), affine=[44, 46, 16, 27])


@slow
def test_derivatives(x64):
    def solve(x, weights, u):
        return quantile(x, u, weights=weights, affine=[44, 46, 16, 27]).value

    arguments = jnp.asarray(X), jnp.linspace(1, 2, 50), jnp.array([0.3, 0.1, -0.2])
    check_grads(jax.jit(solve), arguments, 1, eps=1e-6)
