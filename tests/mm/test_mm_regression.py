"""MM regression, against plain minimisation and known truths."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import leveraged
from jaxrobust import Status, sample_mm_regression
from jaxrobust_kernels.mm import robust_distances

KEY = jax.random.key(0)
X, Y = leveraged.cluster()
DESIGN = np.c_[np.ones(60), X]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def posterior():
    return sample_mm_regression(KEY, X, Y)


def test_the_estimate_is_the_best_of_the_local_ones_for_any_key(posterior):
    coef, _, scale = leveraged.mm_fit(DESIGN, Y, [[0, 0], [-1.2, 0.8]])
    assert_allclose(posterior.model.estimate, coef, atol=1e-4)
    assert_allclose(posterior.model.scale, scale, rtol=1e-5)
    assert posterior.ok.all()
    assert_array_equal(
        sample_mm_regression(jax.random.key(1), X, Y).model.estimate, posterior.model.estimate
    )
    assert_array_equal(jaxrobust.outlier_weights(posterior, X, Y) == 0, np.arange(60) < 10)
    assert_allclose(
        jaxrobust.predict(KEY, posterior, [2.0])[:, 0], posterior.draws["coef"] @ [1, 2]
    )


def test_a_draw_solves_the_weighted_problem_and_makes_up_for_leverage(posterior):
    coef, s_coef, scale = leveraged.mm_fit(DESIGN, Y, [[0, 0]])
    residuals, s_residuals = Y - DESIGN @ coef, Y - DESIGN @ s_coef
    robustness = np.maximum(1 - (residuals / scale / 4.685061) ** 2, 0) ** 2
    influence = np.linalg.solve(DESIGN.T * robustness @ DESIGN, DESIGN.T * robustness)
    hats = np.minimum((DESIGN * influence.T).sum(axis=1), 0.5)
    losses, wider = (leveraged.loss(s_residuals / scale / a, 1.54764) for a in (1, np.exp(1e-6)))
    draws = posterior.draws["coef"]
    for draw, weights in zip(
        draws, np.asarray(jaxrobust.draw_weights(KEY, 60, range(5))), strict=False
    ):
        own = scale * np.exp((weights @ losses - losses.mean()) / (1e6 * (losses - wider).mean()))
        expected = leveraged.m_fit(DESIGN, Y, own, coef, weights * (robustness > 0))
        expected += influence @ ((60 * weights - 1) * residuals * hats / (1 - hats))
        assert (abs(draw - expected) < 0.01 * draws.std(axis=0)).all()


def test_offsets_units_and_remote_rows_change_nothing(posterior):
    x, y = X.copy(), Y.copy()
    x[0], y[0], y[1] = 1e12, -1e15, 1e200
    moved = sample_mm_regression(KEY, 1e-30 * (x + 1e6), 1e20 * (y + 1e6))
    slopes = posterior.draws["coef"][:, 1]
    assert moved.ok.all()
    assert_allclose(moved.draws["coef"][:, 1] / 1e50, slopes, atol=0.02 * slopes.std())


def test_absent_rows_are_dropped_and_counts_are_copies():
    counts = np.arange(60) % 3
    counted = sample_mm_regression(KEY, X, Y, counts=counts)
    copied = sample_mm_regression(KEY, X.repeat(counts), Y.repeat(counts))
    assert_allclose(counted.model.estimate, copied.model.estimate, atol=1e-4)
    assert_allclose(*(a.draws["coef"].std(axis=0) for a in (counted, copied)), rtol=0.08)
    masked = sample_mm_regression(KEY, np.where(counts, X, np.nan), Y, where=counts > 0)
    dropped = sample_mm_regression(KEY, X[counts > 0], Y[counts > 0])
    assert_allclose(masked.model.estimate, dropped.model.estimate, rtol=1e-9)


def test_small_categories_are_fitted_and_their_intervals_say_so():
    rng, sizes = np.random.default_rng(0), [300] * 7 + [5, 1]
    frame = pd.DataFrame({"g": np.repeat([*"abcdefghi"], sizes), "x": rng.normal(size=sum(sizes))})
    frame["y"] = 3 * frame.x + 20 * np.repeat(range(9), sizes) + rng.normal(size=len(frame))
    frame.loc[:2099:5, "x"] += 30
    frame.loc[2100, "y"] = -500
    fit = jaxrobust.sample_formula(KEY, "y ~ x + g", frame, method="mm", num_draws=200)
    errors = np.sqrt(1 / 240 + 1 / np.array([np.inf, np.inf, *[240] * 6, 4, 1]))
    assert (abs(fit.model.estimate - [0, 3, *range(20, 180, 20)]) < 4 * errors).all()
    table = jaxrobust.summary(fit)
    assert table.widened.tolist() == [False] * 8 + [True, False]
    assert table.unbounded.tolist() == [False] * 9 + [True]


def test_intervals_cover_a_category_whose_rows_are_mostly_rejected_as_noise():
    rng, noisy, covered, widths = np.random.default_rng(0), np.arange(60) < 15, [], []
    for _ in range(50):
        y = rng.normal(size=60) * np.where(noisy, 12, 1)
        table = jaxrobust.summary(sample_mm_regression(KEY, 1.0 * noisy, y, num_draws=200))
        covered.append((table.lower < 0) & (table.upper > 0))
        widths.append(table.upper - table.lower)
    assert (np.sum(covered, axis=0) >= 43).all()  # A rate of 95% fails this once in 300 times.
    over_means = np.median(widths, axis=0) / (2 * 1.96 * np.array([1 / 45**0.5, 12 / 15**0.5]))
    assert (over_means < [1.3, 2.5]).all()


def test_what_cannot_be_done_is_refused(posterior):
    with pytest.raises(ValueError, match=r"35 of the 60 rows.*intercept = 0, x0 = 2\. Quantile"):
        sample_mm_regression(KEY, X, np.where(np.arange(60) < 35, 2 * X, Y))
    with pytest.raises(TypeError, match="no law of the errors"):
        jaxrobust.loo(posterior, X, Y)
    for method, option in ("mm", "scale"), ("mm", "family"), ("likelihood", "weights"):
        with pytest.raises(TypeError, match=f'no option {option}= with method="{method}"'):
            jaxrobust.sample_formula(KEY, "y ~ x", {"x": X, "y": Y}, method=method, **{option: "x"})


def test_leverage_sorts_the_rows_and_survives_saving(tmp_path):
    frame = pd.DataFrame({"x": X, "y": np.where(np.arange(60) == 20, 8, Y)}, range(100, 160))
    jaxrobust.save(jaxrobust.sample_formula(KEY, "y ~ x", frame, method="mm"), tmp_path / "a.nc")
    found = jaxrobust.leverage(loaded := jaxrobust.load(tmp_path / "a.nc"), frame)
    kinds = ["bad leverage"] * 10 + ["good leverage"] * 3 + ["regular"] * 47
    kinds[20] = "vertical outlier"
    assert found.kind.to_dict() == dict(zip(frame.index, kinds, strict=True))
    assert_allclose(found.distance, abs(X - X[13:].mean()) / X[13:].std(), rtol=0.1)
    named = {text.get_text() for text in jaxrobust.plots.leverage(loaded, frame).texts}
    assert len(named) == 5
    assert named < {f"row {i}" for i in range(100, 110)}


def test_distances_find_rows_that_no_one_column_shows():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.98], [0.98, 1]], 2000)
    x[:500] = [1, -1] + 0.1 * rng.normal(size=(500, 2))
    distances, cutoff = robust_distances(x)
    assert (distances[:500] > cutoff).all()
    assert 0.01 < (distances[500:] > cutoff).mean() < 0.045


@slow
def test_traced_data_sets_have_their_own_statuses(posterior):
    ys = np.stack([Y, Y, 2 * X, np.where(X < 1, np.nan, Y)]).astype(np.float32)
    wheres = np.arange(60) < np.array([[60], [40], [60], [60]])
    fits = jax.jit(jax.vmap(lambda y, w: sample_mm_regression(KEY, X, y, where=w, num_draws=50)))(
        ys, wheres
    )
    assert fits.status.max(axis=1).tolist() == [0, 0, Status.INVALID_INPUT, Status.INVALID_INPUT]
    assert np.isnan(fits.draws["coef"][2:]).all()
    for i, expected in enumerate([posterior, sample_mm_regression(KEY, X[:40], Y[:40])]):
        draws = expected.draws["coef"]
        assert (
            abs(draws[:50] - np.asarray(fits.draws["coef"][i])) < 0.02 * draws.std(axis=0)
        ).all()


@slow
def test_clusters_of_copies_add_nothing_and_a_prior_draws_the_fit_to_its_base(rank_promotion):
    x, y = X[13:], Y[13:]
    plain = sample_mm_regression(KEY, x, y).draws["coef"]
    copies = sample_mm_regression(KEY, x.repeat(2), y.repeat(2), clusters=np.arange(94) // 2)
    assert_allclose(copies.draws["coef"].std(axis=0), plain.std(axis=0), rtol=0.08)
    base = dist.Normal(np.array([1.5, 0.5]), np.array([0.87, 0.58])).to_event(1)
    drawn = sample_mm_regression(
        KEY, x, y, prior=jaxrobust.DirichletProcess(47, base), num_draws=500
    )
    assert drawn.ok.all()
    assert abs(np.mean(drawn.draws["coef"] @ [1, 1.5]) - (y.mean() + 0.5) / 2) < 0.05
