"""The default statistics of a predictive check. None needs the errors to have moments."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import noise
from jaxrobust.diagnostics.replicates import Block, replicator
from jaxrobust.diagnostics.rows import FittedRows, has_law
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul

ADVICE = {
    "skewness": "transform the response, or fit quantiles",
    "tails": "try another family",
    "largest": "look at the outliers, and use StudentT errors if you do not yet",
    "spread": "give a likelihood fit predictors of the scale, transform y, or fit quantiles",
    "curvature": "add a spline or an interaction",
    "below": "add a spline or an interaction",
}
_SHARES = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
_CLIP = 2.5  # Scales, beyond which a residual counts no more in a correlation.
_THIRDS = "low", "middle", "high"
_ON_THE_FIT = 1e-5  # Scales. A row so near a fitted quantile may count on either side.
_TINY = 1e-25


class Statistics(NamedTuple):
    """Names, and what gives a block's observed and replicated values, each ``(block, names)``."""

    labels: list[str]
    measure: Callable[[Block], tuple[Array, Array]]


def of_errors(
    key: jax.Array, posterior: Posterior, rows: FittedRows, along: dict[str, Array]
) -> Statistics:
    """The shape of the standardised residuals, and how they change along each variable.

    An MM fit's rejected rows are left out, and so are its tails, which resampling only repeats.
    """
    xp, parametric = namespace(rows), has_law(posterior)
    kept = xp.ones(len(rows.y), bool) if parametric else rows.kept()
    places = xp.round(xp.asarray(_SHARES) * (kept.sum() - 1)).astype("int32")
    mask = kept.astype(rows.y.dtype)
    linear, quadratic = _polynomials(_midranks(along, rows), mask)
    replicate = replicator(key, posterior, rows)

    def values(z: Array) -> Array:
        ordered = xp.sort(z if parametric else xp.where(kept[None], z, np.inf), axis=1)
        far_low, low, first, median, third, high, far_high = ordered[:, places].T
        shape = [(high + low - 2 * median) / xp.maximum(high - low, _TINY)]
        if parametric:
            shape.append((far_high - far_low) / xp.maximum(third - first, _TINY))
            shape.append(xp.maximum(ordered[:, -1], -ordered[:, 0]))
        clipped = xp.clip(z, -_CLIP, _CLIP)
        trends = _correlations(abs(clipped), linear, mask), _correlations(clipped, quadratic, mask)
        return xp.concatenate([xp.stack(shape, axis=1), *trends], axis=1)

    def measure(block: Block) -> tuple[Array, Array]:
        new = replicate(block)
        return values(new.standardised(rows.y[None])), values(new.standardised(new.y))

    trends = [f"{kind}[{name}]" for kind in ("spread", "curvature") for name in along]
    return Statistics(["skewness", *("tails", "largest") * parametric, *trends], measure)


def of_quantiles(
    key: jax.Array, posterior: Posterior, rows: FittedRows, along: dict[str, Array]
) -> Statistics:
    """The share of rows below each fitted quantile, in thirds of the first variable's order.

    Curvature is that of the number of fitted quantiles that a row lies above. In a replicate, each
    row lies below a quantile with its level as the chance.
    """
    xp, n, dtype = namespace(rows), len(rows.y), rows.y.dtype
    levels, parts = xp.asarray(posterior.model.levels, dtype), [""]
    ranks, mask = _midranks(along, rows), xp.ones(n, dtype)
    members, (_, quadratic) = mask[None], _polynomials(ranks, mask)
    if along:
        thirds = xp.floor(len(_THIRDS) * ranks[:1])
        members = (thirds == np.arange(len(_THIRDS))[:, None]).astype(dtype)
        parts = [f", {third} {next(iter(along))}" for third in _THIRDS]
    sizes = members.sum(axis=1)[None]
    margins = _ON_THE_FIT * rows.scales(rows.centre) + 4 * rows.rounding_errors()

    def shares(below: Array) -> Array:
        return matmul(below.astype(dtype), members.T) / sizes

    def measure(block: Block) -> tuple[Array, Array]:
        u = noise.draw(key, block.numbers, "uniform", block.draws["coef"][:, 0, 0], n)
        observed, replicated = [], []
        depth = new_depth = xp.zeros((), dtype)
        for j in range(len(levels)):
            raw = rows.y[None] - rows.fitted({"coef": block.draws["coef"][:, j]})
            below, not_above = raw < -margins[j, None], raw <= margins[j, None]
            observed.append(xp.clip(levels[j], shares(below), shares(not_above)))
            replicated.append(shares(new := u < levels[j]))
            depth, new_depth = depth + xp.clip(levels[j], below, not_above), new_depth + new
        observed.append(-_correlations(depth, quadratic, mask))
        replicated.append(-_correlations(new_depth, quadratic, mask))
        return xp.concatenate(observed, axis=1), xp.concatenate(replicated, axis=1)

    names = posterior.variables()["coef"].axes[0].labels or range(len(levels))
    labels = [f"below[{name}{part}]" for name in names for part in parts]
    return Statistics(labels + [f"curvature[{name}]" for name in along], measure)


def _correlations(values: Array, scores: Array, mask: Array) -> Array:
    """``(replicates, variables)``, over the kept rows."""
    xp, centred = namespace(values, mask), values - matmul(values, mask / mask.sum())[:, None]
    sizes = xp.sqrt(matmul(centred * centred, mask))
    return matmul(centred, scores.T) / xp.maximum(sizes, _TINY)[:, None]


def _midranks(along: dict[str, Array], rows: FittedRows) -> Array:
    """``(variables, rows)`` places between 0 and 1, which ties share."""
    xp, n = namespace(rows), len(rows.y)

    def ranks(values: Array) -> Array:
        own = namespace(values)  # Host data are ranked with all their digits.
        ordered = own.sort(values)
        first, last = (own.searchsorted(ordered, values, side) for side in ("left", "right"))
        return (first + last) / (2 * n)

    return xp.asarray([ranks(a) for a in along.values()], rows.y.dtype).reshape(len(along), n)


def _polynomials(ranks: Array, mask: Array) -> tuple[Array, Array]:
    """Orthonormal ones of degree 1 and 2 over the kept rows; NaN if too few values differ."""
    xp = namespace(ranks, mask)

    def unit(values: Array, lower: Array | None = None) -> Array:
        values = (values - matmul(values, mask / mask.sum())[:, None]) * mask[None]
        before = (values**2).sum(axis=1, keepdims=True)
        if lower is not None:
            values = values - lower * (values * lower).sum(axis=1, keepdims=True)
        square = (values**2).sum(axis=1, keepdims=True)
        return values / xp.sqrt(xp.where(square > 1e-6 * before + 1e-9, square, np.nan))

    linear = unit(ranks)
    return linear, unit((ranks - 0.5) ** 2, linear)
