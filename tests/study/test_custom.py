"""Configurations that name the user's own functions."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxrobust
from jaxrobust.cli import app
from jaxrobust.study import cells

MODULE = """
import pathlib, jax, jaxrobust, numpy as np
from mine_helper import SCALE

OFFSET = np.loadtxt(pathlib.Path(__file__).with_name("offset.txt"))

def simulate(key, n, size=1.0):
    return size * jax.random.normal(key, (n,)), {"=$x": 0.0}

def fit(key, x, shift, level, note=""):
    value = SCALE * x[0] + shift + OFFSET[0]
    return jaxrobust.Inference({"=$x": value}, value - level, value + level, extras={"n": len(x)})

def broken(key, x):
    return np.median(x)
"""
CONFIG = """
simulate = "mine:simulate"
fit = "mine:fit"
n = 3
size = [1.0, 2.0]
shift = [0.0, 0.5]
note = "=$1"
traced = ["size", "shift"]
num_replicates = 40
block_size = 20
"""
FILES = {"mine.py": MODULE, "mine_helper.py": "SCALE = 1", "offset.txt": "0 0", "a.toml": CONFIG}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def run(folder):
    return CliRunner().invoke(app, ["study", str(folder / "a.toml"), "--out", str(folder / "out")])


def test_a_grid_runs_and_resumes_only_with_the_same_code(folder):
    path = list(sys.path)
    assert len({id(a.traced) for a in cells.read(folder / "a.toml").replicates.values()}) == 1
    assert run(folder).exit_code == 0
    table = jaxrobust.load_study(folder / "out")
    assert table[["setting_size", "shift"]].values.tolist() == [[1, 0], [1, 0.5], [2, 0], [2, 0.5]]
    assert_allclose(np.diff(table.bias)[::2], 0.5, rtol=1e-5)  # A setting of fit keeps the data.
    assert_allclose(table.bias_se * 40**0.5, table.setting_size, rtol=4 / 80**0.5)
    assert_allclose(table[["size", "n", "extra_n"]], [[1.9, 3, 3]] * 4, rtol=1e-5)
    written = pd.read_csv(folder / "out" / "results.csv").iloc[0]
    assert (written.quantity, written.note) == ("'=$x", "'=$1")

    (block := folder / "out" / "blocks" / "2-20.json").unlink()
    for name, text, message in [
        ("mine_helper.py", "SCALE = 2", "the source of mine_helper has changed"),
        ("offset.txt", "1 0", "compute something else"),
    ]:
        (folder / name).write_text(text)
        assert (message in run(folder).output, block.exists()) == (True, False)
        (folder / name).write_text(FILES[name])
    assert run(folder).exit_code == 0

    (folder / "mine.py").write_text("raise SystemExit")
    pd.testing.assert_frame_equal(jaxrobust.load_study(folder / "out"), table)
    assert (sys.path, "mine" in sys.modules) == (path, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shift =", "shfit =", "Unknown key 'shfit'; did you mean 'shift'"),
        ("n = 3", "", "n is missing; mine:simulate needs it"),
        ("n = 3", "n = nan", "n must be made of numbers"),
        ('fit = "mine:fit"', "", "go together"),
        ("mine:fit", "mine.fit", "import path like"),
        ("mine:fit", "mine:fat", "could not be imported.*'fat'"),
        ("mine:fit", "json:fit", "another module named 'json'; rename"),
        ("mine:fit", "mine:SCALE", "is not a function"),
        ('"mine:fit"', '["mine:fit", "mine:broken"]', r"jax.numpy.*\(mine.py, line 15\)"),
        ('"shift"]', '"shifts"]', "traced lists 'shifts'"),
    ],
)
def test_refusals_come_before_the_run(folder, old, new, message):
    (folder / "json.py").touch()
    with pytest.raises(ValueError, match=message):
        cells.parse(CONFIG.replace(old, new), folder)
