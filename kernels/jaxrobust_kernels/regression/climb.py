"""Find the joint mode of a regression's posterior, and its widths, from the log density alone."""

from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, iterate, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.proposal import KNOTS, Chart
from jaxrobust_kernels.regression.scoring import Density, Places

_MAX_STEPS = 30
_SETTLED = 0.1  # The gain in log density at which the climb stops.
_MAX_RESCALING = 3  # Of a width, in one step.
# A step tries each of these multiples of Newton's step, with each of these of the step before.
_LINE = np.reshape(np.meshgrid([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2], [0, 0.5]), (2, -1))


class Climb(NamedTuple):
    """The best coordinates so far, and the posterior's width along each."""

    centre: Array
    widths: Array
    last_step: Array
    given: Places | None


def climb(density: Density, centre: Array, widths: Array) -> Climb:
    """Newton's method with a diagonal Hessian, which whitening makes nearly the whole one.

    Differences over a whole posterior width need no derivative, and smooth the kinks of EP.
    """
    xp, chart = namespace(centre), Chart(KNOTS)

    def step(now: Climb) -> tuple[Climb, Array]:
        here = density._replace(given=now.given).moved_to(now.centre, chart)
        slope, curvature = here.differences(now.centre, xp.diag(now.widths), chart)
        inside = xp.isfinite(curvature)
        curvature = xp.where(inside, xp.maximum(curvature, _MAX_RESCALING**-2), np.inf)
        newton = xp.where(inside, now.widths * slope / curvature, 0)
        steps = matmul(xp.stack([newton, now.last_step], axis=1), _LINE.astype(newton.dtype))
        values = here.at(now.centre[:, None] + steps, chart)
        best, rescaling = steps[:, values.argmax()], xp.maximum(curvature**-0.5, 1 / _MAX_RESCALING)
        change = values.max() - values[0] + (xp.log(rescaling) ** 2).max()
        following = Climb(now.centre + best, now.widths * rescaling, best, here.given)
        return following, ~(change > _SETTLED)

    return iterate(xp, step, Climb(centre, widths, 0 * centre, density.given), _MAX_STEPS)
