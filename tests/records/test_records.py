import os
import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from glassrun import GlassrunError
from glassrun.records import Records, _index, _stream, _survey


def numbered(start, stop):
    return [{"n": number} for number in range(start, stop)]


def numbers(batches):
    return [number for batch in batches for number in batch["n"].tolist()]


@pytest.fixture
def shards(write, tmp_path):
    for shard, (start, stop) in enumerate([(0, 40), (40, 40), (40, 100)]):
        write(
            numbered(start, stop),
            f"[x]/a-{shard:05}-of-00003",
            compression=[None, "gzip"][shard > 0],
        )
    (tmp_path / "[x]/dataset_info.json").write_text("{}")
    return tmp_path / "[x]"


def test_a_folder_glob_shard_pattern_and_list_name_the_same_records(shards):
    for source in (shards, shards.parent / "*/a-*", shards / "a@3", sorted(shards.glob("a-*"))):
        records = Records(source)
        assert numbers([records.batch(range(len(records)))]) == list(range(100))
    assert records.locate(41) == (str(shards / "a-00002-of-00003"), 1)
    assert records[-1] == {"n": 99}


@pytest.mark.parametrize(
    ("pattern", "message"), [("b*", "No file matches"), ("a@4", "lacks 4"), ("..", "holds no")]
)
def test_a_source_that_names_nothing_is_an_error(shards, pattern, message):
    with pytest.raises(GlassrunError, match=message):
        Records(shards / pattern)


def test_bad_indices_are_refused(shards):
    for indices, error in [([100], IndexError), ([-101], IndexError), ([0.5], TypeError)]:
        with pytest.raises(error):
            Records(shards).batch(indices)


@pytest.mark.parametrize("block", [None, 16])
def test_each_epoch_is_a_new_permutation_and_resumes_exactly(shards, block):
    records = Records(shards)
    order = numbers(records.batches(8, seed=1, epochs=2, shuffle_block=block))
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))
    assert list(range(100)) != order[:100] != order[100:]
    resumed = records.batches(8, seed=1, epochs=None, shuffle_block=block, start=11)
    assert numbers(islice(resumed, 5)) == order[88:128]
    assert (len({number // 16 for number in order[:16]}) == 1) == bool(block)


@pytest.mark.parametrize(("workers", "method"), [(0, None), (3, "fork"), (1, "spawn")])
def test_a_data_loader_sees_each_record_once(shards, workers, method):
    from torch.utils.data import DataLoader

    if method == "fork" and sys.platform != "linux":
        pytest.skip("fork is for Linux")
    records = Records(shards)
    records.batch(range(100))
    loader = DataLoader(records, 16, True, num_workers=workers, multiprocessing_context=method)
    assert sorted(numbers(loader)) == list(range(100))


@pytest.mark.parametrize("mapped_bytes", ["0", "100000"])
def test_threads_share_one_dataset(shards, monkeypatch, mapped_bytes):
    monkeypatch.setenv("GLASSRUN_MAPPED_BYTES", mapped_bytes)
    records = pickle.loads(pickle.dumps(Records(shards)))
    wanted = np.random.default_rng(0).integers(100, size=(200, 32))
    with ThreadPoolExecutor(4) as pool:
        assert numbers(pool.map(records.batch, wanted)) == wanted.ravel().tolist()


def forbid_scans(monkeypatch):
    monkeypatch.setattr(_index, "_build", lambda *_: pytest.fail("The index was not cached."))


def test_the_index_is_small_and_survives_renaming_its_folder(write, tmp_path, monkeypatch):
    features = Records(write(numbered(0, 1000), "old/a")).features
    (tmp_path / "old").rename(tmp_path / "new")
    forbid_scans(monkeypatch)
    assert Records(tmp_path / "new").features == features
    assert (tmp_path / "new/.glassrun/a.index").stat().st_size < 13 * 1000


def test_the_index_is_rebuilt_when_the_file_changes_but_keeps_its_size_and_time(write):
    path = write([{"x": [1]}, {"x": [1, 2, 3]}])
    before = path.stat()
    Records(path)
    os.utime(write([{"x": [1, 2, 3]}, {"x": [1]}]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Records(path).lengths("x").tolist() == [3, 1]


def test_a_damaged_cache_is_rebuilt(shards):
    Records(shards)
    for path in (shards / ".glassrun").iterdir():
        path.write_bytes(path.read_bytes()[:-13])
    assert numbers(Records(shards).batches(50, seed=None)) == list(range(100))


@pytest.mark.skipif(sys.platform == "win32", reason="folders have no modes")
def test_a_read_only_folder_is_indexed_elsewhere(shards, monkeypatch):
    shards.chmod(0o555)
    Records(shards)
    forbid_scans(monkeypatch)
    assert Records(shards)[99] == {"n": 99}
    assert not (shards / ".glassrun").exists()
    shards.chmod(0o755)


def test_processes_may_race_to_build_the_index(write, spawn, tmp_path):
    path = write([{"n": n, "pad": bytes(2000)} for n in range(3000)], compression="gzip")
    code = f"""
from glassrun.records import Records
print(flush=True), input()
print(Records({str(path)!r}).batch(range(3000))["n"].sum())
"""
    racers = [spawn("-c", code, stdin=-1) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate() for racer in racers] == [("4498500\n", "")] * 3
    assert len(list((tmp_path / ".glassrun").iterdir())) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="no ulimit")
def test_more_shards_than_descriptors(write, spawn, tmp_path):
    for shard in range(200):
        write(numbered(2 * shard, 2 * shard + 2), f"{shard:03}")
    code = f"""
import os, resource, numpy
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
from glassrun.records import Records
order = numpy.random.default_rng(0).permutation(400)
for os.environ["GLASSRUN_MAPPED_BYTES"] in ("0", "100000"):
    print((Records({str(tmp_path)!r}).batch(order)["n"] == order).all())
"""
    assert spawn("-c", code).communicate() == ("True\nTrue\n", "")


def test_wide_records_are_surveyed_in_no_more_runs_than_narrow_ones(write, monkeypatch):
    monkeypatch.setattr(_stream, "_PIECE_BYTES", 1000)
    parse, runs = _survey.Survey._add_run, Counter()
    for width in (10, 80):
        monkeypatch.setattr(
            _survey.Survey, "_add_run", lambda *run, key=width: runs.update([key]) or parse(*run)
        )
        rows = [{f"c{at}": row for at in range(width)} for row in range(200)]
        records = Records(write(rows, f"{width}.tfrecord"))
        assert records.batch(range(200))[f"c{width - 1}"].tolist() == list(range(200))
    assert 0 < runs[80] <= runs[10]
