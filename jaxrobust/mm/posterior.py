"""The Bayesian-bootstrap posterior of an MM regression."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.bootstrap.driver import sample_functional
from jaxrobust.bootstrap.functional import Cost, Functional, Prepared, Restored
from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.bootstrap.sample import Options, Sample
from jaxrobust.core import checks, design, pytrees
from jaxrobust.core.backend import is_traced, rearranged
from jaxrobust.core.precision import is_coarse
from jaxrobust.core.resistant import ResistantFit
from jaxrobust.core.results import STATIC, Axis, Posterior, warn
from jaxrobust.core.status import Status, flagged
from jaxrobust.core.threads import blas_for
from jaxrobust.mm import conditioning
from jaxrobust.mm.conditioning import Scaling
from jaxrobust.mm.loadings import Moments, leverages
from jaxrobust.mm.rival import Rival, rival_of
from jaxrobust_kernels import mm as kernels
from jaxrobust_kernels import programs
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.mm import Estimate
from jaxrobust_kernels.numerics.arrays import Array, absolute, anywhere, namespace, operand
from jaxrobust_kernels.numerics.linalg import MAX_DENSE, matmul
from jaxrobust_kernels.regression import ScaledRows

_SECONDS, _SECONDS_PER_PRODUCT = 4e-8, 5e-10  # That a row adds to a draw on a CPU.
_COARSEST = 0.01  # The rounding of a draw's equations, in standard errors.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class MMRegressionModel(FunctionalModel):
    """What the posterior of an MM regression was fitted to.

    Attributes:
        estimate: The MM estimate of the coefficients.
        scale: The S-estimate of the errors' scale, which is their standard deviation if they are
            normal. A row more than 4.685 scales from the fit has no weight in it.
        resistant: A second solution that is about as good, if the estimate follows leverage points
            which that one rejects. Some of the draws then lie around it.
        moments: For ``loadings.leverage_of``; None for a large design.
    """

    scale: Array
    intercept: bool = dataclasses.field(metadata=STATIC)
    coef_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    resistant: ResistantFit | None = None
    moments: Moments | None = None

    shows_estimate: ClassVar[bool] = True

    def resistant_fit(self) -> ResistantFit | None:
        """``resistant``."""
        return self.resistant

    @property
    def resistant_coef(self) -> Array:
        """The solution that judges the rows: the second one if there is any."""
        if (found := self.resistant) is None:
            return self.estimate
        return namespace(found, self.estimate).where(found.carried, found.coef, self.estimate)


@any_mode
def sample_mm_regression(
    key: jax.Array,
    x: Any,
    y: Any,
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
    """Draw from the posterior of a linear regression that resists outlying predictors.

    The MM estimate (Yohai 1987) withstands up to half of the rows, and is 95% efficient for normal
    errors. Draw ``i`` solves its equations under the weights of ``draw_weights(key, n, [i])``, with
    corrections for leverage and for unequal spreads, so no law of the errors is assumed.
    ``sample_quantile`` describes the options. Names of columns refer to a frame ``x``, and a
    prior's base draws rows ``(*x, y)``.

    Args:
        key: A JAX PRNG key. Without a prior, the estimate does not depend on it.
        x: ``(n, d)`` predictors: an array, list or data frame. A vector is one column, and None
            fits the intercept alone.
        y: ``(n,)`` responses.
        intercept: Whether to put a column of ones before ``x``.

    Returns:
        A ``Posterior`` whose ``draws["coef"]`` is ``(num_draws, coefficients)``, with the intercept
        first. Its ``model`` has the ``estimate`` and its ``scale``. If bad leverage points may
        carry even this estimate, a warning and ``model.resistant`` say so.

    Example:
        >>> import jax, jaxrobust
        >>> school = jaxrobust.datasets.school().dropna()
        >>> jaxrobust.sample_mm_regression(jax.random.key(0), school.income, school.expenditure)
        Posterior(draws={'coef': (4000, 2)}, num_chains=1, num_rows=50)
    """
    options = Options(where, weights, counts, clusters, prior, num_draws, batch_size, mesh)
    checks.require_aligned(x, y=y)
    checks.require_aligned(y, where=where, weights=weights, counts=counts, clusters=clusters)
    checks.require_choice("intercept", intercept, (True, False))
    posterior = sample_functional(key, _MM(y, bool(intercept)), x, options)
    model = posterior.model
    model = dataclasses.replace(model, resistant=(found := model.resistant.labelled(y, x)))
    if not is_traced(posterior) and found.carried:
        warn(found.explain(model.coef_names, model.estimate))
    return dataclasses.replace(posterior, model=model)


class _Context(NamedTuple):
    estimate: Array
    scale: Array
    mixing: Array
    leverage: Array
    status: Array
    moments: Moments | None
    rival: Rival


@dataclasses.dataclass(frozen=True)
class _MM(Functional):
    y: Any
    intercept: bool

    solve = staticmethod(kernels.draw_fits)
    without_derivative = "sample_mm_regression"
    row = "the columns of x and then y"

    def read(self, data: Any, where: Array | None) -> tuple[Any, tuple[str, ...] | None]:
        x, y, names = design.regression_rows(data, self.y, where, self.intercept)
        return (x, y), names

    def cost(self, sample: Sample) -> Cost:
        k = sample.data[0].shape[1] + self.intercept
        return Cost(k, _SECONDS + _SECONDS_PER_PRODUCT * k * min(k, MAX_DENSE), setup=1)

    def prepare(self, sample: Sample) -> Prepared:
        x, y = sample.data
        with blas_for(x.size * x.shape[1]):
            return self._prepare(sample, design.dtype_of(x, y))

    def _prepare(self, sample: Sample, dtype: Any) -> Prepared:
        (x, y), measure = sample.data, sample.measure
        valid = design.whiten("x", x, sample.names, self.intercept, present=sample.present).valid
        masses = np.ones(len(y)) if measure.masses is None else measure.masses
        table, eps = joined(x, y, dtype)
        if prior := measure.prior:
            atoms = _mean_atoms(prior)
            xp = jnp if is_traced(table, atoms) else np
            table = xp.concatenate([xp.asarray(table), xp.asarray(atoms, table.dtype)])
            shares = prior.concentration * np.full(len(atoms), 1 / len(atoms))
            masses = namespace(masses, shares).concatenate([masses, shares])
        # Concrete rows without weight are left out, so that padding changes nothing.
        used = slice(None) if is_traced(table, masses) else np.asarray(masses) > 0
        rows, masses, scaling, found = fit(
            table[used], eps, masses[used], self.intercept, dtype, sample.names
        )
        observed = (np.arange(len(table)) < len(y))[used]
        job, mixing, spread = conditioning.around(
            rows, masses, observed, found, scaling, self.intercept
        )
        as_given = functools.partial(_as_given, used, len(y))
        xp, valid = namespace(job, valid), valid & ~found.exact
        job = job._replace(table=operand(as_given(job.table)))
        leverage, moments = leverages(job.table[:, :-2], job.table[:, -2], measure, mixing)
        rival = rival_of(rows, masses, scaling, found, spread, measure, as_given)
        rival = rival.if_carried(valid & sample.valid)
        status = xp.where(found.converged, Status.OK, Status.NOT_CONVERGED)
        status = xp.where(valid, status, Status.INVALID_INPUT).astype("int32")
        estimate, scale = scaling.coefficients(found.coef), scaling.size * found.scale
        with np.errstate(over="ignore"):
            job = jax.tree.map(lambda a: a.astype(dtype), job)._replace(valid=valid)
        context = _Context(estimate, scale, mixing, leverage, status, moments, rival)
        return Prepared(job, measure, dtype, namespace(x, y) is np, context)

    def restore(self, sample: Sample, prepared: Prepared, draws: Any, estimate: None) -> Restored:
        context, dtype = prepared.context, prepared.dtype
        if not prepared.on_host:
            with np.errstate(over="ignore"):
                context = jax.tree.map(
                    lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, context
                )
        coef = context.rival.mixed(_in_units(draws[0], context), prepared.measure)
        coef, status, context = _judged(coef, draws[1], context)
        masses = prepared.measure.masses
        size = len(sample.data[1]) if masses is None else masses.sum()
        status = flagged(status, np.True_ & (jnp.finfo(dtype).eps * size**0.5 > _COARSEST))
        if prepared.measure.prior is not None:
            status = flagged(status, sample.too_coarse(dtype))
        labels = design.labels(sample.names, sample.data[0].shape[1], self.intercept)
        second = context.rival.fit
        rejected = rearranged(lambda a: a[: sample.num_rows], second.rejected)
        model = MMRegressionModel(
            estimate=context.estimate,
            estimate_status=context.status,
            leverage={"coef": context.leverage},
            scale=context.scale,
            intercept=self.intercept,
            coef_names=labels,
            resistant=dataclasses.replace(second, rejected=rejected),
            moments=context.moments,
        )
        return Restored({"coef": coef}, status, model, (("coef", (Axis("coefficient", labels),)),))


def _as_given(used: Array | slice, n: int, values: Array) -> Array:
    """Values for the ``used`` rows and atoms, at the places of the ``n`` rows; zero elsewhere."""
    if isinstance(used, slice):
        return values[:n]
    whole = np.zeros((len(used), *values.shape[1:]), values.dtype)
    whole[used] = values
    return whole[:n]


@programs.jit()
def _mean_atoms(prior: Any) -> jax.Array:
    return prior.atoms(jnp.int32(-1))


def joined(x: Array, y: Array, dtype: Any) -> tuple[Array, Array]:
    """One table, in float64 on the host unless it is traced, and the rounding of each column."""
    eps = np.concatenate([design.precision(a).repeat(a.shape[1]) for a in (x, y)])
    if is_traced(x, y):
        table = jnp.concatenate([jnp.asarray(a, dtype) for a in (x, y)], axis=1)
        return table, np.maximum(eps, jnp.finfo(dtype).eps)
    return np.concatenate([np.asarray(a, np.float64) for a in (x, y)], axis=1), eps


def fit(
    table: Array,
    eps: Array,
    masses: Array,
    intercept: bool,
    dtype: Any,
    names: tuple[str, ...] | None,
) -> tuple[ScaledRows, Array, Scaling, Estimate]:
    """Scaled rows, their masses in the same dtype, the way back, and their MM estimate."""
    traced = is_traced(table, masses)
    masses = masses if is_traced(masses) else np.asarray(masses)
    rows, scaling = conditioning.standardise(table, eps, masses > 0, intercept, dtype)
    masses = masses.astype(rows.y.dtype)
    found = kernels.estimate(rows, masses)
    if not traced and found.exact:
        on_fit = rows.sizes(found.s_coef) <= rows.tolerance(found.s_coef)
        labels = design.labels(names, table.shape[1] - 1, intercept)
        raise ValueError(_explain_exact(on_fit, scaling, found.s_coef, labels))
    return rows, masses, scaling, found


def _explain_exact(on_fit: Array, scaling: Scaling, coef: Array, labels: tuple[str, ...]) -> str:
    values = scaling.coefficients(coef)
    noise = 1e-9 * scaling.size * absolute(scaling.columns.mixing).max(axis=1)
    terms = [
        f"{a} = {b:z.6g}" for a, b in zip(labels, values * (absolute(values) > noise), strict=True)
    ]
    return (
        f"An MM fit has no scale here, because {on_fit.sum()} of the {len(on_fit)} rows, with over "
        f"half of the weight, lie exactly on the fit with {', '.join(terms[:10])}"
        f"{', ...' * (len(terms) > 10)}. Quantile regression suits such data, or "
        "StudentT(rounding=...) if y is rounded."
    )


@anywhere()
def _in_units(whitened: Array, context: _Context) -> Array:
    return context.estimate[None] + matmul(whitened.astype(context.mixing.dtype), context.mixing)


@anywhere()
def _judged(coef: Array, status: Array, context: _Context) -> tuple[Array, Array, _Context]:
    """The draws, their statuses, and the context with NaN if it is invalid."""
    xp, (estimate, scale, mixing, leverage, own, *_) = namespace(coef, context), context
    coarse = is_coarse(estimate, absolute(mixing).max(axis=0)).any()
    status = flagged(xp.where(own == Status.OK, status, own), coarse)
    status = flagged(status, ~xp.isfinite(coef).all(axis=1), Status.OUT_OF_RANGE)
    coef = xp.where((status == Status.INVALID_INPUT)[:, None], xp.nan, coef)
    estimate, scale = (xp.where(own == Status.INVALID_INPUT, xp.nan, a) for a in (estimate, scale))
    leverage = xp.nan_to_num(leverage)
    return coef, status, context._replace(estimate=estimate, scale=scale, leverage=leverage)
