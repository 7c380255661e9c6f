"""Compose and write the commands' pictures."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot

from jaxrobust import plots
from jaxrobust.cli.running import note
from jaxrobust.core.files import replacing
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics.rows import has_levels
from jaxrobust.regression.scored import is_mm

matplotlib.use("agg")  # No window, and no search for a display.

_FIT_WIDTH, _WIDTH, _HEIGHT = 6.4, 4.2, 7.2  # Inches.
_MAX_SLOPES = 5


def draw(posterior: Posterior, data: tuple[Any, ...], level: float) -> Any:
    """The axes of the picture that suits a posterior. Without its data, that is of marginals."""
    if not data:
        return plots.marginals(posterior, level=level)
    if posterior.formula is None:
        try:
            return plots.regions(posterior, *data, level=level)
        except ValueError as error:  # Too few rows for a joint region over all the columns.
            note(f"Drawing marginals in place of regions. {error}")
            return plots.marginals(posterior, level=level)
    if posterior.formula.predictors.empty_cells or posterior.formula.scale.empty_cells:
        return plots.marginals(posterior, level=level)  # A curve could pass through such a cell.
    frame, weights = data
    return _regression(posterior, frame, weights, level)


def _regression(posterior: Posterior, frame: Any, weights: Any, level: float) -> Any:
    """The fit, beside the pictures that judge a regression of its kind."""
    if has_levels(posterior):
        return _quantiles(posterior, frame, weights, level)
    last = ["outlier_weights", "residuals"]
    if is_mm(posterior) or posterior.model.resistant.carried:
        last = ["outlier_weights", "leverage"]
    elif posterior.model.family.law == "normal":
        last = ["residual_trend", "residuals"]
    axes = _mosaic([["residual_trend", "qq"], last])
    for name, ax in axes.items():
        options = {"level": level} if name in ("fit", "qq") else {}
        options |= {"weights": weights} if name == "residual_trend" else {}
        getattr(plots, name)(posterior, frame, ax=ax, **options)
    return axes["fit"]


def _quantiles(posterior: Posterior, frame: Any, weights: Any, level: float) -> Any:
    """The fit and its residuals, and with several levels the first slopes against those."""
    names = posterior.variables()["coef"].axes[-1].labels or ()
    slopes = names[posterior.model.intercept :] or names
    slopes = slopes[: _MAX_SLOPES * (len(posterior.model.levels) > 1)]
    cells: list[Any] = ["residual_trend", *range(len(slopes))]
    cells += ["qq"] * (len(cells) % 2)
    axes = _mosaic([cells[: len(cells) // 2], cells[len(cells) // 2 :]])
    plots.residual_trend(posterior, frame, weights=weights, ax=axes["residual_trend"])
    if "qq" in axes:
        plots.qq(posterior, frame, level=level, ax=axes["qq"])
    if slopes:
        panels = [axes[j] for j in range(len(slopes))]
        plots.coefficients(posterior, var=slopes, level=level, ax=panels)
    return plots.fit(posterior, frame, level=level, ax=axes["fit"])


def _mosaic(layout: list[list[Any]]) -> dict[Any, Any]:
    """Axes by name: the fit's, and beside them those of ``layout``, which are laid out apart."""
    count = len(layout[0])
    figure = pyplot.figure(figsize=(_FIT_WIDTH + _WIDTH * count, _HEIGHT), layout="constrained")
    parts: Any = figure.subfigures(1, 2, width_ratios=[_FIT_WIDTH, _WIDTH * count])
    axes = {"fit": parts[0].subplots()} | parts[1].subplot_mosaic(layout)
    for ax in axes.values():
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def write(axes: Any, path: Path) -> None:
    """Save the figure that holds ``axes``, and close it."""
    figure = np.ravel(axes)[0].figure.figure  # The whole, of which it may be a part.
    try:
        with replacing(path) as partial:
            figure.savefig(partial, dpi=150)
    finally:
        pyplot.close(figure)
