"""Posteriors of medians and quantiles under a Dirichlet process."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.prior import DirichletProcess, checked_prior, checked_schedule
from jaxrobust.core import checks
from jaxrobust.core.backend import on_mesh
from jaxrobust.core.model import BootstrapModel, Evidence
from jaxrobust.core.results import STATIC, Axis, Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.location.affine import frame_for, problems, whitened_frame
from jaxrobust.location.conditioning import Conditioned
from jaxrobust.location.restore import restore
from jaxrobust_kernels.location import tyler
from jaxrobust_kernels.location.estimate import Estimate
from jaxrobust_kernels.location.measures import Prior, num_atoms
from jaxrobust_kernels.location.posterior import sample
from jaxrobust_kernels.location.solve import Result
from jaxrobust_kernels.numerics.arrays import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LocationModel(BootstrapModel):
    """What a posterior of medians or quantiles was fitted to.

    Attributes:
        u: The directions; zero for a median. ``estimate`` has their shape.
        subset: The k + 1 rows behind an ``affine`` posterior, the base row first; or None. They do
            not count among the observations.
        equivariant: Whether the draws follow affine maps of the rows, so that their law does not
            depend on how elongated the data are.
        cluster_worth: With clusters, the independent rows that one is worth beyond each entry.
    """

    u: Array
    p: float = dataclasses.field(metadata=STATIC)
    subset: Array | None = None
    equivariant: bool = dataclasses.field(default=False, metadata=STATIC)
    cluster_worth: Array | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, and where the quantiles lie."""
        sizes, worth = super().evidence(posterior, var), self.cluster_worth
        return dataclasses.replace(
            sizes,
            u=self.u,
            p=self.p,
            equivariant=self.equivariant,
            cluster_worth=None if worth is None else worth.reshape(*sizes.effective.shape, -1),
        )

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """The norm, and the axes that it is taken along."""
        return {"p": self.p, "affine equivariance": self.equivariant}


def sample_median(
    key: jax.Array,
    x: Any,
    *,
    p: float = 2.0,
    prior: DirichletProcess | None = None,
    affine: Any = False,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of the lp-median; ``draws["median"]`` is ``(num_draws, k)``.

    It is ``sample_quantile`` at ``u = 0``, which describes the arguments.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_median(jax.random.key(0), x)
        Posterior(draws={'median': (4000, 2)}, num_chains=1, num_rows=50)
    """
    return sample_location(key, x, None, p, affine, prior, num_draws, counts, batch_size, mesh)


def sample_quantile(
    key: jax.Array,
    x: Any,
    u: Any,
    *,
    p: float = 2.0,
    prior: DirichletProcess | None = None,
    affine: Any = False,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the joint posterior of geometric quantiles (Bhattacharya and Ghosal).

    Each draw is ``quantile`` under one draw of the rows' distribution, which all directions
    share. Draws are independent, and draw ``i`` depends on ``key`` and ``i`` alone.

    Args:
        key: A JAX PRNG key.
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column.
        u: ``(k,)`` or ``(m, k)`` directions, as for ``quantile``.
        p: The order of the norm, from 1 to infinity; static.
        prior: A ``DirichletProcess``, or None for the Bayesian bootstrap.
        affine: As for ``quantile``. All draws share the subset, and weight the other rows.
        num_draws: Static.
        counts: ``(n,)`` whole numbers: how many observations each row stands for.
        batch_size: Draws in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the draws.

    Returns:
        A ``Posterior`` whose ``draws["quantile"]`` is ``(num_draws, *u.shape)``.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_quantile(jax.random.key(0), x, [0.5, 0.0])
        Posterior(draws={'quantile': (4000, 2)}, num_chains=1, num_rows=50)
    """
    checks.require_aligned(x, u=u)
    u = checks.numbers("u", u)
    return sample_location(key, x, u, p, affine, prior, num_draws, counts, batch_size, mesh)


def sample_location(
    key: jax.Array,
    x: Any,
    u: Any,
    p: float,
    affine: Any,
    prior: DirichletProcess | None,
    num_draws: int,
    counts: Any,
    batch_size: int | None,
    mesh: Mesh | None,
    *,
    own_shape: bool = False,
) -> Posterior:
    """Draw quantiles, or medians if ``u`` is None: Hettmansperger-Randles ones if ``own_shape``."""
    checks.require_aligned(x, counts=counts)
    key, (x, names), name = checks.key(key), checks.data(x), "median" if u is None else "quantile"
    n, k = x.shape
    p = checks.norm_order(p, k)
    u = np.zeros(k) if u is None else checks.directions(u, k, p)
    prior, counts = checked_prior(prior, k), checks.counts(counts, n)
    schedule = checked_schedule(num_draws, batch_size, mesh, n, key, x, u, prior, counts)
    num_draws = schedule.num_draws
    checks.require_size("num_draws times the size of one draw", num_draws * u.size * k**own_shape)

    x = checks.without_padding(x, counts)
    x, u, prior = checks.constant_if_bad(x, counts, (x, u, prior))
    key, x, u, prior, affine = on_mesh(mesh, (key, x, u, prior, affine))
    kernel: Callable[..., tuple[Result, Estimate]]
    if own_shape and k > 1:
        frame, left, kernel = whitened_frame(x, counts), counts, tyler.sample
    else:
        frame, left = frame_for(x, counts, p, affine, counted=True)
        kernel = functools.partial(sample, p=p)
    # Counts can leave a single observation, and the truncation must not depend on their values.
    fewest = 1 if counts is not None else n if left is None else n - k - 1
    truncated = None if prior is None else _truncate(prior, frame, fewest)
    result, pilot = kernel(
        key,
        problems(frame, u, p),
        left if counts is None or left is None else frame.cast(left),
        truncated,
        frame.resolution,
        **schedule._asdict(),
    )

    size = np.float64(fewest) if counts is None or left is None else left.sum()
    spacing = _atom_spacing(truncated)
    vertices = k > 1 and (p == np.inf or (p == 1 and frame.affine_map is not None))
    values, status = restore(frame, result, pilot.spreads, size, spacing, vertices=vertices)
    xp: Any = np if isinstance(values, np.ndarray) else jnp
    invalid = (status == Status.INVALID_INPUT).any(axis=1)
    status = xp.where(invalid, np.int32(Status.INVALID_INPUT), status.max(axis=1))
    warn_of_failures(status, "draws")
    estimate, estimate_status = restore(frame, *pilot)
    model = LocationModel(
        estimate=estimate.reshape(u.shape),
        estimate_status=estimate_status.reshape(u.shape[:-1]),
        u=xp.asarray(u, values.dtype),
        num_observations=xp.asarray(size, values.dtype),
        p=p,
        concentration=0.0 if prior is None else prior.concentration,
        subset=frame.subset,
        equivariant=frame.affine_map is not None,
    )
    axes = (Axis("direction"), Axis("column", names))[-u.ndim :]
    draws = {name: values.reshape(num_draws, *u.shape)}
    return Posterior(draws, status, model, 1, n, names, ((name, axes),))


def _truncate(prior: DirichletProcess, frame: Conditioned, num_observations: int) -> Prior:
    atoms = num_atoms(prior.concentration, num_observations)
    checks.require_size("The prior's atoms times the columns of x", atoms * len(frame.x))
    xp: Any = np if isinstance(frame.centre, np.ndarray) else jnp
    high = frame.cast(frame.centre)
    centre = xp.stack([high, frame.cast(frame.centre - high)])
    scale, affine_map = jax.tree.map(frame.cast, (frame.scale, frame.affine_map))
    return Prior(prior.base, centre, scale, prior.concentration, atoms, affine_map)


def _atom_spacing(prior: Prior | None) -> float:
    if prior is None:
        return 0.0
    dtype = jax.eval_shape(Prior.sample, prior, np.zeros(2, np.uint32), 0).dtype
    return float(
        jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else prior.centre.dtype).eps
    )
