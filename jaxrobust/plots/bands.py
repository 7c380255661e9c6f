"""The picture of a regression's fit along one predictor."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import checks, design
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import variables
from jaxrobust.diagnostics.rows import censored, central, has_levels, middle_level, on_host
from jaxrobust.diagnostics.variables import Variable
from jaxrobust.effects.predictions import fitted_columns
from jaxrobust.formulas import times
from jaxrobust.formulas.columns import Columns
from jaxrobust.plots import canvas, marks, text
from jaxrobust.plots.canvas import Axes
from jaxrobust.regression import predictive, scored
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels.numerics.arrays import Array

_NUM_POINTS = 100
_MAX_CURVES = 7
_MAX_LISTED = 4  # Held variables in the title.
_REACH = 10  # The view follows curves and bands for so many ranges of the rows.
_BANDS = {"credible": ("lower", "upper"), "predictive": ("predictive_lower", "predictive_upper")}


class _Data(NamedTuple):
    """The variables behind a fit's predictors, one by one and as a frame, and the responses.

    ``seen`` is what ``linear_rows`` gives, for a Bayesian bootstrap.
    """

    frame: Any
    variables: dict[str, Variable]
    censored: Array
    y: Array
    response: str
    seen: tuple[Array, Array] | None
    x_names: list[str]
    scale_names: list[str]


def fit(
    posterior: Posterior,
    x: Any,
    y: Any = None,
    *,
    scale_x: Any = None,
    along: str | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """The data and the fit, with a credible band for the fit and a predictive one for new rows.

    The first categorical variable of a formula gets a curve for each level. Other variables are
    held at their median or commonest value, and the responses are adjusted to those. A quantile
    regression gets a curve and a credible band for each of its levels. An MM fit has no predictive
    band. A fit that bad leverage points carry gets the resistant one beside it, dashed.

    Args:
        posterior: A regression of any kind.
        x: The predictors, or the frame of a fit by formula.
        y: The responses, unless the fit is by formula.
        scale_x: As in the fit.
        along: The variable on the horizontal axis. The default is the first numeric one.
        level: That of the bands, which are pointwise.
        ax: Where to draw.
    """
    posterior, level = canvas.on_host(posterior), checks.level(level)
    if not scored.is_linear(posterior):
        raise TypeError("posterior must be of a regression or a quantile regression.")
    data = _gather(posterior, *on_host(posterior, x, y, scale_x))
    shown, by, held = _roles(data, along, has_levels(posterior))
    frame = data.frame.copy()
    for name, row in held.items():
        frame[name] = data.frame[name].array[np.full(len(frame), row)]
    adjusted, found = data.y, canvas.carrying(posterior)
    if held:
        trusted = None if found is None else found.coef
        there, here = (_centre(posterior, data, rows, trusted) for rows in (frame, data.frame))
        adjusted = data.y + (there - here)

    ax, groups = canvas.panel(ax), by.levels or ()
    count = len(posterior.model.levels) if has_levels(posterior) else len(groups)
    across, tints = marks.across(ax, shown), canvas.colours(count)
    marks.dots(ax, across, adjusted, tints if by.name else ["0.4"], by.values, data.censored)
    kept: list[Array] = []
    strays = False
    entries, endless, repeats = [], [], 1 if shown.levels is None else 3
    for g, group in enumerate(groups):
        grid, at = _grid(frame, shown, across, own := np.flatnonzero(by.values == g))
        kept.append(_centre(posterior, data, grid))
        low, high = canvas.extent(adjusted[own], kept[-1])
        for j, (label, middle, bands) in enumerate(_curves(posterior, data, grid, level)):
            bands, tint = [band.repeat(repeats, axis=1) for band in bands], tints[g + j]
            for wide, band in enumerate(bands):
                marks.band(ax, at, band, tint, count, bool(wide))
            entries.append((marks.curve(ax, at, middle.repeat(repeats), tint), group or label))
            # A curve or a band that a remote row has drawn away must not take the view with it.
            drawn = np.r_[middle, bands[-1][np.isfinite(bands[-1])]]
            near = abs(drawn - np.clip(drawn, low, high)) <= _REACH * ((high - low) or np.inf)
            kept.append(drawn[near])
            strays |= not near.all()
            if np.isinf(bands[0]).any():
                endless.append((label, at, bands[0], tint))
        if found:
            middle = _centre(posterior, data, grid, found.coef).repeat(repeats)
            marks.curve(ax, at, middle, tints[g] if by.name else "0.1", ls="--")
    if found:
        entries.append((marks.key("0.1", "", "--"), "resistant fit"))
    for wide, kind in enumerate(list(_BANDS)[: len(bands)]):
        swatch = marks.band_key(tints[0] if count == 1 else "0.3", count, bool(wide))
        entries.append((swatch, f"{text.percent(level)} {kind} band"))
    hidden = marks.frame(
        ax, across, adjusted, marks.always_shown(shown), np.concatenate(kept), strays
    )
    for _, at, band, tint in endless:
        marks.endless(ax, at, band, tint, len(endless))
    text.name(ax, marks.axis_name(shown), data.response, _adjustment(data, held))
    text.legend(ax, entries + marks.censored_keys(data.censored), title=by.name)
    unbounded = [f"the {label}" for label in dict.fromkeys(a[0] for a in endless)]
    text.caveats(ax, posterior.status, hidden, unbounded=unbounded)
    return ax


def _grid(frame: Any, shown: Variable, across: Array, own: Array) -> tuple[Any, Array]:
    """The rows at which to draw the curve of the rows ``own``, and their places on the axis."""
    import pandas

    if shown.levels is not None:
        return frame.iloc[np.unique(shown.values, return_index=True)[1]], marks.bars(
            len(shown.levels)
        )
    values, first = np.unique(across[own], return_index=True)
    # A variable with few values, such as an indicator, may have no meaning between them.
    if len(values) <= 2:
        return frame.iloc[own[first]], values
    ends = own[first[np.searchsorted(values, canvas.extent(across[own]))]]
    spans: dict[str | None, Any] = {None: np.linspace, times.DATES: pandas.date_range}
    span = spans.get(shown.time, pandas.timedelta_range)
    grid = frame.iloc[np.full(_NUM_POINTS, own[0])].copy()
    grid[shown.name] = span(*frame[shown.name].iloc[ends], _NUM_POINTS)
    return grid, np.linspace(across[ends[0]], across[ends[1]], _NUM_POINTS)


def _adjustment(data: _Data, held: dict[str, int]) -> str:
    """The title, which says where the other variables are held."""
    if len(held) > _MAX_LISTED:
        return f"Adjusted to the median or commonest value of {len(held)} other variables"

    def value(variable: Variable, row: int) -> str:
        if variable.levels is not None:
            return variable.levels[variable.values[row]]
        if variable.time == times.DATES:
            return f"{variable.entries[row]:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
        return f"{variable.values[row]:.4g}" + " days" * (variable.time == times.DURATIONS)

    fixed = [f"{name} = {value(data.variables[name], row)}" for name, row in held.items()]
    return f"Adjusted to {', '.join(fixed)}" if fixed else ""


def _gather(posterior: Posterior, x: Any, y: Any, scale_x: Any) -> _Data:
    import pandas

    recorded = scored.observed(posterior, x, y, scale_x)
    responses, index = np.asarray(recorded.y), range(len(recorded.y))
    seen = scored.linear_rows(posterior, x, y) if posterior.model.from_rows else None
    if (formula := posterior.formula) is not None:
        table = Columns(x)
        read = {name: variables.of_frame(table, name, formula) for name in formula.variables}
        frame = pandas.DataFrame({name: a.entries for name, a in read.items()}, index)
        return _Data(
            frame, read, censored(*recorded), responses, formula.response.name, seen, [], []
        )

    model, response = posterior.model, str(getattr(y, "name", None) or "y")
    checks.require_aligned(y, x=x, scale_x=scale_x)
    found: dict[str, Array] = {}
    of_scale = (
        (model.scale_names, len(model.scale_sd))
        if isinstance(model, RegressionModel)
        else (None, 0)
    )
    used = []
    for what, given, known, width in (
        ("x", x, posterior.names, posterior.draws["coef"].shape[-1] - model.intercept),
        ("scale_x", scale_x, *of_scale),
    ):
        array, _ = design.predictors(
            what, scored.matched_columns(what, given, known, width), len(index)
        )
        names = []
        for j, column in enumerate(np.asarray(array).T):
            # A predictor of the scale that is also one of the fit must move with it.
            same = [a for a in found if what != "x" and np.array_equal(found[a], column)]
            name = known[j] if known else f"{what}{j}"
            names.append(same[0] if same else f"{name} of scale_x" if name in found else name)
            found[names[-1]] = column
        used.append(names)
    read = {name: Variable(name, values) for name, values in found.items()}
    frame = pandas.DataFrame(found, index)
    return _Data(frame, read, censored(*recorded), responses, response, seen, *used)


def _roles(
    data: _Data, along: str | None, quantiles: bool
) -> tuple[Variable, Variable, dict[str, int]]:
    """The variable to show across, the one to colour by, and a typical row for each other."""
    known, nothing = data.variables, Variable("", np.zeros(len(data.y), int), ("",))
    if along is not None and along not in known:
        raise ValueError(f"along must be one of {list(known)}, not {along!r}.")
    first = min(known.values(), key=lambda a: a.levels is not None, default=nothing)
    shown = first if along is None else known[along]
    few = [a for a in known.values() if a.levels and len(a.levels) <= _MAX_CURVES]
    by = few[0] if few and not quantiles and shown.levels is None else nothing

    def typical(values: Array, levels: tuple[str, ...] | None) -> int:
        value = np.bincount(values).argmax() if levels else np.quantile(values, 0.5, method="lower")
        return int(np.argmax(values == value))

    others = (a for a in known.values() if a is not shown and a is not by)
    return shown, by, {a.name: typical(a.values, a.levels) for a in others}


def _arguments(posterior: Posterior, data: _Data, frame: Any) -> tuple[Any, Any]:
    """``x`` and ``scale_x`` for rows of the variables."""
    if posterior.formula is not None:
        return frame, None
    x, z = (frame[names].to_numpy() if names else None for names in data[-2:])
    return x, z


def _centre(posterior: Posterior, data: _Data, frame: Any, coef: Array | None = None) -> Array:
    """The central fit at each row, at any middle level; or else the fit of ``coef``."""
    model, draws = posterior.model, central(posterior.draws)
    if coef is None and model.from_rows:
        coef = (
            model.estimate[middle_level(model.levels)] if has_levels(posterior) else model.estimate
        )
    draws |= {} if coef is None else {"coef": coef}
    one = dataclasses.replace(posterior, draws={name: a[None] for name, a in draws.items()})
    x, z = _arguments(posterior, data, frame)
    return np.ravel(predictive.predict(jax.random.key(0), one, x, scale_x=z, noise=False))


def _curves(
    posterior: Posterior, data: _Data, grid: Any, level: float
) -> list[tuple[str, Array, list[Array]]]:
    """The label, the middle and the ``(2, rows)`` bands of each curve."""
    new, scale_x = _arguments(posterior, data, grid)
    table = fitted_columns(jax.random.key(0), posterior, new, scale_x, level, data.seen)
    bands = [np.array([table[a], table[b]]) for a, b in _BANDS.values() if a in table]
    labels = ["fit"]
    if has_levels(posterior):
        labels = [f"{a:.7g} quantile" for a in posterior.model.levels]
    return [(a, table["fitted"][:, j], [b[..., j] for b in bands]) for j, a in enumerate(labels)]
