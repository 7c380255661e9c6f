"""A full disk, a damaged file or a signal ends the command cleanly."""

import gc
import os
import re
import signal
import socket
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import matplotlib.font_manager
import pytest

import jaxrobust

STORED = Path(__file__).parents[1] / "reference" / "saved-format-1" / "median.nc"
DARWIN = resources.files(jaxrobust.datasets) / "darwin.csv"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX limits and signals")


@pytest.fixture
def launch(tmp_path):
    """Starts the command in an empty folder, with a cache of its own."""
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    env["XDG_CACHE_HOME"] = str(tmp_path)
    env["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Where the list of fonts is already.
    (folder := tmp_path / "work").mkdir()

    def start(*arguments, limit="unlimited"):
        shell = "sh", "-c", f'ulimit -f {limit} && exec "$@"', "sh"
        command = [*shell, sys.executable, "-m", "jaxrobust", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes)

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [("median", DARWIN, "--out", "fit.nc"), ("summary", STORED, "--plot", "fit.png")]
)
def test_a_full_disk_gives_one_line_and_leaves_nothing(launch, tmp_path, words):
    pytest.importorskip("h5netcdf")
    process = launch(*words, limit=20)
    last = re.split("Done in.*\n", process.communicate()[1])[-1].splitlines()
    assert (process.returncode, last) == (1, [f"Error: {words[-1]}: File too large."])
    assert not list((tmp_path / "work").iterdir())
    assert all(path.stat().st_size < 20 * 512 for path in (tmp_path / "jaxrobust").iterdir())


def test_a_damaged_file_gives_the_message_alone(tmp_path, monkeypatch):
    strays, whole = [], STORED.read_bytes()
    monkeypatch.setattr(sys, "unraisablehook", strays.append)
    at = whole.index(b"OHDR") + 12  # The root group's header, which has a checksum.
    (tmp_path / "fit.nc").write_bytes(whole[:at] + b"12345678" + whole[at + 8 :])
    with pytest.raises(ValueError, match="damaged"):
        jaxrobust.load(tmp_path / "fit.nc")
    gc.collect()
    assert not strays


@pytest.mark.slow
def test_a_truncated_cache_entry_is_replaced(launch, tmp_path):
    expected = launch("median", DARWIN).communicate()[0]
    entries = list((tmp_path / "jaxrobust").glob("*-cache"))
    for i, path in enumerate(entries):
        path.write_bytes(path.read_bytes()[: 100 * (i % 2)])
    times = []
    for _ in range(2):
        output, notes = launch("median", DARWIN).communicate()
        assert (output, "Warning" in notes) == (expected, False)
        assert min(path.stat().st_size for path in entries) > 100
        times.append([path.stat().st_mtime_ns for path in entries])
    assert times[0] == times[1]


@pytest.mark.slow
def test_sigterm_ends_a_distributed_study(launch, tmp_path):
    (tmp_path / "work" / "a.toml").write_text(
        'method = "mean"\nn = 8\nnum_replicates = 100000\nblock_size = 10'
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = "--coordinator", address, "--num-processes", 1, "--process-id", 0
    with launch("study", "a.toml", "--out", "out", *options) as process:
        try:
            while process.poll() is None and not any(tmp_path.glob("work/out/blocks/[0-9]*")):
                time.sleep(0.01)
            process.terminate()
            assert process.wait(10) == -signal.SIGTERM, process.stderr.read()
        finally:
            process.kill()
