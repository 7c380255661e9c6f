"""The progress bar, on a make-believe terminal and clock."""

import io
import re
import sys
import types

import jax
import pytest

from jaxrobust.core import progress


@pytest.fixture
def watch(monkeypatch):
    """Run steps that take the given seconds, and give the lines that were drawn."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv(progress.VARIABLE, raising=False)

    def loop(seconds, description="Job", **options):
        for each in progress.steps(seconds, description, **options):
            if isinstance(each, list):
                loop(each, "Part")
            else:
                clock.now += each

    def run(seconds, terminal=True, **options):
        screen = io.StringIO()
        screen.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stderr", screen)
        loop(seconds, **options)
        text = re.sub(r"\x1b\[[\d;]*m|[^\x00-\x7f]|-{2,}", "", screen.getvalue())
        return [" ".join(line.split()) for line in text.split(progress.ERASE_LINE)[1:]]

    return run


def test_time_left_leaves_out_the_first_step_and_the_bar_is_erased(watch):
    assert watch([100, 2000, 2000, 2000]) == [
        "Job 25%",
        "Job 50%, about 1:06:40 left",
        "Job 75%, about 33:20 left",
        "",
    ]
    assert watch([1, 3, 12], costs=[1, 3, 12]) == ["Job 25%, about 0:12 left", ""]


def test_nested_loops_take_turns(watch):
    assert watch([[1, 0.5], [3, 3], [1, 0.5]]) == ["Part 50%", "", "Job 67%, about 0:06 left", ""]


def test_silence(watch, monkeypatch):
    assert watch([0.1] * 10) == watch([9, 9], terminal=False) == []
    traced = []
    jax.eval_shape(lambda: traced.append(watch([9, 9])))
    assert traced == [[]]
    monkeypatch.setenv(progress.VARIABLE, "0")
    assert watch([9, 9]) == []


def test_an_error_erases_the_bar(watch):
    with pytest.raises(TypeError):
        watch([9, "wrong", 9])
    assert sys.stderr.getvalue().endswith(progress.ERASE_LINE)
    assert not progress.is_showing()
