"""A new problem and a new model in one file.

glassrun datagen --import examples/spirals.py --problem spirals --arms 3 --data-dir data
glassrun train --import examples/spirals.py --problem spirals --hparams-set sine_net_small \
    --data-dir data --run-dir runs/spirals
glassrun eval --import examples/spirals.py --run-dir runs/spirals
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

import glassrun


@glassrun.register_problem("spirals")
@dataclass
class Spirals(glassrun.Problem):
    """Which arm of a spiral is a point on?"""

    arms: int = 2

    features = {"point": glassrun.Feature("float32", (2,)), "arm": glassrun.Feature("int64")}

    @property
    def kind(self):
        return glassrun.Classification("point", "arm", self.arms)

    def generate(self, split):
        rng = np.random.default_rng(0 if split == "train" else 1)
        for _ in range(3000 if split == "train" else 600):
            arm, radius = rng.integers(self.arms), rng.uniform(0.2, 1)
            angle = 2 * np.pi * (radius + arm / self.arms) + rng.normal(0, 0.1)
            yield {"point": [radius * np.cos(angle), radius * np.sin(angle)], "arm": arm}


@dataclass(frozen=True, kw_only=True)
class SineHParams(glassrun.HParams):
    width: int = 128
    frequency: float = 3.0


class Sine(nn.Module):
    def __init__(self, frequency):
        super().__init__()
        self.frequency = frequency

    def forward(self, values):
        return (self.frequency * values).sin()


@glassrun.register_model("sine_net")
class SineNet(glassrun.Recipe):
    """One hidden layer of sine waves."""

    hparams_class = SineHParams

    def build(self):
        standardize = glassrun.Standardize(self.data)
        return nn.Sequential(
            standardize,
            nn.Linear(standardize.shape[0], self.hparams.width),
            Sine(self.hparams.frequency),
            nn.Linear(self.hparams.width, len(self.data.kind.class_names)),
        )


glassrun.register_hparams(
    "sine_net_small", "sine_net", SineHParams(width=32, learning_rate=0.02, train_steps=200)
)
