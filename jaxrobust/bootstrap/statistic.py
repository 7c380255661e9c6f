"""The posterior of any statistic."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from jaxrobust.bootstrap.inputs import function, prepare
from jaxrobust.bootstrap.prior import DirichletProcess, Schedule, checked_schedule
from jaxrobust.core import checks
from jaxrobust.core.backend import on_mesh
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import Status
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import map_batches, share_out
from jaxrobust_kernels.minimize import leverage
from jaxrobust_kernels.plan import Kernel
from jaxrobust_kernels.random.pytrees import Source

_LARGE_RESULT = 10**5  # For more entries, leverages must not cost more than the draws.


def bayesian_bootstrap(
    key: jax.Array,
    statistic: Callable[[Any, jax.Array], Any],
    data: Any,
    *,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of ``statistic(data, weights)`` (Rubin's Bayesian bootstrap).

    Draw ``i`` gets the weights of ``draw_weights(key, n, [i])``, which sum to one. Host data in an
    untraced call are worked on in float64, and JAX arrays in their own dtype.

    Args:
        key: A JAX PRNG key.
        statistic: A pure JAX function that returns any pytree of arrays.
        data: A pytree of arrays, each with a leading axis of ``n`` rows. A data frame becomes a
            dict of its columns, and a list of numbers an array.
        clusters: ``(n,)`` labels. Rows with the same label share one random weight.
        prior: A ``DirichletProcess`` whose base draws all the numbers of one row, in the order of
            ``jax.tree.leaves(data)``. Its atoms reach ``statistic`` as further rows.
        num_draws: Static.
        counts: ``(n,)`` whole numbers: how many observations each row stands for.
        batch_size: Draws in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the draws.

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
    statistic = function("statistic", statistic)
    inputs = prepare(key, data, counts, clusters, prior, statistic)
    arguments, n = (statistic, inputs.source), len(inputs.source.masses)
    with inputs.precision():
        schedule = checked_schedule(num_draws, batch_size, mesh, n, arguments)
        draws, estimate = _sample(*on_mesh(mesh, arguments), schedule)
    return inputs.posterior(*draws, *estimate)


@programs.jit("num_draws")  # So that the statistic is traced once.
def _evaluate(statistic: Callable[..., Any], rows: Any, weights: jax.Array, num_draws: int) -> Any:
    with jax.default_matmul_precision("highest"):
        value = jax.tree.map(jnp.asarray, statistic(rows, weights))
    if not (leaves := jax.tree.leaves(value)):
        raise ValueError("statistic returned no arrays; return an array or a pytree of them.")
    size = sum(leaf.size for leaf in leaves)
    checks.require_size("num_draws times the size of one draw", num_draws * size)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    return value, jnp.where(finite, Status.OK, Status.INVALID_INPUT).astype(jnp.int32)


@programs.jit("schedule")
def _sample(statistic: Callable[..., Any], source: Source, schedule: Schedule) -> tuple[Any, Any]:
    evaluate = functools.partial(_evaluate, num_draws=schedule.num_draws)

    def run(inputs: tuple[Any, Source], first: jax.Array, count: int) -> tuple[Any, Any]:
        statistic, source = inputs

        def draw(index: jax.Array) -> Any:
            return evaluate(statistic, *source.draw(first + index))

        plan = schedule.plan
        size = schedule.batch_size or plan.batch_size(Kernel.STATISTIC, plan.entries(draw, first))
        (estimate, status), found = evaluate(statistic, *source.mean()), (None, None)
        large = sum(leaf.size for leaf in jax.tree.leaves(estimate)) > _LARGE_RESULT
        if schedule.num_draws >= leverage.MAX_PROBES or not large:
            found = leverage.of_statistic(lambda *a: evaluate(statistic, *a)[0], source, size)
        return map_batches(jax.vmap(draw), count, size), (estimate, status, *found)

    _require_weighted(lambda *measure: evaluate(statistic, *measure)[0], source)
    drawn, (*estimate, parts) = share_out(
        run, (statistic, source), schedule.num_draws, schedule.mesh
    )
    if parts is None:
        return drawn, estimate
    piles = tuple(
        jax.tree.map(functools.partial(leverage.piled_on_a_row, side=side), drawn[0], parts)
        for side in (-1, 1)
    )
    return drawn, (*estimate, piles)


def _require_weighted(statistic: Callable[[Any, jax.Array], Any], source: Source) -> None:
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
