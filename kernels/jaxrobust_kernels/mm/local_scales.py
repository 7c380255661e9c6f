"""How much wider than the MM estimate's one scale the errors are around each row.

Where they are much wider, the estimate is one of many local modes of the few rows that it keeps,
and its curvature says nothing of its error. So the log of an M-scale is regressed on the
predictors, and the draws take their cutoff from that. In a category it is the category's own
M-scale, which up to half of its rows cannot carry away. Bad leverage points have no part in it.
"""

from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.mm.subsets import Pool
from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, iterate, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul

_REACH = 4.5  # In median distances from the median: three standard deviations of a normal column.
_DISTANCE_MARGIN = 2.0  # Over the root of their number. Under 0.3% of normal rows lie beyond it.
_MAX_STEPS, _SETTLED = 50, 0.003
_MAX_LOG_SCALE = 20.0
_RIDGE = 1e-5
# These were chosen by simulation. A log scale's standard error is near the root of the leverage.
_CHANCE, _CHANCE_OF_BAD = 1.0, 3.0  # Standard errors that a row's log scale must exceed.
_HARMLESS = 0.35  # A log scale that the estimate copes with, however sure it is.
_RAMP = 4.0  # How fast it then comes into force, so that the draws are continuous in the data.
_MANY_ROWS = 40


def _inverse(gram: Array) -> Array:
    xp = namespace(gram)
    return linalg(xp).inv(gram + _RIDGE * xp.diag(xp.diagonal(gram) + _RIDGE))


def standardised(z: Array, masses: Array) -> tuple[Array, Array]:
    """Predictors in median distances from their medians, and which of them are continuous."""
    xp, medians = namespace(z, masses), Pool(z, masses, masses).medians
    z = z - medians(z.T)[None]
    spreads = medians(absolute(z).T)  # Zero if half of the rows share a value, as in a dummy.
    return z / xp.where(spreads > 0, spreads, 1)[None], spreads > 0


def is_leverage_point(z: Array, continuous: Array, weights: Array) -> Array:
    """By distance among the rows with ``weights``. A category is not remote, however small."""
    xp, near = namespace(z, weights), z.clip(-_REACH, _REACH)
    moments = matmul(near.T * (weights / weights.sum())[None], near)
    apart = _REACH * xp.eye(z.shape[1], dtype=z.dtype)
    moments = xp.where(continuous[:, None] & continuous[None], moments, apart)
    squares = (matmul(z, _inverse(moments)) * z).sum(axis=1)
    return squares > (continuous.sum(dtype=z.dtype).clip(1) ** 0.5 + _DISTANCE_MARGIN) ** 2


def local_scales(z: Array, u: Array, masses: Array) -> Array:
    """Each row's, in scales. It is one unless the errors there are clearly wider.

    Args:
        z: ``(n, d)`` predictors, whose typical entries are of order one.
        u: The estimate's residuals, in scales.
        masses: The observations in each row.
    """
    xp, (z, continuous) = namespace(z, u, masses), standardised(z, masses)
    remote = is_leverage_point(z, continuous, masses * bisquare.weight(u))
    bad = remote & (absolute(u) > bisquare.M_TUNING)
    present, masses = masses > 0, xp.where(bad, 0, masses)
    x = xp.concatenate([xp.ones_like(u)[:, None], z.clip(-_REACH, _REACH)], axis=1)
    influence = matmul(x, _inverse(matmul(x.T * masses[None], x)))

    def step(logs: Array) -> tuple[Array, Flag]:
        losses = bisquare.loss(u * xp.exp(-logs), bisquare.S_TUNING)
        change = matmul(influence, matmul(masses * (losses - 0.5), x))
        return logs + change, ~(absolute(change) >= _SETTLED).any()

    logs, leverages = iterate(xp, step, xp.zeros_like(u), _MAX_STEPS), (influence * x).sum(axis=1)
    chance = xp.where(bad, _CHANCE_OF_BAD, _CHANCE) * leverages**0.5
    logs = xp.minimum(logs, _RAMP * (logs - xp.maximum(chance, _HARMLESS)))
    # Many rows smooth the loss themselves. The scale returns to one as a mode's bandwidth shrinks.
    logs = logs + xp.minimum(xp.log(_MANY_ROWS * leverages) / 5, 0)
    return xp.where(present, xp.exp(logs.clip(0, _MAX_LOG_SCALE)), 1)
