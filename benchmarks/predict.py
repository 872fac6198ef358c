"""The time of `glassrun predict` for each format, and its memory as the input grows. Needs Linux.

The peer is three times the model's own time, plus pandas reading the CSV and writing the results.
Imports are left out on both sides.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from glassrun import Feature, Run
from glassrun.records import RecordWriter

SIZES = (250_000, 1_000_000)
BLOCK = 1000
# A child's ru_maxrss starts from its parent's, and VmHWM does not.
MEASURED = """
import re, sys, time
import pyarrow.compute, pyarrow.csv, glassrun._serving.predict.results
from glassrun._cli.main import main
start = time.process_time()
try:
    main(sys.argv[1:])
finally:
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(int(peak) * 1024 / 1e6, time.process_time() - start)
"""


def glassrun(*arguments: object) -> tuple[float, ...]:
    """The command's peak megabytes and its seconds of CPU."""
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return tuple(map(float, done.stdout.split()[-2:]))


def write_inputs(folder: Path, rows: int) -> list[Path]:
    """One block of random rows, repeated."""
    random, times = np.random.default_rng(0), rows // BLOCK
    columns = {name: random.normal(size=BLOCK).round(3) for name in "abcde"}
    columns["town"] = random.choice(["Oslo", "Rome", "Lima"], BLOCK)
    columns["label"] = np.where(columns["a"] > 0, "yes", "no")
    block = list(zip(*(values.tolist() for values in columns.values()), strict=True))
    table, arrays, records = (folder / f"{rows}.{end}" for end in ("csv", "npz", "tfrecord"))
    lines = "".join(",".join(map(str, row)) + "\n" for row in block)
    table.write_text(",".join(columns) + "\n" + lines * times)
    np.savez(arrays, **{name: np.tile(values, times) for name, values in columns.items()})
    features = {name: Feature("float32" if len(name) == 1 else "string") for name in columns}
    with RecordWriter(records, features) as writer:
        for row in block:
            writer.write(dict(zip(columns, row, strict=True)))
    records.write_bytes(records.read_bytes() * times)
    return [table, arrays, records]


def timed(job, *arguments, **options):
    start = time.process_time()
    job(*arguments, **options)
    return time.process_time() - start


def peer_seconds(run: Path, table: Path, results: Path) -> tuple[float, float]:
    model, rows = Run(run).load(), torch.zeros(SIZES[1], 6).normal_().abs().clamp(max=2).floor()
    with torch.no_grad():
        own = timed(lambda: [model(batch) for batch in rows.split(256)])
    frame = pd.read_csv(
        results, dtype={"probability": "f4", "probability.no": "f4", "probability.yes": "f4"}
    )
    return own, timed(pd.read_csv, table) + timed(frame.to_csv, results, index=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data, run = ("--problem=table", f"--data-dir={folder}"), f"--run-dir={folder / 'run'}"
        glassrun("datagen", *data, "--source", write_inputs(folder, BLOCK)[0])
        glassrun("train", *data, run, "--model=mlp", "--train-steps=20")
        output = folder / "results.csv"
        for paths in zip(*(write_inputs(folder, rows) for rows in SIZES), strict=True):
            (few, _), (many, seconds) = (
                glassrun("predict", run, "--input", path, "--output", output) for path in paths
            )
            assert output.read_bytes().count(b"\n") == SIZES[1] + 1
            model, pandas = peer_seconds(folder / "run", paths[1].with_suffix(".csv"), output)
            print(
                f"{paths[0].suffix:10} {few:.0f} MB for {SIZES[0]:,} rows, {many:.0f} MB for "
                f"{SIZES[1]:,} ({many / few:.2f}x), in {seconds:.1f} s of CPU. The model takes "
                f"{model:.1f} s and pandas {pandas:.1f} s: "
                f"{seconds / (3 * model + pandas):.2f} of the peer",
                flush=True,
            )


if __name__ == "__main__":
    main()
