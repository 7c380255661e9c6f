"""Under a Dirichlet process the mass below a point has a beta law, whichever sampler draws it.

The minimizer is shown to get the same measures as a statistic in ``test_functionals.py``.
"""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxrobust

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=12)
CONCENTRATION, POINT, NUM_DRAWS = 4.0, 0.9, 1000
PRIOR = jaxrobust.DirichletProcess(CONCENTRATION, dist.Normal(np.array([3.0]), 1.0).to_event(1))
OPTIONS = {"prior": PRIOR, "num_draws": NUM_DRAWS}
_BELOW = CONCENTRATION * stats.norm.cdf(POINT, 3) + (X < POINT).sum()
LAW = stats.beta(_BELOW, CONCENTRATION + len(X) - _BELOW)


def statistic():
    return jaxrobust.bayesian_bootstrap(KEY, lambda x, w: w @ (x < POINT), X, **OPTIONS).draws


def rank():
    return (1 + jaxrobust.sample_rank(KEY, X, POINT, **OPTIONS).draws["rank"][:, 0]) / 2


@pytest.mark.parametrize("mass_below", [statistic, rank])
def test_the_mass_below_a_point(mass_below, rank_promotion):
    assert stats.kstest(mass_below(), LAW.cdf).pvalue > 1e-3


def test_a_regression_quantile_is_below_a_point_if_its_level_is_below_that_mass(rank_promotion):
    levels = LAW.ppf([0.2, 0.5, 0.8])
    draws = jaxrobust.sample_quantile_regression(KEY, None, X, levels, **OPTIONS).draws["coef"]
    exact = LAW.sf(levels)
    errors = (draws[..., 0] < POINT).mean(axis=0) - exact
    assert np.all(np.abs(errors) < 4 * np.sqrt(exact * (1 - exact) / NUM_DRAWS))


def test_a_traced_concentration_has_its_own_law_and_derivative(rank_promotion):
    def below(concentration):
        prior = jaxrobust.DirichletProcess(concentration, PRIOR.base, max_concentration=10)
        posterior = jaxrobust.bayesian_bootstrap(
            KEY, lambda x, w: w @ (x < POINT), X, prior=prior, num_draws=NUM_DRAWS
        )
        return posterior.draws, posterior

    masses = np.array([0.1, CONCENTRATION, 10, 10.1, 0, np.nan])
    slopes, posteriors = jax.jit(jax.vmap(jax.jacfwd(below, has_aux=True)))(masses)
    assert posteriors.ok.mean(axis=1).tolist() == [1, 1, 1, 0, 0, 0]
    assert np.isnan(posteriors.draws[3:]).all()
    rows = jaxrobust.summary(posteriors).effective_rows[:3, 0]
    np.testing.assert_allclose(rows, len(X) + masses[:3], rtol=1e-6)
    share, count = stats.norm.cdf(POINT, 3), (X < POINT).sum()
    for mass, draws, slope in zip(masses[:3], posteriors.draws, slopes, strict=False):
        law = stats.beta(mass * share + count, mass * (1 - share) + len(X) - count)
        assert stats.kstest(draws, law.cdf).pvalue > 1e-3
        exact = (share * len(X) - count) / (mass + len(X)) ** 2
        assert abs(slope.mean() - exact) < 4 * slope.std() / NUM_DRAWS**0.5


def test_only_a_bounded_concentration_is_a_leaf():
    def sample(prior):
        return jaxrobust.sample_median(KEY, X, prior=prior)

    free, bounded = (
        [jaxrobust.DirichletProcess(mass, PRIOR.base, bound) for mass in (1.0, 6.0)]
        for bound in (None, 5)
    )
    assert len({jax.tree.structure(prior) for prior in free}) == 2
    assert len({jax.tree.structure(prior) for prior in bounded}) == 1
    with pytest.raises(ValueError, match="concentration must be above 0 and at most 5"):
        sample(bounded[1])
    with pytest.raises(TypeError, match="max_concentration"):
        jax.eval_shape(lambda mass: sample(jaxrobust.DirichletProcess(mass, PRIOR.base)), 1.0)
