"""Linear regression in a hand-written loop: glassrun's reader and writer, and no trainer.

python examples/linear_regression.py && glassrun board runs/linear_regression
"""

import itertools

import numpy as np
import torch
from torch import nn

from glassrun import InputReader
from glassrun.summary import SummaryWriter

rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 3)).astype("float32")
y = x @ np.float32([2, -3, 0.5]) + 1 + rng.normal(0, 0.1, 1000).astype("float32")

model = nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = InputReader({"x": x, "y": y}, batch_size=50)

with SummaryWriter("runs/linear_regression", purge_step=0) as writer:
    for step, batch in enumerate(itertools.islice(batches, 200)):
        errors = model(batch["x"]).squeeze(1) - batch["y"]
        loss = errors.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss, step)
        if step % 20 == 0:
            writer.add_histogram("errors", errors, step)

print("weights:", [round(weight, 1) for weight in model.weight[0].tolist()])
print("bias:", round(model.bias.item(), 1))
