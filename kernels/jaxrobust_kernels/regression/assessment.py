"""How many draws a block of independence proposals is worth.

A chain at a point whose importance weight is ``w`` accepts a proposal of weight ``w'`` with
probability ``min(1, w' / w)``. So it enters a region where the proposal is too thin only seldom,
and then stays long. A few such stays spoil a run, and their absence hides a tail.
"""

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul

PROPOSALS_FOR_A_DRAW = np.array([2, 2.5, 3, 4, 5, 6, 8])
"""The choices. A proposal that needs more is too far off for a sample to judge it."""

_MAX_EXCESS = 0.3  # Of the integrated autocorrelation time over one.
_LONG_STAY = 12  # In draws.
_MAX_LONG_STAYS = 2e-5  # For each draw.
_AT_EASE = 0.7  # The share of both limits below which the fewest proposals are clearly enough.
# With few rows proposals are cheap, and a sample most often misses a flaw.
_FEW_ROWS, _LEAST_FOR_FEW_ROWS = 300, 3
_MAX_SHARED = 0.1  # The variance that places fix, times the draws that share them.
_LEAST_GIVEN_PLACES = 8


def draws_in_block(
    posterior: Array, proposal: Array, length: int, num_rows: Array | int
) -> tuple[Array, Array]:
    """The nearly independent draws that ``length`` proposals give, or 0 if they are too few.

    Also whether a better proposal would gain nothing. ``posterior`` and ``proposal`` weight one
    sample of points to each law, and sum to one.
    """
    xp, dtype = namespace(posterior), posterior.dtype
    ratios = xp.nan_to_num(posterior / proposal)
    order = xp.argsort(ratios)
    posterior, proposal, ratios = posterior[order], proposal[order], ratios[order]
    # From each point, the chance that the next proposal is refused.
    refusing = xp.clip(xp.nan_to_num(xp.cumsum(proposal) - xp.cumsum(posterior) / ratios), 0, 1)
    counts = (length / PROPOSALS_FOR_A_DRAW).astype(np.int32)
    repeating = refusing[None] ** (length / counts).astype(dtype)[:, None]
    leaving = xp.maximum(1 - repeating, 1 / counts.astype(dtype)[:, None])  # A sweep ends a stay.
    excess = 2 * matmul(repeating / leaving, posterior)
    long_stays = matmul(leaving * repeating**_LONG_STAY, posterior)
    strain = xp.maximum(excess / _MAX_EXCESS, long_stays / _MAX_LONG_STAYS)
    allowed = (num_rows > _FEW_ROWS) | (PROPOSALS_FOR_A_DRAW >= _LEAST_FOR_FEW_ROWS)
    return xp.where((strain < 1) & allowed, counts, 0).max(), strain[0] < _AT_EASE


def draws_given_places(count: Array, length: int, missing: Array) -> Array:
    """Limit ``count``, since the draws of a block share the ``missing`` part of their variance.

    That part is measured at the centre, so it holds only for a posterior that is nearly normal.
    """
    xp = namespace(count, missing)
    fewer = xp.minimum(count, xp.nan_to_num(_MAX_SHARED / missing)).astype(count.dtype)
    regular = count >= length // _LEAST_FOR_FEW_ROWS
    return xp.where(regular & (fewer >= _LEAST_GIVEN_PLACES), fewer, 0)
