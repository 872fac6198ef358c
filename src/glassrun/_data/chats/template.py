"""From messages to token ids, by the model's own template: the same way to train and to answer."""

import functools
import itertools
import json
from collections.abc import Iterable
from typing import NamedTuple

import jinja2

from glassrun._data.chats.layouts import Chat, Message
from glassrun._data.text.vocabulary import PretrainedVocabulary, added_around
from glassrun._util.errors import GlassrunError

# An answer begins on a new line, so that no token spans both it and its prompt.
_PLAIN = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant:\\n' + message.content + END + '\\n' }}
    {%- else %}
        {{- message.role | capitalize + ': ' + message.content + '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""
_FOR_ENCODERS = "{{ messages | map(attribute='content') | join('\\n') }}"
_QUESTION = {"role": "user", "content": "Why?"}
_STAND_IN = "\ue000"  # For private use, so that no chat holds it


class Example(NamedTuple):
    """`chat` ends with the last answer that `ids` hold. An encoder reads what is not `trained`."""

    chat: Chat
    ids: list[int]
    trained: list[bool]
    is_exact: bool = True  # Whether the ids are those of the whole chat's text
    is_restored: bool = False  # Whether it has a part of the answer that the template drops

    @property
    def length(self) -> int:
        """Up to the last trained token."""
        return len(self.ids) - self.trained[::-1].index(True)


def ready_for_chats(vocabulary: PretrainedVocabulary, has_encoder: bool) -> PretrainedVocabulary:
    """With the template that will be used, and with the token that ends its answers as a stop."""
    tokenizer = vocabulary.tokenizer
    before, after = ("".join(tokenizer.convert_ids_to_tokens(i)) for i in added_around(tokenizer))
    if has_encoder:
        return vocabulary.with_template(before + _FOR_ENCODERS + after, ())
    if not tokenizer.chat_template:
        end = json.dumps(vocabulary.tokens[vocabulary.eos_id])
        return vocabulary.with_template(before + _PLAIN.replace("END", end), ())
    answer = {"role": "assistant", "content": "Because."}
    text = ChatTemplate(vocabulary).render(Chat([_QUESTION, answer]))
    if answer["content"] not in text:
        raise GlassrunError(f"The chat template of {vocabulary.source} leaves out plain text.")
    tail = vocabulary.encode(text.rpartition(answer["content"])[2])
    markers = [one for one in tail if one in tokenizer.added_tokens_decoder]
    ends = [one for one in markers if vocabulary.tokens[one].strip()]  # Some add runs of spaces.
    return vocabulary.with_template(tokenizer.chat_template, ends[:1])


class ChatTemplate:
    """`source_length` is the most tokens that an encoder reads, for a model that has one."""

    def __init__(self, vocabulary: PretrainedVocabulary, source_length: int | None = None) -> None:
        self.vocabulary, self.source_length = vocabulary, source_length

    def render(self, chat: Chat, *, prompting: bool = False) -> str:
        """With `prompting`, it ends as the template begins an answer."""
        messages = chat.messages
        if any("tool_calls" in one for one in messages) and not self.writes_tool_calls:
            messages = list(map(with_calls_as_text, messages))
        return self._applied(Chat(messages, chat.tools), prompting)

    def prompt_ids(self, chat: Chat) -> list[int]:
        """What the model reads before it answers. An encoder's is cut to its limit."""
        return self.cut(self.vocabulary.encode(self.render(chat, prompting=True)))

    def cut(self, ids: list[int]) -> list[int]:
        if self.source_length is None or len(ids) <= self.source_length:
            return ids
        closing = added_around(self.vocabulary.tokenizer)[1]
        return ids[: self.source_length - len(closing)] + closing

    def text(self, ids: Iterable[int]) -> str:
        """Of an answer that was generated."""
        return str(self.vocabulary.tokenizer.decode(list(ids), skip_special_tokens=True))

    def examples(self, chat: Chat, most: int) -> tuple[list[Example], list[Example]]:
        """Those of up to `most` tokens, and one for each answer that ends too late.

        Each answer follows the very ids that it would be prompted with. One example holds them
        all, unless the template rewrites earlier turns, as some do to drop their reasoning.
        """
        kept: list[Example] = []
        too_long = []
        for place in reversed(chat.answers()):
            own = self._example(chat, place)
            length = own.length
            if (sum(own.trained) if self.source_length else length) > most:
                too_long.append(own)
            elif kept and not self.source_length and kept[-1].ids[:length] == own.ids[:length]:
                first = own.trained.index(True)
                kept[-1].trained[first:length] = own.trained[first:length]
            else:
                kept.append(own)
        return kept[::-1], too_long

    @functools.cached_property
    def writes_tool_calls(self) -> bool:
        call = {"id": "a1b2c3d4e", "type": "function"}
        function = {"name": "look_it_up", "arguments": {}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call | {"function": function}]}
        try:
            return "look_it_up" in self._applied(Chat([_QUESTION, answer]), False)
        except GlassrunError:
            return False

    def _example(self, chat: Chat, place: int) -> Example:
        vocabulary, answer = self.vocabulary, self._checked(chat.messages[place])
        whole = Chat([*chat.messages[:place], answer], chat.tools)
        before = self.render(chat.before(place), prompting=True)
        prompt, is_exact, restored = vocabulary.encode(before), True, None
        if self.source_length:
            text = with_calls_as_text(answer)["content"]
            written = vocabulary.tokenizer(text_target=text, verbose=False)["input_ids"]
            rest, prompt = vocabulary.within_model(written), self.cut(prompt)
        else:
            text = self.render(whole)
            restored = self._with_whole_answer(whole, text)
            ids = vocabulary.encode(text := restored or text)
            if is_exact := ids[: len(prompt)] == prompt:
                rest = ids[len(prompt) :]
            else:
                shared = itertools.takewhile(bool, map(str.__eq__, before, text))
                rest = vocabulary.encode(text[sum(shared) :])
        if not (prompt and rest):
            raise GlassrunError(f"the template of {vocabulary.source} leaves no prompt or answer.")
        ends = [at for at, one in enumerate(rest) if one in vocabulary.stop_ids]
        if not ends:
            rest, ends = [*rest, vocabulary.eos_id], [len(rest)]
        trained = [False] * len(prompt) + [at <= ends[0] for at in range(len(rest))]
        return Example(whole, prompt + rest, trained, is_exact, restored is not None)

    def _with_whole_answer(self, chat: Chat, text: str) -> str | None:
        """If `text` lacks part of it. DeepSeek's templates drop even the last turn's reasoning."""
        *earlier, answer = chat.messages
        if "".join(answer["content"].split()) in "".join(text.split()):
            return None
        frame = self.render(Chat([*earlier, answer | {"content": _STAND_IN}], chat.tools))
        start, found, end = frame.rpartition(_STAND_IN)
        return start + answer["content"] + end if found else None

    def _checked(self, answer: Message) -> Message:
        """Data that was prepared for another trainer often spells out the end of its answers."""
        content = answer["content"]
        for stop in (self.vocabulary.tokens[one] for one in self.vocabulary.stop_ids):
            if stop and content.rstrip().endswith(stop):
                content = content.rstrip().removesuffix(stop)
            if stop and stop in content:
                raise GlassrunError(f"an answer holds {stop!r}, at which the model would stop.")
        if not (content.strip() or "tool_calls" in answer):
            raise GlassrunError("an answer is empty.")
        return answer | {"content": content}

    def _applied(self, chat: Chat, prompting: bool) -> str:
        try:
            text: str = self.vocabulary.tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, add_generation_prompt=prompting, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            source = self.vocabulary.source
            raise GlassrunError(f"the chat template of {source} refuses it: {error}") from None
        return text


def with_calls_as_text(message: Message) -> Message:
    """For a template that would drop them: each on a line, as JSON."""
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
