import os
import random

import numpy as np
import pytest
from records.wire import NAMES, mutate, parsed, random_record

from glassrun.records import _fallback

compiled = pytest.importorskip("glassrun.records._compiled")


@pytest.mark.parametrize("kernel", [compiled, _fallback])
def test_the_checksum_has_its_published_value(kernel):
    assert kernel.masked_crc(b"123456789") == 0xC78AB0E5


def test_checksums_and_frames_agree_at_every_size():
    data = random.Random(0).randbytes(5000)
    payloads = [data[size % 7 :][:size] for size in [*range(70), *range(70, 4900, 191), 768, 1536]]
    framed = compiled.frame(payloads)
    assert framed == _fallback.frame(payloads)
    assert compiled.scan(framed).tolist() == _fallback.scan(framed).tolist()
    assert compiled.scan(framed)[-1] == len(framed)


@pytest.mark.parametrize("seed", range(4))
def test_every_encoding_parses_as_protobuf_parses_it(seed):
    rng = random.Random(seed)
    for _ in range(30):
        payloads = [random_record(rng) for _ in range(8)]
        framed = compiled.frame(payloads)
        for names in (None, tuple(NAMES[:3])):
            expected = parsed(_fallback, framed, payloads, names)
            assert not isinstance(expected, int)
            assert parsed(compiled, framed, payloads, names) == expected


def test_mutated_records_are_read_or_refused_as_protobuf_does():
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        payloads = [mutate(rng, random_record(rng))]
        framed = compiled.frame(payloads)
        expected = parsed(_fallback, framed, payloads)
        assert parsed(compiled, framed, payloads) == expected
        refused += expected == 0
    assert 100 < refused < 990


def test_varints_and_padding_agree():
    values = np.array([0, 127, 128, -1, 2**63 - 1, -(2**63)])
    assert compiled.pack_varints(values) == _fallback.pack_varints(values)
    counts = np.array([2, 0, 4])
    assert compiled.pad(values, counts, 5).tolist() == _fallback.pad(values, counts, 5).tolist()


@pytest.mark.parametrize("bounds", [[0, 99], [-16, 0], [0, 8], [2**63 - 1, 0]])
def test_bounds_outside_the_buffer_are_refused(bounds):
    for function in (compiled.parse, compiled.first_damaged):
        with pytest.raises(ValueError, match="outside"):
            function(compiled.frame([b""]), np.array(bounds))


def test_without_the_kernel_values_are_the_same_and_it_says_so_once(write, spawn):
    path = write([{"x": [n] * n, "s": "é"} for n in range(1, 4)], compression="gzip")
    code = f"""
import sys
sys.modules["glassrun.records._compiled"] = None
from glassrun.records import Records
print(Records({str(path)!r}).batch([2, 0])["x"].tolist(), "torch" in sys.modules)
"""
    out, err = spawn("-c", code, env=os.environ).communicate()
    assert out == "[[3, 3, 3], [1, 0, 0]] False\n"
    assert err.count("slower") == 1


@pytest.mark.parametrize("kernel", [compiled, _fallback])
@pytest.mark.parametrize("shape", [(), (0,), (3, 200)])
def test_rows_are_taken_as_if_their_arrays_were_one(kernel, shape):
    rng = np.random.default_rng(0)
    arrays = [rng.random((size, *shape)).astype("f2") for size in (3, 1, 0, 7, 2)]
    for count in range(1, 6):
        rows, whole = kernel.Rows(arrays[:count]), np.concatenate(arrays[:count])
        for numbers in (rng.integers(len(whole), size=90)[::2], np.arange(0)):
            np.testing.assert_array_equal(rows.take(numbers), whole[numbers], strict=True)
        for outside in (-1, len(whole)):
            with pytest.raises(IndexError):
                rows.take(np.array([0, outside]))
