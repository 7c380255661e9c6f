"""The ``jaxrobust`` command."""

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
