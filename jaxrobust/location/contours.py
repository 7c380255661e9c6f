"""Contours of geometric quantiles, with posterior bands."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxrobust.analysis import failures
from jaxrobust.analysis.intervals import allowance_for
from jaxrobust.analysis.moments import holding
from jaxrobust.bootstrap.driver import observe, sample_observed
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options
from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.results import STATIC, Axis, Posterior
from jaxrobust.core.status import Status
from jaxrobust.location.depth import spatial_depth
from jaxrobust.location.estimates import quantile
from jaxrobust.location.posterior import Quantiles
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace, operand
from jaxrobust_kernels.numerics.norms import dual_norm

_DEFAULT_DIRECTIONS = 32


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Contours:
    """Quantile contours at ``r`` radii, each through ``m`` vertices in ``k`` columns.

    Attributes:
        estimate: ``(r, m, k)``: the sample's contours.
        inner: ``(r, m, k)``: the sample's contours at the lesser of ``band_radii``.
        outer: ``(r, m, k)``: those at the greater; infinite if the contour is ``unbounded``.
        band_radii: ``(r, 2)``. In ``level`` of the draws, all vertices of a contour have a sample
            rank whose norm lies between them.
        status: ``(r,)``: the worst ``Status`` of each contour's vertices and of the draws,
            unless those that failed are too few to move the band.
        posterior: Its ``draws["contour"]`` is ``(num_draws, r, m, k)``.
    """

    estimate: Array
    inner: Array
    outer: Array
    band_radii: Array
    status: Array
    posterior: Posterior
    level: float = dataclasses.field(metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether each contour and its band can be trusted."""
        return self.status == Status.OK

    @property
    def unbounded(self) -> Array:
        """Whether too few rows lie beyond each contour for its band to have an outer edge."""
        return self.band_radii[..., 1] == 1

    def __repr__(self) -> str:
        text = f"shape={np.shape(self.estimate)}, level={self.level}, ok={self.ok}"
        if not is_traced(self) and self.unbounded.any():
            text += f", unbounded={self.unbounded} (too few rows)"
        return f"Contours({text})"


@any_mode
def sample_contours(
    key: jax.Array,
    x: Any,
    radii: Any = (0.25, 0.5, 0.75),
    *,
    directions: Any = None,
    level: float = 0.95,
    p: float = 2.0,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Contours:
    """Draw from the joint posterior of the contours ``{quantile(x, u): |u|_q = radius}``.

    Each contour gets a band between two of the sample's own contours, which holds the whole of
    it in ``level`` of the draws. ``sample_quantile`` describes the arguments not listed here.

    Args:
        key: A JAX PRNG key.
        x: ``(n, k)`` data.
        radii: One or several numbers strictly between 0 and 1. A radius is one less the depth
            along the contour, and not the share of the rows inside it.
        directions: ``(m, k)`` vectors of any length, or for two columns a number of evenly spaced
            angles, 32 by default. One column needs none, and three or more need vectors.
        level: That of the bands; static.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_contours(jax.random.key(0), x, 0.5, directions=8)
        Contours(shape=(1, 8, 2), level=0.95, ok=[ True])
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    checks.require_aligned(x, u=directions)
    p, level = checks.norm_order(p), checks.level(level)
    _, sample = observe(key, Quantiles(None, p, False), x, options)
    rows, masses, k = sample.data, sample.measure.masses, sample.data.shape[1]
    radii, rays = _checked_radii(radii), _unit_directions(directions, k, p)
    shape = len(radii), len(rays), k

    def along(lengths: Array) -> Array:
        return (lengths.reshape(-1, 1, 1) * rays[None]).reshape(-1, k)

    u = constant_unless(sample.valid, on_mesh(mesh, checks.directions(along(radii), k, p)))
    flat = sample_observed(
        Quantiles(u, p, False), sample._replace(traced=sample.traced or is_traced(u))
    )
    draws = flat.draws["quantile"].reshape(-1, *shape)
    xp = namespace(draws)
    # Failed draws show in the status, and must not stop the rest from being ranked.
    vertices = failures.without(draws.reshape(len(draws), -1), failures.excused(flat.status, level))
    vertices = xp.where(xp.isfinite(vertices), vertices, 0).reshape(-1, k)
    depths = spatial_depth(rows, vertices, weights=masses, p=p).reshape(draws.shape[:-1])
    band_radii = _band_radii(1 - depths, xp.asarray(radii, depths.dtype), level)
    edges = quantile(rows, along(band_radii.T), weights=masses, p=p)
    inner, outer = edges.value.reshape(2, *shape)
    free = allowance_for(flat, "quantile", level).unbounded.reshape(len(radii), -1).any(axis=1)
    free = (free & ~xp.isnan(band_radii[:, 1]))[:, None]
    band_radii = xp.where(free & np.array([[False, True]]), 1, band_radii)
    endless = xp.where(rays[None] == 0, outer, xp.where(rays[None] > 0, xp.inf, -xp.inf))
    outer = xp.where(free[..., None], endless, outer)

    model = dataclasses.replace(
        flat.model,
        estimate=flat.model.estimate.reshape(shape),
        estimate_status=flat.model.estimate_status.reshape(shape[:2]),
        u=flat.model.u.reshape(shape),
        cluster_worth=jax.tree.map(lambda a: a.reshape(shape), flat.model.cluster_worth),
    )
    status = xp.maximum(edges.status.reshape(2, *shape[:2]).max(axis=0), model.estimate_status)
    labels = None if is_traced(radii) else tuple(f"{r:.7g}" for r in np.asarray(radii))
    axes = Axis("radius", labels), Axis("direction"), Axis("column", flat.names)
    return Contours(
        estimate=model.estimate,
        inner=inner,
        outer=outer,
        band_radii=band_radii,
        status=xp.maximum(status.max(axis=1), failures.verdict(flat.status, level)),
        posterior=dataclasses.replace(
            flat, draws={"contour": draws}, model=model, axes=(("contour", axes),)
        ),
        level=level,
    )


def _band_radii(lengths: Array, radii: Array, level: float) -> Array:
    """``(r, 2)`` bounds that hold all of a draw's ``(r, m)`` lengths in ``level`` of the draws."""
    xp = namespace(lengths)
    lengths = lengths if xp is np else lax.stop_gradient(lengths)
    # Ranks crowd together near the sphere, and this scale spreads them out.
    z = xp.arctanh(xp.minimum(lengths, 1 - 1e-6))
    middle = xp.arctanh(radii)
    half = holding(xp.abs(z - middle[None, :, None]).max(axis=2).T, level)
    highest = xp.minimum(middle + half, xp.maximum(z.max(axis=(0, 2)), middle))
    bounds = xp.tanh(xp.stack([xp.maximum(middle - half, 0), highest], axis=1))
    # A compiled maximum can pass over NaN.
    return xp.where((xp.isnan(z).any(axis=(0, 2)) | xp.isnan(radii))[:, None], xp.nan, bounds)


def _checked_radii(value: Any) -> Array:
    radii = checks.numbers("radii", value)
    if radii.ndim > 1 or radii.size == 0:
        raise ValueError(f"radii must be a number or a vector of them, not shape {radii.shape}.")
    if is_traced(radii):
        return jnp.where(radii > 0, radii, jnp.nan).reshape(-1)
    host = np.asarray(radii, np.float64).reshape(-1)
    if (bad := ~((host > 0) & (host < 1))).any():
        raise ValueError(f"radii must lie strictly between 0 and 1, not {host[bad.argmax()]}.")
    return host


def _unit_directions(value: Any, k: int, p: float) -> Array:
    """``(m, k)`` directions on the unit sphere of the dual norm."""
    if value is None and k == 1:
        return np.array([[-1.0], [1.0]])
    if value is None or np.ndim(value) == 0:
        if k != 2:
            raise ValueError(
                f"x has {k} columns; choose two of them, or give directions of shape (m, {k})."
            )
        m = checks.positive_integer("directions", _DEFAULT_DIRECTIONS if value is None else value)
        checks.require_size("directions", m, 10**6)
        angles = np.arange(m) * (2 * np.pi / m)
        value = np.stack([np.cos(angles), np.sin(angles)], axis=1).round(15)
    rays = checks.numbers("directions", value)
    if rays.ndim != 2 or rays.shape[1] != k or not len(rays):
        raise ValueError(f"directions must have shape (m, {k}) with m >= 1, not {rays.shape}.")
    if not is_traced(rays):
        rays = np.asarray(rays, np.float64)
        if (bad := ~(np.isfinite(rays).all(axis=1) & rays.any(axis=1))).any():
            raise ValueError(f"directions is zero or not finite in row {bad.argmax()}; drop it.")
    return rays / dual_norm(operand(rays), p)[:, None]
