"""How a column writes its values: what training settles, and what is refused."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from glassrun import Feature, GlassrunError, TableProblem
from glassrun._data.notation import Notation, Spellings, Typed
from glassrun._data.tables.table import Table


@pytest.fixture
def read(tmp_path, make):
    """A column's values in the file's order, and its notation."""

    def read(cells, name="a", **options):
        rows = [f"{n}\t{cell}\t{n % 2}" for n, cell in enumerate(cells * 3)]
        (tmp_path / "t.tsv").write_text("\n".join([f"n\t{name}\ty", *rows]), "utf-8")
        info, splits = make(TableProblem(source=tmp_path / "t.tsv", **options))
        found = {int(row["n"]): row[name] for split in splits.values() for row in split}
        return [found[n] for n in range(len(cells))], info.notations.get(name)

    return read


@pytest.mark.parametrize(
    ("cells", "numbers", "decimal", "unit"),
    [
        (["950 €", "1.200 €", "12.500 €"], [950, 1200, 12_500], ",", "€"),
        (["$950", "$1,205", "($12)"], [950, 1205, -12], ".", "$"),
        (["950", "1.200", "12.345"], [950, 1200, 12_345], ",", ""),
        (["2", "1.125", "3.375"], [2, 1.125, 3.375], ".", ""),
        (["1.000", "1.250", "0.500"], [1, 1.25, 0.5], ".", ""),
        (["12 kg", "7,5 kg", "1.500 kg"], [12, 7.5, 1500], ",", "kg"),
        (["12%", "0.5 %", "-3%"], [12, 0.5, -3], ".", "%"),
        (["1:00:00", "0 days 00:00:01.5", "2 days, 0:01"], [3600, 1.5, 172_860], "", "s"),
    ],
    ids=str,
)
def test_a_column_shows_its_mark_and_its_unit(read, cells, numbers, decimal, unit):
    found, notation = read(cells)
    assert (found, notation.decimal, notation.unit) == (numbers, decimal, unit)
    assert [*map(notation.read, cells)] == numbers


@pytest.mark.parametrize(("usual", "stray"), [("0,25", "1.5"), ("0.25", "1,5"), ("0.25", "12%")])
def test_the_stray_cell_is_blamed_and_not_the_usual_ones(read, usual, stray):
    with pytest.raises(GlassrunError, match=f"row 5, column .*'{stray}'"):
        read([usual] * 3 + [stray])


def test_amounts_in_several_units_are_never_taken_for_one(read):
    assert read(["3 months", "1 year", "6 months"]) == (["3 months", "1 year", "6 months"], None)
    with pytest.raises(GlassrunError, match="'€4' has the unit '€', and the training data has '.'"):
        read(["$3", "€4", "$5"])
    with pytest.raises(GlassrunError, match="'12 abc' has the unit"):
        read([*map(str, range(20)), "12 abc"])


@pytest.mark.parametrize(
    ("notation", "cell", "cause"),
    [
        (Notation(unit="kg"), "3 lb", "has the unit 'lb'"),
        (Notation(), "12%", "the training data has none"),
        (Notation(unit="%"), "0.12", "may be 0.12% or 12%"),
        (Notation(whole=True), "150.000", "thousands separator"),
        (Notation(), "1,500", "thousands separator"),
        (Notation(is_date=True), "01/02/2024", "day or its month first"),
        (Notation(is_date=True, day_first=False), "13/02/2024", "needs its month first"),
    ],
)
def test_a_cell_that_training_does_not_settle_is_refused(notation, cell, cause):
    with pytest.raises(ValueError, match=cause):
        notation.read(cell)


def test_a_programs_number_has_a_decimal_point_whatever_the_mark():
    assert [*map(Notation(decimal=",").read, ["1.125", Typed("1.125")])] == [1125, 1.125]


NOW = datetime.now(UTC).year


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("a", range(1940, 2000)),
        ("a", range(1950, 2008)),
        ("born", range(NOW - 95, NOW - 80)),
        ("expires", range(NOW - 1, NOW + 9)),
    ],
)
def test_years_of_two_digits_get_their_century(read, name, years):
    found, _ = read([f"3/14/{year % 100:02}" for year in years], name, split_by_time="none")
    assert [datetime.fromtimestamp(one, UTC).year for one in found] == [*years]


def test_the_first_days_of_months_show_their_order(read):
    found, notation = read([f"{month}/1/{year}" for year in (2020, 2021) for month in (2, 3)])
    assert notation.day_first is False and found[0] == pd.Timestamp("2020-02-01").timestamp()


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_duration_in_parquet_is_seconds(tmp_path, make, unit):
    waits = pyarrow.array([timedelta(hours=n) for n in range(9)], pyarrow.duration(unit))
    pyarrow.parquet.write_table(pyarrow.table({"wait": waits}), tmp_path / "t.parquet")
    assert Table(tmp_path / "t.parquet").column("wait", Feature("float32"))[1] == 3600
    splits = make(TableProblem(source=tmp_path / "t.parquet"))[1].values()
    assert sorted(row["wait"] for rows in splits for row in rows) == [*range(0, 9 * 3600, 3600)]


@pytest.mark.parametrize("form", ["%b %Y", "%B-%Y", "%m/%Y", "%Y/%m"])
def test_a_month_is_a_date(read, form):
    months = pd.date_range("2023-11", periods=4, freq="MS")
    assert read([*months.strftime(form)])[0] == [month.timestamp() for month in months]


def test_a_duration_says_nothing_of_the_decimal_mark(tmp_path, make):
    (tmp_path / "t.csv").write_text(
        "km;took\n" + "".join(f"{n}.000;{n}:15:00\n" for n in range(1, 9))
    )
    with pytest.raises(GlassrunError, match="'1.000' may have a decimal mark"):
        make(TableProblem(source=tmp_path / "t.csv"))
    assert make(TableProblem(source=tmp_path / "t.csv", decimal=","))[0].medians["km"] >= 1000


def test_a_neighbour_that_contradicts_training_settles_nothing(tmp_path, make):
    rows = (f"{n}.000;{n},5;{n}/02/2024;13/0{n}/2024\n" for n in range(1, 9))
    (tmp_path / "t.csv").write_text("km;kg;a;b\n" + "".join(rows))
    for row, flag in (("5.000;2.5;;", "decimal"), ("5;2;1/02/2024;01/13/2024", "date_order")):
        (tmp_path / "new.csv").write_text(f"km;kg;a;b\n{row}")
        with pytest.raises(GlassrunError, match=f"Pass .?{flag}"):
            make(TableProblem(source=tmp_path / "t.csv", eval_source=tmp_path / "new.csv"))


def test_a_category_is_found_in_another_spelling():
    known = Spellings(["01234", "3", "NA", "New York", "NICE", "Nice"])
    given = ["1234", "3.0", "", "new  york", "Nice", "NICE", "Oslo", "30"]
    assert [*map(known, given)] == ["01234", "3", "NA", "New York", "Nice", "NICE", "Oslo", "30"]
