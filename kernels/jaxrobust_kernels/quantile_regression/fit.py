"""Certified fits: rounds of simplex steps, each from residuals with twice the dtype's digits.

Coefficients are pairs of floats. A round works on their change alone, so its rounding is
proportional to how far it moves. A fit is finished when that cannot have changed the sign of a
residual, which for most draws is so after one round.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import reach
from jaxrobust_kernels.numerics.pairs import Pair
from jaxrobust_kernels.quantile_regression import simplex
from jaxrobust_kernels.quantile_regression.job import Atoms, RegressionJob, UnitRows
from jaxrobust_kernels.status import PENDING, Outcome

_MAX_POLISHES = 6
_PATIENCE = 30  # Times the usual number of steps.
_PATIENCE_WITH_FOLDED = 2  # Such a fit can be made again on more rows.


class Fit(NamedTuple):
    """What is kept of a fit between rounds.

    Attributes:
        coef: The coefficients of ``UnitRows.columns``.
        rows: The rows that it passes through.
        error_bound: A bound on the rounding of each coefficient as it is reported.
        shift: The change in the whitened coefficients since ``init``.
        path: The length of the way there.
        num_polishes: Rounds that ended at an optimum.
        status: ``PENDING``, or an ``Outcome``.
    """

    coef: Pair
    rows: Array
    error_bound: Array
    shift: Array
    path: Array
    num_steps: Array
    num_polishes: Array
    status: Array

    @property
    def done(self) -> Array:
        """Whether the fit needs no more rounds."""
        return self.status != PENDING


def at_zero(k: int, dtype: jnp.dtype) -> Fit:
    """A fit that starts at zero."""
    zeros = jnp.zeros(k, dtype)
    return init(Pair(zeros, zeros), jnp.full(k, simplex.FREE, jnp.int32), jnp.array(True))


def init(coef: Pair, rows: Array, valid: Array) -> Fit:
    """A fit that starts at ``coef`` and then moves to ``rows``, or has failed unless ``valid``."""
    zeros, none = jnp.zeros_like(coef.high), jnp.int32(0)
    status = jnp.where(valid, PENDING, Outcome.INVALID_INPUT).astype(jnp.int32)
    return Fit(coef, rows, zeros, zeros, zeros[0], none, none, status)


def moved(job: RegressionJob, fit: Fit, shift: Array) -> Fit:
    """A new ``fit``, after a ``shift`` of its whitened coefficients."""
    return fit._replace(coef=job.shifted(fit.coef, shift), shift=shift, path=simplex.length(shift))


def renumbered(fits: Fit, numbers: Array, total: int) -> Fit:
    """Fits of the rows with these ``numbers``, as fits of all rows. Atoms follow either."""
    rows = jnp.where(fits.rows < len(numbers), numbers[fits.rows], fits.rows - len(numbers) + total)
    return fits._replace(rows=jnp.where(fits.rows == simplex.FREE, fits.rows, rows.astype("int32")))


def rounds(
    job: RegressionJob,
    rows: UnitRows,
    weights: Array,
    atoms: Atoms | None,
    costs: Array,
    folded: simplex.Folded | None = None,
) -> Callable[[Fit], Fit]:
    """The function that takes a batch of fits through one round.

    ``weights``, ``atoms`` and the folded gradient lead with the batch's axis. So do ``rows``,
    unless all share them.
    """
    own = 0 if rows.lengths.ndim > 1 else None
    if atoms is not None:
        rows, own = jax.vmap(UnitRows.join, (own, 0))(rows, atoms.rows), 0
        weights = jnp.concatenate([weights, atoms.weights], axis=1)
    folded_axes = folded and simplex.Folded(0, None)  # type: ignore[arg-type]
    axes = simplex.Problem(own, 0, None, own, folded_axes)  # type: ignore[arg-type]
    weights *= jnp.atleast_2d(rows.lengths)
    problems = simplex.Problem(rows.directions, weights, costs, rows.dither, folded)
    valid = jnp.isfinite(weights + jnp.atleast_2d(rows.y.high)).all(axis=1)

    patience = _PATIENCE if folded is None else _PATIENCE_WITH_FOLDED

    def one_round(fits: Fit) -> Fit:
        states, noise = jax.vmap(_begin, (0, own, axes))(fits, rows, problems)
        states = _descend(states, problems, axes, fits.done | ~valid, folded is not None)
        end = jax.vmap(_end, (0, 0, 0, own, 0, None, None))
        fits = end(fits, states, noise, rows, weights, job, patience)
        return fits._replace(status=jnp.where(valid, fits.status, Outcome.INVALID_INPUT.value))

    return one_round


def _begin(fit: Fit, rows: UnitRows, problem: simplex.Problem) -> tuple[simplex.State, Array]:
    """The start of a round, and the noise that was added to the residuals to part ties."""
    residuals, rounding = rows.residuals(fit.coef)
    noise = 2 * rounding
    return simplex.init(problem, residuals + noise * problem.dither, fit.rows, fit.num_steps), noise


def _descend(
    states: simplex.State,
    problems: simplex.Problem,
    axes: simplex.Problem,
    idle: Array,
    to_the_end: bool,
) -> simplex.State:
    """Step until three quarters of the fits not ``idle`` are optimal, or all if ``to_the_end``.

    Inverses age, so the steps of one round are limited.
    """
    step = jax.vmap(simplex.step, (0, axes))
    most, stragglers = (
        simplex.usual_steps(states.rows.shape[1]),
        0 if to_the_end else jnp.sum(~idle) // 4,
    )
    return lax.while_loop(
        lambda c: (c[0] < most) & (jnp.sum(~(c[1].optimal | c[1].unbounded | idle)) > stragglers),
        lambda c: (c[0] + 1, step(c[1], problems)),
        (0, states),
    )[1]


def _end(
    fit: Fit,
    state: simplex.State,
    noise: Array,
    rows: UnitRows,
    weights: Array,
    job: RegressionJob,
    patience: int,
) -> Fit:
    """The fit after a round, put through its rows to all digits, and the verdict on it."""
    k, eps = len(fit.rows), jnp.finfo(noise.dtype).eps
    placed = state.rows != simplex.FREE

    coef = job.shifted(fit.coef, state.shift)
    misses, rounding = rows.take(state.rows).residuals(coef)
    correction = matmul(state.inverse, jnp.where(placed, misses, 0))
    drift = jnp.abs(matmul(state.matrix, state.inverse) - jnp.eye(k)).sum(axis=1).max()
    sound = drift < 0.01
    applied = jnp.where(sound, correction, 0)
    coef = job.shifted(coef, applied)

    error = simplex.ROUNDINGS * eps * state.path + simplex.length(correction)
    margins = jnp.maximum(jnp.abs(state.residuals), simplex.ROUNDINGS * noise)
    outside = (state.residuals != 0) & (weights > 0)
    certain = error <= jnp.min(jnp.where(outside, margins, jnp.inf))
    optimal = state.optimal & sound
    num_polishes = fit.num_polishes + optimal
    finished = optimal & (certain | (num_polishes >= _MAX_POLISHES))

    rounding *= max(1, 2.0**-52 / float(eps) ** 2)  # The data had no more digits than float64.
    rounding += eps * (simplex.length(correction) + jnp.where(certain, 0, state.path))
    error_bound = matmul(jnp.abs(matmul(job.reported, state.inverse)), rounding)
    # The posterior's own slope along an edge is at least this, whatever the counts.
    num_rows = jnp.sum(weights > 0, dtype=weights.dtype)
    slopes = jnp.maximum(weights[state.rows], simplex.length(state.inverse) * jnp.sqrt(num_rows))
    verdict = jnp.where(jnp.all(100 * state.slack < slopes), Outcome.OK, Outcome.LOW_PRECISION)
    hopeless = state.unbounded | (state.num_steps > patience * simplex.usual_steps(k))
    status = jnp.where(hopeless, Outcome.NOT_CONVERGED, PENDING)
    size = jnp.abs(coef.high).max()
    verdict = jnp.where(size < reach(size.dtype) / 1000, verdict, Outcome.OUT_OF_RANGE)
    status = jnp.where(finished | ~jnp.isfinite(size), verdict, status)
    return Fit(
        coef,
        state.rows,
        error_bound,
        fit.shift + state.shift + applied,
        fit.path + state.path + simplex.length(applied),
        state.num_steps + 1,  # So that even rounds without a step come to an end.
        num_polishes,
        status.astype("int32"),
    )
