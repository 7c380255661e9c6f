"""The posterior of the minimiser of any loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Prepared, Restored
from jaxrobust.bootstrap.inputs import OfPytree, function, working_data
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import callbacks, checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.core.status import flagged
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.minimize import LossJob, Minimum, draw_minimizers
from jaxrobust_kernels.numerics.arrays import Array

MAX_PARAMETERS = 4096


@any_mode
def sample_minimizer(
    key: jax.Array,
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    data: Any,
    *,
    optimizer: Any = None,
    tolerance: float = 1e-4,
    max_steps: int = 1000,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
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
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    loss = jax.tree_util.Partial(_one_number, loss)
    job = LossJob(loss, params, None, optimizer, tolerance, max_steps)
    return sample_functional(key, _Minimizer(job, size), data, options)


@dataclasses.dataclass(frozen=True)
class _Minimizer(OfPytree):
    job: LossJob
    size: int

    solve = staticmethod(draw_minimizers)
    without_derivative = "sample_minimizer"

    def cost(self, sample: Sample) -> Cost:
        return Cost(self.size)

    def prepare(self, sample: Sample) -> Prepared:
        # The loss of a row without weight need not be finite.
        rows, dtype, on_host = working_data(sample, sample.present)
        job = dataclasses.replace(self.job, rows=rows)
        return Prepared(job, sample.measure, dtype, on_host)

    def restore(
        self, sample: Sample, prepared: Prepared, draws: Any, estimate: Minimum
    ) -> Restored:
        if not is_traced(estimate) and (row := int(estimate.bad_row)) >= 0:
            place = f"in row {row}" if row < sample.num_rows else "at an atom of the prior's base"
            raise ValueError(
                f"loss or its gradient is not finite {place} at the given params; start elsewhere, "
                "or guard the logarithms and roots in loss."
            )
        (values, status), coarse = draws, sample.too_coarse(prepared.dtype)
        model = FunctionalModel(
            estimate=estimate.params,
            estimate_status=flagged(estimate.status, coarse),
            leverage=estimate.leverage,
        )
        return Restored(values, flagged(status, coarse), model)


def _parameter(path: Any, value: Any) -> Array:
    name = f"params{jax.tree_util.keystr(path)}"
    array = checks.numbers(name, value)
    if not (is_traced(array) or np.isfinite(np.asarray(array)).all()):
        raise ValueError(f"{name} is not finite; give a point at which to start.")
    return array


def _one_number(loss: Callable[[Any, Any], Any], params: Any, row: Any) -> jax.Array:
    leaves = jax.tree.leaves(value := callbacks.call("loss", loss, params, row))
    if len(leaves) != 1 or jnp.size(leaves[0]) != 1:
        raise ValueError(
            f"loss must return one number for one row, not {jax.tree.map(jnp.shape, value)}; "
            "sum its terms."
        )
    return jnp.reshape(leaves[0], ())
