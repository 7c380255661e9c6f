"""Find the modes of a regression's posterior, of which heavy tails can make several."""

from typing import NamedTuple

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, anywhere, each, iterate, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.pilot import ScaledRows

ROOT_BEYOND = 1e-3
"""The root weight left to a censored row that agrees with the fit, so that the rank holds."""

NUM_LEAPS = 16
_NUM_TRACED_LEAPS = 4
_NUM_SCALE_AXES = 6
_RIVAL = 5  # A mode within this many log units of the best holds mass that matters.
_REJECTED = 4  # Scales from the fit.
_MAX_STEPS = 60
_SETTLED = 0.01  # A step's squared length, in posterior widths, at which a climb stops.
_SAME_BASIN = 0.25  # In scales.
_MAX_TURN = 3  # The most that one step may change a row's log scale by.
_START_SPREAD = 6  # The range of the log scales at a start along an axis of ``z``.
_LEAST_LEVERAGE = 0.01  # Of a rejected row that is worth a fit through it.
_CLEAR_GAIN = 2  # In log mass, for a neighbour to replace the best mode.
_LEAST_LEAP = 3  # In posterior widths.


class LocalMode(NamedTuple):
    """A local peak of the posterior at a fixed ``shape``, which is 1 / df, and its log mass."""

    coef: Array
    scale_coef: Array
    log_scale: Array
    shape: Array
    log_mass: Array


class Modes(NamedTuple):
    """The best mode and what competes with it.

    Attributes:
        pair: The best mode, stacked on its most distant rival, or on itself if it has none.
        leaps: ``(NUM_LEAPS, k)`` changes of the coefficients that lead to other modes, or zeros.
        every: All that were found, the best first.
    """

    pair: LocalMode
    leaps: Array
    every: LocalMode

    @property
    def best(self) -> LocalMode:
        """The first of the pair."""
        return _pick(self.pair, np.intp(0))


def _hypot_one(a: Array) -> Array:
    """``hypot(1, a)`` for ``a`` of at least zero, which NumPy's own takes ten times as long for."""
    xp = namespace(a)
    return xp.maximum(a, xp.sqrt(1 + xp.minimum(a, 1e15) ** 2))


def root_weights(rows: ScaledRows, mode: LocalMode) -> tuple[Array, Array, Array]:
    """The roots of the latent precisions, the standardised residuals, and the log scale factors.

    A censored row counts as lying at its limit, unless the fit passes that too (Powell 1984).
    """
    xp = namespace(rows.y, mode.coef)
    logs, sizes = xp.zeros_like(rows.y), rows.sizes(mode.coef)
    if xp is not np or rows.half:
        sizes = xp.hypot(sizes, rows.half / 3**0.5)
    if rows.z.size:
        logs = matmul(rows.z, mode.scale_coef)
        sizes = sizes * xp.exp(-logs)
    u = xp.minimum(sizes * xp.exp(-mode.log_scale), xp.finfo(sizes.dtype).max / 1e4)
    roots = xp.sqrt(1 + mode.shape) / _hypot_one(xp.sqrt(mode.shape) * u)
    if rows.sides is not None:
        beyond = rows.beyond(mode.coef)
        roots, u = xp.where(beyond, ROOT_BEYOND / _hypot_one(u), roots), xp.where(beyond, 0, u)
    return rows.kept(roots), u, logs


def _weigh(rows: ScaledRows, mode: LocalMode, df: Array | int) -> LocalMode:
    """``mode``, with the log of its mass by Laplace's method."""
    xp, x = namespace(rows), mode.shape
    roots, _, logs = root_weights(rows, mode)
    # Within 0.02 of the log of the density at zero, up to a constant, for df from 1 up.
    df_of_errors, log_roots = 1 / xp.maximum(x, 1e-6), xp.log(roots / xp.sqrt(1 + x))
    height = -0.23 * x + (1 + df_of_errors) * log_roots
    if rows.sides is not None:  # A tail falls by one power less than its density.
        tails = xp.where(rows.beyond(mode.coef), 0, df_of_errors * log_roots) + logs
        height = xp.where(rows.sides == 0, height, tails)
    volume = -xp.log(xp.abs(xp.diagonal(rows.factor(roots * xp.exp(-logs))))).sum()
    log_mass = rows.kept(height).sum() + volume - df * mode.log_scale
    log_mass -= (mode.scale_coef**2).sum() / 2
    return mode._replace(log_mass=xp.nan_to_num(log_mass, nan=-xp.finfo(x.dtype).max))


def _climb(
    rows: ScaledRows,
    df: Array | int,
    known: list[LocalMode],
    coef: Array,
    scale_coef: Array,
    x: Array,
) -> LocalMode:
    """EM in the coefficients and the scale, with Fisher scoring in the scale coefficients.

    On the host, a climb that nears one of the ``known`` modes ends there, and any other joins them.
    """
    xp = namespace(rows)
    dtype, n, information = rows.y.dtype, rows.num_rows, (rows.z**2).sum(axis=0)

    def step(mode: LocalMode) -> tuple[LocalMode, Array]:
        for other in known:
            if _share_a_basin(rows, mode, other):
                return other, np.asarray(True)
        roots, u, logs = root_weights(rows, mode)
        coef = rows.refit(mode.coef, roots * xp.exp(-logs))
        roots, v, _ = root_weights(rows, mode._replace(coef=coef))
        spent = rows.leverages(roots * xp.exp(-logs)) if len(information) else 0
        squares = (roots * v) ** 2
        growth = xp.log(squares.sum() / df + xp.finfo(dtype).eps) / 2
        exact = 1 if rows.sides is None else rows.sides == 0
        score = matmul(squares * xp.exp(-2 * growth) + (spent - 1) * exact, rows.z)
        score -= mode.scale_coef
        turn = score / (1 + 2 * information)
        turn /= xp.maximum(1, xp.abs(matmul(rows.z, turn)).max() / _MAX_TURN)
        moved = rows.mean(xp.log((1 + v) / (1 + u)) ** 2) + growth**2 + (turn**2).sum()
        following = LocalMode(
            coef, mode.scale_coef + turn, mode.log_scale + growth, x, mode.log_mass
        )
        return following, n * moved < _SETTLED

    size = xp.where(x > 0, rows.typical(coef), rows.sizes(coef).max()) + rows.half
    start = LocalMode(coef, scale_coef, xp.log(size), x, 0 * x)
    top = iterate(xp, step, start, _MAX_STEPS)
    if any(top is other for other in known):
        return top
    top = _weigh(rows, top, df)
    known += [top] if xp is np else []
    return top


def _share_a_basin(rows: ScaledRows, mode: LocalMode, other: LocalMode) -> bool:
    """Whether the shapes agree, and nearly so the fit and the scale in every row."""
    if mode.shape != other.shape or np.abs(mode.log_scale - other.log_scale) > 2 * _SAME_BASIN:
        return False
    shifts = abs(rows.x @ (mode.coef - other.coef)) * np.exp(-other.log_scale)
    if rows.z.size:
        turns = abs(rows.z @ (mode.scale_coef - other.scale_coef))
        shifts = shifts * np.exp(-rows.z @ other.scale_coef) + turns
    return bool(shifts.max() < _SAME_BASIN)


def _neighbours(rows: ScaledRows, mode: LocalMode, df: Array | int) -> LocalMode:
    """The modes at this scale that pass through one of the rejected rows of highest leverage.

    Two rows that disagree, alone in their category, are the plainest case. Random subsets miss it.
    """
    xp, n = namespace(rows), len(rows.y)
    roots, u, logs = root_weights(rows, mode)
    leverages = xp.where(u > _REJECTED, rows.leverages(xp.exp(-logs)), 0)
    chosen = xp.argsort(-leverages)[: min(NUM_LEAPS if xp is np else _NUM_TRACED_LEAPS, n)]

    def settle(coef: Array) -> tuple[Array, Array]:
        weights = root_weights(rows, mode._replace(coef=coef))[0] * xp.exp(-logs)
        following = rows.refit(coef, weights)
        moved = (rows.sizes(following) - rows.sizes(coef)) * weights * xp.exp(-mode.log_scale)
        return following, (moved**2).sum() < _SETTLED

    def visit(row: Array) -> LocalMode:
        worthwhile = leverages[row] > _LEAST_LEVERAGE
        if xp is np and not worthwhile:
            return mode
        coef = rows.refit(mode.coef, xp.where(xp.arange(n) == row, 1e3, roots) * xp.exp(-logs))
        coef = xp.where(worthwhile, iterate(xp, settle, coef, _MAX_STEPS), mode.coef)
        return _weigh(rows, mode._replace(coef=coef), df)

    return each(visit, chosen)


def _pick(found: LocalMode, index: Array | np.intp) -> LocalMode:
    return LocalMode(*(a[index] for a in found))


@anywhere("heavy")
def search(
    rows: ScaledRows,
    starts: list[Array],
    shapes: list[Array | float],
    axes: Array,
    df: Array | int,
    heavy: bool,
) -> Modes:
    """Climb from each start at each shape, and then look around the best if tails are ``heavy``.

    The last start also climbs from scales that rise, or fall, along each of the first ``axes``.
    ``df`` is the scale's degrees of freedom.
    """
    xp, dtype = namespace(rows), rows.y.dtype
    jobs = [(coef, 0 * rows.z[0], x) for coef in starts for x in shapes]
    for axis in axes[:_NUM_SCALE_AXES]:
        logs = matmul(rows.z, axis)
        slope = _START_SPREAD * axis / (logs.max() - logs.min())
        jobs += [(starts[-1], sign * slope, shapes[0]) for sign in (-1, 1)]
    stacked = tuple(xp.asarray(part, dtype) for part in zip(*jobs, strict=True))
    known: list[LocalMode] = []
    found = each(lambda job: _climb(rows, df, known, *job), stacked)
    best = _pick(found, found.log_mass.argmax())
    size = NUM_LEAPS if xp is np else _NUM_TRACED_LEAPS
    near = _pick(found, xp.full(min(size, len(rows.y)), found.log_mass.argmax()))

    def explore(state: tuple[LocalMode, LocalMode]) -> tuple[tuple[LocalMode, LocalMode], Array]:
        best, near = state[0], _neighbours(rows, state[0], df)
        better = near.log_mass.max() > best.log_mass + _CLEAR_GAIN
        top = _pick(near, near.log_mass.argmax())
        best = LocalMode(*(xp.where(better, a, b) for a, b in zip(top, best, strict=True)))
        return (best, near), ~better

    if heavy:
        best, near = iterate(xp, explore, (best, near), 2 * NUM_LEAPS)
    roots, _, logs = root_weights(rows, best)
    factor = rows.factor(roots * xp.exp(-logs)) * xp.exp(-best.log_scale)

    def distances(others: LocalMode, margin: float) -> Array:
        """From the best, in posterior widths; zero for a mode that is ``margin`` below it."""
        shifts = matmul(others.coef - best.coef[None], factor.T)
        lengths = xp.sqrt((xp.clip(shifts, -1e15, 1e15) ** 2).sum(axis=1))
        return xp.where(others.log_mass >= best.log_mass - margin, lengths, 0)

    apart = distances(near, 2 * _RIVAL) > _LEAST_LEAP
    leaps = xp.where(apart[:, None], near.coef - best.coef[None], 0)
    every = LocalMode(
        *(xp.concatenate([a[None], b, c]) for a, b, c in zip(best, found, near, strict=True))
    )
    pair = _pick(every, xp.arange(2) * distances(every, _RIVAL).argmax())
    return Modes(pair, xp.pad(leaps, ((0, NUM_LEAPS - len(leaps)), (0, 0))), every)
