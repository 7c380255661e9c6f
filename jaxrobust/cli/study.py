"""``jaxrobust study``: run a configuration into a folder, with progress."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxrobust.cli.output import as_text, with_text
from jaxrobust.cli.running import SECONDS_BETWEEN_LINES, interruptible, note
from jaxrobust.core import progress
from jaxrobust.core.files import replacing
from jaxrobust.core.text import plain
from jaxrobust.study import cells, grid, plot, store
from jaxrobust.study.custom import CustomCell


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the other processes: at the given address, or as the scheduler's environment says."""
    # That service would catch SIGTERM, and wait for the program to ask whether one came.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None:
        return jax.distributed.initialize()
    return jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def run(config: cells.Config, folder: Path) -> None:
    """Finish the study, write its table and plot, and print the table's main rows."""
    blocks = grid.pending(config, folder)
    finished = grid.run(config, folder, blocks)
    with interruptible():  # Blocks are stored atomically.
        if jax.process_index() == 0:
            _follow(config, blocks, finished)
        list(finished)
    if jax.process_index() == 0:
        _report(folder)


def _follow(config: cells.Config, blocks: list[tuple[int, int]], finished: Iterator[Any]) -> None:
    """Wait for each block, with a bar on a terminal, and otherwise with lines for a job's log."""
    total, work = len(store.blocks(config)), [_work(config, *block) for block in blocks]
    done, spent, left = total - len(blocks), 0.0, sum(work)
    note(
        f"{len(config.cells)} cells on {jax.device_count()} x {jax.devices()[0].device_kind}; "
        f"{done} of {total} blocks were already done."
    )
    start = reported = time.monotonic()
    for cost in progress.steps(work, f"{len(blocks)} blocks", work):
        next(finished)
        now, done, spent, left = time.monotonic(), done + 1, spent + cost, left - cost
        if not progress.is_wanted() and now - reported > SECONDS_BETWEEN_LINES:
            note(f"{done} of {total} blocks, {progress.time_left((now - start) * left / spent)}")
            reported = now


def _work(config: cells.Config, number: int, first: int) -> float:
    """A block's rough cost, in seconds on two cores. Only ratios matter."""
    cell = config.cells[number]
    count = min(config.block_size, cell.num_replicates - first)
    if isinstance(cell, CustomCell):  # As if it were a bootstrap of a thousand draws.
        return count * (2e-3 + 1e-6 * config.replicates[cell].traced.data_size) + 2 * (first == 0)
    steps = (cell.num_chains or 1) * ((cell.num_draws or 1) + (cell.num_warmup or 0))
    return count * steps * (2e-6 + 1e-9 * cell.n * cell.k) + 2 * (first == 0)


def _report(folder: Path) -> None:
    table = store.load_study(folder)
    with replacing(folder / store.TABLE) as path:
        with_text(table, as_text).rename(columns=as_text).to_csv(path, index=False)
    with replacing(folder / store.PLOT) as path:
        plot.coverage_figure(table).savefig(path, dpi=120)
    shown = with_text(plot.headline(table), plain).assign(settings=plot.cell_labels)
    columns = ["settings", "quantity", "region", "coverage", "size", "rmse", "num_failed"]
    if "power_lower" in shown:
        columns.insert(columns.index("coverage"), "power")
    if shown.share_infinite.any():
        columns.insert(columns.index("size") + 1, "share_infinite")
    print(
        shown[columns].to_string(
            index=False, float_format="{:.3g}".format, na_rep="-", max_rows=200
        )
    )
    cell_rows = table.drop_duplicates("cell")
    print(
        f"{cell_rows.num_failed.sum()} of {cell_rows.num_replicates.sum()} replicates failed. "
        f"Wrote {folder / store.TABLE} and {folder / store.PLOT}.",
        file=sys.stderr,
    )
