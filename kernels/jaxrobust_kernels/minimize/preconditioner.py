"""The curvature of a mean loss and the scatter of its gradient, which give it natural units.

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


class Preconditioner(NamedTuple):
    """Units for a loss of ``d`` parameters, taken at ``origin``.

    Attributes:
        axes: ``(d, d)``: columns along which the Hessian is about the identity.
        allowance: The gradient along each axis that counts as zero.
        reach: A length along the axes that takes in the minimum and most draws.
        noise: A bound on the rounding of the mean loss.
        error: The gradient at ``origin``, in allowances.
        flat: Parameters that no row's loss depends on, here or at an earlier preconditioner.
        status: What would be wrong with a minimum here.
    """

    origin: Array
    axes: Array
    allowance: Array
    reach: Array
    noise: Array
    error: Array
    flat: Array
    status: Array

    def judge(self, gradient: Array) -> Array:
        """The size of a gradient, in allowances."""
        sizes = jnp.abs(matmul(gradient, self.axes))
        return jnp.max(jnp.where(sizes == 0, 0, sizes / self.allowance))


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
    d, eps = len(origin), jnp.finfo(origin.dtype).eps
    values, slopes = jax.linearize(losses, origin)
    (gradient,) = jax.linear_transpose(slopes, origin)(weights)
    magnitude, identity = jnp.sum(weights * jnp.abs(values)), jnp.eye(d, dtype=origin.dtype)

    def along(function: Callable[[Array], Array], directions: Array) -> Array:
        return map_batches(lambda i: jax.vmap(function)(directions[i]), len(directions), batch_size)

    def scatter(direction: Array) -> Array:
        """The root mean square of the rows' slopes, and the largest row's part in it."""
        terms = jnp.sqrt(weights) * slopes(direction)
        return jnp.stack([norm(terms, 2), jnp.max(jnp.abs(terms))])

    # Far from a minimum the curvature can vanish. Where the rows pull the same way, the outer
    # product of their gradients adds enough of it to keep a step from overshooting a loss of zero.
    spreads = along(scatter, identity)[:, 0]
    agreement = jnp.max(jnp.where(spreads > 0, jnp.abs(gradient) / spreads, 0))
    damping = jnp.where(magnitude > 0, 0.25 * agreement**2 / magnitude, 0)

    def damped(params: Array) -> Array:
        here = losses(params)
        return jnp.sum(weights * (here + (damping * (here - values)) * (here - values)))

    hessian = along(jax.linearize(jax.grad(damped), origin)[1], identity)
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    curvatures = jnp.abs(jnp.diagonal(hessian))
    flat = (spreads == 0) & ~jnp.any(hessian != 0, axis=0)
    ignored = flat & unused & ~jnp.all(flat)
    fallback = jnp.where(spreads > 0, jnp.sqrt(magnitude) / spreads, 1)
    scales = jnp.where(curvatures > 0, lax.rsqrt(curvatures), fallback)
    scaled = scales[:, None] * hessian * scales[None]
    scaled = (scaled + scaled.T) / 2 + jnp.diag((ignored | ((curvatures == 0) & (spreads > 0))) * 1)
    # Unlike eigenvectors, a Cholesky factor never mixes parameters that the loss keeps apart.
    spectrum = jnp.linalg.eigvalsh(scaled)
    ridge = 4 * eps * jnp.maximum(spectrum[-1], 1)
    factor = jnp.linalg.cholesky(scaled + (ridge - 2 * jnp.minimum(spectrum[0], 0)) * identity)
    axes = scales[:, None] * solve_triangular(factor, identity, lower=True).T

    deviations, largest = along(scatter, axes.T).T / jnp.sqrt(size)
    widths = norm(axes * deviations[None], 2)  # About the posterior's, by parameter.
    # The gradient moves when the parameters are rounded, and is itself a rounded sum.
    spacings = eps * (jnp.abs(origin) + eps * jnp.abs(start))
    stepped = matmul(jnp.abs(matmul(axes.T, hessian)), spacings)
    summed = 8 * eps * matmul(spreads, jnp.abs(axes)) / jnp.sqrt(size)
    rounding = stepped + summed

    # Along an axis on which every row is at its own minimum, the other axes lend the unit.
    exact = deviations * jnp.sqrt(size) <= 4 * stepped
    lent = jnp.min(jnp.where(axes == 0, jnp.inf, widths[:, None] / jnp.abs(axes)), axis=0)
    # One row that decides an axis alone leaves no spread but its own distance from the minimum.
    lone = largest > 0.9999 * deviations
    coarse = jnp.any(100 * matmul(jnp.abs(axes), jnp.where(exact | lone, 0, rounding)) > widths)
    level = (spectrum[0] < 4 * ridge) & jnp.any((deviations <= 100 * summed) & ~ignored)
    allowance = tolerance * jnp.where(exact, lent, deviations) + rounding

    # A gradient also vanishes where it underflows, as on separated classes. Only at a minimum
    # does the loss rise on both sides.
    lengths = jnp.maximum(0.3 * deviations, 30 * allowance)
    lengths = jnp.where(lengths > 0, lengths, 1)

    def rises(number: Array) -> Array:
        # The longer steps serve where the ridge has overstated the curvature.
        axis, length = axes[:, number % d] * (1 - 2 * (number // d % 2)), lengths[number % d]
        place = origin + axis * length * jnp.where(number < 2 * d, 1, 300)
        slope = jax.jvp(lambda params: jnp.sum(weights * losses(params)), (place,), (axis,))[1]
        return slope - jnp.maximum(jnp.sum(gradient * axis), 0) > 0.03 * length

    level |= ~jnp.all(along(rises, jnp.arange(4 * d)).reshape(2, 2, d).any(axis=0) | ignored[None])
    level |= jnp.any((spreads > 0) & (spreads < jnp.finfo(origin.dtype).tiny / eps))
    # The way down may lie between the axes. It is then the way that the search has come.
    noise = 16 * eps * magnitude + 2 * jnp.sum(spreads * spacings)
    behind, ahead = (
        jnp.sum(weights * (losses(place) - values)) for place in (start, 2 * origin - start)
    )
    level |= (behind > 1000 * noise) & (ahead <= 0)
    status = jnp.where(
        level, Outcome.UNDETERMINED, jnp.where(coarse, Outcome.LOW_PRECISION, Outcome.OK)
    )
    reach = norm(jnp.abs(matmul(gradient, axes)) + 3 * deviations + rounding, 2)
    preconditioner = Preconditioner(
        origin=origin,
        axes=axes,
        allowance=allowance,
        reach=jnp.where(reach > 0, reach, 1),
        noise=noise,
        error=magnitude,
        flat=flat & unused,
        status=status.astype(jnp.int32),
    )
    return preconditioner._replace(
        error=jnp.where(jnp.isfinite(magnitude), preconditioner.judge(gradient), jnp.nan)
    )
