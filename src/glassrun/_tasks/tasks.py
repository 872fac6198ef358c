"""The task: all that a kind of problem brings, from its reader to its export."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from glassrun._data.info import DataInfo
from glassrun._data.kinds import KEYWORD, Batch, Kind, arrays_of
from glassrun._data.readers.reader import InputReader
from glassrun._data.several import with_problem
from glassrun._tasks import arrays
from glassrun._tasks.hparams import HParams
from glassrun._torch.nested import tensors_in
from glassrun._training.hooks import Hook, Periodic
from glassrun._util.errors import GlassrunError
from glassrun._util.order import Indices
from glassrun.records import Feature, Records

EXAMPLE_ROWS = 37
"""A batch's entry `model:NAME` is the model's keyword argument NAME."""


class Task:
    """The code behind a `Kind`: how its examples are batched, scored, predicted and exported.

        @register_task(Segmentation)
        class SegmentationTask(Task):
            def loss(self, model, batch):
                return cross_entropy(self.forward(model, batch), batch[self.kind.mask].long())

    For an `ArrayKind` you need only write `loss`. A task has the run's `hparams`, its `data` (a
    `DataInfo`) and that data's `kind` as attributes.
    """

    monitor = "loss"
    """The evaluation metric that picks the best checkpoint."""
    output_name = "output"
    """The name of the model's first output, in `outputs` and in an exported file."""

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        self.hparams, self.data = hparams, data
        self.kind: Any = data.kind
        self._arrays = arrays_of(data.kind)
        self._extra_inputs: Callable[[Batch], Batch] = lambda stored: {}

    # Training and evaluation

    def reader(self, records: Records, training: bool) -> InputReader:
        """Make the reader of a split's batches, for training or for evaluation."""
        source = _Arranged(records, self._arrange) if self._arrays else records
        return InputReader(source, batch_size=self.batch_size(training))

    def batch_size(self, training: bool) -> int:
        """The hparam `batch_size`, or in evaluation `eval_batch_size` if that is set."""
        return (None if training else self.hparams.eval_batch_size) or self.hparams.batch_size

    def forward(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        """Call the model on a batch from the default reader, with any keyword arguments."""
        keywords = {k.removeprefix(KEYWORD): v for k, v in batch.items() if k.startswith(KEYWORD)}
        return model(batch[self.kind.input_key], **keywords)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """Return a batch's loss, or a mapping that holds it as "loss" beside any metrics."""
        raise GlassrunError(
            f"The problem {self.data.name!r} has no labels, so it brings no loss. Use a model "
            "that has its own, such as autoencoder, or give the problem a `kind` that has a task."
        )

    def hooks(self) -> Mapping[str, Hook | Periodic]:
        """Hooks by name, which every model of this kind runs while it trains."""
        return {}

    # Prediction

    def input_features(self) -> dict[str, Feature]:
        """The stored features that a prediction needs."""
        if self._arrays is None:
            raise GlassrunError(
                "Only a problem's kind tells which features the model takes, and this one does "
                "not. Give it a `kind`, or in Python pass the module and an array."
            )
        return {name: self.data.features[name] for name in self._arrays.input_names}

    def model_inputs(self, stored: Batch) -> Batch:
        """Turn a batch of stored features into the model's first argument and its keywords."""
        if self._arrays is None:
            return {name: stored[name] for name in self.input_features()}
        first = {self._arrays.input_key: self._arrays.model_input(stored)}
        return first | self._keywords(stored)

    def outputs(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call the model on `model_inputs`, and name its outputs. An export traces this."""
        first, *others = inputs
        return self._call(model, [inputs[first]], {name: inputs[name] for name in others})

    def results(self, outputs: Mapping[str, Tensor], top: int) -> Batch:
        """Turn a batch of `outputs`, on the CPU, into the columns that `predict` writes.

        `top` is the number of likeliest classes that the user asked for.
        """
        columns: Batch = {}
        for name, values in outputs.items():
            if name == "reconstruction" and self._arrays:
                columns |= arrays.as_stored(self._arrays, self.data.features, values.numpy())
            else:
                columns[name] = values.numpy()
        return columns

    def decoder(self, model: nn.Module) -> Callable[[list[str]], list[str]] | None:
        """If the model answers text, return a function from a list of lines to their answers.

        The commands `decode` and `serve` use it. It raises `GlassrunError` for a line that it
        cannot answer.
        """
        return None

    # Export

    def example_inputs(self, model: nn.Module, length: int | None) -> Batch:
        """Make up a batch of `model_inputs`, with which an export is traced and checked.

        The real data may be gone by then. `length` is the fixed length asked for, if any.
        """
        if self._arrays is None:
            return {}
        stored, rows = arrays.made_up(self._arrays, self.data, EXAMPLE_ROWS, length)
        return {self._arrays.input_key: rows, **self._keywords(stored)}

    def export_settings(self, model: nn.Module) -> dict[str, Any]:
        """JSON values that an exported file stores, to describe its input and output."""
        if self._arrays is None:
            return {}
        return {"columns": self._arrays.input_names, "categories": dict(self._arrays.categories)}

    def _keywords(self, stored: Batch) -> Batch:
        return self._extra_inputs(with_problem(stored, self.data))

    def _arrange(self, stored: Batch) -> Batch:
        assert self._arrays is not None
        batch = {
            k: v for k, v in self._arrays._arrange(stored).items() if not k.startswith(KEYWORD)
        }
        return batch | {KEYWORD + name: one for name, one in self._extra_inputs(stored).items()}

    def _call(
        self, model: Any, inputs: Sequence[Tensor], keywords: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """An autoencoder has a method `encode`, and gives back its input's shape."""
        named = self._named(model(*inputs, **keywords), model)
        first, *others = named
        if hasattr(model, "encode") and named[first].shape[1:] == inputs[0].shape[1:]:
            code = tensors_in(model.encode(*inputs, **keywords))[0]
            return {"reconstruction": named[first], "code": code, **{k: named[k] for k in others}}
        return named

    def _named(self, returned: Any, model: nn.Module) -> dict[str, Tensor]:
        if not (outputs := tensors_in(returned)):
            raise GlassrunError(f"The model, a {type(model).__name__}, returns no tensor.")
        more = {f"output_{number}": other for number, other in enumerate(outputs[1:], 2)}
        return {self._name_of(outputs[0]): outputs[0], **more}

    def _name_of(self, first: Tensor) -> str:
        return self.output_name


_tasks: dict[type, type[Task]] = {object: Task}
T = TypeVar("T", bound=type[Task])


def register_task(kind: type[Kind]) -> Callable[[T], T]:
    """A class decorator that joins a `Task` to `kind`, and to the kinds derived from it."""
    if not (isinstance(kind, type) and issubclass(kind, Kind)):
        raise GlassrunError(f"register_task takes a class derived from Kind, not {kind!r:.60}.")

    def register(task: T) -> T:
        _tasks[kind] = task
        return task

    return register


def default_task(hparams: HParams, data: DataInfo) -> Task:
    return next(_tasks[cls] for cls in type(data.kind).__mro__ if cls in _tasks)(hparams, data)


@dataclasses.dataclass(frozen=True)
class _Arranged:
    """Records whose batches are ready for the loss."""

    records: Records
    arrange: Callable[[Batch], Batch]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[0] for name, values in self.batch([index]).items()}  # type: ignore[arg-type]

    def batch(self, indices: Indices) -> Batch:
        return self.arrange(self.records.batch(indices))

    def read_ahead(self, indices: Indices) -> None:
        self.records.read_ahead(indices)

    def locate(self, index: int) -> tuple[str, int]:
        return self.records.locate(index)
