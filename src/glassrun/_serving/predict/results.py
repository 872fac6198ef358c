"""From batches of stored features to columns of results."""

import dataclasses
import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from glassrun._data.info import DataInfo
from glassrun._data.kinds import Batch, Unlabelled, positions
from glassrun._data.problem import Problem
from glassrun._data.spreads import far_columns
from glassrun._data.tables.cells import Dialect
from glassrun._runs.run import Run, Which
from glassrun._serving.influence import Reasons
from glassrun._serving.predict import prompts
from glassrun._serving.predict.inputs import Inputs, Pairs, as_array
from glassrun._serving.sources import model_of, task_of
from glassrun._serving.writers import writer_of
from glassrun._tasks.decoding.options import DecodeOptions, given_or_default
from glassrun._tasks.tasks import Task
from glassrun._torch.devices import device_of, pick_device
from glassrun._torch.modules import evaluating
from glassrun._torch.nested import as_tensor
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.settings import checked
from glassrun.records import Feature

_MOST_SAMPLED = 2000


def predict(
    model: Run | nn.Module,
    inputs: Any,
    *,
    data: Problem | DataInfo | None = None,
    step: Which = None,
    top: int = 1,
    keep_columns: Sequence[str] = (),
    reasons: bool = False,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    sheet: str | None = None,
    batch_size: int = 256,
    device: str | torch.device | None = None,
    prompt: str | None = None,
    options: DecodeOptions | None = None,
) -> Iterator[Batch]:
    """Batches of results, as {column: array}, in the order of the input.

        for batch in predict(Run("runs/pets"), "photos/"):
            print(batch["file"], batch["class"], batch["probability"])

    `inputs` is a path, a data frame, a list of dicts or of texts, or arrays. `top` is
    how many of the likeliest classes to give, and `keep_columns` names input columns to copy into
    the results. `reasons` adds the columns that move each answer most. A table is read as in
    training, unless `decimal`, `date_order`, `encoding`, `no_header` or `sheet` say otherwise.

    A model that writes text takes prompts or chats, and gives the column `text`. `prompt` names
    the column to answer, and `options` can replace the greedy search.

    In place of a `Run` you may pass a module, which stays on its device unless you give one. It
    takes an array as it is. For any other input, pass its problem as `data`.
    """
    top = checked("argument", "top", top, PositiveInt)
    batch_size = checked("argument", "batch_size", batch_size, PositiveInt)
    decimal = checked("argument", "decimal", decimal, Literal[".", ","] | None)
    date_order = checked("argument", "date_order", date_order, Literal["dmy", "mdy"] | None)
    module = model_of(model, step)
    task = task_of(model if isinstance(model, Run) else data or _described_by(inputs))
    kept = list(dict.fromkeys([keep_columns] if isinstance(keep_columns, str) else keep_columns))
    dialect = Dialect(
        decimal=decimal, date_order=date_order, encoding=encoding, no_header=no_header, sheet=sheet
    )
    if device is not None or isinstance(model, Run):
        module.to(pick_device(device))
    has_assets = isinstance(model, Run) or isinstance(data, DataInfo)  # Such as a vocabulary
    if has_assets and not reasons and (writer := writer_of(module, task)):
        rows = prompts.rows_of(inputs, dataclasses.replace(dialect, prose=True))
        search = given_or_default(options)
        search = dataclasses.replace(search, batch_size=min(batch_size, search.batch_size))
        return prompts.answers_to(rows, writer, prompt, task.data.columns, kept, search)
    if prompt or options:
        raise GlassrunError(
            f"{option('prompt')} and the options of a search are for a model that writes text."
        )
    if reasons and not isinstance(model, Run):
        raise GlassrunError("`reasons` needs a Run, whose training rows it compares with.")
    why = (
        Reasons(module, task, model.records("train"))
        if reasons and isinstance(model, Run)
        else None
    )

    def answer(stored: Batch) -> Batch:
        results = results_of(module, task, stored, top)
        return results | (why(stored, results.get("class")) if why else {})

    reading = Inputs.of(task, kept, dialect)
    return _stream(answer, reading.read(inputs), batch_size, _Gaps(reading, task.data))


def predict_frame(model: Run | nn.Module, inputs: Any, **options: Any) -> Any:
    """All of `predict`'s results as a pandas DataFrame. Given a DataFrame, it has the same index.

        customers["risk"] = predict_frame(run, customers)["probability.yes"]

    `options` are those of `predict`.
    """
    pandas = importlib.import_module("pandas")
    batches = [*predict(model, inputs, **options)]
    columns = {name: np.concatenate([one[name] for one in batches]) for name in batches[0]}
    rows = columns.pop("row")
    index = inputs.index if isinstance(inputs, pandas.DataFrame | pandas.Series) else rows
    return pandas.DataFrame({k: v if v.ndim == 1 else [*v] for k, v in columns.items()}, index)


def _described_by(inputs: Any) -> DataInfo:
    if not isinstance(inputs, np.ndarray | Tensor):
        raise GlassrunError(
            "A module alone takes an array or a tensor. For files or named arrays, pass the "
            "problem as `data`, whose features and kind say how to read them."
        )
    array = as_array(inputs)
    dtype = "float32" if array is inputs and array.dtype.kind == "f" else array.dtype.name
    features = {"input": Feature(dtype, array.shape[1:])}
    return DataInfo(name="", features=features, kind=Unlabelled("input"), assets=Path(), sizes={})


def results_of(model: nn.Module, task: Task, stored: Batch, top: int) -> Batch:
    """One call of the model."""
    rows, device = len(next(iter(stored.values()))), device_of(model)
    inputs = {name: as_tensor(one).to(device) for name, one in task.model_inputs(stored).items()}
    with evaluating(model):
        outputs = task.outputs(model, inputs)
    for name, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise GlassrunError(
                f"The model's {name} has the shape {list(output.shape)} for a batch of "
                f"{rows}. It needs one row for each example."
            )
    wide = {k: (v.float() if v.dtype == torch.bfloat16 else v).cpu() for k, v in outputs.items()}
    return task.results(wide, top)


def _stream(
    answer: Callable[[Batch], Batch], pairs: Pairs, batch_size: int, gaps: "_Gaps"
) -> Iterator[Batch]:
    done = 0
    for stored, kept in pairs:
        gaps.count_inputs(stored)
        size = len(next(iter(stored.values())))
        for first in range(0, size, batch_size):
            part = slice(first, first + batch_size)
            rows = np.arange(done + first, done + min(size, first + batch_size))
            results = answer({k: v[part] for k, v in stored.items()})
            gaps.count_results(results, len(rows))
            taken = {"row", *results}
            passed = {f"input.{k}" if k in taken else k: v[part] for k, v in kept.items()}
            yield {"row": rows, **passed, **results}
        done += size
    if not done:
        raise GlassrunError("The input holds no examples.")
    gaps.report(done)


class _Gaps:
    """Counts what was missing, unknown, far off or not finite, to say so once at the end."""

    def __init__(self, reading: Inputs, data: DataInfo) -> None:
        self.spreads = {k: one for k, one in data.spreads.items() if k in reading.features}
        self.sample: dict[str, list[Any]] = {name: [] for name in self.spreads}
        self.rows, self.stride = 0, 1
        self.features, self.categories = reading.features, reading.layout.categories
        self.unseen: Counter[str] = Counter()
        self.first_unseen: dict[str, Any] = {}
        self.missing: Counter[str] = Counter()
        self.not_finite = 0

    def _add_to_sample(self, stored: Batch) -> None:
        """It keeps every row whose number the stride divides."""
        for name, parts in self.sample.items():
            if len(some := stored[name][-self.rows % self.stride :: self.stride]):
                parts.append(some.copy())
        self.rows += len(next(iter(stored.values())))
        while self.rows > self.stride * _MOST_SAMPLED:
            self.sample = {k: [np.concatenate(parts)[::2]] for k, parts in self.sample.items()}
            self.stride *= 2

    def count_inputs(self, stored: Batch) -> None:
        self._add_to_sample(stored)
        for name in self.features:
            if stored[name].dtype.kind == "f":
                self.missing[name] += int(np.isnan(stored[name]).sum())
        for name, known in self.categories.items():
            unseen = positions(stored[name], known) < 0
            if unseen.any():
                self.unseen[name] += int(unseen.reshape(len(unseen), -1).any(axis=1).sum())
                self.first_unseen.setdefault(name, stored[name][unseen].tolist()[0])

    def count_results(self, results: Batch, rows: int) -> None:
        finite = np.ones(rows, bool)
        for values in results.values():
            if values.dtype.kind == "f":
                finite &= np.isfinite(values).reshape(rows, -1).all(axis=1)
        self.not_finite += int((~finite).sum())

    def report(self, rows: int) -> None:
        for name, count in self.unseen.items():
            warn(
                f"{name!r} has a category that training never saw in {count:,} of {rows:,} rows, "
                f"first {self.first_unseen[name]!r:.60}. It counts as none of the known ones."
            )
        sample = {name: np.concatenate(parts) for name, parts in self.sample.items()}
        if far := [f"{name!r} {how}" for name, how in far_columns(self.spreads, sample)]:
            more = f", and {len(far) - 5} more" * (len(far) > 5)
            warn(
                "These columns lie far from those of training, so the answers may be worse than "
                f"validation promised: {'; '.join(far[:5])}{more}."
            )
        if missing := +self.missing:
            counts = ", ".join(f"{count:,} in {name!r}" for name, count in missing.most_common(6))
            log.info(f"Numbers were missing: {counts}{', ...' * (len(missing) > 6)}.")
        if self.not_finite:
            warn(f"The results of {self.not_finite:,} rows are not finite. Check their input.")
