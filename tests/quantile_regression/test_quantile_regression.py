"""Quantile regression against linear programs, exact laws and its own symmetries."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import regressions
from jaxrobust import ReliabilityWarning, Status
from regressions import assert_solves, with_ones

KEY = jax.random.key(0)
N, NUM_DRAWS = 150, 200
LEVELS = (0.002, 0.5, 0.9)
X, Y = regressions.plain(np.random.default_rng(0), N, 3)


def sample(x, y, levels=LEVELS, key=KEY, num_draws=NUM_DRAWS, **options):
    return jaxrobust.sample_quantile_regression(key, x, y, levels, num_draws=num_draws, **options)


def coef(*arguments, **options):
    return sample(*arguments, **options).draws["coef"]


@pytest.mark.parametrize("kind", regressions.KINDS)
def test_draws_solve_the_linear_program_of_their_weights(kind):
    x, y = regressions.KINDS[kind](np.random.default_rng(1), N, 3)
    posterior, draws = sample(x, y), [0, 1, 77, NUM_DRAWS - 1]
    assert posterior.ok.all()
    weights = jaxrobust.draw_weights(KEY, N, draws)
    assert_solves(with_ones(x), y, weights, LEVELS, posterior.draws["coef"][draws])
    # Equal weights can leave several best fits.
    for level, fit in zip(LEVELS, posterior.model.estimate, strict=True):
        problem = with_ones(x), y, np.ones(N), level
        least = regressions.loss(*problem, regressions.solve(*problem, fit))
        assert regressions.loss(*problem, fit) <= least * (1 + 1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_units_and_offsets_change_nothing(seed):
    rng = np.random.default_rng(seed)
    x, y = (a.round(2) for a in (X, Y)) if seed % 2 else (X, Y)
    units, offsets = 10.0 ** rng.integers(-12, 13, 4), rng.choice([0, 2000, -1.7e9], 4)
    moved = (np.c_[x, y] + offsets) * units
    draws, expected = coef(moved[:, :3], moved[:, 3]), coef(x, y)
    slopes = draws[..., 1:] * units[:3] / units[3]
    assert_allclose(slopes, expected[..., 1:], atol=1e-4)
    at_origin = draws[..., 0] / units[3] - offsets[3] + slopes @ offsets[:3]
    assert_allclose(at_origin, expected[..., 0], atol=1e-4)


def test_an_outlier_counts_by_its_side_alone():
    near, far = (coef(X, np.r_[value, Y[1:]], (0.2, 0.5, 0.7)) for value in (1e3, 1e300))
    assert_allclose(far, near, atol=1e-11)


def test_a_group_keeps_its_digits_beside_a_remote_one():
    x, y = regressions.KINDS["groups"](np.random.default_rng(2), N, 3)
    y[np.flatnonzero(x[:, 0])[::10]] += 1e12  # The 0.9 level falls on either side of the gap.
    reference = ~x.any(axis=1)
    weights = np.asarray(jaxrobust.draw_weights(KEY, N, range(NUM_DRAWS)), float)[:, reference]
    draws = coef(x, y)
    assert 0.1 < np.mean(draws[:, 2, 1] > 1e11) < 0.9
    exact = [np.quantile(y[reference], LEVELS, weights=w, method="inverted_cdf") for w in weights]
    assert_array_equal(draws[..., 0], exact)


def test_ties_give_round_coefficients_exactly():
    draws = coef(*regressions.KINDS["groups"](np.random.default_rng(3), N, 3))
    assert_array_equal(draws, draws.round())
    assert 0.1 < np.mean(draws == 0) < 0.9


@pytest.mark.parametrize("exact", [[0, 0, 0, 0], [1e9, 0, 0, 0], [0.1, 1 / 3, -2, 1e-3]])
def test_a_perfect_fit_is_every_draw(exact):
    draws = coef(X, with_ones(X) @ exact)
    assert_allclose(draws, np.broadcast_to(exact, draws.shape), atol=1e-11)


def test_a_column_of_ones_stands_for_the_intercept():
    x, y = X + 2000, Y + 1e6
    assert_allclose(coef(with_ones(x), y, intercept=False), coef(x, y), rtol=1e-6, atol=1e-6)


def test_a_fit_among_rows_beyond_float32_is_flagged():
    with pytest.warns(ReliabilityWarning, match="OUT_OF_RANGE"):
        posterior = sample(X, np.r_[-1e300, Y[1:]])
    remote = np.abs(posterior.draws["coef"]).max(axis=(1, 2)) > 1e3
    assert remote.any()
    assert not posterior.ok[remote].any()


def test_noise_at_the_last_digits_of_the_response_is_flagged():
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        sample(X, Y + 1e15)


def test_frames_name_the_coefficients():
    posterior = sample(pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(Y))
    assert posterior.draws["coef"].dtype == np.float64
    assert_array_equal(posterior.draws["coef"], coef(X, Y))
    assert jaxrobust.summary(posterior).labels[3:5] == ("coef[0.002, c]", "coef[0.5, intercept]")
    assert posterior.to_arviz()["posterior"]["coef"].dims[2:] == ("level", "coefficient")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"levels": [0.5, 90]}, ValueError, "entry 1 is 90"),
        ({"levels": 0}, ValueError, "strictly between"),
        ({"levels": [np.nan]}, ValueError, "strictly between"),
        ({"levels": []}, ValueError, "vector"),
        ({"y": Y[1:]}, ValueError, "rows"),
        ({"y": np.r_[Y[1:], np.nan]}, ValueError, "y is not finite in row 149"),
        ({"x": X[:, [0, 1, 0]]}, ValueError, "Column 2 of x is collinear"),
        ({"counts": np.arange(N) < 3}, ValueError, "too few rows: 4 coefficients .* not 3"),
        ({"intercept": "no"}, TypeError, "True or False"),
        ({"num_draws": 2**29}, ValueError, "limit"),
        ({"prior": jaxrobust.DirichletProcess(1, dist.Normal().expand([3]))}, ValueError, "then y"),
        ({"x": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, ValueError, "another order"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sample(**{"x": X, "y": Y, **change})


def test_derivatives_are_refused():
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(lambda y: coef(X, y).sum())(jnp.asarray(Y))


@pytest.mark.slow
def test_jit_and_vmap_isolate_bad_data_sets():
    xs, ys = np.stack([X] * 5).astype("f"), np.stack([Y] * 5).astype("f")
    levels = np.tile(LEVELS, (5, 1))
    ys[1, 3], xs[2, :, 1], levels[3, 1] = np.nan, xs[2, :, 0], 1.5
    ys[4] += 1e6
    batch = jax.jit(jax.vmap(sample))(xs, ys, levels)
    assert batch.draws["coef"].dtype == np.float32
    assert batch.ok[0].all()
    assert_allclose(batch.draws["coef"][0], coef(xs[0], ys[0]), atol=1e-5)
    assert (batch.status[1:4] == Status.INVALID_INPUT).all()
    assert np.isnan(batch.draws["coef"][1:3]).all()
    assert (batch.status[4] == Status.LOW_PRECISION).all()


@pytest.mark.slow
def test_host_predictors_keep_their_digits_beside_a_traced_key_and_response():
    y = Y.astype("f")
    draws = jax.jit(lambda key, y: coef(X + 1.7e9, y, key=key))(KEY, y)
    assert_allclose(draws[..., 1:], coef(X, y)[..., 1:], atol=1e-4)


@pytest.mark.slow
def test_counts_batches_devices_and_float64(x64):
    counts = np.random.default_rng(4).choice([0, 1, 2, 500], N)
    x, y = np.where(counts[:, None] > 0, X.round(), 1e30), Y.round(1)
    mesh = jax.make_mesh((jax.device_count(),), ("draws",))
    draws = coef(x, y, counts=counts, batch_size=7, mesh=mesh)
    weights = np.asarray(jaxrobust.draw_weights(KEY, N, range(0, NUM_DRAWS, 9), counts=counts))
    kept = counts > 0
    assert_solves(with_ones(x[kept]), y[kept], weights[:, kept], LEVELS, draws[::9], 1e-12)


@pytest.mark.slow
def test_draws_under_a_prior_solve_the_program_of_rows_and_atoms():
    prior = jaxrobust.DirichletProcess(8, dist.Normal(3.0, 2.0).expand([4]).to_event(1))
    measures = jaxrobust.bayesian_bootstrap(
        KEY, lambda rows, weights: (rows, weights), np.c_[X, Y], prior=prior, num_draws=10
    )
    for rows, weights, fits in zip(*measures.draws, coef(X, Y, prior=prior), strict=False):
        assert_solves(with_ones(rows[:, :3]), rows[:, 3], [weights], LEVELS, [fits])
    far = jaxrobust.DirichletProcess(8, dist.Normal(1e9, 2.0).expand([4]).to_event(1))
    with pytest.warns(ReliabilityWarning):
        assert not sample(X + 1e9, Y + 1e9, prior=far).ok.any()


@pytest.mark.slow
def test_the_intercept_alone_has_the_exact_law_of_a_quantile():
    y, prior = Y[:20], jaxrobust.DirichletProcess(5, dist.Normal(2.0, 1.0))
    draws = coef(None, y, 0.8, prior=prior, num_draws=20_000)[:, 0, 0]
    for t in (1.5, 2.5, 3.5):
        below = 5 * stats.norm.cdf(t - 2) + np.sum(y <= t)
        exact = stats.beta.sf(0.8, below, 25 - below)
        assert abs(np.mean(draws <= t) - exact) <= 4 * np.sqrt(exact * (1 - exact) / len(draws))


@pytest.mark.slow
def test_many_rows_and_columns():
    weights = jaxrobust.draw_weights(KEY, 3000, [0, 19])
    for kind in ("plain", "likert", "groups", "censored", "remote predictors"):
        x, y = regressions.KINDS[kind](np.random.default_rng(5), 3000, 20)
        draws = coef(x, y, [0.5, 0.99], num_draws=20)
        assert_solves(with_ones(x), y, weights, [0.5, 0.99], draws[[0, 19]])
