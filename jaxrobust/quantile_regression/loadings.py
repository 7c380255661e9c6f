"""How many rows decide a coefficient or a fitted value.

A combination c'b of least-squares coefficients is a weighted sum of the responses, with the
loadings X (X'X)^-1 c. To first order a regression quantile loads on its rows in the same way, so
it acts as a quantile of the rows with positive loadings, less one of those with negative ones.
"""

import numpy as np

from jaxrobust.bootstrap.measure import by_cluster
from jaxrobust.core.design import Design
from jaxrobust_kernels.numerics.arrays import Array, anywhere, held, linalg, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.random.measure import RandomMeasure

# All three were chosen by simulation; bench/intervals.py measures the outcome.
_NEGLIGIBLE = 0.1  # A loading below this share of the typical one does not count its row.
_UNEVEN_CREDIT = 1.8  # Uneven loadings bound an interval from fewer effective rows than even ones.
_EVEN = 0.95  # The least ratio of effective to counted rows for loadings that are all alike.


def deciding_rows(
    design: Design, measure: RandomMeasure | None, combinations: Array
) -> tuple[Array, Array]:
    """The rows, or clusters, behind ``(m, k)`` combinations of the coefficients.

    Returns:
        Two ``(m, 2)`` arrays, for the rows that raise each combination and those that lower it:
        their effective number, and whether the combination is like an ordinary quantile of them.
    """
    directions = matmul(_to_basis(design), combinations.T)
    with np.errstate(all="ignore"):
        directions = directions / abs(directions).max(axis=0, keepdims=True)
    assert design.basis is not None
    return _count(design.basis, directions, *_by_row(measure))


def loading_moments(design: Design, measure: RandomMeasure) -> Array:
    """``(2k + 1, k)``: what ``least_rows`` needs, since a posterior does not keep its rows.

    The first k rows take a combination to a direction in the basis. The next k are the quadratic
    form of that direction's squared loadings, and the last is the linear form of their sum.
    """
    assert design.basis is not None
    return _moments(design.basis, _to_basis(design), *_by_row(measure))


def least_rows(moments: Array, combinations: Array) -> Array:
    """(Σa)²/Σa² for the loadings a of each of ``(m, k)`` combinations, on the host.

    For a fitted value that is one over its leverage. The side that has more of the loadings has at
    least so many effective rows or clusters.
    """
    k = moments.shape[1]
    to_basis, squares, sums = np.split(np.asarray(moments, np.float64), [k, 2 * k])
    directions = combinations @ to_basis.T
    return (directions @ sums[0]) ** 2 / (directions @ squares * directions).sum(axis=1)


def _to_basis(design: Design) -> Array:
    return design.coefficients(np.eye(len(design.mixing), dtype=design.mixing.dtype))


def _by_row(measure: RandomMeasure | None) -> tuple[Array | None, ...]:
    if measure is None:
        return (None,) * 3
    return held((measure.factors, measure.counts, measure.clusters))


def _loadings(
    basis: Array, directions: Array, factors: Array | None, counts: Array | None
) -> tuple[Array, Array]:
    """Those of one observation in each row, up to a factor; and the rows' counts."""
    xp, ones = namespace(basis, directions, factors, counts), np.ones(len(basis), basis.dtype)
    even = factors is None and counts is None
    factors, counts = (ones if a is None else a.astype(basis.dtype) for a in (factors, counts))
    if not even:
        gram = matmul(basis.T * (factors * counts / (factors * counts).sum())[None], basis)
        directions = matmul(linalg(xp).inv(gram), directions)
    return matmul(basis, directions) * (factors * (counts > 0))[:, None], counts


@anywhere()
def _moments(
    basis: Array,
    to_basis: Array,
    factors: Array | None,
    counts: Array | None,
    clusters: Array | None,
) -> Array:
    loadings, counts = _loadings(basis, np.eye(basis.shape[1], dtype=basis.dtype), factors, counts)
    totals = loadings * counts[:, None]
    if clusters is not None:
        loadings = totals = by_cluster(clusters, totals)
    squares = matmul(totals.T, loadings)
    size = squares.diagonal().mean()  # Entries then stay near one, however many rows there are.
    parts = to_basis, squares / size, totals.sum(axis=0)[None] / size**0.5
    return namespace(parts).concatenate(parts)


@anywhere()
def constant_of(design: Design, x: Array) -> Array:
    """The coefficients that fit one to each row of ``x``, which has no intercept; or else zeros."""
    assert design.basis is not None
    xp, (n, k) = namespace(design, x), design.basis.shape
    tolerance, ones = xp.finfo(design.basis.dtype).eps ** 0.5, np.ones(n, design.basis.dtype)
    coef = matmul(design.mixing, matmul(ones, design.basis) * k / (design.basis**2).sum())
    exact = (abs(matmul(x, coef) - 1) < tolerance).all()
    return xp.where(exact & (abs(coef) * xp.abs(x).max(axis=0) > tolerance), coef, 0)


@anywhere()
def _count(
    basis: Array,
    directions: Array,
    factors: Array | None,
    counts: Array | None,
    clusters: Array | None,
) -> tuple[Array, Array]:
    xp = namespace(basis, directions, factors, counts, clusters)
    loadings, observations = _loadings(basis, directions, factors, counts)
    loadings = loadings / xp.abs(loadings).max(axis=0, keepdims=True)

    def side(a: Array) -> tuple[Array, Array, Array]:
        copies = observations
        if clusters is not None:
            a = by_cluster(clusters, a * copies[:, None])
            copies = np.ones(len(a), basis.dtype)
        first, second, third = (matmul(copies, b) for b in (a, a * a, a * a * a))
        counted = matmul(copies, (a > _NEGLIGIBLE * (third / second)[None]).astype(a.dtype))
        return second, first**2 / second, counted

    sides = zip(side(xp.maximum(loadings, 0)), side(xp.maximum(-loadings, 0)), strict=True)
    variance, effective, counted = (xp.stack(pair, axis=-1) for pair in sides)
    share = variance / variance.max(axis=-1, keepdims=True)
    # The side with less of the variance matters less, in proportion.
    rows = xp.minimum(counted, _UNEVEN_CREDIT * effective) / share
    alone = (share == 1) & (share.min(axis=-1, keepdims=True) < 0.5)
    return xp.where(share > 1e-6, rows, xp.inf), alone & (effective > _EVEN * counted)
