"""Spatial ranks and depths, and their posteriors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.analysis.regions import require_order
from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Functional, Prepared, Restored
from jaxrobust.bootstrap.measure import count_observations, total_mass
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks, pytrees, rows
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import NOT_A_SHARE, BootstrapModel, Evidence
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.precision import SPACINGS
from jaxrobust.core.results import STATIC, Axis, Posterior
from jaxrobust.core.status import Status, flagged
from jaxrobust.location.conditioning import atom_map_of, condition
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.location import Points, RankJob, draw_ranks, estimate_ranks
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, namespace, operand
from jaxrobust_kernels.plan import choose

MAX_WORK = 10**13
_SMOOTH_ORDERS = 1.5, 3  # At other p, the gradient of the norm is nearly a step.
_SMOOTH_ROWS = 20  # Fewer may all lie on one side of a point, at any p.
_SECONDS_PER_WEIGHT, _SECONDS_PER_SIGN = 5e-9, 5e-11  # In one draw, on a CPU.
_MAX_EXPONENT = 100  # Points further out than this power of two carry an exponent of their own.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class DepthModel(BootstrapModel):
    """What a posterior of ranks or depths was fitted to.

    Attributes:
        order: The order p of the norm.
        share: The share of the rows that lie below the point, for a rank, or beyond it, for a
            depth. None where many rows each add more than a sign, as at p = 2 in several columns.
    """

    order: float = dataclasses.field(metadata=STATIC)
    share: Array | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, and the share of the rows behind each entry."""
        sizes = super().evidence(posterior, var)
        if self.share is None:
            return sizes
        return dataclasses.replace(sizes, share=self.share.reshape(*sizes.effective.shape, -1))

    def meaning(self, posterior: Posterior, var: str) -> dict[str, Any]:
        """Depths and ranks share this model, and depths have no axis of columns."""
        return {"p": self.order, "variable": var, "columns": posterior.names}

    def sample_depths(self, posterior: Posterior) -> Array | None:
        """``estimate``, unless the draws are ranks or a user has replaced them."""
        return self.estimate if list(posterior.variables()) == ["depth"] else None


@any_mode
@explains_lacking
def spatial_rank(
    x: Any, points: Any = None, *, where: Any = None, weights: Any = None, p: float = 2.0
) -> Array:
    """The direction ``u`` at which ``quantile(x, u)`` is each point.

    It is the mean gradient of ``|point - row|_p`` over the rows; at p = 2, the mean unit vector
    from the rows to the point. Rows at the point add zero. Bad traced input gives NaN.

    Args:
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column.
        points: ``(k,)`` or ``(m, k)``; with one column, a vector of several too. None stands for
            the rows themselves.
        where: The rows to keep, as for ``quantile``. The others' own ranks are NaN.
        weights: ``(n,)``, not negative, on any scale.
        p: The order of the norm; static.

    Returns:
        An array of shape ``(k,)`` or ``(m, k)``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.spatial_rank([[0, 0], [2, 0], [0, 2], [2, 2]], [[2, 2], [900, 91]]).round(3)
        array([[0.427, 0.427],
               [0.995, 0.1  ]])
    """
    return _Ranks(points, checks.norm_order(p), depth=False).estimate(x, weights, where)


@any_mode
@explains_lacking
def spatial_depth(
    x: Any, points: Any = None, *, where: Any = None, weights: Any = None, p: float = 2.0
) -> Array:
    """One less the dual norm of ``spatial_rank``: near 1 at the median, and near 0 for outliers.

    The arguments are those of ``spatial_rank``, and the result has one entry for each point.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.spatial_depth([[0, 0], [2, 0], [0, 2], [2, 2]], [[1, 1], [900, 1]]).round(3)
        array([1., 0.])
    """
    return _Ranks(points, checks.norm_order(p), depth=True).estimate(x, weights, where)


@any_mode
def sample_rank(
    key: jax.Array,
    x: Any,
    points: Any = None,
    *,
    p: float = 2.0,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the joint posterior of the points' ranks; ``draws["rank"]`` is ``(draws, m, k)``.

    Each draw is ``spatial_rank`` under the distribution of the rows that ``sample_quantile``
    draws from the same key. Those two describe the arguments.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_rank(jax.random.key(0), x, [5.0, 3.0])
        Posterior(draws={'rank': (4000, 2)}, num_chains=1, num_rows=50)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    return sample_functional(key, _Ranks(points, checks.norm_order(p), depth=False), x, options)


@any_mode
def sample_depth(
    key: jax.Array,
    x: Any,
    points: Any = None,
    *,
    p: float = 2.0,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the joint posterior of the points' depths; ``draws["depth"]`` is ``(draws, m)``.

    Each draw is the depth of the same draw of ``sample_rank``.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_depth(jax.random.key(0), x)
        Posterior(draws={'depth': (4000, 50)}, num_chains=1, num_rows=50)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    return sample_functional(key, _Ranks(points, checks.norm_order(p), depth=True), x, options)


@dataclasses.dataclass(frozen=True)
class _Ranks(Functional):
    """The ranks or depths of ``points``, or of the rows themselves if that is None."""

    points: Any
    p: float
    depth: bool

    solve = staticmethod(draw_ranks)

    def estimate(self, x: Any, weights: Any, where: Any) -> Array:
        x, names, weights, where = rows.weighted_rows(x, weights, where)
        points, shape = self._targets(x, names, len(x))
        x, weights, points = rows.constant_if_bad(x, weights, (x, weights, points))
        job = self._job(x, weights, points, with_atoms=False)
        values: Array = estimate_ranks(job, choose(job))
        if namespace(x, points) is np and not is_traced(values):
            values = np.asarray(values, np.float64)
        return self._shown(values[None], shape, where)[0]

    def cost(self, sample: Sample) -> Cost:
        m, k = self._targets(sample.data, sample.names, sample.num_rows)[0].shape
        work = sample.options.num_draws * sample.num_rows * m * k
        checks.require_size(
            "num_draws times the rows times the entries of points", work, 10 * MAX_WORK
        )
        return Cost(m if self.depth else m * k, _SECONDS_PER_WEIGHT + _SECONDS_PER_SIGN * m * k)

    def prepare(self, sample: Sample) -> Prepared:
        x, measure = sample.data, sample.measure
        points, shape = self._targets(x, sample.names, sample.num_rows)
        job = self._job(x, measure.masses, points, with_atoms=measure.prior is not None)
        on_host = namespace(x, points) is np
        return Prepared(job, measure, job.weights.dtype, on_host, shape)

    def restore(
        self, sample: Sample, prepared: Prepared, draws: Array, estimate: Array
    ) -> Restored:
        xp, shape, measure = namespace(draws), prepared.context, prepared.measure
        # A rank's posterior spread is about one over the root of the size.
        coarse = SPACINGS * float(jnp.finfo(prepared.dtype).eps) * total_mass(measure) ** 0.5 > 1
        if measure.prior is not None:
            coarse |= sample.too_coarse(np.float64)
        invalid = xp.isnan(draws).reshape(len(draws), -1).any(axis=1)
        status = flagged(invalid * np.int32(Status.INVALID_INPUT), coarse)
        estimate = self._shown(estimate[None], shape, sample.where)[0]

        least, most = _SMOOTH_ORDERS
        smooth = sample.data.shape[1] > 1 and least <= self.p <= most and _has_many(sample)
        share: Array | None = (estimate + (not self.depth)) / 2
        if is_traced(smooth):
            share = jnp.where(smooth, NOT_A_SHARE, jnp.asarray(share))
        elif smooth:
            share = None
        name = "depth" if self.depth else "rank"
        axes = (Axis("point"),) * len(shape) + (Axis("column", sample.names),) * (not self.depth)
        model = DepthModel(estimate=estimate, order=self.p, share=share)
        return Restored(
            {name: self._shown(draws, shape, sample.where)}, status, model, ((name, axes),)
        )

    def _targets(
        self, x: Array, names: tuple[str, ...] | None, n: int
    ) -> tuple[Array, tuple[int, ...]]:
        points, shape = (
            (x, (n,)) if self.points is None else _checked_points(self.points, names, x.shape[1])
        )
        checks.require_size("The rows times the entries of points", n * points.size, MAX_WORK)
        return points, shape

    def _job(self, x: Array, weights: Array | None, points: Array, with_atoms: bool) -> RankJob:
        """Host rows and points are taken as ``(given - centre) / scale``."""
        if is_traced(points):
            some_finite = jnp.isfinite(points).all(axis=1).any()
            x, weights, points = constant_unless(some_finite, (x, weights, points))
        floats = [
            a.dtype for a in (x, points) if isinstance(a, jax.Array) and a.dtype.kind not in "biu"
        ]
        dtype = jnp.result_type("float32", *floats, *[jnp.result_type(float)] * (len(floats) < 2))
        centre: Array = np.zeros(x.shape[1])
        scale: Array = np.ones(())
        if namespace(x, points, weights) is np:
            frame = condition(x, weights)
            centre, scale = frame.centre, frame.scale
        elif namespace(x, points) is np and x.any():
            # Any row may be absent, so none may set the centre, and the least sets the scale.
            sizes = np.abs(x).max(axis=1)
            scale = np.ldexp(0.5, np.frexp(sizes[sizes > 0].min())[1])
        placed = [_split(a, centre, scale, dtype) for a in (points, x)]
        if not any(isinstance(a.exponent, np.ndarray) and a.exponent.any() for a in placed):
            placed = [a._replace(exponent=None) for a in placed]
        weights = np.ones(len(x)) if weights is None else weights
        weights = (weights / absolute(weights).max()).astype(dtype)
        atom_map = atom_map_of(centre, scale, None, dtype) if with_atoms else None
        return RankJob(placed[0], placed[1], operand(weights), self.p, self.depth, atom_map)

    def _shown(self, values: Array, shape: tuple[int, ...], where: Array | None) -> Array:
        """Stacked values without those of padding, and with NaN for absent rows' own."""
        own = where if self.points is None else None
        if own is not None and (is_traced(own) or not own[: shape[0]].all()):
            kept = own.reshape((1, -1) + (1,) * (values.ndim - 2))
            values = namespace(values, own).where(kept, values, np.nan)
        return values[:, : shape[0]] if shape else values[:, 0]


def _has_many(sample: Sample) -> Flag:
    """Whether enough rows have weight, and are worth enough, for their rank to be smooth."""
    count, effective = count_observations(sample.measure)
    present = sample.num_rows if sample.present is None else sample.present.sum()
    return (present >= _SMOOTH_ROWS) & ((count if effective is None else effective) >= _SMOOTH_ROWS)


def _checked_points(
    points: Any, names: tuple[str, ...] | None, k: int
) -> tuple[Array, tuple[int, ...]]:
    """``(m, k)`` points, and the shape that one number for each should have."""
    require_order("points", points, names)
    array = checks.data(points, "points")[0] if hasattr(points, "columns") else points
    array = checks.numbers("points", array)
    single = array.shape == (k,) or (array.ndim == 0 and k == 1)
    array, _ = checks.data(array.reshape(1, k) if single else array, "points")
    if array.shape[1] != k:
        raise ValueError(
            f"points must have shape ({k},) or (m, {k}), to match the columns of x, not "
            f"{np.shape(points)}."
        )
    return array, () if single else (len(array),)


def _split(values: Array, centre: Array, scale: Array, dtype: Any) -> Points:
    """``(values - centre) / scale`` in two floats. JAX arrays have a centre of 0 and scale of 1."""
    if isinstance(values, jax.Array):
        wide = values.dtype.kind in "iu" and values.dtype.itemsize >= 4
        low = values % 2048 if wide else jnp.zeros_like(values, dtype)
        exponent = operand(np.zeros((1, len(values)), dtype))
        return Points((values - low).T.astype(dtype), low.T.astype(dtype), exponent)
    halves = values.T / 2 - centre[:, None] / 2  # Halved, so that no difference overflows.
    sizes, power = np.abs(halves).max(axis=0, keepdims=True), np.frexp(scale)[1] - 2
    exponent = np.maximum(np.frexp(sizes)[1] - power - _MAX_EXPONENT, 0) * (sizes > 0)
    scaled = np.ldexp(halves, -power - exponent)
    high = scaled.astype(dtype)
    return Points(high, (scaled - high).astype(dtype), exponent.astype(dtype))
