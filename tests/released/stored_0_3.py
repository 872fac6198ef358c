"""As `stored.py`, for the chats, the loaders and the recordings that came with 0.3."""

import json
import subprocess
import sys
from pathlib import Path

import tiny_chats
import tiny_models
import torch
from released import stored, stored_0_2
from released.stored import command
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glassrun

# Each run's family of model, and its hparams.
RUNS = {"chats": ("llama", "tuning=lora"), "answers": ("t5", "tuning=lora")}
SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

x = torch.linspace(-1, 1, 120).reshape(40, 3).sin()
model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for epoch in range(8):
    for inputs, targets in DataLoader(TensorDataset(x, x.sum(1, True)), 8, shuffle=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
"""


def write():
    """Make the directories in the working folder, after those of `stored_0_2.write`."""
    source = tiny_chats.colours(Path("raw/chats.jsonl"))
    for name, (family, hparams) in RUNS.items():
        model = tiny_models.of_family(Path("raw", family), family)
        command(
            f"datagen --data-dir data --problem own_{name}=chats --source {source} "
            f"--pretrained {model}"
        )
        stored_0_2.train(name, f"--problem own_{name} --model pretrained_chat", hparams)
    train_from_a_loader(stored.STORED_STEPS)
    Path("train.py").write_text(SCRIPT, encoding="utf-8")
    in_a_process("record --run-dir runs/recorded train.py")


def in_a_process(line):
    line = [sys.executable, "-m", "glassrun", *line.split()]
    return subprocess.run(line, stdout=subprocess.PIPE, check=True, timeout=120).stdout


def train_from_a_loader(steps):
    """It stops within an epoch, and its loss draws on a generator of its own."""
    x, noise = torch.linspace(-1, 1, 120).reshape(40, 3), torch.Generator().manual_seed(0)

    def loss(model, batch):
        return (model(batch[0]) - torch.rand(1, generator=noise)).square().mean()

    def net():
        return nn.Linear(3, 1)

    loader = DataLoader(TensorDataset(x), 4, shuffle=True)
    trainer = glassrun.Trainer(net, loss, loader, run_dir="runs/loader", steps=steps, device="cpu")
    return {"weights": trainer.run().load(net).weight.sum().item()}


def replayed():
    """The script seeds nothing, so this takes the seed that the recording drew."""
    answer = json.loads(in_a_process("rewind --run-dir runs/recorded --step 33 --json train.py"))
    return {"loss": answer["losses"][0], "examples": sum(answer["examples"][0])}


def results():
    """As `stored.results`."""
    found = {"replayed": replayed(), "loader": train_from_a_loader(stored.RESUMED_STEPS)}
    return found | stored.results_of(RUNS)
