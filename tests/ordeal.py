"""A run with everything that could differ after a resume, for tests to start as real processes.

python tests/ordeal.py RUN_DIR '{"steps": 40}'
"""

import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import every


class Sentences:
    def __init__(self, count, noisy):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = torch.rand(()) + np.random.rand() + random.random() if self.noisy else 0.0
        tokens = np.random.default_rng(index).integers(1, 11, 3 + index % 17)
        return {"tokens": tokens, "noise": float(noise)}


class Net(nn.Module):
    def __init__(self, noisy=True):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        extras = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if noisy else []
        self.blocks = nn.Sequential(nn.Linear(8, 8), *extras, nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.noisy, self.divisor = noisy, 1

    def forward(self, tokens, noise):
        hidden = (self.embed(tokens) + noise[:, None, None]).flatten(0, 1)
        if self.noisy and self.training:
            hidden = hidden * (1 + random.random() * np.random.rand())
        return self.head(self.blocks(hidden / self.divisor))


def loss(model, batch):
    tokens = batch["tokens"]
    logits = model(tokens, batch["noise"])
    total = functional.cross_entropy(logits, tokens.flatten(), ignore_index=0, reduction="sum")
    return glassrun.Mean(total, (tokens > 0).sum())


def augment(batch, context):
    return {
        **batch,
        "noise": batch["noise"] + torch.rand(len(context.examples), generator=context.generator),
    }


class Nudge:
    """A hook whose state reaches the weights."""

    calls = 0

    def __call__(self, step):
        self.calls += 1
        step.model.embed.weight.data *= 1 + 0.01 / self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def evaluator():
    return glassrun.Evaluator(loss, glassrun.InputReader(Sentences(101, False), batch_size=50))


def trainer(run_dir, noisy=True, workers=0, pause=0, hooks=(), **options):
    data = Sentences(53, noisy)
    reader = glassrun.InputReader(data, batch_tokens=60, transform=augment, workers=workers)
    hooks = {
        "eval": every(7, evaluator()),
        **({"nudge": every(3, Nudge())} if noisy else {}),
        **dict(hooks),
    }
    hooks["histograms"] = every(10, glassrun.Histograms())
    hooks["pause"] = lambda step: time.sleep(pause)
    defaults = {"steps": 20, "save_every": 5, "log_every": 1, "ema": 0.9, "clip_norm": 1.0}
    return glassrun.Trainer(
        lambda: Net(noisy),
        loss,
        reader,
        run_dir=run_dir,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.02),
        schedule=glassrun.Schedule("inverse_sqrt", warmup=4),
        hooks=hooks,
        **defaults | options,
    )


def main(run_dir, signal_at=None, spoil_at=None, **options):
    """`signal_at` is [step, rank, signal name]. At step `spoil_at`, process 1 computes a NaN."""
    rank = int(os.environ.get("RANK", 0))

    def maybe_signal(step):
        if signal_at and signal_at[:2] == [step.number, rank]:
            os.kill(os.getpid(), getattr(signal, signal_at[2]))
        step.model.divisor = 0 if (step.number + 1, rank) == (spoil_at, 1) else 1

    try:
        trainer(run_dir, hooks={"signal": maybe_signal}, **options).run()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    except glassrun.NonFiniteError as error:
        print(error, flush=True)


if __name__ == "__main__":
    for attempt in sys.argv[2:]:
        options = json.loads(attempt)
        main(os.path.join(sys.argv[1], options.pop("name", "")), **options)  # noqa: PTH118
