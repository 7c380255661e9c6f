"""A second solution, where the MM estimate follows leverage points.

The S-estimate is the local minimum with the least scale, and a tight cluster of far fewer than half
of the rows can win that contest. The rows with central predictors lead to another minimum. It
counts if it rejects the cluster, and if sampling error could have decided between the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.mm import bisquare, subsets
from jaxrobust_kernels.mm.carried import Gaussian, is_contested, may_be_carried
from jaxrobust_kernels.mm.estimate import Estimate, descend
from jaxrobust_kernels.mm.local_scales import is_leverage_point, standardised
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, anywhere, namespace, special
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

_ROUGHLY_SETTLED, _SCREENED = 0.02, 2.0  # A descent's last move, in standard errors.
_LEAST_CHANCE = 0.001
# Of the gap in mean loss, as in about 200 rows. More rows do not tell which of them are bad.
_LEAST_SD = 0.04


class Second(NamedTuple):
    """The solution that the central rows lead to, at the scale of the estimate.

    Attributes:
        masses: Those that it was fitted with, which are zero for its bad leverage points.
        chance: That a Bayesian bootstrap's weights give it the lower loss.
        stands: Whether leverage points carry the estimate away from it, and it has some chance.
    """

    estimate: Estimate
    masses: Array
    chance: Array
    stands: Array


def may_have_second(
    rows: ScaledRows, masses: Array, central: Array, scale: Array, fit: Gaussian
) -> bool:
    """A cheap screen of concrete rows, given a rough ``central`` fit.

    That is noisy, so where it raises doubt it is refined on the rows at which ``fit`` agrees.
    """
    if not may_be_carried(rows, central, scale, fit):
        return False
    agreed = absolute(matmul(rows.x, fit.mean - central)) < bisquare.OUTLYING * scale
    if matmul(masses, agreed) <= len(central):
        return True
    start = Estimate(central, central, scale, np.False_, np.False_)
    refined = descend(rows, masses * agreed, start, _SCREENED).coef
    return bool(may_be_carried(rows, refined, scale, fit))


def second_solution(
    rows: ScaledRows,
    masses: Array,
    found: Estimate,
    spread: Gaussian,
    independent: Callable[[Array], Array] = lambda totals: totals,
) -> Second:
    """For an estimate with that ``spread``. ``rows.z`` holds the predictors before any rotation.

    ``independent`` takes ``(n, 1)`` totals of the rows to terms of independent units.
    """
    central, kept, gaps, contested = _central(rows, masses, found, spread)
    excess, total = matmul(masses, gaps), masses.sum()
    terms = independent((masses * (gaps - excess / total))[:, None])
    # The variance gains one row's loss, so solutions that part only in the M-step are even.
    xp = namespace(terms, excess)
    sd = xp.maximum((1 + (terms**2).sum()) ** 0.5, _LEAST_SD * total)
    chance = special(xp).ndtr(-excess / sd)
    return Second(central, kept, chance, contested & (chance > _LEAST_CHANCE))


@anywhere()
def _central(
    rows: ScaledRows, masses: Array, found: Estimate, spread: Gaussian
) -> tuple[Estimate, Array, Array, Flag]:
    """The solution, its masses, what it adds to each row's loss, and whether it is at odds."""
    z, continuous = standardised(rows.z, masses)
    starts = subsets.central_fits(subsets.Pool(rows.x, rows.y, masses), z * continuous[None])
    start = found._replace(coef=starts[1])
    s_fit = descend(rows, masses, start, _ROUGHLY_SETTLED, bisquare.S_TUNING)
    # Under the wider loss, even a few bad leverage points could draw it back.
    u = s_fit.residuals(rows)
    remote = is_leverage_point(z, continuous, masses * bisquare.weight(u, bisquare.S_TUNING))
    kept = masses * ~(remote & (absolute(u) > bisquare.OUTLYING))
    central = descend(rows, kept, s_fit._replace(s_coef=s_fit.coef))
    ours, theirs = (
        bisquare.loss(rows.residuals(a.s_coef) / a.scale, bisquare.S_TUNING)
        for a in (found, central)
    )
    return central, kept, theirs - ours, is_contested(rows, masses, central, spread)
