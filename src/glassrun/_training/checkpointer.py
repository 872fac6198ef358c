"""Keeps a program's state in its run's store: at the start of a sitting, and as it goes on."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glassrun._core.attributes import settings_in
from glassrun._runs.building import Rebuildable
from glassrun._runs.checkpoints import (
    AVERAGE,
    CONFIG,
    MODEL,
    OPTIMIZER,
    PARTS,
    Checkpoint,
    verified,
)
from glassrun._runs.saver import Saver
from glassrun._runs.store import Store
from glassrun._runs.tensor_files import pack
from glassrun._torch.clock import clock
from glassrun._torch.devices import CPU
from glassrun._torch.digests import signatures
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import cloned, to_device
from glassrun._training import config, restoring
from glassrun._training.left_out import LeftOut
from glassrun._training.options import Options
from glassrun._training.program import Program
from glassrun._training.recorder import Recorder
from glassrun._training.reporting import Reporter
from glassrun._training.soundness import Soundness
from glassrun._training.step import Step, restored_step
from glassrun._training.stopping import ENDINGS
from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.signals import Interrupted
from glassrun.summary._step import current_step

_SECONDS_TO_MEET = 3.0


def claim(options: Options, store: Store, processes: Processes) -> Checkpoint | None:
    """Become the run's one trainer, and find the checkpoint to go on from."""
    found = processes.on_first(lambda: _claim(options, store))
    if not (processes.rank and store.mirror):
        return found
    store.refresh()  # This may be another machine, with a copy of its own.
    return found and verified(store.checkpoints.path(found.state["step"]))


def _claim(options: Options, store: Store) -> Checkpoint | None:
    store.claim(options.hooks)
    if options.resume == "never" and store.exists():
        raise GlassrunError(
            f"{store.location} already holds a run, and resume is 'never'. "
            "Choose a new run directory."
        )
    return None if options.resume == "restart" else store.checkpoints.newest_sound()


class Keeper:
    """`step` is the last one taken. `is_yielded` says whether the caller's loop has seen it."""

    def __init__(
        self,
        options: Options,
        program: Program,
        store: Store,
        checkpoint: Checkpoint | None,
        reporter: Reporter,
        cleanup: ExitStack,
    ) -> None:
        self.options, self.program, self.store, self.reporter = options, program, store, reporter
        self.state, self.processes = program.state, program.engine.forward.processes
        self.step: Step | None = None
        self.is_yielded, self.is_saved, self.finished = True, True, False
        self.is_finishing = False
        self._last: Mapping[str, Any] | None = None
        earlier = store.read_config() if checkpoint else {}
        self._recorder = Recorder(store.path, program, checkpoint, options.earlier_gb)
        cleanup.callback(self._recorder.write)
        self.config = config.describe(options, program, earlier)
        if checkpoint:
            config.check_resumable(options, earlier, self.config)
            self._resume(checkpoint, earlier)
        else:
            program.stopping.start_clock(0.0)
        kept = program.rebuildable if not options.save_frozen else Rebuildable(set(), [])
        self._left_out = LeftOut(self.state.model, kept)
        self._soundness = Soundness(self.state, tolerant=options.nonfinite == "ignore")
        # State that cannot be saved fails now, and not at the first save.
        pack({name: part.state_dict() for name, part in self.state.parts.items()})
        saver = Saver(self.processes.aside, self._before_save, self._prune)
        self.saver = cleanup.enter_context(saver)
        self.processes.on_first(lambda: self._prepare_store(earlier))
        if self._recorder.can_keep_start():
            self._save(self._recorder.earlier.path(0))
            self.saver.wait()

    def unfinished_step(self) -> Step | None:
        """The last step of the sitting before, if its hooks or the run's end were cut short."""
        program, last = self.program, self._last
        ending = self.processes.any([program.stopping.ending(self.state.number)])[0]
        if last is None or not (ending or self.processes.any([not self.is_yielded])[0]):
            return None
        if share := program.feed.batch(self.state.number):
            self.step, self.is_saved = restored_step(program.scene, share, last), False
            current_step.set(self.state.number)
        return self.step

    def note(self, step: Step) -> None:
        self.step, self.is_yielded, self.is_saved = step, False, False
        self._recorder.note(step)

    def prepare_saving(self) -> None:
        """Call it once the optimizers have made their state."""
        left_out = self._left_out.names()
        self.saver.prepare(checkpoint_trees(self.state.state_dict(), left_out))

    def save(self, ending: int = 0, processes: Processes | None = None) -> None:
        self.store.confirm_restart()
        if ending or not self.is_saved:
            self._save(self.store.checkpoints.path(self.state.number), ending, processes)

    def _save(self, folder: Path, ending: int = 0, processes: Processes | None = None) -> None:
        self.saver.wait()
        self.store.check_claim()
        self._recorder.write()
        processes = processes or self.processes.aside
        program, state = self.program, self.state
        program.scene.mode.settle()
        whole = state.state_dict()
        not_finite = self._soundness.check(whole, processes)
        left_out = self._left_out.describe(processes, self.store.path)
        last = (
            self._last if self.step is None else self.step._saved() | {"yielded": self.is_yielded}
        )
        position = program.feed.state_after(state.number)
        own = {"data": position, "last_step": last, "structure": program.structure}
        files = checkpoint_trees(whole, left_out["left_out"])
        files[PARTS] = from_each_process(processes, whole["parts"] | own)
        summary = {
            "step": state.number,
            "seconds": program.stopping.elapsed,
            "skipped_steps": state.skipped,
            "finished": {"because": ENDINGS[ending], "limits": self._limits()} if ending else None,
            "attributes": settings_in(whole["parts"]["attributes"]),
            "reads_step": clock.was_read,
            "not_finite": not_finite,
            "first_process_only": processes.size < self.processes.size,
            **left_out,
        }
        self.saver.save(
            folder, summary, files, {CONFIG: json.dumps(self.config, indent=2).encode()}
        )
        self.is_saved = True

    @contextmanager
    def saving_after_trouble(self) -> Iterator[None]:
        """An error, or a signal that cuts an evaluation short, saves the last good step first."""
        try:
            yield
        except Interrupted:
            self.save()
            self.finish()
            raise self.interrupted() from None
        except (Exception, SystemExit):
            self._rescue()
            raise

    def finish(self, processes: Processes | None = None) -> None:
        """Wait until the last save is safe, in a bucket too. Raises if it is not."""
        group, mirror = processes or self.processes.aside, self.store.mirror
        self.is_finishing = True
        self.saver.finish(group)
        if mirror:
            self.reporter.flush()
            group.on_first(mirror.finish)

    def interrupted(self) -> Interrupted:
        log.info(f"Stopped by a signal. Step {self.state.number} is saved: run again to go on.")
        return Interrupted()

    def _rescue(self) -> None:
        """With the other processes if they have failed too, and otherwise alone, if that can be."""
        state, group = self.state, self.processes.aside
        # What fails at once is a mistake in the set-up, which a checkpoint would hold the run to.
        self.is_saved |= state.number == 1 and bool(self.program.hooks.owed)
        try:
            self.saver.wait()
            if group.all_arrive(_SECONDS_TO_MEET):
                reports = group.gather((state.number, state.is_whole, self.is_saved))
                if set(reports) == {(state.number, True, False)}:
                    self.save()
                self.finish()  # No process leaves before that, or a launcher ends them all.
            elif self.processes.rank == 0:
                if self._can_save_alone():
                    self.save(processes=ALONE)
                self.finish(ALONE)
        except Exception as error:  # The first error is the one to raise.
            log.warning(f"Step {state.number} could not be saved: {error}")
        else:
            if state.number in self.store.checkpoints.steps():
                log.info(f"Step {state.number} is saved.")

    def _can_save_alone(self) -> bool:
        if self.is_saved or not self.state.is_whole:
            return False
        position = self.program.feed.state_after(self.state.number) or {}
        return not self.program.engine.forward.sharded and "digest" not in position

    def _resume(self, checkpoint: Checkpoint, earlier: Mapping[str, Any]) -> None:
        stopping = self.program.stopping
        self._last = restoring.restore(self.program, checkpoint, earlier)
        ended, number = checkpoint.state["finished"], self.state.number
        most = stopping.steps or math.inf
        if ended:
            self._last = None
            stopping.reopen()
        self.is_yielded = not self._last or self._last["yielded"]
        for name in self.program.hooks.owed[:1]:
            log.info(f"The hook {name!r} was cut short, and runs again on what it had changed.")
        as_it_ended = bool(ended) and ended["limits"] == self._limits()
        self.finished = as_it_ended or number > most or (number == most and self._last is None)

    def _limits(self) -> dict[str, Any]:
        """A run that ended early stays finished for as long as these stay the same."""
        return {**self.program.stopping.limits(), "hooks": sorted(self.options.hooks)}

    def _prepare_store(self, earlier: Mapping[str, Any]) -> None:
        store, number, existed = self.store, self.state.number, self.store.exists()
        folders = {*self.options.hooks, self.program.stopping.monitor.hook} if existed else set()
        if existed and self.options.resume == "restart":
            log.info(f"Replacing the run in {store.location}, to start afresh.")
            store.begin_restart({*folders, *store.read_config()["trainer"]["hooks"]})
        elif existed and not number:
            log.info(f"The run in {store.location} has no checkpoint yet, so it starts again.")
        store.clear_after(number, folders)
        self._prune()
        if self.finished:
            log.info(
                f"The run in {store.location} had already finished, at step {number}. Give it more "
                f"{self.program.stopping.exhausted(number)} to go on, or "
                f"{option('resume', 'restart')} to delete it and start afresh."
            )
            return
        store.write_config(self.config)
        self._recorder.begin(self.config)
        if number:
            log.info(f"Resuming the run in {store.location} from step {number}.")
        else:
            self.options._write_assets(store.assets)
        if earlier.get("hparams") != self.config["hparams"]:
            first = self.state.optimizers.initial[0][0]
            row = {
                "optimizer": "+".join(self.config["optimizers"]),
                "learning_rate": first.get("initial_lr", first.get("lr")),
                "batch_size": self.config["data"].get("batch_size"),
                "seed": self.options.seed,
            }
            self.reporter.log_hparams(self.options._dashboard_row(row))
        self.reporter.track(self.options.tracker, self.config)
        if store.mirror:
            store.mirror.push_soon()

    def _before_save(self) -> None:
        self.reporter.flush()
        self._recorder.sync()

    def _prune(self) -> None:
        earlier = self._recorder.earlier
        self.store.prune(self.options.keep, self.program.stopping.monitor, earlier.adopt)
        earlier.thin(self.store.checkpoints.steps())
        if self.store.mirror:
            self.store.mirror.push_soon()


def checkpoint_trees(state: Mapping[str, Any], left_out: list[str]) -> dict[str, Any]:
    omitted = set(left_out)
    return {
        MODEL: {name: one for name, one in state["model"].items() if name not in omitted},
        OPTIMIZER: state["optimizer"],
        **({AVERAGE: state["average"]} if state["average"] else {}),
    }


def from_each_process(processes: Processes, parts: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each part's state on each process. Only what differs from the first's is sent."""
    if processes.size == 1:
        return {name: [state] for name, state in parts.items()}
    packed = {name: pack(state) for name, state in parts.items()}
    marks = {k: (p.structure, signatures(list(p.tensors.values()))) for k, p in packed.items()}
    first = processes.on_first(lambda: marks)
    differing = {k: to_device(cloned(v), CPU) for k, v in parts.items() if marks[k] != first[k]}
    others = processes.gather(differing)[1:]
    same = restoring.SAME_AS_FIRST
    return {
        name: [state, *(one.get(name, same) for one in others)] for name, state in parts.items()
    }
