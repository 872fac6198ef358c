"""`fork`: a new run that goes on from any step of an old one."""

import itertools
import operator
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import glassrun
from glassrun._core.journal import first_difference, write_entries
from glassrun._data.readers.examples import examples_of
from glassrun._runs.checkpoints import CONFIG, STATE, Checkpoint, redacted_config, verified
from glassrun._runs.history import Fork, History
from glassrun._runs.past import all_checkpoints, journal_of, weight_checksums
from glassrun._runs.retention import Earlier, link_or_copy
from glassrun._runs.states import summary_of, write_state
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import join_processes
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import DamagedFileError, StrPath, read_json, url_in
from glassrun._util.folders import staging_of
from glassrun._util.redaction import redacted
from glassrun.debug._replay import Replay, Subject, replaying, store_of, trainer_of
from glassrun.summary import SummaryWriter, read_events

_MOST_SKIPS = 1_000_000


def fork(
    run: Subject,
    run_dir: StrPath,
    *,
    step: int,
    skip_examples: Iterable[int] = (),
    skip_steps: Iterable[int] = (),
) -> "glassrun.Trainer":
    """Make `run_dir` a copy of the run as it was after `step`, and return its Trainer.

        fork(trainer, "runs/b", step=1233, skip_examples=[17, 905]).run()

    `run` is a Trainer, built as for training, or the Run of a registered model. The fork trains
    with the settings of that Trainer, so build it with another learning rate, say, to try one.

    `skip_examples` are left out of every later batch, and `skip_steps` make no update. Both are
    stored in `run_dir`, so they still hold when the fork is resumed. If `run_dir` already holds
    this very fork, nothing is copied and its Trainer is returned.
    """
    trainer, parent, target = trainer_of(run), store_of(run), Store(run_dir)
    processes = join_processes(pick_device(trainer.device))
    edit = Fork(
        parent=redacted(parent.location),
        after=step,
        skip_examples=_numbers("skip_examples", skip_examples),
        skip_steps=_numbers("skip_steps", skip_steps),
    )
    child, changes, own_data = trainer._forked(target, parent)
    config = parent.read_config() | changes
    if processes.on_first(lambda: _is_there(edit, parent, target)):
        return child
    staged = Store(staging_of(target.path.resolve()))
    with replaying(trainer, together=True) as replay, ExitStack() as cleanup:
        edit = replace(edit, after=replay.check_step(step, first=0))
        replay.seek(edit.after)
        state = replay.program.state()
        _check_skips(edit, replay)
        if _is_an_end(replay, edit.after):
            ending = {"because": "its parent ended here", "limits": {}}
            state.summary = {**state.summary, "finished": ending}

        def write() -> None:
            shutil.rmtree(staged.path, ignore_errors=True)
            cleanup.callback(shutil.rmtree, staged.path, ignore_errors=True)
            start = Checkpoint(staged.checkpoints.path(edit.after), summary_of(state))
            own = child._settings_as_fork(config, start, state.model)
            write_state(start.folder, state, own)
            _write(replay, staged, edit, own, trainer.earlier_gb)
            # Links would touch the files, which the parent's readers take for edits.
            for data in own_data:
                shutil.copytree(parent.path / data, staged.path / data)
            _publish(staged.path, target)

        processes.on_first(write)
    return child


def _is_there(edit: Fork, parent: Store, target: Store) -> bool:
    if History.read(target.path).forks[-1:] == [edit] and target.checkpoints.steps():
        if not _have_same_past(parent, target, edit.after):
            raise GlassrunError(
                f"{target.location} is a fork of an earlier run in {edit.parent}, which has been "
                "trained anew since. Choose a new folder, or delete that one."
            )
        return True
    if target.exists() or (not target.mirror and _holds_anything(target.path.resolve())):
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
    later, starts = replay.history.attempt_of(step + 1), all_checkpoints(replay.store)
    if later and later.after == step and later.follows_an_end:
        return True
    return step in starts and bool(read_json(starts[step] / STATE)["finished"])


def _have_same_past(parent: Store, fork: Store, step: int) -> bool:
    if not step:
        starts = [weight_checksums(one).get(0) for one in (parent, fork)]
        return None in starts or starts[0] == starts[1]
    first, second = (journal_of(one)[:step] for one in (parent, fork))
    return len(first) == len(second) and first_difference(first, second) is None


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


def _check_skips(edit: Fork, replay: Replay) -> None:
    if edit.skip_steps and edit.skip_steps[0] <= edit.after:
        raise GlassrunError(
            f"The fork goes on after step {edit.after}, too late to skip step {edit.skip_steps[0]}."
            " Fork from an earlier step."
        )
    if not edit.skip_examples:
        return
    data = examples_of(replay.program.setup.data)
    if data is None or (edit.after < replay.last and replay.batch().examples is None):
        raise GlassrunError(
            "This data does not number its examples, so none can be skipped. That takes an "
            "InputReader, or a DataLoader over an indexed dataset, with a row for each example. "
            f"Use {option('skip_steps')}."
        )
    if wrong := [number for number in edit.skip_examples if not 0 <= number < data.count]:
        raise GlassrunError(f"There is no example {wrong[0]}. They run from 0 to {data.count - 1}.")


def _write(
    replay: Replay, store: Store, edit: Fork, config: dict[str, Any], earlier_gb: float
) -> None:
    parent, step, starts = replay.store, edit.after, all_checkpoints(replay.store)
    store.write_config(config)
    write_entries(store.path, replay.journal[:step], after=0)
    history = replay.history.until(step)
    History(history.attempts, [*history.forks, edit]).write(store.path)
    earlier = Earlier(store.path, earlier_gb)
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
