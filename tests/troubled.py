"""Small runs with something wrong in them, for the tests of `glassrun.debug`."""

import dataclasses
import hashlib

import numpy as np
import torch
import toys

import glassrun
from glassrun._recipes.images.problems import Digits

SPOILED = [40, 700, 1300]


def spoiled_points(count=1600, spoiled=SPOILED):
    """With `shuffle=False` and batches of 16, example `n` is in step `n // 16 + 1`."""
    data = toys.points(count)
    data["x"][spoiled] = [300, 300, 0, 0]
    data["y"][spoiled] = 0
    return data


def adam(rate=0.02):
    return lambda model: torch.optim.AdamW(model.parameters(), rate)


def linear():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))


def trainer(run_dir, spoiled=(), burst=(), **options):
    reader = glassrun.InputReader(
        spoiled_points(spoiled=list(spoiled)), batch_size=16, shuffle=False
    )
    options = {"steps": 90, "optimizer": adam(), "model": linear, "data": reader} | options
    return toys.trainer(run_dir, schedule=lambda n: 150.0 if n + 1 in burst else 1.0, **options)


def lived(trainer, into=None):
    """Train, and return each step's loss, batch, examples, and the weights that it left."""
    seen = {} if into is None else into
    for step in trainer.iterate():
        weights = {name: one.clone() for name, one in step.model.state_dict().items()}
        examples = None if step.examples is None else step.examples.tolist()
        seen[step.number] = step.metrics["loss"], step.batch, examples, weights
    return seen


def assert_relived(trainer, seen, steps):
    for number in steps:
        moment = glassrun.debug.rewind(trainer, number)
        assert (moment.loss, moment.examples, moment.exact) == (*seen[number][:3:2], True)
        toys.assert_identical(moment.batch, seen[number][1])
        if number > 1:
            toys.assert_identical(dict(moment.model.state_dict()), seen[number - 1][3])


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@dataclasses.dataclass(kw_only=True)
class MislabelledDigits(Digits):
    """Every 90th training label is wrong, and the first class has a name that is markup."""

    name = "mislabelled_digits"
    kind = glassrun.Classification(
        "image", "label", ("<img src=x onerror=alert(1)>", "=1+1", *"23456789")
    )

    def generate(self, split):
        rng = np.random.default_rng(0)
        for number, example in enumerate(super().generate(split)):
            if split == "train" and number % 90 == 7:
                example["label"] = (example["label"] + int(rng.integers(1, 10))) % 10
            yield example


SCRIPT = """
import argparse, sys
sys.path.insert(0, {tests!r})
import troubled
parser = argparse.ArgumentParser()
parser.add_argument("--run_dir")
parser.add_argument("--peak_rate", type=float, default=0.02)
flags = parser.parse_args()
troubled.trainer(flags.run_dir, spoiled=[1000], optimizer=troubled.adam(flags.peak_rate)).run()
"""
