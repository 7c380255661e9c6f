import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
from jaxrobust_kernels.random.philox import philox
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import Order, interleave, row_weights, stick_weights

KEY = jax.random.key(7)
SEED = jax.random.key_data(KEY)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_random123s_known_answers(word, expected):
    assert [int(a) for a in philox((word, word), [np.uint32(word)] * 4)] == expected


def test_a_weight_is_the_documented_function_of_key_draw_and_row():
    words = [int(philox((0, 0), (row // 4, 12345, *SEED))[row % 4]) for row in range(7)]
    expected = -np.log(((np.array(words) >> 9) + 0.5) / 2**23)
    weights = jaxrobust.draw_weights(KEY, 7, [3, 12345])[1]
    assert_allclose(weights, expected / expected.sum(), rtol=1e-5)


def test_weights_are_flat_dirichlet_and_unrelated_across_draws_and_keys():
    n, size = 9, 20000
    weights, other = (
        np.asarray(jaxrobust.draw_weights(jax.random.key(seed), n, range(size))) for seed in (0, 1)
    )
    assert stats.kstest(weights, stats.beta(1, n - 1).cdf).pvalue.min() > 1e-4
    within = np.where(np.eye(n), 1, -1 / (n - 1))
    found = np.corrcoef(np.hstack([weights, other, np.roll(weights, 1, axis=0)]).T)
    assert_allclose(found, np.kron(np.eye(3), within), atol=4.5 / np.sqrt(size))


def test_counts_give_gamma_weights():
    counts = np.array([0, 1, 2, 3, 50, 1e4, 1e9])
    draws, rows = jnp.arange(50000)[:, None], jnp.arange(7)[None]
    weights = np.asarray(
        row_weights(SEED, draws, rows, jnp.asarray(counts)[None], "float32"), float
    )
    assert not weights[:, 0].any()
    assert stats.kstest(stats.gamma(counts[1:]).cdf(weights[:, 1:]), "uniform").pvalue.min() > 1e-4


def test_counts_of_one_change_nothing():
    plain = jaxrobust.draw_weights(KEY, 5, range(4))
    assert_array_equal(jaxrobust.draw_weights(KEY, 5, range(4), counts=np.ones(5)), plain)


@pytest.mark.parametrize("concentration", [0.3, 20.0])
def test_sticks_break_a_gamma_mass(concentration):
    atoms = Process(None, SEED, concentration, concentration, x64=False).num_atoms
    make = jax.vmap(lambda draw: stick_weights(SEED, draw, concentration, atoms, "float32"))
    sticks = np.asarray(jax.jit(make)(jnp.arange(20000)), float)
    mass = sticks.sum(axis=1)
    assert stats.kstest(mass, stats.gamma(concentration).cdf).pvalue > 1e-4
    if concentration > 1:  # A smaller one rounds many first shares to 1.
        assert stats.kstest(sticks[:, 0] / mass, stats.beta(1, concentration).cdf).pvalue > 1e-4
    assert sticks[:, -1].mean() / (concentration + 10) < 1e-6


def test_raw_keys_and_other_generators_serve_as_keys():
    typed = jaxrobust.draw_weights(KEY, 5, [0])
    assert_array_equal(jaxrobust.draw_weights(jax.random.PRNGKey(7), 5, [0]), typed)
    keys = jax.random.split(jax.random.key(1, impl="rbg"))
    first, second = (jaxrobust.draw_weights(key, 5, [0]) for key in keys)
    assert not np.allclose(first, second)
    together = jax.vmap(lambda key: jaxrobust.draw_weights(key, 5, [0]))(keys)
    assert_allclose(together, [first, second], 1e-6)


@pytest.mark.parametrize("counts", [None, jnp.arange(24.0).reshape(2, 1, 12) % 3])
def test_rows_in_blocks_and_interleaved_rows_keep_their_weights(counts):
    rows, draws = jnp.arange(24).reshape(2, 1, 12), jnp.arange(5)[None, :, None]
    plain = row_weights(SEED, draws, rows, counts, jnp.float32)
    assert_allclose(row_weights(SEED, draws, rows, counts, jnp.float32, Order.BLOCKS), plain, 1e-6)
    rows, counts = jax.tree.map(interleave, (rows, counts))
    assert_allclose(
        row_weights(SEED, draws, rows, counts, jnp.float32, Order.INTERLEAVED),
        interleave(plain),
        1e-6,
    )
