"""Certified fits: rounds of simplex steps, each from residuals with twice the dtype's digits.

Coefficients are pairs of floats. A round works on their change alone, so its rounding is
proportional to how far it moves. A fit is finished when that cannot have changed the sign of a
residual, which for most draws is so after one round.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import reach
from jaxrobust_kernels.numerics.pairs import Pair, add_products
from jaxrobust_kernels.quantile_regression import simplex
from jaxrobust_kernels.status import PENDING, Outcome

_MAX_POLISHES = 6
_PATIENCE = 30  # Times the usual number of steps.


class UnitRows(NamedTuple):
    """Conditioned rows, along the last axis.

    Attributes:
        columns: ``(k, n)``: predictors that were only shifted and scaled, so are exact.
        y: The responses, likewise.
        directions: The whitened predictors, each row scaled to length one.
        lengths: What they were divided by; 0 for a row of zeros.
    """

    columns: Pair
    y: Pair
    directions: Array
    lengths: Array

    @staticmethod
    def of(columns: Pair, y: Pair, mixing: Pair) -> "UnitRows":
        """Rows whose whitened predictors are ``mixing.T @ columns``."""
        zeros = jnp.zeros_like(columns.high)
        left, right = (
            jax.tree.map(lambda a: a[:, :, None], mixing),
            jax.tree.map(lambda a: a[:, None], columns),
        )
        whitened = add_products(Pair(zeros, zeros), left, right).high
        lengths = simplex.length(whitened)
        return UnitRows(columns, y, whitened / jnp.where(lengths > 0, lengths, 1)[None], lengths)

    def residuals(self, coef: Pair) -> tuple[Array, Array]:
        """Residuals and a bound on their rounding, both over the rows' lengths."""
        residuals = add_products(self.y, Pair(-coef.high, -coef.low), self.columns).high
        terms = 1 + jnp.abs(self.y.high) + matmul(jnp.abs(coef.high), jnp.abs(self.columns.high))
        lengths = jnp.where(self.lengths > 0, self.lengths, 1)
        return residuals / lengths, jnp.finfo(terms.dtype).eps ** 2 * terms / lengths


class Fit(NamedTuple):
    """What is kept of a fit between rounds.

    Attributes:
        coef: The coefficients of ``UnitRows.columns``.
        rows: The rows that it passes through.
        error_bound: A bound on the rounding of each coefficient as it is reported.
        num_polishes: Rounds that ended at an optimum.
        status: ``PENDING``, or an ``Outcome``.
    """

    coef: Pair
    rows: Array
    error_bound: Array
    num_steps: Array
    num_polishes: Array
    status: Array

    @property
    def done(self) -> Array:
        """Whether the fit needs no more rounds."""
        return self.status != PENDING


def init(k: int, dtype: jnp.dtype) -> Fit:
    """A fit that starts at zero."""
    zeros, none = jnp.zeros(k, dtype), jnp.int32(0)
    rows = jnp.full(k, simplex.FREE, jnp.int32)
    return Fit(Pair(zeros, zeros), rows, zeros, none, none, jnp.int32(PENDING))


def begin(fit: Fit, rows: UnitRows, problem: simplex.Problem) -> tuple[simplex.State, Array]:
    """The start of a round, and the noise that was added to the residuals to part ties."""
    residuals, rounding = rows.residuals(fit.coef)
    noise = 2 * rounding
    return simplex.init(problem, residuals + noise * problem.dither, fit.rows, fit.num_steps), noise


def descend(
    states: simplex.State, problems: simplex.Problem, axes: simplex.Problem, idle: Array
) -> simplex.State:
    """Step a batch until three quarters of those not ``idle`` are optimal, or inverses age."""
    step = jax.vmap(simplex.step, (0, axes))
    most, stragglers = simplex.usual_steps(states.rows.shape[1]), jnp.sum(~idle) // 4
    return lax.while_loop(
        lambda c: (c[0] < most) & (jnp.sum(~c[1].optimal & ~idle) > stragglers),
        lambda c: (c[0] + 1, step(c[1], problems)),
        (0, states),
    )[1]


def end(
    fit: Fit,
    state: simplex.State,
    noise: Array,
    rows: UnitRows,
    weights: Array,
    mixing: Pair,
    reported: Array,
) -> Fit:
    """The fit after a round, put through its rows to all digits, and the verdict on it."""
    k, eps = len(fit.rows), jnp.finfo(noise.dtype).eps
    placed = state.rows != simplex.FREE

    def shifted(coef: Pair, shift: Array) -> Pair:
        return add_products(coef, Pair(shift, 0 * shift), jax.tree.map(jnp.transpose, mixing))

    coef = shifted(fit.coef, state.shift)
    misses, rounding = jax.tree.map(lambda a: a[..., state.rows], rows).residuals(coef)
    correction = matmul(state.inverse, jnp.where(placed, misses, 0))
    drift = jnp.abs(matmul(state.matrix, state.inverse) - jnp.eye(k)).sum(axis=1).max()
    sound = drift < 0.01
    coef = shifted(coef, jnp.where(sound, correction, 0))

    error = simplex.ROUNDINGS * eps * state.path + simplex.length(correction)
    margins = jnp.maximum(jnp.abs(state.residuals), simplex.ROUNDINGS * noise)
    outside = (state.residuals != 0) & (weights > 0)
    certain = error <= jnp.min(jnp.where(outside, margins, jnp.inf))
    optimal = state.optimal & sound
    num_polishes = fit.num_polishes + optimal
    finished = optimal & (certain | (num_polishes >= _MAX_POLISHES))

    rounding *= max(1, 2.0**-52 / float(eps) ** 2)  # The data had no more digits than float64.
    rounding += eps * (simplex.length(correction) + jnp.where(certain, 0, state.path))
    error_bound = matmul(jnp.abs(matmul(reported, state.inverse)), rounding)
    # The posterior's own slope along an edge is at least this, whatever the counts.
    num_rows = jnp.sum(weights > 0, dtype=weights.dtype)
    slopes = jnp.maximum(weights[state.rows], simplex.length(state.inverse) * jnp.sqrt(num_rows))
    verdict = jnp.where(jnp.all(100 * state.slack < slopes), Outcome.OK, Outcome.LOW_PRECISION)
    status = jnp.where(
        state.num_steps > _PATIENCE * simplex.usual_steps(k), Outcome.NOT_CONVERGED, PENDING
    )
    size = jnp.abs(coef.high).max()
    verdict = jnp.where(size < reach(size.dtype) / 1000, verdict, Outcome.OUT_OF_RANGE)
    status = jnp.where(finished | ~jnp.isfinite(size), verdict, status)
    # Each round counts as a step, so that even rounds without any come to an end.
    return Fit(
        coef, state.rows, error_bound, state.num_steps + 1, num_polishes, status.astype("int32")
    )
