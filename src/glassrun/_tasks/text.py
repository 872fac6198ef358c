"""The default input, loss, metrics and samples of language modelling and text to text."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._core.metrics import Mean, Metric
from glassrun._data.info import DataInfo
from glassrun._data.kinds import Batch
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.reader import BatchContext, InputReader
from glassrun._data.split_records import by_problem
from glassrun._data.text.kinds import LanguageModelling, TextToText
from glassrun._data.text.sources import IGNORED, Pairs, Windows, stored_rows
from glassrun._data.text.starts import start_of, starting_from
from glassrun._data.text.vocabulary import FILE_NAME, Vocabulary
from glassrun._tasks.decoding import DecodeOptions, decode, generate
from glassrun._tasks.decoding.text import never_generated, one_line
from glassrun._tasks.hparams import HParams
from glassrun._tasks.tasks import EXAMPLE_ROWS, Task, register_task
from glassrun._tasks.text_metrics import Bleu, Count, Perplexity, bleu
from glassrun._torch.modules import evaluating
from glassrun._training.hooks import Hook
from glassrun._training.step import Step
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import read_json
from glassrun.records import Feature, Records

_SAMPLES = 4
_SAMPLE_PROMPT = 4
_SAMPLED_TOKENS = 1 << 16
_MOST_EXAMPLE_TOKENS = 64
_GOLDEN_RATIO = 0.6180339887


def model_arguments(batch: Mapping[str, Tensor]) -> list[Tensor]:
    """What a text model's `forward` takes, out of a batch."""
    return [batch[name] for name in ("tokens", "inputs", "inputs_length") if name in batch]


def made_up_source(tokens: Any, size: int, length: int | None) -> Batch:
    time, random = length or max(2, tokens.shape[1] - 1), np.random.default_rng(1)
    return {
        "inputs": random.integers(size, size=(EXAMPLE_ROWS, time)),
        "inputs_length": random.integers(1, time + 1, EXAMPLE_ROWS),
    }


class TextTask(Task):
    """`batch_size` counts tokens, and every mean is over tokens."""

    output_name = "logits"
    evaluation_cost: float  # The time to evaluate a batch, in training steps

    def __init__(self, hparams: HParams, data: DataInfo) -> None:
        super().__init__(hparams, data)
        self.context = int(getattr(hparams, "max_length", 256))
        # What `sample_lines` starts from, by problem: the split that was given a reader last.
        self._sampled: dict[str, Any] = {}
        self.options = DecodeOptions()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.data.assets)

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Metric]:
        logits, targets = model(*model_arguments(batch)), batch["targets"]
        if logits.shape != (*targets.shape, len(self.vocabulary)):
            raise GlassrunError(
                f"The model gives logits of shape {list(logits.shape)}, and the text needs "
                f"{[*targets.shape, len(self.vocabulary)]}: [batch, time, vocabulary]. Take the "
                "size from len(Vocabulary.load(self.data.assets))."
            )
        return self.token_metrics(logits.flatten(0, 1), targets.flatten(), model.training)

    def token_metrics(self, logits: Tensor, targets: Tensor, training: bool) -> dict[str, Metric]:
        """Of `[count, vocabulary]` logits."""
        smoothing = self.hparams.label_smoothing * training
        total = functional.cross_entropy(
            logits.float(), targets, reduction="sum", label_smoothing=smoothing
        )
        count = (targets != IGNORED).sum()
        metrics: dict[str, Metric] = {"loss": Mean(total, count)}
        if not smoothing:
            metrics["perplexity"] = Perplexity(total, count)
        if not training:
            metrics["accuracy"] = Mean((logits.argmax(1) == targets).sum(), count)
            metrics["tokens"] = Count(int(count))
        return metrics

    def hooks(self) -> Mapping[str, Hook]:
        return {"samples": self._write_samples}

    def input_features(self) -> dict[str, Feature]:
        raise GlassrunError("This is a model of text. Use `glassrun decode` or `glassrun score`.")

    def outputs(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._named(model(*inputs.values()), model)

    def example_inputs(self, model: nn.Module, length: int | None) -> Batch:
        self._give_context(model)
        context: Any = model.context
        time = length or min(context or _MOST_EXAMPLE_TOKENS, _MOST_EXAMPLE_TOKENS)
        random = np.random.default_rng(0)
        return {"tokens": random.integers(len(self.vocabulary), size=(EXAMPLE_ROWS, time))}

    def export_settings(self, model: nn.Module) -> dict[str, Any]:
        self._give_context(model)
        names = ("eos_id", "pad_id", "unk_id", "start_ids", "stop_ids")
        reserved = {name: getattr(self.vocabulary, name) for name in names}
        vocabulary = read_json(self.data.assets / FILE_NAME) | reserved
        return {"vocabulary": vocabulary, "context": model.context}

    def _give_context(self, model: nn.Module) -> None:
        """Keep decoding within the length of training, for a model that states no `context`."""
        if not hasattr(model, "context"):
            vars(model)["context"] = self.context

    def decoder(self, model: nn.Module) -> Callable[[list[str]], list[str]]:
        self._give_context(model)
        search = functools.partial(decode, model, self.vocabulary, options=self.options)
        return lambda lines: [best.text for (best,) in search(lines)]

    def sample_lines(self, model: nn.Module) -> list[str]:
        raise NotImplementedError

    def generate(self, model: nn.Module, prompts: list[list[int]], **more: Any) -> list[list[int]]:
        eos, banned = self.vocabulary.stop_ids, never_generated(self.vocabulary)
        self._give_context(model)
        return [best.ids for (best,) in generate(model, prompts, eos_id=eos, banned=banned, **more)]

    def _write_samples(self, step: Step) -> None:
        with evaluating(step.model):
            lines = self.sample_lines(step.model)
        # Indented, the text is shown as it is and not read as Markdown.
        text = "\n".join(f"    {one_line(line)}" for line in lines)
        step.writer.add_text("samples", text, step.number)


@register_task(LanguageModelling)
class _LanguageModellingTask(TextTask):
    evaluation_cost = 1  # Its windows overlap by half, and it scores the whole vocabulary.

    def reader(self, records: Records, training: bool) -> InputReader:
        rows = max(1, self.batch_size(training) // self.context)
        each = {
            name: Windows(own, self.vocabulary, self.context, training)
            for name, own in by_problem(records).items()
        }
        self._sampled |= each
        source = each.get("") or Mixture(each, whole_batches=not training, key=None)
        return InputReader(source, batch_size=rows, transform=self._cut if training else None)

    def _cut(self, batch: Mapping[str, Tensor], context: BatchContext) -> dict[str, Tensor]:
        batch = _shift_by_epoch(batch, context)
        for start in self.vocabulary.prefix_ids[:1]:
            # A model that has a start token is lost without it, even in the middle of a line.
            batch["targets"][:, 0].masked_fill_(batch["tokens"][:, 0] != start, IGNORED)
            batch["tokens"][:, 0] = start
        return batch

    def sample_lines(self, model: nn.Module) -> list[str]:
        vocabulary, start = self.vocabulary, self.vocabulary.start_ids
        prompts = [row for one in self._sampled.values() for row in _line_starts(one, start)]
        options = DecodeOptions(temperature=1, top_p=0.9)
        found = self.generate(model, [[*start, *prompt] for prompt in prompts], options=options)
        return [vocabulary.decode(a + b) for a, b in zip(prompts, found, strict=True)]


def _line_starts(windows: Windows, start: tuple[int, ...]) -> list[list[int]]:
    width = min(_SAMPLED_TOKENS, len(windows.stream) - 1)
    ids = windows.stream.read(np.zeros(1, np.int64), width)[0][0]
    lines = np.split(ids, np.flatnonzero(ids == start[0])[1:])
    return [line[len(start) :][:_SAMPLE_PROMPT].tolist() for line in lines[:_SAMPLES]]


def _shift_by_epoch(batch: Mapping[str, Tensor], context: BatchContext) -> dict[str, Tensor]:
    """Cut each window out of one twice as long, so that every epoch cuts in other places."""
    length = batch["tokens"].shape[1] // 2
    shifts = (context.epochs.double() * _GOLDEN_RATIO % 1 * length).long()
    device = batch["tokens"].device
    shifts = shifts.to(device, non_blocking=device.type != "mps")  # MPS may read freed memory.
    columns = shifts[:, None] + torch.arange(length, device=device)
    return {**batch, **{name: batch[name].gather(1, columns) for name in ("tokens", "targets")}}


@register_task(TextToText)
class _TextToTextTask(TextTask):
    evaluation_cost = 3

    def reader(self, records: Records, training: bool) -> InputReader:
        self._sampled |= by_problem(records)
        source = Pairs(records, self.vocabulary)
        return InputReader(source, batch_tokens=self.batch_size(training), max_length=self.context)

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Metric]:
        metrics = super().loss(model, batch)
        return metrics if model.training else metrics | self._decoded_metrics(model, batch)

    def example_inputs(self, model: nn.Module, length: int | None) -> Batch:
        arrays = super().example_inputs(model, length)
        return arrays | made_up_source(arrays["tokens"], len(self.vocabulary), length)

    def sample_lines(self, model: nn.Module) -> list[str]:
        text, lines = self.vocabulary.decode, []
        for name, records in self._sampled.items():
            first_lines = itertools.islice(stored_rows(records, "inputs"), _SAMPLES)
            sources = [row[: self.context] for row in first_lines]
            starts = Pairs(records, self.vocabulary).batch(np.arange(len(sources)))["tokens"][:, :1]
            answers = self.generate(model, starts.tolist(), sources=sources)
            if name:
                lines.append(f"{name}:")
            for source, answer in zip(sources, answers, strict=True):
                lines += [f"input:  {text(source)}", f"output: {text(answer)}", ""]
        return lines

    def export_settings(self, model: nn.Module) -> dict[str, Any]:
        start = start_of(model, self.vocabulary.eos_id)
        return super().export_settings(model) | {"start_id": start}

    def decoder(self, model: nn.Module) -> Callable[[list[str]], list[str]]:
        # So that a server says at its start that it lacks the problem.
        start_of(model, self.vocabulary.eos_id)
        return super().decoder(model)

    def _decoded_metrics(self, model: nn.Module, batch: Any) -> dict[str, Mean | Bleu]:
        sources, targets = _unpadded(batch, "inputs"), _unpadded(batch, "targets")
        vocabulary = self.vocabulary
        starts = batch["tokens"][:, :1].tolist()
        # CTranslate2 is built for one problem at a time.
        with starting_from(model, starts[0][0] if starts else vocabulary.eos_id):
            found = self.generate(model, starts, sources=sources, options=self.options)
        answers = [vocabulary.decode(answer) for answer in found]
        references = [vocabulary.decode(target) for target in targets]
        if vocabulary.unk_id is not None:
            # Writing UNK where the vocabulary lacks the right word must earn nothing.
            unknown = vocabulary.tokens[vocabulary.unk_id]
            references = [line.replace(unknown, "\ufffd") for line in references]
        same = sum(map(str.__eq__, answers, references))
        return {"exact_match": Mean(same, len(answers)), **bleu(answers, references)}


def _unpadded(batch: Mapping[str, Tensor], name: str) -> list[list[int]]:
    rows, lengths = batch[name].tolist(), batch[f"{name}_length"].tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def search_in(task: Task, precision: Any, *, evaluating: bool = False) -> None:
    """Use this precision to search for text, or refuse it if no search would be made."""
    if not isinstance(task, _TextToTextTask if evaluating else TextTask):
        raise GlassrunError(
            f"{option('precision')} applies to a search for text, and a model of "
            f"{task.data.name!r} makes none{' in evaluation' * evaluating}. Leave it out."
        )
    task.options = DecodeOptions(precision=precision)
