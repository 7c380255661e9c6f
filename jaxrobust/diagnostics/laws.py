"""The laws of the errors with scale one, and normal scores under them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, namespace, special
from jaxrobust_kernels.regression import tails

_LEAST_LOG = -80.0  # Float32 holds the exponential of this, and of little less.


def standard_law(law: str, shape: Array) -> Any:
    """SciPy's form of an error law with scale one."""
    from scipy import stats

    if law == "t":
        return stats.t(shape)
    power = shape if law == "ep" else np.full_like(shape, 2.0)
    return stats.gennorm(power, scale=power ** (1 / power))


def normal_scores(law: str, shape: Array, lower: Array, upper: Array, share: Array) -> Array:
    """The normal quantiles that match errors known to lie from ``lower`` to ``upper``.

    Each error is put where ``share`` of its interval's probability lies below it.
    """
    xp = namespace(shape, lower, upper, share)
    # The lower tail keeps its digits, so intervals in the upper one are reflected.
    flip = lower > -upper
    first, last = xp.where(flip, -upper, lower), xp.where(flip, -lower, upper)
    share = xp.where(flip, 1 - share, share)
    logs = _log_below(law, shape, xp.stack([first, last]))
    log_p = xp.logaddexp(logs[0] + xp.log1p(-share), logs[1] + xp.log(share))
    square = xp.minimum(-2 * xp.minimum(log_p, _LEAST_LOG), xp.finfo(log_p.dtype).max / 8)
    remote = -xp.sqrt(square - xp.log(2 * math.pi * square))  # From Mills's ratio.
    near = special(xp).ndtri(xp.exp(xp.clip(log_p, _LEAST_LOG, -xp.finfo(log_p.dtype).eps)))
    return xp.where(flip, -1, 1) * xp.where(log_p < _LEAST_LOG, remote, near)


def _log_below(law: str, shape: Array, z: Array) -> Array:
    xp = namespace(shape, z)
    if law == "normal":
        return special(xp).log_ndtr(z)
    if xp is jnp:
        shape = jnp.asarray(shape, z.dtype).reshape(1, 1)
        return tails.log_below(z, jnp.ones_like(shape), shape, law=law)
    standard = standard_law(law, shape)
    # Where the probability underflows, its log is that of the density to a part in a hundred.
    return np.log(p := standard.cdf(z), where=p > 0, out=standard.logpdf(z))
