"""A Trainer's plain settings. Flags and hparams derive from these, so torch is not imported."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

from glassrun._torch.distributed import Parallel
from glassrun._util.files import StrPath
from glassrun._util.settings import AtResume, Flag

PositiveInt = Annotated[int, Gt(0)]
PositiveFloat = Annotated[float, Gt(0)]
Period = PositiveInt | timedelta
Resume = Literal["auto", "never", "restart"]
TrackerName = Literal["mlflow", "wandb"]
STOP, WATCH, KEEP = Flag("When to stop"), Flag("What to watch"), Flag("What to keep")

# A registered model has these among its hparams, so that it can give them its own defaults.
Seed = Annotated[int, AtResume.FIXED]
Steps = Annotated[PositiveInt | None, AtResume.REPLAYED]
Epochs = Annotated[PositiveFloat | None, AtResume.REPLAYED]
ClipNorm = Annotated[PositiveFloat | None, AtResume.REPLAYED]
Ema = Annotated[Annotated[float, Gt(0), Lt(1)] | None, AtResume.REPLAYED]
Microbatches = Annotated[PositiveInt | Literal["auto"], AtResume.REPLAYED]


@dataclass(eq=False, kw_only=True)
class Settings:
    """Each is a keyword of `Trainer` and of `train`, and a flag whose help is the text below it."""

    seconds: Annotated[PositiveFloat | None, STOP] = None
    """Stop after this much training time in all."""
    tolerance: Annotated[PositiveFloat | None, STOP] = None
    """Stop when the mean loss of 50 steps changes by less than this."""
    patience: Annotated[PositiveInt | None, STOP] = None
    """Stop after this many evaluations without a new best."""
    monitor: Annotated[str, STOP, AtResume.REPLAYED] = "loss"
    """The metric that decides what is best. min: or max: before its name gives the direction."""
    nonfinite: Annotated[Literal["stop", "skip", "ignore"], STOP, AtResume.REPLAYED] = "stop"
    """What to do at a step that is not finite: stop, skip or ignore."""
    check: Annotated[bool, WATCH, AtResume.FORGOTTEN] = False
    """Look for silent bugs before a fresh run."""
    log_every: Annotated[PositiveInt, WATCH] = 10
    """Log every this many steps."""
    tracker: Annotated[TrackerName | None, WATCH] = None
    """Send settings and curves to mlflow or wandb too."""
    save_every: Annotated[Period, KEEP] = timedelta(minutes=5)
    """How often to save, as steps or as a time."""
    keep: Annotated[PositiveInt | None, KEEP.spelled("--keep", "--keep-checkpoint-max")] = 3
    """How many recent checkpoints to keep, besides the best. --keep 0, or None, keeps all."""
    earlier_gb: Annotated[float, Ge(0), KEEP] = 2.0
    """Gigabytes for older checkpoints, to rewind from."""
    save_frozen: Annotated[bool, KEEP] = True
    """Whether checkpoints hold frozen weights."""
    resume: Annotated[Resume, KEEP, AtResume.FORGOTTEN] = "auto"
    """If the run exists, auto resumes, never refuses, and restart deletes it."""
    warm_start: Annotated[StrPath | None, KEEP.spelled("--warm-start", "--warm-start-from")] = None
    """Start from this run's weights."""
    parallel: Parallel = "ddp"
    """How processes share the model: ddp copies it, and fsdp shards it."""
    recompute: Annotated[bool, AtResume.REPLAYED] = False
    """Save memory by running each block again in the backward pass."""
    deterministic: Annotated[bool, AtResume.REPLAYED] = False
    """Use only kernels whose results repeat exactly, also on a GPU."""
    cudnn_benchmark: Annotated[bool, AtResume.REPLAYED] = False
    """Let cuDNN pick the fastest convolutions. It suits fixed shapes."""
    device: Annotated[Any, AtResume.FORGOTTEN] = None
    """Such as cpu, cuda:1 or mps. Default: the fastest present."""
