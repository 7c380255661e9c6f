"""What the pictures share: axes, colours, limits, and text that is never read as mathtext."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import Posterior, plain
from jaxrobust.core.status import Status
from jaxrobust_kernels.numerics.arrays import Array

Axes = Any
"""Matplotlib's axes, or an array of them for a picture with several panels."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
MAX_LEGEND, MAX_PANELS = 14, 24
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def colour(i: int) -> str:
    """The colour of series number ``i``."""
    return _COLOURS[i % len(_COLOURS)]


def panels(ax: Axes, count: int, size: tuple[float, float], columns: int = 3) -> Axes:
    """A vector of ``count`` axes: the given ones, or new ones of ``size`` inches each."""
    if ax is not None:
        if len(given := np.ravel(np.asarray(ax, object))) != count:
            raise ValueError(f"This picture has {count} panels, but ax holds {len(given)} axes.")
        return given
    from matplotlib import pyplot

    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    made = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for axes in made:
        axes.spines[["top", "right"]].set_visible(False)
    return np.array(made, object)


def first_panels(ax: Axes, count: int, size: tuple[float, float], columns: int) -> Axes:
    """The same for ``count`` quantities, of which a new figure shows only the first."""
    if ax is not None or count <= MAX_PANELS:
        return panels(ax, count, size, columns)
    axes = panels(None, MAX_PANELS, size, columns)
    axes[0].figure.suptitle(f"The first {MAX_PANELS} of {count} quantities")
    return axes


def panel(ax: Axes) -> Axes:
    """The given axes, or new ones."""
    return panels(ax, 1, (6.4, 4.4))[0]


def on_host(posterior: Any) -> Posterior:
    """One concrete posterior with finite draws, in NumPy."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not {type(posterior).__name__}.")
    if is_traced(posterior) or posterior.status.ndim > 1:
        raise ValueError("A picture needs one untraced posterior, not a batch or a tracer.")
    if not all(np.isfinite(a).all() for a in jax.tree.leaves(posterior.draws)):
        raise ValueError("Some draws are not finite, so there is no picture; see the summary.")
    return jax.device_get(posterior)


def carrying(posterior: Posterior) -> ResistantFit | None:
    """The resistant fit, if bad leverage points carry the posterior."""
    found = model_of(posterior).resistant_fit()
    return found if found is not None and found.carried else None


def fetched(*data: Any) -> list[Any]:
    """Data with JAX arrays turned into NumPy, and frames left as they are."""
    return [np.asarray(a) if isinstance(a, jax.Array) else a for a in data]


def short(text: str, width: int = 50) -> str:
    """``text`` without control characters, in lines that fit a picture."""
    return "\n".join(textwrap.wrap(plain(text), width, max_lines=3, placeholder="…"))


def name(ax: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Label the axes."""
    ax.set_xlabel(short(x, 70), **TEXT)
    ax.set_ylabel(short(y), **TEXT)
    ax.set_title(short(title, 60), loc="left", fontsize="medium", **TEXT)


def legend(ax: Axes, entries: Iterable[tuple[Any, str]], **options: Any) -> None:
    """A legend of ``(artist, text)`` pairs, unless they are too many to tell apart."""
    artists, texts = zip(*entries, strict=True)
    if len(texts) <= MAX_LEGEND:
        # Matplotlib may skip a label that starts with an underscore, so the texts go in after.
        box = ax.legend(artists, ["-"] * len(texts), fontsize="small", edgecolor="none", **options)
        for shown, text in zip(box.get_texts(), texts, strict=True):
            shown.set(text=short(text, 40), **TEXT)


def dots(ax: Axes, x: Array, y: Array, tint: str = "0.3", total: int | None = None) -> Any:
    """Rows as dots, which shrink and fade when there are many."""
    total = total or len(x)
    size, alpha = np.clip(60 / total**0.5, 1, 4), np.clip(12 / total**0.5, 0.15, 0.6)
    style = {"ms": size, "alpha": alpha, "mew": 0, "rasterized": total > 5000}
    return ax.plot(x, y, "o", color=tint, **style)[0]


def extent(values: Array, *kept: Array) -> tuple[float, float]:
    """A range that holds ``kept`` and all ``values`` but those that would crush the rest."""
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    reach = 4 * (high - low) or math.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    everything = np.concatenate([np.ravel(a) for a in (near, *kept)])
    return float(everything.min()), float(everything.max())


def frame(ax: Axes, x: Array, y: Array, kept_x: Array, kept_y: Array) -> int:
    """Zoom in if some rows are remote, and return how many that hides."""
    hidden = np.zeros(len(x), bool)
    for values, kept, limit in (x, kept_x, ax.set_xlim), (y, kept_y, ax.set_ylim):
        low, high = extent(values, kept)
        margin = 0.05 * (high - low)
        if (outside := (values < low - margin) | (values > high + margin)).any():
            limit(low - margin, high + margin)
            hidden |= outside
    return int(hidden.sum())


def beyond_view(values: Array, limits: tuple[float, float]) -> Array:
    """``values``, with infinite ones just outside the ``limits`` of an axis."""
    low, high = sorted(limits)
    return np.nan_to_num(values, nan=np.nan, neginf=2 * low - high, posinf=2 * high - low)


def caveats(
    ax: Axes,
    status: Array | list[Array],
    hidden: int = 0,
    noun: str = "draws",
    unbounded: Sequence[str] = (),
) -> None:
    """Say, above the axes, what a reader cannot see: failures, rows out of view, infinite ends."""
    status, notes = np.ravel(status), []
    if (failed := status[status != Status.OK]).size:
        notes.append(f"{failed.size} of {status.size} {noun} failed: {Status(failed.max()).name}")
    if hidden:
        notes.append(f"{hidden} remote {'row is' if hidden == 1 else 'rows are'} out of view")
    if unbounded:
        notes.append(f"too few rows to bound {short(', '.join(unbounded), 60)}")
    remark(ax, notes)


def remark(ax: Axes, notes: Sequence[str]) -> None:
    """Write ``notes`` in red above the axes."""
    if notes:
        lift = 8 + 13 * len(ax.get_title("left").splitlines())
        place = {"xycoords": "axes fraction", "textcoords": "offset points"}
        ax.annotate("; ".join(notes), (0, 1), (0, lift), color="firebrick", size="small", **place)


def logarithmic(axis: Any) -> None:
    """Give an x or y axis a log scale, with ticks that read as ordinary numbers."""
    from matplotlib import ticker

    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 1000 * low else (1,)
    axis.set_major_locator(
        ticker.LogLocator(subs=steps) if high > 8 * low else ticker.AutoLocator()
    )
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def percent(level: float) -> str:
    """0.95 as "95%"."""
    return f"{100 * level:.10g}%"
