import argparse
import random
from pathlib import Path

import numpy as np
import torch
from pictures import SPOILT, Late, Points, digest, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--workers", type=int, default=2)
arguments = parser.parse_args()


def main():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(arguments.seed)
    data = Points(spoilt=SPOILT)
    loader = DataLoader(data, 16, sampler=Late(data), num_workers=arguments.workers)
    validation = DataLoader(Points(64), 32)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    Path("saved").mkdir(exist_ok=True)
    step = 0
    for epoch in range(4):
        model.train()
        for batch in loader:
            step += 1
            loss = cross_entropy(model(batch["x"]), batch["labels"]) * (1 + step / 1000)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(one["x"]).argmax(1) == one["labels"]).sum() for one in validation)
        print(f"epoch {epoch}: {right} right")
        torch.save(model.state_dict(), f"saved/{epoch}.pt")
        Path(f"saved/{epoch - 2}.pt").unlink(missing_ok=True)
    print(digest(model))


main()
