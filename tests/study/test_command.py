"""The study command: its files, resuming after a kill, and several processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxrobust
from jaxrobust.cli import app

# Hotelling's region is exact for normal data, and quick to compile.
CONFIG = """
seed = 7
block_size = 20
n = 8
method = "mean"
distribution = ["normal", "t"]
num_replicates = 1999
"""
CONFIGS = Path(__file__).parents[2] / "configs"
STORED = Path(__file__).parents[1] / "reference" / "study-format-1"


def study(folder, out="out"):
    return ["study", str(folder / "config.toml"), "--out", str(folder / out)]


def launch(*arguments):
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    env = {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "config.toml").write_text(CONFIG)
    assert CliRunner().invoke(app, study(folder)).exit_code == 0
    return folder


def assert_same_table(first, second):
    tables = (pd.read_csv(folder / "results.csv") for folder in (first, second))
    pd.testing.assert_frame_equal(*tables, rtol=1e-4)


def test_the_table_and_the_plot(finished):
    table = pd.read_csv(finished / "out" / "results.csv")
    assert (table.num_replicates == 1999).all()
    exact = table[table.distribution == "normal"]
    assert list(exact.quantity) == ["mean[0]", "mean[1]", "mean"]
    np.testing.assert_allclose(exact.coverage, 0.95, atol=4 * (0.95 * 0.05 / 1999) ** 0.5)
    assert (finished / "out" / "coverage.png").read_bytes().startswith(b"\x89PNG")
    manifest = json.loads((finished / "out" / "study.json").read_text())
    assert (manifest["format"], manifest["seed"], manifest["config"]) == (3, 7, CONFIG)
    assert manifest["versions"]["jaxrobust"] == jaxrobust.__version__


def test_a_killed_run_continues(finished):
    def stored():
        return {
            path: path.stat().st_mtime_ns for path in (finished / "killed").glob("blocks/[0-9]*")
        }

    with launch("-m", "jaxrobust", *study(finished, "killed")) as process:
        while not stored() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    before = stored()
    assert 0 < len(before) < 200
    assert CliRunner().invoke(app, study(finished, "killed")).exit_code == 0
    assert before.items() <= stored().items()
    assert_same_table(finished / "out", finished / "killed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = 7", "seed = 8", "differs in seed"),
        ("n = 8", "n = 9", "differs in n;"),
        ("n = 8", "n = 8\nnum_draw = 8", "did you mean 'num_draws'"),
    ],
)
def test_a_changed_config_leaves_the_results_alone(finished, tmp_path, old, new, message):
    (tmp_path / "config.toml").write_text(CONFIG.replace(old, new))
    before = (finished / "out" / "results.csv").stat().st_mtime_ns
    result = CliRunner().invoke(app, study(tmp_path, finished / "out"))
    assert (result.exit_code, message in result.output) == (1, True)
    assert (finished / "out" / "results.csv").stat().st_mtime_ns == before


def test_someone_elses_results_are_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    (tmp_path / "results.csv").write_text("mine")
    assert "choose another folder" in CliRunner().invoke(app, study(tmp_path, ".")).output
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_study_opens(version):
    folder = STORED.with_name(f"study-format-{version}")
    table, expected = jaxrobust.load_study(folder), pd.read_csv(folder / "results.csv")
    assert table.to_csv(index=False, columns=list(expected)) == (folder / "results.csv").read_text()
    assert (table.rmse_se.isna() == (version < 3)).all()


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "study.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        jaxrobust.load_study(tmp_path)


def test_format_1_counts_infinite_intervals_if_it_can_and_is_not_resumed(tmp_path):
    assert (jaxrobust.load_study(STORED).share_infinite == 0).all()
    copy = Path(shutil.copytree(STORED, tmp_path / "copy"))
    block = json.loads((copy / "blocks" / "0-0.json").read_text())
    block["study"]["sums"]["defined"][0] -= 1
    (copy / "blocks" / "0-0.json").write_text(json.dumps(block))
    first = jaxrobust.load_study(copy).iloc[0]
    assert (np.isnan(first.share_infinite), first.num_undefined) == (True, 1)
    (copy / "blocks" / "0-10.json").unlink()
    (tmp_path / "config.toml").write_text(json.loads((copy / "study.json").read_text())["config"])
    assert "states intervals differently" in CliRunner().invoke(app, study(tmp_path, copy)).output


def in_two_processes(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [launch(*arguments(address, str(rank))) for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_processes_give_the_same_table(tmp_path):
    """One grid is built in. The other is of a module that starts JAX as it is imported."""
    module = (CONFIGS / "trimming.py").read_text()
    (tmp_path / "trimming.py").write_text(f"{module}\nSTARTED = jnp.zeros(1)\n")
    grids = """
    num_replicates = 299
    n = 8
    [[grid]]
    method = "mean"
    [[grid]]
    simulate = "trimming:simulate"
    fit = "trimming:trimmed_mean"
    """
    (tmp_path / "config.toml").write_text(grids)
    assert CliRunner().invoke(app, study(tmp_path)).exit_code == 0
    command = "-m", "jaxrobust", *study(tmp_path, "shared"), "--num-processes", "2"
    in_two_processes(
        lambda address, rank: (*command, "--coordinator", address, "--process-id", rank)
    )
    assert_same_table(tmp_path / "out", tmp_path / "shared")
    # Another process finds the same code, and so takes the folder as its own.
    assert CliRunner().invoke(app, study(tmp_path, "shared")).exit_code == 0


DRAWS = """
import sys, jax, jaxrobust, numpy as np
address, rank = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh, x = jax.make_mesh((2,), ("hosts",)), np.random.default_rng(0).normal(size=(30, 2))
for name, sample in {
    "median": lambda **mesh: jaxrobust.sample_median(jax.random.key(0), x, **mesh),
    "coef": lambda **mesh: jaxrobust.sample_regression(
        jax.random.key(0), *x.T, family=jaxrobust.Normal(), **mesh
    ),
}.items():
    np.testing.assert_allclose(sample(mesh=mesh).draws[name], sample().draws[name], atol=1e-4)
"""


@pytest.mark.slow
def test_draws_and_chains_share_out_over_two_processes():
    in_two_processes(lambda address, rank: ("-c", DRAWS, address, rank))
