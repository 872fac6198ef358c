import bz2
import gzip
import io
import json
import lzma
import re
import subprocess
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from glassrun import (
    Classification,
    Feature,
    GlassrunError,
    GlassrunWarning,
    MultiLabel,
    Regression,
    Standardize,
    Unlabelled,
    datagen,
)
from glassrun._data.info import Dataset
from glassrun._data.notation import Notation
from glassrun._data.rows import read_column
from glassrun._data.tables import cells
from glassrun._data.tables.problem import TableProblem
from glassrun._data.tables.table import Table

ROWS = [
    f"{n / 4 + 1000},{'' if n == 3 else n},{['Köln', 'Nice'][n % 2]},{['no', 'yes'][n % 3 == 0]}"
    for n in range(20)
]
CLEAN = "\n".join(["size,rooms,city,sold", *ROWS]) + "\n"
SIZES = {"train": 14, "eval": 6}  # Stored runs rely on each row's side, so this must not move.
FRAME = pd.read_csv(io.StringIO(CLEAN))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False, startrow=2, startcol=1)
    return file.getvalue()


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data/houses.csv", text)
        archive.writestr("__MACOSX/._houses.csv", "stray")
    return file.getvalue()


SAVED_AS = {
    "workbook": workbook(empty=pd.DataFrame(), houses=FRAME),
    "gzip": gzip.compress(CLEAN.encode("cp1252")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "zip": zipped(CLEAN),
    "JSON array": FRAME.to_json(orient="records", indent=2).encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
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
    assert info.sizes == SIZES
    rows = sorted([*splits["train"], *splits["eval"]], key=lambda row: row["size"])
    assert rows[6] == {"size": 1001.5, "rooms": 6, "city": "Köln", "sold": 1}
    assert [row["size"] for row in rows] == FRAME["size"].tolist() and np.isnan(rows[3]["rooms"])
    assert info.mean[0] == pytest.approx(np.mean([float(row["size"]) for row in splits["train"]]))
    assert table(CLEAN, seed=1)[0].fingerprint != info.fingerprint


@pytest.fixture(scope="module")
def clean_fingerprint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "t.csv").write_bytes(CLEAN.encode())
    datagen(problem := TableProblem(source=folder / "t.csv", label="sold"), folder)
    return Dataset(folder, problem.name).info.fingerprint


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_give_the_same_data(table, way, clean_fingerprint):
    assert table(SAVED_AS[way])[0].fingerprint == clean_fingerprint


def test_the_size_of_chunks_does_not_matter(table, monkeypatch):
    whole = table(CLEAN)[0]
    monkeypatch.setattr(cells, "_LETTERS_AT_ONCE", 40)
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


def test_categories_and_normalisation_owe_nothing_to_the_evaluation_file(table, tmp_path):
    (tmp_path / "e.csv").write_text("city,sold,rooms,size\nOslo,no,1,9999\n")
    info, splits = table(CLEAN, eval_source=tmp_path / "e.csv")
    assert info.kind.categories == {"city": ("Köln", "Nice")}
    assert info.mean[0] == pytest.approx(FRAME["size"].mean())
    assert list(splits["eval"]) == [{"size": 9999, "rooms": 1, "city": "Oslo", "sold": 0}]


def test_identifiers_and_rows_without_a_label_are_left_out_with_a_warning(table):
    with pytest.warns(GlassrunWarning, match="'id' is left out"):
        assert "id" not in table(FRAME.assign(id=[f"h{n}" for n in range(20)]).to_csv())[0].features
    with pytest.warns(GlassrunWarning, match=r"no label \(1\)"):
        assert table(CLEAN + "Source: a survey,,,\n")[0].sizes == SIZES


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
        (CLEAN.encode() * 200 + "1,1,Köln,no".encode("cp1252"), "line 4201, is not UTF-8"),
        (CLEAN + '1,1,"Nice,no\n', "row 22: a quote is never closed"),
        (CLEAN.partition("\n")[2], "row 1: it looks like data.*no_header=True"),
        (gzip.compress(CLEAN.encode())[:-9], "cut gzip"),
        ('[{"a": 1}, 2]', "row 2: '2' is no JSON object"),
        ('[{"a": 1},', "damaged JSON"),
        ("1.5,2.5,a\n3.5,4.5,b\n", "Add a header row"),
        ("a,sold\n", "no rows"),
        ("", "empty"),
        ('{"a": 1}\n{"a": \n', "row 2: JSON Lines"),
        (b"PK\x03\x04", "damaged workbook"),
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


@pytest.mark.parametrize("number", [float, np.float32, Decimal])
def test_a_programs_numbers_are_read_whatever_the_decimal_mark(number):
    assert read_column([{"size": number("1.125")}], 0, "size", Notation(decimal=",")) == [1.125]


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
    assert info.sizes == SIZES


def test_a_column_that_float32_flattens_is_named(table):
    with pytest.warns(GlassrunWarning, match="'time' spans only"):
        table(rows_of("time,sold", lambda n: f"{1_700_000_000 + n},{n % 2}"))
    table(rows_of("time,sold", lambda n: f"{1_700_000_000 + n * 86_401},{n % 2}"))
    with pytest.raises(GlassrunError, match="'sold' spans only"):
        table(rows_of("size,sold", lambda n: f"{n % 7},{1_700_000_000 + n * 1.5}"))


def test_a_sheet_is_chosen_aloud_or_by_name(table):
    content = workbook(few=FRAME[:10], all=FRAME)
    with pytest.warns(GlassrunWarning, match="2 sheets, and 'all' is read"):
        assert table(content)[0].sizes == SIZES
    assert sum(table(content, sheet="few")[0].sizes.values()) == 10
    with pytest.raises(GlassrunError, match="Did you mean 'all'"):
        table(content, sheet="al")


@pytest.mark.parametrize("label", ["column_4", "4"])
def test_a_file_with_no_header_keeps_its_first_row(table, label):
    info, _ = table(CLEAN.partition("\n")[2], no_header=True, label=label)
    assert (sum(info.sizes.values()), info.kind.label) == (20, "column_4")


def test_words_alone_with_no_header_are_a_doubt(table):
    with pytest.warns(GlassrunWarning, match="'red' comes again below.*no_header=True"):
        table("red,sold\n" + "red,a\nblue,b\n" * 9)


@pytest.mark.parametrize(
    ("encoding", "words"), [("cp1251", ("да", "нет")), ("shift_jis", ("大阪", "東京"))]
)
def test_another_encoding_is_named_and_then_read(table, caplog, encoding, words):
    caplog.set_level("INFO", "glassrun")
    content = rows_of("a,sold", lambda n: f"{n},{words[n % 2]}").encode(encoding)
    try:
        table(content)
        assert "read as cp1252" in caplog.text and "encoding" in caplog.text
    except GlassrunError as error:
        assert "line 2, is not CP1252" in str(error) and "encoding" in str(error)
    assert table(content, encoding=encoding)[0].kind.classes == words


def test_quotes_among_tabs_are_text_unless_they_pair_up(table):
    def notes(cells):
        content = rows_of("note\tsold", lambda n: f"{cells[n % 3]}\t{n % 2}")
        return table(content)[0].kind.categories["note"]

    assert notes(['"Hi', '"Go" he said', "x"]) == ('"Go" he said', '"Hi', "x")
    assert notes(['"a\tb"', '"say ""hi"""', "x"]) == ("a\tb", 'say "hi"', "x")


def everything(splits, name, order="a"):
    rows = sorted([*splits["train"], *splits["eval"]], key=lambda row: row[order])
    return [np.asarray(row[name]).tolist() for row in rows]


def test_several_labels_are_all_targets(table):
    content = rows_of("a,hot,wet,cost", lambda n: f"{n},{n % 2},{['no', 'Yes'][n > 9]},{n / 2}")
    info, splits = table(content, label="hot,wet")
    assert info.kind == MultiLabel(("a", "cost"), "hot,wet", ("hot", "wet"))
    assert everything(splits, "hot,wet")[9:11] == [[1, 0], [0, 1]]
    info, splits = table(content, label="cost,hot", ignore="wet")
    assert info.kind == Regression("a", "cost,hot", targets=("cost", "hot"))
    assert everything(splits, "cost,hot")[3] == [1.5, 1]
    with pytest.raises(GlassrunError, match="'city' holds 'Köln'"):
        table(CLEAN, label="sold,city")


def test_tags_are_noticed_and_read(table):
    tags = ["cat", "dog", "cat| dog", ""]
    with pytest.warns(GlassrunWarning, match=r"list of tags.*tags.*'\|'"):
        table(rows_of("a,sold", lambda n: f"{n},{tags[n % 3]}"))
    lists = [["cat"], ["dog"], ["dog", "cat"], []]
    listed = json.dumps([{"a": n, "sold": lists[n % 4]} for n in range(40)])
    for content, separator in (
        (rows_of("a,sold", lambda n: f"{n},{tags[n % 4]}"), "|"),
        (listed, "|"),
        (listed, ","),
    ):
        info, splits = table(content, tags=separator)
        assert info.kind == MultiLabel("a", "sold", ("cat", "dog"))
        assert everything(splits, "sold")[:4] == [[1, 0], [0, 1], [1, 1], [0, 0]]


MOMENTS = pd.date_range("2024-01-01 06:30", periods=40, freq="17h")


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%d/%m/%y %H:%M:%S"),
        *("%m/%d/%Y %I:%M %p", "%d-%b-%Y %H:%M", '"%B %d, %Y %H:%M"'),
    ],
)
def test_dates_in_any_form_become_their_parts(table, form):
    info, splits = table(rows_of("a,when,sold", lambda n: f"{n},{MOMENTS[n]:{form}},{n % 2}"))
    assert everything(splits, "when") == [moment.timestamp() for moment in MOMENTS]
    date = info.kind.dates["when"]
    assert date.parts == ("days", "hour", "weekday")
    later = np.array([pd.Timestamp("2030-06-02 18:00").timestamp(), np.nan])  # a Sunday
    found = info.kind.model_input({"a": np.zeros(2), "when": later})
    assert found[0, 1:] == pytest.approx([(later[0] - date.origin) / 86400, 18, 6])
    assert np.isnan(found[1, 1:]).all()


def test_an_unclear_order_of_day_and_month_is_refused(table):
    content = rows_of("a,when,sold", lambda n: f"{n},0{1 + n % 5}/02/2024,{n % 2}")
    with pytest.raises(GlassrunError, match="'01/02/2024' may have its day or its month first"):
        table(content)
    first = everything(table(content, date_order="mdy")[1], "when")[0]
    assert first == pd.Timestamp("2024-01-02").timestamp()
    with pytest.raises(GlassrunError, match="'02/13/2024' has day and month in another order"):
        table(content + "1,13/02/2024,1\n1,02/13/2024,1\n")


@pytest.mark.parametrize("last", ["Total,780,1580", ",780,1580", "all,780,1580", "Summe,,1580"])
def test_a_row_of_totals_is_named_and_left_out(table, last):
    content = rows_of("shop,units,sold", lambda n: f"{'AB'[n % 2]},{n},{2 * n + 0.5}")
    with pytest.warns(GlassrunWarning, match="row 42 .* totals of the rows above"):
        assert table(content + last)[0].fingerprint == table(content)[0].fingerprint


def test_other_spellings_count_as_the_usual_one_unless_they_are_asked_for(table):
    others, usual = "1,1,NICE,no\n2,2,Ｎice.,Yes\n", "1,1,Nice,no\n2,2,Nice,yes\n"
    assert table(CLEAN + others)[0].fingerprint == table(CLEAN + usual)[0].fingerprint
    with pytest.warns(GlassrunWarning, match="'city' .* only in case.*'NICE', 'Nice'"):
        table(CLEAN + "1,1,NICE,no\n" * 9, categorical="city")
    with pytest.warns(GlassrunWarning, match="'sold' .* only in case.*'A', 'a'"):
        table(CLEAN.replace("yes", "A").replace("no", "a"))


def test_a_column_with_no_name_is_not_dropped_in_silence(table):
    with pytest.warns(GlassrunWarning, match="column 2 has no name"):
        table(CLEAN.replace("rooms", ""))


def test_numbers_among_many_codes_are_text(table):
    content = rows_of("ticket,a,sold", lambda n: f"{'PC ' * (n % 10 < 4)}{n % 10},{n},{n % 2}")
    assert len(table(content)[0].kind.categories["ticket"]) == 10


def test_text_is_an_input_when_it_is_named_or_alone(table):
    content = rows_of("a,note,sold", lambda n: f"{n},this is note {n},{n % 2}")
    assert table(content, text="note")[0].kind == Classification(
        ("a", "note"), "sold", ("0", "1"), texts=("note",)
    )
    assert table(content, ignore="a")[0].kind.texts == ("note",)


def test_splits_can_keep_shares_groups_or_the_order_of_time(table):
    content = rows_of("a,who,when,sold", lambda n: f"{n},p{n % 10},{MOMENTS[-n]},{int(n < 10)}")

    def held_out(**options):
        info, splits = table(content, **options)
        return sorted(int(row["a"]) for row in splits["eval"]), info.kind.input_names

    for seed in range(3):
        assert [a < 10 for a in held_out(stratify=True, seed=seed)[0]] == [True] * 2 + [False] * 6
        rows, inputs = held_out(split_by_group="who", split_by_time="none", seed=seed)
        assert (len(rows), inputs) == (4 * len({a % 10 for a in rows}), ("a", "when"))
    assert held_out(split_by_time="when")[0] == [*range(1, 9)]
    assert held_out(split_by_time="a")[0] == [*range(32, 40)]
    for options, message in [
        ({"stratify": True, "split_by_time": "a"}, "splits by chance alone"),
        ({"stratify": True, "label": "a", "task": "regression"}, "needs a label of classes"),
        ({"split_by_time": "who"}, "'p0' is not a number"),
    ]:
        with pytest.raises(GlassrunError, match=message):
            table(content, **options)


def test_the_original_titanic_needs_only_its_label(real_data, make):
    info, _ = make(TableProblem(source=real_data / "tables/titanic.csv", label="survived"))
    assert (sum(info.sizes.values()), info.kind.texts) == (891, ("name",))
    with pytest.warns(GlassrunWarning, match="cannot read the text in 'name'"):
        Standardize(info)
    with pytest.warns(GlassrunWarning, match="'alive' alone all but gives away") as caught:
        make(TableProblem(source=real_data / "tables/titanic_with_leak.csv", label="survived"))
    assert len(caught) == 1


def test_a_problems_flags_are_explained(cli):
    text = " ".join(cli("datagen", "--problem", "table", "--help").stdout.split())
    assert "--no-header The first row is data." in text and "--date-order dmy|mdy" in text
    assert "The share to hold out. Default: about 0.2" in text
    assert "--tmp-dir" in cli("datagen", "--help").stdout


@pytest.mark.parametrize("label", ["sold", "a,b", "b,sold", "a"])
def test_records_made_by_column_are_those_made_by_row(table, make, tmp_path, label):
    class ByRow(TableProblem):
        def generate(self, split):
            return super().generate(split)

    def row(n):
        return (
            f"{n / 3},{n % 2},{n if n % 7 else ''},{MOMENTS[n]},{'é' * (n % 3) * 70},{int(n < 9)}"
        )

    by_column = table(rows_of("a,b,gaps,when,word,sold", row), label=label)[0]
    assert (
        make(ByRow(source=tmp_path / "t.csv", label=label))[0].fingerprint == by_column.fingerprint
    )


def test_rare_combinations_of_labels_are_held_out_too(table):
    content = rows_of("a,sold", lambda n: f"{n},t{n}|t{n + 1}")
    assert table(content, tags="|", stratify=True)[0].sizes == {"train": 32, "eval": 8}


def test_a_file_that_is_read_twice_gets_one_notice(table, caplog):
    caplog.set_level("INFO", "glassrun")
    table(CLEAN.replace(",", "\t").encode("cp1252"))
    assert caplog.text.count("is not UTF-8") == 1


def test_a_label_that_seldom_repeats_is_a_doubt(table):
    days = [f"{n},2024-01-{n:02}" for n in range(1, 31)]
    with pytest.warns(GlassrunWarning) as warned:
        table("\n".join(["size,sold", *days]))
    assert any("30 classes in 30 examples" in str(one.message) for one in warned)


def test_the_command_reads_a_table_without_pytorch(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    command = [sys.executable, "-X", "importtime", "-m", "glassrun", "datagen", "--problem=table"]
    flags = ["--source=a.csv", "--label=size,rooms", "--data-dir=data"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert "Regression on 'size,rooms', from" in done.stderr and "train: 15" in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
