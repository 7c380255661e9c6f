"""The Hettmansperger-Randles median: the spatial median in the metric of Tyler's shape."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.core import checks
from jaxrobust.core.results import Posterior, Solution
from jaxrobust.location.affine import whitened_frame
from jaxrobust.location.estimates import median, report
from jaxrobust.location.posterior import sample_location
from jaxrobust_kernels import programs
from jaxrobust_kernels.location import tyler
from jaxrobust_kernels.location.affine_map import AffineMap
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.plan import choose


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShapeSolution(Solution):
    """A ``Solution`` with Tyler's ``(k, k)`` ``shape`` matrix, scaled to determinant one."""

    shape: Array = None


def hr_median(x: Any, *, weights: Any = None) -> ShapeSolution:
    """The affine-equivariant median of Hettmansperger and Randles, with Tyler's shape.

    Seen from ``value``, and whitened by ``shape``, the rows' directions have mean zero and equal
    variance along every axis. Both are differentiable in ``x`` and ``weights``. Where so many rows
    share a line or plane that no such shape exists, the status is ``NO_SHAPE``.

    Args:
        x: ``(n, k)`` data of full rank: an array, list or data frame.
        weights: ``(n,)``, not negative, on any scale.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.hr_median(jaxrobust.datasets.iris().iloc[:50, :2]).value.round(2)
        array([5.  , 3.41])
    """
    checks.require_aligned(x, weights=weights)
    x, _ = checks.data(x)
    if x.shape[1] == 1:
        solution = median(x, weights=weights)
        return ShapeSolution(**vars(solution), shape=0 * solution.value[None] + 1)
    weights = None if weights is None else checks.weights("weights", weights, len(x))
    x = checks.without_padding(x, weights)
    x, weights = checks.constant_if_bad(x, weights, (x, weights))
    frame, u = whitened_frame(x, weights), np.zeros(x.shape[1])
    result, root = tyler.estimate(frame.directions(u), frame.resolution, choose(x, weights))
    solution = report(frame, result, None, u)
    assert frame.affine_map is not None
    if isinstance(solution.value, np.ndarray):
        with np.errstate(all="ignore"):
            shape = _shape(np, np.matmul, frame.affine_map, np.asarray(root, np.float64))
    else:
        shape = _shape_on_device(frame.affine_map, root)
    return ShapeSolution(**vars(solution), shape=shape)


def _shape(xp: Any, dot: Any, affine_map: AffineMap, root: Array) -> Array:
    factor = matmul(affine_map.axes, arrays.linalg(xp).inv(root))
    # The units are powers of two, so dividing by a middle one is exact and keeps products in range.
    units = affine_map.units / xp.sort(affine_map.units)[len(root) // 2]
    log_det = (
        arrays.linalg(xp).slogdet(affine_map.axes)[1]
        - arrays.linalg(xp).slogdet(root)[1]
        + xp.log(units).sum()
    )
    factor = (units * xp.exp(-log_det / len(root)))[:, None] * factor
    return matmul(factor, factor.T)


_shape_on_device = programs.jit()(lambda affine_map, root: _shape(jnp, matmul, affine_map, root))


def sample_hr_median(
    key: jax.Array,
    x: Any,
    *,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of ``hr_median``; ``draws["median"]`` is ``(num_draws, k)``.

    Every draw fits its own shape. The arguments are those of ``sample_quantile``.

    Example:
        >>> import jax, jaxrobust
        >>> x = jaxrobust.datasets.iris().iloc[:50, :2]
        >>> jaxrobust.sample_hr_median(jax.random.key(0), x)
        Posterior(draws={'median': (4000, 2)}, num_chains=1, num_rows=50)
    """
    options = prior, num_draws, counts, batch_size, mesh
    return sample_location(key, x, None, 2.0, False, *options, own_shape=True)
