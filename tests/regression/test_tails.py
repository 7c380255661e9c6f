"""Distribution functions, quantiles and entropies of the error laws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxrobust.distributions import SafeExponentialPower, SafeStudentT

slow = pytest.mark.slow


def scipy_ep(power, loc=0.0, scale=1.0):
    return stats.gennorm(power, loc, scale * power ** (1 / power))


LAWS = pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (SafeStudentT, stats.t, [0.25, 1, 2.25, 7, 300, 1e5, 1e12]),
        (SafeExponentialPower, scipy_ep, [0.125, 0.5, 1, 1.5, 2, 9, 60]),
    ],
    ids=["t", "ep"],
)
SHARES = np.float32([[1e-30, 1e-9, 1e-3, 0.06, 0.2, 0.3, 0.499, 0.8, 0.9999]]).astype(float)


@LAWS
def test_values_match_scipy(ours, theirs, shapes):
    shapes = np.array(shapes)[:, None]
    law, exact = ours(shapes, 0.0, 2.0), theirs(shapes, 0, 2)
    with np.errstate(over="ignore"):
        quantiles = exact.ppf(SHARES).astype(np.float32)
    assert_allclose(law.icdf(SHARES), quantiles, rtol=3e-5)
    assert_allclose(law.cdf(quantiles), exact.cdf(quantiles.astype(float)), rtol=1e-4)
    assert_allclose(law.logsf(quantiles), exact.logsf(quantiles.astype(float)), rtol=1e-4)
    assert_allclose(jax.jit(ours.entropy)(law), exact.entropy(), rtol=1e-5)
    ends = np.resize([0, 0.5, 1, -0.1, 1.1, np.nan], SHARES.shape)
    expected = np.broadcast_to(stats.norm.ppf(ends) + 0, quantiles.shape)
    assert_array_equal(law.icdf(ends), expected)
    assert_array_equal(law.cdf(expected), stats.norm.cdf(expected))


def test_limits_of_the_shapes():
    z = np.array([1, 20, 1e4])
    for law in SafeStudentT(np.inf), SafeExponentialPower(2.0):
        assert_allclose(law.logsf(z), special.log_ndtr(-z), rtol=1e-5)
    z = np.array([0.5, 1, 1 + 2.0**-16])
    expected = [0.25, *special.exp1(z[1:] ** 1e6 / 1e6) / 2e6]
    assert_allclose(np.exp(SafeExponentialPower(1e6).logsf(z)), expected, rtol=1e-4)
    assert np.isnan(SafeExponentialPower(0.001).logsf(z)).all()


@slow
@LAWS
def test_gradients_match_scipy(ours, theirs, shapes):
    shapes, shares = np.broadcast_arrays(np.array(shapes[1:5])[:, None], SHARES[:, 1:])
    z = theirs(shapes, 0, 2).ppf(shares)
    for name, other, value in ("logcdf", "logcdf", z), ("icdf", "ppf", shares):
        inputs = np.stack([value, shapes, 0 * z, 2 + 0 * z])
        found = jax.jit(jax.grad(lambda a, name=name: getattr(ours(*a[1:]), name)(a[0]).sum()))(
            inputs
        )
        sizes = np.where(inputs == 0, 1 + abs(z)[None], abs(inputs))
        for i, unit in enumerate(np.eye(4)[..., None, None]):
            above, below = (inputs + h * unit * sizes for h in (1e-7, -1e-7))
            change = getattr(theirs(*above[1:]), other)(above[0])
            change -= getattr(theirs(*below[1:]), other)(below[0])
            assert_allclose(found[i] * sizes[i], change / 2e-7, rtol=1e-3, atol=1e-6)


@slow
@pytest.mark.parametrize(
    ("ours", "theirs", "far"), [(SafeStudentT, stats.t, 1e4), (SafeExponentialPower, scipy_ep, 11)]
)
def test_numpyro_truncates_and_censors_them(ours, theirs, far, rank_promotion):
    low, high = np.array([-1, far, -np.inf, 3]), np.array([2, 1.1 * far, -far, np.inf])
    value, censored = np.array([0, 1.05 * far, -1.1 * far, 4]), np.array([True, False, True, True])

    def logs(parameters):
        law = ours(*parameters)
        return jnp.stack(
            [
                dist.TruncatedDistribution(law, low, high).log_prob(value),
                dist.TruncatedDistribution(law, low=value - 1).log_prob(value),
                dist.LeftCensoredDistribution(law, censored).log_prob(value),
                dist.RightCensoredDistribution(law, censored).log_prob(value),
            ]
        )

    def exact(parameters):
        law = theirs(*parameters)
        mass = np.where(low > 1, law.sf(low) - law.sf(high), law.cdf(high) - law.cdf(low))
        density = law.logpdf(value)
        sides = np.where(censored, [law.logcdf(value), law.logsf(value)], density)
        return np.array([density - np.log(mass), density - law.logsf(value - 1), *sides])

    at, direction = np.array([1.75, 1, 2]), np.array([1, -0.5, 0.25])
    gradient, found = jax.jit(jax.grad(lambda a: ((found := logs(a)).sum(), found), has_aux=True))(
        at
    )
    assert_allclose(found, exact(at), atol=2e-4)
    change = exact(at + 1e-6 * direction) - exact(at - 1e-6 * direction)
    assert_allclose(gradient @ direction, change.sum() / 2e-6, rtol=1e-3)
    truncated, law = dist.TruncatedDistribution(ours(*at), low[1], high[1]), theirs(*at)
    draws = jax.jit(lambda d: d.sample(jax.random.key(0), (5000,)))(truncated)
    shares = (law.sf(low[1]) - law.sf(np.float64(draws))) / (law.sf(low[1]) - law.sf(high[1]))
    assert stats.kstest(shares, "uniform").pvalue > 1e-3
