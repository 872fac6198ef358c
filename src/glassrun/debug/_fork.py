"""`fork`: a new run that goes on from any step of an old one."""

import copy
import itertools
import operator
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassrun._experiments.assembly import RecipeTrainer
from glassrun._input.reader import InputReader
from glassrun._runs.checkpoints import STATE, staging_of
from glassrun._runs.history import Fork, History
from glassrun._runs.journal import write_entries
from glassrun._runs.retention import Earlier
from glassrun._runs.run import data_places
from glassrun._runs.store import Store
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import StrPath, local_path, read_json
from glassrun.debug._replay.replay import Replay, Subject, replaying, store_of, trainer_of
from glassrun.debug._replay.snapshot import write_snapshot

_MOST_SKIPS = 1_000_000


def fork(
    run: Subject,
    run_dir: StrPath,
    *,
    step: int,
    skip_examples: Iterable[int] = (),
    skip_steps: Iterable[int] = (),
) -> Trainer:
    """Make `run_dir` a copy of the run as it was after `step`, and return its Trainer.

        fork(trainer, "runs/b", step=1233, skip_examples=[17, 905]).run()

    It trains with the settings of the Trainer that it is given. The skips are stored, and hold
    for every trainer of the new directory. Asking for the same fork again gives its Trainer.
    """
    trainer, target = trainer_of(run), local_path(run_dir).absolute()
    edit = Fork(
        parent=store_of(run).location,
        after=step,
        skip_examples=_numbers("skip_examples", skip_examples),
        skip_steps=_numbers("skip_steps", skip_steps),
    )
    child = copy.copy(trainer)
    child.run_dir, child.resume = run_dir, "auto"
    places = {}
    if isinstance(child, RecipeTrainer):
        places = data_places(child.names["data_dir"], target)
        child.names = {**child.names, **places}
    if History.read(target).forks[-1:] == [edit]:
        return child
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise GlassrunError(f"{target} is not empty, and is not this fork. Choose a new folder.")
    with replaying(trainer) as replay:
        edit = replace(edit, after=replay.check_step(step, first=0))
        _check_skips(edit, trainer)
        replay.seek(edit.after)
        # One rename comes last, so that a kill leaves a whole fork or none.
        shutil.rmtree(staging := staging_of(target), ignore_errors=True)
        try:
            _write(replay, Store(staging), edit, replay.store.read_config() | places)
            if target.exists():
                target.rmdir()
            staging.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return child


def _numbers(name: str, given: Iterable[int]) -> list[int]:
    try:
        numbers = list(map(operator.index, itertools.islice(given, _MOST_SKIPS + 1)))
    except TypeError as error:
        raise GlassrunError(f"{option(name)} takes a list of whole numbers: {error}.") from error
    if len(numbers) > _MOST_SKIPS:
        raise GlassrunError(f"{option(name)} takes at most {_MOST_SKIPS:,} numbers.")
    return sorted(set(numbers))


def _check_skips(edit: Fork, trainer: Trainer) -> None:
    if edit.skip_steps and edit.skip_steps[0] <= edit.after:
        raise GlassrunError(
            f"The fork goes on after step {edit.after}, too late to skip step {edit.skip_steps[0]}."
            " Fork from an earlier step."
        )
    if not edit.skip_examples:
        return
    if not isinstance(trainer.data, InputReader):
        raise GlassrunError(
            "Only an InputReader numbers its examples, so none of this data's can be skipped. "
            f"Use {option('skip_steps')}."
        )
    count = len(trainer.data._source)
    if wrong := [number for number in edit.skip_examples if not 0 <= number < count]:
        raise GlassrunError(f"There is no example {wrong[0]}. They run from 0 to {count - 1}.")


def _write(replay: Replay, store: Store, edit: Fork, config: dict[str, Any]) -> None:
    parent, step, starts = replay.store, edit.after, replay.starts()
    later = replay.history.sitting_of(step + 1)
    at_an_end = bool(later and later.after == step and later.follows_an_end)
    at_an_end |= step in starts and bool(read_json(starts[step] / STATE)["finished"])
    write_snapshot(replay.program, store.checkpoints.path(step), config, at_an_end=at_an_end)
    store.write_config(config)
    write_entries(store.path, replay.journal[:step], after=0)
    history = replay.history.until(step)
    History(history.sittings, [*history.forks, edit]).write(store.path)
    earlier = Earlier(store.path, replay.trainer.earlier_gb)
    for number in (number for number in starts if number < step and earlier.most_bytes):
        earlier.share_with(starts[number])
    earlier.thin([step])
    if parent.assets.is_dir():
        shutil.copytree(parent.assets, store.assets)
    _copy_curves(parent.path, store.path, ["train", *config["trainer"]["hooks"]], step)


def _copy_curves(parent: Path, child: Path, folders: list[str], step: int) -> None:
    """The fork's own writers hide the events that follow `step`, as they do after any resume."""
    for folder in (".", *folders):
        results = [one for one in (parent / folder).glob("[0-9]*.json") if one.stem.isdigit()]
        events = (parent / folder).glob("events.out.tfevents.*")
        for path in (*events, *(one for one in results if int(one.stem) <= step)):
            (child / folder).mkdir(exist_ok=True)
            shutil.copyfile(path, child / folder / path.name)
