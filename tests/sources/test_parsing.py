"""Arrow's way through a table gives what reading each row and cell does."""

import random
import warnings

import numpy as np
import pyarrow

from glassrun import GlassrunError
from glassrun._data.notation import Cell, Notation, kind_of
from glassrun._data.tables import cells, values
from glassrun._data.tables.delimited import Delimited

PLAIN = ["1", "-2.5", "a", "", "é", '"q"', '"x,y"', " b "]
ODD = [' "s,p"', '"two\nlines"', 'a"b', '"a"b', '"a""b"', '"open', "c", "\t", '""', ","]


def read(path):
    with warnings.catch_warnings(action="ignore"):
        try:
            chunks = [*cells.Cells(path, cells.Dialect(keeps_empty_rows=True))]
        except GlassrunError as error:
            return str(error)
    columns = (
        [one.rows.tolist(), *(one.column(k)[0].to_pylist() for k in "abc")] for one in chunks
    )
    return [row for one in columns for row in zip(*one, strict=True)]


def test_rows_and_their_lines_are_the_same_by_blocks_of_any_size(tmp_path, monkeypatch):
    rng, parsed, path = random.Random(0), Delimited._parsed, tmp_path / "t.csv"
    monkeypatch.setattr("glassrun._data.tables.delimited._SAMPLE_LINES", 4)
    by_arrow = []

    def counted(table, block):
        by_arrow.append(chunk := parsed(table, block))
        return chunk

    for _ in range(150):
        cell = lambda: rng.choice(ODD if rng.random() < 0.04 else PLAIN)  # noqa: E731
        lines = [",".join(cell() for _ in "abc") for _ in range(rng.randrange(1, 20))]
        lines.insert(rng.randrange(len(lines)), rng.choice(["", "a,b,c", "1", "4,5,6", "4,5,6"]))
        ending = rng.choice(["\n", "\r\n"])
        path.write_bytes(ending.join(["a,b,c", *["1,2,3"] * 3, *lines]).encode())
        monkeypatch.setattr(Delimited, "_parsed", lambda table, block: None)
        monkeypatch.setattr(cells, "_LETTERS_AT_ONCE", 10_000)
        expected = read(path)
        monkeypatch.setattr(Delimited, "_parsed", counted)
        monkeypatch.setattr(cells, "_LETTERS_AT_ONCE", rng.choice([1, 30, 10_000]))
        assert read(path) == expected, path.read_text()
    assert sum(map(bool, by_arrow)) > len(by_arrow) / 2


def test_a_columns_numbers_are_what_each_cell_alone_would_give():
    rng = random.Random(0)
    for _ in range(600):
        letters = rng.choice(["0123456789.", "001-.", "0129,", "0129.,-", "12.e/ x"])
        texts = ["".join(rng.choices(letters, k=rng.randrange(7))).strip() for _ in range(3)]
        kinds, numbers = values.classified(pyarrow.array(texts, "large_string"))
        assert [*map(Cell, kinds)] == [*map(kind_of, texts)], texts
        for text, number in zip(texts, numbers, strict=True):
            assert np.isnan(number) or number == Notation(decimal=",."["," not in text]).read(text)
