"""How well `why` foretells a retraining, beside gradient products, and what it costs.

    python benchmarks/real_data/why.py digits|planted [FIRST_SEED]
    python benchmarks/real_data/why.py words|transformer [FIRST_SEED] BANKING77_TRAIN.csv

The linear datamodeling score is the rank correlation between the loss of one held-out example
after really training without a random 1% of the examples, and the sum of their scores.
"""

import csv
import logging
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import debug
from glassrun.debug._why import why as inner

RETRAININGS, SHARE, ASKED, SEEDS, LENGTH = 50, 0.01, 10, 3, 24
DIGITS = Path(glassrun.__file__).parent / "_recipes/images/digits.csv.gz"
loss = glassrun.supervised(functional.cross_entropy)


class Words(nn.Module):
    def __init__(self, tokens, classes, attends):
        super().__init__()
        self.embedding, self.head = nn.Embedding(tokens, 32), nn.Linear(32, classes)
        nn.init.normal_(self.embedding.weight, std=0.1)
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.layer = layer if attends else None

    def forward(self, tokens):
        real, states = tokens > 0, self.embedding(tokens)
        if self.layer:
            states = self.layer(states, src_key_padding_mask=~real)
        return self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))


def perceptron():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def digits():
    rows = np.loadtxt(DIGITS, delimiter=",", dtype="float32")
    return rows[:, :64] / 16, rows[:, 64].astype("int64"), perceptron


def questions(path, attends):
    with Path(path).open(newline="", encoding="utf-8") as file:
        texts, names = zip(*list(csv.reader(file))[1:], strict=True)
    ids, x = {}, np.zeros((len(texts), LENGTH), "int64")
    for row, text in zip(x, texts, strict=True):
        words = re.findall(r"\w+", text.lower())[:LENGTH]
        row[: len(words)] = [ids.setdefault(word, len(ids) + 1) for word in words]
    classes, y = np.unique(names, return_inverse=True)
    return x, y, lambda: Words(len(ids) + 1, len(classes), attends)


def trainer_of(model, x, y, folder, seed, steps, rate, size):
    return glassrun.Trainer(
        model,
        loss,
        glassrun.InputReader({"x": x, "y": y}, batch_size=size),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), rate),
        run_dir=folder,
        steps=steps,
        seed=seed,
        check=False,
    )


def losses(model, x, y):
    with torch.no_grad():
        return functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y), reduction="none")


def gradients(model, x, y):
    for row in range(len(x)):
        own = functional.cross_entropy(
            model(torch.tensor(x[row, None])), torch.tensor(y[row, None])
        )
        yield torch.cat([one.flatten() for one in torch.autograd.grad(own, [*model.parameters()])])


def timed(function, seconds):
    def call(*args):
        start = time.process_time()
        result = function(*args)
        seconds.append(time.process_time() - start)
        return result

    return call


def datamodeling(x, y, model, folder, seed, *settings):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(x))
    own, asked = order[: len(x) * 4 // 5], order[-ASKED:]
    trainer_of(model, x[own], y[own], folder / "warm", seed, 20, *settings[1:]).run()
    trainer = trainer_of(model, x[own], y[own], folder / "run", seed, *settings)
    trained, scores, training, whole, proofs = trainer.run().load(model), [], [], [], []
    with mock.patch.object(inner, "_train_without", timed(inner._train_without, proofs)):
        for n in asked:
            again = trainer_of(model, x[own], y[own], folder / f"again-{n}", seed, *settings)
            timed(again.run, training)()
            scores.append(timed(debug.why, whole)(trainer, {"x": x[[n]], "y": y[[n]]}).all_scores)
    costs = np.array([sum(whole) - sum(proofs), sum(whole)]) / sum(training)
    targets = torch.stack([*gradients(trained, x[asked], y[asked])])
    products = torch.stack([-targets @ one for one in gradients(trained, x[own], y[own])]).T.numpy()
    subsets = [rng.choice(len(own), round(SHARE * len(own)), False) for _ in range(RETRAININGS)]
    truth = []
    for number, subset in enumerate(subsets):
        fork = debug.fork(trainer, folder / str(number), step=0, skip_examples=subset)
        truth.append(losses(fork.run().load(model), x[asked], y[asked]).numpy())

    def score(each):
        foretold = -np.array([np.array(each)[:, subset].sum(1) for subset in subsets])
        return np.mean(
            [spearmanr(a, b)[0] for a, b in zip(foretold.T, np.array(truth).T, strict=True)]
        )

    return score(scores), score(products), *costs


def planted(folder, seed):
    """Ten copies of a held-out digit, with a little noise and another label, among 4,300."""
    (x, y, model), rng = digits(), np.random.default_rng(seed)
    order = rng.permutation(len(x))
    own, asked = np.tile(order[:1437], 3), order[-1:]
    rows = np.concatenate([x[own], x[asked].repeat(10, 0)])
    rows += rng.normal(0, 0.05, rows.shape).astype("float32")
    labels = np.append(y[own], [(y[asked[0]] + rng.integers(1, 10)) % 10] * 10)
    places = rng.permutation(len(rows))
    trainer = trainer_of(model, rows[places], labels[places], folder, seed, 3000, 0.003, 32)
    trainer.run()
    found = debug.why(trainer, {"x": x[asked], "y": y[asked]})
    return int((places[found.examples] >= len(own)).sum()), found


def main(task, first_seed=100, path=None):
    torch.set_num_threads(1)
    logging.getLogger("glassrun").setLevel(logging.WARNING)
    for seed in range(int(first_seed), int(first_seed) + (10 if task == "planted" else SEEDS)):
        with tempfile.TemporaryDirectory() as folder:
            if task == "planted":
                hits, found = planted(Path(folder), seed)
                print(f"seed {seed}: {hits} of 10. It {found.answer}. Then {found.answer_without}")
                continue
            data = digits() if task == "digits" else questions(path, task == "transformer")
            settings = (200, 0.003, 32) if task == "digits" else (375, 0.01, 64)
            ours, products, cost, whole = datamodeling(*data, Path(folder), seed, *settings)
            print(
                f"seed {seed}: why {ours:.2f}, gradient products {products:.2f}. The scores "
                f"cost {cost:.1f} trainings, and {whole:.1f} with the proofs.",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
