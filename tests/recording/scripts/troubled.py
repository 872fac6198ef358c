"""A small loop. Each argument names something that it does otherwise."""

import os
import signal
import sys
import time

import torch
from pictures import Points
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

does = set(sys.argv[1:])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(12, 32), torch.nn.Linear(32, 4)
        self.bend = torch.nn.GELU("tanh" if "tanh" in does else "none")

    def forward(self, x):
        room = torch.log(50 - x.abs().amax(1, keepdim=True))  # NaN arises here
        return self.last(self.bend(self.first(x))) + 0 * room


torch.manual_seed(int("weights" in does))
points, model = Points(spoilt=[600] * ("nan" in does)), Model()
points.y[[5, 50, 500]] = (points.y[[5, 50, 500]] + 1) % 4
points.x[320] += "data" in does
loader = DataLoader(TensorDataset(points.x, points.y), 8)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step, (x, y) in enumerate(loader, 1):
    if step == 30 and "rate" in does:
        optimizer.param_groups[0]["lr"] = 0.02
    loss = cross_entropy(model(x), y)  # A step begins above
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 60 and "kill" in does:
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 60 and "wait" in does:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        print("waiting", flush=True)
        time.sleep(600)
    if step == 60 and "fail" in does:
        raise ValueError("of its own")
print("finished")
