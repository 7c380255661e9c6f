"""Find how a function of a draw follows its entries, by trying it beyond the draws.

Derivatives would not do: a threshold has none, and a maximum ignores an entry that is never the
greatest among the draws, though the data may not rule that out.
"""

from collections.abc import Callable

import numpy as np
from jax import lax

from jaxrobust.analysis.allowance import STRETCHES
from jaxrobust_kernels.numerics.arrays import Array, each, namespace, running_max

_STEPS = np.array([0.25, 4, 1e2, 1e6])  # Of one entry, in ranges of its draws.
_NUM_STARTS = 3
_NUM_STRETCHED = 24  # Draws, each with its mirror image.
_MOST_ENTRIES = 2**26  # Of all the trials and their results. Past it, no entry is moved alone.

Function = Callable[[Array], Array]
"""From ``(trials, d)`` flat draws to their ``(trials, m)`` results."""


def probe(function: Function, draws: Array, m: int) -> tuple[Array | None, Array]:
    """The ``moves`` and the ``curve`` of a ``Derivation``, from ``(num_draws, d)`` good draws."""
    xp, d = namespace(draws), draws.shape[1]
    centre = xp.median(draws, axis=0, keepdims=True)
    offsets = draws[:_NUM_STRETCHED] - centre
    offsets, stretches = xp.concatenate([offsets, -offsets]), xp.asarray(STRETCHES, draws.dtype)
    count = 2 * len(_STEPS) * _NUM_STARTS * d + len(offsets) * len(STRETCHES)
    if count * (d + m) > _MOST_ENTRIES:
        rising = (function(centre + stretches[1] * offsets) > function(centre))[None]
        mapped = each if xp is np else lax.map
        ends = mapped(lambda s: _ends(function(centre + s * offsets)[None], rising), stretches)
        return None, running_max(xp, ends[:, :, 0].swapaxes(0, 1), axis=1)

    starts = draws[np.arange(_NUM_STARTS) % len(draws)]
    span = xp.ptp(draws, axis=0)
    span = xp.where(span > 0, span, xp.maximum(abs(centre[0]), 1))
    steps = xp.asarray(np.outer([-1, 1], _STEPS), draws.dtype)[..., None, None, None]
    moved = starts[None, None, :, None] + steps * xp.diag(span)[None, None, None]
    trials = starts, moved, centre[None] + stretches[:, None, None] * offsets[None]
    # In one call, so that equal inputs round alike.
    results = function(xp.concatenate([a.reshape(-1, d) for a in trials]))
    parts = xp.split(results, np.cumsum([a.size // d for a in trials[:-1]]))
    before, after, along = (
        part.reshape(*a.shape[:-1], -1) for part, a in zip(parts, trials, strict=True)
    )
    curve = running_max(xp, _ends(along, (along[1] > along[0])[None]), axis=1)
    return _moves(after - before[None, None, :, None]), curve


def of_linear(matrix: Array, draws: Array) -> tuple[Array, Array]:
    """What ``probe`` would find for the product with an ``(m, d)`` matrix, without any trials."""
    centre = np.median(draws, axis=0)
    reach = abs(matrix @ (draws[:_NUM_STRETCHED] - centre).T).max(axis=1)
    curve = np.multiply.outer([-1, 1], matrix @ centre)[:, None] + np.outer(STRETCHES, reach)
    return np.array([[matrix > 0, matrix < 0], [matrix < 0, matrix > 0]]), curve


def _moves(changes: Array) -> Array:
    """From the ``(2, steps, starts, d, m)`` changes, as each entry falls and rises."""
    xp = namespace(changes)
    moves = xp.stack([changes < 0, changes > 0]).any(axis=(2, 3))
    # Where the function's domain ends before any change is seen, it may go either way.
    unknown = xp.isnan(changes).any(axis=(1, 2))[None] & ~moves.any(axis=0, keepdims=True)
    return (moves | unknown).swapaxes(-1, -2)


def _ends(values: Array, rising: Array) -> Array:
    """Minus the least, and the greatest, of ``(stretches, draws, m)`` values at each stretch.

    One that has left the function's domain is infinite, on the side where it was ``rising`` to.
    """
    xp = namespace(values)
    values = xp.where(xp.isnan(values), xp.where(rising, xp.inf, -xp.inf), values)
    return xp.stack([-values.min(axis=1), values.max(axis=1)])
