"""Checks of a script's own loop, which go by what happens to its tensors and its state."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._checks.report import Finding
from glassrun._recording.loaders import Fetch, Pass
from glassrun._recording.loop_checks.gradients import Gradients
from glassrun._recording.loop_checks.ledger import Ledger
from glassrun._recording.loop_checks.loop import Loop, Part
from glassrun._recording.loop_checks.modes import Modes
from glassrun._recording.loop_checks.optimizers import Optimizers
from glassrun._recording.loop_checks.order import Order
from glassrun._recording.loop_checks.precision import Precision
from glassrun._recording.loop_checks.processes import Processes
from glassrun._recording.loop_checks.schedules import Schedules
from glassrun._recording.loop_checks.seeds import Seeds, WorkerSeeds
from glassrun._recording.loop_checks.splits import Splits
from glassrun._recording.watcher import Listener, Step, Watcher
from glassrun._util.patching import Patches

# Each check, with those whose finding would explain its own, and so replaces it
NAMES: dict[str, tuple[str, ...]] = {
    "missing-zero-grad": (),
    "mixed-gradients": ("missing-zero-grad",),
    "discarded-gradients": (),
    "missing-backward": ("stale-optimizer",),
    "missing-step": (),
    "repeated-step": (),
    "repeated-backward": (),
    "accumulation-scale": ("training-on-held-out", "repeated-backward"),
    "kept-graphs": (),
    "misplaced-clipping": (),
    "scaled-gradients": (),
    "mixed-precision": (),
    "rebuilt-optimizer": (),
    "rebuilt-model": (),
    "stale-optimizer": (),
    "aliased-state": (),
    "ignored-rate": (),
    "scheduler-order": ("scheduler-period", "missing-step"),
    "scheduler-period": (),
    "scheduler-argument": (),
    "idle-scheduler": ("rebuilt-scheduler", "spent-iterator"),
    "stale-scheduler": ("rebuilt-optimizer",),
    "rebuilt-scheduler": (),
    "left-in-eval-mode": ("training-on-held-out",),
    "thawed-batch-norm": (),
    "evaluation-in-train-mode": (),
    "evaluation-with-gradients": ("missing-backward",),
    "training-on-held-out": (),
    "evaluation-on-training-data": ("training-on-held-out",),
    "augmented-evaluation": (),
    "same-order": ("reseeding", "same-batch"),
    "same-batch": ("reseeding",),
    "spent-iterator": (),
    "reseeding": (),
    "same-augmentation": ("reseeding",),
    "duplicated-data": (),
    "unsynchronised-processes": (),
}
_OF_SCHEDULERS = [name for name in NAMES if "scheduler" in name]
_OF_EVALUATION = [name for name in NAMES if "eval" in name or name == "training-on-held-out"]
_OF_EPOCHS = ["same-order"]


class LoopChecks(Listener):
    """Make it before the script starts, and add it to the watcher's listeners.

    Unless they are `thorough`, the checks wait for no device and look closely at few steps.
    """

    def __init__(self, watcher: Watcher, patches: Patches, thorough: bool) -> None:
        loop = self.loop = Loop(watcher, patches, thorough)
        ledger = Ledger(loop)
        self._parts: list[Part] = [
            *(kind(loop, ledger) for kind in (Optimizers, Gradients, Precision, Modes)),
            ledger,
            *(kind(loop) for kind in (Schedules, Order, Seeds, Processes)),
            *(kind(loop) for kind in (Splits, WorkerSeeds) if thorough),
        ]
        self._training: Pass | None = None
        self._hearers = {
            event: [getattr(one, event) for one in self._parts if event in vars(type(one))]
            for event in vars(Listener)
        }

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far, errors first."""
        concluded = dict[str, Finding]()
        for part in self._parts:
            try:
                concluded |= {one.name: one for one in part.conclude()}
            except Exception as error:
                self.loop.watcher.failures.append(error)
        found = concluded | self.loop.found
        kept = [one for name, one in found.items() if found.keys().isdisjoint(NAMES[name])]
        return sorted(kept, key=lambda finding: finding.level)

    def not_run(self, found: Collection[str]) -> dict[str, str]:
        """Why each check could not have found its fault, given the names of the findings."""
        loop, reasons = self.loop, dict[str, str]()
        for is_lacking, reason, names in [
            (not loop.has_schedulers, "there is no scheduler of PyTorch's", _OF_SCHEDULERS),
            (not loop.watcher.has_scaler, "there is no GradScaler", ["scaled-gradients"]),
            (not loop.evaluations, "no evaluation was seen", _OF_EVALUATION),
            (loop.epochs < 2, "no second epoch of a loader was seen", _OF_EPOCHS),
            (not loop.has_ended, "the script did not end", ["spent-iterator"]),
            (not loop.has_compared, "there is no other process", ["unsynchronised-processes"]),
            (not loop.updates, "no optimizer of PyTorch's made an update", NAMES),
            *((True, f"glassrun failed with {one!r}", NAMES) for one in loop.watcher.failures),
        ]:
            reasons |= dict.fromkeys(names if is_lacking else (), reason)
        for name, causes in NAMES.items():
            for cause in (one for one in causes if one in found):
                reasons[name] = f"mend {cause} first"
        return {name: reasons[name] for name in NAMES if name in reasons and name not in found}

    def script_ended(self) -> None:
        """Say that the script has run to its own end, so that what has not happened never will."""
        self.loop.has_ended = True

    def _tell(self, event: str, *arguments: Any) -> None:
        if not self.loop.has_failed:
            for hear in self._hearers[event]:
                hear(*arguments)

    def pass_began(self, run: Pass) -> None:
        # A framework may leave a pass without asking for its end.
        if (last := self._training) and last.loader is run.loader and last.position > 1:
            self.pass_ended(last)
        self._tell("pass_began", run)

    def pass_ended(self, run: Pass) -> None:
        if run is self._training:
            self.loop.epochs, self._training = self.loop.epochs + 1, None
        self.loop.was_cut |= run.limit is not None

    def fetched(self, fetch: Fetch) -> None:
        self.loop.fetch = fetch
        self._tell("fetched", fetch)

    def forward(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._tell("forward", module, inputs)

    def backward(self, loss: Tensor) -> None:
        if (fetch := self.loop.fetch) and fetch.run.trains and not fetch.run.has_ended:
            self._training = fetch.run
        self._tell("backward", loss)

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._tell("before_update", optimizer, has_closure)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        self.loop.updates += 1
        self._tell("after_update", optimizer, step)
        self.loop.pace()
