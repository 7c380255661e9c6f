"""Blocks of independence proposals are exact, and are used only where the proposal is good."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
import quadrature
from jaxrobust import ExponentialPower, StudentT, prepare_regression, sample_regression
from jaxrobust.distributions import JeffreysDf
from jaxrobust.regression import running
from jaxrobust_kernels import regression as kernels
from jaxrobust_kernels.plan import choose
from jaxrobust_kernels.regression import adaptation, assessment, blocks
from jaxrobust_kernels.regression.proposal import KNOTS, Chart, Mixture
from jaxrobust_kernels.regression.scoring import score

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=50)
Y = 1 + 2 * X + RNG.standard_t(4, 50)
slow = pytest.mark.slow


def draws_from_a_block(x, y, **options):
    return kernels.schedule(prepare_regression(x, y, **options).target, choose()).num_draws


@pytest.mark.parametrize("d", [1, 4, 30])
def test_the_mixture_has_the_density_that_it_is_drawn_from(d):
    rng, count = np.random.default_rng(d), 100_000
    directions = rng.normal(size=(d, 3))
    directions *= [[1, 1, 0]] / np.linalg.norm(directions, axis=0)
    mixture = Mixture(rng.dirichlet(np.full(8, 5)), directions)
    z = mixture.draw(rng.normal(size=(d, count)), rng.random((2, count)))
    laws = [
        stats.multivariate_t(np.zeros(d), df=2),
        stats.multivariate_normal(np.zeros(d)),
        stats.multivariate_normal(None, np.eye(d) + 8 * np.outer(*[directions[:, 0]] * 2)),
    ]
    for law in laws:
        ratios = np.exp(law.logpdf(z.T) + d / 2 * np.log(2 * np.pi) - mixture.log_density(z))
        assert abs(ratios.mean() - 1) < 4 * ratios.std() / count**0.5 < 0.05


@pytest.mark.parametrize("family", [StudentT(), StudentT(3), ExponentialPower()])
def test_the_chart_has_its_inverse_and_its_jacobian(family):
    rng = np.random.default_rng(1)
    target = prepare_regression(X, Y, family=family, scale_x=X**2).target
    chart = Chart(np.cumsum(rng.exponential(size=len(KNOTS))))
    points = 3 * rng.normal(size=(3 + (family.law == "t") + target.free, 20))
    positions, log_jacobian = chart.positions(points, target)
    back, log_inverse = chart.coordinates(positions, target)
    assert_allclose(back, points, atol=1e-9)
    assert_allclose(log_inverse, -log_jacobian, atol=1e-9)
    steps = 1e-7 * np.eye(len(points))[..., None]
    slopes = np.stack([chart.positions(points + step, target)[0] - positions for step in steps])
    assert_allclose(np.linalg.slogdet(slopes.T / 1e-7)[1], log_jacobian, atol=1e-3)


def test_visits_follow_the_metropolis_rule():
    rng = np.random.default_rng(2)
    logs, u = rng.normal(size=(64, 3)).astype("f"), rng.random((64, 3), "f")
    logs[0, 0] = logs[5] = -np.inf
    at, expected = np.zeros(3, int), []
    for j in range(64):
        at = np.where(logs[at, range(3)] + np.log(u[j]) < logs[j], j, at)
        expected.append(at)
    assert_array_equal(jax.jit(blocks._visits)(logs, u), expected)


@pytest.mark.parametrize(
    "family",
    [StudentT(), ExponentialPower(), pytest.param(StudentT(rounding=0.1), marks=slow)],
    ids=["t", "ep", "rounded"],
)
def test_tiles_of_rows_add_up(family):
    """The last tile overlaps the one before it, and is all padding."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=2500)
    y = np.round(x + rng.standard_t(4, 2500), 1)
    target = prepare_regression(x, y, family=family, scale_x=x).target.padded(4801)
    positions = 0.05 * rng.normal(size=(4 + (family.law == "t"), 1, 256)).astype("f")
    places = None if target.half is None else rng.random((1, 4801), "f")
    plan = dataclasses.replace(choose(), accelerator=False)
    found = jax.jit(score, static_argnums=3)(positions, places, target, plan).log_density[0]
    whole = target.given(None if places is None else places[0])
    expected = jax.jit(jax.vmap(type(whole).evaluate, (None, 1)))(whole, positions[:, 0])
    assert_allclose(found, expected.log_density, rtol=2e-6)


def test_a_block_is_worth_less_as_the_proposal_grows_thinner():
    z = np.linspace(-12, 12, 4001)

    def count(width, shift=0.0):
        laws = stats.norm.pdf(z), stats.norm.pdf(z, shift, width)
        with np.errstate(all="ignore"):
            return assessment.draws_in_block(*(a / a.sum() for a in laws), 256, 1000)[0]

    assert count(1) == count(1.2) == 128 > count(3) > 0
    assert count(0.6) == count(1, shift=2) == count(30) == 0


@slow
def test_blocks_serve_regular_posteriors_and_sweeps_the_others():
    rng = np.random.default_rng(4)
    x, errors = rng.normal(size=(2000, 9)), rng.standard_t(4, 2000)
    for y in errors, rng.normal(size=2000), rng.standard_cauchy(2000), rng.exponential(size=2000):
        assert draws_from_a_block(x, y) >= 100
    assert draws_from_a_block(x, errors * np.exp(x[:, 0]), scale_x=x[:, :1]) >= 100
    assert draws_from_a_block(x, np.round(3 * errors), family=StudentT(rounding=1)) >= 25
    # A row alone in its category gives a coefficient the errors' own tail.
    assert draws_from_a_block(np.c_[x[:, 1:], np.eye(2000, 1)], errors) >= 64
    assert draws_from_a_block(np.eye(2000, 9), errors) == 0


def spoilt(proposal, flaw):
    """One that misses much of the posterior, and has lost its wide components."""
    shares = np.where(np.arange(len(proposal.mixture.shares)) == 2, 1, 1e-12)
    factor, inverse, centre = proposal.factor, proposal.inverse, proposal.centre
    if flaw == "shifted":
        centre = centre + 2.5 * factor[:, 1]
    else:
        widths = np.where(np.arange(len(centre)) == {"thin slope": 1, "thin df": 3}[flaw], 0.3, 1)
        factor, inverse = factor * widths[None], inverse / widths[:, None]
    mixture = proposal.mixture._replace(shares=shares.astype(centre.dtype))
    parts = (a.astype(proposal.centre.dtype) for a in (centre, factor, inverse))
    return type(proposal)(mixture, *parts, proposal.chart)


FLAWS = "shifted", "thin slope", "thin df"


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_bad_proposal_is_found_out_and_sweeps_take_over(flaw, monkeypatch):
    judge, counts = adaptation._judge, []

    def judge_spoilt(density, proposal, *rest):
        found, _, good = judge(density, spoilt(proposal, flaw), *rest)
        counts.append(found.num_draws)
        return found, proposal, good

    monkeypatch.setattr(adaptation, "_judge", judge_spoilt)
    posterior = sample_regression(KEY, X, Y)
    assert counts[-1] == 0
    quadrature.assert_right(posterior, StudentT(), X, Y, size=15)


def trusting(monkeypatch, change):
    """Use blocks, whatever the proposal is."""
    schedule = kernels.schedule

    def trusted(target, *rest):
        first = jax.tree.map(lambda a: a[[0, 0]], target.starts)
        found = schedule(dataclasses.replace(target, starts=first, leaps=0 * target.leaps), *rest)
        return found._replace(proposal=change(found.proposal), num_draws=np.int32(128))

    monkeypatch.setattr(kernels, "schedule", trusted)


@slow
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_bad_proposal_that_is_trusted_gives_no_chains_that_agree(flaw, monkeypatch):
    trusting(monkeypatch, lambda proposal: spoilt(proposal, flaw))
    with warnings.catch_warnings(action="ignore"):
        for seed in range(5):
            chains = quadrature.table(sample_regression(jax.random.key(seed), X, Y))
            assert jaxrobust.rhat(chains).max() > 1.02
            assert jaxrobust.ess_bulk(chains).min() < 200
    # The sweeps keep it exact.
    posterior = sample_regression(KEY, X, Y, num_draws=100_000)
    quadrature.assert_right(posterior, StudentT(), X, Y, size=15)


def test_nor_does_one_that_covers_one_mode_of_two(monkeypatch):
    trusting(monkeypatch, lambda proposal: proposal)
    y = 5 * X[:25] + 0.01 * (Y - 2 * X)[:25]
    with warnings.catch_warnings(action="ignore"):
        posterior = sample_regression(KEY, np.r_[X[:25], X[:25]], np.r_[y, -y])
    slopes = posterior.by_chain()["coef"][..., 1]
    assert 0.1 < (slopes > 0).mean() < 0.9
    assert jaxrobust.ess_bulk(slopes) < 200


@pytest.mark.parametrize("blocked", [True, False])
def test_stages_change_no_draw(blocked, monkeypatch):
    y = Y if blocked else np.r_[5 * X[:25], -5 * X[25:]] + 0.01 * Y
    assert (draws_from_a_block(X, y) > 0) == blocked
    whole = sample_regression(KEY, X, y, num_draws=1500)
    monkeypatch.setattr(running, "_STAGE_SECONDS", 0)
    staged = sample_regression(KEY, X, y, num_draws=1400)
    for name, draws in whole.by_chain().items():
        assert_array_equal(staged.by_chain()[name], draws[:, :1400])


@slow
def test_traced_targets_choose_for_themselves_under_vmap():
    crossing = np.r_[5 * X[:25], -5 * X[25:]] + 0.01 * Y
    problems = [prepare_regression(X, y) for y in (Y, crossing, np.nan_to_num(np.exp(X) * Y))]
    targets = jax.tree.map(lambda *a: jnp.stack(a), *(p.target for p in problems))
    lengths = running.Lengths(num_chains=48, num_warmup=300, num_draws=300)

    def chains(target):
        return running.run_chains(KEY, target, "gibbs", lengths, True, True, None, None)[0]

    batch = jax.device_get(jax.jit(jax.vmap(chains))(targets))
    draws = [p.draws(jax.tree.map(lambda a, i=i: a[i], batch)) for i, p in enumerate(problems)]
    repeated = [(np.diff(a["coef"][..., 1]) == 0).mean() for a in draws]
    assert repeated[0] > 0.01  # A sweep always moves.
    assert repeated[1] == 0
    for i, y in (0, Y), (2, np.exp(X) * Y):
        flat = {name: a.reshape(-1, *a.shape[2:]) for name, a in draws[i].items()}
        posterior = jaxrobust.Posterior(flat, np.zeros(48 * 300, np.int32), None, 48, 50, None)
        quadrature.assert_right(posterior, StudentT(), X, y, size=15)


@slow
@pytest.mark.parametrize("n", [15, 100])
def test_simulation_based_calibration(n, rank_promotion):
    """df comes from its prior. The flat priors are calibrated at any coefficients and scale."""
    rng, ranks = np.random.default_rng(n), []
    for i, df in enumerate(np.asarray(JeffreysDf().sample(KEY, (300,)), float)):
        x = rng.normal(size=n)
        draws = sample_regression(jax.random.key(i), x, rng.standard_t(df, n), num_draws=250).draws
        table = np.c_[draws["coef"], draws["scale"], draws["df"]]
        ranks.append((table < np.array([[0, 0, 1, df]])).mean(axis=0))
    for column in np.transpose(ranks):
        assert stats.kstest(column, "uniform").pvalue > 1e-3


@slow
def test_many_short_chains_share_out_within_a_callers_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    with jax.set_mesh(mesh):
        posterior = sample_regression(KEY, X, Y, num_chains=2000, num_draws=5, mesh=mesh)
    assert posterior.ok.all()
    quadrature.assert_right(posterior, StudentT(), X, Y, size=15)
