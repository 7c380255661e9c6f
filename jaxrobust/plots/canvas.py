"""What the pictures share: axes and the room in them, colours and limits."""

import math
import weakref
from typing import Any

import jax
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import model_of
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import Posterior
from jaxrobust_kernels.numerics.arrays import Array

Axes = Any
"""Matplotlib's axes, or an array of them for a picture with several panels."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
MAX_PANELS = 24
_OURS: weakref.WeakSet[Any] = weakref.WeakSet()  # Figures made here, which may grow.
_TAKEN: weakref.WeakKeyDictionary[Any, Array] = weakref.WeakKeyDictionary()
_MARGINS = 55, 50  # The points of a panel that its ticks and labels usually take.


def colour(i: int) -> str:
    """The colour of series number ``i``."""
    return _COLOURS[i % len(_COLOURS)]


def colours(count: int) -> list[str]:
    """Those of ordered series, such as levels. If they are many, they go along one scale."""
    from matplotlib import colormaps, colors

    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    return [colors.to_hex(a) for a in colormaps["viridis"](np.linspace(0, 0.9, count))]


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
    _OURS.add(figure)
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


def room(ax: Axes) -> tuple[float, float]:
    """About how many points wide and high the axes will be, once they are laid out."""
    size = ax.bbox.size * 72 / ax.figure.dpi
    if _is_laid_out(ax):
        spec = ax.get_subplotspec()
        shares = np.divide([len(spec.colspan), len(spec.rowspan)], spec.get_geometry()[1::-1])
        cell = shares * ax.figure.bbox.size * 72 / ax.figure.dpi - _MARGINS
        size = np.maximum(np.minimum(size * 1.1, cell) - _TAKEN.get(ax, 0), size / 3)
    return float(size[0]), float(size[1])


def _is_laid_out(ax: Axes) -> bool:
    return ax.figure.figure.get_layout_engine() is not None and ax.get_subplotspec() is not None


def give_up(ax: Axes, left: float = 0, below: float = 0) -> None:
    """Make way for so many points of labels beside the axes."""
    figure, taken = ax.figure, np.array([left, below])
    if below and figure in _OURS and len(figure.axes) == 1:
        figure.set_figheight(figure.get_figheight() + below / 72)
    if _is_laid_out(ax):
        _TAKEN[ax] = _TAKEN.get(ax, 0) + taken
    else:
        box = ax.get_position()
        shift = np.minimum(taken * figure.dpi / 72 / figure.bbox.size, 0.6 * box.size)
        ax.set_position([*(box.p0 + shift), *(box.size - shift)])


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


def extent(values: Array, *kept: Array) -> tuple[float, float]:
    """A range that holds ``kept`` and all ``values`` but those that would crush the rest."""
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    reach = 4 * (high - low) or math.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    everything = np.concatenate([np.ravel(a) for a in (near, *kept)])
    return float(everything.min()), float(everything.max())


def beyond_view(values: Array, limits: tuple[float, float]) -> Array:
    """``values``, with infinite ones just outside the ``limits`` of an axis."""
    low, high = sorted(limits)
    return np.nan_to_num(values, nan=np.nan, neginf=2 * low - high, posinf=2 * high - low)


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
