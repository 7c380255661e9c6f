"""Pictures of the draws themselves, with a panel for each quantity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrobust.analysis.summaries import Summary, summary
from jaxrobust.core.results import Posterior
from jaxrobust.plots import canvas, text
from jaxrobust.plots.canvas import Axes
from jaxrobust_kernels.numerics.arrays import Array

_MAX_CHAINS = 7


class _Quantity(NamedTuple):
    place: int
    draws: Array
    long_tailed: bool


def _quantities(
    posterior: Posterior, table: Summary, var: str | Sequence[str] | None
) -> list[_Quantity]:
    """The rows of the summary that ``var`` names, by their variable or by their label."""
    variables = posterior.variables()
    columns = [
        (name, a) for name, v in variables.items() for a in v.draws.reshape(len(v.draws), -1).T
    ]
    wanted = [var] if isinstance(var, str) else list(variables if var is None else var)
    if not wanted or not set(wanted) <= {*variables, *table.labels}:
        raise ValueError(
            f"var must name some of {list(variables)}, or rows of the summary, not {var!r}."
        )
    return [
        _Quantity(i, draws.astype(np.float64), name in posterior.without_mean)
        for i, (name, draws) in enumerate(columns)
        if name in wanted or table.labels[i] in wanted
    ]


def marginals(
    posterior: Posterior,
    *,
    var: str | Sequence[str] | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """A histogram of each quantity, with its median and its shortest interval (HPD).

    Args:
        posterior: Any posterior.
        var: Variables such as "coef", or rows of the summary such as "coef[x]". The default is
            all of them, of which a new figure shows the first 24.
        level: The share of the draws in each interval.
        ax: Axes for each quantity.
    """
    posterior = canvas.on_host(posterior)
    table = summary(posterior, level=level, interval="hpd")
    quantities = _quantities(posterior, table, var)
    axes, tint = canvas.first_panels(ax, len(quantities), (3.3, 2.5), 3), canvas.colour(0)
    for panel, (i, draws, _) in zip(axes, quantities, strict=False):
        lower, upper = float(table.lower[i]), float(table.upper[i])
        stated = lower, upper
        if table.unbounded[i]:  # Shade as far as the draws go.
            lower, upper = max(lower, float(draws.min())), min(upper, float(draws.max()))
        if (width := upper - lower) > 1e-13 * abs(upper):
            # The interval ends on edges of bins, and a long tail is cut short.
            edges = lower + width / 24 * np.arange(-14, 39)
            edges[38] = np.nextafter(upper, np.inf)
            heights = np.histogram(draws, edges)[0] / (len(draws) * width / 24)
            used = np.flatnonzero(heights)
            seen = slice(used[0], used[-1] + 1)
            panel.stairs(heights[seen], edges[seen.start : seen.stop + 1], fill=True, color="0.8")
            panel.stairs(heights[14:38], edges[14:39], fill=True, color=tint, alpha=0.6)
        panel.axvline(table.median[i], color="black", lw=1.2)
        digits = int(np.clip(3 + np.log10(max(-lower, upper) / width), 3, 15)) if width else 6
        kind = "too few rows" if table.unbounded[i] else "widened" if table.widened[i] else ""
        interval = f"{text.percent(level)}{', ' + kind if kind else ' HPD'}: "
        interval += " to ".join(f"{end:.{digits}g}" for end in stated)
        text.name(panel, title=table.labels[i], detail=interval, joint="\n")
        panel.set_yticks([])
        panel.spines["left"].set_visible(False)
        panel.locator_params("x", nbins=4)
    text.caveats(axes[0], posterior.status)
    return axes


def traces(
    posterior: Posterior, *, var: str | Sequence[str] | None = None, ax: Axes = None
) -> Axes:
    """Each quantity's draws in order, with a colour for each of the first seven chains.

    ``var`` and ``ax`` are as in ``marginals``.
    """
    posterior = canvas.on_host(posterior)
    table = summary(posterior)
    quantities = _quantities(posterior, table, var)
    axes = canvas.first_panels(ax, len(quantities), (4.8, 2.1), 2)
    for panel, (i, draws, long_tailed) in zip(axes, quantities, strict=False):
        for c, chain in enumerate(draws.reshape(posterior.num_chains, -1)[:_MAX_CHAINS]):
            panel.plot(chain, color=canvas.colour(c), lw=0.5, alpha=0.6)
        if long_tailed and draws.min() > 0:
            canvas.logarithmic(panel.yaxis)
        mixing = ""
        if posterior.markov:
            assert table.rhat is not None
            assert table.ess_bulk is not None
            mixing = f"R-hat {table.rhat[i]:.3f}, ESS {table.ess_bulk[i]:.0f}"
        text.name(panel, "draw", title=table.labels[i], detail=mixing)
        panel.margins(x=0)
    text.caveats(axes[0], posterior.status)
    return axes
