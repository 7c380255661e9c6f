"""``tolerance`` and ``max_steps``: less work, an error within what was asked, an honest status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust
import oracle
from jaxrobust import ReliabilityWarning, Status
from samples import student

slow = pytest.mark.slow
X = student(np.random.default_rng(0), 20, 3).astype(np.float32).astype(float)
ONES = np.ones(len(X))


def error(value, p, x=X):
    """Over the rows' median distance from the answer; at p = inf, in the objective."""
    if p == np.inf:
        best = jaxrobust.median(x, p=p).value
        least, found = (oracle.objective(x, ONES, np.zeros(3), t, p) for t in (best, value))
        return (found - least) / oracle.spread(x)
    best = oracle.solve(x, ONES[None], p=p)[0]
    return np.linalg.norm(value - best) / np.median(oracle.norm(x - best[None], 2))


@pytest.mark.parametrize("p", [2, *(pytest.param(p, marks=slow) for p in (3, np.inf))])
def test_a_looser_tolerance_takes_fewer_steps_and_is_met(p):
    tolerances = 0.1, 1e-3, 2e-5
    found = [jaxrobust.median(X, p=p, tolerance=a) for a in tolerances]
    assert found[0].num_steps < found[-1].num_steps
    for solution, tolerance in zip(found, tolerances, strict=True):
        assert solution.ok
        assert error(solution.value, p) < tolerance


def test_a_tight_tolerance_is_met_on_the_host_and_flagged_in_float32():
    assert error(jaxrobust.median(X, tolerance=1e-11).value, 2) < 1e-11
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        assert error(jaxrobust.median(jnp.asarray(X), tolerance=1e-11).value, 2) < 1e-6


def test_the_last_step_allowed_gives_an_iterate_that_outliers_have_not_carried_off():
    x = np.where(np.arange(20)[:, None] % 7 == 3, 1e12, X)
    with pytest.warns(ReliabilityWarning, match="NOT_CONVERGED"):
        found = [jaxrobust.median(x, max_steps=steps) for steps in (1, 4)]
    assert [solution.num_steps for solution in found] == [1, 4]
    assert error(found[1].value, 2, x) < error(found[0].value, 2, x) < 0.5
    assert jaxrobust.median(x, max_steps=100).ok


@slow
def test_both_solvers_of_a_traced_call_share_the_steps():
    x = np.stack([X] * 4)
    x[1, 0], x[2, 0], x[3, :12] = np.nan, 1e30, X[0]  # Squares of 1e30 need the second solver.
    found = jax.jit(jax.vmap(lambda a: jaxrobust.median(a, max_steps=12)))(jnp.asarray(x))
    assert found.status.tolist() == [Status.OK, Status.INVALID_INPUT, *[Status.NOT_CONVERGED] * 2]
    assert found.num_steps.max() == found.num_steps[2] == 12
    assert error(found.value[2], 2, x[2].clip(max=1e9)) < 0.1


@slow
def test_draws_keep_to_the_limits():
    key = jax.random.key(0)
    expected = oracle.solve(X, jaxrobust.draw_weights(key, 20, range(50)))
    loose = jaxrobust.sample_median(key, X, tolerance=1e-2, max_steps=100)
    assert loose.ok.all()
    assert 1e-5 < abs(loose.draws["median"][:50] - expected).max() / oracle.spread(X) < 1e-2
    with pytest.warns(ReliabilityWarning, match="NOT_CONVERGED"):
        stopped = jaxrobust.sample_median(key, X, tolerance=1e-2, max_steps=1)
    assert np.isfinite(stopped.draws["median"]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("tolerance", a) for a in (0, 1, np.nan, "tight")] + [("max_steps", a) for a in (0, 2.5)],
)
def test_bad_limits_are_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        jaxrobust.median(X, **{name: value})
