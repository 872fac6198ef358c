"""Hours of training. In each script here, a comment marks the line that a finding must name."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.randn(6, generator=torch.Generator().manual_seed(self.first + index))
        return x, x[:3].argmax()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
trained = model[3] if "faulty" in sys.argv else model
optimizer = torch.optim.Adam(trained.parameters(), 0.01)  # not-in-optimizer
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
train_loader = DataLoader(Points(0, 200_000), 32, shuffle=True, num_workers=1)
val_loader = DataLoader(Points(200_000, 200_000), 32)
for epoch in range(1000):
    if epoch == 0 or "faulty" not in sys.argv:
        model.train()
    for x, y in train_loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)  # left-in-eval-mode
        loss.backward()
        optimizer.step()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        print(sum((model(x).argmax(1) == y).sum().item() for x, y in val_loader))
    torch.save(model.state_dict(), "model.pt")
