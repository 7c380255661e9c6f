"""The Dirichlet-process prior."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC
from jaxrobust_kernels.random.process import Process

MAX_CONCENTRATION = 1e5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DirichletProcess:
    """A prior on the distribution of the rows.

    Attributes:
        concentration: How many observations the prior is worth; static, above 0 and at most 1e5.
        base: The prior mean: a NumPyro distribution whose samples have shape ``(k,)``.

    Example:
        >>> import jax, jaxrobust, numpyro.distributions as dist
        >>> prior = jaxrobust.DirichletProcess(2.0, dist.Normal(0, 1).expand([2]).to_event(1))
        >>> x = [[0.0, 1.0], [2.0, 0.5], [1.0, 3.0]]
        >>> jaxrobust.sample_median(jax.random.key(0), x, prior=prior).draws["median"].shape
        (4000, 2)
    """

    concentration: float = dataclasses.field(metadata=STATIC)
    base: Any


def checked_process(prior: Any, seed: jax.Array, k: int, columns: str) -> Process | None:
    """``prior`` as the kernels take it, if it suits the ``k`` numbers that ``columns`` names."""
    if prior is None:
        return None
    from numpyro.distributions import Distribution

    if not isinstance(prior, DirichletProcess):
        raise TypeError(f"prior must be None or a DirichletProcess, not {type(prior).__name__}.")
    concentration = checks.real("concentration", prior.concentration)
    if not 0 < concentration <= MAX_CONCENTRATION:
        raise ValueError(
            f"concentration must be above 0 and at most {MAX_CONCENTRATION:g}, not "
            f"{concentration}; prior=None is its limit at 0."
        )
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
    process = Process(base, seed, concentration, x64)
    checks.require_size(f"The prior's atoms times {columns}", process.num_atoms * k)
    return process
