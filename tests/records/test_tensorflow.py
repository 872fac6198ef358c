"""Files cross both ways with real TensorFlow, which runs once, in its own interpreter."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from glassrun.records import Feature, Records, RecordWriter, read_examples, read_records

TENSORFLOW = """
import json, pathlib, sys
import tensorflow as tf

def values(feature):
    kind = feature.WhichOneof("kind")
    found = getattr(feature, kind).value if kind else []
    return [value.hex() if kind == "bytes_list" else value for value in found]

def stored(data):
    record = tf.train.SequenceExample.FromString(data)
    lists = {k: [*map(values, v.feature)] for k, v in record.feature_lists.feature_list.items()}
    return {k: values(v) for k, v in record.context.feature.items() if v.WhichOneof("kind")} | lists

folder, found = pathlib.Path(sys.argv[1]), {}
for path, compression, are_examples in json.load(sys.stdin):
    records = list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator())
    found[path] = [stored(data) if are_examples else data.hex() for data in records]
    if path.startswith(str(folder)):
        fixed = tf.io.FixedLenFeature
        context, lists = tf.io.parse_single_sequence_example(
            records[0],
            {"n": fixed([2], tf.int64), "png": fixed([], tf.string)},
            {"steps": tf.io.FixedLenSequenceFeature([2], tf.float32)},
        )
        parsed = context["n"], tf.io.decode_png(context["png"]), lists["steps"]
        found[path + ".parsed"] = [tensor.numpy().tolist() for tensor in parsed]
        with tf.io.TFRecordWriter(path + ".theirs", compression) as writer:
            for data in records:
                writer.write(tf.train.SequenceExample.FromString(data).SerializeToString())
(folder / "found.json").write_text(json.dumps(found))
"""
FEATURES = {
    "n": Feature("int64", (2,)),
    "text": Feature("bytes", (None,)),
    "raw": Feature("uint8", (2,)),
    "png": Feature("uint8", (1, 2, 3), encoding="image"),
    "steps": Feature("float32", (None, 2), encoding="sequence"),
}
EXAMPLE = {
    "n": [-1, 2**62],
    "text": [b"a\0", b""],
    "raw": [255, 0],
    "png": np.arange(6, dtype=np.uint8).reshape(1, 2, 3),
    "steps": [[0.5, 1.0], [2.0, -3.0]],
}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value.tolist()


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


@pytest.fixture(scope="module")
def crossed(tensorflow_python, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("crossed"), []
    for compression in ("", "GZIP", "ZLIB"):
        with RecordWriter(folder / f"a{compression}", FEATURES, compression=compression) as writer:
            writer.write(EXAMPLE)
        jobs.append([str(folder / f"a{compression}"), compression, True])
    real = Path(os.environ.get("GLASSRUN_TEST_DATA", folder)).resolve() / "tfrecords"
    for one in json.loads((real / "manifest.json").read_text()) if real.is_dir() else ():
        compression = one["compression"].upper().replace("NONE", "")
        jobs.append([str(real / one["file"]), compression, one["examples"]])
    command = [tensorflow_python, "-c", TENSORFLOW, str(folder)]
    done = subprocess.run(command, input=json.dumps(jobs), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_our_files_and_we_read_its_files(crossed, compression):
    folder, found = crossed
    path = str(folder / f"a{compression}")
    assert found[f"{path}.parsed"] == [EXAMPLE["n"], EXAMPLE["png"].tolist(), EXAMPLE["steps"]]
    assert (found[path][0]["text"], found[path][0]["raw"]) == (["6100", ""], ["ff00"])
    (example,) = Records(f"{path}.theirs", FEATURES)
    assert example.pop("text") == EXAMPLE["text"]
    assert all(np.array_equal(example[name], EXAMPLE[name]) for name in example)


def test_other_projects_files_give_tensorflows_values(crossed, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRUN_CACHE", str(tmp_path))
    for one in json.loads((real_data / "tfrecords/manifest.json").read_text()):
        path = str(real_data / "tfrecords" / one["file"])
        expected, records = crossed[1][path], Records(path)
        assert len(records) == len(expected) == one["records"]
        if not one["examples"]:
            assert plain(list(read_records(path))) == expected
            continue
        for ours, theirs in zip(read_examples(path), expected, strict=True):
            assert repr(sorted(plain(ours).items())) == repr(sorted(theirs.items())), path
        for ours, theirs in zip(records, expected, strict=True):
            for name, value in ours.items():
                assert repr(flat(plain(value))) == repr(flat(theirs.get(name, []))), (path, name)
