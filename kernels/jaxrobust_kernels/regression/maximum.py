"""Maximum likelihood, by profiling the shape: a grid finds the peak, and bisection its top."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import select
from jaxrobust_kernels.numerics.arrays import held
from jaxrobust_kernels.numerics.linalg import invert, matmul
from jaxrobust_kernels.regression import densities, optimality
from jaxrobust_kernels.regression.target import Parameters, Target

_GRID = 12
_BISECTIONS = 16
_MAX_STEPS = 300
_TOLERANCE = 1e-5  # Of a step's squared length, in standard errors.
_FIRST_SMOOTHING, _SMOOTHING_DECAY = 0.1, 0.4  # Of an EP kink, in mean absolute residuals.
_LINE_BISECTIONS, _LOG_STEP_REACH = 14, 8  # A line search starts at exp(-reach), and moves by it.


class Profile(NamedTuple):
    """The best coefficients and scale at one shape."""

    parameters: Parameters
    log_likelihood: Array
    slope: Array
    converged: Array


class _Ascent(NamedTuple):
    """The iteration at one shape, with the squared length of its last step."""

    num_steps: Array
    parameters: Parameters
    length: Array


class _Bracket(NamedTuple):
    """The best fit so far, and two shapes between which the peak lies."""

    best: Profile
    low: Array
    high: Array


def _solve(target: Target, weights: Array, score: Array) -> Array:
    gram = matmul(target.w * weights[None], target.w.T)
    return matmul(invert(gram), matmul(target.w, score))


def _t_step(target: Target, at: Parameters, number: Array) -> tuple[Parameters, Array]:
    """A step of parameter-expanded EM, and its squared length."""
    z = target.residuals(at.coef) * jnp.exp(-at.log_scale)
    weights = target.kept((1 + at.shape) / (1 + at.shape * z**2))
    change = _solve(target, weights, weights * z)
    moved = matmul(change, target.w)
    growth = jnp.log(jnp.sum(weights * (z - moved) ** 2) / weights.sum()) / 2
    coef = at.coef + change * jnp.exp(at.log_scale)
    length = jnp.sum(weights * moved**2) + target.num_rows * growth**2
    return at._replace(coef=coef, log_scale=at.log_scale + growth), length


def _ep_step(target: Target, at: Parameters, number: Array) -> tuple[Parameters, Array]:
    """A Newton step on a p-norm whose kinks are smoothed ever less, and its gain in likelihood."""
    r, p, n = target.residuals(at.coef), at.shape**-2, target.num_rows
    least = optimality.least_smoothing(r.dtype)
    smoothing = jnp.maximum(_FIRST_SMOOTHING * _SMOOTHING_DECAY ** number.astype(r.dtype), least)
    width = smoothing * jnp.abs(r).sum() / n

    def terms(r: Array) -> tuple[Array, Array]:
        """Each row's share of the sum of p-th powers, and its smoothed size."""
        sizes = jnp.hypot(r, width)
        return jax.nn.softmax(target.kept(p * jnp.log(sizes / sizes.max()), -jnp.inf)), sizes

    shares, sizes = terms(r)
    score = shares * r / sizes**2
    change = _solve(target, shares * ((p - 1) * r**2 + width**2) / sizes**4, score)
    moved = matmul(change, target.w)

    def refine(i: Array, log_step: Array) -> Array:
        trial = r - jnp.exp(log_step) * moved
        shares, sizes = terms(trial)
        falling = jnp.sum(shares * trial / sizes**2 * moved) > 0
        return log_step + jnp.where(falling, _LOG_STEP_REACH, -_LOG_STEP_REACH) * 0.5 ** i.astype(
            r.dtype
        )

    first = jnp.array(-_LOG_STEP_REACH, r.dtype)
    step = jnp.exp(lax.fori_loop(0, _LINE_BISECTIONS, refine, first))
    gain = n * step * jnp.sum(score * moved)
    return at._replace(coef=at.coef + step * change), jnp.where(smoothing > least, 1, gain)


def _profile(target: Target, at: Parameters) -> Profile:
    advance, n = _ep_step if target.law == "ep" else _t_step, target.num_rows
    _, at, length = lax.while_loop(
        lambda now: (now.num_steps < _MAX_STEPS) & (now.length > _TOLERANCE),
        lambda now: _Ascent(now.num_steps + 1, *advance(target, now.parameters, now.num_steps)),
        _Ascent(jnp.int32(0), at, jnp.ones_like(at.shape)),
    )
    r = target.residuals(at.coef)

    def log_likelihood(shape: Array) -> tuple[Array, Array]:
        if target.law == "ep":
            p = shape**-2
            log_tau = densities.log_norm(r, p) + jnp.log(p / n) / p
            return -n * (log_tau + lax.lgamma(1 + 1 / p) + 1 / p + jnp.log(2.0)), log_tau
        terms = densities.t_log_density(densities.log_size(r) - at.log_scale, shape)
        remote = (1 + 1 / shape) * target.excess if target.law == "t" else 0
        return target.kept(terms).sum() - n * at.log_scale - remote, at.log_scale

    (value, log_scale), slope = jax.value_and_grad(log_likelihood, has_aux=True)(at.shape)
    return Profile(at._replace(log_scale=log_scale), value, slope, length <= _TOLERANCE)


@programs.jit()
def maximise(target: Target) -> Profile:
    """The maximum over the target's range of shapes. Its prior and ``z`` play no part.

    The parameters and the log likelihood have derivatives in ``w``, ``y`` and that range.
    """
    target.assert_shapes()
    fixed = held(target)
    fit = _search(fixed)
    found = fit.parameters, fit.log_likelihood
    if target.y.dtype == jnp.float64:
        found = optimality.polish(fixed, *found)
    at, log_likelihood = optimality.attach(target, *found)
    return fit._replace(parameters=at, log_likelihood=log_likelihood)


def _search(target: Target) -> Profile:
    origin = jax.tree.map(lambda a: a[0], target.starts)._replace(shape=target.upper)
    if not target.free:
        return _profile(target, origin)
    spacing = (target.upper - target.lower) / (_GRID - 1)

    def visit(i: Array, bracket: _Bracket) -> _Bracket:
        best, low, high = bracket
        on_grid = jnp.where(i < _GRID - 1, target.upper - i * spacing, target.lower)
        shape = jnp.where(i < _GRID, on_grid, (low + high) / 2)
        fit = _profile(target, best.parameters._replace(shape=shape))
        # The peak lies on the side that the slope points to.
        above = jnp.where(i < _GRID, jnp.minimum(shape + spacing, target.upper), high)
        below = jnp.where(i < _GRID, jnp.maximum(shape - spacing, target.lower), low)
        ends = select(fit.slope > 0, (shape, above), (below, shape))
        better = (i >= _GRID) | (fit.log_likelihood > best.log_likelihood)
        return select(better, _Bracket(fit, *ends), bracket)

    worst = Profile(origin, jnp.full_like(spacing, -jnp.inf), 0 * spacing, jnp.array(False))
    whole = _Bracket(worst, target.lower, target.upper)
    return lax.fori_loop(0, _GRID + _BISECTIONS, visit, whole).best
