"""Draws that are solved on a band of rows, against the linear program of all rows."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import regressions
from jaxrobust_kernels.numerics.pairs import Pair
from jaxrobust_kernels.quantile_regression import duplicates, preprocessing, reduced, selection
from regressions import assert_solves, with_ones

slow = pytest.mark.slow
KEY = jax.random.key(0)
N, D, NUM_DRAWS = 4200, 5, 96
LEVELS = (0.002, 0.5, 0.9)


@pytest.fixture(scope="module")
def _watched():
    """Small jobs get bands too, and tell which of their fits were finished on few rows."""
    seen = types.SimpleNamespace(on_working_sets=[], on_bands=[])

    def watching(function, log):
        def watched(*arguments):
            fits = function(*arguments)
            jax.debug.callback(lambda done: log.append(np.asarray(done)), fits.done)
            return fits

        return watched

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocessing, "MIN_WORK", 0)
        patch.setattr(preprocessing, "MIN_WORK_FOR_WHOLE_BAND", 0)
        patch.setattr(preprocessing, "solve", watching(preprocessing.solve, seen.on_bands))
        first = watching(reduced._on_working_sets, seen.on_working_sets)
        patch.setattr(reduced, "_on_working_sets", first)
        yield seen


@pytest.fixture
def seen(_watched):
    _watched.on_working_sets.clear()
    _watched.on_bands.clear()
    return _watched


def sample(x, y, weights):
    """The draws as ``(levels, draws, k)``, and their weights. All calls share one program."""
    options = {"weights": weights, "where": weights > 0}
    posterior = jaxrobust.sample_quantile_regression(
        KEY, x, y, LEVELS, num_draws=NUM_DRAWS, **options
    )
    jax.effects_barrier()
    assert posterior.ok.all()
    drawn = jaxrobust.draw_weights(KEY, N, range(NUM_DRAWS), **options)
    return posterior.draws["coef"].swapaxes(0, 1), np.asarray(drawn, np.float64)


def assert_optimal(columns, y, weights, level, coef):
    """Koenker and Bassett's condition, for data without ties."""
    residuals = np.where(weights > 0, y - columns @ coef, np.inf)
    basis = np.argsort(np.abs(residuals))[: len(coef)]
    assert_allclose(residuals[basis], 0, atol=1e-8)
    scores = weights * (level - (residuals < 0))
    scores[basis] = 0
    duals = np.linalg.solve(columns[basis].T, -scores @ columns)
    beyond = np.maximum(duals - level * weights[basis], (level - 1) * weights[basis] - duals)
    assert beyond.max() <= 1e-3 * weights.mean()


@slow
@pytest.mark.parametrize("kind", regressions.KINDS)
def test_draws_solve_the_linear_program_of_all_rows(seen, kind):
    x, y = regressions.KINDS[kind](np.random.default_rng(1), N, D)
    draws, weights = sample(x, y, np.ones(N))
    (finished,) = seen.on_bands
    assert finished[1].mean() > 0.9  # At the other levels, some of these fits jump across gaps.
    for level, fits, early in zip(LEVELS, draws, finished, strict=True):
        chosen = np.unique([early.argmax(), early.argmin()])
        assert_solves(with_ones(x), y, weights[chosen], [level], fits[chosen, None])


@slow
@pytest.mark.parametrize("kind", ["plain", "unequal variances", "rare categories"])
def test_most_weighted_draws_end_on_their_working_sets(seen, kind):
    rng = np.random.default_rng(2)
    x, y = regressions.KINDS[kind](rng, N, D)
    factors = rng.lognormal(0, 0.5, N) * ((rng.random(N) < 0.7) | (x == 1).any(axis=1))
    draws, weights = sample(x, y, factors)
    assert np.mean(seen.on_working_sets[1 :: len(LEVELS)]) > 0.9  # Those of the median.
    assert np.mean(seen.on_bands[0][1:]) > 0.97
    for level, fits in zip(LEVELS, draws, strict=True):
        for w, fit in zip(weights, fits, strict=True):
            assert_optimal(with_ones(x), y, w, level, fit)


@slow
def test_draws_that_leave_their_working_sets_or_the_band_are_solved_again(seen):
    rng = np.random.default_rng(3)
    x, y = regressions.plain(rng, N, D)
    draws, weights = sample(x, y, rng.lognormal(0, 1.8, N))  # Few rows move these draws far.
    assert 0.05 < np.mean(seen.on_working_sets) < np.mean(seen.on_bands) < 0.95
    for level, fits in zip(LEVELS, draws, strict=True):
        for w, fit in zip(weights, fits, strict=True):
            assert_optimal(with_ones(x), y, w, level, fit)


@slow
def test_counts_and_a_prior_under_jit_and_vmap(seen, monkeypatch):
    monkeypatch.setattr(preprocessing, "MIN_WORK_FOR_WHOLE_BAND", np.inf)
    rng, n, num_draws = np.random.default_rng(4), 2001, 8
    sets = [np.c_[regressions.KINDS[kind](rng, n, 2)] for kind in ("plain", "groups", "plain")]
    tables, counts = np.array(sets, np.float32), rng.integers(0, 4, n)
    tables[2, counts.argmax(), 2] = np.nan
    prior = jaxrobust.DirichletProcess(8, dist.Normal(3.0, 2.0).expand([3]).to_event(1))
    options = {"counts": counts, "prior": prior, "num_draws": num_draws}

    def fit(table):
        return jaxrobust.sample_quantile_regression(KEY, table[:, :2], table[:, 2], 0.7, **options)

    batch = jax.jit(jax.vmap(fit))(tables)
    jax.effects_barrier()
    assert batch.ok[:2].all()
    assert (batch.status[2] == jaxrobust.Status.INVALID_INPUT).all()
    assert np.mean(seen.on_bands) > 0.9
    for table, draws in zip(tables[:2], batch.draws["coef"], strict=False):
        measures = jaxrobust.bayesian_bootstrap(KEY, _rows_and_weights, table, **options).draws
        for rows, weights, fits in zip(*measures, draws, strict=True):
            assert_solves(with_ones(rows[:, :2]), rows[:, 2], [weights], [0.7], [fits], 1e-6)


def _rows_and_weights(rows, weights):
    return rows, weights


def test_the_least_keys_are_chosen_in_order():
    keys = np.random.default_rng(5).exponential(size=(3, 1001)).astype("f")
    keys[1, 40:], keys[2, ::2] = np.inf, 0
    picked = jax.jit(jax.vmap(lambda keys: selection.least(keys, 100)))(keys)
    for row, (chosen, indices, filled) in zip(keys, zip(*picked, strict=True), strict=True):
        assert_array_equal(indices[filled], np.flatnonzero(chosen))
        assert row[chosen].max(initial=0) <= row[~chosen].min()
    assert 85 < picked.filled[0].sum() <= 100
    assert_array_equal(picked.filled[1:].sum(axis=1), [40, 0])


def test_only_identical_rows_are_merged_and_their_sums_keep_their_digits():
    n = 100_000
    high, low = np.ones((2, n), "f"), np.zeros((2, n), "f")
    high[0, 1::2], low[1, 2] = 2, 1e-9
    weights = np.random.default_rng(6).exponential(size=(n, 1)).astype("f")

    def merged(table, weights):
        return duplicates.merge(weights, duplicates.representatives(table))

    sums = np.asarray(jax.jit(merged)(Pair(jnp.asarray(high), jnp.asarray(low)), weights))[:, 0]
    exact = np.bincount(np.where(np.arange(n) == 2, 2, np.arange(n) % 2), weights[:, 0])
    assert_allclose(sums[:3], exact, rtol=2e-7)
    assert not sums[3:].any()
