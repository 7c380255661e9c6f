"""Every sampler and model against a posterior that is known independently."""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, Normal, StudentT, sample_regression

KEY = jax.random.key(0)
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("rank_promotion")


def reference_data(name):
    if name == "darwin":
        return None, jaxrobust.datasets.darwin().difference
    school = jaxrobust.datasets.school().dropna()
    powers = [1, 2] if name == "school_quadratic" else [1]
    return (school.income.to_numpy()[:, None] / 1e4) ** powers, school.expenditure


def reference_cases():
    for sampler in "gibbs", "nuts", "mixture":
        for name in "school_linear", "school_quadratic", "darwin":
            quick = (sampler, name) == ("gibbs", "school_linear")
            yield pytest.param(sampler, name, marks=() if quick else slow)


@pytest.mark.parametrize("law", ["t", "ep"])
@pytest.mark.parametrize(("sampler", "name"), list(reference_cases()))
def test_reference_posteriors(sampler, name, law):
    path = Path(__file__).parents[1] / "reference" / "regression" / f"{name}_{law}.json"
    reference = json.loads(path.read_text())
    family, rest = (
        (StudentT(), ["sigma", "nu"]) if law == "t" else (ExponentialPower(), ["sigma_p", "p"])
    )
    num_draws = {
        "gibbs": 1000 if name == "school_linear" else 20000,
        "nuts": 5000,
        "mixture": 100000,
    }
    posterior = sample_regression(
        KEY, *reference_data(name), family=family, sampler=sampler, num_draws=num_draws[sampler]
    )
    assert posterior.ok.all()
    quantiles = [reference["parameters"][n]["quantiles"] for n in reference["coefficients"] + rest]
    quadrature.assert_quantiles(quadrature.table(posterior), quantiles)
    if law == "t":
        weights = jaxrobust.outlier_weights(posterior, *reference_data(name))
        np.testing.assert_allclose(weights, reference["mean_weight_lambda"], atol=0.03)
    else:
        chains = posterior.by_chain()
        for form, label in ("zzw", "sigma"), ("sd", "sd"):
            scales = jaxrobust.convert_scale(chains["scale"], chains["power"], form)
            quadrature.assert_quantiles(
                scales[..., None], [reference["parameters"][label]["quantiles"]]
            )


def sample(n=25):
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=(2, n, 1))
    return x, 1 + 2 * x[:, 0] + np.exp(0.5 * z[:, 0]) * rng.standard_t(4, n), 3 + 10 * z


@slow
def test_normal_errors_have_their_exact_law():
    x, y, _ = sample()
    posterior = sample_regression(KEY, x, y, family=Normal(), num_draws=20000)
    design = np.c_[np.ones(25), x]
    coef, (rss,), *_ = np.linalg.lstsq(design, y)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * rss / 23)
    quantiles = [*stats.t.ppf(quadrature.PROBS, 23, coef[:, None], errors[:, None])]
    quantiles.append(np.sqrt(rss / stats.chi2.isf(quadrature.PROBS, 23)))
    quadrature.assert_quantiles(quadrature.table(posterior), quantiles)


MODELS = {
    "t rule": (StudentT(prior="jeffreys-rule"), {}),
    "t fixed": (StudentT(df=0.7), {}),
    "t uncut": (StudentT(df_min=0), {"bounds": (0, np.inf)}),
    "t gamma": (
        StudentT(prior=dist.Gamma(2, 0.1)),
        {"log_prior": lambda df: stats.gamma.logpdf(df, 2, scale=10)},
    ),
    "ep independence": (ExponentialPower(prior="independence", power_max=10), {"bounds": (1, 10)}),
    "ep rule": (ExponentialPower(prior="jeffreys-rule", power_max=6), {"bounds": (1, 6)}),
    "ep fixed": (ExponentialPower(power=1), {}),
    "ep uniform": (
        ExponentialPower(prior=dist.Uniform(1.5, 4)),
        {"bounds": (1.5, 4), "log_prior": np.zeros_like},
    ),
}


@slow
@pytest.mark.parametrize(
    ("name", "sampler"),
    [(name, "gibbs") for name in MODELS]
    + [("t rule", "nuts"), ("t gamma", "mixture"), ("ep rule", "mixture")],
)
def test_priors(name, sampler):
    (family, options), (x, y, _) = MODELS[name], sample()
    draws = 50000 if sampler == "mixture" else 10000
    posterior = sample_regression(KEY, x, y, family=family, sampler=sampler, num_draws=draws)
    quadrature.assert_right(posterior, family, x, y, **options)


@slow
@pytest.mark.parametrize(
    ("family", "sampler"),
    [
        (StudentT(), "gibbs"),
        (StudentT(), "nuts"),
        (ExponentialPower(), "gibbs"),
        (ExponentialPower(), "mixture"),
        (Normal(), "gibbs"),
        (StudentT(rounding=1), "gibbs"),
    ],
)
def test_heteroscedastic_errors(family, sampler):
    x, y, z = sample()
    y = y.round() if getattr(family, "rounding", None) else y
    draws = 50000 if sampler == "mixture" else 10000
    posterior = sample_regression(
        KEY, x, y, family=family, scale_x=z, sampler=sampler, num_draws=draws
    )
    quadrature.assert_right(posterior, family, x, y, z)


@slow
def test_rounded_responses():
    rng = np.random.default_rng(2)
    x = rng.normal(size=30)
    y, family = np.round(0.3 * x + 0.45 * rng.standard_t(4, 30)), StudentT(rounding=1)
    posterior = sample_regression(KEY, x, y, family=family, num_draws=20000)
    quadrature.assert_right(posterior, family, x, y)


@slow
def test_ties_raise_the_least_df():
    y = np.r_[np.zeros(18), np.random.default_rng(3).normal(size=12)]
    with pytest.warns(jaxrobust.ReliabilityWarning, match="df_min was raised to 2.833"):
        posterior = sample_regression(KEY, None, y, num_draws=10000)
    quadrature.assert_right(posterior, StudentT(), None, y, bounds=(2 * 17 / 12, np.inf))


@slow
def test_a_remote_response_keeps_its_pull_on_df():
    x, y, _ = sample()
    y[3] = 1e40
    quadrature.assert_right(sample_regression(KEY, x, y, num_draws=10000), StudentT(), x, y)


@slow
@pytest.mark.parametrize("family", [StudentT(), ExponentialPower()], ids=["t", "ep"])
def test_many_rows_approach_the_normal_limit(family):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(100_000, 19))
    errors = (
        rng.standard_t(4, len(x))
        if family.law == "t"
        else stats.gennorm.rvs(1.5, size=len(x), random_state=rng)
    )
    y = x @ rng.normal(size=19) + errors
    posterior = sample_regression(KEY, x, y, family=family, num_chains=2, num_warmup=600)
    with jax.enable_x64(), warnings.catch_warnings():
        fit = jaxrobust.fit_regression(x, y, family=family)
    names = "coef", "scale", family.shape_name
    centre, error = (
        np.hstack([part[n] for n in names]) for part in (fit.estimate, fit.standard_error)
    )
    quantiles = stats.norm.ppf(quadrature.PROBS, centre[:, None], error[:, None])
    # The limit itself is off by about k / sqrt(n) standard errors.
    quadrature.assert_quantiles(quadrature.table(posterior), quantiles, slack=0.02)
