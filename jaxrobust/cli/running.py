"""What surrounds every command: the compilation cache, notes, progress and errors."""

import contextlib
import glob
import io
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from jaxrobust.core import progress
from jaxrobust.core.text import plain

BAD_INPUT, FAILED_FIT, BAD_LEVERAGE = 1, 3, 4  # Typer ends with 2 for a wrong option.
MAX_CACHE_BYTES = 2**29

SECONDS_BETWEEN_LINES = 20
_CACHE_FAULT = r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'"
# The library's advice, in the command's words.
_OPTIONS = {
    "enable jax_enable_x64": "give --x64",
    "pass affine=True": "give --affine",
    "pass clusters=": "give --clusters ",
    "to sample_quantile_formula": "to quantreg",
    'sample_formula with method="mm"': "regress with --method mm",
    "Compare two values with between=(a, b)": "Leave out --contrast and predict at two values",
    "where= or by=": "--by",
    "prior= does": "--prior does",
    "in scale=": "in --scale",
    " with pandas.to_datetime": " such as 2020-01-31",
    "coef_prior": "--coef-prior",
    "num_warmup": "--warmup",
    "num_draws": "--draws",
}


def reworded(text: str) -> str:
    """A message of the library, with the names of options in place of its arguments."""
    for argument, option in _OPTIONS.items():
        text = text.replace(argument, option)
    text = re.sub(r"censored=\(None, ([^ )]+)\)", r"--censored-above \1", text)
    return re.sub(r"censored=\(([^ ,]+), None\)", r"--censored-below \1", text)


def note(text: str) -> None:
    """Write a line to standard error. Control characters are spelt out."""
    print(progress.ERASE_LINE * progress.is_wanted() + plain(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def guarded(*, reword: bool = True) -> Iterator[None]:
    """Run a command, so that a warning is one line, and bad input is one line and an exit.

    A command whose input uses the library's own names must not ``reword`` them.
    """
    say = reworded if reword else str

    def show(message: Any, *_: Any, **__: Any) -> None:
        fault = re.match(_CACHE_FAULT, str(message))
        if not (fault and _forget(fault[1])):
            note(f"Warning: {say(str(message))}")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (BrokenPipeError, typer.Exit):
            raise
        except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
            note(f"Error: {say(_describe(error))}")
            raise typer.Exit(BAD_INPUT) from None


@contextlib.contextmanager
def with_jax(x64: bool = False) -> Iterator[None]:
    """Load JAX, which takes seconds, within ``guarded``. Check what can be checked before."""
    import jax

    from jaxrobust.core.resistant import CARRIED
    from jaxrobust.core.results import ReliabilityWarning

    _keep_compilations()
    warnings.simplefilter("default", ReliabilityWarning)
    warnings.filterwarnings("always", _CACHE_FAULT)
    # Failed draws are reported once, as the error that ends the command. So is bad leverage.
    warnings.filterwarnings("ignore", CARRIED, ReliabilityWarning)
    warnings.filterwarnings("ignore", r"\d+ of \d+ draws are ", ReliabilityWarning)
    with jax.enable_x64() if x64 else contextlib.nullcontext():
        yield


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return " ".join(str(error).splitlines()) or "Out of memory."


def _keep_compilations() -> None:
    import jax

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        except (OSError, RuntimeError) as error:
            note(f"Compiled programs will not be kept: {_describe(error)}")


def _forget(program: str) -> bool:
    """Delete a program's cache entries, since one is damaged, and say whether there were any.

    JAX writes an entry in place, and never over another. It warns of a bad one before it compiles,
    so the same run stores a whole one.
    """
    import jax

    folder, removed = Path(jax.config.values["jax_compilation_cache_dir"]), False
    for path in folder.glob(f"{glob.escape(program)}-*-cache"):
        with contextlib.suppress(OSError):
            path.unlink()
            removed = True
    return removed


def cache_folder() -> Path:
    """The user's folder of compiled programs, cut to size. Whoever can write there can run code."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA", ""))
    if not base.is_absolute():
        base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    folder = base / "jaxrobust"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        status = folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"another user can write to {folder}; remove it.")
        folder.chmod(0o700)
    with contextlib.suppress(FileNotFoundError):  # Another run is cutting it too.
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        total = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            if (total := total + entries[path].st_size) > MAX_CACHE_BYTES:
                path.unlink()
    return folder


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """Name the device, and show the time pass. The block must not write files."""
    import jax

    device = jax.devices()[0].device_kind
    start, done, live = time.monotonic(), threading.Event(), progress.is_wanted()

    def tick() -> None:
        while not done.wait(1 if live else SECONDS_BETWEEN_LINES):
            line = f"Working, {time.monotonic() - start:.0f} s so far"
            if not progress.is_showing():
                print(line, end="\r" if live else "\n", file=sys.stderr, flush=True)

    note(f"{task} on {device}.")
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        with interruptible():
            yield
    finally:
        done.set()
        ticker.join()
    note(f"Done in {time.monotonic() - start:.1f} s.")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process at once; Python would wait for the compiled program."""
    ours = threading.current_thread() is threading.main_thread()
    if ours := ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
