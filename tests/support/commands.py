"""Run the command, and read what it prints."""

import json
import os
import sys
from importlib import resources
from pathlib import Path

import pandas as pd
from typer.testing import CliRunner

import jaxrobust
from jaxrobust.cli import app

IRIS, SCHOOL = (resources.files(jaxrobust.datasets) / f"{name}.csv" for name in ("iris", "school"))
REFERENCE = Path(__file__).parents[1] / "reference"


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def table(result):
    return pd.DataFrame(json.loads(result.stdout)["parameters"]).set_index("name")


def environment(**changes):
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {k: v for k, v in {**os.environ, "PYTHONPATH": path, **changes}.items() if v}
