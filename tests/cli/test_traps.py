"""Input that a careless reader would take for something else, and outputs that must survive."""

import decimal

import pandas as pd
import pytest

from jaxrobust import formulas
from jaxrobust.cli.reader.tables import read_table
from jaxrobust.core import files


@pytest.mark.parametrize(
    "formula",
    [
        "y - z ~ x",
        "y*y ~ x",
        "y ~ 1/x",
        "y ~ (log(x))**2",
        "y ~ x + (x-1)**2",
        "y ~ x + x*x",
        "y ~ . - Z",
    ],
)
def test_arithmetic_and_misspelt_names_in_formulas_are_refused(formula):
    with pytest.raises(ValueError, match=r"I\(|no column 'Z'"):
        formulas.variables(formula, ["x", "y", "z"])


@pytest.mark.parametrize("text", ["a,b;;\n1,7;;\n2,14;;\n", "weight, kg\n71,1\n72,2\n"])
def test_a_comma_that_could_be_either_is_refused(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match="--separator"):
        read_table(tmp_path / "a.csv")


def test_parquet_decimals_are_numbers_and_totals_are_refused(tmp_path):
    frame = pd.DataFrame({"g": ["a", "b", "Total"], "x": [decimal.Decimal("1.250")] * 3})
    frame[:2].to_parquet(tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet", decimal=",").columns[1]) == [1.25, 1.25]
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="Total"):
        read_table(tmp_path / "a.parquet")


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(0o600)
    link.symlink_to(real)
    with files.replacing(link) as partial:
        partial.write_text("new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
