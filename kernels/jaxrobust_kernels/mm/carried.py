"""Whether bad leverage points carry a fit.

A likelihood fit is judged against the MM estimate, and three things must hold. Each alone is
common enough in clean data.

1. The fit has moved far toward rows that the MM estimate rejects, mostly leverage points.
2. The rows that the MM estimate keeps reject the fit, by a test in which no one row decides.
3. The posterior rules the MM estimate out.

Both tests are near chi-square. Each must pass a mild level, and their geometric mean a strict one.

Such points can carry the MM estimate too, where they are many and the other rows are noisy. It is
judged in the same way, against the local solution that the central predictors lead to.
"""

from typing import NamedTuple

from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.mm.estimate import Estimate, root_weights
from jaxrobust_kernels.mm.local_scales import is_leverage_point, standardised
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, anywhere, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

# Levels, as quantiles of the normal law. They were chosen by simulation; see bench/leverage.py.
_LEVERAGE, _EACH_TEST, _BOTH_TESTS = 1.96, 2.33, 3.3
_SLACK = 0.7  # For a rough estimate.


class Gaussian(NamedTuple):
    """The moments of a posterior of the coefficients of ``ScaledRows``.

    Attributes:
        whitening: ``(k, k)``: a map to coordinates in which it is nearly round.
        covariance: In those coordinates.
    """

    mean: Array
    whitening: Array
    covariance: Array


def _chi_square(df: int, z: float) -> float:
    """Its quantile, by Wilson and Hilferty's formula."""
    variance = 2 / (9 * max(df, 1))
    return max(df, 1) * (1 - variance + z * variance**0.5) ** 3


def _pulled(
    rows: ScaledRows, coef: Array, scale: Array, fit: Gaussian, slack: float = 1.0
) -> tuple[Array, Array, Array]:
    """In scales: residuals, and how far the fit has moved. Then the rejected rows that it nears."""
    u, moved = rows.residuals(coef) / scale, matmul(rows.x, fit.mean - coef) / scale
    if rows.sides is not None:
        moved = namespace(u).where(rows.sides == 0, moved, u - rows.residuals(fit.mean) / scale)
    toward = moved * namespace(u).sign(u) > slack * bisquare.OUTLYING
    return u, moved, rows.kept(toward & (absolute(u) > slack * bisquare.M_TUNING))


def _is_mostly_at(remote: Array, moved: Array, pulled: Array) -> Flag:
    """Whether most of the move toward the ``pulled`` rows is at ``remote`` ones."""
    xp = namespace(remote, moved)
    pull = xp.where(pulled, absolute(moved).clip(0, 1e15) ** 2, 0)
    return xp.where(remote, pull, -pull).sum() > 0


@anywhere()
def may_be_carried(rows: ScaledRows, coef: Array, scale: Array, fit: Gaussian) -> Flag:
    """A cheap screen, given a rough high-breakdown fit."""
    return _pulled(rows, coef, scale, fit, _SLACK)[2].any()


@anywhere()
def is_carried(rows: ScaledRows, masses: Array, resistant: Estimate, fit: Gaussian) -> Flag:
    """The verdict."""
    xp, k = namespace(rows, fit), rows.x.shape[1]
    u, moved, pulled = _pulled(rows, resistant.coef, resistant.scale, fit)
    roots = root_weights(u, masses)
    whitened = matmul(rows.x, linalg(xp).inv(rows.factor(roots)))
    distances = (whitened**2).sum(axis=1) * (roots**2).sum() - 1
    by_leverage = _is_mostly_at(distances > _chi_square(k - 1, _LEVERAGE), moved, pulled)

    kept = masses * (absolute(u) < bisquare.M_TUNING)
    rise = matmul(kept, bisquare.loss(u - moved) - bisquare.loss(u)) * bisquare.M_TUNING**2 / 3

    shift = matmul(fit.whitening, fit.mean - resistant.coef)
    direction = shift / absolute(shift).max()
    variance = matmul(direction, matmul(fit.covariance, direction))
    apart = matmul(direction, shift) ** 2 / variance
    each = xp.minimum(rise, apart) > _chi_square(k, _EACH_TEST)
    together = rise * apart > (2 * _chi_square(k, _BOTH_TESTS)) ** 2
    return by_leverage & each & together & ~resistant.exact


@anywhere()
def is_contested(rows: ScaledRows, masses: Array, central: Estimate, fit: Gaussian) -> Flag:
    """The same for an MM ``fit``. A small category is no cause here; its scale makes up for it."""
    u, moved, pulled = _pulled(rows, central.coef, central.scale, fit)
    remote = is_leverage_point(*standardised(rows.z, masses), masses * bisquare.weight(u))
    carried = is_carried(rows, masses, central, fit)
    return carried & _is_mostly_at(remote, moved, pulled) & central.converged
