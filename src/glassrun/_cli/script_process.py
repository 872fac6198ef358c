"""The process of a questioned script. It runs up to its first step, and then does jobs there."""

import copy
import functools
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from glassrun._recording.counters import Counters
from glassrun._recording.harmless import hold_back, refusals
from glassrun._recording.question import Again, Question, Share
from glassrun._recording.running import HASH_SEED, seed_chance
from glassrun._recording.script import Script
from glassrun._util.errors import GlassrunError, GlassrunWarning, in_command, log
from glassrun._util.patching import Patches
from glassrun._util.stops import debug, when_reached


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    question, scratch, forgets_hash_seed = pickle.loads(connection.recv_bytes())
    if forgets_hash_seed:
        del os.environ[HASH_SEED]
    try:
        hold_back(Path(scratch), hidden=question.hidden, allow_programs=question.allow_programs)
        _Host(question, connection).start()
    except KeyboardInterrupt:
        _leave()
    except BaseException as error:
        connection.recv_bytes()
        _answer(connection, error, [])
        _leave()


class _Host:
    def __init__(self, question: Question, connection: Connection) -> None:
        self._question, self._connection = question, connection
        self._script = Script(question.words, "shown" if question.is_shown else "aside")
        self._patches, self._watching = Patches(), Patches()
        self._counters = Counters(self._patches, question.functions)
        self._subject: Callable[[], Any] | None = None

    def start(self) -> NoReturn:
        question, script = self._question, self._script
        if question.is_recorded:
            seed_chance(self._patches, question.entropy)
        else:
            self._patches.after_import("glassrun._training.trainer", self._await_trainer)
        self._patches.after_import("torch", self._watch)
        if question.stop_at and not question.rank:
            file, line, name = question.stop_at
            when_reached(
                lambda frame: (frame.f_code.co_filename, frame.f_code.co_name) == (file, name),
                lambda frame: line in (0, frame.f_lineno),
                debug,
            )
        script.go_on()
        if not self._subject or (script.has_ended and not question.is_check):
            wanted = "starting a glassrun.Trainer" if question.run_dir else "training"
            error = script.ending(
                f"without {'taking a step' if question.is_recorded else wanted}",
                "Give any arguments that it needs after its name.",
            )
            if question.advice and error is not script.error:  # That would be a refusal.
                error = GlassrunError(f"{error}\n{question.advice}")
            raise error
        _serve(self._connection, self._subject())

    def _watch(self, torch: ModuleType) -> None:
        from glassrun._recording.questioning import prepare

        # The run of a Trainer needs no watching, and its script may take other steps before it.
        if self._question.is_recorded or not self._question.run_dir:
            self._subject = prepare(
                self._script, self._question, self._watching, self._counters, self._gather
            )

    def _gather(self, value: Any) -> list[Any]:
        """Through the command's process, since the script may have closed its own group."""
        self._connection.send_bytes(pickle.dumps((Share(pickle.dumps(value)), [])))
        return list(map(pickle.loads, self._connection.recv()))

    def _await_trainer(self, module: ModuleType) -> None:
        module.on_start.set(functools.partial(self._take_over, module))

    def _take_over(self, module: ModuleType, trainer: Any) -> None:
        """The jobs run inside the script, where its open files and temporary folders are."""
        module.on_start.set(None)
        self._watching.close()
        self._script.speak("shown")
        trainer, question = copy.copy(trainer), self._question
        trainer.run_dir = question.run_dir or trainer.run_dir
        trainer.device = question.device or trainer.device
        _serve(self._connection, trainer)


class _Notices(logging.Handler):
    """They go to the command's own process, since the script may have redirected its streams."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())

    def warn(self, message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, GlassrunWarning):
            self.lines.append(f"warning: {message}")


def _serve(connection: Connection, subject: Any) -> NoReturn:
    in_command.set(True)
    log.handlers, log.propagate = [notices := _Notices()], False
    warnings.showwarning = notices.warn  # type: ignore[assignment]
    warnings.simplefilter("default", GlassrunWarning)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            message = connection.recv_bytes()
            try:
                job, arguments, options = pickle.loads(message)
                outcome = job(subject, *arguments, **options)
            except (Exception, Again) as error:
                outcome = error
            try:
                _answer(connection, outcome, notices.lines)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                _answer(connection, error, notices.lines)
            notices.lines.clear()
    _leave()


def _answer(connection: Connection, outcome: Any, notices: list[str]) -> None:
    if isinstance(outcome, BaseException) and not isinstance(outcome, Again):
        is_plain = isinstance(outcome, GlassrunError | OSError) and not os.environ.get(
            "GLASSRUN_TRACEBACK"
        )
        outcome = GlassrunError(
            str(outcome) if is_plain else "".join(traceback.format_exception(outcome)).rstrip()
        )
    said = str(outcome) if isinstance(outcome, GlassrunError) else ""
    swallowed = [f"warning: {one}" for one in dict.fromkeys(refusals) if one not in said]
    refusals.clear()
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    connection.send_bytes(pickle.dumps((outcome, [*swallowed, *notices])))


def _leave() -> NoReturn:
    """At once: the script's `finally` blocks count on training that never happened."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)
