"""Priors on coefficients, against reweighted draws, exact marginal posteriors and quadrature."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import quadrature
from jaxrobust import Normal, Status, StudentT, prepare_regression, sample_regression
from jaxrobust.regression.priors import support

KEY = jax.random.key(0)
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("rank_promotion")
RNG = np.random.default_rng(0)
X = 2 + RNG.normal(size=20)
Y = 1 + X + RNG.standard_t(4, 20)
LINE = stats.linregress(X, Y)
EXP, FLAT = dist.transforms.ExpTransform(), dist.ImproperUniform(dist.constraints.real, (), ())


def assert_exact_slope(posterior, prior, unit=1.0):
    """Under normal errors, the slope's posterior is its prior times a t law."""
    grid = np.unique([a + np.sinh(np.linspace(-28, 28, 400_001)) * 1e-10 for a in (0, 1, 3, 9)])
    middles = (grid[1:] + grid[:-1]) / 2
    logs = stats.t.logpdf(middles, 18, LINE.slope, LINE.stderr) + prior.logpdf(middles)
    cdf = np.cumsum(np.exp(logs - logs.max()) * np.diff(grid))
    quantiles = np.interp(quadrature.PROBS, cdf / cdf[-1], grid[1:])
    assert posterior.ok.all()
    quadrature.assert_quantiles(quadrature.table(posterior)[..., 1:2] / unit, [quantiles])


@pytest.mark.parametrize(
    ("prior", "same"),
    [
        (dist.Normal(0, 100), stats.norm(0, 100)),
        (dist.Normal(0.5, 0.2), stats.norm(0.5, 0.2)),
        (dist.Normal(3, 1e-5), stats.norm(3, 1e-5)),
        (dist.Normal(9, 0.7), stats.norm(9, 0.7)),  # Far from the data, which inflates the scale.
        (dist.Normal(3.2, 0.4), stats.norm(3.2, 0.4)),
        (dist.HalfNormal(0.3), stats.halfnorm(0, 0.3)),
        (dist.Uniform(-1, 0), stats.uniform(-1, 1)),
        (dist.TruncatedNormal(0, 1, low=3), stats.truncnorm(3, np.inf)),
        pytest.param(dist.Cauchy(0, 1e-3), stats.cauchy(0, 1e-3), marks=slow),  # Two modes.
        pytest.param(dist.Gamma(0.5, 8), stats.gamma(0.5, scale=1 / 8), marks=slow),
    ],
)
def test_the_slope_has_its_exact_posterior(prior, same):
    posterior = sample_regression(KEY, X, Y, family=Normal(), coef_prior={"x0": prior})
    assert_exact_slope(posterior, same)
    assert np.isfinite(same.logpdf(posterior.draws["coef"][:, 1])).mean() > 0.999


@pytest.mark.parametrize(
    ("prior", "ends"),
    [
        (dist.TransformedDistribution(dist.HalfNormal(), EXP), (1, np.inf)),
        (dist.TransformedDistribution(dist.Normal(), dist.transforms.SigmoidTransform()), (0, 1)),
        (dist.FoldedDistribution(dist.Normal()), (0, np.inf)),
        (dist.InverseGamma(2), (0, np.inf)),
        (dist.LogNormal(), (0, np.inf)),
        (dist.LogUniform(2, 3), (2, 3)),
        (dist.Pareto(2, 1), (2, np.inf)),
    ],
)
def test_a_transform_moves_the_ends_of_a_prior(prior, ends):
    assert_allclose(support(prior), ends, rtol=1e-6)


@pytest.mark.parametrize("size", [8, 9.6, 11])
def test_priors_that_dispute_the_data_together_make_a_mode_of_large_errors(size):
    """Under normal priors and errors, the scale has a marginal posterior in closed form."""
    y, priors = size * (X - 1) + 0.1 * (Y - X), dict.fromkeys((0, 1), dist.Normal(0, 1.0))
    posterior = sample_regression(KEY, X - 2, y, family=Normal(), coef_prior=priors)
    values, axes = np.linalg.eigh(1 + np.outer(X - 2, X - 2))
    grid = np.geomspace(1e-3, 1e3, 20_000)
    variances = grid[:, None] ** 2 + values
    logs = -(np.log(variances) + (y @ axes) ** 2 / variances).sum(axis=1) / 2
    cdf = np.cumsum(np.exp(logs - logs.max()))
    quantiles = np.interp(quadrature.PROBS, cdf / cdf[-1], grid)
    quadrature.assert_quantiles(quadrature.table(posterior)[..., 2:], [quantiles])


def test_priors_are_in_the_units_of_the_data(tmp_path):
    x, y, prior = 1e20 * (X + 1e6), 1e-25 * Y, dist.Normal(0.5e-45, 0.2e-45)
    posterior = sample_regression(KEY, x, y, family=Normal(), coef_prior={-1: prior})
    assert_exact_slope(posterior, stats.norm(0.5, 0.2), 1e-45)
    jaxrobust.save(posterior, tmp_path / "fit.nc")
    assert jaxrobust.load(tmp_path / "fit.nc").model.coef_prior["x0"].loc == 0.5e-45


@slow
def test_a_prior_that_float32_cannot_resolve_is_flagged():
    with pytest.warns(jaxrobust.ReliabilityWarning, match="LOW_PRECISION"):
        sample_regression(KEY, X, Y, family=Normal(), coef_prior={1: dist.LogNormal(0, 1e-7)})


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (dist.Normal(), TypeError, "must map the names or numbers"),
        ({"Intercept": dist.Normal()}, ValueError, "did you mean 'intercept'"),
        ({2: dist.Normal()}, ValueError, "from 0 to 1"),
        ({1: dist.Normal(), "x0": dist.Normal()}, ValueError, "'x0' two priors"),
        ({1: stats.norm()}, TypeError, "prior of 'x0' must be a NumPyro distribution"),
        ({1: dist.Poisson(1)}, ValueError, "continuous distribution of one"),
        ({1: dist.Normal(np.zeros(2))}, ValueError, "continuous distribution of one"),
        ({1: dist.Normal(0, -1, validate_args=False)}, ValueError, "scale that is not positive"),
        ({1: dist.Delta(1.0)}, ValueError, r"point mass; use offset\(\)"),
        ({1: dist.TransformedDistribution(FLAT, EXP)}, ValueError, "transforms an improper law"),
        ({1: dist.Uniform(1, 1, validate_args=False)}, ValueError, "no values between"),
    ],
)
def test_refusals(prior, error, message):
    with pytest.raises(error, match=message):
        prepare_regression(X, Y, coef_prior=prior)


def test_the_bounds_on_df_still_hold():
    tied, prior = np.where(np.arange(20) < 12, 3.0, Y), {0: dist.Normal(), 1: dist.Normal()}
    with pytest.raises(ValueError, match="posterior does not exist at df = 1"):
        prepare_regression(X, tied, family=StudentT(df=1), coef_prior=prior)


@slow
@pytest.mark.parametrize(
    ("family", "sampler"),
    [(StudentT(), "gibbs"), (StudentT(), "nuts"), (jaxrobust.ExponentialPower(), "mixture")],
)
def test_the_draws_are_those_of_a_flat_prior_reweighted(family, sampler):
    priors = {"intercept": dist.StudentT(3, 0, 2), "x0": dist.Laplace(1.2, 0.3)}
    flat = quadrature.table(sample_regression(KEY, X, Y, family=family, num_draws=50_000))
    flat = flat.reshape(-1, 4)
    weights = stats.t.pdf(flat[:, 0], 3, 0, 2) * stats.laplace.pdf(flat[:, 1], 1.2, 0.3)
    quantiles = np.quantile(flat, quadrature.PROBS, 0, weights=weights, method="inverted_cdf").T
    posterior = sample_regression(KEY, X, Y, family=family, coef_prior=priors, sampler=sampler)
    quadrature.assert_quantiles(quadrature.table(posterior), quantiles, slack=0.005)


@slow
@pytest.mark.parametrize(("count", "sd", "sign"), [(1, 5, 1), (3, 3, 1), (3, 3, -1)])
def test_heavy_tails_can_set_aside_the_category_that_disputes_a_prior(count, sd, sign):
    """Its coefficient has a mode at its rows and one at its prior, whichever is the baseline."""
    small, family = np.arange(20) < count, StudentT(df=3)
    y = Y - X + 22 * small
    prior = {1: dist.Normal(0, sd)}
    posterior = sample_regression(KEY, small == (sign > 0), y, family=family, coef_prior=prior)
    others = sample_regression(KEY, None, y[count:], family=family).draws
    grid = np.linspace(-25, 35, 1201)
    rows = stats.t.pdf(y[:count, None, None] - grid, 3, others["coef"], others["scale"][:, None])
    cdf = np.cumsum(rows.prod(axis=0).mean(axis=0) * stats.norm.pdf(grid, 0, sd))
    quantiles = np.interp(quadrature.PROBS, cdf / cdf[-1], grid)
    assert quantiles[0] < 5 < 15 < quantiles[-1]
    slopes = sign * quadrature.table(posterior)[..., 1:2]
    quadrature.assert_quantiles(slopes, [quantiles], slack=0.01)


@slow
def test_traced_priors():
    def fit(scale):
        prior = dist.Normal(0.5, scale, validate_args=False)
        return sample_regression(KEY, X, Y, family=Normal(), coef_prior={1: prior})

    fits = jax.jit(jax.vmap(fit))(np.array([1e-3, 0.2, 50, -1]))
    assert_array_equal(fits.status[-1], Status.INVALID_INPUT)
    for i, scale in enumerate([1e-3, 0.2, 50]):
        assert_exact_slope(jax.tree.map(lambda a, i=i: a[i], fits), stats.norm(0.5, scale))
