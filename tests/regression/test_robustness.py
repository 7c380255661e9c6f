"""Awkward data give the clean fit, a finite one, or a refusal that names the cause."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_less
from scipy import special, stats

import jaxrobust
import quadrature
from jaxrobust import (
    ExponentialPower,
    Normal,
    ReliabilityWarning,
    Status,
    StudentT,
    prepare_regression,
    sample_regression,
)

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=50)
ERRORS = RNG.standard_t(4, 50)
Y = 1 + 2 * X + ERRORS
BOTH = pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])


def assert_same_law(first, second, ess=1000):
    """Two sets of draws agree at their quartiles, to within Monte Carlo error."""
    for share in 0.25, 0.5, 0.75:
        below = (second < np.quantile(first, share, axis=0)).mean(axis=0)
        assert_allclose(below, share, atol=4 * np.sqrt(2 * share * (1 - share) / ess))


@BOTH
@pytest.mark.parametrize(
    ("x_shift", "x_unit", "y_shift", "y_unit"),
    [
        (0, 1, 1e9, 1),
        (1.7e9, 60, 0, 1),
        (0, 1e-12, 0, 1e12),
        (0, 1e12, 0, 1e-12),
        (0, 1e150, 0, 1e200),
    ],
)
def test_offsets_and_units_change_nothing(family, x_shift, x_unit, y_shift, y_unit):
    clean = sample_regression(KEY, X, Y, family=family).draws
    moved = sample_regression(KEY, x_shift + x_unit * X, y_shift + y_unit * Y, family=family).draws
    level, slope = moved["coef"].T
    coef = np.c_[level + x_shift * slope - y_shift, slope * x_unit] / y_unit
    assert_same_law(clean["coef"], coef)
    assert_same_law(clean["scale"], moved["scale"] / y_unit)
    assert_same_law(clean[family.shape_name], moved[family.shape_name])


@BOTH
def test_a_signal_far_above_the_noise_keeps_its_digits(family):
    clean = sample_regression(KEY, X, Y, family=family).draws["coef"]
    steep = sample_regression(KEY, X, Y + 1e9 * X, family=family).draws["coef"]
    assert_same_law(clean, steep - [0, 1e9])


@pytest.mark.slow
@BOTH
def test_years_and_their_squares(family):
    t = np.arange(50.0) - 25
    clean, raw = (
        sample_regression(KEY, np.c_[s, s**2], ERRORS + 0.01 * t**2, family=family).draws["coef"]
        for s in (t, t + 2000)
    )
    assert_same_law(clean, raw @ [[1, 0, 0], [2000, 1, 0], [4e6, 4000, 1]])


@pytest.mark.parametrize("value", [1e15, -1e30, np.finfo(float).max])
def test_one_wild_response_hardly_moves_a_t_fit(value):
    clean = sample_regression(KEY, X, Y).draws["coef"]
    posterior = sample_regression(KEY, X, np.r_[value, Y[1:]])
    shift = np.median(posterior.draws["coef"], axis=0) - np.median(clean, axis=0)
    assert_array_less(abs(shift), clean.std(axis=0))
    assert np.median(posterior.draws["df"]) < 1.1
    assert posterior.model.num_ties == 2
    assert jaxrobust.outlier_weights(posterior, X, np.r_[value, Y[1:]])[0] < 1e-20


@pytest.mark.parametrize("value", [999_999, 1e15])
def test_one_wild_predictor_is_set_aside(value):
    posterior = sample_regression(KEY, np.r_[value, X[1:]], 1 + 2 * X + 0.1 * ERRORS)
    assert_allclose(np.median(posterior.draws["coef"], axis=0), [1, 2], atol=0.06)


@pytest.mark.slow
def test_two_crossing_lines_share_the_posterior():
    y = 5 * X[:25] + 0.01 * ERRORS[:25]
    posterior = sample_regression(KEY, np.r_[X[:25], X[:25]], np.r_[y, -y], num_draws=20000)
    assert_share(posterior.by_chain()["coef"][..., 1] > 0, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.1, 0.14, 0.16, 0.2])
@pytest.mark.filterwarnings("ignore:The fit is carried by bad leverage")
def test_a_cluster_of_outlying_predictors_gets_its_due(noise):
    x = np.r_[X[:40], 8 + 0.2 * X[40:]]
    y = np.r_[2 * X[:40], np.zeros(10)] + noise * ERRORS
    posterior = sample_regression(KEY, x, y, num_draws=20000)
    assert_share(posterior.by_chain()["coef"][..., 1] > 1, steep_share(x, y))


@pytest.mark.parametrize(
    ("n", "groups", "size", "traced"),
    [
        (50, 1, 2, False),
        pytest.param(50, 1, 2, True, marks=pytest.mark.slow),
        pytest.param(1000, 4, 2, False, marks=pytest.mark.slow),
        pytest.param(1000, 4, 4, False, marks=pytest.mark.slow),
    ],
)
def test_small_categories_whose_rows_disagree_keep_both_answers(n, groups, size, traced):
    rng, place = np.random.default_rng(2), np.arange(n)
    x = (place[:, None] // size == np.arange(groups)) * 1.0
    # Each category's halves are mirror images, 100 apart.
    y = np.where(place < groups * size, 100.0 * (place % 2), rng.standard_t(4, n))
    posterior = (jax.jit(sample_regression) if traced else sample_regression)(KEY, x, y)
    assert posterior.ok.all()
    for j in range(groups):
        assert_share(np.asarray(posterior.by_chain()["coef"][..., 1 + j] > 50), 0.5)


def test_float32_columns_are_judged_by_their_own_rounding():
    x, other = X.astype("float32"), ERRORS.astype("float32")
    with pytest.raises(ValueError, match="The fit is exact"):
        prepare_regression(x, 2.1 * x + 1)
    with pytest.raises(ValueError, match="'c' of x is collinear"):
        prepare_regression(pd.DataFrame({"a": X, "b": other, "c": x + other}), Y)
    with pytest.warns(ReliabilityWarning, match="34 of the 50 rows"):
        prepare_regression(x, 2.1 * x + 1.3 + other * (np.arange(50) < 16))


def test_a_shifted_prior_keeps_its_support():
    shifted = dist.TransformedDistribution(
        dist.Exponential(0.1), dist.transforms.AffineTransform(2.0, 1.0)
    )
    assert prepare_regression(X, Y, family=StudentT(prior=shifted)).model.shape_min == 2


def assert_share(events, share):
    error = np.sqrt(share * (1 - share) / jaxrobust.ess_bulk(events))
    assert_allclose(events.mean(), share, atol=4 * error + 0.002)


def steep_share(x, y):
    """The posterior probability of a slope above one, summed over a grid."""
    fits = np.reshape(
        np.meshgrid(np.linspace(-1.5, 1.5, 101), np.linspace(-0.5, 2.5, 151)), (2, -1)
    )

    def masses(fits, num_shapes, num_scales):
        squares = (y[None] - fits[0, :, None] - fits[1, :, None] * x[None]) ** 2
        logs = [
            quadrature.t_prior(df)
            + 2 * np.log(df)
            + 50 * stats.t.logpdf(0, df, scale=scale)
            - (df + 1) / 2 * np.log1p(squares / (df * scale**2)).sum(axis=-1)
            for df in num_shapes / np.arange(0.5, num_shapes)
            for scale in np.geomspace(0.05, 3, num_scales)
        ]
        return special.softmax(logs).sum(axis=0)

    # A coarse grid of df and scales finds the fits that matter, but misjudges the modes' masses.
    fits = fits[:, masses(fits, 6, 15) > 1e-8]
    return masses(fits, 60, 40)[fits[1] > 1].sum()


def test_ep_follows_a_wild_response_without_failing():
    posterior = sample_regression(KEY, X, np.r_[1e15, Y[1:]], family=ExponentialPower())
    assert_allclose(np.median(posterior.draws["scale"]), 1e15 / 50, rtol=0.3)


@BOTH
@pytest.mark.parametrize(
    "errors",
    [jax.scipy.special.ndtri, lambda u: u, lambda u: np.sign(u - 0.5)],
    ids=["normal", "uniform", "two-point"],
)
def test_light_tails_give_finite_draws(family, errors):
    y = X + np.asarray(errors((np.arange(50) + 0.5) / 50)) + 1e-3 * ERRORS
    posterior = sample_regression(KEY, X, y, family=family)
    assert all(np.isfinite(a).all() for a in posterior.draws.values())
    assert np.isfinite(jaxrobust.log_likelihood(posterior, X, y)).all()


def tied_cases():
    rng = np.random.default_rng(1)
    for n, k, s in (100, 1, 60), (100, 3, 45), (400, 20, 240), (3000, 4, 1600):
        x = rng.normal(size=(n, k))
        yield x, x @ rng.normal(size=k) + 0.3 + rng.normal(size=n) * (np.arange(n) >= s), s
    groups = np.eye(8)[np.arange(200) % 8][:, 1:]
    yield groups, groups @ np.arange(7) + rng.normal(size=200) * (np.arange(200) >= 128), 128
    yield X, np.where(np.arange(50) < 30, 1e9, 1e9 + Y), 30


@pytest.mark.parametrize(("x", "y", "ties"), list(tied_cases()))
def test_rows_on_one_plane_are_counted(x, y, ties):
    with pytest.warns(ReliabilityWarning, match=f"{ties} of the {len(y)} rows can be fitted"):
        model = prepare_regression(x, y).model
    critical = (ties - len(model.coef_names)) / (len(y) - ties)
    assert_allclose(model.shape_min, 2 * critical)
    for family in StudentT(df=critical), StudentT(df_min=critical):
        with pytest.raises(ValueError, match=f"does not exist.* must be above {critical:.4g}"):
            prepare_regression(x, y, family=family)


def test_tied_responses_keep_a_scale():
    with pytest.warns(ReliabilityWarning, match="df_min was raised"):
        posterior = sample_regression(KEY, X, np.where(np.arange(50) < 30, 0, Y))
    assert posterior.ok.all()
    assert posterior.draws["scale"].min() > 0.01
    assert posterior.draws["df"].min() >= 2.8


def test_chains_that_have_not_mixed_say_so():
    with pytest.warns(ReliabilityWarning, match="NOT_MIXED"):
        posterior = sample_regression(KEY, X, Y, num_warmup=0, num_draws=5)
    assert (posterior.status == Status.NOT_MIXED).all()
    assert "20 draws, 20 failed" in str(jaxrobust.summary(posterior))


GROUP = np.arange(50) < 15


@pytest.mark.slow
def test_a_group_whose_scale_collapses_is_flagged():
    with pytest.warns(ReliabilityWarning, match="4000 of 4000 draws are COLLAPSED"):
        sample_regression(KEY, X, np.where(GROUP, 0, Y), scale_x=GROUP, family=Normal())


REFUSALS = {
    "Column 2 of x is collinear": {"x": np.c_[X, X**2, 3 - X]},
    "Column 'b' of x is constant": {"x": pd.DataFrame({"a": X, "b": 0.1})},
    "Column 1 of x is all zero": {"x": np.c_[X, 0 * X], "intercept": False},
    "Column 0 of scale_x is constant": {"scale_x": np.ones(50)},
    "too few rows": {"x": X[:2], "y": Y[:2]},
    "The fit is exact: y is constant": {"y": np.full(50, 0.1)},
    "The fit is exact: .* linear": {"y": 1e9 + 0.3 * X, "family": ExponentialPower()},
    "exact for some rows": {"y": 1e9 + np.where(GROUP, 0, Y), "scale_x": GROUP},
    "y is not finite in row 3": {"y": np.where(np.arange(50) == 3, np.nan, Y)},
    "x is not finite in row 0": {"x": np.r_[np.inf, X[1:]]},
    "x has 49 rows but y has 50": {"x": X[1:]},
    "y must have shape": {"y": np.c_[Y, Y]},
    "x has the same labels in another order": {"x": pd.Series(X)[::-1], "y": pd.Series(Y)},
    "nothing to fit": {"x": None, "intercept": False},
    "family must be": {"family": "t"},
    "sampler must be one of": {"sampler": "hmc"},
    "num_warmup must be at least 0": {"num_warmup": -1},
    "above the limit": {"num_draws": 10**9},
    "prior must be one of": {"family": StudentT(prior="reference")},
    "df must be finite": {"family": StudentT(df=np.inf)},
    "power must be finite and at least 1": {"family": ExponentialPower(0.5)},
    "df_min must be above 0.04167": {"family": StudentT(prior="jeffreys-rule", df_min=0)},
    "does not exist.*'independence'.*power_max": {"family": ExponentialPower(prior="independence")},
    "does not exist.*'jeffreys-rule'": {"family": ExponentialPower(prior="jeffreys-rule")},
    "does not exist.*flat": {
        "family": StudentT(prior=dist.ImproperUniform(dist.constraints.positive, (), ()))
    },
    "does not exist.*rounding step": {"y": X.round(), "family": StudentT(rounding=1)},
    "no room for df": {"family": StudentT(prior=dist.Uniform(0.1, 0.9))},
    "continuous distribution": {"family": StudentT(prior=dist.Poisson(5))},
    "fixed, so it takes no prior": {"family": StudentT(4, dist.Gamma(2, 0.1))},
    "derived for one scale": {"family": StudentT(prior="jeffreys-rule"), "scale_x": X},
    "NUTS cannot fit rounded": {"family": StudentT(rounding=0.1), "sampler": "nuts"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample_regression(KEY, **{"x": X, "y": Y, **REFUSALS[message]})
