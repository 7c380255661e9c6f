"""Traced data sets that are bad, or padded with rows that are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust
from samples import student

KEY = jax.random.key(0)
X = student(np.random.default_rng(0), 40, 2).astype(np.float32)
COUNTS = np.r_[np.ones(38), 0, 0].astype(np.float32)
PADDED = np.r_[X[:38], [[np.nan, 1], [np.inf, -np.inf]]].astype(np.float32)
slow = pytest.mark.slow


def sampler(name, *arguments):
    return lambda x, counts: (
        getattr(jaxrobust, name)(KEY, *arguments, x, counts=counts, num_draws=20).draws
    )


CALLS = {
    "median": lambda x, weights: jaxrobust.median(x, weights=weights).value,
    "depth": lambda x, weights: jaxrobust.spatial_depth(x, [0.1, 0.2], weights=weights),
    "statistic": sampler("bayesian_bootstrap", lambda x, weights: weights @ x**2),
    "shape": lambda x, weights: jaxrobust.hr_median(x, weights=weights).shape,
    "limit": lambda x, counts: jaxrobust.normal_limit(x, counts=counts).sd,
    "draws": sampler("sample_median"),
    "own depths": lambda x, counts: sampler("sample_depth")(x, counts)["depth"][:, :38],
}


@pytest.mark.parametrize(
    "name", [pytest.param(a, marks=slow if i > 2 else ()) for i, a in enumerate(CALLS)]
)
def test_padding_is_ignored_only_while_it_has_no_weight(name):
    call = jax.jit(lambda *arguments: jax.tree.leaves(CALLS[name](*arguments))[0])
    assert_allclose(call(PADDED, COUNTS), call(X, COUNTS), atol=1e-4, equal_nan=False)
    assert np.isnan(call(PADDED, COUNTS + 1)).all()


@pytest.mark.parametrize(
    "name", ["median", *(pytest.param(a, marks=slow) for a in ("depth", "draws", "statistic"))]
)
def test_a_bad_data_set_adds_nothing_to_a_shared_gradient(name):
    def total(shift, xs):
        values = jax.vmap(lambda x: jax.tree.leaves(CALLS[name](x + shift[None], None))[0])(xs)
        return jnp.nansum(values)

    gradient = jax.jit(jax.grad(total))
    twice, once = (gradient(jnp.zeros(2), np.stack([X, other])) for other in (X, PADDED))
    assert np.abs(once).min() > 0
    assert_allclose(2 * once, twice, rtol=1e-4)


U = np.float32([0.1, 0.2])


@pytest.mark.parametrize(
    ("solve", "good", "bad"),
    [
        (lambda x, u: jaxrobust.quantile(x, u), U, 9 * U),
        pytest.param(lambda x, u: jaxrobust.quantile(x, u, affine=True), U, 9 * U, marks=slow),
        pytest.param(lambda x, by: jaxrobust.median(x * by, affine=True), X, 0 * X, marks=slow),
        pytest.param(lambda x, by: jaxrobust.hr_median(x * by), X, X * [[1, 0]], marks=slow),
        pytest.param(jaxrobust.spatial_depth, U, np.nan * U, marks=slow),
    ],
)
def test_nor_does_a_bad_direction_or_a_singular_data_set(solve, good, bad):
    def total(x, members):
        return jnp.nansum(jax.vmap(lambda member: jax.tree.leaves(solve(x, member))[0])(members))

    gradient = jax.jit(jax.grad(total))
    twice, once = (gradient(X, np.float32([good, other])) for other in (good, bad))
    assert np.abs(once).max() > 0
    assert_allclose(2 * once, twice, rtol=1e-4, atol=1e-6, equal_nan=False)
