"""The posterior of a function of each draw."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrobust.analysis import failures, probes
from jaxrobust.analysis.draws import DrawsModel
from jaxrobust.core import callbacks, checks, pytrees
from jaxrobust.core.backend import host_float64, is_traced, is_tracing, placed_like, rearranged
from jaxrobust.core.model import Derivation, Evidence, Model, model_of
from jaxrobust.core.precision import is_coarse
from jaxrobust.core.results import Posterior, by_name, warn_of_failures
from jaxrobust.core.rows import finite_rows
from jaxrobust.core.status import Status, flagged
from jaxrobust_kernels import footprint
from jaxrobust_kernels.batching import map_side_by_side
from jaxrobust_kernels.numerics.arrays import Array, Flag, each, held, namespace

_MOST_AT_ONCE = 2**25  # Entries that the function holds, for all the draws of a batch.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class DerivedModel(Model):
    """What a function of a Bayesian bootstrap's draws rests on.

    Attributes:
        estimate: The function of the sample's own estimate, or None.
        source: Like ``moves`` and ``curves``, which go by variable, as in ``Derivation``.
    """

    estimate: Any
    source: Posterior
    moves: dict[str, Array]
    curves: dict[str, Array]

    from_rows: ClassVar[bool] = True
    shows_estimate: ClassVar[bool] = True

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """One sample, with the rows and the prior of the source's weakest."""
        draws = by_name(posterior.draws)
        sizes = {name: a.size // posterior.status.size for name, a in draws.items()}
        same = sizes == {name: a.shape[-1] for name, a in self.curves.items()}
        derivation = Derivation(
            self.source, self.moves.get(var), self.curves[var] if same else None
        )
        own, depths = derivation.evidence, None
        if own.of_depths is not None or self.source.model.sample_depths(self.source) is not None:
            estimate = by_name(self.estimate).get(var) if same else None
            depths = None if estimate is None else estimate.reshape(*own.effective.shape[:-1], -1)
        return Evidence(
            num_observations=own.effective.min(axis=-1, keepdims=True),
            concentration=own.prior_mass.max(axis=-1, keepdims=True),
            derivations=(derivation,),
            of_depths=depths,
        )

    def sample_estimate(self) -> Any:
        """``estimate``."""
        return self.estimate

    def estimate_failed(self, batch: tuple[int, ...]) -> Flag:
        """As the source's did."""
        return model_of(self.source).estimate_failed(batch)


def derived(posterior: Posterior, function: Callable[[Any], Any]) -> Posterior:
    """As ``Posterior.map`` describes it."""
    if not callable(function):
        raise TypeError(f"function must be a function, not {type(function).__name__}.")
    result = _derived(posterior, function)
    warn_of_failures(namespace(result.status).where(posterior.ok, result.status, 0), "draws")
    return result


def _derived(posterior: Posterior, function: Callable[[Any], Any]) -> Posterior:
    if posterior.status.ndim > 1:
        return each(lambda one: _derived(one, function), posterior)
    on_host = namespace(posterior.draws) is np and not is_tracing()
    with host_float64() if on_host else contextlib.nullcontext():
        applied = _Applied.to(posterior, function)
        on_host &= not is_traced(applied.program.consts)
        draws = applied(posterior.draws)
        draws = jax.tree.map(np.array, draws) if on_host else draws
        model = _model(posterior, applied)
    status = _status(posterior, draws, applied)
    if not on_host and not is_traced(draws):
        like = jax.tree.leaves(draws)[0]
        status, model = jax.tree.map(lambda a: _beside(a, like), (status, model))
    return Posterior(
        draws,
        status,
        model,
        posterior.num_chains,
        posterior.num_rows,
        None,
        markov=posterior.markov,
        without_mean=applied.depending_on(posterior.without_mean),
    )


def _beside(array: Any, like: jax.Array) -> Any:
    return placed_like(array, like) if isinstance(array, np.ndarray) else array


@dataclasses.dataclass(frozen=True)
class _Applied:
    """A user's function, as it was just now traced for one ``draw``, and the shapes it gave."""

    program: Any
    draw: Any
    result: Any

    @staticmethod
    def to(posterior: Posterior, function: Callable[[Any], Any]) -> "_Applied":
        def checked(draw: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                result = callbacks.call("The function given to map", function, draw)
            return jax.tree.map_with_path(_real, result)

        def one(a: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(a.shape[1:], jax.dtypes.canonicalize_dtype(a.dtype))

        draw = jax.tree.map(one, posterior.draws)
        program, result = jax.make_jaxpr(checked, return_shape=True)(draw)
        if not (size := _size(result)):
            raise ValueError("function returned no numbers; return an array or a pytree of them.")
        checks.require_size("num_draws times the size of one draw", len(posterior.status) * size)
        return _Applied(program, draw, result)

    def __call__(self, draws: Any) -> Any:
        """The results of stacked draws. A small job compiles only its single operations."""
        leaves = [*map(jnp.asarray, jax.tree.leaves(draws))]
        most = max(1, _MOST_AT_ONCE // max(1, footprint.peak(self.program)))

        def one(leaves: list[jax.Array]) -> Any:
            return jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *leaves)

        few = len(leaves[0]) <= most
        results = jax.vmap(one)(leaves) if few else map_side_by_side(one, leaves, most)
        return jax.tree.unflatten(jax.tree.structure(self.result), results)

    def flat(self, table: Array) -> Array:
        """The same for tables with a column for each entry, which stay on the host if they can."""
        results = held(self(_unflattened(table, self.draw)))
        return _table(results if is_traced(results) else jax.device_get(results))

    def depending_on(self, variables: tuple[str, ...]) -> tuple[str, ...]:
        """The results, truth values aside, that are computed from any of ``variables``."""
        marked = [name in variables for name in by_name(self.draw)]
        results = by_name(self.result)

        def depends(name: str) -> bool:
            used = dce_jaxpr(self.program.jaxpr, [other == name for other in results])[1]
            return any(a and b for a, b in zip(used, marked, strict=True))

        return tuple(
            n for n, a in results.items() if any(marked) and a.dtype != bool and depends(n)
        )


def _real(path: Any, leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf) if isinstance(leaf, bool | int) else leaf
    checks.numbers(f"The function's result{jax.tree_util.keystr(path)}", array)
    return jnp.asarray(array)


def _size(tree: Any) -> int:
    return sum(a.size for a in jax.tree.leaves(tree))


def _table(draws: Any) -> Array:
    """``(draws, entries)``, in floats."""
    xp, leaves = namespace(draws), jax.tree.leaves(draws)
    dtype = np.float64 if xp is np else jnp.result_type(*leaves, "float32")
    return xp.concatenate([a.reshape(len(a), -1).astype(dtype) for a in leaves], axis=1)


def _unflattened(table: Array, draw: Any) -> Any:
    xp, (shapes, structure) = namespace(table), jax.tree.flatten(draw)

    def leaf(part: Array, like: Any) -> Array:
        if not jnp.issubdtype(like.dtype, jnp.floating):
            part = part > 0.5 if like.dtype == bool else xp.round(part)
        return part.reshape(len(part), *like.shape).astype(like.dtype)

    parts = xp.split(table, np.cumsum([a.size for a in shapes[:-1]], dtype=int), axis=1)
    return jax.tree.unflatten(structure, map(leaf, parts, shapes))


def _status(source: Posterior, draws: Any, applied: _Applied) -> Array:
    """The source's, unless a result is not finite or a trace has rounded host draws too far."""
    status, draws = (a if is_traced(a) else jax.device_get(a) for a in (source.status, draws))
    for leaf in jax.tree.leaves(draws):
        status = flagged(status, ~finite_rows(leaf), Status.INVALID_INPUT)
    for given, taken in zip(*map(jax.tree.leaves, (source.draws, applied.draw)), strict=True):
        if isinstance(given, np.ndarray) and given.dtype != taken.dtype and given.dtype.kind == "f":
            with np.errstate(all="ignore"):
                spread = given.std(axis=0)
                coarse = (spread > 0) & is_coarse(given[0].astype(taken.dtype), spread)
            status = flagged(status, coarse.any())
    return status


def _model(source: Posterior, applied: _Applied) -> Model | None:
    """Only a Bayesian bootstrap passes anything on but its draws and its estimate."""
    model, names = model_of(source), list(by_name(source.draws))
    evidence = model.evidence(source, names[0])
    estimate = _estimate(model.sample_estimate(), applied)
    if evidence.parametric or not model.from_rows:
        return DrawsModel(estimate) if evidence.parametric else None
    sizes = {name: a.size for name, a in by_name(applied.result).items()}
    given = held((source.draws, source.status))
    draws, status = given if is_traced(given) else jax.device_get(given)
    with np.errstate(all="ignore"):
        good = failures.without(_table(draws), status != Status.OK)
        found = probes.probe(applied.flat, good, sum(sizes.values()))
    ends = np.cumsum([*sizes.values()])[:-1]
    moves, curves = (
        {} if a is None else dict(zip(sizes, namespace(a).split(a, ends, axis), strict=True))
        for a, axis in zip(found, (-2, -1), strict=True)
    )
    # Only the intervals of ranks, depths and derived draws are told from the draws themselves.
    whole = evidence.share is not None or model.sample_depths(source) is not None
    whole |= bool(evidence.derivations)
    draws, status = jax.tree.map(
        lambda a: a if whole else rearranged(lambda a: a[:1].copy(), a),
        (source.draws, source.status),
    )
    kept = dataclasses.replace(source, draws=draws, status=status, formula=None)
    return DerivedModel(estimate=estimate, source=held(kept), moves=moves, curves=curves)


def _estimate(estimate: Any, applied: _Applied) -> Any:
    leaves, shapes = jax.tree.leaves(estimate), jax.tree.leaves(applied.draw)
    if [np.shape(a) for a in leaves] != [a.shape for a in shapes]:
        return None
    cast = (jnp.asarray(a, like.dtype) for a, like in zip(leaves, shapes, strict=True))
    results = jax.core.eval_jaxpr(applied.program.jaxpr, applied.program.consts, *cast)
    results = results if is_traced(results) else [*map(np.array, results)]
    return jax.tree.unflatten(jax.tree.structure(applied.result), results)
