"""A language model's ids, read from disk."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import glassrun
from glassrun import GlassrunError, Vocabulary
from glassrun._data import split_records
from glassrun._data.info import Dataset
from glassrun._data.text.sources import IGNORED, Windows
from glassrun._tasks.decoding.context import windows
from glassrun._util.files import TEMPORARY_SUFFIX


def corpus(folder, lines):
    rng = np.random.default_rng(lines)
    words = [" ".join(map(str, rng.integers(400, size=rng.integers(9)))) for _ in range(lines)]
    (source := folder / "text.txt").write_text("\n".join(words) + " end")
    options = {"source": source, "eval_source": source, "vocabulary": "words", "shard_bytes": 2000}
    glassrun.datagen("text", folder, **options)
    dataset = Dataset(folder, "text")
    return dataset, Vocabulary.load(dataset.info.assets)


def cached_ids(folder):
    (path,) = folder.glob("text/.glassrun/train*.ids")
    return path


@pytest.mark.parametrize("lines", [1, 5, 300])
def test_windows_are_those_of_the_whole_stream_in_memory(tmp_path, lines):
    dataset, vocabulary = corpus(tmp_path, lines)
    records = dataset.records("train")
    stream = np.concatenate([[vocabulary.eos_id], *(one["targets"] for one in records)])
    period = len(stream) - 1
    for context, training in itertools.product((1, 2, 7, 16, period), (True, False)):
        doubled = [(start, start, start + 2 * context) for start in range(0, period, context)]
        bounds = np.array(doubled if training else list(windows(period, context)))
        source = pickle.loads(pickle.dumps(Windows(records, vocabulary, context, training)))
        assert len(source) == len(bounds)
        for rows in (
            np.random.default_rng(0).permutation(len(bounds)),
            np.arange(len(bounds))[-1:],
        ):
            start, scored, end = bounds[rows].T[..., None]
            places = start + np.arange((end - start).max())
            counted, batch = (scored <= places) & (places < end), source.batch(rows)
            assert np.array_equal(batch["tokens"], stream[places % period])
            targets = np.where(counted, stream[places % period + 1], IGNORED)
            assert np.array_equal(batch["targets"], targets)


def test_training_opens_nothing_that_grows_with_the_corpus(tmp_path, monkeypatch):
    corpus(tmp_path, 300)
    monkeypatch.setattr(split_records, "Records", lambda *given: pytest.fail("It opened records."))
    options = {"model": "lstm_lm", "hparams": "hidden_size=8,max_length=8,batch_size=64"}
    for steps in (2, 4):
        run = glassrun.train(
            run_dir=tmp_path / "run", data_dir=tmp_path, train_steps=steps, **options
        )
    assert run.steps[-1] == 4 and (run.path / "eval" / "00000004.json").is_file()


def test_a_corpus_has_the_same_checksum_unopened_as_opened(tmp_path):
    dataset, _ = corpus(tmp_path, 300)
    paths = dataset.records("train").paths
    assert dataset.records("train").checksum == glassrun.records.Records(paths).checksum


@pytest.mark.parametrize("harm", ["deleted", "cut", "emptied"])
def test_a_lost_or_cut_cache_is_made_again(tmp_path, harm):
    dataset, vocabulary = corpus(tmp_path, 300)
    content = (path := cached_ids(tmp_path)).read_bytes()
    path.unlink()
    if harm != "deleted":
        path.write_bytes(content[:-50] if harm == "cut" else b"")
    path.with_name(f".{path.name}.1-1{TEMPORARY_SUFFIX}").write_bytes(content)
    Windows(dataset.records("train"), vocabulary, 8, True)
    assert path.read_bytes() == content and not list(path.parent.glob(".*"))


def test_changed_files_are_noticed(tmp_path):
    dataset, vocabulary = corpus(tmp_path, 300)
    source = Windows(dataset.records("train"), vocabulary, 8, True)
    with cached_ids(tmp_path).open("r+b") as file:
        file.truncate(100)
    with pytest.raises(GlassrunError, match="was cut or replaced"):
        source.batch(np.array([3, 90]))
    Windows(dataset.records("train"), vocabulary, 8, True)
    Path(dataset.paths("train")[-1]).write_bytes(b"")
    with pytest.raises(GlassrunError, match="Its files have changed"):
        Windows(dataset.records("train"), vocabulary, 8, True)


@pytest.mark.parametrize("unit", ["subwords", "words", "bytes"])
def test_lines_are_encoded_in_batches_as_they_are_singly(unit, monkeypatch):
    monkeypatch.setattr("glassrun._data.text.vocabulary._BATCH_CHARACTERS", 100)
    lines = ["the cat sat", "", " ", "Köln  <EOS> <pad>\t猫", "a dog ran " * 30] * 9
    vocabulary = Vocabulary.build(lines[:3] * 2, unit=unit)
    assert list(vocabulary.encode_lines(iter(lines))) == list(map(vocabulary.encode, lines))
    assert list(vocabulary.encode_lines([])) == []
