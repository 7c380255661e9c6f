"""The model of a statistic or a minimizer, which knows how many rows decide each entry."""

import dataclasses
import math
from typing import Any

from jaxrobust.core import pytrees
from jaxrobust.core.model import BootstrapModel, Evidence, notably_few
from jaxrobust.core.results import Posterior, by_name
from jaxrobust_kernels.numerics.arrays import Array, namespace

_ENOUGH_ROWS = 24  # From here on, the draws' own 95% interval for a normal mean covers over 92%.
_EXTREME_PILE = 0.3  # A quantile whose estimate is the last row has over 1/e of its draws there.
_STRAY_PILE = 0.02  # Its other end may have this many by chance.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionalModel(BootstrapModel):
    """What the posterior of a statistic or a minimizer was fitted to.

    Attributes:
        leverage: With the structure of one draw: one over the number of observations that decide
            each entry, where those are few, as in a small subgroup.
        piles: Two more such trees: the shares of a statistic's draws that sit on its least and on
            its greatest row, as those of an extreme quantile do.
    """

    leverage: Any = None
    piles: tuple[Any, Any] | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, and the entries that rest on far fewer rows."""
        evidence, xp = super().evidence(posterior, var), namespace(posterior.draws)
        if self.leverage is None:
            return evidence
        leverage = _of_entries(self.leverage, posterior, var)
        if self.piles is not None:
            piles = xp.stack([_of_entries(each, posterior, var) for each in self.piles], axis=-1)
            evidence = dataclasses.replace(evidence, entry_piles=piles[..., None, :, :])
            # The estimate of an extreme quantile is one row, but all the rows bound its other end.
            extreme = (piles.max(axis=-1) > _EXTREME_PILE) & (piles.min(axis=-1) < _STRAY_PILE)
            leverage = xp.where(extreme, 0, leverage)
        rows = 1 / xp.maximum(leverage, 1 / _ENOUGH_ROWS)[..., None, :]
        rows = notably_few(rows, evidence.effective[..., None], _ENOUGH_ROWS)
        if evidence.entry_rows is not None:
            rows = xp.minimum(rows, evidence.entry_rows)
        return dataclasses.replace(evidence, entry_rows=rows)


def _of_entries(tree: Any, posterior: Posterior, var: str) -> Array:
    """A variable's part of a tree like one draw. Derived draws get the greatest entry of all."""
    batch, draws = posterior.status.shape[:-1], posterior.variables()[var].draws
    size = math.prod(draws.shape[len(batch) + 1 :])
    leaves = {name: a.reshape(*batch, -1) for name, a in by_name(tree).items()}
    if var in leaves and leaves[var].shape[-1] == size:
        return leaves[var]
    xp = namespace(leaves)
    greatest = xp.concatenate([*leaves.values()], axis=-1).max(axis=-1, keepdims=True)
    return xp.broadcast_to(greatest, (*batch, size))
