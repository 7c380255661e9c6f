"""A likelihood fit that bad leverage points carry says so."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxrobust
import leveraged
from jaxrobust.cli import app

KEY = jax.random.key(0)
X, Y = leveraged.cluster()
BAD = np.arange(60) < 10
COEF = leveraged.mm_fit(np.c_[np.ones(60), X], Y, [[0, 0]])[0]


@pytest.mark.parametrize("family", [jaxrobust.StudentT(), jaxrobust.Normal()], ids=["t", "normal"])
def test_the_warning_the_table_and_the_weights_name_the_bad_rows(family, tmp_path):
    x, y, rows = np.r_[np.nan, X], np.r_[0, Y], "rows 1, 2, 3, 4, 5, 6, 7, 8, 9, 10\\. "
    with pytest.warns(jaxrobust.ReliabilityWarning, match=rows):
        posterior = jaxrobust.sample_regression(KEY, x, y, family=family, where=x == x)
    jaxrobust.save(posterior, tmp_path / "a.nc")
    posterior = jaxrobust.load(tmp_path / "a.nc")
    table = jaxrobust.summary(posterior)
    assert posterior.ok.all()
    assert table.lower[1] > 0.1
    assert_allclose(table.to_frame().resistant[:3], [*COEF, np.nan], atol=1e-4)
    assert rows.replace("\\", "") in str(table)
    assert_array_equal(jaxrobust.outlier_weights(posterior, X, Y) < 0.3, BAD)
    assert_array_equal(jaxrobust.leverage(posterior, X, Y).kind == "bad leverage", BAD)


def test_rows_that_the_fit_sets_aside_itself_are_no_finding():
    posterior = jaxrobust.sample_regression(KEY, X[9:], Y[9:])
    assert not posterior.model.resistant.carried
    assert "resistant" not in str(jaxrobust.summary(posterior))
    assert_array_equal(jaxrobust.leverage(posterior, X[9:], Y[9:]).kind == "bad leverage", BAD[9:])


def test_a_gross_central_response_moves_least_squares_from_every_row_and_is_no_finding():
    x = X[~BAD]
    y = Y[~BAD] + 1e6 * (x == np.sort(x)[len(x) // 2])
    posterior = jaxrobust.sample_regression(KEY, x, y, family=jaxrobust.Normal())
    assert not posterior.model.resistant.carried


def test_the_command_exits_4_writes_its_files_and_offers_mm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X, "y": Y}).drop(range(7, 10)).drop([11, 12]).to_csv("a.csv", index=False)
    words = ["regress", "a.csv", "y ~ x", "--json", "--plot", "a.png", "--out", "a.nc"]
    carried = CliRunner().invoke(app, words, catch_exceptions=False)
    again = CliRunner().invoke(app, ["summary", "a.nc", "--json"], catch_exceptions=False)
    assert (tmp_path / "a.png").exists()
    resistant = CliRunner().invoke(app, [*words, "--method", "mm"], catch_exceptions=False)
    assert [a.exit_code for a in (carried, again, resistant)] == [4, 4, 0]
    record = json.loads(carried.stdout)
    assert record == json.loads(again.stdout)
    assert not record["ok"]
    assert record["bad_leverage"]["outliers"] == [*"2345678"]
    slope = json.loads(resistant.stdout)["parameters"][1]
    assert abs(record["parameters"][1]["resistant"] - slope["median"]) < slope["sd"]
    for result in carried, resistant:
        (line,) = (a for a in result.stderr.splitlines() if a.startswith("Outliers"))
        assert "rejects: row 2, row 3, row 4" in line


@pytest.mark.slow
def test_under_jit_the_finding_is_a_field():
    def fit(y):
        posterior = jaxrobust.sample_regression(KEY, X, y, family=jaxrobust.Normal())
        return posterior, jaxrobust.outlier_weights(posterior, X, y)

    fits, weights = jax.jit(jax.vmap(fit))(np.stack([Y, Y - 10 * BAD, Y - 20 * BAD]))
    found = fits.model.resistant
    assert fits.ok.all()
    assert_array_equal(found.rejected, [BAD, BAD, 0 * BAD])
    assert_array_equal(weights < 0.3, found.rejected)
    assert_allclose(found.coef[0], COEF, atol=0.01)
    assert "in 2 of the 3 data sets" in str(jaxrobust.summary(fits))
