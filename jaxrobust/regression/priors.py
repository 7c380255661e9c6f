"""What a regression needs to know of a NumPyro distribution that serves as a prior."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust_kernels.numerics.arrays import Array, Flag


def check(name: str, prior: Any, of: str) -> Flag:
    """Refuse what is not a continuous law of one number. False if traced parameters are bad."""
    from numpyro.distributions import Distribution

    if not isinstance(prior, Distribution):
        raise TypeError(f"{name} must be a NumPyro distribution, not {prior!r}.")
    if math.prod(prior.shape()) != 1 or prior.support.is_discrete:
        raise ValueError(f"{name} must be a continuous distribution of one {of}.")
    xp, (low, high) = jnp if is_traced(prior) else np, support(prior)
    scale = xp.asarray(getattr(untruncated(prior), "scale", 1.0))
    faults = {
        "a NaN parameter": xp.asarray([xp.isnan(a).any() for a in jax.tree.leaves(prior)]).any(),
        "a scale that is not positive and finite": ~((scale > 0) & (scale < np.inf)).all(),
        "no values between its ends": ~(low < high),
    }
    for fault, found in faults.items():
        if not is_traced(found) and found:
            raise ValueError(f"{name} has {fault}.")
    return ~xp.asarray([*faults.values()]).any()


def untruncated(prior: Any) -> Any:
    """The law that a truncated one was cut from, or else ``prior``."""
    return prior.base_dist if type(prior).__name__.endswith("TruncatedDistribution") else prior


def support(prior: Any) -> tuple[Array, Array]:
    """The ends of a prior's support. NumPyro forgets those that an affine map has moved."""
    found, moves = getattr(prior, "support", None), getattr(prior, "transforms", ())
    if moves and all(type(move).__name__ == "AffineTransform" for move in moves):
        found = prior.base_dist.support
    else:
        moves = ()
    found = getattr(found, "base_constraint", found)
    ends: Any = getattr(found, "lower_bound", -math.inf), getattr(found, "upper_bound", math.inf)
    xp = np if not is_traced(ends, [(move.loc, move.scale) for move in moves]) else jnp
    ends = xp.stack([xp.asarray(end, float).reshape(()) for end in ends])
    for move in moves:
        loc, scale = (xp.asarray(a, float).ravel() for a in (move.loc, move.scale))
        ends = xp.sort(loc + scale * ends)
    return ends[0], ends[1]


def is_flat(prior: Any) -> bool:
    """Whether its density is constant and not normalised."""
    kind = type(prior).__name__
    masked = kind == "MaskedDistribution" and getattr(prior, "_mask", True) is False
    return (
        masked
        or kind == "ImproperUniform"
        or (hasattr(prior, "base_dist") and is_flat(prior.base_dist))
    )


def is_proper(prior: Any) -> bool:
    """Whether its mass is known to be finite."""
    ends = support(prior)
    return not is_flat(prior) or (not is_traced(ends) and bool(np.isfinite(ends).all()))
