"""The leverage of the observations that decide each entry of a statistic.

It is 1/m for the mean of a subgroup of m rows, and about that for a contrast with a larger group.
The draws cannot show it: a subgroup of one row has the same mean under any weights.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.numerics.arrays import anywhere, held, namespace
from jaxrobust_kernels.random.measure import RandomRows
from jaxrobust_kernels.random.philox import philox, uniform

_MAX_BLOCKS = 64
_PART_BLOCKS = 4  # In each of the parts of the data that are tried alone.
MAX_PROBES = 2 * _MAX_BLOCKS + 3 + _MAX_BLOCKS // _PART_BLOCKS
_COPIES = 15  # How many times a block is added to the data.
_NUDGE = 2.0**-7  # A change of the weights that moves a smooth statistic, but seldom a stepped one.
_ROUNDINGS = 32  # A smaller change of an entry is noise.
_LEAST_PILE = 3  # Draws.
_RARE_SHARE = 0.25  # About this share of 16 parts hold no row of a subgroup of 22.


def leverages(
    statistic: Callable[[Any, Array], Any], source: RandomRows, batch_size: int
) -> tuple[Any, Any]:
    """Leverages of ``statistic(rows, weights)`` by a jackknife over blocks, and its value in parts.

    Adding c copies of a row of leverage h moves a mean, a ratio of means or a least-squares fit
    c (1 - h) / (1 + c h) times as far as deleting the row does.
    """
    rows, weights = source.mean()
    n, dtype = source.measure.num_rows, weights.dtype
    num_blocks = min(n, _MAX_BLOCKS)
    blocks, noise = _blocks(source, num_blocks)
    single = weights[:n]  # The weight of one observation in each row, or of its part of a cluster.
    if source.measure.counts is not None and source.measure.clusters is None:
        single = jnp.where(
            source.measure.counts > 1, single / jnp.maximum(source.measure.counts, 1), single
        )
    # Each block is deleted, then copied. Next come the data, as they are and perturbed twice at
    # random, and last each part alone.
    num_parts, first_part = num_blocks // _PART_BLOCKS, 2 * num_blocks + 3
    copies = jnp.array([-1] * num_blocks + [_COPIES] * num_blocks + [0] * (3 + num_parts), dtype)
    perturbations = jnp.array([0] * 2 * num_blocks + [0, 1, 1 + _NUDGE] + [0] * num_parts, dtype)

    def probe(number: Array) -> Any:
        added = jnp.where(blocks == number % num_blocks, copies[number] * single, 0)
        kept = (number < first_part) | (blocks % max(num_parts, 1) == number - first_part)
        changed = weights.at[:n].set(
            kept * (weights[:n] + added) * (1 + perturbations[number] * noise)
        )
        return statistic(rows, changed / changed.sum())

    probed = lax.stop_gradient(map_batches(jax.vmap(probe), len(copies), batch_size))
    shares = jax.ops.segment_sum(single, blocks, num_blocks)
    found = jax.tree.map(lambda values: _from_probes(values, shares), probed)
    return found, jax.tree.map(lambda values: values[first_part:], probed)


@anywhere("side")
def piled_on_a_row(draws: Array, parts: Array, side: int) -> Array:
    """The share of the draws at their least or greatest value, if just one of ``parts`` has that.

    So piles an extreme quantile on the last row. Ties pile up too, but are found in many parts.
    """
    xp = namespace(draws)
    dtype = (draws.real * 1.0).dtype
    draws, parts = (side * held(a).real.astype(dtype) for a in (draws, parts))
    end = draws.max(axis=0, keepdims=True)
    rounding = _ROUNDINGS * jnp.finfo(dtype).eps * abs(end)
    drawn, found = (xp.sum(abs(a - end) <= rounding, axis=0) for a in (draws, parts))
    piled = (found == 1) & (len(parts) > 1) & (drawn >= _LEAST_PILE)
    return xp.where(piled, drawn / len(draws), 0)


def _from_probes(values: Array, shares: Array) -> Array:
    """The leverage of each entry, from its probed values and the blocks' shares of the weight."""
    eps = jnp.finfo(values.dtype if jnp.issubdtype(values.dtype, jnp.inexact) else shares.dtype).eps
    flat = values.astype(jnp.promote_types(values.dtype, shares.dtype)).reshape(len(values), -1)
    changed, plain, perturbed, nudged, parts = jnp.split(flat, 2 * len(shares) + np.arange(4))
    moves = jnp.abs(changed - plain)
    moves = jnp.where(moves <= _ROUNDINGS * eps * jnp.abs(plain), 0, moves)
    deleted, copied = moves.reshape(2, len(shares), -1)
    # A statistic that most deletions leave undefined, such as an entropy, only dislikes zeros.
    lost = jnp.sum(~jnp.isfinite(deleted), axis=0)
    alone = (lost > 0) & (2 * lost < jnp.sum(shares > 0))
    # A subgroup whose values agree never moves, but many parts of the data hold none of its rows.
    members = np.arange(len(shares)) % max(len(parts), 1) == np.arange(len(parts))[:, None]
    filled = jnp.any(members & (shares > 0)[None], axis=1)
    without = jnp.sum(~jnp.isfinite(parts) & filled[:, None], axis=0)
    rare = (without >= _RARE_SHARE * filled.sum()) & (without > 0) & (without < filled.sum())
    alone |= rare & jnp.all(moves == 0, axis=0)
    # A quantile of tied rows jumps as far for one row as for many.
    stepped = (perturbed == nudged)[0] & jnp.any(copied > 0, axis=0)
    importance = (deleted / deleted.max(axis=0, keepdims=True)) ** 3

    def leverage(copied: Array) -> Array:
        ratio = jnp.sum(importance * copied, axis=0) / jnp.sum(importance * deleted, axis=0)
        return (1 - ratio / _COPIES) / (1 + ratio)

    # Unequal blocks would make even a plain mean's leverage depend on its data.
    of_mean = leverage(deleted * (_COPIES * (1 - shares) / (1 + _COPIES * shares))[:, None])
    found = leverage(copied) / jnp.maximum(of_mean, eps**0.5) * jnp.sum(shares**2) / shares.sum()
    found = jnp.where(alone, 1, jnp.where(stepped | jnp.isnan(found), 0, jnp.clip(found, 0, 1)))
    return found.reshape(values.shape[1:]).astype(shares.dtype)


def _blocks(source: RandomRows, num_blocks: int) -> tuple[Array, Array]:
    """Each row's block, and a uniform number for it. A cluster stays in one block.

    Each round of the rows starts at a random block, or a group that recurs with the period of the
    blocks would fall in one.
    """
    number = (
        jnp.cumsum(source.measure.mean() > 0) - 1
        if source.measure.clusters is None
        else source.measure.clusters
    )
    start = philox((0, 0), (number // num_blocks, 0, 0, 0))[0] % num_blocks
    noise = uniform(philox((0, 0), (number, 1, 0, 0))[0], source.measure.size.dtype)
    return (number + start.astype(number.dtype)) % num_blocks, noise
