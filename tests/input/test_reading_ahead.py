import itertools

import numpy as np
import pytest

from glassrun import InputReader, Mixture
from glassrun._data.readers import reader
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import Processes
from glassrun.records import Records, RecordWriter


@pytest.fixture
def told(monkeypatch):
    """The values of the records that have been announced."""
    values = set()

    def read_ahead(records, numbers):
        values.update(records.batch(numbers)["n"].tolist())

    monkeypatch.setattr(Records, "read_ahead", read_ahead)
    return values


def counted(path, first):
    with RecordWriter(path) as writer:
        for n in range(first, first + 4000):
            writer.write({"n": n})
    return Records(path)


@pytest.mark.parametrize("kind", ["alone", "mixed", "with arrays", "workers"])
def test_a_process_announces_its_own_records_before_it_reads_them(
    tmp_path, told, monkeypatch, kind
):
    monkeypatch.setattr(reader, "_ROWS_AT_ONCE", 64)  # Or it would read on into the next epoch.
    source = counted(tmp_path / "a", 0)
    if kind != "alone":
        other = {"n": -np.arange(1, 99)} if kind == "with arrays" else counted(tmp_path / "b", 5000)
        source = Mixture({"other": other, "a": source})
    reading = reader.reading_of(InputReader(source, batch_size=4, workers=int(kind == "workers")))

    def values(rank, steps):
        batches = reading.batches_from(reading.plan(0), 7, Processes(rank, 2), CPU)
        return [n for one in itertools.islice(batches, steps) for n in one.data["n"].tolist()]

    values(1, 100)
    heard = set(told)
    assert {n for n in values(1, 128)[80:] if n >= 0} <= heard
    assert not heard & set(values(0, 128))


def test_the_stored_order_is_left_to_the_system(tmp_path, told):
    records = counted(tmp_path / "a", 0)
    list(itertools.islice(InputReader(records, batch_size=4, shuffle=False), 200))
    list(InputReader(records, batch_size=4).once())
    list(records.batches(4, seed=None))
    assert not told
    list(records.batches(64))
    list(records.batches(4))
    assert len(told) > 3000
