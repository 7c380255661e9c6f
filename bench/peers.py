"""Other ways to find the spatial median, and to draw its Bayesian bootstrap, weights included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def geomad_weights(seed, num_draws, n):
    return np.random.default_rng(seed).standard_exponential((num_draws, n), np.float32)


def geomad_loop(seed, x, num_draws):
    """One call of geomad, which is compiled and single-threaded, for each draw."""
    from geomad import nangeomedian_pcm

    cube = np.ascontiguousarray(x.T[None, None], np.float32)
    return np.array(
        [
            nangeomedian_pcm(cube, weight=w, eps=1e-6, num_threads=1, nocheck=True)[0, 0]
            for w in geomad_weights(seed, num_draws, len(x))
        ]
    )


def geomad_batch(x):
    """A call for the medians of ``(4096, n, k)`` data on two threads, their layout apart."""
    from geomad import nangeomedian_pcm

    cube = np.ascontiguousarray(x.swapaxes(1, 2).reshape(64, 64, *x.shape[:0:-1]), np.float32)
    return lambda: nangeomedian_pcm(cube, eps=1e-6, num_threads=2, nocheck=True)


def plain_weights(seed, num_draws, n):
    return jax.random.exponential(jax.random.key(seed), (num_draws, n))


def weiszfeld(x, w=None, u=None):
    """Weiszfeld's iteration from the mean, until a step below 1e-5 or 200 steps."""
    w = jnp.ones(len(x)) if w is None else w

    def advance(state):
        t, _, count = state
        a = w / jnp.maximum(jnp.linalg.norm(x - t[None], axis=1), 1e-12)
        sums = jnp.matmul(a, x, precision="highest")
        following = (sums if u is None else sums + w.sum() * u) / a.sum()
        return following, jnp.linalg.norm(following - t), count + 1

    start = jnp.matmul(w, x, precision="highest") / w.sum(), jnp.inf, 0
    return jax.lax.while_loop(lambda s: (s[1] >= 1e-5) & (s[2] < 200), advance, start)[0]


@functools.partial(jax.jit, static_argnames="num_draws")
def plain_vmap(seed, x, num_draws):
    return jax.vmap(lambda w: weiszfeld(x, w))(plain_weights(seed, num_draws, len(x)))
