"""`check` for a script with a loop of its own."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from glassrun._checks.checking import check_program
from glassrun._checks.report import Report
from glassrun._recording.driver import Driver
from glassrun._recording.rehearsal.program import Rehearsed
from glassrun._recording.rehearsal.taping import Tape, Taper
from glassrun._util.patching import Patches

_TAPED_STEPS = 4


class CheckedScript:
    """Make it before the script's first step. `check` takes the script on from there."""

    def __init__(self, driver: Driver, patches: Patches) -> None:
        self._driver, self._taper = driver, Taper(driver)
        driver.listen(self._taper)

    def check(self, waive: Collection[str]) -> Report:
        driver, taper = self._driver, self._taper
        while driver.watcher.number <= _TAPED_STEPS and driver.take_step():
            pass
        taper.is_on = False
        tapes = [taper.tapes[number] for number in sorted(taper.tapes)[:_TAPED_STEPS]]
        return check_program(_Trial(driver, tapes), waive=waive, is_bare=True)


class _Trial(Rehearsed):
    """The script as it was before its first step, outside any run."""

    def __init__(self, driver: Driver, tapes: list[Tape]) -> None:
        # A first step often logs or evaluates too.
        super().__init__(driver, tapes[min(1, len(tapes) - 1)])
        self.run_dir = ""
        self.restart()
        if self.setup.data == ():
            batches = [cue.holding.data for tape in tapes for cue in tape.cues]
            self.setup = replace(self.setup, data=batches)
        for group in (group for one in self.optimizers for group in one.param_groups):
            if group.get("lr") is not None:  # A warm-up would make every rate look too low.
                group["lr"] = max(group["lr"], group.get("initial_lr", 0))

    def objects(self) -> dict[str, Any]:
        variables = self.tape.cues[0].variables if self.tape.cues else {}
        return {"model": self.model, "optimizers": self.optimizers, "script": variables}
