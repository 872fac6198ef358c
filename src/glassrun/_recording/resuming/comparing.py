"""Compares the first steps after a resume with what the script had, and names what it lost."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from glassrun._core.journal import read_journal
from glassrun._recording.resuming.memory import WATCHED_STEPS, Reading, Row, Save
from glassrun._recording.resuming.order import Order, examples_of
from glassrun._recording.resuming.readings import TORCH, Stream
from glassrun._recording.resuming.schedules import has_lost_its_place
from glassrun._recording.watcher import Step
from glassrun._runs.recorded import Recorded
from glassrun._torch.private import loops

OPTIMIZER, SCHEDULE, ORDER = "the optimizer's state", "the schedule", "the data's order"
GENERATOR, SCALER, UNKNOWN = "a generator", "the scaler", "something"
_REMEDIES = {
    OPTIMIZER: "Save its `state_dict()` in full, and load that.",
    SCHEDULE: "Save its place after it has stepped, and restore that and the rate.",
    ORDER: "Make the shuffle depend on the epoch alone, and skip the batches that were taken.",
    GENERATOR: "Save its state, and restore that after all else that draws from it.",
    SCALER: "Save its `state_dict()`, and load that.",
    UNKNOWN: "Unless you have changed the script, a step reads more than the checkpoint holds.",
}
_NEARLY = "is a few draws off, as happens when a pass over a loader begins after it is restored"
_ROUNDING = 1e-3  # Devices and thread counts sum in other orders.


class Comparison:
    def __init__(
        self, run_dir: Path, first: Reading, save: Save, tell: Callable[[str, str], None]
    ) -> None:
        self._first, self._save, self._tell = first, save, tell
        self._order, rates = Order(Recorded(run_dir), save), read_journal(run_dir)["rate"]
        self._has_varied = len(np.unique(rates[: save.step])) > 1
        self._saved_at, self._later = save.step, save.later or []
        self._named: set[str] = set()
        self._suspects: dict[str, str] = {}  # Generators, with what is wrong with them
        self._drawn_from: set[str] = set()
        self._before: tuple[int, dict[str, Stream]] = (-1, {})
        self._has_parted = False  # A step has differed from the recorded one.
        self._last_resort: tuple[str, str] | None = None

    def optimizer(self, key: str, moments: dict[str, int]) -> None:
        """Before its first update."""
        readings = filter(None, [self._save.saved, self._save.following])
        had = [state for one in readings for name, state in one.optimizers if name == key]
        if had and moments not in had:
            changed = [f"`{name}`" for name in had[0] if moments.get(name) != had[0][name]]
            how = "other values than it had for" if moments else "no"
            if changed:
                self._lost(OPTIMIZER, f"{key.split()[0]} has {how} {', '.join(changed)}")

    def scaler(self, state: dict[str, Any]) -> None:
        had = self._save.saved.scaler if self._save.saved else {}
        for name, label in [("scale", "scale"), ("_growth_tracker", "count of good steps")]:
            if name in had and name in state and had[name] != state[name]:
                self._lost(SCALER, f"its {label} was {had[name]:g}, and is now {state[name]:g}")

    def first_step(
        self, now: Reading, schedulers: dict[str, LRScheduler], is_unseeded: bool
    ) -> None:
        first, saved, following = self._first, self._save.saved, self._save.following
        if had := following or saved:
            self._compare_schedules(now, schedulers, had)
        for name, stream in now.generators.items():
            if following and name in following.generators:
                expected, start = following.generators[name], first.generators.get(name, stream)
                if stream != expected and stream.block == expected.block != start.block:
                    self._suspects[name] = _NEARLY
                elif stream != expected:
                    self._suspects[name] = "gives other numbers than it gave for the same step"
            elif saved and name == TORCH and is_unseeded:
                self._suspects[name] = "has been neither seeded nor restored"
            elif saved and name in saved.generators and name in first.generators:
                start = first.generators[name]
                # With no step to compare with, a script may as well have seeded it for the epoch.
                has_left = saved.generators[name].block != start.block
                if stream == start or (has_left and stream.block == start.block):
                    self._suspects[name] = "repeats the numbers that it gave for step 1"

    def step(self, step: Step, streams: dict[str, Stream], passes: int) -> bool:
        """Whether more steps are of use. `passes` counts those that loaders have begun."""
        count = step.number - self._saved_at
        if count <= len(self._later):
            self._compare_data(step, self._later[count - 1])
            self._compare_figures(step, self._later[count - 1])
        elif not self._later and (fault := self._order.fault_in(step)):
            self._lost(ORDER, fault)
        # Each pass draws a seed for its workers, whether or not they use it.
        if self._before[0] == passes:
            self._drawn_from |= {k for k, one in self._before[1].items() if streams.get(k) != one}
        self._before = passes, streams
        if self._has_parted or not self._later:
            for name in sorted(self._drawn_from & self._suspects.keys()):
                # A pass that starts over draws its seeds again, from a restored generator too.
                if (how := self._suspects.pop(name)) != _NEARLY or ORDER not in self._named:
                    self._lost(GENERATOR, f"{name} {how}", name)
        return count < WATCHED_STEPS or self._order.is_undecided

    def finish(self) -> None:
        """Any loss can change a step's data and figures, so those count only if none is known."""
        if self._last_resort:
            what, how = self._last_resort
            if not self._named or (what == ORDER and self._named <= {OPTIMIZER, SCHEDULE, SCALER}):
                self._lost(what, how)

    def _compare_schedules(
        self, now: Reading, schedulers: dict[str, LRScheduler], had: Reading
    ) -> None:
        first, has_moved_on = self._first, False
        for name, scheduler in schedulers.items():
            if numbers := had.schedulers.get(name):
                was, place = numbers["last_epoch"], scheduler.last_epoch
                # A script may step its scheduler after it saves, and again as it resumes.
                has_moved_on |= place > was
                is_off = had is self._save.following and place != was and now.rate != had.rate
                start = first.schedulers.get(name, {})
                if is_off or has_lost_its_place(scheduler, numbers, start, self._has_varied):
                    self._lost(SCHEDULE, f"{name.split()[0]} was at {was}, and is now at {place}")
        if had.rate is not None and now.rate == first.rate != had.rate and not has_moved_on:
            self._lost(SCHEDULE, f"the rate was {had.rate:g}, and is step 1's {now.rate:g} again")

    def _compare_data(self, step: Step, row: Row) -> None:
        examples, how = examples_of(step), f"step {step.number} had other data than when recorded"
        if examples and row.examples and examples != row.examples:
            self._has_parted = True
            if len(examples) == len(row.examples):  # Another size of batch is the user's choice.
                self._lost(ORDER, f"step {step.number} took other examples than when recorded")
        elif isinstance(step.data, int | float) and step.data != row.data:
            self._has_parted = True
            self._last_resort = self._last_resort or (UNKNOWN if examples else ORDER, how)
            iterator = step.fetches[-1].run.iterator() if examples else None
            if iterator is not None and loops.has_workers(iterator):
                how = f"the loader's workers made another batch of step {step.number}'s examples"
                self._lost(GENERATOR, how)

    def _compare_figures(self, step: Step, row: Row) -> None:
        for name, now, was in [("rate", step.rate, row.rate), ("loss", step.loss, row.loss)]:
            if not isinstance(now, int | float):  # On a device, and not waited for
                self._has_parted |= name == "loss"
            elif math.isfinite(now) and math.isfinite(was):
                self._has_parted |= not math.isclose(now, was, rel_tol=1e-6)
                # Later steps magnify rounding.
                is_telling = name == "rate" or step.number == self._saved_at + 1
                if is_telling and not math.isclose(now, was, rel_tol=_ROUNDING):
                    how = f"step {step.number}'s {name} was {was:g}, and is now {now:g}"
                    self._last_resort = self._last_resort or (UNKNOWN, how)

    def _lost(self, what: str, how: str, which: str = "") -> None:
        if what + which not in self._named:
            self._named.add(what + which)
            verb = "may have lost" if what == UNKNOWN else "lost"
            start = f"The resume after step {self._saved_at} {verb} {what}"
            self._tell(what, f"{start}: {how}. {_REMEDIES[what]}")
