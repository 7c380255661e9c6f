"""Closed forms, distributions and maximum likelihood against SciPy in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, Normal, Status, StudentT
from jaxrobust.distributions import JeffreysDf, JeffreysPower, SafeExponentialPower, SafeStudentT

KEY = jax.random.key(0)
FAMILIES = [StudentT(6.0), ExponentialPower(1.5), ExponentialPower(4.0), Normal()]


def law(family, scale=1.0, shape=None, loc=0.0):
    if family.law == "t":
        return stats.t(shape or family.df, loc, scale)
    p = shape or getattr(family, "power", 2)
    return stats.gennorm(p, loc, scale * p ** (1 / p))


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_influence_kurtosis_and_information(family):
    z = np.array([-3, -0.5, 0.2, 8])
    slope = (law(family).logpdf(z - 1e-6) - law(family).logpdf(z + 1e-6)) / 2e-6
    assert_allclose(jaxrobust.influence(family, z), slope, rtol=1e-6)
    assert_allclose(jaxrobust.kurtosis(family), 3 + law(family).stats("k"))

    point, y = (
        np.array([2.0, getattr(family, family.shape_name, 2), 0]),
        law(family, 2).ppf(special.ndtr(grid := np.linspace(-7, 7, 4000))),
    )
    scores = np.array(
        [
            (law(family, *(point + h)).logpdf(y) - law(family, *(point - h)).logpdf(y)) / 2e-5
            for h in 1e-5 * np.eye(3)[[2, 0, 1]]
        ]
    )
    expected = (scores * special.softmax(-(grid**2) / 2)) @ scores.T
    found = jaxrobust.fisher_information(family, 2.0)
    assert_allclose(found, expected[: len(found), : len(found)], rtol=1e-3, atol=1e-7)


def test_mixture_influence():
    z = np.array([-3, 0.5, 2, 40])

    def log_density(z):
        return np.log(0.9 * stats.norm.pdf(z) + 0.1 * stats.norm.pdf(z, scale=3))

    slope = (log_density(z - 1e-6) - log_density(z + 1e-6)) / 2e-6
    assert_allclose(jaxrobust.mixture_influence(z, 0.9, 3), slope, rtol=1e-6)


@pytest.mark.parametrize("p", [1, 1.7, 30])
def test_scales_mean_what_they_say(p):
    errors = law(ExponentialPower(p), 2)
    assert_allclose(errors.expect(lambda r: abs(r) ** p) ** (1 / p), 2, rtol=1e-6)
    assert_allclose(jaxrobust.convert_scale(2, p, "sd"), errors.std())
    assert_allclose(jaxrobust.convert_scale(2, p, "zzw"), 0.5 / errors.pdf(0))
    assert_allclose(jaxrobust.convert_scale(errors.std(), p, "tau", source="sd"), errors.args[2])


def test_the_t_density_and_its_gradient_hold_at_any_df_and_residual():
    df = np.geomspace(0.1, 1e12, 27)[:, None]
    z = np.array([[0, 0.3, 2, 7, 1e3, 1e20, 1e30]])
    expected = -special.betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(z**2 / df)
    assert_allclose(jax.jit(lambda: SafeStudentT(df).log_prob(z))(), expected, rtol=2e-5)
    slopes = jax.jit(jax.vmap(jax.grad(lambda df, z: SafeStudentT(df).log_prob(z)), (None, 0)))
    z = z[0, :4]
    assert_allclose(slopes(1e7, z), (1 + 2 * z**2 - z**4) / 4e14, rtol=1e-3)
    assert_allclose(
        slopes(5.0, z), (stats.t.logpdf(z, 5.0001) - stats.t.logpdf(z, 4.9999)) / 2e-4, 1e-3
    )


def test_the_ep_density_and_its_gradients_are_finite():
    p, y = np.array([[0.7], [1], [1.5], [23]]), np.array([[1, 0, 30, 100]])

    def logs(p, loc, scale):
        return SafeExponentialPower(p, loc, scale).log_prob(y)

    expected = stats.gennorm.logpdf(y, p, 1, 60 * p ** (1 / p))
    assert_allclose(jax.jit(logs)(p, 1.0, 60.0), expected, rtol=5e-5)
    gradients = jax.jit(jax.grad(lambda *a: logs(*a).sum(), (0, 1, 2)))(p, 1.0, 60.0)
    assert all(np.isfinite(a).all() for a in gradients)


def test_curvature_at_the_centre():
    def curvatures(loc):
        laws = (lambda m: SafeStudentT(4.0, m)), (lambda m: SafeExponentialPower(2.0, m))
        return [jax.hessian(lambda m, law=law: law(m).log_prob(0.0))(loc) for law in laws]

    assert_allclose(
        jax.jit(jax.vmap(curvatures))(jnp.array([0, 1e-20, 1e-6])), [[-1.25] * 3, [-1] * 3], 1e-4
    )


def test_samples_and_moments():
    for ours, theirs in [
        (SafeStudentT(3, 1, 2), stats.t(3, 1, 2)),
        (SafeExponentialPower(1.3, 1, 2), law(ExponentialPower(1.3), 2, loc=1)),
    ]:
        assert (
            stats.kstest(jax.jit(lambda d: d.sample(KEY, (20000,)))(ours), theirs.cdf).pvalue > 1e-3
        )
        assert_allclose([ours.mean, ours.variance], theirs.stats(), rtol=1e-5)


@pytest.mark.parametrize(
    ("prior", "kernel"),
    [
        (JeffreysDf(), quadrature.t_prior),
        (JeffreysDf("jeffreys-rule", 0, 3), lambda df: quadrature.t_prior(df, 3)),
        (JeffreysPower(), lambda p: quadrature.ep_prior(p, "reference")),
        (
            JeffreysPower("jeffreys-rule", 50, 3),
            lambda p: quadrature.ep_prior(p, "jeffreys-rule", 3),
        ),
    ],
)
def test_priors_are_normalised_and_sampled(prior, kernel):
    def mass(end):
        return integrate.quad(lambda a: np.exp(kernel(np.float64(a))), prior.least, end)[0]

    values = np.geomspace(1.01, min(prior.most, 1e12) * 0.99, 12)
    logs, draws = jax.jit(lambda d: (d.log_prob(values), d.sample(KEY, (20000,))))(prior)
    assert_allclose(logs, kernel(values) - np.log(mass(prior.most)), atol=1e-3)
    for end in 1.5, 4, 30:
        assert_allclose(
            (draws < end).mean(), mass(end) / mass(prior.most), atol=4 * 0.5 / 20000**0.5
        )


def best_by_scipy(family, x, y, start):
    def cost(v):
        return -quadrature.log_likelihood(
            family, y - v[0] - v[1] * x, np.exp(v[2]), np.exp(v[3])
        ).sum()

    bounds, options = [(None, None)] * 3 + [(0, np.log(100))], {"fatol": 1e-8, "maxfev": 2000}
    starts = [start, *([0, 0, 0.5, s] for s in (0.1, 4))]
    with np.errstate(all="ignore"):
        runs = [
            optimize.minimize(cost, s, method="Nelder-Mead", bounds=bounds, options=options)
            for s in starts
        ]
        return -cost(start), -min(run.fun for run in runs)


@pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])
def test_maximum_likelihood_is_not_beaten(family):
    rng, ends = np.random.default_rng(0), set()
    for errors in [stats.t(1), stats.laplace(), stats.t(5), stats.norm(), stats.uniform(-1, 2)] * 2:
        x, y = rng.normal(size=60), errors.rvs(60, random_state=rng)
        fit = jaxrobust.fit_regression(x, y, family=family)
        found = fit.estimate
        start = np.r_[found["coef"], np.log([found["scale"], found[family.shape_name]])]
        own, best = best_by_scipy(family, x, y, start)
        assert_allclose([fit.log_likelihood, best], own, atol=2e-3)
        ends.add((bool(fit.at_floor), bool(fit.at_cap)))
    assert {(False, False), (False, True)} <= ends


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [(StudentT(4.0), "moment"), (ExponentialPower(1.6), "zzw"), (Normal(), "moment")],
)
def test_wald_intervals_cover_with_many_rows(family, form):
    rng = np.random.default_rng(1)
    x, ys = 5 + rng.normal(size=1000), law(family, 3).rvs((400, 1000), random_state=rng)
    truth = {"coef": 0, "scale": jaxrobust.convert_scale(3, getattr(family, "power", 2), form)}
    if family.shape_name:
        truth[family.shape_name] = getattr(family, family.shape_name)
        family = dataclasses.replace(family, **{family.shape_name: None})
    fit = jax.jit(
        jax.vmap(lambda y: jaxrobust.fit_regression(x, y, family=family, scale_form=form))
    )(jnp.asarray(ys))
    assert (fit.status == Status.OK).all()
    for name, (lower, upper) in fit.interval().items():
        covered = ((lower < truth[name]) & (truth[name] < upper)).mean(axis=0)
        assert_allclose(covered, 0.95, atol=4 * (0.95 * 0.05 / 400) ** 0.5)
