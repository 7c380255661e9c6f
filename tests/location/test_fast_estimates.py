"""The fast path of estimates: what it certifies is right, and it certifies ordinary data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import oracle
from jaxrobust import Status
from jaxrobust.location import estimates, fast
from jaxrobust_kernels.location import Limits, attempt_quantiles, weiszfeld
from jaxrobust_kernels.plan import choose
from samples import KINDS, direction, student

slow = pytest.mark.slow
TRAPS = {
    "valley": lambda rng, n, k: student(rng, n, k) * np.r_[1e4, np.ones(k - 1)],
    "remote halves": lambda rng, n, k: student(rng, n, k) + 1e4 * (np.arange(n) % 2)[:, None],
    "overflow": lambda rng, n, k: student(rng, n, k) * np.where(np.arange(n), 1, 1e25)[:, None],
    "underflow": lambda rng, n, k: student(rng, n, k) * 1e-20,
    "random walk": lambda rng, n, k: student(rng, n, k).cumsum(axis=0),
}


@pytest.fixture
def only_fast(monkeypatch):
    monkeypatch.setattr(estimates, "_safeguarded", lambda *_: pytest.fail("Not certified."))


@pytest.mark.parametrize(("k", "p"), [(3, 2), (12, 2), pytest.param(12, 1.5, marks=slow)])
def test_certified_answers_match_the_oracle(k, p):
    rng, n = np.random.default_rng(0), 20
    makers = {**KINDS, **TRAPS}
    del makers["timestamps"]
    cases = [
        (kind, make(rng, n, k).astype(np.float32), weights, direction(rng, k, p, length))
        for kind, make in makers.items()
        for weights, length in [(np.ones(n), 0), (np.ones(n), 0), (rng.uniform(size=n), 0.5)]
    ]
    run = jax.jit(jax.vmap(lambda x, w, u: attempt_quantiles(x, w, u[None], p, choose())))
    found = jax.device_get(run(*map(np.array, list(zip(*cases, strict=True))[1:])))
    for (kind, x, weights, u), (value,), (certified,) in zip(cases, *found[:2], strict=True):
        assert certified or kind != "student"
        if certified:
            expected = oracle.solve(x, weights[None], u, p)[0]
            allowed = 1e-5 * np.median(np.abs(x - expected).max(axis=1))
            assert_allclose(value, expected, rtol=0, atol=allowed, err_msg=kind)


def test_the_bounds_on_curvature_lie_below_the_least_eigenvalue_and_near_it():
    rng, n, k = np.random.default_rng(1), 20, 3
    d = student(rng, 400 * n, k).reshape(-1, n, k) * 10 ** rng.uniform(-2, 0, (400, 1, k))
    inverse, shares = 1 / np.linalg.norm(d, axis=2), rng.exponential(size=(len(d), n))
    scatter = np.einsum("bn,bni,bnj->bij", shares * inverse**2, d, d)
    least = shares.sum(axis=1) - np.linalg.eigvalsh(scatter)[:, -1]

    @jax.jit
    @jax.vmap
    def bounds(d, inverse, shares, probe):
        by_probe = weiszfeld._least_by_probe(weiszfeld._Rows.of(d), inverse, shares, probe)
        return by_probe, weiszfeld._least_by_pairs(d, inverse, shares)

    for bound in bounds(d, inverse, shares, rng.normal(size=(len(d), k))):
        assert np.all(bound <= least + 1e-5)
        assert np.median(bound / least) > 0.1


def test_host_data_keep_their_digits_when_outliers_are_the_first_origin(only_fast):
    x = student(np.random.default_rng(2), 32, 3)
    x[[5, 16]] += 3000
    x[:, 2] = 0.1
    expected = oracle.solve(x, np.ones((1, 32)))[0]
    assert_allclose(jaxrobust.median(x + 1e7).value - 1e7, expected, rtol=0, atol=2e-6)


@slow
def test_many_sorted_rows_meet_the_optimality_condition(only_fast):
    x = student(np.random.default_rng(3), 300_000, 9)
    x = x[x[:, 0].argsort()]
    d = x - jaxrobust.median(x).value
    assert np.abs((d / np.linalg.norm(d, axis=1, keepdims=True)).mean(axis=0)).max() < 3e-7


@pytest.mark.parametrize("p", [2, pytest.param(1.5, marks=slow)])
def test_long_rows_meet_the_optimality_condition(p, only_fast):
    rng = np.random.default_rng(5)
    x, weights = student(rng, 10, 20_000), rng.uniform(1, 2, 10)
    u = np.array([direction(rng, 20_000, p, length) for length in (0, 0.3)])
    d = x - jaxrobust.quantile(x, u, weights=weights, p=p).value[:, None]
    scores = np.sign(d) * (np.abs(d) / oracle.norm(d, p)[..., None]) ** (p - 1)
    assert oracle.norm(weights @ scores / weights.sum() + u, p / (p - 1)).max() < 1e-5


@slow
def test_members_of_a_vmap_that_fail_go_to_the_safeguarded_solver():
    x = student(np.random.default_rng(4), 300 * 10, 2).reshape(300, 10, 2).astype(np.float32)
    x[0, :6], x[1, :, 1], x[2, 0], x[3] = x[0, 0], 0, np.nan, x[3] + 1e6
    x[4] *= 1e-25
    found = jax.device_get(jax.jit(jax.vmap(jaxrobust.median))(jnp.asarray(x)))
    assert_array_equal(found.value[0], x[0, 0])
    assert_allclose(found.value[1], np.median(x[1], axis=0), atol=1e-7)
    assert found.status[2:4].tolist() == [Status.INVALID_INPUT, Status.LOW_PRECISION]
    assert np.delete(found.ok, [2, 3]).all()
    x[4] *= 1e25
    values = found.value[4:] * np.r_[1e25, np.ones(295)][:, None]
    assert_allclose(values, oracle.solve(x[4:], np.ones((296, 10))), rtol=0, atol=2e-5)


@pytest.mark.parametrize("width", [1e-4, 1e-10, 1e-14])
def test_a_narrow_column_with_outliers_is_certified_only_once_it_has_converged(width):
    x = student(np.random.default_rng(0), 128, 3)
    x[:6, 2] += 1000
    x[:, 2] *= width
    expected = x.mean(axis=0)
    for _ in range(500):  # Weiszfeld's iteration in float64.
        d = abs(x - expected[None]) + 1e-300
        weights = (d**1.5).sum(axis=1, keepdims=True) ** (-1 / 3) / np.sqrt(d)
        expected = (weights * x).sum(axis=0) / weights.sum(axis=0)
    found, accepted = fast._on_host(x, np.ones(128), np.zeros((1, 3)), 1.5, choose(), Limits())
    assert accepted or width < 1e-4
    assert not accepted or abs(found.value[0, 2] - expected[2]) < 3e-3 * width
