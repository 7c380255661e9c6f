"""Rows that ``where`` leaves out, and rows of padding, change nothing."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
import quadrature
from jaxrobust import (
    ExponentialPower,
    Normal,
    ReliabilityWarning,
    Status,
    StudentT,
    fit_regression,
    prepare_regression,
    sample_regression,
)
from jaxrobust_kernels.regression import maximise

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 25))
Y = 1 + 2 * X + RNG.standard_t(4, 25)
WHERE = RNG.permutation(60) < 25
slow = pytest.mark.slow


def scattered(a, where=WHERE):
    """The first rows of ``a`` at the places of ``where``, among rows that would ruin any fit."""
    full = np.resize([1e30, np.nan, 1e30, -np.inf, 1e30], len(where))
    full[where] = a[: where.sum()]
    return full


def member(batch, i):
    return jax.tree.map(lambda a: np.asarray(a)[i], batch)


def test_a_column_of_the_frame_leaves_rows_out(tmp_path):
    x = pd.DataFrame({"dose": scattered(X), "use": WHERE})
    posterior = sample_regression(KEY, x, scattered(Y), where="use")
    quadrature.assert_right(posterior, StudentT(), X, Y)
    assert (posterior.model.coef_names, posterior.num_rows) == (("intercept", "dose"), 60)
    jaxrobust.save(posterior, tmp_path / "fit.nc")
    loaded = jaxrobust.load(tmp_path / "fit.nc")
    assert jaxrobust.loo(loaded, x[WHERE], Y).pointwise.shape == (25,)
    with pytest.raises(ValueError, match="needs the 25 rows that were fitted, not 60"):
        jaxrobust.loo(loaded, np.arange(60), np.arange(60))


REFUSALS = {
    "y is not finite in row 1": {
        "where": np.arange(60) > 0,
        "y": np.r_[np.nan, np.nan, Y, Y, Y[:8]],
    },
    "where has 59 entries": {"where": WHERE[1:]},
    "too few rows.* not 2": {"where": WHERE & (WHERE.cumsum() <= 2)},
    "where has the same labels": {"x": pd.Series(scattered(X)), "where": pd.Series(WHERE)[::-1]},
    f"24 of the 25 rows.* row {np.flatnonzero(WHERE)[-1]} has y = 900": {
        "y": scattered(np.r_[3 + 2 * X[:-1], 900])
    },
    "has no option weights=": {"weights": np.ones(60)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_count_kept_rows_and_number_all(message):
    arguments = {"x": scattered(X), "y": scattered(Y), "where": WHERE, **REFUSALS[message]}
    for function in prepare_regression, fit_regression:
        with pytest.raises((ValueError, TypeError), match=message):
            function(**arguments)


def test_rounding_is_inferred_from_the_kept_rows():
    with pytest.warns(ReliabilityWarning, match="step of 1: .* of the 25 rows"):
        prepare_regression(None, scattered((0.6 * Z).round()), where=WHERE, sampler="gibbs")


@slow
def test_data_sets_of_unequal_length_under_one_vmap():
    tied = np.where(np.arange(25) < 15, 0, Y)
    wheres = np.stack([WHERE & (WHERE.cumsum() <= n) for n in (25, 12, 25, 2, 0)])
    xs = np.stack([scattered(X, where) for where in wheres])
    ys = np.stack(list(map(scattered, (Y, Y, tied, Y, Y), wheres)))
    fit = jax.jit(jax.vmap(lambda x, y, where: sample_regression(KEY, x, y, where=where)))
    batch = fit(xs, ys, wheres)
    assert_array_equal(batch.status.max(axis=1), [0, 0, 0, *[Status.INVALID_INPUT] * 2])
    assert np.isnan(batch.draws["coef"][3:]).all()
    assert_array_equal(batch.model.num_ties[:3], [2, 2, 15])
    assert_allclose(batch.model.shape_min[:3], [1, 1, 2 * 13 / 10], rtol=1e-6)
    for i, n in enumerate((25, 12)):
        quadrature.assert_right(member(batch, i), StudentT(), X[:n], Y[:n])
    jaxrobust.loo(member(batch, 0), X, Y)
    with pytest.raises(ValueError, match="not the data that were fitted"):
        jaxrobust.loo(member(batch, 0), X, tied)


@slow
def test_a_traced_mask_with_rounded_responses_and_unequal_scales():
    family, z = StudentT(rounding=1), 3 + 10 * Z
    x, y, scale_x = map(scattered, (X, Y.round(), z))
    masked = jax.jit(
        lambda where: prepare_regression(x, y, family=family, scale_x=scale_x, where=where)
    )(WHERE)
    assert_allclose([*masked.model.scale_centre, *masked.model.scale_sd], [z.mean(), z.std()], 1e-5)
    # The samplers see the kept rows' cells in units of their scales, and then zeros.
    at = jax.tree.map(lambda a: a[0] + 0.3, masked.target.starts)
    draw, (cells, _) = jax.device_get(masked.draws(at)), masked.target.cells(at)
    scales = draw["scale"] * np.exp((z - z.mean()) * draw["scale_slope"])
    residuals = Y.round() - draw["coef"][0] - draw["coef"][1] * X
    assert_allclose(cells.middle, np.pad(residuals / scales, (0, 35)), atol=1e-4)
    assert_allclose(cells.half, np.pad(0.5 / scales, (0, 35)), rtol=1e-4)
    assert masked.target.num_rows == 25


def test_host_data_keep_their_digits_under_a_traced_mask():
    seconds, y, family = scattered(1.7e9 + 10 * X), scattered(Y), ExponentialPower()
    fit = jax.jit(lambda where: fit_regression(seconds, y, family=family, where=where))(WHERE)
    alone = fit_regression(1.7e9 + 10 * X, Y, family=family)
    assert fit.ok
    assert_allclose(fit.log_likelihood, alone.log_likelihood, atol=1e-3)
    for name, error in alone.standard_error.items():
        assert_allclose((fit.estimate[name] - alone.estimate[name]) / error, 0, atol=0.01)
        assert_allclose(fit.standard_error[name], error, rtol=0.01)


@pytest.mark.parametrize("family", [StudentT(), ExponentialPower(), Normal()], ids=lambda a: a.law)
def test_padding_changes_no_density(family):
    target = prepare_regression(X, Y, family=family, scale_x=Z).target
    position = np.float32([0.1, -0.2, 0.3, 0.2, -0.5])[: 4 + (family.law == "t")]
    evaluate = jax.jit(lambda target: target.evaluate(position).log_density)
    assert_allclose(evaluate(target.padded(128)), evaluate(target), rtol=1e-5)


def test_the_kernels_check_shapes():
    target = prepare_regression(X, Y).target
    with pytest.raises(AssertionError, match="shape"):
        maximise(dataclasses.replace(target, y=target.y[:1]))


@pytest.fixture
def compiled():
    """How often each program is compiled, or fetched from the cache on disk."""
    counts = collections.Counter()

    def count(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            counts[details["fun_name"]] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    yield counts
    jax.monitoring.unregister_event_duration_listener(count)


def test_new_sizes_and_names_meet_compiled_programs(compiled):
    rng = np.random.default_rng(1)

    def fit(n, kind):
        x, y = rng.normal(size=(2, n)).astype("float32")
        x = pd.DataFrame({f"x{n}": x}) if n % 2 else kind(x)
        posterior = sample_regression(KEY, x, kind(y), num_draws=10 * n)
        estimate = fit_regression(x, kind(y)).estimate
        assert posterior.draws["coef"].shape == (40 * n, 2)
        for array in posterior.draws["coef"], estimate["coef"]:
            assert isinstance(array, jax.Array) == (kind is jax.device_put)
            assert array.dtype == (jnp.float32 if kind is jax.device_put else np.float64)

    fit(40, np.asarray)
    assert max(compiled.values()) == 1
    compiled.clear()
    for n in 57, 90, 128:
        for kind in np.asarray, jax.device_put:
            fit(n, kind)
    assert not compiled
