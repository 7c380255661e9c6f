"""Posteriors of regression quantiles under a Dirichlet process."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.prior import DirichletProcess, checked_process, checked_schedule
from jaxrobust.core import checks, design
from jaxrobust.core.backend import is_traced, on_mesh, refuse_derivatives
from jaxrobust.core.model import BootstrapModel, Evidence
from jaxrobust.core.precision import atom_dtype, too_coarse
from jaxrobust.core.results import STATIC, Axis, Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.quantile_regression.conditioning import condition, leave_out, restore
from jaxrobust.quantile_regression.loadings import deciding_rows
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.quantile_regression.posterior import sample

_LEAST_COST = 1e-15  # No weights can tell a level nearer to 0 or 1 from this.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantileRegressionModel(BootstrapModel):
    """What a posterior of regression quantiles was fitted to.

    Attributes:
        levels: The rows of ``estimate``, which is one of the best fits if there are several.
        deciding_rows: ``(coefficients, 2)``: the effective number of rows or clusters that raise
            each coefficient, and of those that lower it. None in files that do not hold it.
        like_quantile: Whether the coefficient is like an ordinary quantile of those.
        cluster_worth: With clusters, the independent rows that one is worth beyond each fit.
    """

    levels: Array
    intercept: bool = dataclasses.field(metadata=STATIC)
    deciding_rows: Array | None = None
    like_quantile: Array | None = None
    cluster_worth: Array | None = None

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, the levels, and the rows behind each coefficient."""
        return dataclasses.replace(
            super().evidence(posterior, var),
            levels=self.levels,
            deciding_rows=self.deciding_rows,
            like_quantile=self.like_quantile,
            cluster_worth=None if self.cluster_worth is None else self.cluster_worth[..., None, :],
        )


def sample_quantile_regression(
    key: jax.Array,
    x: Any,
    y: Any,
    levels: Any,
    *,
    intercept: bool = True,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    counts: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the joint posterior of linear regression quantiles.

    Draw ``i`` minimises Koenker and Bassett's check loss under the weights of
    ``draw_weights(key, n, [i])``, which all levels share. No law of the errors is assumed.

    Args:
        key: A JAX PRNG key.
        x: ``(n, d)`` predictors: an array, list or data frame. A vector is one column, and None
            fits the intercept alone.
        y: ``(n,)`` responses.
        levels: One or several numbers strictly between 0 and 1.
        intercept: Whether to put a column of ones before ``x``.
        prior: A ``DirichletProcess`` whose base draws rows ``(*x, y)`` of ``d + 1`` numbers, or
            None for the Bayesian bootstrap.
        num_draws: Static.
        counts: ``(n,)`` whole numbers: how many observations each row stands for.
        batch_size: Draws in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the draws.

    Returns:
        A ``Posterior`` whose ``draws["coef"]`` is ``(num_draws, levels, coefficients)``, with the
        intercept first.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()
        >>> x, y = iris.petal_length, iris.petal_width
        >>> jaxrobust.sample_quantile_regression(jax.random.key(0), x, y, [0.1, 0.9])
        Posterior(draws={'coef': (4000, 2, 2)}, num_chains=1, num_rows=150)
    """
    checks.require_aligned(x, y=y, counts=counts)
    checks.require_aligned(y, counts=counts)
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, and static, not {intercept!r}.")
    key, y, levels, intercept = (
        checks.key(key),
        design.response(y),
        _levels(levels),
        bool(intercept),
    )
    n = len(y)
    (x, names), counts = design.predictors("x", x, n), checks.counts(counts, n)
    labels = design.labels(names, x.shape[1], intercept)
    schedule = checked_schedule(num_draws, batch_size, mesh, n, key, x, y, counts, prior)
    checks.require_size(
        "num_draws times the size of one draw", schedule.num_draws * len(levels) * len(labels)
    )
    fewest = n if counts is None else 1
    process = checked_process(prior, x.shape[1] + 1, "the columns of x and then y", fewest)
    on_device = namespace(x, y) is jnp
    dtype = jnp.result_type(*(_float(a) for a in (x, y) if isinstance(a, jax.Array) == on_device))

    x, y, levels, process = refuse_derivatives(
        "sample_quantile_regression", (x, y, levels, process)
    )
    x, y = leave_out(x, counts), leave_out(y[:, None], counts)
    whitened = design.whiten("x", x, names, intercept)
    data, frame = condition(x, y, whitened, intercept, counts, dtype)
    xp = namespace(levels)
    costs = xp.stack([levels, 1 - levels], axis=1)
    costs = xp.where(costs > 0, xp.maximum(costs, _LEAST_COST), 0).astype(dtype)
    draws, estimates = sample(*on_mesh(mesh, (key, data, costs, process)), **schedule._asdict())

    size = np.float64(n) if counts is None else counts.sum()
    on_host = not (on_device or is_traced(draws))
    values, status = restore(frame, draws, estimates, size, on_host)
    xp = namespace(values)
    if process is not None:
        rounded = min(atom_dtype(process), dtype, key=lambda a: np.dtype(a).itemsize)
        coarse = too_coarse(x * 1.0, rounded, size) | too_coarse(y * 1.0, rounded, size)
        status = xp.where(coarse & (status == Status.OK), np.int32(Status.LOW_PRECISION), status)
    invalid = (status[1:] == Status.INVALID_INPUT).any(axis=1)
    overall = xp.where(invalid, np.int32(Status.INVALID_INPUT), status[1:].max(axis=1))
    warn_of_failures(overall, "draws")
    rows, like_quantile = deciding_rows(whitened, counts, np.eye(len(labels), dtype=dtype))
    model = QuantileRegressionModel(
        estimate=values[0],
        estimate_status=status[0],
        levels=xp.asarray(levels, values.dtype),
        num_observations=xp.asarray(size, values.dtype),
        intercept=intercept,
        concentration=0.0 if process is None else process.concentration,
        deciding_rows=xp.asarray(rows, values.dtype),
        like_quantile=xp.asarray(like_quantile),
    )
    ticks = None if is_traced(levels) else tuple(f"{a:.7g}" for a in np.asarray(levels))
    axes = Axis("level", ticks), Axis("coefficient", labels)
    return Posterior({"coef": values[1:]}, overall, model, 1, n, names, (("coef", axes),))


def _float(array: checks.Values) -> Any:
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating):
        return jnp.promote_types(array.dtype, "float32")
    return jnp.result_type(float)


def _levels(value: Any) -> checks.Values:
    levels = checks.numbers("levels", value)
    if levels.ndim > 1 or levels.size == 0:
        raise ValueError(
            f"levels must be a number or a vector of them, such as [0.5, 0.9], not shape "
            f"{levels.shape}."
        )
    if is_traced(levels):
        return levels.reshape(-1)
    host = np.asarray(levels, np.float64).reshape(-1)
    if (bad := ~((host > 0) & (host < 1))).any():
        raise ValueError(
            f"levels must lie strictly between 0 and 1, but entry {bad.argmax()} is "
            f"{host[bad.argmax()]}; 0.9 is the 90th percentile."
        )
    return host
