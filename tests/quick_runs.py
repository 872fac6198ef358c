"""Small runs of registered models, for the tests of what is done with a run."""

import random

import glassrun
from glassrun._data.tables.problem import TableProblem
from glassrun._experiments.assembly import trainer_by_name

TOWNS = ["Oslo", "Rome", "Köln"]
FORMULA = "=1+1"


def train(folder, problem, model, *, steps=10, **hparams):
    glassrun.datagen(problem, folder / "data")
    return trainer_by_name(
        folder / "run",
        problem=problem.name,
        model=model,
        hparams={"train_steps": steps, **hparams},
        data_dir=folder / "data",
        eval_every=0,
    ).run()


def people(folder):
    """A table whose label says whether the town is Rome, with a class that looks like a formula."""
    rng, lines = random.Random(0), ["age,town,income,label"]
    for town in TOWNS * 40:
        label = FORMULA if town == "Rome" else "no, not Rome"
        lines.append(f'{rng.randint(18, 80)},{town},{rng.uniform(0, 5):.2f},"{label}"')
    (folder / "people.csv").write_text("\n".join(lines), encoding="utf-8")
    return TableProblem(source=folder / "people.csv")
