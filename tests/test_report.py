"""The command that runs the tests and benchmarks on a device, and reports them."""

import importlib.util
import signal
import sys
from pathlib import Path

import pytest


@pytest.fixture
def report(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location(
        "report", Path(__file__).parents[1] / "bench/report.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    scripts = {
        "fails": "print('``` half'); raise SystemExit(3)",
        "hangs": "import time; print('begun'); time.sleep(600)",
        "works": "import jaxrobust; print(jaxrobust.__name__)",
    }
    for name, script in scripts.items():
        (tmp_path / f"{name}.py").write_text(script)
    monkeypatch.setattr(module, "STEPS", {name: [str(tmp_path / f"{name}.py")] for name in scripts})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["report.py", *arguments])
        return module.main()

    run.module = module
    return run


def test_a_cpu_does_not_pass_for_a_gpu(report):
    assert "JAX runs on cpu, not gpu" in report()
    assert not Path("report.md").exists()


def test_failures_and_hangs_are_reported_and_later_steps_still_run(report):
    Path("report.md").write_text("earlier\n")
    assert report("--platform", "cpu", "--minutes", "0.05") == 1
    text = Path("report.md").read_text()
    assert text.startswith("earlier\n")
    for part in ("fails: FAILED with status 3", "\n````text", "hangs: STOPPED", "\nbegun\n"):
        assert part in text
    assert "works: passed" in text
    assert "\njaxrobust\n" in text


def test_a_quick_report_shares_one_limit_among_its_steps(report, monkeypatch):
    module = report.module
    monkeypatch.setattr(module, "QUICK", {"hangs": 0.5, "works": 1})
    limits = []

    def run(arguments, minutes):
        limits.append(minutes)
        return "passed", "device cpu 1 mock"

    monkeypatch.setattr(module, "run", run)
    assert report("--platform", "cpu", "--quick") == 0
    assert limits[1:] == pytest.approx([4.75, 9.5], abs=0.1)
    assert "fails" not in Path("report.md").read_text()
