"""A recorded script as the tools see it.

The script itself only ever takes the run's own steps. In between, the tools borrow its objects,
and rehearse the steps that it has taken.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from glassrun._core.program import State, Taken
from glassrun._recording.driver import Driver
from glassrun._recording.loaders import Fetch
from glassrun._recording.question import Again, Question
from glassrun._recording.record.definition import circumstances
from glassrun._recording.rehearsal.gaps import Before
from glassrun._recording.rehearsal.program import Rehearsed
from glassrun._recording.rehearsal.taping import Line, Tape, Taper
from glassrun._recording.replay.course import Course
from glassrun._recording.state.states import Misfit, weights_of
from glassrun._recording.watcher import Listener
from glassrun._runs.differences import RESUME, differences
from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError
from glassrun._util.stops import debug, when_reached

_FEWEST_TAPES, _MOST_TAPED_BYTES, _STEPS_AHEAD = 128, 256 << 20, 8


class RecordedProgram(Rehearsed):
    """Make it when the script has taken its first step."""

    run_dir: Path

    def __init__(self, driver: Driver, course: Course, taper: Taper, question: Question) -> None:
        super().__init__(driver, taper.tapes.get(1, Tape()))
        assert question.run_dir
        self.run_dir, self.number = Path(question.run_dir), 1
        self._course, self._taper, self._question = course, taper, question
        # The script's state and gradients, while a tool has its objects
        self._own: tuple[State, list[Any]] | None = None
        self._astray_at = 0
        taper.is_on = False
        course.begin()

    def restore(self, state: State) -> None:
        # A first step often logs or evaluates too.
        if self._course.number == 1 < self._course.last:
            self._scout(2, 2)
        self._borrow()
        try:
            super().restore(state)
        except Misfit:  # It is of a later stage of the script.
            self._go_to(state.step)
            self._borrow()
            self.number = state.step

    def follow(self, number: int) -> list[Taken] | None:
        if all(one in self._taper.tapes for one in range(self.number + 1, number + 1)):
            return None
        self._go_to(number)
        self._borrow()
        self.number = number
        return self._course.evidence

    def tape_of(self, number: int) -> Tape:
        if number not in self._taper.tapes:
            is_in_turn = number - 1 in self._taper.tapes
            state = self.state()
            self._scout(number, min(self._course.last, number + _STEPS_AHEAD * is_in_turn))
            self._borrow()
            self.driver.restore(state)
        self.tape = self._taper.tapes[number]
        return self.tape

    def perform(self, first: int, last: int, debugger: bool) -> list[Taken]:
        driver, course = self.driver, self._course
        start = _Start(driver, self.tape, self.setup.data)
        if first == 1:
            if debugger and not self._question.stop_at and start.line:
                code, line = start.line
                raise Again({"stop_at": (code.co_filename, line, code.co_name)})
        else:
            self._go_to(first - 1)
            start.then(functools.partial(driver.script.speak, "shown"), debugger)
        taken = list(course.evidence)
        while course.number < last:
            taken.append(course.take())
        # The lines after the update belong to the step too.
        start.then(driver.pause, debugger=False)
        driver.take_step()
        return taken

    def changes(self) -> dict[str, list[Any]]:
        then = Store(self.run_dir).read_config()
        now = circumstances(self._question.words, self.device, ".")
        same_kinds = {k: {name: then[k].get(name) for name in now[k]} for k in now}
        changed = differences(same_kinds, now)
        if after := self._course.astray_after:
            lost = then["recording"].get("lost", [])
            changed[RESUME] = [after, [one["what"] for one in lost if one["after"] == after]]
        return {name: pair for name, pair in changed.items() if None not in pair}

    def doubts(self) -> list[str]:
        doubt = (
            f"Taken back, the script did not repeat step {self._astray_at} exactly, so an "
            "experiment may have met other batches than the run did."
        )
        return [doubt] * bool(self._astray_at)

    def _go_to(self, number: int) -> None:
        self._give_back()
        self._course.go_to(number)
        self.look_again(self.driver.look())

    def _scout(self, first: int, last: int) -> None:
        """Have the script take these steps, and tape them."""
        taper = self._taper
        self._go_to(first - 1)
        for _ in range(first, max(first, last) + 1):
            taper.is_on, taper.before = True, Before(self.driver.look(), self.driver.baseline)
            self._course.take()
        taper.is_on, taper.before = False, None
        if first not in taper.tapes:
            raise GlassrunError(
                f"glassrun lost track of the script: {self.driver.watcher.failures}"
            )
        self._astray_at = self._astray_at or self._course.astray_at
        self.tape = taper.tapes[first]
        most = max(_FEWEST_TAPES, _MOST_TAPED_BYTES // max(1, self.tape.nbytes))
        for number in list(taper.tapes)[1:-most]:
            del taper.tapes[number]

    def _borrow(self) -> None:
        if self._own is None:
            gradients = [(w, w.grad) for one in self.optimizers for w in weights_of(one)]
            self._own = self.driver.state(self._course.number), gradients

    def _give_back(self) -> None:
        if self._own:
            (state, gradients), self._own = self._own, None
            self.driver.restore(state)
            for weight, gradient in gradients:
                weight.grad = gradient


class _Start(Listener):
    """The moment at which the script next begins a step."""

    def __init__(self, driver: Driver, tape: Tape, loader: Any) -> None:
        self._driver, self._loader = driver, loader
        self.line: Line | None = tape.cues[0].line if tape.cues else None
        self._fetch: Line | None = tape.cues[0].fetched_at if tape.cues else None
        self._action: Callable[[], object] | None = None
        self._cancel: Callable[[], None] = lambda: None
        self._debugger = False
        driver.listen(self)

    def then(self, action: Callable[[], object], debugger: bool) -> None:
        self._action, self._debugger = action, debugger
        self._driver.on_resume.append(self._wait if self.line else self._arrive)

    def fetched(self, fetch: Fetch) -> None:
        if self._action and not self._fetch and fetch.run.loader() is self._loader:
            self._cancel()
            self._arrive()

    def _wait(self) -> None:
        self._cancel = _at(self._fetch or self.line, self._arrive)

    def _arrive(self, frame: Any = None) -> None:
        action, self._action = self._action, None
        if action:
            action()
            if self._debugger and frame and not self._fetch:
                debug(frame)
            elif self._debugger:
                _at(self.line, debug)


def _at(line: Line | None, action: Callable[[Any], object]) -> Callable[[], None]:
    """Line 0 is a function's first."""
    code, number = line or (None, 0)
    return when_reached(lambda k: k.f_code is code, lambda k: number in (0, k.f_lineno), action)
