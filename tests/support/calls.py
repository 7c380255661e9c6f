"""Every public function that computes, as a function of a key and ``(n, 3)`` data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxrobust as jr
from jaxrobust import distributions, samplers

OF_HOST_DATA = {
    "compare",
    "leverage",
    "load",
    "load_study",
    "predictions",
    "sample_formula",
    "sample_quantile_formula",
    "save",
}
FEW = {"num_draws": 100}
CHAINS = {"num_chains": 2, "num_warmup": 20, "num_draws": 50}
U = np.array([[0.3, 0, 0], [0, -0.2, 0.1]])


def location(key, x):
    counts, labels = jnp.arange(len(x)) % 3, jnp.arange(len(x)) % 2
    prior = jr.DirichletProcess(1 + x[0, 0] ** 2, dist.Normal(jnp.zeros(3), 1).to_event(1), 5)
    posterior = jr.sample_median(key, x, counts=counts, prior=prior, **FEW)
    return (
        posterior,
        jr.sample_quantile(key, x[:, 0], [0.2], **FEW),
        jr.draw_weights(key, len(x), [0, 3], clusters=labels),
    )


def estimates(key, x):
    kept = x[:, 0] < 9
    return jr.median(x, where=kept), jr.quantile(x, U, p=1), jr.spatial_depth(x), jr.spatial_rank(x)


def pytrees(key, x):
    wide = {"a": jnp.tile(x, 800), "b": x[:, 0]}
    return jr.median(wide, max_steps=9), jr.sample_median(key, wide, tolerance=1e-3, num_draws=4)


def affine(key, x):
    return jr.median(x, affine=True, p=np.inf), jr.hr_median(x), jr.sample_hr_median(key, x, **FEW)


def shapes(key, x):
    contours = jr.sample_contours(key, x[:, :2], [0.3], **FEW)
    ranks = jr.sample_rank(key, x, x[:2], **FEW), jr.sample_depth(key, x, x[:2], **FEW)
    return contours, ranks, jr.summary(ranks[1]), jr.normal_limit(x)


def groups(key, x):
    labels = jnp.arange(len(x)) % 2
    posterior = jr.sample_group_quantiles(key, x[:, 0], labels, [0.2], num_groups=2, **FEW)
    medians = jr.sample_group_medians(key, x[:, 0], labels, num_groups=2, **FEW)
    return jr.difference(medians), jr.location_test(posterior)


def analyses(key, x):
    posterior = jr.bayesian_bootstrap(key, lambda x, w: {"mean": w @ x}, x, **FEW)
    derived, region = posterior.map(lambda a: jnp.exp(a["mean"])), jr.confidence_region(posterior)
    return derived, region, region.contains(x), jr.summary(derived), jr.credible_region(derived)


def chains(key, x):
    posterior = jr.Posterior.from_draws(
        jax.random.normal(key, (2, 100, 3)) + x[:2, None], num_chains=2
    )
    draws = posterior.by_chain()
    sizes = jr.ess_bulk(draws), jr.ess_tail(draws)
    return (
        posterior,
        jr.infer(posterior),
        jr.rhat(draws),
        jr.nested_rhat(jnp.concatenate([draws, -draws]), 2),
        sizes,
    )


def minimizer(key, x):
    return jr.sample_minimizer(key, lambda t, row: ((t - row) ** 2).sum(), jnp.zeros(3), x, **FEW)


def checked(key, posterior, x, y, **options):
    check = jr.predictive_check(key, posterior, x, y, num_replicates=100, **options)
    return check, jr.residuals(posterior, x, y, key=key)


def quantile_regression(key, x):
    posterior = jr.sample_quantile_regression(key, x[:, 1:], x[:, 0], [0.3, 0.5], **FEW)
    effects = jr.contrast(posterior, x[:, 1:], 0), jr.equal_slopes(posterior)
    return posterior, effects, checked(key, posterior, x[:, 1:], x[:, 0])


def mm_regression(key, x):
    data, weights = (x[:, 1:], x[:, 0]), 1 + x[:, 1] ** 2
    posterior = jr.sample_mm_regression(key, *data, weights=weights, **FEW)
    after = jr.predict(key, posterior, data[0]), jr.outlier_weights(posterior, *data)
    return posterior, after, jr.summary(posterior), checked(key, posterior, *data, weights=weights)


def regression(key, x):
    data = x[:, 1:], x[:, 0]
    posterior = jr.sample_regression(key, *data, **CHAINS)
    after = jr.log_likelihood(posterior, *data), jr.outlier_weights(posterior, *data)
    after += checked(key, posterior, *data)
    return (posterior, jr.predict(key, posterior, data[0]), after, jr.loo(posterior, *data))


def likelihood(key, x):
    fit = jr.fit_regression(x[:, 1:], x[:, 0], family=jr.ExponentialPower())
    family = jr.StudentT(5 + x[0, 0] ** 2)
    theory = jr.influence(family, x), jr.kurtosis(family), jr.fisher_information(family, 2.0)
    return (
        fit,
        fit.interval(0.9),
        theory,
        jr.mixture_influence(x, 0.9, 3.0),
        jr.convert_scale(x**2, 1.5, "moment"),
    )


def steps(key, x):
    problem, results = jr.prepare_regression(x[:, 1:], x[:, 0]), []
    for sampler in samplers.gibbs, samplers.mixture:
        state, info = sampler.step(key, sampler.init(key, problem.target), problem.target)
        results += [problem.draws(state.parameters), problem.with_response(x[:, 1], state), info]
    return results


def laws(key, x):
    t, ep = distributions.SafeStudentT(3.0, x[0]), distributions.SafeExponentialPower(1.5, x[0])
    return [
        (law.sample(key), law.log_prob(x[1]), law.icdf(law.cdf(x[1])), law.entropy())
        for law in (t, ep)
    ]


def study(key, x):
    def simulate(key, effect=0.0):
        return effect + jax.random.normal(key, (20,)), effect

    def fit(key, x):
        return jr.Posterior.from_draws(x.mean() + jax.random.normal(key, (50,)))

    fits, few = {"draws": fit, "point": lambda key, x: x.mean()}, {"num_replicates": 20}
    paired = jr.coverage_study(key, simulate, fits, keep=True, **few)
    curve = jr.power_curve(key, simulate, fit, x[0], **few)
    ranks = jr.simulation_based_calibration(key, simulate, fit, **few)
    return paired, paired["draws"], curve[0], curve, ranks, jr.replicate_keys(key, 3)


def with_properties(call):
    """The same call, which also reads what the properties of its results compute."""

    def read(key, x):
        results = call(key, x)
        nodes = jax.tree.leaves(results, is_leaf=dataclasses.is_dataclass)
        return results, [
            getattr(node, name, None)
            for node in nodes
            if dataclasses.is_dataclass(node)
            for name, member in vars(type(node)).items()
            if isinstance(member, property) and name != "replicates"
        ]

    return read


CALLS = {
    call.__name__: with_properties(call)
    for call in (
        *(location, estimates, pytrees, affine, shapes, groups, analyses, chains, minimizer),
        *(quantile_regression, mm_regression, regression, likelihood, steps, laws, study),
    )
}
