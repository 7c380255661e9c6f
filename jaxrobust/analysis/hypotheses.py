"""Tests of location, by inverting the confidence ellipsoid."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.analysis import contrasts
from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.analysis.regions import Region, build, require_order, variable_name
from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC, Posterior
from jaxrobust.core.status import Status
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace

MOST_LISTED = 5


@pytrees.result
@dataclasses.dataclass(frozen=True)
class LocationTest:
    """The outcome of a test of location.

    Attributes:
        statistic: The squared Mahalanobis distance of the null value from the posterior mean.
        p_value: One less the level at which the confidence ellipsoid reaches the null value.
        region: That ellipsoid, at the level asked for.
        hypothesis: The null hypothesis in words; static.
        null: The value that it calls "null", if one was given.
    """

    statistic: Array
    p_value: Array
    region: Region
    hypothesis: str = dataclasses.field(metadata=STATIC)
    null: Array | None = None

    @property
    def df(self) -> Array:
        """How many dimensions were tested: not those that ``region.unbounded`` marks."""
        return self.region.rank

    @property
    def status(self) -> Array:
        """The region's ``Status``, or ``INVALID_INPUT`` if too few rows left nothing to test."""
        status = self.region.status
        return namespace(status).where(_untested(self.region), Status.INVALID_INPUT, status)[()]

    @property
    def ok(self) -> Array:
        """Whether the test can be trusted."""
        return self.status == Status.OK

    def __repr__(self) -> str:
        single = not is_traced(self) and isinstance(self.p_value, np.generic | jax.Array)
        style = ".4g" if single and self.p_value.ndim == 0 else ""
        untested = int(self.region.unbounded.sum()) if single else 0
        note = f", untested for too few rows={untested}" if untested else ""
        null = "" if self.null is None else f", null={self.null}"
        return (
            f"LocationTest(hypothesis={self.hypothesis!r}{null}, "
            f"statistic={self.statistic:{style}}, df={self.df}, "
            f"p_value={self.p_value:{style}}, ok={self.ok}{note})"
        )


def _untested(region: Region) -> Flag:
    return region.unbounded.reshape(*region.radius.shape, -1).all(axis=-1)


@any_mode
@by_way_of_host
def location_test(
    posterior: Posterior,
    *others: Posterior,
    null: Any = None,
    level: float = 0.95,
    var: str | None = None,
) -> LocationTest:
    """Test that one sample's location is ``null``, or that several samples share a location.

    The p-value is below ``1 - level`` just when ``confidence_region`` at that level excludes the
    null value. Samples may differ in size, spread and shape.

    Args:
        posterior: Of one sample, of a ``difference``, or from ``sample_group_medians``.
        *others: Posteriors of further independent samples, as for ``difference``.
        null: The location of one sample, or the first of two minus the second, with the shape of
            a draw. The default is zero. More samples are tested for equality only.
        level: That of the region in the result; static.
        var: Which variable, if there are several.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> posterior = jaxrobust.sample_median(jax.random.key(0), x)
        >>> bool(jaxrobust.location_test(posterior, null=[5.0, 3.4]).p_value > 0.5)
        True
    """
    if not all(isinstance(other, Posterior) for other in others):
        raise TypeError("Every sample must be a Posterior; give a null value as null=.")
    name, given = variable_name(posterior, var), null is not None
    if others or contrasts.is_grouped(posterior, var):
        samples = contrasts.gather([posterior, *others], var)
        if len(samples.labels) < 2:
            raise ValueError("posterior has one group; use sample_median for a one-sample test.")
        if len(samples.labels) > 2 and given:
            raise ValueError("null needs one or two samples; more are tested for equality.")
        hypothesis = _of_samples(name, samples.labels, bool(others), given)
        posterior, var = contrasts.against_last(samples), None
    else:
        hypothesis = _of_one_sample(posterior, name, given)
    return inverted(posterior, var, hypothesis, null, level)


@by_way_of_host
def inverted(
    posterior: Posterior,
    var: str | None,
    hypothesis: str,
    null: Any,
    level: float,
    estimate: Array | None = None,
) -> LocationTest:
    """The test of ``null``, or of zero, by the confidence ellipsoid that ``build`` gives."""
    region, calibration = build(
        posterior, var, "ellipsoid", level, calibrated=True, estimate=estimate
    )
    given = null is not None
    shape = region.centre.shape[region.radius.ndim :]
    untested = _untested(region)
    if not is_traced(untested) and untested.ndim == 0 and untested:
        raise ValueError(
            "A sample has too few rows to bound any entry at this level, so there is nothing to "
            "test; leave it out, or collect more rows. summary says how many it has."
        )
    require_order("null", null, region.names)
    null = np.zeros(shape) if null is None else checks.numbers("null", null)
    if null.shape != shape and not (null.ndim == 0 and shape == (1,)):
        raise ValueError(f"null must have the shape of a draw, {shape}, not {null.shape}.")
    if not is_traced(null) and not np.isfinite(np.asarray(null)).all():
        raise ValueError("null is not finite; replace NaN and inf.")
    distance = region.distance(null)
    xp = namespace(distance)
    distance = xp.where(xp.isnan(region.radius) | untested, xp.nan, distance)
    null = xp.broadcast_to(xp.asarray(null, distance.dtype), region.centre.shape) if given else None
    with np.errstate(over="ignore"):
        statistic, p_value = (distance**2)[()], calibration.tail(distance)[()]
    return LocationTest(statistic, p_value, region, hypothesis, null)


def listed(names: Sequence[str], noun: str) -> str:
    """A few ``names`` in a sentence, or else how many of ``noun`` there are."""
    if len(names) > MOST_LISTED:
        return f"all {len(names)} {noun}"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _of_one_sample(posterior: Posterior, name: str, given: bool) -> str:
    draws, axes = posterior.variables()[name]
    shape, value = draws.shape[posterior.status.ndim :], "null" if given else "0"
    if (size := math.prod(shape)) == 1:
        return f"{entry_labels(name, shape, axes)[0]} = {value}"
    return f"{name} = {value}, in all {size} entries"


def _of_samples(name: str, labels: Sequence[str], separate: bool, given: bool) -> str:
    if given:
        first, second = ("the first sample", "the second") if separate else labels
        return f"{name} of {first} minus that of {second} = null"
    if separate:
        return f"{name} is equal in {'both' if len(labels) == 2 else f'all {len(labels)}'} samples"
    return f"{name} is equal in {listed(labels, 'groups')}"
