"""Scores what a model of chats writes against the answers that the data has."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from glassrun._data.chats.kind import FEATURES, record_of
from glassrun._data.chats.layouts import Chat, named, read_chats
from glassrun._data.chats.template import with_calls_as_text
from glassrun._serving.writers import Writer
from glassrun._tasks.chats import ChatTask
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.text_metrics import answer_scores
from glassrun._util.errors import GlassrunError, log, warn
from glassrun.records import Records, RecordWriter


def scores_of(writer: Writer, chats: Iterable[Chat], options: DecodeOptions) -> dict[str, float]:
    """Each chat ends with a reference. All those for one prompt count together, for one answer."""
    prompts, references = {}, dict[str, list[str]]()
    for chat in chats:
        prompt = writer.of_messages(*chat.prompt())
        prompts[str(prompt)] = prompt
        reference = with_calls_as_text(chat.messages[-1])["content"]
        references.setdefault(str(prompt), []).append(reference)
    if options.max_new_tokens is None:
        # An answer that never stops would cost more time than all the others.
        texts = (text for own in references.values() for text in own)
        longest = max(map(len, writer.vocabulary.encode_lines(texts)))
        options = dataclasses.replace(options, max_new_tokens=2 * longest + 64)
    log.info(f"Answering {len(prompts):,} prompts.")
    found = list(writer.write([*prompts.values()], options))
    scores = answer_scores([one.text for one in found], [*references.values()])
    return scores | {"stopped": fmean(one.has_stopped for one in found), "prompts": len(found)}


def records_of(source: Path, task: ChatTask, path: Path) -> Records:
    """A file of chats as datagen would store it, written to `path`."""
    left_out = []
    with RecordWriter(path, features=FEATURES) as writer:
        for row in read_chats(source, task.data.columns):
            with named(row.place):
                if not row.chat.answers():
                    raise GlassrunError("it has no answer to compare with. Use `glassrun predict`.")
                examples, too_long = task.template.examples(row.chat, task.context)
            for example in examples:
                writer.write(record_of(example, row.number))
            left_out += [row.place] * len(too_long)
    if left_out:
        warn(
            f"{len(left_out):,} answer(s) end past the run's max_length of {task.context:,} "
            f"tokens, and are left out. First: {left_out[0]}."
        )
    if not len(records := Records(path, FEATURES)):
        raise GlassrunError(f"{source} has no example to score.")
    return records
