"""Simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).

A draw from the prior is also a draw from the posterior of the data that it made. Its rank among
independent draws of a correct sampler is therefore uniform.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.analysis.convergence import ess_bulk
from jaxrobust.analysis.summaries import entry_labels
from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import STATIC, Posterior, warn
from jaxrobust.study import frames, runner
from jaxrobust.study.experiments import Experiment, trace
from jaxrobust.study.moments import ratio
from jaxrobust.study.scores import matched
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace, special

if TYPE_CHECKING:
    import pandas

MAX_BINS = 1000
_DEFAULT_BINS = 20
_LEAST_IN_BIN = 5  # Expected. With fewer, the chi-square law is a poor guide to the statistic.
# Autocorrelation times between the draws that are ranked. After one, the correlation of an AR(1)
# chain is still 0.14, and after two it is 0.02.
_THINNING = 2
_FEW_DRAWS = 10
_ENOUGH_DRAWS = 250  # More would barely sharpen a histogram, and their ESS would cost a fit's time.


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Ranks:
    """One replicate's ranks, with an entry for each quantity.

    Attributes:
        rank: How many of the thinned draws are below the truth, with ties broken at random.
        num_draws: How many thinned draws there are, or 0 if a draw or the truth is NaN.
        fraction: A uniform point in the rank's own one of ``num_draws + 1`` parts of (0, 1).
    """

    rank: Array
    num_draws: Array
    fraction: Array
    ok: Array
    quantities: tuple[str, ...] = dataclasses.field(metadata=STATIC)


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Calibration:
    """The ranks of prior draws among posterior draws. Statistics go by ``quantities``.

    Two of the same quantities add up with ``+``, which drops the replicates that they kept.

    Attributes:
        counts: ``(quantities, bins)``: the histograms of the ranks.
        num_failed: Replicates with any draw not ``ok``. They stay in the histograms.
        total_draws: The thinned draws behind all the ranks.
        kept: The arrays behind ``replicates``, or None.
    """

    counts: Array
    num_replicates: Array
    num_failed: Array
    total_draws: Array
    quantities: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    kept: Ranks | None = None

    def __add__(self, other: "Calibration") -> "Calibration":
        return jax.tree.map(
            operator.add, *(dataclasses.replace(a, kept=None) for a in (self, other))
        )

    @property
    def num_undefined(self) -> Array:
        """How many replicates have no rank, since a draw or the truth was NaN."""
        return self.num_replicates[..., None] - self.counts.sum(axis=-1)

    @property
    def mean_draws(self) -> Array:
        """The mean number of draws behind a rank, after thinning."""
        return ratio(self.total_draws, self.counts.sum(axis=-1))

    @property
    def statistic(self) -> Array:
        """Pearson's chi-square statistic for a flat histogram."""
        counts = self.counts.astype(self.total_draws.dtype)
        expected = counts.mean(axis=-1)
        return ratio(((counts - expected[..., None]) ** 2).sum(axis=-1), expected)

    @property
    def p_value(self) -> Array:
        """That of the test of uniformity; NaN with fewer than five ranks for each bin."""
        xp, bins = namespace(self.counts), self.counts.shape[-1]
        p_value = special(xp).gammaincc((bins - 1) / 2, self.statistic / 2)
        return xp.where(self.counts.sum(axis=-1) >= _LEAST_IN_BIN * bins, p_value, np.nan)

    @property
    def replicates(self) -> "pandas.DataFrame":
        """With ``keep=True``, a frame with a line for each replicate and quantity."""
        import pandas

        frames.require_kept(self.kept)
        kept = frames.on_host(self.kept, self.num_replicates)
        (count, width), undefined = kept.rank.shape, kept.num_draws.ravel() == 0
        columns = {
            "replicate": np.arange(count).repeat(width),
            "quantity": self.quantities * count,
            "rank": np.where(undefined, np.nan, kept.rank.ravel()),
            "num_draws": kept.num_draws.ravel(),
            "fraction": np.where(undefined, np.nan, kept.fraction.ravel()),
            "ok": kept.ok.repeat(width),
        }
        return pandas.DataFrame(columns)

    def to_frame(self) -> "pandas.DataFrame":
        """A table with a line for each quantity."""
        import pandas

        host = frames.on_host(dataclasses.replace(self, kept=None), self.num_replicates)
        names = "statistic p_value mean_draws num_replicates num_failed num_undefined"
        columns = {name: getattr(host, name) for name in names.split()}
        return pandas.DataFrame({"quantity": self.quantities, **columns})

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.num_replicates):
            return f"Calibration(quantities={self.quantities})"
        return frames.shown(self.to_frame())


@any_mode
def simulation_based_calibration(
    key: jax.Array,
    simulate: Callable[[jax.Array], tuple[Any, Any]],
    fit: Callable[[jax.Array, Any], Posterior],
    *,
    num_replicates: int = 1000,
    num_bins: int | None = None,
    keep: bool = False,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Calibration:
    """Check a sampler against its own model, by the ranks of prior draws among its draws.

    Each replicate's chains are thinned to twice their own autocorrelation time, so that slow
    mixing is not taken for a wrong posterior. The other arguments are those of ``coverage_study``.

    Args:
        simulate: Takes a key, draws the truth from the prior and data from the model, and returns
            ``(data, truth)``.
        fit: Takes a key and those data, and returns a ``Posterior`` under the same prior.
        num_bins: Of the histograms and the test. The default is 20, or fewer for under 200
            replicates.
    """
    options = runner.read_options(key, num_replicates, batch_size, mesh, keep)
    if num_bins is None:
        num_bins = max(2, min(_DEFAULT_BINS, options.num_replicates // (2 * _LEAST_IN_BIN)))
    num_bins = checks.positive_integer("num_bins", num_bins, 2)
    checks.require_size("num_bins", num_bins, MAX_BINS)
    if not (callable(simulate) and callable(fit)):
        raise TypeError("simulate and fit must be functions, of a key, and of a key and data.")
    traced = trace(lambda _: Experiment(simulate, {"fit": fit}, _rank), mesh=mesh)
    add_up = functools.partial(_total, num_bins=num_bins)
    found, kept = runner.run(traced.at(), add_up, options, runner.lay_out(traced, options))
    if not is_traced(found):
        _warn(found)
    return dataclasses.replace(found, kept=kept and kept[0])


def _warn(found: Calibration) -> None:
    if found.num_failed:
        warn(
            f"{found.num_failed} of {found.num_replicates} replicates failed; those with ranks "
            "stay in the histograms, and keep=True shows which."
        )
    if (few := np.flatnonzero(found.mean_draws < _FEW_DRAWS)).size:
        warn(
            f"Thinning left {found.mean_draws[few[0]]:.1f} draws of {found.quantities[few[0]]} for "
            "each rank, too few to trust the test either way; take more draws."
        )


def _rank(posterior: Any, truth: Any, key: jax.Array) -> Ranks:
    if not isinstance(posterior, Posterior) or posterior.status.ndim > 1:
        raise TypeError(
            "fit must return one Posterior; Posterior.from_draws makes one of anyone's draws."
        )
    draws = {name: variable.draws for name, variable in posterior.variables().items()}
    truths = matched("The truth", truth, {name: a.shape[1:] for name, a in draws.items()})
    dtype = jnp.result_type(float)
    true = jnp.concatenate([a.ravel().astype(dtype) for a in truths.values()])
    shape = posterior.num_chains, len(posterior.status) // posterior.num_chains
    chains = jnp.concatenate([jnp.reshape(draws[n], (*shape, -1)).astype(dtype) for n in truths], 2)
    defined = ~(jnp.isnan(chains).any(axis=(0, 1)) | jnp.isnan(true))
    stride = max(1, chains[..., 0].size // _ENOUGH_DRAWS)
    chains = chains[:, (shape[1] - 1) % stride :: stride]
    used = jnp.broadcast_to(_thinned(chains)[None], chains.shape)
    below = (used & (chains < true[None, None])).sum(axis=(0, 1))
    tied = (used & (chains == true[None, None])).sum(axis=(0, 1))
    count = used.sum(axis=(0, 1))
    # One uniform number breaks the ties by its whole part, and spreads the rank by the rest.
    share = jax.random.uniform(key, true.shape, dtype) * (tied + 1).astype(dtype)
    rank = below + jnp.minimum(share.astype(tied.dtype), tied)
    fraction = (below.astype(dtype) + share) / (count + 1).astype(dtype)
    quantities = tuple(label for name, a in truths.items() for label in entry_labels(name, a.shape))
    ok = posterior.ok.all() & defined.all()
    return Ranks(rank, jnp.where(defined, count, 0), fraction, ok, quantities)


def _thinned(chains: jax.Array) -> jax.Array:
    """Which ``(draw, quantity)`` of ``(chain, draw, quantity)`` draws are nearly independent."""
    num_chains, length, _ = chains.shape
    # A chain that alternates about its centre, as NUTS can, is correlated only in its distances.
    distances = jnp.abs(chains - chains.mean(axis=(0, 1), keepdims=True))
    sizes = ess_bulk(jnp.stack([chains, distances], axis=2))
    time = num_chains * length / jnp.fmin(sizes[0], sizes[1])
    # Chains that are too short to tell each give their last draw.
    stride = jnp.clip(jnp.round(jnp.nan_to_num(_THINNING * time, nan=length)), 1, length)
    return jnp.arange(length)[::-1, None] % stride.astype(int)[None] == 0


@anywhere("num_bins")
def _total(results: tuple[Ranks], counted: Array, num_bins: int) -> Calibration:
    (ranks,) = results
    xp, width = namespace(ranks), len(ranks.quantities)
    present = counted[:, None] & (ranks.num_draws > 0)
    bins = xp.minimum((ranks.fraction * num_bins).astype(int), num_bins - 1)
    # One count serves all quantities. Absent ranks go to a last place, which is dropped.
    size = width * num_bins
    places = xp.where(present, bins + num_bins * xp.arange(width)[None], size).ravel()
    counts = np.bincount(places, minlength=size) if xp is np else jnp.bincount(places, length=size)
    draws = xp.where(present, ranks.num_draws, 0).astype(float).sum(axis=0)
    failed = (counted & ~ranks.ok).sum()
    histograms = counts[:size].reshape(width, num_bins)
    return Calibration(histograms, counted.sum(), failed, draws, ranks.quantities)
