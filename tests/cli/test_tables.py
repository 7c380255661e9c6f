"""Files as people save them give the clean file's values, or a message that names the cause."""

import csv
import decimal
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

from jaxrobust.cli.reader import grids
from jaxrobust.cli.reader.tables import read_table
from optional import openpyxl

CLEAN = "plot id,mass,kind\n1.5,1200.25,oak\n-2,0.125,ash\n3e2,7,oak\n"
VALUES = {"plot id": [1.5, -2, 300], "mass": [1200.25, 0.125, 7], "kind": ["oak", "ash", "oak"]}
KINDS = {"plot id": "numbers", "mass": "either", "kind": "either"}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def table(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(file)
    return file.getvalue()


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("plot id", '"plot id"'),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": SEMICOLONS,
    "thousands spaces": SEMICOLONS.replace("1200", "1\u00a0200"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "blank rows": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "title": "Trees, 2024\n\n" + CLEAN,
    "title without a gap": "Trees;;\nExported;2024\n" + SEMICOLONS,
    "names": " Plot_ID , MASS ,Kind\n" + BODY,
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "index saved twice": "".join(
        f"{i or 'Unnamed: 0'},{line}\n" for i, line in enumerate(CLEAN.splitlines())
    ),
    "minus sign": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_the_same_table(table, text):
    found = table(text)
    assert found.select(KINDS).frame.to_dict("list") == VALUES
    assert [found.holds_numbers(name) for name in found.names()] == [True, True, False]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (SEMICOLONS.replace("1200", "1.200"), {"decimal": ","}),
        (CLEAN.replace("1200.25", '"1,200.25"'), {"decimal": "."}),
        ("a,b,c\n" + CLEAN, {"header_row": 2}),
        (CLEAN.replace(",", " ").replace("plot id", "plot_id"), {"separator": " "}),
    ],
)
def test_options_settle_the_rest(table, content, options):
    assert table(content, **options).select(KINDS).frame.to_dict("list") == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.125", "lost"), "Row 3 of column 'mass' holds 'lost'"),
        ("T\n\n" + CLEAN.replace(",7,", ",#DIV/0!,"), "Row 6 of column 'mass' holds '#DIV/0!'"),
        (CLEAN.replace("0.125", "1_000"), "Row 3 of column 'mass'"),
        (CLEAN.replace("0.125", "1e999"), "Row 3 of column 'mass' is infinite"),
        (CLEAN.replace("1200.25", '"1,200"'), "Row 2 .* --decimal"),
        (SEMICOLONS.replace("1200,25", "1.200"), "Row 2 .* --decimal"),
        ("plot id;mass;kind\n1;1.200;oak\n2;7;ash\n", "'1.200' in row 2 .* --decimal"),
        ("plot id,mass,kind\n1,$5,oak\n2,$7,ash\n", "Row 2 of column 'mass' holds '\\$5'"),
        ("plot id,mass,kind\n1,ND,a\n2,ND,a\n3,ND,a\n4,2,a\n", "Row 2 of column 'mass'"),
        (BODY, "no header: row 1"),
        (HEADER + "\ncm,kg,-\n" + BODY, "Row 2 .* units"),
        (CLEAN + "9,1207.375,Total\n", "Row 5 is labelled 'Total'"),
        (CLEAN + "1,5,2,oak\n", "Row 5 has more fields"),
        (CLEAN.replace("-2,", ""), "Row 3 has only 2"),
        (HEADER + "\n" + "".join(f"1,{s}\n" for s in BODY.splitlines()), "Row 2 has more fields"),
        (CLEAN.replace("ash", '"ash'), "line 3 .* quotation"),
        (CLEAN.replace("ash", "Oak"), "'oak' in row 2 and 'Oak' in row 3"),
        (CLEAN.replace("kind", "mass"), "2 columns are named 'mass'"),
        (CLEAN.replace("kind", "sort"), "no column 'kind'.*'sort'"),
        ("mass\n1,5\n2,5\n3,25\n", "--separator"),
        (CLEAN.replace("oak", "chêne").encode("cp1252"), "--encoding"),
        (HEADER, "no rows"),
        ("\n", "empty"),
    ],
)
def test_the_cause_is_named(table, content, message):
    with pytest.raises(ValueError, match=message):
        table(content).select(KINDS)


def test_only_rows_that_lack_a_chosen_value_are_left_out(table):
    found = table("name,a,b,c\nAda,1,2,\nBo,,3,1\n\nCy,4,n/a,1\nDi,5,6,NA\n")
    frame, notes = found.select({"a": "numbers", "b": "numbers"})
    assert frame.to_dict("index") == {2: {"a": 1, "b": 2}, 6: {"a": 5, "b": 6}}
    assert notes == ["Left out 2 of 4 rows for missing values in 'a', 'b': row 3 (Bo), row 5 (Cy)."]


def test_an_unlabelled_total_is_pointed_out(table):
    assert "Row 6 is the sum" in table("a\n1.1\n2\n3\n4\n10.1").select({"a": "numbers"}).notes[0]


def test_labels_keep_their_spelling_and_numbers_their_order(table):
    found = table("a,b,c\n10,AA,None\n9,Aa,e\u0301\n007,aa,\u00e9\n")
    frame = found.select(dict.fromkeys("abc", "labels")).frame
    assert [list(frame[name].cat.categories) for name in "abc"] == [
        ["007", "9", "10"],
        ["AA", "Aa", "aa"],
        ["None", "\u00e9"],
    ]


def test_workbooks(table):
    rows = [[None, *row] for row in [VALUES, *zip(*VALUES.values(), strict=True)]]
    content = workbook(notes=[["Read me"]], trees=[["Trees"], [], *rows], other=[["mass"], [1.234]])
    found = table(content, "data.XLSX")
    assert found.select(KINDS).frame.to_dict("list") == VALUES
    assert "'trees'" in found.notes[0]
    other = table(content, "data.xlsx", sheet="other", decimal=",")
    assert other.select({"mass": "numbers"}).frame.mass.tolist() == [1.234]
    typed = table(workbook(s=[["a", "b"], [1.234, "1.234"]]), "data.xlsx")
    assert typed.select({"a": "numbers"}).frame.a.tolist() == [1.234]
    with pytest.raises(ValueError, match="in row 2 of column 'b' could have a decimal mark"):
        typed.select({"b": "numbers"})
    with pytest.raises(ValueError, match="Row 3 of column 'a' holds '#DIV/0!'"):
        table(workbook(s=[["a"], [1], ["#DIV/0!"]]), "data.xlsx").select({"a": "either"})


def test_parquet_keeps_types_and_drops_an_unnamed_index(table):
    frame = pd.DataFrame(VALUES, index=[7, 3, 5])
    frame = frame.assign(mass=frame.mass.map(decimal.Decimal), kind=pd.Categorical(frame.kind))
    found = table(frame.assign(tags=[[1], [], [2]]).to_parquet(), "data.parquet")
    assert found.select(KINDS).frame.to_dict("list") == VALUES
    assert list(filter(found.holds_numbers, found.names())) == ["plot id", "mass"]
    gaps = pd.DataFrame({"a": pd.array([1, None, 3], "Int64"), "b": ["x", "y", None]})
    found = table(gaps.to_parquet(), "data.parquet").select({"a": "either", "b": "either"})
    assert found.frame.to_dict("index") == {1: {"a": 1, "b": "x"}}


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.xls"])
def test_a_file_that_is_not_what_its_name_says(table, name):
    with pytest.raises(ValueError, match=name.removeprefix("data")):
        table(CLEAN, name)


def test_one_wide_row_cannot_fill_the_memory(table, monkeypatch):
    monkeypatch.setattr(grids, "MAX_CELLS", 1000)
    with pytest.raises(ValueError, match="more than 1,000 cells"):
        table("a\n" + "1\n" * 50 + "1," * 50)


@pytest.mark.parametrize("seed", range(8))
def test_random_tables_keep_every_digit(table, seed):
    rng = np.random.default_rng(seed)
    separator, mark = [",.", ";,", "\t.", "\t,"][seed % 4]
    values = rng.normal(size=(300, 2)) * 10.0 ** rng.integers(-20, 20, (300, 2)) + [0, 1.7e9]
    words = rng.choice(["a, b", "c; d", 'e "f"', "g\nh", "ü|"], 300)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [["x, cm", "y; s", "w"]]
        + [
            [*(str(v).replace(".", mark) for v in row), word]
            for row, word in zip(values, words, strict=True)
        ]
    )
    frame = table(text.getvalue()).select(dict.fromkeys(["x, cm", "y; s", "w"], "either")).frame
    np.testing.assert_array_equal(frame.iloc[:, :2], values)
    assert list(frame.w) == list(words)


REGIONS = pd.DataFrame({"region": ["EU", "NA", "AS", "NA"], "x": [1.0, 2, 3, 4]})
BY_REGION = {"region": "labels", "x": "numbers"}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (REGIONS.to_parquet(), "data.parquet"),
        (REGIONS.to_csv(quoting=csv.QUOTE_NONNUMERIC), "data.csv"),
        (REGIONS.assign(note='a;"b"\nc').iloc[:, ::-1].to_csv(sep=";", quoting=1), "data.csv"),
    ],
    ids=["parquet", "quoted text", "all quoted"],
)
def test_na_that_is_stored_as_text_is_a_label(table, content, name):
    assert table(content, name).select(BY_REGION).frame.to_dict("list") == REGIONS.to_dict("list")
    assert list(table(content, name, na=["NA"]).select(BY_REGION).frame.x) == [1, 3]


def test_bare_na_among_labels_is_ambiguous(table):
    text = REGIONS.to_csv(index=False)
    with pytest.raises(ValueError, match=r"'NA' in row 3 .* ambiguous.* --na"):
        table(text).select(BY_REGION)
    for na, kept in ([], [1, 2, 3, 4]), (["NaN"], [1, 2, 3, 4]), (["NA"], [1, 3]):
        assert list(table(text, na=na).select(BY_REGION).frame.x) == kept
    frame, notes = table("region,x\nEurope,1\nNA,2\nAsia,3\n").select(BY_REGION)
    assert list(frame.x) == [1, 3]
    assert "--na" in notes[0]
    frame, notes = table('"region","x"\n"EU",1\nNA,2\n"NA",3\n').select(BY_REGION)  # As R writes.
    assert frame.to_dict("list") == {"region": ["EU", "NA"], "x": [1, 3]}


def test_codes_for_missing_numbers(table):
    text = "a;b\n1,5;1\n-999,0;2\n?;3\nNA;4\n5;5\n"
    stored = pd.DataFrame({"a": [1.5, -999, 5]}).to_parquet()
    for content, name in (text, "data.csv"), (stored, "data.parquet"):
        found = table(content, name, na=["-999", "?"]).select({"a": "either"})
        assert list(found.frame.a) == [1.5, 5]


@pytest.mark.parametrize("gap", ['""', ""])
def test_gaps_in_a_lone_column_are_named(table, gap):
    frame, notes = table(f'a\n1\n{gap}\n3\n""\n\n').select({"a": "numbers"})
    assert list(frame.a) == [1, 3]
    assert notes == ["Left out 2 of 4 rows for missing values in 'a': row 3, row 5."]


def test_merged_cells_give_each_row_its_group(table):
    index = pd.MultiIndex.from_product([["east", "west"], ["oak", "ash"], range(6)], names=[*"abc"])
    frame, file = pd.DataFrame({"x": np.arange(24.0) ** 2}, index), io.BytesIO()
    frame.to_excel(file, engine="openpyxl")
    found = table(file.getvalue(), "data.xlsx").select(dict.fromkeys("abcx", "either"))
    assert found.frame.to_dict("list") == frame.reset_index().to_dict("list")


def with_results(content, *results):
    """The workbook, with a stored result for each of its formulas."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            part = source.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />")
            for result in results:
                part = part.replace(b"<v />", b"<v>%d</v>" % result, 1)
            copy.writestr(name, part)
    return file.getvalue()


def test_formulas_need_a_stored_value(table):
    content = workbook(s=[["a", "b"], [0, "=2*A2"], [1, "=2*A3"], [2, 4]])
    for uncomputed in content, with_results(content, 0, 0):  # XlsxWriter stores zeros.
        found = table(uncomputed, "data.xlsx")
        assert list(found.select({"a": "numbers"}).frame.a) == [0, 1, 2]
        with pytest.raises(ValueError, match="Row 2 of column 'b' holds a formula"):
            found.select({"b": "either"})
    computed = table(with_results(content, 0, 2), "data.xlsx")
    assert list(computed.select({"b": "numbers"}).frame.b) == [0, 2, 4]
