"""Run the command as ``python -m jaxrobust``."""

from jaxrobust.cli import app

app(prog_name="jaxrobust")
