"""What a model answers to each example, read from the criterion that its loss calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from glassrun._core.batch import Batch
from glassrun._core.losses import read_loss
from glassrun._core.program import Program, Setup
from glassrun._torch.modules import GradientsOnDemand
from glassrun._torch.nested import cloned
from glassrun._util.errors import GlassrunError
from glassrun.debug._criteria import Call, Criteria, features_of
from glassrun.debug._measure import looking, row_figures

T = TypeVar("T")
# One class, several labels or a sequence's tokens for each example, numbers, or only a loss
Form = Literal["class", "labels", "tokens", "numbers", "loss"]
Array = NDArray[Any]
ERRORS = {
    "class": "error rate",
    "labels": "share of wrong labels",
    "numbers": "mean absolute error",
}


@dataclass(kw_only=True)
class Answers:
    """Each array has a value for each example.

    Of an example with several entries, such as tokens, `labels` to `positions` describe the one
    with the highest loss.
    """

    form: Form
    feature: str | None = None  # The batch's name for the labels
    classes: int = 0
    examples: Array
    counts: Array  # Of the scored entries
    losses: Array  # The mean over them, without the weights or the smoothing of training
    errors: Array  # The share that is wrong, or the mean absolute error
    labels: Array
    answers: Array
    chances: Array  # The answer's probability
    label_chances: Array
    positions: Array
    columns: dict[str, Array] = field(default_factory=dict)  # What the examples may be sliced by

    def only(self, rows: Array) -> "Answers":
        arrays: Any = {name: getattr(self, name)[rows] for name in _ARRAYS}
        return replace(self, **arrays, columns={k: v[rows] for k, v in self.columns.items()})


_ARRAYS = [one.name for one in fields(Answers) if one.type is Array]


def joined(parts: Sequence[Answers]) -> Answers:
    """In the order of the examples' numbers. A batch of short sequences may look like classes."""
    first = next((one for one in parts if one.form != "class"), parts[0])
    arrays: Any = {name: np.concatenate([getattr(one, name) for one in parts]) for name in _ARRAYS}
    shared = [name for name in first.columns if all(name in one.columns for one in parts)]
    columns = {name: np.concatenate([one.columns[name] for one in parts]) for name in shared}
    whole = replace(first, **arrays, columns=columns)
    return whole.only(np.unique(whole.examples, return_index=True)[1])


def watched(batch: Batch, loss: Callable[[Batch], T]) -> tuple[T, Call | None]:
    """The loss's result, and the first criterion that it called on the batch's labels."""
    copy = batch._replace(data=cloned(batch.data), per_process=())
    with Criteria(copy) as criteria:
        result = loss(copy)
    return result, next(iter(criteria.calls), None)


def look_at(program: Program, batch: Batch) -> tuple[float, Call | None]:
    """The loss in evaluation mode, and its criterion."""
    with looking(program, lambda module: False):
        result, call = GradientsOnDemand()(lambda: watched(batch, program.loss))
    return float(read_loss(result, 1, only_means=True)[1]["loss"].compute()), call  # type: ignore[arg-type]


def answers_to(program: Program, batch: Batch, loss: float, call: Call | None) -> Answers:
    """From what `look_at` gave. A loss with other terms is asked one row at a time."""
    found = graded(call, batch, program.setup) if call else None
    if found and found.form == "class":
        return found
    if found:
        mean = np.average(found.losses, weights=found.counts) if found.counts.any() else loss
        if found.form != "numbers" or program.setup.unit or np.isclose(mean, loss, 0.02):
            return found
    losses = row_figures(program, batch, gradients=False)[:, 0]
    if found:
        return replace(found, losses=losses)
    unknown: Any = dict.fromkeys(_ARRAYS, np.full(batch.rows, np.nan))
    known = {"examples": _numbers_in(batch), "counts": np.ones(batch.rows), "losses": losses}
    return Answers(form="loss", **unknown | known)


def refuse_contrast(program: Program, batch: Batch, call: Call | None) -> None:
    """Its classes are the places in the batch, and so their number grows with it."""
    if not call or call.family != "classes" or batch.rows < 2:
        return
    if (classes := call.by_entry(call.outputs).size(1)) < batch.rows - 1:
        return
    _, again = look_at(program, batch.picked([*range(batch.rows), 0]))
    if again and again.by_entry(again.outputs).size(1) != classes:
        raise GlassrunError(
            "The loss compares the rows of a batch with each other, as a contrastive loss does, "
            "so an example has no label or loss of its own."
        )


def log_probabilities(call: Call) -> Tensor:
    """`[entries, classes]`. A decision has two."""
    outputs = call.by_entry(call.outputs.detach()).float()
    if call.function is functional.binary_cross_entropy:
        outputs = outputs.logit(1e-7)
    if call.family == "decisions":
        outputs = torch.cat([torch.zeros_like(outputs), outputs], 1)
    return outputs.log_softmax(1)


def graded(call: Call, batch: Batch, setup: Setup) -> Answers:
    assert call.places
    form = form_of(call, batch, setup)
    entries = _of_numbers(call, batch, setup) if form == "numbers" else _of_classes(call, setup)
    classes = entries.pop("classes")
    entries |= {"rows": call.places[0], "positions": call.places[1]}
    kept = call.counts.cpu().numpy()
    each = {k: v.cpu().numpy()[kept].astype(np.float64) for k, v in entries.items()}
    rows = each.pop("rows").astype(np.int64)
    counts = np.bincount(rows, minlength=batch.rows)
    order = np.lexsort((each["losses"], rows))
    worst = np.append(order, -1)[np.where(counts, counts.cumsum() - 1, -1)]
    arrays: Any = {name: np.append(one, np.nan)[worst] for name, one in each.items()}
    for name in ("losses", "errors"):
        arrays[name] = np.bincount(rows, each[name], batch.rows) / counts.clip(1)
    about: Any = {"form": form, "feature": call.feature, "classes": classes}
    return Answers(examples=_numbers_in(batch), counts=counts, **about, **arrays)


def _numbers_in(batch: Batch) -> Array:
    return np.arange(batch.rows) if batch.examples is None else batch.examples


def form_of(call: Call, batch: Batch, setup: Setup) -> Form:
    if call.family == "numbers":
        return "numbers"
    if len(call.labels) == batch.rows and setup.vocabulary is None:
        return "class"
    return "labels" if call.family == "decisions" else "tokens"


def _of_classes(call: Call, setup: Setup) -> dict[str, Any]:
    logs, is_decision = log_probabilities(call), call.family == "decisions"
    labels = (call.labels > 0.5).long() if is_decision else call.labels * call.counts
    leads = logs
    if setup.thresholds and call.places:
        chances = [setup.thresholds.get(name, 0.5) for name in setup.kind.class_names]
        margins = logs.new_tensor(chances).logit()
        of_labels = margins[call.places[1]][:, None] * logs.new_tensor([0, 1])
        leads = logs - (of_labels if is_decision else margins)
    answers = leads.argmax(1)
    own, chosen = (logs.gather(1, one[:, None].long())[:, 0] for one in (labels, answers))
    losses = -own
    if is_decision:  # Its label may lie between 0 and 1.
        losses = -(logs[:, 1] * call.labels + logs[:, 0] * (1 - call.labels))
    return {
        "classes": logs.size(1),
        "losses": losses,
        "errors": (answers != labels) | own.isnan(),
        "labels": labels,
        "answers": answers,
        "chances": chosen.exp(),
        "label_chances": own.exp(),
    }


def _of_numbers(call: Call, batch: Batch, setup: Setup) -> dict[str, Any]:
    outputs, labels = call.outputs.detach().float(), call.targets.detach().float()
    losses = call.function(outputs, labels, reduction="none")
    given = dict(features_of(batch.data)).get(call.feature or "")
    if setup.unit and isinstance(given, Tensor) and given.shape == labels.shape:
        unit = labels.new_tensor(setup.unit)
        if torch.allclose(labels * unit, given.float(), 1e-4):  # The loss had divided by it.
            outputs, labels = outputs * unit, given.float()
    arrays = {"losses": losses, "errors": (outputs - labels).abs(), "labels": labels}
    arrays |= dict.fromkeys(["chances", "label_chances"], labels * np.nan) | {"answers": outputs}
    return {"classes": 0} | {name: one.flatten() for name, one in arrays.items()}


def mean_of(values: Iterable[float], counts: Array) -> float:
    """Over all the entries."""
    return float(np.dot(np.fromiter(values, float), counts) / max(1, counts.sum()))
