"""A step of the convnet and of the Transformer, against a bare loop on the same device.

python benchmarks/gpu.py [--device cuda] [--steps 40] [--rounds 5]

Both take the same batches, augmentation, precision, clipping and optimizers. The bare loop finds
its batches ready in pinned memory, and checks, logs and saves nothing. A CPU gets small models.
"""

import argparse
import contextlib
import dataclasses
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import glassrun
from glassrun._data.readers.feeds import feed_for
from glassrun._experiments.assembly import trainer_by_name
from glassrun._torch.devices import CPU, autocast, memory_in_use, pick_device, resolve_precision
from glassrun._torch.distributed.processes import ALONE
from glassrun._training.options import assembly_of
from glassrun.records._kernel import COMPILED

WORDS = 8000
# The problem, the hparams set, its changes, and further changes for a CPU.
MODELS = {
    "convnet": ("arrays", "convnet_94", "scales=[]", "widths=[8,16],batch_size=16"),
    "transformer": (
        "translate",
        "transformer_base",
        "max_length=64",
        "num_hidden_layers=1,hidden_size=32,filter_size=64,batch_size=128",
    ),
}


def write_data(folder, examples):
    """Random pictures of CIFAR-10's size, and random pairs of 16 to 48 words."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (examples, 32, 32, 3), dtype="uint8")
    np.savez(folder / "images.npz", x=images, y=np.arange(examples) % 10)
    lines = (rng.integers(WORDS, size=rng.integers(16, 49)) for _ in range(examples))
    sources = [[f"w{number}" for number in line] for line in lines]
    pairs = (f"{' '.join(words)}\t{' '.join(words[::-1])}\n" for words in sources)
    (folder / "pairs.tsv").write_text("".join(pairs), encoding="utf-8")
    glassrun.datagen("arrays", folder, source=folder / "images.npz")
    glassrun.datagen("translate", folder, source=folder / "pairs.tsv", vocabulary="words")


def bare_loop(trainer, device, count):
    reader, transform = trainer.data, trainer.data.transform
    plain = dataclasses.replace(reader, transform=None)
    with contextlib.closing(feed_for(plain, trainer.seed, ALONE, CPU)) as feed:
        batches = [feed.batch(number + 1).data for number in range(count)]
    if pinned := device.type == "cuda":
        batches = [{name: one.pin_memory() for name, one in batch.items()} for batch in batches]
    model = trainer.model()
    assembly_of(trainer).initialize(model)
    built = trainer.optimizer(model.to(device))
    optimizers = built if isinstance(built, list) else [built]
    precision, generator = resolve_precision(trainer.precision, device), torch.Generator()
    for on_host in batches:
        batch = {name: one.to(device, non_blocking=pinned) for name, one in on_host.items()}
        if transform:
            rows = torch.arange(len(next(iter(batch.values()))))
            batch = transform(batch, glassrun.BatchContext(generator, rows, rows * 0))
        with autocast(precision, device):
            loss = trainer.loss(model, batch)["loss"]
        (loss.compute() if isinstance(loss, glassrun.Mean) else loss).backward()
        if trainer.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.clip_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield


def seconds_a_step(loop, device, steps):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        next(loop)
    synchronize()
    return (time.perf_counter() - started) / steps


def compare(name, folder, device, steps, rounds):
    """The loops take turns, so that all meet the same noise. The first round warms up."""
    problem, hparams_set, hparams, for_cpu = MODELS[name]

    def trainer(nonfinite):
        return trainer_by_name(
            folder / f"{name}-{nonfinite}",
            problem=problem,
            hparams_set=hparams_set,
            hparams=f"{hparams},{for_cpu}" if device == CPU else hparams,
            data_dir=folder,
            device=device,
            nonfinite=nonfinite,
            train_steps=1_000_000,
            eval_every=1_000_000,
        )

    count = steps * (rounds + 1)
    # cuDNN prepares itself for each new shape, which the first loop to meet it would pay for.
    for _ in bare_loop(trainer("stop"), device, count):
        pass
    loops = {
        "bare": bare_loop(trainer("stop"), device, count),
        "default": trainer("stop").iterate(),
        "nonfinite=ignore": trainer("ignore").iterate(),
    }
    times = {label: [] for label in loops}
    for _ in range(rounds + 1):
        for label, loop in loops.items():
            times[label].append(seconds_a_step(loop, device, steps))
    for loop in reversed(loops.values()):
        loop.close()
    bare = times.pop("bare")[1:]
    for label, (_, *ours) in times.items():
        ratios = np.divide(ours, bare)
        print(
            f"{name}, {label}: {statistics.median(ours) * 1e3:.2f} ms a step, bare loop "
            f"{statistics.median(bare) * 1e3:.2f} ms, ratio {np.median(ratios):.2f} "
            f"({ratios.min():.2f} to {ratios.max():.2f})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="Default: the fastest present.")
    parser.add_argument("--steps", type=int, default=40, help="In each round.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    chosen = pick_device(options.device)
    logging.getLogger("glassrun").setLevel("WARNING")
    hardware = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else chosen.type
    print(
        f"{hardware}, PyTorch {torch.__version__}, {resolve_precision('auto', chosen)}, records "
        f"read by the {'compiled kernel' if COMPILED else 'slow plain path'}"
    )
    with tempfile.TemporaryDirectory() as temporary:
        write_data(Path(temporary), 200 if chosen == CPU else 5000)
        for model in MODELS:
            compare(model, Path(temporary), chosen, options.steps, options.rounds)
    if (memory := memory_in_use(chosen)) is not None:
        print(f"device memory, with three copies of a model at once: {memory / 2**30:.2f} GiB")
