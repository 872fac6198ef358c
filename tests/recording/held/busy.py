"""Rotates its checkpoints, logs to three trackers, starts programs, and has one bad example."""

import argparse
import os
import shutil
import signal
import subprocess
from pathlib import Path

import mlflow
import numpy as np
import safetensors.torch
import torch
import wandb
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--kill-at", type=int)
parser.add_argument("--sync", action="store_true")
options = parser.parse_args()

subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True)
if options.sync:
    subprocess.run(["cp", "notes.txt", "synced.txt"], check=True)
if not options.resume:
    shutil.rmtree("checkpoints", ignore_errors=True)
    os.mkdir("checkpoints")
board = SummaryWriter("board")
wandb.init(project="busy", mode="offline")
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.start_run()

torch.manual_seed(0)
inputs = torch.randn(3, 256, 4)
targets = inputs.sum(2, keepdim=True) + torch.randn(3, 256, 1)
targets[2, 77] = 300
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
start = 0
if options.resume:
    saved = torch.load(max(Path("checkpoints").glob("*.pt")))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    start = saved["epoch"] + 1

data = TensorDataset(inputs[0], targets[0])
for epoch in range(start, 3):
    data.tensors = inputs[epoch], targets[epoch]
    for number, (x, y) in enumerate(DataLoader(data, 8, shuffle=True)):
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step = epoch * 32 + number + 1
        board.add_scalar("loss", loss.item(), step)
        wandb.log({"loss": loss.item()})
        with open("notes.txt", "a") as notes:
            print(step, file=notes)
        if step == options.kill_at:
            wandb.finish()
            os.kill(os.getpid(), signal.SIGKILL)
    mlflow.log_metric("loss", loss.item(), step)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
    torch.save(state | {"random": torch.get_rng_state()}, "checkpoints/partial")
    os.replace("checkpoints/partial", f"checkpoints/{epoch}.pt")
    Path(f"checkpoints/{epoch - 1}.pt").unlink(missing_ok=True)
    safetensors.torch.save_file(model.state_dict(), "best.safetensors")
    np.save("last_step", step)
wandb.finish()
