"""Densities and objective priors, in forms that neither cancel nor overflow in float32."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LOG_2PI = math.log(2 * math.pi)
# Asymptotic series in 1 / df, highest power first.
_BRACKET = (-4188, 38, 276, 30, -60, 22, -12, 14, -12, 6)
_CONSTANT = (-31 / 36, 17 / 112, -1 / 20, 1 / 24, -1 / 4)
_TRIGAMMA = (-691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
_LOG1P_RATIO = tuple((-1) ** j / (j + 1) for j in range(8, -1, -1))  # Of log1p(u) / u, at zero.


def _num_shifts(x: Array) -> int:
    """How often df must grow by two before the series reach the dtype's precision."""
    return 12 if x.dtype == jnp.float64 else 4


def t_constant(x: Array) -> Array:
    """The log density of the standard Student-t law at zero."""
    shifts = _num_shifts(x)
    w = x / (1 + 2 * shifts * x)
    # The product of the ratios across each shift, less one.
    product = jnp.zeros_like(x)
    for j in range(shifts):
        product += (1 + product) * x**2 / ((1 + 2 * j * x) * (1 + (2 * j + 2) * x))
    return (
        w * jnp.polyval(jnp.array(_CONSTANT, x.dtype), w**2) - (jnp.log1p(product) + _LOG_2PI) / 2
    )


def t_information(x: Array) -> Array:
    """Fisher's information on ``x`` in one observation, when the scale is unknown."""
    shifts, total = _num_shifts(x), jnp.zeros_like(x)
    for j in range(shifts):
        d = 1 + 2 * j * x
        total += 24 * x * (2 * d + 3 * x) / (d**2 * (d + x) * (d + 2 * x) * (d + 3 * x) ** 2)
    q = 1 / (1 + 2 * shifts * x)
    return (total + q**4 * jnp.polyval(jnp.array(_BRACKET, x.dtype), x * q)) / 4


def t_log_prior(x: Array, k: int = 0) -> Array:
    """Jeffreys' unnormalised density of ``x``: the rule for ``k`` coefficients, or independence."""
    rule = k * jnp.log((1 + x) / (1 + 3 * x)) if k else 0
    return (jnp.log(4 * t_information(x) / (1 + 3 * x)) + rule) / 2


def log_size(r: Array) -> Array:
    """``log |r|``, with a finite value and gradient at zero."""
    return jnp.log(jnp.maximum(jnp.abs(r), jnp.finfo(r.dtype).tiny ** 0.9))


def t_deviance(log_z: Array, x: Array, z: Array | None = None) -> Array:
    """``log1p(x * z ** 2) / x`` at ``z = exp(log_z)``, which is ``z ** 2`` at ``x = 0``.

    Given ``z`` itself as well, second derivatives hold at zero.
    """
    log_u = 2 * log_z + log_size(x)
    small = log_u < math.log(0.1 if x.dtype == jnp.float32 else 0.01)
    # For small u = x z^2, the series of log1p(u) / u keeps the digits of the gradient in x.
    square = jnp.exp(2 * jnp.where(small, log_z, 0)) if z is None else jnp.where(small, z, 0) ** 2
    u = jnp.where(small, x * square, 0)
    near = square * jnp.polyval(jnp.array(_LOG1P_RATIO, u.dtype), u)
    far = jnp.logaddexp(0, log_u) / jnp.where(small, 1, x)
    return jnp.where(small, near, far)


def t_log_density(log_z: Array, x: Array, z: Array | None = None) -> Array:
    """The standard Student-t log density, for the arguments of ``t_deviance``."""
    return t_constant(x) - (1 + x) / 2 * t_deviance(log_z, x, z)


def t_entropy(x: Array) -> Array:
    """That of the standard law. The usual digammas, which cancel, are the constant's slope."""
    constant, slope = jax.jvp(t_constant, (x,), (x,))
    return (1 + x) * (0.5 - slope) - constant


def standardised(r: Array, scale: Array | float) -> tuple[Array, Array, Array]:
    """``log |z|`` and ``z``, for ``z = r / scale``; and where only the second is of use.

    The logarithm's derivatives overflow near zero, and ``z`` is zero where it would overflow.
    """
    central = jnp.abs(r) < jnp.finfo(r.dtype).eps ** 2 * scale
    log_z = jnp.log(jnp.abs(jnp.where(central, scale, r))) - jnp.log(scale)
    log_z = jnp.where(central, -1e4, log_z)
    return log_z, jnp.where(log_z < 40, r, 0) / scale, central


def t_log_mass(z: Array, log_z: Array, half: Array, x: Array) -> Array:
    """The log probability of the standard Student-t law within ``half`` of ``z``.

    Quadrature in ``asinh z`` holds its relative accuracy in the tails and at any df, where a
    difference of distribution functions does not. ``log_z`` serves where ``z`` overflows.
    """
    narrow = half < 5e-4 * (1 + jnp.abs(z))
    z = jnp.where(narrow, 0, z)
    low, high = jnp.arcsinh(z - half), jnp.arcsinh(z + half)

    def integrand(u: Array) -> Array:
        return t_log_density(log_size(jnp.sinh(u)), x) + jnp.logaddexp(u, -u) - math.log(2)

    total = _log_integral(integrand, low, high - low)
    return jnp.where(narrow, t_log_density(log_z, x) + jnp.log(2 * half), total)


def _log_integral(log_integrand: Callable[[Array], Array], low: Array, width: Array) -> Array:
    """The log of the integral from ``low`` to ``low + width``, by Gauss-Legendre quadrature."""

    def add(total: Array, rule: Array) -> tuple[Array, None]:
        term = log_integrand(low + width * (1 + rule[0]) / 2)
        return jnp.logaddexp(total, term + jnp.log(rule[1] / 2)), None

    rules = jnp.asarray(np.transpose(np.polynomial.legendre.leggauss(96)), low.dtype)
    return lax.scan(add, jnp.full_like(low, -jnp.inf), rules)[0] + jnp.log(width)


def ep_log_density(log_z: Array, p: Array) -> Array:
    """The EP log density at ``exp(log_z)``, on the scale where the p-th absolute moment is one."""
    return -jnp.exp(p * log_z - jnp.log(p)) - jnp.log(p) / p - lax.lgamma(1 + 1 / p) - math.log(2)


def ep_log_mass(z: Array, half: Array, p: Array) -> Array:
    """The log probability of that law within ``half`` of ``z``.

    Each side of zero is integrated apart, and only until the density has fallen by ``exp(-30)``,
    so that neither the peak at ``p = 1`` nor the edge at a large ``p`` falls between two nodes.
    """
    low, across = jnp.maximum(jnp.abs(z) - half, 0), jnp.maximum(half - jnp.abs(z), 0)
    lows, widths = jnp.stack([low, 0 * low]), jnp.stack([2 * half - across, across])
    end = jnp.exp(jnp.logaddexp(p[None] * log_size(lows), jnp.log(30 * p[None])) / p[None])
    widths = jnp.minimum(widths, jnp.maximum(end - lows, jnp.finfo(z.dtype).eps * lows))
    peak = ep_log_density(jnp.array(-jnp.inf, z.dtype), p)
    sides = _log_integral(lambda t: -jnp.exp(p[None] * log_size(t)) / p[None], lows, widths)
    return peak + jnp.logaddexp(*sides)


def ep_information(p: Array) -> Array:
    """``(1 + 1/p) * trigamma(1 + 1/p)``, which is ``p ** 3`` times the information on ``p``."""
    y, w = 1 + 1 / p, 1 / (11 + 1 / p)
    tail = w + w**2 / 2 + w**3 * jnp.polyval(jnp.array(_TRIGAMMA, p.dtype), w**2)
    return y * (sum(1 / (y + j) ** 2 for j in range(10)) + tail)


def ep_log_prior(v: Array, name: str, k: int) -> Array:
    """The unnormalised density of ``v`` under a named prior, for ``k`` coefficients."""
    a = ep_information(v**-2)
    if name == "reference":
        return jnp.log(2 * jnp.sqrt(a))
    independence = jnp.log(2 * jnp.sqrt(a - 1) / v)
    if name == "independence":
        return independence
    return independence + k / 2 * (lax.lgamma(1 + v**2) + lax.lgamma(2 - v**2) - 2 * jnp.log(v))


def log_norm(r: Array, p: Array) -> Array:
    """The log of the p-norm of a vector, for any ``p`` from 1 up."""
    largest = lax.stop_gradient(jnp.max(jnp.abs(r), initial=jnp.finfo(r.dtype).tiny ** 0.5))
    # Rounding may put a ratio above one, which a huge p would turn into infinity.
    logs = log_size(r / largest)
    logs -= lax.stop_gradient(jnp.where(jnp.abs(r) == largest, logs, jnp.maximum(logs, 0)))
    return jnp.log(largest) + jnp.log(jnp.sum(jnp.exp(p * logs))) / p
