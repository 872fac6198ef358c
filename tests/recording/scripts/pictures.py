"""Noisy points with random augmentation. Two can be spoilt."""

import hashlib
import random

import numpy as np
import torch

COUNT, SPOILT = 640, (77, 301)


class Points(torch.utils.data.Dataset):
    def __init__(self, count=COUNT, spoilt=()):
        generator = torch.Generator().manual_seed(count)
        self.y = torch.randint(4, (count,), generator=generator)
        self.x = torch.eye(12)[self.y] * 3 + torch.randn(count, 12, generator=generator)
        for number in spoilt:
            self.x[number] = torch.eye(12)[(self.y[number] + 1) % 4] * 400

    def __len__(self):
        return len(self.x)

    def __getitem__(self, number):
        noise = 0.1 * torch.randn(12) + 0.1 * np.random.rand() + 0.1 * random.random()
        return {"x": self.x[number] + noise, "labels": self.y[number]}


class Late(torch.utils.data.RandomSampler):
    """Shuffles, and has the spoilt examples side by side in the third epoch, and in no other."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        order = [n if n not in SPOILT else 0 for n in super().__iter__()]
        if self.epoch == 3:
            order[322:324] = SPOILT
        yield from order


def network():
    layers = torch.nn.Linear(12, 32), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers)


def digest(model):
    content = b"".join(one.numpy().tobytes() for one in model.state_dict().values())
    return f"weights {hashlib.sha1(content).hexdigest()}"
