"""What a user tells a Trainer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import nn

from glassrun._core.losses import Loss, check_loss
from glassrun._data.readers.feeds import check_batches
from glassrun._runs.store import Monitor
from glassrun._runs.weights import Adapt
from glassrun._torch.devices import Precision
from glassrun._training.hooks import Hook, Periodic, check_hooks
from glassrun._training.settings import ClipNorm, Ema, Epochs, Microbatches, Seed, Settings, Steps
from glassrun._training.trackers import check_installed
from glassrun._training.update import Update
from glassrun._util.errors import GlassrunError, in_command, option
from glassrun._util.files import StrPath
from glassrun._util.settings import AtResume, check_fields, marked


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


@dataclass(frozen=True, kw_only=True)
class Assembly:
    """What a registered model adds to its trainer. The defaults are those of a script."""

    config: Callable[[dict[str, Any]], dict[str, Any]] = dict  # From the settings, for `run.json`
    dashboard_names: Mapping[str, str] = field(default_factory=dict)
    hparams_marked: Callable[..., set[str]] = lambda *marks: set()
    with_hparams: "Callable[[Mapping[str, Any]], Options] | None" = None  # A script's only describe
    stored_rows: Callable[[], Any] = lambda: None  # If the reader's examples are made from them
    about_examples: Callable[[], dict[str, Any]] = dict  # For the program's `Setup`
    initialize: Callable[[nn.Module], None] = lambda model: None
    adapt: Adapt | None = None
    write_assets: Callable[[Path], None] = lambda folder: None


@dataclass(eq=False)
class Options(Settings):
    """Each may change at a resume, unless its type says otherwise."""

    model: nn.Module | Callable[[], nn.Module] = field(repr=False)
    loss: Loss = field(repr=False)
    data: Iterable[Any] = field(repr=False)
    _: KW_ONLY
    run_dir: StrPath
    seed: Seed = 0
    hooks: Mapping[str, Hook | Periodic] = field(default_factory=dict, repr=False)
    hparams: Mapping[str, Any] = field(default_factory=dict, repr=False)
    steps: Steps = None
    epochs: Epochs = None
    optimizer: Callable[[nn.Module], Any] = field(default=_adamw, repr=False)
    update: Callable[[Update], Any] | None = field(default=None, repr=False)
    schedule: Callable[[int], float] | None = field(default=None, repr=False)
    scheduler: Callable[[Any], Any] | None = field(default=None, repr=False)
    clip_norm: ClipNorm = None
    ema: Ema = None
    microbatches: Microbatches = 1
    precision: Annotated[Precision, AtResume.REPLAYED] = "float32"
    compile: Annotated[bool, AtResume.REPLAYED] = False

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

    def _assembly(self) -> Assembly:
        return Assembly()


def assembly_of(options: Options) -> Assembly:
    return options._assembly()


def replayed_settings() -> set[str]:
    """The settings that shape a step. A replay takes them as they were when it was trained."""
    return marked(Options, AtResume.FIXED, AtResume.REPLAYED)


_FUNCTIONS = {
    "optimizer": "the model, so that the model can be moved and sharded first: "
    "optimizer=lambda model: torch.optim.AdamW(model.parameters()).",
    "scheduler": "the optimizer: scheduler=lambda optimizer: StepLR(optimizer, 1000).",
    "schedule": "the step. One of PyTorch's schedulers goes in `scheduler`.",
    "update": "one argument, whose backward() and apply() it calls.",
}
