"""Ranks, depths and contours."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status, spatial_depth, spatial_rank
from samples import KINDS, direction, student

KEY = jax.random.key(0)
X, POINTS = np.split(student(np.random.default_rng(0), 45, 2), [40])


def direct_rank(x, points, weights, p=2.0):
    d = points[:, None] - x[None]
    d = d / np.maximum(np.abs(d).max(axis=2, keepdims=True), 1e-300)
    lengths = np.maximum(np.linalg.norm(d, p, axis=2, keepdims=True), 1e-300)
    signs = np.sign(d) * (np.abs(d) / lengths) ** (p - 1)
    return np.einsum("...n,mnk->...mk", weights / weights.sum(-1, keepdims=True), signs)


@pytest.mark.parametrize("p", [2, 1.3, pytest.param(30, marks=pytest.mark.slow)])
def test_ranks_on_awkward_data(p):
    rng = np.random.default_rng(1)
    for make in KINDS.values():
        for scale in 1, 1e-12, 1e200:
            x, weights = scale * make(rng, 40, 2), rng.exponential(size=40)
            points = np.concatenate([x[:2], scale * make(rng, 3, 2)])
            expected = direct_rank(x, points, weights, p)
            assert_allclose(spatial_rank(x, points, weights=weights, p=p), expected, atol=1e-5)


def test_the_rank_of_a_quantile_is_its_direction():
    rng = np.random.default_rng(2)
    u = np.array([direction(rng, 2, 2, length) for length in (0, 0.2, 0.6, 0.8, 0.95)])
    points = np.concatenate([oracle.solve(X, np.ones((1, 40)), u=each) for each in u])
    # At a row, the ranks form a ball of that row's weight.
    slack = (np.abs(points[:, None] - X).max(axis=2) < 1e-7).sum(axis=1) / 40 + 1e-5
    assert (slack < 1e-4).sum() >= 3
    assert (np.linalg.norm(spatial_rank(X, points) - u, axis=1) < slack).all()
    assert (np.abs(spatial_depth(X, points) - 1 + np.linalg.norm(u, axis=1)) < slack).all()


def test_remote_rows_and_remote_clusters_keep_their_directions():
    x = np.concatenate([X[:30], 1e9 + X[30:37], [[1e300, 0], [1e200, 1e199], [0, -1e50]]])
    points = x[[0, 31, 37, 38, 39]]
    assert_allclose(spatial_rank(x, points), direct_rank(x, points, np.ones(40)), atol=1e-5)


def test_one_column_gives_centred_midranks():
    x = np.random.default_rng(3).integers(0, 700, 3000)
    expected = (2 * stats.rankdata(x) - 1) / len(x) - 1
    assert_allclose(spatial_rank(x)[:, 0], expected, atol=1e-6)


def test_each_draw_is_the_rank_under_that_draws_weights():
    counts = np.random.default_rng(4).integers(0, 4, 40)
    frame = pandas.DataFrame(1e9 + X, columns=["v", "w"])
    options = {"counts": counts, "num_draws": 30, "batch_size": 8}
    posterior = jaxrobust.sample_rank(KEY, frame, 1e9 + POINTS, **options)
    weights = np.asarray(jaxrobust.draw_weights(KEY, 40, range(30), counts=counts), float)
    assert_allclose(posterior.draws["rank"], direct_rank(X, POINTS, weights), atol=1e-5)
    assert_allclose(posterior.model.estimate, direct_rank(X, POINTS, counts), atol=1e-5)
    assert jaxrobust.summary(posterior).labels[1] == "rank[0, w]"


def test_jit_and_vmap_give_nan_for_bad_input_alone():
    tables, points = np.stack([X, X, X]), np.stack([POINTS] * 3)
    tables[1, 3, 0], points[2, 4, 1] = np.inf, np.nan
    depths = jax.jit(jax.vmap(spatial_depth))(tables, points)
    expected = np.tile(1 - np.linalg.norm(direct_rank(X, POINTS, np.ones(40)), axis=1), (3, 1))
    expected[1], expected[2, 4] = np.nan, np.nan
    assert_allclose(depths, expected, atol=1e-5)


def test_bad_points_radii_and_directions_are_refused():
    frame = pandas.DataFrame(X, columns=["v", "w"])
    for points, message in (
        ([1, 2, 3], "points must have shape"),
        ([[1, np.nan]], "points is not finite in row 0"),
        (frame[["w", "v"]], "reindex"),
        (frame.iloc[0, ::-1], "reindex"),
    ):
        with pytest.raises(ValueError, match=message):
            spatial_depth(frame, points)
    with pytest.raises(ValueError, match="above the limit"):
        jaxrobust.sample_depth(KEY, X, num_draws=10**8)
    for x, options, message in (
        (X, {"radii": [0.5, 1]}, "strictly between 0 and 1, not 1"),
        (X, {"directions": [[1, 0], [0, 0]]}, "zero or not finite in row 1"),
        (X, {"directions": [1, 0]}, "must have shape"),
        (X[:, [0, 1, 1]], {}, "choose two of them"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxrobust.sample_contours(KEY, x, **options)


@pytest.mark.slow
def test_the_band_of_one_columns_quartiles_holds_its_share_of_draws():
    x = np.random.default_rng(5).normal(size=400)
    contours = jaxrobust.sample_contours(KEY, x, 0.5, level=0.9)
    assert_allclose(contours.estimate[0, :, 0], np.quantile(x, [0.25, 0.75], method="hazen"))
    draws = contours.posterior.draws["contour"]
    ends = np.sort([contours.inner, contours.outer], axis=0)
    share = ((ends[0] <= draws) & (draws <= ends[1])).all(axis=(1, 2, 3)).mean()
    assert 0.9 <= share < 0.93


@pytest.mark.slow
def test_contours_are_quantiles_and_lie_in_their_bands():
    x = student(np.random.default_rng(6), 200, 2) @ [[3, 1], [0, 0.5]]
    options = {"directions": 12, "num_draws": 500}
    contours = jaxrobust.sample_contours(KEY, 1e9 + x, [0.4, 0.8], **options)
    draws = contours.posterior.draws["contour"] - 1e9
    weights = np.asarray(jaxrobust.draw_weights(KEY, 200, [7]), float)
    assert_allclose(draws[7, 1, 3], oracle.solve(x, weights, u=np.array([0, 0.8]))[0], atol=1e-3)

    def lengths(points):
        ranks = direct_rank(x, points.reshape(-1, 2), np.ones(200))
        return np.linalg.norm(ranks, axis=1).reshape(points.shape[:-1])

    low, high = contours.band_radii.T[:, :, None]
    drawn = lengths(draws)
    inside = ((low - 1e-5 <= drawn) & (drawn <= high + 1e-5)).all(axis=2).mean(axis=0)
    assert_allclose(inside, 0.95, atol=0.01)
    assert np.abs(lengths(contours.inner - 1e9) - low).max() < 1.01 / 200
    assert np.abs(lengths(contours.outer - 1e9) - high).max() < 1.01 / 200
    assert contours.ok.all()


@pytest.mark.slow
def test_contours_compose_with_jit_and_vmap():
    x = np.random.default_rng(7).normal(size=(2, 400))
    x[1, 0] = np.nan
    batch = jax.jit(jax.vmap(lambda a: jaxrobust.sample_contours(KEY, a, 0.5, level=0.9)))(x)
    assert_array_equal(batch.status, [[Status.OK], [Status.INVALID_INPUT]])
    expected = jaxrobust.sample_contours(KEY, x[0], 0.5, level=0.9)
    assert_allclose(batch.band_radii[0], expected.band_radii, atol=1e-5)
    assert np.isnan(batch.band_radii[1]).all()


@pytest.mark.slow
def test_one_columns_rank_under_a_prior_has_its_beta_law_on_any_devices(rank_promotion):
    import numpyro.distributions as dist

    x, size = 100 + 3 * X[:, 0], 4000
    prior = jaxrobust.DirichletProcess(15.0, dist.Normal(np.array([104.0]), 2.0).to_event(1))
    draws = jaxrobust.sample_rank(KEY, x, 103.0, prior=prior).draws["rank"]
    below = 15 * stats.norm.cdf(103, 104, 2) + (x < 103).sum()
    law = stats.beta(below, 55 - below)
    assert stats.kstest((1 + draws[:, 0]) / 2, law.cdf).statistic < 1.95 / np.sqrt(size)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    shared = jaxrobust.sample_depth(KEY, x, 103.0, prior=prior, mesh=mesh)
    assert_allclose(shared.draws["depth"], 1 - np.abs(draws[:, 0]), atol=1e-5)
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        jaxrobust.sample_rank(KEY, 1e9 + x, 1e9 + 103.0, prior=prior)


@pytest.mark.slow
@pytest.mark.parametrize("p", [2, 3])
def test_derivatives_in_float64(p, x64):
    def depths(x, points, weights):
        return spatial_depth(x, points, weights=weights, p=p)

    assert_allclose(
        spatial_rank(X, POINTS, p=p), direct_rank(X, POINTS, np.ones(40), p), atol=1e-13
    )
    inputs = jnp.asarray(X), jnp.asarray(POINTS), 1 + jnp.arange(40.0)
    check_grads(jax.jit(depths), inputs, order=1)
    assert np.isfinite(jax.grad(lambda x: spatial_depth(x, p=p).sum())(inputs[0])).all()
