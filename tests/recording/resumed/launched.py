"""Two processes under torchrun. The first saves for both."""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--forget", nargs="*", default=[])
parser.add_argument("--kill-at", type=int)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(64, 4)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = DataLoader(inputs, 4, sampler=(sampler := DistributedSampler(inputs)))
saved = torch.load("last.pt") if Path("last.pt").exists() else {}
for name, part in [("model", model), ("optimizer", optimizer)]:
    if name in saved and name not in options.forget:
        part.load_state_dict(saved[name])

for epoch in range(saved.get("epochs", 0), 4):
    sampler.set_epoch(epoch)
    for step, batch in enumerate(loader, epoch * 8 + 1):
        optimizer.zero_grad()
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
        if step == options.kill_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    if epoch == 1 and dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epochs": 2}
        torch.save(state, "last.pt")
dist.barrier()
dist.destroy_process_group()
