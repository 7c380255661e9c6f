"""The groups of ArviZ's layout that need a regression's data."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.results import Posterior, netcdf_name
from jaxrobust.formulas.recording import as_recorded
from jaxrobust.regression import predictive, scored
from jaxrobust.regression.model import RegressionModel

if TYPE_CHECKING:
    import xarray

_AXES = "chain", "draw", "row"


def of_data(
    posterior: Posterior, x: Any, y: Any, scale_x: Any, key: jax.Array | None
) -> dict[str, "xarray.Dataset"]:
    """Those of the observed data, and for a likelihood of its values and of replicated data."""
    import xarray

    if not scored.is_linear(posterior):
        raise TypeError("Only a regression's to_arviz takes data; call it without arguments.")
    name = "y" if posterior.formula is None else posterior.formula.response.name
    index, x = scored.row_labels(posterior, x, y), scored.without_dropped(posterior, x)
    name = netcdf_name(name) + "_" * (name in _AXES)
    recorded = jax.tree.map(np.asarray, scored.observed(posterior, x, y, scale_x))
    rows = {"row": _coordinates(index, len(recorded.y))}
    groups = {"observed_data": xarray.Dataset({name: ("row", recorded.y)}, rows)}
    if not isinstance(posterior.model, RegressionModel):
        scored.linear_rows(posterior, x, y, scale_x)
        return groups
    checked = scored.checked_rows(posterior, x, y, scale_x, fitted=True)
    by_draw = {"log_likelihood": predictive.log_likelihood(posterior, x, y, scale_x=scale_x)}
    key, law = jax.random.key(0) if key is None else checks.key(key), posterior.model.family.law
    replicas = np.asarray(checked._replace(y=0 * checked.y).map(predictive.deviations, law, key))
    if posterior.formula is not None:
        replicas = replicas + posterior.formula.offsets(x)
    step = None if checked.rounding is None else float(checked.rounding)
    by_draw["posterior_predictive"] = as_recorded(
        replicas, recorded.y, recorded.lower, recorded.upper, step
    )
    shape = posterior.num_chains, len(posterior.status) // posterior.num_chains, len(recorded.y)
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), **rows}
    for group, values in by_draw.items():
        groups[group] = xarray.Dataset({name: (_AXES, np.asarray(values).reshape(shape))}, coords)
    return groups


def _coordinates(index: Any, num_rows: int) -> Any:
    """The rows' labels, if they tell them apart on one level, and otherwise their places."""
    usable = index is not None and len(set(index)) == num_rows and getattr(index, "nlevels", 1) == 1
    return np.asarray(index) if usable else np.arange(num_rows)
