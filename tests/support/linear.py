"""Posteriors of all three kinds of regression around a known truth, which need no sampler."""

import dataclasses

import numpy as np
from scipy import stats

from fits import made_up
from jaxrobust import Normal
from jaxrobust.core.results import Axis
from jaxrobust.mm.posterior import MMRegressionModel
from jaxrobust.quantile_regression.posterior import QuantileRegressionModel

LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


def of_kind(kind, formula, data):
    """Draws about the least-squares fit, as a "normal", an "mm" or a "quantile" fit has them."""
    posterior = made_up(formula, data, family=Normal())
    coef, scale, n = posterior.draws["coef"][:1000], posterior.draws["scale"].mean(), len(data)
    scales = scale * np.random.default_rng(2).lognormal(0, (2 * n) ** -0.5, 1000)
    posterior = dataclasses.replace(posterior, status=posterior.status[:1000])
    if kind == "normal":
        return dataclasses.replace(posterior, draws={"coef": coef, "scale": scales})
    names, shared = posterior.model.coef_names, {"intercept": True, "num_observations": n * 1.0}
    axes = (Axis("coefficient", names),)
    if kind == "mm":
        model = MMRegressionModel(estimate=coef.mean(0), scale=scale, coef_names=names, **shared)
    else:
        shifts = scale * stats.norm.ppf(LEVELS)[:, None] * (np.arange(len(names)) == 0)
        coef, axes = coef[:, None] + shifts, (Axis("level", tuple(map(str, LEVELS))), *axes)
        model = QuantileRegressionModel(estimate=coef.mean(0), levels=LEVELS, **shared)
    facts = {"model": model, "axes": (("coef", axes),), "markov": False, "num_chains": 1}
    return dataclasses.replace(posterior, draws={"coef": coef}, **facts)
