"""The ``jaxrobust`` command."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Robust Bayesian inference in JAX."""


@app.command()
def demo(
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of the draws.")] = 0,
) -> None:
    """Print the spatial median of each iris species, and a robust fit of school spending."""
    from jaxrobust.cli.demo import run

    run(seed)


@app.command()
def study(
    config: Annotated[Path, typer.Argument(help="A TOML file, such as configs/quick.toml.")],
    out: Annotated[Path, typer.Option(help="Folder of the results. A second run continues there.")],
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other tasks of a Slurm or MPI job.")
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="HOST:PORT of process 0, to join without a scheduler.")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="With --coordinator.")] = None,
) -> None:
    """Run a grid of coverage studies, and write results.csv and coverage.png."""
    from jaxrobust.cli.study import join, run
    from jaxrobust.study.cells import read

    try:
        settings = read(config)
        if distributed or (coordinator, num_processes, process_id) != (None, None, None):
            join(coordinator, num_processes, process_id)
        run(settings, out)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
