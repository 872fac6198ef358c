"""Small data and run directories of every shipped model, and what is asked of them later."""

import contextlib
import io
import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import glassrun
from glassrun._cli.main import main

STORED_STEPS, RESUMED_STEPS = 4, 7
_TEXT = "hidden_size=8,num_hidden_layers=1,batch_size=64,max_length=16"
_ATTENTION = f"{_TEXT},filter_size=8,num_heads=2"
PROBLEMS = {
    "table": "--source raw/table.csv",
    "arrays": "--source raw/arrays.npz",
    "image_folder": "--source raw/images",
    "text": "--source raw/text.txt --vocabulary words",
    "translate": "--source raw/pairs.tsv --vocab-size 270",
    "copy": "--train-examples 16 --eval-examples 8 --max-length 3",
}
RUNS = {
    "linear": ("arrays", "linear", "optimizer=adadelta,learning_rate=1"),
    "mlp": ("table", "mlp", "hidden_sizes=[8],dropout=0.1,ema=0.9"),
    "autoencoder": ("table", "autoencoder", "hidden_sizes=[8]"),
    "convnet": ("image_folder", "convnet", "widths=[8],batch_size=8,flip=true"),
    "classic": ("image_folder", "convnet", "network=classic,widths=[2],optimizer=sgd,momentum=0"),
    "attention_lm": ("text", "attention_lm", _ATTENTION),
    "lstm_lm": ("text", "lstm_lm", _TEXT),
    "transformer": ("translate", "transformer", _ATTENTION),
    "dnc": ("copy", "dnc", "hidden_size=8,slots=4,width=4,warmup_steps=0"),
}
_ON_CPU = "--device cpu"
TUNE = (
    "tune --problem arrays --model linear --data-dir data --sweep-dir sweep --train-steps 4 "
    f"--hparams precision=float32 --range learning_rate=0.01..0.1:log {_ON_CPU} --trials"
)


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(line.split())
        except SystemExit as stop:
            assert not stop.code, line
    return output.getvalue()


def evaluate(name, checkpoint="latest"):
    line = f"eval --run-dir runs/{name} --checkpoint {checkpoint} --json {_ON_CPU}"
    return json.loads(command(line))


def resume(name):
    command(f"train --run-dir runs/{name} --train-steps {RESUMED_STEPS} {_ON_CPU}")


class Counter:
    calls = 0

    def __call__(self, step):
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def train_from_python(steps):
    """A user's script, which trains on the stored records. Returns what it would print."""

    def net():
        # A bias here would get only rounding errors, which Adam magnifies and processors differ in.
        first = nn.Linear(3, 4, bias=False)
        return nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))

    def loss(model, batch):
        return (model(batch["x"]) - batch["x"]).square().mean()

    records = glassrun.records.Records("data/arrays/train-*")
    reader, counter = glassrun.InputReader(records, batch_size=8), Counter()
    run = glassrun.Trainer(
        net,
        loss,
        reader,
        run_dir="runs/python",
        steps=steps,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.1),
        hooks={"count": counter},
        device="cpu",
    ).run()
    return {"calls": counter.calls, **glassrun.Evaluator(loss, reader).run(run.load(net))}


def write():
    """Make the directories in the working folder."""
    _write_raw_files(Path("raw"))
    for problem, flags in PROBLEMS.items():
        command(f"datagen --problem {problem} --data-dir data {flags}")
    for name, (problem, model, hparams) in RUNS.items():
        saving = "--save-every 2" * (name == "mlp")
        command(
            f"train --problem {problem} --model {model} --hparams {hparams},precision=float32 "
            f"--data-dir data --run-dir runs/{name} --train-steps {STORED_STEPS} {_ON_CPU} {saving}"
        )
    command("average --run-dir runs/mlp")
    command(f"{TUNE} 1")
    train_from_python(STORED_STEPS)


def results():
    """Evaluate and resume all of them, which changes the directories."""
    found = {"average": evaluate("mlp", "average"), "python": train_from_python(RESUMED_STEPS)}
    return found | results_of(RUNS)


def results_of(names):
    found = {}
    for name in names:
        found[name] = evaluate(name)
        resume(name)
        found[f"{name} resumed"] = evaluate(name)
    return found


def _write_raw_files(folder):
    rng, words = np.random.default_rng(0), random.Random(0)
    for shade, name in enumerate(("dark", "light")):
        (folder / "images" / name).mkdir(parents=True)
        for number in range(10):
            pixels = (rng.integers(0, 128, (4, 4, 3)) + 127 * shade).astype("uint8")
            Image.fromarray(pixels).save(folder / "images" / name / f"{number}.png")
    x = rng.normal(size=(40, 3))
    np.savez(folder / "arrays.npz", x=x, y=x.sum(1))
    towns = ["Oslo", "Köln"] * 20
    rows = [
        f"{a:.2f},{town},{'yes' if a > 0 else 'no'}" for a, town in zip(x[:, 0], towns, strict=True)
    ]
    lines = [words.choices(["the", "cat", "dog", "sees", "a"], k=2 + n % 4) for n in range(60)]
    files = {
        "table.csv": ["size,town,label", *rows],
        "text.txt": map(" ".join, lines),
        "pairs.tsv": (f"{' '.join(line)}\t{' '.join(line[::-1])}" for line in lines),
    }
    for name, content in files.items():
        (folder / name).write_text("\n".join(content), encoding="utf-8")
