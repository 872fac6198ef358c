"""An autoencoder, trained without labels on points that lie near a plane in six dimensions.

python examples/autoencoder.py    # stop it and run it again: it resumes
"""

import numpy as np
import torch
from torch import nn

import glassrun


class Points(glassrun.Problem):
    features = {"x": glassrun.Feature("float32", (6,))}

    def generate(self, split):
        plane = np.random.default_rng(0).normal(size=(2, 6))
        rng = np.random.default_rng(1 if split == "train" else 2)
        for _ in range(2000 if split == "train" else 500):
            yield {"x": rng.normal(size=2) @ plane + rng.normal(0, 0.01, 6)}


def net():
    return nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6))


def loss(model, batch):
    return glassrun.probe("error", model(batch["x"]) - batch["x"]).square().mean()


data = glassrun.datagen(Points(), "data")
held_out = glassrun.Evaluator(loss, glassrun.InputReader(data["eval"], batch_size=256))
run = glassrun.Trainer(
    net,
    loss,
    glassrun.InputReader(data["train"], batch_size=64),
    run_dir="runs/autoencoder",
    steps=600,
    optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.02),
    schedule=glassrun.Schedule("cosine", warmup=20),
    hooks={"eval": glassrun.every(200, held_out)},
).run()
print("held-out loss:", held_out.run(run.load(net))["loss"])
