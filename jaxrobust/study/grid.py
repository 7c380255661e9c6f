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
from jaxrobust.study.blocks import Layout, concurrently, default_batch_size, run_block
from jaxrobust.study.cells import Config
from jaxrobust.study.custom import CustomCell
from jaxrobust.study.experiments import Keys
from jaxrobust.study.runner import suited_batch_size
from jaxrobust.study.scores import Scores, score
from jaxrobust.study.settings import Cell
from jaxrobust.study.totals import total
from jaxrobust_kernels.plan import choose
from jaxrobust_kernels.random.philox import seed_from


def pending(config: Config, folder: Path) -> list[tuple[int, int]]:
    """The blocks still to run. Only the first process touches ``folder``, and it tells the rest."""
    blocks = store.blocks(config)
    fingerprint = zlib.crc32(repr(config[:4]).encode()) >> 1
    message = np.zeros(len(blocks) + 1, np.int32)  # Its last entry stays zero on a refusal.
    try:
        if jax.process_index() == 0:
            message[:] = *store.begin(folder, config), 1
    finally:
        if jax.process_count() > 1:
            if len(np.unique(multihost_utils.process_allgather(np.int32(fingerprint)))) > 1:
                raise ValueError("The processes were given different configs, or different code.")
            message = multihost_utils.broadcast_one_to_all(message)
    if not message[-1]:
        raise ValueError("Process 0 could not use the folder, and has said why.")
    return [block for block, done in zip(blocks, message[:-1], strict=True) if not done]


def key_of(config: Config, cell: Cell | CustomCell) -> jax.Array:
    """A key that depends on the seed and the law of the data, and on nothing else in the grid."""
    name = json.dumps(cell.data_settings(), sort_keys=True).encode()
    seed = jax.random.key(np.uint32(config.seed), impl="threefry2x32")
    return jax.random.fold_in(seed, np.uint32(zlib.crc32(name)))


def _replicate(simulate: Partial, fit: Partial, keys: Keys) -> tuple[Scores]:
    data, truth = simulate(keys.data)
    return (score(fit(keys.fit, data), truth),)


def run(config: Config, folder: Path, blocks: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Run and store ``blocks``, yielding each as it finishes."""
    mesh = Mesh(jax.devices(), ("replicates",)) if jax.device_count() > 1 else None
    plan = choose(mesh=mesh)

    def prepare(cell: Cell | CustomCell) -> tuple[Partial, int | None, float]:
        """The cell's replicate, its batch size, and the standard error of its truth."""
        if isinstance(cell, CustomCell):
            traced, setting = config.replicates[cell]
            return traced.at(setting), suited_batch_size(traced, cell.num_replicates, plan), 0.0
        simulate, truth_error = laws.simulator(cell)
        without_bootstrap = cell.model == "regression" or cell.method == "mean"
        batch_size = default_batch_size(plan, cell.n * cell.k if without_bootstrap else None)
        return Partial(_replicate, simulate, methods.method(cell)), batch_size, truth_error

    def finish(job: tuple[int, int, Partial, int | None, float]) -> tuple[int, int]:
        number, first, replicate, batch_size, truth_error = job
        cell = config.cells[number]
        layout = Layout(min(config.block_size, cell.num_replicates), batch_size, mesh, plan)
        seed = seed_from(key_of(config, cell))
        (scores,), counted = run_block(
            seed, replicate, np.int32(first), cell.num_replicates, layout
        )
        if jax.process_index() == 0:
            store.record(folder, config, number, first, total(scores, counted), truth_error)
        return number, first

    jobs = ((number, first, *prepare(config.cells[number])) for number, first in blocks)
    return concurrently(finish, jobs, mesh)
