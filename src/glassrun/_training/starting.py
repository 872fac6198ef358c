"""Begins an attempt: claims the run, builds the program, and puts it back as the run left it."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from glassrun._core.journal import entries_of, read_journal, write_entries
from glassrun._core.journal_writer import JournalWriter
from glassrun._runs.checkpoints import Checkpoint, verified
from glassrun._runs.differences import differences
from glassrun._runs.history import Attempt, History
from glassrun._runs.states import read_state
from glassrun._runs.store import Store
from glassrun._runs.tensor_files import pack
from glassrun._torch.clock import steps_trained
from glassrun._torch.distributed.processes import Processes, join_processes
from glassrun._torch.distributed.stalls import StallWatch
from glassrun._training import config
from glassrun._training.checkpointer import Checkpointer
from glassrun._training.loop import Loop, limits_of
from glassrun._training.migrations import migrated
from glassrun._training.options import Options, assembly_of
from glassrun._training.program import TrainingProgram
from glassrun._training.redone import RedoneSteps
from glassrun._training.reporting import Reporter
from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.signals import StopSignals


def start(
    options: Options, device: torch.device, signals: StopSignals, cleanup: ExitStack
) -> Loop | None:
    """None if the run had already finished."""
    processes = join_processes(device)
    if processes.rank:
        cleanup.callback(log.setLevel, log.level)
        log.setLevel("WARNING")
    watch = cleanup.enter_context(StallWatch(processes))
    store = Store(options.run_dir, training=True)
    cleanup.callback(store.release)
    checkpoint = _claim(options, store, processes)
    stored = store.read_config() if checkpoint else {}
    history = processes.on_first(lambda: History.read(store.path) if checkpoint else History())
    reporter = Reporter(store, checkpoint.state["step"] if checkpoint else 0, processes.rank == 0)
    cleanup.push(reporter.close)

    def is_interrupted() -> bool:
        watch.beat()
        return bool(signals.received)

    _warn_of_trained_module(options)
    program = TrainingProgram(options, processes, device, reporter, is_interrupted)
    program.build(cleanup, checkpoint, forks=history.forks)
    settings = config.describe(options, program, stored)
    is_finished = False
    if checkpoint:
        config.check_resumable(options, stored, settings)
        is_finished = _resume(program, checkpoint, stored)
    else:
        program.stopping.start_clock(0.0)
    # State that cannot be saved fails now, and not at the first save.
    pack({name: part.state_dict() for name, part in program.train_state.parts.items()})

    redone = _redone_steps(store, history, program.number, settings)
    journal = JournalWriter(store.path, redone.compare)
    cleanup.callback(journal.write)
    checkpointer = Checkpointer(program, reporter, journal, settings)
    cleanup.enter_context(checkpointer.saver)
    watch.progress, watch.is_saving = program.progress, checkpointer.is_busy

    def prepare_store() -> None:
        _clear(program, store)
        checkpointer.prune()
        if not is_finished:
            _write_start(program, store, history, settings, checkpoint)
            checkpointer.earlier.forget_from(program.number + bool(checkpoint))
            _tell_dashboards(program, reporter, settings, stored)

    processes.on_first(prepare_store)
    if is_finished:
        log.info(
            f"The run in {store.location} had already finished, at step {program.number}. Give it "
            f"more {program.stopping.exhausted(program.number)} to go on, or "
            f"{option('resume', 'restart')} to delete it and start afresh."
        )
        checkpointer.finish()
        return None
    if not checkpoint:
        checkpointer.save_start()
    return Loop(program, checkpointer, reporter, journal)


def _claim(options: Options, store: Store, processes: Processes) -> Checkpoint | None:
    """Become the run's one trainer, and find the checkpoint to go on from."""

    def claim() -> Checkpoint | None:
        store.claim(options.hooks)
        if options.resume == "never" and store.exists():
            raise GlassrunError(
                f"{store.location} already holds a run, and resume is 'never'. "
                "Choose a new run directory."
            )
        return None if options.resume == "restart" else store.checkpoints.newest_sound()

    found = processes.on_first(claim)
    if not (processes.rank and store.mirror):
        return found
    store.refresh()  # This may be another machine, with a copy of its own.
    return found and verified(store.checkpoints.path(found.state["step"]))


def _warn_of_trained_module(options: Options) -> None:
    trained = steps_trained(options.model) if isinstance(options.model, nn.Module) else 0
    if trained and options.resume == "restart":
        log.warning(
            f"The model is a module with the weights of step {trained}, and the new run starts "
            "from those. For fresh ones, build it again, or give the function that builds it."
        )


def _resume(program: TrainingProgram, checkpoint: Checkpoint, stored: Mapping[str, Any]) -> bool:
    """Returns whether nothing is left to do."""
    program.restore(migrated(read_state(checkpoint, program.model), program.train_state, stored))
    ended, most = checkpoint.state["finished"], program.stopping.steps or math.inf
    if ended:
        program.stopping.reopen()
    for name in program.hooks.pending[:1]:
        log.info(f"The hook {name!r} was cut short, and runs again on what it had changed.")
    if ended and ended["limits"] == limits_of(program):
        return True
    return program.number > most or (program.number == most and program.last_result is None)


def _redone_steps(
    store: Store, history: History, after: int, settings: Mapping[str, Any]
) -> RedoneSteps:
    """Those that the attempt which took the next step went on to take."""
    if (attempt := history.attempt_of(after + 1)) is None:
        return RedoneSteps(entries_of([]), {})
    end = next((one.after for one in history.attempts if one.after > after), None)
    return RedoneSteps(read_journal(store.path)[:end], differences(attempt.settings, settings))


def _clear(program: TrainingProgram, store: Store) -> None:
    """Of the run that a restart replaces, or of what lies past the restored step."""
    options, existed = program.options, store.exists()
    folders = {*options.hooks, program.stopping.monitor.hook} if existed else set()
    if existed and options.resume == "restart":
        log.info(f"Replacing the run in {store.location}, to start afresh.")
        store.begin_restart({*folders, *store.read_config()["trainer"]["hooks"]})
    elif existed and not program.number:
        log.info(f"The run in {store.location} has no checkpoint yet, so it starts again.")
    store.clear_after(program.number, folders)


def _write_start(
    program: TrainingProgram,
    store: Store,
    history: History,
    settings: dict[str, Any],
    checkpoint: Checkpoint | None,
) -> None:
    state, number = program.train_state, program.number
    schedulers = pack(state.schedulers.state_dict()["initial"])
    attempt = Attempt(
        after=number,
        settings=settings,
        optimizers=pack(state.optimizers.initial).structure,
        schedulers=None if schedulers.tensors else schedulers.structure,
        follows_an_end=bool(checkpoint and checkpoint.state["finished"]),
        epoch=(program.feed.state_after(number) or {}).get("epoch", 0),
    )
    store.write_config(settings)
    History([*history.until(number).attempts, attempt], history.forks).write(store.path)
    write_entries(store.path, entries_of([]), after=number)
    if number:
        log.info(f"Resuming the run in {store.location} from step {number}.")
    else:
        assembly_of(program.options).write_assets(store.assets)


def _tell_dashboards(
    program: TrainingProgram,
    reporter: Reporter,
    settings: Mapping[str, Any],
    stored: Mapping[str, Any],
) -> None:
    options = program.options
    if stored.get("hparams") != settings["hparams"]:
        first = program.train_state.optimizers.initial[0][0]
        row = {
            "optimizer": "+".join(settings["optimizers"]),
            "learning_rate": first.get("initial_lr", first.get("lr")),
            "batch_size": settings["data"].get("batch_size"),
            "seed": options.seed,
        }
        reporter.log_hparams({**assembly_of(options).dashboard_names, **options.hparams} or row)
    reporter.track(options.tracker, settings)
    if reporter.store.mirror:
        reporter.store.mirror.push_soon()
