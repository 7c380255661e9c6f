"""Check the priors of coefficients, and stack those of one kind."""

import copy
import difflib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_traced, refuse_derivatives
from jaxrobust.regression import priors
from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.arrays import Array, Flag, namespace, stack
from jaxrobust_kernels.regression import (
    GRID,
    Laws,
)

_LOCATION_SCALE = ["Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Gumbel", "SoftLaplace"]


class Priors(NamedTuple):
    """The option ``coef_prior``, checked.

    Attributes:
        given: The distributions by the names of their coefficients.
        numbers: The number of each coefficient of ``laws``, which are in the data's units.
        nodes: ``(m, count)`` arguments of those laws that resolve them.
        proper: For every coefficient, whether its prior has a finite mass.
        ranges: For every coefficient, the ends of its prior, as ``(2, k)``.
        valid: False if a traced parameter is bad.
    """

    given: dict[str, Any]
    numbers: Array
    laws: Laws
    nodes: Array
    proper: Array
    ranges: Array
    valid: Flag


class _Standard(NamedTuple):
    """A prior that is ``law`` of ``(coefficient - loc) / scale``, between two ends."""

    law: Any
    loc: Array
    scale: Array
    low: Array
    high: Array


def checked(coef_prior: Any, labels: tuple[str, ...]) -> Priors | None:
    """The priors of the coefficients ``labels``, or None if all are flat."""
    if not isinstance(coef_prior, Mapping | None):
        raise TypeError(
            "coef_prior must map the names or numbers of coefficients to NumPyro distributions, as "
            f"in {{{labels[-1]!r}: dist.Normal(0, 1)}}, not be a {type(coef_prior).__name__}."
        )
    if not coef_prior:
        return None
    given: dict[str, Any] = {}
    valid: Flag = np.True_
    for key, prior in coef_prior.items():
        if (name := _label(key, labels)) in given:
            raise ValueError(f"coef_prior gives {name!r} two priors; keep one.")
        valid &= priors.check(f"The prior of {name!r}", prior, "coefficient")
        moves = getattr(prior, "transforms", ())
        if priors.is_flat(prior) and not all(map(priors.is_affine, moves)):
            raise ValueError(f"The prior of {name!r} transforms an improper law; use a proper one.")
        given[name] = refuse_derivatives("A regression's posterior", prior)
    kinds: dict[Any, dict[int, _Standard]] = {}
    for name in sorted(given, key=labels.index):
        leaves, structure = jax.tree.flatten((standard := _standard(given[name])).law)
        kind = structure, tuple(map(np.shape, leaves))
        kinds.setdefault(kind, {})[labels.index(name)] = standard
    index = np.array([j for kind in kinds.values() for j in kind])
    stacks = tuple(stack([a.law for a in kind.values()]) for kind in kinds.values())
    members = tuple(np.zeros(len(kind)) for kind in kinds.values())
    loc, scale, low, high = stack([a[1:] for kind in kinds.values() for a in kind.values()])
    laws = Laws(stacks, members, -loc / scale, 1 / scale, low, high)
    nodes = [*map(_nodes, stacks, members)]
    proper = np.array([name in given and priors.is_proper(given[name]) for name in labels])
    ends = [priors.support(given.get(name)) for name in labels]
    ranges = namespace(ends).asarray(ends).T
    return Priors(given, index, laws, namespace(nodes).concatenate(nodes), proper, ranges, valid)


def _label(key: Any, labels: tuple[str, ...]) -> str:
    if isinstance(key, str) and key in labels:
        return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        if -len(labels) <= key < len(labels):
            return labels[key]
        raise ValueError(f"coef_prior has {key}, but coefficients go from 0 to {len(labels) - 1}.")
    close = difflib.get_close_matches(str(key), labels, 1)
    hint = f"did you mean {close[0]!r}? T" if close else "t"
    raise ValueError(
        f"coef_prior names {key!r}, which is not a coefficient; {hint}hey are {list(labels[:20])}."
    )


def _has_location_and_scale(law: Any) -> bool:
    from numpyro import distributions as dist

    from jaxrobust.distributions import SafeExponentialPower, SafeStudentT

    known = SafeStudentT, SafeExponentialPower, *(getattr(dist, a) for a in _LOCATION_SCALE)
    return type(law) in known


def _standard(prior: Any) -> _Standard:
    """Location and scale leave the law, which float32 evaluates, so that they keep their digits."""
    from numpyro import distributions as dist

    xp = jnp if is_traced(prior) else np
    low, high = priors.support(prior)
    law, loc, scale = prior, 0.0, 1.0
    if priors.is_flat(prior) or type(prior) is dist.Uniform:
        law, scale = dist.Normal(), math.inf
    elif type(prior) in (dist.HalfNormal, dist.HalfCauchy):
        law, scale = (dist.Normal if type(prior) is dist.HalfNormal else dist.Cauchy)(), prior.scale
    elif _has_location_and_scale(base := priors.untruncated(prior)):
        law, loc, scale = copy.copy(base), base.loc, base.scale
        law.loc, law.scale = np.zeros(np.shape(loc)), np.ones(np.shape(scale))
    numbers = (xp.asarray(a, float).reshape(()) for a in (loc, scale, low, high))
    return _Standard(jax.tree.map(lambda a: xp.asarray(a, float), law), *numbers)


def _nodes(laws: Any, members: Array) -> Array:
    if _has_location_and_scale(laws):
        return np.tile(GRID, (len(members), 1))
    if is_traced(laws):
        return _samples(laws, members)
    with jax.core.eval_context():
        return np.asarray(_samples(laws, members), float)


@programs.jit()
def _samples(laws: Any, members: Any) -> jax.Array:
    def one(law: Any, _: Any) -> jax.Array:
        return law.sample(jax.random.key(0), GRID.shape).ravel()

    return jax.vmap(one)(laws, members)
