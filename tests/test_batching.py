"""Jobs of unequal length, and the reductions that steer them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrobust_kernels import reductions
from jaxrobust_kernels.batching import drain


class Countdown(NamedTuple):
    left: jax.Array
    total: jax.Array

    @property
    def done(self):
        return self.left <= 0


@pytest.mark.parametrize("batch_size", [1, 8, 50])
def test_every_job_takes_exactly_its_own_steps_under_nested_vmaps(batch_size):
    def run(lengths, values):
        def load(indices):
            return lambda state: Countdown(state.left - 1, state.total + values[indices])

        return drain(load, Countdown(lengths, 0 * values), batch_size).total

    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.2, (2, 3, 37)) * (rng.random((2, 3, 37)) < rng.random((2, 3, 1)))
    lengths[0, 0] = 0
    values = rng.integers(1, 100, lengths.shape)
    assert_array_equal(jax.jit(jax.vmap(jax.vmap(run)))(lengths, values), lengths * values)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_reductions_agree_with_numpy(axis):
    a = np.random.default_rng(1).normal(size=(3, 70)).astype(np.float32) - 5
    for mask in (a > -4, a > 0, a < 0):
        assert_array_equal(reductions.count(jnp.asarray(mask), axis), mask.sum(axis))
        assert_array_equal(reductions.every(jnp.asarray(mask), axis), mask.all(axis))
        assert_array_equal(reductions.some(jnp.asarray(mask), axis), mask.any(axis))
    assert_array_equal(reductions.greatest(jnp.asarray(a), axis), a.max(axis))
