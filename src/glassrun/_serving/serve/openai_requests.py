"""The requests of OpenAI's API, as far as glassrun can honour them."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from glassrun._serving.writers import Prompt, Writer
from glassrun._tasks.decoding.options import DecodeOptions

MOST_CHOICES = 128
# Ignoring one of these would give another answer than was asked for. Each has its neutral values.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}
# JSON can spell half of a character, which no tokenizer takes.
_Text = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]
_Limit = Annotated[int, Field(ge=1, le=100_000)]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # Such as tool_calls, which the template reads.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not (self.model_extra or {}).get("tool_calls"):
            raise ValueError("a message needs content")
        return self


class _StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str = ""
    max_tokens: _Limit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: int = 0
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("stop", "prompt", mode="before", check_fields=False)
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def prompts(self, writer: Writer) -> list[Prompt]:
        raise NotImplementedError

    def options(self, writer: Writer, prompt: Prompt) -> DecodeOptions:
        return DecodeOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            max_new_tokens=writer.limit(prompt, self._most_tokens()),
        )

    def _most_tokens(self) -> int | None:
        return self.max_tokens


class ChatRequest(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    max_completion_tokens: _Limit | None = None

    def prompts(self, writer: Writer) -> list[Prompt]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return [writer.of_messages(messages, self.tools or None)]

    def _most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(Request):
    prompt: Annotated[list[_Text], Field(min_length=1, max_length=MOST_CHOICES)]

    def prompts(self, writer: Writer) -> list[Prompt]:
        return [writer.of_text(text) for text in self.prompt]
