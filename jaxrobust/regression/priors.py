"""What a regression needs to know of a NumPyro distribution that serves as a prior."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_traced
from jaxrobust_kernels.numerics.arrays import Array, Flag


def check(name: str, prior: Any, of: str) -> Flag:
    """Refuse what is not a continuous law of one number. False if traced parameters are bad."""
    from numpyro.distributions import Delta, Distribution

    if not isinstance(prior, Distribution):
        raise TypeError(f"{name} must be a NumPyro distribution, not {prior!r}.")
    if math.prod(prior.shape()) != 1 or prior.support.is_discrete:
        raise ValueError(f"{name} must be a continuous distribution of one {of}.")
    if isinstance(prior, Delta):
        remedy = "use offset() in a formula" if of == "coefficient" else f"fix the {of}"
        raise ValueError(f"{name} is a point mass; {remedy} instead.")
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
    """The ends of a prior's support. NumPyro forgets those that a transform has moved."""
    moves = prior.transforms if type(prior).__name__ == "TransformedDistribution" else ()
    found = getattr(prior.base_dist if moves else prior, "support", None)
    found = getattr(found, "base_constraint", found)
    ends: Any = getattr(found, "lower_bound", -math.inf), getattr(found, "upper_bound", math.inf)
    xp = jnp if is_traced(ends, moves) else np
    ends = xp.stack([xp.asarray(end, float).reshape(()) for end in ends])
    for move in moves:
        ends = xp.sort(_moved(move, ends, xp))
    return ends[0], ends[1]


def is_affine(move: Any) -> bool:
    """Whether a transform only shifts and scales."""
    return type(move).__name__ == "AffineTransform"


def _moved(move: Any, ends: Array, xp: Any) -> Array:
    """The images of ``ends``; or those of the whole codomain, unless ``move`` is monotone."""
    from numpyro.distributions import ImproperUniform, transforms

    if is_affine(move):  # In float64.
        return xp.asarray(move.loc, float).ravel() + xp.asarray(move.scale, float).ravel() * ends
    with (
        contextlib.nullcontext() if xp is jnp else jax.core.eval_context(),
        np.errstate(all="ignore"),
    ):
        images = xp.stack([xp.asarray(move(end), float).reshape(()) for end in ends])
    whole = xp.stack(support(ImproperUniform(move.codomain, (), ())))
    if type(move) is transforms.AbsTransform:
        return whole
    # The logistic function stops short of its ends.
    images = xp.where(xp.isinf(ends) & (abs(images) < 1e-30), 0, images)
    return xp.where(xp.isnan(images).any(), whole, images)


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
