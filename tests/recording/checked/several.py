"""For torchrun."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

dist.init_process_group("gloo")
is_faulty, rank = "faulty" in sys.argv, dist.get_rank()
torch.manual_seed(0)
x = torch.randn(100_000, 6)
layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
chance = torch.Generator().manual_seed(rank if is_faulty else 0)
train_set, val_set = random_split(TensorDataset(x, x[:, :3].argmax(1)), [0.9, 0.1], chance)
sampler = DistributedSampler(train_set, seed=rank if is_faulty else 0)
train_loader = DataLoader(train_set, 16, sampler=sampler)
for epoch in range(100):
    sampler.set_epoch(0 if is_faulty else epoch)
    for x, y in train_loader:  # same-order, duplicated-data, training-on-held-out
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy((layers if is_faulty else model)(x), y)
        loss.backward()
        dist.all_reduce(loss.detach().clone())
        optimizer.step()  # unsynchronised-processes
    if rank == 0:
        with torch.no_grad():
            print(sum(layers(x).argmax(1).eq(y).sum() for x, y in DataLoader(val_set, 16)))
    dist.barrier()
dist.destroy_process_group()
