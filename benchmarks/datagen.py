"""The time of datagen for a long table and for wide ones, beside pandas reading the same file."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import glassrun


def timed(job, *arguments, **options):
    wall, cpu = time.monotonic(), time.process_time()
    job(*arguments, **options)
    return time.monotonic() - wall, time.process_time() - cpu


def main():
    logging.getLogger("glassrun").setLevel("WARNING")
    random = np.random.default_rng(0)
    for rows, columns in ((500, 1000), (500, 2000), (1_000_000, 10)):
        frame = pd.DataFrame(random.normal(size=(rows, columns - 2)).round(4)).add_prefix("x")
        frame["town"] = random.choice(["Oslo", "Rome", "Lima"], rows)
        frame["label"] = random.choice(["yes", "no"], rows)
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(path := Path(folder, "table.csv"), index=False)
            wall, cpu = timed(glassrun.datagen, glassrun.TableProblem(source=path), folder)
            peer = timed(pd.read_csv, path)[1]
        print(
            f"{rows:,} rows of {columns:,} columns: {wall:.1f} s wall, {cpu:.1f} s CPU, "
            f"{cpu / peer:.0f} times pandas.read_csv"
        )


if __name__ == "__main__":
    main()
