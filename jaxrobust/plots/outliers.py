"""The picture of robust residuals against robust distances."""

from typing import Any

import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics.rows import on_host
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression.leverage import KINDS, diagnose
from jaxrobust.regression.scored import row_labels
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array

_TINTS = "0.3", canvas.colour(2), canvas.colour(0), canvas.colour(1)
_LINEAR_REACH = 50  # Beyond this distance or residual, an axis turns logarithmic.


def leverage(posterior: Posterior, x: Any, y: Any = None, *, ax: Axes = None) -> Axes:
    """Each row's robust residual against its robust distance, with the bounds between the kinds.

    The arguments are those of ``jaxrobust.leverage``. Up to five bad leverage points are named.
    """
    posterior = canvas.on_host(posterior)
    frame, cutoff = diagnose(posterior, *on_host(posterior, x, y))
    ax, entries = canvas.panel(ax), []
    across, up = (frame[name].to_numpy().clip(-1e100, 1e100) for name in ("distance", "residual"))
    for kind, tint in zip(KINDS, _TINTS, strict=True):
        if (own := (frame["kind"] == kind).to_numpy()).any():
            marks.dots(ax, across[own], up[own], [tint])
            entries.append((marks.key(tint), f"{kind} ({own.sum()})"))
    bounds = {"color": "0.6", "lw": 0.8, "ls": "--"}
    for side in -1, 1:
        ax.axhline(side * bisquare.OUTLYING, **bounds)
    if np.isfinite(cutoff):
        ax.axvline(cutoff, **bounds)
    for values, axis in (across, ax.xaxis), (up, ax.yaxis):
        if abs(values).max() > _LINEAR_REACH:
            _compress(axis, values)
    ax.autoscale_view()
    ax.set_xlim(left=0 if across.any() else None)
    bad = np.flatnonzero(frame["kind"] == KINDS[-1])
    text.name(ax, "robust distance of the predictors", "robust residual, in scales", "Leverage")
    text.legend(ax, entries, loc=None)
    text.name_rows(ax, row_labels(posterior, x, y), across, up, bad[np.argsort(-abs(up[bad]))])
    text.caveats(ax, posterior.status)
    return ax


def _compress(axis: Any, values: Array) -> None:
    """Make an axis logarithmic beyond ten, with most of its length left to the rows within."""
    decades = round(np.log10(np.abs(values).max()))
    getattr(axis.axes, f"set_{axis.axis_name}scale")("symlog", linthresh=10, linscale=1.5 * decades)
    ticks = np.array([0, 5, 10, 10.0**decades])
    ticks = np.unique(np.r_[-ticks, ticks] + 0.0)
    ticks = ticks[(4 * min(values.min(), 0) <= ticks) & (ticks <= 4 * values.max())]
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
