"""`fork`: a new run that goes on from any step of an old one."""

import copy
import itertools
import json
import operator
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassrun._core.journal import write_entries
from glassrun._data.readers.reader import InputReader
from glassrun._experiments.assembly import RecipeTrainer
from glassrun._runs.checkpoints import CONFIG, STATE, redacted_config, verified
from glassrun._runs.history import Fork, History
from glassrun._runs.retention import Earlier, link_or_copy
from glassrun._runs.run import data_places
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import ALONE, join_processes
from glassrun._training.config import json_default
from glassrun._training.program import assemble
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import DamagedFileError, StrPath, read_json, url_in
from glassrun._util.folders import staging_of
from glassrun._util.redaction import redacted
from glassrun.debug._replay.past import reader_changes
from glassrun.debug._replay.replay import Nowhere, Replay, Subject, replaying, store_of, trainer_of
from glassrun.debug._replay.snapshot import write_snapshot
from glassrun.summary import SummaryWriter, read_events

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

    `run` is a Trainer, built as for training, or the Run of a registered model. The fork trains
    with the settings of that Trainer, so build it with another learning rate, say, to try one.

    `skip_examples` are left out of every later batch, and `skip_steps` make no update. Both are
    stored in `run_dir`, so they still hold when the fork is resumed. If `run_dir` already holds
    this very fork, nothing is copied and its Trainer is returned.
    """
    trainer, parent = trainer_of(run), store_of(run)
    processes = join_processes(pick_device(trainer.device))
    edit = Fork(
        parent=redacted(parent.location),
        after=step,
        skip_examples=_numbers("skip_examples", skip_examples),
        skip_steps=_numbers("skip_steps", skip_steps),
    )
    child, target = copy.copy(trainer), Store(run_dir)
    child.run_dir, child.resume = run_dir, "auto"
    config, own_data = parent.read_config(), list[Path]()
    if isinstance(child, RecipeTrainer):
        data_dir = child.names["data_dir"]
        if Path(data_dir).is_relative_to(parent.path.resolve()) and not target.mirror:
            folders = (one.folder.resolve() for one in child.dataset.each.values())
            own_data = [one.relative_to(parent.path.resolve()) for one in folders]
            data_dir = target.path / own_data[0].parent  # As after `fit`, the run holds its data.
        config |= (places := data_places(data_dir, target.path))
        child.names = {**child.names, **places}
    if processes.on_first(lambda: _is_there(edit, target)):
        return child
    with replaying(trainer, processes) as replay, ExitStack() as cleanup:
        edit = replace(edit, after=replay.check_step(step, first=0))
        _check_skips(edit, trainer)
        replay.seek(edit.after)
        # What a resume must keep, a fork may change, so long as the weights still fit.
        config |= {"hparams": json.loads(json.dumps(child.hparams, default=json_default))}
        config |= {"trainer": config["trainer"] | {"seed": child.seed}}
        config |= {"data": config["data"] | reader_changes(child.data, config)}
        staged, folder = Store(staging_of(target.path.resolve())), None
        if not processes.rank:
            shutil.rmtree(staged.path, ignore_errors=True)
            cleanup.callback(shutil.rmtree, staged.path, ignore_errors=True)
            folder = staged.checkpoints.path(edit.after)
        write_snapshot(replay.program, folder, config, at_an_end=_is_an_end(replay, edit.after))

        def finish() -> None:
            _check_fit(child, staged, config)
            _write(replay, staged, edit, config)
            # Links would touch the files, which the parent's readers take for edits.
            for data in own_data:
                shutil.copytree(parent.path / data, staged.path / data)
            _publish(staged.path, target)

        processes.on_first(finish)
    return child


def _is_there(edit: Fork, target: Store) -> bool:
    if History.read(target.path).forks[-1:] == [edit] and target.checkpoints.steps():
        return True
    if target.exists() or (not target.mirror and _holds_anything(target.path)):
        raise GlassrunError(
            f"{target.location} is not empty, and is not this fork. Choose a new folder."
        )
    inner, outer = (
        Path(url_in(one) or Path(one).resolve()) for one in (redacted(target.location), edit.parent)
    )
    if inner.is_relative_to(outer):
        raise GlassrunError(f"{target.location} lies inside the run. Choose a folder beside it.")
    return False


def _holds_anything(path: Path) -> bool:
    return path.exists() and (path.is_file() or any(path.iterdir()))


def _is_an_end(replay: Replay, step: int) -> bool:
    later, starts = replay.history.sitting_of(step + 1), replay.starts()
    if later and later.after == step and later.follows_an_end:
        return True
    return step in starts and bool(read_json(starts[step] / STATE)["finished"])


def _check_fit(child: Trainer, staged: Store, config: dict[str, Any]) -> None:
    """Load the snapshot as the fork will, so that one which cannot train is never made."""
    then = copy.copy(child)
    then.parallel, (step,) = "ddp", staged.checkpoints.steps()
    with ExitStack() as cleanup:
        try:
            program = assemble(
                then,
                cleanup,
                processes=ALONE,
                device=pick_device(child.device),
                outlet=Nowhere(staged.path),
                checkpoint=verified(staged.checkpoints.path(step)),
            )
        except GlassrunError as error:
            message = str(error).replace(str(staged.checkpoints.path(step)), "the run")
            raise GlassrunError(f"No fork was made. {message}") from error
    kinds = [type(one).__name__ for one in program.state.optimizers.all]
    if kinds != config["optimizers"]:
        raise GlassrunError(
            f"No fork was made. The run holds the state of {'+'.join(config['optimizers'])}, which "
            f"{'+'.join(kinds)} cannot take over. Start a new run with {option('warm_start')}."
        )


def _publish(staged: Path, target: Store) -> None:
    if not target.mirror:
        if (folder := target.path.resolve()).exists():
            folder.rmdir()
        staged.rename(folder)  # It comes last, so that a kill leaves a whole fork or none.
        return
    store = Store(target.location, training=True)
    store.claim(())
    try:
        assert store.mirror
        shutil.copytree(staged, store.path, copy_function=link_or_copy, dirs_exist_ok=True)
        store.mirror.finish()
    finally:
        store.release()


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
    store.write_config(config)
    write_entries(store.path, replay.journal[:step], after=0)
    history = replay.history.until(step)
    History(history.sittings, [*history.forks, edit]).write(store.path)
    earlier = Earlier(store.path, replay.trainer.earlier_gb)
    for number in (number for number in starts if number < step and earlier.most_bytes):
        with suppress(DamagedFileError, FileNotFoundError):  # A trainer may have just pruned it.
            start = verified(starts[number]).folder if parent.mirror else starts[number]
            if not _holds_secrets(start):
                earlier.share_with(start)
    earlier.thin([step])
    if parent.assets.is_dir():
        shutil.copytree(parent.assets, store.assets)
    _copy_curves(parent.path, store.path, ["train", *config["trainer"]["hooks"]], step)


def _holds_secrets(checkpoint: Path) -> bool:
    """One that an older release wrote may, and its checksums allow no edit."""
    config = read_json(checkpoint / CONFIG) if (checkpoint / CONFIG).is_file() else {}
    return config != redacted_config(config)


def _copy_curves(parent: Path, child: Path, folders: list[str], step: int) -> None:
    """The fork's own writers hide the events that follow `step`, as they do after any resume."""
    for folder in (".", *folders):
        results = [one for one in (parent / folder).glob("[0-9]*.json") if one.stem.isdigit()]
        events = (parent / folder).glob("events.out.tfevents.*")
        for path in (*events, *(one for one in results if int(one.stem) <= step)):
            (child / folder).mkdir(exist_ok=True)
            if path.suffix == ".hparams":  # Written anew, since an older one may hold secrets.
                with SummaryWriter(child, filename_suffix=path.suffix) as writer:
                    for event in read_events(path):
                        writer.add_hparams(event.value, {})
            else:
                shutil.copyfile(path, child / folder / path.name)
