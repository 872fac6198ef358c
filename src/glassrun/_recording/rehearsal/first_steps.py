"""A script as it was at its first update, to be tried out after it has gone on, or ended."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from glassrun._core.batch import Batch
from glassrun._core.program import StepResult
from glassrun._core.snapshot import Snapshot
from glassrun._recording.driver import Driver
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.rehearsal.program import Rehearsed
from glassrun._recording.rehearsal.taping import Tape, Taper
from glassrun._recording.source import Site
from glassrun._recording.state.frames import script_frames
from glassrun._recording.state.states import model_of, weights_of
from glassrun._recording.state.survey import Survey
from glassrun._recording.watcher import Listener, Step
from glassrun._torch.nested import tensors_in
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches

_KEPT_TAPES, _KEPT_BATCHES, _KEPT_BYTES, _KEPT_RATES = 3, 32, 32 << 20, 100
_EXCHANGES = ("allreduce", "allgather", "broadcast", "reduce", "gather", "scatter", "alltoall")


class FirstSteps(Listener):
    """Keeps the script's objects by identity, since its variables may come to name others."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.snapshot = driver, Snapshot()
        self.found: Survey | None = None
        self.tapes: list[Tape] = []
        self.batches: list[Any] = []  # For a script with no loader
        self.rates = defaultdict[int, list[list[Any]]](list)  # Each optimizer's, at its updates
        self.reached: set[int] = set()  # The weights that have had a gradient
        self.step: Step | None = None
        self.site = Site(())  # Of the first backward pass
        self._taper, self._digest, self._room = Taper(driver), -1, _KEPT_BYTES
        driver.listen(self._taper)
        driver.listen(self)

    def backward(self, loss: torch.Tensor) -> None:
        self.site = self.site if self.site.lines else Site.here()

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.found is None:
            self.driver.frames = script_frames()
            self.found = self.driver.look()
            self._keep(self.found)
        if len(rates := self.rates[id(optimizer)]) < _KEPT_RATES:
            rates.append([_plain(group.get("lr")) for group in optimizer.param_groups])

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        self.step = self.step or step
        self.reached |= {id(one) for one in weights_of(optimizer) if one.grad is not None}
        if step.updates > 1 or not (tape := self._taper.tapes.get(step.number)):
            return
        # A tape holds the script's variables, and many would look like losses that it has kept.
        if step.number <= _KEPT_TAPES:
            self.tapes.append(tape)
        else:
            del self._taper.tapes[step.number]
        for data in (cue.holding.data for cue in tape.cues):
            tensors = [one.cpu() for one in tensors_in(data)]
            if tensors and (digest := digest_of(tensors)) != self._digest:
                self.batches.append(data)
                self._digest, self._room = digest, self._room - sum(k.nbytes for k in tensors)
        if step.number >= _KEPT_BATCHES or (self._room < 0 and step.number > _KEPT_TAPES):
            watcher = self.driver.watcher
            watcher.listeners = [one for one in watcher.listeners if one is not self._taper]

    def _keep(self, found: Survey) -> None:
        self.snapshot.add_reachable({"model": model_of(found), "": [*found.optimizers.values()]})
        self.snapshot.add_reachable({str(k): one for k, one in found.each(nn.Module).items()})
        # A framework takes itself apart when it ends, and a later fold has a model of its own.
        for value in found.objects.values():
            is_object = not isinstance(value, torch.Tensor | ModuleType | FrameType | dict)
            if is_object and type(table := getattr(value, "__dict__", None)) is dict:
                self.snapshot.add_container(table)
        for names in (one for one in found.roots.values() if type(one) is dict):
            self.snapshot.add_callback(names.update, dict(names))


class FirstProgram(Rehearsed):
    """Making it puts the script back. It cannot go on afterwards."""

    def __init__(self, first: FirstSteps) -> None:
        assert first.found
        # A first step often logs or evaluates too, and some optimizers sit out some steps.
        tapes = first.tapes[1:] + first.tapes[:1]
        tape = max(tapes, key=lambda one: (bool(one.cues), len(one.optimizers)))
        super().__init__(first.driver, tape, first.found)
        self.run_dir, self._first = "", first
        self._counts = {"steps": 0}  # In a container, which a snapshot puts back
        self._cues(tape)
        if self.setup.data == ():
            keys = _keys_of(tape.cues[0].holding.data)
            self.setup = replace(self.setup, data=[b for b in first.batches if _keys_of(b) == keys])
        # Any other optimizer is a spare, or has its turn in another step or a later stage.
        known, self.optimizers = self.optimizers, list(dict.fromkeys(tape.optimizers))
        optimized = {id(weight) for one in self.optimizers for weight in weights_of(one)}
        others = [w for w in self.model.parameters() if w.requires_grad and id(w) not in optimized]
        # Whether a step, as it is rehearsed, does to the weights all that the script's loop does
        self.is_whole = all(id(w) in optimized for one in known for w in weights_of(one))
        self.is_whole &= all(torch.equal(w, first.snapshot.value_of(w)) for w in others)
        first.snapshot.restore()

    @property
    def warms_up(self) -> bool:
        rates = (self._first.rates[id(one)] for one in self.optimizers)
        return any(max(own) > own[0] for own in rates if own)

    def verify(self) -> None:
        """Raises unless the script's first step comes out again much as it did."""
        first, tape = self._first, self.tape
        assert first.step
        with Snapshot() as before:
            before.add_reachable(self.objects())
            self.tape = first.tapes[0]
            loss, real = float(self.step(self._own_batch()).loss), float(first.step.loss)
            self.tape = tape
            if math.isfinite(real) and not math.isclose(loss, real, rel_tol=0.2, abs_tol=0.01):
                raise GlassrunError(f"its first loss was {real:.4g}, and came out as {loss:.4g}")
            missed = {id(w): w for w in self.model.parameters() if w.requires_grad}
            missed = {key: weight for key, weight in missed.items() if key in first.reached}
            self.step(self._own_batch())
            self.is_whole &= all(weight.grad is not None for weight in missed.values())
        first.snapshot.restore()

    def objects(self) -> dict[str, Any]:
        script = [cue.variables for tape in self._first.tapes for cue in tape.cues[:1]]
        own = {"model": self.model, "optimizers": self.optimizers, "counts": self._counts}
        return own | {"script": self.tape.cues[0].variables, "others": script}

    def step(self, batch: Batch) -> StepResult:
        """At the script's own rates. They never fall, since its epochs were cut short."""
        self._counts["steps"] += 1
        for optimizer in self.optimizers:
            rates = self._first.rates[id(optimizer)][: self._counts["steps"]]
            for group, own in zip(optimizer.param_groups, zip(*rates, strict=False), strict=False):
                if isinstance(group.get("lr"), float):
                    group["lr"] = max(own)
        return super().step(batch)

    def _own_batch(self) -> Batch:
        batch = self.batch(1)
        assert batch
        return batch

    @contextmanager
    def _rehearsing(self) -> Iterator[Patches]:
        with super()._rehearsing() as patches:
            # A seed for each step would be the same in all, and the loop's checks judge seeds.
            patches.replace(torch, "manual_seed", lambda seed: torch.default_generator)
            yield patches


def keep_alone(patches: Patches) -> None:
    """The other processes have left, so an exchange with them would never end."""

    def refuse(*_: Any, **__: Any) -> None:
        raise GlassrunError("it needs the other processes")

    if dist.is_available():
        for name in vars(dist.ProcessGroup):
            if name.lstrip("_").replace("all_", "all").startswith((*_EXCHANGES, "send", "recv")):
                patches.replace(dist.ProcessGroup, name, refuse)
        patches.replace(dist.ProcessGroup, "barrier", refuse)
        for name in ("all_reduce", "reduce", "barrier"):  # Most often for a figure that is logged
            patches.replace(dist, name, lambda *given, **named: None)


def _plain(rate: Any) -> float:
    return float(rate or 0)


def _keys_of(data: Any) -> Any:
    return list(data) if isinstance(data, dict) else len(tensors_in(data))
