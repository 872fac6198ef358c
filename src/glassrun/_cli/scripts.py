"""Runs a user's script in a process in which it can change nothing, and asks it there."""

import os
import pickle
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from glassrun._core.program import Hosted
from glassrun._recording.question import Again, Question, Share
from glassrun._recording.record.created import created_files
from glassrun._recording.running import HASH_SEED, check_command, interpreter_for
from glassrun._runs.checkpoints import STATE
from glassrun._runs.history import History
from glassrun._runs.past import WITHOUT_REPLAY, journal_of
from glassrun._runs.recorded import CREATED, folder_of_process, is_recording
from glassrun._runs.retention import Earlier
from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError, log
from glassrun._util.files import DamagedFileError, StrPath, read_json

T = TypeVar("T")
_NO_RESUME = (
    "\nA replay starts the script from its beginning, and hides the checkpoints that it has "
    "written. Leave out whatever tells it to resume."
)


class HostedScript(Hosted):
    """The script starts with the first job. With `is_quiet`, it prints to standard error."""

    def __init__(self, question: Question, is_quiet: bool) -> None:
        check_command(question.words)
        self._question, self._is_quiet, self._hash_seed = question, is_quiet, None
        self._processes, self._connections = ExitStack(), list[Connection]()
        config = Store(question.run_dir).read_config() if question.run_dir else {}
        if is_recording(config):
            self._question = _of_recording(question, config)
            self._hash_seed = config["recording"]["hash_seed"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._processes.close()
        self._connections.clear()

    @property
    def run_dir(self) -> StrPath:  # type: ignore[override]
        return self._question.run_dir or self.ask(_run_dir_of)

    def ask(self, job: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """A recording of several processes is replayed by as many."""
        while True:
            for connection in self._connections or self._start():
                connection.send_bytes(pickle.dumps((job, arguments, options)))
            try:
                while isinstance((answers := self._answers())[0], Share):
                    for connection in self._connections:
                        connection.send([one.pickled for one in answers])
                return cast(T, answers[0])
            except Again as again:
                self.__exit__()
                self._question = replace(self._question, **again.changes)
                if again.notice:
                    log.info(again.notice)

    def _answers(self) -> list[Any]:
        answers: dict[Any, Any] = {}
        while waiting := [one for one in self._connections if one not in answers]:
            connection: Any = wait(waiting)[0]
            try:
                answers[connection], notices = pickle.loads(connection.recv_bytes())
            except (EOFError, ConnectionError):
                name = shlex.join(self._question.words[:2])
                raise GlassrunError(f"The process of {name} ended without an answer.") from None
            if isinstance(answers[connection], Again):
                raise answers[connection]
            for line in notices if connection is self._connections[0] else ():
                print(line, file=sys.stderr)
            if isinstance(answers[connection], GlassrunError):
                raise answers[connection]
        if len({isinstance(one, Share) for one in answers.values()}) > 1:
            raise GlassrunError("The script's processes have come to different results.")
        return [answers[one] for one in self._connections]

    def _start(self) -> list[Connection]:
        count, environment = self._question.processes, dict(os.environ)
        if self._hash_seed:
            environment[HASH_SEED] = self._hash_seed
        if self._question.is_launched:
            environment = {k: v for k, v in environment.items() if not k.startswith("TORCHELASTIC")}
            environment |= {
                "WORLD_SIZE": str(count),
                "LOCAL_WORLD_SIZE": str(count),
                "GROUP_RANK": "0",
            }
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        for rank in range(count):
            if self._question.is_launched:
                environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self._connections.append(self._start_one(rank, environment))
        return self._connections

    def _start_one(self, rank: int, environment: dict[str, str]) -> Connection:
        scratch = self._processes.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [*interpreter_for("glassrun._cli.script_process"), str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL if rank else None,
                stdout=subprocess.DEVNULL if rank else 2 if self._is_quiet else None,
                stderr=subprocess.DEVNULL if rank else None,
            )
        self._processes.callback(_end, process, ours)
        forgets = HASH_SEED in environment and HASH_SEED not in os.environ
        ours.send_bytes(pickle.dumps((replace(self._question, rank=rank), scratch, forgets)))
        return ours


def _of_recording(question: Question, config: dict[str, Any]) -> Question:
    recording, definition, store = (
        config["recording"],
        config["definition"],
        Store(str(question.run_dir)),
    )
    if recording["limit"]:
        raise GlassrunError(
            f"No step of this run can be replayed, since {recording['limit']}. {WITHOUT_REPLAY}"
        )
    if question.device:
        raise GlassrunError("A recorded script chooses its own device. Leave out --device.")
    if not len(journal_of(store)):
        raise GlassrunError(f"The run in {store.location} has taken no step yet.")
    count = definition["processes"] if recording["is_launched"] else 1
    listings = (folder_of_process(store.path, rank) / CREATED for rank in range(count))
    # What a further argument names, such as a checkpoint to resume from, the script must find.
    attempts = History.read(store.path).attempts
    first = attempts[0].settings["definition"]["command"] if attempts else ()
    named = [
        Path(word.rpartition("=")[2]).absolute() for word in question.words[1:] if word not in first
    ]
    hidden = {one for listing in listings for one in created_files(listing)}
    command = shlex.join(recording["command"])
    advice = f"Ask from the folder in which it was recorded, and give it as: {command}"
    needed = [store.path, *named]
    functions, earlier = set[str](), Earlier(store.path)
    for step in earlier.steps():
        with suppress(OSError, DamagedFileError):
            functions.update(read_json(earlier.path(step) / STATE)["functions"])
    return replace(
        question,
        run_dir=str(store.path),
        is_recorded=True,
        is_launched=recording["is_launched"],
        entropy=recording["entropy"],
        threads=definition["threads"],
        processes=count,
        hidden={one for one in hidden if not any(k.is_relative_to(one) for k in needed)},
        advice=advice + _NO_RESUME * any(one.after for one in attempts),
        functions=functions,
    )


def _run_dir_of(trainer: Any) -> StrPath:
    return Store(trainer.run_dir).location


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    """It leaves by itself, and takes its workers along, unless it is busy."""
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
    process.wait()
