"""A step on two processes: a bare DDP loop, the default rule, and a rule on our own all-reduce.

python benchmarks/replicas.py [ROUNDS]
"""

import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import glassrun

PROCESSES, BATCH = 2, 64
MODELS = {"small": (64, 2, 50), "deep": (128, 48, 10), "wide": (1024, 12, 3)}  # Width, depth, steps


def net(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def bare_loop(x, depth):
    model = nn.parallel.DistributedDataParallel(net(x.shape[1], depth))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        for rows in torch.randperm(len(x)).split(BATCH // PROCESSES):
            optimizer.zero_grad()
            model(x[rows]).square().mean().backward()
            optimizer.step()
            yield


def custom_rule(update):
    update.backward()
    update.apply()


def trainer_loop(x, depth, update, run_dir):
    return glassrun.Trainer(
        lambda: net(x.shape[1], depth),
        lambda model, batch: model(batch["x"]).square().mean(),
        glassrun.InputReader({"x": x}, batch_size=BATCH),
        run_dir=run_dir,
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        update=update,
        device="cpu",
    ).iterate()


def seconds_per_step(loop, steps):
    dist.barrier()
    started = time.perf_counter()
    for _ in itertools.islice(loop, steps):
        pass
    return (time.perf_counter() - started) / steps


def one_process(rank, folder, rounds):
    """The loops take turns, so that all meet the same noise."""
    torch.set_num_threads(1)
    logging.getLogger("glassrun").addFilter(lambda record: record.levelno > logging.INFO)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=PROCESSES)
    for name, (width, depth, steps) in MODELS.items():
        x = torch.randn(1024, width, generator=torch.Generator().manual_seed(0))
        loops = [
            bare_loop(x, depth),
            trainer_loop(x, depth, None, folder / f"{name}-default"),
            trainer_loop(x, depth, custom_rule, folder / f"{name}-custom"),
        ]
        times = [[seconds_per_step(loop, steps) for loop in loops] for _ in range(rounds + 1)]
        for loop in reversed(loops):
            loop.close()
        bare, default, custom = (statistics.median(one) for one in zip(*times[1:], strict=True))
        if rank == 0:
            print(
                f"{name}: bare DDP {bare * 1e3:.2f} ms, default rule {default * 1e3:.2f} ms "
                f"({default / bare:.2f}), custom rule {custom * 1e3:.2f} ms ({custom / bare:.2f})"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as temporary:
        arguments = Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 15
        torch.multiprocessing.spawn(one_process, arguments, PROCESSES)
