"""How often `explain` is right, on spikes that are planted in real data and on calm runs.

python benchmarks/real_data/spikes.py PTB_TRAIN_FILE [FIRST_SEED]

Half of the runs classify the UCI digits, and half model the words of the Penn Treebank. A cause
counts as right if the step is too. Spoiled examples also need 80% precision and recall.
"""

import collections
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import glassrun
from glassrun._data.readers.reader import reading_of
from glassrun._recipes.images.problems import Digits

STEPS, WORDS, LENGTH, WIDTH = 200, 1000, 24, 48


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 96, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        hidden = self.layer(self.embedding(tokens) + self.places.weight, mask, is_causal=True)
        return self.head(hidden)


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 10)),
    )


def loss(model, batch):
    return functional.cross_entropy(model(batch["x"]).flatten(0, -2), batch["y"].flatten())


def images():
    rows = list(Digits().generate("train"))
    pixels = np.stack([row["image"] for row in rows]).transpose(0, 3, 1, 2)
    return {"x": pixels.astype("float32") / 255, "y": np.array([row["label"] for row in rows])}


def text(path):
    words = Path(path).read_text().split()[: 4000 * (LENGTH + 1)]
    common = collections.Counter(words).most_common(WORDS - 1)
    number = {word: place for place, (word, _) in enumerate(common, 1)}
    rows = np.array([number.get(word, 0) for word in words]).reshape(-1, LENGTH + 1)
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def spoil(batch, rows, rng):
    """Text becomes random words. Images get wrong labels, and half the time a wrong scale too."""
    x, y = batch["x"].clone(), batch["y"].clone()
    if x.is_floating_point():
        y[rows] = (y[rows] + torch.tensor(rng.integers(1, 10, len(rows)))) % 10
        x[rows] *= float(rng.choice([1, 16]))
    else:
        words = torch.tensor(rng.integers(1, WORDS, (len(rows), LENGTH + 1)))
        x[rows], y[rows] = words[:, :-1], words[:, 1:]
    return {"x": x, "y": y}


def case(folder, data, planted, seed):
    """Train a run. Returns its trainer, the steps where its spike may begin, and the spoiled."""
    rng, is_text = np.random.default_rng(seed), data["y"].ndim > 1
    size, at = 16 if is_text else 64, int(rng.integers(100, 180))
    rows = rng.choice(size, rng.integers(size // 5, size // 2), replace=False)
    burst, factor = range(at, at + int(rng.integers(2, 6))), rng.uniform(30, 100)
    plain = glassrun.InputReader(data, batch_size=size, seed=seed)
    examples, epochs = reading_of(plain).plan(seed).at(at - 1)

    def transform(batch, context):
        is_it = context.examples.tolist() == examples.tolist() and context.epochs[0] == epochs[0]
        return spoil(batch, rows, np.random.default_rng(seed)) if is_it else batch

    trainer = glassrun.Trainer(
        LanguageModel if is_text else convnet,
        loss,
        glassrun.InputReader(
            data, batch_size=size, transform=transform if planted == "data" else None
        ),
        run_dir=folder / str(seed),
        seed=seed,
        steps=STEPS,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 3e-3),
        schedule=lambda step: factor if planted == "state" and step + 1 in burst else 1.0,
    )
    trainer.run()
    steps = {"data": [at], "state": range(at, burst.stop + 3), "none": [None]}[planted]
    return trainer, steps, set(examples[rows].tolist() if planted == "data" else ())


def main(path, seed=1000):
    right, seed = collections.Counter(), int(seed)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in (("images", images()), ("text", text(path))):
            for planted in ["data", "state", "none"] * 5:
                trainer, steps, spoiled = case(Path(folder), data, planted, seed := seed + 1)
                found = glassrun.debug.explain(trainer)
                hits, blamed = len(spoiled & set(found.examples)), len(found.examples)
                is_right = found.cause == planted and found.step in steps
                is_right &= hits >= 0.8 * max(len(spoiled), blamed)
                right["calm" if planted == "none" else "spikes"] += is_right
                print(
                    f"{name:6} seed {seed}: planted {planted:5}, found {found.cause:5} at "
                    f"{found.step}, {hits} of {len(spoiled)} spoiled among {blamed} blamed"
                    + "  WRONG"
                    * (not is_right)
                )
    print(f"spikes: {right['spikes']} of 20 right; calm runs: {right['calm']} of 10 called calm")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("glassrun").setLevel(logging.WARNING)
    main(*sys.argv[1:])
