"""The law of the independence proposals. It works in NumPy and in JAX, on one point in each column.

A position is the image of a nearly standard normal ``z`` under three maps:

1. An affine one gives its *coordinates*.
2. The coefficients are multiplied by the scale, because their spread follows it.
3. The shape goes through a piecewise linear function, because its posterior may be skewed, or
   pile up against a bound.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.target import Target

KNOTS = np.linspace(-4, 4, 13)
"""The coordinates of the shape at which its map bends."""

# Of the spherical components, in standard deviations of a normal point's log radius.
_LOG_SCALES = np.array([-1.0, 0.0, 1.0, 2.5])
_STRETCH = 3.5
# The t law, the spherical components, and then all the stretched ones together.
_FIRST_SHARES = 0.04, 0.05, 0.6, 0.18, 0.05, 0.08
_LEAST_SHARES = 0.04, 0.0, 0.0, 0.05, 0.03, 0.05


def _shares(table: tuple[float, ...], num_stretched: int) -> Array:
    return np.array([*table[:-1], *[table[-1] / num_stretched] * num_stretched])


class Chart(NamedTuple):
    """The maps between coordinates and positions. ``logits`` are the shape's at the ``KNOTS``."""

    logits: Array

    def positions(self, coordinates: Array, target: Target) -> tuple[Array, Array]:
        """With the log of the Jacobian."""
        return _mapped(coordinates, target, 1, KNOTS, self.logits)

    def coordinates(self, positions: Array, target: Target) -> tuple[Array, Array]:
        """With the log of the Jacobian."""
        return _mapped(positions, target, -1, self.logits, KNOTS)


def _mapped(
    a: Array, target: Target, sign: int, knots: Array, images: Array
) -> tuple[Array, Array]:
    xp, k = namespace(a, knots, images), len(target.w)
    rows, log_jacobian = np.arange(len(a))[:, None], xp.zeros_like(a[0])
    if target.law != "ep":
        log_scale = sign * a[k + len(target.z)]
        a, log_jacobian = xp.where(rows < k, a * xp.exp(log_scale)[None], a), k * log_scale
    if target.free:
        knots, images = (xp.asarray(b, a.dtype) for b in (knots, images))
        piece = sum((a[-1] > knots[j]).astype(np.int32) for j in range(1, len(KNOTS) - 1))
        slope = (xp.diff(images) / xp.diff(knots))[piece]
        image = images[piece] + slope * (a[-1] - knots[piece])
        a, log_jacobian = xp.where(rows == len(a) - 1, image[None], a), log_jacobian + xp.log(slope)
    return a, log_jacobian


class Mixture(NamedTuple):
    """The law of ``z``, all of whose components are centred on zero.

    The first is a t law with two degrees of freedom, whose tails are heavier than the posterior's.
    Spherical normal laws of several scales follow, and then standard normal laws that are each
    stretched along a direction in which the posterior may have a long tail.

    Attributes:
        shares: The probability of each component.
        directions: Unit vectors or zeros, in columns.
    """

    shares: Array
    directions: Array

    @classmethod
    def along(cls, directions: Array) -> "Mixture":
        """With cautious shares."""
        shares = _shares(_FIRST_SHARES, directions.shape[1])
        return cls(namespace(directions).asarray(shares, directions.dtype), directions)

    @property
    def _log_scales(self) -> list[float]:
        return (_LOG_SCALES / math.sqrt(2 * len(self.directions))).tolist()

    def draw(self, normals: Array, uniforms: Array) -> Array:
        """From ``(d, count)`` normal and ``(2, count)`` uniform variables."""
        xp, first = namespace(self, normals), 1 + len(_LOG_SCALES)
        ends = xp.cumsum(self.shares)
        chosen: Any = sum((uniforms[0] > ends[j]).astype(np.int32) for j in range(len(ends) - 1))
        scales = xp.asarray(np.exp([0, *self._log_scales, 0]), normals.dtype)
        scales = xp.where(chosen, scales[xp.minimum(chosen, first)], (-xp.log(uniforms[1])) ** -0.5)
        stretched = chosen[None] == np.arange(first, len(ends))[:, None]
        lengths = xp.where(stretched, (_STRETCH - 1) * matmul(self.directions.T, normals), 0)
        return scales[None] * normals + matmul(self.directions, lengths)

    def _log_parts(self, z: Array) -> list[Array]:
        """Each component's share times its density, over the standard normal density at zero."""
        xp, d = namespace(self, z), len(z)
        half_square = matmul(xp.full(d, 0.5, z.dtype), z**2)
        lengths, real = matmul(self.directions.T, z), xp.any(self.directions, axis=0)
        stretched = (1 - _STRETCH**-2) / 2 * lengths**2 - math.log(_STRETCH) * real[:, None]
        logs = [
            math.lgamma(1 + d / 2) - (1 + d / 2) * xp.log(1 + half_square),
            *(-d * a - half_square * math.exp(-2 * a) for a in self._log_scales),
            *(a - half_square for a in stretched),
        ]
        return [a + b for a, b in zip(logs, xp.log(self.shares), strict=True)]

    def log_density(self, z: Array) -> Array:
        """Over the standard normal density at zero."""
        xp, parts = namespace(self, z), self._log_parts(z)
        top = functools.reduce(xp.maximum, parts)
        return top + xp.log(sum(xp.exp(a - top) for a in parts))

    def reweighted(self, z: Array, weights: Array) -> "Mixture":
        """The shares after a step of EM on a weighted sample. The wide components keep some."""
        xp = namespace(self, z)
        fitted = matmul(xp.exp(xp.stack(self._log_parts(z)) - self.log_density(z)[None]), weights)
        least = _shares(_LEAST_SHARES, self.directions.shape[1]).astype(fitted.dtype)
        return self._replace(shares=least + (1 - least.sum()) * fitted / fitted.sum())


class Proposal(NamedTuple):
    """The coordinates are ``centre + factor @ z``, and ``inverse`` is that of the factor."""

    mixture: Mixture
    centre: Array
    factor: Array
    inverse: Array
    chart: Chart

    def positions(self, z: Array, target: Target) -> tuple[Array, Array]:
        """With the log of the Jacobian, up to a constant."""
        return self.chart.positions(self.centre[:, None] + matmul(self.factor, z), target)

    def standardised(self, positions: Array, target: Target) -> tuple[Array, Array]:
        """The inverse of ``positions``."""
        coordinates, log_jacobian = self.chart.coordinates(positions, target)
        return matmul(self.inverse, coordinates - self.centre[:, None]), log_jacobian
