"""Small models and data that the tests of training share."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import glassrun
from glassrun._runs.tensor_files import pack, read_tree


def points(count=101, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype("float32")
    return {"x": x, "y": (x[:, 0] + x[:, 1] > 0).astype("int64") + (x[:, 2] > 1)}


def plain_net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def noisy_net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def loss(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["y"])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def trainer(run_dir, model=plain_net, loss=loss, data=None, **options):
    data = glassrun.InputReader(points(), batch_size=16) if data is None else data
    return glassrun.Trainer(model, loss, data, run_dir=run_dir, **{"steps": 10, **options})


def evaluator(count=37, batch_size=16, loss=loss, **options):
    reader = glassrun.InputReader(points(count, seed=1), batch_size=batch_size)
    return glassrun.Evaluator(loss, reader, **options)


def weights(run_dir, step=None, file="model"):
    path = glassrun.Run(run_dir).checkpoint(step) / f"{file}.safetensors"
    return load_file(path) if path.exists() else pack(read_tree(path)).tensors


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
