"""Spatial ranks and depths, and their posteriors."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.analysis.regions import require_order
from jaxrobust.bootstrap.prior import DirichletProcess, checked_process, checked_schedule
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh
from jaxrobust.core.model import BootstrapModel, Evidence
from jaxrobust.core.precision import SPACINGS, atom_dtype, too_coarse
from jaxrobust.core.results import STATIC, Axis, Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.location.conditioning import condition
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.location import ranks
from jaxrobust_kernels.location.ranks import Points
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.plan import choose

MAX_WORK = 10**13
_SMOOTH_ORDERS = 1.5, 3  # At other p, the gradient of the norm is nearly a step.
_SMOOTH_ROWS = 20  # Fewer may all lie on one side of a point, at any p.
_MAX_EXPONENT = 100  # Points further out than this power of two carry an exponent of their own.


@jax.tree_util.register_dataclass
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


def spatial_rank(x: Any, points: Any = None, *, weights: Any = None, p: float = 2.0) -> Array:
    """The direction ``u`` at which ``quantile(x, u)`` is each point.

    It is the mean gradient of ``|point - row|_p`` over the rows; at p = 2, the mean unit vector
    from the rows to the point. Rows at the point add zero. Bad traced input gives NaN.

    Args:
        x: ``(n, k)`` data: an array, list or data frame. A vector is one column.
        points: ``(k,)`` or ``(m, k)``; with one column, a vector of several too. None stands for
            the rows themselves.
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
    checks.require_aligned(x, weights=weights)
    return _estimate(_place(x, points, p, weights, "weights"), depth=False)


def spatial_depth(x: Any, points: Any = None, *, weights: Any = None, p: float = 2.0) -> Array:
    """One less the dual norm of ``spatial_rank``: near 1 at the median, and near 0 for outliers.

    The arguments are those of ``spatial_rank``, and the result has one entry for each point.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.spatial_depth([[0, 0], [2, 0], [0, 2], [2, 2]], [[1, 1], [900, 1]]).round(3)
        array([1., 0.])
    """
    checks.require_aligned(x, weights=weights)
    return _estimate(_place(x, points, p, weights, "weights"), depth=True)


def sample_rank(
    key: jax.Array,
    x: Any,
    points: Any = None,
    *,
    p: float = 2.0,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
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
    return _sample(False, key, x, points, p, prior, num_draws, counts, batch_size, mesh)


def sample_depth(
    key: jax.Array,
    x: Any,
    points: Any = None,
    *,
    p: float = 2.0,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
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
    return _sample(True, key, x, points, p, prior, num_draws, counts, batch_size, mesh)


class _Placed(NamedTuple):
    """Checked data, and rows and points as ``(given - centre) / scale``."""

    x: checks.Values
    names: tuple[str, ...] | None
    given_weights: checks.Values | None
    rows: Points
    points: Points
    weights: Array
    centre: Array
    scale: Array
    shape: tuple[int, ...]
    p: float
    on_host: bool


def _place(x: Any, points: Any, p: float, weights: Any, role: str) -> _Placed:
    (x, names), p = checks.data(x), checks.norm_order(p)
    n, k = x.shape
    if weights is not None:
        weights = (
            checks.counts(weights, n) if role == "counts" else checks.weights(role, weights, n)
        )
    x = checks.without_padding(x, weights)
    points, shape = (x, (n,)) if points is None else _checked_points(points, names, k)
    checks.require_size("The rows times the entries of points", n * points.size, MAX_WORK)
    x, weights, points = checks.constant_if_bad(x, weights, (x, weights, points))
    if is_traced(points):
        some_finite = jnp.isfinite(points).all(axis=1).any()
        x, weights, points = constant_unless(some_finite, (x, weights, points))
    on_host = isinstance(x, np.ndarray) and isinstance(points, np.ndarray)
    floats = [
        a.dtype for a in (x, points) if isinstance(a, jax.Array) and a.dtype.kind not in "biu"
    ]
    dtype = jnp.result_type("float32", *floats, *[jnp.result_type(float)] * (len(floats) < 2))

    centre, scale = np.zeros(k), np.float64(1)
    if on_host:
        frame = condition(x, None if is_traced(weights) else weights)
        centre, scale = frame.centre, frame.scale
    rows, targets = _split(x, centre, scale, dtype), _split(points, centre, scale, dtype)
    if not any(isinstance(a.exponent, np.ndarray) and a.exponent.any() for a in (rows, targets)):
        rows, targets = rows._replace(exponent=None), targets._replace(exponent=None)
    scaled = np.ones(n) if weights is None else weights
    scaled = np.asarray(scaled, float) if not is_traced(scaled) else scaled
    scaled = (scaled / abs(scaled).max()).astype(dtype)
    return _Placed(x, names, weights, rows, targets, scaled, centre, scale, shape, p, on_host)


def _checked_points(
    points: Any, names: tuple[str, ...] | None, k: int
) -> tuple[checks.Values, tuple[int, ...]]:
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


def _split(values: checks.Values, centre: Array, scale: Array, dtype: Any) -> Points:
    """``(values - centre) / scale`` in two floats. JAX arrays have a centre of 0 and scale of 1."""
    if isinstance(values, jax.Array):
        wide = values.dtype.kind in "iu" and values.dtype.itemsize >= 4
        low = values % 2048 if wide else jnp.zeros_like(values, dtype)
        exponent: Array = np.zeros((1, len(values)), dtype)
        return Points((values - low).T.astype(dtype), low.T.astype(dtype), exponent)
    halves = values.T / 2 - centre[:, None] / 2  # Halved, so that no difference overflows.
    sizes, power = np.abs(halves).max(axis=0, keepdims=True), np.frexp(scale)[1] - 2
    exponent = np.maximum(np.frexp(sizes)[1] - power - _MAX_EXPONENT, 0) * (sizes > 0)
    scaled = np.ldexp(halves, -power - exponent)
    high = scaled.astype(dtype)
    return Points(high, (scaled - high).astype(dtype), exponent.astype(dtype))


def _deliver(placed: _Placed, values: jax.Array, axis: int) -> Array:
    """``values``, whose ``axis`` runs over the points, as the caller should get them."""
    values = values.reshape(values.shape[:axis] + placed.shape + values.shape[axis + 1 :])
    if placed.on_host and not is_traced(values):
        return np.asarray(values, np.float64)[()]
    return values


def _estimate(placed: _Placed, *, depth: bool) -> Array:
    inputs = placed.points, placed.rows, placed.weights
    values = ranks.estimate(*inputs, p=placed.p, depth=depth, plan=choose(inputs))
    return _deliver(placed, values, 0)


def _sample(
    depth: bool,
    key: jax.Array,
    x: Any,
    points: Any,
    p: float,
    prior: DirichletProcess | None,
    num_draws: int,
    counts: Any,
    batch_size: int | None,
    mesh: Mesh | None,
) -> Posterior:
    checks.require_aligned(x, counts=counts)
    key, placed = checks.key(key), _place(x, points, p, counts, "counts")
    (n, k), m, dtype = placed.x.shape, placed.points.high.shape[1], placed.weights.dtype
    schedule = checked_schedule(num_draws, batch_size, mesh, n, key, placed, prior)
    num_draws, counts = schedule.num_draws, placed.given_weights
    checks.require_size("num_draws times the size of one draw", num_draws * m * k ** (not depth))
    checks.require_size(
        "num_draws times the rows times the entries of points",
        num_draws * n * m * k,
        10 * MAX_WORK,
    )
    process = checked_process(prior, k, "the columns of x", n if counts is None else 1)
    size = np.float64(n) if counts is None else counts.sum()
    # A rank's posterior spread is about one over the root of the size.
    coarse, atoms = SPACINGS * float(jnp.finfo(dtype).eps) * size**0.5 > 1, None
    if process is not None:
        coarse |= too_coarse(placed.x * 1.0, atom_dtype(process), size)
        with np.errstate(all="ignore"):
            high = placed.centre.astype(dtype)
            centre: Array = np.stack([high, (placed.centre - high).astype(dtype)])
            atoms = ranks.Atoms(process, centre, placed.scale.astype(dtype))

    frequencies = None if counts is None else counts.astype(dtype)
    inputs = on_mesh(mesh, (key, placed.points, placed.rows, frequencies, atoms))
    values = ranks.sample(*inputs, p=placed.p, depth=depth, **schedule._asdict())
    values = _deliver(placed, values, 1)
    xp: Any = np if isinstance(values, np.ndarray) else jnp
    status = xp.where(coarse, np.int32(Status.LOW_PRECISION), np.int32(Status.OK))
    invalid = xp.isnan(values).reshape(len(values), -1).any(axis=1)
    status = xp.where(invalid, np.int32(Status.INVALID_INPUT), status)
    warn_of_failures(status, "draws")
    estimate = xp.asarray(_estimate(placed, depth=depth))
    smooth = k > 1 and n >= _SMOOTH_ROWS and _SMOOTH_ORDERS[0] <= placed.p <= _SMOOTH_ORDERS[1]
    model = DepthModel(
        estimate=estimate,
        num_observations=xp.asarray(size, values.dtype),
        order=placed.p,
        concentration=0.0 if process is None else process.concentration,
        share=None if smooth else (estimate + (not depth)) / 2,
    )
    name = "depth" if depth else "rank"
    axes = (Axis("point"),) * len(placed.shape) + (Axis("column", placed.names),) * (not depth)
    return Posterior({name: values}, status, model, 1, n, placed.names, ((name, axes),))
