"""Run many chains of any sampler, in batches, keeping only their draws."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import map_batches, select, share_out
from jaxrobust_kernels.numerics.reductions import over_vmaps
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.philox import key_from, philox, seed_from
from jaxrobust_kernels.random.weights import Stream
from jaxrobust_kernels.regression import blocks, gibbs, mixture, nuts
from jaxrobust_kernels.regression.blocks import Schedule
from jaxrobust_kernels.regression.target import Parameters, Target

SAMPLERS: dict[str, ModuleType] = {"gibbs": gibbs, "mixture": mixture, "nuts": nuts}

NUM_SUPERCHAINS = 8
"""Chains whose numbers agree modulo this start at the same point, as nested R-hat requires."""

_WARMUP_FOR_A_PROPOSAL = 4  # Steps. A chain has nothing to tune, and only its start to forget.


class Chains(NamedTuple):
    """The stacked states of some chains, which have all taken ``number`` steps."""

    number: Array
    states: Any


Draws = tuple[Parameters, Array]
"""Parameters, and whether each draw diverged."""


def _keys(seed: Array, owners: Array, use: int, number: Array | int) -> Array:
    """Key ``number`` of each chain. Its users hash it, so consecutive words serve."""
    counter = owners[:, None], jnp.arange(2)[None] + 2 * use, *seed
    offset = jnp.arange(2, dtype=jnp.uint32) * jnp.asarray(number, jnp.uint32)
    return key_from(philox((Stream.CHAIN_KEYS, 0), counter)[0] + offset[None])


def _batch_size(target: Target, plan: Plan, batch_size: int | None) -> int:
    in_block = 4 * blocks.length(target) * (len(target.w) + len(target.z) + 2)
    entries = max((len(target.w) + 8) * target.length, in_block)
    return batch_size or plan.batch_size(Kernel.CHAINS, entries)


@programs.jit("sampler", "num_chains", "num_warmup", "plan", "batch_size")
def start(
    key: Array,
    target: Target,
    schedule: Schedule | None,
    *,
    sampler: str,
    num_chains: int,
    num_warmup: int,
    plan: Plan,
    batch_size: int | None = None,
) -> Chains:
    """Chains scattered around the modes. A ``schedule`` adds blocks to the default sampler."""
    target.assert_shapes()

    def one(key: Array, mode: Array) -> Any:
        state = SAMPLERS[sampler].init(key, target, num_warmup, mode)
        if schedule is None:
            return state
        return state._replace(
            tuning=select(schedule.num_draws > 0, schedule.tuning(target), state.tuning)
        )

    def batch(chains: Array) -> Any:
        return jax.vmap(one)(_keys(seed_from(key), chains % NUM_SUPERCHAINS, 0, 0), chains % 2)

    size = _batch_size(target, plan, batch_size)
    return Chains(jnp.int32(0), map_batches(batch, num_chains, size))


@programs.jit("sampler", "capacity", "most", "plan", "batch_size", "mesh")
def run(
    key: Array,
    target: Target,
    schedule: Schedule | None,
    chains: Chains,
    num_warmup: Array | np.int32,
    until: Array | np.int32,
    *,
    sampler: str,
    capacity: int,
    most: int | None,
    plan: Plan,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> tuple[Chains, Draws]:
    """Go on to step ``until``, or to the end of the block that holds it.

    The new draws, of which ``until`` may ask for ``capacity``, come first in ``(chain, slot)``
    arrays. Where a run stops changes no draw. At ``most`` so many slots are returned.
    """
    num_chains = len(jax.tree.leaves(chains.states)[0])

    def share(inputs: Any, first: Array, count: int) -> tuple[Any, Array]:
        seed, target, schedule, chains, num_warmup, until = inputs

        def batch(indices: Array) -> tuple[Any, Array]:
            owners = jnp.minimum(first + indices, num_chains - 1)
            own = chains._replace(states=jax.tree.map(lambda a: a[owners], chains.states))
            loop = _Loop(seed, owners, target, schedule, SAMPLERS[sampler], plan)
            after, draws = loop.run(own, num_warmup, until, capacity)
            draws = jax.tree.map(lambda a: a[:most].swapaxes(0, 1), draws)
            return (after.states, draws), jnp.full(len(owners), after.number)

        results, numbers = map_batches(batch, count, _batch_size(target, plan, batch_size))
        return results, numbers[0]

    inputs = seed_from(key), target, schedule, chains, num_warmup, until
    (states, draws), number = share_out(share, inputs, num_chains, mesh)
    return Chains(number, states), draws


class _Loop(NamedTuple):
    """What one batch of chains needs in order to move. ``owners`` are their numbers."""

    seed: Array
    owners: Array
    target: Target
    schedule: Schedule | None
    kernel: ModuleType
    plan: Plan

    def step(self, chains: Chains) -> tuple[Chains, Draws]:
        """One draw by the sampler's own kernel."""
        keys = _keys(self.seed, self.owners, 1, chains.number)
        states, info = jax.vmap(lambda *a: self.kernel.step(*a, self.target))(keys, chains.states)
        draws = jax.tree.map(lambda a: a[None], (states.parameters, info.diverging))
        return Chains(chains.number + 1, states), draws

    def block(self, chains: Chains, num_warmup: Array) -> tuple[Chains, Draws]:
        """Many draws by independence proposals. Under ``vmap``, some targets may take none."""
        target, schedule, number = self.target, self.schedule, chains.number
        assert schedule is not None
        seeds = jax.random.key_data(_keys(self.seed, self.owners, 2, number))
        states, draws = blocks.advance(seeds, chains.states, target, schedule, self.plan)
        warmed = jnp.minimum(number + _WARMUP_FOR_A_PROPOSAL * blocks.length(target), num_warmup)
        after = Chains(jnp.where(number < num_warmup, warmed, number + schedule.num_draws), states)
        return select(schedule.num_draws > 0, after, chains), (
            draws,
            jnp.zeros_like(draws.shape, bool),
        )

    def run(
        self, chains: Chains, num_warmup: Array, until: Array, capacity: int
    ) -> tuple[Chains, Draws]:
        """The draws have the shape ``(slot, chain)``."""
        spare = 0 if self.schedule is None else blocks.capacity(self.target) + 1
        origin = jnp.maximum(chains.number, num_warmup)

        def repeat(count: Array, move: Any, carry: tuple[Chains, Draws]) -> tuple[Chains, Draws]:
            def record(_: Array, carry: tuple[Chains, Draws]) -> tuple[Chains, Draws]:
                # Warm-up overwrites the first slots, so that one loop, compiled once, serves both.
                slot = jnp.maximum(carry[0].number - origin, 0)
                after, drawn = move(carry[0])
                return after, jax.tree.map(
                    lambda a, b: lax.dynamic_update_slice_in_dim(a, b, slot, 0), carry[1], drawn
                )

            return lax.fori_loop(0, count, record, carry)

        def steps_left(carry: tuple[Chains, Draws]) -> Array:
            return over_vmaps(until - carry[0].number)

        def turn(carry: tuple[Chains, Draws]) -> tuple[Chains, Draws]:
            """A sweep and a block; or, where no block is worth its cost, all the sweeps left."""
            assert self.schedule is not None
            blocked = over_vmaps((self.schedule.num_draws > 0) & (carry[0].number < until))
            carry = repeat(jnp.where(blocked, 1, steps_left(carry)), self.step, carry)
            return repeat(blocked.astype(jnp.int32), lambda c: self.block(c, num_warmup), carry)

        first = chains.states.parameters, jnp.zeros(len(self.owners), bool)
        empty = jax.tree.map(lambda a: jnp.zeros((capacity + spare, *a.shape), a.dtype), first)
        if self.schedule is None:
            return repeat(steps_left((chains, empty)), self.step, (chains, empty))
        return lax.while_loop(lambda carry: steps_left(carry) > 0, turn, (chains, empty))
