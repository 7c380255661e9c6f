"""Old programs are let go, and no others."""

import gc
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust
from jaxrobust_kernels import programs


def test_the_least_recently_used_programs_go_and_the_users_stay(monkeypatch):
    traced = []

    def double(a, name):
        traced.append((name, a.size))
        return 2 * a

    ours, theirs = programs.jit("name")(double), jax.jit(double, static_argnames="name")
    monkeypatch.setattr(programs, "MAX_EQUATIONS", 250)  # Room for two.
    theirs(np.ones(1), "theirs")
    for size in 1, 2, 1, 3, 1, 2:
        assert ours(np.ones(size), "ours").tolist() == [2] * size
    theirs(np.ones(1), "theirs")
    assert traced == [("theirs", 1), ("ours", 1), ("ours", 2), ("ours", 3), ("ours", 2)]


def test_a_users_function_is_let_go_with_its_program(monkeypatch):
    monkeypatch.setattr(programs, "MAX_EQUATIONS", 0)
    apply, references = programs.jit()(lambda function, a: function(a)), []
    for factor in range(3):
        function = lambda a, factor=factor: factor * a  # noqa: E731
        references.append(weakref.ref(function))
        assert apply(jax.tree_util.Partial(function), 2.0) == 2 * factor
    gc.collect()
    assert references[0]() is None


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists its mappings")
def test_fresh_losses_do_not_pile_up_memory_mappings(monkeypatch):
    monkeypatch.setattr(programs, "MAX_EQUATIONS", 3000)
    x, mappings = np.random.default_rng(0).normal(size=(20, 2)), []
    for _ in range(5):
        jaxrobust.sample_minimizer(
            jax.random.key(0), lambda t, row: jnp.sum((row - t) ** 2), np.zeros(2), x, num_draws=10
        )
        mappings.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert mappings[-1] - mappings[1] < 300  # One program has 600.
