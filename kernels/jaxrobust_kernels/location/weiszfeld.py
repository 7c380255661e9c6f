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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.batching import for_each, map_batches, select
from jaxrobust_kernels.location import secant
from jaxrobust_kernels.location.limits import DEFAULT_LIMITS, Limits
from jaxrobust_kernels.numerics import arrays
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import dual_norm, power
from jaxrobust_kernels.numerics.order import lower_quantile
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.numerics.reductions import (
    MAX_IN_SEQUENCE,
    every,
    greatest,
    mean_over_vmaps,
    over_vmaps,
    some,
    sums_in_one_kernel,
    vector_sum,
)
from jaxrobust_kernels.plan import Kernel, Plan

_FEW_COLUMNS, _LONG_ROW = 8, 2**14
FAR_GRADIENT = 0.3  # Above this norm of the mean gradient, no quadratic model holds.
MAX_ACCELERATION = 16  # The longest secant step, in Weiszfeld's steps.
_LAST_STEP = 4  # In roundings of the rows' distance.
_USUAL_STEPS, MAX_STEPS = 0.5, 1.25  # For each bit of the dtype.
_STRAGGLER_SHARE = 1 / 200  # The cost of a step, over that of a safeguarded solve.
_COLUMN_STEP = 3e-4  # The most that is left of a step, in each column's own width.
ROUNDINGS = 3  # In the mean gradient.
_NEAR_RADII = 100  # A row this near, in radii of the certified ball, counts for no curvature.
# The ball's radius, in a caller's tolerances. One that is tighter than the usual ball is met by
# stepping on until rounding, which a certificate overstates, hides the gradient.
_TOLERANCE_SHARES = 0.5, 10
_FIRST_AIM = 1 / 24  # The step, in tolerances, at which a certificate is usually within reach.
_TRIMMED_SIZES = 4  # In median sizes of the rows.


class Attempt(NamedTuple):
    """Answers at ``m`` directions, which mean nothing unless ``certified``.

    Given ``max_steps``, an uncertified value is the last iterate, and is NaN only for bad input.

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

    def minus(self, point: Pair) -> "_Rows":
        return self.map(lambda a, high, low: (a - high) - low, *map(self.like, point))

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
    """The next point to try, or the last if ``done``; the last step, and the gradient before it."""

    point: Pair
    direction: Array
    neg_gradient: Array
    num_steps: Array
    done: Array


class _Sums(NamedTuple):
    """What rows add up to at one point.

    Attributes:
        diagonal: The curvature of a quadratic that lies above the objective, by which Weiszfeld's
            step divides. At p = 2 it is one number.
    """

    neg_gradient: Array
    diagonal: Array


class _ByRow(NamedTuple):
    """Each row's ``w |d|_p^(1-p)``, and its ``|d|^2``."""

    factors: Array
    squares: Array


class _Loop(NamedTuple):
    """A batch of directions, with their last evaluations, which the certificate reads."""

    turn: Array
    states: _State
    sums: _Sums
    by_row: _ByRow


def _evaluate(d: _Rows, weights: Array, p: float) -> tuple[_Sums, _ByRow]:
    """The terms of rows at ``d`` from a point, at ``u = 0``."""
    squares = d.dots(d)
    if p == 2:
        factors = weights * lax.rsqrt(squares)
        return _Sums(d.combined(factors), vector_sum(factors)), _ByRow(factors, squares)
    scales = d.map(lambda a: power(jnp.maximum(jnp.abs(a), jnp.finfo(a.dtype).tiny), p - 2))
    slopes = d.map(jnp.multiply, scales)
    factors = weights * power(d.dots(slopes), 1 / p - 1)
    return _Sums(slopes.combined(factors), scales.combined(factors)), _ByRow(factors, squares)


def _evaluate_in_turn(x: Array, weights: Array, point: Pair, p: float) -> tuple[_Sums, _ByRow]:
    """The same for long rows, of which one fills a CPU's cache. It stores no second copy of x."""

    def add(sums: _Sums, row: tuple[Array, Array]) -> tuple[_Sums, _ByRow]:
        own, by_row = _evaluate(_Rows((row[0][None],)).minus(point), row[1][None], p)
        return jax.tree.map(jnp.add, sums, own), jax.tree.map(jnp.squeeze, by_row)

    zero = jnp.zeros_like(point.high)
    return lax.scan(add, _Sums(zero, zero[0] if p == 2 else zero), (x, weights))


def attempt_quantiles(
    x: Array, weights: Array, u: Array, p: float, plan: Plan, limits: Limits = DEFAULT_LIMITS
) -> Attempt:
    """Try ``(n, k)`` data at ``(m, k)`` directions. ``weights`` are at most of order one."""
    rows, valid, weights = _Rows.of(x), every(weights >= 0), weights / vector_sum(weights)
    in_turn = x.shape[1] >= _LONG_ROW and len(x) <= MAX_IN_SEQUENCE and not plan.accelerator
    shares = weights
    if limits.max_steps is not None:  # A few steps would not undo what outliers do to a mean.
        sizes, bits = rows.largest(), 1 + jnp.finfo(x.dtype).nexp
        shares = trimmed(weights, sizes, lower_quantile(sizes, weights, num_bits=bits))
    mean = rows.combined(shares)

    def evaluate(point: Pair, u: Array) -> tuple[_Sums, _ByRow]:
        if in_turn:
            sums, by_row = _evaluate_in_turn(x, weights, point, p)
        else:
            sums, by_row = _evaluate(rows.minus(point), weights, p)
        return sums._replace(neg_gradient=sums.neg_gradient + u), by_row

    def advance(state: _State, u: Array, aim: Array | None) -> tuple[_State, _Sums, _ByRow]:
        sums, by_row = evaluate(state.point, u)
        return select(state.done, state, _step(state, sums, p, aim, limits)), sums, by_row

    def certify(state: _State, sums: _Sums, by_row: _ByRow, u: Array) -> Attempt:
        found = _certify(state, sums, by_row, rows.minus(state.point), weights, p, limits)
        if limits.max_steps is not None:
            value = jnp.where(every(jnp.isfinite(found.value)), found.value, state.point.high)
            found = found._replace(value=jnp.where(valid & (dual_norm(u, p) < 1), value, jnp.nan))
        return found._replace(certified=found.certified & valid)

    def run(indices: Array) -> Attempt:
        own, counts = u[indices], jnp.zeros(len(indices), jnp.int32)
        zero = jnp.zeros_like(own)
        start = _State(Pair(mean[None] + zero, zero), zero, zero, counts, counts > 0)
        shapes = jax.eval_shape(jax.vmap(advance), start, own, None)[1:]

        def step_and_certify(loop: _Loop, aim: Array | None) -> tuple[_Loop, Attempt]:
            step = functools.partial(advance, aim=aim)
            last = lax.while_loop(
                _is_worth_a_step,
                lambda loop: _Loop(loop.turn + 1, *for_each(step, loop.states, own)),
                loop,
            )
            return last, for_each(certify, last.states, last.sums, last.by_row, own)

        first = _Loop(jnp.int32(0), start, *jax.tree.map(jnp.zeros_like, shapes))
        if limits.tolerance is None:
            return step_and_certify(first, None)[1]
        return _in_two_rounds(step_and_certify, first, _FIRST_AIM * (p - 1), limits)

    return map_batches(run, len(u), plan.batch_size(Kernel.SECANT, x.size))


def trimmed(weights: arrays.Array, sizes: arrays.Array, median: arrays.Array) -> Array:
    """Shares for a mean that rows far above the ``median`` of their ``sizes`` hardly move."""
    xp, most = arrays.namespace(weights, sizes), _TRIMMED_SIZES * median
    shares = weights * xp.where(sizes > most, (most / sizes) ** 2, 1)
    return shares / shares.sum()


def certified_radius(dtype: DTypeLike, limits: Limits) -> Any:
    """That of the ball which must hold the minimiser, over the rows' harmonic mean distance."""
    return limits.threshold(secant.tolerance(dtype), *_TOLERANCE_SHARES)


def _in_two_rounds(
    step_and_certify: Callable[[_Loop, Array], tuple[_Loop, Attempt]],
    first: _Loop,
    share: float,
    limits: Limits,
) -> Attempt:
    """Stop at a ``share`` of the tolerance, and go on to the end if that is not certified."""
    blank = jax.eval_shape(step_and_certify, first, limits.tolerance)[1]

    def is_open(carry: tuple[Array, _Loop, Attempt]) -> Array:
        number, loop, _ = carry
        return (number < 2) & over_vmaps(some(~loop.states.done))

    def one_round(carry: tuple[Array, _Loop, Attempt]) -> tuple[Array, _Loop, Attempt]:
        number, loop, _ = carry
        loop, found = step_and_certify(loop, jnp.where(number == 0, share * limits.tolerance, 0))
        done = found.certified
        if limits.max_steps is not None:
            done |= found.num_steps >= limits.max_steps
        return number + 1, loop._replace(states=loop.states._replace(done=done)), found

    start = jnp.int32(0), first, jax.tree.map(jnp.zeros_like, blank)
    return lax.while_loop(is_open, one_round, start)[2]


def _is_worth_a_step(loop: _Loop) -> Array:
    """All members of a ``vmap`` step together, so they do not wait long for a few stragglers."""
    turn, states = loop.turn, loop.states
    info = jnp.finfo(states.direction.dtype)
    share = mean_over_vmaps(some(~states.done).astype(info.dtype))
    spared = jnp.where(turn < _USUAL_STEPS * info.nmant, 0, _STRAGGLER_SHARE)
    return (share > spared) & (turn < MAX_STEPS * info.nmant)


def _dot(a: Array, b: Array) -> Array:
    return vector_sum(a * b)


def _products(first: Array, *others: Array) -> Sequence[Array]:
    """Inner products of ``first`` with each of ``others``, along the last axis."""
    return sums_in_one_kernel(lambda a: [a[0] * other for other in a[1:]], [first, *others])


def _longest_score(k: int, p: float) -> float:
    """The greatest Euclidean length of the gradient of the p-norm in k dimensions."""
    return float(k ** (1 / p - 0.5))


def _step(state: _State, sums: _Sums, p: float, aim: Array | None, limits: Limits) -> _State:
    """Step on by a one-pair BFGS update where that is credible, and else as Weiszfeld does.

    A step below the ``aim``, in the rows' distance, is the last.
    """
    neg_gradient, eps = sums.neg_gradient, jnp.finfo(sums.diagonal.dtype).eps
    plain, change = neg_gradient / sums.diagonal, state.neg_gradient - neg_gradient
    faster, curved = secant.bfgs_direction(
        state.direction, neg_gradient, plain, change, change / sums.diagonal, _dot
    )
    size = jnp.sqrt(_dot(neg_gradient, neg_gradient)) / _longest_score(len(plain), p)
    acceleration = jnp.sqrt(_dot(faster, faster) / _dot(plain, plain))
    credible = curved & (acceleration <= MAX_ACCELERATION) & (size < FAR_GRADIENT)
    direction = jnp.where(credible, faster, plain)
    # The plain step is about ``size`` times the rows' distance. NaN ends the iteration too.
    last = _LAST_STEP * eps if aim is None else jnp.maximum(_LAST_STEP * eps, aim)
    going = (size > eps) & (size * jnp.where(credible, acceleration, 1) > last)
    if limits.max_steps is not None:
        going &= state.num_steps + 1 < limits.max_steps
    point = two_sum(state.point.high, state.point.low + jnp.where(going, direction, 0))
    return _State(point, direction, neg_gradient, state.num_steps + 1, ~going)


def _certify(
    state: _State, sums: _Sums, by_row: _ByRow, d: _Rows, weights: Array, p: float, limits: Limits
) -> Attempt:
    """Test whether the minimiser lies in a small ball around the point, and take a last step.

    It does if the least curvature in the ball, times its radius, exceeds the gradient. After a
    plain step at p = 2, each column's share of the remaining error is in proportion to its width.
    """
    (neg_gradient, diagonal), (factors, squares) = sums, by_row
    info, inverse = jnp.finfo(factors.dtype), lax.rsqrt(squares)
    distance = 1 / _dot(weights, inverse)
    radius = certified_radius(info.dtype, limits) * distance
    if p != 2:
        factors *= (p - 1) * power(d.largest() + radius, p - 2)
    # Each row's curvature, times the radius.
    if limits.tolerance is None:
        shares = jnp.where(_NEAR_RADII * radius * inverse < 1, radius * factors, 0)
    else:  # In a wide ball, each row keeps only part of it.
        shares = radius * factors / (1 + radius * inverse) ** 3
    if d.whole:
        least = _least_by_pairs(d.parts[0], inverse, shares)
    else:
        least = _least_by_probe(d, inverse, shares, state.direction)
    rounding = ROUNDINGS * info.eps * _longest_score(len(neg_gradient), p)
    in_range = (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps)
    valid = every((weights == 0) | in_range)
    size = jnp.sqrt(_dot(neg_gradient, neg_gradient))
    certified = state.done & valid & (size + rounding <= least)
    if p != 2:  # Narrow columns then converge at their own pace, which the ball does not see.
        widths = d.map(lambda a: jnp.sqrt(jnp.abs(a))).combined(weights) ** 2
        most = limits.threshold(_COLUMN_STEP, *_TOLERANCE_SHARES)
        certified &= every(jnp.abs(neg_gradient / diagonal) <= most * widths)
    value = state.point.high + (state.point.low + neg_gradient / diagonal)
    residual = size if p == 2 else dual_norm(neg_gradient, p)
    return Attempt(value, certified, distance, state.num_steps, residual)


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
    Every other row of the first half is paired with the next, which suits padded data, and with one
    of the second half, which suits sorted data.
    """
    if len(d) == 1:
        return 0 * shares[0]
    half = len(d) // 2
    first, *others = (slice(start, start + half, 2) for start in (0, 1, half))

    def bound(other: slice, products: Array) -> Array:
        cosines = products * inverse[first] * inverse[other]
        return vector_sum((1 - cosines**2) / (1 / shares[first] + 1 / shares[other]))

    return jnp.maximum(*map(bound, others, _products(d[first], *(d[other] for other in others))))
