"""Posteriors of different quantities are neither subtracted nor tested against each other."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxrobust
from jaxrobust import Normal, Posterior, Status, StudentT, difference
from jaxrobust.formulas.fits import learn
from jaxrobust.location.depth import DepthModel
from jaxrobust.location.posterior import LocationModel

RNG = np.random.default_rng(0)
DRAWS, SIZE = RNG.normal(size=(200, 2)), np.array(50.0)
X, Y = RNG.normal(size=(2, 50))


def made_up(name, model, names=None):
    return Posterior({name: DRAWS}, np.zeros(200, "int32"), model, 1, 50, names)


def depth(p=2.0, name="depth", names=("a", "b")):
    return made_up(
        name,
        DepthModel(estimate=np.zeros(2), num_observations=SIZE, order=p, concentration=0.0),
        names,
    )


def quantile(u=(0.5, 0.0), affine=False):
    facts = {"num_observations": SIZE, "p": 2.0, "equivariant": affine}
    return made_up("quantile", LocationModel(estimate=np.zeros(2), u=np.array(u), **facts))


def scale(family):
    return made_up("scale", jaxrobust.prepare_regression(X, Y, family=family).model)


def coef(formula, x=X, baseline="a"):
    data = {"y": Y, "x": x, "g": np.resize([baseline, "z"], 50)}
    return dataclasses.replace(made_up("coef", None), formula=learn(formula, None, data)[0])


PAIRS = {
    "p: 2.0 and 1.0": lambda: (depth(), depth(p=1.0)),
    "variable": lambda: (depth(), depth(name="rank")),
    "columns": lambda: (depth(), depth(names=("a", "c"))),
    "u": lambda: (quantile(), quantile(u=(0.0, 0.5))),
    "affine": lambda: (quantile(), quantile(affine=True)),
    "family": lambda: (scale(StudentT()), scale(Normal())),
    "categories of g": lambda: (coef("y ~ g"), coef("y ~ g", baseline="b")),
    "constants that scale": lambda: (coef("y ~ scale(x)"), coef("y ~ scale(x)", 2 * X)),
}


@pytest.mark.parametrize("what", PAIRS)
def test_unlike_posteriors_are_refused(what):
    first, second = PAIRS[what]()
    assert difference(first, first).ok.all()
    for verb in difference, jaxrobust.location_test:
        with pytest.raises(ValueError, match=f"differ in their {what}"):
            verb(first, second)


@pytest.mark.slow
def test_traced_directions_that_differ_are_flagged():
    others = jax.tree.map(lambda *a: np.stack(a), quantile(), quantile(u=(0.0, 0.5)))
    gaps = jax.jit(jax.vmap(difference, (None, 0)))(quantile(), others)
    assert_array_equal(gaps.status[:, 0], [Status.OK, Status.INVALID_INPUT])
    assert_array_equal(np.isnan(gaps.draws["difference"]).mean(axis=(1, 2)), [0, 1])
