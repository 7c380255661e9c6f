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
