"""Pictures of medians and geometric quantiles."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.analysis.regions import confidence_region, credible_region, variable_name
from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.bootstrap.groups import combined_labels, take_groups
from jaxrobust.core import checks
from jaxrobust.core.results import Posterior
from jaxrobust.location.contours import Contours
from jaxrobust.location.posterior import LocationModel
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression.scored import matched_columns
from jaxrobust_kernels.numerics.arrays import Array

_MARKERS = "osD^v"
_INSET = 0.4  # Its share of each axis.


def regions(
    posterior: Posterior | Mapping[str, Posterior],
    x: Any = None,
    groups: Any = None,
    *,
    var: str | None = None,
    columns: Sequence[str | int] | None = None,
    level: float = 0.95,
    calibrated: bool = True,
    ax: Axes = None,
) -> Axes:
    """The data, with the median and its region for each group.

    With more than two columns, each ellipse is the shadow of the region for all of them. With one
    column, the regions are intervals.

    Args:
        posterior: From ``sample_median``, ``sample_group_medians`` or ``sample_quantile``; any
            other, whose entries then stand for the columns; or a dict of posteriors by label.
        x: The data, or None to leave them out.
        groups: Each row's label, or the names of the columns of ``x`` that hold them.
        var: Which variable, if there are several.
        columns: The two to show, by name or position. The default is the first two.
        level: That of the regions.
        calibrated: Whether to show ``confidence_region``, or else ``credible_region``.
        ax: Where to draw.
    """
    series = _series(posterior, var)
    first = next(iter(series.values()))
    places = {label: _Point.of(each, var) for label, each in series.items()}
    noun, names, k = (point := next(iter(places.values()))).noun, point.names, len(point.centre)
    if any((each.names, len(each.centre)) != (names, k) for each in places.values()):
        raise ValueError("Each posterior must be of one point, and of the same columns.")
    shown, titles = _chosen(columns, names, k)
    rows, members = _rows(x, first.names, k), _members(x, groups, list(series))
    build = confidence_region if calibrated else credible_region
    built = [build(each, level=level, var=var) for each in series.values()]
    ax, entries, outlines, unbounded = canvas.panel(ax), [], [], []
    # With one column, each group has a line of its own, under which its rows are scattered.
    heights = np.zeros(len(rows)) + np.where(members < 0, (len(series) - 1) / 2, members)
    heights += np.random.default_rng(0).uniform(0.12, 0.4, len(rows))
    points = np.column_stack([rows[:, shown], heights])[:, :2]
    tints = [*map(canvas.colour, range(len(series))), "0.4"]
    marks.dots(ax, points[:, 0], points[:, 1], tints, members[: len(rows)])
    for i, ((label, place), region) in enumerate(zip(places.items(), built, strict=True)):
        lower, upper = region.lower.ravel(), region.upper.ravel()
        if region.unbounded.ravel()[shown].any():
            unbounded.append(label or "the region")
        if np.isinf(upper[shown]).any():
            outline: Array = np.zeros((0, 2))
        elif len(shown) == 2:
            outline = _ellipse(place.draws[:, shown], float(region.radius))
        else:
            outline = np.array([[lower[shown[0]], i], [upper[shown[0]], i]])
        outlines.append(np.vstack([outline, np.r_[place.centre[shown], i][:2]]))
        entries.append((_draw_region(ax, outlines[-1], i, len(shown)), label))
    kind = f"{'confidence' if calibrated else 'credible'} {('interval', 'region')[len(shown) - 1]}"
    several = "s" * (len(series) > 1)
    title = f"{noun}{several} with {text.percent(level)} {kind}{several}"
    if len(shown) == 1:
        text.categories_down(ax, list(series))
    title += f", joint over {k} columns" * (k > len(shown))
    text.name(ax, titles[0], "".join(titles[1:]), title)
    hidden = marks.frame(ax, *points.T, *np.vstack(outlines).T) if len(rows) else 0
    magnified = len(shown) == 2 and len(rows) > 0 and _magnify(ax, outlines, points)
    if len(shown) == 2 and several:
        text.legend(ax, entries, loc=None if magnified else "best")
    text.caveats(ax, [region.status for region in built], hidden, "regions", unbounded)
    return ax


def _draw_region(ax: Axes, outline: Array, i: int, columns: int) -> Any:
    """The region of series ``i``, whose last point is its centre. Returns the mark of that."""
    edge, tint = outline[:-1].T, canvas.colour(i)
    if columns == 1:
        marks.curve(ax, edge[0], edge[1], tint, lw=2, marker="|", ms=8, mew=1.2)
        return ax.plot(*outline[-1], "o", color="black", ms=2.5)[0]
    if edge.size:
        ax.fill(*edge, color=tint, alpha=0.25, lw=0, zorder=1.8)
    marks.curve(ax, edge[0], edge[1], tint, lw=1.5)
    marker = _MARKERS[i % len(_MARKERS)]
    return ax.plot(*outline[-1], marker, color=tint, mec="black", mew=0.5, ms=5)[0]


def _magnify(ax: Axes, outlines: Sequence[Array], points: Array) -> bool:
    """If the regions are specks among the rows, show them again in the emptiest corner."""
    ax.autoscale_view()
    sizes = np.ptp(ax.transLimits.transform(np.vstack(outlines)), axis=0)
    if not 0 < sizes.min() <= sizes.max() < _INSET / 2:
        return False
    places = ax.transLimits.transform(np.vstack([points, *outlines]))
    corners = np.array([[0.1, 0.58], [0.59, 0.08], [0.59, 0.58], [0.1, 0.08]])
    covered = [(abs(places - at - _INSET / 2) < _INSET / 2).all(axis=1).sum() for at in corners]
    inset = ax.inset_axes([*corners[np.argmin(covered)], _INSET, _INSET])
    for i, outline in enumerate(outlines):
        _draw_region(inset, outline, i, 2)
    inset.tick_params(labelsize="x-small", length=2, pad=1)
    inset.locator_params(nbins=3)
    inset.autoscale_view()
    (left, right), (bottom, top) = inset.get_xlim(), inset.get_ylim()
    ax.plot([left, right, right, left, left], [bottom, bottom, top, top, bottom], "k", lw=0.8)
    return True


class _Point(NamedTuple):
    """A posterior's variable, flattened, with what to mark as its centre and to call it."""

    draws: Array
    centre: Array
    names: tuple[str, ...] | None
    noun: str

    @staticmethod
    def of(posterior: Posterior, var: str | None) -> "_Point":
        draws, axes = posterior.variables()[name := variable_name(posterior, var)]
        if _is_of_rows(posterior):
            return _Point(draws, posterior.model.estimate, posterior.names, name.capitalize())
        table, names = draws.reshape(len(draws), -1), entry_labels(name, draws.shape[1:], axes)
        return _Point(table, table.mean(axis=0), tuple(names), "Posterior mean")


def _is_of_rows(posterior: Posterior) -> bool:
    """Whether the draws are medians or quantiles of a table."""
    model = posterior.model
    return isinstance(model, LocationModel) and isinstance(model.estimate, np.ndarray)


def _series(given: Any, var: str | None) -> dict[str, Posterior]:
    """A posterior of one point for each group, or for each direction of quantiles."""
    if isinstance(given, Mapping) and given:
        parts = {str(label): list(_series(each, var).values()) for label, each in given.items()}
        if any(len(a) > 1 for a in parts.values()):
            raise ValueError("Each posterior must be of one point, and of the same columns.")
        return {label: a[0] for label, a in parts.items()}
    posterior = canvas.on_host(given)
    draws, axes = posterior.variables()[name := variable_name(posterior, var)]
    if not _is_of_rows(posterior) or draws.ndim == 2:
        return {"": posterior}
    if draws.ndim > 3:
        raise TypeError("posterior must be of medians or quantiles; contours shows contours.")
    model = posterior.model
    series = {}
    for i in range(draws.shape[1]):
        if axes[0].name == "group":
            label, own = (axes[0].labels or ())[i], jax.tree.map(lambda a, i=i: a[i], model)
        else:
            label = f"u = ({', '.join(f'{a:.3g}' for a in model.u[i])})"
            parts = {
                a: vars(model)[a] for a in ("u", "estimate", "estimate_status", "cluster_worth")
            }
            own = dataclasses.replace(model, **jax.tree.map(lambda a, i=i: a[i], parts))
        series[label] = dataclasses.replace(
            posterior, draws={name: draws[:, i]}, model=own, axes=((name, axes[1:]),)
        )
    return series


def _chosen(columns: Any, names: tuple[str, ...] | None, k: int) -> tuple[list[int], list[str]]:
    """The positions and the names of the columns to show."""
    names = names or tuple(f"column {j}" for j in range(k))
    places: dict[Any, int] = {j: j for j in range(k)} | {name: j for j, name in enumerate(names)}
    columns = [columns] if isinstance(columns, str | int) else columns
    shown = [places.get(c, -1) for c in (range(min(k, 2)) if columns is None else columns)]
    if len(shown) not in (1, 2) or min(shown) < 0 or len(set(shown)) < len(shown):
        raise ValueError(f"columns must be one or two of {names}, not {columns!r}.")
    return shown, [names[j] for j in shown]


def _rows(x: Any, names: tuple[str, ...] | None, k: int) -> Array:
    if x is None:
        return np.zeros((0, k))
    return np.asarray(matched_columns("x", x, names, k), np.float64)


def _members(x: Any, groups: Any, labels: list[str]) -> Array:
    """The series that each row belongs to, or -1 for none."""
    if groups is None or x is None:
        return np.array([0 if len(labels) == 1 else -1])
    import pandas

    _, groups = take_groups(x, groups)
    checks.require_aligned(x, groups=groups)
    if hasattr(groups, "columns"):
        groups = combined_labels(groups)
    codes, values = pandas.factorize(pandas.Series(np.asarray(groups)), use_na_sentinel=False)
    if len(codes) != len(x):
        raise ValueError(f"groups has {len(codes)} labels, but x has {len(x)} rows.")
    if unknown := [value for value in map(str, values) if value not in labels]:
        raise ValueError(f"groups holds {unknown[0]!r}, which is not among {labels[:20]}.")
    return np.array([labels.index(str(value)) for value in values])[codes]


def _ellipse(draws: Array, radius: float) -> Array:
    """The points ``radius`` standard deviations from the mean of ``(draws, 2)``."""
    offsets = np.asarray(draws, np.float64) - draws[0]
    centre, unit = offsets.mean(axis=0), offsets.std(axis=0, ddof=1)
    z = (offsets - centre) / np.where(unit > 0, unit, 1)
    phase = np.arccos(np.clip(z[:, 0] @ z[:, 1] / (len(z) - 1), -1, 1))
    angles = np.linspace(0, 2 * np.pi, 181)[:, None] + [0, phase]
    return draws[0] + centre + radius * unit * np.cos(angles)


def contours(result: Contours, x: Any = None, *, ax: Axes = None) -> Axes:
    """The quantile contours of two columns, with their bands, over the data ``x`` if given."""
    if not isinstance(result, Contours):
        raise TypeError(f"result must come from sample_contours, not {type(result).__name__}.")
    posterior, result = canvas.on_host(result.posterior), jax.device_get(result)
    if result.estimate.shape[-1] != 2:
        raise ValueError(f"Contours are drawn for two columns, not {result.estimate.shape[-1]}.")
    rows, u = _rows(x, posterior.names, 2), posterior.model.u
    order = np.argsort(np.arctan2(u[0, :, 1], u[0, :, 0]))
    loop = np.r_[order, order[0]]
    ax, tints, entries, unbounded = canvas.panel(ax), canvas.colours(len(u)), [], []
    for i, radius in enumerate(posterior.variables()["contour"].axes[0].labels or range(len(u))):
        outer = result.outer[i]
        if result.unbounded[i]:  # Only the inner edge can be drawn.
            outer = result.inner[i]
            unbounded.append(f"radius {radius} from outside")
        ring = np.vstack([outer[loop], result.inner[i, loop[::-1]]])
        (band,) = ax.fill(*ring.T, color=tints[i], alpha=0.25, lw=0, zorder=1.8)
        for edge in result.inner[i], outer:
            ax.plot(*edge[loop].T, color=tints[i], lw=0.6)
        line = marks.curve(ax, result.estimate[i, loop, 0], result.estimate[i, loop, 1], tints[i])
        entries.append(((band, line), f"radius {radius}"))
    hidden = 0
    if len(rows):
        marks.dots(ax, rows[:, 0], rows[:, 1], ["0.45"])
        hidden = marks.frame(ax, *rows.T, *result.estimate.reshape(-1, 2).T)
    title = f"Quantile contours with {text.percent(result.level)} bands"
    _, (across, up) = _chosen(None, posterior.names, 2)
    text.name(ax, across, up, title)
    text.legend(ax, entries)
    text.caveats(ax, result.status, hidden, "contours", unbounded)
    return ax
