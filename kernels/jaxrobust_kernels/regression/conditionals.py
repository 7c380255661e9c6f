"""Draws from the full conditionals of the normal and uniform scale mixtures."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.densities import log_size
from jaxrobust_kernels.regression.metropolis import BEST_STEP
from jaxrobust_kernels.regression.noise import Noise, Slot, normal
from jaxrobust_kernels.regression.target import Parameters, Point, Target

_NUM_SHAPE_MOVES = 8


def _residuals(target: Target, at: Parameters) -> Array:
    return target.residuals(at.coef) * target.shrinkage(at.scale_coef)


def log_precisions(noise: Noise, target: Target, at: Parameters) -> Array:
    """Logs of the latent precisions, given which Student-t errors are normal."""
    if target.law == "normal":
        return jnp.zeros_like(target.y)
    x, squares = at.shape, (_residuals(target, at) * jnp.exp(-at.log_scale)) ** 2
    gammas = noise.log_gamma(Slot.LATENT, (1 + 1 / x) / 2, len(squares))
    return gammas + jnp.log1p(x) - jnp.log1p(x * squares)


def normal_regression(noise: Noise, target: Target, at: Parameters, logs: Array) -> Parameters:
    """The scale and then the coefficients, given the logs of the latent precisions."""
    k, weights = len(target.w), jnp.exp(logs) * target.shrinkage(at.scale_coef) ** 2
    # The current residuals stand in for the responses, so that the sum of squares cannot cancel.
    r = target.residuals(at.coef)
    cross = matmul(jnp.concatenate([target.w, r[None]]) * weights[None], target.w.T)
    gram = jnp.concatenate([cross, jnp.full((k + 1, 1), jnp.sum(weights * r**2))], axis=1)
    factor = lax.linalg.cholesky(gram, symmetrize_input=False)
    df = target.scale_power - k
    log_scale = jnp.log(factor[k, k] / df**0.5) - noise.log_gamma(Slot.SCALE, df / 2) / 2
    drawn = factor[k, :k] + jnp.exp(log_scale) * normal(noise.uniform(Slot.COEFFICIENTS, k))
    change = lax.linalg.triangular_solve(factor[:k, :k], drawn[None], lower=True)[0]
    # A matrix that is singular in rounding leaves the chain in place.
    good = jnp.isfinite(log_scale + change.sum())
    return at._replace(
        coef=jnp.where(good, at.coef + change, at.coef),
        log_scale=jnp.where(good, log_scale, at.log_scale),
    )


def completed(noise: Noise, target: Target, at: Parameters) -> Target:
    """The target with draws of its censored responses. Absent rows need not come last in it."""
    if (rows := target.censored) is None:
        return target
    drawn = rows.responses(*at, noise.uniform(Slot.CENSORED, len(rows.y)))
    pairs = (target.w, rows.w), (target.y, drawn), (target.z, rows.z)
    w, y, z = (jnp.concatenate(pair, -1) for pair in pairs)
    count = target.num_rows + jnp.abs(rows.sides).sum()
    return dataclasses.replace(target, w=w, y=y, z=z, censored=None, half=None, num_present=count)


def shape_given_precisions(noise: Noise, target: Target, x: Array, logs: Array) -> Array:
    """Metropolis moves of ``log x`` given the latent precisions, as the classical sampler has."""
    n, logs = target.num_rows, target.kept(logs)
    series = -(logs**2) / 2 * (1 + logs / 3 + logs**2 / 12)
    gap = jnp.sum(jnp.where(jnp.abs(logs) < 0.01, series, logs - jnp.expm1(logs)))

    def log_density(x: Array) -> Array:
        h = 0.5 / x
        stirling = jnp.log(h / (2 * jnp.pi)) / 2 - x / 6 + x**3 / 45 - 8 * x**5 / 315
        constant = jnp.where(h > 8, stirling, h * jnp.log(h) - h - lax.lgamma(h))
        value = n * constant + h * (gap - 2 * target.excess) + target.log_prior(x) + jnp.log(x)
        return jnp.where((target.lower <= x) & (x <= target.upper), value, -jnp.inf)

    def move(x: Array, u: Array) -> tuple[Array, None]:
        u_step, u_accept = u
        new = x * jnp.exp(BEST_STEP * (2 / n) ** 0.5 * normal(u_step))
        return jnp.where(jnp.log(u_accept) < log_density(new) - log_density(x), new, x), None

    return lax.scan(move, x, noise.uniform(Slot.SHAPE, _NUM_SHAPE_MOVES, 2))[0]


def cell_offsets(noise: Noise, target: Target, at: Parameters, offsets: Array) -> Array:
    """A slice-sampling move of each unrounded response, held as an offset from its cell's middle.

    ``target.y`` includes the current ``offsets``.
    """
    assert target.half is not None
    u_height, u_place = noise.uniform(Slot.CELLS, 2, len(offsets))
    r, x = target.residuals(at.coef), at.shape
    variance = (jnp.exp(at.log_scale) / target.shrinkage(at.scale_coef)) ** 2
    gain = (variance / x + r**2) * jnp.expm1(-2 * jnp.log(u_height) * x / (1 + x))
    # The slice reaches a little further out on the residual's side, and as far across the fit.
    near = gain / (jnp.sqrt(r**2 + gain) + jnp.abs(r))
    far = near + 2 * jnp.abs(r)
    low = jnp.maximum(offsets - jnp.where(r > 0, far, near), -target.half)
    high = jnp.minimum(offsets + jnp.where(r > 0, near, far), target.half)
    return low + u_place * (high - low)


def ep_scale(noise: Noise, target: Target, point: Point) -> Parameters:
    """The parameters at an EP point, or at a stack of them, with an exact draw of the scale."""
    at = (jax.vmap(target.split) if point.log_norm.ndim else target.split)(point.position)
    a = target.scale_power * at.shape**2
    logs = noise.log_gamma(Slot.SCALE, a, *a.shape) + jnp.log(a)
    # At a huge power the law has edges, and rounding must not leave a row outside them.
    margin = 16 * jnp.finfo(a.dtype).eps
    return at._replace(log_scale=point.log_norm - at.shape**2 * logs + margin)


def uniform_regression(noise: Noise, target: Target, at: Parameters) -> Parameters:
    """Latent half widths, given which EP errors are uniform, and then each coefficient."""
    p, shrinkage = at.shape**-2, target.shrinkage(at.scale_coef)
    logs = log_size(_residuals(target, at)) - at.log_scale
    spare = jnp.log(-jnp.log(noise.uniform(Slot.LATENT, len(logs))))
    widths = jnp.exp(at.log_scale + jnp.logaddexp(p * logs, spare) / p) / shrinkage

    def move(r: Array, job: tuple[Array, Array]) -> tuple[Array, Array]:
        column, u = job
        along = jnp.sign(column) * r
        low, high = (
            jnp.min(jnp.where(column == 0, jnp.inf, jnp.maximum(room, 0) / jnp.abs(column)))
            for room in (widths - along, widths + along)
        )
        change = u * (low + high) - low
        return r - change * column, change

    jobs = target.w, noise.uniform(Slot.COEFFICIENTS, len(target.w))
    return at._replace(coef=at.coef + lax.scan(move, target.residuals(at.coef), jobs)[1])
