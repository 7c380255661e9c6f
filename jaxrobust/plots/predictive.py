"""Pictures of posterior predictive checks."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior, ReliabilityWarning
from jaxrobust.diagnostics import check, sampling
from jaxrobust.diagnostics.check import PredictiveCheck
from jaxrobust.diagnostics.replicates import Block, map_blocks, replicator
from jaxrobust.diagnostics.rows import has_law, has_levels, read
from jaxrobust.plots import canvas, text
from jaxrobust.plots.canvas import Axes
from jaxrobust_kernels.numerics.arrays import Array

_NUM_REPLICATES = 200
_MAX_STATISTICS = 40
_REACH = 3  # Half widths of an interval, beyond which a statistic is drawn at the edge.


def predictive_check(
    result: PredictiveCheck | Posterior,
    x: Any = None,
    y: Any = None,
    *,
    ax: Axes = None,
    **options: Any,
) -> Axes:
    """Each statistic of the data beside the interval of its replicates, with its p-value.

    Args:
        result: From ``jaxrobust.predictive_check``; or a regression, to check with a fixed key.
        x: With ``y`` and the ``options``, what that function takes, if given a regression.
        ax: Where to draw.
    """
    if isinstance(result, Posterior):
        with warnings.catch_warnings():  # The picture tells of any failure.
            warnings.simplefilter("ignore", ReliabilityWarning)
            posterior = canvas.on_host(result)
            result = check.predictive_check(jax.random.key(0), posterior, x, y, **options)
    elif not isinstance(result, PredictiveCheck):
        raise TypeError(
            f"result must be a PredictiveCheck or a Posterior, not {type(result).__name__}."
        )
    elif x is not None or y is not None or options:
        raise TypeError("A check has been made already; give it without data or options.")
    if is_traced(result) or result.observed.ndim > 1:
        raise ValueError("A picture needs one untraced check, not a batch or a tracer.")
    found: PredictiveCheck = jax.device_get(result)
    shown, notes = np.flatnonzero(~np.isnan(found.p_value)), found.notes()
    if not len(shown):
        raise ValueError("No statistic of this check is defined, so there is no picture.")
    if len(shown) > _MAX_STATISTICS:
        notes.append(f"These are the {_MAX_STATISTICS} least p-values of {len(shown)}.")
        shown = np.sort(shown[np.argsort(found.p_value[shown], stable=True)[:_MAX_STATISTICS]])
    labels, rows = [found.labels[i] for i in shown], np.arange(len(shown))
    pitch = 0.38 if max(map(len, labels)) > 30 else 0.24
    ax = canvas.panels(ax, 1, (6.4, max(1.3 + pitch * len(shown), 2.4)))[0]
    places, misfit = _places(found)[shown], found.misfit[shown]
    ax.axvspan(-1, 1, color=canvas.colour(0), alpha=0.18, lw=0)
    ax.axvline(0, color=canvas.colour(0), lw=0.8)
    tints = [canvas.colour(1) if flag else "0.2" for flag in misfit]
    ax.hlines(rows, 0, places.clip(-_REACH, _REACH), color=tints, lw=0.8)
    for row, place, tint, i in zip(rows, places, tints, shown, strict=True):
        marker = "o" if abs(place) <= _REACH else "<>"[int(place > 0)]
        ax.plot(np.clip(place, -_REACH, _REACH), row, marker, color=tint, ms=5)
        value = f"{found.p_value[i]:.3f}"
        ax.text(_REACH + 0.25, row, value, color=tint, size="small", va="center")
    ax.set_xlim(-_REACH - 0.2, _REACH + 1.3)
    ax.set_xticks([-1, 1], [text.percent((1 + side * found.level) / 2) for side in (-1, 1)])
    text.categories_down(ax, labels)
    verdict = f"{misfit.sum()} of {len(shown)} misfit" if misfit.any() else "no misfit"
    text.name(ax, "place among the replicates, and p-value", "", "Predictive check", verdict)
    text.remark(ax, [" ".join(notes)] if notes else [])
    return ax


def _places(found: PredictiveCheck) -> Array:
    """The observed values on a scale where the replicates' interval runs from -1 through 0 to 1."""
    with np.errstate(all="ignore"):
        excess = found.observed - found.expected
        half = np.where(excess > 0, found.upper - found.expected, found.expected - found.lower)
        return np.nan_to_num(excess / half)


def replicates(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """A histogram of the responses, over the range that holds ``level`` of their replicates' bars.

    The replicates are those of ``jaxrobust.predictive_check``, of a likelihood or an MM fit.
    """
    posterior, level = canvas.on_host(posterior), checks.level(level)
    rows, formula = read(posterior, x, y, scale_x), posterior.formula
    if has_levels(posterior):
        raise TypeError(
            "A quantile regression has no law of errors, so it cannot replicate responses; "
            "plots.predictive_check and plots.residual_trend check it."
        )
    if option := sampling.option_of_fit(posterior):
        raise TypeError(
            f"A fit with {option} has no replicated responses; plots.predictive_check and "
            "plots.residual_trend check it."
        )
    edges, replicate = _edges(rows.y, rows.rounding), replicator(jax.random.key(0), posterior, rows)

    def counts(values: Array) -> Array:
        return np.histogram(values, len(edges) - 1, (float(edges[0]), float(edges[-1])))[0]

    def measure(block: Block) -> Array:
        return np.array([counts(each) for each in replicate(block).y])

    shares = [(1 - level) / 2, 0.5, (1 + level) / 2]
    lower, median, upper = np.quantile(map_blocks(measure, rows, _NUM_REPLICATES), shares, axis=0)
    ax, tint, observed = canvas.panel(ax), canvas.colour(0), counts(rows.y)
    band = ax.stairs(upper, edges, baseline=lower, fill=True, color=tint, alpha=0.3, lw=0)
    entries = [
        (ax.stairs(observed, edges, color="black", lw=1.4, zorder=3), "observed"),
        (ax.stairs(median, edges, color=tint, lw=0.9), "median replicate"),
        (band, f"{text.percent(level)} of replicates"),
    ]
    ax.set_ylim(0, 1.1 * max(upper.max(), observed.max()))
    name = formula.response.name if formula else str(getattr(y, "name", None) or "y")
    source = "the fitted law" if has_law(posterior) else "the residuals"
    text.name(ax, name, "rows", f"The responses, and replicates from {source}")
    text.legend(ax, entries)
    text.caveats(ax, posterior.status, len(rows.y) - int(observed.sum()))
    return ax


def _edges(y: Array, step: Any) -> Array:
    """Equal bins over all but remote responses. Rounded ones get the same cells in each."""
    low, high = canvas.extent(y)
    count = int(np.clip(2.5 * len(y) ** (1 / 3), 6, 50))
    width = (high - low) / count or 1.0
    if step is not None:
        width, low = step * np.ceil(width / step), low + step / 2
    return low + width * np.arange(-2, count + 3)
