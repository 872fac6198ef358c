"""A mixture's rate beside that of one source with the same examples, and the time to resume one.

Rates are of whole batches out of an InputReader, by the CPU time of the best of several rounds.
"""

import itertools
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import glassrun
from glassrun import Feature, InputReader, Mixture
from glassrun._training.step import context_of
from glassrun.records import Records, RecordWriter

ROUNDS, STEPS, FAR = 3, 1024, 10_000_000
# Shuffling costs more the further a size is below a power of two, so all are equally far.
SIZES = {"a": 30_000, "b": 15_000, "c": 15_000}
WEIGHTS = {"a": 3, "b": 2, "c": 1}
VECTORS = {"x": Feature("float32", (16,)), "y": Feature("int64")}
PICTURES = {"x": Feature("uint8", (32, 32, 3)), "y": Feature("int64")}
TOKENS = {"x": Feature("int64", (None,))}


def arrays(features, count, rng):
    if features is TOKENS:
        return {"x": [rng.integers(32_000, size=rng.integers(8, 65)) for _ in range(count)]}
    return {k: rng.integers(9, size=(count, *f.shape)).astype(f.dtype) for k, f in features.items()}


def in_memory(features, folder):
    parts = {name: arrays(features, SIZES[name], np.random.default_rng(0)) for name in WEIGHTS}
    return parts, {k: np.concatenate([one[k] for one in parts.values()]) for k in features}


def on_disk(features, folder):
    for name in WEIGHTS:
        columns = arrays(features, SIZES[name], np.random.default_rng(0))
        with RecordWriter(folder / name, features) as writer:
            for row in zip(*columns.values(), strict=True):
                writer.write(dict(zip(columns, row, strict=True)))
    parts = {name: Records(folder / name, features) for name in WEIGHTS}
    return parts, Records([folder / name for name in WEIGHTS], features)


def as_datasets(features, folder):
    parts, whole = in_memory(features, folder)

    def dataset(columns):
        return torch.utils.data.TensorDataset(*map(torch.from_numpy, columns.values()))

    return {name: dataset(one) for name, one in parts.items()}, dataset(whole)


def rates(readers, steps):
    streams, best = [iter(reader) for reader in readers], [0.0] * len(readers)
    for _, (place, stream) in itertools.product(range(ROUNDS), enumerate(streams)):
        started = time.process_time()
        for _ in itertools.islice(stream, steps):
            pass
        best[place] = max(best[place], steps / (time.process_time() - started))
    return best


def reading():
    rows, tokens = {"batch_size": 64}, {"batch_tokens": 2048}
    cases = [
        ("records of 16 numbers", on_disk, VECTORS, rows, STEPS),
        ("records of tokens", on_disk, TOKENS, rows, STEPS),
        ("records of tokens, by batch_tokens", on_disk, TOKENS, tokens, 256),
        ("records of 32x32 pictures", on_disk, PICTURES, rows, STEPS),
        ("arrays of 16 numbers", in_memory, VECTORS, rows, STEPS),
        ("arrays of 32x32 pictures", in_memory, PICTURES, rows, STEPS),
        ("a TensorDataset", as_datasets, VECTORS, rows, 64),
    ]
    for title, make, features, batching, steps in cases:
        with tempfile.TemporaryDirectory() as folder:
            parts, whole = make(features, Path(folder))
            mixed = [Mixture(parts, weights=WEIGHTS, whole_batches=one) for one in (False, True)]
            alone, *found = rates([InputReader(s, **batching) for s in (whole, *mixed)], steps)
        print(
            f"{title}: one source {alone:,.0f} batches/s. Three read at {found[0] / alone:.2f} "
            f"of that, and in whole batches at {found[1] / alone:.2f}"
        )


def loss(model, batch):
    return model(batch["x"]).square().mean()


def resuming():
    """From making the mixture to the end of the first step, in a process that has imported all."""
    rng = np.random.default_rng(0)
    sources = {f"s{n}": arrays(VECTORS, int(rng.integers(100, 50_000)), rng) for n in range(100)}

    def first_step(run_dir, weights):
        started = time.process_time()
        data = Mixture(sources, weights=weights) if weights else sources["s0"]
        reader = InputReader(data, batch_size=64)
        model = torch.nn.Linear(16, 1)
        trainer = glassrun.Trainer(model, loss, reader, run_dir=run_dir, steps=2 * FAR)
        steps = trainer.iterate()
        step = next(steps)
        taken = time.process_time() - started
        # Ten million steps would take hours, so the count is put forward before the run is saved.
        context_of(step).engine.state.number = FAR
        steps.close()
        return step.number, taken

    for title in ("one source", "100 sources, with new weights"):
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                weights = {name: rng.random() for name in sources if title != "one source"}
                number, seconds = first_step(folder, weights)
        print(f"{title}: step {number:,} is taken {seconds:.2f} s of CPU into a resume")


if __name__ == "__main__":
    logging.getLogger("glassrun").setLevel("WARNING")
    torch.set_num_threads(1)
    reading()
    resuming()
