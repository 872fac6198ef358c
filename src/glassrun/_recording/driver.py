"""Has a script take one step at a time, and looks at it in between."""

from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from glassrun._core.program import State
from glassrun._recording.figures import DEVICE_KINDS, Figure
from glassrun._recording.fingerprints import weights_probe
from glassrun._recording.script import Script
from glassrun._recording.state import states
from glassrun._recording.state.frames import script_frames
from glassrun._recording.state.survey import Path, Survey
from glassrun._recording.state.variables import Baseline, Saved
from glassrun._recording.watcher import Listener, Step, Watcher
from glassrun._torch.devices import CPU
from glassrun._torch.seeding import global_states, set_global_states
from glassrun._util.patching import Patches

_MOST_CONSTANT_BYTES = 256 << 20


class Driver(Listener):
    """The script pauses inside the optimizer, after the last update of each step.

    `updates_in(step)` says how many that has. Other listeners go before this one.
    """

    def __init__(self, script: Script, patches: Patches) -> None:
        self.script, self.patches = script, patches
        self.updates_in: Callable[[int], int] = lambda step: 1
        self.watcher = Watcher([self])
        self.watcher.install(patches)
        self.baseline, self.device = Baseline(), CPU
        self.frames: list[FrameType] = []
        self.probe: Figure = 0
        self.random: tuple[Any, ...] = ()  # The global generators, which the tools draw on too
        self.on_resume: list[Callable[[], object]] = []  # Each is called once, in the script.
        self.start: State | None = None  # Before the first update
        self.first: State | None = None  # After the first step
        self.unchanged: dict[Path, Saved] = {}  # What a snapshot leaves out, as it was then

    def listen(self, listener: Listener) -> None:
        self.watcher.listeners = [*self.watcher.listeners[:-1], listener, self]

    def take_step(self) -> Step | None:
        """None if the script has ended."""
        if not self.script.has_ended:
            self.script.go_on()
        self.watcher.pause()
        return None if self.script.has_ended else self.watcher.step

    def look(self) -> Survey:
        return states.look(self.watcher, self.baseline, self.frames)

    def state(self, step: int, found: Survey | None = None) -> State:
        """A copy, on the host."""
        live = states.state_of(found or self.look(), self.baseline, self.watcher, step)
        copy, events = states.on_host(live)
        for event in events:
            event.synchronize()
        return copy

    def restore(self, state: State) -> None:
        states.restore(self.look(), self.baseline, state, self.unchanged)

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.script.voice == "aside" and torch.is_grad_enabled():
            self.script.speak("hidden")

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.start is None:
            self.frames, self.device = script_frames(), states.weights_of(optimizer)[0].device
            found = self.look()
            found.places.clear()  # Only the weights are wanted.
            self.start = self.state(0, found)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if step.updates == 1:
            self.probe = weights_probe(optimizer)
        if step.updates < self.updates_in(step.number) or not self.script.is_running:
            return
        self.frames = script_frames()
        if step.number == 1:
            self._note_first_step()
        self.pause()
        while self.on_resume:
            self.on_resume.pop(0)()

    def _note_first_step(self) -> None:
        if self.script.voice == "aside":
            self.script.speak("hidden")
        self.baseline = Baseline()
        self.baseline.take(found := self.look())
        self.first = self.state(1, found)
        self.unchanged = states.all_values(found, self.baseline, _MOST_CONSTANT_BYTES)
        assert self.start
        self.start = replace(self.start, parts=self.first.parts)

    def pause(self) -> None:
        """A tool starts with PyTorch's usual modes, and the script gets its own back."""
        has_gradients = torch.is_grad_enabled()
        casting = [kind for kind in DEVICE_KINDS if torch.is_autocast_enabled(kind)]
        self.random = global_states(self.device)
        torch.set_grad_enabled(True)
        for kind in casting:
            torch.set_autocast_enabled(kind, False)
        self.watcher.pause()
        self.script.pause()
        self.watcher.resume()
        set_global_states(self.random, self.device)
        torch.set_grad_enabled(has_gradients)
        for kind in casting:
            torch.set_autocast_enabled(kind, True)
