"""Several methods, kept replicates and Monte Carlo errors, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrobust
from jaxrobust import Inference, ReliabilityWarning, coverage_study
from jaxrobust.study.moments import Moments

KEY, COUNT = jax.random.key(0), 301
NAMES = "coverage", "failed", "quantity", "self"

pytestmark = pytest.mark.filterwarnings("ignore:.*replicates failed")


def observe(key):
    return jax.random.normal(key, (2,)), 0.0


def noisy(key, x):
    value = x + 0.3 * jax.random.normal(key, (2,))
    extras = dict(zip(NAMES, (x[0], x[0] > 0, 2, [0.5]), strict=True))
    return Inference(
        {"centre": value}, value - 1, value + x**2, extras=extras | {"x": x, "up": x > 0}
    )


def fragile(key, x):
    """Without an estimate if the first entry is large, and not ok if it is small."""
    return Inference(jnp.where(x[0] > 1, jnp.nan, 2 * x), x - 2, x + abs(x), ok=x[0] > -1)


METHODS = {
    "noisy": noisy,
    "fragile": fragile,
    "below": lambda key, x: Inference(x, None, x + 1),
    "above": lambda key, x: Inference(x, x - 1, jnp.inf),
    "bare": lambda key, x: x + 1000,
    "solved": lambda key, x: jaxrobust.Solution(x, 1 * (x[0] > 0), 0, 0),
}


def run(key=KEY, methods=METHODS, **options):
    return coverage_study(key, observe, methods, num_replicates=COUNT, **options)


@pytest.fixture(scope="module")
def study():
    with pytest.warns(ReliabilityWarning, match="failed for 'fragile', and .* failed for 'solved'"):
        return run(keep=True)


def column(study, method, name):
    return study[method].replicates[name].to_numpy(float).reshape(COUNT, 2)


def test_each_method_is_as_it_would_be_alone(study):
    assert list(study.to_frame().method.unique()) == list(METHODS)
    pd.testing.assert_frame_equal(study["noisy"].to_frame(), run(methods=noisy).to_frame())
    first = column(study, "below", "estimate")[:, 0]
    failed = {"fragile": (abs(first) > 1).sum(), "solved": (first > 0).sum()}
    assert study.num_failed == dict.fromkeys(METHODS, 0) | failed


def test_errors_are_those_of_the_replicates(study):
    error, size = (column(study, "fragile", name) for name in ("error", "size"))
    error, size = (a[np.isfinite(error[:, 0])] for a in (error, size))
    found, rmse = study["fragile"], (error**2).mean(axis=0) ** 0.5
    expected = stats.sem(error), stats.sem(size), stats.sem(error**2) / (2 * rmse)
    assert_allclose([found.bias_se, found.size_se, found.rmse_se], expected, rtol=1e-9)


def jackknife(statistic, *samples):
    n = len(samples[0])
    values = [statistic(*(np.delete(a, i, 0) for a in samples)) for i in range(n)]
    return (n - 1) ** 0.5 * np.std(values, axis=0)


def test_contrasts_are_paired(study):
    found = study.contrast("fragile", "noisy")
    covered, error, size = (
        [column(study, method, name) for method in ("fragile", "noisy")]
        for name in ("covered", "error", "size")
    )
    both = np.isfinite(error[0][:, 0])
    error, size = ([a[both] for a in pair] for pair in (error, size))
    for name, (a, b) in {"coverage": covered, "bias": error, "size": size}.items():
        assert_allclose(found[[name, f"{name}_se"]].T, [(a - b).mean(axis=0), stats.sem(a - b)])

    def rmse(a, b):
        return (a**2).mean(axis=0) ** 0.5 - (b**2).mean(axis=0) ** 0.5

    assert_allclose(found.rmse, rmse(*error))
    assert_allclose(found.rmse_se, jackknife(rmse, *error), rtol=3 / both.sum())
    assert (found.num_pairs == both.sum()).all()
    assert_allclose(study.contrast("noisy", "fragile").rmse, -found.rmse)
    same = study.contrast("below", "solved")
    assert not same[["bias", "bias_se", "rmse", "rmse_se"]].any(axis=None)
    assert same.coverage.isna().all()


def test_estimates_alone_and_one_sided_intervals(study):
    table, x = study.to_frame().set_index("method"), column(study, "below", "estimate")
    assert_allclose(table.coverage["below"], (x >= -1).mean(axis=0))
    assert_allclose(table.coverage["above"], (x <= 1).mean(axis=0))
    assert (table.share_infinite[["below", "above"]] == 1).all()
    assert (
        table.loc[["bare", "solved"], ["coverage", "size", "share_infinite"]].isna().all(axis=None)
    )
    assert_allclose(table.bias["solved"], x.mean(axis=0))
    assert study.replicates.groupby("method").covered.count()["bare"] == 0


def test_extras_of_any_name_and_shape(study):
    row, x = study.to_frame().iloc[0], column(study, "below", "estimate")
    assert_allclose([study["noisy"].extras["x"], list(row[["x[0]", "x[1]"]])], [x.mean(axis=0)] * 2)
    assert_allclose(row.extra_coverage, x[:, 0].mean())
    assert row.extra_num_failed == row["num_up[0]"] == (x[:, 0] > 0).sum()
    assert (row.num_failed, row.quantity, row.extra_quantity, row["self"]) == (
        0,
        "centre[0]",
        2,
        0.5,
    )
    assert_allclose(column(study, "noisy", "x[1]")[:, 0], x[:, 1])


def test_a_replicate_runs_again_alone(study):
    lines = study.replicates.query("replicate == 300 and method == 'noisy'")
    data_key, fit_key = jaxrobust.replicate_keys(KEY, lines.replicate.iloc[0])
    assert_allclose(noisy(fit_key, observe(data_key)[0]).upper, lines.upper, rtol=1e-5)


@pytest.mark.slow
def test_under_jit_and_vmap_in_single_precision(study):
    methods = {name: METHODS[name] for name in ("fragile", "bare")}
    batch = jax.jit(jax.vmap(lambda key: run(key, methods, keep=True)))(KEY[None])
    traced = jax.tree.map(lambda a: np.asarray(a)[0], batch)
    # The bias of "bare" is a thousand times its spread.
    for frame in lambda a: a["bare"].to_frame(), lambda a: a.contrast("bare", "fragile"):
        pd.testing.assert_frame_equal(frame(traced), frame(study), check_dtype=False, rtol=1e-3)
    assert_allclose(column(traced, "fragile", "error"), column(study, "fragile", "error"), 1e-5)


@pytest.mark.slow
def test_a_mesh_changes_nothing(study):
    shared = run(keep=True, mesh=jax.make_mesh((jax.device_count(),), ("devices",)))
    pd.testing.assert_frame_equal(shared.replicates, study.replicates, atol=1e-5)


def test_without_keep_a_study_does_not_grow():
    small, large = (coverage_study(KEY, observe, noisy, num_replicates=n) for n in (61, COUNT))
    assert jax.tree.map(np.shape, small) == jax.tree.map(np.shape, large)
    with pytest.raises(ValueError, match="keep=True"):
        _ = large.replicates


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_moments_keep_their_spread_in_single_precision(scale):
    values = (scale * np.random.default_rng(0).normal(1e4, size=(400, 1))).astype(np.float32)
    present = np.arange(400)[:, None] >= 150
    parts = [Moments.of(values[i : i + 100], present[i : i + 100]) for i in range(0, 400, 100)]
    found = sum(parts[1:], parts[0]).standard_error
    assert found.dtype == np.float32
    assert_allclose(found, stats.sem(values[150:].astype(float)), rtol=2e-3)
