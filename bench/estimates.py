"""Time point estimates beside their peers, and draws on tied data: python bench/estimates.py"""

import argparse
import functools
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust
import peers
from measure import announce, data, seconds, verdict

WIDE, BATCH, TALL, SMALL_WIDE = (50, 100_000), (4096, 30, 6), (1_000_000, 3), (10, 20_000)
MAX_OVER_WEISZFELD, MAX_OVER_GEOMAD, MAX_HOST_COST, MAX_GRADIENT = 1.5, 1, 2, 1e-5
MAX_TIED_COST = 1.25  # No slower, with a quarter for the noise of the clock.
CLIENTS, LAYERS, UNITS = 50, 12, 288  # A million parameters.
MAX_OVER_LEAFWISE, MAX_TEMPORARIES = {"clean": 1.5, "one outlier": 1, "a fifth colluding": 1}, 0.2
DIRECTION = 0.5  # The length of u.


def rows_of(shape):
    return data(np.prod(shape[:-1]), shape[-1]).reshape(shape)


def timed(title, calls, repeats):
    """Median seconds. The calls take turns, so that a busy spell falls on all of them."""
    for call in calls.values():
        seconds(call)
    times = np.median([[seconds(call) for call in calls.values()] for _ in range(repeats)], 0)
    taken = dict(zip(calls, times, strict=True))
    print(f"\n{title}: " + ", ".join(f"{name} {1e3 * t:.1f} ms" for name, t in taken.items()))
    return taken


def worst_gradient(x, solution, u):
    """The optimality condition in float64. An answer that is a row has a residual of zero."""
    assert solution.ok.all()
    d = np.asarray(x, float) - np.asarray(solution.value, float)[..., None, :]
    lengths = np.linalg.norm(d, axis=-1, keepdims=True)
    gradient = (d / np.where(lengths > 0, lengths, 1)).mean(axis=-2) + u
    return (np.linalg.norm(gradient, axis=-1) - (lengths == 0).mean(axis=(-2, -1))).max()


def beside_peers(shape, repeats):
    x, k = jnp.asarray(rows_of(shape)), shape[-1]
    u = np.full(k, DIRECTION / k**0.5, np.float32)

    def compiled(function):
        return functools.partial(jax.jit(jax.vmap(function) if shape == BATCH else function), x)

    calls = {
        "median": compiled(jaxrobust.median),
        "Weiszfeld": compiled(peers.weiszfeld),
        "quantile": compiled(lambda x: jaxrobust.quantile(x, u)),
        "Weiszfeld at u": compiled(lambda x: peers.weiszfeld(x, u=u)),
    }
    if shape == BATCH and importlib.util.find_spec("geomad"):
        calls["geomad"] = peers.geomad_batch(np.asarray(x))
    taken = timed(" x ".join(map(str, shape)) + " under jit", calls, repeats)
    met = []
    for ours, peer, target in [
        ("median", "Weiszfeld", MAX_OVER_WEISZFELD),
        ("quantile", "Weiszfeld at u", MAX_OVER_WEISZFELD),
        ("median", "geomad", MAX_OVER_GEOMAD),
    ]:
        if peer in taken:
            met.append(verdict(f"{ours} over {peer}", taken[ours] / taken[peer], target))
    worst = max(worst_gradient(x, calls["median"](), 0), worst_gradient(x, calls["quantile"](), u))
    return all([*met, verdict("worst gradient", worst, MAX_GRADIENT)])


def from_numpy(shape, repeats):
    x = rows_of(shape)
    inputs = {"NumPy": x, "JAX": jnp.asarray(x)}
    calls = {name: functools.partial(jaxrobust.median, a) for name, a in inputs.items()}
    taken = timed(" x ".join(map(str, shape)) + ", untraced", calls, repeats)
    return verdict("NumPy over JAX", taken["NumPy"] / taken["JAX"], MAX_HOST_COST)


def leafwise_weiszfeld(tree):
    """From the mean, until a step below 1e-5 of the rows' distance. It has no mask or safeguard."""
    leaves = [a.reshape(CLIENTS, -1) for a in jax.tree.leaves(tree)]

    def mean(weights):
        return [jnp.matmul(weights / weights.sum(), a, precision="highest") for a in leaves]

    def advance(state):
        point, _, count = state
        squares = sum(((a - t[None]) ** 2).sum(axis=1) for a, t in zip(leaves, point, strict=True))
        following = mean(squares**-0.5)
        step = sum(((a - t) ** 2).sum() for a, t in zip(following, point, strict=True)) ** 0.5
        return following, step * jnp.mean(squares**-0.5), count + 1

    start = mean(jnp.ones(CLIENTS)), jnp.inf, 0
    return jax.lax.while_loop(lambda s: (s[1] >= 1e-5) & (s[2] < 200), advance, start)[0]


def stacked_updates(repeats):
    x = jnp.asarray(rows_of((CLIENTS, LAYERS * UNITS * (UNITS + 1))))
    cases = x, x.at[0].multiply(1e6), x.at[: CLIENTS // 5].set(10 * x[:1])
    kept, met = jnp.ones(CLIENTS, bool), []

    def layers(x):
        parts = jnp.unstack(x.reshape(CLIENTS, LAYERS, UNITS + 1, UNITS), axis=1)
        return [{"bias": a[:, 0], "kernel": a[:, 1:]} for a in parts]

    ours = jax.jit(lambda tree, kept: jaxrobust.median(tree, where=kept))
    ours, plain = ours.lower(layers(x), kept).compile(), jax.jit(leafwise_weiszfeld)
    for (name, target), rows in zip(MAX_OVER_LEAFWISE.items(), cases, strict=True):
        tree = layers(rows)
        calls = {
            "median": functools.partial(ours, tree, kept),
            "Weiszfeld": functools.partial(plain, tree),
        }
        taken = timed(f"{CLIENTS} x {x.shape[1]} in {2 * LAYERS} leaves, {name}", calls, repeats)
        assert calls["median"]().ok
        met.append(verdict("median over Weiszfeld", taken["median"] / taken["Weiszfeld"], target))
    share = ours.memory_analysis().temp_size_in_bytes / x.nbytes
    return all([*met, verdict("temporaries over data", share, MAX_TEMPORARIES)])


def tied(n, num_draws, repeats):
    rng, untied = np.random.default_rng(0), data(n, 3)

    def draws(x, **options):
        key = jax.random.key(0)
        return lambda: jaxrobust.sample_median(key, x, num_draws=num_draws, **options).draws

    calls = {
        "untied": draws(untied),
        "Likert": draws(rng.integers(1, 6, (n, 3))),
        **{f"binary at {q}": draws(rng.random((n, 3)) < q) for q in (0.2, 0.5)},
        "0/1 counts": draws(untied, counts=rng.integers(0, 2, n)),
    }
    taken = timed(f"sample_median, {n} x 3, {num_draws} draws", calls, repeats)
    base = taken.pop("untied")
    met = [verdict(f"{name} over untied", t / base, MAX_TIED_COST) for name, t in taken.items()]
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9, help="timed calls; the median counts")
    repeats = parser.parse_args().repeats
    announce()
    met = [beside_peers(shape, repeats) for shape in (WIDE, BATCH, TALL)]
    met += [from_numpy(shape, repeats) for shape in (SMALL_WIDE, WIDE, TALL)]
    met.append(stacked_updates(repeats))
    met += [tied(100_000, 400, repeats), tied(1000, 4000, repeats)]
    return 0 if all(met) else "\nSome targets were missed."


if __name__ == "__main__":
    sys.exit(main())
