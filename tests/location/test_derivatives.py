import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxrobust
import oracle
from samples import KINDS, direction, student


def problem(seed, p, n=16, k=3):
    rng = np.random.default_rng(seed)
    return student(rng, n, k), rng.uniform(0.5, 2, n), direction(rng, k, p, 0.4)


def solver(p):
    return jax.jit(lambda x, weights, u: jaxrobust.quantile(x, u, weights=weights, p=p).value)


@functools.cache
def reverse_jacobian(p):
    return jax.jit(jax.jacrev(solver(p), (0, 1, 2)))


@pytest.mark.parametrize(
    ("p", "k"), [(1.5, 3), (2, 3), pytest.param(3, 40, marks=pytest.mark.slow)]
)
def test_both_modes_match_differences_of_the_oracle(p, k):
    point, rng = problem(0, p, k=k), np.random.default_rng(1)
    change = tuple(rng.normal(size=a.shape) for a in point)
    ends = [[a + h * da for a, da in zip(point, change, strict=True)] for h in (1e-6, -1e-6)]
    ahead, behind = (oracle.solve(x, weights[None], u, p)[0] for x, weights, u in ends)
    expected = (ahead - behind) / 2e-6

    point, change = jax.tree.map(jnp.asarray, (point, change))
    tolerance = 1e-3 * np.abs(expected).max()
    assert_allclose(jax.jvp(solver(p), point, change)[1], expected, atol=tolerance)
    parts = zip(reverse_jacobian(p)(*point), change, strict=True)
    assert_allclose(sum(np.tensordot(a, da, da.ndim) for a, da in parts), expected, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("p", [2, 3])
def test_second_derivatives(p, x64):
    check_grads(solver(p), jax.tree.map(jnp.asarray, problem(2, p)), order=2, eps=1e-6)


@pytest.mark.parametrize("p", [1.5, 2])
def test_derivatives_are_finite_and_follow_a_shift_on_awkward_data(p):
    jacobian, rng = reverse_jacobian(p), np.random.default_rng(3)
    for kind, make in KINDS.items():
        by_x, *rest = jacobian(make(rng, 16, 3), np.ones(16), np.zeros(3))
        assert all(np.isfinite(a).all() for a in (by_x, *rest)), kind
        assert_allclose(by_x.sum(axis=1), np.eye(3), atol=1e-3, err_msg=kind)

    x, weights, u = problem(4, p)
    assert_allclose(jacobian(1e-25 * x, weights, u)[0], jacobian(x, weights, u)[0], atol=1e-4)
    x[1], weights[:2] = x[0], (30, 10)
    by_x, by_weights, by_u = jacobian(x, weights, u)
    shares = np.r_[0.75, 0.25, np.zeros(14)]
    assert_allclose(by_x, np.eye(3)[:, None] * shares[:, None], atol=1e-6)
    assert not by_weights.any()
    assert not by_u.any()


def test_one_column_differentiates_like_numpys_median():
    x = jnp.array([4.0, 1.0, 9.0, 2.0])
    assert_allclose(jax.grad(lambda x: jaxrobust.median(x).value[0])(x), [0.5, 0, 0, 0.5])


def test_host_data_keep_their_digits_under_traced_weights():
    x, weights, _ = problem(5, 2)

    def gradient(x):
        return jax.grad(lambda w: jaxrobust.median(x, weights=w).value[0])(weights)

    with pytest.warns(jaxrobust.ReliabilityWarning, match="LOW_PRECISION"):
        shifted = gradient(x + 1e9)
    assert_allclose(shifted, gradient(x), atol=1e-5)


@pytest.mark.slow
def test_draws_differentiate_like_single_solves():
    (x, _, u), key = problem(6, 2), jax.random.key(0)
    weights = jaxrobust.draw_weights(key, len(x), range(30))

    def of_draws(x, u):
        return jaxrobust.sample_quantile(key, x, u, num_draws=30).draws["quantile"].var()

    def of_solves(x, u):
        return jax.vmap(solver(2), (None, 0, None))(x, weights, u).var()

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(x, u) for f in (of_draws, of_solves))
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-4)
