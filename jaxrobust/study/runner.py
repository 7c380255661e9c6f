"""Cut a study into blocks that suit the device, and add up what they give."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.progress import steps
from jaxrobust.study.blocks import Layout, concurrently, default_batch_size, run_block
from jaxrobust.study.experiments import Traced, keys_of
from jaxrobust_kernels.batching import even_size
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.plan import Plan, choose, copied_to, device_for
from jaxrobust_kernels.random.philox import seed_from

MAX_REPLICATES = 10**9
# Replicates on a device between visits to the host.
_LEAST_BLOCK, _ACCELERATOR_BLOCK, _MOST_BLOCK = 64, 2**12, 2**14
_LEAST_NUM_BLOCKS = 16  # Blocks grow only while the threads and the progress bar have enough.
_MOST_BLOCK_ENTRIES = 2**23  # Nor do they beyond so many scores, counted once for each method.
_REPLICATES_PER_EQUATION = 10  # With fewer, a batch takes longer to compile than it saves.


class Options(NamedTuple):
    """The checked arguments that all studies have."""

    seed: Array
    num_replicates: int
    batch_size: int | None
    mesh: Mesh | None
    keep: bool


def read_options(key: Any, num_replicates: Any, batch_size: Any, mesh: Any, keep: Any) -> Options:
    """Refuse what is wrong in these, before the user's functions are traced."""
    seed = seed_from(checks.key(key))
    count = checks.positive_integer("num_replicates", num_replicates)
    checks.require_size("num_replicates", count, MAX_REPLICATES)
    checks.require_choice("keep", keep, (True, False))
    on_mesh(mesh, ())
    if batch_size is not None:
        batch_size = checks.positive_integer("batch_size", batch_size)
    return Options(seed, count, batch_size, mesh, bool(keep))


@any_mode
def replicate_keys(key: jax.Array, number: Any) -> tuple[jax.Array, jax.Array]:
    """The keys that ``simulate`` and every ``fit`` got in one replicate, to run it again alone.

    Args:
        key: The one that the study was given.
        number: The replicate's, from 0, as in the column ``replicate`` of ``replicates``.
    """
    if not is_traced(number):
        number = checks.positive_integer("number", number, 0)
        checks.require_size("number", number, MAX_REPLICATES)
    return keys_of(seed_from(checks.key(key)), number)[:2]


def suited_batch_size(traced: Traced, count: int, plan: Plan) -> int | None:
    """The default for a program that will run ``count`` replicates in all."""
    if traced.iterative:
        return default_batch_size(plan, traced.data_size)
    pays = count >= _REPLICATES_PER_EQUATION * traced.num_equations
    return default_batch_size(plan, traced.largest if pays else None)


def lay_out(traced: Traced, options: Options, num_settings: int = 1) -> Layout:
    """Blocks and batches for a study that is run at so many settings."""
    _, count, batch_size, mesh, keep = options
    plan, devices = choose(mesh=mesh), 1 if mesh is None else mesh.size
    entries = sum(a.size for a in jax.tree.leaves(traced.shapes))
    if keep:
        checks.require_size("With keep=True, the number of scores", count * num_settings * entries)
    batch_size = batch_size or suited_batch_size(traced, count * num_settings, plan)
    share = _share(count // devices, batch_size, traced.iterative)
    share = min(share, max(_MOST_BLOCK_ENTRIES // (entries * len(traced.shapes)), batch_size or 1))
    return Layout(even_size(count, devices * share), batch_size, mesh, plan)


def _share(count: int, batch_size: int | None, iterative: bool) -> int:
    """How many of its ``count`` replicates a device fits between visits to the host."""
    if batch_size is None:
        return _ACCELERATOR_BLOCK
    # A visit takes as long as a thousand cheap replicates, and a large batch shows that they are.
    most = _LEAST_BLOCK if iterative else min(4 * batch_size**2, _MOST_BLOCK)
    return max(batch_size, _LEAST_BLOCK, min(most, count // _LEAST_NUM_BLOCKS))


def run(
    replicate: Partial, total: Callable[[Any, Array], Any], options: Options, layout: Layout
) -> tuple[Any, Any]:
    """The sum of all blocks' totals, and every replicate's result if they are kept, or None.

    ``total`` takes a block's stacked results and which of them count. Its own add up with ``+``.
    """
    seed, count, _, mesh, keep = options
    if mesh is None and not is_traced(seed, replicate):  # Once, and not for every block.
        seed, replicate = copied_to(device_for(), (seed, replicate))

    def block(first: Any) -> tuple[Any, Any]:
        results, counted = run_block(seed, replicate, first, count, layout)
        return total(results, counted), results if keep else None

    starts = range(layout.block_size, count, layout.block_size)
    summed, *kept = block(np.int32(0))
    if not is_traced(summed):
        with contextlib.closing(concurrently(block, map(np.int32, starts), mesh)) as rest:
            for _ in steps(starts, "Replicates"):
                part, results = next(rest)
                summed += part
                kept += [results] * keep
        return summed, jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *kept)

    def step(state: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Any]:
        part, results = block(first := state[1])
        return (state[0] + part, first + layout.block_size), results

    if starts:
        (summed, _), results = lax.scan(step, (summed, np.int32(starts[0])), length=len(starts))
        kept.append(jax.tree.map(lambda a: lax.collapse(a, 0, 2), results))
    return summed, jax.tree.map(lambda *parts: jnp.concatenate(parts)[:count], *kept)
