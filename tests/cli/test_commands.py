"""The commands, from a file to a table, JSON, saved results and pictures."""

import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import jaxrobust
import oracle
from commands import IRIS, SCHOOL, environment, run, table
from jaxrobust.cli import running

FORMULA = "expenditure ~ income"
SEPALS = "--columns", "sepal_length,sepal_width"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxrobust.datasets.iris()[:50].to_csv("setosa.csv")


def test_medians_by_group_are_near_the_samples():
    found = table(run("median", IRIS, "--by", "Species", "--json"))
    for species, rows in jaxrobust.datasets.iris().groupby("species"):
        own = found.loc[[f"median[{species}, {name}]" for name in rows.columns[:4]]]
        expected = oracle.solve(rows.iloc[:, :4], np.ones((1, 50)))[0]
        assert (abs(own["median"] - expected) < own.sd / 2).all()


def test_groups_from_two_columns_and_a_hint_of_units():
    iris = jaxrobust.datasets.iris()
    frame = iris.assign(petal_width=1e3 * iris.petal_width)
    frame = frame.assign(species=["a"] * 100 + ["b"] * 50, bed=np.repeat([10, 9, 9], 50))
    frame.to_csv("beds.csv")
    result = run("median", "beds.csv", "--by", "Species, bed", "--json")
    assert "give --affine" in result.stderr
    for (species, bed), rows in frame.groupby(["species", "bed"]):
        own = table(result).loc[f"median[{species}, {bed}, sepal_length]"]
        assert abs(own["median"] - oracle.solve(rows.iloc[:, :4], np.ones((1, 50)))[0, 0]) < own.sd


@pytest.mark.parametrize(
    ("name", "values"),
    [("PlantID", 1000 + 7 * np.arange(50)), ("SUBJID", np.arange(50) // 5), ("X", range(1, 51))],
)
def test_a_column_of_identifiers_does_not_move_the_median(name, values):
    jaxrobust.datasets.iris()[:50].assign(**{name: values}).to_csv("numbered.csv")
    result = run("median", "numbered.csv")
    assert result.stdout == run("median", "setosa.csv").stdout
    assert f"as identifiers: {name!r}" in result.stderr
    assert name in run("median", "numbered.csv", "--columns", f"{name},sepal_width").stdout


def test_measurements_are_not_taken_for_identifiers():
    whole = np.arange(30) * 7 % 11
    columns = {"Lipid": whole, "ID (mm)": whole, "year": 1990 + np.arange(30)}
    columns["index"] = [str(a).replace(".5", ",5").removesuffix(".0") for a in whole / 2]
    pd.DataFrame(columns).to_csv("measured.csv", index=False, sep=";")
    assert len(table(run("median", "measured.csv", "--json"))) == 4


def test_the_seed_alone_decides_the_output():
    first, again, other = (run("median", "setosa.csv", "--json", "--seed", s) for s in (1, 1, 2))
    assert first.stdout == again.stdout != other.stdout
    assert len(table(first)) == 4
    assert "'species'" in first.stderr
    assert jax.devices()[0].device_kind in first.stderr


def test_a_regression_is_the_librarys_and_can_be_read_back(tmp_path):
    result = run("regress", SCHOOL, FORMULA, "--seed", 5, "--out", "fit.nc", "--plot", "fit.png")
    states = jaxrobust.datasets.school().dropna()
    expected = jaxrobust.sample_regression(jax.random.key(5), states.income, states.expenditure)
    assert result.stdout == f"{FORMULA}, family t, 50 rows\n{jaxrobust.summary(expected)}\n"
    assert "Left out 1 of 51 rows" in result.stderr
    assert "row 51 (Wisconsin)" in result.stderr
    assert "row 3 (Alaska)" in result.stderr
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert run("summary", "fit.nc", "--out", "fit.csv").stdout == result.stdout
    printed = run("summary", "fit.nc", "--json", "--out", "fit.json")
    assert printed.stdout == (tmp_path / "fit.json").read_text()
    assert json.loads(printed.stdout)["parameters"][-1]["mean"] is None
    pd.testing.assert_frame_equal(pd.read_csv("fit.csv", index_col="name"), table(printed))


def test_a_spreadsheets_export_gives_the_clean_files_result(tmp_path):
    states = jaxrobust.datasets.school().astype(float).rename(columns=lambda s: f" {s.upper()}")
    text = "\ufeffSchools;;\n;;\n" + states.to_csv(sep=";", decimal=",", lineterminator=";\r\n")
    (tmp_path / "export.csv").write_bytes(text.encode())
    states.to_excel("export.xlsx")
    states.to_parquet("export.parquet")
    expected = run("regress", SCHOOL, FORMULA).stdout
    for suffix in "csv", "xlsx", "parquet":
        assert run("regress", f"export.{suffix}", FORMULA).stdout == expected


def test_a_dot_leaves_out_the_response_and_the_index():
    jaxrobust.datasets.school().reset_index(drop=True).to_csv("two.csv")
    found = table(run("regress", "two.csv", "Expenditure ~ .", "--json"))
    assert list(found.index[:-2]) == ["coef[intercept]", "coef[income]"]


def test_codes_become_categories_only_on_request():
    pd.DataFrame({"y": np.sin(np.arange(50)), "dose": ["none", "5"] * 25}).to_csv("dose.csv")
    assert "write C(dose)" in run("regress", "dose.csv", "y ~ dose", code=1).stderr
    assert "coef[C(dose)[T.none]]" in run("regress", "dose.csv", "y ~ C(dose)").stdout


def test_the_words_for_a_missing_value_can_be_given(tmp_path):
    (tmp_path / "codes.csv").write_text("g,x\nEU,1\nNA,2\nAS,-9\n")
    arguments = "median", "codes.csv", "--by", "g", "--p", 0  # Stops once the file is read.
    assert "ambiguous" in run(*arguments, code=1).stderr
    assert run(*arguments, "--na", "", code=1).stderr.startswith("Error: p must be")
    assert "Left out 2 of 3" in run(*arguments, "--na", "NA,-9", code=1).stderr


def test_quantiles_of_one_column_by_group():
    options = "--columns", "sepal_length", "--by", "species", "--levels", "0.25,0.9", "--json"
    found = table(run("quantile", IRIS, *options))
    for species, lengths in jaxrobust.datasets.iris().groupby("species").sepal_length:
        for level in 0.25, 0.9:
            own = found.loc[f"quantile[{species}, {level}, sepal_length]"]
            assert abs(own["median"] - lengths.quantile(level)) < own.sd


@pytest.mark.slow
def test_a_quantile_lies_in_its_direction():
    found = table(run("quantile", "setosa.csv", *SEPALS, "-u", "-0.5,0", "--json"))
    x = jaxrobust.datasets.iris().iloc[:50, :2]
    expected = jaxrobust.quantile(x, [-0.5, 0]).value
    assert found.index[0] == "quantile[u=(-0.5 0), sepal_length]"
    assert (abs(found["median"] - expected) < found.sd / 2).all()


def test_regression_quantiles_are_near_a_linear_programs():
    found = table(run("quantreg", SCHOOL, FORMULA, "--levels", "0.3", "--json"))
    states = jaxrobust.datasets.school().dropna()
    x = np.c_[np.ones(50), states.income]
    dual = scipy.optimize.linprog(-states.expenditure, None, None, x.T, [0, 0], (-0.7, 0.3))
    assert (abs(found["median"] + dual.eqlin.marginals) < found.sd).all()


def made_up(name="value", status=0):
    draws = {name: np.linspace(0, 1, 100)}
    jaxrobust.save(jaxrobust.Posterior(draws, np.full(100, status), None, 1, 5, None), "made.nc")


def test_a_failed_fit_is_reported_and_replaces_nothing(tmp_path):
    made_up(status=jaxrobust.Status.NOT_MIXED)
    (tmp_path / "old.csv").write_text("old")
    result = run("summary", "made.nc", "--json", "--out", "old.csv", code=3)
    record = json.loads(result.stdout)
    assert (record["ok"], record["failures"]) == (False, {"NOT_MIXED": 100})
    assert "--warmup" in result.stderr
    assert (tmp_path / "old.csv").read_text() == "old"


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left")

    made_up()
    (tmp_path / "old.csv").write_text("old")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in run("summary", "made.nc", "--out", "old.csv", code=1).stderr
    assert (set(tmp_path.iterdir()), (tmp_path / "old.csv").read_text()) == (before, "old")


def test_names_stay_text(tmp_path):
    name = "=1+1 [red]\x1b[2J$\\x$"
    made_up(name)
    result = run("summary", "made.nc", "--out", "out.csv", "--plot", "out.svg")
    assert "=1+1 [red]\\x1b[2J" in result.stdout
    assert pd.read_csv("out.csv").name[0].startswith("'=1+1")
    (tmp_path / "rows.csv").write_text("who,a\n\x1b[2J,\nBo,1\n")
    assert "(\\x1b[2J)" in run("median", "rows.csv", "--p", 0, code=1).stderr


def test_long_work_shows_that_time_passes(monkeypatch, capsys):
    monkeypatch.setattr(running, "SECONDS_BETWEEN_LINES", 0.01)
    with running.working("Waiting"):
        time.sleep(0.2)
    assert "s so far" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_the_cache_is_private_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(running, "MAX_CACHE_BYTES", 25)
    folder = running.cache_folder()
    assert folder.stat().st_mode & 0o777 == 0o700
    for age in range(4):
        (folder / f"{age}-cache").write_bytes(bytes(10))
        os.utime(folder / f"{age}-cache", (0, 100 - age))
    assert sorted(path.name for path in running.cache_folder().iterdir()) == ["0-cache", "1-cache"]
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="another user"):
        running.cache_folder()


@pytest.mark.slow
def test_a_second_run_compiles_nothing(tmp_path):
    env = environment(XDG_CACHE_HOME=str(tmp_path), JAX_COMPILATION_CACHE_DIR="")
    command = [sys.executable, "-m", "jaxrobust", "median", "setosa.csv", "--json"]
    outputs, kept = [], []
    for _ in range(2):
        outputs.append(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
        kept.append({p: p.stat().st_mtime_ns for p in (tmp_path / "jaxrobust").glob("*-cache")})
    assert outputs[0] == outputs[1]
    assert kept[0] == kept[1] != {}


@pytest.mark.slow
def test_chains_that_are_too_short_fail():
    result = run("regress", SCHOOL, FORMULA, "--draws", 10, "--warmup", 0, code=3)
    assert result.stderr.count("NOT_MIXED") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["median", IRIS, "--by", "species"],
        ["median", IRIS, "--by", "species", "--affine", *SEPALS],
        ["median", IRIS, "--by", "species", "--columns", "sepal_width", "--x64"],
        ["quantile", "setosa.csv", *SEPALS],
        ["regress", IRIS, "sepal_length ~ I(sepal_width > 3):petal_length", "--family", "normal"],
        ["quantreg", IRIS, "sepal_length ~ I(petal_length > 4.5) * species"],
        ["quantile", IRIS, *SEPALS, "--by", "species"],
        ["regress", IRIS, "sepal_length ~ petal_length + species", "--family", "normal"],
        ["regress", SCHOOL, FORMULA, "--scale", "~ income", "--family", "ep"],
        ["quantreg", SCHOOL, FORMULA, "--levels", "0.25,0.75"],
    ],
)
def test_every_kind_of_fit_is_saved_and_drawn(tmp_path, arguments):
    result = run(*arguments, "--out", "fit.nc", "--plot", "fit.png")
    assert run("summary", "fit.nc").stdout == result.stdout
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    if arguments[0] in ("regress", "quantreg"):
        posterior, new = jaxrobust.load("fit.nc"), pd.read_csv(arguments[1])[:20]
        new.to_csv("new.csv", index=False)
        run("predict", "fit.nc", "new.csv", "--out", "out.csv")
        expected = jaxrobust.predictions(jax.random.key(0), posterior, new).select_dtypes("number")
        np.testing.assert_allclose(pd.read_csv("out.csv")[list(expected)], expected, rtol=1e-6)


@pytest.mark.slow
def test_the_demo_writes_its_pictures(tmp_path):
    run("demo", "--out", "new/pictures")
    names = {path.name for path in (tmp_path / "new" / "pictures").iterdir()}
    assert {"iris-medians.png", "school-fit.png"} <= names


def survey():
    rng, frame = np.random.default_rng(0), jaxrobust.datasets.iris().iloc[:60, :2]
    keep = np.where(np.arange(60) < 50, "Yes", "no")
    frame = frame.assign(use=keep, w=rng.uniform(1, 3, 60), n=rng.integers(1, 3, 60))
    frame = frame.assign(plot=[f"p{i // 2:02}" for i in range(60)])
    frame.astype({"sepal_width": object}).assign(
        sepal_width=lambda rows: rows.sepal_width.where(rows.use == "Yes", "not measured")
    ).to_csv("survey.csv", index=False)
    return frame[:50].drop(columns="use")


ROWS = "--where", "use", "--weights", "W", "--counts", "n", "--clusters", "plot"


@pytest.mark.parametrize("command", ["median", pytest.param("quantreg", marks=pytest.mark.slow)])
def test_rows_are_kept_weighted_and_clustered_by_columns(command):
    frame, key = survey(), jax.random.key(0)
    options = {"weights": "w", "counts": "n", "clusters": "plot", "num_draws": 200}
    if command == "median":
        words, expected = (), jaxrobust.sample_median(key, frame, **options)
    else:
        words = ("sepal_width ~ .",)
        expected = jaxrobust.sample_quantile_formula(key, words[0], frame, 0.5, **options)
    found = table(run(command, "survey.csv", *words, *ROWS, "--draws", 200, "--json"))
    np.testing.assert_allclose(found.upper, jaxrobust.summary(expected).upper, rtol=1e-6)


def test_a_strong_prior_holds_the_median(rank_promotion):
    prior = "--prior", 2000, "--prior-mean", 20, "--prior-sd", 0.01, "--draws", 10
    found = table(run("median", "setosa.csv", "--columns", "sepal_width", *prior, "--json"))
    assert abs(found["median"].item() - 20) < 0.01
