"""How much each of four processes grows while it trains and saves 1 GB of weights under FSDP2.

python benchmarks/sharding.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import glassrun

PROCESSES, BLOCKS, WIDTH = 4, 64, 2048
WEIGHT_BYTES = BLOCKS * WIDTH * WIDTH * 4


def net(blocks):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(blocks)))


def train(run_dir, blocks, steps):
    glassrun.Trainer(
        lambda: net(blocks),
        lambda model, batch: model(batch["x"]).square().mean(),
        glassrun.InputReader({"x": torch.ones(8, WIDTH)}, batch_size=8),
        run_dir=run_dir,
        steps=steps,
        save_every=2,
        keep=1,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        parallel="fsdp",
        device="cpu",
    ).run()


def memory(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def one_process(folder, steps):
    torch.set_num_threads(1)
    before = memory("VmRSS")
    train(f"{folder}/run", BLOCKS, steps)
    print(json.dumps(memory("VmHWM") - before))


def attempt(folder, steps):
    shared = {
        "GLASSRUN_RENDEZVOUS": Path(folder, f"meeting{steps}").as_uri(),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(PROCESSES),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, folder, str(steps)],
            env={**os.environ, **shared, "RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(PROCESSES)
    ]
    return [json.loads(process.communicate()[0]) for process in processes]


if __name__ == "__main__":
    if sys.argv[1:]:
        one_process(sys.argv[1], int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            for label, steps in (("fresh", 4), ("resumed", 5)):
                growth = attempt(temporary, steps)
                print(
                    f"{label}: the processes grew by {[round(one / 2**20) for one in growth]} MiB, "
                    f"at most {max(growth) / WEIGHT_BYTES:.2f} of the weights' size"
                )
