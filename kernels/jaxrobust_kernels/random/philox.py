"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)


def seed_from(key: Array) -> Array:
    """Two words that stand for a typed JAX key: its own if it has just two, and else their hash.

    The key's own generator is not used: the bits of some depend on the device and on ``vmap``.
    """
    words = jax.random.key_data(key)
    if words.shape == (2,):
        return words
    seed = [jnp.uint32(0)] * 2
    for pair in jnp.pad(words.ravel(), (0, words.size % 2)).reshape(-1, 2):
        seed = philox((0, 0), (*pair, *seed))[:2]
    return jnp.stack(seed)


def key_from(seed: Array) -> Array:
    """The JAX key of two words. Its draws are the same on any device, and under ``vmap``."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def philox(key: tuple[int, int | Array], counter: Sequence[ArrayLike]) -> list[Array]:
    """Four words of random bits for each counter; its four words broadcast together."""
    a, b, c, d = jnp.broadcast_arrays(*(jnp.asarray(w).astype(jnp.uint32) for w in counter))
    first, second = (
        np.array(w, np.uint32) if isinstance(w, int) else w.astype("uint32") for w in key
    )
    for number in range(10):
        offset = number * _KEY_STEPS
        a, b, c, d = (
            _high_word(c, _MULTIPLIERS[1]) ^ b ^ (first + offset[0]),
            c * _MULTIPLIERS[1],
            _high_word(a, _MULTIPLIERS[0]) ^ d ^ (second + offset[1]),
            a * _MULTIPLIERS[0],
        )
    return [a, b, c, d]


def _high_word(a: Array, multiplier: np.uint32) -> Array:
    """``lax.mulhi``, which JAX 0.10 cannot compile for more than one device."""
    with jax.enable_x64():
        return (a.astype(jnp.uint64) * np.uint64(multiplier) >> np.uint64(32)).astype(jnp.uint32)


def uniform(bits: Array, dtype: DTypeLike) -> Array:
    """A uniform variable strictly inside (0, 1), with the same value in float32 and float64."""
    return ((bits >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23
