"""Listens to a script's steps, and hands them to its recording."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._checks.report import Finding
from glassrun._core.journal import JOURNAL
from glassrun._recording.figures import precision_now
from glassrun._recording.kept_batches import RecentBatches
from glassrun._recording.loaders import Fetch
from glassrun._recording.loop_checks import LoopChecks
from glassrun._recording.record import closing
from glassrun._recording.record.created import CreatedFiles
from glassrun._recording.record.recording import Recording
from glassrun._recording.record.request import Request, say
from glassrun._recording.resuming import Resumes
from glassrun._recording.state.frames import is_running
from glassrun._recording.watcher import Listener, Step, Watcher
from glassrun._runs.checkpoints import CONFIG
from glassrun._runs.history import HISTORY
from glassrun._runs.recorded import CREATED, RECORDED
from glassrun._runs.retention import EARLIER
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches


class Recorder(Listener):
    """The run is opened at the first update, when it shows whether the script has resumed."""

    def __init__(self, request: Request, patches: Patches, created: CreatedFiles) -> None:
        self.request, self._created = request, created
        self.watcher = Watcher([self])
        self.watcher.install(patches)
        self._checks = LoopChecks(self.watcher, patches, thorough=False)
        self.watcher.listeners.append(self._checks)
        self._resumes, self._lost = Resumes(self.watcher, self._on_lost), list[Finding]()
        self._resumes.install(patches)
        self.run: Recording | None = None
        self._batches, self._precision, self._backwards = RecentBatches(), "float32", 0

    @property
    def findings(self) -> list[Finding]:
        return [*self._lost, *self._checks.findings]

    def fetched(self, fetch: Fetch) -> None:
        if fetch.run.trains or fetch.position < 2:
            self._batches.add(fetch, self.watcher.number)

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.run is None and torch.is_grad_enabled():
            self._precision = precision_now()

    def backward(self, loss: Tensor) -> None:
        self._backwards += 1

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.run:
            return
        if is_running("glassrun._training."):
            raise GlassrunError("It trains with a glassrun.Trainer, which keeps a run of its own.")
        self.run = Recording(self.request, self.watcher, optimizer, self._batches)
        store = self.run.opened.store
        own = (CONFIG, JOURNAL, HISTORY, EARLIER, "train", *RECORDED)
        self._created.begin(store.path / CREATED, [store.path / name for name in own])
        self.run.describe(optimizer, self._precision)
        if not self.run.place.rank:
            _, _, after, replaced = self.run.opened
            self._resumes.begin(store.path, after, replaced, self.run.look)

    def saving(self) -> None:
        """A resume is recognised by its step, which may still be on its way from a device."""
        if self.run:
            self.run.log.flush()

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        assert self.run
        if (
            step.number == self.run.opened.after + 1
        ):  # A closure's forward pass has shown it by now.
            self.run.note_precision("float16" if self.watcher.has_scaler else self._precision)
        self.run.add(optimizer, step)

    def close(self, ending: str | None) -> list[str]:
        """The lines to end with."""
        has_stopped = self.watcher.is_paused or self not in self.watcher.listeners
        self.watcher.pause()
        self._created.end()
        if self.run is None:
            return closing.without_steps(self._backwards, self.watcher.failures)
        self._resumes.close()
        self.run.close(findings := self.findings, ending)
        return closing.lines(self.run, findings, ending, self.watcher.failures, has_stopped)

    def _on_lost(self, what: str, message: str) -> None:
        assert self.run
        say(message)
        self._lost.append(Finding("resume", "warning", message))
        self.run.note_lost(what, message)
