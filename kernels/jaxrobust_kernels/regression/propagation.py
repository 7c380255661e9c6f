"""Approximate the posterior under priors on the coefficients, by expectation propagation.

Without them, the whitened coefficients are taken as standard multivariate t. Each prior is replaced
by a normal *site* that gives its variable the right median and quartiles. Those come from a
histogram of the prior times its *cavity*: the likelihood with all the other sites.

Priors that dispute the data together can make a second mode, in which they all hold and the errors
are far larger. So the search starts from several scales. Its result only conditions the problem and
shapes proposals; the target stays exact.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust_kernels.numerics.arrays import (
    Array,
    absolute,
    anywhere,
    each,
    iterate,
    linalg,
    namespace,
)
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression.priors import Histograms, Laws

GRID = np.sinh(np.linspace(-10, 10, 128))
"""Nodes for a law of location zero and scale one, whatever its tails."""

_NORMAL_IQR = 1.349
_WEAKEST = 1e3  # The largest variance of a site, over its cavity's.
_MAX_STEPS, _SETTLED, _DAMPING = 60, 0.03, 0.3
_EVEN_SHARE = 0.02  # Of a proposal, spread over all its cells so that none is missed.
# A histogram is irregular if a cell with this much mass has so many times the density of a t law.
_LEAST_MASS, _MOST_RATIO, _REFERENCE_DF = 1e-4, 2.0, 3
_CONFLICT = 0.01  # The share of a prior beyond the posterior, below which the two conflict.
# Powers of the growth at which all priors hold. If the first two starts meet, so would the others.
_START_POWERS = 0, 1, 1 / 3, 2 / 3
_LEAST_GAP = 0.5  # Between the log growths of two modes, beyond two standard deviations.


class _State(NamedTuple):
    """The sites' means and variances, the tilted laws' medians and widths, and the errors' growth.

    That last is the factor by which the priors' pull inflates the variance of the errors.
    """

    means: Array
    variances: Array
    medians: Array
    widths: Array
    growth: Array


class Approximation(NamedTuple):
    """A posterior of the coefficients, and of the variables that have priors.

    Attributes:
        mean: ``(k,)``.
        growth: The factor in the variance of the errors.
        factor: ``(k, k)``: a root of the precision, times that of ``growth``. Its last rows span
            the changes that move no variable.
        log_mass: By Laplace's method.
        widths: Roughly the variables' standard deviations. The rest is as in ``CoefPrior``.
    """

    mean: Array
    growth: Array
    factor: Array
    log_mass: Array
    widths: Array
    posteriors: Histograms
    priors: Histograms
    centre: Array
    reach: Array
    irregular: Array


def _histograms(edges: Array, logs: Array, even_share: float = 0.0) -> Histograms:
    """From the log densities in the middle of the cells."""
    xp = namespace(edges, logs)
    real = xp.diff(edges) > 0
    logs = xp.where(real, xp.maximum(logs + xp.log(xp.diff(edges)), -1e30), -np.inf)
    masses = xp.exp(logs - logs.max(axis=1, keepdims=True))
    masses = masses + real * (even_share * masses.mean(axis=1, keepdims=True))
    cdf = xp.pad(xp.cumsum(masses, axis=1), ((0, 0), (1, 0)))
    return Histograms(edges, cdf / cdf[:, -1:])


def _is_irregular(found: Histograms, medians: Array, widths: Array) -> Array:
    xp = namespace(found)
    edges, masses = (found.edges - medians[:, None]) / widths[:, None], xp.diff(found.cdf)
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    reference = 0.37 * (1 + middles**2 / _REFERENCE_DF) ** (-(_REFERENCE_DF + 1) / 2)
    excess = xp.maximum(masses - _MOST_RATIO * reference * xp.diff(edges), 0)
    return (excess.sum(axis=1) > _LEAST_MASS).any()


@anywhere("heavy")
def approximate(
    laws: Laws, nodes: Array, reading: Array, df: Array, heavy: bool
) -> tuple[Approximation, Approximation]:
    """The best mode and its rival, which is itself if there is none.

    The variables are ``reading @ coefficients``.

    Args:
        laws: Their priors.
        nodes: ``(m, count)`` values that resolve each prior.
        reading: ``(m, k)``, with rows of length one.
        df: Of the likelihood.
        heavy: Whether the errors may have heavy tails, and so set aside rows that a prior disputes.
    """
    xp = namespace(laws, reading, df)
    centres = xp.clip(xp.median(nodes, axis=1), laws.low, laws.high)
    distance = matmul(centres, linalg(xp).inv(linalg(xp).qr(reading.T, mode="r")))
    most = xp.fmin(1 + (distance**2).sum() / df, 1e24)

    def from_starts(count: int | None) -> tuple[Approximation, Any, Array]:
        growths = most ** xp.asarray(_START_POWERS[:count], reading.dtype)
        found = each(lambda growth: _from(growth, laws, nodes, reading, df, heavy), growths)
        best = found.log_mass.argmax()
        gaps = absolute(xp.log(found.growth / found.growth[best]))
        return found, best, gaps > _LEAST_GAP + 2 * (2 / df) ** 0.5

    found, best, apart = from_starts(2 if xp is np else None)
    if xp is np and apart.any():
        found, best, apart = from_starts(None)
    rival = xp.where(apart.any(), xp.where(apart, found.log_mass, -np.inf).argmax(), best)
    first, second = (jax.tree.map(lambda a, i=i: a[i], found) for i in (best, rival))
    return first._replace(irregular=first.irregular | apart.any()), second


def _from(
    growth: Array, laws: Laws, nodes: Array, reading: Array, df: Array, heavy: bool
) -> Approximation:
    """The fixed point that is reached from errors of this ``growth``."""
    xp, dtype = namespace(growth, laws, reading, df), reading.dtype
    (m, k), eps = reading.shape, float(np.finfo(dtype).eps)
    correlation, grid = matmul(reading, reading.T), GRID.astype(dtype)[None]

    def combined(state: _State) -> tuple[Array, Array, Array]:
        """The coefficients' mean, and the cavities' means and variances."""
        inverse = linalg(xp).inv(state.growth * correlation + xp.diag(state.variances))
        pulls, diagonal = matmul(inverse, state.means), xp.diagonal(inverse)
        variances = xp.maximum(1 / diagonal - state.variances, eps * (1 + state.variances))
        return state.growth * matmul(pulls, reading), state.means - pulls / diagonal, variances

    def tilted(state: _State, centre: Array, variances: Array) -> tuple[Array, Array, Array, Array]:
        """Edges, the log densities of the priors and of the cavities, and the cavities' reach."""
        reach = xp.sqrt(
            xp.maximum(
                df * variances - (state.medians - centre) ** 2, df * variances / state.growth
            )
        )
        pairs = (centre, variances**0.5), (state.medians, state.widths)
        edges = xp.concatenate([nodes, *(a[:, None] + b[:, None] * grid for a, b in pairs)], axis=1)
        edges = xp.sort(xp.clip(edges, laws.low[:, None], laws.high[:, None]), axis=1)
        middles = edges[:, 1:] / 2 + edges[:, :-1] / 2
        distances = xp.minimum(absolute(middles - centre[:, None]) / reach[:, None], 1e15)
        return edges, laws.log_densities(middles), -(df + 1) / 2 * xp.log1p(distances**2), reach

    def step(old: _State) -> tuple[_State, Array]:
        _, centre, cavity = combined(old)
        edges, prior, likelihood, _ = tilted(old, centre, cavity)
        first, medians, third = map(
            _histograms(edges, prior + likelihood).quantile, (0.25, 0.5, 0.75)
        )
        widths = xp.maximum((third - first) / _NORMAL_IQR, 16 * eps * (1 + absolute(medians)))
        variances = 1 / xp.maximum(1 / widths**2 - 1 / cavity, 1 / (_WEAKEST * cavity))
        variances = variances ** (1 - _DAMPING) * old.variances**_DAMPING
        means = medians + variances * (medians - centre) / cavity
        new = _State(means, variances, medians, widths, old.growth)
        growth = 1 + (combined(new)[0] ** 2).sum() / df
        ratios = xp.concatenate([widths / old.widths, (growth / old.growth)[None]])
        rest = xp.log(variances / old.variances) * widths**2 / variances
        changes = xp.concatenate([(medians - old.medians) / widths, xp.log(ratios), rest])
        return new._replace(growth=growth), ~(absolute(changes).max() > _SETTLED)

    ones = xp.ones(m, dtype)
    first = _State(0 * ones, _WEAKEST * growth * ones, 0 * ones, growth**0.5 * ones, growth)
    state = iterate(xp, step, first, _MAX_STEPS)
    mean, centre, cavity = combined(state)
    edges, prior, likelihood, reach = tilted(state, centre, cavity)
    irregular = _is_irregular(_histograms(edges, prior + likelihood), state.medians, state.widths)
    if heavy:
        shares = _histograms(edges, prior).cdf
        below = xp.where(edges <= state.medians[:, None], shares, 0).max(axis=1)
        irregular |= (xp.minimum(below, 1 - below) < _CONFLICT).any()
    # Householder's method keeps its digits if the longest rows come first.
    order = xp.argsort(state.variances)
    sites = reading[order] * xp.sqrt(state.growth / state.variances[order])[:, None]
    factor = linalg(xp).qr(xp.concatenate([sites, xp.eye(k, dtype=dtype)]), mode="r")
    log_mass = laws.log_densities(state.medians[:, None]).sum() - df / 2 * xp.log(state.growth)
    log_mass -= xp.log(absolute(xp.diagonal(factor))).sum()
    # Positive diagonals make the axes of all modes correspond.
    rotation, r = linalg(xp).qr(matmul(reading, linalg(xp).inv(factor)).T, mode="complete")
    signs = xp.where(xp.pad(xp.diagonal(r), (0, k - m)) < 0, -1, 1).astype(dtype)
    return Approximation(
        mean,
        state.growth,
        matmul(rotation.T * signs[:, None], factor),
        xp.nan_to_num(log_mass, nan=-1e30, neginf=-1e30),
        state.widths,
        _histograms(edges, prior + likelihood, _EVEN_SHARE),
        _histograms(edges, prior, _EVEN_SHARE),
        centre,
        reach,
        irregular,
    )
