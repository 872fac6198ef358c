"""The protocol between training and debugging: a program whose steps can be taken again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from glassrun._core.batch import Batch
from glassrun._core.metrics import Mean
from glassrun._core.snapshot import Snapshot
from glassrun._torch.devices import Precision, device_of
from glassrun._torch.distributed.processes import ALONE, Processes
from glassrun._torch.nested import cloned
from glassrun._torch.seeding import global_states, set_global_states
from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath

T = TypeVar("T")


@dataclass
class State:
    """All that the step after `step` reads, by name. A checkpoint is this, in files.

    It may refer to the live tensors. `copy` makes one to come back to.
    """

    step: int
    model: Mapping[str, Any]
    optimizer: Any
    average: Mapping[str, Any] | None = None
    # Small state, such as modes, generators and the data's position: each process's, in order.
    parts: Mapping[str, list[Any]] = field(default_factory=dict)
    summary: Mapping[str, Any] = field(default_factory=dict)  # What `state.json` tells of it
    folder: Path | None = None  # The checkpoint that it was read from

    def copy(self) -> "State":
        return replace(self, **cloned(vars(self)))


class StepResult(NamedTuple):
    """Its figures may be tensors that a device is still working on."""

    loss: Tensor | float
    gradient_norm: Tensor | float  # Before clipping
    rates: Sequence[Any]  # Of each parameter group
    applied: bool = True
    metrics: Mapping[str, Mean] = {}


class Taken(NamedTuple):
    """One of the run's own steps, taken again."""

    number: int
    result: StepResult
    examples: list[int] | None
    start: int  # The step of the snapshot that led to it


class Solved(Protocol):
    """A part of a model that is solved on the training data before the first step."""

    @property
    def weights(self) -> list[Tensor]: ...

    def slopes(self, gradients: Sequence[Tensor]) -> Tensor:
        """How far each example raises a loss that has these gradients, to first order."""

    def leave_out(self, examples: Sequence[int]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a program can tell about itself. The tools do without whatever it leaves out."""

    seed: int = 0
    steps: int | None = None
    precision: Precision = "float32"
    microbatches: int = 1  # The parts that a step cuts its batch into
    accumulation: int = 1  # The batches of `data` that a script's step takes
    compiled: bool = False
    clips: bool = False
    custom_update: bool = False
    loss_is_of_training: bool = False  # Then it may augment, whatever the model's mode.
    warmup: int = 0
    # What part a step's weights have in the moving average, if there is one
    share_in_average: Callable[[int], float] | None = None
    solved: Callable[[nn.Module], Solved | None] | None = None
    # The largest rate of each of the next steps, if a schedule sets them. It moves the state on.
    planned_rates: Callable[[int], list[float]] | None = None

    data: Iterable[Any] = ()
    data_resumes: bool = True  # False if a resume or a fork starts the data again
    plain_data: Callable[[], Iterable[Any]] | None = None  # The same, without augmentation
    held_out: Iterable[Any] | None = None
    held_out_batches: int | None = None
    plain_held_out: Callable[[], Iterable[Any] | None] | None = None  # If training scored none

    # For showing examples and results to a person
    kind: Any = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    unit: Sequence[float] = ()  # What a regression's loss may divide its labels by
    vocabulary: Any = None
    tokenizer: Any = None
    write_samples: Callable[[nn.Module], list[str]] | None = None


class Program(ABC):
    """A model, its optimizers and its data, whose step is a function of the state and the batch.

    The five abstract methods are all that a program must offer. `restore` may build a new `model`
    and new `optimizers`.
    """

    run_dir: StrPath
    model: nn.Module
    optimizers: Sequence[Optimizer]
    setup = Setup()
    processes: Processes = ALONE

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None:
        """It may keep the state's tensors, and change them."""

    @abstractmethod
    def batch(self, number: int) -> Batch | None:
        """The batch of step `number`, counted from 1, or None past the end of the data."""

    @abstractmethod
    def step(self, batch: Batch) -> StepResult:
        """One whole update. If `batch.skipped`, the weights and the optimizers stay as they are."""

    @abstractmethod
    def loss(self, batch: Batch) -> Any:
        """The forward pass alone, in the model's present modes and the caller's precision."""

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    def objects(self) -> dict[str, Any]:
        """What a step may change. A tool takes a snapshot of these, and gives them back."""
        return {**vars(self), "program": self}

    def opened(self, original: Snapshot) -> AbstractContextManager[Any]:
        """Around a tool's use of the program. `original` is the snapshot of its `objects`."""
        return nullcontext()

    def restart(self) -> None:
        """Go to before the first step, for a run that has no checkpoint of that."""
        raise GlassrunError("The run kept no checkpoint from before that step.")

    def follow(self, number: int) -> list[Taken] | None:
        """Go to after that step of the run, if it has a quicker way than `restore` and `step`.

        It gives the steps that tell whether it has arrived.
        """
        return None

    def perform(self, first: int, last: int, debugger: bool) -> list[Taken] | None:
        """As `follow`, with the program's own output from `first` on. It gives those steps too."""
        return None

    def between_steps(self) -> object:
        """Whatever follows an update and may steer the next, such as hooks."""
        return None

    def seeder(self, quickly: bool = False) -> Callable[[nn.Module, Snapshot], None]:
        """A function that has a copy of the model draw what the next step will.

        It adds any generator that it sets, but for the global ones, to the snapshot. `quickly` is
        without a search for new ones.
        """
        states, device = global_states(self.device), self.device
        return lambda model, undo: set_global_states(states, device)

    def doubts(self) -> list[str]:
        """About the steps of an experiment, which no journal can check."""
        return []

    def changes(self) -> dict[str, list[Any]]:
        """The settings that are not as they were in the replayed steps, each then and now."""
        return {}


class Hosted(ABC):
    """A program or a Trainer that lives in another process, as a questioned script's does."""

    run_dir: StrPath

    @abstractmethod
    def ask(self, job: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Call `job(it, ...)` in its process. All that comes and goes is pickled."""


def ask(run: Any, job: Callable[..., T], *arguments: Any, **options: Any) -> T:
    if isinstance(run, Hosted):
        return run.ask(job, *arguments, **options)
    return job(run, *arguments, **options)


@contextmanager
def rates_changed(
    optimizers: Sequence[Optimizer], change: Callable[[int, float], float]
) -> Iterator[None]:
    """Have the optimizers step at `change(group, rate)`, whatever their schedule has set."""
    groups = [group for one in optimizers for group in one.param_groups]
    places = {id(group): place for place, group in enumerate(groups)}
    own_rates: dict[int, Any] = {}

    def before(optimizer: Optimizer, *_: Any) -> None:
        for group in (one for one in optimizer.param_groups if one.get("lr") is not None):
            own = own_rates[id(group)] = group["lr"]
            rate = change(places[id(group)], float(own)) if id(group) in places else float(own)
            group["lr"] = own.new_tensor(rate) if torch.is_tensor(own) else rate

    def after(optimizer: Optimizer, *_: Any) -> None:
        for group in (one for one in optimizer.param_groups if id(one) in own_rates):
            group["lr"] = own_rates.pop(id(group))

    with ExitStack() as hooks:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(before))
            hooks.enter_context(optimizer.register_step_post_hook(after))
        yield


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """A wrapper, as for SAM or Lookahead, leaves its state with the optimizer inside it."""
    inner = (part for one in optimizers for part in vars(one).values())
    states = {id(one.state) for one in optimizers}
    return [
        *optimizers,
        *(o for o in inner if isinstance(o, Optimizer) and id(o.state) not in states),
    ]
