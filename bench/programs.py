"""Every public sampler, the summaries and studies, as functions of a key and data of some shape."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxrobust
from measure import data

_ANGLES = np.linspace(0, 2 * np.pi, 8, endpoint=False)
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1) / 2


def prior(concentration, k=2):
    return jaxrobust.DirichletProcess(concentration, dist.Normal(0, 3).expand([k]).to_event(1))


def call(name, *arguments, **options):
    return lambda key, x: getattr(jaxrobust, name)(key, x, *arguments, **options)


def regress(name, *arguments, **options):
    """The first column on the others."""
    return lambda key, x: getattr(jaxrobust, name)(key, x[:, 1:], x[:, 0], *arguments, **options)


def study(fit, num_replicates=2000):
    """On t data with the shape of those given."""

    def run(key, x):
        def simulate(key):
            return jax.random.t(key, 3, x.shape), jnp.zeros(x.shape[1])

        return jaxrobust.coverage_study(key, simulate, fit, num_replicates=num_replicates)

    return run


def _groups(key, x):
    return jaxrobust.sample_group_medians(key, x, jnp.arange(len(x)) % 3, num_groups=3)


def _mean(key, x):
    return jaxrobust.bayesian_bootstrap(key, lambda x, weights: weights @ x, x)


def _minimizer(key, x):
    def loss(centre, row):
        return jnp.sqrt(1 + (row - centre) ** 2).sum()

    return jaxrobust.sample_minimizer(key, loss, jnp.zeros(x.shape[1]), x)


def _formula(name, *arguments):
    def run(key, x):  # A formula needs concrete data.
        columns = dict(zip("yab", data(*x.shape).T, strict=True))
        return getattr(jaxrobust, name)(key, "y ~ a * b", columns, *arguments)

    return run


def _of_posterior(function, sampler):
    """``function`` alone, of a posterior whose arrays are made from the data."""

    def run(key, x):
        def fill(a):
            return jnp.resize(x, a.shape).astype(a.dtype)

        return function(jax.tree.map(fill, jax.eval_shape(sampler, key, x)))

    return run


def _regions(posterior):
    makers = jaxrobust.credible_region, jaxrobust.confidence_region
    return [make(posterior, kind=kind) for make in makers for kind in ("ellipsoid", "box")]


median, short_median = call("sample_median"), call("sample_median", num_draws=1000)
regression = regress("sample_regression")

PROGRAMS = {
    "median": (median, 1000, 3),
    "median, a million rows": (median, 10**6, 10),
    "median, 1000 columns": (median, 500, 1000),
    "median, one column": (median, 10**5, 1),
    "median, p = inf": (call("sample_median", p=np.inf), 10**4, 3),
    "median, affine": (call("sample_median", affine=True), 1000, 3),
    "median, prior": (call("sample_median", prior=prior(1000)), 24, 2),
    "one direction": (call("sample_quantile", DIRECTIONS[0]), 1000, 2),
    "eight directions": (call("sample_quantile", DIRECTIONS), 1000, 2),
    "contours": (call("sample_contours", [0.25, 0.5, 0.75]), 10**4, 2),
    "groups": (_groups, 1000, 3),
    "HR median": (call("sample_hr_median"), 10**5, 3),
    "ranks": (call("sample_rank", np.zeros((5, 3)), prior=prior(40, 3)), 10**5, 3),
    "depths": (call("sample_depth"), 10**4, 3),
    "statistic": (_mean, 10**6, 3),
    "minimizer": (_minimizer, 10**5, 3),
    "quantile regression": (regress("sample_quantile_regression", [0.1, 0.5, 0.9]), 10**5, 5),
    "quantile formula": (_formula("sample_quantile_formula", 0.5), 1000, 3),
    "MM regression": (regress("sample_mm_regression"), 10**4, 5),
    "t regression": (regression, 2000, 10),
    "t regression, censored": (regress("sample_regression", censored=(0, None)), 2000, 10),
    "t regression, priors": (
        regress("sample_regression", coef_prior={1: dist.Laplace()}),
        2000,
        10,
    ),
    "t regression, NUTS": (regress("sample_regression", sampler="nuts"), 50, 3),
    "t regression, mixture": (regress("sample_regression", sampler="mixture"), 50, 3),
    "EP regression": (regress("sample_regression", family=jaxrobust.ExponentialPower()), 50, 3),
    "formula": (_formula("sample_formula"), 50, 3),
    "summary of draws": (_of_posterior(jaxrobust.summary, median), 4000, 3),
    "summary of chains": (_of_posterior(jaxrobust.summary, regression), 4000, 3),
    "regions": (_of_posterior(_regions, median), 4000, 3),
    "study": (study(short_median), 100, 2),
    "study, prior": (study(call("sample_median", prior=prior(40))), 24, 2),
}
"""Each with the rows and columns of its data."""
