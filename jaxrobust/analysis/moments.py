"""The centre, scales and shape of a set of draws.

Everything here takes leading batch axes, and runs in NumPy float64 or in JAX as its input does.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.analysis.placement import RESULT_DTYPE
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul


class Moments(NamedTuple):
    """Draws of ``d`` entries, standardised.

    Attributes:
        centre: Their mean; NaN if a draw is not finite.
        unit: Their standard deviations, or the rounding of an entry that never varies.
        varies: Which entries do vary.
        root: ``(d, d)``; ``root' root`` is the covariance in those units. None for a box.
        whitening: Takes rows in those units to a unit covariance. None for a box.
        rank: How many dimensions the draws span; for a box, how many entries vary.
        distances: Those of the draws from the centre, as ``length`` measures them.
    """

    centre: Array
    unit: Array
    varies: Array
    root: Array | None
    whitening: Array | None
    rank: Array
    distances: Array

    @property
    def spread(self) -> Array:
        """``root`` in the draws' own units, divided by the largest of ``unit``."""
        assert self.root is not None
        return self.root * (self.unit / self.unit.max(axis=-1, keepdims=True))[..., None, :]


def thickness(dtype: Any) -> float:
    """The least width of the draws, in standard deviations: well above the error of whitening."""
    return max(64 * float(jnp.finfo(dtype).eps), 1e-12)


def held_in(draws: Array) -> Any:
    """The dtype in which a region of these draws is delivered, and must still hold them."""
    if isinstance(draws, np.ndarray):
        return RESULT_DTYPE.get()
    floating = jnp.issubdtype(draws.dtype, jnp.floating)
    return jnp.promote_types(draws.dtype, jnp.float32) if floating else jnp.result_type(float)


def moments_of(draws: Array, box: bool) -> Moments:
    """The moments of ``(..., num_draws, d)`` draws.

    The draws' rounding is added to their covariance. Flat draws thus get just the thickness
    that they need, and no threshold on singular values decides what lies among them.
    """
    xp, (num_draws, d) = namespace(draws), draws.shape[-2:]
    dtype = draws.dtype if jnp.issubdtype(draws.dtype, jnp.floating) else xp.result_type(float)
    eps = float(jnp.finfo(dtype).eps)
    held = held_in(draws)
    draws = draws.astype(np.float64 if xp is np else held)
    finite = xp.isfinite(draws).all(axis=(-2, -1), keepdims=True)
    draws = xp.where(finite, draws, 0)

    # Moments are taken in units of the widest deviation, so that squares stay in range.
    first = draws[..., :1, :]
    halves = draws / 2 - first / 2
    widest = xp.abs(halves if xp is np else lax.stop_gradient(halves)).max(axis=-2, keepdims=True)
    varies = widest > 0
    z = halves / xp.where(varies, widest, 1)
    centre = (first + widest * (2 * z.mean(axis=-2, keepdims=True))).astype(held).astype(z.dtype)
    sd = widest * (2 * xp.sqrt(xp.where(varies, z.var(axis=-2, ddof=1, keepdims=True), 1)))
    rounding = xp.maximum(eps * xp.abs(centre), float(jnp.finfo(held).tiny))
    unit = xp.maximum(sd, rounding)
    z = (draws - centre) / unit

    root = whitening = None
    if box:
        distances, rank = length(z, None), varies.sum(axis=(-2, -1))
    else:
        root = arrays.linalg(xp).qr(z, mode="r") / math.sqrt(num_draws - 1)
        ridge = rounding / unit + (4 * eps + thickness(held))
        ridge = ridge * xp.eye(d, dtype=z.dtype).reshape((1,) * (z.ndim - 2) + (d, d))
        whitening = arrays.linalg(xp).inv(
            arrays.linalg(xp).qr(xp.concatenate([root, ridge], axis=-2), mode="r")
        )
        distances = length(z, whitening)
        resolved = arrays.linalg(xp).svd(matmul(root, whitening), compute_uv=False) ** 2 > 0.5
        rank = resolved.sum(axis=-1)
    centre = xp.where(finite, centre, xp.nan)
    centre, unit, varies = (a[..., 0, :] for a in (centre, unit, varies))
    return Moments(centre, unit, varies, root, whitening, rank, distances)


def length(z: Array, whitening: Array | None) -> Array:
    """The length of standardised rows: Mahalanobis's, or the largest entry without whitening."""
    xp = namespace(z)
    if whitening is None:
        # A compiled maximum can pass over NaN.
        return xp.where(xp.isnan(z).any(axis=-1), xp.nan, xp.abs(z).max(axis=-1))
    return xp.sqrt((matmul(z, whitening) ** 2).sum(axis=-1))


def holding(distances: Array, share: Array | float) -> Array:
    """The least of ``distances`` that at least ``share`` of them do not exceed."""
    xp, num_draws = namespace(distances), distances.shape[-1]
    # The slack keeps a product such as 0.95 * 4000 from rounding up past a whole number.
    place = np.ceil if isinstance(share, float) else xp.ceil
    index = xp.clip(place(share * num_draws * (1 - 2e-7)) - 1, 0, num_draws - 1).astype(np.int32)
    index = xp.broadcast_to(index, distances.shape[:-1])[..., None]
    return xp.take_along_axis(xp.sort(distances, axis=-1), index, axis=-1)[..., 0]
