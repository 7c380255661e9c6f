"""Pictures of residuals: their law, their order against a normal one, and their trend."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import jax
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.resistant import CARRIED
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import sampling, variables
from jaxrobust.diagnostics.laws import standard_law
from jaxrobust.diagnostics.residuals import Residuals, of_rows
from jaxrobust.diagnostics.rows import FittedRows, has_law, middle_level, read
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.plots.laws import NAMES
from jaxrobust_kernels.numerics.arrays import Array

_REACH = 15  # Scales, beyond which a histogram leaves residuals out.
_DECILES = 0.1, 0.5, 0.9
_MAX_PARTS, _FEWEST_ROWS = 12, 30  # Of a trend's parts, and in each.
_ENVELOPE_POINTS = 300
_PICK: Final = "inverted_cdf"  # Interpolation would reach towards a remote row.


class _Fit(NamedTuple):
    """A fit's residuals, and the one set of them that a picture shows.

    Attributes:
        z: In scales. Of regression quantiles, they are those of the level nearest the median.
        scores: The quantile residuals if there are any, and otherwise ``z``.
        of: Which level that is, for a title.
    """

    posterior: Posterior
    rows: FittedRows
    residuals: Residuals
    z: Array
    scores: Array
    of: str

    @staticmethod
    def read(posterior: Posterior, x: Any, y: Any, scale_x: Any) -> "_Fit":
        rows = read(posterior := canvas.on_host(posterior), x, y, scale_x)
        found = of_rows(posterior, rows, jax.random.key(0))
        z, of = found.standardised.clip(-1e100, 1e100), ""
        if found.levels is not None:
            j = middle_level(found.levels)
            z, of = z[j], f" from the {found.levels[j]:.7g} quantile"
        scores = z if found.quantile is None else found.quantile
        return _Fit(posterior, rows, found, z, scores, of)

    @property
    def noun(self) -> str:
        return "quantile residual" if has_law(self.posterior) else "residual, in scales"

    def caveats(self, ax: Axes, hidden: int, weighted: bool = False) -> None:
        notes = [CARRIED.lower()] if canvas.carrying(self.posterior) else []
        if not weighted and (option := sampling.option_of_fit(self.posterior)):
            notes.append(f"rows count as equal and independent, though the fit had {option}")
        if count := np.count_nonzero(self.residuals.censored):
            notes.append(f"censored rows ({count}) are drawn from the fitted law")
        text.caveats(ax, self.posterior.status, hidden, others=notes)


def residuals(
    posterior: Posterior, x: Any, y: Any = None, *, scale_x: Any = None, ax: Axes = None
) -> Axes:
    """A histogram of the residuals, in scales, under the fitted density and a normal one.

    An MM fit or a quantile regression has no law of errors, and gets only the normal one.
    """
    from scipy import stats

    fit = _Fit.read(posterior, x, y, scale_x)
    z, law = fit.z, fit.posterior.model.family.law if has_law(fit.posterior) else None
    if law is not None and (inexact := fit.residuals.censored != 0).any():
        tails = standard_law(law, fit.rows.centre["shape"]).isf(stats.norm.sf(abs(fit.scores)))
        z = np.where(inexact, np.sign(fit.scores) * tails, z)
    reach = 1.05 * max(4, np.abs(z[np.abs(z) < _REACH]).max(initial=0))
    width = max(2.5 / len(z) ** (1 / 3), 0.05)
    edges = width * np.arange(-np.ceil(reach / width), np.ceil(reach / width) + 1)
    counts, grid = np.histogram(z, edges)[0], np.linspace(edges[0], edges[-1], 401)
    ax, seen = canvas.panel(ax), z[np.abs(z) <= edges[-1]]
    entries = [(ax.stairs(counts / (len(z) * width), edges, fill=True, color="0.8"), "residuals")]
    centre, sd, label = float(np.median(z)), 1.0, "normal of equal scale"
    if law is not None:
        shapes = np.quantile(fit.rows.draws["shape"], np.linspace(0.01, 0.99, 50), method="nearest")
        with np.errstate(over="ignore"):
            density = standard_law(law, shapes[:, None]).pdf(grid).mean(axis=0)
        line = ax.plot(grid, density, color=canvas.colour(0), lw=2)[0]
        entries.append((line, f"fitted {NAMES[law]}"))
        centre, sd = (float(seen.mean()), float(seen.std())) if len(seen) else (0, 0)
        label = "normal of equal mean and sd"
    if law != "normal" and sd > 0:
        normal = stats.norm.pdf(grid, centre, sd)
        entries.append((ax.plot(grid, normal, "--", color=canvas.colour(1), lw=1.2)[0], label))
    # A bar of one row in thousands has no height to speak of, so rare ones get a tick.
    rare = seen if len(z) <= 1000 else seen[counts[np.digitize(seen, edges[1:-1])] <= 5]
    ax.plot(rare, np.full(len(rare), 0.015), "|", color="0.2", transform=ax.get_xaxis_transform())
    ax.set_ylim(0, 1.15 * ax.get_ylim()[1])
    title = f"Residuals{fit.of}" + " and the law of the errors" * (law is not None)
    text.name(ax, "residual, in scales", "density", title)
    text.legend(ax, entries, loc="upper left")
    fit.caveats(ax, len(z) - counts.sum())
    return ax


def qq(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """The ordered residuals against normal quantiles, with a pointwise envelope at ``level``.

    A likelihood fit shows its quantile residuals, which follow the line if its law is right. The
    other kinds assume no law, and for them the normal is only a reference.
    """
    from scipy import special

    fit, level = _Fit.read(posterior, x, y, scale_x), checks.level(level)
    order, n = np.argsort(fit.scores), len(fit.scores)
    scores, expected = fit.scores[order], special.ndtri((np.arange(n) + 0.625) / (n + 0.25))
    shift = 0 if fit.residuals.levels is None else np.median(scores)
    at = np.unique(
        np.searchsorted(expected, np.linspace(expected[0], expected[-1], _ENVELOPE_POINTS))
    )
    shares = special.betaincinv(at + 1, n - at, [[(1 - level) / 2], [(1 + level) / 2]])
    envelope, ax, tint = shift + special.ndtri(shares), canvas.panel(ax), canvas.colour(0)
    marks.band(ax, expected[at], envelope, tint, wide=True)
    (line,) = ax.plot(expected[[0, -1]], shift + expected[[0, -1]], color=tint, lw=1, zorder=1.2)
    marks.dots(ax, expected, scores, ["0.1"], censored=fit.residuals.censored[order])
    hidden = marks.frame(ax, expected, scores, expected, envelope)
    title, reference = (
        f"Residuals{fit.of} against a normal law",
        "normal, which the fit does not need",
    )
    if has_law(fit.posterior):
        reference = f"fitted {NAMES[fit.posterior.model.family.law]}"
        title = "Residuals against the fitted law"
    text.name(ax, "normal quantile", fit.noun, title)
    entries = [
        (line, reference),
        (marks.band_key(tint, wide=True), f"{text.percent(level)} envelope"),
    ]
    text.legend(ax, entries, loc="upper left")
    fit.caveats(ax, hidden)
    return ax


def residual_trend(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    along: Any = None,
    weights: Any = None,
    ax: Axes = None,
) -> Axes:
    """The residuals against the fitted values, or against another variable.

    Solid lines join their median and outer deciles in parts of the data, and dashed ones show
    where the fit puts those. Of a quantile regression, the lines are those of its levels.

    Args:
        posterior: A regression of any kind.
        x: The predictors, or the frame of a fit by formula.
        y: The responses, unless the fit is by formula.
        scale_x: As in the fit.
        along: A column's name, which the fit need not have used, or a value for each row.
        weights: The rows' sampling weights or counts, or their product, for the solid lines.
        ax: Where to draw.
    """
    fit, ax = _Fit.read(posterior, x, y, scale_x), canvas.panel(ax)
    shown = variables.find(fit.posterior, fit.rows, x, variables.FITTED if along is None else along)
    across = marks.across(ax, shown)
    marks.dots(ax, across, fit.scores, ["0.5"], censored=fit.residuals.censored)
    at: Array
    if shown.levels is None:
        parts = _parts(across)
        at, repeats = np.array([np.median(across[part]) for part in parts]), 1
    else:
        parts = _members(shown.values)
        at, repeats = marks.bars(len(parts)), 3
    sampled = sampling.read(fit.posterior, fit.rows, x, weights=weights)
    masses = np.ones(len(across)) if sampled is None else sampled.masses
    levels, expected, excess = _expectations(fit, masses)
    tints, entries, kept = canvas.colours(len(levels)), [], []
    for level, tint, due, beyond in zip(levels, tints, expected, excess, strict=True):
        dashed = np.array([np.median(due[part]) for part in parts])
        solid = dashed + [_quantile(beyond[part], level, masses[part]) for part in parts]
        if np.ptp(due) == 0:
            ax.axhline(due[0], color=tint, ls="--", lw=1)
        else:
            ax.plot(at, dashed.repeat(repeats), "--", color=tint, lw=1)
        style = {} if repeats > 1 else {"marker": "o", "ms": 3}
        line = marks.curve(ax, at, solid.repeat(repeats), tint, **style)
        entries.append((line, f"{level:.7g} quantile"))
        kept.append(dashed)
    hidden = marks.frame(ax, across, fit.scores, marks.always_shown(shown), np.concatenate(kept))
    text.name(ax, marks.axis_name(shown), fit.noun, f"Trend of the residuals{fit.of}")
    text.legend(ax, [*entries, (marks.key("0.3", "", "--", lw=1), "by the fit")], loc=None)
    fit.caveats(ax, hidden, weighted=sampled is not None)
    return ax


def _parts(values: Array) -> Sequence[Array]:
    """The rows in stretches of about equal numbers, which do not split ties."""
    count = int(np.clip(len(values) // _FEWEST_ROWS, 3, _MAX_PARTS))
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > count:
        codes = np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)
    return _members(codes)


def _members(codes: Array) -> Sequence[Array]:
    order = np.argsort(codes, stable=True)
    return np.split(order, 1 + np.flatnonzero(np.diff(codes[order])))


def _quantile(values: Array, level: Any, masses: Array) -> Any:
    return np.quantile(values, level, method=_PICK, weights=masses) if masses.any() else np.nan


def _expectations(fit: _Fit, masses: Array) -> tuple[Any, Array, Array]:
    """Levels; and for each and each row, where the fit puts that quantile, and the excess."""
    from scipy import special

    levels, found = np.array(_DECILES), fit.residuals
    if found.levels is not None:
        j = middle_level(found.levels)
        scale = fit.rows.centre["scale"][j]
        return found.levels, (found.fitted - found.fitted[j]) / scale, found.raw / scale
    # An MM fit says only that the residuals are alike everywhere.
    due = special.ndtri(levels) if has_law(fit.posterior) else _quantile(fit.scores, levels, masses)
    return levels, due[:, None] + np.zeros(len(fit.scores)), fit.scores - due[:, None]
