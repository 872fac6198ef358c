"""A run in a bucket. Training writes a local copy, and a thread sends what changes.

A checkpoint's `state.json` goes last, and is deleted first. Its other files are fetched only when
something reads them.
"""

import json
import os
import re
import shutil
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from glassrun._runs.own_files import STEP, checkpoint_files, is_checkpoint_file
from glassrun._util.buckets import Bucket, Copy
from glassrun._util.errors import GlassrunError, log
from glassrun._util.files import TEMPORARY_SUFFIX, link_or_copy
from glassrun._util.folders import REPLACED
from glassrun._util.locks import Lease, ProcessLock, holding

STATE = "state.json"
OWN_DATA = "data"
_LEASE = ".lease"
_PAUSES_BETWEEN_ATTEMPTS = (1, 2, 4, 8, 15, 30)
_mirrors: dict[Path, "Mirror"] = {}


def mirror_of(path: Path) -> "Mirror | None":
    return next(filter(None, map(_mirrors.get, path.parents)), None)


def location_of(path: Path) -> str:
    """Its URL if it is the copy of something in a bucket, and otherwise its full path."""
    if mirror := mirror_of(path):
        return f"{mirror.url}/{path.relative_to(mirror.path).as_posix()}"
    return os.fspath(path.resolve())


class Mirror:
    """A trainer has a copy apart from those who only read, since it is ahead of the bucket."""

    def __init__(self, url: str, *, training: bool) -> None:
        self._copy = Copy(url, "training" if training else "reading")
        self._bucket, self.path = self._copy.bucket, self._copy.path
        self.url = self._bucket.url
        self.lease = Lease(
            lambda: self._bucket.read(_LEASE), lambda b: self._bucket.write(_LEASE, b)
        )
        self.is_paused = False  # While it is, the bucket stays as it was.
        self._wanted, self._ended = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        _mirrors[self.path] = self

    def pull(self) -> None:
        with self._copy.opened():
            for name in self._copy.pull(_is_always_needed):
                if _is_state(name):  # The files beside it were another checkpoint's.
                    folder = (self.path / name).parent
                    for file in filter(lambda file: file.name != STATE, checkpoint_files(folder)):
                        file.unlink()
                    with suppress(OSError):
                        folder.rmdir()

    def fetch(self, folder: Path, checksums: Mapping[str, int]) -> None:
        """Bring in those of a checkpoint's files that are not here."""
        prefix = folder.relative_to(self.path).as_posix()
        with holding(ProcessLock(self._copy.home / ".fetching")):
            for name, checksum in checksums.items():
                for stored in (f"{name}~{checksum}", name):
                    if not (folder / name).exists() and PurePosixPath(name).name == name:
                        with suppress(FileNotFoundError):
                            self._bucket.download(f"{prefix}/{stored}", folder / name)

    def claim(self) -> bool:
        """Become the one trainer, and make the copy and the bucket agree."""
        last_trainer, memory = self.lease.record().get("token"), self._copy.home / ".token"
        if not self.lease.acquire():
            return False
        with self._copy.opened():
            # What was not sent is worth keeping only if nobody has trained on since.
            if not (memory.exists() and memory.read_text() == last_trainer):
                shutil.rmtree(self.path, ignore_errors=True)
                self._copy.agreed = {}
            memory.write_text(self.lease.token)
        self.path.mkdir(exist_ok=True)
        self.push(as_trainer=True)
        self.pull()
        self._ended.clear()
        present = self._bucket.versions()
        for path in map(PurePosixPath, filter(_in_checkpoint, present)):
            is_ours = re.fullmatch(STEP, path.parent.name) and is_checkpoint_file(path.name)
            if is_ours and len(path.parts) == 3 and f"{path.parent}/{STATE}" not in present:
                self._bucket.remove(str(path))
        self._thread = threading.Thread(target=self._keep_up, name="glassrun-mirror", daemon=True)
        self._thread.start()
        return True

    def push_soon(self) -> None:
        self._wanted.set()

    def finish(self) -> None:
        """Send all that is left, or raise."""
        self._stop()
        for pause in (*_PAUSES_BETWEEN_ATTEMPTS, 0):
            try:
                return self.push(as_trainer=True)
            except OSError as error:
                cause = error
                if pause:
                    log.warning(f"{error}. Trying again in {pause} s.")
                    time.sleep(pause)
        raise GlassrunError(
            f"{cause}. The run is safe in {self.path}. Run the same command again on this machine, "
            "and it is sent."
        )

    def release(self) -> None:
        self._stop()
        self.lease.release()

    def push(self, *, as_trainer: bool = False) -> None:
        """Send what has changed here. Only the trainer deletes, once all the rest has arrived."""
        if as_trainer and not self.lease.is_held():
            raise taken_over(self.url)
        if self.is_paused:
            return
        copy = self._copy
        with copy.opened():
            saved = self._saved()
            unsent, removed = copy.unsent(), copy.removed() if as_trainer else []
            if saved != self._saved() or any(name.endswith(REPLACED) for name in saved):
                removed = []  # The listing may have missed the checkpoint that takes their place.
            for name in (name for name in unsent if not _in_checkpoint(name)):
                with suppress(FileNotFoundError):
                    self._bucket.write(name, (self.path / name).read_bytes())
                    copy.note_sent(name, unsent[name])
            newest_first = sorted(filter(_is_state, unsent), reverse=True)
            for name in sorted(newest_first, key=lambda name: name.startswith("earlier/")):
                if self._send_checkpoint((self.path / name).parent):
                    copy.note_sent(name, unsent[name])
                else:  # It was pruned meanwhile, and the one after it is still to be sent.
                    removed = []
            for name in (name for name in removed if not (self.path / name).exists()):
                self._bucket.remove(name)
                if _is_state(name):
                    self._remove_others(PurePosixPath(name).parent.as_posix(), ())
                del copy.agreed[name]

    def send_files(self, folder: Path, source: Path, checksums: Mapping[str, int]) -> list[str]:
        """Upload files of the checkpoint `folder` from `source`. Returns the names to keep.

        When a checkpoint is replaced, a file that differs gets a name of its own, so that the old
        checkpoint stays whole until the new `state.json` is in place.
        """
        prefix, old = folder.relative_to(self.path).as_posix(), {}
        with suppress(ValueError, KeyError):
            old = json.loads(self._bucket.read(f"{prefix}/{STATE}") or b"")["checksums"]
        stored = []
        for name, checksum in checksums.items():
            replacement = f"{name}~{checksum}"
            stored += [name, replacement]
            if old.get(name) != checksum and (source / name).exists():
                target = replacement if name in old else name
                self._bucket.upload(f"{prefix}/{target}", source / name)
        return stored

    def _saved(self) -> set[str]:
        names = (folder.name for folder in self.path.glob("checkpoints/*"))
        return {name for name in names if not name.endswith(TEMPORARY_SUFFIX)}

    def _send_checkpoint(self, folder: Path) -> bool:
        # Links keep its files for as long as the upload takes, even if training prunes it.
        held = self._copy.home / f".sending{TEMPORARY_SUFFIX}"
        shutil.rmtree(held, ignore_errors=True)
        try:
            try:
                state = (folder / STATE).read_bytes()
                shutil.copytree(folder, held, copy_function=link_or_copy)
                if (folder / STATE).read_bytes() != state:
                    return False
            except (FileNotFoundError, shutil.Error):
                if (folder / STATE).exists():  # It was not pruned, so it is still to be sent.
                    raise
                return False
            prefix = folder.relative_to(self.path).as_posix()
            stored = self.send_files(folder, held, json.loads(state)["checksums"])
            self._bucket.write(f"{prefix}/{STATE}", state)
            self._remove_others(prefix, {STATE, *stored})
            return True
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _remove_others(self, prefix: str, kept: Collection[str]) -> None:
        for name in Bucket(f"{self.url}/{prefix}").versions().keys() - kept:
            if is_checkpoint_file(name):
                self._bucket.remove(f"{prefix}/{name}")

    def _keep_up(self) -> None:
        failures = 0
        while self._wanted.wait() and not self._ended.is_set():
            self._wanted.clear()
            try:
                self.push(as_trainer=True)
                self.pull()  # What an evaluator on another machine has written.
                failures = 0
            except GlassrunError:
                return
            except OSError as error:
                if not failures:
                    log.warning(f"{error}. Training goes on, and the run is sent when it can be.")
                pauses, failures = _PAUSES_BETWEEN_ATTEMPTS, failures + 1
                self._ended.wait(pauses[min(failures, len(pauses)) - 1])
                self._wanted.set()

    def _stop(self) -> None:
        if self._thread is not None:
            self._ended.set()
            self._wanted.set()
            self._thread.join()
            self._thread = None


def taken_over(location: str) -> GlassrunError:
    return GlassrunError(
        f"Another trainer has taken over {location}, because this one could not be heard from. "
        "This one stops, and writes nothing more."
    )


def _is_always_needed(name: str) -> bool:
    """Weights are fetched when they are read, and so are the examples that a run holds."""
    is_data = name.startswith(f"{OWN_DATA}/") and name.count("/") > 1
    return _is_state(name) or not (_in_checkpoint(name) or is_data)


def _in_checkpoint(name: str) -> bool:
    return name.startswith(("checkpoints/", "earlier/"))


def _is_state(name: str) -> bool:
    """A folder that was set aside as damaged has a dot in its name, and stays on this machine."""
    return _in_checkpoint(name) and name.endswith(f"/{STATE}") and name.count(".") == 1
