"""Fits of rounded responses are exact, and mix as well as plain ones."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
import quadrature
from jaxrobust import ReliabilityWarning, StudentT, sample_regression
from jaxrobust_kernels.regression import densities

KEY = jax.random.key(0)


def responses(n):
    rng = np.random.default_rng(n)
    x = rng.normal(size=n)
    typical = np.round(0.3 * x + 0.45 * rng.standard_t(4, n))
    return x, {
        "typical": typical,
        "outlier": np.r_[1e9, typical[1:]],
        "coarse t": np.round(0.1 * x + 0.2 * rng.standard_t(4, n)),
        "coarse normal": np.round(0.1 * x + 0.3 * rng.normal(size=n)),
        "counts": rng.poisson(np.exp(-1 + 0.3 * x)),
        "binary": 1.0 * (x + rng.normal(size=n) > 0.5),
        "rare": 1.0 * (0.3 * x + rng.normal(size=n) > 1.5),
    }


def inferred(*data, **options):
    with pytest.warns(ReliabilityWarning, match="fitted as rounded"):
        posterior = sample_regression(KEY, *data, **options)
    assert posterior.ok.all()
    return posterior


def least_ess(posterior):
    return jaxrobust.ess_bulk(quadrature.table(posterior)).min()


@pytest.mark.slow
def test_rounded_responses_with_unequal_scales():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 30, 1))
    y = 0.5 * np.round(0.3 * x[:, 0] + 0.4 * np.exp(0.5 * z[:, 0]) * rng.standard_t(4, 30))
    posterior = inferred(x, y, scale_x=3 + 10 * z)
    quadrature.assert_right(posterior, StudentT(rounding=0.5), x, y, 3 + 10 * z, size=14)
    assert least_ess(posterior) > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "n"), [*((kind, 100) for kind in responses(1)[1]), ("typical", 1000), ("binary", 1000)]
)
def test_rounded_fits_mix(kind, n):
    x, ys = responses(n)
    assert least_ess(inferred(x, ys[kind])) > 1000


@pytest.mark.slow
def test_five_ones_among_a_hundred_mix_although_the_scale_can_near_zero():
    rng = np.random.default_rng(1)
    x = rng.normal(size=100)
    assert least_ess(inferred(x, 1.0 * (0.3 * x + rng.normal(size=100) > 1.5))) > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("coarse normal", {}),
        ("counts", {}),
        ("typical", {"sampler": "mixture", "num_draws": 50000}),
    ],
)
def test_coarsely_rounded_fits_are_exact(kind, options):
    x, ys = responses(40)
    posterior = inferred(x, ys[kind], **{"num_draws": 20000} | options)
    quadrature.assert_right(posterior, StudentT(rounding=1), x, ys[kind])


@pytest.mark.slow
@pytest.mark.parametrize("step", [1.0, 1e-4])
def test_a_stated_step_and_a_fixed_df_under_jit(step):
    x, ys = responses(40)
    family = StudentT(df=3.0, rounding=step)
    y = ys["typical"] if step == 1 else (ys["typical"] + np.sin(np.arange(40))).round(4)
    posterior = jax.jit(sample_regression)(KEY, x, y, family=family)
    quadrature.assert_right(posterior, family, x, y)


@pytest.mark.slow
def test_a_groups_scale_slope_is_the_log_of_its_ratio():
    wide = np.arange(600) < 60
    errors = np.r_[tuple(stats.norm.ppf((np.arange(n) + 0.5) / n) for n in (60, 540))]
    data = {"y": errors * np.where(wide, 3, 1), "g": np.where(wide, "b", "a")}
    table = jaxrobust.summary(jaxrobust.sample_formula(KEY, "y ~ 1", data, scale="~ g")).to_frame()
    assert_allclose(table["median"]["scale_slope[g[T.b]]"], np.log(3), atol=0.03)
    assert_allclose(table["median"]["scale"], 3**0.1, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("p", [1.0, 1.3, 2.0, 8.0, 60.0])
def test_cells_of_the_exponential_power_law(p):
    z, half = np.meshgrid([0, 0.3, -0.99, 1.02, 4, -30], [1e-5, 0.1, 1, 50])
    law = stats.gennorm(p, 0, p ** (1 / p))
    with np.errstate(divide="ignore"):
        expected = np.log(law.sf(abs(z) - half) - law.sf(abs(z) + half))
    found = densities.ep_log_mass(*map(jax.numpy.asarray, (z, half, np.full_like(z, p))))
    known = np.isfinite(expected)
    assert_allclose(found[known], expected[known], rtol=1e-4, atol=1e-4)
    assert (found[~known] < -700).all()
