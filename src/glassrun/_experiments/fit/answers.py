"""What `fit` says at its end of a model that answers: what changed, and what it was taught."""

import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from glassrun._experiments.problems import evaluator_of
from glassrun._experiments.recipe import recipe_task
from glassrun._runs.building import construct
from glassrun._runs.run import Run
from glassrun._tasks.chats import ChatTask
from glassrun._torch.seeding import globals_preserved
from glassrun._util.errors import warn
from glassrun._util.terminal import printable

_MOST_LETTERS = 300


def before_and_after(
    run: Run, results: Mapping[str, Mapping[str, Any]], device: torch.device
) -> list[str]:
    """`results` are the tuned model's, by split."""
    recipe, records = run.recipe(), run.records("eval")
    task = recipe_task(recipe)
    assert isinstance(task, ChatTask)
    chats = task.sample_chats(records)

    def untuned() -> nn.Module:
        with globals_preserved():
            return construct(recipe.build, recipe.hparams.seed)

    last = results["eval"]
    batches = run.config["options"].get("eval_steps") if last.get("partial") else None
    # One model at a time, since two may not fit.
    model = untuned().to(device)
    first = evaluator_of(recipe, records, batches).run(model)
    before = task.sample_answers(model, chats)
    del model
    after = task.sample_answers(run.load().to(device), chats)

    if last["loss"] is None or last["loss"] >= first["loss"]:
        warn("Tuning has not lowered the validation loss. Check the example that is shown.")
    lines = ["", f"Validation loss: {first['loss']:.4g} before, {_loss(last, 'after')}"]
    if "test" in results:
        lines.append(f"Test loss: {_loss(results['test'], 'after')}")
    for chat, old, new in zip(chats, before, after, strict=True):
        prompt, wanted = (one["content"] for one in chat.messages[-2:])
        shown = {"prompt": prompt, "wanted": wanted, "before": old, "after": new}
        lines += ["", *(f"  {name + ':':8}{_short(text)}" for name, text in shown.items())]
    heading = "A training example, with its trained tokens in [[ ]]:"
    marked = textwrap.indent(_marked(run, task), "  ").split("\n")
    return list(map(printable, [*lines, "", heading, *marked]))


def _loss(results: Mapping[str, Any], when: str) -> str:
    loss = "not finite" if results["loss"] is None else f"{results['loss']:.4g}"
    return f"{loss} {when} ({results['examples']:,} examples)."


def _marked(run: Run, task: ChatTask) -> str:
    """From the stored ids, as the model was given them."""
    record, pieces = run.records("train")[0], []
    pairs = zip(record["tokens"].tolist(), record["trained"].tolist(), strict=True)
    for trained, run_of_pairs in itertools.groupby(pairs, lambda pair: pair[1]):
        text = task.template.vocabulary.tokenizer.decode([one for one, _ in run_of_pairs])
        if len(text) > 2 * _MOST_LETTERS:
            text = f"{text[:_MOST_LETTERS]} ... {text[-_MOST_LETTERS:]}"
        pieces.append(f"[[{text}]]" if trained else text)
    return "".join(pieces).rstrip()


def _short(text: str) -> str:
    text = " ".join(text.split()) or "(nothing)"
    return f"{text[:_MOST_LETTERS]}..." if len(text) > _MOST_LETTERS else text
