"""Posteriors of regression quantiles under a Dirichlet process."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Functional, Prepared, Restored
from jaxrobust.bootstrap.measure import cluster_worth, total_mass
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks, design, pytrees, rows
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import BootstrapModel, Evidence
from jaxrobust.core.precision import fits_device
from jaxrobust.core.results import STATIC, Axis, Posterior
from jaxrobust.core.status import flagged
from jaxrobust.quantile_regression.conditioning import condition
from jaxrobust.quantile_regression.loadings import constant_of, deciding_rows, loading_moments
from jaxrobust.quantile_regression.restore import restore
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.quantile_regression import Fit, band_sizes, draw_fits

_SECONDS = 2.5e-8  # For each row, coefficient and level in one draw on all rows, on a CPU.
_SECONDS_ON_BANDS, _SETUP_ON_BANDS = 1e-9, 200
_LEAST_COST = 1e-15  # No weights can tell a level nearer to 0 or 1 from this.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantileRegressionModel(BootstrapModel):
    """What a posterior of regression quantiles was fitted to.

    Attributes:
        levels: The rows of ``estimate``, which is one of the best fits if there are several.
        deciding_rows: ``(coefficients, 2)``: the effective number of rows or clusters that raise
            each coefficient, and of those that lower it. None in files that do not hold it.
        like_quantile: Whether the coefficient is like an ordinary quantile of those.
        cluster_worth: With clusters, the independent rows that one is worth beyond each fit.
        constant: Without an intercept: the coefficients whose fitted values are all one, as those
            of a full set of dummies are, or zeros if there are none.
        moments: From ``loadings.loading_moments``; None in files that do not hold them.
    """

    levels: Array
    intercept: bool = dataclasses.field(metadata=STATIC)
    deciding_rows: Array | None = None
    like_quantile: Array | None = None
    cluster_worth: Array | None = None
    constant: Array | None = None
    moments: Array | None = None

    shows_estimate: ClassVar[bool] = True

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The sizes, the levels, and the rows behind each coefficient."""
        return dataclasses.replace(
            super().evidence(posterior, var),
            levels=self.levels,
            deciding_rows=self.deciding_rows,
            like_quantile=self.like_quantile,
            cluster_worth=None if self.cluster_worth is None else self.cluster_worth[..., None, :],
        )


@any_mode
def sample_quantile_regression(
    key: jax.Array,
    x: Any,
    y: Any,
    levels: Any,
    *,
    intercept: bool = True,
    where: Any = None,
    weights: Any = None,
    counts: Any = None,
    clusters: Any = None,
    prior: DirichletProcess | None = None,
    num_draws: int = 4000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the joint posterior of linear regression quantiles.

    Draw ``i`` minimises Koenker and Bassett's check loss under the weights of
    ``draw_weights(key, n, [i])``, which all levels share. No law of the errors is assumed.
    ``sample_quantile`` describes the options. Names of columns refer to a frame ``x``, and a
    prior's base draws rows ``(*x, y)`` of ``d + 1`` numbers.

    Args:
        key: A JAX PRNG key.
        x: ``(n, d)`` predictors: an array, list or data frame. A vector is one column, and None
            fits the intercept alone.
        y: ``(n,)`` responses.
        levels: One or several numbers strictly between 0 and 1.
        intercept: Whether to put a column of ones before ``x``.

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
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    checks.require_aligned(x, y=y)
    checks.require_aligned(y, where=where, weights=weights, counts=counts, clusters=clusters)
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, and static, not {intercept!r}.")
    return sample_functional(key, _Fits(y, _levels(levels), bool(intercept)), x, options)


@dataclasses.dataclass(frozen=True)
class _Fits(Functional):
    y: Any
    levels: Array
    intercept: bool

    solve = staticmethod(draw_fits)
    without_derivative = "sample_quantile_regression"
    row = "the columns of x and then y"

    def read(self, data: Any, where: Array | None) -> tuple[Any, tuple[str, ...] | None]:
        x, y, names = design.regression_rows(data, self.y, where, self.intercept)
        return (x, y), names

    def cost(self, sample: Sample) -> Cost:
        k = sample.data[0].shape[1] + self.intercept
        entries, num_fits = len(self.levels) * k, len(self.levels) * sample.options.num_draws
        if band_sizes(sample.measure, k, num_fits):
            return Cost(entries, _SECONDS_ON_BANDS * entries, _SETUP_ON_BANDS)
        return Cost(entries, _SECONDS * entries)

    def prepare(self, sample: Sample) -> Prepared:
        (x, y), present = sample.data, sample.present
        on_host = namespace(x, y) is np
        dtype = design.dtype_of(x, y)
        origins = np.zeros(x.shape[1], dtype), np.zeros(1, dtype)
        if present is not None:
            centred = self.intercept and is_traced(sample.where)
            (x, y), origins = zip(
                *(_weighed(a, present, dtype, centred) for a in (x, y)), strict=True
            )
        whitened = design.whiten("x", x, sample.names, self.intercept, present=present)
        xp = namespace(self.levels)
        costs = xp.stack([self.levels, 1 - self.levels], axis=1)
        costs = xp.where(costs > 0, xp.maximum(costs, _LEAST_COST), 0).astype(dtype)
        job, scaling = condition(x, y, present, whitened, self.intercept, costs, origins)
        shift = namespace(origins).pad(origins[0], (int(self.intercept), 0))
        whitened = whitened._replace(centre=whitened.centre + shift)
        constant = None if self.intercept else constant_of(whitened, x)
        return Prepared(job, sample.measure, dtype, on_host, (scaling, whitened, constant))

    def restore(self, sample: Sample, prepared: Prepared, draws: Fit, estimate: Fit) -> Restored:
        scaling, whitened, constant = prepared.context
        measure, dtype = prepared.measure, prepared.dtype
        if not prepared.on_host:
            with np.errstate(over="ignore"):
                scaling = jax.tree.map(lambda a: a.astype(dtype), scaling)
        values, status = restore(scaling, draws, estimate, total_mass(measure))
        if measure.prior is not None:
            status = flagged(status, sample.too_coarse(dtype))
        x, y = sample.data if is_traced(values) else jax.device_get(sample.data)

        def beyond(coef: Array, level: Array) -> Array:
            residuals = y - matmul(x, coef[self.intercept :, None]) - self.intercept * coef[0]
            return residuals * (1 - 2 * (level < 0.5)) > 0

        labels = design.labels(sample.names, x.shape[1], self.intercept)
        deciding, like_quantile = deciding_rows(whitened, measure, np.eye(len(labels), dtype=dtype))
        worth = cluster_worth(measure, beyond, values[0], self.levels)
        model = QuantileRegressionModel(
            estimate=values[0],
            estimate_status=status[0],
            levels=self.levels,
            intercept=self.intercept,
            deciding_rows=deciding,
            like_quantile=like_quantile,
            cluster_worth=None if worth is None else worth[:, 0],
            constant=constant,
            moments=loading_moments(whitened, measure),
        )
        ticks = None if is_traced(self.levels) else tuple(f"{a:.7g}" for a in self.levels)
        axes = Axis("level", ticks), Axis("coefficient", labels)
        return Restored({"coef": values[1:]}, status[1:], model, (("coef", axes),))


def _weighed(table: Array, present: Array, dtype: Any, centred: bool) -> tuple[Array, Array]:
    """The table without its weightless rows, which would set a column's scale, and its origin.

    Host data keep their digits: if they cannot be ``centred`` on the device, they stay as they are.
    """
    origin = np.zeros(table.shape[1], dtype)
    if is_traced(present) and isinstance(table, np.ndarray):
        if centred and table.size:
            return rows.without_offset(table, present, dtype)
        if not all(fits_device(np.unique(column)) for column in table.T):
            return table, origin
    return rows.replaced(table, ~present, present), origin


def _levels(value: Any) -> Array:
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
