"""A high-breakdown fit of censored responses, for the search for bad leverage points.

Leaving censored rows out flattens a fit, and so, less, does taking them at their limits. So the
M-step is repeated with each at its mean beyond the limit under normal errors, as in EM.
"""

import math

from jaxrobust_kernels.mm.estimate import Estimate, root_weights
from jaxrobust_kernels.numerics.arrays import Array, Flag, anywhere, iterate, namespace, special
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import ScaledRows

_MOST_SHARE = 1 / 3  # A larger pile of censored rows could draw the fit onto its limit.
_MAX_STEPS, _SETTLED = 30, 0.01  # The latter is a step's squared length, in standard errors.
_FAR = 10  # In scales.


def starting_masses(rows: ScaledRows, counted: Array) -> Array:
    """Censored rows count, at their limits, if they are few."""
    if rows.sides is None:
        return counted
    return counted * ((rows.sides == 0) | (rows.mean(rows.sides != 0) <= _MOST_SHARE))


@anywhere()
def imputed(rows: ScaledRows, counted: Array, found: Estimate) -> Estimate:
    """``found``, moved to suit the censored rows. Its scale stays."""
    xp, sides, scale = namespace(rows, found), rows.sides, found.scale
    assert sides is not None

    def step(coef: Array) -> tuple[Array, Flag]:
        fitted = matmul(rows.x, coef)
        u = (rows.y - fitted) / scale
        z = (sides * u).clip(-_FAR, _FAR)
        mills = xp.exp(-(z**2) / 2 - special(xp).log_ndtr(-z)) / math.sqrt(2 * math.pi)
        u = xp.where(sides == 0, u, sides * mills)
        roots = root_weights(u, counted)
        following = rows._replace(y=fitted + scale * u).refit(coef, roots)
        return following, ((roots * matmul(rows.x, following - coef) / scale) ** 2).sum() < _SETTLED

    return found._replace(coef=iterate(xp, step, found.coef, _MAX_STEPS))
