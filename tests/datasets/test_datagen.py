import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import glassrun
from glassrun import Classification, Feature, GlassrunError, Problem, datagen
from glassrun._data.info import Dataset


@dataclass
class Numbers(Problem):
    count: int = 50
    label: int = 1
    width: int = 2

    features = {"x": Feature("float32", (2,)), "y": Feature("int64")}
    kind = Classification("x", "y", 3)

    def generate(self, split):
        for number in range(self.count):
            x = [number + 1000 * (split == "eval"), 7, 7][: self.width if number == 4 else 2]
            yield {"x": x, "y": self.label if number == 4 else 0}


def written_at(folder):
    return (folder / "dataset.json").stat().st_ino, (folder / "dataset.json").stat().st_mtime_ns


def test_shards_hold_every_example_in_order(tmp_path):
    data = datagen(Numbers(), tmp_path, shard_bytes=500)
    assert len(data["train"].paths) > 2
    assert data["train"].batch(range(50))["x"][:, 0].tolist() == list(range(50))


class Slow(Numbers):
    def prepare(self, assets):
        time.sleep(0.2)


def test_data_that_took_longer_than_its_locks_renewal_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("glassrun._util.locks.RENEWAL_SECONDS", 0.02)
    datagen(Slow(), tmp_path)
    assert Dataset(tmp_path, "slow").manifest["sources"] == []


def test_tensorflow_reads_the_shards(tmp_path, tensorflow_python):
    paths = datagen(Numbers(), tmp_path, shard_bytes=500)["train"].paths
    script = """if True:
        import sys, tensorflow as tf
        spec = {"x": tf.io.FixedLenFeature([2], tf.float32)}
        (records,) = tf.data.TFRecordDataset(sys.argv[1:]).batch(99)
        print(tf.io.parse_example(records, spec)["x"].numpy().tolist())"""
    printed = subprocess.check_output([tensorflow_python, "-c", script, *map(str, paths)])
    assert json.loads(printed) == [[number, 7] for number in range(50)]


def test_normalisation_comes_from_the_training_split_alone(tmp_path):
    datagen(Numbers(), tmp_path)
    info = Dataset(tmp_path, "numbers").info
    assert info.mean == pytest.approx((24.5, 7))
    assert info.std == pytest.approx((np.arange(50).std(), 1))


def test_categories_become_one_hot_and_gaps_the_mean(tmp_path):
    class Towns(Problem):
        features = {"town": Feature("string"), "age": Feature("float32")}
        kind = glassrun.Unlabelled(("town", "age"), categories={"town": ("Ayr", "Rye")})

        def generate(self, split):
            for town, age in (("Rye", 10), ("Ayr", 30), ("Ely", np.nan)):
                yield {"town": town, "age": age}

    batch = datagen(Towns(), tmp_path)["train"].batch(range(3))
    layer = glassrun.Standardize(Dataset(tmp_path, "towns").info)
    standard = layer(torch.tensor(Towns.kind.model_input(batch)))
    assert standard.tolist() == [[-1, 0, 1], [1, 1, 0], [0, 0, 0]]


def test_finished_data_is_redone_only_when_its_options_change(tmp_path):
    datagen(Numbers(), tmp_path)
    first = written_at(tmp_path / "numbers")
    datagen(Numbers(), tmp_path)
    assert written_at(tmp_path / "numbers") == first
    assert len(datagen(Numbers(count=9), tmp_path)["train"]) == 9


def test_data_is_redone_when_the_code_or_a_file_that_it_read_changes(tmp_path, monkeypatch):
    def first_value(scale):
        scope = {"glassrun": glassrun, "np": np}
        source = f"""class Loaded(glassrun.Problem):
            features = {{"x": glassrun.Feature("float32")}}
            def generate(self, split):
                yield {{"x": np.load("raw.npy")[0] * {scale}}}"""
        exec(source, scope)
        return datagen(scope["Loaded"](), "data")["train"][0]["x"]

    monkeypatch.chdir(tmp_path)
    np.save("raw.npy", [1.0])
    assert (first_value(1), first_value(2)) == (1, 2)
    np.save("raw.npy", [5.0, 0])
    assert first_value(2) == 10
    Path("raw.npy").unlink()
    assert first_value(2) == 10


def test_data_is_redone_for_a_new_file_or_value_and_not_for_a_counter(tmp_path):
    extra = []

    class Listed(Problem):
        features = {"x": Feature("int64")}
        splits = ("train",)
        calls = 0

        def generate(self, split):
            Listed.calls += 1
            for text in [*(path.read_text() for path in tmp_path.glob("*.txt")), *extra]:
                yield {"x": int(text)}

    def count():
        return len(datagen(Listed(), tmp_path / "data")["train"]), Listed.calls

    (tmp_path / "a.txt").write_text("1")
    assert count() == (1, 1)
    (tmp_path / "notes.md").write_text("no source")
    assert count() == (1, 1)
    (tmp_path / "b.txt").write_text("2")
    assert count() == (2, 2)
    extra.append("3")
    assert count() == (3, 3)


def test_a_lost_shard_is_made_again(tmp_path):
    Path(datagen(Numbers(), tmp_path)["train"].paths[0]).unlink()
    assert len(datagen(Numbers(), tmp_path)["train"]) == 50


def test_a_killed_datagen_does_not_look_finished(tmp_path, spawn):
    script = f"""if True:
        import os, glassrun
        class Numbers(glassrun.Problem):
            features = {{"x": glassrun.Feature("float32")}}
            def generate(self, split):
                yield {{"x": 1.0}}
                if split == "eval":
                    os._exit(9)
        glassrun.datagen(Numbers(), {str(tmp_path)!r})"""
    assert spawn("-c", script).wait() == 9
    with pytest.raises(GlassrunError, match=r"glassrun.datagen\(.numbers"):
        Dataset(tmp_path, "numbers")
    assert len(datagen(Numbers(), tmp_path)["eval"]) == 50
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Numbers(width=3), r"Example 4 of the split 'train'.*'x'"),
        (Numbers(label=3), r"Example 4 .*'y' = 3.*0 to 2"),
        (Numbers(count=0), "no examples"),
    ],
)
def test_a_bad_example_is_named_and_the_old_data_survives(tmp_path, problem, message):
    datagen(Numbers(), tmp_path)
    with pytest.raises(GlassrunError, match=message):
        datagen(problem, tmp_path)
    assert len(Dataset(tmp_path, "numbers").records("train")) == 50


@pytest.mark.parametrize("after_datagen", [False, True])
def test_other_peoples_files_are_never_replaced(tmp_path, after_datagen):
    if after_datagen:
        datagen(Numbers(count=5), tmp_path)
    (tmp_path / "numbers").mkdir(exist_ok=True)
    (tmp_path / "numbers/thesis.tex").write_text("years of work")
    with pytest.raises(GlassrunError, match="thesis.tex"):
        datagen(Numbers(), tmp_path)
    assert (tmp_path / "numbers/thesis.tex").read_text() == "years of work"
