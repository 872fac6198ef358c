"""The run of a script, while one process of it is being recorded."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._checks.report import Finding
from glassrun._core.journal import read_journal
from glassrun._core.program import State
from glassrun._core.spikes import Spike
from glassrun._recording.fingerprints import digest_of, probe_of, sum_on_device, weights_probe
from glassrun._recording.kept_batches import RecentBatches, keep_batches
from glassrun._recording.record.curves import Curves
from glassrun._recording.record.definition import Place, describe, without_resume
from glassrun._recording.record.opening import open_run
from glassrun._recording.record.request import Request
from glassrun._recording.record.snapshots import Snapshots
from glassrun._recording.record.step_log import StepLog
from glassrun._recording.state.frames import is_running
from glassrun._recording.state.states import look, model_of, state_of, tensors_of, weights_of
from glassrun._recording.state.survey import Survey
from glassrun._recording.state.variables import Baseline
from glassrun._recording.watcher import Step, Watcher
from glassrun._runs.history import Attempt, History
from glassrun._runs.recorded import BASELINE, Recorded
from glassrun._runs.states import write_state
from glassrun._torch.private import loops
from glassrun._torch.shards import is_sharded

_SHARE_FOR_BATCHES = 0.1  # Of `--earlier-gb`
_STEPS_AFTER_A_SPIKE = 24  # As far as `explain` goes


class Recording:
    def __init__(
        self, request: Request, watcher: Watcher, optimizer: Optimizer, batches: RecentBatches
    ) -> None:
        self.request, self._watcher, self._batches = request, watcher, batches
        self.place, self.limit = Place.now(), _limit_of(optimizer)
        self._probe = probe = weights_probe(optimizer)
        run_dir = Path(request.folder, request.run_dir).resolve()
        self.opened = open_run(run_dir, self.place.rank, lambda: float(probe))
        store, _, after, _ = self.opened
        watcher.number = self.last = after
        self._history = History.read(store.path).until(after)
        starts = {one + 1 for one in (after, *(k.after for k in self._history.attempts)) if one}
        gigabytes = request.earlier_gb * (1 - _SHARE_FOR_BATCHES)
        self.snapshots = Snapshots(store, gigabytes, starts, self.place.size > 1)
        self.log = StepLog(store.path, after, lambda entry: self.curves.add(entry))
        self.curves = Curves(store.path / "train", read_journal(store.path), self._on_spike)
        marks = store.path / BASELINE
        self._baseline = Baseline(dict(np.load(marks).tolist()) if after and marks.exists() else {})
        self._updates = self._usual_updates = self._ahead = 0
        self._spike: tuple[int, int] | None = None  # Its step, and the first whose batch is kept
        self._let_go: Callable[[], object] = lambda: None
        self._last_weights: State | None = None
        self._other_weights: float | None = None  # Their probe, if the script ended with others
        self.config: dict[str, Any] = {}

    def look(self) -> Survey:
        return look(self._watcher, self._baseline)

    def describe(self, optimizer: Optimizer, precision: str) -> None:
        after = self.opened.after
        found = self.look()
        model, optimizers = model_of(found), list(found.optimizers.values())
        self.config = describe(self.request, model, optimizers, precision, self.limit)
        if self._history.attempts:  # A replay starts as the first attempt did.
            first = self._history.attempts[0].settings["recording"]
            self.config["recording"] |= {name: first[name] for name in ("entropy", "hash_seed")}
            words = without_resume(self.request.words, first["command"])
            self.config["recording"]["command"] = words
            self._carry_on(self.opened.store.read_config()["recording"])
        plain: Any = {"optimizers": "", "schedulers": None, "follows_an_end": False, "epoch": 0}
        self._history.attempts.append(Attempt(after=after, settings=self.config, **plain))
        self._write_config()
        if not after:
            weights = [one for own in optimizers for one in weights_of(own)]
            on_device = sum_on_device(weights)
            self.log.add_start(
                on_device if torch.is_tensor(on_device) else digest_of(weights), self._probe
            )
        if not self.limit:
            self._hold_weights(model, optimizer)

    def note_precision(self, precision: str) -> None:
        if precision != self.config["trainer"]["precision"]:
            self.config["trainer"]["precision"] = precision
            self._write_config()

    def note_lost(self, what: str, message: str) -> None:
        lost = {"after": self.opened.after, "what": what, "message": message}
        self.config["recording"].setdefault("lost", []).append(lost)
        self.opened.store.write_config(self.config)

    def add(self, optimizer: Optimizer, step: Step) -> None:
        number, snapshots = step.number, self.snapshots
        if step.updates == 1:
            self._probe, self._usual_updates = weights_probe(optimizer), self._updates
        else:
            snapshots.withdraw(number)
        self.last, self._updates = number, step.updates
        self.log.add(step, self._probe)
        if (ahead := self._watcher.attribution.ahead or 0) != self._ahead:
            self._ahead = self.config["recording"]["fetches_ahead"] = ahead
            self.opened.store.write_config(self.config)
        if self.limit:
            return
        if type(step.loss) is float:  # A device is not waited for.
            self._batches.note_loss(step.loss)
        if self._spike and number > self._spike[0] + _STEPS_AFTER_A_SPIKE:
            self._keep_batches()
        is_first = number == self.opened.after + 1
        if is_first or (snapshots.is_due(number) and self._is_a_boundary(step)):
            snapshots.take(number, functools.partial(self._state, number, is_first))

    def close(self, findings: list[Finding], ending: str | None) -> None:
        self.log.close()
        self.curves.close()
        self._keep_batches()
        self.snapshots.close()
        self._let_go()
        if (last := self._last_weights) and last.step == self.last:
            finished = None if ending else {"because": "the script ended", "limits": {}}
            last = replace(last, summary={**last.summary, "finished": finished})
            write_state(self.opened.store.checkpoints.path(last.step), last, self.config)
        if self._other_weights is not None:
            alike = Recorded(self.opened.store.path).marks["weights"] == self._other_weights
            self.config["recording"]["went_back_to"] = int(alike.argmax())  # 0 if to no step's
        self.config["recording"]["findings"] = list(map(asdict, findings))
        self.opened.store.write_config(self.config)
        self.opened.store.release()

    def _carry_on(self, earlier: dict[str, Any]) -> None:
        after = self.opened.after
        self.config["recording"]["lost"] = [
            k for k in earlier.get("lost", []) if k["after"] < after
        ]
        passes = Counter(one.run for one in Recorded(self.opened.store.path).draws(after))
        if passes:
            self._watcher.attribution.resume(max(passes.values()), earlier.get("fetches_ahead", 0))

    def _write_config(self) -> None:
        self.opened.store.write_config(self.config)
        self._history.write(self.opened.store.path)

    def _is_a_boundary(self, step: Step) -> bool:
        """A replay could not be put into a step that is half taken, or after a pass's end."""
        is_whole = step.applied and step.updates >= self._usual_updates
        has_ended = any(one.has_ended for one in self._watcher.attribution.training)
        return is_whole and not has_ended and (self.curves.is_finite or self.place.size > 1)

    def _state(self, number: int, is_first: bool) -> State:
        found = self.look()
        if is_first:
            if not self.opened.after:
                self._baseline = Baseline()
            self._baseline.take(found)
            marks = np.array(list(self._baseline.marks.items()), np.int64)
            np.save(self.opened.store.path / BASELINE, marks)
        return state_of(found, self._baseline, self._watcher, number)

    def _on_spike(self, spike: Spike) -> None:
        if not (self.limit or self._spike):
            self._spike = spike.step, self.snapshots.keep_before(spike.step)

    def _keep_batches(self) -> None:
        if self._spike:
            (step, first), self._spike = self._spike, None
            room = self.request.earlier_gb * 1e9 * _SHARE_FOR_BATCHES
            if batches := self._batches.since(first - 1):
                folder = self.opened.store.path
                self.snapshots.later(functools.partial(keep_batches, folder, step, batches, room))

    def _hold_weights(self, model: nn.Module, optimizer: Optimizer) -> None:
        """No step is known to be the last, so they are held until the script lets go."""
        owners = (one for one in model.modules() if any(True for _ in one.parameters(False)))
        owner = next((one for one in owners if type(one) is not nn.Module), optimizer)
        self._let_go = weakref.finalize(owner, self._keep, tensors_of(model), weights_of(optimizer))

    def _keep(self, tensors: dict[str, Tensor], probed: list[Tensor]) -> None:
        left_out = self.snapshots.left_out
        kept = {name: one for name, one in tensors.items() if name not in left_out}
        fits = sum(one.nbytes for one in kept.values()) <= self.request.earlier_gb * 1e9
        # The script may have gone back to its best weights.
        if (probe := float(probe_of(probed))) != float(self._probe):
            self._other_weights = probe
        elif fits:
            weights = {name: one.detach().to("cpu", copy=True) for name, one in kept.items()}
            self._last_weights = State(self.last, weights, {}, summary={"left_out": left_out})


def _limit_of(optimizer: Optimizer) -> str:
    """Why no state can be kept, if that is so."""
    if is_running("deepspeed"):
        return "DeepSpeed keeps the state in shards of its own"
    if any(is_sharded(one) or loops.is_flattened(one) for one in weights_of(optimizer)):
        return "its weights are sharded over the processes"
    return ""
