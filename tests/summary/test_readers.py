import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import glassrun
from glassrun import GlassrunError, GlassrunWarning
from glassrun.records import RecordWriter, read_records
from glassrun.summary import SummaryWriter, compare_runs, read_events, read_scalars


def by_series(path, **options):
    runs = read_scalars(path, **options)
    return {
        (run, tag): list(zip(series.steps, series.values, strict=True))
        for run in runs
        for tag, series in runs[run].items()
    }


def by_events(path, **options):
    points = {}
    for event in read_events(path, **options):
        if event.kind == "scalar":
            points.setdefault((event.run, event.tag), []).append((event.step, event.value))
    return points


both_readers = pytest.mark.parametrize("read", [by_series, by_events])


def session(folder, value, steps, tags="x", **options):
    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            for tag in tags:
                writer.add_scalar(tag, value, step, walltime=100 + step)
    return max(folder.glob("*tfevents*"))


@both_readers
def test_runs_are_named_by_folder_and_tags_are_filtered(tmp_path, read):
    file = session(tmp_path, 1, [0], ["loss", "a/b", "a/c", "[a]"])
    session(tmp_path / "deep" / "eval", 2, [5], ["loss"])
    assert read(tmp_path, tags="loss") == {(".", "loss"): [(0, 1)], ("deep/eval", "loss"): [(5, 2)]}
    assert [tag for _, tag in read(file, tags=["a/*", "[a]"])] == ["a/b", "a/c", "[a]"]
    assert read(tmp_path, tags="los") == {}
    with pytest.raises(GlassrunError, match="missing does not exist"):
        read(tmp_path / "missing")


@both_readers
def test_a_purge_step_supersedes_every_tag(tmp_path, read):
    session(tmp_path, 1, range(4), "xy")
    session(tmp_path, 2, [3], "x", purge_step=2)
    session(tmp_path, 3, [4], "x", purge_step=4)
    assert read(tmp_path) == {
        (".", "x"): [(0, 1), (1, 1), (3, 2), (4, 3)],
        (".", "y"): [(0, 1), (1, 1)],
    }
    assert [len(points) for points in read(tmp_path, purge=False).values()] == [6, 4]


@both_readers
def test_a_restart_without_a_purge_step_supersedes_the_tags_that_it_logs(tmp_path, read):
    session(tmp_path, 1, [0, 0, 1, 2], "xy")
    session(tmp_path, 2, [1], "x")
    assert read(tmp_path) == {
        (".", "x"): [(0, 1), (0, 1), (1, 2)],
        (".", "y"): [(0, 1), (0, 1), (1, 1), (2, 1)],
    }


@both_readers
def test_a_file_cut_at_any_byte_gives_its_whole_records(tmp_path, read):
    file = session(tmp_path, 1, [1, 2])
    whole = file.read_bytes()
    _, first_end, second_end = np.cumsum([len(record) + 16 for record in read_records(file)])
    for size in range(len(whole) + 1):
        file.write_bytes(whole[:size])
        assert len(read(file).get((".", "x"), [])) == sum(size >= np.array([first_end, second_end]))


@both_readers
@pytest.mark.parametrize(
    ("byte", "kept", "message"), [(20, [2, 3], "That record"), (2, [], "The rest")]
)
def test_damage_is_reported_and_never_read_as_a_value(tmp_path, read, byte, kept, message):
    file = session(tmp_path, 1, [1, 2, 3])
    data, start = bytearray(file.read_bytes()), len(next(read_records(file))) + 16
    data[start + byte] ^= 1
    file.write_bytes(data)
    with pytest.warns(GlassrunWarning, match=f"damaged at byte {start}. {message}"):
        assert [step for step, _ in read(file).get((".", "x"), [])] == kept


@both_readers
def test_a_tensor_is_a_scalar_if_its_tag_was_once_declared_one(tmp_path, read):
    declared = {"metadata": {"plugin_data": {"plugin_name": "scalars"}}}
    with RecordWriter(tmp_path / "old.tfevents") as file:
        for step, tag, metadata in [(0, "x", declared), (1, "x", {}), (2, "other", {})]:
            value = {"tag": tag, "tensor": {"dtype": "DT_INT64", "int64_val": [-7]}, **metadata}
            file.write(Event(step=step, summary={"value": [value]}).SerializeToString())
    assert read(tmp_path) == {(".", "x"): [(0, -7), (1, -7)]}


def test_following_finds_new_events_finished_records_and_new_runs(tmp_path):
    file = session(tmp_path, 1, [1, 2])
    whole = file.read_bytes()
    file.write_bytes(whole[:-5])
    events = read_events(tmp_path, follow=True)
    assert next(events).step == 1
    file.write_bytes(whole)
    session(tmp_path / "eval", 1, [3])
    assert [(event.run, event.step) for event in (next(events), next(events))] == [
        (".", 2),
        ("eval", 3),
    ]


def test_a_dataframe_has_a_row_for_each_point(tmp_path):
    session(tmp_path, 0.5, [1, 2], "xy")
    table = read_scalars(tmp_path).to_dataframe()
    assert list(table) == ["run", "tag", "step", "value", "wall_time"]
    assert table.to_numpy().tolist()[1:3] == [[".", "x", 2, 0.5, 102], [".", "y", 1, 0.5, 101]]
    assert read_scalars(tmp_path, "none").to_dataframe().shape == (0, 5)


def assert_one_of_each_kind(folder):
    found = {event.kind: event.value for event in read_events(folder)}
    assert (found["scalar"], found["text"], found["hparams"]) == (0.5, "é", {"rate": 2})
    assert (found["image"][1:4], found["audio"][:4]) == (b"PNG", b"RIFF")
    histogram = found["histogram"]
    assert (histogram.edges[0], histogram.edges[-1], histogram.counts.sum()) == (1, 3, 3)
    assert len(histogram.edges) == len(histogram.counts) + 1
    assert by_series(folder) == {(".", "x"): [(4, 0.5)]}


def test_every_kind_is_read_from_torchs_writer(tmp_path):
    with TorchWriter(tmp_path) as writer:
        writer.add_scalar("x", 0.5, 4, new_style=True, double_precision=True)
        writer.add_histogram("h", np.array([1, 2, 3]))
        writer.add_image("i", np.zeros((3, 2, 2)))
        writer.add_audio("a", np.zeros(8))
        writer.add_text("t", "é")
        writer.add_hparams({"rate": 2}, {})
    assert_one_of_each_kind(tmp_path)


def test_tensorflow_and_we_read_each_other(tmp_path, tensorflow_python):
    code = """
import sys, tensorflow as tf
from tensorboard.plugins.hparams import api
from glassrun.summary import SummaryWriter
with tf.summary.create_file_writer(sys.argv[1] + "/theirs").as_default(step=4):
    tf.summary.scalar("x", 0.5)
    tf.summary.histogram("h", [1, 2, 3])
    tf.summary.image("i", tf.zeros((1, 2, 2, 3)))
    tf.summary.audio("a", tf.zeros((1, 8, 1)), 8000)
    tf.summary.text("t", "\\u00e9")
    api.hparams({"rate": 2})
    tf.summary.flush()
with SummaryWriter(sys.argv[1] + "/ours") as writer:
    writer.add_scalar("x", tf.constant(2.0**17, tf.bfloat16), tf.Variable(7))
    writer.add_histogram("h", tf.Variable([1.0, 2.0]))
(file,) = tf.io.gfile.glob(sys.argv[1] + "/ours/*")
_, scalar, histogram = tf.compat.v1.train.summary_iterator(file)
assert (scalar.step, scalar.summary.value[0].simple_value) == (7, 2**17)
assert histogram.summary.value[0].histo.sum == 3
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(glassrun.__file__).parent.parent)}
    subprocess.run([tensorflow_python, "-c", code, tmp_path], check=True, env=environment)
    assert_one_of_each_kind(tmp_path / "theirs")


@both_readers
@pytest.mark.parametrize("purge", [True, False])
def test_real_files_give_their_manifests_counts_and_sums(real_data, read, purge):
    for entry in json.loads((real_data / "events/manifest.json").read_text()):
        found = read(real_data / "events" / entry["file"], purge=purge)
        steps, values = (
            np.array([point for tag in found.values() for point in tag]).reshape(-1, 2).T
        )
        figures = len(found), len(steps), steps.sum(), values[np.isfinite(values)].sum()
        names = "scalar_tags", "scalar_points", "step_sum", "finite_value_sum"
        assert figures == pytest.approx([entry[name] for name in names], rel=1e-9), entry["file"]


def test_comparing_keeps_the_hparams_that_differ_and_finds_each_best(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        SummaryWriter(tmp_path / name).add_hparams({"rate": rate, "same": 1}, {})
        with SummaryWriter(tmp_path / name / "eval") as writer:
            for value in (np.nan, 3, 1, 2):
                for tag in ("loss", "accuracy", "regret", "mape"):
                    writer.add_scalar(tag, value)
    runs = compare_runs([tmp_path], minimize="regret")
    assert [run.hparams for run in runs.values()] == [{"rate": 0.1}, {"rate": 0.2}]
    metrics = runs[str(tmp_path / "a")].metrics
    assert {name: (one.best, one.best_step, one.last) for name, one in metrics.items()} == {
        "eval/loss": (1, 2, 2),
        "eval/accuracy": (3, 1, 2),
        "eval/regret": (1, 2, 2),
        "eval/mape": (None, None, 2),
    }
