"""Time and peak memory at 1 and 10 million records, and with 5,000 shards. For Linux and macOS."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import glassrun
from glassrun.records import Feature, Records, RecordWriter, read_records


class Numbers(glassrun.Problem):
    features = {"n": Feature("int64"), "text": Feature("string")}
    splits = ("train",)

    def __init__(self, count):
        self.count = count

    def generate(self, split):
        return ({"n": number, "text": "x" * 100} for number in range(self.count))


def shuffled_epoch(source, count):
    total = sum(int(batch["n"].sum()) for batch in Records(source).batches(256))
    assert total == count * (count - 1) // 2


def stage(name, folder, count):
    source = folder / "numbers"
    start = time.perf_counter()
    if name == "datagen":
        glassrun.datagen(Numbers(count), folder)
    elif name in ("index", "reopen"):
        assert len(records := Records(source)) == count and records.features
    elif name in ("epoch", "mapped"):  # The same way of reading at both sizes.
        os.environ["GLASSRUN_MAPPED_BYTES"] = str(2**40 if name == "mapped" else 0)
        shuffled_epoch(source, count)
    else:
        assert sum(1 for _ in read_records(source)) == count
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"  {name:8}{seconds:8.2f} s{peak / 1024 ** (1 + (sys.platform == 'darwin')):7.0f} MB")


def run_stages(folder, count, names):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    for name in names:
        if name == "index":
            for cached in folder.glob("numbers/.glassrun/*"):
                cached.unlink()
        subprocess.check_call(
            [sys.executable, __file__, name, folder, str(count)], preexec_fn=few_files
        )


def main():
    for count in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as name:
            print(f"{count:,} records", flush=True)
            run_stages(
                folder := Path(name),
                count,
                ["datagen", "index", "reopen", "epoch", "mapped", "stream"],
            )
            data, index = (
                sum(path.stat().st_size for path in folder.glob(f"numbers/{pattern}"))
                for pattern in ("*.tfrecord", ".glassrun/*")
            )
            print(f"  {data / 2**20:,.0f} MB of data; index: {index / count:.2f} bytes a record")
    with tempfile.TemporaryDirectory() as name:
        print("100,000 records in 5,000 shards, with 256 descriptors", flush=True)
        for shard, numbers in enumerate(np.split(np.arange(100_000), 5000)):
            with RecordWriter(Path(name, "numbers", f"{shard:05}")) as writer:
                for number in numbers:
                    writer.write({"n": number})
        run_stages(Path(name), 100_000, ["index", "reopen", "epoch", "mapped"])


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        stage(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
