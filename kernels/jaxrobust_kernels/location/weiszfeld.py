"""The fast path for estimates at 1 < p <= 2: Weiszfeld's iteration, accelerated, on raw data.

It needs no conditioning, and has no safeguards. Its answer counts only with a certificate, which
compares the gradient with a lower bound on the Hessian and so bounds the distance to the
minimiser. Answers at or near a row, flat valleys, overflow and bad input all fail that test.

A row at ``d`` from the point has the Hessian ``c (I - s s')`` at p = 2, where ``s = d / |d|`` and
``c = w / |d|``. Below 2 it has at least that, with ``c = (p - 1) w |d|_p^(1-p) |d|_inf^(p-2)``.
Above 2 there is no such bound.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import for_each, map_batches, select
from jaxrobust_kernels.location import secant
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import dual_norm, power
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.numerics.reductions import (
    MAX_IN_SEQUENCE,
    every,
    greatest,
    mean_over_vmaps,
    some,
    sums_in_one_kernel,
    vector_sum,
)
from jaxrobust_kernels.plan import Kernel, Plan

_FEW_COLUMNS = 8
_FAR_GRADIENT = 0.3  # Above this norm of the mean gradient, no quadratic model holds.
_MAX_ACCELERATION = 16  # The longest secant step, in Weiszfeld's steps.
_LAST_STEP = 8  # In roundings of the rows' distance.
_USUAL_STEPS, _MAX_STEPS = 0.5, 1.25  # For each bit of the dtype.
_STRAGGLER_SHARE = 1 / 200  # The cost of a step, over that of a safeguarded solve.
_ROUNDINGS = 3  # In the mean gradient.
_NEAR_RADII = 100  # A row this near, in radii of the certified ball, counts for no curvature.
_DISTANT_LAG = 0.38  # The golden section, which is near no simple fraction of the rows.


class Attempt(NamedTuple):
    """Answers at ``m`` directions, which mean nothing unless ``certified``.

    Attributes:
        distance: The rows' harmonic mean distance from ``value``; at most twice their median one.
        residual: The dual norm of the mean gradient before the last step.
    """

    value: Array
    certified: Array
    distance: Array
    num_steps: Array
    residual: Array


class _Rows(NamedTuple):
    """An ``(n, k)`` array, whole or as its ``(n,)`` columns, for XLA is slow on a short axis."""

    parts: tuple[Array, ...]

    @staticmethod
    def of(x: Array) -> "_Rows":
        return _Rows((x,) if x.shape[1] > _FEW_COLUMNS else jnp.unstack(x, axis=1))

    @property
    def whole(self) -> bool:
        return self.parts[0].ndim == 2

    def like(self, row: Array) -> "_Rows":
        """One row, in a form that broadcasts with these."""
        return _Rows((row[None],) if self.whole else jnp.unstack(row))

    def map(self, function: Callable[..., Array], *others: "_Rows") -> "_Rows":
        return _Rows(tuple(map(function, self.parts, *(other.parts for other in others))))

    def dots(self, other: "_Rows") -> Array:
        """Inner products, row by row."""
        products = self.map(jnp.multiply, other).parts
        return products[0].sum(axis=1) if self.whole else functools.reduce(jnp.add, products)

    def largest(self) -> Array:
        """Each row's maximum norm."""
        sizes = self.map(jnp.abs).parts
        return sizes[0].max(axis=1) if self.whole else functools.reduce(jnp.maximum, sizes)

    def combined(self, factors: Array) -> Array:
        """The sum of the rows, each times its factor."""
        if len(factors) <= MAX_IN_SEQUENCE:
            return (
                matmul(factors, *self.parts)
                if self.whole
                else jnp.stack(_products(factors, *self.parts))
            )
        if self.whole:
            return jnp.sum(factors[:, None] * self.parts[0], axis=0)
        return jnp.stack([jnp.sum(factors * column) for column in self.parts])


class _State(NamedTuple):
    """The next point to try, the step that led to it, and the gradient before that step."""

    point: Pair
    direction: Array
    neg_gradient: Array
    num_steps: Array
    done: Array


class _Local(NamedTuple):
    """The problem as seen from one point.

    Attributes:
        d: The rows less the point.
        factors: ``w |d|_p^(1-p)``.
        diagonal: The curvature of the quadratic that lies above the objective, by which
            Weiszfeld's step divides. At p = 2 it is one number.
    """

    d: _Rows
    factors: Array
    neg_gradient: Array
    diagonal: Array


def attempt_quantiles(x: Array, weights: Array, u: Array, p: float, plan: Plan) -> Attempt:
    """Try ``(n, k)`` data at ``(m, k)`` directions. ``weights`` are at most of order one."""
    rows, total = _Rows.of(x), vector_sum(weights)
    mean = rows.combined(weights) / total

    def evaluate(state: _State, u: Array) -> _Local:
        d = rows.map(lambda a, high, low: (a - high) - low, *map(rows.like, state.point))
        if p == 2:
            factors = weights * lax.rsqrt(d.dots(d)) / total
            return _Local(d, factors, d.combined(factors) + u, vector_sum(factors))
        scales = d.map(lambda a: power(jnp.maximum(jnp.abs(a), jnp.finfo(a.dtype).tiny), p - 2))
        slopes = d.map(jnp.multiply, scales)
        factors = weights * power(d.dots(slopes), 1 / p - 1) / total
        return _Local(d, factors, slopes.combined(factors) + u, scales.combined(factors))

    def run(indices: Array) -> Attempt:
        own, counts = u[indices], jnp.zeros(len(indices), jnp.int32)

        def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
            turn, states = carry
            moved = for_each(lambda s, u: _step(s, evaluate(s, u), p), states, own)
            return turn + 1, select(states.done, states, moved)

        zero = jnp.zeros_like(own)
        start = _State(Pair(mean[None] + zero, zero), zero, zero, counts, counts > 0)
        _, states = lax.while_loop(_is_worth_a_step, step, (0, start))
        return for_each(lambda s, u: _certify(s, evaluate(s, u), weights, p), states, own)

    return map_batches(run, len(u), plan.batch_size(Kernel.SECANT, x.size))


def _is_worth_a_step(carry: tuple[Array, _State]) -> Array:
    """All members of a ``vmap`` step together, so they do not wait long for a few stragglers."""
    turn, states = carry
    info = jnp.finfo(states.direction.dtype)
    share = mean_over_vmaps(some(~states.done).astype(info.dtype))
    spared = jnp.where(turn < _USUAL_STEPS * info.nmant, 0, _STRAGGLER_SHARE)
    return (share > spared) & (turn < _MAX_STEPS * info.nmant)


def _dot(a: Array, b: Array) -> Array:
    return vector_sum(a * b)


def _products(first: Array, *others: Array) -> Sequence[Array]:
    """Inner products of ``first`` with each of ``others``, along the last axis."""
    return sums_in_one_kernel(lambda a: [a[0] * other for other in a[1:]], [first, *others])


def _longest_score(k: int, p: float) -> float:
    """The greatest Euclidean length of the gradient of the p-norm in k dimensions."""
    return float(k ** (1 / p - 0.5))


def _step(state: _State, local: _Local, p: float) -> _State:
    """Step on by a one-pair BFGS update where that is credible, and else as Weiszfeld does."""
    neg_gradient, eps = local.neg_gradient, jnp.finfo(local.diagonal.dtype).eps
    plain, change = neg_gradient / local.diagonal, state.neg_gradient - neg_gradient
    faster, curved = secant.bfgs_direction(
        state.direction, neg_gradient, plain, change, change / local.diagonal, _dot
    )
    size = jnp.sqrt(_dot(neg_gradient, neg_gradient)) / _longest_score(len(plain), p)
    acceleration = jnp.sqrt(_dot(faster, faster) / _dot(plain, plain))
    credible = curved & (acceleration <= _MAX_ACCELERATION) & (size < _FAR_GRADIENT)
    direction = jnp.where(credible, faster, plain)
    # The plain step is about ``size`` times the rows' distance. NaN ends the iteration too.
    going = (size > eps) & (size * jnp.where(credible, acceleration, 1) > _LAST_STEP * eps)
    point = two_sum(state.point.high, state.point.low + direction)
    return _State(point, direction, neg_gradient, state.num_steps + 1, ~going)


def _certify(state: _State, local: _Local, weights: Array, p: float) -> Attempt:
    """Test whether the minimiser lies in a small ball around the point, and take a last step.

    It does if the least curvature in the ball, times its radius, exceeds the gradient. After a
    plain step, each column's share of the remaining error is in proportion to its width.
    """
    d, factors, neg_gradient, diagonal = local
    info, squares = jnp.finfo(factors.dtype), d.dots(d)
    inverse = lax.rsqrt(squares)
    distance = vector_sum(weights) / _dot(weights, inverse)
    radius = secant.tolerance(info.dtype) * distance
    if p != 2:
        factors *= (p - 1) * power(d.largest() + radius, p - 2)
    # Each row's curvature, times the radius.
    shares = jnp.where(_NEAR_RADII * radius * inverse < 1, radius * factors, 0)
    if d.whole:
        least = _least_by_pairs(d.parts[0], inverse, shares)
    else:
        least = _least_by_probe(d, inverse, shares, state.direction)
    rounding = _ROUNDINGS * info.eps * _longest_score(len(neg_gradient), p)
    in_range = (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps)
    valid = every((weights == 0) | ((weights > 0) & in_range))
    size = jnp.sqrt(_dot(neg_gradient, neg_gradient))
    certified = state.done & valid & (size + rounding <= least)
    value = state.point.high + (state.point.low + neg_gradient / diagonal)
    residual = size if p == 2 else dual_norm(neg_gradient, p)
    return Attempt(value, certified, distance, state.num_steps + 1, residual)


def _least_by_probe(d: _Rows, inverse: Array, shares: Array, probe: Array) -> Array:
    """A lower bound on the eigenvalues of ``trace(M) I - M``, for ``M = sum_i shares_i s_i s_i'``.

    One product ``M z`` gives the first row of M in a basis that starts with the unit vector z.
    M is largest if all the rest of its trace lies in one direction, as in a 2 x 2 matrix, whose
    lesser eigenvalue is at least its determinant over its trace. Any z loses about a factor of k.
    """
    largest = greatest(jnp.abs(probe))
    probe = jnp.where(largest > 0, probe / largest, 1)
    probe *= lax.rsqrt(_dot(probe, probe))
    image = d.combined(shares * (inverse * d.dots(d.like(probe))) * inverse)
    return _dot(probe, image) - _dot(image, image) / vector_sum(shares)


def _least_by_pairs(d: Array, inverse: Array, shares: Array) -> Array:
    """The same, with a loss that does not grow with k.

    Two rows with shares a and b, an angle apart, give at least ``a b sin(angle)^2 / (a + b)``.
    A row is in two pairs at each lag. Next rows suit padded data, and distant ones sorted data.
    """
    lags = 1, 2 * round(_DISTANT_LAG * len(d) / 2)  # The second is even, for alternating rows.
    shifted = [jnp.roll(d, lag, axis=0) for lag in lags]
    products = _products(d, *shifted)

    def at_lag(lag: int, product: Array) -> Array:
        cosines = product * inverse * jnp.roll(inverse, lag)
        return vector_sum((1 - cosines**2) / (1 / shares + 1 / jnp.roll(shares, lag))) / 2

    return jnp.maximum(*map(at_lag, lags, products))
