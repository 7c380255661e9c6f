"""Samples of the error laws are differentiable in their shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from scipy import special, stats

from jaxrobust.distributions import SafeExponentialPower, SafeStudentT

KEY = jax.random.key(0)
pytestmark = pytest.mark.slow


def t_mean_log_size(df):
    return (np.log(df) - special.digamma(df / 2)) / 2


def ep_mean_log_size(power):
    return (np.log(power) + special.digamma(1 / power)) / power


@pytest.mark.parametrize(
    ("law", "expected", "shapes"),
    [
        (SafeStudentT, t_mean_log_size, [0.5, 3, 30, 300, 1e6]),
        (SafeExponentialPower, ep_mean_log_size, [0.5, 1, 2, 8, 100]),
    ],
)
def test_gradients_of_samples_are_unbiased(law, expected, shapes):
    """The mean of ``log |error|`` is known, up to a constant."""
    shapes = np.array(shapes)

    def logs(shape):
        return jnp.log(abs(law(shape).sample(KEY, (40_000,))))

    slopes = np.asarray(jax.jit(lambda a: jax.jvp(logs, (a,), (jnp.ones(5),))[1])(shapes), float)
    exact = (expected(1.001 * shapes) - expected(0.999 * shapes)) / (0.002 * shapes)
    assert (abs(slopes.mean(axis=0) - exact) < 4 * stats.sem(slopes)).all()


@pytest.mark.parametrize(
    ("law", "truth", "shape"),
    [(SafeStudentT, dist.StudentT(3.0), 3), (SafeExponentialPower, dist.Laplace(), 1)],
)
def test_a_guide_finds_the_shape_of_its_target(law, truth, shape, rank_promotion):
    def guide():
        positive = {"constraint": dist.constraints.positive}
        own = numpyro.param("shape", 6.0, **positive), 0.0, numpyro.param("scale", 1.0, **positive)
        numpyro.sample("x", law(*own))

    optimiser = numpyro.optim.Adam(lambda step: 0.05 / (1 + step / 100))
    svi = SVI(lambda: numpyro.sample("x", truth), guide, optimiser, Trace_ELBO(256))
    assert svi.run(KEY, 3000, progress_bar=False).params["shape"] == pytest.approx(shape, rel=0.05)
