"""`diff`: the first step at which two runs part, and the first thing in it that differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._probes.capturing import Collector
from glassrun._runs.checkpoints import MODEL, STATE, Checkpoints
from glassrun._runs.differences import differences
from glassrun._runs.journal import Entries
from glassrun._runs.retention import Earlier
from glassrun._runs.store import Store
from glassrun._torch.devices import CPU
from glassrun._torch.digests import checksum, content_digest
from glassrun._torch.modules import named_state, named_weights
from glassrun._torch.nested import cloned, named_tensors, to_device
from glassrun._util.files import read_json
from glassrun.debug._replay.replay import Subject, can_rebuild, journal_of, replaying, store_of
from glassrun.debug._shown import Result

_FIGURES = {"loss": "loss", "gradient_norm": "gradient norm", "rate": "learning rate"}
_MOST_SETTINGS, _MOST_OUTPUT_BYTES = 20, 1 << 33
_Tensors = dict[str, Tensor]


@dataclass(kw_only=True, eq=False, repr=False)
class Difference(Result):
    """`settings` holds each one that differs, with its value in either run."""

    step: int | None
    where: str
    settings: dict[str, list[Any]]
    notes: list[str]

    def _lines(self) -> list[str]:
        settings = [f"  {name}: {a!r} against {b!r}" for name, (a, b) in self.settings.items()]
        more = [f"  and {len(settings) - _MOST_SETTINGS} more"] * (len(settings) > _MOST_SETTINGS)
        return [
            f"The runs part at step {self.step}: {self.where}." if self.step else f"{self.where}.",
            *["These settings differ:"] * bool(settings),
            *settings[:_MOST_SETTINGS],
            *more,
            *self.notes,
        ]


def diff(a: Subject, b: Subject) -> Difference:
    """Find the first step at which two runs differ, and what differs first within it.

    Within a step the order is: the batch, the weights that enter it, each module's output, each
    gradient, and the weights that leave it. Only the steps that both runs took are compared.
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
    if not (can_rebuild(a) and can_rebuild(b)):
        notes = ["To learn what differs within the step, give each run's script."] * bool(step)
    elif same < (last := step or shared):
        # The figures can stay equal for a while after the weights have parted.
        marks = [list(_marks(run, same, last)) for run in (a, b)]
        unequal = (same + 1 + n for n, (x, y) in enumerate(zip(*marks, strict=True)) if x != y)
        if step := next(unequal, step):
            (first, first_notes), (second, second_notes) = _inside(a, step), _inside(b, step)
            where = _first_inside(first, second) or where or "the batches differ in their text"
            notes = list(dict.fromkeys(first_notes + second_notes))
    if not step:
        lengths = f" (of {len(journals[0])} and {len(journals[1])})" * (
            max(map(len, journals)) > shared
        )
        where = f"No difference is found in the {shared} steps that both runs took{lengths}"
    return Difference(step=step, where=where, settings=settings, notes=notes)


def _first_in_journals(a: Entries, b: Entries) -> tuple[int | None, str]:
    known = (a["step"] > 0) & (b["step"] > 0)
    unequal = {k: (a[k] != b[k]) & ~(np.isnan(a[k]) & np.isnan(b[k])) & known for k in _FIGURES}
    skipped = known & (a["applied"] != b["applied"])
    for index in np.flatnonzero(np.any([*unequal.values(), skipped], 0))[:1].tolist():
        found = [
            f"the {label} is {a[name][index]:.9g} against {b[name][index]:.9g}"
            for name, label in _FIGURES.items()
            if unequal[name][index]
        ]
        return index + 1, ", and ".join(found) or "only one of them applied it"
    return None, ""


def _checkpoints_compared(a: Store, b: Store, until: int) -> tuple[int, int | None]:
    """The last step after which the weights are known to be equal, and the first that are not."""

    def checksums(store: Store) -> dict[int, int]:
        places: list[Checkpoints] = [Earlier(store.path), store.checkpoints]
        paths = {step: one.path(step) / STATE for one in places for step in one.steps()}
        states = {step: read_json(path) for step, path in paths.items() if 0 < step <= until}
        return {k: v["checksums"].get(MODEL) for k, v in states.items() if not v["left_out"]}

    first, second, same = checksums(a), checksums(b), 0
    for step in sorted(k for k in first if first[k] and second.get(k)):
        if first[step] != second[step]:
            return same, step
        same = step
    return same, None


def _marks(run: Subject, after: int, last: int) -> Iterator[Any]:
    """For each step, digests of its batch and of the weights that it leaves."""
    with replaying(run) as replay:
        replay.seek(after)
        while replay.number < last:
            batch = content_digest(replay.share().batch)
            replay.advance()
            yield batch, [checksum(one) for one in _weights(replay.program.state.model).values()]


def _weights(model: torch.nn.Module) -> _Tensors:
    return {name: one for name, one in named_state(model).items() if isinstance(one, Tensor)}


def _inside(run: Subject, step: int) -> tuple[dict[str, Any], list[str]]:
    """What a step reads and makes, in order."""

    def kept(tensors: Any) -> Any:
        return to_device(cloned(tensors), CPU)

    with replaying(run) as replay:
        replay.seek(step - 1)
        share, program = replay.share(), replay.program
        model = program.state.model
        found = {
            "examples": None if share.examples is None else share.examples.tolist(),
            "the batch's {}": kept(dict(named_tensors("", share.batch))),
            "the weight {}, as it enters the step,": kept(_weights(model)),
        }
        collector = Collector(model, ["*"], max_bytes=_MOST_OUTPUT_BYTES)
        with program.engine.rehearsal(share) as rehearse:
            with collector.collecting():
                rehearse()
            # A backward pass reaches the last layer first.
            weights = reversed(named_weights(model).items())
            gradients = kept({k: w.grad.to_dense() for k, w in weights if w.grad is not None})
        outputs = {name: each if each[1:] else each[0] for name, each in collector.seen.items()}
        found["the output of {}"] = kept(
            dict(p for o in outputs.items() for p in named_tensors(*o))
        )
        found["the gradient of {}"] = gradients
        taken = replay.advance()
        found["rates"], found["loss"] = taken.rates, taken.metrics["loss"]
        found["applied"] = taken._outcome.applied
        found["the weight {}, after the update,"] = kept(_weights(replay.program.state.model))
    return found, replay.notes()


def _first_inside(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    if a["examples"] and b["examples"] and a["examples"] != b["examples"]:
        first, second = set(a["examples"]), set(b["examples"])
        only = {"first": sorted(first - second), "second": sorted(second - first)}
        sides = [
            f"only the {side} run has {numbers[:8]}{' and more' * (len(numbers) > 8)}"
            for side, numbers in only.items()
            if numbers
        ]
        which = ", and ".join(sides) or "the same ones, in another order or number"
        return f"the batch holds other examples ({which})"
    for label in (label for label in a if "{}" in label):
        for name in {**a[label], **b[label]}:
            # One model may have a layer that changes nothing, or that goes by another name.
            if "output" in label and not (name in a[label] and name in b[label]):
                continue
            if how := _how_different(a[label].get(name), b[label].get(name)):
                feature = name[1:].replace("]", "", 1) or "tensor"
                where = f"{label.format(feature if 'batch' in label else name)} {how}"
                return where + _why(label, name, a, b)
    return None


def _why(label: str, name: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    if "gradient" in label and a["loss"] != b["loss"]:
        return f". The outputs are equal, yet the loss is {a['loss']:.9g} against {b['loss']:.9g}"
    if "update" in label:
        if a["applied"] != b["applied"]:
            return f". The {'second' if a['applied'] else 'first'} run skipped this step"
        for x, y in zip(a["rates"], b["rates"], strict=False):
            if x != y:
                return f". The learning rate is {x:.6g} against {y:.6g}"
        return ". Gradients and rates are equal, so look at the optimizer, clipping or hooks"
    if "batch" in label and a["examples"] and a[label][name].shape[:1] == (len(a["examples"]),):
        first, second = a[label][name], b[label].get(name)
        if second is not None and first.shape == second.shape:
            rows = (first != second).reshape(len(first), -1).any(1).nonzero()[:8, 0].tolist()
            return f", in the examples {[a['examples'][row] for row in rows]}"
    return ""


def _how_different(a: Tensor | None, b: Tensor | None) -> str | None:
    if a is None or b is None:
        return f"is only in the {'second' if a is None else 'first'} run"
    if a.shape != b.shape:
        return f"has the shape {list(a.shape)} against {list(b.shape)}"
    unequal = (a != b) & ~(a.isnan() & b.isnan())
    if not unequal.any():
        return None
    wide = torch.promote_types(a.dtype, torch.float64)
    gap, size = (a.to(wide) - b.to(wide))[unequal].abs().max(), a.to(wide).abs().max()
    return (
        f"differs in {int(unequal.sum()):,} of {a.numel():,} values, by up to {gap:.3g} where the "
        f"largest is {size:.3g}"
    )
