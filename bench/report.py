"""Run the tests and benchmarks on a GPU, and write one report: python bench/report.py"""

import argparse
import contextlib
import datetime
import importlib.metadata
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = f"-m pytest -q -n {min(os.cpu_count(), 8)} --tb=short --continue-on-collection-errors"
ANSWERS = (
    "tests/kernels/test_plans.py tests/location/test_reference.py::test_float32 "
    "tests/regression/test_exactness.py::test_reference_posteriors "
    "-k 'not reference_posteriors or school_linear'"
)
_COMMANDS = {
    "answers": f"{PYTEST} -m '' {ANSWERS}",
    "headlines": "bench/headlines.py",
    "ceilings": "bench/ceilings.py",
    "medians": "bench/medians.py --part speed",
    "medians-cold": "bench/medians.py --part cold",
    "estimates": "bench/estimates.py",
    "tests": f"{PYTEST} --dist loadfile",
    "studies": "bench/studies.py",
    "quantile-regression": "bench/quantile_regression.py --part all",
    "regression": "bench/regression.py",
    "leverage": "bench/leverage.py",
    "slow-tests": f"{PYTEST} -m slow",
}
STEPS = {name: shlex.split(command) for name, command in _COMMANDS.items()}
QUICK = {"answers": 0.5, "headlines": 1}  # The share of the time by which each must have ended.
QUICK_MINUTES, STEP_MINUTES = 9.5, 90
PACKAGES = "jax jaxlib numpyro numpy optax h5netcdf openpyxl arviz arviz-stats polars geomad"
DEVICES = """import jax
print("device", jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind)"""


def environment():
    """The checkout comes first on the path, so it need not be installed."""
    path = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Processes share the GPU.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
    }


def run(arguments, minutes):
    """A Python command's outcome in words, and its output. It leaves no process behind."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=ROOT, env=environment(), process_group=0, **streams)
        try:
            code = child.wait(60 * minutes)
            outcome = f"FAILED with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"STOPPED at the limit of {minutes:.3g} minutes"
        except KeyboardInterrupt:
            outcome = "INTERRUPTED"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        log.seek(0)
        return outcome, log.read()


def version(package):
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def section(name, arguments, outcome, output):
    fence = "`" + max("``", *re.findall("`+", output), "", key=len)
    command = shlex.join(["python", *arguments])
    return f"\n## {name}: {outcome}\n\n{fence}text\n$ {command}\n{output.rstrip()}\n{fence}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"from {', '.join(STEPS)}; by default all")
    parser.add_argument("--out", type=Path, default="report.md", help="the report is appended here")
    parser.add_argument("--quick", action="store_true", help=f"only {' and '.join(QUICK)}")
    parser.add_argument(
        "--minutes", type=float, help="the limit for each step, or for all if quick"
    )
    parser.add_argument("--platform", default="gpu", help="that JAX must choose: gpu, tpu or cpu")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; choose from {', '.join(STEPS)}")
    if options.quick and options.steps:
        parser.error("--quick chooses its own steps")
    began, minutes = (
        time.monotonic(),
        options.minutes or (QUICK_MINUTES if options.quick else STEP_MINUTES),
    )

    # JAX falls back to the CPU by itself, and those figures must not pass for a GPU's.
    outcome, output = run(["-c", DEVICES], 5)
    if outcome != "passed":
        return f"{output}\nJAX did not start."
    platform, count, kind = re.search(r"^device (\S+) (\d+) (.*)", output, re.M).groups()
    if platform != options.platform:
        return (
            f"JAX runs on {platform}, not {options.platform}. For an NVIDIA GPU, install "
            f'".[cuda]"; to report on this device, pass --platform {platform}.'
        )

    outcomes = []
    with options.out.open("a", encoding="utf-8", buffering=1) as report:
        report.write(
            f"\n# {count} x {kind}, {os.cpu_count()} cores, {datetime.date.today()}\n\n"
            f"Python {sys.version.split()[0]}, {', '.join(map(version, PACKAGES.split()))}.\n"
            f"JAXROBUST_PLAN is {os.environ.get('JAXROBUST_PLAN') or 'unset'}.\n"
        )
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                signal.signal(number, signal.default_int_handler)
        for name in QUICK if options.quick else options.steps or STEPS:
            arguments, start = STEPS[name], time.monotonic()
            limit = QUICK[name] * minutes - (start - began) / 60 if options.quick else minutes
            outcome, output = run(arguments, limit)
            timed = f"{outcome} ({time.monotonic() - start:.0f} s)"
            report.write(section(name, arguments, timed, output))
            print(f"{name}: {timed}", flush=True)
            outcomes.append(outcome)
            if outcome == "INTERRUPTED":
                break
    print(f"The report is in {options.out}.")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
