"""Move data into coordinates that float32 can solve in, and move the answers back.

One robust centre and one scale serve all columns, because the norm ties their units together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxrobust.checks import Values, is_traced
from jaxrobust.results import Array, Status
from jaxrobust_kernels.location.measures import Directions
from jaxrobust_kernels.location.problem import reach, shorten
from jaxrobust_kernels.location.solve import Result
from jaxrobust_kernels.order import lower_quantile, typical_size


class Frame(NamedTuple):
    """Data as given and as conditioned. All NumPy or all JAX.

    Attributes:
        rows: The data as given, ``(n, k)``.
        x: ``(rows - centre) / scale`` as ``(k, n)``, in the dtype of the solve.
        weights: Row weights, scaled so that the largest is of order one.
        resolution: The spacing of the given data at the centre, in units of ``scale``.
    """

    rows: Array
    centre: Array
    scale: Array
    x: Array
    weights: Array
    resolution: Array

    def cast(self, values: Values) -> Array:
        """``values`` in the dtype of the solve."""
        return values.astype(self.x.dtype)

    def directions(self, u: Values) -> Directions:
        """The problems of these data at ``u``, as the kernels take them."""
        return Directions(self.x, self.weights, self.cast(u).reshape(-1, u.shape[-1]))


def condition(x: Values, weights: Values | None) -> Frame:
    """Condition host data in float64, and JAX arrays on their device."""
    dtype = jnp.result_type(float)
    if isinstance(x, jax.Array):
        if isinstance(weights, np.ndarray):
            weights = _rescale(np, weights)
        return _condition_on_device(x, None, weights)
    if is_traced(weights):
        # The centre depends on the weights, so the digits go to the device in two parts.
        limit = float(np.finfo(dtype).max) / 4
        x = x / np.maximum(np.abs(x).max(axis=1, keepdims=True) / limit, 1)
        high = x.astype(dtype)
        return _condition_on_device(high, (x - high).astype(dtype), weights)

    given = None if weights is None else _rescale(np, np.asarray(weights, np.float64))
    columns = np.ascontiguousarray(x.T)
    centre = np.array([_lower_median(column, given) for column in columns])
    d = columns / 2 - centre[:, None] / 2  # Halved, so that no difference overflows.
    sizes = np.abs(d).max(axis=0)
    half = _typical_size(sizes, given) or 0.5
    half = np.ldexp(0.5, min(np.frexp(half)[1], 1023))
    d /= np.maximum(half, sizes / reach(dtype))
    given = np.ones(len(x)) if given is None else given
    resolution = np.minimum(np.spacing(np.abs(centre)) / 2, half) / half
    return Frame(
        x, centre, 2 * half, d.astype(dtype), given.astype(dtype), resolution.astype(dtype)
    )


def _lower_median(values: NDArray[Any], weights: NDArray[Any] | None) -> Any:
    return np.quantile(values, 0.5, weights=weights, method="inverted_cdf")


def _typical_size(sizes: NDArray[Any], weights: NDArray[Any] | None) -> Any:
    """As ``order.typical_size``, but unrounded."""
    if median := _lower_median(sizes, weights):
        return median
    weights = (sizes > 0) * (1.0 if weights is None else weights)
    return _lower_median(sizes, weights) if weights.any() else 0.0


def _rescale(xp: Any, weights: Array) -> Array:
    """Scale weights so that exact ties between their sums survive: to 1, or by a power of two."""
    largest = xp.abs(weights).max()
    largest = largest if xp is np else lax.stop_gradient(largest)
    equal = xp.all((weights == largest) | (weights == 0))
    return weights / xp.where(
        equal, largest, xp.ldexp(xp.ones_like(largest), xp.frexp(largest)[1] - 1)
    )


@jax.jit
def _condition_on_device(x: jax.Array, low: jax.Array | None, weights: jax.Array | None) -> Frame:
    if jnp.issubdtype(x.dtype, jnp.floating):
        dtype = jnp.promote_types(x.dtype, jnp.float32)
    else:
        dtype = jnp.result_type(float)
        if x.dtype.itemsize >= dtype.itemsize:  # Such integers have more digits than the float.
            low = (x % 2048).astype(dtype)
            x = x - x % 2048
    exact = low is not None
    high = x.astype(dtype)
    low = jnp.zeros_like(high) if low is None else low
    rows = high + low
    weights = jnp.ones(len(x), dtype) if weights is None else _rescale(jnp, weights.astype(dtype))
    fixed = lax.stop_gradient(weights)
    centre = lower_quantile(lax.stop_gradient(rows.T), fixed)
    d = (high.T - centre[:, None]) + low.T
    scale = typical_size(lax.stop_gradient(jnp.max(jnp.abs(d), axis=0)), fixed)
    scale = jnp.where(scale > 0, scale, 1)
    resolution = jnp.finfo(dtype).eps ** (2 if exact else 1) * jnp.abs(centre) / scale
    return Frame(rows, centre, scale, shorten(d, scale, reach(dtype)), weights, resolution)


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
    if isinstance(frame.rows, np.ndarray) and not is_traced(result):
        result, spreads, size = jax.device_get((result, spreads, size))
        result = result._replace(value=result.value.astype(np.float64))
        with np.errstate(all="ignore"):
            return _restore(
                np, frame.rows, frame.centre, frame.scale, result, spreads, size, atom_spacing
            )
    with np.errstate(over="ignore"):
        given = map(frame.cast, (frame.rows, frame.centre, frame.scale))
        return _restore_on_device(*given, result, spreads, size, atom_spacing)


def _restore(
    xp: Any,
    rows: Array,
    centre: Array,
    scale: Array,
    result: Result,
    spreads: Array,
    size: Array | None,
    atom_spacing: Array,
) -> tuple[Array, Array]:
    hold = (lambda a: a) if xp is np else lax.stop_gradient
    t, first, second = result.value, result.rows[..., 0], result.rows[..., 1]
    value = xp.broadcast_to(centre, t.shape) + scale * t
    # An answer that sits on rows is given with all of their digits.
    on_rows = (first >= 0) & (xp.maximum(first, second) < len(rows))
    exact = sum(xp.take(rows, i, axis=0, mode="clip") / 2 for i in (first, second))
    value = xp.where(on_rows[..., None], hold(exact) + scale * (t - hold(t)), value)

    t = xp.nan_to_num(hold(t))
    spread = xp.broadcast_to(spreads, t.shape) + xp.abs(t)
    if size is not None:
        deviation = xp.abs(t - t.mean(axis=0, keepdims=True)).mean(axis=0, keepdims=True)
        spread = xp.maximum(1.25 * deviation, 0.1 * spread / xp.sqrt(size))
    # The power of two at or below each value, times the relative spacing.
    magnitude = xp.abs(hold(value))
    spacing = magnitude / (2 * xp.maximum(xp.frexp(magnitude)[0], 0.5))
    spacing *= xp.maximum(xp.finfo(value.dtype).eps, atom_spacing)
    coarse = ((spread > 0) & ~(100 * spacing < scale * spread)) | ~xp.isfinite(value)
    coarse = coarse.any(axis=-1) & (result.status == Status.OK)
    return value, xp.where(coarse, np.int32(Status.LOW_PRECISION), result.status)


_restore_on_device = jax.jit(functools.partial(_restore, jnp))
