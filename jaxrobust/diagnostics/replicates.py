"""Data sets like the observed one, made and reduced a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.backend import is_tracing
from jaxrobust.core.progress import steps
from jaxrobust.core.results import Posterior
from jaxrobust.diagnostics import noise
from jaxrobust.diagnostics.rows import FittedRows, has_law
from jaxrobust.formulas.recording import as_recorded
from jaxrobust_kernels.batching import even_size
from jaxrobust_kernels.numerics.arrays import Array, Tree, namespace

_HOST_ENTRIES = 2**18  # NumPy makes many passes over a block, which should stay in the cache.
_DEVICE_ENTRIES = 2**21


class Block(NamedTuple):
    """Some replicates: their numbers, and the draw that each is made from."""

    numbers: Array
    draws: dict[str, Array]


class Replicates(NamedTuple):
    """Each ``(replicates, rows)``: new responses, and the fit and scale that they scatter about."""

    y: Array
    fitted: Array
    scales: Array

    def standardised(self, y: Array) -> Array:
        """The residuals, in scales, of the new responses or of the observed ones."""
        return (y - self.fitted) / self.scales


def map_blocks(function: Callable[[Block], Tree], rows: FittedRows, count: int) -> Tree:
    """Join ``function`` over ``count`` replicates, whose draws are spread evenly over all."""
    num_draws, traced = len(rows.draws["coef"]), namespace(rows) is jnp
    if traced:
        size = even_size(count, max(1, _DEVICE_ENTRIES // len(rows.y)))
    else:
        size = max(1, _HOST_ENTRIES // noise.padded(len(rows.y)))
    numbers = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
    draws = {name: a[numbers * num_draws // count] for name, a in rows.draws.items()}
    if traced:
        parts = jax.lax.map(function, Block(numbers, draws))
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], parts)
    with np.errstate(all="ignore"):
        made = [
            function(Block(numbers[i], {name: a[i] for name, a in draws.items()}))
            for i in steps(range(len(numbers)), "Replicating the data")
        ]
    return jax.tree.map(lambda *a: np.concatenate(a)[:count], *made)


def replicator(
    key: jax.Array, posterior: Posterior, rows: FittedRows
) -> Callable[[Block], Replicates]:
    """What makes a block's responses, under a likelihood or an MM fit."""
    xp, n = namespace(rows), len(rows.y)

    def from_law(block: Block) -> Replicates:
        fitted, scales = rows.fitted(block.draws), rows.scales(block.draws)
        law = posterior.model.family.law
        y = fitted + scales * noise.draw(key, block.numbers, law, block.draws["shape"], n)
        y = as_recorded(y, rows.y, rows.lower, rows.upper, rows.rounding)
        return Replicates(y, fitted, scales)

    if has_law(posterior):
        return from_law
    kept = rows.kept()
    pool = xp.argsort(~kept, stable=True)

    def from_residuals(block: Block) -> Replicates:
        fitted, scales = rows.fitted(block.draws), rows.scales(block.draws)
        u = 2 * noise.draw(key, block.numbers, "uniform", block.draws["scale"], n) - 1
        chosen = pool[xp.minimum((abs(u) * kept.sum()).astype("int32"), kept.sum() - 1)]
        errors = xp.sign(u) * xp.take_along_axis(rows.y[None] - fitted, chosen, axis=1)
        return Replicates(xp.where(kept[None], fitted + errors, rows.y[None]), fitted, scales)

    return from_residuals


def placed(key: jax.Array, rows: Tree) -> Tree:
    """``rows`` as JAX arrays if the replicates will be traced, as they are under a traced key."""
    if not is_tracing(key, rows):
        return rows
    # XLA would take seconds to fold the observed side's statistics, if the rows were constants.
    return jax.lax.optimization_barrier(jax.tree.map(jnp.asarray, rows))
