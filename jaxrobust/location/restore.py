"""Move answers back into the data's units, and flag those that rounding has spoilt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust import arrays
from jaxrobust.checks import is_traced
from jaxrobust.location.frame import Frame
from jaxrobust.results import Array, Status
from jaxrobust_kernels.location.solve import Result

_SPACINGS = 100  # A spread must span this many steps of the dtype.
_MIN_DRAWS = 10  # Fewer do not show a posterior's spread.


def restore(
    frame: Frame,
    result: Result,
    spreads: Array,
    size: Array | None = None,
    atom_spacing: float = 0.0,
) -> tuple[Array, Array]:
    """Values in the data's units, and their statuses. NumPy float64 if the frame allows it.

    Args:
        frame: The frame that ``result`` was solved in.
        result: Solutions, with draws first if they are draws.
        spreads: The data's column spreads in that frame.
        size: The number of observations, if ``result`` holds posterior draws.
        atom_spacing: The relative spacing of the dtype of a base measure's atoms.
    """
    with np.errstate(all="ignore"):
        if isinstance(frame.rows, np.ndarray):
            if not is_traced(result):
                result, spreads, size = jax.device_get((result, spreads, size))
                return _restore(np, frame, result, spreads, size, atom_spacing)
            rows, centre, scale = map(frame.cast, (frame.rows, frame.centre, frame.scale))
            low = frame.cast(frame.rows - rows)
            frame = frame._replace(rows=rows, low=low, centre=centre, scale=scale)
        return _restore_on_device(frame, result, spreads, size, atom_spacing)


def _restore(
    xp: Any, frame: Frame, result: Result, spreads: Array, size: Array | None, atom_spacing: Array
) -> tuple[Array, Array]:
    hold = (lambda a: a) if xp is np else lax.stop_gradient
    t, scale, pair = result.value.astype(frame.rows.dtype), frame.scale, result.rows
    value = xp.broadcast_to(frame.centre, t.shape) + scale * t
    # An answer that sits on rows is given with all of their digits.
    on_rows = ((pair[..., 0] >= 0) & (pair.max(axis=-1) < len(frame.rows)))[..., None]
    exact = sum(xp.take(frame.rows, pair[..., i], axis=0, mode="clip") / 2 for i in (0, 1))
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
            solved = xp.finfo(result.value.dtype).eps * distance
            solved = xp.where(on_rows & (t.shape[-1] == 1), 0, solved)
            window = _SPACINGS * xp.maximum(spacing, solved).mean(axis=0)
            coarse |= _collapsed(xp, frame, (fixed[:1] + middle)[0], drawn[0], window)[None]
    coarse |= varies & ~(_SPACINGS * spacing < spread)
    coarse = coarse.any(axis=-1) & (result.status == Status.OK)
    return value, xp.where(coarse, np.int32(Status.LOW_PRECISION), result.status)


def _collapsed(xp: Any, frame: Frame, middle: Array, spread: Array, window: Array) -> Array:
    """Where draws lie within a ``window``, and not because the rows there share one value."""

    def untied(job: tuple[Array, Array]) -> Array:
        d = (frame.rows - job[0][None]) + frame.low
        inside = xp.abs(d) <= job[1][None]
        return xp.where(inside, d, xp.inf).min(axis=0) != xp.where(inside, d, -xp.inf).max(axis=0)

    narrow = spread < window
    if xp is jnp:
        return narrow & lax.map(untied, (middle, window))
    for i in np.flatnonzero(narrow.any(axis=1)):
        narrow[i] &= untied((middle[i], window[i]))
    return narrow


_restore_on_device = jax.jit(functools.partial(_restore, jnp))
