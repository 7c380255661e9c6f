"""Pictures of a regression's errors: outlier weights, residuals, and their scale and shape."""

from typing import Any

import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.plots import canvas
from jaxrobust.plots.canvas import Axes
from jaxrobust.plots.laws import NAMES, standard_law
from jaxrobust.regression import predictive
from jaxrobust.regression.families import is_free
from jaxrobust_kernels.numerics.arrays import Array

_LEVELS = np.array([0.95, 0.8, 0.5])
_SIDE = 48
_NUM_NAMED = 5


def _rows(posterior: Posterior, x: Any, y: Any, scale_x: Any) -> predictive.ScoredRows:
    return predictive.checked_rows(posterior, *canvas.fetched(x, y, scale_x))


def outlier_weights(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """Each row's outlier weight. Up to five with under half of the median weight are named.

    The arguments are those of ``jaxrobust.outlier_weights``. Names come from a pandas index.
    Of a high-breakdown fit's weights, only those of rejected rows are named.
    """
    posterior = canvas.on_host(posterior)
    weights = np.asarray(predictive.outlier_weights(posterior, x, y, scale_x=scale_x))
    ax, places, typical = canvas.panel(ax), np.arange(len(weights)), np.median(weights)
    names = next((a.index for a in (y, x) if hasattr(a, "iloc")), places)
    # Rows are placed by their numbers where they have them, as after some were dropped.
    if numbered := names.dtype.kind in "iu":
        places = np.asarray(names)
    if len(weights) <= 300:
        ax.vlines(places, weights, typical, color="0.85", lw=1)
    ax.axhline(typical, color="0.6", lw=0.8)
    canvas.dots(ax, places, weights, canvas.colour(0))
    lowest = [i for i in np.argsort(weights, stable=True)[:_NUM_NAMED] if weights[i] < typical / 2]
    marked = lowest
    if predictive.is_mm(posterior) or canvas.carrying(posterior):
        marked = list(np.flatnonzero(weights == 0))
        lowest = marked[:_NUM_NAMED]
    ax.plot(places[marked], weights[marked], "o", color=canvas.colour(1), ms=5)
    height, top = -np.inf, 1.08 * weights.max()
    for i in lowest:
        height = max(weights[i], height + 0.045 * top)
        side = 1 if places[i] < np.median(places) else -1
        ax.annotate(
            canvas.short(f"row {names[i]}" if numbered else str(names[i]), 30),
            (places[i], weights[i]),
            (places[i] + 0.025 * side * np.ptp(places), height),
            ha="left" if side > 0 else "right",
            va="center",
            size="small",
            arrowprops={"arrowstyle": "-", "color": "0.5", "lw": 0.5},
            **canvas.TEXT,
        )
    ax.set_ylim(-0.03 * top, top)
    canvas.name(ax, "row", "weight", "Outlier weights: the lower, the less a row counts")
    canvas.caveats(ax, posterior.status)
    return ax


def residuals(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """A histogram of the residuals, in scales, under the fitted density and the normal one."""
    posterior = canvas.on_host(posterior)
    rows, law = _rows(posterior, x, y, scale_x), posterior.model.family.law
    centre = rows._replace(draws=_central(rows), shape=rows.shape[:1])
    z = np.divide(*centre.errors(np.arange(len(rows.y))))[:, 0]
    reach = 1.05 * max(4, np.abs(z[np.abs(z) < 15]).max(initial=0))
    width = max(2.5 / len(z) ** (1 / 3), 0.05)
    edges = width * np.arange(-np.ceil(reach / width), np.ceil(reach / width) + 1)
    counts, grid = np.histogram(z, edges)[0], np.linspace(edges[0], edges[-1], 401)
    shapes = np.quantile(rows.shape, np.linspace(0.01, 0.99, 50), method="nearest")
    with np.errstate(over="ignore"):
        density = standard_law(law, shapes[:, None]).pdf(grid).mean(axis=0)
    ax = canvas.panel(ax)
    entries = [
        (ax.stairs(counts / (len(z) * width), edges, fill=True, color="0.8"), "residuals"),
        (ax.plot(grid, density, color=canvas.colour(0), lw=2)[0], f"fitted {NAMES[law]}"),
    ]
    if law != "normal" and 0 < (sd := z.std()) < np.inf:
        normal = standard_law("normal", np.ones(1)).pdf((grid - z.mean()) / sd) / sd
        line = ax.plot(grid, normal, "--", color=canvas.colour(1), lw=1.2)[0]
        entries.append((line, "normal of equal mean and sd"))
    if len(z) <= 1000:
        seen = z[np.abs(z) <= edges[-1]]
        ax.plot(
            seen, np.full(len(seen), 0.015), "|", color="0.2", transform=ax.get_xaxis_transform()
        )
    ax.set_ylim(0, 1.15 * ax.get_ylim()[1])
    canvas.name(ax, "residual, in scales", "density", "Residuals and the law of the errors")
    canvas.legend(ax, entries, loc="upper left")
    canvas.caveats(ax, posterior.status, len(z) - counts.sum())
    return ax


def _central(rows: predictive.ScoredRows) -> dict[str, Array]:
    """One central draw. Coefficients get their mean, which respects how they covary."""
    return {
        name: a.mean(axis=0, keepdims=True) if a.ndim > 1 else np.median(a, keepdims=True)
        for name, a in rows.draws.items()
    }


def likelihood(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """Contours of the likelihood of scale and shape, beside those of their posterior.

    The likelihood is taken at the mean coefficients, and its contours bound likelihood-ratio
    regions. The posterior's are the densest regions of the logs of the draws. ``ax`` is two axes.
    """
    from scipy.ndimage import gaussian_filter

    posterior = canvas.on_host(posterior)
    rows, family = _rows(posterior, x, y, scale_x), posterior.model.family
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
            entries.append((filled.legend_elements()[0][0], f"{canvas.percent(level)} region"))
        entries.append((panel.plot(*mark, "k+", ms=9, clip_on=False)[0], what))
        canvas.logarithmic(panel.yaxis)
        canvas.name(panel, "scale", family.shape_name, title)
        canvas.legend(panel, entries[::-1], loc="lower right")
    canvas.caveats(axes[1], posterior.status)
    return axes


def _log_likelihood(rows: predictive.ScoredRows, law: str, scales: Array, shapes: Array) -> Array:
    """The log likelihood on a grid, at the central coefficients."""
    draws = {name: np.repeat(a, scales.size, axis=0) for name, a in _central(rows).items()}
    grid = rows._replace(draws={**draws, "scale": scales.ravel()}, shape=shapes.ravel())
    total = np.zeros(scales.size)
    with np.errstate(all="ignore"):
        for index in np.array_split(np.arange(len(rows.y)), 1 + len(rows.y) // 1000):
            total += np.asarray(predictive.pointwise(grid, law, index), np.float64).sum(axis=0)
    return np.nan_to_num(total, nan=-1e300, neginf=-1e300).reshape(scales.shape)
