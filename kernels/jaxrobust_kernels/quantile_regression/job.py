"""A regression as the kernels take it, and its rows and atoms in the form that they solve with."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import reach
from jaxrobust_kernels.numerics.pairs import Pair, add_products, two_sum
from jaxrobust_kernels.quantile_regression.simplex import length, scores
from jaxrobust_kernels.random.philox import philox, uniform


class UnitRows(NamedTuple):
    """Conditioned rows, along the last axis.

    Attributes:
        columns: ``(k, n)``: predictors that were only shifted and scaled, so are exact.
        y: The responses, likewise.
        directions: The whitened predictors, each row scaled to length one.
        lengths: What they were divided by; 0 for a row of zeros.
        dither: Arbitrary distinct numbers between -1 and 1, which part ties.
    """

    columns: Pair
    y: Pair
    directions: Array
    lengths: Array
    dither: Array

    def take(self, indices: Array) -> "UnitRows":
        """Some of the rows."""
        return jax.tree.map(lambda a: a[..., indices], self)

    def join(self, others: "UnitRows") -> "UnitRows":
        """These rows and then the others."""
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b], axis=-1), self, others)

    def residuals(self, coef: Pair) -> tuple[Array, Array]:
        """Residuals and a bound on their rounding, both over the rows' lengths."""
        residuals = add_products(self.y, Pair(-coef.high, -coef.low), self.columns).high
        terms = 1 + jnp.abs(self.y.high) + matmul(jnp.abs(coef.high), jnp.abs(self.columns.high))
        lengths = jnp.where(self.lengths > 0, self.lengths, 1)
        return residuals / lengths, jnp.finfo(terms.dtype).eps ** 2 * terms / lengths


class Atoms(NamedTuple):
    """A prior's atoms in one draw, and their weights."""

    rows: UnitRows
    weights: Array

    def pull(self, coef: Pair, costs: Array) -> Array:
        """The negative gradient of their loss at ``coef``, in the whitened coefficients."""
        terms = self.weights * self.rows.lengths * scores(self.rows.residuals(coef)[0], costs)
        return matmul(self.rows.directions, terms)


class RegressionJob(NamedTuple):
    """A regression as the kernels take it.

    Attributes:
        table: ``(k + 1, n)``: the columns of the design and then the response, each less its
            ``centre`` and over its ``scale``.
        mixing: ``(k, k)``: whitens the columns of the design.
        reported: ``mixing``, for the coefficients of columns that are scaled but not shifted.
        costs: ``(m, 2)``: each level, and one minus it.
        valid: False if traced input was bad.
    """

    table: Pair
    centre: Pair
    scale: Array
    mixing: Pair
    reported: Array
    costs: Array
    valid: Array

    def rows(self) -> UnitRows:
        """The data's rows."""
        return _unit_rows(self.table, self.mixing, jnp.arange(self.table.high.shape[1]))

    def atoms(self, atoms: Array, weights: Array) -> Atoms:
        """One draw's atoms, which lack the intercept's column if there is one."""
        ones = jnp.ones((len(self.scale) - atoms.shape[1], len(atoms)), self.scale.dtype)
        given = jnp.concatenate([ones, atoms.T.astype(ones.dtype)])
        high, low = two_sum(lax.optimization_barrier(given), -self.centre.high[:, None])
        table = two_sum(high, low - self.centre.low[:, None])
        table = jax.tree.map(lambda a: a / self.scale[:, None], table)
        # Atoms count down from the end, so that padding the rows changes no one's dither.
        return Atoms(_unit_rows(table, self.mixing, -1 - jnp.arange(len(atoms))), weights)

    def shifted(self, coef: Pair, shift: Array) -> Pair:
        """Coefficients of the table's columns, moved by a ``shift`` in those of the whitened."""
        return add_products(coef, Pair(shift, 0 * shift), jax.tree.map(jnp.transpose, self.mixing))


def _unit_rows(table: Pair, mixing: Pair, numbers: Array) -> UnitRows:
    """Responses beyond the dtype's reach are pulled in, which keeps their residuals' signs."""
    limit = reach(table.high.dtype)
    high, low = table.high[-1], table.low[-1]
    y = Pair(jnp.clip(high, -limit, limit), jnp.where(jnp.abs(high) < limit, low, 0))
    columns = jax.tree.map(lambda a: a[:-1], table)
    zeros = jnp.zeros_like(columns.high)
    left = jax.tree.map(lambda a: a[:, :, None], mixing)
    right = jax.tree.map(lambda a: a[:, None], columns)
    whitened = add_products(Pair(zeros, zeros), left, right).high
    lengths = length(whitened)
    dither = 2 * uniform(philox((0, 0), (numbers, 0, 0, 0))[0], high.dtype) - 1
    return UnitRows(
        columns, y, whitened / jnp.where(lengths > 0, lengths, 1)[None], lengths, dither
    )
