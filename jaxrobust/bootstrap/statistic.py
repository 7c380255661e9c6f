"""The posterior of any statistic."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Prepared, Restored
from jaxrobust.bootstrap.inputs import OfPytree, function, working_data
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import callbacks, checks
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import Status, flagged
from jaxrobust_kernels import jackknife, programs
from jaxrobust_kernels.batching import map_batches
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.random.measure import RandomMeasure, RandomRows

_LARGE_RESULT = 10**5  # For more entries, leverages must not cost more than the draws.


@any_mode
def bayesian_bootstrap(
    key: jax.Array,
    statistic: Callable[[Any, jax.Array], Any],
    data: Any,
    *,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of ``statistic(data, weights)`` (Rubin's Bayesian bootstrap).

    Draw ``i`` gets the weights of ``draw_weights(key, n, [i])``, which sum to one. Host data in an
    untraced call are worked on in float64, and JAX arrays in their own dtype. ``sample_quantile``
    describes the options. A prior's base draws all the numbers of one row, in the order of
    ``jax.tree.leaves(data)``, and its atoms reach ``statistic`` as further rows.

    Args:
        key: A JAX PRNG key.
        statistic: A pure JAX function that returns any pytree of arrays.
        data: A pytree of arrays, each with a leading axis of ``n`` rows. A data frame becomes a
            dict of its columns, and a list of numbers an array.

    Returns:
        A ``Posterior`` whose ``draws`` is the statistic's pytree, with a leading axis of draws. A
        draw that is not finite has the status ``INVALID_INPUT``.

    Raises:
        ValueError: If the statistic, or a part that it computes from the data, ignores the weights.

    Example:
        >>> import jax, jaxrobust
        >>> def mean(x, weights):
        ...     return {"mean": weights @ x}
        >>> jaxrobust.bayesian_bootstrap(jax.random.key(0), mean, [2.0, 3.0, 7.0])
        Posterior(draws={'mean': (4000,)}, num_chains=1, num_rows=3)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    return sample_functional(key, _Statistic(function("statistic", statistic)), data, options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Job:
    statistic: Callable[..., Any]
    rows: Any
    num_draws: int = dataclasses.field(metadata=STATIC)


@dataclasses.dataclass(frozen=True)
class _Statistic(OfPytree):
    statistic: Callable[..., Any]

    def prepare(self, sample: Sample) -> Prepared:
        rows, dtype, on_host = working_data(sample, sample.where)
        job = _Job(self.statistic, rows, sample.options.num_draws)
        return Prepared(job, sample.measure, dtype, on_host)

    @staticmethod
    def solve(
        job: _Job, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
    ) -> tuple[Any, Any]:
        source = RandomRows(job.rows, measure)
        evaluate = functools.partial(_evaluate, job.statistic, num_draws=job.num_draws)
        _require_weighted(lambda *weighted: evaluate(*weighted)[0], source)

        def draw(index: jax.Array) -> Any:
            return evaluate(*source.draw(index))

        size = batch_size or plan.batch_size(Kernel.STATISTIC, plan.entries(draw, measure.first))
        (estimate, status), found = evaluate(*source.mean()), (None, None)
        large = sum(leaf.size for leaf in jax.tree.leaves(estimate)) > _LARGE_RESULT
        if job.num_draws >= jackknife.MAX_PROBES or not large:
            found = jackknife.leverages(lambda *weighted: evaluate(*weighted)[0], source, size)
        return map_batches(jax.vmap(draw), count, size), (estimate, status, *found)

    def restore(self, sample: Sample, prepared: Prepared, draws: Any, estimate: Any) -> Restored:
        (values, status), (value, its_status, leverage, parts) = draws, estimate
        coarse, piles = sample.too_coarse(prepared.dtype), None
        if parts is not None:
            piled = (functools.partial(jackknife.piled_on_a_row, side=side) for side in (-1, 1))
            piles = tuple(jax.tree.map(each, values, parts) for each in piled)
        model = FunctionalModel(
            estimate=value,
            estimate_status=flagged(its_status, coarse),
            leverage=leverage,
            piles=piles,
        )
        return Restored(values, flagged(status, coarse), model)


@programs.jit("num_draws")  # So that the statistic is traced once.
def _evaluate(statistic: Callable[..., Any], rows: Any, weights: jax.Array, num_draws: int) -> Any:
    with jax.default_matmul_precision("highest"):
        value = jax.tree.map(jnp.asarray, callbacks.call("statistic", statistic, rows, weights))
    if not (leaves := jax.tree.leaves(value)):
        raise ValueError("statistic returned no arrays; return an array or a pytree of them.")
    size = sum(leaf.size for leaf in leaves)
    checks.require_size("num_draws times the size of one draw", num_draws * size)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    return value, jnp.where(finite, Status.OK, Status.INVALID_INPUT).astype(jnp.int32)


def _require_weighted(statistic: Callable[[Any, jax.Array], Any], source: RandomRows) -> None:
    """Refuse a result whose draws would all agree, and so claim certainty, whatever the data."""
    rows, weights = jax.eval_shape(source.mean)
    program, shapes = jax.make_jaxpr(statistic, return_shape=True)(rows, weights)
    leaves = jax.tree.leaves_with_path(shapes)
    ignoring, weighted = [], False
    for i, (path, leaf) in enumerate(leaves):
        *on_data, on_weights = dce_jaxpr(program.jaxpr, [i == j for j in range(len(leaves))])[1]
        weighted |= on_weights
        # Constants, and arrays with an entry for each row, do not estimate anything.
        if any(on_data) and not on_weights and leaf.shape[:1] != weights.shape:
            ignoring.append(jax.tree_util.keystr(path))
    if ignoring or not weighted:
        part = f" in its result{ignoring[0]}" if ignoring and ignoring[0] else ""
        raise ValueError(
            f"statistic ignores its weights{part}, so every draw would be the same. Weight each "
            "row, as in weights @ x; for a median or a quantile, use sample_median or "
            "sample_quantile."
        )
