"""How well `suspects` finds the labels that people got wrong in CIFAR-10N.

python benchmarks/real_data/suspects.py CIFAR_10_ARCHIVE NOISY_LABELS FOLDER

NOISY_LABELS has one label a line, in CIFAR-10's order. A run that FOLDER holds already is reused.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

import glassrun
from glassrun._recipes.images.problems import Cifar10


@glassrun.register_problem("cifar10n")
@dataclasses.dataclass(kw_only=True)
class Noisy(Cifar10):
    labels: Path | None = None

    def generate(self, split):
        examples = super().generate(split)
        if split != "train":
            return examples
        labels = np.loadtxt(self.labels, np.int64).tolist()
        return ({**one, "label": label} for one, label in zip(examples, labels, strict=True))


def main(source, labels, folder):
    if not (folder / "cifar").exists():
        glassrun.datagen(Noisy(source=source, labels=labels), folder / "data")
        names = {"problem": "cifar10n", "hparams_set": "convnet_quick", "data_dir": folder / "data"}
        glassrun.train(run_dir=folder / "cifar", **names)
    found = glassrun.debug.suspects(glassrun.Run(folder / "cifar"))
    truth = np.array([one["label"] for one in Cifar10(source=source).generate("train")])
    wrong = (np.loadtxt(labels, np.int64) != truth)[found.examples]
    # The share of pairs, of a wrong label and a right one, in which the wrong one comes first.
    auc = np.cumsum(wrong)[~wrong].sum() / (wrong.sum() * (~wrong).sum())
    print(f"{wrong.mean():.1%} of the labels are wrong. The model was asked at {found.steps}.")
    print(f"AUC {auc:.4f}; {wrong[:1000].mean():.1%} of the first 1,000 are wrong")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
