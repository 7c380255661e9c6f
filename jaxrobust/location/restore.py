"""Move answers back into the data's units, and flag those that rounding has spoilt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import LEAST_SPREAD, MIN_DRAWS, SD_PER_DEVIATION, SPACINGS
from jaxrobust.core.status import Status, flagged
from jaxrobust.location.conditioning import Conditioned
from jaxrobust_kernels.location import NO_ROW, AffineMap, Result
from jaxrobust_kernels.numerics.arrays import Array, anywhere, held, namespace, spacing
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import reach

_NOISE_SPACINGS = 4
ACCURACY = 1e-5  # Of a usual solve, over the widest spread.


def restore(
    frame: Conditioned,
    result: Result,
    spreads: Array | None,
    size: Array | float | None = None,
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
    if isinstance(frame.rows, np.ndarray) and not is_traced(result):
        result, spreads, size = jax.device_get((result, spreads, size))
    elif isinstance(frame.rows, np.ndarray):
        with np.errstate(all="ignore"):
            rows, centre, scale = map(frame.cast, (frame.rows, frame.centre, frame.scale))
            low = frame.cast(frame.rows - rows)
        frame = frame._replace(rows=rows, low=low, centre=centre, scale=scale)
    return _restore(frame, result, spreads, size, atom_spacing, vertices)


class _Answers(NamedTuple):
    """Solutions in the data's units, each part with the shape of ``value``.

    Attributes:
        spacing: That of the dtype at ``value``, or of the atoms' dtype if it is coarser.
        distance: From the frame's centre.
        exact: Where ``value`` is an entry of one column, picked without rounding.
    """

    value: Array
    spacing: Array
    distance: Array
    exact: Array


@anywhere()
def _restore(
    frame: Conditioned,
    result: Result,
    spreads: Array | None,
    size: Array | float | None,
    atom_spacing: float,
    vertices: bool,
) -> tuple[Array, Array]:
    xp, mapped = namespace(frame, result), held(result.value)
    if frame.affine_map is not None:
        result, spreads = _unmapped(frame.affine_map, result), held(frame.affine_map.units)
    assert spreads is not None
    value, answers = _in_data_units(frame, result, atom_spacing)
    # XLA would otherwise add constant rows to their low digits, and lose those.
    frame = frame if xp is np else lax.optimization_barrier(held(frame))
    coarse = _too_coarse(frame, answers, spreads, size, vertices)
    if frame.affine_map is not None:
        # Correlated columns have a thin direction, which no one column's spread shows.
        units = xp.broadcast_to(frame.scale * spreads, value.shape)
        rounding = answers.spacing / units + xp.finfo(value.dtype).eps / 2
        error = matmul(rounding, abs(frame.affine_map.inverse).T)
        coarse |= ~(SPACINGS * error < (1 + abs(mapped)) / (1 if size is None else size**0.5))
    return value, flagged(result.status, coarse.any(axis=-1))


def _in_data_units(
    frame: Conditioned, result: Result, atom_spacing: float
) -> tuple[Array, _Answers]:
    """The values with their derivatives, and what is known of their rounding."""
    xp, t = namespace(frame, result), result.value.astype(frame.rows.dtype)
    scale, pair = xp.broadcast_to(frame.scale, t.shape), result.rows.reshape(*t.shape[:-1], 2, -1)
    # An answer that sits on rows is given with all of their digits.
    on_rows = (pair[..., 0, :] >= 0) & (pair.max(axis=-2) < len(frame.rows))
    midpoint = sum(_pick(frame.rows, pair[..., i, :]) / 2 for i in (0, 1))
    value = xp.broadcast_to(frame.centre, t.shape) + scale * t
    value = xp.where(on_rows, held(midpoint) + scale * (t - held(t)), value)
    steps = spacing(xp, held(value)) * xp.maximum(1, atom_spacing / xp.finfo(value.dtype).eps)
    exact = on_rows & (pair.shape[-1] == t.shape[-1])
    return value, held(_Answers(value, steps, scale * abs(t), exact))


def _too_coarse(
    frame: Conditioned,
    answers: _Answers,
    spreads: Array,
    size: Array | float | None,
    vertices: bool,
) -> Array:
    """Where the spacing of the answers is not far below their spread, or the posterior's."""
    xp, (value, steps, distance, exact) = namespace(frame, answers), answers
    spread = xp.broadcast_to(frame.scale * spreads, value.shape) + distance
    varies, coarse = spread != 0, ~xp.isfinite(value)
    if size is not None:
        offsets = xp.nan_to_num(value - value[:1])
        middle = offsets.mean(axis=0, keepdims=True)
        drawn = SD_PER_DEVIATION * abs(offsets - middle).mean(axis=0, keepdims=True)
        spread = xp.maximum(drawn, LEAST_SPREAD * spread / xp.sqrt(size))
        if len(value) >= MIN_DRAWS:
            # A posterior can be far narrower than its distance from the centre, and is then lost
            # in the rounding of the solve too.
            solved = xp.where(exact, 0, xp.finfo(frame.x.dtype).eps * distance)
            window = SPACINGS * xp.maximum(steps, solved).mean(axis=0)
            coarse |= _collapsed(frame, (value[:1] + middle)[0], drawn[0], window, vertices)[None]
    coarse |= varies & ~(SPACINGS * steps < spread)
    if frame.affine_map is None and xp.ndim(frame.scale) == 0:
        coarse &= ~(xp.isfinite(value) & _immaterial(frame.scale * spreads, steps, size))
    return coarse


def _immaterial(spreads: Array, steps: Array, size: Array | float | None) -> Array:
    """Where a column's rounding is far below the accuracy of an answer, which all columns share.

    Draws give each column an interval too, so it must also be constant but for that rounding.
    """
    small = steps < ACCURACY * spreads.max()
    if size is None:
        return small
    return small & (namespace(steps).broadcast_to(spreads, steps.shape) <= _NOISE_SPACINGS * steps)


def _pick(rows: Array, indices: Array) -> Array:
    """Whole rows, if the last axis of ``indices`` has one entry; or else a row for each column."""
    xp = namespace(rows, indices)
    if indices.shape[-1] == 1:
        return xp.take(rows, indices[..., 0], axis=0, mode="clip")
    flat = xp.clip(indices, 0, len(rows) - 1).reshape(-1, rows.shape[1])
    return xp.take_along_axis(rows, flat, axis=0).reshape(indices.shape)


def _unmapped(affine_map: AffineMap, result: Result) -> Result:
    """Solutions in an affine map's coordinates, in those of its frame."""
    xp = namespace(affine_map, result)
    # NaN goes round the product, or it would spoil the gradient of the axes.
    failed = xp.isnan(result.value).any(axis=-1, keepdims=True)
    offsets = matmul(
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
    frame: Conditioned, middle: Array, spread: Array, window: Array, vertices: bool
) -> Array:
    """Where draws lie within a ``window``, and not because the rows there share one value."""
    xp = namespace(frame, middle)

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
