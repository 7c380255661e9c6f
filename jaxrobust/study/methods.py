"""The methods of a configured study."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import special

from jaxrobust.bootstrap.prior import DirichletProcess
from jaxrobust.location.limit import normal_limit
from jaxrobust.location.posterior import sample_median, sample_quantile
from jaxrobust.location.tyler import sample_hr_median
from jaxrobust.regression.families import ExponentialPower, Family, Normal, StudentT
from jaxrobust.regression.likelihood import fit_regression
from jaxrobust.regression.posterior import sample_regression
from jaxrobust.regression.theory import convert_scale
from jaxrobust.study.cells import Cell
from jaxrobust.study.laws import data_settings
from jaxrobust.study.scoring import REGIONS, Inference, infer
from jaxrobust_kernels.numerics.linalg import matmul


def method(cell: Cell) -> Partial:
    """The cell's ``fit``. It is the same for all laws, which therefore share its program."""
    unused: Any = dict.fromkeys({*data_settings(cell), "num_replicates"} - {"model"})
    fit = (
        _regression if cell.model == "regression" else _mean if cell.method == "mean" else _location
    )
    return Partial(fit, dataclasses.replace(cell, **unused))


def _location(cell: Cell, key: jax.Array, x: jax.Array) -> Inference:
    options: dict[str, Any] = {"num_draws": cell.num_draws}
    if cell.prior == "dirichlet":
        from numpyro.distributions import Normal as Gaussian

        base = Gaussian(cell.base_centre, cell.base_scale).expand([x.shape[1]]).to_event(1)
        options["prior"] = DirichletProcess(cell.concentration, base)
    u = None if cell.directions in (None, "median") else cell.directions
    if cell.method == "hr":
        posterior = sample_hr_median(key, x, **options)
    else:
        options |= {"p": cell.p, "affine": cell.method == "affine"}
        posterior = (
            sample_median(key, x, **options) if u is None else sample_quantile(key, x, u, **options)
        )
    found = infer(
        posterior, level=cell.level, interval=cell.interval, regions=tuple(REGIONS), kind=cell.kind
    )
    if not cell.normal_limit:
        return found
    limit, (draws,) = normal_limit(x, u, p=cell.p), posterior.draws.values()
    distance = limit_distance((draws - limit.mean[None]) / limit.sd[None])
    return found._replace(extras={"limit_distance": distance, "limit_unstable": ~limit.ok.all()})


def limit_distance(z: jax.Array) -> jax.Array:
    """The Cramér-von Mises distance of draws from the standard normal law, averaged over entries.

    The part that is due to the finite number of draws is subtracted.
    """
    size = len(z)
    shares = jax.scipy.special.ndtr(jnp.sort(z.reshape(size, -1).T))
    squares = jnp.mean((shares - (jnp.arange(size)[None] + 0.5) / size) ** 2)
    return squares + 1 / (12 * size**2) - 1 / (6 * size)


class _Hotelling(NamedTuple):
    """The points ``centre + root @ z`` with ``z`` in the unit ball."""

    centre: jax.Array
    root: jax.Array

    def contains(self, point: jax.Array) -> jax.Array:
        z = jax.scipy.linalg.solve_triangular(self.root, point - self.centre, lower=True)
        return jnp.sum(z**2) <= 1

    @property
    def log_volume(self) -> jax.Array:
        k = len(self.centre)
        return (
            jnp.log(jnp.diagonal(self.root)).sum()
            + k / 2 * math.log(math.pi)
            - math.lgamma(k / 2 + 1)
        )


def _mean(cell: Cell, key: jax.Array, x: jax.Array) -> Inference:
    """The sample mean, with Student's intervals and Hotelling's ellipsoid."""
    (n, k), mean = x.shape, x.mean(axis=0)
    covariance = matmul((x - mean[None]).T, x - mean[None]) / (n - 1) / n
    reach = float(special.stdtrit(n - 1, (1 + cell.level) / 2)) * jnp.sqrt(jnp.diagonal(covariance))
    critical = k * (n - 1) / (n - k) * float(special.fdtri(k, n - k, cell.level))
    region = _Hotelling(mean, jnp.linalg.cholesky(critical * covariance))
    estimate, lower, upper = ({"mean": a} for a in (mean, mean - reach, mean + reach))
    return Inference(
        estimate,
        lower,
        upper,
        np.True_,
        {("mean", "confidence ellipsoid"): region} if k > 1 else None,
    )


def _regression(cell: Cell, key: jax.Array, data: tuple[Any, jax.Array]) -> Inference:
    prior = {"prior": cell.prior} if cell.prior else {}
    family: Family = Normal()
    if cell.family == "t":
        family = StudentT(**prior)
    elif cell.family == "ep":
        family = ExponentialPower(**prior, power_max=cell.shape_max)
    form = cell.scale_form or "moment"
    if cell.method == "ml":
        cap = {"shape_max": cell.shape_max} if cell.shape_max else {}
        return infer(fit_regression(*data, family=family, scale_form=form, **cap), level=cell.level)
    counts = {name: getattr(cell, name) for name in ("num_chains", "num_warmup", "num_draws")}
    posterior = sample_regression(key, *data, family=family, sampler=cell.method, **counts)
    if cell.family == "ep":
        scale = convert_scale(posterior.draws["scale"], posterior.draws["power"], form)
        posterior = dataclasses.replace(posterior, draws=posterior.draws | {"scale": scale})
    return infer(posterior, level=cell.level, interval=cell.interval, regions=())
