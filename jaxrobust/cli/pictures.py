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
from jaxrobust.regression.predictive import is_mm

matplotlib.use("agg")  # No window, and no search for a display.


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
    if posterior.markov or is_mm(posterior):
        return _regression(posterior, data[0], level)
    return plots.fit(posterior, *data, level=level)


def _regression(posterior: Posterior, frame: Any, level: float) -> Any:
    """The fit, over any outlier weights and the residuals; or leverage, for a resistant fit."""
    resistant = is_mm(posterior) or posterior.model.resistant.carried
    lower = "leverage" if resistant else "residuals"
    upper = "outlier_weights" if resistant or posterior.model.family.law != "normal" else lower
    layout = [["fit", upper], ["fit", lower]]
    _, axes = pyplot.subplot_mosaic(layout, figsize=(12, 6), layout="constrained")  # type: ignore[arg-type]
    for ax in axes.values():
        ax.spines[["top", "right"]].set_visible(False)
    for name in dict.fromkeys([upper, lower]):
        getattr(plots, name)(posterior, frame, ax=axes[name])
    return plots.fit(posterior, frame, level=level, ax=axes["fit"])


def write(axes: Any, path: Path) -> None:
    """Save the figure that holds ``axes``, and close it."""
    figure = np.ravel(axes)[0].figure
    try:
        with replacing(path) as partial:
            figure.savefig(partial, dpi=150)
    finally:
        pyplot.close(figure)
