"""An MM estimate that follows leverage points, though a solution without them is about as good."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust as jr
import leveraged
from commands import run

KEY = jax.random.key(0)
N, NUM_BAD = 60, 20
BAD = np.arange(N) < NUM_BAD


def sample(seed=0, slope=-0.8, noise=0.8):
    """The good rows have a slope of one. The bad ones lie close to a line of another ``slope``."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=N) + 10 * BAD
    y = np.where(BAD, slope * x + noise * rng.normal(size=N), x + rng.normal(size=N))
    return pd.DataFrame({"x": x, "y": y}, range(100, 100 + N))


DATA = sample()


def fit(data=DATA, key=KEY, **options):
    with pytest.warns(jr.ReliabilityWarning, match=r"second fit.*rows 100, .*Check those rows\."):
        return jr.sample_formula(key, "y ~ x", data, method="mm", **options)


@pytest.fixture(scope="module")
def posterior():
    return fit()


def test_both_solutions_and_the_chance_of_the_second(posterior):
    x, y, second = np.c_[np.ones(N), DATA.x], DATA.y.to_numpy(), posterior.model.resistant
    best, s_best, scale = leveraged.mm_fit(x, y, [[0, 1], [0, -1]])
    assert best[1] < 0
    assert_allclose(posterior.model.estimate, best, atol=1e-4)
    assert_allclose(second.coef, leveraged.m_fit(x[~BAD], y[~BAD], scale, [0, 1]), atol=1e-3)

    def losses(coef):
        return leveraged.loss((y - x @ coef) / scale, 1.54764)

    gaps = losses(leveraged.minimum(lambda b: losses(b).sum(), [0, 1]).x) - losses(s_best)
    chosen = np.mean(np.random.default_rng(0).exponential(size=(10**5, N)) @ gaps < 0)
    assert second.chance == pytest.approx(chosen, abs=0.02)
    assert np.mean(posterior.draws["coef"][:, 1] > 0) == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("noise", [0.05, 0.8])
def test_an_interval_reaches_as_far_as_that_of_the_good_rows(noise):
    """However tight the bad rows are, and however unlikely the bootstrap is to leave them."""
    data = sample(1, noise=noise)
    good = jr.summary(jr.sample_mm_regression(KEY, data.x[~BAD], data.y[~BAD]))
    both = fit(data)
    reach = np.quantile(both.draws["coef"][:, 1], 0.975) - both.model.resistant.coef[1]
    assert reach == pytest.approx(1.96 * good.sd[1], rel=0.2)


def test_independent_fits_choose_their_solutions_independently(posterior):
    other = fit(key=jax.random.key(1))
    variance = sum(a.draws["coef"][:, 1].var() for a in (posterior, other))
    for second in other, posterior:
        gap = jr.difference(posterior, second).draws["difference"][:, 1]
        assert gap.var() == pytest.approx(variance, rel=0.07)  # Four Monte Carlo errors.


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_likelihood_fit_is_judged_by_the_second_solution(posterior, offset):
    with pytest.warns(jr.ReliabilityWarning, match="outliers are rows 100, .*119\\. That"):
        found = jr.sample_regression(KEY, DATA.x + offset, DATA.y).model.resistant
    assert_array_equal(found.rejected, BAD)
    assert found.coef[1] == pytest.approx(posterior.model.resistant.coef[1], abs=1e-3)


def test_every_view_of_the_fit_shows_the_second_solution(posterior, tmp_path):
    jr.save(posterior, tmp_path / "fit.nc")
    loaded, coef = jr.load(tmp_path / "fit.nc"), posterior.model.resistant.coef
    assert_array_equal(jr.summary(loaded).to_frame().resistant, coef)
    assert_array_equal(jr.outlier_weights(loaded, DATA) == 0, BAD)
    assert_array_equal(jr.leverage(loaded, DATA).kind == "bad leverage", BAD)
    at, dashed = jr.plots.fit(loaded, DATA, ax=Figure().subplots()).lines[-1].get_data()
    assert_allclose(dashed, coef[0] + coef[1] * at)
    with pytest.warns(jr.ReliabilityWarning, match="so is this result; see the fit's summary"):
        slope = jr.summary(jr.contrast(loaded, DATA, "x"))
    assert slope.lower[0] < posterior.model.estimate[1] < coef[1] < slope.upper[0]

    DATA.to_csv(tmp_path / "rows.csv", index=False)
    result = run("regress", tmp_path / "rows.csv", "y ~ x", "--method", "mm", "--json", code=4)
    assert json.loads(result.stdout)["bad_leverage"]["num_outliers"] == NUM_BAD
    assert "--method mm" not in result.stderr


def test_no_draw_moves_toward_leverage_points():
    """Here the good rows win, though narrowly. Good leverage points are no rival either."""
    for slope in -1.6, 1:
        data = sample(slope=slope)
        posterior = jr.sample_mm_regression(KEY, data.x, data.y)
        assert not posterior.model.resistant.carried
        assert posterior.draws["coef"][:, 1].min() > 0


@pytest.mark.slow
def test_the_chance_follows_the_independent_rows_up_to_a_limit(posterior):
    chance = posterior.model.resistant.chance
    copies = pd.concat([DATA] * 9).assign(unit=lambda d: d.index)
    assert fit(copies, clusters="unit").model.resistant.chance == pytest.approx(chance, abs=0.03)
    some, many = (fit(DATA, counts=np.full(N, a)).model.resistant.chance for a in (10, 1000))
    assert many == pytest.approx(some, abs=0.01)
    assert many < chance - 0.1
    longer = pd.concat([DATA[-5:].set_axis(range(5)), DATA])
    masked = fit(longer, where=longer.index >= 100).model.resistant
    assert masked.chance == pytest.approx(chance)
    assert_array_equal(masked.rejected, np.r_[[False] * 5, BAD])


@pytest.mark.slow
def test_traced_data_sets_have_their_own_findings(posterior):
    ys = np.float32([DATA.y, sample(slope=1).y, np.nan * DATA.y])
    fits = jax.jit(jax.vmap(lambda y: jr.sample_mm_regression(KEY, DATA.x, y, num_draws=50)))(ys)
    assert fits.model.resistant.carried.tolist() == [True, False, False]
    assert_allclose(fits.draws["coef"][0], posterior.draws["coef"][:50], atol=0.01)


@pytest.mark.slow
def test_a_traced_likelihood_fit_finds_the_second_solution():
    sampler = jax.jit(lambda x, y: jr.sample_regression(KEY, x, y).model.resistant)
    assert_array_equal(sampler(*np.float32([DATA.x, DATA.y])).rejected, BAD)
    assert not sampler(*np.float32(sample(slope=1)).T).carried
