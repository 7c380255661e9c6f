"""Regions that hold a share of the draws, or that cover the truth in a share of samples."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis import failures
from jaxrobust.analysis.allowance import Allowance
from jaxrobust.analysis.calibration import Calibration, around_estimate, as_drawn, calibrate
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.marginals import intervals_of
from jaxrobust.analysis.moments import Moments, held_in, holding, length, moments_of, thickness
from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import Evidence, model_of
from jaxrobust.core.results import STATIC, Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust_kernels import programs
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array, namespace

MAX_ELLIPSOID = 4096
_LEAST_OUTSIDE = 5  # Draws that must lie outside a confidence box to place its sides.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Region:
    """An ellipsoid or a box around the mean of draws with ``d`` entries each.

    Attributes:
        centre: With the shape of one draw.
        lower: The lower corner of the box, or of the least box around the ellipsoid.
        upper: Its upper corner.
        axes: ``(d, d)``: each row is a principal axis of the ellipsoid, over ``centre.ravel()``.
            None for a box.
        semi_axes: ``(d,)``: their half-lengths, longest first; for a box, half of each side.
        radius: The distance of the boundary from the centre, in posterior standard deviations.
        rank: How many dimensions the draws span. Below ``d`` the region is flat.
        log_volume: Stays in range where ``volume`` does not.
        unbounded: With the shape of one draw: the entries that too few rows cannot bound. A
            confidence region holds any value of those; a credible region is only marked.
        status: The worst ``Status`` among the draws, or ``INVALID_INPUT`` for a NaN region.
            Failures too few to move the region are left out of it, and of its status.
        num_failed: How many draws are not ``ok``.
        unit: ``(d,)`` standard deviations, which ``distance`` divides by.
        whitening: ``(d, d)``, which it then multiplies by. None for a box.
        names: The labels of a draw's last axis, or None.
    """

    centre: Array
    lower: Array
    upper: Array
    axes: Array | None
    semi_axes: Array
    radius: Array
    rank: Array
    log_volume: Array
    unbounded: Array
    status: Array
    num_failed: Array
    unit: Array
    whitening: Array | None
    kind: str = dataclasses.field(metadata=STATIC)
    level: float = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether the region can be trusted."""
        return self.status == Status.OK

    @property
    def volume(self) -> Array:
        """The volume in ``d`` dimensions; zero if the region is flat."""
        with np.errstate(over="ignore"):
            return namespace(self.log_volume).exp(self.log_volume)

    @any_mode
    def distance(self, point: Any) -> Array:
        """How far points lie from the centre, on the scale of ``radius``.

        Args:
            point: One point with the shape of a draw, or an array of them. Its leading axes
                broadcast against those of a batch of regions.
        """
        require_order("point", point, self.names)
        batch = self.radius.shape
        shape, point = self.centre.shape[len(batch) :], checks.numbers("point", point)
        point = point.reshape(shape) if point.ndim == 0 and math.prod(shape) == 1 else point
        leading = point.shape[: max(point.ndim - len(shape), 0)]
        if point.shape != leading + shape:
            raise ValueError(
                f"point must have the shape of one draw, {shape}, after any leading axes, "
                f"not {point.shape}."
            )
        if not is_traced(point) and np.isnan(np.asarray(point)).any():
            raise ValueError("point holds NaN; drop or impute it.")
        try:
            both = np.broadcast_shapes(leading, batch)
        except ValueError:
            raise ValueError(
                f"The leading axes {leading} of point do not match the batch {batch} of regions."
            ) from None
        xp = np if isinstance(self.unit, np.ndarray) and not is_traced(point) else jnp
        lift = functools.partial(_lift, rank=len(both) + 2)
        with np.errstate(all="ignore"):
            z = _subtract(
                xp, lift(point.reshape(*leading, 1, -1)), lift(self.centre.reshape(*batch, 1, -1))
            )
            z = z / lift(self.unit[..., None, :])
            free = lift((self.upper == np.inf).reshape(*batch, 1, -1))
            z = xp.where(free & ~xp.isnan(z), 0, z)
            # A point too remote for the dtype would otherwise come out as NaN.
            z = xp.clip(z, -1e30, 1e30)
            if self.whitening is None:
                return length(z, None)[..., 0]
            if not batch:
                return length(z.reshape(-1, z.shape[-1]), self.whitening).reshape(both)[()]
            return length(z, lift(self.whitening))[..., 0]

    @any_mode
    def contains(self, point: Any) -> Array:
        """Whether points, as for ``distance``, lie in the region. A NaN region holds none."""
        distance = self.distance(point)
        return distance <= _lift(self.radius, distance.ndim)

    def __repr__(self) -> str:
        parts = {"kind": repr(self.kind), "level": self.level}
        if np.ndim(self.radius) == 0 and not is_traced(self):
            parts |= {"lower": self.lower, "upper": self.upper, "ok": self.ok}
            if self.unbounded.any():
                parts["unbounded"] = f"{self.unbounded} (too few rows)"
        return f"Region({', '.join(f'{name}={value}' for name, value in parts.items())})"


def require_order(name: str, value: Any, names: tuple[str, ...] | None) -> None:
    """Refuse a pandas argument whose last axis carries some of ``names`` in other places."""
    if names and hasattr(value, "axes"):
        labels = tuple(map(str, value.axes[-1]))
        if labels != names and set(labels) & set(names) and len(names) > 1:
            raise ValueError(f"{name} has the labels {labels}, not {names}; reindex it.")


def _lift(a: Array, rank: int) -> Array:
    return a.reshape((1,) * (rank - a.ndim) + a.shape)


def _subtract(xp: Any, point: Array, centre: Array) -> Array:
    """``point - centre``, keeping the digits of a host centre when the point is traced."""
    if xp is np:
        return np.asarray(point, np.float64) - centre
    if not isinstance(centre, np.ndarray):
        return point - centre
    high = centre.astype(jnp.result_type(float))
    return jax.lax.optimization_barrier(point - high) - (centre - high)


@any_mode
@by_way_of_host
def credible_region(
    posterior: Posterior, *, level: float = 0.95, kind: str = "ellipsoid", var: str | None = None
) -> Region:
    """The region around the draws' mean that holds ``level`` of them.

    It covers the truth at that level only when there are many rows for each entry of a draw.
    ``confidence_region`` corrects that.

    Args:
        posterior: Any posterior, or a batch of them.
        level: Between 0 and 1; static.
        kind: ``"ellipsoid"``, shaped by the draws' covariance, or ``"box"``, whose sides are
            one multiple of each entry's standard deviation.
        var: Which variable, if there are several. The region is joint over all of its entries.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> posterior = jaxrobust.sample_median(jax.random.key(0), x)
        >>> float(jaxrobust.credible_region(posterior).contains(posterior.draws["median"]).mean())
        0.95
    """
    return build(posterior, var, kind, level, calibrated=False)[0]


@any_mode
@by_way_of_host
def confidence_region(
    posterior: Posterior, *, level: float = 0.95, kind: str = "ellipsoid", var: str | None = None
) -> Region:
    """The region around the draws' mean that covers the truth in ``level`` of repeated samples.

    It has the shape of ``credible_region``, which describes the arguments, and a calibrated size.
    That is sharp for the spatial median; other posteriors get only the corrections that widen.
    Entries that the rows cannot bound are left free, and the region is that of the rest. For a
    regression with a likelihood, it is the credible region.

    Raises:
        ValueError: If there are too few observations for the columns or the prior.
            Traced or in a batch, that region is NaN with the status ``INVALID_INPUT``.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> region = jaxrobust.confidence_region(jaxrobust.sample_median(jax.random.key(0), x))
        >>> region.contains([[5.0, 3.4], [5.0, 3.0]])
        array([ True, False])
    """
    return build(posterior, var, kind, level, calibrated=True)[0]


def variable_name(posterior: Any, var: str | None) -> str:
    """``var``, if the posterior has it, or the name of its only variable."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not {type(posterior).__name__}.")
    names = list(posterior.variables())
    if var is None and len(names) == 1:
        return names[0]
    if var is None or var not in names:
        raise ValueError(f"var must name one of the variables {names}, not {var!r}.")
    return var


def least_draws(kind: str, level: float, d: int, calibrated: bool) -> int:
    """How many draws a region of ``d`` entries needs. Raises if no number would do."""
    if kind == "box":
        return max(round(_LEAST_OUTSIDE / (1 - level)) * calibrated, 2)
    if d > MAX_ELLIPSOID:
        raise ValueError(
            f'An ellipsoid has at most {MAX_ELLIPSOID} dimensions, not {d}; use kind="box".'
        )
    return d + 2


def build(
    posterior: Posterior,
    var: str | None,
    kind: str,
    level: float,
    *,
    calibrated: bool,
    estimate: Array | None = None,
) -> tuple[Region, Any]:
    """A checked region and, if it is ``calibrated``, its ``Calibration``.

    Given the ``estimate`` of gaps between quantiles, it is Wald's ellipsoid around that.
    """
    if kind not in ("ellipsoid", "box"):
        raise ValueError(f'kind must be "ellipsoid" or "box", not {kind!r}.')
    name, level, status = variable_name(posterior, var), checks.level(level), posterior.status
    draws, axes = posterior.variables()[name]
    d = math.prod(draws.shape[status.ndim :])
    if d == 0 or draws.dtype.kind == "c":
        raise ValueError(f"The variable {name!r} must hold real numbers, and at least one.")
    evidence = model_of(posterior).evidence(posterior, name) if calibrated else None
    least = least_draws(kind, level, d, evidence is not None and not evidence.parametric)
    if status.shape[-1] < least:
        raise ValueError(
            f"This {kind}, in {d} dimensions at level {level}, needs num_draws of at least "
            f"{least}, not {status.shape[-1]}, and more to be accurate."
        )
    allowance = allowance_for(posterior, name, level)
    if isinstance(draws, np.ndarray):
        status, evidence, allowance = jax.device_get((status, evidence, allowance))
        with np.errstate(all="ignore"):
            region, calibration = _build(draws, status, evidence, allowance, estimate, kind, level)
    else:
        facts = status, evidence, allowance, estimate
        region, calibration = _build_on_device(draws, *facts, kind, level)
    if calibration is not None and status.ndim == 1 and not is_traced(calibration):
        calibration.shortfalls.refuse()
    warn_of_failures(region.status, "regions")
    return dataclasses.replace(region, names=axes[-1].labels if axes else None), calibration


def _build(
    draws: Array,
    statuses: Array,
    evidence: Evidence | None,
    allowance: Allowance,
    estimate: Array | None,
    kind: str,
    level: float,
) -> tuple[Region, Calibration | None]:
    xp, shape = namespace(draws), statuses.shape[:-1] + draws.shape[statuses.ndim :]
    excused = failures.excused(statuses, level)
    draws = failures.without(draws.reshape(*statuses.shape, -1), excused)
    stated = None
    if allowance.curve is not None or (evidence is not None and evidence.derivations):
        stated = intervals_of(draws, allowance, level)[2]
        below, above = (
            xp.where(xp.isinf(a), 0, b) for a, b in zip(stated, allowance, strict=False)
        )
        allowance = allowance._replace(below=below, above=above)
    free, middle = allowance.unbounded & (evidence is not None), draws.mean(axis=-2)
    draws = xp.where(free[..., None, :] & xp.isfinite(draws), xp.zeros((), draws.dtype), draws)
    d, moments = draws.shape[-1], moments_of(draws, kind == "box")
    valid, calibration = ~xp.isnan(moments.centre[..., 0]), None
    if evidence is None:
        radius = holding(moments.distances, level)
    elif evidence.parametric:
        radius, calibration = holding(moments.distances, level), as_drawn(moments)
    elif estimate is not None:
        centre = xp.where(free, 0, estimate.reshape(free.shape)).astype(moments.centre.dtype)
        calibration = around_estimate(evidence, draws, moments, centre)
        moments = moments._replace(centre=xp.where(valid[..., None], centre, xp.nan))
        radius, valid = calibration.radius(level), valid & calibration.shortfalls.none
    else:
        if (parts := evidence.sample_draws) is not None:
            parts = failures.without(parts.reshape(*statuses.shape, -1), excused)
            evidence = dataclasses.replace(evidence, sample_draws=parts)
        calibration = calibrate(evidence, allowance, draws, moments)
        if stated is not None:
            calibration = _reaching(calibration, stated, moments, level)
        radius, valid = calibration.radius(level), valid & calibration.shortfalls.none
    # Draws on the boundary stay inside, and a flat region keeps the thickness of its rounding.
    dtype, oblique = held_in(draws), moments.rank < moments.varies.sum(axis=-1)
    eps = float(jnp.finfo(dtype).eps)
    radius = radius * (1 + 64 * eps) + oblique * radius * (eps / thickness(dtype) / 2)
    radius = xp.where(valid, xp.where(moments.rank > 0, radius, xp.maximum(radius, d)), xp.nan)
    half = radius[..., None] * moments.unit * moments.varies
    log_volume = xp.log(moments.unit).sum(axis=-1) + d * xp.log(radius)
    if moments.whitening is None:
        axes, semi_axes, log_volume = None, half, log_volume + d * math.log(2)
    else:
        _, lengths, axes = arrays.linalg(xp).svd(moments.spread, full_matrices=False)
        spanned = xp.broadcast_to(xp.arange(d), lengths.shape) < moments.rank[..., None]
        semi_axes = (radius * moments.unit.max(axis=-1))[..., None] * lengths * spanned
        ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
        diagonal = xp.diagonal(moments.whitening, axis1=-2, axis2=-1)
        log_volume += ball - xp.log(xp.abs(diagonal)).sum(axis=-1)
    log_volume = xp.where(valid & (moments.rank < d), -xp.inf, log_volume)
    free &= valid[..., None]
    centre, half = xp.where(free, middle, moments.centre), xp.where(free, xp.inf, half)
    axes, semi_axes = (None, half) if axes is None else _with_free_axes(axes, semi_axes, free)
    status = xp.where(valid, failures.verdict(statuses, level), np.int32(Status.INVALID_INPUT))
    region = Region(
        centre=centre.reshape(shape),
        lower=(centre - half).reshape(shape),
        upper=(centre + half).reshape(shape),
        axes=axes,
        semi_axes=semi_axes,
        radius=radius[()],
        rank=moments.rank,
        log_volume=xp.where(free.any(axis=-1), xp.inf, log_volume)[()],
        unbounded=allowance.unbounded.reshape(shape),
        status=status[()],
        num_failed=(statuses != Status.OK).sum(axis=-1),
        unit=moments.unit,
        whitening=moments.whitening,
        kind=kind,
        level=level,
    )
    return region, calibration


def _reaching(
    calibration: Calibration, stated: tuple[Array, Array], moments: Moments, level: float
) -> Calibration:
    """Widen a region of derived draws until it spans each entry's ``stated`` interval."""
    xp = namespace(moments)
    reach = xp.maximum(moments.centre - stated[0], stated[1] - moments.centre) / moments.unit
    needed = xp.where(moments.varies, reach, 0).max(axis=-1).astype(moments.unit.dtype)
    lacking = xp.maximum(needed - calibration.radius(level), 0)
    return calibration._replace(bias=calibration.bias + lacking)


def _with_free_axes(axes: Array, semi_axes: Array, free: Array) -> tuple[Array, Array]:
    """Put an infinite axis along each ``free`` entry first, in place of a flat one at the end."""
    xp, d = namespace(axes), free.shape[-1]
    place = xp.broadcast_to(xp.arange(d), free.shape)
    old = place - free.sum(axis=-1, keepdims=True)
    along = free[..., None, :] & (free.cumsum(axis=-1)[..., None, :] == place[..., None] + 1)
    kept = xp.take_along_axis(axes, xp.maximum(old, 0)[..., None], axis=-2)
    lengths = xp.take_along_axis(semi_axes, xp.maximum(old, 0), axis=-1)
    return xp.where(old[..., None] < 0, along, kept), xp.where(old < 0, xp.inf, lengths)


_build_on_device = programs.jit("kind", "level")(_build)
