import gzip
import io

import pytest

from glassrun import GlassrunError, read_lines
from glassrun._data.lines import lines_of

LINES = ["größe 語 🙂", "", "one\u2028line\x85still\x0cone\rline", " last "]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_lines_are_the_same_however_the_file_was_saved(tmp_path, encoding, ending, pack):
    for last in ("", ending):
        (tmp_path / "text").write_bytes(pack((ending.join(LINES) + last).encode(encoding)))
        assert list(read_lines(tmp_path / "text")) == LINES


def test_lines_and_characters_may_span_blocks():
    lines = ["語" * 50_000, "x", "🙂" * 40_000]
    assert list(read_lines(io.BytesIO("\r\n".join(lines).encode()))) == lines


@pytest.mark.parametrize(
    ("content", "lines"),
    [(b"", []), (b"\xef\xbb\xbf", []), (b"\n", [""]), (b"a\rb\r", ["a", "b"])],
)
def test_empty_files_and_files_with_only_carriage_returns(content, lines):
    stream = io.BytesIO(content)
    assert list(read_lines(stream)) == lines
    assert not stream.closed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "fïne\n".encode() * 20_000 + b"gr\xf6\xdfe\n",
            "line 20001, is not UTF-8 text: found the byte 0xf6",
        ),
        (b"fine\nfine\n\x00\x00\x00\x00", "line 3, holds a NUL byte"),
        (gzip.compress(b"words\n" * 100)[:-9], "cut gzip"),
    ],
    ids=["latin-1", "binary", "cut"],
)
def test_a_file_that_is_not_text_is_named(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(GlassrunError, match=f"bad.txt.*{message}"):
        list(read_lines(tmp_path / "bad.txt"))


def test_text_that_is_not_utf8_is_read_with_a_notice_or_as_told(tmp_path, caplog):
    caplog.set_level("INFO", "glassrun")
    (tmp_path / "late").write_bytes(b"fine\n" * 100_000 + "größe".encode("cp1252"))
    assert list(read_lines(tmp_path / "late"))[-1] == "größe"
    assert "is read as cp1252" in caplog.text and "encoding" in caplog.text
    assert list(read_lines(io.BytesIO("да".encode("cp1251")), encoding="cp1251")) == ["да"]
    with pytest.raises(GlassrunError, match="Unknown encoding 'zip'"):
        list(read_lines(tmp_path / "late", encoding="zip"))


def test_utf16_without_its_mark_is_named_when_the_mark_is_needed():
    with pytest.raises(GlassrunError, match="line 1, is not UTF-16 text"):
        list(read_lines(io.BytesIO("words\n".encode("utf-16-le")), encoding="utf-16"))


def test_a_line_past_the_limit_is_refused():
    lines = lines_of(io.BytesIO(b"1234\r12345\n"), None, any_ending=True, longest=4)
    assert next(lines) == "1234"
    with pytest.raises(GlassrunError, match="line 2, is past the limit"):
        next(lines)
