"""Move data into coordinates that float32 can solve in.

One robust centre and one scale serve all columns, because the norm ties their units together.
At p = 1 it does not, and each column can have its own scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxrobust.core.backend import is_traced
from jaxrobust.core.checks import Values
from jaxrobust_kernels import programs
from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.location.measures import Directions
from jaxrobust_kernels.numerics.arrays import Array, power_of_two
from jaxrobust_kernels.numerics.norms import reach, shorten
from jaxrobust_kernels.numerics.order import lower_quantile, typical_size


class Conditioned(NamedTuple):
    """Data as given and as conditioned. All NumPy or all JAX.

    Attributes:
        rows: The data as given, ``(n, k)``.
        low: Digits of the data that ``rows`` had no room for, or zero.
        x: ``(rows - centre) / scale`` as ``(k, n)``, in the dtype of the solve.
        weights: Row weights, scaled so that the largest is of order one.
        resolution: The spacing of the given data at the centre, in units of ``scale``.
        affine_map: For equivariant estimates, a further map, in whose coordinates ``x`` and
            ``resolution`` then are.
        subset: The rows that gave the affine map its axes, if any did.
    """

    rows: Array
    low: Array
    centre: Array
    scale: Array
    x: Array
    weights: Array
    resolution: Array
    affine_map: AffineMap | None = None
    subset: Array = None

    def cast(self, values: Values) -> Array:
        """``values`` in the dtype of the solve."""
        return values.astype(self.x.dtype)

    def directions(self, u: Values) -> Directions:
        """The problems of these data at ``u``, as the kernels take them."""
        return Directions(self.x, self.weights, self.cast(u).reshape(-1, u.shape[-1]))


def condition(x: Values, weights: Values | None, *, by_column: bool = False) -> Conditioned:
    """Condition host data in float64, and JAX arrays on their device.

    ``by_column`` gives each column a scale of its own.
    """
    dtype = jnp.result_type(float)
    if isinstance(x, jax.Array):
        if isinstance(weights, np.ndarray):
            weights = rescale(np, weights)
        return _condition_on_device(x, None, weights, by_column)
    if is_traced(weights):
        # The centre depends on the weights, so the digits go to the device in two parts.
        limit = float(np.finfo(dtype).max) / 4
        sizes = np.abs(x) if by_column else np.abs(x).max(axis=1, keepdims=True)
        x = x / np.maximum(sizes / limit, 1)
        high = x.astype(dtype)
        return _condition_on_device(high, (x - high).astype(dtype), weights, by_column)
    if by_column:
        return _side_by_side(x, [condition(column[:, None], weights) for column in x.T])

    given = None if weights is None else rescale(np, np.asarray(weights, np.float64))
    columns = np.ascontiguousarray(x.T)
    centre = np.array([_lower_median(column, given) for column in columns])
    d = columns / 2 - centre[:, None] / 2  # Halved, so that no difference overflows.
    sizes = np.abs(d).max(axis=0)
    half = _typical_size(sizes, given) or 0.5
    half = np.ldexp(0.5, min(np.frexp(half)[1], 1023))
    d /= np.maximum(half, sizes / reach(dtype))
    rounded = d.astype(dtype) if len(d) > 1 else _keep_apart(d[0].astype(dtype), x[:, 0])[None]
    given = np.ones(len(x)) if given is None else given
    resolution = np.minimum(np.spacing(np.abs(centre)) / 2, half) / half
    return Conditioned(
        x, 0.0, centre, 2 * half, rounded, given.astype(dtype), resolution.astype(dtype)
    )


def _side_by_side(x: Values, frames: list[Conditioned]) -> Conditioned:
    """One frame from those of each column."""
    _, _, centre, scale, rounded, weights, resolution, *_ = zip(*frames, strict=True)
    join = np.concatenate
    return Conditioned(
        x, 0.0, join(centre), np.array(scale), join(rounded), weights[0], join(resolution)
    )


def _keep_apart(rounded: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """Step rounded values up by ulps until their order, which picks a quantile, is exact."""
    _, first, ranks = np.unique(exact, return_index=True, return_inverse=True)
    integers, steps = f"int{8 * rounded.itemsize}", np.arange(len(first))
    ordered = np.abs(rounded[first]).view(integers) * np.sign(rounded[first]).astype(integers)
    ordered = np.maximum.accumulate(ordered - steps) + steps
    return np.copysign(np.abs(ordered).astype(integers).view(rounded.dtype), ordered)[ranks].astype(
        rounded.dtype
    )


def _lower_median(values: NDArray[Any], weights: NDArray[Any] | None) -> Any:
    if weights is None:
        return np.partition(values, middle := (len(values) - 1) // 2)[middle]
    return np.quantile(values, 0.5, weights=weights, method="inverted_cdf")


def _typical_size(sizes: NDArray[Any], weights: NDArray[Any] | None) -> Any:
    """As ``order.typical_size``, but unrounded."""
    if median := _lower_median(sizes, weights):
        return median
    weights = (sizes > 0) * (1.0 if weights is None else weights)
    return _lower_median(sizes, weights) if weights.any() else 0.0


def rescale(xp: Any, weights: Array) -> Array:
    """Scale weights so that exact ties between their sums survive: to 1, or by a power of two."""
    largest = xp.abs(weights).max()
    largest = largest if xp is np else lax.stop_gradient(largest)
    equal = xp.all((weights == largest) | (weights == 0))
    return weights / xp.where(
        equal, largest, power_of_two(xp, xp.frexp(largest)[1] - 1, largest.dtype)
    )


@programs.jit("by_column")
def _condition_on_device(
    x: jax.Array, low: jax.Array | None, weights: jax.Array | None, by_column: bool
) -> Conditioned:
    if jnp.issubdtype(x.dtype, jnp.floating):
        dtype = jnp.promote_types(x.dtype, jnp.float32)
    else:
        dtype = jnp.result_type(float)
        if x.dtype.itemsize >= dtype.itemsize:  # Such integers have more digits than the float.
            low = (x % 2048).astype(dtype)
            x = x - x % 2048
    exact = low is not None
    high = x.astype(dtype)
    # The barrier keeps XLA from adding two constant parts up before the centre is subtracted.
    low = jnp.zeros_like(high) if low is None else lax.optimization_barrier(low)
    rows = high + low
    weights = jnp.ones(len(x), dtype) if weights is None else rescale(jnp, weights.astype(dtype))
    fixed = lax.stop_gradient(weights)
    centre = lower_quantile(lax.stop_gradient(rows.T), fixed)
    d = (high.T - centre[:, None]) + low.T
    sizes = jnp.abs(lax.stop_gradient(d))
    scale = typical_size(sizes if by_column else sizes.max(axis=0), fixed)
    scale = jnp.where(scale > 0, scale, 1)
    resolution = jnp.finfo(dtype).eps ** (2 if exact else 1) * jnp.abs(centre) / scale
    return Conditioned(
        rows,
        (high - rows) + low,
        centre,
        scale,
        shorten(d, scale, reach(dtype)),
        weights,
        resolution,
    )
