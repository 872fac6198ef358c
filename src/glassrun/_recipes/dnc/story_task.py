"""Batches, loss and metrics for stories with questions."""

import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun import (
    BatchContext,
    Feature,
    GlassrunError,
    GlassrunWarning,
    InputReader,
    Mean,
    Metric,
    Task,
    Vocabulary,
    register_task,
)
from glassrun._recipes.dnc.stories import NAMES_FILE, StoryQuestions, as_features, words_of
from glassrun.records import Records

Arrays = dict[str, NDArray[Any]]
_INPUTS = ("facts", "questions", "times")
_ONE_LINE = "Put a whole story on one line, as in 'Mary went to the garden. Where is Mary?'"


@register_task(StoryQuestions)
class StoryTask(Task):
    monitor = "mean_error"
    hparams: Any

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.data.assets)

    def reader(self, records: Records, training: bool) -> InputReader:
        hparams = self.hparams
        if not hasattr(hparams, "question_steps"):
            raise GlassrunError(
                f"The problem {self.data.name!r} has stories with questions, which only the model "
                "'dnc' reads. Use --hparams-set dnc_babi."
            )
        repeats = dict(enumerate(hparams.task_repeats, 1)) if training else {}
        return InputReader(
            _Stories(records, hparams.question_steps, repeats),
            batch_tokens=self.batch_size(training),
            transform=self._rename if training and hparams.rename else None,
        )

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Metric]:
        logits = model(*(batch[name] for name in _INPUTS)).float()
        answers = batch["answers"]
        asked = answers[..., 0] > 0
        losses = F.cross_entropy(logits.flatten(0, 2), answers.flatten(), reduction="none")
        wrong = (logits.argmax(-1) != answers).any(-1) & asked
        metrics: dict[str, Metric] = {
            "loss": Mean((losses.view_as(answers).sum(-1) * asked).sum(), asked.sum()),
            "error": Mean(wrong.sum(), asked.sum()),
        }
        if not model.training:
            metrics["tasks"] = TaskErrors.of(batch["task"], wrong.sum(1), asked.sum(1))
        return metrics

    def input_features(self) -> dict[str, Feature]:
        raise GlassrunError("This model answers stories. Use `glassrun decode` or `serve`.")

    def decoder(self, model: nn.Module) -> Callable[[list[str]], list[str]]:
        return lambda lines: [self._answer(model, line) for line in lines]

    @torch.no_grad()
    def _answer(self, model: nn.Module, story: str) -> str:
        if "?" not in story:
            if story.strip():
                warnings.warn(f"{story!r:.80} asks nothing. {_ONE_LINE}", GlassrunWarning, 2)
            return ""
        device = next(model.parameters()).device
        stored = self._as_stored(story)
        logits = model(*(torch.as_tensor(stored[name], device=device)[None] for name in _INPUTS))
        answers = logits[0].argmax(-1).tolist()
        return "; ".join(self._vocabulary.decode(ids).replace(" ", ",") for ids in answers)

    def _as_stored(self, story: str) -> Arrays:
        texts = [text.strip() for text in re.findall(r"[^.?!]+[.?!]*", story) if words_of(text)]
        asks = ["?" in text for text in texts]
        if len(set(asks)) < 2:
            raise GlassrunError(f"{story!r:.80} needs both facts and a question. {_ONE_LINE}")
        unknown: Counter[str] = Counter()
        ids = [self._vocabulary.encode(" ".join(words_of(text)), unknown=unknown) for text in texts]
        most: Any = self.data.features["facts"].shape[1]
        for text, sentence in zip(texts, ids, strict=True):
            if len(sentence) > most:
                raise GlassrunError(
                    f"{text!r:.80} has {len(sentence)} words, and this model reads at most {most} "
                    "in a sentence. End each sentence with a full stop or a question mark."
                )
        if unknown:
            message = f"The model never saw {', '.join(map(repr, unknown)):.80}, and may well err."
            warnings.warn(message, GlassrunWarning, stacklevel=2)
        return as_features(ids, asks, most)

    def _rename(self, batch: dict[str, Tensor], context: BatchContext) -> dict[str, Tensor]:
        """Shuffle each group of names, in one way throughout a story and its answers."""
        tasks = batch["task"]
        sending: Any = {"device": tasks.device, "non_blocking": not tasks.is_mps}
        groups = self._groups.to(**sending)[tasks]
        chance = torch.rand(groups.shape, generator=context.generator)
        shuffled = (2 * groups + chance.to(**sending)).argsort(stable=True)
        new_ids = torch.empty_like(groups).scatter_(1, groups.argsort(stable=True), shuffled)
        return batch | {
            name: new_ids.gather(1, batch[name].flatten(1)).view_as(batch[name])
            for name in ("facts", "questions", "answers")
        }

    @functools.cached_property
    def _groups(self) -> Tensor:
        """`[task, word]`: a number that the word shares with those that may replace it."""
        groups = torch.arange(len(self._vocabulary)).repeat(max(self.kind.tasks) + 1, 1)
        path = self.data.assets / NAMES_FILE
        for task, names in json.loads(path.read_bytes() if path.exists() else "{}").items():
            for ids in filter(None, (self._vocabulary.encode(" ".join(group)) for group in names)):
                groups[int(task), ids] = ids[0]
        return groups


@dataclass(frozen=True)
class TaskErrors(Metric):
    """Each task's share of wrong answers. In their mean every task counts alike."""

    tasks: Mapping[int, Mean]

    @classmethod
    def of(cls, tasks: Tensor, wrong: Tensor, asked: Tensor) -> Self:
        """From one value for each story."""
        rows = torch.stack([tasks, wrong, asked]).cpu().numpy()
        sums = {int(task): rows[1:, rows[0] == task].sum(1) for task in np.unique(rows[0])}
        return cls({task: Mean(*counts.tolist()) for task, counts in sums.items()})

    def merge(self, other: Self) -> Self:
        both = {k: self.tasks[k].merge(other.tasks[k]) for k in self.tasks.keys() & other.tasks}
        return replace(self, tasks={**self.tasks, **other.tasks, **both})

    def compute(self) -> dict[str, float]:
        errors = {f"error_{task}": float(self.tasks[task].compute()) for task in sorted(self.tasks)}
        return {
            "mean_error": sum(errors.values()) / len(errors),
            "failed_tasks": float(sum(error > 0.05 for error in errors.values())),
            **errors,
        }


class _Stories:
    """Records, in which the stories of a repeated task come again after the last."""

    def __init__(self, records: Records, question_steps: int, repeats: Mapping[int, int]) -> None:
        self._records, self._question_steps = records, question_steps
        self._numbers = np.arange(len(records))
        if repeats:
            tasks = np.concatenate([one["task"] for one in records.batches(1024, seed=None)])
            again = [np.tile(np.flatnonzero(tasks == k), n - 1) for k, n in repeats.items()]
            self._numbers = np.concatenate([self._numbers, *again])
        self.features = {"facts": records.features["facts"]}

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Arrays:
        return {name: values[0] for name, values in self.batch([index]).items()}

    def batch(self, indices: Sequence[int]) -> Arrays:
        stored = self._records.batch(self._numbers[indices])
        return {name: stored[name] for name in (*_INPUTS, "answers", "task")}

    def read_ahead(self, indices: Sequence[int]) -> None:
        self._records.read_ahead(self._numbers[indices])

    def lengths(self, name: str) -> NDArray[np.int64]:
        """In time steps. Giving an answer costs about one more."""
        asking = (self._question_steps + 1) * self._records.lengths("questions")
        return (self._records.lengths(name) + asking)[self._numbers]

    def locate(self, index: int) -> tuple[str, int]:
        return self._records.locate(int(self._numbers[index]))
