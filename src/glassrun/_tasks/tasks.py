"""The task: all that a kind of problem brings, from its reader to its export."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from glassrun._datasets.info import DataInfo
from glassrun._datasets.kinds import Batch, Kind
from glassrun._datasets.split_records import problem_key
from glassrun._input.reader import InputReader
from glassrun._tasks import arrays
from glassrun._tasks.hparams import HParams
from glassrun._torch.nested import tensors_in
from glassrun._training.hooks import Hook, Periodic
from glassrun._training.watchers import SampleImages
from glassrun._util.errors import GlassrunError, option, which_problem
from glassrun._util.order import Indices
from glassrun.records import Feature, Records

EXAMPLE_ROWS = 37
KEYWORD = "model:"
"""A batch's entry `model:NAME` is the model's keyword argument NAME."""


class Task:
    """What a kind brings to every model. For an `ArrayKind`, only `loss` has no default.

    @register_task(Segmentation)
    class SegmentationTask(Task):
        def loss(self, model, batch):
            return cross_entropy(self.forward(model, batch), batch[self.kind.mask].long())
    """

    monitor = "loss"
    """The evaluation metric that makes a checkpoint the best."""
    evaluation_cost = 0.5
    """The time to evaluate a batch, in training steps."""
    output_name = "output"
    """The name of the model's first output, in `outputs` and in an exported file."""
    # The rows, and the share of each free length, at which an export is checked.
    _checked_sizes: tuple[tuple[int, float], ...] = ((1, 1.0), (EXAMPLE_ROWS, 0.5))

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        self.hparams, self.data = hparams, data
        self.kind: Any = data.kind
        self._arrays = data.kind._arrays() if data.kind else None
        self._extra_inputs: Callable[[Batch], Batch] = lambda stored: {}
        # Those of a run that has several, and the one that it was opened for.
        self._problems: Sequence[str] = ()
        self._problem: str | None = None

    # Training and evaluation

    def reader(self, records: Records, training: bool) -> InputReader:
        source = _Arranged(records, self._arrange) if self._arrays else records
        return InputReader(source, batch_size=self.batch_size(training))

    def batch_size(self, training: bool) -> int:
        return (None if training else self.hparams.eval_batch_size) or self.hparams.batch_size

    def forward(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        """Call the model on a batch of the default reader."""
        keywords = {k.removeprefix(KEYWORD): v for k, v in batch.items() if k.startswith(KEYWORD)}
        return model(batch[self.kind.input_key], **keywords)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """The loss, or a mapping of it and the metrics."""
        raise GlassrunError(
            f"The problem {self.data.name!r} has no labels, so it brings no loss. Use a model "
            "that has its own, such as autoencoder, or give the problem a `kind` that has a task."
        )

    def hooks(self) -> Mapping[str, Hook | Periodic]:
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
        """From a batch of those features, the model's first argument and then its keywords."""
        if self._arrays is None:
            return {name: stored[name] for name in self.input_features()}
        first = {self._arrays.input_key: self._arrays.model_input(stored)}
        return first | self._extra_inputs(self._with_problem(stored))

    def outputs(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's outputs by name. An export traces this method."""
        first, *others = inputs
        return self._call(model, [inputs[first]], {name: inputs[name] for name in others})

    def results(self, outputs: Mapping[str, Tensor], top: int) -> Batch:
        """The columns that `predict` writes, from a batch of `outputs` on the CPU."""
        columns: Batch = {}
        for name, values in outputs.items():
            if name == "reconstruction" and self._arrays:
                columns |= arrays.as_stored(self._arrays, self.data.features, values.numpy())
            else:
                columns[name] = values.numpy()
        return columns

    def responder(self, model: nn.Module) -> Callable[[list[str]], list[str]] | None:
        """For `decode` and `serve`, if the model answers text: from lines to their answers."""
        return None

    # Export

    def example(self, model: nn.Module, length: int | None) -> Batch:
        """Made-up `model_inputs` to trace and check with, since the data may be gone by then."""
        if self._arrays is None:
            return {}
        stored, rows = arrays.made_up(self._arrays, self.data, EXAMPLE_ROWS, length)
        return {self._arrays.input_key: rows, **self._extra_inputs(self._with_problem(stored))}

    def settings(self, model: nn.Module) -> dict[str, Any]:
        """What an exported file says of its input and output, as JSON values."""
        if self._arrays is None:
            return {}
        return {"columns": self._arrays.input_names, "categories": dict(self._arrays.categories)}

    def _with_problem(self, stored: Batch) -> Batch:
        """New input, with the entry by which training batches tell each row's problem."""
        if not self._problems:
            return stored
        key, rows = problem_key(self.data.features), len(next(iter(stored.values())))
        if self._problem is None:
            return _Untold(stored, key, self._problems)
        return stored | {key: np.full(rows, self._problems.index(self._problem), np.int64)}

    def _tell_problem(self, model: nn.Module) -> None:
        """For a loaded model whose input does not come through `model_inputs`."""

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

    def _samples(self) -> Hook | None:
        """Shows the pictures of a training batch, if there are any."""
        shape = self.data.input_shape
        if self._arrays and len(shape) == 3 and shape[-1] in (1, 3, 4):
            return SampleImages(self._arrays.input_key)
        return None

    def _lengths_vary(self) -> bool:
        names = self._arrays.input_names if self._arrays else ()
        return any(self.data.features[name].shape[:1] == (None,) for name in names[:1])

    def _decode_in(self, precision: Any) -> None:
        raise GlassrunError(
            f"{option('precision')} applies to a search for text, and a model of "
            f"{self.data.name!r} makes none. Leave it out."
        )

    def _decoder(self, model: nn.Module) -> Callable[[list[str]], list[str]] | None:
        """For a model that writes text: from lines to its answers."""
        return self.responder(model)


class _Untold(dict[str, Any]):
    """Only a model that asks for the problem needs to be told it."""

    def __init__(self, stored: Batch, key: str, problems: Sequence[str]) -> None:
        super().__init__(stored)
        self._key, self._problems = key, problems

    def __missing__(self, name: str) -> Any:
        raise which_problem(self._problems) if name == self._key else KeyError(name)


_tasks: dict[type, type[Task]] = {object: Task}
T = TypeVar("T", bound=type[Task])


def register_task(kind: type[Kind]) -> Callable[[T], T]:
    """Make a `Task` the one of a kind, and of the kinds that derive from it."""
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

    def locate(self, index: int) -> tuple[str, int]:
        return self.records.locate(index)
