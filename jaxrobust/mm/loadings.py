"""How many observations, or clusters, decide a combination of an MM fit's coefficients.

The number is Satterthwaite's: one over the sum of their squared shares of its variance. That sum,
which models call the leverage, is a quartic form in the combination.
"""

import numpy as np

from jaxrobust.bootstrap.measure import independent_terms
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.arrays import Array, absolute, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.measure import RandomMeasure

_MAX_COEFFICIENTS, _MAX_PRODUCTS = 20, 2**24  # The second counts pairs of entries in all rows.

Moments = tuple[Array, Array, Array]
"""The map from a combination to a whitened direction, and the second and fourth moments there."""


def leverages(
    x: Array, u: Array, measure: RandomMeasure, mixing: Array
) -> tuple[Array, Moments | None]:
    """The leverage of each coefficient, and what gives that of any combination, unless it is large.

    ``x`` is whitened under the estimate's weights, ``u`` are its residuals in scales, and
    ``mixing`` takes whitened coefficients to the data's units.
    """
    (n, k), masses = x.shape, 1 if measure.masses is None else measure.masses
    x = x * ((bisquare.weight(u) * masses) ** 0.5)[:, None]
    own = (independent_terms(measure, variance_shares(x, mixing.T)) ** 2).sum(axis=0)
    if k > _MAX_COEFFICIENTS or n * k * (k + 1) // 2 > _MAX_PRODUCTS:
        return own, None
    terms = independent_terms(measure, products := _pairs(x))
    return own, (mixing, products.sum(axis=0), matmul(terms.T, terms))


def variance_shares(x: Array, directions: Array) -> Array:
    """Each weighted, whitened row's share in the variance along ``(m, k)`` directions."""
    with np.errstate(all="ignore"):
        squares = matmul(x, _shortened(directions).T) ** 2
        return squares / squares.sum(axis=0, keepdims=True)


def leverage_of(moments: Moments, combinations: Array) -> Array:
    """That of ``(m, k)`` combinations, after any batch axes of ``moments``. A constant has none."""
    (mixing, second, fourth), xp = moments, namespace(moments)
    i, j = np.triu_indices(combinations.shape[-1])
    combinations = xp.asarray(combinations.T, mixing.dtype)
    combinations = xp.broadcast_to(combinations, (*mixing.shape[:-2], *combinations.shape))
    with np.errstate(all="ignore"):
        pairs = _pairs(_shortened(matmul(mixing, combinations).swapaxes(-1, -2)))
        pairs = xp.where(xp.broadcast_to(i == j, pairs.shape), pairs, 2 * pairs)
        variances = (pairs * second[..., None, :]).sum(axis=-1)
        return xp.nan_to_num((matmul(pairs, fourth) * pairs).sum(axis=-1) / variances**2)


def _shortened(directions: Array) -> Array:
    """Rows whose powers stay in range."""
    return directions / absolute(directions).max(axis=-1, keepdims=True)


def _pairs(rows: Array) -> Array:
    """The product of each pair of entries in a row."""
    i, j = np.triu_indices(rows.shape[-1])
    return rows[..., i] * rows[..., j]
