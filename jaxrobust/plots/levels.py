"""The picture of a quantile regression's coefficients against its level."""

from collections.abc import Sequence

import numpy as np

from jaxrobust.analysis.summaries import summary
from jaxrobust.core.results import Posterior
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression.scored import is_quantile_regression

_MAX_TICKS, _LEAST_GAP = 5, 0.14  # Levels that are so few and so far apart are the ticks.


def coefficients(
    posterior: Posterior,
    *,
    var: str | Sequence[str] | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """Each coefficient of a quantile regression against the level, with a pointwise band.

    The bands join the calibrated intervals of ``summary``. Zero is dashed where it is in view.

    Args:
        posterior: Of a quantile regression.
        var: Coefficients' names, such as "intercept". The default is all of them, of which a new
            figure shows the first 24.
        level: That of the bands.
        ax: Axes for each coefficient.
    """
    posterior = canvas.on_host(posterior)
    if not is_quantile_regression(posterior):
        raise TypeError("posterior must be of a quantile regression; marginals shows any other.")
    names = posterior.variables()["coef"].axes[-1].labels or ()
    wanted = [var] if isinstance(var, str) else list(names if var is None else var)
    if not wanted or not set(wanted) <= set(names):
        raise ValueError(f"var must name some of {list(names[:20])}, not {var!r}.")
    table, order = summary(posterior, level=level), np.argsort(posterior.model.levels)
    levels, tint = posterior.model.levels[order], canvas.colour(0)
    values = np.reshape([table.median, table.lower, table.upper], (3, len(order), -1))[:, order]
    axes = canvas.first_panels(ax, len(wanted), (3.3, 2.7), 3)
    for i, (panel, name) in enumerate(zip(axes, wanted, strict=False)):
        median, ends = values[0, :, names.index(name)], values[1:, :, names.index(name)]
        marks.band(panel, levels, ends, tint, wide=True)
        panel.plot(levels, median, "o-", color=tint, ms=4)
        panel.update_datalim(
            [(levels[0], end) for end in ends[np.isfinite(ends)]] or [(0.5, median[0])]
        )
        panel.autoscale_view()
        limits = panel.get_ylim()
        panel.vlines(levels, *canvas.beyond_view(ends, limits), color=tint, lw=1, alpha=0.5)
        panel.axhline(0, color="0.4", ls="--", lw=0.8)
        panel.set(xlim=(0, 1), ylim=limits)
        if (unbounded := np.isinf(ends).any(axis=0)).any():
            marks.endless(panel, levels, ends, tint)
        if len(levels) <= _MAX_TICKS and (np.diff(levels) > _LEAST_GAP).all():
            panel.set_xticks(levels, [f"{a:.3g}" for a in levels], size="small")
        text.name(panel, f"level; {text.percent(level)} band", title=name)
        few = [f"{a:.7g}" for a in levels[unbounded]]
        text.caveats(panel, posterior.status[: None if i == 0 else 0], unbounded=few)
    return axes
