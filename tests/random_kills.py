"""Kills a training run at random moments, with an evaluator watching and keep=1.

    python tests/random_kills.py 200
    python tests/random_kills.py 20 bucket    # in S3 on loopback, with the local cache wiped too

Each trainer and evaluator is a process of its own, forked after the imports so that the kills
land in start-up, training, saving and pruning rather than in `import torch`.
"""

import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import ordeal
import torch
import toys
from buckets import s3_service

import glassrun
from glassrun.summary import read_scalars

FORK = multiprocessing.get_context("fork")


def train(run_dir, steps):
    ordeal.trainer(run_dir, steps=steps, save_every=2, keep=1).run()


def watch(run_dir):
    ordeal.evaluator().watch(run_dir, ordeal.Net, name="watched")


def started(job, *arguments):
    process = FORK.Process(target=job, args=arguments)
    process.start()
    return process


def newest(run_dir):
    return max(glassrun.Run(run_dir).steps, default=0)


def main(kills, folder, url=None):
    torch.set_num_threads(1)
    logging.getLogger("glassrun").setLevel("WARNING")
    rng, killed, whole = random.Random(0), url or folder / "killed", folder / "whole"
    train(folder / "warm-up", 2)
    train(killed, 3)  # Hooks also run at the end, so end where the one that nudges runs anyway.
    watcher, watchers = None, 0
    for _ in range(kills):
        if url:
            shutil.rmtree(Path(os.environ["GLASSRUN_CACHE"], "training"), ignore_errors=True)
        before, trainer = newest(killed), started(train, killed, 10**9)
        # Half of the kills wait for progress first, so that a slow machine still advances.
        if rng.random() < 0.5:
            while newest(killed) == before and trainer.is_alive():
                time.sleep(0.005)
        if watcher is None or not watcher.is_alive():
            assert watcher is None or watcher.exitcode == 0, "An evaluator failed."
            watcher, watchers = started(watch, killed), watchers + 1
        time.sleep(rng.uniform(0, 1.5 if url else 0.25))
        trainer.kill()
        trainer.join()
        assert trainer.exitcode == -9, "A trainer failed."
        assert newest(killed) >= before, "The run went backwards."
    steps = newest(killed) + 5
    for run_dir in (killed, whole):
        train(run_dir, steps)
    watcher.join()
    assert watcher.exitcode == 0, "An evaluator failed."
    for file in ("model", "average", "optimizer"):
        toys.assert_identical(toys.weights(killed, file=file), toys.weights(whole, file=file))
    killed = glassrun.Run(killed).path
    ours, theirs = (read_scalars(run_dir)["train"]["loss"] for run_dir in (killed, whole))
    assert (ours.steps.tolist(), ours.values.tolist()) == (
        theirs.steps.tolist(),
        theirs.values.tolist(),
    )
    scored = len(list(killed.glob("watched/*.json")))
    print(
        f"{kills} kills over {steps} steps: weights, optimizer and loss curve are bit-identical. "
        f"{watchers} evaluators scored {scored} checkpoints, and none failed."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["GLASSRUN_CACHE"] = f"{temporary}/cache"
        if sys.argv[2:] == ["bucket"]:
            with s3_service(Path(temporary)):
                main(int(sys.argv[1]), Path(temporary), "s3://runs/killed")
        else:
            main(int(sys.argv[1]), Path(temporary))
