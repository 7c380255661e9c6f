"""``jaxrobust predict``, against the draws themselves. The fits share the school data's shape."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrobust
from commands import REFERENCE, SCHOOL, run

OLD = REFERENCE / "saved-format-1" / "regression.nc"
STATES = jaxrobust.datasets.school().dropna().astype(float)
RICH = STATES.income > STATES.income.median()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(text, *options, fit="fit.nc", code=0):
    Path("new.csv").write_text(text)
    record = json.loads(run("predict", fit, "new.csv", "--json", *options, code=code).stdout)
    return pd.json_normalize(record["predictions"])


def fitted(x, fit="fit.nc"):
    return np.median(np.asarray(jaxrobust.load(fit).draws["coef"], float) @ np.transpose(x), axis=0)


def test_a_fit_of_the_first_release_predicts_rows_that_keep_their_places():
    text = "Who,ID,Species,sepal_width,petal length\n=1+1,007,Virginica,3,-5\nBo,8,setosa,,1\n"
    found = predicted(text + "\naverage,9,setosa,3,2\n", "--out", "out.csv", fit=OLD)
    centre = jaxrobust.datasets.iris().petal_length.mean()
    expected = fitted([[1, -5 - centre, 0, 1], [1, 2 - centre, 0, 0]], OLD)
    np.testing.assert_allclose(found.fitted, np.insert(expected, 1, np.nan), rtol=1e-6)
    assert (found.row.tolist(), found.incomplete[1]) == ([2, 3, 5], "missing sepal_width")
    written = pd.read_csv("out.csv", dtype={"ID": str})
    assert written.iloc[0, :5].tolist() == [2, "'=1+1", "007", -5, "virginica"]
    np.testing.assert_allclose(written.predictive_upper, found.predictive_upper)
    result = run("predict", OLD, "new.csv")
    assert "1 of 3 rows for missing values in 'sepal_width': row 3 (Bo)" in result.stderr
    assert result.stdout.splitlines()[3].endswith("-  missing sepal_width")


@pytest.mark.parametrize(
    ("labels", "formula", "new"),
    [
        (("01", "02"), "C(g)", "02"),
        (("01", "02"), "C(g)", "2.0"),
        (("EU", "NA"), "g", "NA"),
        (("a", "01"), "I(g == '01')", "01"),
    ],
)
def test_one_row_is_read_as_the_fit_read_its_own(labels, formula, new):
    other = STATES.assign(g=np.where(RICH, labels[1], labels[0]))
    other.to_csv("a.csv")
    if labels[0] == "a":  # The command would take so many figures for numbers.
        key, text = jax.random.key(0), f"expenditure ~ {formula}"
        jaxrobust.save(jaxrobust.sample_formula(key, text, other), "fit.nc")
    else:
        run("regress", "a.csv", f"expenditure ~ {formula}", "--na", "", "--out", "fit.nc")
    np.testing.assert_allclose(predicted(f"g\n{new}\n").fitted, fitted([[1, 1]]), rtol=1e-6)


def test_booleans_of_a_frame_and_a_column_named_like_a_result():
    frame = STATES.assign(lower=RICH)
    posterior = jaxrobust.sample_formula(jax.random.key(0), "expenditure ~ lower", frame)
    jaxrobust.save(posterior, "fit.nc")
    found = predicted("lower\nTRUE\nfalse\n", "--out", "out.csv")
    np.testing.assert_allclose(found.fitted, fitted([[1, 1], [1, 0]]), rtol=1e-6)
    assert list(pd.read_csv("out.csv"))[:4] == ["row", "lower_", "fitted", "lower"]


def test_dates_count_from_the_fits_origin_and_an_offset_is_added():
    days = pd.Timestamp("2000-01-03") + pd.to_timedelta(STATES.income - STATES.income.min(), "D")
    frame = STATES.assign(day=days.dt.strftime("%d %b %Y"), z=np.arange(50))
    frame.assign(y=frame.expenditure + frame.z).to_csv("a.csv")
    result = run("regress", "a.csv", "y ~ day + offset(z)", "--out", "fit.nc")
    assert "days since 2000-01-03" in result.stdout
    found = predicted("day,z\n03/02/2000,1000\n", "--day-first")
    np.testing.assert_allclose(found.fitted, fitted([[1, 31]]) + 1000, rtol=1e-6)
    assert found["values.day"][0] == "2000-02-03"
    assert "ambiguous" in run("predict", "fit.nc", "new.csv", code=1).stderr


def test_quantiles_name_their_levels_and_unbounded_ends_and_errors_their_rows():
    run("quantreg", SCHOOL, "expenditure ~ log(income)", "--levels", 0.02, "--out", "fit.nc")
    found = predicted("income\n7000\nNA\n")
    assert (found.level.tolist(), found.lower[0]) == ([0.02, 0.02], None)
    assert found.unbounded[0].startswith("no lower")
    Path("new.csv").write_text("Prices\n\nincome,a\n,1\n1,1\n-1,1\n")
    assert "not finite in row 6;" in run("predict", "fit.nc", "new.csv", code=1).stderr


def test_a_failed_fit_writes_no_predictions():
    posterior = jaxrobust.load(OLD)
    status = np.full(400, jaxrobust.Status.NOT_MIXED)
    jaxrobust.save(dataclasses.replace(posterior, status=status), "fit.nc")
    text = "petal_length,sepal_width,species\n1,2,setosa\n"
    assert len(predicted(text, "--out", "out.csv", code=3)) == 1
    assert not Path("out.csv").exists()
