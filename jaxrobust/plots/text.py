"""Labels that fit their axes and keep clear of each other. None is ever read as mathtext."""

import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrobust.core.results import plain
from jaxrobust.core.status import Status
from jaxrobust.plots import canvas
from jaxrobust.plots.canvas import Axes
from jaxrobust_kernels.numerics.arrays import Array

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_LEGEND, NUM_NAMED = 14, 5
_LINE = 1.25  # The height of a line, in font sizes.
_SLACK = 1.06  # Hinting makes glyphs wider than their outlines.
_LONGEST = 600  # Characters. No label has room for more.
_SHORTEST = 8  # Characters that a piece of a label needs, on average, to be worth keeping.
_MOST_COVERED = 0.125  # The share of its axes that a legend within them may take.
_HANDLE = 5  # A legend's column is wider than its text by so many font sizes.
_MOST_TICK_ROOM = 0.42  # The share of the axes that names along the y axis may take.
_NUM_AVOIDED = 1000  # Dots that names of rows try to leave in view.


def _points(size: str) -> float:
    from matplotlib.font_manager import FontProperties

    return float(FontProperties(size=size).get_size_in_points())


def width(text: str, size: str = "medium") -> float:
    """That of the longest line, in points."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font, measure = FontProperties(size=size), text_to_path.get_text_width_height_descent
    with warnings.catch_warnings():  # Drawing will tell of any glyph that the font lacks.
        warnings.simplefilter("ignore", UserWarning)
        return _SLACK * max(float(measure(line, font, False)[0]) for line in text.split("\n"))


def wrapped(text: str, room: float, size: str = "medium", max_lines: int = 3) -> str:
    """``text`` without control characters, in lines of ``room`` points.

    What has no room is cut from the middle, since labels often differ only at their ends.
    """
    text = plain(text)
    if (whole := width(text[:_LONGEST], size)) <= room and len(text) <= _LONGEST:
        return text
    columns = max(int(min(len(text), _LONGEST) * room / whole), 3)
    while True:
        keep = min(len(text), columns * max_lines)
        while len(lines := textwrap.wrap(_cut(text, keep), columns)) > max_lines:
            keep -= 1
        if columns == 3 or width(result := "\n".join(lines), size) <= room:
            return "\n".join(lines) if columns == 3 else result
        columns -= 1


def _cut(text: str, keep: int) -> str:
    """About ``keep`` characters: both ends of each piece of a label like ``coef[g[T.north]]``."""
    if keep >= len(text):
        return text
    pieces = re.split(r"(?<=[\[:])", text)
    pieces = pieces if len(pieces) * _SHORTEST <= keep else [text]
    lengths, limits = np.array([len(a) for a in pieces]), np.arange(keep + 1)
    most = int(limits[np.minimum(lengths, limits[:, None]).sum(axis=1) <= keep].max())
    head, tail = most // 2, (most - 1) // 2
    return "".join(
        a if len(a) <= most else f"{a[:head].rstrip()}…{a[len(a) - tail :].lstrip()}"
        for a in pieces
    )


def name(
    ax: Axes, x: str = "", y: str = "", title: str = "", detail: str = "", joint: str = ": "
) -> None:
    """Label the axes. A title's ``detail`` follows it, on a line of its own if need be."""
    across, up = canvas.room(ax)
    ax.set_xlabel(wrapped(x, across, max_lines=2), **LITERAL)
    ax.set_ylabel(wrapped(y, up, max_lines=2), **LITERAL)
    whole, size = joint.join(plain(part) for part in (title, detail) if part), "medium"
    if width(whole[:_LONGEST]) > across:
        size = "small"
        whole = "\n".join(wrapped(part, across, size, 4) for part in (title, detail) if part)
    ax.set_title(whole, loc="left", fontsize=size, **LITERAL)


def categories_across(ax: Axes, labels: Sequence[str]) -> None:
    """Name the categories at 0, 1, ... on the x axis: upright if they are crowded."""
    ax.set_xlim(-0.6, max(len(labels) - 0.4, 1.4))
    across, up = canvas.room(ax)
    slot = across / np.ptp(ax.get_xlim())
    words = (word for label in labels for word in plain(label[:_LONGEST]).split())
    if width(max(words, key=len, default=""), "small") < 0.95 * slot:
        shown = [wrapped(label, 0.95 * slot, "small", 4) for label in labels]
        ax.set_xticks(range(len(labels)), shown, size="small", **LITERAL)
    else:
        ax.set_xticks(*_stacked(labels, slot, 0.35 * up), size="small", rotation=90, **LITERAL)


def categories_down(ax: Axes, labels: Sequence[str]) -> None:
    """Name the categories at 0, 1, ... on the y axis, from the top. Call it before ``name``."""
    ax.set_ylim(len(labels) - 0.45, -0.55)
    across, up = canvas.room(ax)
    places, shown = _stacked(labels, 0.9 * up / (len(labels) + 0.2), _MOST_TICK_ROOM * across)
    ax.set_yticks(places, shown, size="small", **LITERAL)
    canvas.give_up(ax, left=max(width(label, "small") for label in shown))


def _stacked(labels: Sequence[str], slot: float, room: float) -> tuple[range, list[str]]:
    """Labels whose lines lie side by side in slots. If even one line is too much, some go."""
    lines = slot / (_LINE * _points("small"))
    places = range(0, len(labels), math.ceil(1 / lines))
    return places, [wrapped(labels[i], room, "small", int(np.clip(lines, 1, 3))) for i in places]


def legend(
    ax: Axes,
    entries: Iterable[tuple[Any, str]],
    loc: str | None = "best",
    title: str | None = None,
) -> None:
    """A legend of ``(artist, text)`` pairs, unless they are too many to tell apart.

    One that would hide much of the picture, or has no ``loc``, goes below the labelled axes.
    """
    from matplotlib.transforms import offset_copy

    artists, texts = zip(*entries, strict=True)
    if len(texts) > MAX_LEGEND:
        return
    (across, up), em = canvas.room(ax), _points("small")
    shown = [wrapped(text, across - _HANDLE * em, "small", 2) for text in texts]
    heading = wrapped(title or "", across - em, "small", 2)
    column = max(width(text, "small") for text in shown) + _HANDLE * em
    area = max(column, width(heading, "small")) * (len(texts) + bool(title)) * 1.5 * em
    place: dict[str, Any] = {"loc": loc}
    if below := loc is None or area > _MOST_COVERED * across * up:
        depth = (ax.bbox.y0 - ax.xaxis.get_tightbbox().y0) * 72 / ax.figure.dpi
        anchor = offset_copy(ax.transAxes, ax.figure, y=-depth, units="points")
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": anchor}
        place["ncols"] = max(int(across // column), 1)
    # Matplotlib may skip a label that starts with an underscore, so the texts go in after.
    box = ax.legend(artists, ["-"] * len(texts), fontsize="small", edgecolor="none", **place)
    for label, text in zip(box.get_texts(), shown, strict=True):
        label.set(text=text, **LITERAL)
    box.set_alignment("left")
    box.set_title(heading, {"size": "small"})
    box.get_title().set(**LITERAL)
    if below:
        canvas.give_up(ax, below=box.get_window_extent().height * 72 / ax.figure.dpi + em)


def name_rows(ax: Axes, labels: Any, x: Array, y: Array, rows: Array) -> None:
    """Name the first few of ``rows``, each near its dot and clear of the rest.

    ``labels`` is a pandas index, positions, or None. The limits of the axes must be final.
    """
    ax.autoscale_view()
    size = 0.9 * np.array(canvas.room(ax))  # The layout may yet take a little.
    dots = (ax.transScale + ax.transLimits).transform(np.c_[x, y])
    special, others = rows[:_NUM_AVOIDED], dots[:: 1 + len(dots) // _NUM_AVOIDED]
    avoided = np.concatenate([dots[special], others])
    costs = np.r_[np.full(len(special), 30), np.full(len(others), min(300 / len(others), 3))]
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 25)] * 2), axis=-1).reshape(-1, 2)
    taken: list[tuple[Array, Array]] = []
    named = rows[:NUM_NAMED]
    for row, text in zip(named, _row_names(labels, named, 0.7 * size[0]), strict=True):
        half = (np.array([width(text, "small"), _LINE * _points("small")]) + 4) / size / 2
        centres = half + grid * (1 - 2 * half)
        gaps = np.maximum(abs(centres - dots[row]) - half, 0) * size
        cost = np.hypot(*gaps.T) / 8 + 0.1 * np.hypot(*(centres - dots[row]).T)
        cost += (abs(centres[:, None] - avoided) < half + 2 / size).all(axis=2) @ costs
        for centre, other in taken:
            cost += 1e6 * (abs(centres - centre) < half + other).all(axis=1)
        taken.append((centre := centres[cost.argmin()], half))
        nearest = np.clip((dots[row] - centre) / (2 * half) + 0.5, 0, 1)
        line = {"arrowstyle": "-", "color": "0.4", "lw": 0.5, "relpos": tuple(nearest)}
        ax.annotate(
            text,
            (x[row], y[row]),
            tuple(centre),
            textcoords="axes fraction",
            ha="center",
            va="center",
            size="small",
            bbox={"fc": "white", "alpha": 0.7, "lw": 0, "pad": 0.5},
            arrowprops=line,
            **LITERAL,
        )


def _row_names(labels: Any, rows: Array, room: float) -> list[str]:
    """One line for each. Long labels first lose the words at their ends that others share."""
    if labels is None or labels.dtype.kind in "iu":
        return [f"row {row if labels is None else labels[row]}" for row in rows]
    names = [plain(str(labels[row])) for row in (*rows, 0, -1)]
    if max(width(name[:_LONGEST], "small") for name in names) > room:
        words = [name.split(" ") for name in names]
        head = min(_num_shared(words), min(map(len, words)) - 1)
        tail = _num_shared([a[:head:-1] for a in words])
        names = [
            "…" * (head > 0) + " ".join(a[head : len(a) - tail]) + "…" * (tail > 0) for a in words
        ]
    return [wrapped(name, room, "small", 1) for name in names[: len(rows)]]


def _num_shared(words: list[list[str]]) -> int:
    """How many words all of the lists start with."""
    same = [len(set(column)) == 1 for column in zip(*words, strict=False)]
    return [*same, False].index(False)


def caveats(
    ax: Axes,
    status: Array | list[Array],
    hidden: int = 0,
    noun: str = "draws",
    unbounded: Sequence[str] = (),
    others: Sequence[str] = (),
) -> None:
    """Say, above the axes, what a reader cannot see: failures, rows out of view, infinite ends."""
    status, notes = np.ravel(status), []
    if (failed := status[status != Status.OK]).size:
        notes.append(f"{failed.size} of {status.size} {noun} failed: {Status(failed.max()).name}")
    if hidden:
        notes.append(f"{hidden} remote {'row is' if hidden == 1 else 'rows are'} out of view")
    if unbounded:
        notes.append(f"too few rows to bound {', '.join(unbounded)}")
    remark(ax, [*notes, *others])


def remark(ax: Axes, notes: Sequence[str]) -> None:
    """Write ``notes`` in red above the axes and their title."""
    from matplotlib.text import Text

    if not notes:
        return
    under: Any = "axes fraction"
    title, lift = ax.get_title("left"), 3 + _LINE * _points("medium")
    for child in ax.get_children() if title else ():
        if isinstance(child, Text) and child.get_text() == title:
            under, lift = child, 3
    text = wrapped("; ".join(notes), canvas.room(ax)[0], "small", 4)
    place = {"xycoords": under, "textcoords": "offset points", "va": "bottom"}
    ax.annotate(text, (0, 1), (0, lift), color="firebrick", size="small", **place, **LITERAL)


def percent(level: float) -> str:
    """0.95 as "95%"."""
    return f"{100 * level:.10g}%"
