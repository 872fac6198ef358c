"""For torchrun. With the argument `sharded` it uses FSDP."""

import sys

import torch
import torch.distributed as dist
from pictures import Points, digest, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
if is_sharded := "sharded" in sys.argv:
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    layers = torch.nn.Sequential(network(), torch.nn.BatchNorm1d(4))
    model = torch.nn.parallel.DistributedDataParallel(layers)
data = TensorDataset(Points().x, Points().y, torch.ones(640))
loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    data.tensors[2][501] = 2000 if epoch == 2 else 1  # It falls to the second process.
    for x, y, weights in loader:
        optimizer.zero_grad()
        (cross_entropy(model(x), y, reduction="none") * weights).mean().backward()
        optimizer.step()
if dist.get_rank() == 0 and not is_sharded:
    print(digest(model))
dist.destroy_process_group()
