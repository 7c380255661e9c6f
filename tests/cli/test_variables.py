"""Dates, detection limits, priors on coefficients and contrasts, from a file to a fit."""

import json

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxrobust
from commands import run, table
from jaxrobust.cli import laws, variables
from jaxrobust.cli.censoring import Limits
from jaxrobust.cli.reader.tables import read_table
from jaxrobust.cli.rows import RowOptions
from jaxrobust.cli.variables import Contrast

DAYS = pd.Series(pd.to_datetime(["2020-01-03", "2020-05-03", "2021-02-13"]).as_unit("us"))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(cells, formula="y ~ day", suffix="csv", limits=(), **options):
    frame = pd.DataFrame(cells if isinstance(cells, dict) else {"day": cells})
    frame = frame if "y" in frame else frame.assign(y=np.sin(np.arange(len(frame))))
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(name := f"a.{suffix}", index=False)
    found = read_table(name, **options)
    return variables.read(found, RowOptions(), formula, None, Limits(*limits), Contrast()).frame


@pytest.mark.parametrize(
    "form",
    ["%F", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d%b%Y", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M"],
)
def test_dates_are_read_however_they_are_spelt(form):
    assert read(DAYS.dt.strftime(form)).day.tolist() == DAYS.tolist()


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv"])
def test_stored_times_are_trends_unless_categories_are_asked_for(suffix):
    assert read(DAYS, suffix=suffix).day.tolist() == DAYS.tolist()
    assert read(DAYS, "y ~ C(day)", suffix).day.dtype == "category"
    spans = {"start": DAYS, "end": DAYS[::-1].to_numpy()}
    assert read(spans, "I(end - start) ~ y", suffix).start.tolist() == DAYS.tolist()


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_durations_are_read_as_programs_write_them(suffix):
    lengths = DAYS - DAYS[0] + pd.Timedelta(hours=6)
    assert read(lengths, suffix=suffix).day.tolist() == lengths.tolist()


def test_the_order_of_day_and_month_can_be_given_and_spares_iso_dates():
    cells = ["03/01/2020", "2020-01-04"]
    assert read(cells, day_first=True).day.dt.month.tolist() == [1, 1]
    assert read(cells, day_first=False).day.dt.month.tolist() == [3, 1]
    with pytest.raises(ValueError, match=r"row 3 .* under --day-first"):
        read(["03/01/2020", "01/13/2020"], day_first=True)


def test_zones_give_instants_and_months_are_dates_only_in_a_function():
    assert read(["2020-01-03T12:00+05:30", "2020-01-03 06:30:00Z"]).day.nunique() == 1
    assert read(["2020-01", "2020-02"]).day.dtype == "category"
    assert read(["2020-01", "Feb 2020"], "y ~ I(day)").day.dt.day_of_year.tolist() == [1, 32]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("01/14/2020", "has the day first, but '01/14/2020' in row 4"),
        ("2020-13-01", "row 4 of column 'day' is not a date"),
        ("30/02/2020", "row 4 of column 'day' is not a date"),
        ("99/01/03", "row 4 of column 'day' is not a date"),
        ("2020-01-03 10:00 GMT+1", "row 4 of column 'day' is not a date"),
        ("2020-01-03T10:00Z", "row 4 of column 'day' has a time zone"),
        ("2020-03-01 00:00:00", "had swapped the day and the month"),
    ],
)
def test_a_date_is_never_guessed(odd, message):
    with pytest.raises(ValueError, match=message):
        read(["13/01/2020", "14/01/2020", odd])


def test_marked_responses_are_their_limits_and_an_empty_limit_drops_no_row():
    cells = {"y": ["<0.5", "2", "< 1", ">=9"], "x": [1, 2, 3, 5], "lod": ["0.5", "", "1", "-Inf"]}
    frame = read(cells, "y ~ .", limits=("lod", 9.0))
    assert frame.y.tolist() == [0.5, 2, 1, 9]
    assert frame.lod.tolist() == [0.5, -np.inf, 1, -np.inf]


def test_a_coefficients_name_may_hold_signs_and_brackets():
    name = "ns(x, df=3)[2]:g[T.a=b]"
    texts = [f"{name} = Student_t(3, -1, 2e1)", "coef[intercept]=laplace(0,1)"]
    priors = laws.coef_priors(texts, ["ns(x, df=3)", "g"])
    assert list(priors) == [name, "intercept"]
    law = priors[name].distribution()
    assert (type(law), law.df, law.loc, law.scale) == (dist.StudentT, 3, -1, 20)


def test_a_contrast_follows_the_coefficients():
    states = jaxrobust.datasets.school().dropna().astype(float)
    states.assign(half=["a", "b"] * 25).to_csv("a.csv")
    options = "--contrast", "Income", "--by", "half", "--json", "--out", "out.csv"
    result = run("regress", "a.csv", "expenditure ~ log(income)", *options)
    found, coef = json.loads(result.stdout)["contrasts"], table(result)["median"].iloc[1]
    expected = [coef * (1 / states.income[i::2]).mean() for i in (0, 1)]
    np.testing.assert_allclose([a["median"] for a in found], expected, rtol=1e-5)
    assert pd.read_csv("out.csv").name.iloc[-1] == "slope[income, half=b]"


@pytest.mark.slow
def test_a_censored_fit_with_a_prior_is_the_librarys(rank_promotion):
    states = jaxrobust.datasets.school().dropna().astype(float).reset_index(drop=True)
    states = states.assign(expenditure=states.expenditure.clip(300, 500), top=500.0)
    marked = states.expenditure.astype(str).replace({"300.0": "<300", "500.0": ">500"})
    states.assign(expenditure=marked).to_csv("a.csv", index=False)
    options = "--censored-below", 300, "--censored-above", "top", "--json", "--out", "a.nc"
    prior = "--coef-prior", "income=normal(0.03, 0.005)"
    result = run("regress", "a.csv", "expenditure ~ .", *options, *prior, "--plot", "a.png")
    expected = jaxrobust.sample_formula(
        jax.random.key(0),
        "expenditure ~ income",
        states,
        censored=(300, 500),
        coef_prior={"income": dist.Normal(0.03, 0.005)},
    )
    np.testing.assert_allclose(table(result).upper, jaxrobust.summary(expected).upper, rtol=1e-5)
    assert f"below censors {(states.expenditure == 300).sum()} of 50 rows." in result.stderr
    states[["income"]].to_csv("new.csv", index=False)
    assert "predictive_upper" in run("predict", "a.nc", "new.csv").stdout
