"""Concrete JAX draws are analysed in NumPy, and must give what a traced call gives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust
from posteriors import posterior_of, spatial_medians

RNG = np.random.default_rng(0)


def analyse(posterior):
    other = dataclasses.replace(posterior, draws={"value": posterior.draws["value"][::-1]})
    return (
        jaxrobust.summary(posterior),
        jaxrobust.difference(posterior, other),
        dataclasses.replace(jaxrobust.location_test(posterior), region=None),
        jaxrobust.infer(posterior, regions=()),
        jaxrobust.credible_region(posterior, kind="box"),
        posterior.ok,
    )


@pytest.mark.slow
def test_concrete_draws_give_the_traced_result():
    posterior = jax.device_put(spatial_medians(RNG.normal(size=(500, 3)), 40))
    found, expected = analyse(posterior), jax.jit(analyse)(posterior)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(ours, jax.Array)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_new_numbers_of_draws_compile_nothing(caplog):
    def run(count):
        posterior = jax.device_put(spatial_medians(RNG.normal(size=(count, 3)), 40))
        chains = jax.device_put(RNG.normal(size=(4, count)))
        jaxrobust.summary(posterior), jaxrobust.infer(posterior), jaxrobust.rhat(chains)
        return jaxrobust.location_test(posterior, posterior), posterior.ok

    run(300)
    with jax.log_compiles():
        run(301)
    assert not [text for text in caplog.messages if text.startswith("Compiling")]


@pytest.mark.parametrize("kind", ["ellipsoid", "box"])
def test_a_region_that_is_rounded_to_float32_still_holds_its_share(kind):
    for a, b in np.random.default_rng(0).normal(size=(10, 2, 1000)):
        far = jnp.asarray(np.stack([a + 3000, b, 0 * a], axis=1))
        region = jaxrobust.credible_region(posterior_of(far), kind=kind)
        last = np.sort(region.distance(far))[949]  # Coarse draws may tie with it.
        assert last <= region.radius < last * (1 + 1e-4)
        flat = jnp.asarray(np.stack([a, b, a + b], axis=1))
        region = jaxrobust.credible_region(posterior_of(flat), kind=kind)
        assert 950 <= region.contains(flat).sum() <= 956
        assert region.rank == (2 if kind == "ellipsoid" else 3)
