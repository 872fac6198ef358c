"""Whether a weak slice is found in a real table, and whether `compare`'s interval is honest.

    python benchmarks/real_data/slices.py TABLE.csv LABEL [FIRST_SEED]

In each trial, half the labels are flipped in a random slice of 3% to 10% of the held-out rows. It
counts as found if it shares over half of the rows that are in it or in the first slice reported.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import glassrun
from glassrun._core.program import Setup
from glassrun.debug._errors.intervals import of_difference
from glassrun.debug._errors.scoring import scored
from glassrun.debug._errors.search import highest
from glassrun.debug._errors.slices import weak_slices

TRIALS = 100


def answers_after(steps, folder):
    names = {"problem": "table", "model": "mlp", "data_dir": folder, "check": False}
    return scored(glassrun.train(run_dir=folder / f"{steps}", train_steps=steps, **names))[1]


def random_slice(columns, rng):
    while True:
        rows = True
        for name in rng.choice([*columns], rng.integers(1, 3), replace=False):
            one, other = rng.choice(values := columns[name], 2)
            if values.dtype == object:
                rows &= values == one
            else:
                rows &= (values >= min(one, other)) & (values <= max(one, other))
        if 0.03 <= rows.mean() <= 0.1:
            return rows


def main(source, label, first_seed=100):
    logging.getLogger("glassrun").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        glassrun.datagen("table", folder, source=Path(source), label=label)
        early, answers = (answers_after(steps, Path(folder)) for steps in (20, 500))
    found = false_finds = 0
    for seed in range(int(first_seed), int(first_seed) + TRIALS):
        rng = np.random.default_rng(seed)
        weak = random_slice(answers.columns, rng)
        flips = weak & (rng.random(len(weak)) < 0.5)
        labels = np.where(flips, 1 - answers.labels, answers.labels)
        conditions = next(highest(1.0 * (labels != answers.answers), answers.columns), ())
        rows = np.all([weak | ~weak, *(one.rows for one in conditions)], axis=0)
        found += (rows & weak).sum() > (rows | weak).sum() / 2
        false_finds += bool(
            weak_slices(replace(answers, errors=rng.permutation(answers.errors)), Setup())
        )
    print(f"{len(weak):,} held-out rows, of which {answers.errors.mean():.1%} are wrong")
    print(f"The planted slice is first in {found} of {TRIALS} trials.")
    print(f"With shuffled errors, a slice is reported in {false_finds}.")
    changes = answers.errors - early.errors
    for size in (100, 1000):
        low, high = np.array([of_difference(rng.choice(changes, size)) for _ in range(10_000)]).T
        covered = np.mean((low <= changes.mean()) & (changes.mean() <= high))
        print(f"On samples of {size:,}, the interval holds the whole difference {covered:.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
