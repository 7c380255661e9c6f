"""Pictures of studies: power curves, and the ranks of simulation-based calibration."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrobust.core import checks
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes

if TYPE_CHECKING:
    from jaxrobust.study.power import PowerCurve
    from jaxrobust.study.ranks import Calibration

_BAR_GAP = 0.007  # As a share of the axis.


def _chosen(quantities: Sequence[str], var: str | Sequence[str] | None) -> list[bool]:
    """Which ``quantities`` are named by ``var``, by their variable or by their label."""
    wanted = {var} if isinstance(var, str) else set(quantities if var is None else var)
    names = [{label, label.rpartition("[")[0] or label} for label in quantities]
    if not wanted or not wanted <= set().union(*names):
        raise ValueError(f"var must name some of {[*dict.fromkeys(quantities)]}, not {var!r}.")
    return [bool(wanted & own) for own in names]


def ranks(
    calibration: "Calibration",
    *,
    var: str | Sequence[str] | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """A histogram of each quantity's ranks, with a band for a correct sampler.

    A U shape means posteriors that are too narrow, a hump too wide, and a slope off centre.

    Args:
        calibration: From ``simulation_based_calibration``.
        var: Variables such as "coef", or quantities such as "coef[0]". The default is all of them,
            of which a new figure shows the first 24.
        level: The least chance that all bars of a panel end in the band, if the sampler is right.
        ax: Axes for each quantity.
    """
    from scipy import stats

    if not hasattr(calibration, "quantities"):
        raise TypeError(f"calibration must be a Calibration, not {type(calibration).__name__}.")
    level, table = checks.level(level), calibration.to_frame()
    shown = np.flatnonzero(_chosen(calibration.quantities, var))
    axes = canvas.first_panels(ax, len(shown), (3.3, 2.6), 3)
    for panel, i in zip(axes, shown, strict=False):
        counts, row = np.asarray(calibration.counts)[i], table.iloc[i]
        total, bins = counts.sum(), len(counts)
        # Bonferroni's bound makes the band hold for all bars at once.
        lower, upper = stats.binom(total, 1 / bins).interval(1 - (1 - level) / bins)
        edges, outside = np.linspace(0, 1, bins + 1), (counts < lower) | (counts > upper)
        panel.axhspan(lower, upper, color="0.85", linewidth=0, zorder=0)
        tints = [canvas.colour(int(flag)) for flag in outside]
        panel.bar(edges[:-1], counts, 1 / bins, align="edge", color=tints, alpha=0.65, ec="white")
        panel.axhline(total / bins, color="0.2", linestyle="--", linewidth=1)
        panel.set(xlim=(0, 1), ylim=(0, 1.08 * max(upper, counts.max(), 1)))
        verdict = "too few ranks to test" if np.isnan(row.p_value) else f"p = {row.p_value:.2g}"
        x = f"Rank, as a share; {text.percent(level)} band"
        text.name(panel, x, "Replicates", row.quantity, verdict)
        notes = {"failed": row.num_failed, "without a rank": row.num_undefined}
        text.remark(panel, [f"{count} {what}" for what, count in notes.items() if count])
    return axes


def power(
    curve: "PowerCurve",
    *,
    along: str | None = None,
    var: str | Sequence[str] | None = None,
    ax: Axes = None,
) -> Axes:
    """Power against the setting, with pointwise 95% bands, or bars, for the Monte Carlo error.

    There is a curve for each method and row, and for each value of any other settings.

    Args:
        curve: From ``power_curve``.
        along: The setting's column in ``curve.to_frame()``, if there are several.
        var: Variables such as "coef", or quantities such as "coef[0]". The default is all of them.
        ax: Axes to draw on.
    """
    if not hasattr(curve, "settings"):
        raise TypeError(f"curve must be a PowerCurve, not {type(curve).__name__}.")
    table = curve.to_frame()
    labels = list(table.columns)[: list(table).index("region") + 1]
    settings = [name for name in labels if name not in ("method", "quantity", "region")]
    along = along or (settings[0] if len(settings) == 1 else "")
    checks.require_choice("along", along, tuple(settings))
    table = table[table.power.notna() & np.array(_chosen(list(table.quantity), var))]
    varying: list[str] = []  # Only the columns that tell more curves apart.
    for name in (name for name in labels if name != along):
        before = len(table.drop_duplicates(varying)) if varying else 1
        varying += [name] * (len(table.drop_duplicates([*varying, name])) > before)
    ax, entries = canvas.panel(ax), []
    groups = table.groupby(varying, sort=False) if varying else [((), table)]
    for i, (values, rows) in enumerate(groups):
        rows, tint = rows.sort_values(along), canvas.colour(i)
        ends = np.array([rows.power_lower, rows.power_upper])
        if len(groups) <= marks.MOST_FILLED:
            marks.band(ax, rows[along].to_numpy(), ends, tint, wide=True)
        else:  # Bars, side by side.
            shift = _BAR_GAP * np.ptp(table[along]) * (i - (len(groups) - 1) / 2)
            ax.vlines(rows[along] + shift / max(len(groups) / 5, 1), *ends, color=tint, lw=1)
        (line,) = ax.plot(rows[along], rows.power, "o-", color=tint, ms=3)
        words = (
            f"{n} = {a:g}" if n in settings else str(a)
            for n, a in zip(varying, values, strict=True)
        )
        entries.append((line, ", ".join(words)))
    ax.set_ylim(-0.02, 1.02)
    text.name(ax, along, "Power")
    if varying:
        text.legend(ax, entries)
    fits = table.drop_duplicates([name for name in labels if name not in ("quantity", "region")])
    if failed := fits.num_failed.sum():
        text.remark(ax, [f"{failed} of {fits.num_replicates.sum()} fits failed"])
    return ax
