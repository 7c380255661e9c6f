"""Censored responses, against quadrature, a Tobit fit and SciPy's distribution functions."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, special, stats

import jaxrobust
import quadrature
from jaxrobust import Normal, Status, StudentT, prepare_regression, sample_regression

KEY = jax.random.key(0)
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("rank_promotion")
RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y = 1 + X + RNG.standard_t(3, 40)
LOWER = RNG.choice([-np.inf, 0.5, 1.0], 40)
FRAME = pd.DataFrame({"x": X, "y": np.clip(Y, LOWER, 2.5), "limit": LOWER, "o": X**2})


@pytest.fixture(scope="module")
def fit():
    return sample_regression(KEY, X, Y, censored=(LOWER, 2.5))


def test_the_posterior_is_that_of_the_interval_likelihood(fit):
    quadrature.assert_right(fit, StudentT(), X, Y, size=15, censored=(LOWER, 2.5))


def test_what_lies_beyond_a_limit_does_not_matter(fit):
    """Nor do absent rows, or the way in which the limits are given."""
    frame = pd.concat([FRAME, FRAME[:2] * np.nan]).assign(keep=np.arange(42) < 40)
    options = {"censored": ("limit", 2.5), "where": "keep"}
    by_name = sample_regression(KEY, frame[["x", "limit", "keep"]], frame.y, **options)
    by_formula = jaxrobust.sample_formula(KEY, "y ~ . - o", frame, **options)
    for other in by_name, by_formula:
        assert_allclose(other.draws["coef"], fit.draws["coef"])
    shuffled = jaxrobust.loo(by_formula, FRAME[::-1])
    assert_allclose(shuffled.pointwise[::-1], jaxrobust.loo(fit, X, Y).pointwise)


def test_limits_lose_the_offset_with_their_responses(fit):
    frame = FRAME.assign(y=FRAME.y + FRAME.o, low=LOWER + FRAME.o, high=2.5 + FRAME.o)
    moved = jaxrobust.sample_formula(KEY, "y ~ x + offset(o)", frame, censored=("low", "high"))
    assert_allclose(moved.draws["coef"], fit.draws["coef"], atol=1e-3)
    assert_allclose(jaxrobust.loo(moved, frame).elpd, jaxrobust.loo(fit, X, Y).elpd, atol=1e-2)


def test_rows_are_scored_by_their_intervals(fit, tmp_path):
    jaxrobust.save(fit, tmp_path / "fit.nc")
    loaded, draws = jaxrobust.load(tmp_path / "fit.nc"), fit.draws
    fitted = draws["coef"] @ np.array([np.ones(40), X])
    scale, df = draws["scale"][:, None], draws["df"][:, None]
    expected = quadrature.censored_log_likelihood(StudentT(), Y, fitted, scale, df, LOWER, 2.5)
    assert_allclose(jaxrobust.log_likelihood(loaded, X, Y), expected, atol=2e-5, rtol=1e-5)
    own = jaxrobust.log_likelihood(fit, X[:5], Y[:5], censored=(LOWER[:5], 2.5))
    assert_allclose(own, expected[:, :5], atol=2e-5, rtol=1e-5)
    with pytest.raises(ValueError, match=r"not those rows in their order.*censored="):
        jaxrobust.loo(fit, X[::-1], Y[::-1])
    with pytest.raises(ValueError, match="not those rows in their order"):
        jaxrobust.leverage(fit, X[::-1], Y[::-1])
    counts = f"Censored responses: {(Y <= LOWER).sum()} below, {(Y >= 2.5).sum()} above"
    assert counts in str(jaxrobust.summary(loaded))
    harmonic = -special.logsumexp(-expected, axis=0, b=1 / len(expected))
    assert_allclose(jaxrobust.loo(fit, X, Y).pointwise, harmonic, atol=0.02)
    assert jaxrobust.predict(KEY, fit, X).max() > 2.5


def test_the_weight_of_a_censored_row_is_its_mean_latent_precision(fit):
    one = jax.tree.map(lambda a: a[:1], fit.draws)
    fit = jaxrobust.Posterior(one, fit.status[:1], fit.model, 1, 40, None)
    (intercept, slope), scale, df = (one[name][0] for name in ("coef", "scale", "df"))
    weights = jaxrobust.outlier_weights(fit, X, Y)
    for row in np.flatnonzero(Y > 2.5)[:3]:
        z = (2.5 - intercept - slope * X[row]) / scale
        total = integrate.quad(lambda t: stats.t.pdf(t, df) * (df + 1) / (df + t**2), z, np.inf)[0]
        assert_allclose(weights[row], total / stats.t.sf(z, df), rtol=1e-4)


def test_censoring_does_not_flatten_the_resistant_fit():
    x = np.r_[np.full(15, -6.0), np.linspace(-2, 2, 85)]
    y = np.where(x < -5, 3.5, 1 + x) + 0.5 * np.random.default_rng(0).normal(size=100)
    with pytest.warns(jaxrobust.ReliabilityWarning, match="carried by bad leverage"):
        found = sample_regression(KEY, x, y, censored=(0.2, None)).model.resistant
    assert_array_equal(found.rejected, x < -5)
    assert_allclose(found.coef, [1, 1], atol=0.15)  # Two standard errors.


@pytest.mark.parametrize("lower", [None, 0, LOWER])
@pytest.mark.parametrize("upper", [None, 2, 2.5 - LOWER])
def test_each_limit_censors_its_rows_with_or_without_the_other(lower, upper):
    rows = prepare_regression(X, Y, censored=(lower, upper)).target.censored
    above, below = (
        ((np.inf if upper is None else upper) <= Y),
        (-np.inf if lower is None else lower) >= Y,
    )
    assert_array_equal([] if rows is None else rows.sides, (1 * above - below)[above | below])


def test_a_limit_meets_responses_that_were_rounded_to_float32():
    y = np.maximum(Y, 0.1).astype(np.float32)
    assert float(y.min()) > 0.1
    censored = prepare_regression(X, y, censored=(0.1, None)).target.censored
    assert len(censored.y) == (Y < 0.1).sum()
    with pytest.warns(jaxrobust.ReliabilityWarning, match="censors no row.* pile up at 0.1"):
        prepare_regression(X, y, censored=(0.09, None))


def test_ties_are_counted_among_the_rows_that_are_not_censored():
    piled = np.maximum(Y, np.quantile(Y, 0.8))
    with pytest.raises(ValueError, match=r"pile up.*censored=\((\S+), None\)") as refusal:
        prepare_regression(X, piled)
    limit = float(str(refusal.value).split("censored=(")[1].split(",")[0])
    model = prepare_regression(X, piled, censored=(limit, None)).model
    assert (model.num_ties, model.shape_min) == (2, 1)
    tied = np.where((Y > 0) & (X < 1), 3.3, Y)
    with pytest.raises(ValueError, match=f"{(tied == 3.3).sum()} of the {(Y > 0).sum()} rows"):
        prepare_regression(X, tied, censored=(0, None), family=StudentT(df=1))


GROUPS = np.c_[X, Y < -0.5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"censored": Y < 0}, TypeError, "pair of limits"),
        ({"censored": (Y < 0, None)}, TypeError, "lower limit holds truth values"),
        ({"censored": (2, 1)}, ValueError, "below the upper, but they are 2 and 1"),
        ({"censored": (np.where(X > 0, np.nan, 0), None)}, ValueError, "nan and inf in row 0"),
        ({"censored": (LOWER[:5], None)}, ValueError, r"lower limit must have shape \(40,\)"),
        ({"censored": (None, "top")}, TypeError, "no data frame"),
        ({"censored": (np.sort(Y)[-3], None)}, ValueError, "Only 2 of the 40"),
        ({"family": jaxrobust.ExponentialPower()}, ValueError, r"StudentT\(\) or Normal"),
        ({"family": StudentT(prior="jeffreys-rule")}, ValueError, "exact responses"),
        ({"x": GROUPS}, ValueError, "Only censored rows tell the coefficient 'x1'.*coef_prior"),
        ({"x": GROUPS, "coef_prior": {1: dist.Normal()}}, ValueError, "Only censored rows"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        prepare_regression(**{"x": X, "y": Y, "censored": (0, None)} | options)


def test_limits_are_on_the_scale_of_the_left_side():
    frame = FRAME.assign(y=np.maximum(np.exp(Y), 2))
    with pytest.raises(ValueError, match=r"scale of log\(y\); transform it alike, to 0.693"):
        jaxrobust.sample_formula(KEY, "log(y) ~ x", frame, censored=(2, None))
    halved = frame.assign(y=frame.y.replace(2, 1))
    with pytest.raises(ValueError, match=r"scale of log\(y\); transform it alike"):
        jaxrobust.sample_formula(KEY, "log(y) ~ x", halved, censored=(2, None))


def test_limits_between_rounded_responses_censor_from_the_edge_of_a_cell():
    y, family = np.round(2 * Y) / 2 + 0.1, StudentT(rounding=0.5)
    on, *between = (
        prepare_regression(X, np.clip(y, *ends), family=family, censored=ends)
        for ends in ((0.1, 2.6), (0.2, 2.5), (0.55, 2.15))
    )

    def edges(problem):
        rows, inverse = problem.target.censored, np.linalg.inv(problem.units.mixing)
        return problem.units.scale * (rows.y + inverse @ problem.units.coef @ rows.w)

    for problem in on, *between:
        assert_allclose(edges(problem), np.where(y < 1, 0.35, 2.35)[abs(y - 1.35) > 1], atol=1e-5)
    with pytest.raises(ValueError, match="offsets must differ by whole steps"):
        jaxrobust.sample_formula(KEY, "y ~ x + offset(o)", FRAME, family=family, censored=(0, 3))


def test_rounded_rows_are_scored_alike_under_limits_that_censor_the_same_cells(fit):
    y, family = np.round(Y), StudentT(rounding=1)

    def scores(lower):
        model = prepare_regression(X, y, family=family, censored=(lower, None)).model
        one = jax.tree.map(lambda a: a[:1], (fit.draws, fit.status))
        return jaxrobust.log_likelihood(jaxrobust.Posterior(*one, model, 1, 40, None), X, y)

    assert_allclose(scores(0.8), scores(0), rtol=1e-6)


@slow
def test_normal_errors_give_the_tobit_fit():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(3000, 2))
    y = np.maximum(x @ [1, -2] + 1.5 * rng.normal(size=3000), 1)

    def loss(p):
        rows = y, p[None, :3] @ np.c_[np.ones(3000), x].T, p[3], None, 1, np.inf
        return -quadrature.censored_log_likelihood(Normal(), *rows).sum()

    tobit = optimize.minimize(loss, [0, 1, -2, 1.5], method="BFGS", options={"gtol": 1e-3})
    draws = quadrature.table(sample_regression(KEY, x, y, censored=(1, None), family=Normal()))
    # The mean is off the maximum by a term in 1 / n, here up to a sixth of an error.
    assert (abs(draws.mean(axis=(0, 1)) - tobit.x) < 0.25 * draws.std(axis=(0, 1))).all()
    assert_allclose(draws.std(axis=(0, 1)), np.diag(tobit.hess_inv) ** 0.5, rtol=0.15)


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (StudentT(), {"sampler": "mixture", "scale_x": X[::-1, None]}),
        (StudentT(), {"sampler": "nuts"}),
        (StudentT(rounding=0.5), {}),
    ],
)
def test_other_samplers_and_models(family, options):
    y = Y if family.rounding is None else np.round(2 * Y) / 2
    found = sample_regression(KEY, X, y, family=family, censored=(LOWER, 2.5), **options)
    quadrature.assert_right(
        found, family, X, y, options.get("scale_x"), size=15, censored=(LOWER, 2.5)
    )


@slow
def test_a_prior_informs_a_category_that_is_wholly_censored():
    options = {"censored": (0, np.inf), "family": Normal()}
    found = sample_regression(KEY, GROUPS, Y, coef_prior={"x1": dist.Normal(0, 5)}, **options)
    quadrature.assert_right(
        found, x=GROUPS, y=Y, log_coef_prior=lambda *b: -(b[2] ** 2) / 50, **options
    )


@slow
def test_traced_limits():
    def fit(lower):
        return sample_regression(KEY, X, Y, censored=(lower, None), family=Normal())

    fits = jax.jit(jax.vmap(fit))(np.array([1.0, np.sort(Y)[-2], np.nan]))
    assert_array_equal(fits.status.max(axis=1), [Status.OK, *[Status.INVALID_INPUT] * 2])
    first = jax.tree.map(lambda a: a[0], fits)
    quadrature.assert_right(first, Normal(), X, Y, size=15, censored=(1, np.inf))
    assert jax.jit(lambda fit: jaxrobust.loo(fit, X, Y).elpd)(first) < 0
