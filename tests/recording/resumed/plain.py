"""A plain loop that saves at one step, and resumes with all but what it is told to forget."""

import argparse
import itertools
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--forget", nargs="*", default=[])
parser.add_argument("--save-at", type=int, default=16)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--steps", type=int, default=36)
parser.add_argument("--schedule", default="cosine")
parser.add_argument("--data", default="shuffled")
parser.add_argument("--dropout", type=float, default=0.2)
parser.add_argument("--seeds", default="once")
parser.add_argument("--epoch-length", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
options = parser.parse_args()


class Examples(Dataset):
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.inputs[index] + (torch.randn(4) if options.workers else 0)


def batches(epoch):
    shuffler.manual_seed(epoch)
    if options.data == "sliced":
        return iter(Examples.inputs.split(8))
    own = shuffler if options.data == "shuffled" else None
    shuffle = options.data != "sequential"
    return iter(DataLoader(Examples(), 8, shuffle, num_workers=options.workers, generator=own))


def decay(step):
    return 0.95**step


if options.seeds != "never":
    torch.manual_seed(0)
np.random.seed(0)
random.seed(0)
noise, shuffler = np.random.default_rng(0), torch.Generator()
model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(options.dropout), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=5)
saved = torch.load("last.pt", weights_only=False) if Path("last.pt").exists() else {}
saved = {name: value for name, value in saved.items() if name not in options.forget}
step = start = saved.get("step", 0)
scheduler = {
    "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 50),
    "steps": lambda: lr_scheduler.StepLR(optimizer, 20),
    "exponential": lambda: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "lambda": lambda: lr_scheduler.LambdaLR(optimizer, decay),
    "offset": lambda: lr_scheduler.LambdaLR(optimizer, lambda count: decay(count + start)),
    "by-hand": lambda: None,
}[options.schedule]()
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
for name, part in parts.items():
    if part and name in saved:
        part.load_state_dict(saved[name])
noise.bit_generator.state = saved.get("noise", noise.bit_generator.state)
first_epoch, taken = divmod(saved.get("position", 0), options.epoch_length)
count, memory = saved.get("count", 0), saved.get("memory", 0.0)
if "torch" in saved and not taken:
    torch.set_rng_state(saved["torch"])

for epoch in itertools.count(first_epoch):
    if options.seeds in ("each-epoch", "alike"):
        torch.manual_seed(epoch if options.seeds == "each-epoch" else 0)
    source = itertools.islice(batches(epoch), options.epoch_length)
    if taken and "skip" not in options.forget:
        for _ in range(taken):
            next(source)
    if "torch" in saved and taken:
        torch.set_rng_state(saved["torch"])
    taken = 0
    for inputs in source:
        if not scheduler:
            optimizer.param_groups[0]["lr"] = 0.01 * decay(count)
        loss = (model(inputs) - inputs[:, :1] - memory - noise.normal() / 10).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if scheduler:
            scheduler.step()
        step, count, memory = step + 1, count + 1, memory + 0.01
        if step == options.save_at:
            state = {name: part.state_dict() for name, part in parts.items() if part}
            state |= {"step": step, "position": step, "count": count, "memory": memory}
            state |= {"torch": torch.get_rng_state(), "noise": noise.bit_generator.state}
            torch.save(state, "last.pt")
        if step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == options.steps:
            print(loss.item())
            raise SystemExit
