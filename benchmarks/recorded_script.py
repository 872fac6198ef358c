"""The plain training script that recording.py measures. It knows nothing of glassrun."""

import argparse
import itertools
import json
import resource
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def tiny():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10)), (8, 16)


def wide():
    layers = nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), (128, 512)


def deep():
    blocks = [nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(11)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 32, 10)), (8, 16, 32)


def pictures():
    def block(before, after):
        return nn.Conv2d(before, after, 3, 2, bias=False), nn.BatchNorm2d(after), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), *head), (32, 3, 64, 64)


def main():
    models = {build.__name__: build for build in (tiny, wide, deep, pictures)}
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=models)
    parser.add_argument("steps", type=int)
    parser.add_argument("--report-every", type=int, default=1000)
    parser.add_argument("--pause", action="store_true", help="wait for a line after each report")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model, (batch_size, *shape) = models[arguments.model]()
    examples = batch_size * (1000 if arguments.model == "tiny" else 50)
    data = TensorDataset(torch.randn(examples, *shape), torch.randint(10, (examples,)))
    loader = DataLoader(data, batch_size, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    began = time.perf_counter()
    for step, (inputs, labels) in enumerate(itertools.islice(batches, arguments.steps), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step % arguments.report_every == 0:
            times = {"wall": time.perf_counter() - began, "cpu": time.process_time()}
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
            print(json.dumps({**times, "megabytes": megabytes}), flush=True)
            if arguments.pause:
                sys.stdin.readline()
            began = time.perf_counter()


if __name__ == "__main__":
    main()
