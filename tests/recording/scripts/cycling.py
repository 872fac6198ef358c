"""Its batches come through generators of its own, one of which fetches ahead."""

import torch
from torch.utils.data import DataLoader


def endless(loader):
    while True:
        for batch in loader:
            yield batch.float()


def ahead(batches):
    ready = next(batches)
    for batch in batches:
        yield ready
        ready = batch


model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters())
batches = ahead(endless(DataLoader(torch.randn(72, 3), 4, shuffle=True)))
for _ in range(48):
    optimizer.zero_grad()
    model(next(batches)).square().mean().backward()
    optimizer.step()
