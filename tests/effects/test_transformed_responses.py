"""``compare`` across transforms of the response, against normal regression's exact answers."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import jaxrobust as jr
from fits import frame, made_up

DATA = frame().assign(y=lambda d: np.exp(0.3 * d.x + d.y / 2))
X = np.c_[np.ones(60), DATA.x]
SUM_ERROR = 0.25  # About four Monte Carlo errors of an elpd from 4000 draws.


def exact(left, data=DATA, rounding=None, offset=""):
    """``loo`` of exact draws under Jeffreys's prior, and the exact law of each left-out row."""
    posterior = made_up(f"{left} ~ x{offset}", data, family=jr.Normal())
    y, rng, inverse = (
        posterior.formula.arguments(data)[1],
        np.random.default_rng(0),
        np.linalg.pinv(X),
    )
    residuals, free = y - X @ inverse @ y, 1 - np.diag(X @ inverse)
    scale = np.sqrt(residuals @ residuals / rng.chisquare(58, 4000))
    coef = (y + scale[:, None] * rng.normal(size=(4000, 60))) @ inverse.T
    posterior = dataclasses.replace(posterior, draws={"coef": coef, "scale": scale})
    spread = np.sqrt((residuals @ residuals - residuals**2 / free) / 57 / free)
    return jr.loo(posterior, data), stats.t(57, y - residuals / free, spread)


def rounded(left, step, data=DATA):
    return jr.loo(made_up(f"{left} ~ x", data, family=jr.StudentT(rounding=step)), data)


@pytest.mark.filterwarnings("ignore::jaxrobust.ReliabilityWarning")
def test_densities_are_those_of_the_column():
    y, k = DATA.y.to_numpy(), DATA.k.to_numpy()
    cases = {"log(y)": (np.log(y), 1 / y), "sqrt(y)": (y**0.5, 0.5 / y**0.5)}
    cases |= {"I(1 / y)": (1 / y, y**-2), "log(y / k)": (np.log(y / k), 1 / y)}
    fits = {left: exact(left) for left in (*cases, "y", "I(y / 1000)", "scale(y)")}
    shifted, _ = exact("log(y)", offset=" + offset(log(k))")
    elpd = jr.compare({"offset": shifted} | {left: fit for left, (fit, _) in fits.items()}).elpd
    for left, (values, slope) in cases.items():
        expected = (fits[left][1].logpdf(values) + np.log(slope)).sum()
        assert elpd[left] == pytest.approx(expected, abs=SUM_ERROR)
    np.testing.assert_allclose(elpd[["I(y / 1000)", "scale(y)"]], fits["y"][0].elpd, atol=1e-3)
    assert elpd["offset"] == pytest.approx(elpd["log(y / k)"], abs=1e-3)
    same = jr.compare({"plain": fits["log(y)"][0], "offset": shifted}).elpd
    assert same["offset"] == shifted.elpd


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrobust.ReliabilityWarning")
def test_cells_map_through_the_transforms():
    counts = DATA.assign(y=(DATA.y - 1).round().abs())
    y, (root, law) = counts.y.to_numpy(), exact("sqrt(y)", counts)
    with pytest.raises(ValueError, match=r"slope of inf in row .*rounding=1"):
        jr.compare({"root": root, "plain": exact("y", counts)[0]})
    lower = np.where(y > 0, law.cdf(np.sqrt(abs(y - 0.5))), 0)
    expected = np.log(law.cdf(np.sqrt(y + 0.5)) - lower).sum()
    for left, step in ("y", 1), ("I(-y / 10)", 0.1):
        table = jr.compare({"root": root, "cells": rounded(left, step, counts)})
        assert table.elpd["root"] == pytest.approx(expected, abs=SUM_ERROR)
    y, (inverse, law) = DATA.y.to_numpy(), exact("I(1 / y)")
    expected = np.log(law.cdf(np.exp(0.2) / y) - law.cdf(np.exp(-0.2) / y)).sum()
    fits = {"inverse": inverse, "logs": rounded("log(y)", 0.4), "finer": rounded("y", 0.5)}
    assert jr.compare(fits).elpd["inverse"] == pytest.approx(expected, abs=SUM_ERROR)


@pytest.mark.filterwarnings("ignore::jaxrobust.ReliabilityWarning")
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("y", "abs(y - 3)", "not a one-to-one"),
        ("y", "floor(y)", "not a one-to-one"),
        ("y", "tan(y)", "not a one-to-one"),
        ("y", "log(k)", "differ in their responses"),
        ("I(y / k)", "I(y - k)", "differ in their responses"),
    ],
)
def test_refusals(first, second, message):
    with pytest.raises(ValueError, match=message):
        jr.compare({left: exact(left)[0] for left in (first, second)})
