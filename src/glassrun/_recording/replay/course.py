"""Takes a script to a step of its recording, by the shortest way that the journal bears out.

The short way is a transplant: a snapshot's state is put into the script's objects, and its loops
and loaders are moved on. If the steps after that differ from the journal, the script is started
again, and takes every step.
"""

from contextlib import ExitStack
from pathlib import Path
from types import FrameType

import numpy as np

from glassrun._core.journal import FIGURES, entries_of, first_difference, read_journal
from glassrun._core.program import State, StepResult, Taken
from glassrun._recording.counters import Counters
from glassrun._recording.driver import Driver
from glassrun._recording.loaders import examples_in
from glassrun._recording.question import Again, Question
from glassrun._recording.replay.data import RecordedData
from glassrun._recording.state.frames import is_function, variables_of
from glassrun._recording.state.states import Misfit, variables_in
from glassrun._recording.state.survey import roots_of
from glassrun._recording.watcher import Step
from glassrun._runs.checkpoints import STATE, verified
from glassrun._runs.history import History
from glassrun._runs.recorded import folder_of_process
from glassrun._runs.retention import Earlier
from glassrun._runs.states import read_state
from glassrun._util.errors import GlassrunError
from glassrun._util.files import DamagedFileError, read_json
from glassrun._util.progress import Progress

_STEPS_WORTH_A_BAR = 30


class Course:
    """Make it before the script's first step, and call `begin` after that."""

    def __init__(self, driver: Driver, question: Question, counters: Counters) -> None:
        assert question.run_dir
        self._driver, self._question, self._counters = driver, question, counters
        run_dir = Path(question.run_dir)
        self._folders = [folder_of_process(run_dir, rank) for rank in range(question.processes)]
        self.folder = self._folders[question.rank]
        self._data = RecordedData(driver.watcher, self.folder, counters)
        driver.listen(self._data)
        self._journal, self._marks = read_journal(self.folder), self._data.recorded.marks
        self.last = len(self._journal)
        self._resumes = {one.after + 1 for one in History.read(self.folder).attempts if one.after}
        self._passed = 0  # The first step after a resume, if the script has simply gone on there
        self.astray_after = 0  # The resume after which that has led the script astray
        self._may_transplant = question.may_transplant
        self._on_trial, self._has_parted = 0, False  # The snapshot, while a start could do better
        self._first_astray: list[Taken] = []  # Since the last transplant
        self._latest: list[Taken] = []
        self._start = 0

    @property
    def number(self) -> int:
        return self._driver.watcher.number

    @property
    def evidence(self) -> list[Taken]:
        """The steps that tell whether the script is where the run was."""
        return [*self._first_astray, *self._latest]

    @property
    def astray_at(self) -> int:
        """The first step since the last transplant that differs from the journal, or 0."""
        return self._first_astray[0].number if self._first_astray else 0

    def updates_in(self, step: int) -> int:
        return int(self._marks["updates"][step]) if step < len(self._marks) else 1

    def begin(self) -> None:
        self._judge(self._driver.watcher.step)

    def go_to(self, number: int) -> None:
        start, progress = self._start_for(number), None
        with ExitStack() as shown:
            while start or self.number < number:
                if start and self._transplant(start):
                    start = None
                    continue
                if self.number > number:
                    raise GlassrunError(
                        f"The script cannot be taken back from step {self.number} to {number}. "
                        "Ask about that step with a command of its own."
                    )
                if not (progress or start) and number - self.number >= _STEPS_WORTH_A_BAR:
                    progress = shown.enter_context(Progress(self.number, number))
                was_on_course, taken = not self._first_astray, self.take()
                if progress:
                    progress.show(self.number, taken.result.loss)
                if (was_on_course and self._first_astray) or (start and start <= self.number):
                    start = self._start_for(number) if self.number < number else None

    def take(self) -> Taken:
        return self._judge(self._driver.take_step())

    def _judge(self, step: Step | None) -> Taken:
        if step is None:
            error = self._driver.script.error
            self._start_again_if_on_trial(f"the script {f'raised {error!r}' if error else 'ended'}")
            raise self._driver.script.ending(f"before step {self.number + 1}, which the run took")
        result = StepResult(float(step.loss), float(step.gradient_norm), [step.rate], step.applied)
        self._latest = [taken := Taken(step.number, result, examples_in(step.fetches), self._start)]
        if step.number in self._resumes:
            self._passed = step.number
        if not self._first_astray and (what := self._difference(step, result)):
            if self._passed:  # After a resume that lost something, no start would do better.
                self.astray_after = self._passed - 1
            else:
                self._start_again_if_on_trial(f"step {step.number} had another {what}")
            self._first_astray, self._has_parted = [taken], True
            self._may_transplant |= self._question.processes == 1
        return taken

    def _difference(self, step: Step, result: StepResult) -> str | None:
        if (number := step.number) >= len(self._marks) or not self._journal["step"][
            number - 1 : number
        ].any():
            return None
        figures = result.loss, result.gradient_norm, float(step.rate)
        found = first_difference(
            self._journal[number - 1 : number], entries_of([(number, *figures, 1, 0, 1)])
        )
        mark = self._marks[number]
        if not np.array_equal(float(step.data), mark["data"], equal_nan=True):
            return "batch"
        if found:
            return FIGURES[found[1][0]]
        return (
            None
            if np.array_equal(float(self._driver.probe), mark["weights"], equal_nan=True)
            else "update"
        )

    def _start_again_if_on_trial(self, reason: str) -> None:
        if self._on_trial:
            notice = f"After the snapshot of step {self._on_trial}, {reason}. Starting anew."
            raise Again({"may_transplant": False}, notice)

    def _start_for(self, number: int) -> int | None:
        """The step of the snapshot to go by. One step before `number` is left to vouch for it."""
        steps = set.intersection(*(set(Earlier(folder).steps()) for folder in self._folders))
        is_behind = number < self.number
        # One process finds out whether a resume has changed the course. Several must agree.
        needed = self._resumes if self._question.processes > 1 else set()
        usable = steps if self._may_transplant or is_behind else steps & needed
        starts = (n for n in usable if n < number or (n == number and n in {1, *self._resumes}))
        start = max(starts, default=int(is_behind))
        is_of_use = is_behind or start + bool(self._first_astray) > self.number
        return start if start and is_of_use else None

    def _transplant(self, number: int) -> bool:
        """False if the script must first get to the right part of its code."""
        driver, earlier = self._driver, Earlier(self.folder)
        roots = roots_of([*driver.frames, *driver.watcher.attribution.generators])
        # A scaler that has skipped its step is about to lower its scale.
        if driver.script.has_ended or not (driver.watcher.step and driver.watcher.step.applied):
            return False
        try:
            if not (earlier.path(number) / STATE).is_file() and number == 1:
                state = driver.first
            elif read_json(earlier.path(number) / STATE)["stack"] == list(roots):
                state = read_state(verified(earlier.path(number)))
            else:
                return False
        except (DamagedFileError, FileNotFoundError):  # A recorder may have just thinned it out.
            return False
        assert state
        self._on_trial = number if self._question.may_transplant and not self._has_parted else 0
        try:
            self._reenter_loop()
            self._put(state)
        except Misfit:
            self._start_again_if_on_trial("the state did not fit")
            raise GlassrunError(f"The snapshot of step {number} does not fit the script.") from None
        self._passed = self.astray_after = 0
        self._first_astray, self._latest, self._start = [], [], number
        return True

    def _reenter_loop(self) -> None:
        """A loader that fetches ahead has seen its end, and goes on only in another epoch."""
        driver = self._driver
        if self.number > 1 and any(one.has_ended for one in driver.watcher.attribution.training):
            assert driver.first
            self._put(driver.first)
            if driver.take_step() is None:
                raise Misfit

    def _put(self, state: State) -> None:
        driver, script = self._driver, state.parts["script"][0]
        values = {**driver.unchanged, **variables_in(state)}
        paths = {id(one): path for path, one in driver.look().objects.items()}

        def distance(frame: FrameType, name: str) -> int:
            path = paths.get(id(frame if is_function(frame) else frame.f_globals), ())
            then, now = values.get((*path, name), (None, None))[1], variables_of(frame).get(name)
            return then - now if type(then) is int and type(now) is int else 0

        with driver.script.speaking("hidden"):
            self._counters.move(distance)
            driver.restore(state)  # New workers take a copy of the data set, with its epoch.
            self._data.move(state.step, script["passes"], script["pass_count"])
        driver.restore(state)  # The sampler has drawn on its generator.
        driver.random, driver.watcher.number = script["random"], state.step
