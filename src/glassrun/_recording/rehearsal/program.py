"""A paused script as a program: its taped steps can be taken from any state, on any batch."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from glassrun._core.batch import Batch
from glassrun._core.program import Program, Setup, State, StepResult
from glassrun._core.snapshot import Snapshot
from glassrun._data.readers.loaders import order_of_rows
from glassrun._recording.driver import Driver
from glassrun._recording.loaders import examples_in
from glassrun._recording.rehearsal.frameworks import held_out_among
from glassrun._recording.rehearsal.taping import Cue, Tape
from glassrun._recording.state.states import model_of, tensors_of, weights_of
from glassrun._recording.state.survey import Survey
from glassrun._recording.watcher import Listener, Step
from glassrun._torch.nested import cloned, tensors_in
from glassrun._torch.private import loops
from glassrun._torch.seeding import set_global_states
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches

_FORWARD_TOGETHER = DistributedDataParallel.forward
_HELD_OUT = ("val", "eval", "dev", "test")


class _Enough(BaseException):
    """No Exception, so that the script's own `except` lets it through."""


class Rehearsed(Program):
    """A subclass finds the tapes. `tape` is the one that `loss` goes by."""

    has_company = False  # Whether other processes rehearse each step at the same time

    def __init__(self, driver: Driver, tape: Tape, found: Survey | None = None) -> None:
        self.driver, self.tape, self.number = driver, tape, 0
        self.look_again(found := found or driver.look())
        self.setup = _setup_of(tape, found, driver)

    def tape_of(self, number: int) -> Tape:
        return self.tape

    def look_again(self, found: Survey) -> None:
        """The script may have made a new model or optimizer."""
        model, before = model_of(found), getattr(self, "model", nn.Module())
        if [*map(id, tensors_of(model).values())] != [*map(id, tensors_of(before).values())]:
            self.model = model
        self.optimizers = list(found.optimizers.values())

    def objects(self) -> dict[str, Any]:
        """Nobody needs them back, since the script's process ends with the question."""
        return {}

    def state(self) -> State:
        return self.driver.state(self.number)

    def restore(self, state: State) -> None:
        self.driver.restore(state)
        self.number = state.step

    def restart(self) -> None:
        assert self.driver.start
        self.restore(self.driver.start)

    def batch(self, number: int) -> Batch | None:
        tape = self.tape_of(number)
        parts = tuple(_batch_of(cue, tape) for cue in self._cues(tape))
        return parts[0].made_of(parts) if parts[1:] else parts[0]

    def loss(self, batch: Batch) -> Any:
        cues, losses = self._cues(self.tape), list[Tensor]()

        def backward(tensors: Any, *given: Any, **named: Any) -> None:
            loss = functools.reduce(
                torch.add, [k.mean() if k.ndim else k for k in tensors_in(tensors)]
            )
            losses.append(loss * len(cues) if cues[0].is_a_share and cues[1:] else loss)
            raise _Enough

        def nothing(owner: Any, *given: Any, **named: Any) -> Any:
            return owner

        with self._rehearsing() as patches, torch.compiler.set_stance("force_eager"):
            patches.replace(torch.autograd, "backward", backward)
            patches.replace(GradScaler, "scale", lambda scaler, outputs: outputs)
            # The modes, the gradients and the precision are the caller's to choose.
            for owner, name in [
                (nn.Module, "train"),
                (nn.Module, "zero_grad"),
                (Optimizer, "zero_grad"),
                (torch.autocast, "__enter__"),
            ]:
                patches.replace(owner, name, nothing)
            patches.replace(torch.autocast, "__exit__", lambda *given: None)
            for part in (one for one in batch.per_process or [batch] if one.rows):
                variables = cues[0].holding.filled(cues[0].variables, part.data)
                with suppress(_Enough):
                    cues[0].perform(variables, [variables])
                    raise GlassrunError("The script's step passes over this batch.")
        return functools.reduce(torch.add, losses) / len(losses) if losses[1:] else losses[0]

    def step(self, batch: Batch) -> StepResult:
        tape = self.tape_of(self.number + 1)
        cues = self._cues(tape)
        if cues[0].gap:
            cues[0].gap.apply(self.driver.baseline)
        with self._weights_kept() if batch.skipped else nullcontext():
            step = self._rehearse(tape, batch.per_process or [batch] * len(cues))
        self.number += 1
        rates = [group.get("lr") or 0.0 for one in self.optimizers for group in one.param_groups]
        return StepResult(step.loss, step.gradient_norm, rates, step.applied and not batch.skipped)

    def seeder(self, quickly: bool = False) -> Any:
        random = self._cues(self.tape_of(self.number + 1))[0].random
        return lambda model, undo: set_global_states(random, self.driver.device)

    def _rehearse(self, tape: Tape, parts: Sequence[Batch]) -> Step:
        watcher, scaler = self.driver.watcher, self.driver.watcher.scaler()
        cues = tape.cues if len(parts) == len(tape.cues) else tape.cues[:1] * len(parts)
        pairs = [(cue, part) for cue, part in zip(cues, parts, strict=True) if part.rows]
        filled = [cue.holding.filled(cue.variables, cloned(part.data)) for cue, part in pairs]
        for weight in (weight for one in tape.optimizers for weight in weights_of(one)):
            weight.grad = None
        updates = _Updates(len(tape.optimizers))
        with self._rehearsing() as patches, watcher.aside(updates), suppress(_Enough):
            if self.has_company:
                patches.replace(DistributedDataParallel, "forward", _FORWARD_TOGETHER)
            if scaler:
                loops.start_scaler_afresh(scaler, patches.replace)
            for (cue, _), variables in zip(pairs, filled, strict=True):
                set_global_states(cue.random, self.driver.device)
                cue.perform(variables, filled)
            # A framework makes the update itself, and a loop may await a batch that was left out.
            for number, optimizer in list(enumerate(tape.optimizers))[updates.count :]:
                clips = [clip for update, clip in tape.clips if update == number]
                if scaler and clips:
                    scaler.unscale_(optimizer)
                for clip in clips:
                    watcher.on_clip(clip, clip())
                scaler.step(optimizer) if scaler else optimizer.step()
        assert updates.step, watcher.failures
        return updates.step

    @contextmanager
    def _rehearsing(self) -> Iterator[Patches]:
        with Patches() as patches, self.driver.script.speaking("hidden"):
            # Its reducer would wait for the end of a step that is cut off.
            patches.replace(
                DistributedDataParallel,
                "forward",
                lambda own, *given, **named: own.module(*given, **named),
            )
            yield patches

    def _weights_kept(self) -> Snapshot:
        snapshot = Snapshot()
        for optimizer in self.optimizers:
            snapshot.add_optimizer(optimizer)
            for weight in weights_of(optimizer):
                snapshot.add_values(weight)
        return snapshot

    def _cues(self, tape: Tape) -> list[Cue]:
        if not (tape.cues and tensors_in(tape.cues[0].holding.data)):
            raise GlassrunError(
                f"glassrun cannot try {self.driver.script.name} on other batches, since it finds "
                "no variable that holds a batch of tensors on its way into a module. `rewind` "
                "needs none."
            )
        return tape.cues


class _Updates(Listener):
    """Ends a rehearsal with the step's last update."""

    def __init__(self, wanted: int) -> None:
        self.count, self._wanted = 0, wanted
        self.step: Step | None = None

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        self.count, self.step = self.count + 1, step
        if self.count >= self._wanted:
            raise _Enough


def _batch_of(cue: Cue, tape: Tape) -> Batch:
    holding, data = cue.holding, cloned(cue.holding.data)
    rows = next((len(one) for one in tensors_in(data) if one.ndim), 1)
    # Where the script has worked on its batch, it is taken to have kept the rows' order.
    fetches = holding.fetches or (
        list(tape.loaders) if len(tape.loaders) == len(tape.cues) == 1 else []
    )
    examples = holding.examples if not fetches else examples_in(fetches[:1])
    if examples is None or len(examples) != rows:
        return Batch(data, rows, rows)
    batch = Batch(data, rows, rows, np.array(examples))
    if len(holding.fetches) != 1 or (loader := tape.loaders[fetches[0]]) is None:
        return batch
    return batch._replace(
        order=functools.cache(lambda: order_of_rows(loader, fetches[0].keys, batch))
    )


def _setup_of(tape: Tape, found: Survey, driver: Driver) -> Setup:
    fetches = tape.cues[0].holding.fetches if tape.cues else []
    loader = tape.loaders[fetches[0]] if len(fetches) == 1 else None
    others = {
        k: one
        for k, one in found.loaders.items()
        if loader is not None and one.dataset is not loader.dataset
    }
    named = (
        one for word in _HELD_OUT for path, one in others.items() if word in str(path[1:]).lower()
    )
    return Setup(
        precision="float16" if driver.watcher.has_scaler else tape.precision,
        accumulation=len(tape.cues),
        clips=bool(tape.clips),
        loss_is_of_training=True,
        custom_update=len(tape.optimizers) > 1,
        data=() if loader is None else loader,
        held_out=next(named, None),
        plain_held_out=lambda: held_out_among(found.objects.values()),
        tokenizer=_tokenizer_in(found),
    )


def _tokenizer_in(found: Survey) -> Any:
    def is_one(value: Any) -> bool:
        return any(one.__name__ == "PreTrainedTokenizerBase" for one in type(value).__mro__)

    tokenizers = {path: one for path, one in found.objects.items() if is_one(one)}
    return next(iter(tokenizers.values()), None)
