"""The HTTP interface. Bodies are read by hand, so that limits come before parsing."""

import asyncio
import json
import re
from collections.abc import Awaitable, Mapping
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect

import glassrun
from glassrun._data.tables.rows import FieldError
from glassrun._serving.serve.answers import Answers
from glassrun._serving.serve.batching import Batcher
from glassrun._util.errors import GlassrunError

MOST_BYTES = 16 << 20
MOST_INPUTS = 1024
MOST_REQUESTS = 256
MOST_BYTES_ARRIVING, SMALL_BODY = 1 << 30, 64 << 10
STUCK_SECONDS = 120.0
_FORM = 'Send JSON such as {"inputs": [...]}'
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not JSON."},
    413: {"description": f"The body is past {MOST_BYTES >> 20} MB, or {MOST_INPUTS} inputs."},
    415: {"description": "The body is a form, or a picture for a model that takes none."},
    422: {"description": "An input cannot be used. `field` names it."},
    503: {"description": f"{MOST_REQUESTS} requests are waiting, or too much is being uploaded."},
}


class _RefusalError(Exception):
    def __init__(self, status: int, detail: str, field: str = "body") -> None:
        self.response = _json({"detail": detail, "field": field}, status)
        if status == 503:
            self.response.headers["Retry-After"] = "1"


class _Uploads:
    """A body that is still arriving takes no place in the queue, so only its memory is limited."""

    def __init__(self) -> None:
        self._arriving = 0

    async def read(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").startswith("multipart/"):
            alone = "a picture's bytes alone (curl --data-binary)"
            raise _RefusalError(415, f"The body is a form. {_FORM}, or {alone}.")
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        try:
            if declared <= MOST_BYTES:
                async for piece in request.stream():
                    body += piece
                    self._arriving += len(piece)
                    if len(body) > MOST_BYTES:
                        break
                    if len(body) > SMALL_BODY and self._arriving > MOST_BYTES_ARRIVING:
                        raise _RefusalError(503, "Too many large bodies are arriving at once.")
        finally:
            self._arriving -= len(body)
        if max(declared, len(body)) > MOST_BYTES:
            raise _RefusalError(413, f"The body is past the limit of {MOST_BYTES >> 20} MB.")
        return bytes(body)


class _Queue:
    """Admits whole requests to the model, and knows whether it could answer one now."""

    def __init__(self, batcher: Batcher, example: list[Any]) -> None:
        self._batcher, self._sound_inputs = batcher, example
        self._waiting, self._has_failed = 0, False

    async def results(self, inputs: list[Any]) -> list[Any]:
        if self._waiting >= MOST_REQUESTS:
            raise _RefusalError(503, f"The queue is at its limit of {MOST_REQUESTS} requests.")
        self._waiting += 1
        try:
            results = await _results(self._batcher, inputs)
        except Exception as error:
            self._has_failed |= not isinstance(error, _RefusalError)
            raise
        finally:
            self._waiting -= 1
        self._sound_inputs, self._has_failed = inputs[:1], False
        return results

    async def status(self) -> str:
        if self._batcher.seconds_in_call() > STUCK_SECONDS:
            return "stuck"
        if self._waiting >= MOST_REQUESTS:
            return "full"
        # An input that is known to work tells a broken model from an odd request.
        if self._has_failed and self._sound_inputs:
            try:
                await self.results(self._sound_inputs)
            except Exception:
                return "failing"
        return "ok"


def create_app(answers: Answers, batcher: Batcher, about: Mapping[str, Any]) -> FastAPI:
    # FastAPI's own pages fetch their viewers from the internet, and are blank without it.
    app = FastAPI(title="glassrun", version=glassrun.__version__, docs_url=None, redoc_url=None)
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    uploads = _Uploads()
    queue = _Queue(batcher, [] if answers.picture else answers.schema()["examples"])

    @app.post("/predict", responses=_responses(), openapi_extra={"requestBody": _body(answers)})
    async def predict(request: Request) -> Response:
        """One result for each input, in order."""
        try:
            inputs = _inputs(await uploads.read(request), answers)
            results = await _while_connected(request, queue.results(inputs))
        except _RefusalError as refusal:
            return refusal.response
        except ClientDisconnect:
            return Response(status_code=400)
        if answers.numbered:
            results = [{"row": row, **result} for row, result in enumerate(results)]
        return _json({"results": results})

    @app.get("/health", responses={503: {"description": "`status` is full, stuck or failing."}})
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """Whether a request would be answered now, with the model's name and step."""
        status = await queue.status()
        return _json({"status": status, **about}, 200 if status == "ok" else 503)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def try_it() -> HTMLResponse:
        return HTMLResponse(page)

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _while_connected(request: Request, work: Awaitable[list[Any]]) -> list[Any]:
    """Once the body is read, the only message that can still come is that the client has left."""
    answer, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        leaving.cancel()


def _inputs(body: bytes, answers: Answers) -> list[Any]:
    """The content tells JSON from a picture, since curl and others mislabel both."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        if answers.picture and not re.match(rb"\s*([\[{]|$)", body):
            return [body]
        if isinstance(error, UnicodeDecodeError):
            raise _RefusalError(415, f"The body is not UTF-8 text. {_FORM}.") from None
        raise _RefusalError(400, f"The body is not JSON ({error}). {_FORM}.") from None
    inputs = content.get("inputs") if isinstance(content, dict) else None
    if not isinstance(inputs, list) or not inputs:
        raise _RefusalError(422, f"inputs: it must be a list of one or more. {_FORM}.", "inputs")
    if len(inputs) > MOST_INPUTS:
        detail = f"inputs: there are {len(inputs)}, and the limit is {MOST_INPUTS} a request."
        raise _RefusalError(413, detail, "inputs")
    return inputs


async def _results(batcher: Batcher, inputs: list[Any]) -> list[Any]:
    try:
        return await batcher.results(inputs)
    except FieldError as error:
        field = f"inputs[{error.row}]{'.' * bool(error.field)}{error.field}"
        raise _RefusalError(422, f"{field}: {error.cause}", field) from None
    except RecursionError:
        raise _RefusalError(422, "inputs: they are nested too deeply.", "inputs") from None
    except GlassrunError as error:
        raise _RefusalError(422, str(error)) from None


def _list_under(name: str, items: Mapping[str, Any], **limits: int) -> dict[str, Any]:
    fields = {name: {"type": "array", "items": items, **limits}}
    return {"schema": {"type": "object", "properties": fields, "required": [name]}}


def _body(answers: Answers) -> dict[str, Any]:
    schema = answers.schema()
    inputs = _list_under("inputs", schema, minItems=1, maxItems=MOST_INPUTS)
    content = {"application/json": {**inputs, "example": {"inputs": schema["examples"]}}}
    if answers.picture:
        content = {"image/*": {"schema": {"type": "string", "format": "binary"}}, **content}
    return {"required": True, "content": content}


def _responses() -> dict[int | str, dict[str, Any]]:
    result = {"type": "object", "description": "The columns of `glassrun predict`, or `text`."}
    return {200: {"content": {"application/json": _list_under("results", result)}}, **_REFUSALS}
