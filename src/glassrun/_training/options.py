"""What a user tells a Trainer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from glassrun._core.losses import Loss, check_loss
from glassrun._data.readers.feeds import check_batches
from glassrun._runs.store import Monitor
from glassrun._torch.devices import Precision
from glassrun._torch.distributed.parallel import Parallel
from glassrun._training.hooks import Hook, Period, Periodic, check_hooks
from glassrun._training.trackers import TrackerName, check_installed
from glassrun._training.update import Update
from glassrun._util.errors import GlassrunError, in_command, option
from glassrun._util.files import StrPath
from glassrun._util.settings import AtResume, check_fields, marked

T = TypeVar("T")
Replayed = Annotated[T, AtResume.REPLAYED]
Nonfinite = Literal["stop", "skip", "ignore"]
Resume = Literal["auto", "never", "restart"]


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


@dataclass(eq=False)
class Options:
    """Each may change at a resume, unless its type says otherwise."""

    model: nn.Module | Callable[[], nn.Module]
    loss: Loss
    data: Iterable[Any]
    _: KW_ONLY
    run_dir: StrPath
    seed: Annotated[int, AtResume.FIXED] = 0
    hooks: Mapping[str, Hook | Periodic] = field(default_factory=dict)
    hparams: Mapping[str, Any] = field(default_factory=dict)
    # When to stop
    steps: Replayed[PositiveInt | None] = None
    epochs: Replayed[PositiveFloat | None] = None
    seconds: PositiveFloat | None = None
    tolerance: PositiveFloat | None = None
    patience: PositiveInt | None = None
    monitor: Replayed[str] = "loss"
    # The update
    optimizer: Callable[[nn.Module], Any] = _adamw
    update: Callable[[Update], Any] | None = None
    schedule: Callable[[int], float] | None = None
    scheduler: Callable[[Any], Any] | None = None
    clip_norm: Replayed[PositiveFloat | None] = None
    ema: Replayed[Annotated[float, Field(gt=0, lt=1)] | None] = None
    nonfinite: Replayed[Nonfinite] = "stop"
    check: bool = False
    # How it is computed
    microbatches: Replayed[PositiveInt] = 1
    recompute: Replayed[bool] = False
    precision: Replayed[Precision] = "float32"
    compile: Replayed[bool] = False
    deterministic: Replayed[bool] = False
    cudnn_benchmark: Replayed[bool] = False
    parallel: Parallel = "ddp"
    device: str | torch.device | None = None
    # What is kept
    log_every: PositiveInt = 10
    tracker: TrackerName | None = None
    save_every: Period = timedelta(minutes=5)
    keep: PositiveInt | None = 3
    earlier_gb: NonNegativeFloat = 2.0
    save_frozen: bool = True
    resume: Resume = "auto"
    warm_start: StrPath | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        check_loss(self.loss)
        check_batches(self.data)
        check_hooks(self.hooks)
        check_installed(self.tracker)
        if not isinstance(self.hparams, Mapping):
            raise GlassrunError("`hparams` is a dict. For a dataclass, pass dataclasses.asdict.")
        for name, form in _FUNCTIONS.items():
            value = getattr(self, name)
            wrong = not callable(value) or isinstance(value, type)
            if wrong and (value is not None or name == "optimizer"):
                raise GlassrunError(f"`{name}` is a function of {form}")
        if self.deterministic and self.cudnn_benchmark:
            raise GlassrunError(
                f"{option('cudnn_benchmark')} picks kernels by timing them, so it cannot go with "
                f"{option('deterministic')}. Turn one of them off."
            )
        monitored = Monitor.parse(self.monitor, self.hooks).hook
        if self.patience is not None and monitored not in self.hooks:
            raise GlassrunError(
                f"patience needs an evaluation hook named {monitored!r}, and the hooks are "
                f"{list(self.hooks)}." + " --eval-every must not be 0." * in_command.get()
            )

    # A run of a registered model extends the rest.

    def _config(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def _changeable_hparams(self) -> set[str]:
        return set()

    def _stored_rows(self) -> Any:
        """The examples as stored, where the reader's own are made from them."""
        return None

    def _dashboard_row(self, default: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.hparams or default

    def _initialize(self, model: nn.Module) -> None:
        pass

    def _write_assets(self, folder: Path) -> None:
        pass


def replayed_settings() -> set[str]:
    """The settings that shape a step. A replay takes them as they were when it was trained."""
    return marked(Options, AtResume.FIXED) | marked(Options, AtResume.REPLAYED)


_FUNCTIONS = {
    "optimizer": "the model, so that the model can be moved and sharded first: "
    "optimizer=lambda model: torch.optim.AdamW(model.parameters()).",
    "scheduler": "the optimizer: scheduler=lambda optimizer: StepLR(optimizer, 1000).",
    "schedule": "the step. One of PyTorch's schedulers goes in `scheduler`.",
    "update": "one argument, whose backward() and apply() it calls.",
}
