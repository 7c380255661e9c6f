"""A frame with every kind of column, and formula fits whose draws are made up, not sampled."""

import dataclasses

import numpy as np
import pandas as pd

import jaxrobust
from jaxrobust.core.results import Axis, Posterior
from jaxrobust.formulas.fits import learn
from jaxrobust.regression.model import RegressionModel


def frame(n=60):
    rng = np.random.default_rng(0)
    columns = {
        "y": rng.normal(size=n),
        "x": rng.uniform(1, 5, n),
        "a b": rng.normal(size=n),
        "k": rng.permutation(n) % 3 + 9,
        "g": np.array(["north", "east", "west"])[np.arange(n) % 3],
        "h": np.array(["on", "off"])[rng.permutation(n) % 2],
    }
    return pd.DataFrame(columns)


def made_up(formula, data, scale=None, family=None):
    """A posterior around the least-squares fit."""
    fitted, intercept = learn(formula, scale, data)
    x, y, z = fitted.arguments(data)
    x, z = (pd.DataFrame(index=range(len(y))) if a is None else a for a in (x, z))
    design = np.c_[np.ones((len(y), int(intercept))), x.to_numpy(float)]
    coef, rng = np.linalg.lstsq(design, y)[0], np.random.default_rng(1)
    sd, family = (y - design @ coef).std(), family or jaxrobust.StudentT()
    noise = rng.normal(size=(4000, len(y))) @ np.linalg.pinv(design).T
    draws = {"coef": coef + sd * noise, "scale": sd * rng.lognormal(0, 0.1, 4000)}
    labels = ("intercept",) * intercept + tuple(x.columns)
    if family.shape_name:
        draws[family.shape_name] = 1 + rng.lognormal(1, 0.3, 4000)
    if z.size:
        draws["scale_slope"] = rng.normal(0.3, 0.05, (4000, z.shape[1])) / z.std().to_numpy()
    facts = np.float64(1), np.float64(np.inf), *(a.to_numpy(float) for a in (z.mean(), z.std()))
    names = [tuple(a.columns) or None for a in (x, z)]
    model = RegressionModel(family, *facts, np.int64(0), intercept, labels, *names)
    axes = (("coef", (Axis("coefficient", labels),)),)
    posterior = Posterior(draws, np.zeros(4000, "int32"), model, 4, len(y), names[0], axes, True)
    return dataclasses.replace(posterior, without_mean=("df", "power"), formula=fitted)
