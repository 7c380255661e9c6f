"""From the draws' own interval to the stated one, whose ends may be moved or infinite."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, Flag, absolute, namespace

STRETCHES = np.append(0, 2 ** np.arange(-3, 7.1, 0.25))
"""The factors on a source's draws, about their median, at which a ``curve`` is known."""

# These were chosen by simulation.
_FEWEST_BEYOND = 4  # With fewer rows beyond a point, the draws do not show its rank's error.
_LOW_DEPTH, _NOISY_DEPTH = 0.3, 0.15  # The second is its interval's half-width over its value.
_DEPTH_BIAS = 0.05  # The shift of a depth's draws, over their interval's width, that matters.


class Allowance(NamedTuple):
    """How to state the interval of each entry of a variable.

    Attributes:
        below: The most of the draws that may lie below it; 0 for an infinite end.
        above: The same, above it.
        stretch: The factor on each end's distance from the median.
        rows: How many rows or clusters the entry effectively rests on.
        quantile: Its level among those rows; 0.5 unless it is a quantile.
        depth: The sample's own values if the entries are depths, and otherwise None.
        reach: For entries that count rows, how far below and above the median the ends must lie.
            It is negative for those that are smooth.
        curve: For derived entries, as in ``Derivation``. The stretch then applies to their source.
    """

    below: Array
    above: Array
    stretch: Array
    rows: Array
    quantile: Array
    depth: Array | None = None
    reach: tuple[Array, Array] | None = None
    curve: Array | None = None

    @property
    def unbounded(self) -> Array:
        """Whether a region must leave the entry free."""
        infinite = (self.below == 0) | (self.above == 0)
        beyond = self.rows * (0.5 - absolute(self.quantile - 0.5))
        return infinite | (self._counts_rows & (beyond < _FEWEST_BEYOND - 0.01))

    @property
    def _counts_rows(self) -> Flag:
        return np.False_ if self.reach is None else self.reach[0] >= 0

    def widen(self, ordered: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The stated ends, from the draws' own. ``ordered`` is sorted along its last axis."""
        xp, size = namespace(ordered), ordered.shape[-1]
        centre, extra = ordered[..., size // 2], xp.asarray(self.stretch - 1, ordered.dtype)
        half = (upper - lower) / 2

        def drawn(own: Array, share: Array, side: int) -> Array:
            place = xp.clip(share * size, 0, size - 1).astype(np.int32)[..., None]
            end = xp.take_along_axis(ordered, place if side < 0 else size - 1 - place, -1)[..., 0]
            return xp.where((share < 1) & (side * end > side * own), end, own)

        ends = drawn(lower, self.below, -1), drawn(upper, self.above, 1)
        if self.curve is None:
            # With so few rows, the draws' shorter side may be short by chance.
            moved = [
                end + side * extra * xp.maximum(side * (end - centre), half)
                for end, side in zip(ends, (-1, 1), strict=True)
            ]
        else:
            moved = _along(xp.asarray(self.curve, ordered.dtype), *ends, extra)
        lower, upper = (
            xp.where((share == 0) & ~xp.isnan(end), far, xp.where(extra > 0, wider, end))
            for end, wider, share, far in zip(
                ends, moved, (self.below, self.above), (-xp.inf, xp.inf), strict=True
            )
        )
        if self.reach is not None:
            down, up = (xp.asarray(a, ordered.dtype) for a in self.reach)
            lower = xp.where(down > 0, xp.minimum(lower, centre - down), lower)
            upper = xp.where(up > 0, xp.maximum(upper, centre + up), upper)
        if self.depth is not None:
            upper = xp.where(self._counts_rows, upper, _of_outlier(centre, lower, upper))
        return (lower, upper) if self.depth is None else _of_depth(self.depth, centre, lower, upper)

    def map(self, function: Callable[[Array], Array]) -> "Allowance":
        """Apply ``function`` to each array."""
        return jax.tree.map(function, self)


def _along(curve: Array, lower: Array, upper: Array, extra: Array) -> list[Array]:
    """Find the stretch at which each end of derived draws lies, and go ``extra`` times further."""
    xp = namespace(curve, lower)
    outward = xp.stack([-lower, upper], axis=-2)[..., None, :]
    stretches = xp.broadcast_to(xp.asarray(STRETCHES[:, None], curve.dtype), curve.shape)
    # Where the curve is level, as for a threshold, the end lies at the edge of the draws.
    passed = (curve < outward) | ((curve == outward) & (stretches <= 1))
    own = _interpolated(outward, curve, stretches, passed)
    wider = own + extra[..., None, None, :] * xp.maximum(own, own.mean(axis=-3, keepdims=True))
    end = _interpolated(wider, stretches, curve, stretches <= wider)
    end = xp.maximum(xp.where(wider > STRETCHES[-1].item(), xp.inf, end), outward)
    return [-end[..., 0, 0, :], end[..., 1, 0, :]]


def _interpolated(at: Array, knots: Array, values: Array, passed: Array) -> Array:
    """Linearly, between the last of the knots that are ``passed`` and the next, along axis -2."""
    xp = namespace(at, knots)
    last = xp.clip(passed.sum(axis=-2, keepdims=True) - 1, 0, len(STRETCHES) - 2)
    x0, x1, y0, y1 = (xp.take_along_axis(a, last + i, -2) for a in (knots, values) for i in (0, 1))
    share = xp.clip((at - x0) / xp.where(x1 > x0, x1 - x0, xp.inf), 0, 1)
    return xp.where(xp.isfinite(y1), y0 + share * xp.where(xp.isfinite(y1), y1 - y0, 0), y1)


def _of_outlier(centre: Array, lower: Array, upper: Array) -> Array:
    """Raise the upper end of a low depth. Like a variance, it is least noisy when it is too low."""
    xp, half = namespace(centre), (upper - lower) / 2
    ratio = half / xp.maximum(centre, half + xp.finfo(half.dtype).tiny)
    skewed = (centre < _LOW_DEPTH) & (ratio > _NOISY_DEPTH)
    return xp.where(skewed, upper + 2 * half * ratio, upper)


def _of_depth(estimate: Array, centre: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Raise the upper end of a depth near the median, where noise can only lengthen the rank.

    The draws' squared length exceeds the sample's as the sample's exceeds the truth's.
    """
    xp, width = namespace(estimate, lower), upper - lower
    near = (1 - upper < width / 2) | (estimate - centre > _DEPTH_BIAS * width)
    square = 2 * (1 - estimate) ** 2 - (1 - lower) ** 2
    mirrored = 1 - xp.sqrt(xp.maximum(square, xp.finfo(square.dtype).tiny))
    upper = xp.where(near & (mirrored > upper), mirrored, upper)
    return tuple(xp.where(xp.isinf(a), a, xp.clip(a, 0, 1)) for a in (lower, upper))


def of_sum(terms: Allowance, signs: Array, axis: int) -> Allowance:
    """For the terms along ``axis``, added, subtracted or left out as their ``signs`` say."""
    xp = namespace(terms.rows, signs)
    below, above = (
        xp.where(signs > 0, same, xp.where(signs < 0, opposite, 1)).min(axis=axis)
        for same, opposite in ((terms.below, terms.above), (terms.above, terms.below))
    )
    rows, quantile = xp.broadcast_arrays(xp.where(signs != 0, terms.rows, xp.inf), terms.quantile)
    weakest = (rows * xp.minimum(quantile, 1 - quantile)).argmin(axis=axis, keepdims=True)
    rows, quantile = (xp.take_along_axis(a, weakest, axis).squeeze(axis) for a in (rows, quantile))
    stretch = xp.where(signs != 0, terms.stretch, 1).max(axis=axis)
    if terms.reach is None:
        return Allowance(below, above, stretch, rows, quantile)
    down, up = (  # As in Newcombe's interval for a difference of shares.
        xp.sqrt((xp.where(signs > 0, same, opposite).clip(0) ** 2 * (signs != 0)).sum(axis=axis))
        for same, opposite in (terms.reach, terms.reach[::-1])
    )
    return Allowance(below, above, stretch, rows, quantile, reach=(down, up))
