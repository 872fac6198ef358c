"""The registered model `dnc`, and its hparams sets."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import PositiveInt
from torch import nn
from torch.nn import functional as F

from glassrun import (
    GlassrunError,
    HParams,
    Mean,
    Recipe,
    Vocabulary,
    probe,
    register_hparams,
    register_model,
)
from glassrun._recipes.dnc.model import DNC
from glassrun._recipes.dnc.story_model import StoryDNC
from glassrun._recipes.dnc.story_task import StoryTask


@dataclass(frozen=True, kw_only=True)
class DNCHParams(HParams):
    """Those from `controller` to `compile_cell` are the options of `glassrun.DNC`.

    For stories, `batch_size` counts time steps, and a question is read for `question_steps` of
    them. `task_repeats` says how often each task's stories come in an epoch, from task 1 on.
    `rename` augments each story by exchanging its people, places and things.
    """

    controller: Literal["lstm", "feedforward"] = "lstm"
    hidden_size: int = 64
    slots: int = 32
    width: int = 16
    read_heads: int = 1
    masked_lookup: bool = False
    wipe_freed: bool = False
    sharpen_links: bool = True
    addressing: Literal["links", "age"] = "links"
    residual: bool = False
    compile_cell: bool = False
    question_steps: PositiveInt = 3
    task_repeats: tuple[PositiveInt, ...] = ()
    rename: bool = False

    batch_size: int = 16
    eval_batch_size: int | None = 250
    learning_rate: float = 0.01
    beta2: float = 0.99
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "linear"
    warmup_steps: int = 20
    clip_norm: float | None = 1.0


@register_model("dnc")
class DNCRecipe(Recipe):
    """A differentiable neural computer, for sequences of bit vectors, or stories with questions."""

    hparams_class = DNCHParams

    @property
    def _reads_stories(self) -> bool:
        return self.data.kind is not None and "facts" in self.data.kind.feature_names()

    @property
    def monitor(self) -> str:
        return StoryTask.monitor if self._reads_stories else "loss"

    def build(self) -> nn.Module:
        names = inspect.getfullargspec(DNC.__init__).kwonlyargs
        options = {name: getattr(self.hparams, name) for name in names}
        shapes = {name: feature.shape for name, feature in self.data.features.items()}
        if self._reads_stories:
            words, answer_words = (shapes[name][1] or 0 for name in ("facts", "answers"))
            vocabulary = len(Vocabulary.load(self.data.assets))
            return StoryDNC(vocabulary, words, answer_words, self.hparams.question_steps, **options)
        if [len(shapes.get(name, ())) for name in ("inputs", "targets", "mask")] != [2, 2, 1]:
            raise GlassrunError(
                "The model 'dnc' needs the features inputs [time, width], targets [time, bits] and "
                f"mask [time], as the problem 'copy' has. {self.data.name!r} has {shapes}."
            )
        sizes: list[Any] = [shapes["inputs"][1], shapes["targets"][1]]
        return DNC(*sizes, **options)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        if self._reads_stories:
            return super().loss(model, batch)
        logits = model(probe("inputs", batch["inputs"]))
        targets, mask = batch["targets"].to(logits.dtype), batch["mask"][..., None].bool()
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        answers = probe("answers", (logits > 0) & mask)
        errors = (answers != (targets.bool() & mask)).sum((1, 2))
        return {
            "loss": Mean((losses * mask).sum(), mask.sum() * targets.shape[-1]),
            "exact_match": Mean((errors == 0).sum(), len(errors)),
            "bit_errors": Mean(errors.sum(), len(errors)),
        }


# With no slot to spare, the model must allocate exactly, and that carries over to any length.
_COPY = DNCHParams(controller="feedforward", slots=10, train_steps=800)
_LSTM = DNCHParams(train_steps=1000, compile_cell=True)
register_hparams("dnc_copy", "dnc", _COPY)
register_hparams(
    "dnc_copy_series", "dnc", replace(_COPY, wipe_freed=True, train_steps=1200, compile_cell=True)
)
register_hparams("dnc_repeat_copy", "dnc", replace(_LSTM, slots=10, train_steps=2000))
register_hparams("dnc_associative_recall", "dnc", replace(_LSTM, masked_lookup=True))

_HARD_TASKS = {2: 2, 3: 3, 16: 2, 17: 3, 19: 4}
register_hparams(
    "dnc_babi",
    "dnc",
    DNCHParams(
        hidden_size=128,
        slots=24,
        width=64,
        read_heads=2,
        masked_lookup=True,
        sharpen_links=False,
        addressing="age",
        residual=True,
        compile_cell=True,
        task_repeats=tuple(_HARD_TASKS.get(task, 1) for task in range(1, 21)),
        rename=True,
        batch_size=2048,
        eval_batch_size=8192,
        train_steps=4500,
        optimizer="muon",
        learning_rate=0.008,
        muon_learning_rate=0.012,
        weight_decay=0.02,
        hold=0.55,
    ),
)
