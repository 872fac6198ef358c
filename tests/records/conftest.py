import pytest

from glassrun.records import RecordWriter


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("GLASSRUN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def write(tmp_path):
    def write(records, name="data.tfrecord", features=None, **options):
        with RecordWriter(tmp_path / name, features, **options) as writer:
            for record in records:
                writer.write(record)
        return tmp_path / name

    return write
