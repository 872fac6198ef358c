import os

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from glassrun import GlassrunError
from glassrun.records import Records, RecordWriter, _index, _remote, read_examples


@pytest.fixture(scope="module")
def s3():
    """Options for moto's S3 server on loopback, which has the bucket `data`."""
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        options = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="data")
        yield options
        server.stop()


def upload(url, numbers, options, compression=None):
    with RecordWriter(url, compression=compression, storage_options=options) as writer:
        for number in numbers:
            writer.write({"n": number, "pad": bytes(100)})


def test_shards_on_s3_read_like_local_ones(s3):
    upload("s3://data/set/a-00000-of-00002", range(50), s3)
    upload("s3://data/set/a-00001-of-00002", range(50, 100), s3, "gzip")
    for source in ("s3://data/set", "s3://data/set/a-*", "s3://data/set/a@2"):
        records = Records(source, storage_options=s3)
        assert records.batch([70, 3, 49, 3])["n"].tolist() == [70, 3, 49, 3]
    assert len(list(read_examples("s3://data/set", storage_options=s3))) == 100
    with pytest.raises(GlassrunError, match="No file matches"):
        Records("s3://data/set/b*", storage_options=s3)


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The files for which an index has been built."""
    built, build = [], _index._build
    monkeypatch.setenv("GLASSRUN_CACHE", str(tmp_path))
    monkeypatch.setattr(_index, "_build", lambda *all: built.append(all[0]) or build(*all))
    return built


def test_a_shard_keeps_its_index_however_it_is_named_until_it_changes(s3, scans):
    for count, numbers in enumerate([[1, 2], [3, 4]], 1):
        upload("s3://data/named/a", numbers, s3)
        for source in ("s3://data/named", "s3://data/named/a", "s3://data/named/*"):
            for spelling in (source, source.replace("s3:", "s3a:")):
                assert Records(spelling, storage_options=s3).batch([0, 1])["n"].tolist() == numbers
        assert len(scans) == count


def test_a_shard_with_a_generation_keeps_its_index_when_only_its_metadata_changes(scans):
    metadata = {"generation": "1", "etag": "a"}

    class Generations(MemoryFileSystem):
        def info(self, path, **options):
            return super().info(path, **options) | metadata

    fsspec.register_implementation("generations", Generations, clobber=True)
    upload("generations://shard", range(3), None)
    for change, count in [({}, 1), ({"etag": "b"}, 1), ({"generation": "2"}, 2)]:
        metadata.update(change)
        assert (len(Records("generations://shard")), len(scans)) == (3, count)


def test_local_and_remote_shards_mix_in_one_batch(s3, tmp_path):
    upload("s3://data/mixed", range(50), s3)
    upload(tmp_path / "near", range(50, 100), None)
    records = Records(["s3://data/mixed", tmp_path / "near"], storage_options=s3)
    for rows in ([70, 3, 99, 49, 3], [5], [60], []):
        assert records.batch(rows)["n"].tolist() == rows


def test_a_changed_object_is_indexed_again_and_a_failed_write_changes_nothing(s3):
    for count in (5, 9):
        upload("s3://data/changes", range(count), s3)
        with pytest.raises(GlassrunError):
            upload("s3://data/changes", [1, object()], s3)
        assert len(Records("s3://data/changes", storage_options=s3)) == count


def test_a_block_shuffle_fetches_each_page_about_once(s3, monkeypatch):
    upload("s3://data/blocks", range(1000), s3)
    records, requests, fetch = Records("s3://data/blocks", storage_options=s3), [], _remote._fetch
    monkeypatch.setattr(_remote, "_PAGE_BYTES", 16384)  # nine pages
    monkeypatch.setattr(_remote, "_fetch", lambda ranges: requests.extend(ranges) or fetch(ranges))
    seen = [n for batch in records.batches(50, shuffle_block=250) for n in batch["n"].tolist()]
    assert sorted(seen) == list(range(1000)) != seen
    assert len(requests) < 25
