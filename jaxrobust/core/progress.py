"""A progress bar for long loops, on a terminal's standard error."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Generator, Sequence
from typing import TypeVar

VARIABLE = "JAXROBUST_PROGRESS"
ERASE_LINE = "\r\x1b[K"

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_BARS = 0.1
_BAR_WIDTH = 30

T = TypeVar("T")

_showing = False


def is_wanted() -> bool:
    """Whether standard error is a terminal that can redraw a line, and the user has not said no."""
    try:
        terminal = sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False
    return terminal and os.environ.get("TERM") != "dumb" and os.environ.get(VARIABLE) != "0"


def is_showing() -> bool:
    """Whether a bar is on the terminal's last line."""
    return _showing


def steps(
    items: Sequence[T], description: str, costs: Sequence[float] | None = None
) -> Generator[T, None, None]:
    """Yield ``items``, and show progress and time left once the loop has lasted a few seconds.

    The caller must wait for each step's result. Nested loops take turns on one line, and nothing
    is shown under ``jit``. ``costs`` are the steps' relative sizes, if those differ.
    """
    if len(items) < 2 or not is_wanted():
        yield from items
        return
    from jaxrobust.core.backend import is_tracing  # The command writes notes before it loads JAX.

    done = list(itertools.accumulate(costs or [1.0] * len(items)))
    due, first_ended, shown = time.monotonic() + _QUIET_SECONDS, 0.0, False
    try:
        for i, item in enumerate(items):
            yield item
            now = time.monotonic()
            first_ended = first_ended if i else now
            if now >= due and i + 1 < len(items) and not is_tracing():
                # The first step may have compiled, so it says nothing of the pace.
                timed, left = done[i] - done[0], done[-1] - done[i]
                seconds = (now - first_ended) * left / timed if timed else None
                due, shown = now + _SECONDS_BETWEEN_BARS, True
                _write(_line(description, done[i] / done[-1], seconds))
    finally:
        if shown:
            _write("")


def time_left(seconds: float) -> str:
    """Such as "about 3:05 left", or "about 1:00:20 left"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"about {f'{hours}:{minutes:02}' if hours else minutes}:{seconds:02} left"


def _line(description: str, share: float, seconds: float | None) -> str:
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table

    console = Console(stderr=True, markup=False, highlight=False)
    table = Table.grid(*(Column(no_wrap=True, overflow="crop") for _ in range(3)), padding=(0, 1))
    figures = f"{share:.0%}" if seconds is None else f"{share:.0%}, {time_left(seconds)}"
    room = min(_BAR_WIDTH, max(1, console.width - len(description) - len(figures) - 3))
    table.add_row(description, ProgressBar(1.0, share, room), figures)
    with console.capture() as text:
        console.print(table)
    return text.get().rstrip("\n")


def _write(line: str) -> None:
    """Replace the last line. rich's ``Live`` would leave the cursor hidden if a signal ended us."""
    global _showing
    _showing = bool(line)
    with contextlib.suppress(OSError, ValueError):  # A terminal that has gone must not end the job.
        print(ERASE_LINE + line, end="", file=sys.stderr, flush=True)
