"""Splines, sum contrasts and dates, against R's matrices, patsy's, and columns built by hand."""

import datetime
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust
from fits import frame, made_up
from jaxrobust.formulas.fits import learn
from matrices import columns, design
from optional import polars as pl

KEY = jax.random.key(0)
FROM_R = json.loads((Path(__file__).parents[1] / "reference" / "formulas.json").read_text())


@pytest.mark.parametrize("terms", FROM_R["cases"])
def test_columns_are_those_of_r_on_new_rows(terms):
    data, case = pd.DataFrame(FROM_R["data"]).assign(y=0), FROM_R["cases"][terms]
    found = design(f"y ~ {terms}", data, data[:6].assign(x=case["x"]))
    assert_allclose(found.T, case["columns"], rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    "term", ["cr(x, df=5)", "cr(x, df=3, constraints='center')", "cr(x, knots=[2], lower_bound=0)"]
)
def test_cr_is_patsys_but_for_a_column_that_repeats_the_intercept(term):
    data, new = frame().round(1), {"x": [-3.0, 2.0, 4.5, 9.0]}
    theirs = pytest.importorskip("patsy").dmatrix(f"0 + {term}", data).design_info
    expected = np.asarray(pytest.importorskip("patsy").dmatrix(theirs, new))
    assert_allclose(columns(f"y ~ 0 + {term}", data, new), expected, atol=1e-12)
    kept = expected if "center" in term else expected[:, 1:]
    assert_allclose(columns(f"y ~ {term}", data, new), kept, atol=1e-12)


@pytest.mark.parametrize(
    "spellings",
    [
        ("ns(x, knots=c(2, 3))", "ns(x, knots=[3, 2])", "ns(x, 3, (2, 3))"),
        ("bs(x, 5, Boundary.knots=c(0, 6))", "bs(x, df=5, lower_bound=0, upper_bound=6)"),
        ("C(g, contr.sum)", "C(g, Sum)", "C(g, contr.sum())", "C(g, contrasts=Sum())"),
    ],
)
def test_spellings_agree(spellings):
    first, *others = (columns(f"y ~ {term}", frame()) for term in spellings)
    for other in others:
        assert_array_equal(other, first)


def test_an_empty_cell_under_sum_contrasts_loses_the_column_that_r_does():
    data = frame().query("not (g == 'west' and h == 'on')")
    with pytest.warns(jaxrobust.ReliabilityWarning, match="Sum contrasts average over all cells"):
        found = columns("y ~ C(g, Sum) * C(h, Sum)", data)
    assert list(found)[-2:] == ["C(h, Sum)[S.off]", "C(g, Sum)[S.east]:C(h, Sum)[S.off]"]
    assert np.linalg.matrix_rank(np.c_[np.ones(len(data)), found]) == 5


def dated():
    """A frame with times ``t`` that lie ``days`` after the first, which is not in row 0."""
    days = np.random.default_rng(0).permutation(60) * 7.25
    return frame().assign(days=days, t=pd.Timestamp("2020-02-27") + pd.to_timedelta(days, "D"))


@pytest.mark.parametrize(
    ("terms", "in_days"),
    [
        ("t * g", "days * g"),
        ("ns(t, 3) + poly(t, 2):center(t)", "ns(days, 3) + poly(days, 2):center(days)"),
        ("bs(t, knots=['2020-03-28'])", "bs(days, knots=30)"),
        ("I(t >= '2020-03-27'):x + I(t == '2020-02-27')", "I(days >= 29):x + I(days == 0)"),
        ("maximum(t - '2020-03-01 12:00', 0)", "maximum(days - 3.5, 0)"),
        ("I(end - t) + log(wait)", "k + log(k)"),
    ],
)
def test_dates_count_days_from_the_first_fitted_one(terms, in_days):
    data = dated().assign(wait=lambda a: pd.to_timedelta(a.k, "D"), end=lambda a: a.t + a.wait)
    new = data[data.days > 20][:9]
    expected = columns(f"y ~ {in_days}", data, new)
    assert_allclose(columns(f"y ~ {terms}", data, new), expected, atol=1e-12)
    zoned = data.assign(**{a: data[a].dt.tz_localize("Etc/GMT-9") for a in ("t", "end")})
    elsewhere = zoned.loc[new.index].assign(t=lambda a: a.t.dt.tz_convert("America/Lima"))
    assert_allclose(columns(f"y ~ {terms}", zoned, elsewhere), expected, atol=1e-12)


def test_dates_of_any_kind_give_the_same_days():
    days = np.array([31, 0, 60, 366])
    t = pd.Series(np.datetime64("2020-01-01") + days.astype("m8[D]"))
    kinds = [
        *(t.astype(f"datetime64[{unit}]") for unit in ("s", "ms", "us", "ns")),
        *(t.dt.date, t.astype(object), t.dt.to_period("M"), t.dt.to_period("D").astype(object)),
        *(t.astype("timestamp[ms][pyarrow]"), t.dt.date.astype("date32[pyarrow]")),
    ]
    tables = [pd.DataFrame({"y": days, "t": each}) for each in kinds]
    tables.append(pl.DataFrame({"y": days, "t": list(t.dt.date)}))
    for table in tables:
        assert_array_equal(columns("y ~ t", table).t, days)
        assert_array_equal(columns("y ~ t", tables[3], table).t, days)
    assert_array_equal(columns("y ~ t", tables[3], {"t": ["2019-12-31 12:00"]}), [[-0.5]])
    remote = {"t": [datetime.date(1020, 1, 1)]}  # Nanoseconds cannot hold it.
    assert columns("y ~ t", tables[3], remote).t[0] == (remote["t"][0] - t.dt.date[1]).days
    close = {"y": days, "t": np.datetime64("2020-01-01T09:00", "ns") + days.astype("m8[ns]")}
    assert_allclose(columns("y ~ t", close).t, days / 86400e9, rtol=1e-15)
    for wait in t - t[1], (t - t[1]).astype(object), (t - t[1]).astype("duration[ms][pyarrow]"):
        assert_array_equal(learn("t ~ 1", None, {"t": wait})[0].responses({"t": wait}), days)


@pytest.mark.parametrize(
    ("formula", "new", "message"),
    [
        ("y ~ t", {"t": [2021]}, "must hold dates"),
        ("y ~ t", {"t": ["03/01/2021"]}, "not written like"),
        ("y ~ t", {"t": [datetime.date(2021, 1, 1), 5]}, "mixes them"),
        ("y ~ t", {"t": [pd.Timestamp("2021", tz="UTC")]}, "has a time zone"),
        ("y ~ x", {"x": [datetime.timedelta(3)]}, "holds durations"),
        ("y ~ bs(t)", {"t": ["2030-01-01"]}, "2030-01-01.* knots, 2020-02-27.* ns"),
        ("y ~ I(t > 2020)", None, "a date against a number"),
        ("y ~ I(center(t) > '2020-06-01')", None, "a date against a number"),
        ("y ~ I(x > '2020-06-01')", None, "no column of its term holds dates"),
        ("y ~ I(t > '2020-13-01')", None, "not a date"),
        ("y ~ ns(t, knots=[2021])", None, "takes quoted dates"),
        ("t ~ x", None, "response t is a date"),
    ],
)
def test_dates_are_not_confused_with_numbers(formula, new, message):
    with pytest.raises(ValueError, match=message):
        columns(formula, dated(), new)


@pytest.mark.parametrize("style", ["%Y-%m-%d", "%d/%m/%Y %H:%M", "%b %d, %Y", "%d-%b-%y"])
def test_dates_are_categories_only_on_request(style):
    twice = pd.concat([dated()] * 2)
    text = twice.assign(t=twice.t.dt.strftime(style))
    with pytest.raises(ValueError, match=r"makes 60 categories.*to_datetime"):
        columns("y ~ t", text)
    with pytest.warns(jaxrobust.ReliabilityWarning, match="makes 3 categories"):
        columns("y ~ t", text[text.days < 20])
    markets = twice.assign(t=[f"Market {10 + i % 60}" for i in range(120)])
    assert columns("y ~ t", markets).shape == (120, 59)
    for data in text, twice:
        assert columns("y ~ C(t)", data).shape == (120, 59)


def test_fits_are_compared_only_if_their_days_and_categories_agree():
    data = dated()
    for terms, later, fault in [
        ("t", data[data.days > 0], "date from which t counts days"),
        ("C(g, Sum)", data.replace("west", "wild"), "categories of"),
    ]:
        with pytest.raises(ValueError, match=fault):
            jaxrobust.difference(*(made_up(f"y ~ {terms}", a) for a in (data, later)), var="coef")
    fits = [made_up("y ~ I(t - '2020-06-01')", a) for a in (data, data[data.days > 0])]
    assert jaxrobust.difference(*fits, var="coef").ok.all()


def test_a_formula_is_checked_without_jax():
    program = """
import sys
from jaxrobust.formulas import variables
try:
    variables("y ~ ns(x, 3) + spline(z)")
except ValueError as error:
    print("jax" in sys.modules, error)
"""
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert found.stdout.startswith("False spline(z) is not allowed"), found.stderr


@pytest.mark.parametrize("style", ["%a %d %B %Y", "%Y-%b-%d", "%d.%m.%y", "%d/%b/%Y", "%b-%y"])
def test_text_dates_of_any_style_are_not_taken_for_categories(style):
    dates = pd.date_range("2020-01-01", periods=30, freq="MS").strftime(style).repeat(2)
    with pytest.raises(ValueError, match="makes 30 categories"):
        columns("y ~ t", pd.DataFrame({"y": np.arange(60.0), "t": dates}))
