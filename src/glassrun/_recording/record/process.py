"""The process of a recorded script. PyTorch is left for the script to import."""

import atexit
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from glassrun._recording.record.created import CreatedFiles
from glassrun._recording.record.request import Request, say
from glassrun._recording.running import (
    HASH_SEED,
    interpreter_for,
    run_as_main,
    seed_chance,
    without_own_frames,
)
from glassrun._util.patching import Patches

if TYPE_CHECKING:
    from glassrun._recording.record.recorder import Recorder

_REQUEST = "GLASSRUN_RECORD"


def become(run_dir: Path, words: Sequence[str], earlier_gb: float) -> NoReturn:
    """Replace this process with a fresh interpreter, so that signals and the status are its own."""
    has_own = os.environ.get(HASH_SEED, "").isdigit()
    request = Request(
        run_dir=str(run_dir),
        folder=str(Path.cwd()),
        words=list(words),
        earlier_gb=earlier_gb,
        entropy=secrets.randbits(48),
        # The order of a set of words, and so a vocabulary, depends on it.
        hash_seed=os.environ[HASH_SEED] if has_own else str(1 + secrets.randbits(31)),
        has_own_hash_seed=has_own,
        is_launched="RANK" in os.environ,
    )
    environment = {
        **os.environ,
        HASH_SEED: request.hash_seed,
        _REQUEST: json.dumps(asdict(request)),
    }
    command = interpreter_for(__name__)
    if sys.platform == "win32":  # There, `exec` gives the prompt back while the script runs.
        sys.exit(subprocess.run(command, env=environment).returncode)
    os.execve(sys.executable, command, environment)


def main() -> None:
    request = Request(**json.loads(os.environ.pop(_REQUEST)))
    if not request.has_own_hash_seed:
        del os.environ[HASH_SEED]
    recording = _Recording(request)
    try:
        run_as_main(request.words)
    except BaseException as error:
        recording.ending = _ending(error)
        _hide_own_frames()
        raise


class _Recording:
    def __init__(self, request: Request) -> None:
        self.ending: str | None = None
        self._request, self._patches, self._process = request, Patches(), os.getpid()
        self._recorder: Recorder | None = None
        self._failure: Exception | None = None
        self._created = CreatedFiles(self._patches, Path(request.folder), request.words)
        seed_chance(self._patches, request.entropy)
        self._patches.after_import("torch", self._begin)
        atexit.register(self._end)

    def _begin(self, torch: ModuleType) -> None:
        try:
            from glassrun._recording.record.recorder import Recorder

            self._recorder = Recorder(self._request, self._patches, self._created)
        except Exception as error:
            self._failure = error

    def _end(self) -> None:
        if os.getpid() != self._process:
            return
        lines = ["The script never imported PyTorch, so nothing was recorded."]
        try:
            if self._failure:
                raise self._failure
            lines = self._recorder.close(self.ending) if self._recorder else lines
        except Exception as error:
            lines = [f"The recorder failed with {error!r}. The training was not affected."]
        with suppress(Exception):
            sys.stdout.flush()
        say(*lines)


def _ending(error: BaseException) -> str | None:
    if isinstance(error, SystemExit):
        return "exited with an error" if error.code else None
    return "was interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def _hide_own_frames() -> None:
    show = sys.excepthook

    def shown(kind: Any, error: BaseException, traceback: Any) -> None:
        traceback = without_own_frames(traceback)
        show(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = shown
