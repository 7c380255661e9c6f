"""The Hettmansperger-Randles median: the spatial median in the metric of Tyler's shape."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Prepared
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import pytrees, rows
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.results import Posterior, Solution, warn_of_failures
from jaxrobust.location.affine import require_shape, whitened_frame
from jaxrobust.location.estimates import DRAWS_PER_ESTIMATE, median, restored, shaped_like
from jaxrobust.location.posterior import Quantiles
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.location import AffineMap, draw_hr_medians, estimate_hr_median
from jaxrobust_kernels.numerics.arrays import Array, anywhere, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.plan import choose

_SECONDS = 5e-8  # For each entry of the data in one draw, on a CPU.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class ShapeSolution(Solution):
    """A ``Solution`` with Tyler's ``(k, k)`` ``shape`` matrix, scaled to determinant one."""

    shape: Array | None = None


@any_mode
@explains_lacking
def hr_median(x: Any, *, where: Any = None, weights: Any = None) -> ShapeSolution:
    """The affine-equivariant median of Hettmansperger and Randles, with Tyler's shape.

    Seen from ``value``, and whitened by ``shape``, the rows' directions have mean zero and equal
    variance along every axis. Both are differentiable in ``x`` and ``weights``. Where so many rows
    share a line or plane that no such shape exists, the status is ``NO_SHAPE``.

    Args:
        x: ``(n, k)`` data of full rank: an array, list or data frame.
        where: The rows to keep, as for ``quantile``.
        weights: ``(n,)``, not negative, on any scale.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.hr_median(jaxrobust.datasets.iris().iloc[:50, :2]).value.round(2)
        array([5.  , 3.41])
    """
    x, _, weights, _ = rows.weighted_rows(x, weights, where)
    if x.shape[1] == 1:
        solution = median(x, weights=weights)
        return ShapeSolution(**vars(solution), shape=0 * solution.value[None] + 1)
    require_shape(*x.shape)
    x, weights = rows.in_size_class(x, weights, DRAWS_PER_ESTIMATE * _SECONDS * x.shape[1])
    x, weights = rows.constant_if_bad(x, weights, (x, weights))
    frame, u = whitened_frame(x, weights), np.zeros(x.shape[1])
    result, root = estimate_hr_median(frame.directions(u), frame.resolution, choose(x, weights))
    solution = shaped_like(restored(frame, result, None), u)
    warn_of_failures(solution.status, "solves")
    factor = np.asarray(root, np.float64) if isinstance(solution.value, np.ndarray) else root
    assert frame.affine_map is not None
    return ShapeSolution(**vars(solution), shape=_shape(frame.affine_map, factor))


@anywhere()
def _shape(affine_map: AffineMap, root: Array) -> Array:
    xp, (_, units, axes, _) = namespace(affine_map, root), affine_map
    # The units are powers of two, so dividing by a middle one is exact and keeps products in range.
    units = units / xp.sort(units)[len(root) // 2]
    log_det = linalg(xp).slogdet(axes)[1] - linalg(xp).slogdet(root)[1] + xp.log(units).sum()
    factor = (units * xp.exp(-log_det / len(root)))[:, None] * matmul(axes, linalg(xp).inv(root))
    return matmul(factor, factor.T)


@any_mode
def sample_hr_median(
    key: jax.Array,
    x: Any,
    *,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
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
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    return sample_functional(key, _HrMedian(None, 2.0, False), x, options)


class _HrMedian(Quantiles):
    solve = staticmethod(draw_hr_medians)

    def cost(self, sample: Sample) -> Cost:
        return Cost((k := sample.data.shape[1]) ** 2, _SECONDS * k)

    def prepare(self, sample: Sample) -> Prepared:
        if (k := sample.data.shape[1]) == 1:
            return super().prepare(sample)
        require_shape(sample.num_rows, k)
        frame = whitened_frame(sample.data, sample.measure.masses)
        return self.in_frame(frame, sample.measure)
