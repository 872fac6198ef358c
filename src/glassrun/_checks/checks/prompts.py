"""A prompt that has other tokens in training than it will have in generation."""

import itertools
from collections.abc import Sequence
from typing import Any

from glassrun._checks.lab import Lab
from glassrun._checks.language_model import (
    ANSWERER,
    Example,
    LanguageModel,
    language_model,
    most_of,
)
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun


@finds("prompt-tokens", unless=["label-shift", "doubled-start", "answer-mask"])
def prompt_tokens(lab: Lab) -> str | None:
    model = language_model(lab)
    tokenizer = model.tokenizer
    examples = [one for one in model.trained_examples if max(one.ids) < len(tokenizer)]
    if model.has_encoder or not model.has_separate_texts:
        raise NotRun("the data has no prompts for the model to continue")
    finders = (_other_header, _missing_start, _other_pieces)
    if not (what := next(filter(None, (find(model, examples) for find in finders)), None)):
        return None
    return (
        f"A prompt is tokenised differently in training and in generation: {what} The model will "
        "be prompted with tokens that it never trained on. Make the prompt's ids with the very "
        "call that will make them later, such as apply_chat_template with add_generation_prompt."
    )


def _prompted(tokenizer: Any, question: str, **options: Any) -> list[int]:
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, **options
    )
    return tokenizer.encode(text, add_special_tokens=False)  # type: ignore[no-any-return]


def _header(tokenizer: Any, **options: Any) -> list[int]:
    """What the template puts between a question and its answer."""
    ends = [_prompted(tokenizer, one, **options)[::-1] for one in ("Say why", "Add 1")]
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))
    return [one for one, _ in shared][::-1]


def _templated(model: LanguageModel, examples: Sequence[Example]) -> list[Example]:
    """Those that follow the tokenizer's template up to an answer's role, but for white space."""
    if not model.tokenizer.chat_template:
        return []
    header = "".join(model.text(_header(model.tokenizer)).split())
    stem = header[: role.end()] if (role := ANSWERER.search(header)) else header
    if len(stem) < 4:
        return []
    return most_of(examples, lambda one: stem in "".join(model.text(one.ids).split()))


def _other_header(model: LanguageModel, examples: Sequence[Example]) -> str | None:
    if not (templated := _templated(model, examples)):
        return None
    # Its first token may join the question's last. A reasoning model is prompted in two ways.
    headers = [_header(model.tokenizer, enable_thinking=one)[1:] for one in (True, False)]
    headers.append(usual := _header(model.tokenizer)[1:])

    def lacks_header(one: Example) -> bool:
        starts = range(len(one.ids))
        return not any(one.ids[at : at + len(own)] == own for own in headers for at in starts)

    if not (lacking := most_of(templated, lacks_header)):
        return None
    return (
        f"the chat template ends a prompt with the tokens {_pieces(model, usual)}, and "
        f"{len(lacking)} of {len(examples)} examples do not hold them. One ends in "
        f"{_pieces(model, lacking[0].ids[-24:])}."
    )


def _missing_start(model: LanguageModel, examples: Sequence[Example]) -> str | None:
    tokenizer, start = model.tokenizer, model.tokenizer.bos_token_id
    later = _prompted(tokenizer, "a") if _templated(model, examples) else tokenizer.encode("a")
    if later[0] != start or not (bare := most_of(examples, lambda one: start not in one.ids)):
        return None
    return (
        f"the tokenizer begins a prompt with the start token {tokenizer.bos_token!r}, and "
        f"{len(bare)} of {len(examples)} examples lack it."
    )


def _other_pieces(model: LanguageModel, examples: Sequence[Example]) -> str | None:
    def again(ids: list[int]) -> list[int]:
        return model.tokenizer.encode(model.text(ids), add_special_tokens=False)  # type: ignore[no-any-return]

    def differs(ids: list[int]) -> bool:
        """Some tokenizers do not give a text back as it was, most often after a marker."""
        ways = (ids, ids[1:]) if ids[0] in model.special("bos") else (ids,)
        is_kept = all(model.text(again(one)) == model.text(one) for one in ways)
        return is_kept and "\ufffd" not in model.text(ids) and all(again(w) != w for w in ways)

    prompts = [one.prompt for one in model.prompted_examples if max(one.ids) < len(model.tokenizer)]
    if not (other := most_of(prompts, differs)):
        return None
    ids, later = other[0], again(other[0])
    at = next((n for n, pair in enumerate(zip(ids, later, strict=False)) if len({*pair}) > 1), 0)
    shown = slice(max(0, at - 2), at + 4)
    return (
        f"{len(other)} of {len(prompts)} prompts seem to be joined from parts that were tokenised "
        f"apart. One has {_pieces(model, ids[shown])}, where its whole text gives "
        f"{_pieces(model, later[shown])}."
    )


def _pieces(model: LanguageModel, ids: list[int]) -> list[str]:
    return [model.text([one]) for one in ids]
