"""JAX's own modes: strict dtype promotion, explicit mesh axes, ``shard_map`` and ``jax.export``."""

import contextlib
import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose

import calls
import jaxrobust

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)
X = np.random.default_rng(0).normal(size=(3, 30, 3)).astype(np.float32)
slow = pytest.mark.slow


@pytest.fixture
def mesh():
    if jax.device_count() < 3:
        pytest.skip("needs three devices")
    return jax.make_mesh((3,), ("i",))


def split(mesh, *arrays):
    return jax.device_put(arrays, jax.NamedSharding(mesh, P("i")))


def on_each(mesh, function, in_specs=None):
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs or P("i"), out_specs=P("i"))


def mean(x, weights):
    return weights @ x


def bootstrapped(key, x):
    return jaxrobust.bayesian_bootstrap(key, mean, x, num_draws=20).draws


def expected(key, x):
    return np.asarray(jaxrobust.draw_weights(key, len(x), np.arange(20))) @ x


def test_the_calls_below_leave_out_no_function_that_composes():
    functions = {a for a in jaxrobust.__all__ if inspect.isfunction(getattr(jaxrobust, a))}
    missing = functions - set(re.findall(r"jr\.(\w+)\(", inspect.getsource(calls)))
    assert missing == calls.OF_HOST_DATA


@slow
@pytest.mark.parametrize("name", calls.CALLS)
def test_every_function_exports_under_strict_promotion_and_explicit_axes(
    name, mesh, rank_promotion
):
    function = jax.vmap(jax.jit(calls.CALLS[name]))  # Rules for vmap then run after the call.
    with jax.numpy_dtype_promotion("strict"):
        exported = jax.export.export(jax.jit(function))(*split(mesh, KEYS, X))
    restored = jax.export.deserialize(exported.serialize())
    assert restored.out_tree == exported.out_tree
    assert restored.nr_devices == 3


@slow
@pytest.mark.parametrize("name", calls.CALLS)
def test_every_function_traces_within_shard_map(name, mesh, rank_promotion):
    shapes = jax.eval_shape(on_each(mesh, jax.vmap(calls.CALLS[name])), *split(mesh, KEYS, X))
    assert {len(a) for a in jax.tree.leaves(shapes)} == {3}


@pytest.mark.parametrize(
    "way",
    ["jit", "shard_map", *(pytest.param(a, marks=slow) for a in ("vmap", "set_mesh", "eager"))],
)
def test_sharded_keys_and_data_sets_keep_their_draws_and_their_devices(way, mesh):
    function = jax.vmap(bootstrapped)
    function = on_each(mesh, function) if way in ("shard_map", "eager") else function
    function, inputs = (
        jax.jit(function) if way in ("jit", "shard_map") else function,
        split(mesh, KEYS, X),
    )
    with jax.set_mesh(mesh) if way == "set_mesh" else contextlib.nullcontext():
        draws = function(*inputs)
    assert draws.sharding.spec[0] == "i"
    assert_allclose(draws, [*map(expected, KEYS, X)], atol=1e-5)


@slow
@pytest.mark.parametrize("traced", [False, True])
def test_sharded_rows_are_gathered(traced, mesh):
    def draws(x):
        return jaxrobust.bayesian_bootstrap(KEY, mean, x, num_draws=20, mesh=mesh).draws

    found = (jax.jit(draws) if traced else draws)(*split(mesh, X[0]))
    assert found.is_fully_replicated
    assert_allclose(found, expected(KEY, X[0]), atol=1e-5)


@slow
@pytest.mark.parametrize("way", ["vmap", "shard_map"])
def test_medians_of_sharded_data_sets_and_their_gradients(way, mesh):
    def first(x):
        value = jaxrobust.median(x).value
        return value[0], value

    function = jax.vmap(jax.grad(jax.jit(first), has_aux=True))
    with jax.numpy_dtype_promotion("strict"):
        function = jax.jit(function if way == "vmap" else on_each(mesh, function))
        gradients, values = jax.device_get(function(*split(mesh, X)))
    offsets = X - values[:, None]
    assert abs((offsets / np.linalg.norm(offsets, axis=2, keepdims=True)).mean(1)).max() < 1e-4
    assert_allclose(gradients.sum(axis=1), [[1, 0, 0]] * 3, atol=1e-4)  # It follows a shift.


def test_the_gradient_of_what_devices_share_is_summed_over_them(mesh):
    def total(factor, key, x):
        def scaled(x, weights):
            return factor * weights @ x

        closing = jaxrobust.bayesian_bootstrap(key[0], scaled, x[0], num_draws=20).draws
        return closing + bootstrapped(key[0], factor * X[0])

    sharded = on_each(mesh, total, (P(), P("i"), P("i")))
    with jax.set_mesh(mesh):
        slope = jax.jit(jax.grad(lambda *a: sharded(*a).sum()))(2.0, *split(mesh, KEYS, X))
    assert_allclose(
        slope, sum(expected(a, x + X[0]).sum() for a, x in zip(KEYS, X, strict=True)), rtol=1e-4
    )


def test_a_closure_that_differs_between_devices_is_refused(mesh):
    def draws(key, x):
        return jaxrobust.bayesian_bootstrap(key[0], lambda _, w: w @ x[0], X[0]).draws

    with pytest.raises(TypeError, match="Partial"):
        jax.eval_shape(on_each(mesh, draws), *split(mesh, KEYS, X))


@slow
def test_functions_may_close_over_arrays_made_under_an_explicit_mesh(mesh):
    with jax.set_mesh(mesh):
        key, shift = jax.random.key(0), jnp.array([1.0, 2.0, 3.0])
        posterior = jaxrobust.bayesian_bootstrap(
            key, lambda x, w: w @ x - shift, X[0], num_draws=20
        )
        restored = posterior.map(jax.tree_util.Partial(jnp.add, shift))
        minimizers = jaxrobust.sample_minimizer(
            key, lambda t, row: ((t - row + shift) ** 2).sum(), shift, X[0], num_draws=20
        )
        study = jaxrobust.coverage_study(
            key,
            lambda key: (shift + jax.random.normal(key, (3,)), shift),
            lambda key, x: jaxrobust.Inference(x, x - 1.96, x + 1.96),
            num_replicates=400,
        )
    assert_allclose(restored.draws, expected(KEY, X[0]), atol=1e-5)
    assert_allclose(minimizers.draws, posterior.draws, atol=1e-3)
    assert_allclose(study.coverage, 0.95, atol=4 * (0.95 * 0.05 / 400) ** 0.5)


def test_symbolic_shapes_are_refused():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    with pytest.raises(TypeError, match="x has a symbolic shape"):
        jax.export.export(jax.jit(jaxrobust.median))(rows)


@slow
def test_another_process_runs_an_exported_sampler(tmp_path):
    def derived(key, x):
        return jaxrobust.bayesian_bootstrap(key, mean, x, num_draws=20).map(jnp.exp)

    (tmp_path / "program").write_bytes(jax.export.export(jax.jit(derived))(KEY, X[0]).serialize())
    np.save(tmp_path / "x.npy", X[0])
    script = """
import jax, numpy as np, pathlib, jaxrobust.export
program = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes()))
jaxrobust.save(program.call(jax.random.key(0), np.load("x.npy")), "posterior.nc")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    posterior = jaxrobust.load(tmp_path / "posterior.nc")
    assert_allclose(np.log(posterior.draws), expected(KEY, X[0]), atol=1e-5)
    assert jaxrobust.summary(posterior).widened.all()
