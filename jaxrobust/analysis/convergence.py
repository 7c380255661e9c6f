"""Rank-normalised R-hat and effective sample sizes.

The methods are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), and for nested
R-hat of Margossian, Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman (2024).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.core import checks
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import (
    Array,
    Flag,
    anywhere,
    each,
    namespace,
    running_max,
    special,
)
from jaxrobust_kernels.regression import NUM_SUPERCHAINS

MAX_RHAT = 1.05
MIN_ESS = 40
_MANY_CHAINS = 32
_FEW_DRAWS = 200


@any_mode
@by_way_of_host
def rhat(draws: Any) -> Array:
    """Split R-hat of ``(chain, draw, ...)`` draws: the larger of that of the bulk and the tails."""
    return _report("rhat", draws)


@any_mode
@by_way_of_host
def ess_bulk(draws: Any) -> Array:
    """The effective number of ``(chain, draw, ...)`` draws, for centres such as the median."""
    return _report("ess_bulk", draws)


@any_mode
@by_way_of_host
def ess_tail(draws: Any) -> Array:
    """The effective number of ``(chain, draw, ...)`` draws, for the 5% and 95% quantiles."""
    return _report("ess_tail", draws)


@any_mode
@by_way_of_host
def nested_rhat(draws: Any, num_superchains: int = NUM_SUPERCHAINS) -> Array:
    """Nested R-hat of ``(chain, draw, ...)`` draws, which suits many short chains.

    Chains whose numbers agree modulo ``num_superchains`` must have started at the same point, as
    those of ``sample_regression`` do for the default. Chains past the last full round are left out.
    """
    groups = checks.positive_integer("num_superchains", num_superchains, 2)
    return _report("nested_rhat", draws, groups)


def _report(name: str, draws: Any, groups: int = 0) -> Array:
    draws = checks.numbers("draws", draws)
    if draws.ndim < 2 or draws.size == 0:
        raise ValueError(f"draws must have shape (chain, draw, ...), not {draws.shape}.")
    if len(draws) < 2 * groups:
        raise ValueError(
            f"{groups} superchains need at least {2 * groups} chains, not {len(draws)}."
        )
    chains = namespace(draws).moveaxis(draws * 1.0, (0, 1), (-2, -1))
    return _pick(chains, (name,), groups)[name]


def describe(chains: Array) -> dict[str, Array]:
    """The diagnostics for a table, over the last two axes of ``chains``."""
    nested = ("nested_rhat",) * (chains.shape[-2] >= _MANY_CHAINS)
    return _pick(chains, ("rhat", "ess_bulk", "ess_tail", *nested), NUM_SUPERCHAINS)


def have_mixed(chains: Array) -> Flag:
    """Whether the chains of all of the ``(quantity, chain, draw)`` agree."""
    _, num_chains, num_draws = chains.shape
    # A thousand draws, and a hundred from each chain, decide it as well as all would.
    thinned = chains[..., :: max(1, num_draws // max(100, 1000 // num_chains))]
    if num_chains >= _MANY_CHAINS and num_draws < _FEW_DRAWS:
        # A small superchain's mean is noisy even in equilibrium.
        limit = math.sqrt(MAX_RHAT**2 + 4 * NUM_SUPERCHAINS / (num_chains * min(num_draws, 8)))
        return (_pick(thinned, ("nested_rhat",), NUM_SUPERCHAINS)["nested_rhat"] <= limit).all()
    found = _pick(thinned, ("rhat", "ess_bulk"), 0)
    return ((found["rhat"] <= MAX_RHAT) & (found["ess_bulk"] >= MIN_ESS)).all()


@anywhere("names", "groups")
def _pick(chains: Array, names: tuple[str, ...], groups: int) -> dict[str, Array]:
    xp = namespace(chains)

    def one(chains: Array) -> dict[str, Array]:
        size = chains.shape[1] // 2
        halves = xp.stack([chains[:, :size], chains[:, -size:]], 1) if size else chains[:, None]
        bulk = functools.cache(lambda: _normal_scores(halves))
        folded = functools.cache(lambda: _normal_scores(xp.abs(halves - xp.median(halves))))
        recipes: dict[str, Callable[[], Array]] = {
            "rhat": lambda: xp.maximum(_rhat(bulk()), _rhat(folded())),
            "nested_rhat": lambda: xp.maximum(_nested(bulk(), groups), _nested(folded(), groups)),
            "ess_bulk": lambda: _ess(bulk()),
            "ess_tail": lambda: xp.minimum(
                *(_ess(halves <= xp.quantile(chains, share)) for share in (0.05, 0.95))
            ),
        }
        found = {n: recipes[n]() if size > 1 or n == "nested_rhat" else xp.nan for n in names}
        broken = xp.isnan(chains).any()
        return {n: xp.where(broken, xp.nan, a).astype(chains.dtype) for n, a in found.items()}

    found = each(one, chains.reshape(-1, *chains.shape[-2:]))
    return {name: a.reshape(chains.shape[:-2]) for name, a in found.items()}


def _normal_scores(values: Array) -> Array:
    """The normal quantiles of the ranks, with ties sharing theirs."""
    xp, size = namespace(values), values.size
    order, place = xp.argsort(values.ravel(), stable=False), xp.arange(size)
    ordered = values.ravel()[order]
    first = running_max(xp, xp.where(ordered != xp.roll(ordered, 1), place, 0))
    last = xp.where(ordered != xp.roll(ordered, -1), place, size - 1)
    # Counting from the nearer end keeps the top ranks' shares below one in float32.
    below = first - running_max(xp, -last[::-1])[::-1]
    above = 2 * (size - 1) - below
    share = (xp.minimum(below, above).astype(values.dtype) / 2 + 0.625) / (size + 0.25)
    scores = special(xp).ndtri(share) * xp.sign(above - below)
    if xp is np:
        ordered[order] = scores
        return ordered.reshape(values.shape)
    return ordered.at[order].set(scores).reshape(values.shape)


def _rhat(halves: Array) -> Array:
    size = halves.shape[-1]
    ratio = halves.mean(axis=-1).var(ddof=1) / halves.var(axis=-1, ddof=1).mean()
    return (ratio + (size - 1) / size) ** 0.5


def _nested(halves: Array, groups: int) -> Array:
    size = halves.shape[-1]
    chains = halves[: len(halves) // groups * groups].reshape(-1, groups, *halves.shape[1:])
    means = chains.mean(axis=-1)
    within = (
        means.var(axis=(0, 2), ddof=1).mean() + chains.var(axis=-1, ddof=min(1, size - 1)).mean()
    )
    return (1 + means.mean(axis=(0, 2)).var(ddof=1) / within) ** 0.5


def _ess(halves: Array) -> Array:
    """Geyer's initial monotone sequence, over autocorrelations pooled across the half chains."""
    xp, size = namespace(halves), halves.shape[-1]
    chains = halves.reshape(-1, size) * 1.0
    means = chains.mean(axis=1, keepdims=True)
    power = (xp.abs(xp.fft.rfft(chains - means, 2 * size)) ** 2).mean(axis=0)
    covariance = xp.fft.irfft(power)[:size] / size
    total = covariance[0] + means.var(ddof=1)
    correlation = 1 - (covariance[0] * size / (size - 1) - covariance) / total
    correlation = xp.where(xp.arange(size) == 0, 1, correlation)
    even, odd = correlation[: 2 * max((size - 1) // 2, 1)].reshape(-1, 2).T
    index = xp.arange(len(even))
    end = xp.argmax((even + odd <= 0) | (index == len(even) - 1))
    pairs = xp.where(index < end, -running_max(xp, -even - odd), 0).sum()
    time = xp.maximum(2 * pairs - 1 + xp.maximum(even[end], 0), 1 / math.log10(chains.size))
    # Rounding can give equal values a variance.
    return chains.size / xp.where(chains.max() > chains.min(), time, 1)
