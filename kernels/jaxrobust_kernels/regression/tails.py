"""Distribution functions and quantiles of the Student-t and exponential-power laws.

Both rest on ``log P(|Z| > z)``, which keeps its digits at the centre and in the tails. It comes
from a power series near the centre and a continued fraction beyond. Each has a fixed length, so
it has derivatives in df and the power, which JAX's incomplete beta function lacks.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import select
from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.regression import densities

LEAST_POWER = 0.01
"""Below it, the series would need more terms."""

_LOG_2 = math.log(2)
_NUM_TERMS = {"t": (32, 168), "ep": (64, 112)}  # In float32, and in float64.
_UNROLL = 4
_T_CENTRE = 1.5  # The t series serves up to this z, or up to the root of df if that is less.
_MAX_NEWTON_STEPS = 40
_FLAT = 0.1  # A log density that has fallen by less than this is still on its plateau.


class _Tail(NamedTuple):
    """``log P(|Z| > z)``; and minus its slopes in ``z``, which can underflow, and in ``log z``."""

    log_outside: Array
    hazard: Array
    elasticity: Array


def _term_numbers(law: str, like: Array) -> Array:
    """Of a series and a continued fraction, which are both summed from their last term."""
    return jnp.arange(_NUM_TERMS[law][like.dtype == jnp.float64], 0, -1, dtype=like.dtype)


def _t_tail(z: Array, df: Array) -> _Tail:
    """By the hypergeometric series of the incomplete beta function, and Gauss's fraction.

    After Pfaff's transformation all terms of both are positive, so nothing cancels at any df.
    """
    x = 1 / df
    central = z**2 < jnp.minimum(df, _T_CENTRE**2)
    near, far = jnp.where(central, z, 0), jnp.where(central, 1, z)
    ratio, inverse_square = near**2 / (1 + x * near**2), (1 / far) ** 2

    def term(rests: tuple[Array, ...], factors: tuple[Array, Array]) -> tuple[Any, None]:
        """The fraction is ``above / below - 1``, which spares a division for each term."""
        series, above, below = rests
        return (
            factors[0] * ratio * (1 + series),
            above + factors[1] * inverse_square * below,
            above,
        ), None

    j, xs = jnp.expand_dims(_term_numbers("t", ratio), range(1, 1 + x.ndim)), x[None]
    factors = (
        (1 + (2 * j - 1) * xs) / (2 * j + 1),
        j * (1 + (j - 1) * xs) / (1 + (2 * j - 2) * xs) / (1 + 2 * j * xs),
    )
    first = jnp.zeros_like(ratio), jnp.ones_like(ratio), jnp.ones_like(ratio)
    series, above, below = lax.scan(term, first, factors, unroll=2 * _UNROLL)[0]
    fraction = above / below - 1
    log_z, moderate, _ = densities.standardised(z, 1.0)
    # Past the range of z ** 2, the log tail of the normal law is beyond any use, but not zero.
    deviance = densities.t_deviance(log_z, x, jnp.where(log_z < 40, moderate, math.exp(40)))
    log_peak = _LOG_2 + densities.t_constant(x)
    density = jnp.exp(log_peak - (1 + x) / 2 * deviance)
    inside = density * near * (1 + series)
    outer = log_peak - deviance / 2 + jnp.log(x + inverse_square) / 2 - jnp.log1p(fraction)
    hazard, elasticity = density / (1 - inside), (1 + fraction) / (x + inverse_square)
    centre = _Tail(jnp.log1p(-inside), hazard, hazard * near)
    return select(central, centre, _Tail(outer, elasticity / far, elasticity))


def _log_gamma_1p(a: Array) -> Array:
    """``lgamma(1 + a)``, with all its digits at small ``a`` (Abramowitz and Stegun, 6.1.33)."""
    from scipy.special import zetac

    small, orders = a < 0.5, np.arange(28 if a.dtype == jnp.float64 else 12, 1, -1)
    b = jnp.where(small, a, 0)
    rest = b**2 * jnp.polyval(jnp.asarray(zetac(orders) / orders, a.dtype), -b)
    return jnp.where(small, (1 - np.euler_gamma) * b - jnp.log1p(b) + rest, lax.lgamma(1 + a))


def _ep_log_half_width(p: Array) -> Array:
    """The log of the half width of the uniform law that has the same peak."""
    return jnp.log(p) / p + _log_gamma_1p(1 / p)


def ep_log_peak(p: Array) -> Array:
    """The log density of the standard EP law at zero."""
    return -_ep_log_half_width(p) - _LOG_2


def _ep_tail(z: Array, p: Array) -> _Tail:
    """By the series of the incomplete gamma function at ``z ** p / p``, and Legendre's fraction.

    Above power 1 the series is the alternating one, which keeps the little that lies outside the
    edge of a nearly uniform law.
    """
    a, alternating = 1 / p, p > 1
    t = z**p / p
    central = t < jnp.maximum(a, 1)
    near, far = jnp.where(central, t, 0), jnp.where(central, a + 1, t)

    def term(rests: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], None]:
        series, fraction = rests
        factor = jnp.where(alternating, -(a + (j - 1)) / j, 1) / (a + j)
        fraction = j * (a - j) / (far - a + (2 * j + 1) + fraction)
        return (factor * near * (1 + series), fraction), None

    series, fraction = lax.scan(
        term, (jnp.zeros_like(t),) * 2, _term_numbers("ep", t), unroll=_UNROLL
    )[0]
    log_width, positive = _ep_log_half_width(p), jnp.where(z > 0, z, 1)
    log_share = jnp.log(positive) - log_width
    log_inside = log_share + jnp.log1p(series) - jnp.where(alternating, 0, near)
    inner = _log_complement(jnp.where(central & (z > 0), log_inside, -1))
    # At zero this is zero too, but it has the right slope.
    inner = jnp.where(z > 0, inner, -z * jnp.exp(-jnp.where(z > 0, 0, log_width.clip(-80))))
    denominator = far - a + 1 + fraction
    outer = log_share - far - jnp.log(p) - jnp.log(denominator)
    centre = _Tail(inner, jnp.exp(-near - log_width - inner), jnp.exp(log_share - near - inner))
    return select(central, centre, _Tail(outer, p * (denominator / positive), p * denominator))


def _log_complement(log_share: Array) -> Array:
    """``log(1 - exp(log_share))``."""
    small = log_share < -_LOG_2
    return jnp.where(
        small,
        jnp.log1p(-jnp.exp(jnp.where(small, log_share, -1))),
        jnp.log(-jnp.expm1(jnp.where(small, -1, log_share))),
    )


_TAILS = {"t": _t_tail, "ep": _ep_tail}


def _partials(law: str, z: Array, shape: Array, change: Any) -> tuple[_Tail, Array | float]:
    """The tail, and how a ``change`` of the shape moves its log. Reverse mode stores no term."""
    if isinstance(change, SymbolicZero):
        return _TAILS[law](z, shape), 0.0
    tail, slopes = jax.jvp(functools.partial(_TAILS[law], z), (shape,), (jnp.ones_like(shape),))
    return tail, slopes.log_outside * change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_outside(law: str, z: Array, shape: Array) -> Array:
    return _TAILS[law](z, shape).log_outside


@functools.partial(_log_outside.defjvp, symbolic_zeros=True)
@standard_promotion
def _log_outside_jvp(law: str, inputs: Any, changes: Any) -> tuple[Array, Array]:
    tail, moved = _partials(law, inputs[0], inputs[1], changes[1])
    if not isinstance(changes[0], SymbolicZero):
        moved -= tail.hazard * changes[0]
    return tail.log_outside, jnp.broadcast_to(moved, tail.hazard.shape).astype(tail.hazard.dtype)


def _unless_invalid(result: Array, scale: Array, shape: Array, law: str) -> Array:
    valid = (scale > 0) & (shape > 0 if law == "t" else shape >= LEAST_POWER)
    return jnp.where(valid, result, jnp.nan)


@programs.jit("law")
def log_below(r: Array, scale: Array, shape: Array, *, law: str) -> Array:
    """The log probability of an error below ``r``. The arguments have one rank and one dtype."""
    below = r < 0
    size = jnp.where(below, -r, r)  # Unlike abs, it has the slope at zero that goes with ``below``.
    # An infinite limit must leave the gradient finite. So must one whose power nears overflow.
    log_z = jnp.log(size) - jnp.log(scale)
    beyond = jnp.isinf(size / scale)
    if law == "ep":
        beyond |= shape * log_z > 0.8 * math.log(jnp.finfo(r.dtype).max)
    logs = _log_outside(law, jnp.where(beyond, scale, size) / scale, shape) - _LOG_2
    logs = jnp.where(below, logs, jnp.log1p(-jnp.exp(logs)))
    return _unless_invalid(
        jnp.where(beyond, jnp.where(below, -jnp.inf, 0), logs), scale, shape, law
    )


def _start(law: str, log_outside: Array, shape: Array) -> tuple[Array, Array]:
    """A bound on the quantile, and whether it is the lower one, which is that of a flat density."""
    inside = -jnp.expm1(log_outside)
    if law == "t":  # P(|Z| > z) is at most (1 + z ** 2 / df) ** (-df / 2).
        lower, flat = inside / 2 * jnp.exp(-densities.t_constant(1 / shape)), jnp.array(False)
        exponent = jnp.maximum(-2 * log_outside / shape, jnp.finfo(shape.dtype).eps)
        square = 2 * log_outside * jnp.expm1(-exponent) / exponent
        upper = jnp.sqrt(square) * jnp.exp(exponent / 2)
    else:  # Chernoff's bound for the gamma law.
        log_lower = jnp.log(inside) + _ep_log_half_width(shape)
        lower, flat = jnp.exp(log_lower), shape * log_lower < jnp.log(_FLAT * shape)
        spread = -shape * log_outside
        upper = (1 + jnp.sqrt(2 * spread) + spread) ** (1 / shape)
    from_below = flat | (inside < 0.5)
    return jnp.where(from_below, lower, upper), from_below


class _Newton(NamedTuple):
    num_steps: Array
    z: Array
    done: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _radius(law: str, log_outside: Array, shape: Array) -> Array:
    """The inverse of ``_log_outside``, by Newton's method in ``log z``.

    The density of ``log |Z|`` is log-concave, and so are both its tails. Steps on the log of the
    inner one from below, and of the outer one from above, therefore never pass the root.
    """
    info, log_inside = jnp.finfo(shape.dtype), _log_complement(log_outside)
    first, from_below = _start(law, log_outside, shape)

    def advance(now: _Newton) -> _Newton:
        z = jnp.clip(now.z, info.tiny, info.max)
        outside, _, elasticity = _TAILS[law](z, shape)
        inside = _log_complement(outside)
        gap = jnp.where(from_below, log_inside - inside, outside - log_outside)
        step = gap / (elasticity * jnp.where(from_below, jnp.exp(outside - inside), 1))
        # An edge that is sharper than the dtype's spacing leaves no finite step, and needs none.
        following = z * jnp.exp(jnp.where(jnp.isfinite(step), step, 0))
        moving = (jnp.abs(gap) > info.eps**0.6) & (jnp.abs(step) > info.eps)
        done = ~moving | ((now.z > z) & (step > 0))
        return _Newton(now.num_steps + 1, jnp.where(now.done, now.z, following), now.done | done)

    return lax.while_loop(
        lambda now: (now.num_steps < _MAX_NEWTON_STEPS) & ~now.done.all(),
        advance,
        _Newton(jnp.int32(0), first, jnp.broadcast_to(~(log_outside < 0), first.shape)),
    ).z


@functools.partial(_radius.defjvp, symbolic_zeros=True)
@standard_promotion
def _radius_jvp(law: str, inputs: Any, changes: Any) -> tuple[Array, Array]:
    z = _radius(law, *inputs)
    finite = jnp.isfinite(z)
    tail, moved = _partials(law, jnp.where(finite, z, 1), inputs[1], changes[1])
    if not isinstance(changes[0], SymbolicZero):
        moved -= changes[0]
    return z, jnp.where(finite, moved / tail.hazard, 0)


def t_above(log_share: Array, df: Array) -> Array:
    """The standard t error above which lies the share ``exp(log_share)``."""
    upper = log_share < -_LOG_2
    size = _radius("t", _LOG_2 + jnp.where(upper, log_share, _log_complement(log_share)), df)
    return jnp.where(upper, size, -size)


@programs.jit("law")
def quantile(q: Array, scale: Array, shape: Array, *, law: str) -> Array:
    """The error below which lies a share ``q``. The arguments have one rank and one dtype."""
    below, interior = q < 0.5, (q > 0) & (q < 1)
    share = jnp.where(interior, jnp.where(below, q, 1 - q), 0.25)
    z = _radius(law, jnp.log(2 * share), shape)
    end = jnp.isinf(z) | (q == 0) | (q == 1)
    size = jnp.where(end, jnp.inf, jnp.where(interior, scale * jnp.where(end, 0, z), jnp.nan))
    return _unless_invalid(jnp.where(below, -size, size), scale, shape, law)
