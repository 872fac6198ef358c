"""From batches of stored features to columns of results."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor, nn

from glassrun._datasets.info import DataInfo
from glassrun._datasets.kinds import ArrayKind, Batch, Classification, Unlabelled, positions
from glassrun._datasets.problem import Problem
from glassrun._runs.run import Run, Which
from glassrun._serving.outputs import model_of, named_outputs
from glassrun._serving.predict.inputs import Inputs, Pairs, as_array
from glassrun._text.kinds import TextKind
from glassrun._torch.devices import device_of, pick_device
from glassrun._torch.modules import evaluating
from glassrun._torch.nested import as_tensor
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.settings import checked
from glassrun.records import Feature


def predict(
    model: Run | nn.Module,
    inputs: Any,
    *,
    data: Problem | DataInfo | None = None,
    step: Which = None,
    top: int = 1,
    keep_columns: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
) -> Iterator[Batch]:
    """Batches of results, as {column: array}, in the order of the input.

        for batch in predict(Run("runs/pets"), "photos/"):
            print(batch["file"], batch["class"], batch["probability"])

    `inputs` is a path, an array, or a mapping of arrays. A module takes an array as it is, or
    anything else with the features and kind of `data`. It stays on its device unless given one.
    """
    top = checked("argument", "top", top, PositiveInt)
    batch_size = checked("argument", "batch_size", batch_size, PositiveInt)
    decimal = checked("argument", "decimal", decimal, Literal[".", ","] | None)
    kind, features = _described(model.data if isinstance(model, Run) else data, inputs)
    module = model_of(model, step)
    if device is not None or isinstance(model, Run):
        module.to(pick_device(device))
    kept = list(dict.fromkeys([keep_columns] if isinstance(keep_columns, str) else keep_columns))
    pairs = Inputs(features, kind.channels_first, kept, decimal).read(inputs)
    return _Predictor(module, kind, features, top).stream(pairs, batch_size)


def _described(
    data: Problem | DataInfo | None, inputs: Any
) -> tuple[ArrayKind, dict[str, Feature]]:
    if data is None:
        if not isinstance(inputs, np.ndarray | Tensor):
            raise GlassrunError(
                "A module alone takes an array or a tensor. For files or named arrays, pass the "
                "problem as `data`, whose features and kind say how to read them."
            )
        array = as_array(inputs)
        dtype = "float32" if array is inputs and array.dtype.kind == "f" else array.dtype.name
        return Unlabelled("input"), {"input": Feature(dtype, array.shape[1:])}
    kind = data.kind
    if isinstance(kind, TextKind):
        raise GlassrunError("This is a model of text. Use `glassrun decode` or `glassrun score`.")
    if not isinstance(kind, ArrayKind):
        raise GlassrunError(
            "Only a problem's kind tells which features the model takes, and this one has none. "
            "Give it a `kind`, or in Python pass the module and an array."
        )
    features = {name: data.features[name] for name in kind.input_names}
    for name in (name for name, feature in features.items() if None in feature.shape):
        raise GlassrunError(
            f"The input {name!r} varies in length, so its results fit no table. In Python, pass "
            "the module and an array of one length: predict(run.load(), array)."
        )
    return kind, features


class _Predictor:
    def __init__(
        self, model: nn.Module, kind: ArrayKind, features: Mapping[str, Feature], top: int
    ) -> None:
        self.model, self.kind, self.features, self.top = model, kind, features, top
        self.device = device_of(model)
        self.unseen: Counter[str] = Counter()
        self.first_unseen: dict[str, Any] = {}
        self.missing: Counter[str] = Counter()
        self.not_finite = 0

    def stream(self, pairs: Pairs, batch_size: int) -> Iterator[Batch]:
        done = 0
        for stored, kept in pairs:
            self._count_gaps(stored)
            inputs = self.kind.model_input(stored)
            for first in range(0, len(inputs), batch_size):
                part = slice(first, first + batch_size)
                rows = np.arange(done, done + len(inputs[part]))
                results = self._results(inputs[part])
                taken = {"row", *results}
                passed = {f"input.{k}" if k in taken else k: v[part] for k, v in kept.items()}
                yield {"row": rows, **passed, **results}
                done += len(rows)
        if not done:
            raise GlassrunError("The input holds no examples.")
        for name, count in self.unseen.items():
            warn(
                f"{name!r} has a category that training never saw in {count:,} of {done:,} rows, "
                f"first {self.first_unseen[name]!r:.60}. It counts as none of the known ones."
            )
        if missing := +self.missing:
            counts = ", ".join(f"{count:,} in {name!r}" for name, count in missing.most_common(6))
            log.info(f"Numbers were missing: {counts}{', ...' * (len(missing) > 6)}.")
        if self.not_finite:
            warn(f"The results of {self.not_finite:,} rows are not finite. Check their input.")

    def _count_gaps(self, stored: Batch) -> None:
        for name in self.features:
            if stored[name].dtype.kind == "f":
                self.missing[name] += int(np.isnan(stored[name]).sum())
        for name, known in self.kind.categories.items():
            unseen = positions(stored[name], known) < 0
            if unseen.any():
                self.unseen[name] += int(unseen.reshape(len(unseen), -1).any(axis=1).sum())
                self.first_unseen.setdefault(name, stored[name][unseen].tolist()[0])

    def _results(self, inputs: NDArray[Any]) -> Batch:
        with evaluating(self.model):
            outputs = named_outputs(self.model, self.kind, [as_tensor(inputs).to(self.device)])
        results: Batch = {}
        finite = np.ones(len(inputs), bool)
        for name, output in outputs.items():
            if output.shape[:1] != inputs.shape[:1]:
                raise GlassrunError(
                    f"The model's {name} has the shape {list(output.shape)} for a batch of "
                    f"{len(inputs)}. It needs one row for each example."
                )
            values = (output.float() if output.dtype == torch.bfloat16 else output).cpu()
            if name == "logits" and isinstance(self.kind, Classification):
                values = values.float().softmax(1)
                results |= _classes(values, self.kind.class_names, self.top)
            elif name == "reconstruction":
                results |= self._as_stored(values.numpy())
            else:
                results[name] = values.numpy()
            finite &= np.isfinite(values.numpy()).reshape(len(inputs), -1).all(axis=1)
        self.not_finite += int((~finite).sum())
        return results

    def _as_stored(self, values: NDArray[Any]) -> Batch:
        """Undo `model_input`: a column for each feature, and categories by name."""
        kind = self.kind
        if isinstance(kind.inputs, str) and not kind.categories:
            return {"reconstruction": np.moveaxis(values, -1, 1) if kind.channels_first else values}
        columns, first = {}, 0
        for name, feature in self.features.items():
            shape: Any = feature.shape
            column = values[:, first : first + math.prod(shape)].reshape(-1, *shape)
            if known := kind.categories.get(name):
                chosen = np.nan_to_num(column).round().clip(0, len(known) - 1).astype(int)
                column = np.array(known, object)[chosen]
            columns[f"reconstruction.{name}"] = column
            first += math.prod(shape)
        return columns


def _classes(probabilities: Tensor, names: Sequence[str], top: int) -> Batch:
    """The likeliest classes, each with its probability. A row of NaN has no class."""
    chances, ranked = (one.numpy() for one in probabilities.topk(min(top, len(names))))
    columns: Batch = {}
    for rank in range(ranked.shape[1]):
        suffix = f"_{rank + 1}" if rank else ""
        chosen = np.array([names[number] for number in ranked[:, rank].tolist()], object)
        columns[f"class{suffix}"] = np.where(np.isnan(chances[:, rank]), None, chosen)  # type: ignore[call-overload]
        columns[f"probability{suffix}"] = chances[:, rank]
    return columns
