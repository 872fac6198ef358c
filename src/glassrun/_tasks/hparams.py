"""The settings that every registered model has."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from glassrun._torch.devices import Precision
from glassrun._training.options import Options
from glassrun._training.schedules import Decay
from glassrun._training.settings import ClipNorm, Ema, Epochs, Microbatches, Seed, Steps
from glassrun._util.errors import unknown_name
from glassrun._util.redaction import is_redacted
from glassrun._util.settings import AtResume, check_fields
from glassrun._util.withheld import given_again, needed, withheld

T = TypeVar("T")
# It defines neither the model nor the data, so a resume may change it.
Steering = Annotated[T, AtResume.CHANGEABLE]
Fixed = Annotated[T, AtResume.FIXED]
Fraction = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class HParams:
    """The settings that every registered model has.

    To add a model's own, derive a class that is also `@dataclass(frozen=True, kw_only=True)`, and
    name it as the recipe's `hparams_class`. The attributes that `Trainer` or `Schedule` also has,
    such as `clip_norm` and `hold`, are passed on to them.
    """

    batch_size: Fixed[PositiveInt] = 64
    """The examples in a step. For models of text it counts tokens."""
    eval_batch_size: Steering[PositiveInt | None] = None
    train_steps: Steps = Options.steps
    """The length of training. With neither this nor `epochs`, a run takes 1,000 steps."""
    epochs: Epochs = Options.epochs
    optimizer: Literal["adamw", "adam", "sgd", "adadelta", "muon"] = "adamw"
    """`muon` gives the hidden matrices and filters to Muon, and the other weights to AdamW."""
    learning_rate: Steering[NonNegativeFloat] = 1e-3
    muon_learning_rate: Steering[NonNegativeFloat] = 0.02
    momentum: Steering[Fraction] = 0.9
    """The momentum of SGD or Muon, or else Adam's first beta."""
    beta2: Steering[Fraction] = 0.999
    weight_decay: Steering[NonNegativeFloat] = 0.0
    """It applies to matrices and filters, and not to biases or gains."""
    schedule: Steering[Decay] = "constant"
    """How the learning rate decays: `constant`, `linear`, `cosine` or `inverse_sqrt`."""
    warmup_steps: Steering[NonNegativeInt] = 0
    hold: Steering[Fraction] = 0.0
    clip_norm: ClipNorm = Options.clip_norm
    label_smoothing: Fixed[Fraction] = 0.0
    class_weights: Literal["balanced"] | tuple[PositiveFloat, ...] | None = None
    """Each class's weight in the loss. `balanced` makes all classes count alike."""
    ema: Ema = Options.ema
    microbatches: Microbatches = Options.microbatches
    precision: Steering[Precision] = "auto"
    compile: Steering[bool] = Options.compile
    seed: Seed = Options.seed

    def __post_init__(self) -> None:
        check_fields(self, "hparam")


H = TypeVar("H", bound=HParams)


def with_overrides(hparams: H, overrides: Mapping[str, Any]) -> H:
    """A length given in steps replaces one in epochs, and the other way round."""
    names = [field.name for field in dataclasses.fields(hparams)]
    for name in overrides.keys() - names:
        raise unknown_name("hparam", name, names)
    lengths: dict[str, Any] = {"train_steps": None, "epochs": None}
    cleared = lengths if overrides.keys() & lengths else {}
    whole = {name: needed(value, name) for name, value in overrides.items()}
    return dataclasses.replace(hparams, **{**cleared, **whole})


def stored_hparams(cls: type[H], stored: Mapping[str, Any]) -> H:
    """A run's hparams. One whose secret was not stored is an error only for code that reads it."""

    def refusal(name: str) -> property:
        def refuse(_: object) -> None:
            raise withheld(stored[name], name)

        return property(refuse)

    values = given_again(stored)
    absent = {name: refusal(name) for name, value in values.items() if is_redacted(value)}
    hparams = with_overrides(cls(), {k: v for k, v in values.items() if k not in absent})
    if absent:
        object.__setattr__(hparams, "__class__", type(cls.__name__, (cls,), absent))
    return hparams
