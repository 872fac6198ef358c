import pytest

import glassrun
from glassrun._data.info import Dataset


@pytest.fixture
def make(tmp_path):
    """Run datagen, and return what it knows of the data and the examples of each split."""

    def make(problem):
        splits = glassrun.datagen(problem, tmp_path / "out", force=True)
        return Dataset(tmp_path / "out", problem.name).info, splits

    return make
