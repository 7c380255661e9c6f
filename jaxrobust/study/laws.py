"""The data of a configured study, and the truth behind them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxrobust.location.estimates import quantile
from jaxrobust.location.tyler import hr_median
from jaxrobust.regression.theory import convert_scale
from jaxrobust.study.settings import LOCATION_LAWS, Cell
from jaxrobust_kernels import programs
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression import Noise, Slot, normal

_NUM_SAMPLES = 16


class _Law(NamedTuple):
    """The numbers of a location law. They are traced, so that all laws share one program."""

    index: Any
    df: float
    contamination: float
    inflation: float
    correlation: float


def _rows(key: jax.Array, law: _Law, n: int, k: int) -> jax.Array:
    noise = Noise(seed_from(key), jnp.result_type(float))
    u, v = noise.uniform(Slot.COEFFICIENTS, k, n), noise.uniform(Slot.CELLS, 1, n)
    chi_square = jnp.exp(noise.log_gamma(Slot.LATENT, law.df / 2, 1, n))
    spreads: dict[str, Any] = {
        "normal": 1.0,
        "t": lax.rsqrt(chi_square),
        "laplace": jnp.sqrt(-jnp.log(v)),
        "contaminated": jnp.where(v < law.contamination, law.inflation, 1),
    }
    spread = jnp.select(
        [law.index == LOCATION_LAWS.index(name) for name in spreads], list(spreads.values())
    )
    z = jnp.where(law.index == LOCATION_LAWS.index("skewed"), -jnp.log(u) - 1, spread * normal(u))
    # The symmetric root of a matrix with one correlation throughout.
    own, common = jnp.sqrt(1 - law.correlation), jnp.sqrt(1 + (k - 1) * law.correlation)
    return (own * z + (common - own) * z.mean(axis=0, keepdims=True)).T


def _simulate_location(size: Cell, law: _Law, truth: Any, key: jax.Array) -> tuple[Any, Any]:
    return _rows(key, law, size.n, size.k), truth


def _simulate_regression(size: Cell, shape: Any, truth: Any, key: jax.Array) -> tuple[Any, Any]:
    noise = Noise(seed_from(key), jnp.result_type(float))
    x = normal(noise.uniform(Slot.CELLS, size.n, size.k - 1))
    y = 1 + x.sum(axis=1) + noise.errors(size.distribution, shape, size.n)
    return (x if size.k > 1 else None, y), truth


@programs.jit("n")
def _estimates(target: Cell, law: _Law, n: int) -> tuple[jax.Array, jax.Array]:
    def estimate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = _rows(key, law, n, target.k)
        if target.method == "hr":
            found: Any = hr_median(x)
        else:
            assert target.p
            u = np.zeros(target.k) if target.directions == "median" else target.directions
            found = quantile(x, u, p=target.p, affine=target.method == "affine")
        return found.value, found.ok.all()

    return lax.map(estimate, jax.random.split(jax.random.key(0), _NUM_SAMPLES))


@functools.cache
def _location_truth(target: Cell, law: _Law, n: int) -> tuple[Any, float]:
    """The mean of the method's own estimate over huge samples, and its largest standard error."""
    values, ok = jax.device_get(_estimates(target, law, n))
    if not ok.all():
        raise ValueError(f"The truth could not be computed for {target.settings()}.")
    return values.mean(axis=0), float(values.std(axis=0, ddof=1).max() / math.sqrt(_NUM_SAMPLES))


def simulator(cell: Cell) -> tuple[Partial, float]:
    """The cell's ``simulate``, and the standard error of its truth, which is 0 if that is exact."""
    return _location(cell) if cell.model == "location" else (_regression(cell), 0.0)


def _regression(cell: Cell) -> Partial:
    shape = cell.df or cell.power
    truth: dict[str, Any] = {"coef": np.ones(cell.k)}
    if cell.family == cell.distribution == "t":
        truth |= {"scale": np.array(1.0), "df": np.array(shape)}
    elif cell.scale_form and cell.distribution == "ep":
        truth |= {"scale": convert_scale(1, shape, cell.scale_form), "power": np.array(shape)}
    return Partial(_simulate_regression, cell.only("n", "k", "distribution"), shape, truth)


def _location(cell: Cell) -> tuple[Partial, float]:
    index, size = LOCATION_LAWS.index(cell.distribution), cell.only("n", "k")
    outliers = cell.contamination or 0.0, cell.inflation or 1.0
    law = _Law(index, cell.df or 3.0, *outliers, cell.correlation or 0.0)
    symmetric = cell.directions in (None, "median") and cell.distribution != "skewed"
    if cell.method == "mean" or symmetric:
        return Partial(_simulate_location, size, law, np.zeros(cell.k)), 0.0
    # Together the samples have 256 times the rows of a data set, as far as memory allows.
    rows = min(max(2**17, 2 ** math.ceil(math.log2(16 * cell.n))), 2**25 // cell.k)
    value, error = _location_truth(cell.only("k", "method", "p", "directions"), law, rows)
    return Partial(_simulate_location, size, law, value), error
