"""The random measures behind the posteriors: Dirichlet weights and the Dirichlet process."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.results import STATIC
from jaxrobust_kernels import programs
from jaxrobust_kernels.location.measures import num_atoms
from jaxrobust_kernels.plan import Plan, choose
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import row_weights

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


def checked_prior(prior: Any, k: int, columns: str = "the columns of x") -> DirichletProcess | None:
    """A prior that suits ``k`` columns, with a Python float as its concentration."""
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
    return DirichletProcess(concentration, prior.base)


def checked_process(prior: Any, k: int, columns: str, fewest: int) -> Process | None:
    """``prior`` over ``k`` ``columns``, truncated for data of at least ``fewest`` observations."""
    prior = checked_prior(prior, k, columns)
    if prior is None:
        return None
    atoms = num_atoms(prior.concentration, fewest)
    checks.require_size(f"The prior's atoms times {columns}", atoms * k)
    base = jax.tree.map(jnp.asarray, prior.base)
    return Process(base, prior.concentration, atoms, jnp.result_type(float) == np.float64)


class Schedule(NamedTuple):
    """How many draws to make, how many at once on a device, on which devices, and by what plan."""

    num_draws: int
    batch_size: int | None
    mesh: Mesh | None
    plan: Plan


def checked_schedule(num_draws: Any, batch_size: Any, mesh: Any, n: int, *inputs: Any) -> Schedule:
    """The static options of a sampler of ``n`` weights, which runs where ``inputs`` lie."""
    num_draws = checks.positive_integer("num_draws", num_draws)
    checks.require_size("num_draws", num_draws)
    if batch_size is not None:
        batch_size = checks.positive_integer("batch_size", batch_size)
        checks.require_size("batch_size times the number of rows", min(batch_size, num_draws) * n)
    on_mesh(mesh, ())
    return Schedule(num_draws, batch_size, mesh, choose(inputs, mesh=mesh))


def draw_weights(key: jax.Array, n: int, draws: Any, *, counts: Any = None) -> jax.Array:
    """The Bayesian-bootstrap weights behind some of the draws that a sampler makes from ``key``.

    Args:
        key: The key that the sampler was given.
        n: Rows of the data; static.
        draws: A vector of draw numbers.
        counts: The row frequencies that the sampler was given.

    Returns:
        ``(len(draws), n)`` weights, each row summing to one.

    Example:
        >>> import jax, jaxrobust
        >>> jaxrobust.draw_weights(jax.random.key(0), 5, [0, 17]).shape
        (2, 5)
    """
    key, n = checks.key(key), checks.positive_integer("n", n)
    numbers = checks.numbers("draws", draws)
    if numbers.ndim != 1:
        raise ValueError(
            f"draws must be a vector of draw numbers, such as range(10), not shape {numbers.shape}."
        )
    checks.require_size("len(draws) * n", len(numbers) * n)
    if not is_traced(numbers):
        numbers = np.asarray(numbers)
        if (bad := ~_is_draw_number(numbers)).any():
            raise ValueError(
                f"draws must hold whole numbers from 0 to {checks.MAX_ENTRIES - 1}, but entry "
                f"{bad.argmax()} is {numbers[bad.argmax()]}."
            )
        numbers = numbers.astype(np.int32)
    return _weights(key, n, numbers, checks.counts(counts, n))


def _is_draw_number(a: checks.Values) -> checks.Values:
    return (a >= 0) & (a < checks.MAX_ENTRIES) & (a.round() == a)


@programs.jit("n")
def _weights(key: jax.Array, n: int, draws: jax.Array, counts: jax.Array | None) -> jax.Array:
    seed, dtype = seed_from(key), jnp.result_type(float)
    counts = None if counts is None else counts.astype(dtype)
    weights = jax.vmap(lambda draw: row_weights(seed, draw, jnp.arange(n), counts, dtype))(draws)
    return jnp.where(
        _is_draw_number(draws)[:, None], weights / weights.sum(1, keepdims=True), jnp.nan
    )
