"""The methods of a configured study."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeVar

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
from jaxrobust.study.scoring import REGIONS, Inference, infer
from jaxrobust.study.settings import Cell
from jaxrobust_kernels.numerics.linalg import matmul

Setting = TypeVar("Setting")


def method(cell: Cell) -> Partial:
    """The cell's ``fit``. It is the same for all laws, which therefore share its program."""
    used = cell.settings().keys() - {*cell.data_settings(), "num_replicates"}
    fit = _mean if cell.method == "mean" else _location if cell.model == "location" else _regression
    return Partial(fit, cell.only(*used))


def _given(value: Setting | None) -> Setting:
    assert value is not None, "This setting does not apply to the cell."
    return value


def _location(cell: Cell, key: jax.Array, x: jax.Array) -> Inference:
    options: dict[str, Any] = {"num_draws": cell.num_draws}
    if cell.prior == "dirichlet":
        from numpyro.distributions import Normal as Gaussian

        base = Gaussian(cell.base_centre, cell.base_scale).expand([x.shape[1]]).to_event(1)
        options["prior"] = DirichletProcess(_given(cell.concentration), base)
    u, affine = None if cell.directions == "median" else cell.directions, cell.method == "affine"
    if cell.method == "hr":
        posterior = sample_hr_median(key, x, **options)
    elif u is None:
        posterior = sample_median(key, x, p=_given(cell.p), affine=affine, **options)
    else:
        posterior = sample_quantile(key, x, u, p=_given(cell.p), affine=affine, **options)
    interval, kind = _given(cell.interval), _given(cell.kind)
    found = infer(posterior, level=cell.level, interval=interval, regions=tuple(REGIONS), kind=kind)
    if not cell.normal_limit:
        return found
    limit, (draws,) = normal_limit(x, u, p=_given(cell.p)), posterior.draws.values()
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
        k, log_det = len(self.centre), jnp.log(jnp.diagonal(self.root)).sum()
        return log_det + k / 2 * math.log(math.pi) - math.lgamma(k / 2 + 1)


def _mean(cell: Cell, key: jax.Array, x: jax.Array) -> Inference:
    """The sample mean, with Student's intervals and Hotelling's ellipsoid."""
    (n, k), mean = x.shape, x.mean(axis=0)
    covariance = matmul((x - mean[None]).T, x - mean[None]) / (n - 1) / n
    reach = float(special.stdtrit(n - 1, (1 + cell.level) / 2)) * jnp.sqrt(jnp.diagonal(covariance))
    critical = k * (n - 1) / (n - k) * float(special.fdtri(k, n - k, cell.level))
    region = _Hotelling(mean, jnp.linalg.cholesky(critical * covariance))
    estimate, lower, upper = ({"mean": a} for a in (mean, mean - reach, mean + reach))
    regions = {("mean", "confidence ellipsoid"): region} if k > 1 else None
    return Inference(estimate, lower, upper, np.True_, regions)


def _regression(cell: Cell, key: jax.Array, data: tuple[Any, jax.Array]) -> Inference:
    prior = {"prior": cell.prior} if cell.prior else {}
    family: Family = Normal()
    if cell.family == "t":
        family = StudentT(**prior)
    elif cell.family == "ep":
        family = ExponentialPower(**prior, power_max=cell.shape_max)
    form = cell.scale_form or "moment"
    if cell.method == "ml":
        cap: dict[str, Any] = {"shape_max": cell.shape_max} if cell.shape_max else {}
        return infer(fit_regression(*data, family=family, scale_form=form, **cap), level=cell.level)
    chains, warmup, draws = map(_given, (cell.num_chains, cell.num_warmup, cell.num_draws))
    sample = functools.partial(sample_regression, family=family, sampler=cell.method)
    posterior = sample(key, *data, num_chains=chains, num_warmup=warmup, num_draws=draws)
    if cell.family == "ep":
        scale = convert_scale(posterior.draws["scale"], posterior.draws["power"], form)
        posterior = dataclasses.replace(posterior, draws=posterior.draws | {"scale": scale})
    return infer(posterior, level=cell.level, interval=_given(cell.interval), regions=())
