"""Times SummaryWriter against torch's and tensorboardX's, from construction to `close()`.

NumPy sorts for the peers' histograms. NPY_DISABLE_CPU_FEATURES=X86_V4 keeps it from AVX-512.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

PEERS = ["torch.utils.tensorboard", *filter(importlib.util.find_spec, ["tensorboardX"])]
OURS = "glassrun.summary"


def seconds_per_call(module, method, value, calls):
    """The best of three, as other work on the machine only ever adds time."""
    writer_class, times = importlib.import_module(module).SummaryWriter, []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            writer = writer_class(folder)
            add = getattr(writer, method)
            for step in range(calls):
                add("train/value", value, step)
            writer.close()
            times.append(time.perf_counter() - start)
    return min(times) / calls


def cases():
    random = np.random.default_rng(0)
    normal = random.standard_normal(1_000_000, np.float32)
    yield "add_scalar", "float", 0.25, 20_000
    yield "add_scalar", "tensor", torch.tensor(0.25), 20_000
    yield "add_histogram", "normal", normal, 20
    yield "add_histogram", "float64", normal.astype(np.float64), 20
    yield "add_histogram", "half zeros", normal.clip(0), 20
    yield (
        "add_histogram",
        "30 decades",
        normal * 10 ** random.uniform(-15, 15, len(normal)).astype(np.float32),
        20,
    )
    yield "add_histogram", "sorted", np.sort(normal), 20
    yield "add_histogram", "constant", np.ones_like(normal), 20
    ramp = np.linspace(0, 0.95, 224, dtype=np.float32)
    noise = random.random((3, 224, 224), np.float32)
    yield "add_image", "224 px, smooth", ramp * ramp[:, None] + noise / 50, 20
    yield "add_image", "224 px, noise", noise, 20
    yield "add_image", "32 px, noise", noise[:, :32, :32], 200


def import_seconds():
    """With compiled bytecode, as after `pip install`: the first round writes it."""
    code = f"import time; t = time.perf_counter(); import {OURS}; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        return min(float(subprocess.check_output(command, env=environment)) for _ in range(5))


def main():
    print(f"microseconds a call: {OURS}, {', '.join(PEERS)}")
    for method, name, value, calls in cases():
        ours, *peers = (seconds_per_call(one, method, value, calls) for one in (OURS, *PEERS))
        times = "".join(f"{seconds * 1e6:11.2f}" for seconds in (ours, *peers))
        print(f"{method:14}{name:16}{times}{min(peers) / ours:8.1f}x", flush=True)
    print(f"import {OURS}: {import_seconds():.3f} s")


if __name__ == "__main__":
    main()
