"""The choice of a plan, and every sampler under the accelerator's, on whatever device there is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import oracle
import regressions
from jaxrobust.core.backend import host_float64
from jaxrobust_kernels import footprint, plan
from jaxrobust_kernels.numerics import arrays
from samples import KINDS, student

KEY = jax.random.key(0)
IRIS = jaxrobust.datasets.iris()
FLOWERS = IRIS.iloc[:, :4].to_numpy()
X = student(np.random.default_rng(0), 41, 2)
NUM_DRAWS = 200
slow = pytest.mark.slow


class Card:
    platform = "gpu"

    def __init__(self, gigabytes):
        self.memory_stats = lambda: {"bytes_limit": gigabytes * 10**9}


@pytest.fixture
def unforced(monkeypatch):
    monkeypatch.delenv(plan.VARIABLE, raising=False)


def test_the_plan_follows_the_mesh_then_the_data_then_the_default_device():
    first, second, third = jax.devices("cpu")
    mesh, placed = jax.sharding.Mesh([third], "draws"), jax.device_put(X, second)
    with jax.default_device(first):
        assert plan.device_for(KEY, X, jnp.asarray(X)) == first
        assert plan.device_for(KEY, {"x": placed}) == second
        assert plan.device_for(placed, mesh=mesh) == third
    with jax.default_device(second):
        assert plan.device_for(X) == second


def test_work_on_a_cpu_keeps_its_plan_beside_a_card(unforced, monkeypatch):
    placed = jax.device_put(X, jax.devices("cpu")[0])
    cpus = jax.local_devices(backend="cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend: cpus if backend else [Card(80)])
    assert plan.choose(X).accelerator
    assert not plan.choose(placed).accelerator
    with host_float64():
        assert not plan.choose(X).accelerator
    with jax.enable_x64(), host_float64():
        assert plan.choose(X).accelerator


@pytest.mark.parametrize(("gigabytes", "floats"), [(80, 10**9), (2, 10**9 // 4)])
def test_batches_take_half_of_a_small_card(gigabytes, floats, unforced, monkeypatch):
    monkeypatch.setattr(plan, "device_for", lambda *_, mesh: Card(gigabytes))
    assert plan.choose() == plan.Plan(True, floats)
    with jax.enable_x64():
        assert plan.choose().capacity == floats // 2


def test_the_variable_selects_a_plan_or_is_refused(monkeypatch):
    for name in "cpu", "GPU":
        monkeypatch.setenv(plan.VARIABLE, name)
        assert plan.choose().accelerator == (name == "GPU")
    monkeypatch.setenv(plan.VARIABLE, "cuda")
    with pytest.raises(ValueError, match="JAXROBUST_PLAN must be cpu, gpu or unset, not 'cuda'"):
        jaxrobust.median(X)


def test_a_footprint_counts_what_is_alive_at_once_inside_loops_too():
    def turn(_, a):
        table = lax.broadcast(a, (10,))
        return lax.sin(lax.sin(table)).sum(0)

    program = jax.make_jaxpr(lambda a: lax.fori_loop(0, 3, turn, a))(jnp.ones(100))
    assert footprint.largest(program) == 1000
    assert 2000 <= footprint.peak(program) < 2200


def test_powers_of_two_are_exact():
    exponents = np.arange(-126, 128)
    found = jax.jit(lambda e: arrays.power_of_two(jnp, e, jnp.float32))(exponents)
    assert_array_equal(found, 2.0**exponents)
    assert_array_equal(arrays.power_of_two(jnp, jnp.array([-300, 300]), jnp.float32), [0, np.inf])


@pytest.fixture
def under(monkeypatch):
    """Calls a function under a plan. Forms that only CUDA is given then run here too."""
    by_platform = lax.platform_dependent

    def as_for_cuda(*arguments, **forms):
        return forms["cuda"](*arguments) if "cuda" in forms else by_platform(*arguments, **forms)

    def call(name, function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv(plan.VARIABLE, name)
            patch.setattr(lax, "platform_dependent", as_for_cuda)
            return function(*arguments, **options)

    return call


@pytest.fixture
def agreed(under):
    """A sampler's draws under the GPU's plan, which must be those under the CPU's."""

    def draws(sampler, *arguments, atol, **options):
        options = {"num_draws": NUM_DRAWS, **options}
        cpu, gpu = (under(name, sampler, KEY, *arguments, **options) for name in ("cpu", "gpu"))
        assert gpu.ok.all()
        (expected,), (found,) = jax.tree.leaves(cpu.draws), jax.tree.leaves(gpu.draws)
        assert_allclose(found, expected, rtol=0, atol=atol)
        return found

    return draws


def weights_of(x, **options):
    return np.asarray(jaxrobust.draw_weights(KEY, len(x), range(NUM_DRAWS), **options), float)


@pytest.mark.slow
def test_quantiles_of_iris_solve_their_weights(under):
    x, u = FLOWERS[:, :2], np.array([[0, 0], [0.5, -0.3]])
    posterior = under("gpu", jaxrobust.sample_quantile, KEY, x, u, num_draws=NUM_DRAWS)
    assert posterior.ok.all()
    for draws, direction in zip(posterior.draws["quantile"].swapaxes(0, 1), u, strict=True):
        expected = oracle.solve(x, weights_of(x)[:50], direction)
        assert_allclose(draws[:50], expected, rtol=0, atol=1e-4 * oracle.spread(x))


@slow
@pytest.mark.parametrize(
    ("n", "k", "p"), [(41, 2, 2), (41, 3, 1.5), (50, 5, 8), (25, 40, 2), (40001, 3, 3)]
)
def test_medians(n, k, p, agreed):
    for kind in ("student", "likert", "two clusters", "mixed units")[: 1 if n > 100 else None]:
        x = KINDS[kind](np.random.default_rng(n), n, k)
        allowed = 1e-4 * oracle.spread(x)
        draws = agreed(jaxrobust.sample_median, x, p=p, atol=allowed)
        few = 2 if n > 100 else 50
        assert_allclose(draws[:few], oracle.solve(x, weights_of(x)[:few], p=p), 0, allowed)


@slow
def test_counted_rows_and_contours(agreed, under):
    counts, allowed = np.arange(len(X)) % 4, 1e-4 * oracle.spread(X)
    draws = agreed(jaxrobust.sample_median, X, counts=counts, atol=allowed)
    assert_allclose(draws, oracle.solve(X, weights_of(X, counts=counts)), 0, allowed)
    contours = under("gpu", jaxrobust.sample_contours, KEY, X, [0.3, 0.6], num_draws=NUM_DRAWS)
    directions = contours.posterior.model.u.reshape(-1, 2)
    draws = contours.posterior.draws["contour"].reshape(NUM_DRAWS, -1, 2)
    for j in 0, len(directions) - 1:
        assert_allclose(draws[:, j], oracle.solve(X, weights_of(X), directions[j]), 0, allowed)


@slow
def test_a_prior_and_batches_that_a_small_card_would_need(agreed, monkeypatch, rank_promotion):
    prior = jaxrobust.DirichletProcess(5, dist.Normal(1, 2).expand([2]).to_event(1))
    rows, weights = jaxrobust.bayesian_bootstrap(
        KEY, lambda *measure: measure, X, prior=prior, num_draws=NUM_DRAWS
    ).draws
    monkeypatch.setattr(plan, "MAX_BYTES", 10**6)
    draws = agreed(jaxrobust.sample_median, X, prior=prior, atol=1e-4)
    assert_allclose(draws[-20:], oracle.solve(rows[-20:], weights[-20:]), 0, 1e-4)


@slow
def test_polyhedral_and_equivariant_medians(agreed):
    weights = weights_of(X)
    draws = agreed(jaxrobust.sample_median, X, p=1, atol=0)
    assert_array_equal(
        draws, [np.quantile(X, 0.5, 0, weights=w, method="inverted_cdf") for w in weights]
    )
    draws = agreed(jaxrobust.sample_hr_median, X, atol=1e-4)
    assert_allclose(
        draws[:5], [oracle.hettmansperger_randles(X, w)[0] for w in weights[:5]], 0, 1e-4
    )


@slow
def test_groups(agreed):
    x, groups = FLOWERS[:, :2], IRIS.species
    draws = agreed(jaxrobust.sample_group_medians, x, groups, atol=1e-4)
    estimates = [oracle.solve(rows, np.ones((1, 50)))[0] for rows in np.split(x, 3)]
    assert np.all(np.abs(draws.mean(axis=0) - estimates) < draws.std(axis=0) / 2)


@slow
def test_ranks_and_depths(agreed, rank_promotion):
    d = X[:3, None] + 0.1 - X
    expected = np.einsum("bn,mnk->bmk", weights_of(X), d / np.linalg.norm(d, axis=2)[..., None])
    assert_allclose(agreed(jaxrobust.sample_rank, X, X[:3] + 0.1, atol=1e-6), expected, 0, 1e-6)
    depths = agreed(jaxrobust.sample_depth, X, X[:3] + 0.1, atol=1e-6)
    assert_allclose(depths, 1 - np.linalg.norm(expected, axis=2), 0, 1e-6)
    prior = jaxrobust.DirichletProcess(15, dist.Normal(np.ones(1), 1).to_event(1))
    draws = agreed(jaxrobust.sample_rank, X[:, 0], 1.0, prior=prior, num_draws=2000, atol=1e-5)
    below = 7.5 + (X[:, 0] < 1).sum()
    assert stats.kstest((1 + draws[:, 0]) / 2, stats.beta(below, 56 - below).cdf).pvalue > 1e-3


@slow
def test_statistics_and_minimizers(agreed):
    x, means = jnp.asarray(X), weights_of(X) @ X
    assert_allclose(
        agreed(jaxrobust.bayesian_bootstrap, lambda x, w: w @ x, x, atol=1e-6), means, 0, 1e-6
    )

    def loss(centre, row):
        return jnp.sum((row - centre) ** 2)

    assert_allclose(
        agreed(jaxrobust.sample_minimizer, loss, jnp.zeros(2), x, atol=1e-4), means, 0, 1e-4
    )


@slow
def test_regression_quantiles(agreed):
    x, y, levels = X[:, :1], X[:, 1], [0.25, 0.5, 0.8]
    draws = agreed(jaxrobust.sample_quantile_regression, x, y, levels, atol=1e-6)
    design = np.c_[np.ones(len(x)), x]
    for weights, fits in zip(weights_of(x)[:20], draws, strict=False):
        expected = [regressions.solve(design, y, weights, level, np.zeros(2)) for level in levels]
        assert_allclose(fits, expected, 0, 1e-6)


@slow
def test_a_study_depends_on_neither_plan_nor_batches_whatever_the_generator(under):
    def simulate(key):
        return jax.random.normal(key, (30, 2)), jnp.zeros(2)

    def fit(key, x):
        return jaxrobust.sample_median(key, x, num_draws=NUM_DRAWS)

    key = jax.random.key(3, impl="rbg")
    cpu, gpu = (
        under(name, jaxrobust.coverage_study, key, simulate, fit, num_replicates=100)
        for name in ("cpu", "gpu")
    )
    assert gpu.num_failed == 0
    assert_allclose(gpu.rmse, cpu.rmse, rtol=1e-4)
    assert_allclose(gpu.coverage, cpu.coverage, atol=0.011)
