"""The picture of a regression's fit along one predictor."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.analysis.summaries import summary
from jaxrobust.core import checks, design
from jaxrobust.core.results import Posterior
from jaxrobust.formulas import columns, expressions
from jaxrobust.mm.posterior import leverages
from jaxrobust.plots import canvas
from jaxrobust.plots.canvas import Axes
from jaxrobust.plots.laws import standard_law
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust.quantile_regression.posterior import QuantileRegressionModel
from jaxrobust.regression import predictive
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels.mm import root_weights
from jaxrobust_kernels.numerics.arrays import Array

_NUM_POINTS = 100
_MAX_CURVES = 7
_BANDS = {"credible": 0.35, "predictive": 0.12}  # Their opacities.


class _Data(NamedTuple):
    """The variables behind a fit's predictors, and which of them are categories."""

    frame: Any
    categorical: list[str]
    y: Array
    response: str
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
    band. A fit that bad leverage points carry gets the MM estimate beside it, dashed.

    Args:
        posterior: A regression of any kind.
        x: The predictors, or the frame of a fit by formula.
        y: The responses, unless the fit is by formula.
        scale_x: As in the fit.
        along: The variable on the horizontal axis. The default is the first numeric one.
        level: That of the bands, which are pointwise.
        ax: Where to draw.
    """
    from matplotlib.patches import Patch

    posterior, level = canvas.on_host(posterior), checks.level(level)
    quantiles = isinstance(posterior.model, QuantileRegressionModel)
    if not predictive.is_linear(posterior):
        raise TypeError("posterior must be of a regression or a quantile regression.")
    data = _gather(posterior, *canvas.fetched(x, y, scale_x))
    along, by, held = _roles(data, along, quantiles)
    frame = data.frame.copy()
    for name, value in held.items():
        frame[name] = value
    adjusted, found = data.y, canvas.carrying(posterior)
    if held:
        trusted = None if found is None else found.coef
        there, here = (_centre(posterior, data, rows, trusted) for rows in (frame, data.frame))
        adjusted = data.y + (there - here)

    kept: list[Array] = []
    ax, entries, endless = canvas.panel(ax), [], []
    if discrete := along is None or along in data.categorical:
        codes, ticks = columns.categories(frame[along] if along else [""] * len(frame))
        across = codes + np.random.default_rng(0).uniform(-0.25, 0.25, len(frame))
        ax.set_xticks(range(len(ticks)), [canvas.short(a, 16) for a in ticks], **canvas.TEXT)
        ax.set_xlim(-0.6, max(len(ticks) - 0.4, 1.4))
    else:
        across = frame[along].to_numpy()
    members, groups = columns.categories(frame[by] if by else [""] * len(frame))
    for g, group in enumerate(groups):
        own = members == g
        canvas.dots(ax, across[own], adjusted[own], canvas.colour(g) if by else "0.2", len(own))
        if discrete:
            grid = frame.iloc[np.unique(codes, return_index=True)[1]]
        else:
            grid = frame.iloc[np.full(_NUM_POINTS, own.argmax())].copy()
            values = np.unique(across[own])
            # A variable with few values, such as an indicator, may have no meaning between them.
            if len(values) > 2:
                values = np.linspace(*canvas.extent(across[own]), _NUM_POINTS)
            grid = grid.iloc[: len(values)].assign(**{str(along): values})
        for j, (label, middle, bands) in enumerate(_curves(posterior, data, grid, level)):
            at = None if discrete else grid[along].to_numpy()
            line = _draw(ax, at, middle, bands, canvas.colour(g + j))
            entries.append((line, f"{by} = {group}" if by else label))
            kept += [middle, bands[-1][np.isfinite(bands[-1])]]
            if np.isinf(bands[0]).any():
                endless.append((label, at, bands[0], canvas.colour(g + j)))
        if found:
            middle = _centre(posterior, data, grid, found.coef)
            dashed = _draw(ax, at, middle, [], canvas.colour(g) if by else "0.1")
            dashed.set_linestyle("--")
    tint = canvas.colour(0) if len(entries) == 1 else "0.3"
    if found:
        entries.append((dashed, "resistant fit"))
    for kind, alpha in list(_BANDS.items())[: len(bands)]:
        swatch = Patch(color=tint, alpha=alpha, lw=0)
        entries.append((swatch, f"{canvas.percent(level)} {kind} band"))
    fixed = (f"{a} = {b if a in data.categorical else format(b, '.4g')}" for a, b in held.items())
    title = f"Adjusted to {', '.join(fixed)}" if held else ""
    canvas.name(ax, along or "", data.response, title)
    canvas.legend(ax, entries)
    hidden = canvas.frame(ax, across, adjusted, np.zeros(0), np.concatenate(kept))
    for _, at, band, tint in endless:
        _draw_endless(ax, at, band, tint)
    canvas.caveats(ax, posterior.status, hidden, unbounded=[f"the {a[0]}" for a in endless])
    return ax


def _gather(posterior: Posterior, x: Any, y: Any, scale_x: Any) -> _Data:
    import pandas

    if (formula := posterior.formula) is not None:
        _, responses, _ = predictive.from_frame(posterior, x, y, scale_x)
        table, factors = columns.Columns(x), formula.predictors.factors + formula.scale.factors
        frame = pandas.DataFrame(index=range(len(table)))
        categorical = {expressions.category_column(a.code) for a in factors if a.levels}
        for name in formula.variables:
            series = table.series(name).reset_index(drop=True)
            if name in categorical or isinstance(values := table.values(name), columns.Categories):
                frame[name], categorical = series, categorical | {name}
            else:
                frame[name] = values
        names = [name for name in formula.variables if name in categorical]
        return _Data(frame, names, responses, formula.response.name, [], [])

    model, response = posterior.model, str(getattr(y, "name", None) or "y")
    x, y, scale_x = predictive.from_frame(posterior, x, y, scale_x)
    checks.require_aligned(y, x=x, scale_x=scale_x)
    found: dict[str, Array] = {}
    of_scale = (
        (model.scale_names, len(model.scale_sd))
        if isinstance(model, RegressionModel)
        else (None, 0)
    )
    y, used = np.asarray(design.response(y)), []
    for what, given, known, width in (
        ("x", x, posterior.names, posterior.draws["coef"].shape[-1] - model.intercept),
        ("scale_x", scale_x, *of_scale),
    ):
        array, _ = design.predictors(
            what, predictive.matched_columns(what, given, known, width), len(y)
        )
        names = []
        for j, column in enumerate(np.asarray(array).T):
            # A predictor of the scale that is also one of the fit must move with it.
            same = [a for a in found if what != "x" and np.array_equal(found[a], column)]
            name = known[j] if known else f"{what}{j}"
            names.append(same[0] if same else f"{name} of scale_x" if name in found else name)
            found[names[-1]] = column
        used.append(names)
    return _Data(pandas.DataFrame(found, index=range(len(y))), [], y, response, *used)


def _roles(
    data: _Data, along: str | None, quantiles: bool
) -> tuple[str | None, str | None, dict[str, Any]]:
    """The variable to show across, the one to colour by, and the values of the rest."""
    frame, categorical = data.frame, data.categorical
    if along is None:
        along = next(iter([name for name in frame if name not in categorical] + categorical), None)
    elif along not in frame:
        raise ValueError(f"along must be one of {list(frame)}, not {along!r}.")
    few = [name for name in categorical if frame[name].nunique() <= _MAX_CURVES]
    by = few[0] if few and not quantiles and along not in categorical else None
    held = {
        name: frame[name].mode()[0]
        if name in categorical
        else np.quantile(frame[name], 0.5, method="lower")
        for name in frame
        if name not in (along, by)
    }
    return along, by, held


def _arguments(posterior: Posterior, data: _Data, frame: Any) -> tuple[Any, Any]:
    """``x`` and ``scale_x`` for rows of the variables."""
    if posterior.formula is not None:
        return frame, None
    x, z = (frame[names].to_numpy() if names else None for names in data[-2:])
    return x, z


def _fitted(posterior: Posterior, data: _Data, frame: Any) -> Array:
    """``(draws, levels, rows)`` fitted values."""
    x, z = _arguments(posterior, data, frame)
    values = predictive.predict(jax.random.key(0), posterior, x, scale_x=z, noise=False)
    return np.asarray(values).reshape(len(values), -1, values.shape[-1])


def _centre(posterior: Posterior, data: _Data, frame: Any, coef: Array | None = None) -> Array:
    """The mean fit at each row, over the draws and any levels; or else the fit of ``coef``."""
    draws = {name: a.mean(axis=0, keepdims=True) for name, a in posterior.draws.items()}
    draws |= {} if coef is None else {"coef": coef[None]}
    return _fitted(dataclasses.replace(posterior, draws=draws), data, frame).mean(axis=(0, 1))


def _of_fitted(posterior: Posterior, data: _Data, grid: Any, fitted: Array) -> Posterior:
    """The Bayesian bootstrap of values ``fitted`` on a grid, with the rows behind each."""
    model, k = posterior.model, posterior.draws["coef"].shape[-1]
    # The fit of each unit vector of coefficients is a column of the design.
    units = dataclasses.replace(posterior, draws={"coef": np.eye(k)[:, None]})
    seen, new = (_fitted(units, data, frame)[:, 0].T for frame in (data.frame, grid))
    try:
        whitened = design.whiten("x", seen[:, model.intercept :], None, model.intercept)
    except ValueError as error:
        raise ValueError(f"Bands need the rows that were fitted. {error}") from None
    share = model.num_observations / len(seen)
    if predictive.is_mm(posterior):
        u = predictive.robust_residuals(seen, data.y, model.estimate, model.scale)
        roots = root_weights(u, np.ones(len(seen)))
        inverse = np.linalg.inv(np.linalg.qr(seen * roots[:, None], mode="r"))
        leverage = leverages(seen @ inverse, u, None, (new @ inverse).T) / share
        model = dataclasses.replace(model, leverage={"fit": np.nan_to_num(leverage)})
    else:
        rows, like_quantile = deciding_rows(whitened, None, new)
        model = dataclasses.replace(model, deciding_rows=rows * share, like_quantile=like_quantile)
    return dataclasses.replace(posterior, draws={"fit": fitted}, model=model, axes=())


def _curves(
    posterior: Posterior, data: _Data, grid: Any, level: float
) -> list[tuple[str, Array, list[Array]]]:
    """The label, the mean and the ``(2, rows)`` bands of each curve."""
    fitted, ends = _fitted(posterior, data, grid), [(1 - level) / 2, (1 + level) / 2]
    middle, credible = fitted.mean(axis=0), np.quantile(fitted, ends, axis=0)
    if (model := posterior.model).from_rows:
        table = summary(_of_fitted(posterior, data, grid, fitted), level=level)
        credible = np.reshape([table.lower, table.upper], credible.shape)
        labels = ["fit"]
        if isinstance(model, QuantileRegressionModel):
            labels = [f"{a:.7g} quantile" for a in model.levels]
        return [(label, middle[j], [credible[:, j]]) for j, label in enumerate(labels)]
    x, z = _arguments(posterior, data, grid)
    rows = predictive.checked_rows(posterior, x, None, z, responses=False)
    _, scales = rows.errors(np.arange(len(rows.y)))
    # All rows share evenly spread errors, of either sign, which keeps the band smooth.
    shares = (np.random.default_rng(0).permutation(len(fitted)) + 0.5) / len(fitted)
    errors = (scales * standard_law(model.family.law, rows.shape).ppf((1 + shares) / 2)).T
    new = np.concatenate([fitted[:, 0] - errors, fitted[:, 0] + errors])
    return [("fit", middle[0], [credible[:, 0], np.quantile(new, ends, axis=0)])]


def _draw(ax: Axes, at: Array | None, middle: Array, bands: list[Array], tint: str) -> Any:
    """A curve and its bands. Without ``at``, each point is a bar at its own category."""
    if at is None:
        at = _bars(len(middle))
        middle, bands = np.repeat(middle, 3), [np.repeat(band, 3, axis=1) for band in bands]
    for band, alpha in zip(bands, _BANDS.values(), strict=False):
        ax.fill_between(at, *band, color=tint, alpha=alpha, lw=0)
    return ax.plot(at, middle, color=tint)[0]


def _bars(count: int) -> Array:
    return (np.arange(count)[:, None] + [-0.35, 0.35, np.nan]).ravel()


def _draw_endless(ax: Axes, at: Array | None, band: Array, tint: str) -> None:
    """The stretches of a band that have an infinite end, out to the edge of the view."""
    if at is None:
        at, band = _bars(band.shape[1]), np.repeat(band, 3, axis=1)
    limits = ax.get_ylim()
    # One more point on either side closes the gap to the finite stretches.
    where = np.convolve(np.isinf(band).any(axis=0), [1, 1, 1])[1:-1] > 0
    ends = canvas.beyond_view(band, limits)
    ax.fill_between(at, *ends, where=where, color=tint, alpha=_BANDS["predictive"], lw=0)
    ax.set_ylim(limits)
