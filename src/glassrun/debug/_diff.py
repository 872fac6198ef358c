"""`diff`: the first step at which two runs part, and the first thing in it that differs."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glassrun._core.journal import FIGURES, Entries, first_difference
from glassrun._core.program import ask
from glassrun._probes.capturing import Collector
from glassrun._runs.checkpoints import redacted_config
from glassrun._runs.differences import differences
from glassrun._runs.past import journal_of, weight_checksums
from glassrun._runs.recorded import is_recording
from glassrun._runs.store import Store
from glassrun._torch.devices import CPU
from glassrun._torch.digests import checksum, content_digest
from glassrun._torch.modules import named_state, named_weights
from glassrun._torch.nested import cloned, named_tensors, to_device
from glassrun.debug._commands import path_to
from glassrun.debug._recordings_apart import first_in_recordings
from glassrun.debug._replay import Subject, can_rebuild, replaying, store_of
from glassrun.debug._shown import Result

_MOST_SETTINGS, _MOST_OUTPUT_BYTES = 20, 1 << 33
_Tensors = dict[str, Tensor]


@dataclass(kw_only=True, eq=False, repr=False)
class Difference(Result):
    """Where two runs first differ."""

    step: int | None
    """The first step that differs, or None if none does."""
    where: str
    """What differs first within that step, in words."""
    settings: dict[str, list[Any]]
    """Each setting that differs, with its value in the first run and in the second."""
    notes: list[str]
    """Anything that limits the comparison, such as a replay that did not match its run."""

    def _lines(self) -> list[str]:
        pairs = {name: f"{a!r} against {b!r}" for name, (a, b) in self.settings.items()}
        libraries = [f"  {k[9:]}: {pairs[k]}" for k in pairs if k.startswith("versions.")]
        settings = [f"  {k}: {pairs[k]}" for k in pairs if not k.startswith("versions.")]
        more = [f"  and {len(settings) - _MOST_SETTINGS} more"] * (len(settings) > _MOST_SETTINGS)
        return [
            f"The runs part at step {self.step}: {self.where}." if self.step else f"{self.where}.",
            *["These libraries differ:"] * bool(libraries),
            *libraries,
            *["These settings differ:"] * bool(settings),
            *settings[:_MOST_SETTINGS],
            *more,
            *self.notes,
        ]


def diff(a: Subject, b: Subject) -> Difference:
    """Find the first step at which two runs differ, and what differs first within it.

        print(diff(Run("runs/a"), Run("runs/b")))

    Each run is a Trainer, a Run or a run directory. Only the steps that both took are compared.
    The step that differs is replayed in both runs, and these are compared in turn: the batch, the
    weights that enter the step, each module's output, each gradient, and the updated weights.
    A run that a script trained can be replayed only if you pass its Trainer.
    """
    stores = store_of(a), store_of(b)
    journals = [journal_of(store) for store in stores]
    settings = differences(*(store.read_config() for store in stores))
    shared = min(map(len, journals))
    step, where = _first_in_journals(*(journal[:shared] for journal in journals))
    same, apart = _checkpoints_compared(*stores, until=step - 1 if step else shared)
    if apart:
        step, where = apart, f"their weights differ, from some step between {same + 1} and this"
    notes = []
    if are_recorded := all(is_recording(store.read_config()) for store in stores):
        step, where = first_in_recordings(*stores, step, where)
    if not (can_rebuild(a) and can_rebuild(b)):
        notes = ["To learn what differs within the step, give each run's script."] * bool(step)
        notes += [f"  {_with_scripts(stores)}"] if step and are_recorded else []
    elif are_recorded and step:
        first, second = ask(a, _inside, step), ask(b, _inside, step)
        where = _first_inside(first, second) or where
        notes = list(dict.fromkeys(first.notes + second.notes))
    elif not are_recorded and same < (last := step or shared):
        # The figures can stay equal for a while after the weights have parted.
        marks = [ask(run, _marks, same, last) for run in (a, b)]
        unequal = (n for n, (x, y) in enumerate(zip(*marks, strict=True), same + 1) if x != y)
        if (parted := next(unequal, step)) != step:
            step, where = parted, ""
        if step:
            first, second = ask(a, _inside, step), ask(b, _inside, step)
            where = _first_inside(first, second) or where or "the batches differ in their text"
            notes = list(dict.fromkeys(first.notes + second.notes))
    if not step:
        where = f"No difference is found in the {shared} steps that both runs took"
        if len(journals[0]) != len(journals[1]):
            where += f" (of {len(journals[0])} and {len(journals[1])})"
    return Difference(step=step, where=where, settings=settings, notes=notes)


def _first_in_journals(a: Entries, b: Entries) -> tuple[int | None, str]:
    if not (found := first_difference(a, b, [*FIGURES, "applied"])):
        return None, ""
    place, names = found
    figures = [
        f"the {FIGURES[name]} is {a[name][place]:.9g} against {b[name][place]:.9g}"
        for name in names
        if name in FIGURES
    ]
    return place + 1, ", and ".join(figures) or "only one of them applied it"


def _checkpoints_compared(a: Store, b: Store, until: int) -> tuple[int, int | None]:
    """The last step after which the weights are known to be equal, and the first that are not."""
    first, second, same = weight_checksums(a), weight_checksums(b), 0
    for step in sorted(k for k in first if 0 < k <= until and k in second):
        if first[step] != second[step]:
            return same, step
        same = step
    return same, None


def _marks(run: Subject, after: int, last: int) -> list[Any]:
    """For each step, digests of its batch and of the weights that it leaves."""
    marks = []
    with replaying(run) as replay:
        replay.seek(after)
        while replay.number < last:
            batch = content_digest(replay.batch().data)
            replay.advance()
            marks.append((batch, [*map(checksum, _weights(replay.program.model).values())]))
    return marks


def _with_scripts(stores: Iterable[Store]) -> str:
    commands = (redacted_config(one.read_config())["recording"]["command"] for one in stores)
    sides = (
        shlex.join([path_to(one), *words]) for one, words in zip(stores, commands, strict=True)
    )
    return shlex.join(["glassrun", "diff", *sides])


def _weights(model: torch.nn.Module) -> _Tensors:
    return {name: one for name, one in named_state(model).items() if isinstance(one, Tensor)}


@dataclass(kw_only=True, eq=False, repr=False)
class _Inside:
    """What one step reads and makes, on the CPU."""

    examples: list[int] | None
    batch: _Tensors
    entering: _Tensors
    outputs: _Tensors
    calls: dict[str, int]
    gradients: _Tensors
    leaving: _Tensors
    rates: list[float]
    loss: float
    applied: bool
    notes: list[str]


def _inside(run: Subject, step: int) -> _Inside:
    def kept(tensors: Any) -> Any:
        return to_device(cloned(dict(tensors)), CPU)

    def note_gradients(*_: Any) -> None:
        # A backward pass reaches the last layer first.
        for name, weight in reversed(named_weights(model).items()):
            if name not in gradients and weight.grad is not None:
                gradients[name] = kept({name: weight.grad.to_dense()})[name]

    with replaying(run) as replay:
        replay.seek(step - 1)
        replay.mark()
        batch, model, gradients = replay.batch(), replay.program.model, dict[str, Tensor]()
        data, entering = kept(named_tensors("", batch.data)), kept(_weights(model))
        collector = Collector(model, ["*"], max_bytes=_MOST_OUTPUT_BYTES)
        replay.diverge()  # Without the compiler, the step may round otherwise than it did.
        with ExitStack() as watching:
            watching.enter_context(torch.compiler.set_stance("force_eager"))
            watching.enter_context(collector.collecting())
            for optimizer in replay.program.optimizers:
                watching.enter_context(optimizer.register_step_pre_hook(note_gradients))
            replay.update(batch)
        note_gradients()
        outputs: _Tensors = {}
        for name, calls in collector.seen.items():
            outputs |= kept(named_tensors(name, calls if len(calls) > 1 else calls[0]))
        replay.seek(step - 1)
        result = replay.advance()
        leaving = kept(_weights(replay.program.model))
    return _Inside(
        examples=None if batch.examples is None else batch.examples.tolist(),
        batch=data,
        entering=entering,
        outputs=outputs,
        calls={name: len(calls) for name, calls in collector.seen.items()},
        gradients=gradients,
        leaving=leaving,
        rates=list(map(float, result.rates)),
        loss=float(result.loss),
        applied=result.applied,
        notes=replay.notes,
    )


def _first_inside(a: _Inside, b: _Inside) -> str | None:
    if a.examples and b.examples and a.examples != b.examples:
        first, second = set(a.examples), set(b.examples)
        only = {"first": sorted(first - second), "second": sorted(second - first)}
        sides = [
            f"only the {side} run has {numbers[:8]}{' and more' * (len(numbers) > 8)}"
            for side, numbers in only.items()
            if numbers
        ]
        which = ", and ".join(sides) or "the same ones, in another order or number"
        return f"the batch holds other examples ({which})"
    for name, how in _differing(a.batch, b.batch):
        feature = name[1:].replace("]", "", 1) or "tensor"
        return f"the batch's {feature} {how}{_in_examples(name, a, b)}"
    for name, how in _differing(a.entering, b.entering):
        return f"the weight {name}, as it enters the step, {how}"
    for name, how in _differing(a.outputs, b.outputs):
        # One model may have a layer that changes nothing, or that goes by another name.
        if name in a.outputs and name in b.outputs:
            return f"the output of {name} {how}"
    for name, count in a.calls.items():
        if b.calls.get(name, count) != count:
            return f"the number of calls of {name} is {count} against {b.calls[name]}"
    for name, how in _differing(a.gradients, b.gradients):
        losses = f". The outputs are equal, yet the loss is {a.loss:.9g} against {b.loss:.9g}"
        return f"the gradient of {name} {how}{losses if a.loss != b.loss else ''}"
    for name, how in _differing(a.leaving, b.leaving):
        return f"the weight {name}, after the update, {how}. {_why_updates_differ(a, b)}"
    return None


def _differing(a: _Tensors, b: _Tensors) -> Iterator[tuple[str, str]]:
    """The name of each tensor that differs, and how it does."""
    return ((name, how) for name in a | b if (how := _how_different(a.get(name), b.get(name))))


def _in_examples(name: str, a: _Inside, b: _Inside) -> str:
    first, second = a.batch.get(name), b.batch.get(name)
    if first is None or second is None or first.shape != second.shape:
        return ""
    if not a.examples or first.shape[:1] != (len(a.examples),):
        return ""
    rows = _unequal(first, second).reshape(len(first), -1).any(1).nonzero()[:8, 0].tolist()
    return f", in the examples {[a.examples[row] for row in rows]}"


def _why_updates_differ(a: _Inside, b: _Inside) -> str:
    if a.applied != b.applied:
        return f"The {'second' if a.applied else 'first'} run skipped this step"
    for x, y in zip(a.rates, b.rates, strict=False):
        if x != y:
            return f"The learning rate is {x:.6g} against {y:.6g}"
    return "Gradients and rates are equal, so look at the optimizer, clipping or hooks"


def _unequal(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def _how_different(a: Tensor | None, b: Tensor | None) -> str | None:
    if a is None or b is None:
        return f"is only in the {'second' if a is None else 'first'} run"
    if a.shape != b.shape:
        return f"has the shape {list(a.shape)} against {list(b.shape)}"
    if not (unequal := _unequal(a, b)).any():
        return None
    wide = torch.promote_types(a.dtype, torch.float64)
    gap = (a.to(wide) - b.to(wide))[unequal].abs().max()
    size = a.to(wide).abs().nan_to_num(0, torch.inf).max()
    return (
        f"differs in {int(unequal.sum()):,} of {a.numel():,} values, by up to {gap:.3g} where the "
        f"largest is {size:.3g}"
    )
