"""The kind of problem in which a model answers messages, and how its examples are stored."""

import json
from dataclasses import dataclass
from typing import Any

from glassrun._data.chats.layouts import Chat
from glassrun._data.chats.template import Example
from glassrun._data.kinds import Kind
from glassrun.records import Feature

FEATURES = {
    "tokens": Feature("int64", (None,)),
    "trained": Feature("int64", (None,)),
    "chat": Feature("string"),
    "line": Feature("int64"),
}


@dataclass(frozen=True)
class Chats(Kind):
    """Write the assistant's turns of a conversation. The problem `chats` makes such data.

    The loss counts those of an example's `tokens` that are marked as `trained`. No example has
    more than `max_length`. For an encoder-decoder, `start_id` is the decoder's first token, the
    encoder reads the tokens that are not trained, and `max_length` holds for each of the two.
    """

    max_length: int
    start_id: int | None = None

    def feature_names(self) -> tuple[str, ...]:
        return tuple(FEATURES)


def record_of(example: Example, line: int) -> dict[str, Any]:
    chat = json.dumps(example.chat._asdict(), default=str)
    trained = list(map(int, example.trained))
    return {"tokens": example.ids, "trained": trained, "chat": chat, "line": line}


def stored_chat(text: str) -> Chat:
    """It ends with its answer."""
    return Chat(**json.loads(text))
