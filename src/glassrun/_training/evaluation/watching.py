"""Follows the checkpoints of a run while another process trains it."""

import time
from collections.abc import Iterator

from torch import nn

from glassrun._runs.building import ModelSource
from glassrun._runs.checkpoints import STATE
from glassrun._runs.run import Run, run_store
from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.files import DamagedFileError, read_json


def unscored_steps(run: Run, name: str) -> Iterator[int]:
    """Each checkpoint that no watcher has scored under `name`, until the trainer has gone."""
    store, seen, announced = run_store(run), set[int](), False
    while True:
        training = store.has_trainer()  # Asked first, so that no last checkpoint is missed.
        new = [step for step in run.steps if step not in seen]
        seen.update(new)
        if unscored := [step for step in new if not store.sound_results(name, step).get("watched")]:
            yield from unscored
            announced = False
        elif training:
            if not announced:
                log.info(f"Waiting for the next checkpoint in {run.path}")
            announced = True
            _pause(store)
        else:
            _report_end(run)
            return


def wait_for_checkpoint(store: Store) -> None:
    if not store.exists():
        log.info(f"Waiting for training to start in {store.path}")
    while not store.exists():
        _pause(store)
    if not store.checkpoints.steps():
        log.info(f"Waiting for the first checkpoint in {store.path}")
    while store.has_trainer() and not store.checkpoints.steps():
        _pause(store)
    if not store.checkpoints.steps():
        raise GlassrunError(f"The trainer of {store.path} died before its first checkpoint.")


def _pause(store: Store) -> None:
    time.sleep(store.poll_seconds)
    store.refresh()


def load_unless_gone(run: Run, model: ModelSource | None, step: int) -> nn.Module | None:
    try:
        return run.load(model, step=step)
    except (GlassrunError, OSError, RuntimeError) as error:
        if step not in run.steps:
            log.info(f"The checkpoint of step {step} was pruned before it could be scored.")
        elif isinstance(error, OSError) and run_store(run).mirror:
            warn(f"{error}. The checkpoint of step {step} is not scored.")
        elif isinstance(error, DamagedFileError):
            warn(f"{error} It is not scored.")
        else:
            raise
        return None


def _report_end(run: Run) -> None:
    try:
        finished = read_json(run_store(run).checkpoints.path(run.steps[-1]) / STATE)["finished"]
    except (OSError, GlassrunError, IndexError):  # Damaged, or pruned by a trainer that came back.
        finished = None
    log.info(
        "Training has ended." if finished else "The trainer died or was stopped before the end."
    )
