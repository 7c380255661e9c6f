"""Pictures of a regression's errors: outlier weights, and their scale and shape."""

from typing import Any

import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics.rows import central, on_host
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression import predictive, scored
from jaxrobust.regression.families import is_free
from jaxrobust.regression.scored import row_labels
from jaxrobust_kernels.numerics.arrays import Array

_LEVELS = np.array([0.95, 0.8, 0.5])
_SIDE = 48


def outlier_weights(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """Each row's outlier weight. Up to five with under half of the median weight are named.

    The arguments are those of ``jaxrobust.outlier_weights``. Names come from a pandas index.
    Of a high-breakdown fit's weights, only those of rejected rows are named.
    """
    posterior = canvas.on_host(posterior)
    names, (x, y, scale_x) = row_labels(posterior, x, y), on_host(posterior, x, y, scale_x)
    weights = np.asarray(predictive.outlier_weights(posterior, x, y, scale_x=scale_x))
    ax, places, typical = canvas.panel(ax), np.arange(len(weights)), np.median(weights)
    # Rows are placed by their numbers where they have them, as after some were dropped.
    if names is not None and names.dtype.kind in "iu":
        places = np.asarray(names)
    if len(weights) <= 300:
        ax.vlines(places, weights, typical, color="0.85", lw=1, zorder=1)
    ax.axhline(typical, color="0.6", lw=0.8)
    marks.dots(ax, places, weights, [canvas.colour(0)])
    lowest = np.argsort(weights, stable=True)[: text.NUM_NAMED]
    marked = lowest[weights[lowest] < typical / 2]
    if scored.is_mm(posterior) or canvas.carrying(posterior):
        marked = np.flatnonzero(weights == 0)
    many = len(marked) > marks.MOST_DRAWN
    ax.plot(places[marked], weights[marked], "o", color=canvas.colour(1), ms=4.5, rasterized=many)
    top = 1.08 * weights.max() or 1
    ax.set_ylim(-0.03 * top, top)
    text.name(ax, "row", "weight", "Outlier weights", "the lower, the less a row counts")
    text.name_rows(ax, names, places, weights, marked)
    text.caveats(ax, posterior.status)
    return ax


def likelihood(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """Contours of the likelihood of scale and shape, beside those of their posterior.

    The likelihood is taken at the mean coefficients, and its contours bound likelihood-ratio
    regions. The posterior's are the densest regions of the logs of the draws. ``ax`` is two axes.
    """
    from scipy.ndimage import gaussian_filter

    posterior = canvas.on_host(posterior)
    rows = scored.checked_rows(posterior, *on_host(posterior, x, y, scale_x))
    family = posterior.model.family
    if not is_free(family):
        raise ValueError(
            "The fit has no shape to show: its errors are normal, or their shape fixed."
        )
    draws = np.log([rows.draws["scale"], rows.shape])
    low, high = np.quantile(draws, [0.01, 0.985], axis=1)
    low, high = low - 0.4 * (high - low) - 1e-6, high + 0.4 * (high - low) + 1e-6
    low[1] = max(low[1], np.log(max(posterior.model.shape_min, 1e-3)))
    high[1] = min(high[1], np.log(posterior.model.shape_max))
    scales, shapes = np.exp(np.linspace(low, high, _SIDE).T)
    heights = _log_likelihood(rows, family.law, *np.meshgrid(scales, shapes))
    drops = np.clip(heights - heights.max(), -50, 0)

    half = (high - low) / (_SIDE - 1) / 2
    counts = np.histogram2d(draws[0], draws[1], _SIDE, np.c_[low - half, high + half])[0].T
    density = gaussian_filter(counts, 1.5)
    order = np.argsort(-density, axis=None)
    held = np.cumsum(counts.ravel()[order]) / draws.shape[1]
    floors = density.ravel()[order][np.searchsorted(held, _LEVELS).clip(max=len(held) - 1)]

    axes = canvas.panels(ax, 2, (4.4, 4))
    peak = np.unravel_index(heights.argmax(), heights.shape)
    best = "maximum in view" if peak[0] == _SIDE - 1 else "maximum"
    pictures = [
        ("Likelihood", drops, np.log1p(-_LEVELS), (scales[peak[1]], shapes[peak[0]]), best),
        ("Posterior", density, floors, np.exp(np.median(draws, axis=1)), "median"),
    ]
    for i, (panel, (title, surface, levels, mark, what)) in enumerate(
        zip(axes, pictures, strict=True)
    ):
        tint, entries = canvas.colour(1 - i), []
        for level, floor, alpha in zip(_LEVELS, levels, (0.15, 0.3, 0.5), strict=True):
            filled = panel.contourf(
                scales, shapes, surface, [floor, np.inf], colors=tint, alpha=alpha
            )
            entries.append((filled.legend_elements()[0][0], f"{text.percent(level)} region"))
        entries.append((panel.plot(*mark, "k+", ms=9, clip_on=False)[0], what))
        canvas.logarithmic(panel.yaxis)
        panel.locator_params("x", nbins=5)
        text.name(panel, "scale", family.shape_name, title)
        text.legend(panel, entries[::-1], loc=None)
    text.caveats(axes[1], posterior.status)
    return axes


def _log_likelihood(rows: scored.ScoredRows, law: str, scales: Array, shapes: Array) -> Array:
    """The log likelihood on a grid, at the central coefficients."""
    draws = {
        name: np.repeat(a[None], scales.size, axis=0) for name, a in central(rows.draws).items()
    }
    grid = rows._replace(draws={**draws, "scale": scales.ravel()}, shape=shapes.ravel())
    total = np.zeros(scales.size)
    with np.errstate(all="ignore"):
        for index in np.array_split(np.arange(len(rows.y)), 1 + len(rows.y) // 1000):
            total += np.asarray(predictive.pointwise(grid, law, index), np.float64).sum(axis=0)
    return np.nan_to_num(total, nan=-1e300, neginf=-1e300).reshape(scales.shape)
