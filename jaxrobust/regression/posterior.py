"""Posteriors of regressions, by Markov chains."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxrobust.analysis.convergence import have_mixed
from jaxrobust.core import checks
from jaxrobust.core.backend import is_tracing, on_mesh, placed_like
from jaxrobust.core.options import explains_lacking
from jaxrobust.core.precision import MIN_DRAWS, SD_PER_DEVIATION, is_coarse
from jaxrobust.core.results import Axis, Posterior, warn, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust.core.threads import blas_for
from jaxrobust.regression.carried import Moments, resistant_fit
from jaxrobust.regression.conditioning import LEAST_LOG_SCALE, MOST_LOG_SCALE
from jaxrobust.regression.families import Family, StudentT
from jaxrobust.regression.problem import (
    RegressionProblem,
    in_dtype,
    prepare_with_pilot,
)
from jaxrobust.regression.running import Lengths, run_chains
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, anywhere, namespace
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.regression import SAMPLERS, Draws

_COLLAPSED_SHARE = 0.01  # Of a chain's draws.
_MOST_FETCHED = 2**23  # Entries of the draws. More are judged on the device, if the data are there.


@any_mode
@explains_lacking
def sample_regression(
    key: jax.Array,
    x: Any,
    y: Any,
    *,
    family: Family = StudentT(),
    intercept: bool = True,
    scale_x: Any = None,
    where: Any = None,
    censored: Any = None,
    coef_prior: Mapping[Any, Any] | None = None,
    sampler: str = "gibbs",
    num_chains: int = 4,
    num_warmup: int = 1000,
    num_draws: int = 1000,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Posterior:
    """Draw from the posterior of a linear regression under an objective prior.

    Args:
        key: A JAX PRNG key.
        x: ``(n, k)`` predictors: an array, list or data frame. None fits location and scale.
        y: ``(n,)`` responses.
        family: The law of the errors and the prior of its shape.
        intercept: Whether to add a column of ones in front of ``x``.
        scale_x: ``(n, q)`` predictors of the log scale, without a constant.
        where: A boolean for each row, or the name of such a column of ``x``. Rows where it is
            False are absent, whatever they hold.
        censored: ``(lower, upper)`` detection limits: each None, a number, one for each row, or the
            name of such a column of ``x``. A response at or beyond one is known only to be so.
        coef_prior: NumPyro distributions, in the data's units, by the name or the number of their
            coefficient. The other coefficients keep a flat prior.
        sampler: "gibbs", "mixture" or "nuts".
        num_chains: Static, like the other counts.
        num_warmup: Steps that each chain discards. The default sampler takes them in blocks.
        num_draws: Draws kept from each chain.
        batch_size: Chains in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the chains.

    Returns:
        A ``Posterior`` whose ``draws`` are "coef", "scale", "df" or "power" unless that is fixed,
        and "scale_slope", the change in log scale for a unit of each column, given a ``scale_x``.
        If bad leverage points carry the fit, a warning and ``model.resistant`` say so.

    Example:
        >>> import jax, jaxrobust
        >>> school = jaxrobust.datasets.school().dropna()
        >>> jaxrobust.sample_regression(jax.random.key(0), school.income, school.expenditure)
        Posterior(draws={'coef': (4000, 2), 'df': (4000,), 'scale': (4000,)}, num_chains=4, num_rows=50)
    """  # noqa: E501
    key = checks.key(key)
    checks.require_choice("sampler", sampler, tuple(SAMPLERS))
    num_chains = checks.positive_integer("num_chains", num_chains)
    num_draws = checks.positive_integer("num_draws", num_draws)
    num_warmup = checks.positive_integer("num_warmup", num_warmup, 0)
    checks.require_size("num_warmup", num_warmup, 10**9)
    problem, pilot = prepare_with_pilot(
        x, y, family, intercept, scale_x, where, censored, coef_prior, sampler
    )
    target, model = problem.target, problem.model
    size = len(target.w) + len(target.z) + 2
    checks.require_size("The number of entries of all draws", num_chains * num_draws * size)
    if batch_size is not None:
        batch_size = checks.positive_integer("batch_size", batch_size)
        checks.require_size(
            "batch_size times the size of x", min(batch_size, num_chains) * target.w.size
        )

    traced, entries = is_tracing(key, problem), num_chains * size
    on_device = traced or (problem.on_device and num_draws * entries > _MOST_FETCHED)
    lengths = Lengths(num_chains, num_warmup, num_draws)
    chains = run_chains(key, target, sampler, lengths, traced, on_device, batch_size, mesh)
    if on_device:
        # Names and the given number of rows are static, and would each compile it again.
        nameless = dataclasses.replace(model, coef_names=(), names=None, scale_names=None)
        bare = dataclasses.replace(problem, model=nameless, num_rows=0)
        draws, status, moments = _judge(on_mesh(mesh, bare), chains, dtype=target.y.dtype)
    else:
        dtype = target.y.dtype if problem.on_device else np.float64
        with blas_for(num_draws * entries * size):
            draws, status, moments = _judge(jax.device_get(problem), chains, dtype=dtype)
        if problem.on_device:
            draws, status = on_mesh(mesh, placed_like((draws, status), key))
    warn_of_failures(status, "draws")
    with blas_for(target.w.size * len(target.w)):
        found = resistant_fit(pilot, moments if traced else jax.device_get(moments))
    if problem.on_device or traced:
        found = jax.device_put(in_dtype(found, target.y.dtype))
    found = found.labelled(y, x)
    model = dataclasses.replace(model, resistant=found)
    if not traced and found.carried:
        warn(found.explain(model.coef_names, np.median(np.asarray(draws["coef"]), axis=0)))
    axes = {
        "coef": (Axis("coefficient", model.coef_names),),
        "scale": (),
        family.shape_name: (),
        "scale_slope": (Axis("scale_column", model.scale_names),),
    }
    return Posterior(
        draws,
        status,
        model,
        num_chains,
        problem.num_rows,
        model.names,
        tuple((name, own) for name, own in axes.items() if name in draws),
        markov=True,
        without_mean=("df", "power"),
    )


@anywhere("dtype")
def _judge(
    problem: RegressionProblem, chains: Draws, dtype: DTypeLike
) -> tuple[dict[str, Array], Array, Moments]:
    """The ``(chain, draw)`` parameters in the data's units and ``dtype``, statuses and moments."""
    parameters, diverging = chains
    xp, target, shape = namespace(problem, parameters), problem.target, diverging.shape
    draws = in_dtype(problem.draws(parameters), dtype)
    draws = {name: a.reshape(-1, *a.shape[2:]) for name, a in draws.items()}
    table = xp.concatenate([a.reshape(len(a), -1).T for a in draws.values()])
    deviations = table - table[:, :1]
    spread = xp.abs(deviations - deviations.mean(axis=1, keepdims=True)).mean(axis=1)
    lost = is_coarse(table[:, 0], SD_PER_DEVIATION * spread)
    coarse = lost[: len(target.w)].any() & (len(table.T) >= MIN_DRAWS)
    # Past a few million rows, the rounding of a float32 log likelihood decides acceptances.
    coarse |= target.num_rows * xp.finfo(target.y.dtype).eps > 0.5
    extents = xp.abs(target.z).max(axis=1)[None, None]
    reach = (xp.abs(parameters.scale_coef) * extents).max(-1, initial=0)
    fallen = (parameters.log_scale < LEAST_LOG_SCALE) | (reach > -2 * LEAST_LOG_SCALE)
    faults = {
        Status.NOT_MIXED: ~have_mixed(table.reshape(-1, *shape)),
        Status.LOW_PRECISION: coarse | ~xp.isfinite(table).all(axis=0).reshape(shape),
        Status.OUT_OF_RANGE: (target.excess > 0) & (parameters.log_scale > MOST_LOG_SCALE),
        Status.COLLAPSED: fallen.mean(axis=1, keepdims=True) > _COLLAPSED_SHARE,
        Status.DIVERGED: diverging,
    }
    status = xp.zeros(shape, "int32")
    for fault, found in faults.items():
        status = xp.where(found, np.int32(fault), status)
    status = xp.where(problem.status == Status.OK, status, problem.status)
    coef = parameters.coef.reshape(-1, len(target.w)).T
    mean = coef.mean(axis=1, keepdims=True)
    covariance = matmul(coef - mean, (coef - mean).T) / len(table.T)
    moments = Moments(mean[:, 0], covariance, problem.status == Status.OK)
    return dict(sorted(draws.items())), status.ravel(), moments
