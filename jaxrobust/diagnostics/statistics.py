"""The default statistics of a predictive check. None needs the errors to have moments."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import noise
from jaxrobust.diagnostics.replicates import Block, replicator
from jaxrobust.diagnostics.rows import FittedRows, has_law
from jaxrobust.diagnostics.sampling import Sampling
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
_DECILES = np.array([0.1, 0.5, 0.9])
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
    linear, quadratic = _polynomials(_midranks(along, xp.ones_like(mask)), mask)
    replicate = replicator(key, posterior, rows)

    def values(z: Array) -> Array:
        ordered = xp.sort(z if parametric else xp.where(kept[None], z, np.inf), axis=1)
        far_low, low, first, median, third, high, far_high = ordered[:, places].T
        shape = [_skewness(low, median, high)]
        if parametric:
            shape.append((far_high - far_low) / xp.maximum(third - first, _TINY))
            shape.append(xp.maximum(ordered[:, -1], -ordered[:, 0]))
        return xp.hstack([xp.stack(shape, axis=1), _trends(z, linear, quadratic, mask)])

    def measure(block: Block) -> tuple[Array, Array]:
        new = replicate(block)
        return values(new.standardised(rows.y[None])), values(new.standardised(new.y))

    return Statistics(_labels(along, *("tails", "largest") * parametric), measure)


def of_sampled_errors(
    key: jax.Array, rows: FittedRows, along: dict[str, Array], sampling: Sampling
) -> Statistics:
    """Those of an MM fit, weighted by the rows' masses and replicated by the wild bootstrap."""
    xp, masses = namespace(rows), sampling.masses * rows.kept()
    linear, quadratic = _polynomials(_midranks(along, sampling.masses), masses)
    deciles = xp.asarray(_DECILES, masses.dtype)[:, None, None] * masses.sum()

    def measure(block: Block) -> tuple[Array, Array]:
        z = (rows.y[None] - rows.fitted(block.draws)) / rows.scales(block.draws)
        order = xp.argsort(mirrored := xp.hstack([z, -z]), axis=1)
        ordered = xp.take_along_axis(mirrored, order, axis=1)

        def values(signs: Array) -> Array:
            # A negative sign moves a row's mass to the mirror image of its residual.
            moved = xp.hstack([masses[None] * (1 + side * signs) / 2 for side in (1, -1)])
            reached = xp.take_along_axis(moved, order, axis=1).cumsum(axis=1)[None] >= deciles
            found = xp.take_along_axis(ordered, reached.argmax(axis=2).T, axis=1)
            trends = _trends(z, linear, quadratic, masses, signs)
            return xp.hstack([_skewness(*found.T)[:, None], trends])

        return values(xp.ones_like(z)), values(sampling.signs(key, block))

    return Statistics(_labels(along), measure)


def _labels(along: dict[str, Array], *shape: str) -> list[str]:
    trends = [f"{kind}[{name}]" for kind in ("spread", "curvature") for name in along]
    return ["skewness", *shape, *trends]


def _skewness(low: Array, median: Array, high: Array) -> Array:
    return (high + low - 2 * median) / namespace(low).maximum(high - low, _TINY)


def _trends(
    z: Array, linear: Array, quadratic: Array, masses: Array, signs: Array | float = 1.0
) -> Array:
    """The spread along each variable, and then the curvature."""
    xp = namespace(z)
    clipped = xp.clip(z, -_CLIP, _CLIP)
    pairs = (abs(clipped), linear), (clipped, quadratic)
    return xp.hstack([_correlations(*pair, masses, signs) for pair in pairs])


def of_quantiles(
    key: jax.Array,
    posterior: Posterior,
    rows: FittedRows,
    along: dict[str, Array],
    sampling: Sampling | None,
) -> Statistics:
    """The share of rows below each fitted quantile, in thirds of the first variable's order.

    Curvature is that of the number of fitted quantiles that a row lies above. In a replicate, each
    row lies below a quantile with its level as the chance; or any ``sampling`` gives the signs.
    """
    xp, n, dtype = namespace(rows), len(rows.y), rows.y.dtype
    levels, parts = xp.asarray(posterior.model.levels, dtype), [""]
    masses = xp.ones(n, dtype) if sampling is None else sampling.masses
    ranks = _midranks(along, masses)
    members, (_, quadratic) = masses[None], _polynomials(ranks, masses)
    if along:
        thirds = xp.floor(len(_THIRDS) * ranks[:1])
        members = (thirds == np.arange(len(_THIRDS))[:, None]) * masses[None]
        parts = [f", {third} {next(iter(along))}" for third in _THIRDS]
    sizes = members.sum(axis=1)[None]
    margins = _ON_THE_FIT * rows.scales(rows.centre) + 4 * rows.rounding_errors()

    def shares(below: Array) -> Array:
        return matmul(below.astype(dtype), members.T) / sizes

    def measure(block: Block) -> tuple[Array, Array]:
        if sampling is None:
            u = noise.draw(key, block.numbers, "uniform", block.draws["coef"][:, 0, 0], n)
        signs = 1.0 if sampling is None else sampling.signs(key, block)
        observed, replicated = [], []
        depth = new_depth = xp.zeros((), dtype)
        for j in range(len(levels)):
            raw = rows.y[None] - rows.fitted({"coef": block.draws["coef"][:, j]})
            below, not_above = raw < -margins[j, None], raw <= margins[j, None]
            observed.append(xp.clip(levels[j], shares(below), shares(not_above)))
            depth = depth + (own := xp.clip(levels[j], below, not_above))
            if sampling is None:
                replicated.append(shares(new := u < levels[j]))
                new_depth = new_depth + new
            else:
                replicated.append(shares(levels[j] + signs * (own - levels[j])))
                new_depth = depth
        observed.append(-_correlations(depth, quadratic, masses))
        replicated.append(-_correlations(new_depth, quadratic, masses, signs))
        return xp.concatenate(observed, axis=1), xp.concatenate(replicated, axis=1)

    names = posterior.variables()["coef"].axes[0].labels or range(len(levels))
    labels = [f"below[{name}{part}]" for name in names for part in parts]
    return Statistics(labels + [f"curvature[{name}]" for name in along], measure)


def _correlations(values: Array, scores: Array, masses: Array, signs: Array | float = 1.0) -> Array:
    """``(replicates, variables)``, where each row's term has its sign."""
    xp = namespace(values, masses)
    centred = values - matmul(values, masses / masses.sum())[:, None]
    sizes = xp.sqrt(matmul(centred * centred, masses))
    return matmul(signs * centred, scores.T) / xp.maximum(sizes, _TINY)[:, None]


def _midranks(along: dict[str, Array], masses: Array) -> Array:
    """``(variables, rows)`` places between 0 and 1, which ties share."""
    xp = namespace(masses)

    def ranks(values: Array) -> Array:
        own = namespace(values)  # Host data are ranked with all their digits.
        ordered = values[order := own.argsort(values)]
        first, last = (own.searchsorted(ordered, values, side) for side in ("left", "right"))
        before = xp.pad(masses[order].cumsum(), (1, 0))
        return (before[first] + before[last]) / (2 * before[-1])

    places = xp.asarray([ranks(a) for a in along.values()], masses.dtype)
    return places.reshape(len(along), len(masses))


def _polynomials(ranks: Array, masses: Array) -> tuple[Array, Array]:
    """Orthonormal ones of degree 1 and 2, times the masses; NaN if too few values differ."""
    xp = namespace(ranks, masses)

    def unit(values: Array, lower: Array | None = None) -> Array:
        values = values - matmul(values, masses / masses.sum())[:, None]
        before = matmul(values**2, masses)
        if lower is not None:
            values = values - lower * matmul(values * lower, masses)[:, None]
        square = matmul(values**2, masses)
        return values / xp.sqrt(xp.where(square > 1e-6 * before + 1e-9, square, np.nan))[:, None]

    linear = unit(ranks)
    return linear * masses[None], unit((ranks - 0.5) ** 2, linear) * masses[None]
