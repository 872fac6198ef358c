import pickle

import pytest

from glassrun import Feature, Problem, datagen
from glassrun._data.several import Datasets
from glassrun.records import Records

USES = {
    "features": lambda records: records.features,
    "batch": lambda records: records.batch([0, -1])["x"].tolist(),
    "batches": lambda records: [one["x"].tolist() for one in records.batches(4)],
    "read_ahead": lambda records: records.read_ahead([0, 5]),
    "raw": lambda records: records.raw(4),
    "lengths": lambda records: records.lengths("x").tolist(),
    "locate": lambda records: records.locate(4),
}


class First(Problem):
    features = {"x": Feature("int64", (None,))}
    splits = ("train",)

    def generate(self, split):
        return ({"x": [7] * length} for length in range(1, 4))


class Second(First):
    pass


@pytest.fixture
def lazy(tmp_path):
    datagen([First(), Second()], tmp_path)
    return Datasets(tmp_path, ["first", "second"]).records("train")


def test_unopened_records_do_all_that_records_do(lazy):
    assert USES.keys() == {name for name in vars(Records) if not name.startswith("_")}
    plain = Records(lazy.paths, lazy.features)
    for use in USES.values():
        assert use(pickle.loads(pickle.dumps(lazy))) == use(plain)
    assert (len(lazy), lazy.skipped, lazy.checksum) == (6, 0, plain.checksum)


def test_each_example_holds_its_problems_number(lazy):
    assert [example["problem"] for example in lazy] == [0, 0, 0, 1, 1, 1]
    assert lazy.batch([0, -1])["problem"].tolist() == [0, 1]
