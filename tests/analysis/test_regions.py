"""Regions, on draws whose law is known, and their coverage through the sampler."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrobust
from jaxrobust import ReliabilityWarning, Status, confidence_region, credible_region
from jaxrobust_kernels.numerics import fisher
from posteriors import bootstrap_means, posterior_of, spatial_medians
from samples import KINDS, student

BOTH = pytest.mark.parametrize("kind", ["ellipsoid", "box"])
MIXING = np.array([[2.0, 1.0, 0.0], [0.0, 1.0, -1.0], [0.0, 0.0, 0.3]])


def normal_draws(seed=0, size=4000):
    return np.random.default_rng(seed).normal(size=(size, 3)) @ MIXING


def test_a_normal_posterior_gives_the_chi_square_ellipsoid():
    size = 200_000
    region = credible_region(posterior_of(5 + normal_draws(size=size)), level=0.9)
    variances, vectors = np.linalg.eigh(MIXING.T @ MIXING)
    semi_axes = np.sqrt(stats.chi2.ppf(0.9, 3) * variances[::-1])
    error = 5 / np.sqrt(size)
    assert_allclose(region.semi_axes, semi_axes, rtol=error)
    assert_allclose(np.abs(region.axes @ vectors[:, ::-1]), np.eye(3), atol=2 * error)
    assert_allclose(region.volume, 4 / 3 * np.pi * region.semi_axes.prod(), rtol=1e-9)
    tips = region.axes * region.semi_axes[:, None]
    assert region.contains(region.centre + 0.999 * tips).all()
    assert not region.contains(region.centre + 1.001 * tips).any()
    assert_allclose(region.upper - region.centre, np.linalg.norm(tips, axis=0))


def test_independent_entries_give_sidaks_box():
    size = 200_000
    draws = np.random.default_rng(1).normal(size=(size, 2, 2)) * [1, 30]
    region = credible_region(posterior_of(draws), kind="box")
    half = stats.norm.isf((1 - 0.95**0.25) / 2) * np.array([[1, 30], [1, 30]])
    assert_allclose([-region.lower, region.upper], [half, half], rtol=5 / np.sqrt(size))
    assert_allclose(region.volume, (region.upper - region.lower).prod())
    inside = ((region.lower <= draws) & (draws <= region.upper)).all(axis=(1, 2))
    assert_array_equal(region.contains(draws), inside)


@BOTH
@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 0.999])
def test_the_share_of_draws_is_exact_in_any_units(kind, level):
    draws = student(np.random.default_rng(2), 4000, 3) @ MIXING
    plain = credible_region(posterior_of(draws), level=level, kind=kind)
    for scale, offset in (1, 0), (1, 1e9), ([1e12, 1, 1e-12], 0), (1e-200, 0), (1e200, 0):
        moved = draws * scale + offset
        region = credible_region(posterior_of(moved), level=level, kind=kind)
        assert region.contains(moved).sum() == round(4000 * level)
        growth = np.log(np.ones(3) * scale).sum()
        assert_allclose(region.log_volume, plain.log_volume + growth, atol=1e-4)


def test_ellipsoids_follow_badly_conditioned_maps():
    draws, rng = normal_draws(), np.random.default_rng(3)
    turn, spin = (np.linalg.qr(rng.normal(size=(3, 3)))[0] for _ in range(2))
    matrix = turn @ np.diag([1e4, 1, 1e-4]) @ spin
    before, after = (confidence_region(posterior_of(d)) for d in (draws, draws @ matrix))
    assert_allclose(after.distance(draws[:99] @ matrix), before.distance(draws[:99]), rtol=1e-6)
    assert_allclose(after.volume, before.volume, rtol=1e-6)


@pytest.mark.parametrize("make", [credible_region, confidence_region])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_flat_draws_give_the_region_of_their_own_span(make, dtype):
    a, b, _ = normal_draws().T
    draws = np.stack([a, 0 * a + 0.1, b, a + b, 0 * a], axis=1).astype(dtype)
    flat, full = make(posterior_of(draws)), make(posterior_of(draws[:, [0, 2]]))
    assert (flat.rank, flat.volume, flat.ok) == (2, 0, True)
    assert_array_equal(flat.semi_axes[2:], 0)
    assert_allclose(flat.radius, full.radius, rtol=0.01)
    assert_allclose(flat.contains(draws).mean(), full.contains(draws[:, [0, 2]]).mean(), atol=2e-3)
    points = np.array([1, 0.1, 1, 2, 0]) + 1e-4 * np.eye(5)[[0, 1, 4]]
    assert flat.contains([1, 0.1, 1, 2, 0])
    assert not flat.contains(points).any()


@BOTH
def test_identical_draws_give_a_point(kind):
    region = confidence_region(posterior_of(np.tile([0.1, 0.0], (200, 1))), kind=kind)
    assert region.contains([[0.1, 0], [0.1001, 0], [0.1, 1e-30]]).tolist() == [True, False, False]
    assert (region.volume, region.rank) == (0, 0)


@BOTH
def test_an_atom_that_holds_more_than_the_tail_stays_inside(kind):
    draws = np.where(np.arange(1000) < 70, 4.0, 3.0)[:, None] * np.ones(2)
    assert confidence_region(spatial_medians(draws, 100), kind=kind).contains([4, 4])


def test_any_pytree_of_draws_with_var():
    rng = np.random.default_rng(4)
    draws = {"scale": rng.normal(size=1000), "layer": {"count": rng.poisson(9, (1000, 2))}}
    posterior = jaxrobust.Posterior(draws, np.zeros(1000, np.int32), None, 4, 50, None)
    interval = credible_region(posterior, var="scale")
    assert interval.contains(draws["scale"]).sum() == 950
    assert_allclose(interval.volume, interval.upper - interval.lower)
    assert confidence_region(posterior, var="layer.count").contains([9, 9])
    with pytest.raises(ValueError, match=r"var must name one of .*layer\.count.*scale"):
        credible_region(posterior)


def test_batches_and_jit_agree_with_single_regions_and_flag_bad_members():
    draws = np.stack([normal_draws(seed, 500) * 10.0 ** (12 * seed - 12) for seed in range(4)])
    draws[3], sizes = normal_draws(3, 500), np.array([12.0, 40, 900, 40])
    draws[3, 7, 1] = np.nan
    draws, sizes = np.concatenate([draws, draws[1:2]]), np.append(sizes, 6)
    batch = spatial_medians(draws, sizes)
    with pytest.warns(ReliabilityWarning, match="2 of 5 regions are INVALID_INPUT"):
        on_host = confidence_region(batch)
    traced = jax.jit(jax.vmap(confidence_region))(batch)
    singles = [confidence_region(spatial_medians(draws[i], sizes[i])) for i in range(3)]
    for regions in on_host, traced:
        assert regions.ok.tolist() == regions.contains(np.zeros(3)).tolist() == [1, 1, 1, 0, 0]
        assert np.isnan(regions.volume[3:]).all()
        assert_allclose(regions.upper[:3], [each.upper for each in singles], rtol=1e-4)
        assert_allclose(regions.log_volume[:3], [each.log_volume for each in singles], atol=1e-3)
        shares = regions.contains(np.nan_to_num(draws).swapaxes(0, 1)).mean(axis=0)
        assert_allclose(shares[:3], [singles[i].contains(draws[i]).mean() for i in range(3)], 1e-6)


def test_a_traced_point_meets_all_the_digits_of_a_host_centre():
    region = credible_region(posterior_of(2.0**30 + 20 + normal_draws()[:, 0]))
    assert_allclose(jax.jit(region.distance)(jnp.float32(2**30)), region.distance(2**30), rtol=1e-5)


@BOTH
def test_a_traced_nan_point_is_in_no_region(kind):
    region, points = credible_region(posterior_of(normal_draws()), kind=kind), np.zeros((5000, 3))
    points[::2, 1] = np.nan
    assert_array_equal(jax.jit(region.contains)(points), np.arange(5000) % 2)


@pytest.mark.parametrize(("count", "status"), [(14, Status.NOT_CONVERGED), (1, Status.DIVERGED)])
def test_failed_draws_that_could_matter_void_a_region(count, status):
    posterior = posterior_of(normal_draws())
    posterior.status[:count] = status
    with pytest.warns(ReliabilityWarning, match=status.name):
        region = credible_region(posterior)
    assert (region.num_failed, region.ok) == (count, False)


@pytest.mark.parametrize("value", [np.nan, 1e9])
def test_a_few_failed_draws_are_counted_and_move_nothing(value):
    clean = [spatial_medians(normal_draws(seed), 50) for seed in range(6)]
    spoilt = [spatial_medians(normal_draws(seed), 50) for seed in range(6)]
    spoilt[0].draws["value"][:3], spoilt[0].status[:3] = value, Status.NOT_CONVERGED
    region = confidence_region(spoilt[0])
    assert (region.num_failed, region.ok) == (3, True)
    assert_allclose(region.upper, confidence_region(clean[0]).upper, rtol=0.01)
    null = np.array([4.0, 0, 0])
    clean[1].draws["value"][:] += null
    spoilt[1].draws["value"][:] += null
    test = jaxrobust.location_test(*spoilt)
    assert (test.region.num_failed, test.ok) == (3, True)
    assert_allclose(test.statistic, jaxrobust.location_test(*clean).statistic, rtol=0.01)


@BOTH
def test_a_regression_needs_no_calibration(kind):
    model = jaxrobust.prepare_regression(None, [1.0, 2.0, 4.0], family=jaxrobust.Normal()).model
    posterior = posterior_of(normal_draws(), 12, model=model)
    for each in posterior, jaxrobust.difference(posterior, posterior):
        credible, confident = (
            make(each, kind=kind) for make in (credible_region, confidence_region)
        )
        assert_array_equal(confident.upper, credible.upper)
        assert not jaxrobust.summary(each).widened.any()
    region = credible_region(posterior, level=0.8)
    edge = region.centre + region.axes[0] * region.semi_axes[0]
    assert_allclose(jaxrobust.location_test(posterior, null=edge).p_value, 0.2, atol=1e-3)


def test_the_f_law_matches_scipy():
    top, bottom = np.meshgrid([1.0, 2, 20, 500], [2, 7.5, 300, 2000])
    for chance in 0.9, 0.05, 1e-6:
        expected = stats.f.isf(chance, top, bottom)
        assert_allclose(fisher.critical_value(chance, top, bottom), expected, rtol=2e-3)
        assert_allclose(fisher.tail(expected, top, bottom), chance, rtol=5e-3)
    assert_allclose(fisher.tail(np.array([0, 1e-30, np.inf]), 3.0, 7.5), [1, 1, 0])


@pytest.mark.parametrize("num_draws", [30, 300])
def test_the_bootstrap_of_a_normal_mean_is_covered(num_draws):
    """Hotelling's region is exact here, and the credible one is far too small."""
    size, rng = 1000, np.random.default_rng(5)
    batch = posterior_of(bootstrap_means(rng, size, 30, 6, num_draws), 30, batch=1)
    error = 3 * math.sqrt(0.95 * 0.05 / size)
    assert credible_region(batch).contains(np.zeros(6)).mean() < 0.9
    assert 0.95 - error < confidence_region(batch).contains(np.zeros(6)).mean() < 0.97 + error


@BOTH
def test_regions_grow_with_the_level_and_with_what_weakens_the_evidence(kind):
    def radius(n=100, level=0.95, **changes):
        posterior = spatial_medians(normal_draws(), n)
        model = dataclasses.replace(posterior.model, **changes)
        posterior = dataclasses.replace(posterior, model=model)
        return confidence_region(posterior, level=level, kind=kind).radius

    credible = credible_region(posterior_of(normal_draws()), kind=kind).radius
    assert credible <= radius(10**9) < 1.02 * credible
    assert radius(level=0.9) < radius() < min(radius(20), radius(level=0.99))
    assert radius() < min(radius(u=np.array([0.8, 0, 0])), radius(concentration=1.0) - 1)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_observations": 6}, {}, "6 observations, but calibration needs at least 7"),
        ({"concentration": 11.0}, {}, "prior=None"),
        ({}, {"level": 95}, "0.95 is 95%"),
        ({}, {"kind": "ball"}, "kind must be"),
        ({}, {"var": "mean"}, "var must name"),
        ({}, {"kind": "box", "level": 0.9999}, "num_draws of at least 50000"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(changes, options, message):
    posterior = spatial_medians(normal_draws(), 100)
    model = dataclasses.replace(posterior.model, **changes)
    posterior = dataclasses.replace(posterior, model=model)
    with pytest.raises(ValueError, match=message):
        confidence_region(posterior, **options)


def test_bad_draws_and_points_are_refused():
    with pytest.raises(TypeError, match="must be a Posterior"):
        credible_region(normal_draws())
    with pytest.raises(ValueError, match="num_draws of at least 5, not 4"):
        credible_region(posterior_of(normal_draws(size=4)))
    with pytest.raises(ValueError, match="at most 4096 dimensions"):
        credible_region(posterior_of(np.zeros((2, 5000))))
    region = credible_region(posterior_of(normal_draws()))
    assert not region.contains([[np.inf, -np.inf, 0], [1e308, 0, 0]]).any()
    for point, message in (0, "shape"), ([[0], [0], [0]], "shape"), ([0, np.nan, 0], "NaN"):
        with pytest.raises(ValueError, match=message):
            region.contains(point)


@pytest.mark.slow
def test_singular_data_through_the_sampler():
    rng, key = np.random.default_rng(6), jax.random.key(0)
    plane = np.array([[1, 0, 1 / 3], [0, 1, -0.7]])
    for make, rank in (
        (lambda: KINDS["constant column"](rng, 40, 3), 2),
        (lambda: KINDS["collinear"](rng, 40, 3), None),
        (lambda: student(rng, 40, 2) @ plane, None),
    ):
        posteriors = [jaxrobust.sample_median(key, 1e3 + make(), num_draws=400) for _ in range(60)]
        regions = [confidence_region(posterior) for posterior in posteriors]
        assert sum(region.contains(np.full(3, 1e3)) for region in regions) >= 52
        assert not any(region.contains([1e3 + 1e-3, 1e3, 1e3]) for region in regions)
        assert rank in (None, regions[0].rank)
    wide = jaxrobust.sample_median(key, student(rng, 4, 6), num_draws=400)
    assert credible_region(wide).contains(wide.draws["median"]).mean() >= 0.95
    assert confidence_region(wide).unbounded.all()


@pytest.mark.slow
def test_coverage_at_five_rows_a_column():
    """The plain ellipsoid covers 86% of normal samples here, and Hotelling's 91% of the last."""
    n, k, size, rng = 50, 10, 500, np.random.default_rng(7)
    error = 2.5 * math.sqrt(0.95 * 0.05 / size)
    for scales in np.ones(k), np.where(np.arange(k) < 2, 1, 0.03):
        covered = 0
        for key in jax.random.split(jax.random.key(1), size):
            x = rng.normal(size=(n, k)) * scales
            posterior = jaxrobust.sample_median(key, x, num_draws=200)
            covered += confidence_region(posterior).contains(np.zeros(k))
        assert abs(covered / size - 0.95) < error


def test_a_sample_too_small_to_bound_anything_is_not_tested_as_if_it_agreed():
    samples = [spatial_medians(normal_draws(seed), n) for seed, n in enumerate((50, 50, 2))]
    with pytest.raises(ValueError, match="nothing to test"):
        jaxrobust.location_test(*samples)
    traced = jax.jit(jaxrobust.location_test)(samples[2])
    assert not traced.ok
    assert np.isnan(traced.p_value)
