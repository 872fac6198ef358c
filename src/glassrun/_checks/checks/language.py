"""Tuning a language model: its end and start, the answers' mask, packing and new tokens."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from glassrun._checks.lab import Lab
from glassrun._checks.language_model import (
    ANSWERER,
    UNTRAINED,
    Example,
    LanguageModel,
    language_model,
    most_of,
)
from glassrun._checks.registry import finds, listed
from glassrun._checks.report import NotRun

_FEWEST = 6  # Of the examples that it takes to tell a habit of the data from chance
_LABEL = re.compile(r"\b[A-Z]\w*:|<\|?\w+\|?>|\[/INST\]")  # Such as "Answer:"


def _is_constant(values: Sequence[int]) -> bool:
    return Counter(values).most_common(1)[0][1] >= 0.8 * len(values)


@finds("empty-answers", unless=["failing-step"])
def empty_answers(lab: Lab) -> str | None:
    model = language_model(lab)
    examples = model.examples
    empty = [one for one in examples if not one.trained]
    if 3 * len(empty) <= len(examples):
        return None
    return (
        f"The answer mask is empty: {len(empty)} of {len(examples)} examples have no token that "
        f"counts in the loss, so they teach nothing. One has {len(empty[0].ids)} tokens, and ends "
        f"in {model.text(empty[0].ids[-12:])!r}. Either the answers are truncated away, so raise "
        "the maximum length, or the marker of an answer is never found among the tokens, and "
        "every label is -100."
    )


@finds("answer-mask", unless=["label-shift"])
def answer_mask(lab: Lab) -> str | None:
    model = language_model(lab)
    examples = model.trained_examples
    if model.has_encoder or len(examples) < _FEWEST:
        raise NotRun("there are too few examples with a prompt and an answer in one row")

    def untrained_end(one: Example) -> list[int]:
        return one.ids[one.trained[-1] + 2 :]

    inverted = most_of(examples, lambda one: not one.trained[0] and len({*untrained_end(one)}) > 3)
    if inverted and len({tuple(untrained_end(one)[:8]) for one in inverted}) > 1:
        return (
            f"The answer mask is misplaced: {len(inverted)} of {len(examples)} examples train "
            "their prompt and not the text at their end, such as "
            f"{model.text(untrained_end(inverted[0])[:12])!r}. The mask seems to be inverted: "
            "the labels should be -100 for the prompt, and the tokens for the answer."
        )
    asked = model.prompted_examples
    if len(asked) < _FEWEST or not _share_a_label(model, asked):
        return None
    edges = [one.prompt[-1] for one in asked], [one.targets[one.trained[0]] for one in asked]
    within = most_of(asked, lambda one: model.tokenizer.decode(one.prompt[-2:])[-1:].isalnum())
    if any(map(_is_constant, edges)) or not within:
        return None
    one, count = within[0], len(within[0].prompt)
    shown = f"{model.text(one.ids[:count][-16:])}[[{model.text(one.ids[count : count + 8])}"
    return (
        f"The answer mask is misplaced: in {len(within)} of {len(asked)} examples the trained "
        f"tokens begin in the middle of the text, as after the brackets in {shown!r}. An answer's "
        "first tokens are then never learnt, or a part of the prompt is. Count the prompt's tokens "
        "in the very ids that the model gets, with any start token and padding on the left, and "
        "leave the space before an answer out of the prompt."
    )


def _share_a_label(model: LanguageModel, examples: Sequence[Example]) -> bool:
    """Whether something parts prompts from answers. Plain texts may be split anywhere."""
    texts = [model.tokenizer.decode(one.ids[: one.trained[-1]]) for one in examples]
    places: dict[str, list[int]] = {}
    for text in texts:
        for label, at in {found[0]: found.start() for found in _LABEL.finditer(text)}.items():
            places.setdefault(label, []).append(at)
    return any(len(at) >= 0.9 * len(texts) and len(set(at)) > 1 for at in places.values())


@finds("untrained-end", unless=["label-shift", "answer-mask"])
def untrained_end(lab: Lab) -> str | None:
    model = language_model(lab)
    examples, stops = model.trained_examples, model.special("eos")
    if not stops:
        raise NotRun("the model has no end token")
    markers = set(getattr(model.own_tokenizer, "added_tokens_decoder", ()))
    # A template may end its answers with another marker, which `generate` can be told to stop at.
    if any(stops & {*one.targets} for one in examples) or most_of(
        examples, lambda one: markers & {one.targets[at] for at in one.trained[-2:]}
    ):
        return None
    if all(len(one.trained) == 1 for one in examples):  # It classifies.
        return None
    masked = most_of(examples, lambda one: stops & {*one.ids[one.trained[0] + 1 :]})
    if not (masked or (model.own_tokenizer and model.has_separate_texts)):
        return None
    end = min(stops & {*masked[0].ids[1:]} if masked else stops & model.special("pad") or stops)
    if masked and end in model.special("pad"):
        cause = (
            "It is also the padding token, so whatever masks padding masks it too. Give padding a "
            "token of its own, or mask the labels by the attention mask."
        )
    elif masked:
        cause = "It is in the input, but its label is masked. Let the mask end after it."
    else:
        cause = "Add it to each answer, and see that neither truncation nor a mask drops it."
    return (
        f"The end token {model.text([end])!r} (EOS) is never trained: it is no target in any of "
        f"{len(examples)} examples, so the model will not learn to stop. {cause}"
    )


@finds("doubled-start")
def doubled_start(lab: Lab) -> str | None:
    model = language_model(lab)
    texts = [one.ids for one in model.examples]
    texts, starts = model.sources if model.has_encoder else texts, model.special("bos")
    # More than two are padding on the left.
    doubled = most_of(texts, lambda ids: [one in starts for one in ids[:3]] == [True, True, False])
    if not doubled:
        return None
    return (
        f"The start token {model.text(doubled[0][:1])!r} (BOS) is doubled: {len(doubled)} of "
        f"{len(texts)} examples begin with it twice, as in {model.text(doubled[0][:8])!r}. The "
        "text already holds it, as a chat template writes it, and the tokenizer adds another. "
        "Tokenise such text with add_special_tokens=False."
    )


def _neighbours(model: LanguageModel) -> Iterator[tuple[int, int, list[int], list[int]]]:
    """Two examples in a row of a step's first call: the step, the row, and the columns of each."""
    for number, (call, *_) in enumerate(model.steps):
        for one, other in itertools.pairwise(call.examples):
            if one.row == other.row and other.trained:
                yield number, one.row, one.columns, other.columns
        for one in call.examples:
            if at := _second_start(model, one):
                yield number, one.row, one.columns[:at], one.columns[at:]


def _second_start(model: LanguageModel, one: Example) -> int | None:
    """Where another example follows without a word to the model. Plain text does so by custom."""
    if model.own_tokenizer is None or not one.trained:
        return None
    stops, starts, text = model.special("eos"), model.special("bos"), model.text(one.ids)
    for at in range(2, one.trained[-1]):
        if one.ids[at - 1] not in stops or one.ids[at] in stops:
            continue
        if ANSWERER.search(text):  # A chat's turns end alike, but it opens only once.
            is_opening = re.match(r"\W*(\w+\W+)?system", model.text(one.ids[at : at + 12]), re.I)
            if is_opening or (one.ids[at] in starts and "[/INST]" not in text and _opens(model)):
                return at
        elif one.targets[at : at + 2] == [UNTRAINED] * 2:
            return at
    return None


def _opens(model: LanguageModel) -> bool:
    """Whether the start token comes once in a chat, and not in each turn."""
    start = model.tokenizer.bos_token
    if not (start and model.tokenizer.chat_template):
        return False
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    return bool(model.tokenizer.apply_chat_template(turns, tokenize=False).count(start) <= 1)


@finds("packing-leak", unless=["row-leak", "future-leak"])
def packing_leak(lab: Lab) -> str | None:
    model = language_model(lab)
    if model.has_encoder or not (found := next(_neighbours(model), None)):
        raise NotRun("no examples are packed into one row")
    number, row, first, second = found

    def reversed_first(ids: Tensor) -> Tensor:
        """Its ends stay, in case the program tells examples apart by them."""
        ids, inner = ids.clone(), first[1:-1]
        if row < len(ids) and second[-1] < ids.size(1):
            ids[row, inner] = ids[row, inner[::-1]]
        return ids

    before, again, after = (
        model.hidden_states(number, change)[row, second]
        for change in (torch.clone, torch.clone, reversed_first)
    )
    noise, change = (
        float(((one - before).norm(dim=1) / before.norm(dim=1)).max()) for one in (again, after)
    )
    # Experts and split sums round otherwise when their other tokens change.
    if not change > 10 * noise + (2e-2 if lab.has_halves or lab.has_autocast else 1e-4):
        return None
    return (
        "Packed examples see each other: changing the tokens of one example changed the hidden "
        f"states of the next one in its row by up to {change:.1%}. The model learns from a context "
        "that it will never have. Give position_ids that start again with each example, no "
        "attention_mask and use_cache=False, or a block-diagonal mask. Recurrent and "
        "convolutional layers need a row for each example."
    )


@finds("accumulated-loss", unless=["split-batch"])
def accumulated_loss(lab: Lab) -> str | None:
    model = language_model(lab)
    steps = [
        [call.weights for call in step if len(call.weights)]
        for step in model.steps
        if len(step) > 1
        and all(call.follows_backward for call in step[1:])
        and [one.ids for one in step[0].examples] != [one.ids for one in step[1].examples]
    ]
    if not steps:
        raise NotRun("a step has no micro-batches")
    for parts in (one for one in steps if len(one) > 1):
        weights, counts = [float(one.median()) for one in parts], list(map(len, parts))
        if any(one.quantile(0.9) > 1.1 * one.quantile(0.1) for one in parts):
            raise NotRun("the loss gives tokens weights of their own")
        shares = [weight * count for weight, count in zip(weights, counts, strict=True)]
        is_summed = all(math.isclose(one, 1, rel_tol=0.05) for one in shares)
        is_uneven = max(weights) > 1.1 * min(weights) and max(shares) < 1.05 * min(shares)
        if is_summed or is_uneven:
            effect = (
                f"and the means are added up, so the gradient is {len(parts)} times too large"
                if is_summed
                else f"so a token in one counts {max(weights) / min(weights):.2g} times as much "
                "as a token in another"
            )
            return (
                f"The loss changes with gradient accumulation: a step's micro-batches, of {counts} "
                f"trained tokens, each take their own mean, {effect}. Sum the tokens' losses, and "
                "divide by their number in the whole step. In Hugging Face's Trainer that is "
                "num_items_in_batch, which a compute_loss of your own must use."
            )
    return None


@finds("frozen-tokens")
def frozen_tokens(lab: Lab) -> str | None:
    model = language_model(lab)
    examples, embedding = model.trained_examples, model.model.get_input_embeddings()
    if not lab.knows_optimizer:
        raise NotRun("no optimizer was given")
    read = {token for one in examples for token in one.ids[: one.trained[-1] + 1]}
    wanted = {token for one in examples for token in one.targets}
    read |= {token for ids in model.sources for token in ids}
    lab.reset()
    optimized = [weight for weight in lab.optimized if weight.requires_grad]

    def is_frozen(output: Tensor) -> bool:
        if not output.requires_grad:
            return True
        gradients = torch.autograd.grad(output.sum(), optimized, allow_unused=True)
        return not any(one is not None and one.any() for one in gradients)

    new, hidden = _new_tokens(model, embedding.weight), torch.ones_like(model.head.weight[:1])
    layers: list[tuple[str, set[int], Callable[[int], Tensor]]] = [
        ("input", read, lambda token: embedding(torch.tensor([[token]], device=hidden.device))),
        ("output", wanted, lambda token: model.head(hidden)[0, token]),
    ]
    # A tied row learns through the output layer, even if it is the padding's.
    is_shared = embedding.weight is model.head.weight and any(
        weight is embedding.weight for weight in optimized
    )
    for side, used, output_of in () if is_shared else layers:
        if frozen := [token for token in sorted(new & used)[:8] if is_frozen(output_of(token))]:
            names = listed([model.text([token]) or str(token) for token in frozen])
            return (
                f"New tokens have frozen embeddings: the data uses {names}, which the model was "
                f"not pretrained with, and no weight that trains can change their {side} "
                "embeddings. They keep their initial values. With LoRA, name them in "
                "trainable_token_indices, or put the embeddings and the output layer in "
                "modules_to_save."
            )
    return None


@torch.no_grad()
def _new_tokens(model: LanguageModel, rows: Tensor) -> set[int]:
    """Added since the model was saved, or still at the mean or the zero that they were given."""
    added = [token for token in model.tokenizer.added_tokens_decoder if token < len(rows)]
    known = len(model.saved_tokenizer or rows)
    mean, own = rows.mean(0, dtype=torch.float32), rows[added].float()
    usual = (rows[:: len(rows) // 1000 + 1].float() - mean).norm(dim=1).median()
    is_blank = torch.minimum(own.norm(dim=1), (own - mean).norm(dim=1)) < 0.01 * usual
    found = {*itertools.compress(added, is_blank.tolist()), *range(known, len(rows))}
    return found - (model.special("pad") - model.special("eos"))
