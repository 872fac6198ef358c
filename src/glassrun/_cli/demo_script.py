"""An ordinary script, which takes only its data from glassrun. It has two faults to be found.

One picture is negative and sixty times too bright, and the validation leaves dropout on.
"""

import argparse
from importlib.resources import files

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
rate = parser.parse_args().lr

torch.manual_seed(0)
rows = np.loadtxt(str(files("glassrun") / "_recipes/images/digits.csv.gz"), delimiter=",")
x, y = torch.tensor(rows[:, :64] / 16).float().view(-1, 1, 8, 8), torch.tensor(rows[:, 64]).long()
x[1000] = (1 - x[1000]) * 60
training = DataLoader(TensorDataset(x[:1500], y[:1500]), batch_size=32, shuffle=True)
validation = DataLoader(TensorDataset(x[1500:], y[1500:]), batch_size=128)

model = nn.Sequential(
    nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
)
optimizer = torch.optim.AdamW(model.parameters(), rate)
for epoch in range(1, 4):
    for images, labels in training:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum() for images, labels in validation)
    print(f"epoch {epoch}: accuracy {right / len(y[1500:]):.1%}")
