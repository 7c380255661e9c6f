"""Run the cells of a configuration into a folder, on all devices of all processes."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.study import laws, methods, store
from jaxrobust.study.cells import Config
from jaxrobust.study.experiments import replicate
from jaxrobust.study.runner import Layout, concurrently, default_batch_size, run_block
from jaxrobust.study.settings import Cell
from jaxrobust_kernels.plan import choose
from jaxrobust_kernels.random.philox import seed_from


def pending(config: Config, folder: Path) -> list[tuple[int, int]]:
    """The blocks still to run. Only the first process touches ``folder``, and it tells the rest."""
    blocks = store.blocks(config)
    fingerprint = zlib.crc32(repr(config[:3]).encode()) >> 1
    message = np.zeros(len(blocks) + 1, np.int32)  # Its last entry stays zero on a refusal.
    try:
        if jax.process_index() == 0:
            message[:] = *store.begin(folder, config), 1
    finally:
        if jax.process_count() > 1:
            if len(np.unique(multihost_utils.process_allgather(np.int32(fingerprint)))) > 1:
                raise ValueError("The processes were given different configs.")
            message = multihost_utils.broadcast_one_to_all(message)
    if not message[-1]:
        raise ValueError("Process 0 could not use the folder, and has said why.")
    return [block for block, done in zip(blocks, message[:-1], strict=True) if not done]


def key_of(config: Config, cell: Cell) -> jax.Array:
    """A key that depends on the seed and the law of the data, and on nothing else in the grid."""
    name = json.dumps(laws.data_settings(cell), sort_keys=True).encode()
    seed = jax.random.key(np.uint32(config.seed), impl="threefry2x32")
    return jax.random.fold_in(seed, np.uint32(zlib.crc32(name)))


def run(config: Config, folder: Path, blocks: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Run and store ``blocks``, yielding each as it finishes."""
    mesh = Mesh(jax.devices(), ("replicates",)) if jax.device_count() > 1 else None
    plan = choose(mesh=mesh)

    def finish(job: tuple[int, int, Partial, float]) -> tuple[int, int]:
        number, first, simulate, truth_error = job
        cell = config.cells[number]
        without_bootstrap = cell.model == "regression" or cell.method == "mean"
        batch_size = default_batch_size(plan, cell.n * cell.k if without_bootstrap else None)
        size = min(config.block_size, cell.num_replicates)
        layout = Layout(size, batch_size, mesh, plan)
        seed, one = (
            seed_from(key_of(config, cell)),
            Partial(replicate, simulate, methods.method(cell)),
        )
        study = run_block(seed, one, np.int32(first), cell.num_replicates, layout)
        if jax.process_index() == 0:
            store.record(folder, config, number, first, study, truth_error)
        return number, first

    jobs = ((number, first, *laws.simulator(config.cells[number])) for number, first in blocks)
    return concurrently(finish, jobs, mesh)
