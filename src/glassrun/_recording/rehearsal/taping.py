"""Watches a script take a step, and notes what it takes to rehearse that step."""

import functools
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from glassrun._recording.driver import Driver
from glassrun._recording.figures import precision_now
from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.rehearsal import frameworks, slots
from glassrun._recording.rehearsal.gaps import Before, Gap
from glassrun._recording.rehearsal.passages import (
    Passage,
    is_loop_on_one_line,
    statement_lines,
    top_of_loop,
)
from glassrun._recording.state.frames import script_frames, variables_of
from glassrun._recording.watcher import Listener, Step
from glassrun._torch.devices import CPU, Precision
from glassrun._torch.nested import cloned, tensors_in
from glassrun._torch.seeding import global_states

_MOST_BATCHES, _MOST_COMPUTED_BYTES = 1024, 1 << 20
_BYTES_OF_A_CUE = 50_000
Line = tuple[CodeType, int]


@dataclass(kw_only=True)
class Cue:
    """The moment at which a micro-batch is in a frame's variables, and not yet in the model."""

    variables: dict[str, Any]
    random: tuple[Any, ...]
    holding: slots.Holding
    perform: frameworks.Perform
    is_a_share: bool  # Whether its loss stays a micro-batch's share, even when it is alone
    line: Line  # Where the step begins, for the user
    fetched_at: Line | None = None
    gap: Gap | None = None


@dataclass(kw_only=True)
class Tape:
    cues: list[Cue] = field(default_factory=list)
    clips: list[tuple[int, "functools.partial[Any]"]] = field(default_factory=list)  # By update
    optimizers: list[Optimizer] = field(default_factory=list)
    loaders: dict[Fetch, DataLoader[Any] | None] = field(default_factory=dict)
    precision: Precision = "float32"

    @functools.cached_property
    def nbytes(self) -> int:
        """Roughly what it keeps alive, once its step is over."""
        held: list[Any] = []
        for cue in self.cues:
            held += [cue.holding.data] * 2
            held += [one for one in cue.variables.values() if type(one) is Tensor and one.grad_fn]
            held += [[one.saved, one.before] for one in cue.gap.changes] if cue.gap else []
        return _BYTES_OF_A_CUE * len(self.cues) + sum(one.nbytes for one in tensors_in(held))


@dataclass(kw_only=True)
class _Sighting:
    """A moment that may turn out to be a cue."""

    frame: FrameType
    line: int
    variables: dict[str, Any]
    random: tuple[Any, ...]
    gap: Gap | None
    slots: list[slots.Slot]
    call: frameworks.Call | None = None
    fetch_line: int | None = None
    rows: int | None = None  # Of the model's first input, if that is what was seen
    through: int = 0  # The line of the backward pass
    loop: Line | None = None


class Taper(Listener):
    """It tapes while `is_on`, and keeps the batches that were fetched ahead even while not."""

    def __init__(self, driver: Driver) -> None:
        self.is_on, self.tapes = True, dict[int, Tape]()
        self.before: Before | None = None
        self._driver, self._tape = driver, Tape()
        self._batches: dict[Fetch, tuple[Any, Any]] = {}  # Each as the script has it, and a copy
        self._sightings: list[_Sighting] = []  # Since the last backward pass
        self._backwards: list[list[_Sighting]] = []
        self._armed: dict[FrameType, int] = {}  # The line at which each fetched
        self._earlier: dict[FrameType, Mapping[str, Any]] = {}
        self._random_at_fetch: tuple[Any, ...] = ()
        self._other_trace: Any = None
        driver.patches.callback(self._stop_tracing)

    def fetched(self, fetch: Fetch) -> None:
        if fetch.run.trains or fetch.position < _MOST_BATCHES // 16:
            self._batches[fetch] = fetch.data, cloned(fetch.data)
            while len(self._batches) > _MOST_BATCHES:
                del self._batches[next(iter(self._batches))]
        if fetch.run.trains or fetch.position < 2:
            self._arm()

    def pass_ended(self, run: Pass) -> None:
        """A loop that fetches ahead has one batch left."""
        if run.trains or run.position < 2:
            self._arm()
        else:
            self._batches = {k: v for k, v in self._batches.items() if k.run is not run}

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not (self.is_on and torch.is_grad_enabled()):
            return
        # No line begins between such a loop's fetch and its body.
        for frame in [k for k, line in self._armed.items() if is_loop_on_one_line(k, line)]:
            self._sight_batch(frame, self._random_at_fetch)
        self._armed, self._tape.precision = {}, precision_now()
        given = tensors_in(inputs or sys._getframe(4).f_locals.get("kwargs"))
        rows = next((len(one) for one in given if one.ndim), 0)
        if not any(one.call for one in self._sightings):
            gap = self._gap()
            self._sightings += [self._sight(one, gap, rows=rows) for one in script_frames()]

    def backward(self, loss: Tensor) -> None:
        if not self.is_on:
            return
        frames = script_frames()
        sightings = [one for one in self._sightings if one.call or one.frame in frames]
        for one in (one for one in sightings if not one.call):
            one.through = one.frame.f_lineno
            outward = reversed(frames[: frames.index(one.frame) + 1])
            tops = ((k.f_code, top_of_loop(k, k.f_lineno)) for k in outward)
            one.loop = next(((code, line) for code, line in tops if line), None)
        self._backwards.append(sightings)
        self._sightings, self._earlier = [], {}

    def clipped(self, clip: "functools.partial[Any]") -> None:
        if self.is_on:
            self._tape.clips.append((len(self._tape.optimizers), clip))

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        copies = {one: self._batches.pop(one)[1] for one in step.fetches if one in self._batches}
        if not self.is_on:
            return
        tape, self._tape = self._tape, Tape()
        if step.updates == 1:
            tape.cues = self._cues(copies)
            tape.loaders = {one: one.run.loader() for one in step.fetches}
            self.tapes[step.number] = tape
        if own := self.tapes.get(step.number):
            own.clips += [(step.updates - 1, clip) for _, clip in tape.clips if own is not tape]
            own.optimizers.append(optimizer)
        self._backwards, self._sightings, self._armed = [], [], {}
        self._stop_tracing()

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(self._other_trace)

    def _arm(self) -> None:
        """The next line that a frame runs after the fetch will show where the batch has gone."""
        if not (self.is_on and self._driver.script.is_running):
            return
        self._random_at_fetch = self._random()
        for frame in script_frames():
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                self._earlier.setdefault(frame, variables_of(frame))
                self._armed[frame], frame.f_trace = frame.f_lineno, self._on_line
        if sys.gettrace() != self._on_call:
            self._other_trace = sys.gettrace()
            sys.settrace(self._on_call)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame not in self._armed:
            return None
        if event != "line" or self._armed[frame] in statement_lines(frame, frame.f_lineno):
            return self._on_line
        with suppress(Exception):  # An error here would be raised in the script.
            self._sight_batch(frame)
        return None

    def _sight_batch(self, frame: FrameType, random: tuple[Any, ...] = ()) -> None:
        one = self._sight(frame, None, fetch_line=self._armed.pop(frame))
        earlier = self._earlier.get(frame, {})
        self._find_batch(one, lambda name: one.variables[name] is not earlier.get(name))
        if one.slots:
            one.gap, one.random = self._gap(), random or one.random
            self._sightings.append(one)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code.co_name != "training_step" or any(one.call for one in self._sightings):
            return
        with suppress(Exception):
            one = self._sight(frame, None)
            if call := frameworks.call_in(frame, one.variables):
                one.call, one.gap = call, self._gap()
                self._find_batch(one, lambda name: name == call.batch)
                one.variables[call.batch] = (
                    slots.holding_as_given(one.variables, [call.batch]).slots[0].like
                )
                self._sightings.append(one)

    def _sight(self, frame: FrameType, gap: Gap | None, **known: Any) -> _Sighting:
        variables = {
            name: value
            for name, value in variables_of(frame, is_traced=True).items()
            if not (type(value) is Tensor and value.grad_fn and value.nbytes > _MOST_COMPUTED_BYTES)
        }
        state = {"variables": variables, "random": self._random(), "gap": gap}
        return _Sighting(frame=frame, line=frame.f_lineno, slots=[], **state, **known)  # type: ignore[arg-type]

    def _random(self) -> tuple[Any, ...]:
        device = self._driver.device
        if device == CPU and torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
        return global_states(device)

    def _find_batch(self, sighting: _Sighting, is_new: Any) -> None:
        batches = {fetch: pair[0] for fetch, pair in self._batches.items()}
        sighting.slots = slots.fetched_slots(sighting.variables, batches, is_new)

    def _gap(self) -> Gap | None:
        return self.before.gap() if self.before and not self._backwards else None

    def _cues(self, copies: dict[Fetch, Any]) -> list[Cue]:
        """A later backward pass has a cue of its own only if it came from the same place."""
        cues: list[Cue] = []
        first: _Sighting | None = None
        for sightings in self._backwards:
            for one in sorted(sightings, key=lambda k: (bool(k.call), bool(k.slots)))[::-1]:
                if first and (one.frame.f_code, one.line) != (first.frame.f_code, first.line):
                    continue
                if cue := _cue_of(one, copies):
                    first, cues = first or one, [*cues, cue]
                    copies = {k: v for k, v in copies.items() if k not in cue.holding.fetches}
                    break
        return cues


def _cue_of(seen: _Sighting, copies: dict[Fetch, Any]) -> Cue | None:
    code, holding = seen.frame.f_code, slots.holding_of(seen.slots, copies)
    common: Any = {"variables": seen.variables, "random": seen.random, "gap": seen.gap}
    if seen.call:
        holding = holding or slots.holding_as_given(seen.variables, [seen.call.batch])
        return Cue(
            holding=holding, perform=seen.call.perform, is_a_share=False, line=(code, 0), **common
        )
    try:
        passage = Passage(seen.frame, seen.line, seen.through)
    except (LookupError, SyntaxError):
        return None
    if seen.rows is not None:
        holding = slots.holding_by_rows(passage, seen.variables, seen.rows)
    elif holding is None or passage.lifted:
        return None
    line = (code, seen.line) if seen.fetch_line or not seen.loop else seen.loop
    return Cue(
        holding=holding,
        perform=lambda variables, step: passage.run(variables),
        is_a_share=True,
        line=line,
        fetched_at=(code, seen.fetch_line) if seen.fetch_line else None,
        **common,
    )
