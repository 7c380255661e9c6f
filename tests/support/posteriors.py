"""Posteriors made by hand, whose laws are known and which need no solver."""

import numpy as np

import jaxrobust
from jaxrobust.location.posterior import LocationModel


def posterior_of(draws, n=100, batch=0, model=None):
    status = np.zeros(draws.shape[: batch + 1], np.int32)
    return jaxrobust.Posterior({"value": draws}, status, model, 1, n, None)


def spatial_medians(draws, n):
    """Draws labelled as those of a spatial median; ``n`` has the shape of the batch."""
    n, mean = np.asarray(n, float), draws.mean(axis=-2)
    model = LocationModel(
        estimate=mean,
        estimate_status=np.zeros(n.shape, np.int32),
        u=np.zeros_like(mean),
        num_observations=n,
        p=2.0,
        concentration=0 * n,
    )
    return posterior_of(draws, 0, n.ndim, model)


def bootstrap_means(rng, size, n, k, num_draws):
    """Bayesian-bootstrap draws of the means of ``size`` standard normal samples."""
    return rng.dirichlet(np.ones(n), (size, num_draws)) @ rng.normal(size=(size, n, k))
