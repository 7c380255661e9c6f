"""The Dirichlet-process prior."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks, ranges
from jaxrobust.core.backend import is_traced
from jaxrobust.core.ranges import MAX_CONCENTRATION
from jaxrobust_kernels.random.process import Process


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class DirichletProcess:
    """A prior on the distribution of the rows.

    Attributes:
        concentration: How many observations the prior is worth: above 0, and at most 1e5. It is
            static unless there is a ``max_concentration``.
        base: The prior mean: a NumPyro distribution whose samples have shape ``(k,)``.
        max_concentration: A static bound, which then fixes the number of atoms and so the cost.
            ``concentration`` may be traced, and a new value of it compiles nothing.

    Example:
        >>> import jax, jaxrobust, numpyro.distributions as dist
        >>> prior = jaxrobust.DirichletProcess(2.0, dist.Normal(0, 1).expand([2]).to_event(1))
        >>> x = [[0.0, 1.0], [2.0, 0.5], [1.0, 3.0]]
        >>> jaxrobust.sample_median(jax.random.key(0), x, prior=prior).draws["median"].shape
        (4000, 2)
    """

    concentration: Any
    base: Any
    max_concentration: float | None = None

    def tree_flatten(self) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The concentration is a leaf only under a bound."""
        if self.max_concentration is None:
            return (None, self.base), (self.concentration, None)
        return (self.concentration, self.base), (None, self.max_concentration)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, Any], children: tuple[Any, Any]) -> Self:
        """Undo ``tree_flatten``."""
        (fixed, bound), (varying, base) = static, children
        return cls(fixed if bound is None else varying, base, bound)


def _checked_mass(name: str, value: Any, limit: float) -> float:
    mass = checks.real(name, value)
    ranges.require_concentration(name, mass, limit)
    return mass


def _checked_concentration(prior: DirichletProcess) -> tuple[Any, float]:
    """The concentration, and the static bound on it."""
    given, bound = prior.concentration, prior.max_concentration
    if bound is not None:
        bound = _checked_mass("max_concentration", bound, MAX_CONCENTRATION)
    if not is_traced(given):
        # A float32 copy of the bound may lie just above it.
        limit = MAX_CONCENTRATION if bound is None else max(bound, float(np.float32(bound)))
        mass = _checked_mass("concentration", given, limit)
        return np.float64(mass), bound or mass
    if bound is None:
        raise TypeError(
            "concentration must be static, as it sets the number of atoms. To trace it, give "
            "DirichletProcess a max_concentration."
        )
    if jnp.ndim(given):
        raise ValueError(
            f"concentration must be one number, not shape {jnp.shape(given)}; sweep with jax.vmap."
        )
    return jnp.asarray(given, jnp.promote_types(jnp.result_type(given, float), "float32")), bound


def checked_process(prior: Any, seed: jax.Array, k: int, columns: str) -> Process | None:
    """``prior`` as the kernels take it, if it suits the ``k`` numbers that ``columns`` names."""
    if prior is None:
        return None
    from numpyro.distributions import Distribution

    if not isinstance(prior, DirichletProcess):
        raise TypeError(f"prior must be None or a DirichletProcess, not {type(prior).__name__}.")
    concentration, bound = _checked_concentration(prior)
    if not isinstance(prior.base, Distribution):
        raise TypeError(f"base must be a NumPyro distribution, not {type(prior.base).__name__}.")
    shape = prior.base.shape()
    if len(shape) > 1 or math.prod(shape) != k:
        raise ValueError(
            f"base must have event shape ({k},), to match {columns}, but its samples have "
            f"shape {shape}; a scalar distribution needs .expand([{k}]).to_event(1)."
        )
    for leaf in jax.tree.leaves(prior.base):
        if not is_traced(leaf) and np.isnan(np.asarray(leaf)).any():
            raise ValueError("base has a NaN parameter; check its location and scale.")
    base, x64 = jax.tree.map(jnp.asarray, prior.base), jnp.result_type(float) == np.float64
    process = Process(base, seed, concentration, bound, x64)
    checks.require_size(f"The prior's atoms times {columns}", process.num_atoms * k)
    return process
