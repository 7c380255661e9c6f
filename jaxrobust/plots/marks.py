"""Dots that stay visible however many they are, and curves and bands that stay apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrobust.diagnostics.variables import Variable
from jaxrobust.formulas import times
from jaxrobust.plots import canvas, text
from jaxrobust.plots.canvas import Axes
from jaxrobust_kernels.numerics.arrays import Array

MOST_FILLED = 2  # More bands than this are outlined, since their fills would blur together.
MOST_DRAWN = 5000  # More rows than this are thinned where they are crowded.
_CELLS, _CROWD = 80, 3  # A cell of that grid loses none of its dots, up to so many.
_LAYER = 500  # Groups take turns after so many dots, so that the last does not hide the rest.
_OPACITIES = 0.35, 0.15  # Of a band, and of a wide one.
_MARKERS = "v", "o", "^"  # Of rows censored from below, of exact ones, and from above.


def dots(
    ax: Axes,
    x: Array,
    y: Array,
    tints: Sequence[str] = ("0.25",),
    members: Array | int = 0,
    censored: Array | int = 0,
) -> None:
    """Rows as dots in the tint of their group. A censored one is a triangle that points beyond."""
    x, y, members, censored = np.broadcast_arrays(x, y, members, censored)
    n = max(len(x), 1)
    size, alpha = np.clip(18 / n**0.25, 2.4, 4.5), np.clip(3 / n**0.25, 0.4, 0.7)
    style = {"alpha": alpha, "mew": 0, "zorder": 1.5, "rasterized": n > MOST_DRAWN}
    shown = np.arange(len(x)) if n <= MOST_DRAWN else _thinned(x, y)
    count = 1 + len(shown) // _LAYER if 1 < len(np.unique(members)) <= text.MAX_LEGEND else 1
    for layer in (shown[i::count] for i in range(count)):
        for group, side in np.unique(np.c_[members[layer], censored[layer]], axis=0):
            own = layer[(members[layer] == group) & (censored[layer] == side)]
            ms = size * (1.5 if side else 1)
            ax.plot(x[own], y[own], _MARKERS[side + 1], color=tints[group], ms=ms, **style)


def _thinned(x: Array, y: Array) -> Array:
    """The rows to draw. A crowded cell keeps about the root of its number, so density shows."""
    cells = np.zeros(len(x), int)
    for values in x, y:
        edges = np.linspace(*canvas.extent(values), _CELLS)
        cells = cells * (_CELLS + 1) + np.searchsorted(edges, values)
    chances = np.sqrt(_CROWD / np.bincount(cells)[cells])
    kept = np.random.default_rng(0).uniform(size=len(x)) < chances
    kept[[x.argmin(), x.argmax(), y.argmin(), y.argmax()]] = True
    return np.flatnonzero(kept)


def key(tint: str, marker: str = "o", linestyle: Any = "", **style: Any) -> Any:
    """What stands for dots, or for a kind of line, in a legend."""
    from matplotlib.lines import Line2D

    return Line2D([], [], color=tint, marker=marker, linestyle=linestyle, ms=4.5, **style)


def censored_keys(censored: Array) -> list[tuple[Any, str]]:
    """The legend's entries for any censored rows."""
    sides = {-1: "censored: this or less", 1: "censored: this or more"}
    return [(key("0.25", _MARKERS[a + 1]), b) for a, b in sides.items() if (censored == a).any()]


def curve(ax: Axes, x: Array, y: Array, tint: str, **style: Any) -> Any:
    """A line with a white rim, which sets it off from dots."""
    from matplotlib.patheffects import withStroke

    (line,) = ax.plot(x, y, color=tint, **style)
    line.set_path_effects([withStroke(linewidth=line.get_lw() + 1.2, foreground="w", alpha=0.8)])
    return line


def band(ax: Axes, x: Array, ends: Array, tint: str, count: int = 1, wide: bool = False) -> None:
    """One of ``count`` bands. A ``wide`` one is paler, or dashed, and lies under the dots."""
    alpha = _OPACITIES[wide]
    if count > MOST_FILLED:
        alpha = 0 if wide else alpha / count
        ax.plot(x, ends.T, "--" if wide else "-", color=tint, lw=0.9 if wide else 0.6)
    if alpha:
        ax.fill_between(x, *ends, color=tint, alpha=alpha, lw=0, zorder=1 if wide else 1.8)


def band_key(tint: str, count: int = 1, wide: bool = False) -> Any:
    """What stands for such bands in a legend."""
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    if count <= MOST_FILLED:
        return Patch(color=tint, alpha=_OPACITIES[wide], lw=0)
    return Patch(fc=to_rgba(tint, 0 if wide else 0.1), ec=tint, lw=0.7, ls="--" if wide else "-")


def frame(ax: Axes, x: Array, y: Array, kept_x: Array, kept_y: Array, zoom: bool = False) -> int:
    """Zoom in if some rows are remote, or on ``zoom``. Mark those at the edge, and count them."""
    sides, places = [], []
    for values, kept, limit in (x, kept_x, ax.set_xlim), (y, kept_y, ax.set_ylim):
        low, high = canvas.extent(values, kept)
        margin = 0.05 * (high - low)
        sides.append((values < low - margin, values > high + margin))
        places.append(np.clip(values, low - 0.7 * margin, high + 0.7 * margin))
        if np.any(sides[-1]) or (zoom and margin):
            limit(low - margin, high + margin)
    hidden = np.zeros(len(x), bool)
    for marker, own in zip("<>v^", (*sides[0], *sides[1]), strict=True):
        if (own := own & ~hidden).any():
            style = {"ms": 5, "mfc": "none", "mew": 0.8, "rasterized": own.sum() > MOST_DRAWN}
            at = places[0][own], places[1][own]
            ax.plot(*at, marker, color="firebrick", scalex=False, scaley=False, **style)
            hidden |= own
    return int(hidden.sum())


def across(ax: Axes, variable: Variable) -> Array:
    """Set up the x axis for a variable, and give each row's place. Categories are jittered."""
    from matplotlib import dates

    if variable.levels is not None:
        text.categories_across(ax, variable.levels)
        return variable.values + np.random.default_rng(0).uniform(-0.25, 0.25, len(variable.values))
    if variable.time != times.DATES:
        ax.locator_params("x", nbins=_num_ticks(ax))
        return variable.values
    ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return variable.values + dates.date2num(np.datetime64("1970-01-01"))


def always_shown(variable: Variable) -> Array:
    """The places on such an axis that stay in view: no category is remote, however rare."""
    return np.zeros(0) if variable.levels is None else np.array([-0.4, len(variable.levels) - 0.6])


def _num_ticks(ax: Axes) -> int:
    return int(np.clip(canvas.room(ax)[0] // 50, 3, 9))


def axis_name(variable: Variable) -> str:
    """The label of such an axis."""
    return variable.name + ", in days" * (variable.time == times.DURATIONS)


def bars(count: int) -> Array:
    """The ends of a bar at each category, with gaps between. Repeat each height three times."""
    return (np.arange(count)[:, None] + [-0.35, 0.35, np.nan]).ravel()


def endless(ax: Axes, x: Array, ends: Array, tint: str, count: int = 1) -> None:
    """The stretches of a band that have an infinite end, out to the edge of the final view."""
    limits = ax.get_ylim()
    # One more point on either side closes the gap to the finite stretches.
    where = np.convolve(np.isinf(ends).any(axis=0), [1, 1, 1])[1:-1] > 0
    ends = canvas.beyond_view(ends, limits)
    ax.fill_between(x, *ends, where=where, color=tint, alpha=_OPACITIES[1] / count, lw=0)
    ax.set_ylim(limits)
