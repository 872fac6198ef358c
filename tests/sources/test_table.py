import io
import json

import numpy as np
import pandas as pd
import pytest

from glassrun import Classification, Feature, GlassrunError, GlassrunWarning, Regression, Unlabelled
from glassrun._tables import cells
from glassrun._tables.problem import TableProblem
from glassrun._tables.table import Table

ROWS = [
    f"{n / 4 + 1000},{'' if n == 3 else n},{['Köln', 'Nice'][n % 2]},{['no', 'yes'][n % 3 == 0]}"
    for n in range(20)
]
CLEAN = "\n".join(["size,rooms,city,sold", *ROWS]) + "\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("\n1", "\n1."),
    "Excel's hint": "sep=;\n" + GERMAN,
    "title": "Houses, sold and not\n\n" + CLEAN,
    "wide title": "Houses, sold, unsold, 2024\nBy, town, and, size\n\n" + CLEAN,
    "blank below the header": CLEAN.replace("sold\n", "sold\n\n"),
    "double spacing": CLEAN.replace("\n", "\n\n"),
    "padded title": "Houses;;;\n;;;\n" + GERMAN,
    "blank rows": CLEAN.replace("yes\n", "yes\n\n,,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "N/A": CLEAN.replace(",,", ",N/A,"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "pandas index": FRAME.to_csv(),
    "JSON Lines": FRAME.to_json(orient="records", lines=True),
    "Parquet": FRAME.to_parquet(),
}


@pytest.fixture
def table(tmp_path, make):
    def table(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return make(TableProblem(source=tmp_path / "t.csv", **{"label": "sold", **options}))

    return table


def test_a_table_becomes_a_split_classification_problem(table):
    info, splits = table(CLEAN)
    assert info.kind == Classification(
        ("size", "rooms", "city"), "sold", ("no", "yes"), categories={"city": ("Köln", "Nice")}
    )
    assert info.sizes == {"train": 16, "eval": 4}
    rows = sorted([*splits["train"], *splits["eval"]], key=lambda row: row["size"])
    assert rows[6] == {"size": 1001.5, "rooms": 6, "city": "Köln", "sold": 1}
    assert [row["size"] for row in rows] == FRAME["size"].tolist() and np.isnan(rows[3]["rooms"])
    assert info.mean[0] == pytest.approx(np.mean([float(row["size"]) for row in splits["train"]]))
    assert table(CLEAN, seed=1)[0].fingerprint != info.fingerprint


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_give_the_same_data(table, way):
    assert table(SAVED_AS[way])[0].fingerprint == table(CLEAN)[0].fingerprint


@pytest.mark.xfail(
    tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1),
    reason="this pandas does not count the cells of a chunk's first row",
)
def test_the_size_of_chunks_does_not_matter(table, monkeypatch):
    whole = table(CLEAN)[0]
    monkeypatch.setattr(cells, "_CELLS_AT_ONCE", 12)
    assert table(CLEAN)[0].fingerprint == whole.fingerprint
    for row in range(1, 8):
        with pytest.raises(GlassrunError, match="more cells"):
            table(CLEAN.replace(ROWS[row], ROWS[row] + ",,x"))


def test_the_kind_follows_the_label_and_is_said(table, caplog):
    caplog.set_level("INFO", "glassrun")
    assert isinstance(table(CLEAN, label="size")[0].kind, Regression)
    assert "Regression on 'size'" in caplog.text
    assert isinstance(table(CLEAN, label=None)[0].kind, Unlabelled)
    coded = CLEAN.replace("yes", "10.0").replace("no", "2")
    assert table(coded)[0].kind.classes == ("2", "10")
    assert isinstance(table(coded, task="regression")[0].kind, Regression)


def test_categories_and_normalisation_come_from_the_training_split_alone(table, tmp_path):
    (tmp_path / "e.csv").write_text("city,sold,rooms,size\nOslo,no,1,9999\n")
    info, splits = table(CLEAN, eval_source=tmp_path / "e.csv")
    assert info.kind.categories == {"city": ("Köln", "Nice")}
    assert info.mean[0] == pytest.approx(FRAME["size"].mean())
    assert list(splits["eval"]) == [{"size": 9999, "rooms": 1, "city": "Oslo", "sold": 0}]


def test_identifiers_and_rows_without_a_label_are_left_out_with_a_warning(table):
    with pytest.warns(GlassrunWarning, match="'id' is left out"):
        assert "id" not in table(FRAME.assign(id=[f"h{n}" for n in range(20)]).to_csv())[0].features
    with pytest.warns(GlassrunWarning, match=r"no label \(1\)"):
        assert table(CLEAN + "Total,190,,\n")[0].sizes == {"train": 16, "eval": 4}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;sold\n1,234;x\n5,678;y\n", "row 2, column 'a': '1,234' may have a decimal mark"),
        ("a;sold\n1,2;x\n5.6;y\n", "row 2, column 'a': '1,2' has the decimal mark"),
        (CLEAN.replace(",5,", ",five,"), "row 7, column 'rooms': 'five' is not a number"),
        (CLEAN.replace(",5,", ",1e99,"), "row 7, column 'rooms': '1e99' is too large"),
        (CLEAN.replace(ROWS[9], ROWS[9] + ",x"), "row 11: it has more cells"),
        (CLEAN.replace("sold", "sould"), "'sold'. Did you mean 'sould'"),
        (CLEAN.replace("rooms", "size"), "two columns named 'size'"),
        (CLEAN.replace("yes", "no"), "nothing to learn"),
        (CLEAN.encode() + "1,1,Köln,no".encode("cp1252"), "row 22: this is not UTF-8"),
        ("1.5,2.5,a\n3.5,4.5,b\n", "Add a header row"),
        ("a,sold\n", "no rows"),
        ("", "empty"),
        ('{"a": 1}\n{"a": \n', "row 2: JSON Lines"),
        (b"PK\x03\x04", "Excel"),
        (SAVED_AS["Parquet"][:-9], "damaged Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "file",
)
def test_an_unclear_file_is_refused_with_the_cause(table, content, message):
    with pytest.raises(GlassrunError, match=message):
        table(content)


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.25), (".", 1250)])
def test_a_flag_settles_the_decimal_mark(table, decimal, value):
    assert table("a;sold\n1,250;x\n1,250;y\n", decimal=decimal)[1]["train"][0]["a"] == value


def test_new_rows_are_read_by_stored_features(tmp_path):
    (tmp_path / "new").write_text(json.dumps({"size": {"w": 2}, "zip": 7, "more": [1]}))
    features = {"zip": Feature("string"), "size.w": Feature("float32")}
    (batch,) = Table(tmp_path / "new").batches(features)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "zip": ["7"],
        "size.w": [2],
    }
    with pytest.raises(GlassrunError, match="lacks the column 'city'"):
        next(Table(tmp_path / "new").batches({"city": Feature("string")}))


def rows_of(header, row):
    return "\n".join([header, *map(row, range(40))]) + "\n"


@pytest.mark.parametrize("last", [6, 25])
def test_stray_quotes_that_swallow_rows_are_named_once(table, last):
    notes = {0: '"two\nlines"', 5: '"big', last: '"big'}
    content = rows_of("note,a,sold", lambda n: f"{notes.get(n, 's')},{n},{n % 2}")
    with pytest.warns(GlassrunWarning, match=f"line 8: a quote .* up to {last + 3},") as caught:
        table(content)
    assert len(caught) == 1


def test_a_wide_title_above_text_alone_is_a_doubt(table):
    content = rows_of("city,sold", lambda n: f"c{n % 3},k{n % 2}")
    with pytest.warns(GlassrunWarning, match="line 3 is taken for the header"):
        assert table("Sales report, 2024\n\n" + content)[0].kind.inputs == "city"
    assert table(content.replace("sold\n", "sold\n\n"))[0].sizes == {"train": 32, "eval": 8}


@pytest.mark.parametrize("labels", [("3.1", "3.10", "3.9"), ("001", "01", "1")])
def test_labels_that_are_one_number_stay_apart(table, labels):
    with pytest.warns(GlassrunWarning, match="one number in several ways"):
        info, splits = table(
            rows_of("a,sold", lambda n: f"{n},{labels[n % 3]}"), task="classification"
        )
    assert info.kind.classes == labels
    assert all(row["sold"] == row["a"] % 3 for row in splits["train"])


def test_a_whole_number_is_one_class_with_or_without_its_point(table, caplog):
    caplog.set_level("INFO", "glassrun")
    table(rows_of("a,sold", lambda n: f"{n},{['1', '1.0', '2'][n % 3]}"))
    assert "into 2 classes ('1', '2')" in caplog.text


def test_classes_that_may_mean_missing_are_named(table):
    with pytest.warns(GlassrunWarning, match="missing label: 'N/A', 'NA'"):
        table(CLEAN + "1,1,Nice,NA\n1,1,Nice,N/A\n")


def test_a_test_table_without_labels_is_left_out(make, tmp_path):
    (tmp_path / "in").mkdir()
    FRAME.to_csv(tmp_path / "in/train.csv")
    FRAME.drop(columns="sold").to_csv(tmp_path / "in/test.csv")
    info, _ = make(TableProblem(source=tmp_path / "in", label="sold"))
    assert info.sizes == {"train": 16, "eval": 4}


def test_a_column_that_float32_flattens_is_named(table):
    with pytest.warns(GlassrunWarning, match="'time' spans only"):
        table(rows_of("time,sold", lambda n: f"{1_700_000_000 + n},{n % 2}"))
    table(rows_of("time,sold", lambda n: f"{1_700_000_000 + n * 86_401},{n % 2}"))
