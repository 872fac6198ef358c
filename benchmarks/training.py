"""What the trainer costs: a step against a bare loop, a save against torch.save, and memory.

python benchmarks/training.py [step] [save] [memory]    # memory takes minutes
"""

import itertools
import logging
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import glassrun

STEPS_PER_ROUND, ROUNDS = 500, 30
X, Y = torch.randn(8192, 64), torch.randint(10, (8192,))


def tiny():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def loss(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["y"])


def trainer(run_dir, model=tiny, **options):
    reader = glassrun.InputReader({"x": X, "y": Y}, batch_size=32)
    return glassrun.Trainer(model, loss, reader, run_dir=run_dir, device="cpu", **options)


def bare_loop():
    model = tiny()
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        for rows in torch.randperm(len(X)).split(32):
            optimizer.zero_grad()
            functional.cross_entropy(model(X[rows]), Y[rows]).backward()
            optimizer.step()
            yield


def seconds(job, *arguments):
    started = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - started


def advance(steps, count):
    for _ in itertools.islice(steps, count):
        pass


def step(folder):
    """The two take turns, so that both meet the same noise."""
    loops = bare_loop(), trainer(folder).iterate()
    rounds = [
        [seconds(advance, loop, STEPS_PER_ROUND) for loop in loops] for _ in range(ROUNDS + 1)
    ]
    loops[1].close()
    bare, ours = (
        statistics.median(times) / STEPS_PER_ROUND for times in zip(*rounds[1:], strict=True)
    )
    ratio = statistics.median(ours / bare for bare, ours in rounds[1:])
    print(f"step: {ours * 1e6:.0f} us, bare loop {bare * 1e6:.0f} us, ratio {ratio:.2f}")


def save(folder):
    """100M weights under AdamW. The stall is what a save adds to the gap between two steps."""

    def large():
        return nn.Sequential(nn.Linear(64, 5000), *(nn.Linear(5000, 5000) for _ in range(4)))

    marks, optimizers, stalls = [], [], []

    def optimizer(model):
        optimizers.append(torch.optim.AdamW(model.parameters(), fused=True))
        model.register_forward_pre_hook(lambda *_: marks.append(time.perf_counter()))
        return optimizers[0]

    steps = trainer(folder / "run", large, optimizer=optimizer, save_every=4, keep=1).iterate()
    for _ in range(4):
        advance(steps, 3)
        last = next(steps)
        # Real saves are minutes apart, so each finds the background work before it finished.
        time.sleep(3)
        while last.number > 4 and glassrun.Run(folder / "run").steps != [last.number - 4]:
            time.sleep(0.1)
        marks.clear()
        resumed = time.perf_counter()
        steps = itertools.chain([next(steps)], steps)
        stalls.append(marks[0] - resumed)
    state = {"model": last.model.state_dict(), "optimizer": optimizers[0].state_dict()}
    while glassrun.Run(folder / "run").steps != [last.number]:
        time.sleep(0.1)
    peer = statistics.median(seconds(torch.save, state, folder / f"{n}.pt") for n in range(3))
    later = statistics.median(stalls[1:])
    print(
        f"save: stalls {later:.3f} s (the first {stalls[0]:.3f} s), torch.save {peer:.3f} s, "
        f"ratio {later / peer:.2f} (the first {stalls[0] / peer:.2f})"
    )


def memory(folder):
    """A million steps, then the time to resume from there and from step 10."""
    peaks = [
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / (2**20 if sys.platform == "darwin" else 2**10)
        for step in trainer(folder / "long", steps=1_000_000).iterate()
        if step.number % 100_000 == 0
    ]
    print(f"memory: peak {peaks[0]:.1f} MB at step 100,000, {peaks[-1]:.1f} MB at 1,000,000")
    trainer(folder / "short", steps=10).run()
    for name in ("short", "long"):
        times = [seconds(next, trainer(folder / name).iterate()) for _ in range(5)]
        print(f"resume and one step, the {name} run: {statistics.median(times) * 1e3:.0f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("glassrun").addFilter(lambda record: record.levelno > logging.INFO)
    jobs = {"step": step, "save": save, "memory": memory}
    for name in sys.argv[1:] or ["step", "save"]:
        with tempfile.TemporaryDirectory() as temporary:
            jobs[name](Path(temporary))
