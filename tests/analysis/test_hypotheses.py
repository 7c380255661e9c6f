"""A test says what it tested."""

import dataclasses

import jax
import numpy as np

import jaxrobust as jr
from jaxrobust.core.model import BootstrapModel
from jaxrobust.core.results import Axis


def test_each_kind_of_test_prints_its_hypothesis():
    draws = np.random.default_rng(0).normal(size=(200, 2))
    one, pair = (jr.Posterior.from_draws({"mu": a}) for a in (draws[:, 0], draws))
    model = BootstrapModel(estimate=np.zeros(2), num_observations=np.full(2, 50.0))
    groups = dataclasses.replace(pair, model=model, axes=(("mu", (Axis("group", ("a", "b")),)),))
    tests = {
        "mu = 0": jr.location_test(one),
        "mu = null, in all 2 entries": jr.location_test(pair, null=[1, 2.5]),
        "mu is equal in all 3 samples": jr.location_test(one, one, one),
        "mu is equal in a and b": jr.location_test(groups),
        "mu of a minus that of b = null": jr.location_test(groups, null=1),
    }
    for hypothesis, test in tests.items():
        assert test.hypothesis == hypothesis
        assert hypothesis in str(test)
    assert "null=[1.  2.5]" in repr(tests["mu = null, in all 2 entries"])
    traced = jax.eval_shape(lambda null: jr.location_test(pair, null=null), np.zeros(2))
    assert jax.tree.structure(traced) == jax.tree.structure(tests["mu = null, in all 2 entries"])
