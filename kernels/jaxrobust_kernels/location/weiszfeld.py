"""The fast path for estimates at p = 2: Weiszfeld's iteration, accelerated, on data as they are.

It needs no conditioning, and has no safeguards. Its answer counts only with a certificate, which
compares the gradient with a lower bound on the Hessian and so bounds the distance to the
minimiser. Answers at or near a row, flat valleys, overflow and bad input all fail that test.

With unit vectors ``s_i`` towards the rows and ``c_i = w_i / |x_i - t|``, the negative gradient is
``sum_i w_i (s_i + u)`` and the Hessian is ``sum_i c_i (I - s_i s_i')``. Weiszfeld's step divides
the first by ``sum_i c_i``.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.batching import for_each, map_batches, select
from jaxrobust_kernels.location import secant
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.pairs import Pair, two_sum
from jaxrobust_kernels.numerics.reductions import mean_over_vmaps, sums_in_one_kernel
from jaxrobust_kernels.plan import Kernel, Plan

_FEW_COLUMNS = 8
_MAX_PRODUCT_ROWS = 512  # A matrix product adds up in sequence, and loses digits on sorted rows.
_FAR_GRADIENT = 0.3  # Above this norm of the mean gradient, no quadratic model holds.
_MAX_ACCELERATION = 16  # The longest secant step, in Weiszfeld's steps.
_LAST_STEP = 8  # In roundings of the rows' distance.
_USUAL_STEPS, _MAX_STEPS = 0.5, 1.25  # For each bit of the dtype.
_STRAGGLER_SHARE = 1 / 200  # The cost of a step, over that of a safeguarded solve.
_ROUNDINGS = 3  # In the mean gradient.
_NEAR_RADII = (
    100  # A row this near, in radii of the certified ball, adds no curvature to the bound.
)
_DISTANT_NEIGHBOUR = 0.38  # The golden section, which no short period of the rows divides.


class Attempt(NamedTuple):
    """Answers at ``m`` directions, which mean nothing unless ``certified``.

    Attributes:
        distance: The rows' harmonic mean distance from ``value``; at most twice their median one.
        residual: The norm of the mean gradient before the last step.
    """

    value: Array
    certified: Array
    distance: Array
    num_steps: Array
    residual: Array


class _Rows(NamedTuple):
    """An ``(n, k)`` array, whole or as a list of its columns, for XLA is slow on a short axis."""

    parts: Array | list[Array]

    @staticmethod
    def of(x: Array) -> "_Rows":
        return _Rows(x if x.shape[1] > _FEW_COLUMNS else list(jnp.unstack(x, axis=1)))

    def minus(self, point: Pair) -> "_Rows":
        if isinstance(self.parts, list):
            return _Rows(
                [(a - high) - low for a, high, low in zip(self.parts, *point, strict=True)]
            )
        return _Rows((self.parts - point.high[None]) - point.low[None])

    def squares(self) -> Array:
        """Each row's squared length."""
        if isinstance(self.parts, list):
            return functools.reduce(jnp.add, map(jnp.square, self.parts))
        return jnp.square(self.parts).sum(axis=1)

    def combined(self, factors: Array) -> Array:
        """The sum of the rows, each times its factor."""
        if isinstance(self.parts, list):
            return jnp.stack([jnp.sum(factors * a) for a in self.parts])
        if len(factors) <= _MAX_PRODUCT_ROWS:
            return matmul(factors, self.parts)
        return jnp.sum(factors[:, None] * self.parts, axis=0)


class _State(NamedTuple):
    """The next point to try, the step that led to it, and the gradient before that step."""

    point: Pair
    direction: Array
    neg_gradient: Array
    num_steps: Array
    done: Array


def attempt_quantiles(x: Array, weights: Array, u: Array, plan: Plan) -> Attempt:
    """Try ``(n, k)`` data at ``(m, k)`` directions. ``weights`` are at most of order one."""
    rows, total = _Rows.of(x), weights.sum()
    mean = rows.combined(weights) / total

    def run(indices: Array) -> Attempt:
        own, zero = u[indices], jnp.zeros_like(u[indices])
        counts = jnp.zeros(len(own), jnp.int32)

        def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
            turn, states = carry
            moved = for_each(lambda s, u: _step(s, rows, weights, total, u), states, own)
            return turn + 1, select(states.done, states, moved)

        start = _State(Pair(mean[None] + zero, zero), zero, zero, counts, counts > 0)
        _, states = lax.while_loop(_is_worth_a_step, step, (0, start))
        return for_each(lambda s, u: _certify(s, rows, weights, total, u), states, own)

    return map_batches(run, len(u), plan.batch_size(Kernel.SECANT, x.size))


def _is_worth_a_step(carry: tuple[Array, _State]) -> Array:
    """All members of a ``vmap`` step together, so they do not wait long for a few stragglers."""
    turn, states = carry
    info = jnp.finfo(states.direction.dtype)
    share = mean_over_vmaps(jnp.any(~states.done).astype(info.dtype))
    spared = jnp.where(turn < _USUAL_STEPS * info.nmant, 0, _STRAGGLER_SHARE)
    return (share > spared) & (turn < _MAX_STEPS * info.nmant)


def _step(state: _State, rows: _Rows, weights: Array, total: Array, u: Array) -> _State:
    d = rows.minus(state.point)
    factors = weights * lax.rsqrt(d.squares())
    neg_gradient = d.combined(factors) / total + u
    distance, info = total / factors.sum(), jnp.finfo(u.dtype)
    plain, change = distance * neg_gradient, state.neg_gradient - neg_gradient
    faster, curved = secant.bfgs_direction(
        state.direction, neg_gradient, neg_gradient, change, change, _dot
    )
    size = _dot(neg_gradient, neg_gradient)
    trusted = curved & (_dot(faster, faster) <= _MAX_ACCELERATION**2 * _dot(plain, plain))
    direction = jnp.where(trusted & (size < _FAR_GRADIENT**2), faster, plain)
    going = _dot(direction, direction) > (_LAST_STEP * info.eps * distance) ** 2
    going &= size > info.eps**2
    point = two_sum(state.point.high, state.point.low + direction)
    return _State(point, direction, neg_gradient, state.num_steps + 1, ~going)


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def _certify(state: _State, rows: _Rows, weights: Array, total: Array, u: Array) -> Attempt:
    """Test whether the minimiser lies in a small ball around the point, and take a last step.

    It does if the least curvature in the ball, times its radius, exceeds the gradient. After a
    plain step, each column's share of the remaining error is in proportion to its width.
    """
    info, d = jnp.finfo(u.dtype), rows.minus(state.point)
    squares = d.squares()
    inverse = lax.rsqrt(squares)
    factors = weights * inverse
    neg_gradient, distance = d.combined(factors) / total + u, total / factors.sum()
    residual, radius = jnp.sqrt(_dot(neg_gradient, neg_gradient)), secant.tolerance(u.dtype)
    shares = jnp.where(inverse * distance * radius < 1 / _NEAR_RADII, factors * distance / total, 0)
    if isinstance(d.parts, list):
        curvature = _curvature_by_probe(d.parts, inverse, shares, state.direction)
    else:
        curvature = _curvature_by_pairs(d.parts, inverse, shares)
    in_range = (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps)
    valid = jnp.all((weights == 0) | ((weights > 0) & in_range))
    certified = state.done & valid & (residual + _ROUNDINGS * info.eps <= curvature * radius)
    value = state.point.high + (state.point.low + distance * neg_gradient)
    return Attempt(value, certified, distance, state.num_steps + 1, residual)


def _curvature_by_probe(d: list[Array], inverse: Array, shares: Array, probe: Array) -> Array:
    """A lower bound on the eigenvalues of ``trace(M) I - M``, for ``M = sum_i shares_i s_i s_i'``.

    One product ``M z`` gives the first row of M in a basis that starts with the unit vector z.
    M is largest if all the rest of its trace lies in one direction, as in a 2 x 2 matrix, whose
    lesser eigenvalue is at least its determinant over its trace. Any z loses about a factor of k.
    """
    probe = jnp.where(jnp.any(probe != 0), probe / jnp.max(jnp.abs(probe)), 1)
    probe *= lax.rsqrt(_dot(probe, probe))
    cosines = inverse * functools.reduce(jnp.add, map(jnp.multiply, d, probe))
    image, trace = _Rows(d).combined(shares * cosines * inverse), shares.sum()
    return _dot(probe, image) - _dot(image, image) / trace


def _curvature_by_pairs(d: Array, inverse: Array, shares: Array) -> Array:
    """The same, with a loss that does not grow with k.

    Two rows with shares a and b, an angle apart, give at least ``a b sin(angle)^2 / (a + b)``.
    A row is in two pairs at each lag. Next rows suit padded data, and distant ones sorted data.
    """
    lags = 1, 2 * round(_DISTANT_NEIGHBOUR * len(d) / 2)
    shifted = [jnp.roll(d, lag, axis=0) for lag in lags]
    products = sums_in_one_kernel(lambda a: [a[0] * other for other in a[1:]], [d, *shifted])

    def at_lag(lag: int, product: Array) -> Array:
        cosines = product * inverse * jnp.roll(inverse, lag)
        return jnp.sum((1 - cosines**2) / (1 / shares + 1 / jnp.roll(shares, lag))) / 2

    return jnp.maximum(*map(at_lag, lags, products))
