"""Times read_scalars against TensorBoard's EventAccumulator, on files in the page cache."""

import tempfile
import time
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from glassrun.summary import SummaryWriter, read_scalars

TAGS = [f"train/metric_{number}" for number in range(10)]


def write(folder, points, images=0, new_style=False):
    noise = np.random.default_rng(0).integers(256, size=(3, 256, 256), dtype=np.uint8)
    steps = points // len(TAGS)
    with SummaryWriter(folder) as writer:
        for step in range(steps):
            for tag in TAGS:
                writer.add_scalar(tag, step / 7, step, new_style=new_style)
            if images and step % (steps // images) == 0:
                writer.add_image("samples", noise, step)


def ours(folder):
    return sum(map(len, read_scalars(folder)["."].values()))


def accumulator(folder):
    events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    return sum(len(events.Scalars(tag)) for tag in TAGS)


def points_per_second(read, folder, points, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        found = read(folder)
        times.append(time.perf_counter() - start)
        assert found == points
    return points / min(times)


def main():
    cases = {
        "100,000 points": (100_000, {}),
        "1,000,000 points": (1_000_000, {}),
        "10,000,000 points": (10_000_000, {}),
        "1,000,000 points and 1,000 images": (1_000_000, {"images": 1000}),
        "100,000 points as tensors": (100_000, {"new_style": True}),
    }
    peer = None
    for name, (points, options) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            write(folder, points, **options)
            if peer is None:
                peer = points_per_second(accumulator, folder, points, repeats=2)
                print(f"EventAccumulator, {name}: {peer:,.0f} points a second")
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            rate = points_per_second(ours, folder, points)
            print(f"{name:36}{size / 1e6:6.0f} MB{rate:14,.0f} a second{rate / peer:7.0f}x")


if __name__ == "__main__":
    main()
