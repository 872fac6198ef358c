"""Draws combinations of features and a way to stop, and checks that resumes and replays are exact.

python tests/combinations.py CASES [PROCESSES] [FIRST_SEED]
"""

import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import toys
from ranks import on_processes
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils import data

import glassrun
from glassrun import every
from glassrun._runs.tensor_files import pack, read_tree

STEPS = 12
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.7),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.1
    ),
}
CHOICES = {
    "ema": [None, 0.8],
    "thaw": [None, "flags", "group"],
    "refreeze": [False, True],
    "scheduler": [None, *SCHEDULERS],
    "warmup": [False, True],
    "steer": [False, True],
    "update": [None, "sam", "alternating"],
    "precision": ["float32", "float16", "bfloat16"],
    "microbatches": [1, 3],
    "recompute": [False, False, True],
    "clip_norm": [None, 0.5],
    "data": ["reader", "stream", "loader", "loader"],
    "sampler": ["shuffled", "weighted", "own", "distributed"],
    "workers": [0, 0, 2],
    "generators": [False, True],
    "save_frozen": [True, False],
    "skips": [False, False, True],
    "parallel": ["ddp", "ddp", "fsdp"],
    "stop": ["break", "signal", "hook", "loss", "evaluation"],
}


def draw(seed):
    rng = random.Random(seed)
    case = {name: rng.choice(values) for name, values in CHOICES.items()}
    return case | {"at": rng.randint(2, STEPS), "when": rng.randint(1, STEPS - 3)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        stem = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
        body = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.blocks = nn.Sequential(stem, body, nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.head(self.blocks(x)) * min(1, (1 + self.calls) / 8)


class Stream:
    """Each process has its own rows, in batches of any size, and an epoch of its own length."""

    def __init__(self, rank):
        self.rank, self.epoch, self.position = rank, 0, 0

    def __iter__(self):
        while self.position < 5 - self.rank:
            self.position += 1
            seed = 100 * self.epoch + 10 * self.position + self.rank
            yield toys.points(9 + seed % 7, seed)
        self.position = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Augmented(data.Dataset):
    def __init__(self, has_generator):
        self.points = toys.points(75)
        self.generator = np.random.default_rng(0) if has_generator else np.random

    def __len__(self):
        return 75

    def __getitem__(self, index):
        noise = 0.1 * (torch.randn(4) + self.generator.normal() + random.random())
        return {"x": torch.tensor(self.points["x"][index]) + noise, "y": self.points["y"][index]}


class OwnOrder(data.Sampler):
    """Each epoch's order follows from the one before."""

    def __init__(self):
        self.order, self.generator = list(range(72)), random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order.copy())


def loader(case, rank, processes):
    rows, size = Augmented(case["generators"]), 18
    samplers = {
        "shuffled": data.RandomSampler(rows, generator=torch.Generator().manual_seed(0)),
        "weighted": data.WeightedRandomSampler(range(1, 76), 60),
        "own": OwnOrder(),
        "distributed": data.DistributedSampler(rows, processes, rank),
    }
    size //= processes if case["sampler"] == "distributed" else 1
    options = {"sampler": samplers[case["sampler"]], "num_workers": case["workers"]}
    return data.DataLoader(rows, size, drop_last=True, **options)


def sam(update):
    update.backward()
    weights = [weight for weight in update.model.parameters() if weight.grad is not None]
    nudges = [0.05 * weight.grad.sign() for weight in weights]
    with torch.no_grad():
        for weight, nudge in zip(weights, nudges, strict=True):
            weight.add_(nudge)
    update.backward()
    with torch.no_grad():
        for weight, nudge in zip(weights, nudges, strict=True):
            weight.sub_(nudge)
    update.apply()


class PlantedError(Exception):
    pass


@dataclass
class Program:
    case: dict
    rank: int
    stops: bool
    processes: int = 1

    def __post_init__(self):
        self.of_loss, self.of_hook = np.random.default_rng(1), torch.Generator().manual_seed(2)

    def is_due(self, how):
        return self.stops and (self.case["stop"], self.case["at"]) == (how, glassrun.step_number())

    def optimizers(self, model):
        blocks = model.blocks if self.case["thaw"] == "flags" else model.blocks[1]
        return {
            "body": torch.optim.AdamW(blocks.parameters(), 0.02),
            "head": torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9),
        }

    def first_loss(self, model, batch):
        return functional.cross_entropy(model(batch["x"]), batch["y"])

    def loss(self, model, batch):
        value = self.first_loss(model, batch) * (1 + 1 / glassrun.step_number())
        if self.case["generators"]:  # Processes with other rows draw other amounts.
            value = (
                value * self.of_loss.uniform(0.9, 1.1, len(batch["y"]) + batch["y"][0].item())[-1]
            )
        if model.training and self.is_due("loss"):
            raise PlantedError
        if not model.training and self.is_due("evaluation"):
            signal.raise_signal(signal.SIGUSR2)
        spoiled = self.case["skips"] and model.training and glassrun.step_number() % 5 == 0
        return value * torch.inf if spoiled else value

    def alternating(self, update):
        update.backward(self.first_loss, "head")
        update.apply("head")
        update.backward(None, "body")
        update.apply("body")

    def trouble(self, step):
        if self.is_due("hook"):
            raise PlantedError
        if self.is_due("signal") and self.rank == 0:
            signal.raise_signal(signal.SIGTERM)

    def steer(self, step):
        case, later = self.case, step.number - self.case["when"]
        if later == 0 and case["thaw"]:
            stem = step.model.blocks[0].requires_grad_(True).train()
            if case["thaw"] == "group":
                step.optimizers["body"].add_param_group(
                    {"params": [*stem.parameters()], "lr": 0.01}
                )
        if later == 2 and case["refreeze"]:
            step.model.blocks[1][0].requires_grad_(False)
        if case["steer"]:
            step.optimizers["head"].param_groups[0]["lr"] *= 0.9
            step.model.blocks[1][2].p = step.number / 50
            step.model.blocks[1][1].train(step.number % 4 < 2)
            step.model.head.bias.data += 0.01 * torch.randn(
                3, generator=self.of_hook if case["generators"] else None
            )
            step.model.eval()

    def trainer(self, run_dir):
        case = self.case
        held_out = glassrun.InputReader(toys.points(24, seed=1), batch_size=8)
        batches = {
            "reader": glassrun.InputReader(toys.points(), batch_size=18),
            "stream": Stream(self.rank),
            "loader": loader(case, self.rank, self.processes),
        }
        scheduler = SCHEDULERS.get(case["scheduler"])
        same = ("ema", "precision", "microbatches", "recompute", "clip_norm", "save_frozen")
        return glassrun.Trainer(
            Net,
            self.loss,
            batches[case["data"]],
            run_dir=run_dir,
            steps=STEPS,
            optimizer=self.optimizers,
            update={"sam": sam, "alternating": self.alternating}.get(case["update"]),
            scheduler=scheduler and (lambda optimizers: scheduler(optimizers["head"])),
            schedule=glassrun.Schedule("linear", warmup=3) if case["warmup"] else None,
            hooks={
                "trouble": self.trouble,
                "eval": every(
                    1 if case["stop"] == "evaluation" else 4,
                    glassrun.Evaluator(self.loss, held_out),
                ),
                "steer": self.steer,
            },
            nonfinite="skip",
            parallel=case["parallel"],
            device="cpu",
            keep=1,
            **{name: case[name] for name in same},
        )


def outcome(run_dir):
    run = glassrun.Run(run_dir)
    files = {path.name.partition(".")[0] for path in run.checkpoint().glob("*.safetensors")}
    saved = {
        name: pack(read_tree(run.checkpoint() / f"{name}.safetensors"))
        for name in files - {"hooks"}
    }
    results = [path.read_text() for path in sorted(run_dir.glob("eval/*.json"))]
    tensors = {name: packed.tensors for name, packed in saved.items()}
    return tensors | {"loaded": run.load(Net).state_dict()}, (saved["optimizer"].structure, results)


def check(seed, folder, rank=0):
    case, whole, broken = draw(seed), folder / f"{seed}-whole", folder / f"{seed}-broken"
    processes = int(os.environ.get("WORLD_SIZE", 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error", glassrun.GlassrunWarning)
        warnings.filterwarnings("ignore", "Step .* is not finite")
        Program(case, rank, stops=False, processes=processes).trainer(whole).run()
        steps = Program(case, rank, stops=True, processes=processes).trainer(broken).iterate()
        with contextlib.suppress(PlantedError, KeyboardInterrupt), contextlib.closing(steps):
            for step in steps:
                if case["stop"] == "break" and step.number == case["at"]:
                    break
        stopped_at = glassrun.Run(broken).steps[-1]
        Program(case, rank, stops=False, processes=processes).trainer(broken).run()
    assert stopped_at == case["at"] - (case["stop"] == "loss"), (seed, case)
    (tensors, rest), (expected_tensors, expected_rest) = outcome(broken), outcome(whole)
    torch.testing.assert_close(
        tensors, expected_tensors, rtol=0, atol=0, msg=lambda text: f"{seed} {case}: {text}"
    )
    assert rest == expected_rest, (seed, case)


def check_replay(seed, folder, processes=1):
    """In one process, across the resume. It cannot know other processes' streams or shards."""
    case = draw(seed)
    if processes > 1 and (case["data"] == "stream" or case["parallel"] == "fsdp"):
        return
    trainer = Program(case, 0, stops=False).trainer(folder / f"{seed}-broken")
    for step in {case["at"], STEPS - 1}:
        assert glassrun.debug.rewind(trainer, step).exact, (seed, case, step)


def check_all(rank, seeds, folder):
    for seed in seeds:
        try:
            check(seed, folder, rank)
        except BaseException as error:
            error.add_note(f"Case {seed}: {draw(seed)}")
            raise


if __name__ == "__main__":
    count, processes, first = map(int, [*sys.argv[1:], *["", "1", "1000"][len(sys.argv) - 1 :]])
    torch.set_num_threads(1)
    logging.getLogger("glassrun").setLevel("WARNING")
    with tempfile.TemporaryDirectory() as temporary:
        seeds, folder = range(first, first + count), Path(temporary)
        on_processes(processes, check_all, seeds, folder, seconds=60 * count)
        for seed in seeds:
            check_replay(seed, folder, processes)
    print(f"{count} combinations on {processes} processes resumed and replayed bit for bit.")
