"""A posterior from anyone's draws."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis.convergence import rhat
from jaxrobust.core import checks, pytrees, tables
from jaxrobust.core.backend import is_traced, placed_like, rearranged
from jaxrobust.core.model import Evidence, Model
from jaxrobust.core.results import Posterior, by_name
from jaxrobust.core.rows import finite_rows
from jaxrobust.core.status import Status, flagged
from jaxrobust_kernels.numerics.arrays import Array, Flag, held, namespace

# Gelman and Rubin's limit. Any of many entries would pass a stricter one by chance.
_MAX_RHAT = 1.1
_JUDGED_LENGTH, _JUDGED_ENTRIES = 100, 256  # Shorter chains, and further entries, are not judged.
_MANY_DRAWS, _MOST_CHAINS = 100, 32  # Leading axes that look like (chain, draw).


@pytrees.result
@dataclasses.dataclass(frozen=True)
class DrawsModel(Model):
    """Stands for a model with a likelihood, whose draws are taken as they are.

    Attributes:
        estimate: For draws that ``map`` made, its function of the source's estimate, if any.
    """

    estimate: Any = None

    def sample_estimate(self) -> Any:
        """``estimate``."""
        return self.estimate

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """Nothing that would correct the draws."""
        return dataclasses.replace(super().evidence(posterior, var), parametric=True)


def from_draws(given: Any, num_chains: int) -> Posterior:
    """As ``Posterior.from_draws`` describes it."""
    num_chains, diverged = checks.positive_integer("num_chains", num_chains), np.False_
    if hasattr(given, "get_samples") and hasattr(given, "num_chains"):
        if num_chains not in (1, given.num_chains):
            raise ValueError(f"num_chains is {num_chains}, but the MCMC ran {given.num_chains}.")
        diverged = given.get_extra_fields().get("diverging", diverged)
        given, num_chains = given.get_samples(group_by_chain=True), given.num_chains
    draws = _read(given)
    _refuse_unstacked(draws, num_chains)
    leaves = by_name(draws)
    by_chain = all(a.ndim > 1 and len(a) == num_chains for a in leaves.values())
    total = _num_draws(leaves, num_chains, by_chain)
    if by_chain:
        draws = jax.tree.map(
            lambda a: rearranged(lambda a: a.reshape(total, *a.shape[2:]), a), draws
        )
    markov, leaves = by_chain or num_chains > 1, by_name(draws)
    values = leaves if is_traced(leaves) else jax.device_get(leaves)
    status = namespace(values).zeros(total, np.int32)
    for name, a in values.items():
        bad = ~finite_rows(a)
        if not is_traced(bad) and bad.any():
            raise ValueError(
                f"Draw {bad.argmax()} of {name!r} is not finite; leave that variable out, or "
                "sample again."
            )
        status = flagged(status, bad, Status.INVALID_INPUT)
    status = flagged(
        status, diverged if is_traced(diverged) else np.asarray(diverged), Status.DIVERGED
    )
    if markov and total >= num_chains * _JUDGED_LENGTH:
        status = flagged(status, _disagree(list(values.values()), num_chains), Status.NOT_MIXED)
    if not is_traced(status):
        status = placed_like(status, next(iter(leaves.values())))
    return Posterior(draws, status, DrawsModel(), num_chains, 0, None, markov=markov)


def _read(given: Any) -> Any:
    """The same structure, with arrays for leaves. Whole numbers and truth values stay so."""
    paths, structure = tables.flatten("draws", given)
    if not paths:
        raise ValueError("draws holds no arrays; give at least one, with a leading axis of draws.")

    def leaf(path: Any, value: Any) -> Array:
        name = f"draws{jax.tree_util.keystr(path)}"
        array = checks.numbers(name, value)
        if array.ndim == 0:
            raise ValueError(f"{name} is one number; stack the draws along a leading axis.")
        if isinstance(array, jax.Array):
            narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
            return array.astype(np.float32) if narrow else array
        whole = np.asarray(value).dtype.kind in "biu" and not np.isnan(array).any()
        return np.asarray(value) if whole else array

    return jax.tree.unflatten(structure, [leaf(*each) for each in paths])


def _refuse_unstacked(draws: Any, num_chains: int) -> None:
    """A list of like items is more likely one of draws, or of chains, than one of variables."""
    if isinstance(draws, list) and (len(draws) > 2 or len(draws) == num_chains > 1):
        first, *others = (jax.tree.map(lambda a: str(a.shape), item) for item in draws)
        if all(by_name(item) == by_name(first) for item in others):
            raise ValueError(
                f"draws is a list of {len(draws)} like items. If they are draws or chains, stack "
                "them with jax.tree.map(lambda *a: np.stack(a), *draws); if they are variables, "
                "give a tuple or a dict."
            )


def _num_draws(leaves: dict[str, Array], num_chains: int, by_chain: bool) -> int:
    """In all the chains, if the variables agree on it."""
    (first, shape), *others = ((name, a.shape) for name, a in leaves.items())
    for name, other in others:
        if other[: 1 + by_chain] != shape[: 1 + by_chain]:
            raise ValueError(
                f"{name!r} has shape {other} but {first!r} has {shape}; every array must lead with "
                "the same axis of draws."
            )
    total = math.prod(shape[: 1 + by_chain])
    if not total or total % num_chains:
        raise ValueError(f"{total} draws do not make {num_chains} chains of equal length.")
    seconds = {a.shape[1] if a.ndim > 1 else 0 for a in leaves.values()}
    if not by_chain and total <= _MOST_CHAINS and len(seconds) == 1 and min(seconds) >= _MANY_DRAWS:
        raise ValueError(
            f"{first!r} has shape {shape}, which looks like (chain, draw); if so, give "
            f"num_chains={total}. If there are only {total} draws, add a leading axis of one chain."
        )
    return total


def _disagree(leaves: list[Array], num_chains: int) -> Flag:
    xp, share = namespace(leaves), max(1, _JUDGED_ENTRIES // len(leaves))
    tables = (a.reshape(len(a), -1) for a in held(leaves))
    table = xp.concatenate([a[:, :: -(-a.shape[1] // share) or 1] * 1.0 for a in tables], axis=1)
    return (rhat(table.reshape(num_chains, -1, table.shape[1])) > _MAX_RHAT).any()
