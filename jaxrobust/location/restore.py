"""Move answers back into the data's units, and flag those that rounding has spoilt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.core.backend import is_traced
from jaxrobust.core.status import Status
from jaxrobust.location.conditioning import Conditioned
from jaxrobust_kernels import programs
from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.location.newton import NO_ROW
from jaxrobust_kernels.location.solve import Result
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import reach

_SPACINGS = 100  # A spread must span this many steps of the dtype.
_NOISE_SPACINGS = 4
_ACCURACY = 1e-5  # Of a usual solve, over the widest spread.
_MIN_DRAWS = 10  # Fewer do not show a posterior's spread.


def restore(
    frame: Conditioned,
    result: Result,
    spreads: Array,
    size: Array | None = None,
    atom_spacing: float = 0.0,
    *,
    vertices: bool = False,
) -> tuple[Array, Array]:
    """Values in the data's units, and their statuses. NumPy float64 if the frame allows it.

    Args:
        frame: The frame that ``result`` was solved in.
        result: Solutions, with draws first if they are draws.
        spreads: The data's column spreads in that frame. An affine map has its own.
        size: The number of observations, if ``result`` holds posterior draws.
        atom_spacing: The relative spacing of the dtype of a base measure's atoms.
        vertices: Whether draws can pile up on points between the rows, as for a polyhedral norm.
    """
    with np.errstate(all="ignore"):
        if isinstance(frame.rows, np.ndarray):
            if not is_traced(result):
                result, spreads, size = jax.device_get((result, spreads, size))
                return _restore(np, frame, result, spreads, size, atom_spacing, vertices)
            rows, centre, scale = map(frame.cast, (frame.rows, frame.centre, frame.scale))
            low = frame.cast(frame.rows - rows)
            frame = frame._replace(rows=rows, low=low, centre=centre, scale=scale)
        return _restore_on_device(frame, result, spreads, size, atom_spacing, vertices)


def _restore(
    xp: Any,
    frame: Conditioned,
    result: Result,
    spreads: Array,
    size: Array | None,
    atom_spacing: Array,
    vertices: Array,
) -> tuple[Array, Array]:
    hold = (lambda a: a) if xp is np else lax.stop_gradient
    if frame.affine_map is not None:
        extent = 1 + xp.abs(hold(result.value))
        result, spreads = _unmapped(xp, frame.affine_map, result), hold(frame.affine_map.units)
    t = result.value.astype(frame.rows.dtype)
    scale, pair = xp.broadcast_to(frame.scale, t.shape), result.rows.reshape(*t.shape[:-1], 2, -1)
    value = xp.broadcast_to(frame.centre, t.shape) + scale * t
    # An answer that sits on rows is given with all of their digits.
    on_rows = (pair[..., 0, :] >= 0) & (pair.max(axis=-2) < len(frame.rows))
    exact = sum(_pick(xp, frame.rows, pair[..., i, :]) / 2 for i in (0, 1))
    value = xp.where(on_rows, hold(exact) + scale * (t - hold(t)), value)

    frame, fixed, distance = hold(frame), hold(value), scale * xp.abs(hold(t))
    if xp is jnp:  # XLA would otherwise add constant rows to their low digits, and lose those.
        frame = lax.optimization_barrier(frame)
    spacing = arrays.spacing(xp, fixed) * xp.maximum(1, atom_spacing / xp.finfo(value.dtype).eps)
    spread = scale * xp.broadcast_to(spreads, t.shape) + distance
    varies = (xp.broadcast_to(spreads, t.shape) > 0) | (t != 0)
    coarse = ~xp.isfinite(fixed)
    if size is not None:
        offsets = xp.nan_to_num(fixed - fixed[:1])
        middle = offsets.mean(axis=0, keepdims=True)
        drawn = 1.25 * xp.abs(offsets - middle).mean(axis=0, keepdims=True)
        spread = xp.maximum(drawn, 0.1 * spread / xp.sqrt(size))
        if len(t) >= _MIN_DRAWS:
            # A posterior can be far narrower than its distance from the centre, and is then lost
            # in the rounding of the solve too. One column's rows are picked without rounding.
            solved = xp.finfo(frame.x.dtype).eps * distance
            solved = xp.where(on_rows & (pair.shape[-1] == t.shape[-1]), 0, solved)
            window = _SPACINGS * xp.maximum(spacing, solved).mean(axis=0)
            place = (fixed[:1] + middle)[0]
            coarse |= _collapsed(xp, frame, place, drawn[0], window, vertices)[None]
    coarse |= varies & ~(_SPACINGS * spacing < spread)
    if frame.affine_map is None and xp.ndim(frame.scale) == 0:
        coarse &= ~(xp.isfinite(fixed) & _immaterial(xp, frame.scale * spreads, spacing, size))
    if frame.affine_map is not None:
        # Correlated columns have a thin direction, which no one column's spread shows.
        rounding = (spacing / scale) / xp.broadcast_to(spreads, t.shape) + xp.finfo(t.dtype).eps / 2
        rounding_error = _dot(xp)(rounding, xp.abs(frame.affine_map.inverse).T)
        coarse |= ~(_SPACINGS * rounding_error < extent / (1 if size is None else xp.sqrt(size)))
    coarse = coarse.any(axis=-1) & (result.status == Status.OK)
    return value, xp.where(coarse, np.int32(Status.LOW_PRECISION), result.status)


def _immaterial(xp: Any, spreads: Array, spacing: Array, size: Array | None) -> Array:
    """Where a column's rounding is far below the accuracy of an answer, which all columns share.

    Draws give each column an interval too, so it must also be constant but for that rounding.
    """
    small = spacing < _ACCURACY * spreads.max()
    if size is None:
        return small
    return small & (xp.broadcast_to(spreads, spacing.shape) <= _NOISE_SPACINGS * spacing)


def _pick(xp: Any, rows: Array, indices: Array) -> Array:
    """Whole rows, if the last axis of ``indices`` has one entry; or else a row for each column."""
    if indices.shape[-1] == 1:
        return xp.take(rows, indices[..., 0], axis=0, mode="clip")
    flat = xp.clip(indices, 0, len(rows) - 1).reshape(-1, rows.shape[1])
    return xp.take_along_axis(rows, flat, axis=0).reshape(indices.shape)


def _dot(xp: Any) -> Any:
    return np.matmul if xp is np else matmul


def _unmapped(xp: Any, affine_map: AffineMap, result: Result) -> Result:
    """Solutions in an affine map's coordinates, in those of its frame."""
    # NaN goes round the product, or it would spoil the gradient of the axes.
    failed = xp.isnan(result.value).any(axis=-1, keepdims=True)
    offsets = _dot(xp)(
        xp.where(failed, 0, result.value).astype(affine_map.axes.dtype), affine_map.axes.T
    )
    offsets = xp.where(failed, xp.nan, offsets)
    origin, units = (
        xp.broadcast_to(a, offsets.shape) for a in (affine_map.origin, affine_map.units)
    )
    remote = xp.abs(offsets).max(axis=-1) > 1e-8 * reach(offsets.dtype)
    # At p = 1 each axis picks rows of its own, and those say nothing of the columns.
    rows = result.rows if result.rows.shape[-1] == 2 else xp.full_like(result.rows, NO_ROW)
    status = xp.where(remote, np.int32(Status.OUT_OF_RANGE), result.status)
    return result._replace(value=origin + units * offsets, rows=rows, status=status)


def _collapsed(
    xp: Any, frame: Conditioned, middle: Array, spread: Array, window: Array, vertices: Array
) -> Array:
    """Where draws lie within a ``window``, and not because the rows there share one value."""

    def untied(job: tuple[Array, Array]) -> Array:
        d = (frame.rows - job[0][None]) + frame.low
        inside = xp.abs(d) <= job[1][None]
        low, high = xp.where(inside, d, xp.inf).min(0), xp.where(inside, d, -xp.inf).max(0)
        return xp.where(vertices, low < high, low != high)

    narrow = spread < window
    if xp is jnp:
        return narrow & lax.map(untied, (middle, window))
    for i in np.flatnonzero(narrow.any(axis=1)):
        narrow[i] &= untied((middle[i], window[i]))
    return narrow


_restore_on_device = programs.jit()(functools.partial(_restore, jnp))
