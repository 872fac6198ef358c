import numpy as np
import pytest
import torch
import toys
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import glassrun
from glassrun import Feature, Mixture
from glassrun._data.readers.sampling import rows_digest
from glassrun._data.readers.sources import as_source
from glassrun._data.split_records import Part, SplitRecords
from glassrun._util.order import permute
from glassrun.records import Records, RecordWriter

ROWS = 5000
UNSAMPLED = int(permute(0, ROWS, ROWS - 1)[0])


class Labelled:
    def __init__(self, values, folder):
        self.labels = values.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index]


def tensors(values, folder):
    return TensorDataset(torch.tensor(values))


def records(values, folder):
    with RecordWriter(folder, {"x": Feature("int64")}) as writer:
        for value in values:
            writer.write({"x": value})
    return Records(folder)


def unopened_split(values, folder):
    whole = records(values, folder)
    return SplitRecords([Part(folder, "train", whole.paths, len(whole))], whole.features)


@pytest.mark.parametrize(
    "source",
    [
        lambda values, folder: as_source({"x": values}),
        lambda values, folder: Subset(ConcatDataset([tensors(values, folder)]), range(ROWS)),
        lambda values, folder: Mixture({"a": {"x": np.arange(3)}, "b": {"x": values}}),
        *(tensors, Labelled, records, unopened_split),
    ],
)
def test_an_edit_to_any_row_changes_the_digest(tmp_path, source):
    values = np.arange(ROWS)
    first = rows_digest(source(values, tmp_path / "first"))
    assert rows_digest(source(values.copy(), tmp_path / "copy"), first) == first
    values[UNSAMPLED] += 1
    assert rows_digest(source(values, tmp_path / "edited"), first) != first


def test_a_cache_that_has_filled_is_no_edit():
    source = Labelled(np.arange(ROWS), None)
    first = rows_digest(source)
    source.cache = {index: np.ones(3) for index in range(100)}
    assert rows_digest(source, first) == first


def test_a_digest_of_an_earlier_format_is_compared_as_it_was_made():
    source = tensors(np.arange(ROWS), None)
    earlier = rows_digest(source).rpartition(":")[0]
    assert rows_digest(source, earlier) == earlier


def test_the_digest_leaves_a_dataset_as_it_was_and_ignores_its_generators():
    class Noisy(Labelled):
        def __getitem__(self, index):
            self.late = getattr(self, "late", None) or np.random.default_rng()
            return self.late.random()

    first = rows_digest(source := Noisy(np.arange(9), None))
    assert not hasattr(source, "late") and rows_digest(source, first) == first


@pytest.mark.parametrize("mixed", [False, True])
def test_a_resume_refuses_an_edit_to_an_array_that_no_sample_covers(tmp_path, monkeypatch, mixed):
    monkeypatch.setattr("glassrun._data.readers.reader._HASHED_BYTES", 0)
    monkeypatch.setattr("glassrun._data.readers.mixture._HASHED_BYTES", 0)
    points = toys.points(ROWS)

    def trainer(steps):
        source = glassrun.Mixture({"a": toys.points(), "b": points}) if mixed else points
        return toys.trainer(tmp_path, data=glassrun.InputReader(source, batch_size=8), steps=steps)

    trainer(2).run()
    trainer(3).run()
    points["x"][UNSAMPLED, 0] += 1
    with pytest.raises(glassrun.GlassrunError, match="the data holds other rows"):
        trainer(4).run()
