"""Move data into coordinates that float32 can solve in.

One robust centre and one scale serve all columns, because the norm ties their units together.
At p = 1 it does not, and each column can have its own scale.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxrobust.core.backend import is_traced
from jaxrobust_kernels import programs
from jaxrobust_kernels.location import AffineMap, AtomMap, Directions
from jaxrobust_kernels.numerics.arrays import Array, held, namespace, operand, power_of_two
from jaxrobust_kernels.numerics.norms import reach, shorten
from jaxrobust_kernels.numerics.order import lower_quantile, typical_size

_Weights = TypeVar("_Weights", NDArray[Any], jax.Array)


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
    low: Array | np.float64
    centre: Array
    scale: Array
    x: Array
    weights: Array
    resolution: Array
    affine_map: AffineMap | None = None
    subset: Array | None = None

    def cast(self, values: Array) -> Array:
        """``values`` in the dtype of the solve."""
        return values.astype(self.x.dtype)

    def directions(self, u: Array) -> Directions:
        """The problems of these data at ``u``, as the kernels take them."""
        return Directions(
            *map(operand, (self.x, self.weights, self.cast(u).reshape(-1, u.shape[-1])))
        )


def atom_map_of(centre: Array, scale: Array, affine_map: AffineMap | None, dtype: Any) -> AtomMap:
    """The same conditioning for a prior's atoms, in ``dtype``."""
    with np.errstate(all="ignore"):
        high = centre.astype(dtype)
        parts = namespace(high).stack([high, centre - high])
        return jax.tree.map(lambda a: a.astype(dtype), AtomMap(parts, operand(scale), affine_map))


def working_dtype(x: Array) -> Any:
    """That in which data are solved."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.promote_types(x.dtype, jnp.float32)
    return jnp.result_type(float)


def condition(x: Array, weights: Array | None, *, by_column: bool = False) -> Conditioned:
    """Condition host data in float64, and JAX arrays on their device.

    ``by_column`` gives each column a scale of its own.
    """
    dtype = jnp.result_type(float)
    if isinstance(x, jax.Array):
        if isinstance(weights, np.ndarray):
            weights = rescale(weights)
        return _condition_on_device(x, None, weights, by_column)
    if is_traced(weights):
        # The centre depends on the weights, so the digits go to the device in two parts.
        limit = float(np.finfo(dtype).max) / 4
        sizes = np.abs(x) if by_column else np.abs(x).max(axis=1, keepdims=True)
        x = x / np.maximum(sizes / limit, 1)
        high = x.astype(dtype)
        return _condition_on_device(high, (x - high).astype(dtype), weights, by_column)
    given = np.ones(len(x)) if weights is None else rescale(np.asarray(weights, np.float64))
    columns = np.ascontiguousarray(x.T)
    centre = _lower_medians(columns, given)
    d = columns / 2 - centre[:, None] / 2  # Halved, so that no difference overflows.
    sizes = np.abs(d) if by_column else np.abs(d).max(axis=0, keepdims=True)
    half = np.ldexp(0.5, np.minimum(np.frexp(_typical_sizes(sizes, given))[1], 1023))
    rounded = (d / np.maximum(half[:, None], sizes / reach(dtype))).astype(dtype)
    if by_column or len(d) == 1:
        rounded = np.stack([*map(_keep_apart, rounded, columns)])
    resolution = (np.minimum(np.spacing(np.abs(centre)) / 2, half) / half).astype(dtype)
    scale = 2 * (half if by_column else half[0])
    return Conditioned(x, np.float64(0), centre, scale, rounded, given.astype(dtype), resolution)


def _keep_apart(rounded: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """Step rounded values up by ulps until their order, which picks a quantile, is exact."""
    _, first, ranks = np.unique(exact, return_index=True, return_inverse=True)
    integers, steps = f"int{8 * rounded.itemsize}", np.arange(len(first))
    ordered = np.abs(rounded[first]).view(integers) * np.sign(rounded[first]).astype(integers)
    ordered = np.maximum.accumulate(ordered - steps) + steps
    return np.copysign(np.abs(ordered).astype(integers).view(rounded.dtype), ordered)[ranks].astype(
        rounded.dtype
    )


def _lower_medians(values: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """Along the last axis."""
    if not ((weights == 0) | (weights == 1)).all():
        return np.quantile(values, 0.5, axis=-1, weights=weights, method="inverted_cdf")
    values = values if weights.all() else values.compress(weights, axis=-1)
    return np.partition(values, middle := (values.shape[-1] - 1) // 2)[..., middle]


def _typical_sizes(sizes: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """As ``order.typical_size``, but unrounded, and a half in place of zero."""
    medians = _lower_medians(sizes, weights)
    for j in np.flatnonzero(medians == 0):
        others = weights * (sizes[j] > 0)
        medians[j] = _lower_medians(sizes[j], others) if others.any() else 0.5
    return medians


def rescale(weights: _Weights) -> _Weights:
    """Scale weights so that exact ties between their sums survive: to 1, or by a power of two."""
    xp, largest = namespace(weights), abs(held(weights)).max()
    equal = xp.all((weights == largest) | (weights == 0))
    return weights / xp.where(
        equal, largest, power_of_two(xp, xp.frexp(largest)[1] - 1, largest.dtype)
    )


@programs.jit("by_column")
def _condition_on_device(
    x: jax.Array, low: jax.Array | None, weights: jax.Array | None, by_column: bool
) -> Conditioned:
    dtype = working_dtype(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize >= dtype.itemsize:
        low = (x % 2048).astype(dtype)  # Such integers have more digits than the float.
        x = x - x % 2048
    exact = low is not None
    high = x.astype(dtype)
    # The barrier keeps XLA from adding two constant parts up before the centre is subtracted.
    low = jnp.zeros_like(high) if low is None else lax.optimization_barrier(low)
    rows = high + low
    weights = jnp.ones(len(x), dtype) if weights is None else rescale(weights.astype(dtype))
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
