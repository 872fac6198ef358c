"""The language model of transformers inside a program: what it reads, and which tokens it learns.

A loss may be fused, chunked or written by hand, so its labels are not read. Its gradient is. In a
real step, the last hidden state is set to zero and each token gets a random row in the output
layer. The gradient at a position then points along its target's row, and is as long as its weight.
"""

import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from glassrun._checks.lab import Lab, once
from glassrun._checks.report import NotRun

T = TypeVar("T")
UNTRAINED = -1
ANSWERER = re.compile(r"assistant|\bmodel\n|\bgpt\b|\bbot\b|\[/INST\]", re.IGNORECASE)  # In a chat
_ENOUGH_EXAMPLES, _MOST_STEPS, _MOST_PARTS = 32, 16, 8
_NARROWEST = 8  # Random rows of fewer numbers cannot be told apart.


@dataclass(repr=False)
class Example:
    """`targets[n]` is what the model learns to write after `ids[n]`. It has no masked padding."""

    ids: list[int]
    targets: list[int]
    row: int
    columns: list[int]

    @property
    def trained(self) -> list[int]:
        return [at for at, target in enumerate(self.targets) if target != UNTRAINED]

    @property
    def prompt(self) -> list[int]:
        """What comes before the first target."""
        return self.ids[: self.trained[0] + 1]


@dataclass(repr=False)
class Call:
    """One forward and backward pass. `weights` are those of its trained tokens in the loss."""

    examples: list[Example]
    weights: Tensor
    follows_backward: bool


class LanguageModel:
    """`model` writes text, and `decoder` is its stack of layers, without the output layer."""

    def __init__(self, lab: Lab) -> None:
        library = sys.modules.get("transformers")
        models = [
            one
            for one in lab.model.modules()
            if library and isinstance(one, library.PreTrainedModel) and one.can_generate()
        ]
        if not models or models[0].get_output_embeddings() is None:
            raise NotRun("the model is no language model of transformers")
        self._library: Any = library
        self._lab, self.model = lab, models[0]
        self.decoder, self.head = self.model.get_decoder(), self.model.get_output_embeddings()
        self.has_encoder: bool = self.model.config.is_encoder_decoder
        self._parts = min(lab.setup.accumulation, _MOST_PARTS)
        self.sources: list[list[int]] = []  # What the encoder read in `steps`

    @once
    def saved_tokenizer(self) -> Any:
        """The one that came with the model, or None."""
        with suppress(OSError, ValueError, TypeError):
            folder, auto = self.model.config.name_or_path, self._library.AutoTokenizer
            found = auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            if 2 * len(found) > len(self.head.weight):  # Without its files it has no tokens.
                return found
        return None

    @once
    def own_tokenizer(self) -> Any:
        """The program's, or else the model's, or None."""
        setup, kind = self._lab.setup, self._library.PreTrainedTokenizerBase
        given = (setup.tokenizer, getattr(setup.vocabulary, "tokenizer", None))
        found = (one for one in (*given, *self._lab.original.objects) if isinstance(one, kind))
        return next(found, None) or self.saved_tokenizer

    @property
    def tokenizer(self) -> Any:
        if self.own_tokenizer is None:
            raise NotRun("the program's tokenizer was not found")
        return self.own_tokenizer

    def special(self, role: str) -> set[int]:
        """The ids that anything gives for "bos", "eos" or "pad"."""
        owners = (self.own_tokenizer, self.model.config, self.model.generation_config)
        found = [getattr(one, f"{role}_token_id", None) for one in owners]
        if role == "eos":
            found += getattr(self._lab.setup.vocabulary, "stop_ids", ())
        ids = (one for own in found for one in (own if isinstance(own, list) else [own]))
        return {one for one in ids if one is not None and 0 <= one < len(self.head.weight)}

    def text(self, ids: list[int]) -> str:
        if self.own_tokenizer is None:
            return " ".join(map(str, ids))
        return str(self.own_tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @once
    def steps(self) -> list[list[Call]]:
        """The calls of the first few steps, each taken from the start."""
        found, code = [], _random_rows(self.head.weight)
        for number in range(min(_MOST_STEPS, len(self._lab.sample.batches) // self._parts or 1)):
            self._lab.reset()
            with self._reading(code) as calls:
                self._take_step(number, self._parts)
            if not calls:
                raise NotRun("no gradient reaches the language model's layers")
            found.append(calls)
            if sum(len(call.examples) for step in found for call in step) >= _ENOUGH_EXAMPLES:
                break
        return found

    @property
    def examples(self) -> list[Example]:
        return [one for step in self.steps for call in step for one in call.examples]

    @property
    def trained_examples(self) -> list[Example]:
        if not (found := [one for one in self.examples if one.trained]):
            raise NotRun("no token is trained")
        return found

    @property
    def prompted_examples(self) -> list[Example]:
        """Those that begin with a prompt that is not trained, if most do."""
        return most_of(self.trained_examples, lambda one: one.trained[0] > 1)

    @property
    def has_separate_texts(self) -> bool:
        """And not blocks of one length that were cut from a stream."""
        return len({(one.trained[0], one.trained[-1]) for one in self.trained_examples}) > 2

    @property
    def shift(self) -> int:
        """How far ahead of its position a target stands in the input."""
        for shift in (1, 2, 0, -1):
            same = [
                one.targets[at] == one.ids[at + shift]
                for one in self.trained_examples
                for at in one.trained
                if 0 <= at + shift < len(one.ids)
            ]
            if len(same) >= 8 and sum(same) > (0.5 if shift == 1 else 0.98) * len(same):
                return shift
        raise NotRun("the targets are not the input's tokens")

    def hidden_states(self, step: int, change: Callable[[Tensor], Tensor]) -> Tensor:
        """Of a step's first call, with its tokens changed."""
        found: list[Tensor] = []

        def before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if args:
                return (change(args[0]), *args[1:]), kwargs
            return args, kwargs | {"input_ids": change(kwargs["input_ids"])}

        def after(module: nn.Module, args: Any, output: Any) -> None:
            found.append(output[0].detach().float())

        self._lab.reset()
        with (
            self.decoder.register_forward_pre_hook(before, with_kwargs=True),
            self.decoder.register_forward_hook(after),
        ):
            torch.manual_seed(0)
            self._take_step(step, 1)
        return found[0]

    def _take_step(self, number: int, count: int) -> None:
        """On the first `count` of its batches, where it takes several."""
        some = self._lab.sample.batches[number * self._parts :][:count]
        parts = tuple(map(self._lab.as_batch, some))
        self._lab.program.step(parts[0]._replace(per_process=parts if self._parts > 1 else ()))

    @contextmanager
    def _reading(self, code: Tensor) -> Iterator[list[Call]]:
        calls: list[Call] = []
        failures: list[NotRun] = []

        def blanked(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            given, follows_backward = _arguments(module, args, kwargs), bool(calls)
            if not torch.is_grad_enabled() or given.get("input_ids") is None:
                return None

            def note(gradient: Tensor) -> None:
                try:
                    targets, weights = _targets(gradient, given["input_ids"], code)
                except NotRun as reason:  # It must not pass through the user's loop.
                    failures.append(reason)
                else:
                    calls.append(Call(_examples(given, targets), weights, follows_backward))

            blank = (output[0] - output[0].detach()).requires_grad_()
            blank.register_hook(note)
            if isinstance(output, tuple):
                return blank, *output[1:]
            output["last_hidden_state"] = blank
            return output

        def note_source(module: nn.Module, args: Any, kwargs: Any) -> None:
            if (ids := _arguments(module, args, kwargs).get("input_ids")) is not None:
                self.sources += ids.tolist()

        with ExitStack() as undo:
            undo.enter_context(_with_rows(self.head, code))
            undo.enter_context(self.decoder.register_forward_hook(blanked, with_kwargs=True))
            if self.has_encoder:
                encoder = self.model.get_encoder()
                undo.enter_context(encoder.register_forward_pre_hook(note_source, with_kwargs=True))
            yield calls
        if failures:
            raise failures[0]


def _find(lab: Lab) -> LanguageModel:
    return LanguageModel(lab)


def language_model(lab: Lab) -> LanguageModel:
    """Several checks share it."""
    return once(_find).__get__(lab)


def most_of(examples: Sequence[T], holds: Callable[[T], Any]) -> list[T]:
    """Those of which it holds, if they are more than half."""
    found = list(filter(holds, examples))
    return found if 2 * len(found) > len(examples) else []


def _arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs


def _random_rows(weight: Tensor) -> Tensor:
    """Rows of length 1 around zero. The layer's own may be alike, as new tokens' are."""
    if not weight.is_floating_point() or weight.shape[-1] < _NARROWEST:
        raise NotRun("the output layer is quantised, or too narrow")
    code = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    code -= code.mean(0)
    return code.div_(code.norm(dim=1, keepdim=True)).to(weight.device)


@contextmanager
def _with_rows(head: Any, code: Tensor) -> Iterator[None]:
    """And with no bias."""
    own = {one: one.data for one in head.parameters() if one.shape in (code.shape, code.shape[:1])}
    try:
        for one in own:
            one.data = code.to(one.dtype) if one.ndim == 2 else torch.zeros_like(one)
        yield
    finally:
        for one, data in own.items():
            one.data = data


@torch.no_grad()
def _targets(gradient: Tensor, ids: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's target, and the weights of those that have one."""
    gradient = gradient.float()
    lengths = gradient.norm(dim=-1)
    is_trained = lengths != 0
    directions = -functional.normalize(gradient[is_trained], dim=-1, eps=1e-30)
    best = [(part @ code.T).max(1) for part in directions.split(256)]
    is_clear = torch.cat([one.values for one in best]) > 0.9
    if is_clear.sum() < 0.7 * len(is_clear):
        raise NotRun("the loss is no cross-entropy of tokens")
    # An adapter may hold the rows of a few tokens apart from the others.
    found = torch.cat([one.indices for one in best]).where(is_clear, ids.roll(-1, 1)[is_trained])
    targets = torch.full_like(ids, UNTRAINED, dtype=torch.int64)
    return targets.masked_scatter(is_trained, found), lengths[is_trained][is_clear].cpu()


def _examples(given: dict[str, Any], targets: Tensor) -> list[Example]:
    """One begins wherever the positions do. Some that only fill a row are left out."""
    ids, mask, positions = (given.get(k) for k in ("input_ids", "attention_mask", "position_ids"))
    assert ids is not None
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if torch.is_tensor(mask) and mask.shape == ids.shape:
        is_real = (mask != 0) | (targets != UNTRAINED)
    numbers = torch.zeros_like(ids)
    if torch.is_tensor(positions) and positions.ndim == 2:
        numbers = (positions.expand_as(ids) == 0).cumsum(1)
    found = []
    for row, (tokens, wanted) in enumerate(zip(ids.tolist(), targets.tolist(), strict=True)):
        real = is_real[row].nonzero()[:, 0].tolist()
        for _, group in itertools.groupby(real, numbers[row].tolist().__getitem__):
            columns = list(group)
            one = Example([tokens[n] for n in columns], [wanted[n] for n in columns], row, columns)
            if one.trained or len(set(one.ids)) > 1:
                found.append(one)
    return found
