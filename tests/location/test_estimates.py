import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status
from jaxrobust_kernels import programs
from jaxrobust_kernels.location import newton
from jaxrobust_kernels.location.problem import Problem
from samples import KINDS, direction, student

X = student(np.random.default_rng(0), 20, 3)


@pytest.mark.parametrize("p", [1.2, 2, 8])
def test_awkward_data_match_the_oracle(p):
    rng = np.random.default_rng(1)
    for kind, make in KINDS.items():
        for length in (0, 0.6):
            x, weights = make(rng, 20, 3), rng.exponential(size=20)
            u = direction(rng, 3, p, length)
            value = jaxrobust.quantile(x, u, weights=weights, p=p).value
            expected = oracle.solve(x, weights[None], u, p)[0]
            assert_allclose(value, expected, rtol=0, atol=1e-4 * oracle.spread(x), err_msg=kind)


def test_equivariance():
    rng = np.random.default_rng(2)
    for _ in range(20):
        x, u = student(rng, 20, 3), direction(rng, 3, 2, rng.uniform(0, 0.9))
        rotation, _ = np.linalg.qr(rng.normal(size=(3, 3)))
        scale = 10.0 ** rng.uniform(-250, 250)
        shift = scale * 1e8 * rng.normal(size=3)
        moved = jaxrobust.quantile(scale * rng.permutation(x) @ rotation + shift, u @ rotation)
        back = (moved.value - shift) / scale @ rotation.T
        assert_allclose(back, jaxrobust.quantile(x, u).value, atol=2e-5)


def test_weights_are_repeats_on_any_scale():
    repeats = np.arange(20) % 4
    expected = oracle.solve(np.repeat(X, repeats, axis=0), np.ones((1, repeats.sum())))[0]
    for scale in (1, 1e-300, 1e300):
        assert_allclose(jaxrobust.median(X, weights=scale * repeats).value, expected, atol=1e-5)


def test_many_directions_are_many_solves():
    rng = np.random.default_rng(3)
    u = np.array([direction(rng, 3, 2, length) for length in np.linspace(0, 0.9, 300)])
    solution = jaxrobust.quantile(X, u)
    assert solution.value.shape == u.shape
    assert solution.ok.shape == (300,)
    assert_allclose(solution.value, [jaxrobust.quantile(X, row).value for row in u], atol=1e-5)


@pytest.mark.parametrize("n", [9, 10])
def test_one_column_gives_numpys_quantiles_exactly(n):
    x, levels = np.random.default_rng(4).normal(size=n), np.arange(1, 20) / 20
    value = jaxrobust.quantile(x, 2 * levels[:, None] - 1).value[:, 0]
    assert_allclose(value, np.quantile(x, levels, method="averaged_inverted_cdf"), rtol=1e-15)


@pytest.mark.parametrize("p", [2, 8])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_segment_of_minimisers_gives_its_midpoint(p, convert):
    rng = np.random.default_rng(5)
    for level in (0.5, 0.5, 0.25, 0.8):
        positions, origin, slope = rng.normal(size=20), rng.normal(size=3), rng.normal(size=3)
        slope /= oracle.norm(slope, p)
        u = (2 * level - 1) * np.sign(slope) * np.abs(slope) ** (p - 1)
        value = jaxrobust.quantile(convert(origin + positions[:, None] * slope), u, p=p).value
        middle = np.quantile(positions, level, method="averaged_inverted_cdf")
        assert_allclose(value, origin + middle * slope, atol=1e-6)


def test_a_valley_along_a_wide_column_is_resolved():
    """The slope along it is below float32's rounding of the scores that it is summed from."""
    rng = np.random.default_rng(6)
    for _ in range(10):
        x = rng.normal(size=(20, 3)) * [1e4, 1, 1]
        error = jaxrobust.median(x).value - oracle.solve(x, np.ones((1, 20)))[0]
        assert np.all(np.abs(error) < 1e-4 * x.std(axis=0))


@pytest.mark.parametrize("p", [1.2, 2])
def test_a_valley_towards_the_last_row_is_resolved_near_the_sphere(p):
    """That row's weight all but balances u, and the slope is below the rounding of either."""
    rng, u = np.random.default_rng(8), np.array([31 / 32, 0])
    for _ in range(10):
        x, weights = rng.normal(size=(20, 2)) * [1, 0.03], rng.exponential(size=20)
        x[0, 0], weights[0] = 8, weights[1:].sum() / 63 * (1 - 1e-3)
        weights = weights.astype(np.float32)
        value = jaxrobust.quantile(x, u, weights=weights, p=p).value
        assert_allclose(
            value, oracle.solve(x, weights[None], u, p)[0], atol=1e-3 * oracle.spread(x)
        )


def test_a_narrow_column_is_solved_where_its_scores_underflow():
    x, p = np.random.default_rng(7).normal(size=(20, 3)) * [1, 1, 1e-3], 50
    value = jaxrobust.median(x, p=p).value
    distances = oracle.norm(x[:, :2] - value[:2], p)

    def slope(t):
        return np.sum(np.sign(x[:, 2] - t) * (1e3 * np.abs(x[:, 2] - t) / distances) ** (p - 1))

    assert value[2] == pytest.approx(optimize.brentq(slope, -0.01, 0.01), abs=1e-7)


def test_a_large_order_approaches_the_linear_program():
    p, (n, k), u = 1000, X.shape, np.array([0.2, -0.1, 0.1])
    picks, slacks = np.tile(np.eye(k), (n, 1)), np.repeat(np.eye(n), k, axis=0)
    program = optimize.linprog(
        np.r_[-u, np.full(n, 1 / n)],
        np.block([[picks, -slacks], [-picks, -slacks]]),
        np.r_[X.ravel(), -X.ravel()],
        bounds=(None, None),
    )
    found, rival = (
        oracle.objective(X, np.ones(n), u, t, p)
        for t in (jaxrobust.quantile(X, u, p=p).value, program.x[:k])
    )
    assert program.fun + X.mean(axis=0) @ u <= found <= rival


@pytest.mark.parametrize("p", [1.5, 2])
def test_more_columns_than_rows(p):
    x = student(np.random.default_rng(8), 6, 200)
    expected = oracle.solve(x, np.ones((1, 6)), p=p)[0]
    assert_allclose(jaxrobust.median(x, p=p).value, expected, atol=1e-5)


def test_a_row_that_is_the_answer_keeps_all_its_digits():
    weights = np.r_[30.0, np.ones(19)]
    assert_array_equal(jaxrobust.median(X, weights=weights).value, X[0])


def test_rows_beyond_float32_pull_in_their_direction():
    near, far = X.copy(), X.copy()
    near[:3], far[:3] = 1e9 * X[:3], 1e200 * X[:3]
    assert_allclose(jaxrobust.median(far).value, jaxrobust.median(near).value, atol=1e-5)


def test_an_answer_among_such_rows_is_flagged():
    far = X.copy()
    far[:3] = 1e200 * np.abs(X[:3])
    with pytest.warns(ReliabilityWarning, match="OUT_OF_RANGE"):
        assert jaxrobust.quantile(far, [0.55, 0.55, 0.55]).status == Status.OUT_OF_RANGE


def test_a_direction_that_grazes_the_sphere_is_flagged():
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION") as caught:
        assert not jaxrobust.quantile(X, [1 - 1e-6, 0, 0]).ok
    assert caught[0].filename == __file__


def test_running_out_of_steps_is_flagged(monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 2)
    monkeypatch.setattr(programs, "_kept", collections.OrderedDict())  # Those have the old limit.
    with pytest.warns(ReliabilityWarning, match="1 of 1 solves are NOT_CONVERGED"):
        assert not jaxrobust.median(X[:17], p=8).ok


def test_init_and_step_run_in_a_callers_scan():
    problem = Problem(jnp.asarray(X.T), jnp.ones(20), jnp.zeros(3))

    def advance(state, _):
        return jax.lax.cond(
            state.done, lambda: state, lambda: newton.step(state, problem, jnp.ones(3), 2.0)
        ), None

    state, _ = jax.lax.scan(advance, newton.init(jnp.zeros(3), 0.1), length=30)
    assert state.converged
    assert_allclose(state.value, oracle.solve(X, np.ones((1, 20)))[0], atol=1e-5)


@pytest.mark.parametrize(("convert", "distance"), [(np.asarray, 1e200), (jnp.asarray, 1e20)])
def test_repeated_rows_do_not_let_outliers_set_the_scale(convert, distance):
    """Most rows away from the centre are remote, though most rows are not."""
    rng = np.random.default_rng(9)
    x, u = np.zeros((20, 3)), np.full(3, 0.15)
    x[7:12] = rng.uniform(1, 2, (5, 3))
    rays = np.concatenate([X[:4], -X[:4]])
    x[12:] = 1e9 * rays
    expected = oracle.solve(x, np.ones((1, 20)), u)[0]
    x[12:] = distance * rays
    assert_allclose(jaxrobust.quantile(convert(x), u).value, expected, atol=1e-4)


def test_a_nearly_constant_column_is_flagged_only_if_its_rounding_matters_to_the_answer():
    x = np.array(X, np.float32)
    x[:, 0] = 1 + np.arange(len(x)) % 3 * 2.0**-23
    solution = jaxrobust.median(jnp.asarray(x))
    assert solution.ok
    assert_allclose(solution.value, oracle.solve(x, np.ones((1, len(x))))[0], atol=1e-5)
    x[:, 0] *= 2**20
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        jaxrobust.median(jnp.asarray(x))
