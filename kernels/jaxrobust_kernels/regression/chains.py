"""Run many chains of any sampler, in batches, keeping only their draws."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import map_batches, share_out
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.philox import key_from, philox, seed_from
from jaxrobust_kernels.random.weights import Stream
from jaxrobust_kernels.regression import gibbs, mixture, nuts
from jaxrobust_kernels.regression.target import Parameters, Target

SAMPLERS: dict[str, ModuleType] = {"gibbs": gibbs, "mixture": mixture, "nuts": nuts}

NUM_SUPERCHAINS = 8
"""Chains whose numbers agree modulo this start at the same point, as nested R-hat requires."""


class _Progress(NamedTuple):
    """A batch of chains: their states, and their draws so far with whether each diverged."""

    states: Any
    draws: tuple[Parameters, Array]


def _key(words: Array, number: Array | int) -> Array:
    """Key ``number`` of a chain. Its users hash it, so consecutive words serve."""
    offset = jnp.arange(2, dtype=jnp.uint32) * jnp.asarray(number, jnp.uint32)
    return key_from(words + offset)


@programs.jit("sampler", "num_chains", "num_warmup", "capacity", "plan", "batch_size", "mesh")
def run(
    key: Array,
    target: Target,
    *,
    sampler: str,
    num_chains: int,
    num_warmup: int,
    capacity: int,
    plan: Plan,
    num_draws: Array | np.int32 | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> tuple[Parameters, Array]:
    """Draws stacked as ``(chain, capacity)``, and whether each one diverged.

    Given ``num_draws``, which is not static, only so many are made, and zeros follow them.
    """
    target.assert_shapes()
    kernel = SAMPLERS[sampler]

    def batch(seed: Array, target: Target, num_draws: Array | None, chains: Array) -> Any:
        owners = jnp.stack([chains % NUM_SUPERCHAINS, chains])[..., None]
        counter = owners, jnp.arange(2)[None, None], *seed
        starts, steps = philox((Stream.CHAIN_KEYS, 0), counter)[0]
        states = jax.vmap(lambda words, c: kernel.init(_key(words, 0), target, num_warmup, c % 2))(
            starts, chains
        )

        def advance(number: Array, progress: _Progress) -> _Progress:
            states, info = jax.vmap(
                lambda words, s: kernel.step(_key(words, number + 1), s, target)
            )(steps, progress.states)
            # Warm-up overwrites the first slot, so that one loop, compiled once, serves both.
            slot = jnp.maximum(number - num_warmup, 0)
            drawn = states.parameters, info.diverging
            write = functools.partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
            return _Progress(states, jax.tree.map(write, progress.draws, drawn))

        first = states.parameters, jnp.zeros(len(chains), bool)
        empty = jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape), a.dtype), first)
        num_steps = num_warmup + (capacity if num_draws is None else num_draws)
        draws = lax.fori_loop(0, num_steps, advance, _Progress(states, empty)).draws
        return jax.tree.map(lambda a: a.swapaxes(0, 1), draws)

    entries = target.w.size + 8 * len(target.y)
    size = batch_size or plan.batch_size(Kernel.CHAINS, entries)

    def share(inputs: tuple[Array, Target, Any], first: Array, count: int) -> tuple[Any, None]:
        return map_batches(lambda chains: batch(*inputs, first + chains), count, size), None

    return share_out(share, (seed_from(key), target, num_draws), num_chains, mesh)[0]
