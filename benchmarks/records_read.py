"""Shuffled batches of 256: plain `Records.batch` calls against tf.data and the tfrecord package.

Each reader runs in a process of its own, on the same files, and scores its best of several
rounds. glassrun and tf.data check every checksum; tfrecord checks none. Only glassrun shuffles
the whole file: the others shuffle a buffer of 10,000 records.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from glassrun.records import Feature, Records, RecordWriter

BATCH, BUFFER, ROUNDS, SECONDS = 256, 10_000, 4, 0.5
FLOATS, INTEGERS = [f"float_{n}" for n in range(10)], [f"int_{n}" for n in range(10)]
FEATURES = {
    "images": {"image": Feature("uint8", (32, 32, 3)), "label": Feature("int64")},
    "tokens": {"ids": Feature("int64", (None,))},
    "columns": dict.fromkeys(FLOATS, Feature("float32"))
    | dict.fromkeys(INTEGERS, Feature("int64")),
}


def examples(case):
    rng = np.random.default_rng(0)
    for number in range(50_000 if case == "images" else 200_000):
        if case == "images":
            yield {"image": rng.integers(256, size=(32, 32, 3), dtype="u1"), "label": number % 10}
        elif case == "tokens":
            yield {"ids": rng.integers(32_000, size=rng.integers(8, 65))}
        else:
            values = rng.random(10).tolist() + rng.integers(1000, size=10).tolist()
            yield dict(zip(FEATURES[case], values, strict=True))


def with_glassrun(case, path):
    records, rng = Records(path, FEATURES[case]), np.random.default_rng(0)
    while True:
        order = rng.permutation(len(records))
        for first in range(0, len(order) - BATCH + 1, BATCH):
            yield records.batch(order[first : first + BATCH])


def with_tf_data(case, path):
    import tensorflow as tf

    scalar = tf.io.FixedLenFeature
    spec = {
        "images": {"image": scalar([], tf.string), "label": scalar([], tf.int64)},
        "tokens": {"ids": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)},
        "columns": {name: scalar([], one.dtype) for name, one in FEATURES["columns"].items()},
    }[case]

    def parse(serialized):
        batch = tf.io.parse_example(serialized, spec)
        if case == "images":
            batch["image"] = tf.reshape(tf.io.decode_raw(batch["image"], tf.uint8), [-1, 32, 32, 3])
        return batch

    data = tf.data.TFRecordDataset(path).shuffle(BUFFER).repeat().batch(BATCH)
    return iter(data.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE))


def with_tfrecord(case, path):
    from tfrecord import example_loader
    from tfrecord.iterator_utils import shuffle_iterator

    kinds = {"uint8": "byte", "int64": "int", "float32": "float"}
    description = {name: kinds[feature.dtype] for name, feature in FEATURES[case].items()}
    epochs = (row for _ in itertools.count() for row in example_loader(path, None, description))
    rows = shuffle_iterator(epochs, BUFFER)
    while batch := list(itertools.islice(rows, BATCH)):
        if case == "images":
            images = np.frombuffer(b"".join(row["image"] for row in batch), np.uint8)
            yield images.reshape(-1, 32, 32, 3), np.concatenate([row["label"] for row in batch])
        elif case == "tokens":
            padded = np.zeros((BATCH, max(len(row["ids"]) for row in batch)), np.int64)
            for out, row in zip(padded, batch, strict=True):
                out[: len(row["ids"])] = row["ids"]
            yield padded
        else:
            yield {name: np.concatenate([row[name] for row in batch]) for name in description}


def with_glassrun_unmapped(case, path):
    """As data past the limit for mapping is read."""
    os.environ["GLASSRUN_MAPPED_BYTES"] = "0"
    return with_glassrun(case, path)


READERS = {
    "glassrun": with_glassrun,
    "tf.data": with_tf_data,
    "tfrecord": with_tfrecord,
    "glassrun-unmapped": with_glassrun_unmapped,
}


def records_per_second(batches):
    def one_round():
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            next(batches)
            count += BATCH
        return count / (time.perf_counter() - start)

    one_round()  # fills the buffers, and lets tf.data tune itself
    return max(one_round() for _ in range(ROUNDS))


def main():
    # The peers may use every core.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with tempfile.TemporaryDirectory() as folder:
        for case, features in FEATURES.items():
            with RecordWriter(Path(folder, case), features) as writer:
                for example in examples(case):
                    writer.write(example)
        commands = [[sys.executable, __file__, reader, folder] for reader in READERS]
        outputs = [subprocess.check_output(command, env=environment) for command in commands]
    print(f"{'records a second':16}", *(f"{reader:>18}" for reader in READERS))
    for case, *rates in zip(FEATURES, *(map(float, out.split()) for out in outputs), strict=True):
        peers = (f"{rate:10,.0f} ({rates[0] / rate:4.1f}x)" for rate in rates[1:])
        print(f"{case:16} {rates[0]:18,.0f}", *peers)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        for name in FEATURES:
            print(records_per_second(READERS[sys.argv[1]](name, str(Path(sys.argv[2], name)))))
