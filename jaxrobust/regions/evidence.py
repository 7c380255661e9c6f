"""What calibration needs to know of a posterior, read from its model by attribute.

The models live in higher layers, and every attribute is optional:

- ``num_observations``: independent observations; with a last axis, those of independent samples.
- ``sample_draws`` and ``contrast``: ``(draws, samples, ...)``, and the matrix that combines them.
  Without them, independent samples lie along the variable's first axis.
- ``p`` and ``u``: the norm order and directions of geometric quantiles.
- ``equivariant``: whether those follow affine maps of the rows.
- ``levels``: the levels of regression quantiles.
- ``deciding_rows`` and ``like_quantile``: see ``quantile_regression.loadings``.
- ``num_effective``: what clusters of unequal sizes are worth in equal ones.
- ``leverage``: for each entry of a draw, one over the number of observations that decide it.
- ``entry_rows``: ``(samples, entries)``: that number where it is notably small, and otherwise inf.
- ``piles``: for each entry, the shares of its draws that sit on its least and its greatest row.
- ``entry_piles``: ``(samples, entries, 2)``: the same for one variable.
- ``share``: for entries that are twice a share of the rows plus a constant, that share.
- ``family`` or ``parametric``: the model has a likelihood, so its posterior needs no correction.
- ``concentration``: that of a Dirichlet-process prior.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxrobust.regions.cloud import namespace
from jaxrobust.results import STATIC, Array, Posterior, by_name

# Leverage counts when an entry rests on fewer rows than this, and than this share of them all.
# From 24 rows on, the draws' own 95% interval for a normal mean covers over 92%.
_FEW_ROWS = 24
_FEW_SHARE = 0.9
_EXTREME_PILE = 0.3  # A quantile whose estimate is the last row has over 1/e of its draws there.
_STRAY_PILE = 0.02  # Its other end may have this many by chance.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evidence:
    """Those attributes, with defaults in place of missing ones."""

    num_observations: Array
    sample_draws: Array | None
    contrast: Array | None
    u: Array | None
    levels: Array | None
    p: float | None = dataclasses.field(metadata=STATIC)
    equivariant: bool = dataclasses.field(metadata=STATIC)
    concentration: float = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    deciding_rows: Array | None = None
    like_quantile: Array | None = None
    num_effective: Array | None = None
    entry_rows: Array | None = None
    entry_piles: Array | None = None
    share: Array | None = None
    parametric: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def effective(self) -> Array:
        """``num_observations``, or less where clusters are unequal."""
        n = self.num_observations
        return n if self.num_effective is None else self.num_effective.reshape(n.shape)

    @property
    def of_quantiles(self) -> bool:
        """Whether the draws are of medians or quantiles, rather than of means and their like."""
        return self.p is not None or self.levels is not None

    def without_draws(self) -> "Evidence":
        """All but ``sample_draws``."""
        return dataclasses.replace(self, sample_draws=None)


def evidence_of(posterior: Posterior, var: str) -> Evidence:
    """The evidence behind a variable. ``num_observations`` always has an axis of samples."""

    def part(name: str) -> Any:
        return getattr(posterior.model, name, None)

    batch, n = posterior.status.shape[:-1], part("num_observations")
    xp = namespace(*jax.tree.leaves(posterior.draws))
    n = xp.asarray(np.full(batch, posterior.num_rows) if n is None else n, float)
    evidence = Evidence(
        num_observations=n.reshape(*batch, -1),
        sample_draws=part("sample_draws"),
        contrast=part("contrast"),
        u=part("u"),
        levels=part("levels"),
        p=None if part("u") is None else part("p"),
        equivariant=bool(part("equivariant")),
        concentration=part("concentration") or 0.0,
        deciding_rows=part("deciding_rows"),
        like_quantile=part("like_quantile"),
        num_effective=part("num_effective"),
        entry_rows=part("entry_rows"),
        entry_piles=part("entry_piles"),
        parametric=bool(part("parametric")) or part("family") is not None,
    )
    if (share := part("share")) is not None:
        evidence = dataclasses.replace(evidence, share=share.reshape(*evidence.effective.shape, -1))
    if part("leverage") is None:
        return evidence
    leverage = _of_entries(part("leverage"), posterior, var)
    if part("piles") is not None:
        piles = xp.stack([_of_entries(each, posterior, var) for each in part("piles")], axis=-1)
        evidence = dataclasses.replace(evidence, entry_piles=piles[..., None, :, :])
        # The estimate of an extreme quantile is one row, but all the rows bound its other end.
        extreme = (piles.max(axis=-1) > _EXTREME_PILE) & (piles.min(axis=-1) < _STRAY_PILE)
        leverage = xp.where(extreme, 0, leverage)
    rows = 1 / xp.maximum(leverage, 1 / _FEW_ROWS)[..., None, :]
    few = (rows < _FEW_ROWS) & (rows < _FEW_SHARE * evidence.effective[..., None])
    return dataclasses.replace(evidence, entry_rows=xp.where(few, rows, xp.inf))


def _of_entries(tree: Any, posterior: Posterior, var: str) -> Array:
    """A variable's part of a tree like one draw. Derived draws get the greatest entry of all."""
    batch, draws = posterior.status.shape[:-1], posterior.variables()[var].draws
    size = math.prod(draws.shape[len(batch) + 1 :])
    leaves = {name: a.reshape(*batch, -1) for name, a in by_name(tree).items()}
    if var in leaves and leaves[var].shape[-1] == size:
        return leaves[var]
    xp = namespace(*leaves.values())
    greatest = xp.concatenate([*leaves.values()], axis=-1).max(axis=-1, keepdims=True)
    return xp.broadcast_to(greatest, (*batch, size))
