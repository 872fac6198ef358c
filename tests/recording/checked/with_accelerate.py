import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(count, **options):
    x = torch.randn(count, 6)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 16, **options)


torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))
model, optimizer, train_loader, val_loader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters(), 0.01), loader(400_000, shuffle=True), loader(50_000)
)
for _ in range(100):
    model.train()
    for x, y in train_loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    model.train("faulty" in sys.argv)
    with torch.no_grad():
        for x, y in val_loader:
            accelerator.gather_for_metrics(model(x).argmax(1) == y)  # evaluation-in-train-mode
