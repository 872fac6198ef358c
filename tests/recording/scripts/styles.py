"""Ways to write a loop. The arguments name those to run. Nothing is seeded unless SEED is set."""

import copy
import os
import random
import sys

import numpy as np
import torch
from pictures import Points, digest, network
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, IterableDataset

STEPS = 60


def loss_of(model, batch):
    return cross_entropy(model(batch["x"]), batch["labels"])


def without_loader():
    data, model, own = Points(), network(), np.random.default_rng(random.getrandbits(32))
    optimizer, average = torch.optim.Adam(model.parameters()), copy.deepcopy(model)
    step = 0
    while step < STEPS:
        step += 1
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, step / 40)
        rows = torch.from_numpy(own.integers(len(data), size=16))
        output = model(data.x[rows])
        loss = cross_entropy(output, data.y[rows]) + (output - average(data.x[rows])).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                old.lerp_(new, 0.1)
    return model


def accumulating_scaler():
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=7)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(3):
        for number, batch in enumerate(DataLoader(Points(), 16, shuffle=True), 1):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch) / 2
            scaler.scale(loss).backward()
            if number % 2 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return model


def closure():
    model = network().eval()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.05, max_iter=2, history_size=3)
    for batch in DataLoader(Points(16 * STEPS), 16, shuffle=True):

        def evaluate(batch=batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        optimizer.step(evaluate)
    return model


def adversaries():
    maker, judge = nn.Linear(3, 12), nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 1))
    making, judging = (torch.optim.Adam(one.parameters(), 0.01) for one in (maker, judge))
    loader = DataLoader(Points(320), 16, shuffle=True, num_workers=1, persistent_workers=True)
    for _ in range(3):
        for batch in loader:
            fake, ones = maker(torch.randn(len(batch["x"]), 3)), torch.ones(len(batch["x"]), 1)
            judging.zero_grad()
            binary_cross_entropy_with_logits(judge(batch["x"]), ones).backward()
            binary_cross_entropy_with_logits(judge(fake.detach()), 1 - ones).backward()
            judging.step()
            making.zero_grad()
            binary_cross_entropy_with_logits(judge(fake), ones).backward()
            making.step()
    return maker


def stream():
    class Endless(IterableDataset):
        def __iter__(self):
            data = Points()
            while True:
                yield data[random.randrange(len(data))]

    model, batches = network(), iter(DataLoader(Endless(), 16, num_workers=1))
    optimizer, ahead = torch.optim.RMSprop(model.parameters()), next(batches)
    for _ in range(STEPS):
        batch, ahead = ahead, next(batches)
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def compiled():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    fast = torch.compile(model, backend="aot_eager")
    for batch in DataLoader(Points(16 * STEPS), 16, shuffle=True):
        optimizer.zero_grad()
        loss_of(fast, batch).backward()
        optimizer.step()
    return model


def compiled_step():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    @torch.compile(backend="aot_eager")
    def step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    for batch in DataLoader(Points(16 * STEPS), 16, shuffle=True):
        step(batch)
    return model


def accelerated():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.7)
    loader = DataLoader(Points(), 16, shuffle=True)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    return model


for name in sys.argv[1:]:
    for seed in (torch.manual_seed, np.random.seed, random.seed) if "SEED" in os.environ else ():
        seed(0)
    print(name, digest(globals()[name]()))
