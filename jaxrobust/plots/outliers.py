"""The picture of robust residuals against robust distances."""

from typing import Any

import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.plots import canvas
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression.leverage import KINDS, diagnose
from jaxrobust_kernels.mm import bisquare

_TINTS = "0.3", canvas.colour(2), canvas.colour(0), canvas.colour(1)
_NUM_NAMED = 5
_LINEAR_REACH = 50  # Beyond this distance or residual, an axis turns logarithmic.


def leverage(posterior: Posterior, x: Any, y: Any = None, *, ax: Axes = None) -> Axes:
    """Each row's robust residual against its robust distance, with the bounds between the kinds.

    The arguments are those of ``jaxrobust.leverage``. Up to five bad leverage points are named.
    """
    posterior = canvas.on_host(posterior)
    frame, cutoff = diagnose(posterior, *canvas.fetched(x, y))
    ax, entries = canvas.panel(ax), []
    across, up = (frame[name].to_numpy().clip(-1e100, 1e100) for name in ("distance", "residual"))
    for kind, tint in zip(KINDS, _TINTS, strict=True):
        if (own := (frame["kind"] == kind).to_numpy()).any():
            dots = canvas.dots(ax, across[own], up[own], tint, int(own.sum()))
            entries.append((dots, f"{kind} ({own.sum()})"))
    bounds = {"color": "0.6", "lw": 0.8, "ls": "--"}
    for side in -1, 1:
        ax.axhline(side * bisquare.OUTLYING, **bounds)
    if np.isfinite(cutoff):
        ax.axvline(cutoff, **bounds)
    for values, rescale in (across, ax.set_xscale), (up, ax.set_yscale):
        if abs(values).max() > _LINEAR_REACH:
            rescale("symlog", linthresh=10, linscale=1 + np.log10(abs(values).max()) / 4)
    ax.autoscale_view()
    ax.set_xlim(left=0 if across.any() else None)
    bad = np.flatnonzero(frame["kind"] == KINDS[-1])
    _name(ax, frame.index, across, up, bad[np.argsort(-abs(up[bad]))[:_NUM_NAMED]])
    canvas.name(ax, "robust distance of the predictors", "robust residual, in scales", "Leverage")
    canvas.legend(ax, entries)
    canvas.caveats(ax, posterior.status)
    return ax


def _name(ax: Axes, names: Any, across: Any, up: Any, rows: Any) -> None:
    """Label some rows, from the top down, and far enough apart to be read."""
    places = (ax.transScale + ax.transLimits).transform(np.c_[across, up][rows])
    height, gap = 1.03, 0.06
    for below, i in enumerate(np.argsort(-places[:, 1]), 1 - len(rows)):
        row, side = rows[i], -1 if places[i, 0] > 0.5 else 1
        height = max(min(places[i, 1], height - gap), (0.5 - below) * gap)
        ax.annotate(
            canvas.short(f"row {names[row]}" if names.dtype.kind in "iu" else str(names[row]), 30),
            (across[row], up[row]),
            (places[i, 0] + 0.08 * side, height),
            textcoords="axes fraction",
            ha="left" if side > 0 else "right",
            va="center",
            size="small",
            arrowprops={"arrowstyle": "-", "color": "0.5", "lw": 0.5},
            **canvas.TEXT,
        )
