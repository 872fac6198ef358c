import gzip
import os
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from glassrun import GlassrunError, GlassrunWarning
from glassrun.records import Records, read_examples, read_records
from glassrun.records._kernel import kernel

PAYLOADS = [b"%04d" % number for number in range(5)]
FRAMED = kernel.frame(PAYLOADS)  # 20 bytes each


def header(length):
    return struct.pack("<QI", length, kernel.masked_crc(struct.pack("<Q", length)))


@pytest.fixture
def file_of(tmp_path):
    def file_of(data):
        (tmp_path / "data.gz").write_bytes(data)
        return tmp_path / "data.gz"

    return file_of


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_compression_is_told_by_content_and_streams_may_be_joined(file_of, pack):
    path = file_of(pack(FRAMED[:33]) + pack(FRAMED[33:]))
    assert list(read_records(path)) == PAYLOADS
    assert [Records(path).raw(number) for number in (3, 0)] == [b"0003", b"0000"]
    assert len(Records(file_of(pack(b"")))) == 0


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_plain_file_may_begin_like_a_compressed_one(file_of, length):
    assert list(read_records(file_of(kernel.frame([bytes(length)])))) == [bytes(length)]


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_records_larger_than_a_read_stay_whole(write, compression):
    payloads = [b"", os.urandom(1000) * 2500, b"x"]
    path = write(payloads, compression=compression)
    assert list(read_records(path)) == payloads
    assert Records(path).raw(1) == payloads[1]


def test_every_cut_names_the_record_and_offset(file_of):
    for size in (size for size in range(len(FRAMED)) if size % 20):
        with pytest.raises(
            GlassrunError, match=f"gz, record {size // 20} at byte {size // 20 * 20}"
        ):
            Records(file_of(FRAMED[:size]))


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_every_cut_of_a_compressed_file_is_noticed_even_in_its_trailer(file_of, pack):
    data = pack(FRAMED)
    for size in range(2, len(data)):
        with pytest.raises(GlassrunError, match=r"record \d at byte \d+: the file ends inside"):
            list(read_records(file_of(data[:size])))


def test_every_changed_byte_is_noticed_and_skipping_costs_one_record(file_of):
    for at in range(len(FRAMED)):
        path = file_of(FRAMED[:at] + bytes([FRAMED[at] ^ 16]) + FRAMED[at + 1 :])
        with pytest.raises(GlassrunError, match=f"record {at // 20} at byte {at // 20 * 20}:"):
            list(read_records(path))
        with pytest.warns(GlassrunWarning, match="Skipped 1 bad record"):
            kept = list(read_records(path, skip_bad=True))
        assert kept == PAYLOADS[: at // 20] + PAYLOADS[at // 20 + 1 :]


def test_skipping_is_counted_and_does_not_outlast_the_call_that_asked(file_of):
    path = file_of(FRAMED[:33] + b"x" + FRAMED[34:-1])
    for _ in range(2):
        with pytest.warns(GlassrunWarning, match="Skipped 2 bad records"):
            records = Records(path, skip_bad=True)
        assert (len(records), records.skipped, records.raw(1)) == (3, 2, b"0002")
    with pytest.raises(GlassrunError, match="record 1 at byte 20"):
        Records(path)


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("data", [b"a,b,c\n1,2,3\n" * 9, bytes(64), gzip.compress(b"a text" * 9)])
def test_another_kind_of_file_is_called_that(file_of, data, skip_bad):
    with pytest.raises(GlassrunError, match="record 0 at byte 0: this is not a TFRecord"):
        Records(file_of(data), skip_bad=skip_bad)


def test_records_of_another_kind_can_be_counted_and_read_raw(write):
    path = write([{"x": 1}, b"\xff"])
    assert (len(Records(path)), Records(path).raw(1)) == (2, b"\xff")
    for read in (lambda: Records(path)[1], lambda: list(read_examples(path))):
        with pytest.raises(GlassrunError, match="record 1 at byte 30: this is neither"):
            read()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [2**64 - 1, 2**30, 2**27])
def test_a_huge_length_takes_no_memory(file_of, pack, length):
    path = file_of(pack(FRAMED + header(length) + b"little"))
    tracemalloc.start()
    with pytest.raises(GlassrunError, match="record 5 at byte 100: .*(limit|ends)"):
        Records(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_the_limits_hold_with_or_without_a_cached_index(write):
    path = write([bytes(1000)] * 10, compression="gzip")
    for _ in range(2):
        with pytest.raises(GlassrunError, match="max_record_bytes"):
            Records(path, max_record_bytes=999)
        with pytest.raises(GlassrunError, match="max_inflated_bytes"):
            Records(path, max_inflated_bytes=5000)
        assert len(Records(path)) == 10


def test_a_mapped_file_cut_while_threads_read_it_is_an_error_and_no_crash(write):
    path = write([{"x": bytes(1000)}] * 300)
    records, scattered = Records(path), range(299, 0, -7)
    records.batch(scattered)

    def read_until_it_fails():
        with pytest.raises(GlassrunError, match="cut or changed"):
            while True:
                records.batch(scattered)

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read_until_it_fails) for _ in range(3)]
        os.truncate(path, 5000)
    assert [reader.result() for reader in readers] == [None] * 3
    assert len(records.batch([3, 0])["x"]) == 2


def test_a_file_cut_while_open_is_an_error_and_no_crash(write):
    path = write([{"x": number} for number in range(100)])
    records = Records(path)
    records.batch(range(100))
    os.truncate(path, 30 * 50 + 7)
    with pytest.raises(GlassrunError, match="record 50 at byte 1500: .*cut or changed"):
        records.batch(range(100))
    assert records[49] == {"x": 49}


def test_a_file_replaced_after_indexing_is_not_read_as_the_old_one(write):
    records = Records(path := write([{"x": 1}]))
    os.utime(write([{"x": 2}]), ns=(0, path.stat().st_mtime_ns + 10**9))
    with pytest.raises(GlassrunError, match="cut or changed"):
        records[0]
