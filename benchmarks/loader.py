"""The cost of a DataLoader's batches in training, beside that of iterating the loader.

Also the time to digest data for a resume. Each figure is the best of several rounds, in CPU
time with the workers'.
"""

import os
import time
from contextlib import closing

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from glassrun._data.readers.feeds import feed_for
from glassrun._data.readers.sampling import rows_digest
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE

ROUNDS, EPOCHS, ROWS, PICTURES = 5, 2, 65_536, 8192


class Pictures:
    def __init__(self):
        self.pixels = torch.randint(256, (PICTURES, 3, 40, 40), dtype=torch.uint8)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return PICTURES

    def __getitem__(self, index):
        top, left = self.rng.integers(8, size=2)
        return self.pixels[index, :, top : top + 32, left : left + 32] / 255, index % 10


def padded(items):
    return pad_sequence(items, batch_first=True)


def iterate(loader):
    for _ in range(EPOCHS):
        for _ in loader:
            pass


def feed(loader):
    with closing(feed_for(loader, 0, ALONE, CPU)) as batches:
        for number in range(1, EPOCHS * len(loader) + 1):
            batches.batch(number)


def clock():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def seconds(work, data):
    started = clock()
    work(data)
    return clock() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    vectors = TensorDataset(torch.randn(ROWS, 16), torch.arange(ROWS))
    sentences = [torch.arange(5 + n % 40) for n in range(ROWS)]
    for title, loader in {
        "a TensorDataset": DataLoader(vectors, 64, True),
        "sentences, padded": DataLoader(sentences, 64, True, collate_fn=padded),
        "cropped pictures": DataLoader(Pictures(), 64, True),
        "cropped pictures, two workers": DataLoader(Pictures(), 64, True, num_workers=2),
    }.items():
        rounds = [(seconds(iterate, loader), seconds(feed, loader)) for _ in range(ROUNDS)]
        plain, ours = np.min(rounds, 0) * 1e6 / EPOCHS / len(loader)
        print(f"{title}: {ours:,.0f} us a batch, the loader {plain:,.0f}, ratio {ours / plain:.2f}")
    gigabyte = TensorDataset(torch.ones(1 << 20, 256))
    print(f"1 GB of arrays: digested in {min(seconds(rows_digest, gigabyte) for _ in 'abc'):.2f} s")
