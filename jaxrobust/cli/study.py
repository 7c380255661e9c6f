"""``jaxrobust study``: run a configuration into a folder, with progress."""

import sys
import time
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from jaxrobust.core.files import replacing
from jaxrobust.study import cells, grid, plot, store

_SECONDS_BETWEEN_LINES = 20


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the other processes: at the given address, or as the scheduler's environment says."""
    # That service would catch SIGTERM, and wait for the program to ask whether one came.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and num_processes is None and process_id is None:
        return jax.distributed.initialize()
    if coordinator is None or num_processes is None or process_id is None:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
    if not 0 <= process_id < num_processes:
        raise ValueError(f"--process-id must be from 0 to {num_processes - 1}, not {process_id}.")
    return jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def run(config: cells.Config, folder: Path) -> None:
    """Finish the study, write its table and plot, and print the table's main rows."""
    blocks, first = grid.pending(config, folder), jax.process_index() == 0
    total, console = len(store.blocks(config)), Console(stderr=True, quiet=not first, markup=False)
    console.print(
        f"{len(config.cells)} cells on {jax.device_count()} x {jax.devices()[0].device_kind}; "
        f"{total - len(blocks)} of {total} blocks were already done."
    )
    work = [_work(config, *block) for block in blocks]
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("compiling", total=total, completed=total - len(blocks))
        start = reported = time.monotonic()
        spent, left = 0.0, sum(work)
        for i, _ in enumerate(grid.run(config, folder, blocks)):
            now, spent, left = time.monotonic(), spent + work[i], left - work[i]
            minutes, seconds = divmod(round((now - start) * left / spent), 60)
            note = f"about {minutes}:{seconds:02} left"
            progress.update(task, advance=1, description=note)
            if (
                not console.is_terminal and now - reported > _SECONDS_BETWEEN_LINES
            ):  # For a job's log.
                console.print(f"{total - len(blocks) + i + 1} of {total} blocks, {note}")
                reported = now
    if first:
        _report(folder)


def _work(config: cells.Config, number: int, first: int) -> float:
    """A block's rough cost, in seconds on two cores. Only ratios matter."""
    cell = config.cells[number]
    count = min(config.block_size, cell.num_replicates - first)
    steps = (cell.num_chains or 1) * ((cell.num_draws or 1) + (cell.num_warmup or 0))
    return count * steps * (2e-6 + 1e-9 * cell.n * cell.k) + 2 * (first == 0)


def _report(folder: Path) -> None:
    table = store.load_study(folder)
    with replacing(folder / store.TABLE) as path:
        table.to_csv(path, index=False)
    with replacing(folder / store.PLOT) as path:
        plot.coverage_figure(table).savefig(path, dpi=120)
    shown = plot.headline(table).assign(settings=plot.cell_labels)
    columns = ["settings", "quantity", "region", "coverage", "size", "rmse", "num_failed"]
    if shown.share_infinite.any():
        columns.insert(columns.index("size") + 1, "share_infinite")
    print(shown[columns].to_string(index=False, float_format="{:.3g}".format, max_rows=200))
    cell_rows = table.drop_duplicates("cell")
    print(
        f"{cell_rows.num_failed.sum()} of {cell_rows.num_replicates.sum()} replicates failed. "
        f"Wrote {folder / store.TABLE} and {folder / store.PLOT}.",
        file=sys.stderr,
    )
