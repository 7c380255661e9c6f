"""Changing the responses between the steps of a chain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import quadrature
from jaxrobust import ExponentialPower, Normal, Posterior, Status, StudentT, prepare_regression
from jaxrobust.distributions import SafeStudentT
from jaxrobust.samplers import gibbs, nuts

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 25))
Y = 1 + 2 * X + RNG.standard_t(4, 25)
OTHER = 3 - X + 2 * RNG.standard_t(2, 25)
WHERE = np.arange(25) % 6 > 0
slow = pytest.mark.slow
init = jax.jit(gibbs.init)


def with_first(y, value):
    return np.r_[y[:1], value, y[2:]]


def test_the_density_is_that_of_the_new_responses():
    """Differences between places, against SciPy in the data's units. Remote rows come and go."""
    old, new = 1e9 + with_first(Y, 1e30), np.where(WHERE, 1e9 + np.r_[OTHER[:-2], -1e40, 0], np.nan)
    problem = prepare_regression(X, old, scale_x=Z, where=WHERE)
    states = [init(key, problem.target) for key in jax.random.split(KEY, 6)]
    found, expected = [], []
    for state in states:
        changed, after = problem.with_response(new, state)
        assert changed.status == Status.OK
        at = changed.draws(after.parameters)
        jax.tree.map(assert_array_equal, at, problem.draws(state.parameters))
        slope, df = at["scale_slope"][0], at["df"]
        scales = at["scale"] * np.exp(slope * (Z - Z[WHERE].mean()))
        logs = stats.t.logpdf(new, df, at["coef"][0] + at["coef"][1] * X, scales)[WHERE].sum()
        prior = quadrature.t_prior(df) - (slope * Z[WHERE].std()) ** 2 / 2
        expected.append(logs + prior + np.log(df - 1))  # With the Jacobian of logit(1 / df).
        found.append(after.point.log_density)
    assert_allclose(np.diff(found), np.diff(expected), rtol=1e-5, atol=2e-3)


def test_traced_responses_are_judged_one_by_one():
    problem = prepare_regression(X, Y)
    state = init(KEY, problem.target)

    @jax.jit
    @jax.vmap
    def change(y, shift, log_scale):
        at = state.parameters._replace(coef=state.parameters.coef + shift, log_scale=log_scale)
        changed, after = problem.with_response(y, state._replace(parameters=at))
        again, after = changed.with_response(Y, after)
        return changed.status, again.status, problem.draws(after.parameters)["scale"]

    remote = with_first(Y, 1e30)
    cases = [
        (remote, 0, 0, Status.OK),
        (with_first(Y, np.nan), 0, 0, Status.INVALID_INPUT),
        (with_first(Y, -np.inf), 0, 0, Status.INVALID_INPUT),
        (remote, 0, 25, Status.OUT_OF_RANGE),
        (Y, 0, -15, Status.COLLAPSED),
        (Y + 1e5, 1e5, 0, Status.LOW_PRECISION),
    ]
    *inputs, expected = (np.array(a, float) for a in zip(*cases, strict=True))
    status, later, scale = change(*inputs)
    assert_array_equal([status, later], [expected, expected])
    assert_array_equal(np.isnan(scale), [False, True, True, True, False, False])


def test_refusals():
    problem = prepare_regression(X, Y)
    state = init(KEY, problem.target)
    with pytest.raises(ValueError, match="y is not finite in row 1"):
        problem.with_response(with_first(Y, np.nan), state)
    with pytest.raises(ValueError, match=r"y must have shape \(25,\)"):
        problem.with_response(Y[1:], state)
    with pytest.raises(TypeError, match="pair"):
        problem.with_response(Y, (state, None))
    with pytest.raises(ValueError, match="one chain"):
        problem.with_response(Y, jax.tree.map(lambda a: np.stack([a, a]), state))
    with pytest.raises(ValueError, match="rounded"):
        prepare_regression(X, Y.round(), family=StudentT(rounding=1)).with_response(Y, state)


@slow
def test_a_traced_mask_is_kept():
    def density(where):
        problem = prepare_regression(X, Y, family=Normal(), where=where)
        changed, state = problem.with_response(
            np.where(WHERE, OTHER, np.nan), gibbs.init(KEY, problem.target)
        )
        return changed.status, state.point.log_density, changed.draws(state.parameters), problem

    status, found, at, problem = jax.jit(density)(WHERE)
    r = (OTHER - at["coef"][0] - at["coef"][1] * X)[WHERE] / at["scale"]
    assert status == Status.OK
    assert_allclose(found, -r @ r / 2 - len(r) * np.log(at["scale"] / problem.units.scale), 1e-5)


@slow
def test_nuts_gets_the_energy_and_gradient_of_the_new_responses(rank_promotion):
    problem = prepare_regression(X, Y, family=ExponentialPower())
    changed, state = problem.with_response(OTHER, jax.jit(nuts.init)(KEY, problem.target))
    fresh = jax.jit(nuts.init)(KEY, changed.target).inner
    assert_allclose(state.inner.potential_energy, fresh.potential_energy, rtol=1e-5)
    assert_allclose(state.inner.z_grad, fresh.z_grad, rtol=1e-4)


def test_a_step_takes_a_target_of_numpy_arrays_by_closure():
    problem = prepare_regression(X, Y, family=ExponentialPower())
    state, _ = jax.eval_shape(lambda: gibbs.step(KEY, init(KEY, problem.target), problem.target))
    assert state.parameters.coef.shape == (2,)


@slow
def test_imputing_censored_responses_gives_the_censored_posterior():
    limit, family = 1.5, StudentT()
    censored = limit < Y
    start = np.where(censored, limit + np.arange(25) / 25, Y)
    assert censored.sum() >= 8

    def advance(carry, key):
        problem, state = carry
        impute, step = jax.random.split(key)
        at = problem.draws(state.parameters)
        errors, fitted = SafeStudentT(at["df"], 0, at["scale"]), at["coef"][0] + at["coef"][1] * X
        shares = jax.random.uniform(impute, (25,), minval=1e-7) * errors.cdf(fitted - limit)
        y = jnp.where(censored, fitted - errors.icdf(shares), Y)
        problem, state = problem.with_response(y, state)
        state, _ = gibbs.step(step, state, problem.target)
        return (problem, state), problem.draws(state.parameters)

    def chain(key):
        problem = prepare_regression(X, start)
        first = problem, gibbs.init(key, problem.target, 300)
        (problem, _), draws = jax.lax.scan(advance, first, jax.random.split(key, 4300))
        return problem.status, jax.tree.map(lambda a: a[300:], draws)

    status, draws = jax.device_get(jax.jit(jax.vmap(chain))(jax.random.split(KEY, 4)))
    assert not status.any()

    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), draws)
    posterior = Posterior(flat, np.zeros(16000, np.int32), None, 4, 25, None)
    quadrature.assert_right(posterior, family, X, Y, size=15, censored=(-np.inf, limit))
