"""The layouts that chats come in, all read as OpenAI's messages."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from glassrun._data.tables.cells import Cells, Dialect
from glassrun._util.errors import GlassrunError, option

Message = dict[str, Any]
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_LAYOUTS = ({"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"})


class Chat(NamedTuple):
    """Each message's `content` is a string. An answer with a `weight` of 0 is not trained on."""

    messages: list[Message]
    tools: list[Any] | None = None

    def answers(self) -> list[int]:
        """The places of the messages to train on."""
        return [
            place
            for place, one in enumerate(self.messages)
            if one["role"] == "assistant" and one.get("weight") != 0
            if any(earlier["role"] != "assistant" for earlier in self.messages[:place])
        ]

    def before(self, place: int) -> "Chat":
        return Chat(self.messages[:place], self.tools)

    def prompt(self) -> "Chat":
        """Without its last message, if that is an answer."""
        return self.before(-1) if self.messages[-1]["role"] == "assistant" else self


class Row(NamedTuple):
    place: str  # Such as "chats.jsonl, line 7"
    number: int
    chat: Chat


def has_chat_layout(names: Any) -> bool:
    given = {str(name).strip().lower() for name in names}
    return any(layout <= given for layout in _LAYOUTS)


def read_chats(
    path: Path,
    columns: Sequence[str] = (),
    dialect: Dialect | None = None,
    faults: list[str] | None = None,
) -> Iterator[Row]:
    """From any table. A row may lack its answer. With `faults`, a bad row is noted there."""
    cells = Cells(path, dialect or Dialect(prose=True))
    for number, row in cells.objects():
        place = f"{path}, {cells.counted_in} {number}"
        chat = None
        with named(place, faults):
            chat = chat_of(row, columns)
        if chat:
            yield Row(place, number, chat)


@contextmanager
def named(place: str, faults: list[str] | None = None) -> Iterator[None]:
    try:
        yield
    except GlassrunError as error:
        if faults is None:
            raise GlassrunError(f"{place}: {error}") from None
        faults.append(f"{place}: {error}")


def chat_of(row: Any, columns: Sequence[str] = ()) -> Chat:
    """`columns` are those of the prompt and of the answer, where the row has no usual layout."""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise GlassrunError(f"{row!r:.40} is no JSON object.")
    fields = {str(k).strip().lower(): v for k, v in row.items() if v is not None and v != ""}
    if columns and columns[0].lower() in fields:
        prompt, answer = (fields.get(name.lower()) for name in columns)
        messages = _pair(prompt, answer)
    elif turns := fields.get("messages") or fields.get("conversations"):
        messages = _messages(_parsed(turns))
    elif "prompt" in fields:
        messages = _pair(fields["prompt"], fields.get("completion"))
    elif "instruction" in fields or {"input", "output"} <= fields.keys():
        parts = (_text(fields.get(name)) for name in ("instruction", "input"))
        messages = _history(fields) + _pair("\n\n".join(filter(None, parts)), fields.get("output"))
    else:
        wanted = (
            f"{columns[0]!r}."
            if columns
            else "'messages', 'conversations', 'prompt' or 'instruction'. Rename the columns, or "
            f"name them to fit with {option('prompt')} and {option('answer')}."
        )
        filled = ", ".join(map(repr, [*fields][:20])) or "no column"
        raise GlassrunError(f"it has text in {filled}, and none in {wanted}")
    if "system" in fields and messages[0]["role"] != "system" and "system" not in columns:
        messages.insert(0, {"role": "system", "content": _text(fields["system"])})
    tools = _parsed(fields.get("tools", []))
    if not isinstance(tools, list):
        raise GlassrunError(f"'tools' must be a list, and is {tools!r:.40}.")
    return Chat(messages, tools or None)


def _pair(prompt: Any, answer: Any) -> list[Message]:
    """Either may be a list of messages, and then only those of the answer are trained on."""
    if isinstance(prompt, list):
        given = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _messages(prompt)]
    else:
        given = [{"role": "user", "content": _text(prompt)}]
    if answer is None:
        return given
    if isinstance(answer, list):
        return given + _messages(answer)
    return [*given, {"role": "assistant", "content": _text(answer)}]


def _history(fields: Mapping[str, Any]) -> list[Message]:
    """Alpaca's earlier turns."""
    pairs = _parsed(fields.get("history", []))
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise GlassrunError(f"'history' must list [prompt, answer] pairs, and is {pairs!r:.40}.")
    return [message for pair in pairs for message in _pair(*pair)]


def _messages(turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and turns):
        raise GlassrunError(f"expected a list of messages, and found {turns!r:.60}.")
    messages = []
    for number, turn in enumerate(turns, 1):
        with named(f"message {number}"):
            messages.append(_message(turn))
    return messages


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise GlassrunError(f"it needs a role and a content, and is {turn!r:.60}.")
    rest = {name: value for name, value in turn.items() if value is not None}
    role, content = rest.pop("role", rest.pop("from", None)), rest.pop("value", None)
    role, content = str(role).strip().lower(), rest.pop("content", content)
    if role not in _ROLE_OF:
        raise GlassrunError(f"its role is {role!r:.40}, and must be {', '.join(_ROLES)}.")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if role == "function_call":
        calls, content = content, None
    if calls:
        calls = _parsed(calls)
        rest["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif content is None:
        given = (repr(name) for name, value in turn.items() if value is not None)
        raise GlassrunError(f"it has no content, only {', '.join(given)}.")
    return {"role": _ROLE_OF[role], "content": _text(content), **rest}


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's arguments are JSON in a string, and templates expect them parsed."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise GlassrunError(f"a tool call needs a name and arguments, and is {call!r:.60}.")
    parsed = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": parsed}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_part, content))
    if isinstance(content, Mapping | bool):
        return json.dumps(content, ensure_ascii=False, default=str)
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    return "" if content is None else str(content).encode(errors="replace").decode()


def _part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        found = part.get("type", part) if isinstance(part, Mapping) else part
        raise GlassrunError(f"it has a part that is {found!r:.40}, and only text can be read.")
    return _text(text)


def _parsed(value: Any) -> Any:
    """A cell of a table holds a list as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise GlassrunError(f"{value!r:.40} is damaged JSON: {error}.") from None
