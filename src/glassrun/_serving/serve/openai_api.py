"""OpenAI's protocol, for a model that writes text."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from glassrun._serving.serve import openai_requests as requests
from glassrun._serving.serve.admission import Queue, RefusalError, Uploads, as_json, while_connected
from glassrun._serving.serve.generating import Generator, Progress
from glassrun._serving.writers import LONGEST_PROMPT, Prompt, TooLongError
from glassrun._util.errors import GlassrunError, log

_Updates = AsyncIterator[list[Progress]]


def openai_api(generator: Generator, uploads: Uploads, queue: Queue, name: str) -> FastAPI:
    """An app to mount at /v1. It has one model, which answers to any name."""
    app = FastAPI(openapi_url=None)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "glassrun"}

    async def answer(request: Request, form: type[requests.Request]) -> Response:
        asked = _parsed(await uploads.read(request), form)
        with ExitStack() as held:
            held.enter_context(queue.place())
            prompts = await while_connected(request.receive, _prompts(generator, asked))
            reply = _Reply(asked, name, sum(len(one.source or one.tokens) for one in prompts))
            prompts = [prompt for prompt in prompts for _ in range(asked.n)]
            options = [asked.options(generator.writer, prompt) for prompt in prompts]
            writing = generator.writing(prompts, options, [*filter(None, asked.stop)])
            updates = _noting_failure(held.enter_context(writing), queue)
            if asked.stream:
                return _Events(reply.events(updates), held.pop_all())
            return as_json(await while_connected(request.receive, reply.whole(updates)))

    @app.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, requests.ChatRequest)

    @app.post("/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, requests.CompletionRequest)

    @app.get("/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [model]})

    @app.get("/models/{_:path}")
    async def one_model() -> Response:
        return as_json(model)

    @app.exception_handler(RefusalError)
    async def refused(_: Request, refusal: RefusalError) -> Response:
        return as_json(_error(refusal), refusal.status)

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        paths = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return await refused(request, RefusalError(error.status_code, f"This server has {paths}."))

    @app.exception_handler(ClientDisconnect)
    async def left(*_: object) -> Response:
        return Response(status_code=400)

    return app


def _error(refusal: RefusalError) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    param = None if refusal.field == "body" else refusal.field
    return {"error": {"message": str(refusal), "type": kind, "param": param, "code": refusal.code}}


def _parsed(body: bytes, form: type[requests.Request]) -> requests.Request:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"The body is not JSON ({error}).") from None
    if not isinstance(fields, dict):
        raise RefusalError(400, "The body must be a JSON object.")
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, neutral in requests.UNSUPPORTED.items():
        if name in fields and fields[name] not in neutral:
            detail = f"glassrun does not support this {name}. Leave it out."
            raise RefusalError(400, detail, name, "unsupported_parameter")
    try:
        return form.model_validate(fields)
    except ValidationError as errors:
        deepest = max(errors.errors(), key=lambda one: len(one["loc"]))
        # The other steps of the path name the alternatives of a type.
        steps = [one for one in deepest["loc"] if isinstance(one, int) or one.isidentifier()]
        field = "".join(f"[{one}]" if isinstance(one, int) else f".{one}" for one in steps)[1:]
        raise RefusalError(400, f"{field}: {deepest['msg']}.", field) from None


async def _prompts(generator: Generator, asked: requests.Request) -> list[Prompt]:
    field = "messages" if isinstance(asked, requests.ChatRequest) else "prompt"
    try:
        if len(str(asked)) > LONGEST_PROMPT:
            raise TooLongError(f"The request is past the limit of {LONGEST_PROMPT:,} characters.")
        prompts: list[Prompt] = await generator.call(lambda: asked.prompts(generator.writer))
    except (GlassrunError, RecursionError) as error:
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        raise RefusalError(400, str(error), field, code) from None
    if len(prompts) * asked.n > requests.MOST_CHOICES:
        raise RefusalError(400, f"A request gets at most {requests.MOST_CHOICES} answers.", "n")
    return prompts


async def _noting_failure(updates: _Updates, queue: Queue) -> _Updates:
    try:
        async for update in updates:
            yield update
    except Exception as error:
        queue.has_failed = True
        log.error("The model failed.", exc_info=error)
        raise RefusalError(500, "The model failed. The server's log has the reason.") from None


class _Reply:
    def __init__(self, asked: requests.Request, model: str, prompt_tokens: int) -> None:
        self._is_chat, self._prompt_tokens = isinstance(asked, requests.ChatRequest), prompt_tokens
        self._streams_usage = asked.stream_options.include_usage
        kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, updates: _Updates) -> dict[str, Any]:
        answers: list[Progress] = []
        async for update in updates:
            answers = update
        choices = [self._choice(n, one, one.text, "message") for n, one in enumerate(answers)]
        return {**self._head, "choices": choices, "usage": self._usage(answers)}

    async def events(self, updates: _Updates) -> AsyncIterator[str]:
        sent: dict[int, Progress] = {}
        try:
            async for answers in updates:
                for index, now in enumerate(answers):
                    before = sent.get(index, Progress())
                    piece = now.text[len(before.text) :]
                    if piece:
                        yield self._chunk(index, Progress(), piece, is_first=index not in sent)
                        sent[index] = now
                    if now.finish_reason and not before.finish_reason:
                        yield self._chunk(index, now, "", is_first=index not in sent)
                        sent[index] = now
        except RefusalError as failure:
            yield _event(_error(failure))
            return
        if self._streams_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage([*sent.values()])})
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, answer: Progress, piece: str, *, is_first: bool) -> str:
        choice = self._choice(index, answer, piece, "delta")
        if self._is_chat and not is_first:
            del choice["delta"]["role"]  # A client joins each field's pieces.
        return _event({**self._head, "choices": [choice]})

    def _choice(self, index: int, answer: Progress, text: str, key: str) -> dict[str, Any]:
        said = {key: {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        return {"index": index, **said, "logprobs": None, "finish_reason": answer.finish_reason}

    def _usage(self, answers: list[Progress]) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(one.tokens for one in answers)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(content: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


class _Events(StreamingResponse):
    """Lets go of what is `held` when the stream ends, or as soon as its client leaves."""

    def __init__(self, events: AsyncIterator[str], held: ExitStack) -> None:
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held, suppress(ClientDisconnect):
            await while_connected(receive, self.stream_response(send))
