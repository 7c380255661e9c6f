import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
import oracle
from jaxrobust import DirichletProcess, ReliabilityWarning, Status
from jaxrobust_kernels.location import gradient, secant
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.problem import Problem
from jaxrobust_kernels.plan import choose
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.process import Process
from jaxrobust_kernels.random.weights import row_weights
from samples import KINDS, direction, student

KEY = jax.random.key(0)
slow = pytest.mark.slow


def assert_draws_solve_their_weights(x, u, p, num_draws, counts=None, label=""):
    posterior = jaxrobust.sample_quantile(KEY, x, u, p=p, num_draws=num_draws, counts=counts)
    weights = jaxrobust.draw_weights(KEY, len(x), range(num_draws), counts=counts)
    # As in the reference cases, a direction near the sphere is allowed ten times the error.
    allowed = (1e-3 if oracle.norm(u, p / (p - 1)) > 0.9 else 1e-4) * oracle.spread(x)
    expected = oracle.solve(x, weights, u, p)
    assert posterior.ok.all(), label
    errors = np.abs(posterior.draws["quantile"] - expected).max(axis=1)
    for i in np.flatnonzero(~(errors <= allowed)):
        # Float32 cannot be closer than two of its roundings of u move the exact answer.
        moved = [oracle.solve(x, weights[i][None], u * (1 + h), p) for h in (2**-23, -(2**-23))]
        assert errors[i] <= allowed + np.abs(np.array(moved) - expected[i]).max(), label


@pytest.mark.parametrize(
    ("n", "k", "p", "num_draws"),
    [
        *((20, 2, p, 100) for p in (1.2, 2, 8)),
        pytest.param(100, 3, 1.5, 200, marks=slow),
        *(pytest.param(20, 2, p, 2000, marks=slow) for p in (1.2, 1.5, 2, 3, 8)),
        *(pytest.param(50, 5, p, 300, marks=slow) for p in (1.05, 2, 8)),
        pytest.param(1000, 3, 2, 100, marks=slow),
        pytest.param(25, 40, 2, 30, marks=slow),
        *(pytest.param(300, 3, p, 20, marks=slow) for p in (7.5, 16)),
        *(pytest.param(300, 17, p, 20, marks=slow) for p in (1.5, 16)),
    ],
)
def test_draws_match_a_float64_solve_of_their_weights(n, k, p, num_draws):
    rng = np.random.default_rng(0)
    for kind, make in KINDS.items():
        for length in (0, 0.95):
            x, u = make(rng, n, k), direction(rng, k, p, length)
            assert_draws_solve_their_weights(x, u, p, num_draws, label=f"{kind}, {length}")


@slow
def test_rows_in_several_tiles_with_counts():
    rng = np.random.default_rng(1)
    x, counts = student(rng, 17001, 5), rng.integers(0, 4, 17001)
    assert_draws_solve_their_weights(x, direction(rng, 5, 2, 0.3), 2, 4, counts)


def test_hundreds_of_rows_that_do_not_fill_their_last_block_of_weights():
    x = student(np.random.default_rng(11), 401, 2)
    assert_draws_solve_their_weights(x, np.array([0.3, 0]), 2, 10)


def tied_rows(rng, n):
    """The estimate is at or near (0.3, 0.3), and so are some of the draws."""
    return rng.integers(0, 7, (n, 2)) / 10


def test_draws_on_and_beside_a_tied_row_solve_their_weights():
    x = tied_rows(np.random.default_rng(13), 401)
    assert_draws_solve_their_weights(x, np.zeros(2), 2, 100)
    draws = jaxrobust.sample_median(KEY, x, num_draws=100).draws["median"]
    near = np.abs(draws - 0.3).max(axis=1) < 1e-6
    assert 5 < near.sum() < 95
    assert (draws[near] == 0.3).all()


def test_the_fast_path_settles_tied_data_in_few_steps():
    x, zero = jnp.asarray(tied_rows(np.random.default_rng(13), 399).T - 0.3), jnp.zeros(2)
    draws = Draws(x, zero, RandomMeasure(jax.random.key_data(KEY), 399, size=np.float32(399)))

    @jax.jit
    def run(near):
        guide = secant.make_guide(Problem(*draws.mean(), zero), 399.0, near, zero + 0.2, 2)
        return secant.solve(draws, guide, 100, 2, 100, choose())

    _, steps, rows = jax.device_get(run(zero + 0.001))
    assert 5 < (rows >= 0).sum() < 95
    assert not x[:, rows[rows >= 0]].any()
    assert (steps[rows < 0] > 0).all()
    assert steps[rows < 0].mean() < 3.5


@pytest.mark.parametrize("p", [1.5, 2, 3, 4, 8])
def test_the_fast_path_certifies_no_point_that_has_run_off(p):
    x = jnp.asarray(student(np.random.default_rng(12), 20, 2).T)
    draws = Draws(x, jnp.zeros(2), RandomMeasure(jax.random.key_data(KEY), 20, size=np.float32(20)))

    @jax.jit
    def step_to(far):
        guide = secant.make_guide(Problem(x, jnp.ones(20), draws.u), 20.0, draws.u, jnp.ones(2), p)
        tiles = gradient.tile(draws, guide.local, p, choose())
        batch, neg_gradient = gradient.load(draws, tiles, guide.local, jnp.arange(far.shape[1]), p)
        state = secant.State(
            neg_gradient.like(far), neg_gradient.like(far), neg_gradient, neg_gradient, 0 * far[:1]
        )
        return secant.step(
            state,
            lambda t: gradient.negative_gradient(tiles, batch, draws.u, t, p),
            batch.tied,
            guide,
        )

    assert (step_to(np.logspace(3, 38, 71) * np.array([[1], [0.3]])).outcome[-1] <= 0).all()


@pytest.mark.slow
def test_a_thousand_columns_meet_the_optimality_condition():
    x = student(np.random.default_rng(2), 30, 1000)
    draws = jaxrobust.sample_median(KEY, x, num_draws=40).draws["median"]
    d = x - draws[:, None]
    scores = d / np.linalg.norm(d, axis=2, keepdims=True)
    neg_gradient = np.einsum("bn,bnk->bk", jaxrobust.draw_weights(KEY, 30, range(40)), scores)
    assert np.linalg.norm(neg_gradient, axis=1).max() < 1e-5


def test_draws_that_land_on_a_remote_row_are_right():
    x = student(np.random.default_rng(3), 4, 2)
    x[0] = 1e30, -2e30
    draws = jaxrobust.sample_median(KEY, x, num_draws=200).draws["median"]
    weights = np.asarray(jaxrobust.draw_weights(KEY, 4, range(200)))
    carried = weights[:, 0] > 0.5
    assert carried.any()
    assert (draws[carried] == x[0]).all()
    x[0] = 1e8, -2e8
    assert_allclose(draws[~carried], oracle.solve(x, weights[~carried]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("concentration", "counted"), [(0, False), (0, True), (0.5, False), (30, True)]
)
def test_one_column_follows_its_exact_law(concentration, counted):
    rng, size, levels = np.random.default_rng(4), 20000, np.array([0.5, 0.9])
    x, counts = rng.normal(size=12).round(1), rng.integers(0, 5, 12) if counted else np.ones(12)
    posterior = jaxrobust.sample_quantile(
        KEY,
        x,
        2 * levels[:, None] - 1,
        prior=DirichletProcess(concentration, dist.Normal(1.0, 2.0)) if concentration else None,
        counts=counts if counted else None,
        num_draws=size,
    )
    for t in np.r_[x, -3, 0.123, 2.5, 5]:
        below = concentration * stats.norm(1, 2).cdf(t) + counts[x <= t].sum()
        above = concentration + counts.sum() - below
        exact = stats.beta(max(below, 1e-12), max(above, 1e-12)).sf(levels)
        found = (posterior.draws["quantile"][..., 0] <= t).mean(axis=0)
        assert np.all(np.abs(found - exact) <= 4 * np.sqrt(exact * (1 - exact) / size) + 2 / size)


@pytest.mark.parametrize(
    ("base", "p"),
    [
        (dist.MultivariateNormal(jnp.array([2.0, -1.0]), jnp.array([[2.0, 1.0], [1.0, 2.0]])), 2),
        pytest.param(dist.Poisson(jnp.array([1.0, 3.0])), 1.5, marks=slow),
        pytest.param(dist.Cauchy(0, 100).expand([2]).to_event(1), 3, marks=slow),
    ],
)
def test_draws_under_a_prior_solve_their_rows_and_atoms(base, p, rank_promotion):
    x, u, seed = student(np.random.default_rng(5), 15, 2), [0.3, -0.2], jax.random.key_data(KEY)
    prior = Process(base, seed, 5.0, 5.0, x64=False)
    posterior = jaxrobust.sample_quantile(
        KEY, x, u, p=p, prior=DirichletProcess(5, base), num_draws=100
    )
    atoms, sticks = jax.vmap(lambda i: (prior.atoms(i), prior.weights(i, "float32")))(
        jnp.arange(100)
    )
    weights = row_weights(seed, jnp.arange(100)[:, None], jnp.arange(15)[None], None, "float32")
    points = np.concatenate([np.broadcast_to(x, (100, 15, 2)), atoms], axis=1)
    expected = oracle.solve(points, np.hstack([weights, sticks]), u, p)
    assert_allclose(posterior.draws["quantile"], expected, atol=1e-4 * oracle.spread(points))
    assert_allclose(posterior.model.estimate, oracle.solve(x, np.ones((1, 15)), u, p)[0], atol=1e-4)


def test_atoms_too_coarse_for_the_posterior_are_flagged():
    x = np.random.default_rng(6).normal(size=12)
    prior = DirichletProcess(0.5, dist.Normal(1e9, 1.0))
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        assert not jaxrobust.sample_median(KEY, x + 1e9, prior=prior, num_draws=100).ok.any()
    prior = DirichletProcess(0.5, dist.Normal(np.inf, 1.0, validate_args=False))
    with pytest.warns(ReliabilityWarning, match="INVALID_INPUT"):
        posterior = jaxrobust.sample_median(KEY, x, prior=prior, num_draws=100)
    assert (posterior.status == Status.INVALID_INPUT).all()


@slow
def test_counts_stand_for_repeated_rows():
    rng = np.random.default_rng(7)
    x, counts = student(rng, 30, 2), rng.integers(0, 6, 30)
    counted = jaxrobust.sample_median(KEY, x, counts=counts, num_draws=20000)
    repeated = jaxrobust.sample_median(jax.random.key(1), x.repeat(counts, 0), num_draws=20000)
    assert stats.ks_2samp(counted.draws["median"], repeated.draws["median"]).pvalue.min() > 1e-4
    assert counted.model.num_observations == counts.sum()


def test_one_column_resolves_a_tight_cluster_far_from_its_centre():
    x = np.r_[np.zeros(60), 1.7e9 + 10 * np.random.default_rng(8).normal(size=40)]
    posterior = jaxrobust.sample_quantile(KEY, x, [0.8], num_draws=200)
    weights = np.asarray(jaxrobust.draw_weights(KEY, 100, range(200)))
    exact = [np.quantile(x, 0.9, weights=w, method="inverted_cdf") for w in weights]
    assert_allclose(posterior.draws["quantile"][:, 0], exact, rtol=0, atol=1e-6)
    traced = jax.jit(lambda key: jaxrobust.sample_quantile(key, x, [0.8], num_draws=200))(KEY)
    assert (traced.status == Status.LOW_PRECISION).all()


def test_a_posterior_that_rounding_collapses_is_flagged_and_a_tied_one_is_not():
    x = student(np.random.default_rng(9), 20, 2)
    x[:8, 0] += 1e7
    counts, u = np.full(20, 100), [0.6, 0]
    with pytest.warns(ReliabilityWarning, match="LOW_PRECISION"):
        assert not jaxrobust.sample_quantile(KEY, x, u, counts=counts, num_draws=100).ok.any()
    x[:8] = x[0]
    posterior = jaxrobust.sample_quantile(KEY, x, u, counts=counts, num_draws=100)
    assert (posterior.draws["quantile"] == x[0]).all()


@slow
def test_a_wide_prior_leaves_the_sample_estimate_exact(rank_promotion):
    x, base = student(np.random.default_rng(10), 30, 2), dist.Normal(jnp.zeros(2), 1e6)
    posterior = jaxrobust.sample_median(KEY, x, prior=DirichletProcess(50, base), num_draws=20)
    assert_allclose(posterior.model.estimate, oracle.solve(x, np.ones((1, 30)))[0], atol=1e-5)
