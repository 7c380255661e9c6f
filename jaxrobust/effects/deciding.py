"""The rows that decide the fitted values of a Bayesian bootstrap."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrobust.core import design
from jaxrobust.core.results import Posterior
from jaxrobust.mm.loadings import leverage_of, variance_shares
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust.regression.predictive import robust_residuals
from jaxrobust.regression.scored import is_mm
from jaxrobust_kernels.mm import root_weights
from jaxrobust_kernels.numerics.arrays import Array

ModelOf = Callable[[Array], Any]
"""From ``(m, k)`` rows of predictors to a model that describes their values, named "fitted"."""


def fitted_models(posterior: Posterior, seen: tuple[Array, Array] | None) -> ModelOf | None:
    """By an MM fit's moments, or else by the fitted rows if they are ``seen``; or None.

    Those rows come without weights or clusters, so each counts for an equal part of the sample.
    """
    model, replace = posterior.model, dataclasses.replace
    if is_mm(posterior) and model.moments is not None:
        return lambda new: replace(model, leverage={"fitted": leverage_of(model.moments, new)})
    if seen is None:
        return None
    (x, y), worth = seen, model.num_observations / len(seen[0])
    try:
        whitened = design.whiten("x", x[:, model.intercept :], None, model.intercept)
    except ValueError as error:
        raise ValueError(f"Bands need the rows that were fitted. {error}") from None

    def of_quantiles(new: Array) -> Any:
        rows, like_quantile = deciding_rows(whitened, None, new)
        return replace(model, deciding_rows=rows * worth, like_quantile=like_quantile)

    if not is_mm(posterior):
        return of_quantiles
    u = robust_residuals(x, y, model.estimate, model.scale)
    x = x * root_weights(u, np.ones(len(x)))[:, None]
    inverse = np.linalg.inv(np.linalg.qr(x, mode="r"))
    x = x @ inverse

    def of_mm_fit(new: Array) -> Any:
        leverage = (variance_shares(x, new @ inverse) ** 2).sum(axis=0) / worth
        return replace(model, leverage={"fitted": np.nan_to_num(leverage)})

    return of_mm_fit
