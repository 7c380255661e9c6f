"""The sandwich covariance of sample quantiles."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.location.curvature import hessian, row_terms
from jaxrobust_kernels.location.newton import tolerance
from jaxrobust_kernels.location.problem import lengths
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.numerics.order import lower_quantile
from jaxrobust_kernels.numerics.reductions import column_max


@programs.jit("p")
def sandwich_errors(
    x: Array, counts: Array, u: Array, values: Array, spreads: Array, p: float
) -> tuple[Array, Array, Array]:
    """Standard errors and correlations of the flattened ``values``, and which rows are stable.

    A direction is stable if its standard errors stay within a factor of two when the curvature
    is averaged over the distance that the posterior spans.
    """
    size = counts.sum()
    weights, units = counts / size, lengths(spreads)[:, None]

    def influences(job: tuple[Array, Array]) -> tuple[Array, Array]:
        direction, value = job
        d = x - value[:, None]
        sharp = tolerance(x.dtype) * jnp.min(units)
        # A row at the estimate has neither a gradient nor a finite Hessian.
        on_estimate = column_max(jnp.abs(d))[0] <= sharp
        apart = jnp.where(on_estimate, 0, weights)
        terms = row_terms(d, apart, sharp, p)
        scores = jnp.where(on_estimate[None], 0, terms.score + direction[:, None])
        scores *= jnp.sqrt(lax.stop_gradient(weights))[None]
        # With one column the Hessian is twice the density, and smoothing is its kernel estimate.
        width = units * size ** (-1 / 3 if len(x) == 1 else -1 / 2)
        averaged = hessian(row_terms(d, weights, width, p))
        if len(x) == 1:
            plug_in, other = averaged, _secant(x[0], weights, direction[0], size)
        else:
            plug_in, other = hessian(terms), averaged
        influence, other = (_solve(a, scores, spreads, direction) for a in (plug_in, other))
        errors, others = (jnp.linalg.norm(a / units, axis=1) for a in (influence, other))
        return influence / units, jnp.all((errors <= 2 * others) & (others <= 2 * errors))

    influence, stable = lax.map(influences, (u, values))
    influence = influence.reshape(u.size, -1)
    covariance = matmul(influence, influence.T)
    variance = jnp.diag(covariance)
    sd = jnp.sqrt(jnp.where(variance == 0, 1, variance))
    correlation = jnp.where(
        jnp.eye(u.size, dtype=bool), jnp.diag(sd / sd), covariance / (sd[:, None] * sd[None])
    )
    sd = jnp.where(variance == 0, 0, sd).reshape(u.shape) * units.T / jnp.sqrt(size)
    return sd, correlation, stable


def _secant(x: Array, weights: Array, u: Array, size: Array) -> Array:
    """One column's curvature, from the quantiles two standard errors to either side of ``u``."""
    ends = u + jnp.array([-2, 2], u.dtype) * jnp.sqrt((1 - u**2) / size)
    ends = jnp.clip(ends, 1 / size - 1, 1 - 1 / size)
    low, high = lower_quantile(lax.stop_gradient(jnp.stack([x, x])), weights, -ends)
    return ((ends[1] - ends[0]) / (high - low)).reshape(1, 1)


def _solve(matrix: Array, scores: Array, spreads: Array, direction: Array) -> Array:
    """``inv(matrix) @ scores``; a constant column that ``direction`` leaves alone stays put."""
    fixed = (spreads == 0) & (direction == 0)
    matrix = jnp.where(
        fixed[:, None] | fixed[None], jnp.eye(len(matrix), dtype=matrix.dtype), matrix
    )
    scale = lax.rsqrt(jnp.diag(matrix))[:, None]
    return scale * jnp.linalg.solve(scale * matrix * scale.T, scale * scores)
