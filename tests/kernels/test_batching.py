"""Jobs of unequal length, and the reductions that steer them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrobust_kernels.batching import drain, drain_pooled, redo_unless
from jaxrobust_kernels.numerics import reductions


class Countdown(NamedTuple):
    left: jax.Array
    total: jax.Array

    @property
    def done(self):
        return self.left <= 0


@pytest.mark.parametrize("widths", [(1,), (8,), (50,), (37, 2)], ids=str)
def test_every_job_takes_exactly_its_own_steps_under_nested_vmaps(widths):
    def run(lengths, values):
        def load(indices):
            return lambda state: Countdown(state.left - 1, state.total + values[indices])

        return drain(load, Countdown(lengths, 0 * values), widths).total

    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.2, (2, 3, 37)) * (rng.random((2, 3, 37)) < rng.random((2, 3, 1)))
    lengths[0, 0] = 0
    values = rng.integers(1, 100, lengths.shape)
    assert_array_equal(jax.jit(jax.vmap(jax.vmap(run)))(lengths, values), lengths * values)


def test_the_members_of_nested_vmaps_share_one_queue():
    totals = []

    def widths(total):
        totals.append(total)
        return 16, 2

    def run(lengths, values, factor):
        return drain_pooled(
            lambda inputs, index: inputs[0][index] * inputs[1],
            lambda state, value: Countdown(state.left - 1, state.total + value),
            (values, factor),
            Countdown(lengths, jnp.zeros_like(lengths)),
            widths,
        ).total

    rng = np.random.default_rng(2)
    lengths, values = rng.geometric(0.2, (2, 3, 7)) - 1, rng.integers(1, 100, (3, 7))
    factors = np.array([1, 5])
    found = jax.jit(jax.vmap(jax.vmap(run, (0, 0, None)), (0, None, 0)))(lengths, values, factors)
    assert_array_equal(found, lengths * values * factors[:, None, None])
    assert totals[-1] == lengths.size


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_reductions_agree_with_numpy(axis):
    a = np.random.default_rng(1).normal(size=(3, 70)).astype(np.float32) - 5
    for mask in (a > -4, a > 0, a < 0):
        assert_array_equal(reductions.count(jnp.asarray(mask), axis), mask.sum(axis))
        assert_array_equal(reductions.every(jnp.asarray(mask), axis), mask.all(axis))
        assert_array_equal(reductions.some(jnp.asarray(mask), axis), mask.any(axis))
    assert_array_equal(reductions.greatest(jnp.asarray(a), axis), a.max(axis))


def test_only_the_members_of_nested_vmaps_that_need_it_are_redone():
    seen = []

    def negated(a):
        jax.debug.callback(lambda a: seen.append(int(a)), a)
        return -a

    def run(a):
        return redo_unless(a % 25 != 0, a, negated, (a,), lambda _: (2,))

    a = np.arange(1, 101).reshape(4, 25)
    nested = jax.jit(jax.vmap(jax.vmap(run)))
    assert_array_equal(nested(a), np.where(a % 25, a, -a))
    assert_array_equal(nested(a * 25 + 1), a * 25 + 1)
    jax.effects_barrier()
    assert sorted(seen) == [25, 50, 75, 100]
    assert [int(jax.jit(run)(a)) for a in (24, 25)] == [24, -25]


def test_a_mean_over_nested_vmaps():
    a = np.arange(12.0).reshape(3, 4)
    assert_array_equal(jax.vmap(jax.vmap(reductions.mean_over_vmaps))(a), np.full(a.shape, 5.5))
