"""The posterior of the minimiser of any loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from jaxrobust.bootstrap.inputs import function, prepare
from jaxrobust.bootstrap.prior import DirichletProcess, Schedule, checked_schedule
from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced, on_mesh, refuse_derivatives
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import Status
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import share_out
from jaxrobust_kernels.minimize.search import Given, Lbfgs
from jaxrobust_kernels.minimize.solver import Solver, estimate, solve
from jaxrobust_kernels.random.pytrees import Source

MAX_PARAMETERS = 4096


def sample_minimizer(
    key: jax.Array,
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    data: Any,
    *,
    optimizer: Any = None,
    tolerance: float = 1e-4,
    max_steps: int = 1000,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of the parameters that minimise the expected loss of a row.

    Draw ``i`` minimises the sum of ``loss(params, row)`` over the rows, under the weights of
    ``draw_weights(key, n, [i])``. It starts from the minimum for the expected weights, so it is a
    local minimum near that one. ``bayesian_bootstrap`` describes the arguments not listed here.

    Args:
        key: A JAX PRNG key.
        loss: A pure JAX function of the parameters and one row of ``data``. It returns one number,
            and has a continuous gradient.
        params: A pytree of real numbers and arrays to start from.
        data: A pytree of arrays, each with a leading axis of rows.
        optimizer: An Optax optimizer, which gets the parameters and the mean loss as they are. The
            default is L-BFGS, in coordinates that make the curvature round.
        tolerance: How near to its minimum a draw must be, in posterior standard deviations.
        max_steps: Evaluations of the gradient after which a draw is ``NOT_CONVERGED``.
        clusters: ``(n,)`` labels.
        prior: A ``DirichletProcess`` over rows.
        num_draws: Static.
        counts: ``(n,)`` row frequencies.
        batch_size: Draws in memory at once on a device.
        mesh: Devices among which to share the draws.

    Returns:
        A ``Posterior`` whose ``draws`` has the structure of ``params``, with a leading draw axis.

    Example:
        >>> import jax, jaxrobust, optax
        >>> def loss(params, row):
        ...     return optax.huber_loss(row - params["centre"])
        >>> x = [0.3, 0.1, 0.8, 0.5, 0.6, 0.2, 9.0]
        >>> jaxrobust.sample_minimizer(jax.random.key(0), loss, {"centre": 0.0}, x)
        Posterior(draws={'centre': (4000,)}, num_chains=1, num_rows=7)
    """
    loss, params = function("loss", loss), jax.tree.map_with_path(_parameter, params)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    if not size:
        raise ValueError("params holds no numbers; give a pytree of starting values.")
    checks.require_size("The number of parameters", size, MAX_PARAMETERS)
    if optimizer is not None and not all(hasattr(optimizer, a) for a in ("init", "update")):
        raise TypeError(
            f"optimizer must be None or an Optax optimizer, such as optax.adam(0.1), not "
            f"{type(optimizer).__name__}."
        )
    tolerance = checks.real("tolerance", tolerance)
    if not 0 < tolerance <= 0.1:
        raise ValueError(f"tolerance must be above 0 and at most 0.1, not {tolerance}.")
    max_steps = checks.positive_integer("max_steps", max_steps)
    checks.require_size("max_steps", max_steps)
    inputs = prepare(key, data, counts, clusters, prior, loss, params)
    n = len(inputs.source.masses)
    with inputs.precision():
        schedule = checked_schedule(num_draws, batch_size, mesh, n, loss, params, inputs.source)
        checks.require_size("num_draws times the number of parameters", schedule.num_draws * size)
        arguments = refuse_derivatives("sample_minimizer", (loss, params, inputs.source))
        draws, (*fitted, bad_row) = _sample(
            *on_mesh(mesh, arguments), optimizer, tolerance, max_steps, schedule
        )
    if not is_traced(bad_row) and (row := int(bad_row)) >= 0:
        place = f"in row {row}" if row < n else "at an atom of the prior's base"
        raise ValueError(
            f"loss or its gradient is not finite {place} at the given params; start elsewhere, or "
            "guard the logarithms and roots in loss."
        )
    return inputs.posterior(*draws, *fitted)


def _parameter(path: Any, value: Any) -> checks.Values:
    name = f"params{jax.tree_util.keystr(path)}"
    array = checks.numbers(name, value)
    if not (is_traced(array) or np.isfinite(np.asarray(array)).all()):
        raise ValueError(f"{name} is not finite; give a point at which to start.")
    return array


@programs.jit("optimizer", "tolerance", "max_steps", "schedule")
def _sample(
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    source: Source,
    optimizer: Any,
    tolerance: float,
    max_steps: int,
    schedule: Schedule,
) -> tuple[Any, Any]:
    def run(inputs: tuple[Any, Any, Source], first: jax.Array, count: int) -> tuple[Any, Any]:
        loss, params, source = inputs
        start, unravel = ravel_pytree(jax.tree.map(lambda a: a.astype(source.masses.dtype), params))
        if source.counts is not None:  # The loss of a row that is left out need not be finite.
            kept = jnp.where(
                source.counts > 0, jnp.arange(len(source.counts)), source.counts.argmax()
            )
            source = source._replace(rows=jax.tree.map(lambda a: a[kept], source.rows))
        scalar = jax.jit(lambda params, row: _one_number(loss(unravel(params), row)))
        solver = Solver(
            scalar,
            Lbfgs() if optimizer is None else Given(optimizer, unravel),
            tolerance,
            max_steps,
        )
        preconditioner, leverage = estimate(solver, source, start, schedule.plan)
        values, status = solve(
            solver, source, preconditioner, first, count, schedule.plan, schedule.batch_size
        )
        status = jnp.where(preconditioner.status == Status.OK, status, preconditioner.status)

        def deliver(value: jax.Array, status: jax.Array) -> tuple[Any, jax.Array]:
            return unravel(jnp.where(status == Status.INVALID_INPUT, jnp.nan, value)), status

        rows = source.mean()[0]
        probes = jax.jvp(lambda a: solver.losses(a, rows), (start,), (jnp.ones_like(start),))
        finite = jnp.isfinite(probes[0]) & jnp.isfinite(probes[1])
        bad_row = jnp.where(finite.all(), -1, finite.argmin())
        fitted = *deliver(preconditioner.origin, preconditioner.status), unravel(leverage), bad_row
        return jax.vmap(deliver)(values, status), fitted

    with jax.default_matmul_precision("highest"):
        return share_out(run, (loss, params, source), schedule.num_draws, schedule.mesh)


def _one_number(value: Any) -> jax.Array:
    leaves = jax.tree.leaves(value)
    if len(leaves) != 1 or jnp.size(leaves[0]) != 1:
        raise ValueError(
            f"loss must return one number for one row, not {jax.tree.map(jnp.shape, value)}; "
            "sum its terms."
        )
    return jnp.reshape(leaves[0], ())
