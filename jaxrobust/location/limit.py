"""The normal law that the posterior approaches as the data grow."""

import dataclasses
from typing import Any

import numpy as np

from jaxrobust.analysis.tails import is_unbounded
from jaxrobust.core import checks, pytrees, rows
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.results import warn_of_failures
from jaxrobust.core.status import Status, flagged
from jaxrobust.location.conditioning import condition
from jaxrobust.location.restore import restore
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.location import estimate_quantiles, sandwich_errors
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.norms import dual_norm, is_polyhedral
from jaxrobust_kernels.plan import choose

_LEVEL = 0.95  # Rows too few for an interval at this level are too few for a limit.
MAX_SIZE = 8192


@pytrees.result
@dataclasses.dataclass(frozen=True)
class NormalLimit:
    """A normal approximation to the joint posterior of medians or quantiles.

    Attributes:
        mean: The sample estimate, with the shape of ``u``.
        sd: Its standard errors, in the same shape.
        correlation: ``(u.size, u.size)``, between the entries of ``mean.ravel()``.
        status: A ``Status`` code for each direction.
    """

    mean: Array
    sd: Array
    correlation: Array
    status: Array

    @property
    def covariance(self) -> Array:
        """The covariance of ``mean.ravel()``, on the scale of the posterior's."""
        sd = self.sd.reshape(self.correlation.shape[:-1])
        return sd[..., :, None] * self.correlation * sd[..., None, :]

    @property
    def ok(self) -> Array:
        """Whether the approximation can be trusted at each direction."""
        return self.status == Status.OK


@any_mode
@explains_lacking
def normal_limit(
    x: Any, u: Any = None, *, p: float = 2.0, where: Any = None, counts: Any = None
) -> NormalLimit:
    """The plug-in normal limit of the posterior, and of the sample estimate's own law.

    The covariance between directions u and v is ``inv(A_u) B_uv inv(A_v) / n``, where A is the
    mean Hessian of the rows' norms at the estimate and B is the covariance of their gradients.
    The plug-in A is erratic for p <= 1.5 and on tied data; the posterior is not.

    Args:
        x: ``(n, k)`` data.
        u: Directions, as for ``quantile``; None for the median.
        p: The order of the norm, above 1 and finite; static.
        where: The rows to keep, as for ``quantile``.
        counts: Row frequencies, as for ``sample_quantile``.

    Example:
        >>> import jaxrobust
        >>> jaxrobust.normal_limit(jaxrobust.datasets.iris().iloc[:50, :4]).sd.round(2)
        array([0.05, 0.05, 0.02, 0.02])
    """
    checks.require_aligned(x, u=u)
    (x, _, counts, _), p = rows.weighted_rows(x, counts, where, "counts"), checks.norm_order(p)
    if is_polyhedral(p):
        raise ValueError(
            f"normal_limit needs 1 < p < inf, since the norm has no curvature at p = {p:g}; "
            "take the covariance of the draws of sample_median or sample_quantile."
        )
    n, k = x.shape
    u = np.zeros(k) if u is None else checks.directions(u, k, p)
    checks.require_size("The side of the covariance matrix", u.size, MAX_SIZE)
    checks.require_size("The number of rows times the size of u", n * u.size)
    x, u = rows.constant_if_bad(x, counts, (x, u))
    frame = condition(x, counts)
    data = frame.directions(u)
    result, spreads = estimate_quantiles(data, frame.resolution, p, choose(x, u, counts))
    mean, status = restore(frame, result, spreads)
    frequencies = frame.weights if counts is None else frame.cast(counts)
    parts = sandwich_errors(frame.x, frequencies, data.u, result.value, spreads, p)

    xp = namespace(mean)
    sd, correlation, stable = (xp.asarray(a, mean.dtype) for a in parts)
    size, extent = xp.asarray(frequencies).sum(), dual_norm(xp.asarray(data.u), p)
    stable = (stable != 0) & ~is_unbounded(size, (1 + extent) / 2, _LEVEL)
    status = flagged(status, ~stable, Status.UNSTABLE)
    warn_of_failures(status, "limits")
    sd = sd.reshape(u.shape) * xp.asarray(frame.scale, mean.dtype)
    return NormalLimit(mean.reshape(u.shape), sd, correlation, status.reshape(u.shape[:-1]))
