"""Pass what few rows do to a source's intervals on to the quantities that are derived from it."""

import jax
import numpy as np

from jaxrobust.analysis.allowance import Allowance
from jaxrobust.analysis.marginals import intervals_of
from jaxrobust_kernels.numerics.arrays import Array, anywhere, held, namespace


@anywhere("level", "shortest")
def inherited(
    draws: list[Array],
    allowances: list[Allowance],
    moves: Array | None,
    level: float,
    shortest: bool,
) -> Allowance:
    """Each end of a derived entry takes the weakest of the source's ends that can move it.

    Args:
        draws: Those of each of the source's variables, which have these ``allowances``.
        moves: As in ``Derivation``. Without them the result has one entry, which stands for all.
        level: Of the intervals.
        shortest: Whether those are HPD intervals.
    """
    xp = namespace(draws, allowances, moves)
    parts = [by_stretch(*each, level, shortest) for each in zip(draws, allowances, strict=True)]
    source = jax.tree.map(lambda *a: xp.concatenate(a, axis=-1)[..., None, :], *parts)
    if moves is None:
        moves = xp.ones((*source.rows.shape[:-2], 2, 2, *source.rows.shape[-2:]), bool)
    shares = xp.stack([source.below, source.above], axis=-3)[..., None, :, :, :]
    shares = xp.where(moves, shares, 1).min(axis=(-3, -1))
    depends = moves.any(axis=(-4, -3))
    beyond = source.rows * xp.minimum(source.quantile, 1 - source.quantile)
    weakest = xp.where(depends, beyond, xp.inf).argmin(axis=-1)
    rows, at = (xp.take_along_axis(a[..., 0, :], weakest, -1) for a in source[3:5])
    # A constant rests on no entry in particular.
    constant = ~depends.any(axis=-1)
    rows, at = xp.where(constant, source.rows.max(axis=-1), rows), xp.where(constant, 0.5, at)
    counting = xp.where(depends, source.reach[0], -1).max(axis=-1)
    stretch = xp.where(depends, source.stretch, 1).max(axis=-1)
    return Allowance(shares[..., 0, :], shares[..., 1, :], stretch, rows, at, reach=(counting,) * 2)


@anywhere("level", "shortest")
def by_stretch(draws: Array, allowance: Allowance, level: float, shortest: bool) -> Allowance:
    """The same allowance, with a stretch that reaches as far as its depth, reach or curve does.

    Those are in the units of the ``draws``, which mean nothing after a function or a difference.
    """
    xp, (*batch, size) = namespace(draws, allowance), allowance.rows.shape
    below, above, stretch, rows, at, depth, reach, curve = allowance
    counting = xp.full_like(rows, -1) if reach is None else xp.minimum(reach[0], 0)
    if size and draws.shape[len(batch)] > 1 and jax.tree.leaves((depth, reach, curve)):
        table = held(draws).reshape(*batch, -1, size)
        centre, own, stated = intervals_of(table, allowance, level, shortest)
        down, up = (
            xp.where(end == drawn, 1, xp.abs((end - centre) / (drawn - centre)))
            for end, drawn in zip(stated, own, strict=True)
        )
        # No stretch reaches infinity, or moves an end on which half of the draws sit.
        below, above = xp.where(down == np.inf, 0, below), xp.where(up == np.inf, 0, above)
        for factor in down, up:
            stretch = xp.maximum(stretch, xp.where(xp.isfinite(factor), factor, 1))
    return Allowance(below, above, stretch, rows, at, reach=(counting, counting))
