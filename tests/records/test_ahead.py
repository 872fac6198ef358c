import os
import sys
import threading

import numpy as np
import pytest

from glassrun.records import Records, _ahead, _storage


@pytest.mark.parametrize("rows", [1, 1000, 10_000])
@pytest.mark.parametrize("count", [0, 1, 5, 1000])
def test_announcing_keeps_the_order_and_a_bounded_lead(rows, count):
    told, given = [], []
    for job in _ahead.announced(range(count), rows, told.extend):
        given.append(job)
        assert len(told) <= min(2 * job + 1, job + 129)
        assert job in told or not 64 <= job < count - 64
    assert given == list(range(count))
    assert told == sorted(set(told))


def join_helpers():
    for thread in threading.enumerate():
        if thread.name == "glassrun-ahead":
            thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reads ahead")
@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize("mapped", [0, 1 << 30])
def test_records_that_are_asked_for_come_into_the_cache(write, monkeypatch, room, mapped):
    monkeypatch.setenv("GLASSRUN_MAPPED_BYTES", str(mapped))
    monkeypatch.setattr(_ahead, "_room_in_cache", lambda: room)
    path = write({"n": n, "filler": bytes(20_000)} for n in range(40))
    records = Records(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def waits_for_the_disk(numbers):
        before = _ahead.blocks_from_disk()
        assert records.batch(numbers)["n"].tolist() == numbers.tolist()
        return _ahead.blocks_from_disk() > before

    join_helpers()
    before, even = _ahead.blocks_from_disk(), np.arange(0, 40, 2)
    records.read_ahead(even)
    if _ahead.blocks_from_disk() == before:
        pytest.skip("This folder is not on a disk")
    join_helpers()
    assert not waits_for_the_disk(even)
    assert waits_for_the_disk(even + 1) == (not room)


def test_a_cached_file_starts_no_thread_and_a_lost_one_raises_nothing(write, monkeypatch):
    path = write({"n": n} for n in range(300))
    records = Records(path)
    monkeypatch.setattr(_storage, "_TRUSTED_SECONDS", 0)
    monkeypatch.setattr(_ahead.Errand, "start", None)
    monkeypatch.setattr(_storage, "blocks_from_disk", lambda: 0)
    assert sum(len(batch["n"]) for batch in records.batches(2)) == 300
    _storage._handle.cache_clear()
    path.unlink()
    records.read_ahead([7, 3])
    records.read_ahead([])
