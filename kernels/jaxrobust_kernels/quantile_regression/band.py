"""The band of rows around the sample's fit at one level, which are all that a draw should cross.

Rows are ranked by their residual over the standard error of their fitted value, which comes from
Powell's sandwich. So the band is wider where the errors are, and holds all of a small category.
Nothing here needs to be accurate but ``Sides``: a poor band only costs time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import invert, matmul
from jaxrobust_kernels.numerics.pairs import Pair
from jaxrobust_kernels.numerics.reductions import count, greatest
from jaxrobust_kernels.quantile_regression import selection, simplex
from jaxrobust_kernels.quantile_regression.job import UnitRows

_SANDWICH_ROUNDS = 4
_KERNEL_ROWS_PER_SD, _KERNEL_ROWS_PER_COEFFICIENT = 4, 8
# A row's leverage is one over the rows that decide its fit. With fewer than this many of them on
# one side, the fit has longer tails than its standard error says.
_ROWS_FOR_NORMAL_TAILS = 30
_LEAST_VARIANCE = 1e-20  # Relative to the largest.


class Sides(NamedTuple):
    """The side of the fit on which each folded row is taken to lie.

    Attributes:
        signs: Those of the residuals; zero for a row that is not folded, or has no weight.
        residuals: At the sample's fit, over the rows' lengths.
        tolerance: Their rounding. A row within it of a fit may count for either side.
    """

    signs: Array
    residuals: Array
    tolerance: Array

    def clearance(self) -> Array:
        """The length of a shift from the sample's fit that can change no side."""
        margins = self.signs * self.residuals + self.tolerance
        return jnp.min(jnp.where(self.signs == 0, jnp.inf, margins))

    def hold(self, x: Array, shifts: Array, errors: Array) -> Array:
        """Whether none changes, for each of some ``shifts`` that are known to within ``errors``."""
        signs, moved = jnp.atleast_2d(self.signs), self.residuals[None] - matmul(shifts, x)
        stays = (signs == 0) | (signs * moved + self.tolerance[None] > errors[:, None])
        return jnp.where(stays, jnp.zeros_like(moved), 1).sum(axis=1) == 0


def signs(guesses: Array, folded: Array) -> Array:
    """The ``Sides.signs`` of rows whose residuals are expected to be ``guesses``."""
    return jnp.where(folded, jnp.where(guesses < 0, -1, 1), 0).astype(guesses.dtype)


class Band(NamedTuple):
    """The rows near a fit, and what is known of the others.

    Attributes:
        indices: ``(size,)``: the row in each slot, where that is ``filled``.
        x: ``(k, size)``: their directions, with ``lengths`` as in ``UnitRows``.
        residuals: Theirs at the sample's fit, each to within ``tolerance``.
        dithered: The same, with ties parted.
        spreads: Proportional to what Newton's method leaves unknown of each residual.
        centre: The shift from the sample's fit around which the draws lie.
        inverse_hessian: That of the smoothed loss there.
        outside: The other rows, and ``clearance`` theirs.
        scatter: The sum of the squares of all rows' terms in the gradient, at their mean weights.
    """

    indices: Array
    filled: Array
    x: Array
    lengths: Array
    residuals: Array
    tolerance: Array
    dithered: Array
    spreads: Array
    centre: Array
    inverse_hessian: Array
    outside: Sides
    clearance: Array
    scatter: Array


class _Sandwich(NamedTuple):
    centre: Array
    residuals: Array
    standard_errors: Array  # Up to a factor.
    inverse_hessian: Array


def around(
    coef: Pair,
    costs: Array,
    prior_pull: Array | None,
    rows: UnitRows,
    masses: Array,
    meat: Array,
    size: int,
) -> Band:
    """The band of at most ``size`` rows around the sample's fit ``coef``.

    Args:
        coef: The sample's fit.
        costs: The level, and one minus it.
        prior_pull: The expected negative gradient of the prior's part of the loss.
        rows: All of them.
        masses: Their expected weights.
        meat: Proportional to the covariance of the gradient.
        size: Less than the number of rows.
    """
    x, masses = rows.directions, masses * rows.lengths
    k, present = len(x), masses > 0
    residuals, rounding = rows.residuals(coef)
    tolerance = 2 * simplex.ROUNDINGS * rounding
    dithered = residuals + tolerance * rows.dither
    num_present = count(present)
    num_near = _KERNEL_ROWS_PER_SD * jnp.sqrt(k * costs[0] * costs[1] * num_present)
    num_near = jnp.minimum(num_near + _KERNEL_ROWS_PER_COEFFICIENT * k, num_present - 1)
    # A prior moves the draws' centre. So does the dither, among many rows that lie on the fit.
    moves = (prior_pull is not None) | (count(present & (abs(residuals) <= tolerance)) > num_near)

    def keys(state: _Sandwich) -> Array:
        return jnp.where(present, jnp.abs(state.residuals) / state.standard_errors, jnp.inf)

    def refine(_: Array, state: _Sandwich) -> _Sandwich:
        width = selection.threshold(keys(state), num_near)
        densities = jnp.where(keys(state) < width, masses / state.standard_errors, 0)
        bread = invert(matmul(x * densities[None], x.T))
        images = matmul(bread / greatest(jnp.abs(bread)), x)
        variances = matmul(jnp.ones(k, x.dtype), images * matmul(meat, images))
        variances = jnp.fmax(variances / greatest(variances), _LEAST_VARIANCE)
        inverse_hessian = jnp.nan_to_num(2 * width * bread, nan=0, posinf=0, neginf=0)
        neg_gradient = matmul(x, masses * simplex.scores(state.residuals, costs))
        neg_gradient += 0 if prior_pull is None else prior_pull
        centre = state.centre + jnp.where(moves, matmul(inverse_hessian, neg_gradient), 0)
        return _Sandwich(centre, dithered - matmul(centre, x), jnp.sqrt(variances), inverse_hessian)

    start = _Sandwich(jnp.zeros(k, x.dtype), dithered, jnp.ones_like(masses), jnp.zeros_like(meat))
    sandwich = lax.fori_loop(0, _SANDWICH_ROUNDS, refine, start)
    squares = jnp.where(present, rows.lengths**2, 0)
    widening = 1 + _ROWS_FOR_NORMAL_TAILS * k * squares / (squares.sum() * costs[0] * costs[1])
    chosen, indices, filled = selection.least(keys(sandwich) / widening, size)
    outside = Sides(signs(sandwich.residuals, present & ~chosen), residuals, tolerance)
    return Band(
        indices,
        filled,
        x[:, indices],
        rows.lengths[indices],
        residuals[indices],
        tolerance[indices],
        dithered[indices],
        # What is left is a few rows in each direction, however many that direction has in all.
        (sandwich.standard_errors * rows.lengths)[indices],
        sandwich.centre,
        sandwich.inverse_hessian,
        outside,
        outside.clearance(),
        jnp.sum((masses * simplex.scores(dithered, costs)) ** 2),
    )
