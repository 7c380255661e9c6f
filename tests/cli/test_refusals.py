"""Bad files, columns, options and formulas are reported before JAX is loaded."""

import json
import subprocess
import sys

import pytest

from commands import IRIS, REFERENCE, SCHOOL, environment

FORMULA = "expenditure ~ income"
SEPALS = "--columns", "sepal_length,sepal_width"
FIT = REFERENCE / "saved-format-1" / "regression.nc"
ROWS = "regress", "rows.csv", "w ~ x"
FILES = {
    "setosa.csv": "a,b\n1,2\n",
    "rows.csv": "x,w,g,y,day,limit\n1,1,a,<0.5,03/01/2020,0.5\n2,2.5,b,2,04/01/2020,3\n",
    "new.csv": "petal_length,sepal_width,species\n1,2,setosa\n\n1,2,rosa\n",
    "word.csv": "petal_length,sepal_width,species\nlong,2,setosa\n",
    "broken.toml": "n = [",
}
CASES = [
    (["median", "absent.csv"], "absent.csv: No such file"),
    (["median", "."], "directory"),
    (["median", IRIS, "--columns", "sepal"], "no column 'sepal'"),
    (["median", IRIS, "--columns", "species"], "Row 2 of column 'species'"),
    (["median", IRIS, "--columns", "sepal_width,Sepal Width"], "the same column"),
    (["median", IRIS, "--level", 95], "0.95 is 95%"),
    (["median", IRIS, "--p", 0.5], "p must be at least 1"),
    (["median", IRIS, "--out", "fit.pickle"], ".nc, .csv, .json"),
    (["median", IRIS, "--plot", "absent/fit.png"], "no such folder"),
    (["median", "setosa.csv", "--out", "./setosa.csv"], "overwrite the input"),
    (["quantile", IRIS, *SEPALS, "-u", "0.5"], "one number for each"),
    (["quantile", IRIS, *SEPALS, "-u", "1,1"], "below 1"),
    (["quantile", IRIS, "--levels", "0.5"], "for one column"),
    (["regress", SCHOOL, "income"], "no response"),
    (["regress", SCHOOL, "expenditure ~ (income"], "cannot be read"),
    (["regress", SCHOOL, "expenditure ~ state"], "50 different values"),
    (["regress", SCHOOL, "expenditure ~ log(10000 - income)"], "not finite in row 3;"),
    (["regress", SCHOOL, FORMULA, "--family", "ep", "--df", 3], "--df does not go"),
    (["quantreg", SCHOOL, FORMULA, "--levels", "90"], "between 0 and 1"),
    (["summary", SCHOOL], "not a saved posterior"),
    (["demo", "--out", "setosa.csv"], "setosa.csv"),
    (["median", "rows.csv", "--where", "g"], "row 2 of 'g' holds 'a'"),
    (["median", "rows.csv", "--columns", "x", "--counts", "w"], "not a whole number in row 3 "),
    (["median", IRIS, "--prior", 3], "a number for each of 'sepal_length'"),
    (["quantreg", *ROWS[1:], "--prior", 0, "--prior-mean", "0,0", "--prior-sd", "1,1"], "above 0"),
    ([*ROWS, "--weights", "w"], "--weights only with --method mm"),
    ([*ROWS, "--method", "mm", "--df", "3"], "--df only with --method likelihood"),
    ([*ROWS, "--method", "mm", "--censored-above", 3], "--censored-above only with"),
    ([*ROWS, "--df", -1], "df must be finite and at least"),
    ([*ROWS, "--contrast", "g"], "one of 'x', not 'g'"),
    ([*ROWS, "--by", "g"], "groups of --contrast"),
    ([*ROWS, "--scale", "x ~ g"], "no response"),
    (["regress", SCHOOL, "expenditure ~ incom"], "no column 'incom'"),
    (["regress", SCHOOL, "expenditure ~ lg(income)"], "lg(income) is not allowed"),
    (["regress", SCHOOL, "expenditure ~ ns(income, dof=3)"], "'dof'"),
    (["regress", IRIS, "sepal_width ~ log(species)"], "holds categories"),
    (["regress", IRIS, "sepal_width ~ C(species, contr.treatment('rosa'))"], "'rosa'"),
    (["regress", IRIS, "sepal_width ~ (1|species)"], "--clusters 'species' to quantreg"),
    (["regress", "rows.csv", "w ~ day"], "Give --day-first or --month-first"),
    (["quantreg", "rows.csv", "y ~ x"], "needs --censored-below"),
    (["regress", "rows.csv", "y ~ x", "--censored-above", 9], "needs --censored-below"),
    (["regress", "rows.csv", "log(y) ~ x", "--censored-below", 0.5], "log(y) is -0.693"),
    ([*ROWS, "--censored-below", "lod"], "no column 'lod'"),
    ([*ROWS, "--censored-below", 0, "--family", "ep"], "t or normal"),
    ([*ROWS, "--censored-below", "nan"], "a finite number"),
    ([*ROWS, "--censored-below", "limit", "--censored-above", 2], "is not in row 3"),
    ([*ROWS, "--coef-prior", "x=normal(0, 0)"], "the sd must be finite and above 0"),
    ([*ROWS, "--coef-prior", "x=normal(0, len('a'))"], "The laws are normal(mean, sd)"),
    ([*ROWS, "--coef-prior", "x=gamma(1, 1)"], "The laws are"),
    ([*ROWS, "--coef-prior", "xx=normal(0, 1)"], "'xx', which is no coefficient"),
    ([*ROWS, *["--coef-prior", "x=cauchy(0, 1)"] * 2], "twice"),
    (["predict", "new.csv", FIT], "not a saved posterior"),
    (["predict", FIT.with_name("median.nc"), "new.csv"], "has no formula"),
    (["predict", FIT, SCHOOL], "no column 'petal_length'"),
    (["predict", FIT, "new.csv"], "Row 4 of column 'species' holds 'rosa', which the fit never"),
    (["predict", FIT, "word.csv"], "Row 2 of column 'petal_length' holds 'long'"),
    (["predict", FIT, "new.csv", "--out", "new.csv"], "overwrite the input"),
    (["predict", FIT, "new.csv", "--out", "new.nc"], ".csv, .json"),
    (["study", "absent.toml", "--out", "out"], "No such file"),
    (["study", "broken.toml", "--out", "out"], "broken.toml: "),
    (["study", "broken.toml", "--out", "out", "--process-id", 1], "go together"),
]
PROGRAM = """
import json, sys
from typer.testing import CliRunner
from jaxrobust.cli import app
for words in json.load(sys.stdin):
    result = CliRunner().invoke(app, words)
    print(json.dumps([result.exit_code, result.stdout, result.stderr, "jax" in sys.modules]))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Of all the cases, in one fresh process."""
    folder = tmp_path_factory.mktemp("refusals")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    words = json.dumps([list(map(str, words)) for words, _ in CASES])
    command = [sys.executable, "-c", PROGRAM]
    printed = subprocess.check_output(
        command, input=words, cwd=folder, env=environment(), text=True
    )
    return list(map(json.loads, printed.splitlines()))


@pytest.mark.parametrize("case", range(len(CASES)), ids=[message for _, message in CASES])
def test_bad_input_ends_with_its_cause(outcomes, case):
    code, printed, notes, loaded_jax = outcomes[case]
    assert CASES[case][1] in notes.splitlines()[-1]
    assert (code, printed, loaded_jax) == (1, "", False)


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrobust", "regress", "--help"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib"}
