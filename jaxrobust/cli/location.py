"""``jaxrobust median`` and ``jaxrobust quantile``."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas

from jaxrobust.bootstrap.groups import combined_labels
from jaxrobust.cli.measurements import Directions, Measurements
from jaxrobust.cli.output import Report
from jaxrobust.cli.reader.cells import Column
from jaxrobust.cli.rows import numbered_as_in_file
from jaxrobust.cli.running import working
from jaxrobust.core.results import Axis
from jaxrobust.location.groups import sample_group_medians, sample_group_quantiles, suggest_affine
from jaxrobust.location.posterior import sample_median, sample_quantile


def median(data: Measurements, seed: int, affine: bool, draws: int) -> Report:
    """The posterior of the median, or of each group's."""
    key, (x, groups, options) = jax.random.key(seed), _arguments(data, affine, draws)
    with working(f"Drawing {draws} medians of {len(x)} rows"), numbered_as_in_file(x):
        if groups is None:
            _suggest_affine(x, data.p, affine)
            posterior = sample_median(key, x, **options)
        else:
            posterior = sample_group_medians(key, x, groups, **options)
    return Report(posterior, (x, groups))


def quantile(
    data: Measurements, directions: Directions, seed: int, affine: bool, draws: int
) -> Report:
    """The joint posterior of quantiles, labelled by their directions or levels."""
    key, (x, groups, options) = jax.random.key(seed), _arguments(data, affine, draws)
    u, labels = directions
    with working(f"Drawing {draws} quantiles of {len(x)} rows"), numbered_as_in_file(x):
        if groups is None:
            _suggest_affine(x, data.p, affine)
            posterior = sample_quantile(key, x, u, **options)
        else:
            posterior = sample_group_quantiles(key, x, groups, u, **options)
    *by_group, _, by_column = posterior.variables()["quantile"].axes
    axes = *by_group, Axis("direction", labels), by_column
    posterior = dataclasses.replace(posterior, axes=(("quantile", axes),))
    return Report(posterior, (x,) if x.shape[1] > 1 and groups is None else ())


def _arguments(
    data: Measurements, affine: bool, draws: int
) -> tuple[pandas.DataFrame, "Column | None", dict[str, Any]]:
    """The rows, their groups, and the sampler's options."""
    frame, options = data.frame, {"p": data.p, "affine": affine, "num_draws": draws}
    groups = pandas.Series(combined_labels(frame[data.by]), frame.index) if data.by else None
    return frame[data.names], groups, data.rows.for_sampler(frame, data.names) | options


def _suggest_affine(x: pandas.DataFrame, p: float, affine: bool) -> None:
    if not affine:
        suggest_affine(x.to_numpy(), tuple(x.columns), np.zeros(len(x), int), p)
