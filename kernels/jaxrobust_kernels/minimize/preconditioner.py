"""Precondition a mean loss by its Hessian, and judge its gradient by its sampling error.

From draw to draw the gradient at a fixed point has a standard deviation. Near a minimum, a
gradient of some fraction of that means a distance of about that fraction of the posterior's own
standard deviation, whatever the units of the loss and of the parameters.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.norms import norm
from jaxrobust_kernels.status import Outcome

_MARGIN = 100  # A standard deviation counts as resolved at this many times its rounding.
_LONE_SHARE = 0.9999  # A row with this share of an axis's deviation decides that axis alone.
_REACH_DEVIATIONS = 3
# A probe's length is the larger of these; a long one serves if the ridge overstates the curvature.
_PROBE_DEVIATIONS, _PROBE_ALLOWANCES, _LONG_PROBE_FACTOR = 0.3, 30, 300
_LEAST_CURVATURE = 0.03  # What a probe must find, where the Hessian predicts 1.
_CLEAR_DESCENT = 1000  # A fall in the loss, in units of its rounding.


class Preconditioner(NamedTuple):
    """Coordinates and tolerances for a loss of ``d`` parameters, measured at ``origin``."""

    origin: Array
    axes: Array  # ``(d, d)``: columns along which the Hessian is about the identity.
    allowance: Array  # The gradient along each axis that counts as zero.
    reach: Array  # A length along the axes that takes in the minimum and most draws.
    noise: Array  # A bound on the rounding of the mean loss.
    error: Array  # The gradient at ``origin``, in allowances.
    flat: Array  # Parameters that no row's loss depends on, here and at every earlier origin.
    status: Array  # What would be wrong with a minimum here.

    def judge(self, gradient: Array) -> Array:
        """The size of a gradient, in allowances."""
        return _in_allowances(jnp.abs(matmul(gradient, self.axes)), self.allowance)


def _in_allowances(slopes: Array, allowance: Array) -> Array:
    return jnp.max(jnp.where(slopes == 0, 0, slopes / allowance))


class _Loss:
    """The mean loss ``weights @ rows(params)``, linearised at ``origin``."""

    def __init__(self, rows: Callable[[Array], Array], weights: Array, origin: Array, batch: int):
        self.rows, self.weights, self.origin, self.batch = rows, weights, origin, batch
        self.values, self.slopes = jax.linearize(rows, origin)
        (self.gradient,) = jax.linear_transpose(self.slopes, origin)(weights)
        self.magnitude = jnp.sum(weights * jnp.abs(self.values))
        self.identity = jnp.eye(len(origin), dtype=origin.dtype)
        self.spreads = self.map(self.scatter, self.identity)[:, 0]  # By parameter.

    def map(self, function: Callable[[Array], Array], items: Array) -> Array:
        return map_batches(lambda i: jax.vmap(function)(items[i]), len(items), self.batch)

    def scatter(self, direction: Array) -> Array:
        """The root mean square of the rows' slopes, and the largest row's part in it."""
        terms = jnp.sqrt(self.weights) * self.slopes(direction)
        return jnp.stack([norm(terms, 2), jnp.max(jnp.abs(terms))])

    def change(self, params: Array) -> Array:
        return jnp.sum(self.weights * (self.rows(params) - self.values))


def measure(
    losses: Callable[[Array], Array],
    weights: Array,
    size: Array,
    origin: Array,
    start: Array,
    unused: Array,
    tolerance: float,
    batch_size: int,
) -> Preconditioner:
    """The preconditioner of ``weights @ losses(params)``, for data worth ``size`` observations.

    ``start`` is where the search began, and ``unused`` marks parameters that were flat so far.
    """
    loss, info = _Loss(losses, weights, origin, batch_size), jnp.finfo(origin.dtype)
    hessian = _damped_hessian(loss)
    flat = (loss.spreads == 0) & ~jnp.any(hessian != 0, axis=0)
    ignored = flat & unused & ~jnp.all(flat)
    axes, singular = _whiten(loss, hessian, ignored)
    # The gradient's standard deviation from draw to draw along each axis, and one row's part.
    deviations, largest = loss.map(loss.scatter, axes.T).T / jnp.sqrt(size)

    # The gradient moves when the parameters are rounded, and is itself a rounded sum.
    spacings = info.eps * (jnp.abs(origin) + info.eps * jnp.abs(start))
    from_params = matmul(jnp.abs(matmul(axes.T, hessian)), spacings)
    from_sum = 8 * info.eps * matmul(loss.spreads, jnp.abs(axes)) / jnp.sqrt(size)
    rounding = from_params + from_sum
    noise = 16 * info.eps * loss.magnitude + 2 * jnp.sum(loss.spreads * spacings)
    exact = deviations * jnp.sqrt(size) <= 4 * from_params  # Every row is at its own minimum.
    units, coarse = _units(axes, deviations, largest, rounding, exact)
    allowance = tolerance * units + rounding

    undetermined = singular & jnp.any((deviations <= _MARGIN * from_sum) & ~ignored)
    # A gradient also vanishes where it underflows, as on separated classes.
    undetermined |= jnp.any((loss.spreads > 0) & (loss.spreads < info.tiny / info.eps))
    undetermined |= ~jnp.all(_rises(loss, axes, deviations, allowance) | ignored[None])
    # The way down may lie between the axes, so also probe onwards along the line from the start.
    behind, ahead = loss.change(start), loss.change(2 * origin - start)
    undetermined |= (behind > _CLEAR_DESCENT * noise) & (ahead <= 0)
    status = jnp.where(coarse, Outcome.LOW_PRECISION, Outcome.OK)
    status = jnp.where(undetermined, Outcome.UNDETERMINED, status).astype(jnp.int32)

    slopes = jnp.abs(matmul(loss.gradient, axes))
    reach = norm(slopes + _REACH_DEVIATIONS * deviations + rounding, 2)
    reach = jnp.where(reach > 0, reach, 1)
    error = jnp.where(jnp.isfinite(loss.magnitude), _in_allowances(slopes, allowance), jnp.nan)
    return Preconditioner(origin, axes, allowance, reach, noise, error, flat & unused, status)


def _damped_hessian(loss: _Loss) -> Array:
    """The Hessian, which far from a minimum can vanish, plus outer products of rows' gradients.

    If those gradients agree, this adds the curvature of a parabola whose least loss is zero.
    """
    agreement = jnp.max(jnp.where(loss.spreads > 0, jnp.abs(loss.gradient) / loss.spreads, 0))
    damping = jnp.where(loss.magnitude > 0, 0.25 * agreement**2 / loss.magnitude, 0)

    def damped(params: Array) -> Array:
        new, old = loss.rows(params), loss.values
        return jnp.sum(loss.weights * (new + (damping * (new - old)) * (new - old)))

    hessian = loss.map(jax.linearize(jax.grad(damped), loss.origin)[1], loss.identity)
    return jnp.where(jnp.isfinite(hessian), hessian, 0)


def _whiten(loss: _Loss, hessian: Array, ignored: Array) -> tuple[Array, Array]:
    """Axes along which the Hessian, with a ridge, is the identity; and whether it is singular."""
    curvatures, sloped = jnp.abs(jnp.diagonal(hessian)), loss.spreads > 0
    fallback = jnp.where(sloped, jnp.sqrt(loss.magnitude) / loss.spreads, 1)
    scales = jnp.where(curvatures > 0, lax.rsqrt(curvatures), fallback)
    scaled = scales[:, None] * hessian * scales[None]
    scaled = (scaled + scaled.T) / 2 + jnp.diag((ignored | ((curvatures == 0) & sloped)) * 1)
    spectrum, identity = jnp.linalg.eigvalsh(scaled), loss.identity
    ridge = 4 * jnp.finfo(identity.dtype).eps * jnp.maximum(spectrum[-1], 1)
    # Unlike eigenvectors, a Cholesky factor never mixes parameters that the loss keeps apart.
    factor = jnp.linalg.cholesky(scaled + (ridge - 2 * jnp.minimum(spectrum[0], 0)) * identity)
    axes = scales[:, None] * solve_triangular(factor, identity, lower=True).T
    return axes, spectrum[0] < 4 * ridge


def _units(
    axes: Array, deviations: Array, largest: Array, rounding: Array, exact: Array
) -> tuple[Array, Array]:
    """Each axis's unit of error, and whether rounding is too coarse for some parameter's draws."""
    widths = norm(axes * deviations[None], 2)  # About each parameter's posterior deviation.
    # An exact axis has no deviation. Use the longest step that moves no parameter past its width.
    longest = jnp.min(jnp.where(axes == 0, jnp.inf, widths[:, None] / jnp.abs(axes)), axis=0)
    # More digits would not help such an axis, or one that a single row decides: neither varies.
    rounding = jnp.where(exact | (largest > _LONE_SHARE * deviations), 0, rounding)
    coarse = jnp.any(_MARGIN * matmul(jnp.abs(axes), rounding) > widths)
    return jnp.where(exact, longest, deviations), coarse


def _rises(loss: _Loss, axes: Array, deviations: Array, allowance: Array) -> Array:
    """``(2, d)``: whether a short or a long probe finds the loss rising, each way on each axis."""
    d, lengths = len(axes), _PROBE_DEVIATIONS * deviations
    lengths = jnp.maximum(lengths, _PROBE_ALLOWANCES * allowance)
    lengths = jnp.where(lengths > 0, lengths, 1)

    def probe(number: Array) -> Array:
        axis, length = axes[:, number % d] * (1 - 2 * (number // d % 2)), lengths[number % d]
        place = loss.origin + axis * length * jnp.where(number < 2 * d, 1, _LONG_PROBE_FACTOR)
        slope = jax.jvp(lambda a: jnp.sum(loss.weights * loss.rows(a)), (place,), (axis,))[1]
        return slope - jnp.maximum(jnp.sum(loss.gradient * axis), 0) > _LEAST_CURVATURE * length

    return loss.map(probe, jnp.arange(4 * d)).reshape(2, 2, d).any(axis=0)
