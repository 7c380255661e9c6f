"""Ties are taken as rounding, or raise df_min a little, or are refused with their fit."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from jaxrobust import ReliabilityWarning, Status, StudentT, prepare_regression, sample_regression

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=100)
ROUNDED = np.round(0.3 * X + 0.45 * RNG.standard_t(4, 100))
PILED = np.where(np.arange(100) < 75, 0, RNG.integers(1, 13, 100))
LINE = np.arange(20.0)
TYPO = np.r_[3 + 2 * LINE[:-1], 900]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (LINE, TYPO, "19 of the 20 .*intercept = 3, x0 = 2.* row 19 has y = 900. Quantile"),
        (LINE, np.r_[TYPO[:-1], 901], "row 19 has y = 901"),  # On the grid, far from its cell.
        (LINE, np.r_[TYPO[:18], 1e6, -1e6], "row 18 has y = 1000000, row 19"),
        (LINE, np.where(LINE % 3 == 1, 900 + LINE**0.5, 3 + 2 * LINE), "13 of the 20 .*x0 = 2"),
        (LINE[:5], [3, 5, 7, 9, 900], "intercept = 3, x0 = 2.* row 4 has y = 900"),
        (None, [5] * 7 + [900], "pile up at y = 5.* row 7 has y = 900"),
        (
            X,
            PILED,
            "75 of the 100 .*pile up at y = 0.* 20 more. Quantile regression.*censored=.0, None",
        ),
        (X, np.where(PILED, X, 0), r"pile up at y = 0.* suits such data\.$"),
    ],
)
def test_most_rows_on_one_fit_are_refused_with_that_fit(x, y, message):
    with pytest.raises(ValueError, match=message) as refusal:
        sample_regression(KEY, x, y)
    assert "rounding" not in str(refusal.value)


def test_maximum_likelihood_refuses_them_too():
    with pytest.raises(ValueError, match="row 19 has y = 900"):
        jaxrobust.fit_regression(LINE, TYPO)


def test_a_formula_names_the_rows_off_the_fit_by_label():
    data = pd.DataFrame({"dose": LINE, "y": TYPO}, index=range(2, 22))
    with pytest.raises(ValueError, match=r"dose = 2.* row 19 \(labelled '21'\) has y = 900"):
        jaxrobust.sample_formula(KEY, "y ~ dose", data)


@pytest.mark.parametrize(
    ("x", "y", "step"),
    [
        (X, ROUNDED, 1),
        (X, 1e9 + 0.1 * ROUNDED, 0.1),
        (X, (4.2 + 0.1 * ROUNDED).astype("float32"), 0.1),
        (X, 0.3 + 2.5 * ROUNDED, 2.5),
        (X, np.r_[900.37, 1e300, ROUNDED[2:]], 1),
        (np.arange(100), 10 * np.arange(100) + ROUNDED, 1),
        (X, ROUNDED > 0, 1),
    ],
)
def test_ties_on_a_grid_are_taken_as_rounding(x, y, step):
    with pytest.warns(ReliabilityWarning, match=f"rounded to a step of {step}:"):
        inferred = prepare_regression(x, y, sampler="gibbs")
    stated = prepare_regression(x, y, family=StudentT(rounding=step))
    assert (inferred.model.family.rounding, inferred.model.shape_min) == (step, 1)
    jax.tree.map(assert_array_equal, inferred.target, stated.target)


def test_few_ties_and_the_users_own_df_leave_responses_exact():
    for y, family in (
        (np.round(5 * X + ROUNDED), StudentT()),
        *((ROUNDED, family) for family in (StudentT(df=3), StudentT(df_min=3))),
    ):
        assert prepare_regression(X, y, family=family, sampler="gibbs").target.half is None


@pytest.mark.parametrize(
    ("options", "free"),
    [
        ({"sampler": "nuts"}, 2),
        ({}, 2),
        ({"sampler": "gibbs", "family": StudentT(prior="jeffreys-rule")}, 0),
    ],
)
def test_calls_that_cannot_round_raise_df_min(options, free):
    with pytest.warns(ReliabilityWarning, match=r"df_min was raised.*StudentT\(rounding=1\)"):
        model = prepare_regression(X, ROUNDED, **options).model
    ties = (ROUNDED == 0).sum()
    assert_allclose(model.shape_min, 2 * (ties - free) / (100 - ties))


@pytest.mark.slow
def test_traced_data_with_most_rows_on_one_fit_are_flagged():
    ys = np.stack([TYPO, np.where(LINE < 15, 0, LINE), np.where(LINE < 12, 0, X[:20])])
    batch = jax.jit(jax.vmap(lambda y: prepare_regression(LINE, y, sampler="gibbs")))(ys)
    assert_array_equal(batch.status, [Status.INVALID_INPUT, Status.INVALID_INPUT, Status.OK])
